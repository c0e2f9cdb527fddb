/* Finds the shape of conversation that a chat template needs, its "profile", by rendering small
 * test conversations. Such a "probe" is a question, a tool call and its result; the basic one,
 * (probe){0}, is what most templates accept. An ls_tainted_text is a rendered prompt, with flags
 * for the bytes that came from the conversation. */
#include "text/chat/profile.h"

#include "base/numbers.h"
#include "text/chat/recognition.h"
#include "text/output/forms.h"

#define PROBE_REASONING "Pondering"

static const ls_template_limits probe_limits = {
    .steps = 1 << 20, .memory_bytes = 16 << 20, .text_bytes = 1 << 20};

/* A probe is a short conversation: a question, a tool call and its result. A zeroed probe is the
 * basic one that most templates accept, and each flag adds one thing that some templates do not. */
typedef struct {
    bool long_id;        /* the call's id is not nine characters long */
    bool with_text;      /* the message with the call also has text */
    bool with_reasoning; /* and reasoning */
    bool two_calls;      /* the message has a second call */
    bool no_description; /* the tool has no description */
} probe;

static bool prompt_contains(const ls_tainted_text *prompt, const char *part) {
    return ls_span_contains(ls_contents(&prompt->text), ls_span_of(part));
}

/* Renders the messages and tools, and releases them. The prompt is empty if the template fails. */
static ls_tainted_text render_and_release(const ls_template_profile *profile, json_t *messages,
                                          json_t *tools, bool asks_for_reply) {
    ls_conversation conversation = {
        .messages = messages, .tools = tools, .add_generation_prompt = asks_for_reply};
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
    json_array_append_new(calls,
                          json_pack("{s:s, s:s, s:{s:s, s:s}}", "id", id, "type", "function",
                                    "function", "name", LS_PROBE_TOOL, "arguments", arguments));
    json_array_append_new(messages, json_pack("{s:s, s:s, s:s}", "role", "tool", "tool_call_id", id,
                                              "content", "found"));
}

/* Returns a list with the probes' one tool, which takes a place. Its description may be NULL. */
static json_t *make_probe_tools(const char *description) {
    json_t *place = json_pack("{s:s, s:s}", "type", "string", "description", "Where");
    json_t *parameters = json_pack("{s:s, s:{s:o}, s:[s]}", "type", "object", "properties", "place",
                                   place, "required", "place");
    json_t *function = json_pack("{s:s, s:s*, s:o}", "name", LS_PROBE_TOOL, "description",
                                 description, "parameters", parameters);
    return json_pack("[{s:s, s:o}]", "type", "function", "function", function);
}

/* Builds the probe conversation that `variant` describes, and returns its prompt, which the caller
 * frees. The prompt is empty if the template fails. */
static ls_tainted_text render_probe(const ls_template_profile *profile, probe variant) {
    json_t *assistant = make_message("assistant", variant.with_text ? "wait" : NULL);
    if (variant.with_reasoning)
        json_object_set_new(assistant, "reasoning_content", json_string(PROBE_REASONING));
    json_t *calls = json_array();
    json_object_set_new(assistant, "tool_calls", calls);
    json_t *messages = json_pack("[o, o]", make_message("user", "where"), assistant);
    add_call_and_result(messages, calls, variant.long_id ? "call_of_any_length" : "abcdefgh1",
                        "{\"place\": \"" LS_PROBE_PLACE "\"}");
    if (variant.two_calls)
        add_call_and_result(messages, calls, "abcdefgh2", "{\"place\": \"Zwolle\"}");
    return render_and_release(profile, messages,
                              make_probe_tools(variant.no_description ? NULL : "Looks"),
                              /*asks_for_reply=*/true);
}

/* Tells whether the probe's prompt shows the argument of every call (LS_PROBE_PLACE, and "Zwolle"
 * for a second call), neither JSON-encoded twice nor printed as a Python dictionary. */
