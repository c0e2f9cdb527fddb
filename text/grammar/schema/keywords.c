/* Reads the keywords that constrain a value directly, or that give subschemas for its members. */
#include <math.h>

#include "text/grammar/schema/compiler.h"

json_t *ls_read_keyword(ls_schema_compiler *compiler, const json_t *schema, const char *keyword) {
    json_t *value = json_object_get(schema, keyword);
    if (ls_is_absent(value))
        return NULL;
    compiler->keyword = (ls_keyword){schema, keyword};
    return value;
}

static int read_count(ls_schema_compiler *compiler, const json_t *schema, const char *keyword,
                      int fallback) {
    const json_t *value = ls_read_keyword(compiler, schema, keyword);
    double count = json_number_value(value);
    if (json_is_number(value) && count >= 0 && count == floor(count))
        return (int)fmin(count, LS_UNBOUNDED);
    if (value)
        ls_schema_reject(compiler, "a whole number that is not negative");
    return fallback;
}

static bool read_flag(ls_schema_compiler *compiler, const json_t *schema, const char *keyword) {
    const json_t *value = ls_read_keyword(compiler, schema, keyword);
    if (value && !json_is_boolean(value))
        ls_schema_reject(compiler, "true or false");
    return json_is_true(value);
}

static json_t *read_object(ls_schema_compiler *compiler, const json_t *schema,
                           const char *keyword) {
    json_t *value = ls_read_keyword(compiler, schema, keyword);
    if (value && !json_is_object(value))
        ls_schema_reject(compiler, "an object");
    return value;
}

static ls_subschema *read_subschema(ls_schema_compiler *compiler, const json_t *schema,
                                    const char *keyword) {
    return ls_subschema_of(compiler, ls_read_keyword(compiler, schema, keyword));
}

ls_rule ls_read_pattern(ls_schema_compiler *compiler, ls_span pattern, ls_regex_mode mode) {
    ls_rule rule = LS_RULE_NOTHING;
    ls_error error;
    if (ls_schema_spend(compiler, 1) &&
        !ls_rule_regex(compiler->builder, pattern, mode, &rule, &error))
        ls_schema_fail(compiler, compiler->keyword, "cannot be enforced: %s", error.message);
    return rule;
}

static ls_rule read_strings(ls_schema_compiler *compiler, const json_t *schema) {
    int least = read_count(compiler, schema, "minLength", 0);
    int most = read_count(compiler, schema, "maxLength", LS_UNBOUNDED);
    ls_rule strings =
        least <= most ? ls_rule_any_text(compiler->builder, least, most) : LS_RULE_NOTHING;
    const json_t *pattern = ls_read_keyword(compiler, schema, "pattern");
    ls_rule matching = compiler->any_text;
    if (json_is_string(pattern))
        matching = ls_read_pattern(compiler, ls_string_span(pattern), LS_REGEX_SEARCH);
    else if (pattern)
        ls_schema_reject(compiler, "a string");
    const char *format = json_string_value(ls_read_keyword(compiler, schema, "format"));
    if (format) {
        /* A format that contradicts the pattern is only a label, as with zod's local times. */
        ls_rule both = ls_common_texts(compiler, matching, ls_strings_of_format(compiler, format));
        matching = both != LS_RULE_NOTHING ? both : matching;
    }
    return ls_common_texts(compiler, strings, matching);
}

static ls_rule read_numbers(ls_schema_compiler *compiler, const json_t *schema, ls_rule numbers) {
    static const char *const keywords[2][2] = {{"minimum", "exclusiveMinimum"},
                                               {"maximum", "exclusiveMaximum"}};
    for (int is_maximum = 0; is_maximum < 2; is_maximum++) {
        /* In draft 4, the second keyword is a flag that makes the first one exclusive. */
        bool flagged = json_is_true(json_object_get(schema, keywords[is_maximum][1]));
        for (int exclusive = 0; exclusive < 2; exclusive++) {
            const json_t *bound =
                ls_read_keyword(compiler, schema, keywords[is_maximum][exclusive]);
            if (json_is_number(bound))
                numbers = ls_common_texts(
                    compiler, numbers,
                    ls_numbers_within(compiler, bound, is_maximum, exclusive || flagged));
            else if (bound && !(exclusive && json_is_boolean(bound)))
                ls_schema_reject(compiler, "a number");
        }
    }
    const json_t *step = ls_read_keyword(compiler, schema, "multipleOf");
    if (json_number_value(step) > 0)
        numbers = ls_common_texts(compiler, numbers, ls_multiples_of(compiler, step));
    else if (step)
        ls_schema_reject(compiler, "a number above 0");
    return numbers;
}

