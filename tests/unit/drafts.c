/* N-gram drafts, and the choice of their lengths. The random test of scheduler.c covers how drafts
 * combine with the rest of the scheduler. */
#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "tests/support/suite.h"
#include "tests/unit/simulator.h"

/* Checks the draft after a prompt whose tokens are the letters of `text`. */
static void check_draft(const char *text, const char *expected) {
    int32_t tokens[64];
    int count = (int)strlen(text);
    for (int i = 0; i < count; i++)
        tokens[i] = (unsigned char)text[i];
    ls_ngram_index *index = ls_ngram_create(count, count + 1);
    ls_proposal proposal = {0};
    ls_ngram_propose(index, tokens, count, /* most */ 5, &proposal);
    char draft[6] = "";
    for (int i = 0; i < proposal.count; i++)
        draft[i] = (char)proposal.tokens[i];
    CHECK(strcmp(draft, expected) == 0, "after %s comes %s, not %s", text, draft, expected);
    ls_ngram_destroy(index);
}

static void the_longest_and_then_the_latest_match_is_drafted(void) {
    check_draft("a", "");
    check_draft("abcdeb", "");
    check_draft("ab12345 ab", "12345");
    check_draft("ab12345.ab67890,ab", "67890");
    check_draft("xab12345.ab67890,xab", "12345");
    check_draft("abcab", "cabca");
    check_draft("aaa", "aaaaa");
}

/* A third of the tokens are the same, so a common pair's chain is far longer than any search. */
static void a_copy_of_an_early_part_of_a_long_prompt_is_followed(void) {
    enum { PROMPT = 100000, COPIED = 1000, SOURCE = 500, MOST = 15 };
    int32_t *tokens = ls_alloc(PROMPT + COPIED, sizeof *tokens);
    for (int i = 0; i < PROMPT; i++)
        tokens[i] = ls_random(1, i) % 3 == 0 ? 0 : (int32_t)(ls_random(2, i) % 5000);
    memcpy(tokens + PROMPT, tokens + SOURCE, COPIED * sizeof *tokens);
    ls_ngram_index *index = ls_ngram_create(PROMPT, PROMPT + COPIED);
    ls_proposal proposal = {0};
    /* The longest gaps are those of a batch that is too large for drafts. */
    for (int copied = 10; copied < COPIED - MOST; copied += 1 + copied / 4) {
        ls_ngram_propose(index, tokens, PROMPT + copied, MOST, &proposal);
        CHECK(proposal.count == MOST &&
                  memcmp(proposal.tokens, tokens + SOURCE + copied, MOST * sizeof *tokens) == 0,
              "the draft after %d copied tokens is wrong", copied);
    }
    CU_ASSERT(proposal.chances[0] > 0.98);
    ls_ngram_destroy(index);
    free(tokens);
}

static void matches_that_predict_nothing_are_distrusted(void) {
    enum { TOKENS = 3000, VOCABULARY = 20 };
    int32_t tokens[TOKENS];
    ls_ngram_index *index = ls_ngram_create(1, TOKENS);
    double chances = 0;
    for (int i = 0; i < TOKENS; i++) {
        tokens[i] = (int32_t)(ls_random(3, i) % VOCABULARY);
        ls_proposal proposal = {0};
        ls_ngram_propose(index, tokens, i + 1, /* most */ 1, &proposal);
        chances += i >= TOKENS - 1000 ? proposal.chances[0] : 0;
    }
    CHECK(fabs(chances / 1000 - 1.0 / VOCABULARY) < 0.02, "the mean chance is %g", chances / 1000);
    ls_ngram_destroy(index);
}

/* Returns the drafts that the first of a batch of spans keeps, if all are equally likely. */
static int draft_length(ls_draft_settings settings, int batch, int context_tokens, float chance) {
    ls_step_limits limits = {.slots = 256, .rows = 512, .samples = 384, .drafts = 15};
    ls_draft_span spans[LS_MAX_SPECULATIVE_ROWS];
    ls_proposal drafts = {.count = 15, .from_model = settings.source == LS_DRAFTS_FROM_MODEL};
    for (int i = 0; i < drafts.count; i++)
        drafts.chances[i] = chance;
    for (int i = 0; i < batch; i++)
        spans[i] = (ls_draft_span){.context_tokens = context_tokens, .drafts = drafts};
    ls_choose_draft_lengths(&settings, &limits, /* is_padded */ false, spans, batch);
    return spans[0].drafts.count;
}

static void drafts_fill_only_cheap_rows(void) {
    ls_draft_settings settings = {.costs = costs_with_free_rows(8)};
    CU_ASSERT_EQUAL(draft_length(settings, 1, 100, 0.5F), 7);
    CU_ASSERT_EQUAL(draft_length(settings, 4, 100, 0.5F), 1);
    CU_ASSERT_EQUAL(draft_length(settings, 8, 100, 0.9F), 0);
    CU_ASSERT_EQUAL(draft_length(settings, 1, 100, 0.05F), 0);

    /* Reading recurrent states makes rows cheap again, compared with the whole step. */
    settings.costs.state = 1;
    CU_ASSERT(draft_length(settings, 8, 100, 0.9F) > 4);
    settings.costs.state = 0;

    /* So does reading the cache at a long context, unless attention is compute-bound. */
    settings.costs.reading[LS_FULL_ATTENTION] = 1e-4;
    CU_ASSERT(draft_length(settings, 8, 10000, 0.9F) > 4);
    settings.costs.attending[LS_FULL_ATTENTION] = 1e-3;
    CU_ASSERT_EQUAL(draft_length(settings, 8, 10000, 0.9F), 0);

    settings.fixed_length = true;
    CU_ASSERT_EQUAL(draft_length(settings, 8, 100, 0), 15);
    CU_ASSERT_EQUAL(draft_length(settings, 32, 100, 0), 3);
}

