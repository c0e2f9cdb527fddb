#include <stdio.h>

#include "tests/support/suite.h"
#include "tests/unit/simulator.h"

static ls_schedule_settings settings_for(int slots, int rows, int context_pages, int pages) {
    return (ls_schedule_settings){
        .limits = {.slots = slots, .rows = rows, .table_width = context_pages}, .pages = pages};
}

static simulated_job *add(simulator *world, int prompt_tokens, int max_tokens) {
    return simulator_add(world,
                         (job_order){.prompt_tokens = prompt_tokens, .max_tokens = max_tokens});
}

static bool chance(int one_in) {
    return random_between(1, one_in) == 1;
}

static simulator *random_world(void) {
    int slots = random_between(1, 12), context_pages = random_between(1, 7);
    int cp_size = chance(2) ? 1 : random_between(2, 4);
    ls_tables tables = {1, 1, 0};
    if (chance(2)) {
        tables = (ls_tables){random_between(1, 3), 0, random_between(1, 40)};
        tables.full_tables = random_between(0, tables.count - 1);
    }
    int pages = (int)ls_sequence_pages(&tables, cp_size, context_pages * LS_PAGE_TOKENS);
    ls_schedule_settings settings =
        settings_for(slots, slots + random_between(0, 60), context_pages,
                     random_between(pages, chance(3) ? pages : 4 * pages));
    settings.limits.tables = tables;
    settings.limits.short_tokens =
        chance(4) ? random_between(1, context_pages * LS_PAGE_TOKENS) : 0;
    settings.limits.cp_size = cp_size;
    settings.limits.samples = slots + random_between(1, 40);
    settings.host_pages = chance(3) ? 0 : random_between(1, 3 * context_pages * tables.count);
    settings.shares_prefixes = !chance(4);
    settings.pads = chance(2);
    ls_trial trial = {.prefill_first = chance(10)};
    simulator *created = simulator_create(settings, chance(2));
    ls_scheduler_set_trial(created->scheduler, trial);
    return created;
}

static job_order random_order(const ls_schedule_settings *settings) {
    int total = random_between(2, settings->limits.table_width * LS_PAGE_TOKENS);
    job_order order = {.prompt_tokens = random_between(LS_MAX(1, total - 24), total - 1)};
    order.max_tokens = total - order.prompt_tokens;
    order.stop_after = random_between(1, 2 * order.max_tokens);
    order.story = random_between(0, 3);
    order.shared_tokens = random_between(0, 2 * order.prompt_tokens);
    order.tenant = chance(8);
    order.scores = chance(8);
    order.biased = chance(4);
    int beams = random_between(2, 6);
    if (chance(2) && beams <= settings->limits.slots &&
        ls_beam_pages(&settings->limits, order.prompt_tokens, order.max_tokens, beams) <=
            settings->pages)
        order.beams = beams;
    else if (chance(4))
        order.samples = random_between(2, 5);
    return order;
}

static void a_million_random_events(void) {
    enum { KINDS = 8 };
    static const char *const names[KINDS] = {"arrivals", "cancels", "forks",     "preemptions",
                                             "stores",   "loads",   "evictions", "reuses"};
    int64_t counts[KINDS] = {0}, total = 0;
    for (int seed = 0; total < 1000000 && CU_get_number_of_failures() == 0; seed++) {
        random_seed(seed);
        simulator *world = random_world();
        while (world->job_count < MOST_JOBS / 4 && !world->fault) {
            simulator_add(world, random_order(&world->settings));
            for (int steps = random_between(-10, 16); steps > 0; steps--)
                simulator_step(world);
            simulated_job *victim = &world->jobs[random_between(0, world->job_count - 1)];
            if (victim->job && chance(2))
                simulator_cancel(world, victim);
        }
        event_counts seen = simulator_finish(world);
        CHECK(CU_get_number_of_failures() == 0, "with the seed %d", seed);
        const int64_t more[KINDS] = {seen.arrivals, seen.cancels, seen.forks,     seen.preemptions,
                                     seen.stores,   seen.loads,   seen.evictions, seen.reuses};
        for (int kind = 0; kind < KINDS; kind++) {
            counts[kind] += more[kind];
            total += more[kind];
        }
    }
    for (int kind = 0; kind < KINDS; kind++) {
        printf("%lld %s, ", (long long)counts[kind], names[kind]);
        CHECK(counts[kind] > 5000, "too few %s", names[kind]);
    }
}

