/* Validates OpenAI's messages and tools, and converts them to Jinja values. The "profile" says
 * which shape of conversation the chat template needs, and a "call" is a tool call.
 *
 * `run` is the context of one rendering; ls_raise ends it with an error and does not return.
 * LS_ABSENT means no value at all, unlike Python's None and Jinja's Undefined. A value is "given"
 * if it is neither None nor LS_ABSENT. Text is "tainted" if it came from the request, so that it
 * may not become a control token. What is written between ls_begin_string and ls_end_string becomes
 * a string instead of output. */
#include "text/chat/messages.h"

#include "base/fields.h"
#include "base/numbers.h"
#include "text/chat/history.h"
#include "text/jinja/builtins.h"

enum { SHORT_ID_BYTES = 9 };

/* The state of one pass over a conversation's messages. */
typedef struct {
    ls_run *run;
    const ls_template_profile *profile;
    size_t message_index; /* the message that is being validated, for errors */
} message_reader;

ls_value ls_get_field(ls_run *run, ls_value object, const char *key) {
    return object.kind == LS_DICT ? ls_table_get(run, object.table, ls_literal_string(key))
                                  : (ls_value){0};
}

void ls_set_field(ls_run *run, ls_value object, const char *key, ls_value value) {
    ls_table_set(run, object.table, ls_literal_string(key), value);
}

/* Returns whether the value is a string that equals one of the space-separated `words`. */
static bool is_string_in_word_list(ls_value value, const char *words) {
    return value.kind == LS_STRING && ls_is_in_word_list(ls_bytes_of(value), words);
}

ls_value ls_copy_without(ls_run *run, ls_value object, const char *keys) {
    const ls_table *fields = object.table;
    ls_value copy = ls_new_dict(run, fields->count);
    for (size_t i = 0; i < fields->count; i++)
        if (fields->values[i].kind != LS_NONE && !is_string_in_word_list(fields->keys[i], keys))
            ls_table_set(run, copy.table, fields->keys[i], fields->values[i]);
    return copy;
}

/* Validates a role, and returns it, with "developer" as "system" if the template lacks that role.
 * Templates build control tokens such as <|user|> from the role, so the standard roles lose their
 * taint. */
static ls_value adapt_role(const message_reader *reader, ls_value role) {
    if (role.kind != LS_STRING || !role.count)
        ls_raise(reader->run, "`messages[%zu].role` must be a string such as \"user\"",
                 reader->message_index);
    if (reader->profile->lacks_developer_role && is_string_in_word_list(role, "developer"))
        return ls_literal_string("system");
    role.tainted =
        !is_string_in_word_list(role, "system developer user assistant tool observation");
    return role;
}

/* Returns the content as one string, with its text parts joined by newlines, or as LS_ABSENT. */
static ls_value adapt_content(const message_reader *reader, ls_value content) {
    ls_run *run = reader->run;
    if (content.kind == LS_ABSENT || content.kind == LS_STRING)
        return content;
    if (content.kind != LS_LIST)
        ls_raise(run, "`messages[%zu].content` must be a string, a list of text parts, or null",
                 reader->message_index);
    size_t string_start = ls_begin_string(run);
    for (size_t i = 0; i < content.count; i++) {
        ls_value type = ls_get_field(run, content.items[i], "type"),
                 text = ls_get_field(run, content.items[i], "text");
        if (type.kind == LS_STRING && !is_string_in_word_list(type, "text"))
            ls_raise(run,
                     "`messages[%zu].content[%zu]` has the type `%.*s`; only `text` is supported",
                     reader->message_index, i, LS_EXCERPT(ls_bytes_of(type)));
        if (type.kind != LS_STRING || text.kind != LS_STRING)
            ls_raise(run, "`messages[%zu].content[%zu]` must be an object with `type` and `text`",
                     reader->message_index, i);
        ls_write_text(run, i ? "\n" : "", /*tainted=*/true);
        ls_write(run, text);
    }
    return ls_end_string(run, string_start);
}

