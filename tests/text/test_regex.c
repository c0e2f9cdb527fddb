/* The regular expressions of grammars, against PCRE2 and in the cases where the dialects differ. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <jansson.h>
#include <pcre2.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "tests/text/grammar_fixture.h"

static ls_tokenizer *tokenizer;

/* Returns 1 if PCRE2 finds a match, 0 if there is none, and -1 if it gives up. */
static int pcre2_verdict(const pcre2_code *code, ls_span text, ls_regex_mode mode) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    uint32_t options = mode == LS_REGEX_WHOLE ? PCRE2_ANCHORED | PCRE2_ENDANCHORED : 0;
    int result = pcre2_match(code, (PCRE2_SPTR)text.text, text.bytes, 0, options, match, NULL);
    pcre2_match_data_free(match);
    return result >= 0 ? 1 : result == PCRE2_ERROR_NOMATCH ? 0 : -1;
}

static bool matches_as_json(ls_grammar_builder *builder, ls_rule escaped, ls_span text,
                            size_t flags) {
    json_t *string = json_stringn(text.text, text.bytes);
    char *json = json_dumps(string, JSON_ENCODE_ANY | flags);
    bool matches = ls_rule_matches(builder, escaped, (ls_span){json + 1, strlen(json) - 2});
    free(json);
    json_decref(string);
    return matches;
}

/* Compares the engines on random texts, and returns how many of them matched. */
static int compare_with_pcre2(const char *pattern, ls_regex_mode mode) {
    int problem, matched = 0;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_NO_AUTO_POSSESS |
                                         PCRE2_NO_START_OPTIMIZE,
                                     &problem, &offset, NULL);
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule rule;
    ls_error error;
    CHECK(code && ls_rule_regex(builder, ls_span_of(pattern), mode, &rule, &error), "%s is refused",
          pattern);
    ls_rule escaped = code ? ls_rule_json_escaped(builder, rule) : LS_RULE_NOTHING;
    for (int trial = 0; code && trial < 60; trial++) {
        ls_buffer buffer = {0};
        append_random_text(&buffer, 1 + trial % 6);
        ls_span text = ls_contents(&buffer);
        int expected = pcre2_verdict(code, text, mode);
        CHECK(expected < 0 || (ls_rule_matches(builder, rule, text) == expected &&
                               matches_as_json(builder, escaped, text,
                                               trial % 2 ? JSON_ENSURE_ASCII : 0) == expected),
              "%s in mode %d should give %d on '%.*s'", pattern, mode, expected, (int)text.bytes,
              text.text);
        matched += expected > 0;
        free(buffer.text);
    }
    CHECK(!matched || !ls_rule_matches_nothing(builder, rule), "%s is said to match nothing",
          pattern);
    ls_grammar_builder_destroy(builder);
    pcre2_code_free(code);
    return matched;
}

static void agrees_with_pcre2(void) {
    int count = getenv("LOCKSTEP_THOROUGH") ? 20000 : 400, matched = 0;
    random_seed(2);
    for (int i = 0; i < count; i++) {
        char *pattern = random_regex();
        matched += compare_with_pcre2(pattern, i % 2 ? LS_REGEX_SEARCH : LS_REGEX_WHOLE);
        free(pattern);
    }
    CHECK(matched > 3 * count, "only %d texts matched", matched);
}

