/* Matchers: their masks against a trial of every token, and their other calls. */
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"
#include "tests/text/grammar_fixture.h"
#include "text/grammar/grammar.h"

/* The model has more tokens than the tokenizer, and its second end token is one of those. */
enum { VOCABULARY_SIZE = 777, MASK_WORDS = LS_CEIL_DIV(VOCABULARY_SIZE, 32), PADDING_END = 770 };

static ls_tokenizer *tokenizer;
static int32_t end_tokens[2];

static int32_t token(const char *name) {
    return ls_tokenizer_find(tokenizer, ls_span_of(name));
}

/* Returns a matcher that holds the only reference to the grammar, or NULL if that is NULL. */
static ls_grammar_matcher *start(ls_grammar *grammar) {
    ls_grammar_matcher *matcher =
        grammar ? ls_grammar_matcher_create(grammar, end_tokens, LS_COUNT(end_tokens)) : NULL;
    ls_grammar_release(grammar);
    return matcher;
}

static ls_grammar_matcher *start_rule(ls_grammar_builder *builder, ls_rule root) {
    ls_error error;
    return start(ls_grammar_builder_finish(builder, root, &error));
}

static ls_rule regex(ls_grammar_builder *builder, const char *pattern) {
    ls_rule rule;
    ls_error error;
    CHECK(ls_rule_regex(builder, ls_span_of(pattern), LS_REGEX_WHOLE, &rule, &error), "%s: %s",
          pattern, error.message);
    return rule;
}

static bool advance(ls_grammar_matcher *matcher, const char *text) {
    return ls_grammar_matcher_advance_text(matcher, ls_span_of(text));
}

static bool allows(ls_grammar_matcher *matcher, int32_t id) {
    uint32_t mask[MASK_WORDS];
    ls_error error;
    CHECK(ls_grammar_matcher_fill_mask(matcher, mask, VOCABULARY_SIZE, &error), "%s",
          error.message);
    return mask[id / 32] >> id % 32 & 1;
}

/* Checks the mask against a trial of each token, and returns a random one that it allows. It
 * returns -1 if the mask takes too much work. */
static int32_t check_mask(ls_grammar_matcher *matcher, const char *description) {
    uint32_t mask[MASK_WORDS];
    ls_error error;
    if (!ls_grammar_matcher_fill_mask(matcher, mask, VOCABULARY_SIZE, &error))
        return -1;
    int32_t chosen = -1;
    int allowed = 0, wrong = 0;
    for (int32_t id = 0; id < 32 * MASK_WORDS; id++) {
        bool advanced = ls_grammar_matcher_advance(matcher, id);
        ls_grammar_matcher_roll_back(matcher, advanced);
        wrong += advanced != (mask[id / 32] >> id % 32 & 1);
        if (advanced && random_between(0, allowed++) == 0)
            chosen = id;
    }
    CHECK(!wrong && allowed, "%s: %d tokens are allowed, and %d bits are wrong", description,
          allowed, wrong);
    return chosen;
}

/* Returns a random string constraint, as a schema would combine them. */
static ls_rule random_string(ls_grammar_builder *builder, const char *pattern, const char *other) {
    static const int lengths[] = {1, 3, 6, 33, 42, 100, LS_UNBOUNDED};
    ls_rule length = ls_rule_any_text(builder, random_between(0, 1) * random_between(0, 1),
                                      lengths[random_between(0, LS_COUNT(lengths) - 1)]);
    switch (random_between(0, 7)) {
    case 0:
        return length;
    case 1:
        return ls_rule_difference(builder, length, regex(builder, other));
    case 4:
        return ls_rule_intersection(builder,
                                    ls_rule_text_without(builder, (const char *[]){"a-", "B é"}, 2),
                                    random_between(0, 1) ? length : regex(builder, pattern));
    case 5:
        return LS_SEQUENCE(
            builder, ls_rule_intersection(builder, regex(builder, "([^ ]+ +){0,3}[a-z]+1"), length),
            regex(builder, pattern));
    case 2:
    case 3:
        return ls_rule_intersection(builder, regex(builder, pattern), length);
    default:
        return regex(builder, pattern);
    }
}

