/* Reads the objects that are nested in a request, so that an error names a field by its whole path,
 * as in `input[2].content[0].type`. It adds to base/fields.h, and keeps the first error likewise.
 */
#ifndef LOCKSTEP_LAUNCH_API_COMMON_OBJECTS_H
#define LOCKSTEP_LAUNCH_API_COMMON_OBJECTS_H

#include "base/fields.h"

/* Reads the fields of one nested object. Each of its errors must begin with a field's name. */
typedef void object_reader(ls_fields *object, void *context);

/* Calls `read` on the object under `key`, if there is one. */
void read_object(ls_fields *fields, const char *key, object_reader *read, void *context);
/* Calls `read` on each object of the list under `key`, if there is one, until the first error. */
void read_objects(ls_fields *fields, const char *key, object_reader *read, void *context);

/* Reads a string that must be one of `words`, which end with NULL, and returns its index. An absent
 * field gives `fallback`, or is an error if that is WORD_REQUIRED. An error gives a negative index
 * or the fallback. */
enum { WORD_REQUIRED = -1 };
int read_word(ls_fields *fields, const char *key, const char *const words[], int fallback);
/* Reads a required string without NUL. Returns a borrowed reference, or NULL after an error. */
json_t *read_plain_string(ls_fields *fields, const char *key);

/* Refuses a field that is neither absent nor has this default value, which is JSON text. */
void require_default(ls_fields *fields, const char *key, const char *default_json);
/* Refuses the fields that are not null and not in the list `known`. */
void refuse_other_fields(ls_fields *fields, const char *known);

/* Tells whether `name` is in `names`, a string in which each name has a space on both sides. */
bool is_listed(const char *names, const char *name);
/* Tells whether a value is exactly this string. */
bool equals_string(const json_t *value, const char *word);
/* Tells whether a value is a string without NUL. */
bool is_plain_string(const json_t *value);
/* Returns compact JSON text that the caller frees, or NULL if the value is NULL. */
char *to_json_text(const json_t *value);

#endif
