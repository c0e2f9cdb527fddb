#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "text/output/reply.h"
#include "text/unicode.h"

static const ls_reply_form plain = {0}, hermes = {.calls = LS_HERMES_CALLS},
                           llama = {.calls = LS_LLAMA_CALLS},
                           thinker = {.calls = LS_HERMES_CALLS, .may_reason = true},
                           thinking = {.may_reason = true, .is_reasoning = true};

#define F "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"
#define G "{\"parameters\": {}, \"name\": \"g\"}"
#define TAGGED(object) "<tool_call>\n" object "\n</tool_call>"
#define F_SEEN "«f {\"x\": 1}»"
#define G_SEEN "«g {}»"

/* Content as it is, ‹reasoning› and «name arguments». */
typedef struct {
    ls_buffer text;
    bool in_reasoning;
} transcript;

static void write_down(void *context, const ls_reply_part *part) {
    transcript *seen = context;
    CHECK(part->text.bytes && ls_utf8_valid_bytes(part->text) == part->text.bytes, "a bad part");
    if (part->kind == LS_REASONING && seen->in_reasoning)
        seen->text.bytes -= strlen("›");
    else if (part->kind != LS_CONTENT)
        ls_append(&seen->text, ls_span_of(part->kind == LS_CALL ? "«" : "‹"));
    if (part->kind == LS_CALL) {
        ls_append(&seen->text, part->name);
        ls_append(&seen->text, ls_span_of(" "));
    }
    ls_append(&seen->text, part->text);
    if (part->kind != LS_CONTENT)
        ls_append(&seen->text, ls_span_of(part->kind == LS_CALL ? "»" : "›"));
    seen->in_reasoning = part->kind == LS_REASONING;
}

/* Cuts after each character with this chance. Free the result. */
static char *sorted(ls_reply_form form, ls_span text, double cut_chance, bool ends) {
    transcript seen = {0};
    ls_reply *reply = ls_reply_create(form, write_down, &seen);
    size_t begin = 0;
    for (size_t end = 0; end < text.bytes;) {
        ls_next_character(text, &end);
        if (random_unit() < cut_chance) {
            ls_reply_push(reply, ls_slice(text, begin, end), false);
            begin = end;
        }
    }
    ls_reply_push(reply, ls_slice(text, begin, text.bytes), ends);
    ls_reply_destroy(reply);
    ls_append(&seen.text, (ls_span){"", 1});
    return seen.text.text;
}

static void check_sorted(ls_reply_form form, const char *text, bool ends, const char *expected) {
    for (int cut_chance = 0; cut_chance <= 1; cut_chance++) {
        char *seen = sorted(form, ls_span_of(text), cut_chance, ends);
        CHECK(strcmp(seen, expected) == 0, "%.200s gave %.200s", text, seen);
        free(seen);
    }
}

static void check(ls_reply_form form, const char *text, const char *expected) {
    check_sorted(form, text, true, expected);
}

static void check_content(ls_reply_form form, const char *text) {
    check(form, text, text);
}

static void finds_reasoning(void) {
    check(thinker, "\n<think>\né < b\n</think>\n\nSo. ", "‹é < b›So. ");
    check(thinker, "<think>\n\n</think>\n\n", "");
    check(thinker, "<think>cut </thi", "‹cut </thi›");
    check(thinker, "<think>" TAGGED(F) "</think>\n" TAGGED(G), "‹" TAGGED(F) "›" G_SEEN);
    check(thinking, "\na\n</think>\n\nb </think> <think>", "‹a›b </think> <think>");
    check_content(thinker, " a <think>b</think>");
    check_content(thinker, " <thin");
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
    check((ls_reply_form){LS_LLAMA_CALLS, true, false}, "<think>a</think> " G, "‹a›" G_SEEN);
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
    check_sorted(plain, " a <", false, " a <");
    check_sorted(thinker, " <th", false, "");
    check_sorted(thinker, " <that \n<tool", false, " <that");
    check_sorted(thinker, "<think>a </t", false, "‹a›");
    check_sorted(thinking, "</think> a <", false, "a <");
    check_sorted(hermes, "<tool_call> x", false, "<tool_call> x");
    check_sorted(hermes, TAGGED(F), false, F_SEEN);
    check_sorted(llama, "a {\" ", false, "a {\" ");
    check_sorted(llama, "{x", false, "{x");
    check_sorted(llama, "{\"x\": 1} ", false, "{\"x\": 1} ");
}

