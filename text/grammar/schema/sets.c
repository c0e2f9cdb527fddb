/* Union, intersection and difference of sets of JSON values. */
#include "text/grammar/schema/compiler.h"

static ls_rule nothing_if_empty(ls_schema_compiler *compiler, ls_rule rule) {
    return ls_rule_matches_nothing(compiler->builder, rule) ? LS_RULE_NOTHING : rule;
}

ls_rule ls_common_texts(ls_schema_compiler *compiler, ls_rule first, ls_rule second) {
    if (first == LS_RULE_NOTHING || second == LS_RULE_NOTHING)
        return LS_RULE_NOTHING;
    if (first == second || second == compiler->any_text)
        return nothing_if_empty(compiler, first);
    if (first == compiler->any_text)
        return nothing_if_empty(compiler, second);
    return nothing_if_empty(compiler, ls_rule_intersection(compiler->builder, first, second));
}

ls_rule ls_texts_except(ls_schema_compiler *compiler, ls_rule first, ls_rule second) {
    if (first == LS_RULE_NOTHING || first == second || second == compiler->any_text)
        return LS_RULE_NOTHING;
    if (second == LS_RULE_NOTHING)
        return first;
    return nothing_if_empty(compiler, ls_rule_difference(compiler->builder, first, second));
}

void ls_add_shape(ls_schema_compiler *compiler, ls_shapes *shapes, const ls_shape *shape) {
    if (!shape)
        return;
    if (shapes->count == shapes->capacity) {
        shapes->capacity = 2 * shapes->count + 2;
        const ls_shape **items = ls_schema_alloc(compiler, shapes->capacity, sizeof(ls_shape *));
        for (size_t i = 0; i < shapes->count; i++)
            items[i] = shapes->items[i];
        shapes->items = items;
    }
    shapes->items[shapes->count++] = shape;
}

bool ls_has_no_values(const ls_value_set *set) {
    for (int type = 0; type < LS_SCALAR_TYPES; type++)
        if (set->scalars[type] != LS_RULE_NOTHING)
            return false;
    return !set->shapes.count;
}

static ls_value_set *new_set(ls_schema_compiler *compiler) {
    return ls_schema_alloc(compiler, 1, sizeof(ls_value_set));
}

ls_value_set *ls_values_with_shape(ls_schema_compiler *compiler, const ls_shape *shape) {
    ls_value_set *set = new_set(compiler);
    memcpy(set->scalars, compiler->all_values->scalars, sizeof set->scalars);
    ls_add_shape(compiler, &set->shapes, shape);
    ls_add_shape(compiler, &set->shapes,
                 shape->is_object ? &compiler->any_array : &compiler->any_object);
    return set;
}

ls_value_set *ls_unite(ls_schema_compiler *compiler, ls_value_set *const *sets, size_t count) {
    if (count == 1)
        return sets[0];
    ls_value_set *result = new_set(compiler);
    ls_rule *rules = ls_schema_alloc(compiler, count, sizeof *rules);
    for (int type = 0; type < LS_SCALAR_TYPES; type++) {
        ls_rule all = compiler->all_values->scalars[type];
        bool has_all = false;
        for (size_t i = 0; i < count; i++) {
            rules[i] = sets[i]->scalars[type];
            has_all |= rules[i] == all;
        }
        result->scalars[type] = has_all ? all : ls_rule_choice(compiler->builder, rules, count);
    }
    for (size_t i = 0; i < count && ls_schema_spend(compiler, 1); i++)
        for (size_t j = 0; j < sets[i]->shapes.count; j++)
            ls_add_shape(compiler, &result->shapes, sets[i]->shapes.items[j]);
    return result;
}

ls_value_set *ls_intersect(ls_schema_compiler *compiler, ls_value_set *first,
                           ls_value_set *second) {
    if (first == second || second == compiler->all_values)
        return first;
    if (first == compiler->all_values)
        return second;
    ls_value_set *result = new_set(compiler);
    result->listed = first->listed ? first->listed : second->listed;
    for (int type = 0; type < LS_SCALAR_TYPES; type++) {
        ls_rule a = first->scalars[type], b = second->scalars[type];
        ls_rule all = compiler->all_values->scalars[type];
        result->scalars[type] = a == all ? b : b == all ? a : ls_common_texts(compiler, a, b);
    }
    for (size_t i = 0; i < first->shapes.count; i++)
        for (size_t j = 0; j < second->shapes.count; j++) {
            if (!ls_schema_spend(compiler, 1))
                return compiler->no_values;
            ls_add_shape(
                compiler, &result->shapes,
                ls_intersect_shapes(compiler, first->shapes.items[i], second->shapes.items[j]));
        }
    return result;
}

