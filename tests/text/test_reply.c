/* The parser that splits a reply into content, reasoning and tool calls. */
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "text/chat/recognition.h"
#include "text/unicode.h"

static const ls_reply_format plain = {0}, hermes = {.tool_calls = LS_TOOL_CALLS_HERMES},
                             llama = {.tool_calls = LS_TOOL_CALLS_LLAMA3},
                             reasoning_hermes = {.tool_calls = LS_TOOL_CALLS_HERMES,
                                                 .may_reason = true},
                             inside_reasoning = {.may_reason = true, .starts_in_reasoning = true};

#define F "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"
#define G "{\"parameters\": {}, \"name\": \"g\"}"
#define TAGGED(object) "<tool_call>\n" object "\n</tool_call>"
#define F_SEEN "«f {\"x\": 1}»"
#define G_SEEN "«g {}»"

/* A reply's parts as one text: content as it is, ‹reasoning›, and calls as «name arguments». */
typedef struct {
    ls_buffer text;
    bool in_reasoning;
} transcript;

static void record_part(void *context, const ls_reply_part *part) {
    transcript *seen = context;
    ls_span text = {part->text, part->text_bytes};
    CHECK(text.bytes && ls_utf8_valid_bytes(text) == text.bytes, "a bad part");
    if (part->kind == LS_PART_REASONING && seen->in_reasoning)
        seen->text.bytes -= strlen("›");
    else if (part->kind != LS_PART_CONTENT)
        ls_append(&seen->text, ls_span_of(part->kind == LS_PART_TOOL_CALL ? "«" : "‹"));
    if (part->kind == LS_PART_TOOL_CALL) {
        ls_append(&seen->text, (ls_span){part->name, part->name_bytes});
        ls_append(&seen->text, ls_span_of(" "));
    }
    ls_append(&seen->text, text);
    if (part->kind != LS_PART_CONTENT)
        ls_append(&seen->text, ls_span_of(part->kind == LS_PART_TOOL_CALL ? "»" : "›"));
    seen->in_reasoning = part->kind == LS_PART_REASONING;
}

static void push(ls_reply_parser *parser, ls_span text, bool last) {
    ls_reply_parser_push(parser, text.text, text.bytes, last);
}

/* Pushes the text, cut after each character with the chance `cut_chance`, and returns the
 * transcript, which the caller frees. Without `ends`, the reply is left unfinished. */
static char *parse_in_pieces(ls_reply_format format, ls_span text, double cut_chance, bool ends) {
    transcript seen = {0};
    ls_reply_parser *parser = ls_reply_parser_create(format, record_part, &seen);
    size_t begin = 0;
    for (size_t end = 0; end < text.bytes;) {
        ls_next_character(text, &end);
        if (random_unit() < cut_chance) {
            push(parser, ls_slice(text, begin, end), false);
            begin = end;
        }
    }
    push(parser, ls_slice(text, begin, text.bytes), ends);
    ls_reply_parser_destroy(parser);
    ls_append(&seen.text, (ls_span){"", 1});
    return seen.text.text;
}

static void check_parsed(ls_reply_format format, const char *text, bool ends,
                         const char *expected) {
    for (int cut_chance = 0; cut_chance <= 1; cut_chance++) {
        char *seen = parse_in_pieces(format, ls_span_of(text), cut_chance, ends);
        CHECK(strcmp(seen, expected) == 0, "%.200s gave %.200s", text, seen);
        free(seen);
    }
}

static void check(ls_reply_format format, const char *text, const char *expected) {
    check_parsed(format, text, true, expected);
}

static void check_content(ls_reply_format format, const char *text) {
    check(format, text, text);
}

static void finds_reasoning(void) {
    check(reasoning_hermes, "\n<think>\né < b\n</think>\n\nSo. ", "‹é < b›So. ");
    check(reasoning_hermes, "<think>\n\n</think>\n\n", "");
    check(reasoning_hermes, "<think>cut </thi", "‹cut </thi›");
    check(reasoning_hermes, "<think>" TAGGED(F) "</think>\n" TAGGED(G), "‹" TAGGED(F) "›" G_SEEN);
    check(inside_reasoning, "\na\n</think>\n\nb </think> <think>", "‹a›b </think> <think>");
    check_content(reasoning_hermes, " a <think>b</think>");
    check_content(reasoning_hermes, " <thin");
    check_content(plain, "<think>a</think> " TAGGED(F));
}

