#include "text/chat/dialect.h"

static const ls_bounds sample_bounds = {
    .steps = 1 << 20, .memory_bytes = 16 << 20, .text_bytes = 1 << 20};

/* A round trip with tools. Zeros give the one that most templates take. */
typedef struct {
    bool long_id, with_text, two_calls, undescribed;
} sample;

static bool holds(ls_span text, ls_span part) {
    return memmem(text.text, text.bytes, part.text, part.bytes);
}

static bool mentions(const ls_marked *prompt, const char *part) {
    return holds(ls_contents(&prompt->text), ls_span_of(part));
}

/* Takes over the messages and tools. The prompt is empty if the template fails. */
static ls_marked render(const ls_dialect *dialect, json_t *messages, json_t *tools) {
    ls_conversation conversation = {
        .messages = messages, .tools = tools, .add_generation_prompt = true};
    ls_marked prompt = {0};
    ls_render_conversation(dialect, &conversation, sample_bounds, &prompt, &(ls_error){0});
    json_decref(messages);
    json_decref(tools);
    return prompt;
}

static json_t *message(const char *role, const char *content) {
    return json_pack("{s:s, s:s?}", "role", role, "content", content);
}

static void add_call(json_t *messages, json_t *calls, const char *id, const char *arguments) {
    json_array_append_new(calls, json_pack("{s:s, s:s, s:{s:s, s:s}}", "id", id, "type", "function",
                                           "function", "name", "look", "arguments", arguments));
    json_array_append_new(messages, json_pack("{s:s, s:s, s:s}", "role", "tool", "tool_call_id", id,
                                              "content", "found"));
}

static ls_marked render_sample(const ls_dialect *dialect, sample s) {
    json_t *asking = message("assistant", s.with_text ? "wait" : NULL), *calls = json_array();
    json_object_set_new(asking, "tool_calls", calls);
    json_t *messages = json_pack("[o, o]", message("user", "where"), asking);
    add_call(messages, calls, s.long_id ? "call_of_any_length" : "abcdefgh1",
             "{\"place\": \"Aalborg\"}");
    if (s.two_calls)
        add_call(messages, calls, "abcdefgh2", "{\"place\": \"Zwolle\"}");
    return render(dialect, messages,
                  json_pack("[{s:s, s:{s:s, s:s*, s:{s:s, s:{s:{s:s, s:s}}, s:[s]}}}]", "type",
                            "function", "function", "name", "look", "description",
                            s.undescribed ? NULL : "Looks", "parameters", "type", "object",
                            "properties", "place", "type", "string", "description", "Where",
                            "required", "place"));
}

/* Every call is there, neither encoded twice nor in Python's spelling. */
static bool understands(const ls_dialect *dialect, sample s) {
    ls_marked prompt = render_sample(dialect, s);
    bool ok = mentions(&prompt, "Aalborg") && (!s.two_calls || mentions(&prompt, "Zwolle")) &&
              !mentions(&prompt, "\\\"Aalborg") && !mentions(&prompt, "{'place': 'Aalborg'}");
    ls_marked_free(&prompt);
    return ok;
}

static bool render_alike(const ls_dialect *a, const ls_dialect *b) {
    ls_marked first = render_sample(a, (sample){0}), second = render_sample(b, (sample){0});
    bool alike = ls_spans_equal(ls_contents(&first.text), ls_contents(&second.text));
    ls_marked_free(&first);
    ls_marked_free(&second);
    return alike;
}

static bool learn_plain_call(ls_dialect *dialect) {
    ls_dialect trial = *dialect;
    for (trial.arguments = LS_ARGUMENTS_AS_OBJECT; trial.arguments <= LS_ARGUMENTS_AS_TEXT;
         trial.arguments++) {
        for (trial.no_content = LS_CONTENT_LEFT_OUT; trial.no_content <= LS_CONTENT_NONE;
             trial.no_content++) {
            if (understands(&trial, (sample){0})) {
                *dialect = trial;
                trial.arguments = LS_ARGUMENTS_AS_TEXT;
                if (dialect->arguments == LS_ARGUMENTS_AS_OBJECT && render_alike(dialect, &trial))
                    dialect->arguments = LS_ARGUMENTS_AS_GIVEN;
                return true;
            }
        }
    }
    return false;
}

static void keep_if_it_helps(ls_dialect *dialect, bool *setting, sample s) {
    if (understands(dialect, s))
        return;
    *setting = true;
    *setting = understands(dialect, s);
}

static void collect(ls_buffer *samples, ls_marked prompt) {
    ls_append(samples, ls_contents(&prompt.text));
    ls_marked_free(&prompt);
}

void ls_learn_dialect(ls_dialect *dialect, ls_buffer *samples) {
    static const char developer[] = "\0developer";
    dialect->lacks_developer =
        !holds(ls_template_literals(dialect->template), (ls_span){developer, sizeof developer});
    dialect->lacks_calls = !holds(ls_template_source(dialect->template), ls_span_of("tool_calls"));
    dialect->arguments = LS_ARGUMENTS_AS_OBJECT;
    if (learn_plain_call(dialect)) {
        keep_if_it_helps(dialect, &dialect->short_ids, (sample){.long_id = true});
        keep_if_it_helps(dialect, &dialect->text_apart, (sample){.with_text = true});
        keep_if_it_helps(dialect, &dialect->single_calls, (sample){.two_calls = true});
        keep_if_it_helps(dialect, &dialect->needs_descriptions, (sample){.undescribed = true});
        collect(samples, render_sample(dialect, (sample){0}));
    }
    static const char *const roles[] = {"system", "developer", "user", "tool", NULL};
    for (const char *const *role = roles; *role; role++)
        collect(samples,
                render(dialect, json_pack("[o, o]", message(*role, "a"), message("assistant", "b")),
                       NULL));
}
