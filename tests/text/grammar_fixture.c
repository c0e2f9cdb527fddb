#include "tests/text/grammar_fixture.h"

#include <err.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"

#define RANDOM_ITEM(array) (array)[random_between(0, LS_COUNT(array) - 1)]

void append_random_text(ls_buffer *text, int most) {
    static const char *const alphabet[] = {"a",  "a",  "a",  "b", "b", "c",  "B", "1",     " ",
                                           "\"", "\\", "\n", "-", "é", "語", "😀", "\u2003"};
    for (int count = random_between(0, most); count; count--)
        ls_append(text, ls_span_of(RANDOM_ITEM(alphabet)));
}

static void define_token(json_t *vocabulary, ls_span bytes) {
    ls_buffer name = {0};
    ls_byte_level_encode(bytes, &name);
    *ls_buffer_reserve(&name, 1) = '\0';
    if (name.bytes && !json_object_get(vocabulary, name.text))
        json_object_set_new(vocabulary, name.text,
                            json_integer((json_int_t)json_object_size(vocabulary)));
    free(name.text);
}

ls_tokenizer *load_byte_level(int missing_byte) {
    static const char *const words[] = {
        " ab",  " abc", "na",    "me",
        "name", "\":",  "\":\"", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"};
    json_t *file = parse(
        "{'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false, 'use_regex': true},"
        " 'decoder': {'type': 'ByteLevel'}, 'added_tokens': [],"
        " 'model': {'type': 'BPE', 'vocab': {}, 'merges': ['n a', 'm e', 'na me']}}");
    json_t *vocabulary = json_object_get(json_object_get(file, "model"), "vocab");
    for (int byte = 0; byte < 256; byte++)
        if (byte != missing_byte)
            define_token(vocabulary, (ls_span){&(char){(char)byte}, 1});
    for (int i = 0; i < LS_COUNT(words); i++)
        define_token(vocabulary, ls_span_of(words[i]));
    random_seed(1);
    for (int i = 0; i < 500; i++) {
        ls_buffer text = {0};
        append_random_text(&text, 5);
        size_t begin = text.bytes && i % 5 == 0, end = text.bytes - (text.bytes > 1 && i % 3 == 0);
        define_token(vocabulary, ls_slice(ls_contents(&text), begin, end));
        free(text.text);
    }
    static const char *const added[] = {"<|end|>", "<|call|>", "<tool>"};
    for (int i = 0; i < LS_COUNT(added); i++)
        json_array_append_new(json_object_get(file, "added_tokens"),
                              json_pack("{ss, sb, sb, sb, sb, sb}", "content", added[i], "special",
                                        added[i][1] == '|', "normalized", 0, "single_word", 0,
                                        "lstrip", 0, "rstrip", 0));
    ls_error error;
    ls_tokenizer *tokenizer = load_file(file, &error);
    if (!tokenizer)
        errx(1, "%s", error.message);
    return tokenizer;
}

/* Assertions may not be inside a repetition. */
static void append_regex(ls_buffer *pattern, int depth, bool may_assert) {
    static const char *const atoms[] = {"a",      "a",
                                        "b",      "c",
                                        "ab",     "é",
                                        "😀",      "\"",
                                        "\\\\",   "\\n",
                                        ".",      ".",
                                        "\\d",    "\\w",
                                        "\\W",    "[a-z]",
                                        "[^a]",   "[^\"\\\\]",
                                        "[a-z ]", "[b-語]",
                                        "[\\w-]", "[^ \\n\\x{2003}]",
                                        "(?i:b)", "(?s:.)"};
    static const char *const quantifiers[] = {"*",     "*",    "+",      "?",      "{2}",
                                              "{0,3}", "{2,}", "{1,2}?", "{0,38}", "{1,50}"};
    static const char *const anchors[] = {"^", "$"}, *const lookaheads[] = {"(?=", "(?!"};
    for (int count = random_between(1, 3); count; count--) {
        int kind = depth ? random_between(0, may_assert ? 9 : 7) : random_between(0, 3);
        bool repeats = kind < 6 && kind % 2;
        if (kind < 4 || kind == 8) {
            ls_append(pattern, ls_span_of(kind == 8 ? RANDOM_ITEM(anchors) : RANDOM_ITEM(atoms)));
        } else {
            ls_append(pattern, ls_span_of(kind == 9 ? RANDOM_ITEM(lookaheads) : "(?:"));
            append_regex(pattern, depth - 1, may_assert && !repeats);
            if (random_between(0, 1)) {
                ls_append(pattern, ls_span_of("|"));
                append_regex(pattern, depth - 1, may_assert && !repeats);
            }
            ls_append(pattern, ls_span_of(")"));
        }
        /* PCRE2 copies a group for each count, so only atoms get the large ones. */
        if (repeats)
            ls_append(
                pattern,
                ls_span_of(
                    quantifiers[random_between(0, LS_COUNT(quantifiers) - (kind < 4 ? 1 : 3))]));
    }
}

char *random_regex(void) {
    ls_buffer pattern = {0};
    append_regex(&pattern, 2, true);
    *ls_buffer_reserve(&pattern, 1) = '\0';
    return pattern.text;
}

bool grammar_matches(const ls_grammar *grammar, ls_span text) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, NULL, 0);
    bool matches =
        ls_grammar_matcher_advance_text(matcher, text) && ls_grammar_matcher_may_end(matcher);
    ls_grammar_matcher_destroy(matcher);
    return matches;
}
