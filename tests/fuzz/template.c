/* Fuzzes chat template rendering and its taint tracking. The input has two parts: a template, and a
 * JSON request with `messages`, `tools` and `variables`. */
#include "tests/fuzz/fuzz.h"
#include "tests/text/fixture.h"
#include "text/chat/profile.h"
#include "text/tokenizer/guard.h"
#include "text/unicode.h"

static const ls_template_limits limits = {
    .steps = 1 << 17, .memory_bytes = 1 << 20, .text_bytes = 1 << 16};

/* No template operation produces this character. So unless the template contains it, each
 * occurrence in the output came from the request and must be tainted. */
static const char tracer[] = "§";

static bool contains(ls_span text, const char *part) {
    return memmem(text.text, text.bytes, part, strlen(part));
}

static void check_taint(const ls_template *template, const ls_tainted_text *prompt) {
    ls_span text = ls_contents(&prompt->text);
    REQUIRE(ls_utf8_valid_bytes(text) == text.bytes && prompt->taint.bytes == text.bytes);
    if (contains(ls_template_literals(template), tracer))
        return;
    for (size_t i = 0; i < text.bytes; i++)
        REQUIRE(prompt->taint.text[i] ||
                !ls_begins_with(ls_slice(text, i, text.bytes), ls_span_of(tracer)));
}

/* Checks that exactly the untainted occurrences of <s> become the control token. */
static void check_ids(const ls_tainted_text *prompt) {
    static ls_tokenizer *tokenizer;
    static bool *controls;
    ls_error error;
    if (!tokenizer) {
        tokenizer = load_file(fixture_file(), &error);
        controls = ls_tokenizer_find_controls(tokenizer, ls_span_of(""));
    }
    ls_tokens tokens = {0};
    REQUIRE(ls_tokenizer_encode_guarded(tokenizer, prompt, controls, &tokens, &error));
    ls_span text = ls_contents(&prompt->text), begin = ls_span_of("<s>");
    size_t written = 0, encoded = 0;
    for (size_t i = 0; i < text.bytes; i++)
        written += ls_begins_with(ls_slice(text, i, text.bytes), begin) &&
                   !ls_any_tainted(prompt->taint.text + i, begin.bytes);
    for (size_t i = 0; i < tokens.count; i++)
        encoded += tokens.ids[i] == BEGIN;
    REQUIRE(encoded == written);
    free(tokens.ids);
}

void fuzz(ls_span input) {
    ls_error error;
    ls_template_profile profile = {.template = ls_template_parse(next_part(&input), &error)};
    if (!profile.template)
        return;
    json_t *request = json_loadb(input.text, input.bytes, JSON_ALLOW_NUL, NULL);
    profile.special_tokens = parse("{'bos_token': '<s>'}");
    ls_buffer samples = {0};
    if (json_object_get(request, "tools"))
        ls_probe_template(&profile, &samples);
    ls_conversation conversation = {json_object_get(request, "messages"),
                                    json_object_get(request, "tools"),
                                    json_object_get(request, "variables"),
                                    .continue_final_message = json_object_get(request, "continue")};
    ls_tainted_text prompt = {0};
    if (ls_render_conversation(&profile, &conversation, limits, &prompt, &error)) {
        check_taint(profile.template, &prompt);
        check_ids(&prompt);
    } else {
        ls_span message = ls_span_of(error.message);
        REQUIRE(message.bytes && ls_utf8_valid_bytes(message) == message.bytes);
    }
    ls_tainted_text_free(&prompt);
    free(samples.text);
    json_decref(profile.special_tokens);
    json_decref(request);
    ls_template_destroy(profile.template);
}
