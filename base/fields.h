/* Loads JSON files, and reads fields from a JSON object with type and range checks.
 *
 * A field that is absent or null gives the fallback. An invalid field gives the fallback too, and
 * records an error. Only the first error is kept, so read all fields and then test `failed`:
 *
 *     ls_fields fields = {.object = config, .error = error};
 *     int layers = ls_field_size(&fields, "num_hidden_layers", 1000);
 *     bool tied = ls_field_flag(&fields, "tie_word_embeddings", false);
 *     return !fields.failed;
 */
#ifndef LOCKSTEP_BASE_FIELDS_H
#define LOCKSTEP_BASE_FIELDS_H

#include <jansson.h>
#include <stdint.h>

#include "base/span.h"
#include "lockstep/error.h"

/* Reads a UTF-8 file, or its first `max_bytes`, into an empty buffer that the caller frees, also
 * after a failure. Refuses UTF-16 and Git LFS pointers by name. */
bool ls_read_text_file(const char *path, size_t max_bytes, ls_buffer *text, ls_error *error);
/* Returns the text without the UTF-8 byte-order mark that some editors put first. */
ls_span ls_skip_byte_order_mark(ls_span text);

/* Loads a file that must contain a JSON object, with Jansson's decoding `flags`. Returns a new
 * reference, or NULL with an error that names the file. The file may have a byte-order mark, and
 * Python's Infinity and NaN, which the ls_field_ calls refuse by name if a field has them. */
json_t *ls_load_json(const char *path, size_t flags, ls_error *error);
/* Calls ls_load_json on folder/name, without flags. */
json_t *ls_load_object(const char *folder, const char *name, ls_error *error);

/* Returns whether folder/name exists. A dangling symbolic link counts as existing, so that opening
 * it reports an error. */
bool ls_file_exists(const char *folder, const char *name);

typedef struct {
    json_t *object; /* borrowed; strings that are read from it point into it */
    ls_error *error;
    bool failed;
} ls_fields;

/* Records a printf-style error, unless there already is one. */
#define ls_fields_fail(fields, ...)                                                                \
    ((fields)->failed ? (void)0 : ls_error_set((fields)->error, __VA_ARGS__),                      \
     (void)((fields)->failed = true))

/* Records the error "KEY must be EXPECTED, not VALUE". */
void ls_fields_reject(ls_fields *fields, const char *key, const json_t *value,
                      const char *expected);

/* Optional fields. ls_field returns NULL for a field that is absent or null. */
json_t *ls_field(const ls_fields *fields, const char *key);
bool ls_field_flag(ls_fields *fields, const char *key, bool fallback);
const char *ls_field_text(ls_fields *fields, const char *key, const char *fallback);
double ls_field_number(ls_fields *fields, const char *key, double fallback, double lowest,
                       double highest);
int ls_field_int(ls_fields *fields, const char *key, int fallback, int lowest, int highest);

/* Required fields. These record an error if the field is absent or null. */
json_t *ls_field_required(ls_fields *fields, const char *key);
bool ls_field_required_flag(ls_fields *fields, const char *key);
/* Reads a required string, which may contain NUL. The result is empty after an error. */
ls_span ls_field_required_span(ls_fields *fields, const char *key);
/* Reads a required integer from 1 to `highest`. */
int ls_field_size(ls_fields *fields, const char *key, int highest);

/* Reads an optional list of token ids, or a single id. Free the result. */
int32_t *ls_field_tokens(ls_fields *fields, const char *key, int *count);
/* Like ls_field_tokens, but reads `value`; `key` only names it in an error. */
int32_t *ls_read_tokens(ls_fields *fields, const char *key, const json_t *value, int *count);

/* Prefixes the error's message with the file or JSON section that it is about. Returns false. */
static inline bool ls_fail_in(const char *location, ls_error *error) {
    return ls_fail(error, "%s: %s", location, error->message);
}

static inline bool ls_is_absent(const json_t *value) {
    return !value || json_is_null(value);
}

/* Returns the bytes of a JSON string, which a NUL follows, or "" for any other value. */
static inline ls_span ls_string_span(const json_t *value) {
    return (ls_span){json_is_string(value) ? json_string_value(value) : "",
                     json_string_length(value)};
}

/* Folds a JSON value, or NULL, into a hash as ls_digest does. White space and key order do not
 * affect the result. */
uint64_t ls_digest_json(uint64_t digest, const json_t *value);

#endif