static void sorts_alike_however_the_text_is_cut(void) {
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
        ls_reply_form form = {(ls_call_form)(trial % 3), trial % 4 > 0, trial % 4 == 3};
        ls_buffer text = {0};
        for (int count = random_between(0, 9); count; count--)
            ls_append(&text, ls_span_of(words[random_between(0, LS_COUNT(words) - 1)]));
        ls_span whole = ls_contents(&text);
        char *expected = sorted(form, whole, 0, true);
        for (int cuts = 1; cuts <= 16; cuts *= 4) {
            char *seen = sorted(form, whole, 1.0 / cuts, true);
            CHECK(strcmp(seen, expected) == 0, "got %s, and uncut %s", seen, expected);
            free(seen);
        }
        with_calls += strstr(expected, "«") != NULL;
        if (!form.may_reason && !strstr(expected, "«"))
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
        check_content(thinker, text.text);
        check_content(llama, text.text);
        free(text.text);
    }
}

static ls_reply_form form_of(const char *source, const char *prompt) {
    return ls_reply_form_of(ls_span_of(source), ls_span_of(prompt));
}

static void tells_the_form(void) {
    CU_ASSERT(form_of("<tool_call>", "").calls == LS_HERMES_CALLS);
    CU_ASSERT(form_of("<tool_call><arg_key>", "").calls == LS_NO_CALLS);
    CU_ASSERT(form_of("<tool_call><function=", "").calls == LS_NO_CALLS);
    CU_ASSERT(form_of("ipython \"parameters\"", "").calls == LS_LLAMA_CALLS);
    CU_ASSERT(form_of("</think>", "a<think>\n").is_reasoning);
    CU_ASSERT(form_of("<think>", "<think> a").may_reason);
    CU_ASSERT_FALSE(form_of("<think>", "<think> a").is_reasoning);
    CU_ASSERT_FALSE(form_of("<think>", "<think>\n\n</think>\n\n").may_reason);
    CU_ASSERT_FALSE(form_of("", "<think>").may_reason || form_of("", "<think>").is_reasoning);
}

static void tells_the_form_of_published_templates(void) {
    static const struct {
        const char *model;
        ls_call_form calls;
        bool may_reason;
    } known[] = {{"Qwen2.5-7B", LS_HERMES_CALLS, false}, {"Qwen3-8B", LS_HERMES_CALLS, true},
                 {"Llama-3.1", LS_LLAMA_CALLS, false},   {"Llama-3.2", LS_LLAMA_CALLS, false},
                 {"SmolLM3", LS_NO_CALLS, true},         {"GLM-4.7", LS_NO_CALLS, true},
                 {".jinja", LS_NO_CALLS, false}};
    glob_t paths = {0};
    glob("../shared/corpus/templates/*.jinja", 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        FILE *file = fopen(paths.gl_pathv[i], "r");
        char *source = NULL;
        CU_ASSERT_FATAL(getdelim(&source, &(size_t){0}, '\0', file) > 0);
        fclose(file);
        int row = 0;
        while (!strstr(paths.gl_pathv[i], known[row].model))
            row++;
        ls_reply_form form = form_of(source, "");
        CHECK(form.calls == known[row].calls && form.may_reason == known[row].may_reason,
              "%s is taken for another form", paths.gl_pathv[i]);
        free(source);
    }
    globfree(&paths);
}

int main(void) {
    return RUN_SUITE(TEST(finds_reasoning), TEST(finds_tagged_calls), TEST(finds_bare_calls),
                     TEST(keeps_the_spelling_of_arguments), TEST(leaves_the_rest_as_content),
                     TEST(holds_back_only_what_may_be_markup),
                     TEST(sorts_alike_however_the_text_is_cut), TEST(holds_back_long_texts),
                     TEST(tells_the_form), TEST(tells_the_form_of_published_templates));
}