static void finds_tagged_calls(void) {
    check(hermes, "\n" TAGGED(F) "\n" TAGGED(G) "\n", F_SEEN G_SEEN);
    check(hermes, " One\n" TAGGED(F) "\ntwo " TAGGED(G), " One" F_SEEN "\ntwo" G_SEEN);
    check(hermes, TAGGED(F) "\n Done. ", F_SEEN "Done. ");
    check(hermes, "<tool_call>" F "\n", F_SEEN);
    check(hermes, "<tool_call>" F "</tool", F_SEEN);
    check(hermes, TAGGED("{\"name\": \"\\u00e9\"}"), "«é {}»");
    check(hermes, TAGGED("{\"name\": \"f\", \"arguments\": \"{\\\"x\\\": 1}\"}"), F_SEEN);
    check(hermes, "<tool_call>{\"name\n" TAGGED(F), "<tool_call>{\"name" F_SEEN);
    check(hermes, "<tool_call>" G " " TAGGED(F), "<tool_call>" G F_SEEN);
}

static void finds_bare_calls(void) {
    check(llama, " " G "\n", G_SEEN);
    check(llama, "<|python_tag|>" F "; " G ";", F_SEEN G_SEEN);
    check(llama, "{\"n\":1,\"type\":\"function\",\"name\":\"g\",\"parameters\":{},\"m\":2}",
          G_SEEN);
    check((ls_reply_format){.tool_calls = LS_TOOL_CALLS_LLAMA3, .may_reason = true},
          "<think>a</think> " G, "‹a›" G_SEEN);
}

static void keeps_the_spelling_of_arguments(void) {
#define ARGUMENTS                                                                                  \
    "{\"a\": [1.10, 1E2, -0, 123456789012345678901234567890, true, false, null],\n"                \
    "\"b\" :{\"c\":\"} \\\"</tool_call>\\u0000\\\\\"}}"
    check(hermes, TAGGED("{\"arguments\" : " ARGUMENTS " , \"name\": \"f\" }"),
          "«f " ARGUMENTS "»");
}

static void leaves_the_rest_as_content(void) {
    check_content(hermes, " a \n<tool_call> is a tag </tool_call> <tool");
    check_content(hermes, "a " TAGGED("{\"name\": \"f\", \"arguments\": [1]}") " b");
    check_content(hermes, TAGGED("{\"name\": \"f\", \"args\": {\"x\": 1}}"));
    check_content(hermes, TAGGED("{\"name\": 1, \"arguments\": {}}") TAGGED("{\"name\": \"\"}"));
    check_content(hermes, TAGGED("{\"name\": \"f\",}") TAGGED("{}") TAGGED(F " and"));
    check_content(hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"x\": ");
    check_content(hermes, F);
    check_content(llama, " {\"name\": \"Ada\"} ");
    check_content(llama, F " is a call");
    check_content(llama, F "; {\"x\": 1}");
    check_content(llama, "Call " F);
    check_content(llama, "<|python_tag|>print(1)");
    check_content(llama, " \n");
}

static void holds_back_only_what_may_be_markup(void) {
    check_parsed(plain, " a <", false, " a <");
    check_parsed(reasoning_hermes, " <th", false, "");
    check_parsed(reasoning_hermes, " <that \n<tool", false, " <that");
    check_parsed(reasoning_hermes, "<think>a </t", false, "‹a›");
    check_parsed(inside_reasoning, "</think> a <", false, "a <");
    check_parsed(hermes, "<tool_call> x", false, "<tool_call> x");
    check_parsed(hermes, TAGGED(F), false, F_SEEN);
    check_parsed(llama, "a {\" ", false, "a {\" ");
    check_parsed(llama, "{x", false, "{x");
    check_parsed(llama, "{\"x\": 1} ", false, "{\"x\": 1} ");
}

static void parses_alike_however_the_text_is_cut(void) {
    static const char *const words[] = {"<think>",
                                        "</think>",
                                        "<tool_call>",
                                        "</tool_call>",
                                        "<tool",
                                        "</t",
                                        "<",
                                        "{",
                                        "}",
                                        "\"",
                                        "\\",
                                        "<|python_tag|>",
                                        (TAGGED(F)),
                                        F,
                                        G,
                                        ";",
                                        " ",
                                        "\n",
                                        " ",
                                        "a",
                                        "é"};
    random_seed(5);
    int with_calls = 0;
    for (int trial = 0; trial < 6000; trial++) {
        ls_reply_format format = {.tool_calls = (ls_tool_call_format)(trial % 3),
                                  .may_reason = trial % 4 > 0,
                                  .starts_in_reasoning = trial % 4 == 3};
        ls_buffer text = {0};
        for (int count = random_between(0, 9); count; count--)
            ls_append(&text, ls_span_of(words[random_between(0, LS_COUNT(words) - 1)]));
        ls_span whole = ls_contents(&text);
        char *expected = parse_in_pieces(format, whole, 0, true);
        for (int cuts = 1; cuts <= 16; cuts *= 4) {
            char *seen = parse_in_pieces(format, whole, 1.0 / cuts, true);
            CHECK(strcmp(seen, expected) == 0, "got %s, and uncut %s", seen, expected);
            free(seen);
        }
        with_calls += strstr(expected, "«") != NULL;
        if (!format.may_reason && !strstr(expected, "«"))
            CHECK(strlen(expected) == whole.bytes && ls_begins_with(whole, ls_span_of(expected)),
                  "content came back as %s", expected);
        free(expected);
        free(text.text);
    }
    CHECK(with_calls > 300, "only %d texts had a call", with_calls);
}