static void the_oldest_advances_when_two_do_not_fit(void) {
    simulator *world = simulator_create(settings_for(4, 64, 8, 8), true);
    simulated_job *older = add(world, 20, 100), *younger = add(world, 20, 100);
    simulator_drain(world);
    CU_ASSERT_EQUAL(older->longest_gap_steps, 1);
    CU_ASSERT(younger->longest_gap_steps > 1);
    CU_ASSERT_EQUAL(simulator_finish(world).preemptions, 1);
}

static void an_offloaded_sequence_is_not_recomputed(void) {
    for (int cp_size = 1; cp_size <= 2; cp_size++) {
        ls_schedule_settings settings = settings_for(4, 64, 60, 60 / cp_size);
        settings.limits.cp_size = cp_size;
        settings.host_pages = 60;
        simulator *world = simulator_create(settings, true);
        add(world, 400, 550);
        add(world, 400, 550);
        event_counts events = simulator_finish(world);
        CU_ASSERT(events.preemptions == 1 && events.loads >= 26);
        CU_ASSERT(events.rows <= 2 * 949 + LS_PAGE_TOKENS);
    }
}

static void a_long_prompt_blocks_neither_short_ones_nor_streams(void) {
    simulator *world = simulator_create(settings_for(4, 64, 512, 1024), false);
    simulated_job *stream = add(world, 5, 200);
    simulator_step(world);
    simulated_job *long_prompt = add(world, 100 * 64, 2);
    simulator_step(world);
    simulated_job *short_prompt = add(world, 20, 2);
    int arrival_step = world->steps;
    simulator_drain(world);
    CU_ASSERT_EQUAL(short_prompt->first_token_step, arrival_step + 1);
    CU_ASSERT_EQUAL(stream->longest_gap_steps, 1);
    CU_ASSERT(long_prompt->first_token_step <= 2 + 6422 / 63 + 1);
    simulator_finish(world);
}

static void short_prompts_do_not_starve_a_long_one(void) {
    for (int scores = 0; scores <= 1; scores++) {
        ls_schedule_settings settings = settings_for(8, scores ? 256 : 64, 128, 256);
        settings.limits.samples = 8 + 64;
        simulator *world = simulator_create(settings, false);
        job_order order = {.prompt_tokens = 640, .max_tokens = 1, .scores = scores};
        simulated_job *long_prompt = simulator_add(world, order);
        order.prompt_tokens = 60;
        for (int step = 0; step < 20; step++) {
            simulator_add(world, order);
            simulator_add(world, order);
            simulator_step(world);
        }
        CU_ASSERT(long_prompt->first_token_step > 0);
        simulator_finish(world);
    }
}

static void a_decode_step_is_small_at_any_length(void) {
    simulator *world = simulator_create(settings_for(1, 2048, 128, 128), true);
    simulator_add(world, (job_order){.prompt_tokens = 1990, .max_tokens = 20, .biased = true});
    simulator_step(world);
    while (world->live_jobs > 0 && world->steps < 100) {
        simulator_step(world);
        CU_ASSERT(world->shape.rows <= 1 && world->shape.page_writes <= 1 &&
                  world->shape.penalty_writes == 0);
    }
    simulator_finish(world);
}

static int tell(simulator *world, int story, int tenant) {
    simulated_job *job = simulator_add(world, (job_order){.prompt_tokens = 65,
                                                          .max_tokens = 1,
                                                          .story = story,
                                                          .shared_tokens = 65,
                                                          .tenant = tenant});
    simulator_drain(world);
    return job->cached_tokens;
}

static void the_least_recently_used_prefix_goes_first(void) {
    ls_schedule_settings settings = settings_for(2, 64, 5, 13); /* three stories and a page */
    settings.shares_prefixes = true;
    simulator *world = simulator_create(settings, false);
    CU_ASSERT_EQUAL(tell(world, 1, 0) + tell(world, 2, 0) + tell(world, 3, 0), 0);
    CU_ASSERT_EQUAL(tell(world, 1, 0), 64);
    CU_ASSERT_EQUAL(tell(world, 1, 1), 0); /* another tenant's, in place of story 2 */
    CU_ASSERT_EQUAL(tell(world, 3, 0) + tell(world, 1, 0) + tell(world, 1, 1), 3 * 64);
    CU_ASSERT_EQUAL(tell(world, 2, 0), 0);
    simulator_finish(world);
}