static void masks_agree_with_a_trial_of_every_token(void) {
    int count = getenv("LOCKSTEP_THOROUGH") ? 4000 : 200, masks = 0, too_costly = 0;
    random_seed(3);
    for (int i = 0; i < count; i++) {
        char *pattern = random_regex(), *other = random_regex();
        char *description = ls_format("grammar %d, of %s and %s", i, pattern, other);
        ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
        ls_rule root = random_string(builder, pattern, other);
        if (i % 2)
            root = ls_rule_repeat(
                builder,
                LS_SEQUENCE(builder, ls_rule_json_escaped(builder, root), regex(builder, "\" ?")),
                1, 2);
        ls_grammar_matcher *matcher = start_rule(builder, root);
        int32_t next = 0;
        for (int step = 0;
             matcher && next >= 0 && step < 8 && !ls_grammar_matcher_must_end(matcher);
             step++, masks++) {
            next = check_mask(matcher, description);
            ls_grammar_matcher_advance(matcher, next);
        }
        too_costly += next < 0;
        ls_grammar_matcher_destroy(matcher);
        free(description);
        free(pattern);
        free(other);
    }
    CHECK(masks > 2 * count && too_costly <= count / 100,
          "%d masks, of which %d took too much work", masks, too_costly);
}

static void slices_end_where_their_counts_do(void) {
    static const char *const patterns[] = {
        "[a-z]{0,9}| [a-z]?", "[a-z]{0,9}| [a-z]{0,2}", " ?[a-z]{0,3}", "[a-z ]{0,3}",
        "[a-z]{0,39}",        "[a-z]{0,2}a1",           ".{0,2}\""};
    for (int i = 0; i < LS_COUNT(patterns); i++) {
        ls_error error;
        ls_grammar_matcher *matcher = start(ls_grammar_from_regex(tokenizer, patterns[i], &error));
        CU_ASSERT(check_mask(matcher, patterns[i]) >= 0);
        ls_grammar_matcher_destroy(matcher);
    }
}

/* Tries all texts over a small alphabet. Each that the matcher takes must lead to a whole match. */
static void check_no_dead_end(ls_grammar_matcher *matcher, const char *pattern) {
    bool goes_on = false;
    for (const char *letter = "ab1"; *letter; letter++)
        if (ls_grammar_matcher_advance_text(matcher, (ls_span){letter, 1})) {
            goes_on = true;
            check_no_dead_end(matcher, pattern);
            ls_grammar_matcher_roll_back(matcher, 1);
        }
    CHECK(goes_on || ls_grammar_matcher_may_end(matcher), "%s has a dead end", pattern);
    CHECK(goes_on != ls_grammar_matcher_must_end(matcher), "%s ends wrongly", pattern);
}

static void intersections_have_no_dead_ends(void) {
    int live = 0;
    random_seed(4);
    for (int i = 0; i < 300; i++) {
        char *pattern = random_regex(), *other = random_regex();
        ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
        ls_rule short_text =
            ls_rule_difference(builder, regex(builder, "[ab1]{2,4}"), regex(builder, other));
        ls_grammar_matcher *matcher =
            start_rule(builder, ls_rule_intersection(builder, regex(builder, pattern), short_text));
        if (matcher)
            check_no_dead_end(matcher, pattern);
        live += matcher != NULL;
        ls_grammar_matcher_destroy(matcher);
        free(pattern);
        free(other);
    }
    CHECK(live > 30, "only %d grammars match anything", live);
}

