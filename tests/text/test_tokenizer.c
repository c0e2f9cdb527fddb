/* Tests what comparing ids with the tokenizers library cannot: invalid files, invalid text and very
 * long text. */
#include <stdlib.h>

#include "base/numbers.h"
#include "base/span.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"
#include "text/output/detokenizer.h"

static ls_tokenizer *tokenizer;

static void check_refusal(ls_tokenizer *loaded, const ls_error *error, const char *expected) {
    if (CHECK(!loaded, "loaded in spite of: %s", expected))
        CHECK(strstr(error->message, expected), "\"%s\" is not in: %s", expected, error->message);
    ls_tokenizer_destroy(loaded);
}

/* Loads the fixture with one field of the file, or of its model, replaced. Takes ownership of
 * `value`. */
static ls_tokenizer *load_with(const char *field, json_t *value, ls_error *error) {
    json_t *file = fixture_file();
    json_object_set_new(json_object_get(file, field) ? file : json_object_get(file, "model"), field,
                        value);
    return load_file(file, error);
}

static ls_tokenizer *load_with_regex(const char *regex, ls_error *error) {
    return load_with("pre_tokenizer",
                     json_pack("{s:s, s:{s:s}, s:s, s:b}", "type", "Split", "pattern", "Regex",
                               regex, "behavior", "Isolated", "invert", false),
                     error);
}

static void names_the_unsupported_or_invalid_field(void) {
    static const struct {
        const char *field, *value, *expected;
    } cases[] = {
        {"type", "'Unigram'", "model: Unigram is not supported"},
        {"dropout", "0.1", "dropout is not supported"},
        {"end_of_word_suffix", "'</w>'", "end_of_word_suffix is not supported"},
        {"continuing_subword_prefix", "'##'", "continuing_subword_prefix is not supported"},
        {"ignore_merges", "1", "ignore_merges must be true or false, not 1"},
        {"unk_token", "'<unk>'", "\"<unk>\" is not in the vocabulary"},
        {"vocab", "[]", "vocab: expected an object"},
        {"vocab", "{'a': -1}", "the id of \"a\""},
        {"vocab", "{'a': 4294967296}", "the id of \"a\""},
        {"vocab", "{'a': 1, 'b': 1}", "two tokens have the id 1"},
        {"merges", "null", "no list of merges"},
        {"merges", "['a a', 'ab']", "merge 2 is not a pair"},
        {"merges", "[['a', '']]", "merge 1 is not a pair"},
        {"merges", "['a b']", "merge 1 needs \"ab\""},
        {"normalizer", "{'type': 'Sequence', 'normalizers': [{'type': 'NFKC'}]}",
         "normalizer: NFKC is not supported"},
        {"normalizer", "{'type': 'Sequence'}", "no list of normalizers"},
        {"normalizer", "{'type': 'Prepend'}", "Prepend: prepend is missing"},
        {"normalizer", "{'type': 'Replace', 'pattern': {'String': 'a'}, 'content': ''}",
         "empty replacement"},
        {"pre_tokenizer", "{'type': 'Whitespace'}", "pre_tokenizer: Whitespace is not supported"},
        {"pre_tokenizer", "{'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'last'}",
         "prepend_scheme last"},
        {"pre_tokenizer",
         "{'type': 'Sequence', 'pretokenizers': [{'type': 'Digits', 'individual_digits': true},"
         " {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'first'}]}",
         "after a split"},
        {"pre_tokenizer",
         "{'type': 'Split', 'pattern': {'String': 'a'}, 'behavior': 'Odd', 'invert': false}",
         "behavior Odd"},
        {"post_processor", "{'type': 'RobertaProcessing'}", "RobertaProcessing is not supported"},
        {"post_processor", "{'type': 'TemplateProcessing', 'single': []}", "sequence A once"},
        {"decoder", "null", "decoder: the section is missing"},
        {"decoder", "{'type': 'WordPiece'}", "decoder: WordPiece is not supported"},
        {"decoder", "{'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}",
         "Strip: not supported at this place"},
        {"added_tokens", "[{'content': 'a'}]", "added_tokens: lstrip is missing"},
        {"added_tokens", "[{'content': 'a\\u0000'}]", "NUL is not supported"},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        ls_error error;
        check_refusal(load_with(cases[i].field, parse(cases[i].value), &error), &error,
                      cases[i].expected);
    }
}

static void refuses_expressions_that_the_dialects_read_differently(void) {
    static const char *const regexes[] = {"\\w+",    "\\h",      "^a",      "a$",    "\\p{Han}",
                                          "[a&&b]",  "[a[bc]]",  "a{1,3}+", "a{,2}", "(?m:.)",
                                          "(*UCP)a", "[\\P{L}]", "a\\",     "\\p{",  "a*"};
    ls_error error;
    for (int i = 0; i < LS_COUNT(regexes); i++)
        check_refusal(load_with_regex(regexes[i], &error), &error, "not supported");
    check_refusal(load_with_regex("(a", &error), &error, "bad pattern");
}

