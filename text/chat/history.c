/* `run` is the context of one rendering. Text is "tainted" if it came from the request, so that it
 * may not become a control token; the markup that is written here is not. What is written between
 * ls_begin_string and ls_end_string becomes a string instead of output. */
#include "text/chat/history.h"

#include "text/chat/messages.h"
#include "text/jinja/text.h"
#include "text/output/forms.h"

static void write_markup(ls_run *run, const char *text) {
    ls_write_text(run, text, /*tainted=*/false);
}

static void write_pattern(ls_run *run, const char *pattern) {
    write_markup(run, ls_spell_markup(pattern).text);
}

/* Writes a string as it is, and any other value as JSON. */
static void write_json(ls_run *run, ls_value value) {
    ls_write(run,
             value.kind == LS_STRING ? value : ls_to_json(run, value, ls_default_json_style()));
}

/* Writes a call of a form whose arguments are JSON. */
static void write_call(ls_run *run, const ls_call_form *form, ls_value name, ls_value arguments) {
    if (form->shape == LS_CALL_IS_JSON) {
        write_markup(run, "{\"name\": ");
        ls_write(run, ls_to_json(run, name, ls_default_json_style()));
        write_markup(run, ", \"");
        write_markup(run, form->arguments_key);
        write_markup(run, "\": ");
        write_json(run, arguments);
        write_markup(run, "}");
        return;
    }
    ls_spelling header = ls_spell_markup(form->header);
    const char *after_name = ls_split_spelling(&header, LS_AT_NAME);
    write_markup(run, header.text);
    ls_write(run, name);
    write_markup(run, after_name);
    write_json(run, arguments);
    write_pattern(run, form->footer);
}

static void write_calls(ls_run *run, const ls_call_form *form, ls_value calls) {
    for (size_t i = 0; i < calls.count; i++) {
        if (i > 0)
            write_pattern(run, form->separator ? form->separator : form->block_separator);
        if (i == 0 || !form->separator)
            write_pattern(run, form->open);
        ls_value function = ls_get_field(run, calls.items[i], "function");
        write_call(run, form, ls_get_field(run, function, "name"),
                   ls_get_field(run, function, "arguments"));
        if (i + 1 == calls.count || !form->separator)
            write_pattern(run, form->close);
    }
}

/* Appends a message's calls to its content, as the model would have written them. */
static ls_value move_calls_to_content(ls_run *run, const ls_call_form *form, ls_value message) {
    ls_value content = ls_get_field(run, message, "content");
    size_t string_start = ls_begin_string(run);
    if (ls_is_truthy(content)) {
        ls_write(run, content);
        write_pattern(run, form->block_separator);
    }
    write_calls(run, form, ls_get_field(run, message, "tool_calls"));
    ls_set_field(run, message, "content", ls_end_string(run, string_start));
    return ls_copy_without(run, message, "tool_calls");
}

/* Appends a part such as {"type": "text", "text": TEXT} to a list. */
static void add_part(ls_run *run, ls_value *parts, const char *type, ls_value text) {
    ls_value part = ls_new_dict(run, /*capacity=*/2);
    ls_set_field(run, part, "type", ls_literal_string(type));
    ls_set_field(run, part, type, text);
    ls_list_append(run, parts, part);
}

ls_value ls_place_reasoning_and_calls(ls_run *run, const ls_template_profile *profile,
                                      ls_value message) {
    bool has_calls = ls_is_truthy(ls_get_field(run, message, "tool_calls"));
    if (has_calls && profile->needs_calls_in_content)
        message = move_calls_to_content(run, ls_call_form_of(&profile->format), message);
    ls_value reasoning = ls_get_field(run, message, "reasoning_content"),
             content = ls_get_field(run, message, "content");
    if (!ls_is_truthy(reasoning))
        return message;
    if (has_calls && profile->needs_text_in_reasoning && ls_is_truthy(content)) {
        reasoning =
            ls_concatenate(run, ls_concatenate(run, reasoning, ls_literal_string("\n\n")), content);
        ls_set_field(run, message, "thinking", reasoning);
        ls_set_field(run, message, "reasoning_content", reasoning);
        return ls_copy_without(run, message, "content");
    }
    if (profile->reasoning_place == LS_REASONING_IN_FIELD) {
        ls_set_field(run, message, "reasoning", reasoning);
    } else if (profile->reasoning_place == LS_REASONING_IN_PART) {
        ls_value parts = ls_empty_sequence(LS_LIST);
        add_part(run, &parts, "thinking", reasoning);
        if (ls_is_truthy(content))
            add_part(run, &parts, "text", content);
        ls_set_field(run, message, "content", parts);
    }
    return message;
}

