#include "launch/generate/fingerprint.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "base/small_files.h"

enum { KEY_DIGITS = 16, PART_DIGITS = 8, READ_BYTES = 1 << 16 };
enum { FINGERPRINT_BYTES = KEY_DIGITS + FINGERPRINT_PARTS * (1 + PART_DIGITS) };

static const char *const differences[FINGERPRINT_PARTS] = {
    [PART_CONFIGS] = "another config.json or generation_config.json",
    [PART_WEIGHT_SAMPLES] = "other weights",
    [PART_TOKENIZER] = "other tokenizer files, such as tokenizer.json or tokenizer_config.json",
    [PART_OPTIONS] = "another --weights, --kv-dtype or --deterministic, or other options",
    [PART_WEIGHTS] = "other weights",
    [PART_TEMPLATE] = "another chat template",
};

/* Mixes the rest of a file into *digest, and closes it. Returns false if it cannot be read. */
static bool digest_and_close(FILE *file, uint64_t *digest) {
    char chunk[READ_BYTES];
    while (!feof(file) && !ferror(file))
        *digest = ls_digest(*digest, chunk, fread(chunk, 1, sizeof chunk, file));
    bool ok = !ferror(file);
    fclose(file);
    return ok;
}

/* Mixes a file's name and contents into *digest. A file that does not exist changes nothing. */
static bool digest_file(const char *folder, const char *name, uint64_t *digest, ls_error *error) {
    char *path = ls_format("%s/%s", folder, name);
    FILE *file = fopen(path, "rbe");
    bool ok = file || errno == ENOENT;
    if (file) {
        *digest = ls_digest(*digest, name, strlen(name));
        ok = digest_and_close(file, digest);
    }
    ok = ok || ls_fail(error, "cannot read %s: %s", path, strerror(errno));
    free(path);
    return ok;
}

/* Hashes each of the model's small files into the digest of its kind. */
static bool digest_small_files(const char *folder, job_digests *job, ls_error *error) {
    for (int i = 0; i < LS_COUNT(ls_small_files); i++) {
        const ls_small_file *file = &ls_small_files[i];
        if (file->is_fallback) /* if the model uses it, the summary's digest covers it */
            continue;
        uint64_t *digest = file->part == LS_HUB_CONFIG ? &job->configs : &job->tokenizer;
        if (file->replaces_tokenizer && ls_file_exists(folder, LS_TOKENIZER_FILE))
            continue;
        /* Only chats depend on tiktoken.model here, so that the answers of release 0.1, which ran
         * such models on token ids, stay valid. */
        if (file->is_template || file->replaces_tokenizer)
            digest = &job->templates;
        if (!digest_file(folder, file->name, digest, error))
            return false;
    }
    return true;
}

/* Hashes additional_chat_templates/NAME.jinja. A sum does not depend on the listing's order. */
static bool digest_named_templates(const char *model_folder, uint64_t *digest, ls_error *error) {
    char *path = ls_format("%s/" LS_TEMPLATE_FOLDER, model_folder);
    DIR *folder = opendir(path);
    bool ok =
        folder || errno == ENOENT || ls_fail(error, "cannot list %s: %s", path, strerror(errno));
    for (const struct dirent *entry; ok && folder && (entry = readdir(folder));) {
        uint64_t file_digest = 0;
        if (fnmatch("*.jinja", entry->d_name, FNM_PERIOD) == 0)
            ok = digest_file(path, entry->d_name, &file_digest, error);
        *digest += file_digest;
    }
    if (folder)
        closedir(folder);
    free(path);
    return ok;
}

/* Hashes the file of --chat-template, without its name, in place of the checkpoint's templates. */
static bool digest_given_template(const char *path, uint64_t *digest, ls_error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) /* a pipe can be read only once */
        return ls_fail(error, "with --output, --chat-template must be a regular file");
    *digest = 0;
    FILE *file = fopen(path, "rbe");
    return (file && digest_and_close(file, digest)) ||
           ls_fail(error, "cannot read %s: %s", path, strerror(errno));
}

bool digest_job(const options *given, const ls_summary *summary, job_digests *job,
                ls_error *error) {
    /* --weights auto is 0, so it leaves the digests of a release without that option unchanged. */
    uint64_t formats = (uint64_t)given->settings.weights << 32 | given->settings.kv_type;
    /* A file that was asked to be reproducible must not keep answers that are not. */
    formats |= (uint64_t)(given->settings.determinism == LS_DETERMINISM_ON) << 16;
    /* ls_random serves only to mix two values. */
    job->key_seed = ls_digest_json(ls_random(summary->digest, formats), given->defaults);
    job->options = ls_digest_json(ls_mix(formats), given->defaults);
    job->weight_samples = summary->digest;
    return digest_small_files(summary->folder, job, error) &&
           (given->chat_template
                ? digest_given_template(given->chat_template, &job->templates, error)
                : digest_named_templates(summary->folder, &job->templates, error));
}

fingerprint make_fingerprint(const job_digests *job, input_line line,
                             const parsed_request *request) {
    return (fingerprint){
        .key = ls_digest(job->key_seed, line.text, line.bytes),
        .has_parts = true,
        .parts = {[PART_CONFIGS] = (uint32_t)job->configs,
                  [PART_WEIGHT_SAMPLES] = (uint32_t)job->weight_samples,
                  [PART_TOKENIZER] = (uint32_t)job->tokenizer,
                  [PART_OPTIONS] = (uint32_t)job->options,
                  [PART_WEIGHTS] = (uint32_t)job->weights,
                  [PART_TEMPLATE] = request && request->is_chat ? (uint32_t)job->templates : 0,
                  [PART_MAX_TOKENS] =
                      request && request->prompt_count > 0 ? request->prompts[0].max_tokens : 0}};
}

json_t *fingerprint_json(const fingerprint *value) {
    char text[FINGERPRINT_BYTES + 1];
    size_t bytes = snprintf(text, sizeof text, "%016" PRIx64, value->key);
    for (int part = 0; part < FINGERPRINT_PARTS; part++)
        bytes += snprintf(text + bytes, sizeof text - bytes, "-%08" PRIx32, value->parts[part]);
    return json_string(text);
}

bool parse_fingerprint(const char *text, fingerprint *value) {
    char *end = NULL;
    *value = (fingerprint){.key = strtoull(text, &end, 16)};
    value->has_parts = *end == '-';
    for (int part = 0; part < FINGERPRINT_PARTS && *end == '-'; part++)
        value->parts[part] = (uint32_t)strtoul(end + 1, &end, 16);
    return *end == '\0' && end - text == (value->has_parts ? FINGERPRINT_BYTES : KEY_DIGITS);
}

const char *find_difference(const fingerprint *stored, const fingerprint *expected,
                            fingerprint_part first, fingerprint_part last) {
    for (fingerprint_part part = first; stored->has_parts && part <= last; part++)
        if (stored->parts[part] != expected->parts[part])
            return differences[part];
    return NULL;
}
