/* A fingerprint records what an answer was computed from, so that a resumed job keeps only the
 * answers that it would compute itself. Its text is a key of 16 hexadecimal digits, which
 * identifies the request line, followed by a dash and 8 digits for each part of the setup. A file
 * may also hold fingerprints that have only the key.
 *
 * Changing how any of these is hashed would stop existing files from resuming. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_FINGERPRINT_H
#define LOCKSTEP_LAUNCH_GENERATE_FINGERPRINT_H

#include "launch/api/request.h"
#include "launch/cli/input.h"
#include "launch/cli/options.h"

typedef enum {
    /* These parts are the same for all requests of a job. */
    PART_CONFIGS,
    PART_WEIGHT_SAMPLES, /* tells most checkpoints apart before their weights are loaded */
    PART_TOKENIZER,
    PART_OPTIONS,
    PART_WEIGHTS, /* known only after loading */
    /* These depend on the request. So adding a template, or raising a limit that some requests
     * have failed on, keeps the answers that it does not affect. */
    PART_TEMPLATE,
    PART_MAX_TOKENS, /* the value itself, which matters only to some answers */
    FINGERPRINT_PARTS
} fingerprint_part;

typedef struct {
    uint64_t key;
    bool has_parts;
    uint32_t parts[FINGERPRINT_PARTS];
} fingerprint;

/* Hashes of what all answers of a job depend on. */
typedef struct {
    uint64_t key_seed, configs, weight_samples, tokenizer, options, templates;
    uint64_t weights; /* the engine sets it while loading */
} job_digests;

/* Hashes the options and the model's small files. It leaves `weights` as it is. */
bool digest_job(const options *given, const ls_summary *summary, job_digests *job, ls_error *error);

/* Returns the fingerprint of the answer to `line`. `request` is what read_request has made of the
 * line. If it is NULL, the parts that depend on the request are 0. */
fingerprint make_fingerprint(const job_digests *job, input_line line,
                             const parsed_request *request);

/* Returns a new JSON string. */
json_t *fingerprint_json(const fingerprint *value);
/* Returns false if `text` is not a fingerprint. */
bool parse_fingerprint(const char *text, fingerprint *value);

/* Compares the parts from `first` to `last`, if `stored` has parts. Returns NULL if they are equal,
 * and otherwise a phrase such as "other weights", which says what `stored` was made with. `last`
 * must come before PART_MAX_TOKENS. */
const char *find_difference(const fingerprint *stored, const fingerprint *expected,
                            fingerprint_part first, fingerprint_part last);

#endif
