/* Writes and reads result rows: the flat JSON objects that `bench` and `eval` print, one a line. */
#include "launch/results/results.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "base/process.h"
#include "launch/api/request_output.h"
#include "launch/cli/input.h"

const char *const phase_keys[LS_PHASES] = {"matrices_s", "attention_s", "collectives_s",
                                           "sampling_s", "host_s"};

const char *const eval_task_names[EVAL_TASKS] = {"perplexity", "retrieval", "instructions"};

eval_task eval_task_named(const char *name) {
    for (eval_task task = 0; name && task < EVAL_TASKS; task++)
        if (strcmp(name, eval_task_names[task]) == 0)
            return task;
    return EVAL_TASKS;
}

bool is_eval_row(const json_t *row) {
    return json_object_get(row, "eval") != NULL;
}

/* Parses a line, appends it to `rows`, and checks the keys that every row must have. */
static bool add_row(input_line line, json_t *rows, ls_error *error) {
    json_t *row = parse_line(line, error);
    if (!row)
        return ls_fail(error, "%s; " RESULTS_HINT, error->message);
    json_array_append_new(rows, row);
    ls_fields fields = {.object = row, .error = error};
    if (!ls_field(&fields, "format"))
        return ls_fail(error, "the row has no \"format\" key; " RESULTS_HINT);
    int format = ls_field_size(&fields, "format", INT_MAX);
    if (format > RESULTS_FORMAT)
        ls_fields_fail(&fields,
                       "a later release wrote this row, in format %d; upgrade Lockstep to read it",
                       format);
    /* These reads only validate: a missing or bad value sets fields.failed. */
    ls_field_size(&fields, "ranks", INT_MAX);
    ls_field_size(&fields, "context", INT_MAX);
    if (!is_eval_row(row))
        ls_field_size(&fields, "batch", INT_MAX);
    else if (eval_task_named(result_text(row, "eval")) == EVAL_TASKS)
        ls_fields_fail(&fields, "\"eval\" names no task that this release knows; a later one may");
    return !fields.failed;
}

bool read_results(const char *path, json_t *rows, ls_error *error) {
    input file;
    bool ok = read_input(path, &file, error);
    for (size_t i = 0; ok && i < file.count; i++)
        if (!add_row(file.lines[i], rows, error))
            ok = ls_fail(error, "%s, line %zu: %s", path, file.lines[i].number, error->message);
    free_input(&file);
    return ok;
}

double result_number(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

const char *result_text(const json_t *row, const char *key) {
    const char *text = json_string_value(json_object_get(row, key));
    return text ? text : "";
}

void set_number(json_t *row, const char *key, double value) {
    json_object_set_new(row, key, isfinite(value) ? json_real(value) : json_null());
}

void set_integer(json_t *row, const char *key, int64_t value) {
    json_object_set_new(row, key, json_integer(value));
}

void set_flag(json_t *row, const char *key, bool value) {
    json_object_set_new(row, key, json_boolean(value));
}

void set_string(json_t *row, const char *key, const char *value) {
    json_object_set_new(row, key, to_json_string(ls_span_of(value)));
}

/* A new string with this process's NCCL_ variables, as NAME=VALUE with spaces between. */
static json_t *nccl_settings(void) {
    ls_buffer text = {0};
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, "NCCL_", strlen("NCCL_")) != 0)
            continue;
        ls_append(&text, ls_span_of(text.bytes > 0 ? " " : ""));
        ls_append(&text, ls_span_of(*variable));
    }
    json_t *settings = to_json_string(ls_contents(&text));
    free(text.text);
    return settings;
}

const char *design_name(const ls_summary *summary) {
    if (summary->linear_attention_layers)
        return "hybrid";
    if (summary->latent_width)
        return "MLA";
    if (summary->kv_heads == summary->query_heads)
        return "MHA";
    return summary->kv_heads == 1 ? "MQA" : "GQA";
}

json_t *describe_model(const ls_settings *settings, const ls_engine *engine, int context) {
    const ls_summary *summary = ls_engine_summary(engine);
    int kv_copies = 1;
    for (int rank = 0; rank < summary->ranks; rank++)
        kv_copies = LS_MAX(kv_copies, summary->rank[rank].copies);
    json_t *model = json_object();
    set_string(model, "model", settings->model);
    set_integer(model, "parameters", (int64_t)summary->parameters);
    set_flag(model, "dummy_weights", settings->dummy_weights);
    set_integer(model, "layers", summary->layers);
    set_string(model, "design", design_name(summary));
    set_integer(model, "query_heads", summary->query_heads);
    set_integer(model, "kv_heads", summary->kv_heads);
    set_integer(model, "latent_width", summary->latent_width);
    set_string(model, "kv_layout", layout_names[summary->kv_layout]);
    set_string(model, "kv_dtype", cache_type_names[settings->kv_type]);
    set_integer(model, "kv_copies", kv_copies);
    set_integer(model, "kv_bytes_per_sequence", (int64_t)ls_engine_sequence_bytes(engine, context));
    if (summary->linear_attention_layers) {
        set_integer(model, "linear_attention_layers", summary->linear_attention_layers);
        set_integer(model, "state_bytes_per_sequence",
                    (int64_t)ls_engine_sequence_bytes(engine, /*tokens=*/0));
    }
    return model;
}

json_t *describe_machine(const ls_summary *summary) {
    json_t *host_set = json_object();
    for (int rank = 0; rank < summary->ranks * summary->replicas; rank++)
        json_object_set_new_nocheck(host_set, summary->rank[rank].host, json_true());
    char *processor = ls_processor_name();
    json_t *machine = json_object();
    set_string(machine, "device", summary->rank[0].device);
    set_string(machine, "processor", processor);
    set_integer(machine, "hosts", (int64_t)json_object_size(host_set));
    json_object_set_new(machine, "nccl_settings", nccl_settings());
    set_string(machine, "version", ls_version);
    free(processor);
    json_decref(host_set);
    return machine;
}
