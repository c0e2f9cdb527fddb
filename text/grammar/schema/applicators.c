/* Reads the keywords that apply subschemas to the same value: $ref, allOf, anyOf, oneOf, not, if
 * and the dependencies. Each takes the values that the keywords before it allow, and narrows them.
 */
#include "text/grammar/schema/compiler.h"

static ls_value_set *values_of(ls_schema_compiler *compiler, const json_t *schema) {
    return ls_expand(compiler, ls_subschema_of(compiler, schema));
}

static ls_value_set *referenced_values(ls_schema_compiler *compiler, const json_t *schema) {
    return values_of(compiler, ls_resolve_ref(compiler, schema));
}

static ls_subschema **read_branches(ls_schema_compiler *compiler, const json_t *list) {
    if (!json_is_array(list))
        ls_schema_reject(compiler, "an array of schemas");
    ls_subschema **branches =
        ls_schema_alloc(compiler, json_array_size(list), sizeof(ls_subschema *));
    for (size_t i = 0; i < json_array_size(list); i++)
        branches[i] = ls_subschema_of(compiler, json_array_get(list, i));
    return branches;
}

static ls_value_set **narrow_by_each(ls_schema_compiler *compiler, ls_value_set *values,
                                     const json_t *list) {
    ls_subschema **branches = read_branches(compiler, list);
    ls_value_set **sets = ls_schema_alloc(compiler, json_array_size(list), sizeof(ls_value_set *));
    for (size_t i = 0; i < json_array_size(list); i++)
        sets[i] = ls_intersect(compiler, values, ls_expand(compiler, branches[i]));
    return sets;
}

static ls_value_set *apply_any_of(ls_schema_compiler *compiler, ls_value_set *values,
                                  const json_t *list) {
    size_t count = json_array_size(list);
    values = ls_unite(compiler, narrow_by_each(compiler, values, list), count);
    if (!compiler->tracks_evaluated || count == 1)
        return values;
    /* An object may match several branches, and then all of them evaluate its properties. */
    const ls_shape **shapes = values->shapes.items;
    for (size_t i = 0; i < values->shapes.count; i++)
        for (size_t j = 0; j < values->shapes.count && ls_schema_spend(compiler, 1); j++)
            if (shapes[i]->evaluated != shapes[j]->evaluated &&
                ls_intersect_shapes(compiler, shapes[i], shapes[j])) {
                ls_shape *marked = LS_SCHEMA_COPY(compiler, shapes[i]);
                marked->may_evaluate_more = true;
                shapes[i] = marked;
                break;
            }
    return values;
}

/* Returns a set that only declares the names under "properties", to give them their place. */
static ls_value_set *declare_properties(ls_schema_compiler *compiler, json_t *declared) {
    ls_property *properties =
        ls_schema_alloc(compiler, json_object_size(declared), sizeof *properties);
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (declared, name, value)
        properties[count++] = (ls_property){ls_span_of(name), compiler->anything, .declared = true};
    ls_shape *object = LS_SCHEMA_COPY(compiler, &compiler->any_object);
    ls_set_properties(compiler, object, properties, count);
    return ls_values_with_shape(compiler, object);
}

static bool is_combination(const char *keyword) {
    return !strcmp(keyword, "$ref") || !strcmp(keyword, "allOf") || !strcmp(keyword, "anyOf") ||
           !strcmp(keyword, "oneOf");
}

/* Applies the assertions and the combinations. Properties keep the order of the document, whether
 * they are the schema's own or a combination's. */
static ls_value_set *read_combinations(ls_schema_compiler *compiler, const json_t *schema) {
    const char *keyword;
    json_t *value;
    bool own_come_first = true;
    json_object_foreach ((json_t *)schema, keyword, value) {
        if (!strcmp(keyword, "properties"))
            break;
        own_come_first &= !is_combination(keyword);
    }
    ls_value_set *values = ls_read_assertions(compiler, schema, own_come_first);
    json_object_foreach ((json_t *)schema, keyword, value) {
        if (!ls_read_keyword(compiler, schema, keyword))
            continue;
        size_t count = json_array_size(value);
        if (!strcmp(keyword, "properties") && !own_come_first)
            values = ls_intersect(compiler, values, declare_properties(compiler, value));
        else if (!strcmp(keyword, "$ref"))
            values = ls_intersect(compiler, values, referenced_values(compiler, schema));
        else if (!strcmp(keyword, "allOf"))
            values =
                ls_intersect(compiler, values,
                             ls_intersect_all(compiler, read_branches(compiler, value), count));
        else if (!strcmp(keyword, "anyOf"))
            values = apply_any_of(compiler, values, value);
        else if (!strcmp(keyword, "oneOf"))
            values = ls_exactly_one(compiler, narrow_by_each(compiler, values, value), count);
    }
    return values;
}

