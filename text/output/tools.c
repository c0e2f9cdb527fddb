#include "text/output/tools.h"

#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"

#define ALL_TYPES (~0U)

/* Limits the work for one argument, since references may form cycles, and a server runs the parser
 * on the thread that serves all its clients. A subschema costs VISIT_STEPS, and one more step for
 * each item of its lists and each byte of its reference. */
enum { MAX_STEPS = 1 << 16, VISIT_STEPS = 256 };

void ls_set_reply_tools(ls_reply_format *format, const json_t *tools) {
    format->tool_names = ls_alloc(json_array_size(tools) + 1, sizeof(char *));
    format->tools = ls_alloc(1, sizeof *format->tools);
    format->tools->by_name = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        const char *name =
            json_string_value(json_object_get(json_object_get(tool, "function"), "name"));
        format->tool_names[i] = ls_format("%s", name);
        if (!json_object_get(format->tools->by_name, name))
            json_object_set(format->tools->by_name, name, tool);
    }
}

void ls_reply_format_free(ls_reply_format *format) {
    for (char **name = format->tool_names; name && *name; name++)
        free(*name);
    free((void *)format->tool_names);
    if (format->tools)
        json_decref(format->tools->by_name);
    free(format->tools);
    *format = (ls_reply_format){0};
}

bool ls_is_offered_tool(const ls_reply_format *format, ls_span name) {
    if (name.bytes == 0 || !format->tool_names)
        return name.bytes > 0;
    for (char **offered = format->tool_names; *offered; offered++)
        if (ls_spans_equal(ls_span_of(*offered), name))
            return true;
    return false;
}

bool ls_is_strict_tool(const json_t *tool) {
    return json_is_true(json_object_get(tool, "strict")) ||
           json_is_true(json_object_get(json_object_get(tool, "function"), "strict"));
}

const json_t *ls_tool_parameters(const json_t *tool) {
    const json_t *parameters = json_object_get(json_object_get(tool, "function"), "parameters");
    return ls_is_absent(parameters) ? NULL : parameters;
}

/* Stands in for json_object_getn, which Jansson 2.13 lacks. */
static const json_t *member(const json_t *object, ls_span key) {
    char *name = ls_format("%.*s", (int)key.bytes, key.text);
    const json_t *value = json_object_get(object, name);
    free(name);
    return value;
}

/* Returns the subschema that a reference such as "#/$defs/Place" names, or NULL. */
static const json_t *follow_reference(const json_t *root, const char *reference) {
    if (!reference || *reference++ != '#')
        return NULL;
    while (*reference == '/') {
        ls_span key = {reference + 1, strcspn(reference + 1, "/")};
        root = json_is_array(root) ? json_array_get(root, strtoul(key.text, NULL, 10))
                                   : member(root, key);
        reference = key.text + key.bytes;
    }
    return *reference ? NULL : root;
}

static unsigned types_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"string", LS_TYPE_BIT(JSON_STRING)},
                 {"integer", LS_TYPE_BIT(JSON_INTEGER)},
                 {"number", LS_TYPE_BIT(JSON_INTEGER) | LS_TYPE_BIT(JSON_REAL)},
                 {"boolean", LS_TYPE_BIT(JSON_TRUE)},
                 {"null", LS_TYPE_BIT(JSON_NULL)},
                 {"array", LS_TYPE_BIT(JSON_ARRAY)},
                 {"object", LS_TYPE_BIT(JSON_OBJECT)}};
    for (int i = 0; i < LS_COUNT(known); i++)
        if (ls_spans_equal(ls_string_span(name), ls_span_of(known[i].name)))
            return known[i].types;
    return ALL_TYPES;
}

static unsigned type_of_value(const json_t *value) {
    if (!value)
        return ALL_TYPES;
    return LS_TYPE_BIT(json_is_false(value) ? JSON_TRUE : json_typeof(value));
}

/* Returns the union of the types of a list's items, or all types if there is no list. */
static unsigned types_of_items(const json_t *list, unsigned (*types_of)(const json_t *)) {
    unsigned types = json_is_array(list) ? 0 : ALL_TYPES;
    for (size_t i = 0; i < json_array_size(list); i++)
        types |= types_of(json_array_get(list, i));
    return types;
}

/* Returns the types that a schema's own keywords allow, without those that apply other schemas. */
static unsigned own_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    unsigned types = json_is_array(type) ? types_of_items(type, types_named) : types_named(type);
    if (json_is_true(json_object_get(schema, "nullable"))) /* OpenAPI's keyword */
        types |= LS_TYPE_BIT(JSON_NULL);
    return types & types_of_items(json_object_get(schema, "enum"), type_of_value) &
           type_of_value(json_object_get(schema, "const"));
}

typedef struct {
    const json_t *root;
    size_t steps;
} schema_walk;

/* Counts the work of visiting a subschema, and tells whether it is within the limit. */
static bool may_visit(schema_walk *walk, const json_t *schema) {
    static const char *const lists[] = {"type", "enum", "allOf", "anyOf", "oneOf"};
    if (walk->steps > MAX_STEPS)
        return false;
    walk->steps += VISIT_STEPS + json_string_length(json_object_get(schema, "$ref"));
    for (int i = 0; i < LS_COUNT(lists); i++)
        walk->steps += json_array_size(json_object_get(schema, lists[i]));
    return walk->steps <= MAX_STEPS;
}

/* Returns the types that a schema allows: for its property `key`, or for itself if that is NULL. */
static unsigned allowed_types(schema_walk *walk, const json_t *schema, const ls_span *key) {
    if (json_is_false(schema))
        return 0;
    if (!json_is_object(schema) || !may_visit(walk, schema))
        return ALL_TYPES;
    unsigned types;
    if (key) {
        const json_t *property = member(json_object_get(schema, "properties"), *key);
        types = allowed_types(
            walk, property ? property : json_object_get(schema, "additionalProperties"), NULL);
    } else {
        types = own_types(schema);
    }
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    types &= allowed_types(walk, follow_reference(walk->root, reference), key);
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        types &= allowed_types(walk, json_array_get(all, i), key);
    static const char *const choices[] = {"anyOf", "oneOf"};
    for (int choice = 0; choice < LS_COUNT(choices); choice++) {
        const json_t *branches = json_object_get(schema, choices[choice]);
        unsigned any = json_array_size(branches) ? 0 : ALL_TYPES;
        for (size_t i = 0; i < json_array_size(branches); i++)
            any |= allowed_types(walk, json_array_get(branches, i), key);
        types &= any;
    }
    return types;
}

unsigned ls_argument_types(const struct ls_reply_tools *tools, ls_span tool_name, ls_span key) {
    schema_walk walk = {.root =
                            tools ? ls_tool_parameters(member(tools->by_name, tool_name)) : NULL};
    unsigned types = allowed_types(&walk, walk.root, &key);
    return types ? types : ALL_TYPES;
}

unsigned ls_type_of_json_text(ls_span json) {
    switch (*json.text) {
    case '"':
        return LS_TYPE_BIT(JSON_STRING);
    case '{':
        return LS_TYPE_BIT(JSON_OBJECT);
    case '[':
        return LS_TYPE_BIT(JSON_ARRAY);
    case 't':
    case 'f':
        return LS_TYPE_BIT(JSON_TRUE);
    case 'n':
        return LS_TYPE_BIT(JSON_NULL);
    default:
        return LS_TYPE_BIT(memchr(json.text, '.', json.bytes) ? JSON_REAL : JSON_INTEGER);
    }
}
