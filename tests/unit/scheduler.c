/* The scheduler and the KV cache, on the fake device of simulator.h. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/suite.h"
#include "tests/unit/simulator.h"

static simulated_request *add(simulator *sim, int prompt_tokens, int max_tokens) {
    return simulator_add(sim,
                         (request_spec){.prompt_tokens = prompt_tokens, .max_tokens = max_tokens});
}

static bool chance(int one_in) {
    return random_between(1, one_in) == 1;
}

static simulator *random_simulator(int context_pages, bool has_states) {
    int slots = random_between(1, 12);
    int cp_size = chance(2) ? 1 : random_between(2, 4);
    ls_tables tables = {.count = 1, .full_attention_tables = 1};
    if (chance(2)) {
        tables = (ls_tables){.count = random_between(1, 3), .window_tokens = random_between(1, 40)};
        tables.full_attention_tables = random_between(0, tables.count - 1);
    }
    if (has_states) /* only a large state has expendable snapshots */
        tables.state_pages = chance(6) ? random_between(9, 20) : random_between(1, 3);
    int pages = (int)ls_sequence_pages(&tables, cp_size, context_pages * LS_PAGE_TOKENS);
    ls_schedule_settings settings =
        settings_for(slots, slots + random_between(0, 60), context_pages,
                     random_between(pages, chance(3) ? pages : 4 * pages));
    settings.limits.tables = tables;
    settings.limits.longrope_threshold =
        chance(4) ? random_between(1, context_pages * LS_PAGE_TOKENS) : 0;
    settings.limits.cp_size = cp_size;
    settings.limits.samples = slots + random_between(1, 40);
    settings.host_pages =
        chance(3) ? 0 : random_between(1, 3 * (context_pages * tables.count + tables.state_pages));
    settings.prefix_caching = !chance(4);
    settings.pad_batches = chance(2);
    settings.limits.drafts = chance(3) ? 0 : random_between(1, LS_MAX_DECODE_ROWS - 1);
    settings.drafts.source = chance(3) ? LS_DRAFTS_FROM_MODEL : LS_DRAFTS_FROM_NGRAMS;
    settings.drafts.fixed_length = chance(2);
    settings.drafts.costs = costs_with_free_rows(random_between(1, 40));
    ls_trial trial = {.prefill_first = chance(10)};
    trial.hollow_prefill = chance(10);
    simulator *created = simulator_create(settings, chance(2));
    ls_scheduler_set_trial(created->scheduler, trial);
    return created;
}

static request_spec random_request_of(const ls_schedule_settings *settings, int prompt_tokens,
                                      int max_tokens) {
    request_spec spec = {.prompt_tokens = prompt_tokens, .max_tokens = max_tokens};
    spec.stop_after = random_between(1, 2 * spec.max_tokens);
    spec.prefix_id = random_between(0, 3);
    spec.shared_tokens = random_between(0, 2 * spec.prompt_tokens);
    spec.tenant = chance(8);
    spec.scores = chance(8);
    spec.biased = chance(4);
    spec.constrained = chance(6);
    spec.priority = chance(4) ? random_between(-2, 2) : 0;
    int beams = random_between(2, 6);
    if (chance(2) && beams <= settings->limits.slots &&
        ls_beam_pages(&settings->limits, spec.prompt_tokens, spec.max_tokens, beams) <=
            settings->pages)
        spec.beams = beams;
    else if (chance(4))
        spec.samples = random_between(2, 5);
    return spec;
}

static request_spec random_request(const ls_schedule_settings *settings) {
    int total = random_between(2, settings->limits.table_width * LS_PAGE_TOKENS);
    int prompt_tokens = random_between(LS_MAX(1, total - 24), total - 1);
    return random_request_of(settings, prompt_tokens, total - prompt_tokens);
}

/* Returns the next turn of a recent request, if that has ended and is short enough. The turn has
 * all of its tokens, or only some. */
