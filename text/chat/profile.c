/* Finds the shape of conversation that a chat template needs, its "profile", by rendering small
 * test conversations. Such a "probe" is a question, a tool call and its result; the basic one,
 * (probe){0}, is what most templates accept. An ls_tainted_text is a rendered prompt, with flags
 * for the bytes that came from the conversation. */
#include "text/chat/profile.h"

static const ls_template_limits probe_limits = {
    .steps = 1 << 20, .memory_bytes = 16 << 20, .text_bytes = 1 << 20};

/* A probe is a short conversation: a question, a tool call and its result. A zeroed probe is the
 * basic one that most templates accept, and each flag adds one thing that some templates do not. */
typedef struct {
    bool long_id;        /* the call's id is not nine characters long */
    bool with_text;      /* the message with the call also has text */
    bool two_calls;      /* the message has a second call */
    bool no_description; /* the tool has no description */
} probe;

static bool contains(ls_span text, ls_span part) {
    return memmem(text.text, text.bytes, part.text, part.bytes);
}

static bool prompt_contains(const ls_tainted_text *prompt, const char *part) {
    return contains(ls_contents(&prompt->text), ls_span_of(part));
}

/* Renders the messages and tools, and releases them. The prompt is empty if the template fails. */
static ls_tainted_text render_and_release(const ls_template_profile *profile, json_t *messages,
                                          json_t *tools) {
    ls_conversation conversation = {
        .messages = messages, .tools = tools, .add_generation_prompt = true};
    ls_tainted_text prompt = {0};
    ls_render_conversation(profile, &conversation, probe_limits, &prompt, &(ls_error){0});
    json_decref(messages);
    json_decref(tools);
    return prompt;
}

/* `content` may be NULL, which gives JSON's null. */
static json_t *make_message(const char *role, const char *content) {
    return json_pack("{s:s, s:s?}", "role", role, "content", content);
}

/* Appends a call of the probes' tool to `calls`, and the tool message with its result to
 * `messages`. */
static void add_call_and_result(json_t *messages, json_t *calls, const char *id,
                                const char *arguments) {
    json_array_append_new(calls, json_pack("{s:s, s:s, s:{s:s, s:s}}", "id", id, "type", "function",
                                           "function", "name", "look", "arguments", arguments));
    json_array_append_new(messages, json_pack("{s:s, s:s, s:s}", "role", "tool", "tool_call_id", id,
                                              "content", "found"));
}

/* Returns a list with the probes' one tool, look(place). Its description may be NULL. */
static json_t *make_probe_tools(const char *description) {
    json_t *place = json_pack("{s:s, s:s}", "type", "string", "description", "Where");
    json_t *parameters = json_pack("{s:s, s:{s:o}, s:[s]}", "type", "object", "properties", "place",
                                   place, "required", "place");
    json_t *function = json_pack("{s:s, s:s*, s:o}", "name", "look", "description", description,
                                 "parameters", parameters);
    return json_pack("[{s:s, s:o}]", "type", "function", "function", function);
}

/* Builds the probe conversation that `variant` describes, and returns its prompt, which the caller
 * frees. The prompt is empty if the template fails. */
static ls_tainted_text render_probe(const ls_template_profile *profile, probe variant) {
    json_t *assistant = make_message("assistant", variant.with_text ? "wait" : NULL);
    json_t *calls = json_array();
    json_object_set_new(assistant, "tool_calls", calls);
    json_t *messages = json_pack("[o, o]", make_message("user", "where"), assistant);
    add_call_and_result(messages, calls, variant.long_id ? "call_of_any_length" : "abcdefgh1",
                        "{\"place\": \"Aalborg\"}");
    if (variant.two_calls)
        add_call_and_result(messages, calls, "abcdefgh2", "{\"place\": \"Zwolle\"}");
    return render_and_release(profile, messages,
                              make_probe_tools(variant.no_description ? NULL : "Looks"));
}

/* Tells whether the probe's prompt shows the argument of every call ("Aalborg", and "Zwolle" for a
 * second call), neither JSON-encoded twice nor printed as a Python dictionary. */
