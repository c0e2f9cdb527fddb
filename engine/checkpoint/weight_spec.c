#include "engine/checkpoint/weight_spec.h"

#include "base/host.h"

ls_name ls_tensor_name(const ls_weight_specs *specs, int layer, const char *module, int item,
                       const char *suffix) {
    char place[32] = "", number[16] = "";
    if (layer >= 0)
        snprintf(place, sizeof place, "%s.%d.", specs->config->names->layers, layer);
    const char *star = strchr(module, '*');
    if (star)
        snprintf(number, sizeof number, "%d", item);
    ls_name name;
    snprintf(name.text, sizeof name.text, "%s%s%.*s%s%s%s",
             strcmp(module, LS_HEAD_MODULE) == 0 ? specs->head_prefix : specs->prefix, place,
             (int)strcspn(module, "*"), module, number, star ? star + 1 : "", suffix);
    return name;
}

bool ls_has_module(const ls_weight_specs *specs, const char *module) {
    ls_name name = ls_tensor_name(specs, -1, module, 0, ".weight");
    return specs->checkpoint && ls_checkpoint_find(specs->checkpoint, name.text);
}

ls_weight_specs ls_weight_specs_begin(const ls_config *config, ls_checkpoint *checkpoint) {
    static const char *const prefixes[][2] = {{"transformer.", ""},
                                              {"", ""},
                                              {"language_model.model.", "language_model."},
                                              {"model.language_model.", ""}};
    ls_weight_specs usual = {config, checkpoint, "model.", "", NULL, 0, 0};
    for (int i = 0; checkpoint && i < LS_COUNT(prefixes); i++) {
        ls_weight_specs other = {config, checkpoint, prefixes[i][0], prefixes[i][1], NULL, 0, 0};
        if (ls_has_module(&other, config->names->final_norm))
            return other;
    }
    return usual;
}

static bool is_stored_in_fp8(const ls_weight_specs *specs, const ls_weight_spec *spec) {
    bool fp8 = specs->config->fp8.present && !specs->config->transposed;
    for (int i = 0; fp8 && specs->checkpoint && i < spec->source_count; i++) {
        ls_name name = ls_tensor_name(specs, spec->layer, spec->sources[i].module, 0, ".weight");
        const ls_tensor *tensor = ls_checkpoint_find(specs->checkpoint, name.text);
        fp8 = tensor && tensor->type == LS_FP8;
    }
    return fp8;
}

/* The widest run of local columns that no edge of the checkpoint's blocks falls into; 0 if none. */
static int choose_scale_columns(ls_tensor_slice columns, int block_columns, int padded_columns) {
    int end = columns.first + columns.runs * columns.run, widest = LS_MAX(padded_columns, 128);
    for (int edge = block_columns ? LS_ROUND_UP(columns.first + 1, block_columns) : end; edge < end;
         edge += block_columns) {
        int offset = edge - columns.first;
        int local = offset / columns.run * columns.padded_run + offset % columns.run;
        for (widest = LS_MIN(widest, 128); local % widest != 0;)
            widest /= 2;
    }
    return widest >= LS_TILE ? widest : 0;
}

ls_weight_spec *ls_weight_specs_add(ls_weight_specs *specs, ls_weight_spec spec, bool eight_bit,
                                    ls_arena *arena) {
    int rows = 0;
    for (int i = 0; i < spec.source_count; i++)
        rows += spec.sources[i].rows.runs * spec.sources[i].rows.padded_run;
    spec.stack = LS_MAX(spec.stack, 1);
    if (spec.kind == LS_VECTOR) {
        spec.vector_length = LS_ROUND_UP(rows, LS_TILE);
        LS_ARENA_ALLOC(arena, spec.vector, spec.vector_length);
    } else if (spec.kind == LS_MATRIX) {
        spec.matrix.rows = LS_ROUND_UP(rows, LS_TILE);
        spec.matrix.columns = LS_ROUND_UP(spec.columns.runs * spec.columns.padded_run, LS_TILE);
        if (eight_bit && is_stored_in_fp8(specs, &spec))
            spec.matrix.scale_columns = choose_scale_columns(
                spec.columns, specs->config->fp8.block_columns, spec.matrix.columns);
    }
    if (spec.kind != LS_VECTOR && spec.kind != LS_SCALAR)
        spec.matrix.data = ls_arena_alloc(arena, spec.stack, ls_matrix_bytes(spec.matrix));
    specs->items = ls_reserve(specs->items, &specs->capacity, specs->count + 1, sizeof spec);
    specs->items[specs->count] = spec;
    return &specs->items[specs->count++];
}

const ls_weight_spec *ls_weight_spec_of(const ls_weight_specs *specs, const void *array) {
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if ((spec->vector == array && spec->vector_length > 0) ||
            (spec->matrix.data == array && ls_matrix_bytes(spec->matrix) > 0))
            return spec;
    return NULL;
}

int64_t ls_count_parameters(const ls_weight_specs *specs) {
    int64_t parameters = 0;
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        for (int i = 0; i < spec->source_count; i++) {
            const char *module = spec->sources[i].module;
            const char *before = i > 0 ? spec->sources[i - 1].module : NULL;
            bool repeats = spec->kind == LS_ABSORB || spec->kind == LS_RESTORE || !module ||
                           (before && strcmp(module, before) == 0);
            if (!repeats)
                parameters += (int64_t)spec->sources[i].rows.size * LS_MAX(spec->columns.size, 1) *
                              spec->stack;
        }
    return parameters;
}