/* Returns the values that are in `then` if they meet the condition, and in `otherwise` if not. */
static ls_value_set *apply_condition(ls_schema_compiler *compiler, ls_value_set *values,
                                     ls_value_set *condition, ls_value_set *then,
                                     ls_value_set *otherwise) {
    ls_value_set *cases[2];
    cases[0] = ls_intersect(compiler, ls_intersect(compiler, values, condition), then);
    cases[1] = ls_subtract(compiler, ls_intersect(compiler, values, otherwise), condition);
    return ls_unite(compiler, cases, 2);
}

static ls_value_set *apply_if(ls_schema_compiler *compiler, const json_t *schema,
                              ls_value_set *values) {
    if (!ls_read_keyword(compiler, schema, "if"))
        return values;
    ls_value_set *then = values_of(compiler, ls_read_keyword(compiler, schema, "then"));
    ls_value_set *otherwise = values_of(compiler, ls_read_keyword(compiler, schema, "else"));
    ls_value_set *condition = values_of(compiler, ls_read_keyword(compiler, schema, "if"));
    return apply_condition(compiler, values, condition, then, otherwise);
}

static ls_value_set *apply_dependencies(ls_schema_compiler *compiler, const json_t *schema,
                                        const char *keyword, ls_value_set *values) {
    json_t *dependencies = ls_read_keyword(compiler, schema, keyword), *dependency;
    if (dependencies && !json_is_object(dependencies))
        ls_schema_reject(compiler, "an object");
    const char *name;
    json_object_foreach (dependencies, name, dependency) {
        if (!ls_schema_spend(compiler, 1))
            break;
        ls_value_set *present = ls_schema_alloc(compiler, 1, sizeof *present);
        ls_property property = {ls_span_of(name), compiler->anything, .required = true};
        ls_add_shape(compiler, &present->shapes, ls_object_with(compiler, property));
        ls_value_set *then =
            json_is_array(dependency)
                ? ls_values_with_shape(compiler, ls_read_required(compiler, dependency))
                : values_of(compiler, dependency);
        values = apply_condition(compiler, values, present, then, compiler->all_values);
    }
    return values;
}

static ls_value_set *apply_unevaluated(ls_schema_compiler *compiler, const json_t *schema,
                                       ls_value_set *values) {
    const json_t *keywords = ls_read_keyword(compiler, schema, "unevaluatedProperties");
    if (!keywords)
        return values;
    ls_value_set *result = ls_schema_alloc(compiler, 1, sizeof *result);
    memcpy(result->scalars, values->scalars, sizeof result->scalars);
    for (size_t i = 0; i < values->shapes.count && ls_schema_spend(compiler, 1); i++) {
        const ls_shape *shape = values->shapes.items[i];
        if (shape->may_evaluate_more)
            ls_schema_fail(compiler, compiler->keyword,
                           "cannot be enforced after an \"anyOf\" whose objects overlap");
        if (shape->is_object) {
            ls_condition others = {ls_texts_except(compiler, compiler->any_text, shape->evaluated),
                                   .value = ls_subschema_of(compiler, keywords)};
            ls_shape *rest = ls_object_with_others(compiler, others);
            rest->evaluated = compiler->any_text;
            shape = ls_intersect_shapes(compiler, shape, rest);
        }
        ls_add_shape(compiler, &result->shapes, shape);
    }
    return result;
}

ls_value_set *ls_read_schema(ls_schema_compiler *compiler, const json_t *schema) {
    if (compiler->ref_hides_siblings && ls_read_keyword(compiler, schema, "$ref"))
        return referenced_values(compiler, schema);
    static const char *const unenforceable[] = {"$dynamicRef", "$recursiveRef", "unevaluatedItems",
                                                "extends",     "disallow",      "divisibleBy"};
    for (int i = 0; i < LS_COUNT(unenforceable); i++)
        if (ls_read_keyword(compiler, schema, unenforceable[i]) &&
            !json_is_true(json_object_get(schema, unenforceable[i])))
            ls_schema_fail(compiler, compiler->keyword, "cannot be enforced");
    if (!ls_schema_spend(compiler, json_object_size(schema)))
        return compiler->no_values;

    ls_value_set *values = read_combinations(compiler, schema);
    const json_t *excluded = ls_read_keyword(compiler, schema, "not");
    if (excluded)
        values = ls_subtract(compiler, values, values_of(compiler, excluded));
    values = apply_if(compiler, schema, values);
    values = apply_dependencies(compiler, schema, "dependencies", values);
    values = apply_dependencies(compiler, schema, "dependentRequired", values);
    values = apply_dependencies(compiler, schema, "dependentSchemas", values);
    return apply_unevaluated(compiler, schema, values);
}
