/* Parts: a request's body, and what a model replies to it. The body is read for every purpose. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/request.h"
#include "tests/fuzz/fuzz.h"
#include "tests/text/fixture.h"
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

/* These two stand in for the engine, and hold the reader to what the engine takes on trust. */
const ls_summary *ls_engine_summary(const ls_engine *engine) {
    static ls_summary summary = {.sampler = {1, 0, 1, 0, 1, 0, 0}, .max_context = 64};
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

/* Writes each byte with its kind, so that cuts do not show. */
static void write_down(void *seen, const ls_reply_part *part) {
    REQUIRE(is_valid(part->text) && is_valid(part->name));
    for (size_t i = 0; i < part->text.bytes; i++)
        ls_append(seen, (ls_span){(char[]){(char)part->kind, part->text.text[i]}, 2});
    if (part->kind == LS_CALL)
        ls_append(seen, part->name);
}

static void sort_reply(ls_reply_form form, ls_span text) {
    ls_buffer seen[2] = {0};
    for (int cut = 0; cut < 2; cut++) {
        ls_reply *reply = ls_reply_create(form, write_down, &seen[cut]);
        size_t end = 0;
        while (cut && end < text.bytes) {
            size_t begin = end;
            ls_next_character(text, &end);
            ls_reply_push(reply, ls_slice(text, begin, end), false);
        }
        ls_reply_push(reply, ls_slice(text, end, text.bytes), true);
        ls_reply_destroy(reply);
    }
    REQUIRE(ls_spans_equal(ls_contents(&seen[0]), ls_contents(&seen[1])));
    free(seen[0].text);
    free(seen[1].text);
}

static request_reader *the_reader(void) {
    static request_reader reader;
    if (!reader.folder) {
        json_t *file = fixture_file();
        char *text = json_dumps(file, JSON_COMPACT);
        write_file("tokenizer.json", ls_span_of(text));
        write_file("chat_template.jinja", ls_span_of(template));
        free(text);
        json_decref(file);
        reader = reader_for(NULL, &(ls_settings){0}, NULL);
        REQUIRE(need_chat(&reader, &(ls_error){0}));
    }
    return &reader;
}

void fuzz(ls_span input) {
    ls_span text = next_part(&input);
    for (request_purpose purpose = FOR_LINE; purpose <= FOR_CHAT; purpose++) {
        ls_error error = {""};
        parsed_request parsed = {0};
        json_t *body = parse_body(text, &error);
        bool ok = body && read_request(the_reader(), body, purpose, &parsed, &error);
        REQUIRE(sequences_of(body, NULL) >= 1);
        json_decref(body);
        REQUIRE((ok && check_request(NULL, &parsed, &error)) || error.message[0]);
        for (int i = 0; ok && i < parsed.prompt_count; i++)
            REQUIRE(is_valid(ls_contents(&parsed.prompts[i].echo)));
        free_request(&parsed);
    }
    for (int form = 0; is_valid(input) && form < 6; form++)
        sort_reply((ls_reply_form){LS_HERMES_CALLS + form % 2, form > 1, form > 3}, input);
}
