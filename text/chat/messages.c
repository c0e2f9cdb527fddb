#include "text/chat/messages.h"

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/tokenizer/fields.h"

enum { SHORT_ID_BYTES = 9 };

typedef struct {
    ls_run *run;
    const ls_dialect *dialect;
    size_t index; /* of the message */
} reader;

static ls_value get(ls_run *r, ls_value object, const char *key) {
    return object.kind == LS_DICT ? ls_table_get(r, object.table, ls_literal(key)) : (ls_value){0};
}

static void set(ls_run *r, ls_value object, const char *key, ls_value value) {
    ls_table_set(r, object.table, ls_literal(key), value);
}

static bool is_one_of(ls_value v, const char *words) {
    return v.kind == LS_STRING && ls_is_among(ls_bytes_of(v), words);
}

/* A copy without the fields that are null, and without those named. */
static ls_value without(ls_run *r, ls_value object, const char *names) {
    const ls_table *fields = object.table;
    ls_value copy = ls_dict(r, fields->count);
    for (size_t i = 0; i < fields->count; i++)
        if (fields->values[i].kind != LS_NONE && !is_one_of(fields->keys[i], names))
            ls_table_set(r, copy.table, fields->keys[i], fields->values[i]);
    return copy;
}

/* Templates build tags such as <|user|> from the role, so the usual ones do not count as typed. */
static ls_value read_role(const reader *in, ls_value role) {
    if (role.kind != LS_STRING || !role.count)
        ls_raise(in->run, "`messages[%zu].role` must be a text such as \"user\"", in->index);
    if (in->dialect->lacks_developer && is_one_of(role, "developer"))
        return ls_literal("system");
    role.typed = !is_one_of(role, "system developer user assistant tool observation");
    return role;
}

/* A string, or nothing. */
static ls_value read_content(const reader *in, ls_value content) {
    ls_run *r = in->run;
    if (content.kind == LS_ABSENT || content.kind == LS_STRING)
        return content;
    if (content.kind != LS_LIST)
        ls_raise(r, "`messages[%zu].content` must be a text, a list of text parts, or null",
                 in->index);
    size_t position = ls_written(r);
    for (size_t i = 0; i < content.count; i++) {
        ls_value type = get(r, content.items[i], "type"), text = get(r, content.items[i], "text");
        if (type.kind == LS_STRING && !is_one_of(type, "text"))
            ls_raise(r,
                     "`messages[%zu].content[%zu]` has the type `%.*s`; only `text` is supported",
                     in->index, i, LS_SHOWN(ls_bytes_of(type)));
        if (type.kind != LS_STRING || text.kind != LS_STRING)
            ls_raise(r, "`messages[%zu].content[%zu]` must be an object with `type` and `text`",
                     in->index, i);
        ls_write_text(r, i ? "\n" : "", true);
        ls_write(r, text);
    }
    return ls_take_written(r, position);
}