static bool renders_correctly(const ls_template_profile *profile, probe variant) {
    ls_tainted_text prompt = render_probe(profile, variant);
    bool ok = prompt_contains(&prompt, "Aalborg") &&
              (!variant.two_calls || prompt_contains(&prompt, "Zwolle")) &&
              !prompt_contains(&prompt, "\\\"Aalborg") &&
              !prompt_contains(&prompt, "{'place': 'Aalborg'}");
    ls_tainted_text_free(&prompt);
    return ok;
}

/* Tells whether the basic probe gives the same prompt with both profiles. */
static bool render_same_prompt(const ls_template_profile *a, const ls_template_profile *b) {
    ls_tainted_text first = render_probe(a, (probe){0}), second = render_probe(b, (probe){0});
    bool alike = ls_spans_equal(ls_contents(&first.text), ls_contents(&second.text));
    ls_tainted_text_free(&first);
    ls_tainted_text_free(&second);
    return alike;
}

/* Tries each form of a call's arguments (an object or JSON text) and of its message's missing
 * content (left out, empty or None), and keeps the first pair with which the basic probe renders
 * correctly. Returns false, with the profile unchanged, if none does. */
static bool find_tool_call_forms(ls_template_profile *profile) {
    ls_template_profile candidate = *profile;
    for (candidate.arguments = LS_ARGUMENTS_AS_OBJECT; candidate.arguments <= LS_ARGUMENTS_AS_TEXT;
         candidate.arguments++) {
        for (candidate.missing_content = LS_CONTENT_LEFT_OUT;
             candidate.missing_content <= LS_CONTENT_NONE; candidate.missing_content++) {
            if (renders_correctly(&candidate, (probe){0})) {
                *profile = candidate;
                /* A template that renders both forms alike gets the arguments as they came. */
                candidate.arguments = LS_ARGUMENTS_AS_TEXT;
                if (profile->arguments == LS_ARGUMENTS_AS_OBJECT &&
                    render_same_prompt(profile, &candidate))
                    profile->arguments = LS_ARGUMENTS_AS_GIVEN;
                return true;
            }
        }
    }
    return false;
}

/* Turns on `setting`, which points to a flag inside `profile`, if the probe fails without it and
 * passes with it. */
static void enable_if_needed(ls_template_profile *profile, bool *setting, probe variant) {
    if (renders_correctly(profile, variant))
        return;
    *setting = true;
    *setting = renders_correctly(profile, variant);
}

static void append_and_free(ls_buffer *markup, ls_tainted_text prompt) {
    ls_append(markup, ls_contents(&prompt.text));
    ls_tainted_text_free(&prompt);
}

void ls_probe_template(ls_template_profile *profile, ls_buffer *markup) {
    /* Literals have a NUL on both sides, so this matches only the whole string "developer". */
    static const char developer[] = "\0developer";
    profile->lacks_developer_role =
        !contains(ls_template_literals(profile->template), (ls_span){developer, sizeof developer});
    profile->lacks_tool_calls =
        !contains(ls_template_source(profile->template), ls_span_of("tool_calls"));
    profile->arguments = LS_ARGUMENTS_AS_OBJECT;
    if (find_tool_call_forms(profile)) {
        enable_if_needed(profile, &profile->needs_short_ids, (probe){.long_id = true});
        enable_if_needed(profile, &profile->needs_separate_text_message,
                         (probe){.with_text = true});
        enable_if_needed(profile, &profile->needs_single_calls, (probe){.two_calls = true});
        enable_if_needed(profile, &profile->needs_tool_descriptions,
                         (probe){.no_description = true});
        append_and_free(markup, render_probe(profile, (probe){0}));
    }
    /* A template may build a tag from the role, as in <|user|>, so render each role once. */
    static const char *const roles[] = {"system", "developer", "user", "tool", NULL};
    for (const char *const *role = roles; *role; role++) {
        json_t *messages =
            json_pack("[o, o]", make_message(*role, "a"), make_message("assistant", "b"));
        append_and_free(markup, render_and_release(profile, messages, NULL));
    }
}
