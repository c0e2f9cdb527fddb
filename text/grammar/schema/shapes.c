/* Intersection and difference of the shapes of arrays and objects. */
#include <stdlib.h>

#include "text/grammar/schema/compiler.h"

ls_subschema *ls_item_subschema(const ls_shape *array, size_t index) {
    return index < array->prefix_count ? array->prefix[index] : array->rest;
}

static int compare_names(const void *first, const void *second) {
    ls_span a = (*(ls_property *const *)first)->name, b = (*(ls_property *const *)second)->name;
    return a.bytes != b.bytes ? (a.bytes < b.bytes ? -1 : 1) : memcmp(a.text, b.text, a.bytes);
}

void ls_set_properties(ls_schema_compiler *compiler, ls_shape *object, ls_property *properties,
                       size_t count) {
    object->properties = properties;
    object->property_count = count;
    object->by_name = ls_schema_alloc(compiler, count, sizeof(ls_property *));
    for (size_t i = 0; i < count; i++)
        object->by_name[i] = &properties[i];
    qsort(object->by_name, count, sizeof(ls_property *), compare_names);
}

static const ls_property *find_property(const ls_shape *object, ls_span name) {
    if (!object->property_count)
        return NULL;
    ls_property *wanted = &(ls_property){.name = name};
    ls_property **found = bsearch(&wanted, object->by_name, object->property_count,
                                  sizeof(ls_property *), compare_names);
    return found ? *found : NULL;
}

ls_shape *ls_object_with(ls_schema_compiler *compiler, ls_property property) {
    ls_shape *object = LS_SCHEMA_COPY(compiler, &compiler->any_object);
    ls_set_properties(compiler, object, LS_SCHEMA_COPY(compiler, &property), 1);
    return object;
}

ls_shape *ls_object_with_others(ls_schema_compiler *compiler, ls_condition others) {
    ls_shape *object = LS_SCHEMA_COPY(compiler, &compiler->any_object);
    object->others = LS_SCHEMA_COPY(compiler, &others);
    object->other_count = 1;
    return object;
}

ls_rule ls_other_names(ls_schema_compiler *compiler, const ls_shape *object) {
    size_t count = object->property_count;
    if (!count)
        return compiler->any_text;
    ls_rule *names = ls_schema_alloc(compiler, count, sizeof *names);
    for (size_t i = 0; i < count; i++)
        names[i] = ls_rule_text(compiler->builder, object->properties[i].name);
    return ls_rule_difference(compiler->builder, compiler->any_text,
                              ls_rule_choice(compiler->builder, names, count));
}

static bool has_name(ls_schema_compiler *compiler, const ls_condition *condition, ls_span name) {
    return condition->names == compiler->any_text ||
           ls_rule_matches(compiler->builder, condition->names, name);
}

ls_subschema *ls_other_value(ls_schema_compiler *compiler, const ls_shape *object, ls_span name) {
    ls_subschema *value = compiler->anything;
    for (size_t i = 0; i < object->other_count && ls_schema_spend(compiler, 1); i++)
        if (has_name(compiler, &object->others[i], name))
            value = ls_both(compiler, value, object->others[i].value);
    return value;
}

static bool are_disjoint(ls_schema_compiler *compiler, ls_subschema *first, ls_subschema *second) {
    return ls_is_empty(compiler, ls_both(compiler, first, second));
}

/* Completes `array` as the intersection of two others. Returns false if that proves to be empty. */
static bool intersect_arrays(ls_schema_compiler *compiler, const ls_shape *first,
                             const ls_shape *second, ls_shape *array) {
    array->unique_items = first->unique_items.schema ? first->unique_items : second->unique_items;
    array->rest = ls_both(compiler, first->rest, second->rest);
    array->prefix_count = LS_MAX(first->prefix_count, second->prefix_count);
    array->prefix = ls_schema_alloc(compiler, array->prefix_count, sizeof(ls_subschema *));
    for (size_t i = 0; i < array->prefix_count; i++)
        array->prefix[i] =
            ls_both(compiler, ls_item_subschema(first, i), ls_item_subschema(second, i));
    for (int i = 0; i <= (int)array->prefix_count && i < array->most; i++)
        if (ls_is_empty(compiler, ls_item_subschema(array, i)))
            array->most = i;

    size_t kept = 0;
    for (size_t i = 0; i < array->witness_count; i++) {
        ls_condition witness = array->witnesses[i];
        array->least = LS_MAX(array->least, witness.first_index + 1);
        bool is_in_rest = (size_t)witness.first_index >= array->prefix_count;
        if (is_in_rest && are_disjoint(compiler, array->rest, witness.value))
            return false;
        ls_subschema *item = ls_item_subschema(array, witness.first_index);
        bool always_met = are_disjoint(compiler, item, ls_not(compiler, witness.value));
        if (!always_met)
            array->witnesses[kept++] = witness;
    }
    array->witness_count = kept;
    return array->least <= array->most;
}

