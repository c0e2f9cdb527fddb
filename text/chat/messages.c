#include "text/chat/messages.h"

#include "base/fields.h"
#include "base/numbers.h"
#include "text/jinja/builtins.h"

enum { SHORT_ID_BYTES = 9 };

/* The state of one pass over a conversation's messages. */
typedef struct {
    ls_run *run;
    const ls_template_profile *profile;
    size_t index; /* of the message that is being validated, for errors */
} adapter;

/* Returns a value of the kind LS_ABSENT if `object` is no dictionary or lacks the key. */
static ls_value get_field(ls_run *r, ls_value object, const char *key) {
    return object.kind == LS_DICT ? ls_table_get(r, object.table, ls_literal(key)) : (ls_value){0};
}

static void set_field(ls_run *r, ls_value object, const char *key, ls_value value) {
    ls_table_set(r, object.table, ls_literal(key), value);
}

/* `words` are separated by spaces. */
static bool is_one_of(ls_value value, const char *words) {
    return value.kind == LS_STRING && ls_is_in_word_list(ls_bytes_of(value), words);
}

/* Copies a dictionary, except for its null fields and the fields listed in `names`. */
static ls_value copy_without(ls_run *r, ls_value object, const char *names) {
    const ls_table *fields = object.table;
    ls_value copy = ls_dict(r, fields->count);
    for (size_t i = 0; i < fields->count; i++)
        if (fields->values[i].kind != LS_NONE && !is_one_of(fields->keys[i], names))
            ls_table_set(r, copy.table, fields->keys[i], fields->values[i]);
    return copy;
}

/* Validates a role. Text from the client is tainted, so that it cannot become part of a control
 * token. But templates build tags such as <|user|> from the role, so the standard roles are not
 * tainted. */
static ls_value read_role(const adapter *self, ls_value role) {
    if (role.kind != LS_STRING || !role.count)
        ls_raise(self->run, "`messages[%zu].role` must be a string such as \"user\"", self->index);
    if (self->profile->lacks_developer_role && is_one_of(role, "developer"))
        return ls_literal("system");
    role.tainted = !is_one_of(role, "system developer user assistant tool observation");
    return role;
}

/* Returns the content as one string, with its text parts joined by newlines, or as LS_ABSENT. */
static ls_value read_content(const adapter *self, ls_value content) {
    ls_run *r = self->run;
    if (content.kind == LS_ABSENT || content.kind == LS_STRING)
        return content;
    if (content.kind != LS_LIST)
        ls_raise(r, "`messages[%zu].content` must be a string, a list of text parts, or null",
                 self->index);
    size_t position = ls_written(r);
    for (size_t i = 0; i < content.count; i++) {
        ls_value type = get_field(r, content.items[i], "type"),
                 text = get_field(r, content.items[i], "text");
        if (type.kind == LS_STRING && !is_one_of(type, "text"))
            ls_raise(r,
                     "`messages[%zu].content[%zu]` has the type `%.*s`; only `text` is supported",
                     self->index, i, LS_EXCERPT(ls_bytes_of(type)));
        if (type.kind != LS_STRING || text.kind != LS_STRING)
            ls_raise(r, "`messages[%zu].content[%zu]` must be an object with `type` and `text`",
                     self->index, i);
        ls_write_text(r, i ? "\n" : "", true);
        ls_write(r, text);
    }
    return ls_take_written(r, position);
}

/* If the template needs short ids, replaces the id under `key` with a hash of nine letters and
 * digits. A call and its result have the same id, so they still match afterwards. */
