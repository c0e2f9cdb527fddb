/* Reading typed fields from a JSON object. A field that is absent or null gives the fallback. So
 * does a bad one, and the reader keeps the first such error: read all fields, then test `failed`.
 */
#ifndef LOCKSTEP_BASE_FIELDS_H
#define LOCKSTEP_BASE_FIELDS_H

#include <jansson.h>
#include <stdint.h>

#include "lockstep/error.h"

typedef struct {
    json_t *object;
    ls_error *error;
    bool failed;
} ls_fields;

#define ls_fields_fail(fields, ...)                                                                \
    ((fields)->failed ? (void)0 : ls_error_set((fields)->error, __VA_ARGS__),                      \
     (void)((fields)->failed = true))

/* Fails with: `key` must be `expected`, not `value`. */
void ls_fields_reject(ls_fields *fields, const char *key, const json_t *value,
                      const char *expected);

json_t *ls_field(const ls_fields *fields, const char *key);
bool ls_field_flag(ls_fields *fields, const char *key, bool fallback);
const char *ls_field_text(ls_fields *fields, const char *key, const char *fallback);
double ls_field_number(ls_fields *fields, const char *key, double fallback, double lowest,
                       double highest);
int ls_field_int(ls_fields *fields, const char *key, int fallback, int lowest, int highest);

/* A whole number from 1 up, which must be there. */
int ls_field_size(ls_fields *fields, const char *key, int highest);

/* A list of token ids, or a single one. Free the result. */
int32_t *ls_field_tokens(ls_fields *fields, const char *key, int *count);
/* The same from a value, which `key` names in an error. */
int32_t *ls_read_tokens(ls_fields *fields, const char *key, const json_t *value, int *count);

/* A file that holds a JSON object. The error names the file. */
json_t *ls_load_object(const char *folder, const char *name, ls_error *error);
/* ls_digest, of any value or NULL. White space and the order of keys have no bearing. */
uint64_t ls_digest_json(uint64_t digest, const json_t *value);
bool ls_file_exists(const char *folder, const char *name);

#endif