/* A call and its result get the same one. */
static void shorten_id(const reader *in, ls_value object, const char *key) {
    ls_value id = get(in->run, object, key);
    if (!in->dialect->short_ids || id.kind != LS_STRING || id.count == SHORT_ID_BYTES)
        return;
    static const char letters[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    uint64_t hash = 0;
    for (size_t i = 0; i < id.count; i++)
        hash = ls_random(hash, (uint8_t)id.text[i]);
    char *text = ls_run_alloc(in->run, SHORT_ID_BYTES, 1);
    for (int i = 0; i < SHORT_ID_BYTES; i++, hash /= sizeof letters - 1)
        text[i] = letters[hash % (sizeof letters - 1)];
    set(in->run, object, key, ls_string((ls_span){text, SHORT_ID_BYTES}, true));
}

static ls_value read_arguments(const reader *in, size_t call, ls_value arguments) {
    ls_run *r = in->run;
    ls_arguments_form form = in->dialect->arguments;
    if (!ls_is_given(arguments) || (arguments.kind == LS_STRING && !arguments.count))
        arguments = ls_literal("{}");
    if (arguments.kind == LS_DICT)
        return form == LS_ARGUMENTS_AS_TEXT ? ls_to_json(r, arguments, ls_default_json_style())
                                            : arguments;
    if (arguments.kind == LS_STRING && form != LS_ARGUMENTS_AS_OBJECT)
        return arguments;
    json_error_t problem = {0};
    json_t *parsed = arguments.kind == LS_STRING
                         ? json_loadb(arguments.text, arguments.count, JSON_ALLOW_NUL, &problem)
                         : NULL;
    ls_run_keep(r, parsed);
    if (!json_is_object(parsed))
        ls_raise(r,
                 "`messages[%zu].tool_calls[%zu].function.arguments` must hold a JSON object%s%.*s",
                 in->index, call, *problem.text ? ": " : "", LS_SHOWN(ls_span_of(problem.text)));
    return ls_from_json(r, parsed, true);
}

static void read_calls(const reader *in, ls_value calls) {
    ls_run *r = in->run;
    if (calls.kind != LS_LIST)
        ls_raise(r, "`messages[%zu].tool_calls` must be a list", in->index);
    if (calls.count && in->dialect->lacks_calls)
        ls_raise(r, "`messages[%zu].tool_calls`: this model's chat template cannot show tool calls",
                 in->index);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value call = calls.items[i], function = get(r, call, "function");
        if (get(r, function, "name").kind != LS_STRING)
            ls_raise(r, "`messages[%zu].tool_calls[%zu].function.name` must be a text", in->index,
                     i);
        set(r, function, "arguments", read_arguments(in, i, get(r, function, "arguments")));
        if (!ls_is_given(get(r, call, "type")))
            set(r, call, "type", ls_literal("function"));
        shorten_id(in, call, "id");
    }
}

/* transformers offers the reasoning under the two names that templates read. */
static ls_value with_reasoning(const reader *in, ls_value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    ls_run *r = in->run;
    for (int i = 0; i < LS_COUNT(names); i++) {
        ls_value reasoning = get(r, message, names[i]);
        if (reasoning.kind == LS_ABSENT)
            continue;
        if (reasoning.kind != LS_STRING)
            ls_raise(r, "`messages[%zu].%s` must be a text", in->index, names[i]);
        ls_value both = ls_dict(r, message.table->count + 2);
        set(r, both, "thinking", reasoning);
        ls_table_update(r, both.table, message.table);
        set(r, both, "reasoning_content", reasoning);
        return both;
    }
    return message;
}

static ls_value read_message(const reader *in, json_t *json, ls_value ending) {
    ls_run *r = in->run;
    if (!json_is_object(json))
        ls_raise(r, "`messages[%zu]` must be an object with `role` and `content`", in->index);
    ls_value given = ls_from_json(r, json, true), calls = get(r, given, "tool_calls");
    if (ls_is_given(calls))
        read_calls(in, calls);
    ls_value message = without(r, given, ls_truth(calls) ? "" : "tool_calls");
    ls_value role = read_role(in, get(r, message, "role")),
             content = read_content(in, get(r, message, "content"));
    if (get(r, given, "content").kind == LS_ABSENT && !is_one_of(role, "assistant"))
        ls_raise(r, "`messages[%zu].content` is missing", in->index);
    if (ls_truth(calls) && !is_one_of(role, "assistant"))
        ls_raise(r, "`messages[%zu].tool_calls` needs the role \"assistant\"", in->index);
    if (ending.count && content.kind == LS_ABSENT)
        ls_raise(r, "`continue_final_message` needs a text in `messages[%zu].content`", in->index);
    set(r, message, "role", role);
    if (content.kind != LS_ABSENT || !ls_truth(calls))
        set(r, message, "content",
            content.kind == LS_ABSENT ? ls_literal("") : ls_concatenate(r, content, ending));
    shorten_id(in, message, "tool_call_id");
    return with_reasoning(in, message);
}

/* The functions from here on rearrange messages that have been checked. */