static void a_prefix_is_computed_once_for_a_batch_and_for_samples(void) {
    for (int cp_size = 1; cp_size <= 3; cp_size++) {
        ls_schedule_settings settings = settings_for(16, 100, 21, 48 / cp_size);
        settings.limits.cp_size = cp_size;
        settings.shares_prefixes = true;
        simulator *world = simulator_create(settings, false);
        for (int i = 0; i < 12; i++)
            simulator_add(world,
                          (job_order){.prompt_tokens = 330, .max_tokens = 1, .shared_tokens = 320});
        CU_ASSERT(simulator_finish(world).rows <= 330 + 11 * 10 + 2 * LS_PAGE_TOKENS);

        settings.shares_prefixes = false;
        world = simulator_create(settings, false);
        simulator_add(world, (job_order){.prompt_tokens = 330, .max_tokens = 3, .samples = 8});
        CU_ASSERT_EQUAL(simulator_finish(world).rows, 329 + 8 * 3);
    }
}

static void sequences_read_the_prefix_that_saves_most_together(void) {
    ls_schedule_settings settings = settings_for(8, 4096, 64, 1000);
    settings.shares_prefixes = true;
    simulator *world = simulator_create(settings, false);
    /* A story's first 128 tokens go to five jobs, and its first 800 to three of them. */
    const int stories[] = {1, 2, 1, 1, 2, 1, 1, 3},
              shared[] = {800, 200, 130, 800, 200, 130, 800, 900};
    for (int i = 0; i < 8; i++)
        simulator_add(world, (job_order){.prompt_tokens = 900 + i,
                                         .max_tokens = 9,
                                         .story = stories[i],
                                         .shared_tokens = shared[i]});
    while (world->shape.decode_spans < 8)
        simulator_step(world);
    int saved_tokens = 0;
    for (int i = 0; i < 8; i++) {
        ls_prefix_group set = ls_step_at(world->step, &world->shape).spans[i].prefix_group;
        saved_tokens += set.index > 0 ? set.tokens : 0;
    }
    CU_ASSERT(saved_tokens >= 2 * 800 + 192);
    simulator_finish(world);
}

static void a_window_stops_growing_at_itself_and_one_chunk(void) {
    ls_schedule_settings settings = settings_for(1, 64, 128, 1000);
    settings.limits.tables = (ls_tables){3, 1, 128};
    settings.shares_prefixes = true;
    simulator *world = simulator_create(settings, true);
    add(world, 1500, 100);
    CU_ASSERT(simulator_finish(world).most_pages <= 1600 / 16 + 2 * ((128 + 64) / 16 + 1));
}

static void a_long_prefix_is_found_when_only_its_last_window_is_left(void) {
    ls_schedule_settings settings = settings_for(1, 32, 128, 12);
    settings.limits.tables = (ls_tables){1, 0, 128};
    settings.shares_prefixes = true;
    simulator *world = simulator_create(settings, false);
    job_order order = {.prompt_tokens = 1025, .max_tokens = 1, .shared_tokens = 1025};
    simulator_add(world, order);
    simulator_drain(world);
    simulated_job *again = simulator_add(world, order);
    simulator_drain(world);
    order.shared_tokens = 500;
    simulated_job *sublayer = simulator_add(world, order);
    simulator_drain(world);
    CU_ASSERT(again->cached_tokens == 1024 && sublayer->cached_tokens == 0);
    simulator_finish(world);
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
    return RUN_SUITE(TEST(a_million_random_events), TEST(the_oldest_advances_when_two_do_not_fit),
                     TEST(an_offloaded_sequence_is_not_recomputed),
                     TEST(a_long_prompt_blocks_neither_short_ones_nor_streams),
                     TEST(short_prompts_do_not_starve_a_long_one),
                     TEST(a_decode_step_is_small_at_any_length),
                     TEST(the_least_recently_used_prefix_goes_first),
                     TEST(a_prefix_is_computed_once_for_a_batch_and_for_samples),
                     TEST(sequences_read_the_prefix_that_saves_most_together),
                     TEST(a_window_stops_growing_at_itself_and_one_chunk),
                     TEST(a_long_prefix_is_found_when_only_its_last_window_is_left),
                     TEST(padded_batches_are_few_and_close));
}