static void a_slower_model_drafter_makes_fewer_drafts(void) {
    ls_draft_settings settings = {.source = LS_DRAFTS_FROM_MODEL,
                                  .costs = costs_with_free_rows(99)};
    CU_ASSERT_EQUAL(draft_length(settings, 1, 100, 0.7F), 4);
    set_drafter_share(&settings.costs, 0.4);
    CU_ASSERT_EQUAL(draft_length(settings, 1, 100, 0.7F), 2);
    set_drafter_share(&settings.costs, 0.8);
    CU_ASSERT_EQUAL(draft_length(settings, 1, 100, 0.7F), 0);
}

static void a_set_acceptance_rate_gives_its_tokens_a_step(void) {
    for (int source = LS_DRAFTS_FROM_NGRAMS; source <= LS_DRAFTS_FROM_MODEL; source++) {
        ls_schedule_settings settings = settings_for(1, 64, 256, 256);
        settings.limits.drafts = 3;
        settings.drafts =
            (ls_draft_settings){.source = source, .fixed_length = true, .acceptance = 0.5F};
        simulator *sim = simulator_create(settings, true);
        simulator_add(sim, (request_spec){.prompt_tokens = 10, .max_tokens = 2000});
        simulator_drain(sim);
        CHECK(fabs(2000.0 / sim->steps - 1.875) < 0.1, "%d steps", sim->steps);
        simulator_finish(sim);
    }
}

static void drafts_wait_for_prefills_and_take_no_pages_from_others(void) {
    ls_schedule_settings settings = settings_for(2, 64, 40, 44); /* just enough for both */
    settings.limits.drafts = 15;
    settings.drafts.fixed_length = true;
    simulator *sim = simulator_create(settings, false);
    simulator_add(sim, (request_spec){.prompt_tokens = 4, .max_tokens = 61});
    while (sim->shape.draft_rows == 0 && sim->steps < 60)
        simulator_step(sim);
    int arrival_step = sim->steps;
    simulated_request *second =
        simulator_add(sim, (request_spec){.prompt_tokens = 9 * 63, .max_tokens = 70});
    simulator_drain(sim);
    CU_ASSERT_EQUAL(second->first_token_step, arrival_step + 9);
    event_counts events = simulator_finish(sim);
    CU_ASSERT(events.preemptions == 0 && events.accepted_drafts > 0 && events.rejected_drafts > 0);
}

static void a_bad_model_drafter_costs_little_and_is_tried_again(void) {
    ls_schedule_settings settings = settings_for(1, 64, 128, 128);
    settings.limits.drafts = 7;
    settings.drafts =
        (ls_draft_settings){.source = LS_DRAFTS_FROM_MODEL, .costs = costs_with_free_rows(8)};
    simulator *sim = simulator_create(settings, false);
    simulator_add(sim, (request_spec){.prompt_tokens = 10, .max_tokens = 2000});
    sim->rejects_all_drafts = true;
    double wasted_steps = 0;
    while (sim->steps < 1000) {
        simulator_step(sim);
        wasted_steps += sim->shape.model_drafts * settings.drafts.costs.drafter_rows[1];
    }
    CHECK(wasted_steps < 50, "the drafter took the time of %g steps", wasted_steps);
    sim->rejects_all_drafts = false;
    CU_ASSERT(simulator_finish(sim).accepted_drafts > 300);
}

static void drafts_need_few_graphs(void) {
    ls_step_limits limits = {.slots = 256, .rows = 4096, .samples = 384};
    int plain = 0, all = 0;
    free(ls_padded_shapes(&limits, &plain));
    limits.drafts = LS_MAX_DECODE_ROWS - 1;
    free(ls_padded_shapes(&limits, &all));
    CHECK(all > plain && all <= plain + 22, "%d graphs, and %d without drafts", all, plain);
}

int main(void) {
    return RUN_SUITE(
        TEST(the_longest_and_then_the_latest_match_is_drafted),
        TEST(a_copy_of_an_early_part_of_a_long_prompt_is_followed),
        TEST(matches_that_predict_nothing_are_distrusted), TEST(drafts_fill_only_cheap_rows),
        TEST(a_slower_model_drafter_makes_fewer_drafts),
        TEST(a_set_acceptance_rate_gives_its_tokens_a_step),
        TEST(drafts_wait_for_prefills_and_take_no_pages_from_others),
        TEST(a_bad_model_drafter_costs_little_and_is_tried_again), TEST(drafts_need_few_graphs));
}