static request_spec random_turn(const simulator *sim) {
    int earlier = sim->request_count - random_between(1, 4);
    if (earlier < 0 || sim->requests[earlier].group)
        return random_request(&sim->settings);
    const simulated_request *turn = &sim->requests[earlier];
    int kept_tokens = chance(3) ? random_between(0, turn->token_count) : turn->token_count;
    int prompt_tokens = kept_tokens + random_between(1, 30), max_tokens = random_between(1, 24);
    if (prompt_tokens + max_tokens > sim->settings.limits.table_width * LS_PAGE_TOKENS)
        return random_request(&sim->settings);
    request_spec spec = random_request_of(&sim->settings, prompt_tokens, max_tokens);
    spec.earlier_turn = turn;
    spec.shared_tokens = kept_tokens;
    return spec;
}

/* Adds a request, runs some steps, and perhaps cancels a request. */
static void run_random_events(simulator *sim, request_spec spec, int most_steps) {
    simulator_add(sim, spec);
    for (int steps = random_between(-10, most_steps); steps > 0; steps--)
        simulator_step(sim);
    simulated_request *victim = &sim->requests[random_between(0, sim->request_count - 1)];
    if (victim->group && chance(2))
        simulator_cancel(sim, victim);
}

static void a_million_random_events(void) {
    enum { KINDS = 10 };
    static const char *const names[KINDS] = {
        "arrivals", "cancels",   "forks",  "preemptions",     "stores",
        "loads",    "evictions", "reuses", "accepted drafts", "rejected drafts"};
    int64_t counts[KINDS] = {0}, total = 0;
    for (int seed = 0; total < 1000000 && CU_get_number_of_failures() == 0; seed++) {
        random_seed(seed);
        simulator *sim = random_simulator(random_between(1, 7), /* has_states */ false);
        while (sim->request_count < MAX_REQUESTS / 4 && !sim->fault)
            run_random_events(sim, random_request(&sim->settings), /* most_steps */ 16);
        event_counts seen = simulator_finish(sim);
        CHECK(CU_get_number_of_failures() == 0, "with the seed %d", seed);
        const int64_t more[KINDS] = {
            seen.arrivals, seen.cancels,   seen.forks,  seen.preemptions,     seen.swap_outs,
            seen.swap_ins, seen.evictions, seen.reuses, seen.accepted_drafts, seen.rejected_drafts};
        for (int kind = 0; kind < KINDS; kind++) {
            counts[kind] += more[kind];
            total += kind < KINDS - 1 ? more[kind] : 0; /* one roll-back rejects many drafts */
        }
    }
    for (int kind = 0; kind < KINDS; kind++) {
        printf("%lld %s, ", (long long)counts[kind], names[kind]);
        CHECK(counts[kind] > 5000, "too few %s", names[kind]);
    }
}

static void random_conversations_with_recurrent_states(void) {
    enum { KINDS = 7 };
    static const char *const names[KINDS] = {
        "forks",  "preemptions",          "loads",          "snapshots",
        "reuses", "reuses within a page", "accepted drafts"};
    int64_t counts[KINDS] = {0};
    int seeds = getenv("LOCKSTEP_THOROUGH") ? 6000 : 200;
    for (int seed = 0; seed < seeds && CU_get_number_of_failures() == 0; seed++) {
        random_seed(seed);
        simulator *sim = random_simulator(random_between(2, 12), /* has_states */ true);
        int most_steps = random_between(10, 80);
        while (sim->request_count < MAX_REQUESTS / 8 && !sim->fault)
            run_random_events(sim, random_turn(sim), most_steps);
        event_counts seen = simulator_finish(sim);
        CHECK(CU_get_number_of_failures() == 0, "with the seed %d", seed);
        const int64_t more[KINDS] = {
            seen.forks,  seen.preemptions,         seen.swap_ins,       seen.snapshots,
            seen.reuses, seen.partial_page_reuses, seen.accepted_drafts};
        for (int kind = 0; kind < KINDS; kind++)
            counts[kind] += more[kind];
    }
    for (int kind = 0; kind < KINDS; kind++) {
        printf("%lld %s, ", (long long)counts[kind], names[kind]);
        CHECK(counts[kind] > 200, "too few %s", names[kind]);
    }
}