/* Halving the list copies each property log(count) times, and not count times. */
ls_value_set *ls_intersect_all(ls_schema_compiler *compiler, ls_subschema *const *parts,
                               size_t count) {
    if (count <= 1)
        return count ? ls_expand(compiler, parts[0]) : compiler->all_values;
    ls_value_set *first = ls_intersect_all(compiler, parts, count / 2);
    return ls_intersect(compiler, first,
                        ls_intersect_all(compiler, parts + count / 2, count - count / 2));
}

static bool have_different_tags(const ls_shape *first, const ls_shape *second) {
    return first->tag && second->tag && ls_spans_equal(first->tag_name, second->tag_name) &&
           !json_equal(first->tag, second->tag);
}

static ls_shapes subtract_shapes(ls_schema_compiler *compiler, ls_shapes shapes,
                                 ls_shapes removed) {
    for (size_t j = 0; j < removed.count && shapes.count; j++) {
        const ls_shape *shape = removed.items[j];
        if (!ls_schema_spend(compiler,
                             1 + (shape->tag_name.bytes + json_string_length(shape->tag)) / 256))
            return (ls_shapes){0};
        if (shapes.count == 1 && have_different_tags(shapes.items[0], shape))
            continue;
        ls_shapes left = {0};
        for (size_t i = 0; i < shapes.count && ls_schema_spend(compiler, 1); i++)
            ls_subtract_shape(compiler, shapes.items[i], shape, &left);
        shapes = left;
    }
    return shapes;
}

ls_value_set *ls_subtract(ls_schema_compiler *compiler, ls_value_set *first, ls_value_set *second) {
    ls_value_set *result = new_set(compiler);
    result->listed = first->listed;
    compiler->excludes_numbers |= second->scalars[LS_NUMBERS] != LS_RULE_NOTHING;
    for (int type = 0; type < LS_SCALAR_TYPES; type++)
        result->scalars[type] =
            ls_texts_except(compiler, first->scalars[type], second->scalars[type]);
    result->shapes = subtract_shapes(compiler, first->shapes, second->shapes);
    return result;
}

/* The texts of one scalar type that are in at least one of some sets, and in at least two. */
typedef struct {
    ls_rule once, twice;
} text_counts;

static text_counts count_texts(ls_schema_compiler *compiler, ls_value_set *const *sets,
                               size_t count, int type) {
    if (count <= 1)
        return (text_counts){count ? sets[0]->scalars[type] : LS_RULE_NOTHING, LS_RULE_NOTHING};
    text_counts a = count_texts(compiler, sets, count / 2, type);
    text_counts b = count_texts(compiler, sets + count / 2, count - count / 2, type);
    ls_rule common = ls_common_texts(compiler, a.once, b.once);
    return (text_counts){LS_CHOICE(compiler->builder, a.once, b.once),
                         LS_CHOICE(compiler->builder, a.twice, b.twice, common)};
}

ls_value_set *ls_exactly_one(ls_schema_compiler *compiler, ls_value_set *const *sets,
                             size_t count) {
    ls_value_set *result = new_set(compiler);
    for (int type = 0; type < LS_SCALAR_TYPES; type++) {
        text_counts texts = count_texts(compiler, sets, count, type);
        result->scalars[type] = ls_texts_except(compiler, texts.once, texts.twice);
        compiler->excludes_numbers |= type == LS_NUMBERS && texts.twice != LS_RULE_NOTHING;
    }
    for (size_t i = 0; i < count; i++) {
        ls_shapes shapes = sets[i]->shapes;
        for (size_t j = 0; j < count && shapes.count && ls_schema_spend(compiler, 1); j++)
            if (j != i)
                shapes = subtract_shapes(compiler, shapes, sets[j]->shapes);
        for (size_t k = 0; k < shapes.count; k++)
            ls_add_shape(compiler, &result->shapes, shapes.items[k]);
    }
    return result;
}
