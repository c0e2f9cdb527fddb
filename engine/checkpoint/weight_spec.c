#include "engine/checkpoint/weight_spec.h"

#include "base/host.h"

ls_name ls_tensor_name(const ls_recipes *recipes, int layer, const char *module, int item,
                       const char *suffix) {
    char place[32] = "", number[16] = "";
    if (layer >= 0)
        snprintf(place, sizeof place, "%s.%d.", recipes->config->names->layers, layer);
    const char *star = strchr(module, '*');
    if (star)
        snprintf(number, sizeof number, "%d", item);
    ls_name name;
    snprintf(name.text, sizeof name.text, "%s%s%.*s%s%s%s",
             strcmp(module, LS_HEAD_MODULE) == 0 ? recipes->head_prefix : recipes->prefix, place,
             (int)strcspn(module, "*"), module, number, star ? star + 1 : "", suffix);
    return name;
}

bool ls_recipes_have(const ls_recipes *recipes, const char *module) {
    ls_name name = ls_tensor_name(recipes, -1, module, 0, ".weight");
    return recipes->checkpoint && ls_checkpoint_find(recipes->checkpoint, name.text);
}

ls_recipes ls_recipes_begin(const ls_config *config, ls_checkpoint *checkpoint) {
    static const char *const prefixes[][2] = {{"transformer.", ""},
                                              {"", ""},
                                              {"language_model.model.", "language_model."},
                                              {"model.language_model.", ""}};
    ls_recipes usual = {config, checkpoint, "model.", "", NULL, 0, 0};
    for (int i = 0; checkpoint && i < LS_COUNT(prefixes); i++) {
        ls_recipes other = {config, checkpoint, prefixes[i][0], prefixes[i][1], NULL, 0, 0};
        if (ls_recipes_have(&other, config->names->final_norm))
            return other;
    }
    return usual;
}

static bool is_stored_in_fp8(const ls_recipes *recipes, const ls_recipe *recipe) {
    bool fp8 = recipes->config->fp8.present && !recipes->config->transposed;
    for (int i = 0; fp8 && recipes->checkpoint && i < recipe->source_count; i++) {
        ls_name name =
            ls_tensor_name(recipes, recipe->layer, recipe->sources[i].module, 0, ".weight");
        const ls_tensor *tensor = ls_checkpoint_find(recipes->checkpoint, name.text);
        fp8 = tensor && tensor->type == LS_FP8;
    }
    return fp8;
}

/* The widest run of local columns that no edge of the checkpoint's blocks falls into; 0 if none. */
static int choose_scale_columns(ls_side columns, int block_columns, int padded_columns) {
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

ls_recipe *ls_recipes_add(ls_recipes *recipes, ls_recipe recipe, bool eight_bit, ls_arena *arena) {
    int rows = 0;
    for (int i = 0; i < recipe.source_count; i++)
        rows += recipe.sources[i].rows.runs * recipe.sources[i].rows.padded_run;
    recipe.stack = LS_MAX(recipe.stack, 1);
    if (recipe.kind == LS_VECTOR) {
        recipe.vector_length = LS_ROUND_UP(rows, LS_TILE);
        LS_CARVE(arena, recipe.vector, recipe.vector_length);
    } else if (recipe.kind == LS_MATRIX) {
        recipe.matrix.rows = LS_ROUND_UP(rows, LS_TILE);
        recipe.matrix.columns =
            LS_ROUND_UP(recipe.columns.runs * recipe.columns.padded_run, LS_TILE);
        if (eight_bit && is_stored_in_fp8(recipes, &recipe))
            recipe.matrix.scale_columns = choose_scale_columns(
                recipe.columns, recipes->config->fp8.block_columns, recipe.matrix.columns);
    }
    if (recipe.kind != LS_VECTOR && recipe.kind != LS_SCALAR)
        recipe.matrix.data = ls_carve(arena, recipe.stack, ls_matrix_bytes(recipe.matrix));
    recipes->items =
        ls_reserve(recipes->items, &recipes->capacity, recipes->count + 1, sizeof recipe);
    recipes->items[recipes->count] = recipe;
    return &recipes->items[recipes->count++];
}

const ls_recipe *ls_recipe_of(const ls_recipes *recipes, const void *array) {
    for (const ls_recipe *recipe = recipes->items; recipe < recipes->items + recipes->count;
         recipe++)
        if ((recipe->vector == array && recipe->vector_length > 0) ||
            (recipe->matrix.data == array && ls_matrix_bytes(recipe->matrix) > 0))
            return recipe;
    return NULL;
}

int64_t ls_count_parameters(const ls_recipes *recipes) {
    int64_t parameters = 0;
    for (const ls_recipe *recipe = recipes->items; recipe < recipes->items + recipes->count;
         recipe++)
        for (int i = 0; i < recipe->source_count; i++) {
            const char *module = recipe->sources[i].module;
            const char *before = i > 0 ? recipe->sources[i - 1].module : NULL;
            bool repeats = recipe->kind == LS_ABSORB || recipe->kind == LS_RESTORE || !module ||
                           (before && strcmp(module, before) == 0);
            if (!repeats)
                parameters += (int64_t)recipe->sources[i].rows.size *
                              LS_MAX(recipe->columns.size, 1) * recipe->stack;
        }
    return parameters;
}