/* If the template needs short ids, replaces the id under `key` with a hash of nine letters and
 * digits. A call and its result have the same id, so they still match afterwards. */
static void shorten_id(const message_reader *reader, ls_value object, const char *key) {
    ls_value id = ls_get_field(reader->run, object, key);
    if (!reader->profile->needs_short_ids || id.kind != LS_STRING || id.count == SHORT_ID_BYTES)
        return;
    static const char letters[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    uint64_t hash = 0;
    for (size_t i = 0; i < id.count; i++)
        hash = ls_random(hash, (uint8_t)id.text[i]);
    char *text = ls_run_alloc(reader->run, SHORT_ID_BYTES, 1);
    for (int i = 0; i < SHORT_ID_BYTES; i++) {
        text[i] = letters[hash % (sizeof letters - 1)];
        hash /= sizeof letters - 1;
    }
    ls_set_field(reader->run, object, key,
                 ls_string((ls_span){text, SHORT_ID_BYTES}, /*tainted=*/true));
}

/* Converts the arguments of the message's call number `call` to the form that the template needs.
 * Missing or empty arguments count as {}. */
static ls_value adapt_arguments(const message_reader *reader, size_t call, ls_value arguments) {
    ls_run *run = reader->run;
    ls_arguments_form wanted_form = reader->profile->arguments;
    if (!ls_is_given(arguments) || (arguments.kind == LS_STRING && !arguments.count))
        arguments = ls_literal_string("{}");
    if (arguments.kind == LS_DICT)
        return wanted_form == LS_ARGUMENTS_AS_TEXT
                   ? ls_to_json(run, arguments, ls_default_json_style())
                   : arguments;
    if (arguments.kind == LS_STRING && wanted_form != LS_ARGUMENTS_AS_OBJECT)
        return arguments;
    json_error_t problem = {0};
    json_t *parsed = arguments.kind == LS_STRING
                         ? ls_run_parse_json(run, ls_bytes_of(arguments), &problem)
                         : NULL;
    if (!json_is_object(parsed))
        ls_raise(run,
                 "`messages[%zu].tool_calls[%zu].function.arguments` must hold a JSON object%s%.*s",
                 reader->message_index, call, *problem.text ? ": " : "",
                 LS_EXCERPT(ls_span_of(problem.text)));
    return ls_from_json(run, parsed, /*tainted=*/true);
}

/* Validates a message's tool calls, and adapts them in place. */
static void adapt_tool_calls(const message_reader *reader, ls_value calls) {
    ls_run *run = reader->run;
    if (calls.kind != LS_LIST)
        ls_raise(run, "`messages[%zu].tool_calls` must be a list", reader->message_index);
    if (calls.count && reader->profile->lacks_tool_calls &&
        !reader->profile->needs_calls_in_content)
        ls_raise(run,
                 "`messages[%zu].tool_calls`: this model's chat template cannot show tool calls",
                 reader->message_index);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value call = calls.items[i], function = ls_get_field(run, call, "function");
        if (ls_get_field(run, function, "name").kind != LS_STRING)
            ls_raise(run, "`messages[%zu].tool_calls[%zu].function.name` must be a string",
                     reader->message_index, i);
        ls_set_field(run, function, "arguments",
                     adapt_arguments(reader, i, ls_get_field(run, function, "arguments")));
        if (!ls_is_given(ls_get_field(run, call, "type")))
            ls_set_field(run, call, "type", ls_literal_string("function"));
        shorten_id(reader, call, "id");
    }
}

/* Clients send reasoning under one of three names. As transformers does, this returns the message
 * with it under the two names that templates read: `thinking` and `reasoning_content`. */
static ls_value alias_reasoning(const message_reader *reader, ls_value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    ls_run *run = reader->run;
    for (int i = 0; i < LS_COUNT(names); i++) {
        ls_value reasoning = ls_get_field(run, message, names[i]);
        if (reasoning.kind == LS_ABSENT)
            continue;
        if (reasoning.kind != LS_STRING)
            ls_raise(run, "`messages[%zu].%s` must be a string", reader->message_index, names[i]);
        ls_value aliased = ls_new_dict(run, message.table->count + 2);
        ls_set_field(run, aliased, "thinking", reasoning);
        ls_table_update(run, aliased.table, message.table);
        ls_set_field(run, aliased, "reasoning_content", reasoning);
        return aliased;
    }
    return message;
}