static const ls_shape *read_array(ls_schema_compiler *compiler, const json_t *schema) {
    ls_shape *array = LS_SCHEMA_COPY(compiler, &compiler->any_array);
    array->least = read_count(compiler, schema, "minItems", 0);
    array->most = read_count(compiler, schema, "maxItems", LS_UNBOUNDED);
    /* Before draft 2020-12, prefixItems and items were called items and additionalItems. */
    bool is_older = json_is_array(json_object_get(schema, "items"));
    const json_t *prefix = ls_read_keyword(compiler, schema, is_older ? "items" : "prefixItems");
    if (prefix && !json_is_array(prefix))
        ls_schema_reject(compiler, "an array");
    array->prefix_count = json_array_size(prefix);
    array->prefix = ls_schema_alloc(compiler, array->prefix_count, sizeof(ls_subschema *));
    for (size_t i = 0; i < array->prefix_count; i++)
        array->prefix[i] = ls_subschema_of(compiler, json_array_get(prefix, i));
    array->rest = read_subschema(compiler, schema, is_older ? "additionalItems" : "items");
    if (read_flag(compiler, schema, "uniqueItems") && array->most > 1)
        array->unique_items = compiler->keyword;

    const json_t *contains = ls_read_keyword(compiler, schema, "contains");
    if (contains) {
        ls_condition witness = {.value = ls_subschema_of(compiler, contains),
                                .origin = compiler->keyword};
        int least = read_count(compiler, schema, "minContains", 1);
        if (least > 1 || ls_read_keyword(compiler, schema, "maxContains"))
            ls_schema_fail(compiler, compiler->keyword, "cannot be enforced");
        array->witnesses = LS_SCHEMA_COPY(compiler, &witness);
        array->witness_count = least > 0;
    }
    bool is_plain = !array->least && array->most == LS_UNBOUNDED && !prefix && !contains &&
                    array->rest == compiler->anything && !array->unique_items.schema;
    if (is_plain)
        return &compiler->any_array;
    return array->least <= array->most ? array : NULL;
}

ls_shape *ls_read_required(ls_schema_compiler *compiler, const json_t *names) {
    ls_property *properties = ls_schema_alloc(compiler, json_array_size(names), sizeof *properties);
    json_t *seen = json_object(), *name;
    size_t index, count = 0;
    json_array_foreach (names, index, name) {
        ls_span text = ls_string_span(name);
        if (!json_is_string(name) || strlen(text.text) != text.bytes)
            ls_schema_reject(compiler, "an array of property names");
        else if (!json_object_get(seen, text.text))
            properties[count++] = (ls_property){text, compiler->anything, .required = true};
        json_object_set_nocheck(seen, text.text, json_true());
    }
    json_decref(seen);
    ls_shape *object = LS_SCHEMA_COPY(compiler, &compiler->any_object);
    ls_set_properties(compiler, object, properties, count);
    return object;
}

/* Reads patternProperties and additionalProperties. Returns the names that they evaluate. */
static ls_rule read_other_members(ls_schema_compiler *compiler, const json_t *schema,
                                  ls_shape *object) {
    json_t *patterns = read_object(compiler, schema, "patternProperties"), *value;
    const char *pattern;
    object->others =
        ls_schema_alloc(compiler, json_object_size(patterns) + 1, sizeof(ls_condition));
    ls_rule *names = ls_schema_alloc(compiler, json_object_size(patterns), sizeof *names);
    json_object_foreach (patterns, pattern, value) {
        ls_condition *condition = &object->others[object->other_count];
        condition->names = names[object->other_count++] =
            ls_read_pattern(compiler, ls_span_of(pattern), LS_REGEX_SEARCH);
        condition->value = ls_subschema_of(compiler, value);
    }
    ls_rule matched = ls_rule_choice(compiler->builder, names, object->other_count);
    for (size_t i = 0; i < object->property_count; i++) {
        ls_property *property = &object->properties[i];
        property->value =
            ls_both(compiler, property->value, ls_other_value(compiler, object, property->name));
    }
    const json_t *additional = ls_read_keyword(compiler, schema, "additionalProperties");
    if (!additional)
        return matched;
    object->others[object->other_count++] =
        (ls_condition){.names = ls_texts_except(compiler, compiler->any_text, matched),
                       .value = ls_subschema_of(compiler, additional)};
    return compiler->any_text;
}