static void recursion_may_be_deep_and_ambiguous(void) {
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule value = ls_rule_declare(builder), endless = ls_rule_declare(builder);
    ls_rule opened = LS_SEQUENCE(builder, regex(builder, "\\["), value);
    ls_rule_define(builder, endless, LS_SEQUENCE(builder, regex(builder, "x"), endless));
    ls_rule_define(
        builder, value,
        LS_CHOICE(builder, regex(builder, "1"), endless,
                  LS_SEQUENCE(builder, opened, regex(builder, "]")),
                  LS_SEQUENCE(builder, regex(builder, "[(\\[]"), value, regex(builder, "\\)"))));
    ls_grammar_matcher *matcher = start_rule(builder, value);
    enum { DEPTH = 5000 };
    bool ok = advance(matcher, "(");
    for (int i = 0; i < DEPTH; i++)
        ok = ok && advance(matcher, "[");
    ok = ok && !allows(matcher, token("x")) && advance(matcher, "1");
    for (int i = 0; i < DEPTH; i++)
        ok = ok && advance(matcher, i % 3 ? "]" : ")");
    CU_ASSERT(ok && !advance(matcher, "]") && advance(matcher, ")") &&
              ls_grammar_matcher_must_end(matcher));
    ls_grammar_matcher_destroy(matcher);
}

static void special_tokens_match_only_markup(void) {
    static const char *const markers[] = {"<|call|>", "<tool>"};
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule call = LS_SEQUENCE(builder, ls_rule_markup(builder, "<|call|>x<tool>"),
                               ls_rule_any_text(builder, 1, 20));
    ls_grammar_matcher *matcher =
        start_rule(builder, LS_SEQUENCE(builder, ls_rule_text_without(builder, markers, 2),
                                        ls_rule_optional(builder, call)));
    CU_ASSERT(allows(matcher, token("<|call|>")) && allows(matcher, token("<|end|>")) &&
              allows(matcher, PADDING_END));
    CU_ASSERT(!allows(matcher, token("<tool>")) && !advance(matcher, "<<tool>") &&
              !advance(matcher, "<|call|>"));
    CU_ASSERT(advance(matcher, "<tool") && ls_grammar_matcher_advance(matcher, token("<|call|>")) &&
              advance(matcher, "x"));
    CU_ASSERT(allows(matcher, token("<tool>")) && advance(matcher, "<tool>"));
    CU_ASSERT(!allows(matcher, token("<|call|>")) && !allows(matcher, token("<|end|>")) &&
              !allows(matcher, PADDING_END));
    CU_ASSERT(advance(matcher, "<|end|>") && ls_grammar_matcher_advance(matcher, PADDING_END));
    CU_ASSERT(ls_grammar_matcher_must_end(matcher) && allows(matcher, token("<|end|>")));
    ls_grammar_matcher_destroy(matcher);
}

static void an_ordinary_end_token_waits_for_the_end(void) {
    ls_error error;
    ls_grammar *grammar = ls_grammar_from_regex(tokenizer, "name!", &error);
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, &(int32_t){token("name")}, 1);
    CU_ASSERT(!allows(matcher, token("name")) && allows(matcher, token("na")));
    CU_ASSERT(advance(matcher, "name!") && allows(matcher, token("name")));
    ls_grammar_matcher_destroy(matcher);
    ls_grammar_release(grammar);
}

static void avoids_text_that_no_token_spells(void) {
    ls_error error;
    ls_tokenizer *lacking = load_byte_level('z');
    ls_grammar *grammar = ls_grammar_from_choices(lacking, (const char *[]){"az", "b"}, 2, &error);
    ls_grammar_matcher *matcher = start(grammar);
    CU_ASSERT(!advance(matcher, "a") && advance(matcher, "b"));
    ls_grammar_matcher_destroy(matcher);
    ls_tokenizer_destroy(lacking);
}

static void check_forced(ls_grammar_matcher *matcher, const int32_t *expected, int count) {
    int32_t forced[8];
    int found = ls_grammar_matcher_forced_tokens(matcher, forced, LS_COUNT(forced));
    CHECK(found == count && memcmp(forced, expected, (size_t)count * sizeof *forced) == 0,
          "%d tokens are forced, not %d", found, count);
    ls_grammar_matcher_destroy(matcher);
}