static bool renders_correctly(const ls_template_profile *profile, probe variant) {
    ls_tainted_text prompt = render_probe(profile, variant);
    bool ok = prompt_contains(&prompt, LS_PROBE_PLACE) &&
              (!variant.two_calls || prompt_contains(&prompt, "Zwolle")) &&
              !prompt_contains(&prompt, "\\\"" LS_PROBE_PLACE) &&
              !prompt_contains(&prompt, "{'place': '" LS_PROBE_PLACE "'}");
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

/* Tells whether a prompt contains the text, and frees the prompt. */
static bool shows(ls_tainted_text prompt, const char *text) {
    bool found = prompt_contains(&prompt, text);
    ls_tainted_text_free(&prompt);
    return found;
}

static bool shows_tools(const ls_template_profile *profile) {
    json_t *messages = json_pack("[o]", make_message("user", "where"));
    return shows(
        render_and_release(profile, messages, make_probe_tools("Looks"), /*asks_for_reply=*/true),
        LS_PROBE_TOOL);
}

static bool source_contains(const ls_template_profile *profile, const char *text) {
    return ls_span_contains(ls_template_source(profile->template), ls_span_of(text));
}

/* Finds the first place from which the template shows the tools. */
static void find_tools_place(ls_template_profile *profile) {
    static const struct {
        ls_tools_place place;
        const char *variable;
    } places[] = {{LS_TOOLS_IN_VARIABLE, NULL},
                  {LS_TOOLS_IN_OTHER_VARIABLE, "xml_tools"},       /* SmolLM3 */
                  {LS_TOOLS_IN_OTHER_VARIABLE, "available_tools"}, /* Granite */
                  {LS_TOOLS_IN_SYSTEM_FIELD, NULL}};               /* Phi-4-mini */
    ls_template_profile candidate = *profile;
    for (int i = 0; i < LS_COUNT(places) && source_contains(profile, "tools"); i++) {
        candidate.tools_place = places[i].place;
        candidate.tools_variable = places[i].variable;
        if (shows_tools(&candidate)) {
            *profile = candidate;
            return;
        }
    }
    /* DeepSeek's templates show calls and their results, but leave the tools to the system prompt.
     */
    candidate.tools_place = LS_TOOLS_IN_SYSTEM_TEXT;
    if (!source_contains(profile, "tools") && !profile->lacks_tool_calls &&
        ls_has_json_arguments(ls_call_form_of(&profile->format)) && shows_tools(&candidate))
        *profile = candidate;
}

/* Finds the first place from which the template shows the last message's reasoning. A template
 * that only prints a list of parts shows it too, so there the marker must come before it. */
static void find_reasoning_place(ls_template_profile *profile) {
    const ls_reasoning_form *form = ls_reasoning_form_of(&profile->format);
    ls_template_profile candidate = *profile;
    for (; form && candidate.reasoning_place <= LS_REASONING_IN_PART; candidate.reasoning_place++) {
        json_t *answer = make_message("assistant", "here");
        json_object_set_new(answer, "reasoning_content", json_string(PROBE_REASONING));
        json_t *messages = json_pack("[o, o]", make_message("user", "where"), answer);
        char *text = ls_format("%s" PROBE_REASONING,
                               candidate.reasoning_place == LS_REASONING_IN_PART ? form->open : "");
        bool found =
            shows(render_and_release(&candidate, messages, NULL, /*asks_for_reply=*/false), text);
        free(text);
        if (found) {
            *profile = candidate;
            return;
        }
    }
}

static void append_and_free(ls_buffer *markup, ls_tainted_text prompt) {
    ls_append(markup, ls_contents(&prompt.text));
    ls_tainted_text_free(&prompt);
}

void ls_probe_template(ls_template_profile *profile, ls_buffer *markup) {
    /* Literals have a NUL on both sides, so this matches only the whole string "developer". */
    static const char developer[] = "\0developer";
    profile->lacks_developer_role = !ls_span_contains(ls_template_literals(profile->template),
                                                      (ls_span){developer, sizeof developer});
    profile->lacks_tool_calls = !source_contains(profile, "tool_calls");
    /* Kimi's templates may write only the id, so the probe's call needs its name there too. */
    profile->needs_named_ids = source_contains(profile, ls_call_forms[LS_TOOL_CALLS_KIMI_K2].open);
    profile->arguments = LS_ARGUMENTS_AS_OBJECT;
    ls_tainted_text with_call = {0};
    if (find_tool_call_forms(profile)) {
        enable_if_needed(profile, &profile->needs_short_ids, (probe){.long_id = true});
        enable_if_needed(profile, &profile->needs_separate_text_message,
                         (probe){.with_text = true});
        enable_if_needed(profile, &profile->needs_single_calls, (probe){.two_calls = true});
        enable_if_needed(profile, &profile->needs_tool_descriptions,
                         (probe){.no_description = true});
        enable_if_needed(profile, &profile->needs_text_in_reasoning,
                         (probe){.with_text = true, .with_reasoning = true});
        with_call = render_probe(profile, (probe){0});
    }
    profile->format = ls_recognise_reply_format(ls_template_source(profile->template),
                                                ls_contents(&with_call.text));
    ls_tainted_text_free(&with_call);
    profile->needs_calls_in_content =
        profile->lacks_tool_calls && ls_has_json_arguments(ls_call_form_of(&profile->format));
    find_tools_place(profile);
    find_reasoning_place(profile);
    append_and_free(markup, render_probe(profile, (probe){0}));
    /* A template may build a tag from the role, as in <|user|>, so render each role once. */
    static const char *const roles[] = {"system", "developer", "user", "tool", NULL};
    for (const char *const *role = roles; *role; role++) {
        json_t *messages =
            json_pack("[o, o]", make_message(*role, "a"), make_message("assistant", "b"));
        append_and_free(markup,
                        render_and_release(profile, messages, NULL, /*asks_for_reply=*/true));
    }
}