static void shorten_id(const adapter *self, ls_value object, const char *key) {
    ls_value id = get_field(self->run, object, key);
    if (!self->profile->needs_short_ids || id.kind != LS_STRING || id.count == SHORT_ID_BYTES)
        return;
    static const char letters[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    uint64_t hash = 0;
    for (size_t i = 0; i < id.count; i++)
        hash = ls_random(hash, (uint8_t)id.text[i]);
    char *text = ls_run_alloc(self->run, SHORT_ID_BYTES, 1);
    for (int i = 0; i < SHORT_ID_BYTES; i++) {
        text[i] = letters[hash % (sizeof letters - 1)];
        hash /= sizeof letters - 1;
    }
    set_field(self->run, object, key, ls_string((ls_span){text, SHORT_ID_BYTES}, true));
}

/* Converts the arguments of the message's call number `call` to the form that the template needs.
 * Missing or empty arguments count as {}. */
static ls_value read_arguments(const adapter *self, size_t call, ls_value arguments) {
    ls_run *r = self->run;
    ls_arguments_form form = self->profile->arguments;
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
        ls_raise(
            r, "`messages[%zu].tool_calls[%zu].function.arguments` must hold a JSON object%s%.*s",
            self->index, call, *problem.text ? ": " : "", LS_EXCERPT(ls_span_of(problem.text)));
    return ls_from_json(r, parsed, true);
}

/* Validates a message's tool calls, and adapts them in place. */
static void read_calls(const adapter *self, ls_value calls) {
    ls_run *r = self->run;
    if (calls.kind != LS_LIST)
        ls_raise(r, "`messages[%zu].tool_calls` must be a list", self->index);
    if (calls.count && self->profile->lacks_tool_calls)
        ls_raise(r, "`messages[%zu].tool_calls`: this model's chat template cannot show tool calls",
                 self->index);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value call = calls.items[i], function = get_field(r, call, "function");
        if (get_field(r, function, "name").kind != LS_STRING)
            ls_raise(r, "`messages[%zu].tool_calls[%zu].function.name` must be a string",
                     self->index, i);
        set_field(r, function, "arguments",
                  read_arguments(self, i, get_field(r, function, "arguments")));
        if (!ls_is_given(get_field(r, call, "type")))
            set_field(r, call, "type", ls_literal("function"));
        shorten_id(self, call, "id");
    }
}

/* Clients send reasoning under one of three names. As transformers does, this offers it under the
 * two names that templates read: `thinking` and `reasoning_content`. */
static ls_value alias_reasoning(const adapter *self, ls_value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    ls_run *r = self->run;
    for (int i = 0; i < LS_COUNT(names); i++) {
        ls_value reasoning = get_field(r, message, names[i]);
        if (reasoning.kind == LS_ABSENT)
            continue;
        if (reasoning.kind != LS_STRING)
            ls_raise(r, "`messages[%zu].%s` must be a string", self->index, names[i]);
        ls_value aliased = ls_dict(r, message.table->count + 2);
        set_field(r, aliased, "thinking", reasoning);
        ls_table_update(r, aliased.table, message.table);
        set_field(r, aliased, "reasoning_content", reasoning);
        return aliased;
    }
    return message;
}

/* Validates one message, and returns it as a dictionary with `suffix` appended to its text. */
static ls_value read_message(const adapter *self, json_t *json, ls_value suffix) {
    ls_run *r = self->run;
    if (!json_is_object(json))
        ls_raise(r, "`messages[%zu]` must be an object with `role` and `content`", self->index);
    ls_value given = ls_from_json(r, json, true), calls = get_field(r, given, "tool_calls");
    if (ls_is_given(calls))
        read_calls(self, calls);
    ls_value message = copy_without(r, given, ls_is_truthy(calls) ? "" : "tool_calls");
    ls_value role = read_role(self, get_field(r, message, "role")),
             content = read_content(self, get_field(r, message, "content"));
    if (get_field(r, given, "content").kind == LS_ABSENT && !is_one_of(role, "assistant"))
        ls_raise(r, "`messages[%zu].content` is missing", self->index);
    if (ls_is_truthy(calls) && !is_one_of(role, "assistant"))
        ls_raise(r, "`messages[%zu].tool_calls` needs the role \"assistant\"", self->index);
    if (suffix.count && content.kind == LS_ABSENT)
        ls_raise(r, "`continue_final_message` needs a string in `messages[%zu].content`",
                 self->index);
    set_field(r, message, "role", role);
    if (content.kind != LS_ABSENT)
        set_field(r, message, "content", ls_concatenate(r, content, suffix));
    else if (!ls_is_truthy(calls))
        set_field(r, message, "content", ls_literal(""));
    shorten_id(self, message, "tool_call_id");
    return alias_reasoning(self, message);
}

/* Appends a validated message to `messages`. One with tool calls gets the `content` that the
 * template needs, and if need be its text is split off into a message of its own. */
