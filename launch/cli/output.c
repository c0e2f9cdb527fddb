#include "launch/cli/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The significant digits that reproduce any fp32 value, and any double. */
enum { FLOAT_DIGITS = 9, DOUBLE_DIGITS = 17 };

/* Tells whether a value has a number, at any depth, that FLOAT_DIGITS would change. */
static bool needs_double_digits(json_t *value) {
    if (json_is_real(value)) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", FLOAT_DIGITS, json_real_value(value));
        return strtod(text, NULL) != json_real_value(value);
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        if (needs_double_digits(json_array_get(value, i)))
            return true;
    const char *key = NULL;
    json_t *member = NULL;
    json_object_foreach (value, key, member)
        if (needs_double_digits(member))
            return true;
    return false;
}

void write_json_line(FILE *file, json_t *object) {
    /* Our own numbers are fp32. But a request's id may contain a double, and so may a Batch line's
     * response, as in the arguments of a tool call. */
    bool has_double = needs_double_digits(json_object_get(object, "id")) ||
                      needs_double_digits(json_object_get(object, "response"));
    /* A line that a full disk has cut short gets no newline, so that it is seen to be incomplete.
     */
    if (json_dumpf(object, file, JSON_REAL_PRECISION(has_double ? DOUBLE_DIGITS : FLOAT_DIGITS)) ==
        0)
        fputc('\n', file);
    json_decref(object);
}

bool flush_output(FILE *file, ls_error *error) {
    return (fflush(file) == 0 && !ferror(file)) ||
           ls_fail(error, "cannot write the results: %s", strerror(errno));
}