/* Appends the properties of `object` that are, or are not, `declared`, with what `other` asks of
 * them. Of a property that both have, the first declaration decides the place. */
static void merge_properties(ls_schema_compiler *compiler, const ls_shape *object,
                             const ls_shape *other, bool is_first, bool declared,
                             ls_property *properties, size_t *count) {
    for (size_t i = 0; i < object->property_count; i++) {
        ls_property property = object->properties[i];
        if (property.declared != declared ||
            !ls_schema_spend(compiler, 2 + property.name.bytes / 16))
            continue;
        const ls_property *twin = find_property(other, property.name);
        if (twin && (twin->declared == declared ? !is_first : twin->declared))
            continue;
        ls_subschema *value = twin ? twin->value : ls_other_value(compiler, other, property.name);
        property.value = is_first ? ls_both(compiler, property.value, value)
                                  : ls_both(compiler, value, property.value);
        property.required |= twin && twin->required;
        properties[(*count)++] = property;
    }
}

/* Returns false if it can prove that no member of the object can meet the condition. */
static bool may_have_witness(ls_schema_compiler *compiler, const ls_shape *object,
                             const ls_condition *witness) {
    for (size_t i = 0; i < object->property_count; i++)
        if (has_name(compiler, witness, object->properties[i].name) &&
            !are_disjoint(compiler, object->properties[i].value, witness->value))
            return true;
    ls_rule names = witness->names;
    for (size_t i = 0; i < object->other_count && ls_schema_spend(compiler, 1); i++)
        if (are_disjoint(compiler, object->others[i].value, witness->value))
            names = ls_texts_except(compiler, names, object->others[i].names);
    return names != LS_RULE_NOTHING &&
           ls_common_texts(compiler, names, ls_other_names(compiler, object)) != LS_RULE_NOTHING;
}

/* Does for objects what intersect_arrays does for arrays. */
static bool intersect_objects(ls_schema_compiler *compiler, const ls_shape *first,
                              const ls_shape *second, ls_shape *object) {
    size_t count = 0;
    ls_property *properties = ls_schema_alloc(
        compiler, first->property_count + second->property_count, sizeof *properties);
    for (int declared = 1; declared >= 0; declared--) {
        merge_properties(compiler, first, second, true, declared, properties, &count);
        merge_properties(compiler, second, first, false, declared, properties, &count);
    }
    int required_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (properties[i].required && ls_is_empty(compiler, properties[i].value))
            return false;
        required_count += properties[i].required;
    }
    ls_set_properties(compiler, object, properties, count);
    object->other_count = first->other_count + second->other_count;
    object->others =
        ls_schema_concatenate(compiler, first->others, first->other_count, second->others,
                              second->other_count, sizeof *object->others);
    object->min_properties = (first->least > second->least ? first : second)->min_properties;
    const ls_shape *tagged = first->tag ? first : second;
    object->tag_name = tagged->tag_name;
    object->tag = tagged->tag;
    object->evaluated = LS_CHOICE(compiler->builder, first->evaluated, second->evaluated);
    object->may_evaluate_more = first->may_evaluate_more || second->may_evaluate_more;
    for (size_t i = 0; i < object->witness_count && ls_schema_spend(compiler, count); i++)
        if (!may_have_witness(compiler, object, &object->witnesses[i]))
            return false;
    return LS_MAX(object->least, required_count) <= object->most;
}

const ls_shape *ls_intersect_shapes(ls_schema_compiler *compiler, const ls_shape *first,
                                    const ls_shape *second) {
    if (first->is_object != second->is_object || !ls_schema_spend(compiler, 4))
        return NULL;
    const ls_shape *any = first->is_object ? &compiler->any_object : &compiler->any_array;
    if (first == second || second == any)
        return first;
    if (first == any && !second->witness_count)
        return second;
    ls_shape shape = {
        .is_object = first->is_object,
        .least = LS_MAX(first->least, second->least),
        .most = LS_MIN(first->most, second->most),
        .witnesses =
            ls_schema_concatenate(compiler, first->witnesses, first->witness_count,
                                  second->witnesses, second->witness_count, sizeof(ls_condition)),
        .witness_count = first->witness_count + second->witness_count,
    };
    bool possible = shape.is_object ? intersect_objects(compiler, first, second, &shape)
                                    : intersect_arrays(compiler, first, second, &shape);
    return possible ? LS_SCHEMA_COPY(compiler, &shape) : NULL;
}