static void refuses_files_that_are_not_tokenizers(void) {
    ls_error error;
    check_refusal(ls_tokenizer_load("/no/such.json", &error), &error,
                  "/no/such.json: No such file");
    check_refusal(ls_tokenizer_load("/", &error), &error, "Is a directory");
    check_refusal(load_text("", &error), &error, "bad JSON");
    check_refusal(load_text("{\"model\": {\n\"vocab\"", &error), &error, "bad JSON in line 2");
    check_refusal(load_text("[]", &error), &error, "expected an object");
    check_refusal(load_text("{}", &error), &error, "not a tokenizer");
}

static json_t *repeated_normalizer(const char *normalizer, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, parse(normalizer));
    return json_pack("{s:s, s:o}", "type", "Sequence", "normalizers", list);
}

/* Checks that encoding fails with `expected` in its message, and leaves no ids. */
static void check_bad_text(const ls_tokenizer *subject, const char *text, const char *expected) {
    ls_tokens tokens = {0};
    ls_error error = {""};
    CHECK(!ls_tokenizer_encode(subject, text, strlen(text), &tokens, &error), "encoded %s", text);
    CHECK(strstr(error.message, expected), "\"%s\" is not in: %s", expected, error.message);
    CHECK(tokens.count == 0, "a failure left %zu ids", tokens.count);
    free(tokens.ids);
}

static void bounds_the_work_that_a_file_can_ask_for(void) {
    static const char doubling[] =
        "{'type': 'Replace', 'pattern': {'String': 'a'}, 'content': 'aa'}";
    ls_error error;
    check_refusal(load_with("normalizer", repeated_normalizer(doubling, 40), &error), &error,
                  "steps");
    ls_tokenizer *subject = load_with("normalizer", repeated_normalizer(doubling, 28), &error);
    check_bad_text(subject, "aaaa", "times as long");
    ls_tokenizer_destroy(subject);
    subject = load_with_regex("(a|aa)+[bc]", &error);
    check_bad_text(subject, "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
                   "gave up");
    ls_tokenizer_destroy(subject);
}

static void names_the_offset_of_invalid_utf8(void) {
    static const char *const texts[] = {
        "é\x80",     "é\xc0\xaf",  "é\xe0\x9f\xbf", "é\xed\xa0\x80", "é\xf4\x90\x80\x80",
        "é\xe2\x82", "é\xe2\x82 ", "é\xff"};
    for (int i = 0; i < LS_COUNT(texts); i++)
        check_bad_text(tokenizer, texts[i], "UTF-8 at byte offset 2");
}

static void appends_ids_and_accepts_nul(void) {
    static const int32_t expected[] = {BEGIN, BEGIN, AA, A, 0, B, MARK_A, BEGIN, ADDED};
    static const char text[] = "aaa\0b a<s> x y";
    ls_tokens tokens = {0};
    ls_error error;
    CU_ASSERT(ls_tokenizer_encode(tokenizer, "", 0, &tokens, &error));
    CU_ASSERT(ls_tokenizer_encode(tokenizer, text, sizeof text - 1, &tokens, &error));
    CU_ASSERT(tokens.count == LS_COUNT(expected) && !memcmp(tokens.ids, expected, sizeof expected));
    free(tokens.ids);
}

/* Quadratic work would run into the test's time limit. */
static void encodes_long_runs(void) {
    enum { REPEATS = 1 << 19 };
    static const struct {
        const char *unit;
        size_t ids;
    } runs[] = {{"a", REPEATS / 4},    {"\t", REPEATS},    {"7", REPEATS},
                {"\t\n", 2 * REPEATS}, {"<s>\t", REPEATS}, {"\u0301\u0323", 4 * REPEATS}};
    for (int i = 0; i < LS_COUNT(runs); i++) {
        ls_buffer text = {0};
        for (int n = 0; n < REPEATS; n++)
            ls_append(&text, ls_span_of(runs[i].unit));
        ls_tokens tokens = {0};
        ls_error error = {""};
        ls_tokenizer_encode(tokenizer, text.text, text.bytes, &tokens, &error);
        CHECK(tokens.count == 1 + runs[i].ids, "run %d: %zu ids. %s", i, tokens.count,
              error.message);
        free(tokens.ids);
        free(text.text);
    }
}