static ls_shape *read_properties(ls_schema_compiler *compiler, const json_t *schema, bool declare) {
    ls_shape *object = LS_SCHEMA_COPY(compiler, &compiler->any_object);
    json_t *declared = read_object(compiler, schema, "properties"), *value;
    const char *name;
    ls_property *properties =
        ls_schema_alloc(compiler, json_object_size(declared), sizeof *properties);
    size_t count = 0;
    json_object_foreach (declared, name, value) {
        bool required = json_is_true(json_object_get(value, "required")); /* as in draft 3 */
        properties[count++] =
            (ls_property){ls_span_of(name), ls_subschema_of(compiler, value), required, declare};
    }
    ls_set_properties(compiler, object, properties, count);
    object->evaluated = read_other_members(compiler, schema, object);
    if (compiler->tracks_evaluated)
        object->evaluated = LS_CHOICE(
            compiler->builder, object->evaluated,
            ls_texts_except(compiler, compiler->any_text, ls_other_names(compiler, object)));
    return object;
}

static void find_tag(const json_t *schema, ls_shape *object) {
    for (size_t i = 0; i < object->property_count && !object->tag; i++) {
        const ls_property *property = &object->properties[i];
        const json_t *keywords =
            json_object_get(json_object_get(schema, "properties"), property->name.text);
        const json_t *listed = json_object_get(keywords, "enum");
        const json_t *tag = json_array_size(listed) == 1 ? json_array_get(listed, 0)
                                                         : json_object_get(keywords, "const");
        if (json_is_string(tag) && !json_object_get(keywords, "$ref")) {
            object->tag_name = property->name;
            object->tag = tag;
        }
    }
}

static const ls_shape *read_members(ls_schema_compiler *compiler, const json_t *schema,
                                    bool declare) {
    ls_shape *object = read_properties(compiler, schema, declare);
    object->most = read_count(compiler, schema, "maxProperties", LS_UNBOUNDED);
    object->least = read_count(compiler, schema, "minProperties", 0);
    object->min_properties = compiler->keyword;

    const json_t *required = ls_read_keyword(compiler, schema, "required");
    if (required && !json_is_array(required) && !json_is_boolean(required))
        ls_schema_reject(compiler, "an array of property names");
    ls_shape *names = ls_read_required(compiler, required);
    find_tag(schema, names);
    ls_rule allowed_names =
        ls_expand(compiler, read_subschema(compiler, schema, "propertyNames"))->scalars[LS_STRINGS];
    if (allowed_names != compiler->any_text) {
        ls_condition others = {ls_texts_except(compiler, compiler->any_text, allowed_names),
                               .value = compiler->nothing};
        const ls_shape *allowed =
            ls_intersect_shapes(compiler, names, ls_object_with_others(compiler, others));
        return allowed ? ls_intersect_shapes(compiler, object, allowed) : NULL;
    }
    bool is_plain = !object->least && object->most == LS_UNBOUNDED && !object->property_count &&
                    !object->other_count && !names->property_count;
    return is_plain ? &compiler->any_object : ls_intersect_shapes(compiler, object, names);
}

static const ls_shape *constant_shape(ls_schema_compiler *compiler, const json_t *value) {
    size_t count = 0;
    json_t *member;
    if (json_is_array(value)) {
        ls_shape *array = LS_SCHEMA_COPY(compiler, &compiler->any_array);
        array->prefix = ls_schema_alloc(compiler, json_array_size(value), sizeof(ls_subschema *));
        json_array_foreach (value, count, member)
            array->prefix[array->prefix_count++] = ls_constant(compiler, member);
        array->least = array->most = (int)array->prefix_count;
        return array;
    }
    ls_shape *object = ls_object_with_others(
        compiler, (ls_condition){compiler->any_text, .value = compiler->nothing});
    ls_property *properties =
        ls_schema_alloc(compiler, json_object_size(value), sizeof *properties);
    const char *name;
    json_object_foreach ((json_t *)value, name, member)
        properties[count++] = (ls_property){ls_span_of(name), ls_constant(compiler, member),
                                            .required = true, .declared = true};
    ls_set_properties(compiler, object, properties, count);
    return object;
}