static void the_oldest_advances_when_two_do_not_fit(void) {
    simulator *sim = simulator_create(settings_for(4, 64, 8, 8), true);
    simulated_request *older = add(sim, 20, 100), *younger = add(sim, 20, 100);
    simulator_drain(sim);
    CU_ASSERT_EQUAL(older->longest_gap_steps, 1);
    CU_ASSERT(younger->longest_gap_steps > 1);
    CU_ASSERT_EQUAL(simulator_finish(sim).preemptions, 1);
}

static void a_better_priority_starts_earlier_and_is_preempted_later(void) {
    simulator *sim = simulator_create(settings_for(1, 64, 8, 8), true);
    const int priorities[] = {5, 0, -3, 0}, order[] = {2, 1, 3, 0};
    for (int i = 0; i < 4; i++)
        simulator_add(
            sim, (request_spec){.prompt_tokens = 9, .max_tokens = 2, .priority = priorities[i]});
    simulator_drain(sim);
    for (int i = 1; i < 4; i++)
        CU_ASSERT(sim->requests[order[i - 1]].last_token_step <
                  sim->requests[order[i]].first_token_step);
    simulator_finish(sim);

    /* The urgent request also overtakes one that is waiting for pages. */
    sim = simulator_create(settings_for(4, 64, 8, 8), true);
    simulated_request *older = add(sim, 20, 100), *too_long = add(sim, 120, 2);
    simulator_step(sim);
    simulated_request *urgent =
        simulator_add(sim, (request_spec){.prompt_tokens = 20, .max_tokens = 100, .priority = -1});
    simulator_drain(sim);
    CU_ASSERT(urgent->first_token_step <= 3 && urgent->longest_gap_steps == 1);
    CU_ASSERT(older->longest_gap_steps > 1 && too_long->first_token_step > urgent->last_token_step);
    simulator_finish(sim);
}

static void an_offloaded_sequence_is_not_recomputed(void) {
    for (int cp_size = 1; cp_size <= 2; cp_size++) {
        ls_schedule_settings settings = settings_for(4, 64, 60, 60 / cp_size);
        settings.limits.cp_size = cp_size;
        settings.host_pages = 60;
        simulator *sim = simulator_create(settings, true);
        add(sim, 400, 550);
        add(sim, 400, 550);
        event_counts events = simulator_finish(sim);
        CU_ASSERT(events.preemptions == 1 && events.swap_ins >= 26);
        CU_ASSERT(events.rows <= 2 * 949 + LS_PAGE_TOKENS);
    }
}

static void a_long_prompt_blocks_neither_short_ones_nor_streams(void) {
    simulator *sim = simulator_create(settings_for(4, 64, 512, 1024), false);
    simulated_request *stream = add(sim, 5, 200);
    simulator_step(sim);
    simulated_request *long_prompt = add(sim, 100 * 64, 2);
    simulator_step(sim);
    simulated_request *short_prompt = add(sim, 20, 2);
    int arrival_step = sim->steps;
    simulator_drain(sim);
    CU_ASSERT_EQUAL(short_prompt->first_token_step, arrival_step + 1);
    CU_ASSERT_EQUAL(stream->longest_gap_steps, 1);
    CU_ASSERT(long_prompt->first_token_step <= 2 + 6422 / 63 + 1);
    simulator_finish(sim);
}

static void short_prompts_do_not_starve_a_long_one(void) {
    for (int scores = 0; scores <= 1; scores++) {
        ls_schedule_settings settings = settings_for(8, scores ? 256 : 64, 128, 256);
        settings.limits.samples = 8 + 64;
        simulator *sim = simulator_create(settings, false);
        request_spec spec = {.prompt_tokens = 640, .max_tokens = 1, .scores = scores};
        simulated_request *long_prompt = simulator_add(sim, spec);
        spec.prompt_tokens = 60;
        for (int step = 0; step < 20; step++) {
            simulator_add(sim, spec);
            simulator_add(sim, spec);
            simulator_step(sim);
        }
        CU_ASSERT(long_prompt->first_token_step > 0);
        simulator_finish(sim);
    }
}

static void a_decode_step_is_small_at_any_length(void) {
    simulator *sim = simulator_create(settings_for(1, 2048, 128, 128), true);
    simulator_add(sim, (request_spec){.prompt_tokens = 1990, .max_tokens = 20, .biased = true});
    simulator_step(sim);
    while (sim->live_requests > 0 && sim->steps < 100) {
        simulator_step(sim);
        CU_ASSERT(sim->shape.rows <= 1 && sim->shape.page_writes <= 1 &&
                  sim->shape.penalty_writes == 0);
    }
    simulator_finish(sim);
}

