#include "launch/api/fields/constraint.h"

#include <stdlib.h>

#include "launch/api/common/objects.h"
#include "text/output/tools.h"

/* Appends a copy of a string without NUL to the constraint's texts, which have room for it. */
static void add_text(ls_fields *fields, const char *key, const json_t *value, const char *expected,
                     output_constraint *constraint) {
    if (is_plain_string(value))
        constraint->texts[constraint->text_count++] = ls_format("%s", json_string_value(value));
    else
        ls_fields_reject(fields, key, value, expected);
}

/* Takes the field `key`, if it is there, as a constraint of this kind. `path` is its whole name. As
 * in vLLM, a schema may also be given as JSON text. */
static void read_content(ls_fields *fields, const char *key, const char *path, content_kind kind,
                         output_constraint *constraint) {
    const json_t *value = ls_field(fields, key);
    if (value && constraint->content != ANY_CONTENT)
        ls_fields_fail(fields, "%s cannot be combined with %s", key, constraint->field);
    if (!value || fields->failed)
        return;
    constraint->content = kind;
    constraint->field = path;
    constraint->texts = (char **)ls_alloc(json_array_size(value) + 1, sizeof(char *));
    if (kind == JSON_SCHEMA_CONTENT && json_is_object(value)) {
        constraint->texts[constraint->text_count++] = to_json_text(value);
        if (!constraint->texts[0])
            ls_fields_fail(fields, "%s does not fit in memory", key);
    } else if (kind == JSON_SCHEMA_CONTENT) {
        add_text(fields, key, value, "a JSON schema", constraint);
    } else if (kind == REGEX_CONTENT) {
        add_text(fields, key, value, "a string without NUL", constraint);
    } else if (kind == CHOICE_CONTENT) {
        if (json_array_size(value) == 0)
            ls_fields_reject(fields, key, value, "a list of at least one string");
        for (size_t i = 0; i < json_array_size(value) && !fields->failed; i++)
            add_text(fields, key, json_array_get(value, i), "strings without NUL", constraint);
    }
}

/* The schema is enforced whether it is `strict` or not. */
static void read_json_schema(ls_fields *fields, void *constraint) {
    refuse_other_fields(fields, " name description strict schema ");
    ls_field_required(fields, "schema");
    read_content(fields, "schema", "response_format.json_schema.schema", JSON_SCHEMA_CONTENT,
                 constraint);
}

static void read_response_format(ls_fields *fields, void *constraint) {
    static const char *const types[] = {[ANY_CONTENT] = "text",
                                        [JSON_OBJECT_CONTENT] = "json_object",
                                        [JSON_SCHEMA_CONTENT] = "json_schema",
                                        NULL};
    int type = read_word(fields, "type", types, WORD_REQUIRED);
    refuse_other_fields(fields, type == JSON_SCHEMA_CONTENT ? " type json_schema " : " type ");
    if (type == JSON_OBJECT_CONTENT)
        read_content(fields, "type", "response_format", JSON_OBJECT_CONTENT, constraint);
    else if (type == JSON_SCHEMA_CONTENT && ls_field_required(fields, "json_schema"))
        read_object(fields, "json_schema", read_json_schema, constraint);
}

static void read_structured_outputs(ls_fields *fields, void *constraint) {
    refuse_other_fields(fields, " json json_object regex choice disable_fallback"
                                " disable_any_whitespace disable_additional_properties ");
    require_default(fields, "disable_any_whitespace", "false");
    require_default(fields, "disable_additional_properties", "false");
    if (ls_field_flag(fields, "json_object", false))
        read_content(fields, "json_object", "structured_outputs.json_object", JSON_OBJECT_CONTENT,
                     constraint);
    read_content(fields, "json", "structured_outputs.json", JSON_SCHEMA_CONTENT, constraint);
    read_content(fields, "regex", "structured_outputs.regex", REGEX_CONTENT, constraint);
    read_content(fields, "choice", "structured_outputs.choice", CHOICE_CONTENT, constraint);
}

void read_content_constraint(ls_fields *fields, output_constraint *constraint) {
    read_object(fields, "response_format", read_response_format, constraint);
    read_object(fields, "structured_outputs", read_structured_outputs, constraint);
    read_content(fields, "guided_json", "guided_json", JSON_SCHEMA_CONTENT, constraint);
    read_content(fields, "guided_regex", "guided_regex", REGEX_CONTENT, constraint);
    read_content(fields, "guided_choice", "guided_choice", CHOICE_CONTENT, constraint);
}

static void read_function_name(ls_fields *fields, void *context) {
    output_constraint *constraint = context;
    const json_t *name = read_plain_string(fields, "name");
    constraint->tool_choice = LS_TOOL_CHOICE_NAMED;
    constraint->tool_name = ls_format("%s", ls_string_span(name).text);
}

static void read_named_choice(ls_fields *fields, void *constraint) {
    require_default(fields, "type", "\"function\"");
    ls_field_required(fields, "function");
    read_object(fields, "function", read_function_name, constraint);
}

void read_tool_constraint(ls_fields *fields, output_constraint *constraint) {
    static const char *const modes[] = {[LS_TOOL_CHOICE_AUTO] = "auto",
                                        [LS_TOOL_CHOICE_NONE] = "none",
                                        [LS_TOOL_CHOICE_REQUIRED] = "required",
                                        NULL};
    if (json_is_object(ls_field(fields, "tool_choice")))
        read_object(fields, "tool_choice", read_named_choice, constraint);
    else
        constraint->tool_choice = read_word(fields, "tool_choice", modes, LS_TOOL_CHOICE_AUTO);
    const json_t *tools = ls_field(fields, "tools");
    if (tools && !json_is_array(tools))
        ls_fields_reject(fields, "tools", tools, "a list");
    if (constraint->tool_choice == LS_TOOL_CHOICE_NONE)
        return;
    if (json_array_size(tools) > 0)
        constraint->tools_json = to_json_text(tools);
    else if (constraint->tool_choice != LS_TOOL_CHOICE_AUTO)
        ls_fields_fail(fields, "tool_choice asks for a call, but there are no tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        constraint->has_strict_tool |= ls_is_strict_tool(json_array_get(tools, i));
}

bool needs_grammar(const output_constraint *constraint) {
    return constraint->content != ANY_CONTENT || constraint->has_strict_tool ||
           constraint->tool_choice == LS_TOOL_CHOICE_REQUIRED ||
           constraint->tool_choice == LS_TOOL_CHOICE_NAMED;
}

void clear_constraint(output_constraint *constraint) {
    for (int i = 0; i < constraint->text_count; i++)
        free(constraint->texts[i]);
    free((void *)constraint->texts);
    free(constraint->tool_name);
    free(constraint->tools_json);
    *constraint = (output_constraint){0};
}