/* Adds, and returns, a shape of the same type as `like` that has no constraints yet. */
static ls_shape *add_violation(ls_schema_compiler *compiler, const ls_shape *like,
                               ls_shapes *violations) {
    ls_shape *shape =
        LS_SCHEMA_COPY(compiler, like->is_object ? &compiler->any_object : &compiler->any_array);
    ls_add_shape(compiler, violations, shape);
    return shape;
}

/* Adds the shape in which some item or member fails a condition that all of them should meet. */
static void add_counterexample(ls_schema_compiler *compiler, const ls_shape *shape,
                               ls_condition condition, ls_shapes *violations) {
    if (condition.value == compiler->anything)
        return;
    condition.value = ls_not(compiler, condition.value);
    condition.origin = compiler->keyword;
    ls_shape *violation = add_violation(compiler, shape, violations);
    violation->witnesses = LS_SCHEMA_COPY(compiler, &condition);
    violation->witness_count = 1;
}

/* Adds, and returns, an array whose first `count` items may be anything. */
static ls_shape *add_array_with_prefix(ls_schema_compiler *compiler, size_t count,
                                       ls_shapes *violations) {
    ls_shape *array = add_violation(compiler, &compiler->any_array, violations);
    array->prefix = ls_schema_alloc(compiler, count, sizeof(ls_subschema *));
    while (array->prefix_count < count)
        array->prefix[array->prefix_count++] = compiler->anything;
    return array;
}

static void add_array_violations(ls_schema_compiler *compiler, const ls_shape *array,
                                 ls_shapes *violations) {
    for (size_t i = 0; i < array->prefix_count && ls_schema_spend(compiler, 1); i++) {
        ls_shape *wrong_item = add_array_with_prefix(compiler, i + 1, violations);
        wrong_item->prefix[i] = ls_not(compiler, array->prefix[i]);
        wrong_item->least = (int)i + 1;
    }
    if ((size_t)array->most > array->prefix_count)
        add_counterexample(
            compiler, array,
            (ls_condition){.first_index = (int)array->prefix_count, .value = array->rest},
            violations);
    for (size_t i = 0; i < array->witness_count && ls_schema_spend(compiler, 1); i++)
        add_array_with_prefix(compiler, array->witnesses[i].first_index, violations)->rest =
            ls_not(compiler, array->witnesses[i].value);
}

static void add_object_violations(ls_schema_compiler *compiler, const ls_shape *object,
                                  ls_shapes *violations) {
    for (size_t i = 0; i < object->property_count && ls_schema_spend(compiler, 1); i++) {
        /* A required property may be wrong or absent, and an optional one must be there. */
        ls_property property = object->properties[i];
        if (property.required || property.value != compiler->anything)
            ls_add_shape(compiler, violations,
                         ls_object_with(compiler, (ls_property){property.name,
                                                                ls_not(compiler, property.value),
                                                                .required = !property.required}));
    }
    ls_rule other_names = object->other_count ? ls_other_names(compiler, object) : LS_RULE_NOTHING;
    for (size_t i = 0; i < object->other_count && ls_schema_spend(compiler, 1); i++) {
        ls_condition condition = object->others[i];
        condition.names = ls_common_texts(compiler, condition.names, other_names);
        add_counterexample(compiler, object, condition, violations);
    }
    for (size_t i = 0; i < object->witness_count && ls_schema_spend(compiler, 1); i++) {
        ls_condition no_witness = object->witnesses[i];
        no_witness.value = ls_not(compiler, no_witness.value);
        ls_add_shape(compiler, violations, ls_object_with_others(compiler, no_witness));
    }
}

void ls_subtract_shape(ls_schema_compiler *compiler, const ls_shape *first, const ls_shape *second,
                       ls_shapes *result) {
    if (first == second)
        return;
    if (!ls_intersect_shapes(compiler, first, second)) {
        ls_add_shape(compiler, result, first);
        return;
    }
    /* A value lacks a shape if it violates any one of its constraints. */
    ls_shapes violations = {0};
    if (second->least > 0)
        add_violation(compiler, second, &violations)->most = second->least - 1;
    if (second->most != LS_UNBOUNDED) {
        ls_shape *too_many = add_violation(compiler, second, &violations);
        too_many->least = second->most + 1;
        too_many->min_properties = compiler->keyword;
    }
    if (second->is_object)
        add_object_violations(compiler, second, &violations);
    else
        add_array_violations(compiler, second, &violations);
    if (second->unique_items.schema && !first->unique_items.schema)
        ls_schema_fail(compiler, second->unique_items,
                       "cannot be enforced within \"not\", \"if\" or \"oneOf\"");
    for (size_t i = 0; i < violations.count; i++)
        ls_add_shape(compiler, result, ls_intersect_shapes(compiler, first, violations.items[i]));
}