/* Runs one request to its end, and returns how much of its prompt was cached. */
static int cached_tokens_for(simulator *sim, int prefix_id, int tenant) {
    simulated_request *request = simulator_add(sim, (request_spec){.prompt_tokens = 65,
                                                                   .max_tokens = 1,
                                                                   .prefix_id = prefix_id,
                                                                   .shared_tokens = 65,
                                                                   .tenant = tenant});
    simulator_drain(sim);
    return request->cached_tokens;
}

static void the_least_recently_used_prefix_goes_first(void) {
    ls_schedule_settings settings = settings_for(2, 64, 5, 13); /* three prompts and a page */
    settings.prefix_caching = true;
    simulator *sim = simulator_create(settings, false);
    CU_ASSERT_EQUAL(cached_tokens_for(sim, 1, 0) + cached_tokens_for(sim, 2, 0) +
                        cached_tokens_for(sim, 3, 0),
                    0);
    CU_ASSERT_EQUAL(cached_tokens_for(sim, 1, 0), 64);
    CU_ASSERT_EQUAL(cached_tokens_for(sim, 1, 1), 0); /* another tenant's, which evicts prefix 2 */
    CU_ASSERT_EQUAL(cached_tokens_for(sim, 3, 0) + cached_tokens_for(sim, 1, 0) +
                        cached_tokens_for(sim, 1, 1),
                    3 * 64);
    CU_ASSERT_EQUAL(cached_tokens_for(sim, 2, 0), 0);
    simulator_finish(sim);
}

static void a_prefix_is_computed_once_for_a_batch_and_for_samples(void) {
    for (int cp_size = 1; cp_size <= 3; cp_size++) {
        ls_schedule_settings settings = settings_for(16, 100, 21, 48 / cp_size);
        settings.limits.cp_size = cp_size;
        settings.prefix_caching = true;
        simulator *sim = simulator_create(settings, false);
        for (int i = 0; i < 12; i++)
            simulator_add(
                sim, (request_spec){.prompt_tokens = 330, .max_tokens = 1, .shared_tokens = 320});
        CU_ASSERT(simulator_finish(sim).rows <= 330 + 11 * 10 + 2 * LS_PAGE_TOKENS);

        settings.prefix_caching = false;
        sim = simulator_create(settings, false);
        simulator_add(sim, (request_spec){.prompt_tokens = 330, .max_tokens = 3, .samples = 8});
        CU_ASSERT_EQUAL(simulator_finish(sim).rows, 329 + 8 * 3);
    }
}

static void sequences_read_the_prefix_that_saves_most_together(void) {
    ls_schedule_settings settings = settings_for(8, 4096, 64, 1000);
    settings.prefix_caching = true;
    simulator *sim = simulator_create(settings, false);
    /* Five requests share the first 128 tokens of prefix 1, and three of them its first 800. */
    const int prefix_ids[] = {1, 2, 1, 1, 2, 1, 1, 3},
              shared[] = {800, 200, 130, 800, 200, 130, 800, 900};
    for (int i = 0; i < 8; i++)
        simulator_add(sim, (request_spec){.prompt_tokens = 900 + i,
                                          .max_tokens = 9,
                                          .prefix_id = prefix_ids[i],
                                          .shared_tokens = shared[i]});
    while (sim->shape.decode_spans < 8)
        simulator_step(sim);
    int saved_tokens = 0;
    for (int i = 0; i < 8; i++) {
        ls_prefix_group group = ls_step_at(sim->step, &sim->shape).spans[i].prefix_group;
        saved_tokens += group.index > 0 ? group.tokens : 0;
    }
    CU_ASSERT(saved_tokens >= 2 * 800 + 192);
    simulator_finish(sim);
}