static void forces_tokens_that_cannot_merge(void) {
    ls_error error;
    int32_t name[] = {token("name"), token("\""), token(":")};
    check_forced(start(ls_grammar_from_regex(tokenizer, "name\":[12]", &error)), name, 3);
    check_forced(start(ls_grammar_from_regex(tokenizer, "name\":[1\"]", &error)), name, 1);
    check_forced(start(ls_grammar_from_regex(tokenizer, "na(me|x)", &error)), name, 0);
    check_forced(start(ls_grammar_from_regex(tokenizer, "name(x)?", &error)), name, 1);
    check_forced(start(ls_grammar_from_regex(tokenizer, "name[éè]", &error)), name, 1);
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    check_forced(start_rule(builder, ls_rule_markup(builder, "<|call|>name<tool><|end|>")),
                 (int32_t[]){token("<|call|>"), token("name"), token("<tool>")}, 3);
}

static void follows_sentencepiece(void) {
    ls_error error;
    json_t *file = fixture_file();
    json_object_set_new(
        file, "normalizer",
        parse("{'type': 'Sequence', 'normalizers': [{'type': 'Prepend', 'prepend': '▁'},"
              " {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'}]}"));
    ls_tokenizer *pieces = load_file(file, &error);
    check_forced(start(ls_grammar_from_regex(pieces, "b aé", &error)),
                 (int32_t[]){B, MARK_A, 0xc3, 0xa9}, 4);
    ls_grammar_builder *builder = ls_grammar_builder_create(pieces);
    ls_grammar_matcher *matcher = start_rule(
        builder, LS_SEQUENCE(builder, ls_rule_leading_space(builder), regex(builder, "a+")));
    CU_ASSERT(allows(matcher, MARK_A) && allows(matcher, A) && allows(matcher, 'a') &&
              allows(matcher, AAAA));
    CU_ASSERT(!allows(matcher, BEGIN) && advance(matcher, "a") && !allows(matcher, MARK_A));
    ls_grammar_matcher_destroy(matcher);
    ls_tokenizer_destroy(pieces);
}

static void is_written_and_read_back(void) {
    ls_error error;
    ls_grammar *grammar = ls_grammar_from_regex(tokenizer, "(?!ab)[a-é]{2,5}", &error);
    CU_ASSERT(grammar_matches(grammar, ls_span_of("aé")));
    ls_buffer bytes = {0};
    ls_grammar_write(grammar, &bytes);
    ls_grammar_release(grammar);
    grammar = ls_grammar_read(tokenizer, ls_contents(&bytes), &error);
    CU_ASSERT(grammar_matches(grammar, ls_span_of("aéb")) &&
              !grammar_matches(grammar, ls_span_of("abé")));
    ls_grammar_release(grammar);
    bytes.bytes--;
    CU_ASSERT(!ls_grammar_read(tokenizer, ls_contents(&bytes), &error) &&
              strstr(error.message, "damaged"));
    free(bytes.text);
}

enum { LONG_STRING = 150000 };

/* Goes to the end of a long string, each of whose positions is a new state. */
static void *finish_long_string(void *matcher) {
    int taken = 0;
    while (advance(matcher, "aaaaaaaaaa") && advance(matcher, "bbbbbbbbbb")) {
        ls_grammar_matcher_roll_back(matcher, 1);
        taken += 10;
    }
    return taken == LONG_STRING - 10 ? matcher : NULL;
}

static void matchers_share_a_bounded_cache(void) {
    ls_error error;
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_grammar *grammar = ls_grammar_builder_finish(
        builder,
        LS_SEQUENCE(builder, ls_rule_any_text(builder, 0, LONG_STRING + 1), regex(builder, "!")),
        &error);
    ls_grammar_matcher *first = start(ls_grammar_retain(grammar));
    CU_ASSERT(advance(first, "a"));
    ls_grammar_matcher *second = ls_grammar_matcher_copy(first);
    pthread_t thread = ls_start_thread(finish_long_string, first);
    void *result = finish_long_string(second);
    CU_ASSERT(result == second && pthread_join(thread, &result) == 0 && result == first);
    CHECK(ls_grammar_bytes(grammar) < 20 << 20, "the grammar holds %zu bytes",
          ls_grammar_bytes(grammar));
    CU_ASSERT(check_mask(first, "the end of a long string") >= 0);
    ls_grammar_matcher_destroy(first);
    ls_grammar_matcher_destroy(second);
    ls_grammar_release(grammar);
}