/* Validates one message, and returns it as a dictionary without null fields or an empty
 * `tool_calls`. `suffix`, which is empty unless the message is to be continued, is appended to its
 * text. */
static ls_value adapt_message(const message_reader *reader, json_t *json, ls_value suffix) {
    ls_run *run = reader->run;
    if (!json_is_object(json))
        ls_raise(run, "`messages[%zu]` must be an object with `role` and `content`",
                 reader->message_index);
    ls_value given = ls_from_json(run, json, /*tainted=*/true),
             calls = ls_get_field(run, given, "tool_calls");
    if (ls_is_given(calls))
        adapt_tool_calls(reader, calls);
    ls_value message = ls_copy_without(run, given, ls_is_truthy(calls) ? "" : "tool_calls");
    ls_value role = adapt_role(reader, ls_get_field(run, message, "role")),
             content = adapt_content(reader, ls_get_field(run, message, "content"));
    if (ls_get_field(run, given, "content").kind == LS_ABSENT &&
        !is_string_in_word_list(role, "assistant"))
        ls_raise(run, "`messages[%zu].content` is missing", reader->message_index);
    if (ls_is_truthy(calls) && !is_string_in_word_list(role, "assistant"))
        ls_raise(run, "`messages[%zu].tool_calls` needs the role \"assistant\"",
                 reader->message_index);
    if (suffix.count && content.kind == LS_ABSENT)
        ls_raise(run, "`continue_final_message` needs a string in `messages[%zu].content`",
                 reader->message_index);
    ls_set_field(run, message, "role", role);
    if (content.kind != LS_ABSENT)
        ls_set_field(run, message, "content", ls_concatenate(run, content, suffix));
    else if (!ls_is_truthy(calls))
        ls_set_field(run, message, "content", ls_literal_string(""));
    shorten_id(reader, message, "tool_call_id");
    return ls_place_reasoning_and_calls(run, reader->profile, alias_reasoning(reader, message));
}

/* Appends a validated message to `messages`. One with tool calls gets the `content` that the
 * template needs, and if need be its text is split off into a message of its own. */
static void add_message(const message_reader *reader, ls_value *messages, ls_value message) {
    ls_run *run = reader->run;
    if (ls_get_field(run, message, "tool_calls").kind == LS_ABSENT) {
        ls_list_append(run, messages, message);
        return;
    }
    if (reader->profile->needs_separate_text_message) {
        if (ls_is_truthy(ls_get_field(run, message, "content")))
            ls_list_append(run, messages, ls_copy_without(run, message, "tool_calls"));
        message = ls_copy_without(run, message, "content");
    }
    ls_missing_content_form wanted_form = reader->profile->missing_content;
    if (ls_get_field(run, message, "content").kind == LS_ABSENT &&
        wanted_form != LS_CONTENT_LEFT_OUT)
        ls_set_field(run, message, "content",
                     wanted_form == LS_CONTENT_EMPTY ? ls_literal_string("") : ls_none());
    ls_list_append(run, messages, message);
}

/* Pairs tool calls with their results (the tool messages): first by id, and then the remaining ones
 * in order. Returns for each call 1 + the index of its result, or 0 if it has none. Sets
 * `result_is_matched` for each result that was paired. */