static void a_window_stops_growing_at_itself_and_one_chunk(void) {
    ls_schedule_settings settings = settings_for(1, 64, 128, 1000);
    settings.limits.tables =
        (ls_tables){.count = 3, .full_attention_tables = 1, .window_tokens = 128};
    settings.prefix_caching = true;
    simulator *sim = simulator_create(settings, true);
    add(sim, 1500, 100);
    CU_ASSERT(simulator_finish(sim).most_pages <= 1600 / 16 + 2 * ((128 + 64) / 16 + 1));
}

static void a_long_prefix_is_found_when_only_its_last_window_is_left(void) {
    ls_schedule_settings settings = settings_for(1, 32, 128, 12);
    settings.limits.tables = (ls_tables){.count = 1, .window_tokens = 128};
    settings.prefix_caching = true;
    simulator *sim = simulator_create(settings, false);
    request_spec spec = {.prompt_tokens = 1025, .max_tokens = 1, .shared_tokens = 1025};
    simulator_add(sim, spec);
    simulator_drain(sim);
    simulated_request *again = simulator_add(sim, spec);
    simulator_drain(sim);
    spec.shared_tokens = 500;
    simulated_request *diverging = simulator_add(sim, spec);
    simulator_drain(sim);
    CU_ASSERT(again->cached_tokens == 1024 && diverging->cached_tokens == 0);
    simulator_finish(sim);
}

static void a_dummy_prefill_pauses_decoding_and_leaves_the_last_prompt_token(void) {
    simulator *sim = simulator_create(settings_for(2, 64, 16, 32), false);
    ls_scheduler_set_trial(sim->scheduler, (ls_trial){.hollow_prefill = true});
    add(sim, 10, 3);
    add(sim, 200, 3);
    int dummy_rows = 0;
    for (simulator_step(sim); sim->shape.dummy_prefill; simulator_step(sim)) {
        CU_ASSERT_EQUAL(sim->shape.samples, 0);
        dummy_rows += sim->shape.rows;
    }
    CU_ASSERT_EQUAL(dummy_rows, 9 + 199);
    CU_ASSERT(sim->shape.rows == 2 && sim->shape.decode_spans == 2);
    simulator_finish(sim);
}

static void a_dummy_prefill_lets_beams_and_samples_finish(void) {
    for (int overlaps = 0; overlaps < 2; overlaps++) {
        simulator *sim = simulator_create(settings_for(6, 64, 16, 64), overlaps);
        ls_scheduler_set_trial(sim->scheduler, (ls_trial){.hollow_prefill = true});
        simulator_add(sim, (request_spec){.prompt_tokens = 90, .max_tokens = 4, .beams = 3});
        simulator_add(sim, (request_spec){.prompt_tokens = 40, .max_tokens = 4, .samples = 3});
        simulator_finish(sim);
    }
}

static void padded_batches_are_few_and_close(void) {
    int sizes = 0;
    for (int batch = 1; batch <= 1000; batch++) {
        int padded = ls_padded_batch(batch, 1000);
        sizes += padded == batch;
        CHECK(padded >= batch && padded <= batch + LS_MAX(15, batch / 4) &&
                  ls_padded_batch(padded, 1000) == padded,
              "%d is padded to %d", batch, padded);
    }
    CU_ASSERT(sizes <= 25);
}

int main(void) {
    return RUN_SUITE(
        TEST(a_million_random_events), TEST(random_conversations_with_recurrent_states),
        TEST(the_oldest_advances_when_two_do_not_fit),
        TEST(a_better_priority_starts_earlier_and_is_preempted_later),
        TEST(an_offloaded_sequence_is_not_recomputed),
        TEST(a_long_prompt_blocks_neither_short_ones_nor_streams),
        TEST(short_prompts_do_not_starve_a_long_one), TEST(a_decode_step_is_small_at_any_length),
        TEST(the_least_recently_used_prefix_goes_first),
        TEST(a_prefix_is_computed_once_for_a_batch_and_for_samples),
        TEST(sequences_read_the_prefix_that_saves_most_together),
        TEST(a_window_stops_growing_at_itself_and_one_chunk),
        TEST(a_long_prefix_is_found_when_only_its_last_window_is_left),
        TEST(a_dummy_prefill_pauses_decoding_and_leaves_the_last_prompt_token),
        TEST(a_dummy_prefill_lets_beams_and_samples_finish),
        TEST(padded_batches_are_few_and_close));
}
