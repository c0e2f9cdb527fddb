#include "launch/results.h"

#include <limits.h>
#include <math.h>

#include "base/fields.h"
#include "launch/input.h"

const char *const phase_keys[LS_PHASES] = {"matrices_s", "attention_s", "collectives_s",
                                           "sampling_s", "host_s"};

static bool add_row(input_line line, json_t *rows, ls_error *error) {
    ls_fields fields = {parse_line(line, error), error, false};
    if (!fields.object)
        return ls_fail(error, "%s; results are what bench --json prints", error->message);
    json_array_append_new(rows, fields.object);
    if (ls_field_int(&fields, "format", 0, 0, INT_MAX) > RESULTS_FORMAT)
        ls_fields_fail(&fields, "a later release of Lockstep wrote it");
    ls_field_size(&fields, "ranks", INT_MAX);
    ls_field_size(&fields, "context", INT_MAX);
    ls_field_size(&fields, "batch", INT_MAX);
    return !fields.failed;
}

bool read_results(const char *path, json_t *rows, ls_error *error) {
    input file;
    bool ok = read_input(path, &file, error);
    for (size_t i = 0; ok && i < file.count; i++)
        ok = add_row(file.lines[i], rows, error) ||
             ls_fail(error, "%s, line %zu: %s", path, file.lines[i].number, error->message);
    free_input(&file);
    return ok;
}

double result_number(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}
