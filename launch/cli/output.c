#include "launch/cli/output.h"

#include <errno.h>
#include <string.h>

void write_json_line(FILE *file, json_t *object) {
    /* Nine digits reproduce any fp32 exactly, but a request's id may contain a double. */
    const json_t *id = json_object_get(object, "id");
    bool id_may_hold_double = json_is_real(id) || json_is_array(id) || json_is_object(id);
    /* A line that a full disk has cut short gets no newline, so that it is seen to be incomplete.
     */
    if (json_dumpf(object, file, JSON_REAL_PRECISION(id_may_hold_double ? 17 : 9)) == 0)
        fputc('\n', file);
    json_decref(object);
}

bool flush_output(FILE *file, ls_error *error) {
    return (fflush(file) == 0 && !ferror(file)) ||
           ls_fail(error, "cannot write the results: %s", strerror(errno));
}