ls_value_set *ls_constant_values(ls_schema_compiler *compiler, const json_t *value) {
    ls_grammar_builder *builder = compiler->builder;
    ls_value_set *set = ls_schema_alloc(compiler, 1, sizeof *set);
    if (json_is_null(value))
        set->scalars[LS_NULLS] = ls_rule_string(builder, "null");
    else if (json_is_boolean(value))
        set->scalars[LS_BOOLEANS] = ls_rule_string(builder, json_is_true(value) ? "true" : "false");
    else if (json_is_number(value))
        set->scalars[LS_NUMBERS] = ls_number_equal_to(compiler, value);
    else if (json_is_string(value))
        set->scalars[LS_STRINGS] = ls_rule_text(builder, ls_string_span(value));
    else
        ls_add_shape(compiler, &set->shapes, constant_shape(compiler, value));
    return set;
}

static ls_value_set *read_enum(ls_schema_compiler *compiler, const json_t *schema) {
    const json_t *listed = ls_read_keyword(compiler, schema, "enum");
    if (!listed)
        return compiler->all_values;
    if (!json_is_array(listed))
        ls_schema_reject(compiler, "an array");
    size_t count = 0;
    ls_value_set **sets =
        ls_schema_alloc(compiler, json_array_size(listed), sizeof(ls_value_set *));
    for (; count < json_array_size(listed) && ls_schema_spend(compiler, 1); count++)
        sets[count] = ls_constant_values(compiler, json_array_get(listed, count));
    ls_value_set *values = ls_unite(compiler, sets, count);
    values->listed = listed;
    return values;
}

/* Bit numbers. The scalar types come first, in the order of ls_value_set. */
enum { INTEGER = LS_SCALAR_TYPES, ARRAY, OBJECT, TYPE_COUNT };

/* Returns a bit for each type that the schema allows. */
static unsigned read_types(ls_schema_compiler *compiler, const json_t *schema) {
    static const char *const names[TYPE_COUNT] = {"null",    "boolean", "number", "string",
                                                  "integer", "array",   "object"};
    const json_t *types = ls_read_keyword(compiler, schema, "type");
    if (!types)
        return (1U << TYPE_COUNT) - 1;
    unsigned allowed = 0;
    for (size_t i = 0; i < (json_is_array(types) ? json_array_size(types) : 1); i++) {
        ls_span name = ls_string_span(json_is_array(types) ? json_array_get(types, i) : types);
        int type = 0;
        while (type < TYPE_COUNT && !ls_spans_equal(name, ls_span_of(names[type])))
            type++;
        if (type == TYPE_COUNT)
            ls_schema_reject(compiler, "string, number, integer, boolean, null, array or object");
        allowed |= 1U << type;
    }
    return allowed | read_flag(compiler, schema, "nullable") << LS_NULLS; /* from OpenAPI 3.0 */
}

ls_value_set *ls_read_assertions(ls_schema_compiler *compiler, const json_t *schema, bool declare) {
    const ls_value_set *all = compiler->all_values;
    ls_value_set *set = ls_schema_alloc(compiler, 1, sizeof *set);
    unsigned types = read_types(compiler, schema);
    for (int type = 0; type < LS_SCALAR_TYPES; type++)
        set->scalars[type] = types >> type & 1 ? all->scalars[type] : LS_RULE_NOTHING;
    if (types >> INTEGER & 1 && set->scalars[LS_NUMBERS] == LS_RULE_NOTHING)
        set->scalars[LS_NUMBERS] = compiler->integers;
    if (set->scalars[LS_NUMBERS] != LS_RULE_NOTHING)
        set->scalars[LS_NUMBERS] = read_numbers(compiler, schema, set->scalars[LS_NUMBERS]);
    if (types >> LS_STRINGS & 1)
        set->scalars[LS_STRINGS] = read_strings(compiler, schema);
    if (types >> ARRAY & 1)
        ls_add_shape(compiler, &set->shapes, read_array(compiler, schema));
    if (types >> OBJECT & 1)
        ls_add_shape(compiler, &set->shapes, read_members(compiler, schema, declare));
    bool allows_all = !memcmp(set->scalars, all->scalars, sizeof set->scalars) &&
                      set->shapes.count == 2 && set->shapes.items[0] == &compiler->any_array &&
                      set->shapes.items[1] == &compiler->any_object;
    if (allows_all)
        set = compiler->all_values;
    set = ls_intersect(compiler, set, read_enum(compiler, schema));
    const json_t *constant = json_object_get(schema, "const");
    return constant ? ls_intersect(compiler, set, ls_constant_values(compiler, constant)) : set;
}
