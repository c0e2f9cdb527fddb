/* Names a model's tensors, and lists its weight specs.
 *
 * A weight spec describes one of a rank's weight arrays. Its sources are checkpoint tensors whose
 * rows are concatenated. A slice is the rank's part of one dimension of a tensor: equal runs of
 * `run_length` indices, usually one run for each head, each padded with zeros to
 * `padded_run_length` in memory. A stack is an array of matrices, one for each expert or head. A
 * module is a tensor's name without prefix, layer number and suffix, such as "self_attn.q_proj". A
 * tile is LS_TILE elements. */
#include "engine/checkpoint/weight_spec.h"

#include "base/host.h"
#include "engine/checkpoint/formats.h"

ls_name ls_tensor_name(const ls_weight_specs *specs, int layer, const char *module, int expert,
                       const char *suffix) {
    const char *prefix = strcmp(module, LS_HEAD_MODULE) == 0 ? specs->head_prefix : specs->prefix;
    if (specs->has_embed_out && strcmp(module, LS_HEAD_MODULE) == 0)
        module = "embed_out";
    char layer_prefix[32] = "";
    if (layer == 0 && specs->only_layer)
        snprintf(layer_prefix, sizeof layer_prefix, "%s.", specs->only_layer);
    else if (layer >= 0)
        snprintf(layer_prefix, sizeof layer_prefix, "%s.%d.", specs->config->names->layers,
                 specs->config->draft_head.first_stored_layer + layer);
    ls_name name;
    const char *star = strchr(module, '*');
    if (star)
        snprintf(name.text, sizeof name.text, "%s%s%.*s%d%s%s", prefix, layer_prefix,
                 (int)(star - module), module, expert, star + 1, suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%s%s%s", prefix, layer_prefix, module, suffix);
    return name;
}

bool ls_has_module(const ls_weight_specs *specs, const char *module) {
    ls_name name = ls_tensor_name(specs, LS_NO_LAYER, module, LS_NO_EXPERT, ".weight");
    return specs->checkpoint && ls_checkpoint_find(specs->checkpoint, name.text);
}

/* Checkpoints differ in the prefixes of their tensors' names. This tries each known pair, for the
 * model's body and for its output head, until it finds the final norm's weight. EAGLE's authors
 * call a head's layer "midlayer". */
ls_weight_specs ls_weight_specs_begin(const ls_config *config, ls_checkpoint *checkpoint,
                                      ls_weight_type weights) {
    static const struct {
        const char *body, *head;
    } prefixes[] = {{"transformer.", ""},
                    {"gpt_neox.", ""},
                    {"", ""},
                    {"language_model.model.", "language_model."},
                    {"model.language_model.", ""}};
    ls_weight_specs usual = {.config = config,
                             .checkpoint = checkpoint,
                             .weights = weights,
                             .prefix = "model.",
                             .head_prefix = "",
                             .has_embed_out =
                                 checkpoint && ls_checkpoint_find(checkpoint, "embed_out.weight")};
    if (checkpoint && ls_checkpoint_find(checkpoint, "midlayer.hidden_norm.weight"))
        usual.only_layer = "midlayer";
    if (config->draft_head.kind && config->draft_head.names->prefix) {
        usual.prefix = config->draft_head.names->prefix;
        return usual;
    }
    for (int i = 0; checkpoint && i < LS_COUNT(prefixes); i++) {
        ls_weight_specs candidate = usual;
        candidate.prefix = prefixes[i].body;
        candidate.head_prefix = prefixes[i].head;
        if (ls_has_module(&candidate, config->names->final_norm))
            return candidate;
    }
    return usual;
}

int ls_padded_source_rows(const ls_weight_spec *spec) {
    int rows = 0;
    for (int i = 0; i < spec->source_count; i++)
        rows += spec->sources[i].rows.runs * spec->sources[i].rows.padded_run_length;
    return rows;
}

ls_weight_spec *ls_weight_specs_add(ls_weight_specs *specs, ls_weight_spec spec, ls_arena *arena) {
    int rows = ls_padded_source_rows(&spec) * (spec.kind == LS_CONVOLUTION ? LS_CONV_TAPS : 1);
    bool is_vector = spec.kind == LS_VECTOR || spec.kind == LS_CONVOLUTION;
    spec.stack = LS_MAX(spec.stack, 1);
    if (is_vector) {
        spec.vector_length = spec.stack * LS_ROUND_UP(rows, LS_TILE);
        LS_ARENA_ALLOC(arena, spec.vector, spec.vector_length);
    } else if (spec.kind == LS_MATRIX) {
        spec.matrix.rows = LS_ROUND_UP(rows, LS_TILE);
        spec.matrix.columns =
            LS_ROUND_UP(spec.columns.runs * spec.columns.padded_run_length, LS_TILE);
        ls_choose_format(specs, &spec);
    }
    if (!is_vector && spec.kind != LS_SCALAR)
        spec.matrix.data = ls_arena_alloc(arena, spec.stack, ls_matrix_bytes(spec.matrix));
    if (spec.matrix.gathered_columns)
        LS_ARENA_ALLOC(arena, spec.matrix.column_order,
                       (size_t)spec.stack * spec.matrix.gathered_columns);
    specs->items = ls_reserve(specs->items, &specs->capacity, specs->count + 1, sizeof spec);
    specs->items[specs->count] = spec;
    return &specs->items[specs->count++];
}

const ls_weight_spec *ls_find_weight_spec(const ls_weight_specs *specs, const void *array) {
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if ((spec->vector == array && spec->vector_length > 0) ||
            (spec->matrix.data == array && ls_matrix_bytes(spec->matrix) > 0))
            return spec;
    return NULL;
}

ls_weight_format ls_main_weight_format(const ls_weight_specs *specs) {
    int64_t weights[LS_FORMATS] = {0};
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if (spec->role == LS_LINEAR_LAYER)
            weights[spec->matrix.format] +=
                (int64_t)spec->matrix.rows * spec->matrix.columns * spec->stack;
    ls_weight_format commonest = LS_FORMAT_BF16;
    for (int format = 0; format < LS_FORMATS; format++)
        if (weights[format] > weights[commonest])
            commonest = format;
    return commonest;
}

/* Whether one of the spec's sources has the same module as an earlier one. */
static bool has_earlier_source(const ls_weight_spec *spec, int source) {
    for (int i = 0; i < source; i++)
        if (spec->sources[i].module &&
            strcmp(spec->sources[i].module, spec->sources[source].module) == 0)
            return true;
    return false;
}

int64_t ls_count_parameters(const ls_weight_specs *specs) {
    int64_t parameters = 0;
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        for (int i = 0; i < spec->source_count; i++) {
            const char *module = spec->sources[i].module;
            /* A fused tensor appears several times but counts once. So does MLA's kv_b_proj, of
             * which LS_ABSORB and LS_VALUE_UP are extra copies. A NULL module stores nothing. */
            bool skip = spec->kind == LS_ABSORB || spec->kind == LS_VALUE_UP || !module ||
                        has_earlier_source(spec, i);
            if (!skip)
                parameters += (int64_t)spec->sources[i].rows.full_size *
                              LS_MAX(spec->columns.full_size, 1) * spec->stack;
        }
    return parameters;
}
