#include "launch/results/results.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "base/process.h"
#include "launch/api/outcome.h"
#include "launch/cli/input.h"

const char *const phase_keys[LS_PHASES] = {"matrices_s", "attention_s", "collectives_s",
                                           "sampling_s", "host_s"};

const char *const eval_task_names[EVAL_TASKS] = {"perplexity", "retrieval", "instructions"};

eval_task eval_task_named(const char *name) {
    eval_task task = name ? PERPLEXITY : EVAL_TASKS;
    while (task < EVAL_TASKS && strcmp(name, eval_task_names[task]) != 0)
        task++;
    return task;
}

bool is_eval_row(const json_t *row) {
    return json_object_get(row, "eval") != NULL;
}

static bool add_row(input_line line, json_t *rows, ls_error *error) {
    ls_fields fields = {parse_line(line, error), error, false};
    if (!fields.object)
        return ls_fail(error, "%s; " RESULTS_HINT, error->message);
    json_array_append_new(rows, fields.object);
    if (ls_field_int(&fields, "format", 0, 0, INT_MAX) > RESULTS_FORMAT)
        ls_fields_fail(&fields, "a later release of Lockstep wrote it");
    ls_field_size(&fields, "ranks", INT_MAX);
    ls_field_size(&fields, "context", INT_MAX);
    if (!is_eval_row(fields.object))
        ls_field_size(&fields, "batch", INT_MAX);
    else if (eval_task_named(result_text(fields.object, "eval")) == EVAL_TASKS)
        ls_fields_fail(&fields, "\"eval\" names no task of this release");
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

const char *result_text(const json_t *row, const char *key) {
    const char *text = json_string_value(json_object_get(row, key));
    return text ? text : "";
}

void put_figure(json_t *row, const char *key, double value) {
    json_object_set_new(row, key, isfinite(value) ? json_real(value) : json_null());
}

static json_t *nccl_settings(void) {
    ls_buffer text = {0};
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, "NCCL_", strlen("NCCL_")) != 0)
            continue;
        ls_append(&text, ls_span_of(text.bytes > 0 ? " " : ""));
        ls_append(&text, ls_span_of(*variable));
    }
    json_t *settings = string_of(ls_contents(&text));
    free(text.text);
    return settings;
}

json_t *describe_model(const ls_settings *settings, const ls_engine *engine, int context) {
    const ls_summary *summary = ls_engine_summary(engine);
    int copies = 1;
    for (int rank = 0; rank < summary->ranks; rank++)
        copies = LS_MAX(copies, summary->rank[rank].copies);
    const char *design = summary->latent_width                       ? "MLA"
                         : summary->kv_heads == summary->query_heads ? "MHA"
                         : summary->kv_heads == 1                    ? "MQA"
                                                                     : "GQA";
    return json_pack(
        "{s:o, s:I, s:b, s:i, s:s, s:i, s:i, s:i, s:s, s:s, s:i, s:I}", "model",
        string_of(ls_span_of(settings->model)), "parameters", (json_int_t)summary->parameters,
        "dummy_weights", settings->dummy_weights, "layers", summary->layers, "design", design,
        "query_heads", summary->query_heads, "kv_heads", summary->kv_heads, "latent_width",
        summary->latent_width, "kv_layout", layout_names[settings->kv_layout], "kv_dtype",
        cache_type_names[settings->kv_type], "kv_copies", copies, "kv_bytes_per_sequence",
        (json_int_t)ls_engine_sequence_bytes(engine, context));
}

json_t *describe_machine(const ls_summary *summary) {
    json_t *hosts = json_object();
    for (int rank = 0; rank < summary->ranks; rank++)
        json_object_set_new_nocheck(hosts, summary->rank[rank].host, json_true());
    char *processor = ls_processor_name();
    json_t *machine =
        json_pack("{s:s, s:o, s:i, s:o, s:s}", "device", summary->rank[0].device, "processor",
                  string_of(ls_span_of(processor)), "hosts", (int)json_object_size(hosts),
                  "nccl_settings", nccl_settings(), "version", ls_version);
    free(processor);
    json_decref(hosts);
    return machine;
}