static size_t *match_tool_results(ls_run *run, ls_value calls, ls_value results,
                                  bool *result_is_matched) {
    ls_table *result_by_id = ls_new_dict(run, results.count).table;
    for (size_t i = results.count; i-- > 0;) {
        ls_value id = ls_get_field(run, results.items[i], "tool_call_id");
        if (id.kind == LS_STRING)
            ls_table_set(run, result_by_id, id, ls_integer((int64_t)i));
    }
    size_t *matches = ls_run_alloc(run, calls.count, sizeof *matches);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value id = ls_get_field(run, calls.items[i], "id");
        ls_value result_index =
            id.kind == LS_STRING ? ls_table_get(run, result_by_id, id) : (ls_value){0};
        if (result_index.kind != LS_ABSENT && !result_is_matched[result_index.integer]) {
            result_is_matched[result_index.integer] = true;
            matches[i] = (size_t)result_index.integer + 1;
        }
    }
    for (size_t i = 0, next = 0; i < calls.count; i++) {
        for (; !matches[i] && next < results.count; next++) {
            matches[i] = result_is_matched[next] ? 0 : next + 1;
            result_is_matched[next] = true;
        }
    }
    return matches;
}

/* Appends a message with parallel tool calls as one message for each call, each followed by its
 * result. The first of them keeps the text, and results without a call come last. */
static void add_one_message_per_call(const message_reader *reader, ls_value *messages,
                                     ls_value message, ls_value results) {
    ls_run *run = reader->run;
    ls_value calls = ls_get_field(run, message, "tool_calls");
    bool *result_is_matched = ls_run_alloc(run, results.count, sizeof *result_is_matched);
    const size_t *matches = match_tool_results(run, calls, results, result_is_matched);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value single = i ? ls_new_dict(run, /*capacity=*/3) : message;
        ls_set_field(run, single, "role", ls_literal_string("assistant"));
        ls_set_field(run, single, "tool_calls", ls_subsequence(calls, i, i + 1));
        add_message(reader, messages, single);
        if (matches[i])
            ls_list_append(run, messages, results.items[matches[i] - 1]);
    }
    for (size_t i = 0; i < results.count; i++)
        if (!result_is_matched[i])
            ls_list_append(run, messages, results.items[i]);
}

ls_value ls_adapt_messages(ls_run *run, const ls_template_profile *profile, json_t *messages,
                           ls_value suffix) {
    size_t count = json_array_size(messages);
    if (!count)
        ls_raise(run, "`messages` must be a list of at least one message");
    message_reader reader = {.run = run, .profile = profile};
    ls_value checked = ls_empty_sequence(LS_LIST), adapted = ls_empty_sequence(LS_LIST);
    for (; reader.message_index < count; reader.message_index++) {
        json_t *message = json_array_get(messages, reader.message_index);
        bool is_last = reader.message_index + 1 == count;
        ls_list_append(run, &checked,
                       adapt_message(&reader, message, is_last ? suffix : ls_literal_string("")));
    }
    if (profile->needs_named_ids)
        ls_name_call_ids(run, checked);
    for (size_t i = 0, end; i < count; i = end) {
        end = i + 1;
        if (!profile->needs_single_calls ||
            ls_get_field(run, checked.items[i], "tool_calls").count < 2) {
            add_message(&reader, &adapted, checked.items[i]);
            continue;
        }
        /* The calls' results are the tool messages that follow. */
        while (end < count &&
               is_string_in_word_list(ls_get_field(run, checked.items[end], "role"), "tool"))
            end++;
        add_one_message_per_call(&reader, &adapted, checked.items[i],
                                 ls_subsequence(checked, i + 1, end));
    }
    return adapted;
}

ls_value ls_adapt_tools(ls_run *run, const ls_template_profile *profile, json_t *tools) {
    if (!ls_is_absent(tools) && !json_is_array(tools))
        ls_raise(run, "`tools` must be a list");
    if (!json_array_size(tools))
        return ls_none();
    ls_value list = ls_from_json(run, tools, /*tainted=*/true);
    for (size_t i = 0; i < list.count; i++) {
        ls_value function = ls_get_field(run, list.items[i], "function");
        if (ls_get_field(run, function, "name").kind != LS_STRING)
            ls_raise(run, "`tools[%zu].function.name` must be a string", i);
        if (profile->needs_tool_descriptions &&
            !ls_is_given(ls_get_field(run, function, "description")))
            ls_set_field(run, function, "description", ls_literal_string(""));
    }
    return list;
}