static void reads_the_dialects_of_users(void) {
    static const char *const cases[][3] = {
        /* the pattern, a match, and a text that is none */
        {"\\p{Lu}\\p{Letter}+\\P{L}", "Éa語1", "éa語1"},
        {"\\p{Script=Greek}\\pN", "λ٣", "l3"},
        {"\\u00e9\\u{1F600}\\uD83D\\uDE00\\x41\\cJ", "é😀😀A\n", "e😀😀A\n"},
        {"\\s\\S", "\uFEFF\xC2\x85",
         "\xC2\x85"
         "a"},
        {"\\d\\w", "1_", "٣é"},
        {".", "\t", "\u2028"},
        {"[^][]?", "\n", "ab"},
        {"[\\w-.][a-\\d][+-]", "-1-", ",1-"},
        {"a{,2}{x}\\:\\-}]", "aa{x}:-}]", "aaa{x}:-}]"},
        {"\\A(?P<year>\\d+)(?<rest>x)\\Z", "12x", "12"},
        {"(?i)é[a-c](?-i:d)", "ÉBd", "ÉBD"},
        {"(?i)[^k]", "\u212A", "K"},
        {"^(?!\\.)(?!.*\\.\\.)[a-z.]+(,|$)", "a.b", "a..b"},
        {"a{3}b|a{5}b", "aaaaab", "aaaab"},
        {"a{2,99999999999}", "aaa", "a"},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        ls_error error;
        ls_grammar *grammar = ls_grammar_from_regex(tokenizer, cases[i][0], &error);
        if (CHECK(grammar, "%s: %s", cases[i][0], error.message))
            CHECK(grammar_matches(grammar, ls_span_of(cases[i][1])) &&
                      !grammar_matches(grammar, ls_span_of(cases[i][2])),
                  "%s is misread", cases[i][0]);
        ls_grammar_release(grammar);
    }
}

static void check_refusal(const char *pattern, const char *reason) {
    ls_error error = {""};
    ls_grammar *grammar = ls_grammar_from_regex(tokenizer, pattern, &error);
    CHECK(!grammar && strstr(error.message, reason), "%.40s gives '%s'", pattern, error.message);
    ls_grammar_release(grammar);
}

static void names_what_it_refuses(void) {
    static const char *const cases[][2] = {
        {"(a)\\1", "back-references"},
        {"(?<=a)b", "lookbehind"},
        {"\\bword", "word boundaries"},
        {"(^a)+", "inside a repetition"},
        {"a++", "possessive"},
        {"[[:alpha:]]", "POSIX"},
        {"[^]a]*", "ambiguous"},
        {"(?m)a", "flag"},
        {"\\p{Nonsense}", "property"},
        {"\\q", "escape is unknown"},
        {"\\u12", "hexadecimal"},
        {"\\u{110000}", "hexadecimal"},
        {"[z-a]", "out of order"},
        {"a{3,2}", "out of order"},
        {"*a", "nothing to repeat"},
        {"(a", "not closed"},
        {"ab)", "closes no group, at byte 2"},
        {"[a", "too soon"},
        {"a\\", "too soon"},
        {"\xff", "UTF-8"},
        {"a$b", "no text can match"},
        {"(?=.*b)a*", "no text can match"},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_refusal(cases[i][0], cases[i][1]);
    static char repeated[300000];
    check_refusal(memset(repeated, '(', 200), "nested");
    check_refusal(memset(repeated, '^', 5000), "too many anchors");
    check_refusal(memset(repeated, 'a', sizeof repeated - 1), "longer than");
}

static void escapes_only_as_json_does(void) {
    static const char *const valid[] = {"\\/", "\\u00E9", "\\ud83d\\uDE00", "\\u0000", "\\u003c",
                                        "\\t", "\x7f"};
    static const char *const invalid[] = {"\"",      "\\",      "\n",      "\\x",
                                          "\\ud83d", "\\ude00", "\\U00e9", "ab"};
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule character = ls_rule_json_escaped(builder, ls_rule_any_text(builder, 0, 1));
    for (int i = 0; i < LS_COUNT(valid); i++)
        CHECK(ls_rule_matches(builder, character, ls_span_of(valid[i])), "%s is refused", valid[i]);
    for (int i = 0; i < LS_COUNT(invalid); i++)
        CHECK(!ls_rule_matches(builder, character, ls_span_of(invalid[i])), "%s is accepted",
              invalid[i]);
    ls_grammar_builder_destroy(builder);
}

int main(void) {
    tokenizer = load_byte_level(-1);
    int status = RUN_SUITE(TEST(agrees_with_pcre2), TEST(reads_the_dialects_of_users),
                           TEST(names_what_it_refuses), TEST(escapes_only_as_json_does));
    ls_tokenizer_destroy(tokenizer);
    return status;
}