/* Gives a call the id that the model would have, unless it has such an id, and returns its id. */
static ls_value name_call_id(ls_run *run, ls_value call, int64_t number) {
    static const char prefix[] = "functions.";
    ls_value id = ls_get_field(run, call, "id");
    if (id.kind == LS_STRING && ls_begins_with(ls_bytes_of(id), ls_span_of(prefix)))
        return id;
    size_t string_start = ls_begin_string(run);
    write_markup(run, prefix);
    ls_write(run, ls_get_field(run, ls_get_field(run, call, "function"), "name"));
    write_markup(run, ":");
    ls_write_value(run, ls_integer(number));
    id = ls_end_string(run, string_start);
    ls_set_field(run, call, "id", id);
    return id;
}

void ls_name_call_ids(ls_run *run, ls_value messages) {
    ls_table *new_ids = ls_new_dict(run, /*capacity=*/0).table;
    int64_t call_count = 0;
    for (size_t i = 0; i < messages.count; i++) {
        ls_value calls = ls_get_field(run, messages.items[i], "tool_calls");
        for (size_t j = 0; j < calls.count; j++) {
            ls_value old_id = ls_get_field(run, calls.items[j], "id");
            ls_value new_id = name_call_id(run, calls.items[j], call_count++);
            if (old_id.kind == LS_STRING)
                ls_table_set(run, new_ids, old_id, new_id);
        }
        ls_value id = ls_get_field(run, messages.items[i], "tool_call_id");
        id = id.kind == LS_STRING ? ls_table_get(run, new_ids, id) : ls_absent();
        if (id.kind != LS_ABSENT)
            ls_set_field(run, messages.items[i], "tool_call_id", id);
    }
}

/* Returns the first message if it is a system message. Otherwise it puts an empty one first. */
static ls_value system_message(ls_run *run, ls_value variables) {
    ls_value messages = ls_get_field(run, variables, "messages"),
             role = ls_literal_string("system");
    if (ls_equal(run, ls_get_field(run, messages.items[0], "role"), role))
        return messages.items[0];
    ls_value message = ls_new_dict(run, /*capacity=*/3), longer = ls_empty_sequence(LS_LIST);
    ls_set_field(run, message, "role", role);
    ls_set_field(run, message, "content", ls_literal_string(""));
    ls_list_append(run, &longer, message);
    ls_list_extend(run, &longer, messages.items, messages.count);
    ls_set_field(run, variables, "messages", longer);
    return message;
}

/* Writes a heading and the function's field `key`, if it has that. */
static void write_tool_field(ls_run *run, ls_value function, const char *heading, const char *key) {
    ls_value value = ls_get_field(run, function, key);
    if (!ls_is_given(value))
        return;
    write_markup(run, heading);
    write_json(run, value);
    write_markup(run, "\n");
}

/* Returns a system prompt followed by a list of the functions and the form of a call. The layout is
 * the one that DeepSeek documents for its models. */
static ls_value describe_tools(ls_run *run, const ls_call_form *form, ls_value prompt,
                               ls_value functions) {
    size_t string_start = ls_begin_string(run);
    if (ls_is_truthy(prompt)) {
        ls_write_value(run, prompt);
        write_markup(run, "\n\n");
    }
    write_markup(run, "## Tools\nYou can call these tools:\n");
    for (size_t i = 0; i < functions.count; i++) {
        write_tool_field(run, functions.items[i], "\n### ", "name");
        write_tool_field(run, functions.items[i], "Description: ", "description");
        write_tool_field(run, functions.items[i], "\nParameters: ", "parameters");
    }
    write_markup(run,
                 "\nWrite a call exactly like this, with the tool's name and with arguments in "
                 "JSON that match its parameters:\n");
    write_pattern(run, form->open);
    write_call(run, form, ls_literal_string("tool_name"), ls_literal_string("{...}"));
    write_pattern(run, form->close);
    return ls_end_string(run, string_start);
}

void ls_place_tools(ls_run *run, const ls_template_profile *profile, ls_value variables) {
    ls_value tools = ls_get_field(run, variables, "tools");
    if (!ls_is_truthy(tools) || profile->tools_place == LS_TOOLS_IN_VARIABLE)
        return;
    if (profile->tools_place == LS_TOOLS_IN_OTHER_VARIABLE) {
        ls_set_field(run, variables, profile->tools_variable, tools);
        return;
    }
    ls_value functions = ls_empty_sequence(LS_LIST), system = system_message(run, variables);
    for (size_t i = 0; i < tools.count; i++)
        ls_list_append(run, &functions, ls_get_field(run, tools.items[i], "function"));
    if (profile->tools_place == LS_TOOLS_IN_SYSTEM_FIELD)
        ls_set_field(run, system, "tools", ls_to_json(run, functions, ls_default_json_style()));
    else
        ls_set_field(run, system, "content",
                     describe_tools(run, ls_call_form_of(&profile->format),
                                    ls_get_field(run, system, "content"), functions));
}