static void add_message(const reader *in, ls_value *messages, ls_value message) {
    ls_run *r = in->run;
    if (get(r, message, "tool_calls").kind == LS_ABSENT) {
        ls_add_item(r, messages, message);
        return;
    }
    if (in->dialect->text_apart) {
        if (ls_truth(get(r, message, "content")))
            ls_add_item(r, messages, without(r, message, "tool_calls"));
        message = without(r, message, "content");
    }
    ls_no_content_form form = in->dialect->no_content;
    if (get(r, message, "content").kind == LS_ABSENT && form != LS_CONTENT_LEFT_OUT)
        set(r, message, "content", form == LS_CONTENT_EMPTY ? ls_literal("") : ls_none());
    ls_add_item(r, messages, message);
}

/* For each call, 1 + the index of its result, or 0. Results whose id does not tell go in order. */
static size_t *match_results(ls_run *r, ls_value calls, ls_value results, bool *used) {
    ls_table *places = ls_dict(r, results.count).table;
    for (size_t i = results.count; i-- > 0;) {
        ls_value id = get(r, results.items[i], "tool_call_id");
        if (id.kind == LS_STRING)
            ls_table_set(r, places, id, ls_integer((int64_t)i));
    }
    size_t *matches = ls_run_alloc(r, calls.count, sizeof *matches);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value id = get(r, calls.items[i], "id");
        ls_value place = id.kind == LS_STRING ? ls_table_get(r, places, id) : (ls_value){0};
        if (place.kind != LS_ABSENT && !used[place.integer]) {
            used[place.integer] = true;
            matches[i] = (size_t)place.integer + 1;
        }
    }
    for (size_t i = 0, next = 0; i < calls.count; i++) {
        for (; !matches[i] && next < results.count; next++) {
            matches[i] = used[next] ? 0 : next + 1;
            used[next] = true;
        }
    }
    return matches;
}

/* Turns calls made at once into one after the other, each followed by its result. */
static void add_calls_singly(const reader *in, ls_value *messages, ls_value message,
                             ls_value results) {
    ls_run *r = in->run;
    ls_value calls = get(r, message, "tool_calls");
    bool *used = ls_run_alloc(r, results.count, sizeof *used);
    const size_t *matches = match_results(r, calls, results, used);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value single = i ? ls_dict(r, 3) : message;
        set(r, single, "role", ls_literal("assistant"));
        set(r, single, "tool_calls", ls_items_between(calls, i, i + 1));
        add_message(in, messages, single);
        if (matches[i])
            ls_add_item(r, messages, results.items[matches[i] - 1]);
    }
    for (size_t i = 0; i < results.count; i++)
        if (!used[i])
            ls_add_item(r, messages, results.items[i]);
}

ls_value ls_adapt_messages(ls_run *r, const ls_dialect *dialect, json_t *messages,
                           ls_value ending) {
    size_t count = json_array_size(messages);
    if (!count)
        ls_raise(r, "`messages` must be a list of at least one message");
    reader in = {.run = r, .dialect = dialect};
    ls_value checked = ls_empty(LS_LIST), adapted = ls_empty(LS_LIST);
    for (; in.index < count; in.index++)
        ls_add_item(r, &checked,
                    read_message(&in, json_array_get(messages, in.index),
                                 in.index + 1 == count ? ending : ls_literal("")));
    for (size_t i = 0, end; i < count; i = end) {
        end = i + 1;
        if (!dialect->single_calls || get(r, checked.items[i], "tool_calls").count < 2) {
            add_message(&in, &adapted, checked.items[i]);
            continue;
        }
        while (end < count && is_one_of(get(r, checked.items[end], "role"), "tool"))
            end++;
        add_calls_singly(&in, &adapted, checked.items[i], ls_items_between(checked, i + 1, end));
    }
    return adapted;
}

ls_value ls_adapt_tools(ls_run *r, const ls_dialect *dialect, json_t *tools) {
    if (!ls_is_absent(tools) && !json_is_array(tools))
        ls_raise(r, "`tools` must be a list");
    if (!json_array_size(tools))
        return ls_none();
    ls_value list = ls_from_json(r, tools, true);
    for (size_t i = 0; i < list.count; i++) {
        ls_value function = get(r, list.items[i], "function");
        if (get(r, function, "name").kind != LS_STRING)
            ls_raise(r, "`tools[%zu].function.name` must be a text", i);
        if (dialect->needs_descriptions && !ls_is_given(get(r, function, "description")))
            set(r, function, "description", ls_literal(""));
    }
    return list;
}