static void add_message(const adapter *self, ls_value *messages, ls_value message) {
    ls_run *r = self->run;
    if (get_field(r, message, "tool_calls").kind == LS_ABSENT) {
        ls_add_item(r, messages, message);
        return;
    }
    if (self->profile->needs_text_apart) {
        if (ls_is_truthy(get_field(r, message, "content")))
            ls_add_item(r, messages, copy_without(r, message, "tool_calls"));
        message = copy_without(r, message, "content");
    }
    ls_missing_content_form form = self->profile->missing_content;
    if (get_field(r, message, "content").kind == LS_ABSENT && form != LS_CONTENT_LEFT_OUT)
        set_field(r, message, "content", form == LS_CONTENT_EMPTY ? ls_literal("") : ls_none());
    ls_add_item(r, messages, message);
}

/* Pairs tool calls with their results: first by id, and then the remaining ones in order. Returns
 * for each call 1 + the index of its result, or 0 if it has none. Sets `used` for each result that
 * was paired. */
static size_t *match_results(ls_run *r, ls_value calls, ls_value results, bool *used) {
    ls_table *result_by_id = ls_dict(r, results.count).table;
    for (size_t i = results.count; i-- > 0;) {
        ls_value id = get_field(r, results.items[i], "tool_call_id");
        if (id.kind == LS_STRING)
            ls_table_set(r, result_by_id, id, ls_integer((int64_t)i));
    }
    size_t *matches = ls_run_alloc(r, calls.count, sizeof *matches);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value id = get_field(r, calls.items[i], "id");
        ls_value result_index =
            id.kind == LS_STRING ? ls_table_get(r, result_by_id, id) : (ls_value){0};
        if (result_index.kind != LS_ABSENT && !used[result_index.integer]) {
            used[result_index.integer] = true;
            matches[i] = (size_t)result_index.integer + 1;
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

/* Appends a message with parallel tool calls as one message for each call, each followed by its
 * result. The first of them keeps the text, and results without a call come last. */
static void add_calls_singly(const adapter *self, ls_value *messages, ls_value message,
                             ls_value results) {
    ls_run *r = self->run;
    ls_value calls = get_field(r, message, "tool_calls");
    bool *used = ls_run_alloc(r, results.count, sizeof *used);
    const size_t *matches = match_results(r, calls, results, used);
    for (size_t i = 0; i < calls.count; i++) {
        ls_value single = i ? ls_dict(r, 3) : message;
        set_field(r, single, "role", ls_literal("assistant"));
        set_field(r, single, "tool_calls", ls_items_between(calls, i, i + 1));
        add_message(self, messages, single);
        if (matches[i])
            ls_add_item(r, messages, results.items[matches[i] - 1]);
    }
    for (size_t i = 0; i < results.count; i++)
        if (!used[i])
            ls_add_item(r, messages, results.items[i]);
}

ls_value ls_adapt_messages(ls_run *r, const ls_template_profile *profile, json_t *messages,
                           ls_value suffix) {
    size_t count = json_array_size(messages);
    if (!count)
        ls_raise(r, "`messages` must be a list of at least one message");
    adapter self = {.run = r, .profile = profile};
    ls_value checked = ls_empty(LS_LIST), adapted = ls_empty(LS_LIST);
    for (; self.index < count; self.index++) {
        json_t *message = json_array_get(messages, self.index);
        bool is_last = self.index + 1 == count;
        ls_add_item(r, &checked, read_message(&self, message, is_last ? suffix : ls_literal("")));
    }
    for (size_t i = 0, end; i < count; i = end) {
        end = i + 1;
        if (!profile->needs_single_calls ||
            get_field(r, checked.items[i], "tool_calls").count < 2) {
            add_message(&self, &adapted, checked.items[i]);
            continue;
        }
        /* The calls' results are the tool messages that follow. */
        while (end < count && is_one_of(get_field(r, checked.items[end], "role"), "tool"))
            end++;
        add_calls_singly(&self, &adapted, checked.items[i], ls_items_between(checked, i + 1, end));
    }
    return adapted;
}

ls_value ls_adapt_tools(ls_run *r, const ls_template_profile *profile, json_t *tools) {
    if (!ls_is_absent(tools) && !json_is_array(tools))
        ls_raise(r, "`tools` must be a list");
    if (!json_array_size(tools))
        return ls_none();
    ls_value list = ls_from_json(r, tools, true);
    for (size_t i = 0; i < list.count; i++) {
        ls_value function = get_field(r, list.items[i], "function");
        if (get_field(r, function, "name").kind != LS_STRING)
            ls_raise(r, "`tools[%zu].function.name` must be a string", i);
        if (profile->needs_tool_descriptions && !ls_is_given(get_field(r, function, "description")))
            set_field(r, function, "description", ls_literal(""));
    }
    return list;
}
