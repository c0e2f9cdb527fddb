/* Fuzzes the request reader and the reply parser. The input has two parts: a request's body, which
 * is read for every endpoint, and a model's reply, which is parsed in every format. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/request.h"
#include "tests/fuzz/calls.h"
#include "tests/fuzz/fuzz.h"
#include "tests/text/fixture.h"
#include "text/output/forms.h"
#include "text/unicode.h"

static const char template[] =
    "<s>{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ reasoning_effort }}"
    "{% for message in messages %}<s>{{ message.role }} {{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<s>{% if think %}<think>{% endif %}"
    "{% endif %}";

static bool is_valid(ls_span text) {
    return ls_utf8_valid_bytes(text) == text.bytes;
}

/* The next two functions replace the engine's. They assert what the real engine assumes of a
 * request without checking it. */
const ls_summary *ls_engine_summary(const ls_engine *engine) {
    static ls_summary summary = {.sampler = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                                 .max_context = 64};
    (void)engine;
    summary.folder = scratch_folder();
    return &summary;
}

bool ls_engine_check(const ls_engine *engine, const ls_request *request, ls_error *error) {
    const ls_sampler *sampler = &request->sampler;
    REQUIRE(!engine && request->max_tokens >= 0 && request->choices >= 1);
    REQUIRE(isfinite(sampler->temperature) && sampler->temperature >= 0 && sampler->top_k >= 0);
    REQUIRE(isfinite(sampler->repetition_penalty) && sampler->repetition_penalty > 0);
    REQUIRE(request->top_logprobs >= 0 && request->top_logprobs <= LS_MAX_TOP_LOGPROBS);
    for (size_t i = 0; i < request->prompt_tokens; i++)
        REQUIRE(request->prompt[i] >= 0);
    for (int i = 0; i < request->stop_token_count; i++)
        REQUIRE(request->stop_tokens[i] >= 0);
    for (int i = 0; i < request->stop_count; i++)
        REQUIRE(request->tokenizer && *request->stops[i] &&
                is_valid(ls_span_of(request->stops[i])));
    for (int i = 0; i < request->bias_count; i++)
        for (int other = 0; other < i; other++)
            REQUIRE(request->biases[i].token != request->biases[other].token);
    return request->prompt_tokens > 0 || ls_fail(error, "the prompt is empty");
}

/* Records each byte with its part's kind, so that the record does not depend on how parts are cut.
 */
static void record_part(void *seen, const ls_reply_part *part) {
    ls_span text = {part->text, part->text_bytes}, name = {part->name, part->name_bytes};
    REQUIRE(is_valid(text) && is_valid(name));
    for (size_t i = 0; i < text.bytes; i++)
        ls_append(seen, (ls_span){(char[]){(char)part->kind, text.text[i]}, 2});
    if (part->kind == LS_PART_CALL_END)
        ls_append(seen, ls_span_of(part->incomplete ? "incomplete" : "complete"));
    if (part->name)
        ls_append(seen, name);
}

static void push(ls_reply_parser *parser, ls_span text, bool last) {
    ls_reply_parser_push(parser, text.text, text.bytes, last);
}

/* The reply must parse alike whether it is pushed whole or one character at a time. */
static void check_reply_parser(ls_reply_format format, ls_span text) {
    ls_buffer seen[2] = {0};
    for (int cut = 0; cut < 2; cut++) {
        ls_reply_parser *parser = ls_reply_parser_create(format, record_part, &seen[cut]);
        size_t end = 0;
        while (cut && end < text.bytes) {
            size_t begin = end;
            ls_next_character(text, &end);
            push(parser, ls_slice(text, begin, end), false);
        }
        push(parser, ls_slice(text, end, text.bytes), true);
        ls_reply_parser_destroy(parser);
    }
    REQUIRE(ls_spans_equal(ls_contents(&seen[0]), ls_contents(&seen[1])));
    free(seen[0].text);
    free(seen[1].text);
}

static request_reader *shared_reader(void) {
    static request_reader reader;
    if (!reader.folder) {
        json_t *file = fixture_file();
        char *text = json_dumps(file, JSON_COMPACT);
        write_file("tokenizer.json", ls_span_of(text));
        write_file("chat_template.jinja", ls_span_of(template));
        free(text);
        json_decref(file);
        reader = make_reader(NULL, &(ls_settings){0}, NULL);
        REQUIRE(get_chat_template(&reader, &(ls_error){0}));
    }
    return &reader;
}

void fuzz(ls_span input) {
    ls_span text = next_part(&input);
    for (request_purpose purpose = FOR_GENERATE; purpose <= FOR_CHAT; purpose++) {
        ls_error error = {""};
        parsed_request parsed = {0};
        json_t *body = parse_body(text, &error);
        bool ok = body && read_request(shared_reader(), body, purpose, &parsed, &error);
        REQUIRE(max_sequences_of(body, NULL) >= 1);
        json_decref(body);
        REQUIRE((ok && check_request(NULL, &parsed, &error)) || error.message[0]);
        for (int i = 0; ok && i < parsed.prompt_count; i++)
            REQUIRE(is_valid(ls_contents(&parsed.prompts[i].echo)));
        free_request(&parsed);
    }
    if (is_valid(input))
        check_endpoints(shared_reader(), text, input);
    for (int i = 0; is_valid(input) && i < 2 * LS_CALL_FORM_COUNT; i++) {
        size_t variant = input.bytes + (size_t)i;
        ls_reply_format format = {.tool_calls = (ls_tool_call_format)(i / 2),
                                  .streams_calls = i % 2,
                                  .reasoning =
                                      (ls_reasoning_format)(variant % LS_REASONING_FORM_COUNT),
                                  .may_reason = variant % 3 > 0,
                                  .starts_in_reasoning = variant % 3 == 2};
        check_reply_parser(format, input);
    }
}