static void overlapping_counts_stay_cheap(void) {
    ls_error error;
    ls_grammar *grammar = ls_grammar_from_regex(tokenizer, "(.{0,200}\\n?){0,100}", &error);
    ls_grammar_matcher *matcher = start(ls_grammar_retain(grammar));
    for (int i = 0; i < 10; i++)
        CU_ASSERT(advance(matcher, "a few words ") && allows(matcher, token("a")));
    CHECK(ls_grammar_bytes(grammar) < 2 << 20, "the grammar holds %zu bytes",
          ls_grammar_bytes(grammar));
    ls_grammar_matcher_destroy(matcher);
    ls_grammar_release(grammar);
}

static void too_much_work_is_an_error(void) {
    ls_error error;
    CU_ASSERT(!ls_grammar_from_regex(tokenizer, "(?=[ab]*a[ab]{40}$)[ab]*b[ab]{40}", &error) &&
              strstr(error.message, "too complex"));
    /* Here only the way on from "a" is costly. */
    ls_grammar_matcher *matcher = start(
        ls_grammar_from_regex(tokenizer, "(?=(a[ab]*a[ab]{40})?$)(a[ab]*b[ab]{40})?", &error));
    uint32_t mask[MASK_WORDS];
    CU_ASSERT(!ls_grammar_matcher_fill_mask(matcher, mask, VOCABULARY_SIZE, &error) &&
              strstr(error.message, "too much work"));
    CU_ASSERT(!ls_grammar_matcher_advance(matcher, PADDING_END));
    ls_grammar_matcher_destroy(matcher);
}

/* The first mask of this grammar takes more than any call's free work, and less than its limit. */
static void costly_masks_share_a_budget_until_it_is_renewed(void) {
    ls_error error;
    ls_grammar *grammar =
        ls_grammar_from_regex(tokenizer, "(?=(a[ab]*a[ab]{12})?$)(a[ab]*b[ab]{12})?", &error);
    ls_grammar_matcher *starved = start(ls_grammar_retain(grammar)), *renewed = start(grammar);
    uint32_t mask[MASK_WORDS];
    grammar->shared_work = 1;
    CU_ASSERT(!ls_grammar_matcher_fill_mask(starved, mask, VOCABULARY_SIZE, &error));
    CU_ASSERT(grammar->shared_work == 0);
    ls_grammar_matcher_renew_work(renewed);
    CU_ASSERT(!allows(renewed, token("a")));
    ls_grammar_matcher_destroy(starved);
    ls_grammar_matcher_destroy(renewed);
}

int main(void) {
    tokenizer = load_byte_level(-1);
    end_tokens[0] = token("<|end|>");
    end_tokens[1] = PADDING_END;
    int status = RUN_SUITE(
        TEST(masks_agree_with_a_trial_of_every_token), TEST(slices_end_where_their_counts_do),
        TEST(intersections_have_no_dead_ends), TEST(recursion_may_be_deep_and_ambiguous),
        TEST(special_tokens_match_only_markup), TEST(an_ordinary_end_token_waits_for_the_end),
        TEST(avoids_text_that_no_token_spells), TEST(forces_tokens_that_cannot_merge),
        TEST(follows_sentencepiece), TEST(is_written_and_read_back),
        TEST(matchers_share_a_bounded_cache), TEST(overlapping_counts_stay_cheap),
        TEST(too_much_work_is_an_error), TEST(costly_masks_share_a_budget_until_it_is_renewed));
    ls_tokenizer_destroy(tokenizer);
    return status;
}