/* Replaces or removes one value somewhere below `node`. */
static void mutate(json_t *node) {
    static const char *const values[] = {"null", "true", "-1", "300", "0.5",
                                         "''",   "'a'",  "[]", "{}"};
    size_t count = json_array_size(node) + json_object_size(node);
    if (count == 0)
        return;
    int index = random_between(0, (int)count - 1);
    void *member = json_object_iter(node);
    for (int i = 0; member && i < index; i++)
        member = json_object_iter_next(node, member);
    json_t *child = member ? json_object_iter_value(member) : json_array_get(node, index);
    int choice = random_between(0, LS_COUNT(values));
    if ((json_is_array(child) || json_is_object(child)) && random_unit() < 0.85)
        mutate(child);
    else if (choice == LS_COUNT(values) && member)
        json_object_del(node, json_object_iter_key(member));
    else if (choice == LS_COUNT(values))
        json_array_remove(node, index);
    else if (member)
        json_object_iter_set_new(node, member, parse(values[choice]));
    else
        json_array_set_new(node, index, parse(values[choice]));
}

static void survives_mutated_files(void) {
    static const char text[] = "<s> aaa 1234 x y\n e\u0301";
    int refused = 0, trials = 400;
    random_seed(1);
    for (int trial = 0; trial < trials; trial++) {
        json_t *file = fixture_file();
        mutate(file);
        ls_error error = {""};
        ls_tokenizer *subject = load_file(file, &error);
        refused += !subject;
        if (!subject) {
            CHECK(strstr(error.message, ": "), "no reason in: %s", error.message);
            continue;
        }
        ls_tokens tokens = {0};
        CHECK(ls_tokenizer_encode(subject, text, sizeof text - 1, &tokens, &error), "%s",
              error.message);
        ls_detokenizer *stream = ls_detokenizer_create(subject, NULL, 0);
        for (size_t i = 0; i < tokens.count; i++)
            ls_detokenizer_push(stream, tokens.ids[i]);
        ls_detokenizer_destroy(stream);
        free(tokens.ids);
        ls_tokenizer_destroy(subject);
    }
    CHECK(refused > trials / 2 && refused < trials, "%d of %d were refused", refused, trials);
}

static void check_text(const ls_tokenizer *subject, const int32_t *ids, size_t count,
                       const char *expected) {
    ls_buffer text = {0};
    ls_error error;
    CHECK(ls_tokenizer_detokenize(subject, ids, count, &text, &error) &&
              ls_spans_equal(ls_contents(&text), ls_span_of(expected)),
          "got %.*s, expected %s", (int)text.bytes, text.text, expected);
    free(text.text);
}

static void detokenizes_a_whole_text(void) {
    check_text(tokenizer, (const int32_t[]){MARK, MARK_A, BEGIN, 0xc3, 0xa9}, 5, " a<s>é");
    check_text(tokenizer, (const int32_t[]){BEGIN, MARK_A, 0x80, A, 0xe2}, 5, "<s> a\ufffda\ufffd");
    check_text(tokenizer, NULL, 0, "");
    ls_error error;
    ls_tokenizer *metaspace =
        load_with("decoder", parse("{'type': 'Metaspace', 'replacement': '▁'}"), &error);
    check_text(metaspace, (const int32_t[]){MARK_A, MARK_A}, 2, "a a");
    ls_tokenizer_destroy(metaspace);

    ls_buffer text = {0};
    CU_ASSERT(!ls_tokenizer_detokenize(tokenizer, (const int32_t[]){A, -1}, 2, &text, &error) &&
              strstr(error.message, "the id -1") && !text.bytes);
    free(text.text);
}

static void decodes_any_token_and_encodes_without_bos(void) {
    ls_tokens tokens = {0};
    ls_error error;
    CU_ASSERT(ls_tokenizer_encode_no_special(tokenizer, " a<s>", 5, &tokens, &error) &&
              tokens.count == 2);
    ls_buffer bytes = {0};
    for (size_t i = 0; i < tokens.count; i++)
        ls_tokenizer_token_bytes(tokenizer, tokens.ids[i], &bytes);
    ls_tokenizer_token_bytes(tokenizer, ID_COUNT, &bytes);
    ls_tokenizer_token_bytes(tokenizer, 0xc3, &bytes);
    CU_ASSERT(ls_spans_equal(ls_contents(&bytes), ls_span_of(" a<s>\xc3")));
    free(bytes.text);
    free(tokens.ids);
}

int main(void) {
    ls_error error;
    tokenizer = load_file(fixture_file(), &error);
    int status = RUN_SUITE(
        TEST(names_the_unsupported_or_invalid_field),
        TEST(refuses_expressions_that_the_dialects_read_differently),
        TEST(refuses_files_that_are_not_tokenizers), TEST(bounds_the_work_that_a_file_can_ask_for),
        TEST(names_the_offset_of_invalid_utf8), TEST(appends_ids_and_accepts_nul),
        TEST(encodes_long_runs), TEST(survives_mutated_files), TEST(detokenizes_a_whole_text),
        TEST(decodes_any_token_and_encodes_without_bos));
    ls_tokenizer_destroy(tokenizer);
    return status;
}
