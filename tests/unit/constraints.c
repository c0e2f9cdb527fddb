/* Tests a request's masks, and the budget for the time that they take. */
#include "engine/runtime/constraints.h"

#include <math.h>

#include "engine/runtime/mask_budget.h"
#include "kernels/sampling.h"
#include "lockstep/grammar.h"
#include "tests/support/suite.h"
#include "tests/text/fixture.h"

enum { VOCABULARY = 288, WORDS = VOCABULARY / LS_MASK_WORD_TOKENS, END = 280 };

#define TOKENS(...) (const int32_t[]){__VA_ARGS__}, LS_COUNT(((const int32_t[]){__VA_ARGS__}))
#define NO_TOKENS NULL, 0

static ls_tokenizer *tokenizer;
static uint32_t masks[LS_MAX_DECODE_ROWS][WORDS];

/* The second end token is outside the vocabulary. */
static ls_constraints *create(ls_request request, const char *regex) {
    ls_grammar *grammar = regex ? ls_grammar_from_regex(tokenizer, regex, &(ls_error){0}) : NULL;
    request.grammar = grammar;
    ls_constraints *constraints = ls_constraints_create(&request, TOKENS(END, 9999), VOCABULARY);
    ls_grammar_release(grammar);
    return constraints;
}

static void fill(ls_constraints *constraints, ls_choice_output output, const int32_t *drafts,
                 int count) {
    ls_constraints_fill_masks(constraints, output, drafts, count, INFINITY, masks[0]);
}

static bool allows(int row, int32_t token) {
    return masks[row][token / LS_MASK_WORD_TOKENS] >> token % LS_MASK_WORD_TOKENS & 1;
}

static int count_allowed(int row) {
    int count = 0;
    for (int32_t token = 0; token < VOCABULARY; token++)
        count += allows(row, token);
    return count;
}

static void min_tokens_needs_no_tokens_from_the_device(void) {
    ls_constraints *constraints = create((ls_request){.min_tokens = 3}, NULL);
    CU_ASSERT_FALSE(ls_constraints_read_tokens(constraints));
    CU_ASSERT(ls_constraints_need_mask(constraints, 2) &&
              !ls_constraints_need_mask(constraints, 3));
    fill(constraints, (ls_choice_output){0, TOKENS(A)},
         TOKENS(ls_device_token_code(1), ls_device_token_code(2)));
    CU_ASSERT(!allows(0, END) && !allows(1, END) && count_allowed(1) == VOCABULARY - 1);
    CU_ASSERT(count_allowed(2) == VOCABULARY);
    ls_constraints_destroy(constraints);
}

static void a_bad_word_may_span_the_output_and_the_drafts(void) {
    const ls_bad_word words[] = {{TOKENS(7)}, {TOKENS(1, 2, 3)}};
    ls_constraints *constraints =
        create((ls_request){.bad_words = words, .bad_word_count = 2}, NULL);
    fill(constraints, (ls_choice_output){0, TOKENS(1)}, TOKENS(2, 2, 1, 2));
    for (int row = 0; row < 5; row++) {
        bool follows_prefix = row == 1 || row == 4;
        CHECK(!allows(row, 7) && allows(row, 3) != follows_prefix &&
                  count_allowed(row) == VOCABULARY - 1 - follows_prefix,
              "row %d", row);
    }
    ls_constraints_destroy(constraints);
}

static void drafts_are_rolled_back_and_choices_are_independent(void) {
    ls_constraints *constraints = create((ls_request){.choices = 2}, "xyz?");
    fill(constraints, (ls_choice_output){0, NO_TOKENS}, TOKENS('x', 'y', 'x', 'z'));
    CU_ASSERT(allows(0, 'x') && allows(1, 'y') && !allows(1, END) && allows(2, 'z') &&
              allows(2, END));
    CU_ASSERT(count_allowed(3) == 0 && count_allowed(4) == 0);
    ls_choice_output after_x = {0, TOKENS('x')};
    CU_ASSERT(ls_constraints_allowed_tokens(constraints, after_x, TOKENS('y', 'z', 'z')) == 2);
    fill(constraints, after_x, NO_TOKENS);
    CU_ASSERT(allows(0, 'y') && count_allowed(0) == 1);
    fill(constraints, (ls_choice_output){1, NO_TOKENS}, NO_TOKENS);
    CU_ASSERT(allows(0, 'x') && !allows(0, 'y'));
    ls_constraints_destroy(constraints);
}

static void only_the_first_mask_is_filled_after_the_deadline(void) {
    ls_constraints *constraints = create((ls_request){0}, "xyz");
    ls_constraints_fill_masks(constraints, (ls_choice_output){0, NO_TOKENS}, TOKENS('x'),
                              /* deadline */ -INFINITY, masks[0]);
    CU_ASSERT(allows(0, 'x') && count_allowed(1) == 0);
    ls_constraints_destroy(constraints);
}

static void a_finished_grammar_ends_before_min_tokens(void) {
    ls_constraints *constraints = create((ls_request){.min_tokens = 9}, "xy?");
    fill(constraints, (ls_choice_output){0, TOKENS('x')}, TOKENS('y'));
    CU_ASSERT(!allows(0, END) && allows(1, END));
    ls_constraints_destroy(constraints);
}

static void small_debts_never_wait_and_large_ones_are_repaid(void) {
    const double step = LS_MASK_SECONDS_PER_STEP;
    double granted = 0;
    ls_mask_debt large = ls_new_mask_debt(10 * step, granted);
    int steps = 0;
    for (; large.seconds > 0 && steps < 100; steps++) {
        ls_mask_debt small = ls_new_mask_debt(step / 16, granted);
        ls_repay_mask_debts((ls_mask_debt *[]){&large, &small}, 2, &granted);
        CHECK(small.seconds == 0, "step %d", steps);
    }
    CU_ASSERT_EQUAL(steps, 11);
}

static void a_large_debt_does_not_starve(void) {
    const double step = LS_MASK_SECONDS_PER_STEP;
    double granted = 0;
    ls_mask_debt large = ls_new_mask_debt(3.5 * step, granted);
    for (int i = 0; i < 7; i++) {
        ls_mask_debt whole_budget = ls_new_mask_debt(step, granted);
        ls_repay_mask_debts((ls_mask_debt *[]){&large, &whole_budget}, 2, &granted);
        CHECK((large.seconds == 0) == (i == 6), "step %d", i);
    }
}

int main(void) {
    tokenizer = load_file(fixture_file(), &(ls_error){0});
    int status = RUN_SUITE(TEST(min_tokens_needs_no_tokens_from_the_device),
                           TEST(a_bad_word_may_span_the_output_and_the_drafts),
                           TEST(drafts_are_rolled_back_and_choices_are_independent),
                           TEST(only_the_first_mask_is_filled_after_the_deadline),
                           TEST(a_finished_grammar_ends_before_min_tokens),
                           TEST(small_debts_never_wait_and_large_ones_are_repaid),
                           TEST(a_large_debt_does_not_starve));
    ls_tokenizer_destroy(tokenizer);
    return status;
}