/* Quadratic work would run into the test's time limit. */
static void holds_back_long_texts(void) {
    static const char *const texts[][2] = {{"", " "},
                                           {"<tool_call>", "\n"},
                                           {"<tool_call>{\"", "<tool_call>{\\\""},
                                           {"", "<tool_call>{ "},
                                           {"{\"a\":", "["}};
    for (int i = 0; i < LS_COUNT(texts); i++) {
        ls_buffer text = {0};
        ls_append(&text, ls_span_of(texts[i][0]));
        while (text.bytes < 1 << 18)
            ls_append(&text, ls_span_of(texts[i][1]));
        ls_append(&text, (ls_span){"}", 2});
        check_content(reasoning_hermes, text.text);
        check_content(llama, text.text);
        free(text.text);
    }
}

static void count_argument_bytes(void *count, const ls_reply_part *part) {
    if (part->kind == LS_PART_CALL_ARGUMENTS)
        *(size_t *)count += part->text_bytes;
}

/* Returns the length of the arguments that have been emitted when a reply has come this far, one
 * byte at a time: `start`, and then `repeated` for 128 KiB. */
static size_t streamed_bytes(ls_tool_call_format calls, const char *start, const char *repeated) {
    size_t count = 0;
    ls_reply_format format = {.tool_calls = calls, .streams_calls = true};
    ls_reply_parser *parser = ls_reply_parser_create(format, count_argument_bytes, &count);
    push(parser, ls_span_of(start), false);
    for (size_t i = 0, period = strlen(repeated); i < 1 << 17; i++)
        push(parser, (ls_span){repeated + i % period, 1}, false);
    ls_reply_parser_destroy(parser);
    return count;
}

/* Quadratic work would run into the test's time limit here too. */
static void streams_long_arguments_as_they_come(void) {
#define CODER "<tool_call><function=f><parameter=a>"
    static const struct {
        ls_tool_call_format calls;
        const char *start, *repeated;
    } cases[] = {
        {LS_TOOL_CALLS_HERMES, "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": [", "1, "},
        {LS_TOOL_CALLS_GEMMA4, "<|tool_call>call:f{a:<|\"|>", "<|"},
        {LS_TOOL_CALLS_OLMO3, "<function_calls>f(a='", "b"},
        {LS_TOOL_CALLS_QWEN3_CODER, CODER, "</parameter>    "},
        {LS_TOOL_CALLS_QWEN3_CODER, CODER, "['\"</parameter><parameter=longer_than_its_markup>"}};
    for (int i = 0; i < LS_COUNT(cases); i++) {
        size_t bytes = streamed_bytes(cases[i].calls, cases[i].start, cases[i].repeated);
        CHECK(bytes > 1 << 16, "case %d gave only %zu bytes", i, bytes);
    }
}

static ls_reply_format detect(const char *source, const char *prompt) {
    ls_reply_format format = ls_recognise_reply_format(ls_span_of(source), ls_span_of(""));
    return ls_reply_format_after(format, ls_span_of(prompt), /*continues=*/false);
}

static void detects_the_format(void) {
    CU_ASSERT(detect("<tool_call>", "").tool_calls == LS_TOOL_CALLS_HERMES);
    CU_ASSERT(detect("<tool_call></arg_key>", "").tool_calls == LS_TOOL_CALLS_GLM45);
    CU_ASSERT(detect("<tool_call><function=", "").tool_calls == LS_TOOL_CALLS_QWEN3_CODER);
    CU_ASSERT(detect("ipython \"parameters\"", "").tool_calls == LS_TOOL_CALLS_LLAMA3);
    CU_ASSERT(detect("</think>", "a<think>\n").starts_in_reasoning);
    CU_ASSERT(detect("<think>", "<think> a").may_reason);
    CU_ASSERT_FALSE(detect("<think>", "<think> a").starts_in_reasoning);
    CU_ASSERT_FALSE(detect("<think>", "<think>\n\n</think>\n\n").may_reason);
    CU_ASSERT_FALSE(detect("", "<think>").may_reason || detect("", "<think>").starts_in_reasoning);
}

int main(void) {
    return RUN_SUITE(TEST(finds_reasoning), TEST(finds_tagged_calls), TEST(finds_bare_calls),
                     TEST(keeps_the_spelling_of_arguments), TEST(leaves_the_rest_as_content),
                     TEST(holds_back_only_what_may_be_markup),
                     TEST(parses_alike_however_the_text_is_cut), TEST(holds_back_long_texts),
                     TEST(streams_long_arguments_as_they_come), TEST(detects_the_format));
}
