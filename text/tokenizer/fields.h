/* Reading the fields of a tokenizer's files. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_FIELDS_H
#define LOCKSTEP_TEXT_TOKENIZER_FIELDS_H

#include <jansson.h>

#include "lockstep/error.h"
#include "text/span.h"

/* `flags` are Jansson's. The error does not name the file. */
json_t *ls_parse_file(const char *path, size_t flags, ls_error *error);

/* json_unpack, with its complaint as the error. */
bool ls_unpack(json_t *object, ls_error *error, const char *format, ...);

/* Puts the name of the place that failed before the message. */
static inline bool ls_fail_in(const char *place, ls_error *error) {
    return ls_fail(error, "%s: %s", place, error->message);
}

static inline bool ls_is_absent(const json_t *value) {
    return !value || json_is_null(value);
}

/* Empty for a value that is no string. */
static inline ls_span ls_string_span(const json_t *value) {
    return (ls_span){json_is_string(value) ? json_string_value(value) : "",
                     json_string_length(value)};
}

/* The kinds of component that may stand in one section of the file. The last row has no type. */
typedef struct {
    const char *type;
    bool (*read)(void *target, json_t *component, ls_error *error);
} ls_component;

/* Reads a component, or those of a "Sequence", which lists them under `members`. */
bool ls_read_components(json_t *component, const char *members, const ls_component *kinds,
                        void *target, ls_error *error);

#endif
