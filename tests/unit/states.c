/* Where snapshots of recurrent states are taken, and what they save and cost. The random test of
 * scheduler.c covers how states combine with the rest of the scheduler. */
#include "tests/support/suite.h"
#include "tests/unit/simulator.h"

/* As in real models, a state is as large as the keys and values of some 2,000 tokens. */
enum { STATE_PAGES = 128, CONTEXT_PAGES = 400 };

static ls_schedule_settings hybrid_settings(int slots, int rows, int pages) {
    ls_schedule_settings settings = settings_for(slots, rows, CONTEXT_PAGES, pages);
    settings.limits.cp_size = 1;
    settings.limits.tables =
        (ls_tables){.count = 1, .full_attention_tables = 1, .state_pages = STATE_PAGES};
    settings.prefix_caching = true;
    return settings;
}

static simulated_request *run(simulator *sim, request_spec spec) {
    simulated_request *request = simulator_add(sim, spec);
    simulator_drain(sim);
    return request;
}

/* A turn whose prompt has the first `kept_tokens` of the turn before, and then 30 others. */
static request_spec next_turn(const simulated_request *earlier, int kept_tokens) {
    return (request_spec){.earlier_turn = earlier,
                          .shared_tokens = kept_tokens,
                          .prompt_tokens = kept_tokens + 30,
                          .max_tokens = 50};
}

static void a_second_turn_goes_on_from_the_end_of_the_reply(void) {
    for (int variant = 0; variant < 8; variant++) {
        ls_schedule_settings settings = hybrid_settings(2, 512, 2000);
        settings.limits.cp_size = variant & 1 ? 3 : 1;
        settings.limits.drafts = variant & 2 ? 4 : 0;
        settings.drafts.fixed_length = true;
        simulator *sim = simulator_create(settings, /* overlaps */ variant & 4);
        simulated_request *turn =
            run(sim, (request_spec){.prompt_tokens = 1000, .max_tokens = 200, .stop_after = 103});
        CU_ASSERT(sim->events.snapshots == 1 && sim->events.copies == 0);
        for (int i = 0; i < 3; i++) {
            int earlier_tokens = turn->token_count;
            turn = run(sim, next_turn(turn, earlier_tokens));
            CU_ASSERT(turn->cached_tokens >= earlier_tokens - 1);
        }
        request_spec other_tenants = next_turn(turn, turn->token_count);
        other_tenants.tenant = 1;
        CU_ASSERT_EQUAL(run(sim, other_tenants)->cached_tokens, 0);
        simulator_finish(sim);
    }
}

static void a_rewritten_reply_goes_on_from_near_the_end_of_the_prompt(void) {
    for (int prompt_tokens = 600; prompt_tokens < 600 + LS_PAGE_TOKENS; prompt_tokens++) {
        simulator *sim = simulator_create(hybrid_settings(2, 512, 2000), true);
        simulated_request *turn =
            run(sim, (request_spec){.prompt_tokens = prompt_tokens, .max_tokens = 40});
        for (int i = 0; i < 3; i++) {
            int kept_tokens = turn->spec.prompt_tokens - 8, first_step = sim->steps + 1;
            turn = run(sim, next_turn(turn, kept_tokens));
            CU_ASSERT(turn->cached_tokens > kept_tokens - LS_PAGE_TOKENS);
            CU_ASSERT_EQUAL(turn->first_token_step, first_step + 1); /* it is in flight for one */
        }
        simulator_finish(sim);
    }
}

static void a_system_prompt_is_computed_twice(void) {
    enum { REQUESTS = 12, SHARED = 1600, OWN = 100 };
    const int step_tokens[] = {200, 512, 8192}, pool_pages[] = {800, 8000};
    for (int variant = 0; variant < 12; variant++) {
        bool together = variant % 2;
        simulator *sim = simulator_create(
            hybrid_settings(16, step_tokens[variant / 4], pool_pages[variant / 2 % 2]), true);
        for (int i = 0; i < REQUESTS; i++) {
            simulator_add(sim, (request_spec){.prompt_tokens = SHARED + OWN,
                                              .shared_tokens = SHARED,
                                              .max_tokens = 3});
            if (!together)
                simulator_drain(sim);
        }
        int64_t rows = simulator_finish(sim).rows;
        /* The first three requests fill the small pool, and leave no room for a snapshot. */
        int times = together && variant / 2 % 2 == 0 ? 4 : 2;
        CHECK(rows <= times * SHARED + REQUESTS * (OWN + 2), "%d: %lld rows", variant,
              (long long)rows);
    }
}

static void samples_and_beams_share_one_prefill(void) {
    for (int beams = 0; beams <= 1; beams++) {
        ls_schedule_settings settings = hybrid_settings(4, 512, 0);
        settings.prefix_caching = false;
        settings.pages = (int)ls_beam_pages(&settings.limits, 300, 20, 4);
        simulator *sim = simulator_create(settings, true);
        simulator_add(sim, (request_spec){.prompt_tokens = 300,
                                          .max_tokens = 20,
                                          .samples = beams ? 1 : 4,
                                          .beams = beams ? 4 : 0});
        CU_ASSERT(simulator_finish(sim).rows <= 299 + 4 * 20);
    }
}

static void an_offloaded_sequence_resumes_at_its_very_token(void) {
    for (int variant = 0; variant < 8; variant++) {
        int cp_size = 1 + variant % 2;
        ls_schedule_settings settings = hybrid_settings(2, 512, 2 * STATE_PAGES + 60 / cp_size);
        settings.limits.cp_size = cp_size;
        settings.prefix_caching = variant & 2;
        settings.host_pages = 1000;
        simulator *sim = simulator_create(settings, /* overlaps */ variant & 4);
        simulator_add(sim, (request_spec){.prompt_tokens = 400, .max_tokens = 300});
        simulator_add(sim, (request_spec){.prompt_tokens = 405, .max_tokens = 300});
        event_counts events = simulator_finish(sim);
        CU_ASSERT(events.preemptions == 1 && events.swap_ins > 0);
        CU_ASSERT_EQUAL(events.rows, 699 + 704);
    }
}

static void snapshots_cause_no_preemption(void) {
    enum { SEQUENCES = 3, SEQUENCE_PAGES = STATE_PAGES + 3200 / LS_PAGE_TOKENS };
    simulator *sim =
        simulator_create(hybrid_settings(SEQUENCES, 512, SEQUENCES * SEQUENCE_PAGES), true);
    for (int i = 0; i < SEQUENCES; i++)
        simulator_add(sim, (request_spec){.prompt_tokens = 700, .max_tokens = 2500});
    event_counts events = simulator_finish(sim);
    CU_ASSERT(events.snapshots == SEQUENCES && events.preemptions == 0 && events.copies == 0);
}

static void short_requests_do_not_flush_a_long_conversation(void) {
    ls_schedule_settings settings = hybrid_settings(2, 512, 1200);
    settings.host_pages = 200;
    simulator *sim = simulator_create(settings, true);
    simulated_request *first = run(sim, (request_spec){.prompt_tokens = 3000, .max_tokens = 20});
    for (int i = 0; i < 50; i++)
        run(sim, (request_spec){.prompt_tokens = 60, .max_tokens = 20});
    CU_ASSERT(run(sim, next_turn(first, first->token_count))->cached_tokens > 3000 - 24);
    CU_ASSERT_EQUAL(simulator_finish(sim).swap_outs, 0);
}

/* A list of a state's pages takes kilobytes of host memory, and most nodes once had a snapshot. */
static void an_evicted_snapshot_leaves_no_list_of_its_pages(void) {
    simulator *sim = simulator_create(hybrid_settings(1, 512, 4 * STATE_PAGES), true);
    request_spec spec = {.prompt_tokens = 30, .max_tokens = 1};
    ls_namespace name_space = simulator_add(sim, spec)->group->name_space;
    name_space.words[0] *= 2; /* as in ls_reset_pages */
    simulator_drain(sim);
    const ls_prefix_tree *tree = ls_pool_prefix_tree(ls_scheduler_pool(sim->scheduler));
    ls_prefix_key first_page = {
        .name_space = name_space, .tokens = sim->requests[0].tokens, .token_count = LS_PAGE_TOKENS};
    const ls_prefix_node *node = ls_prefix_tree_find(tree, first_page);
    CU_ASSERT(node && node->snapshot);
    for (int i = 0; i < 4; i++)
        run(sim, spec);
    node = ls_prefix_tree_find(tree, first_page);
    CU_ASSERT(node && !node->snapshot);
    simulator_finish(sim);
}

/* Each turn computes a page that the turn before it has cached too. */
static void a_conversation_outlives_the_pages_of_its_earlier_turns(void) {
    simulator *sim = simulator_create(hybrid_settings(2, 512, 1200), true);
    simulated_request *turn = run(sim, (request_spec){.prompt_tokens = 1029, .max_tokens = 300});
    for (int i = 0; i < 8; i++) {
        int kept_tokens = turn->spec.prompt_tokens - 4;
        request_spec spec = next_turn(turn, kept_tokens);
        spec.prompt_tokens = kept_tokens + 4 + 20 * LS_PAGE_TOKENS;
        turn = run(sim, spec);
        CU_ASSERT(turn->cached_tokens >= kept_tokens - 24);
        run(sim, (request_spec){.prompt_tokens = 1000, .max_tokens = 2});
    }
    CU_ASSERT(simulator_finish(sim).evictions > 1200);
}

int main(void) {
    return RUN_SUITE(
        TEST(a_second_turn_goes_on_from_the_end_of_the_reply),
        TEST(a_rewritten_reply_goes_on_from_near_the_end_of_the_prompt),
        TEST(a_system_prompt_is_computed_twice), TEST(samples_and_beams_share_one_prefill),
        TEST(an_offloaded_sequence_resumes_at_its_very_token), TEST(snapshots_cause_no_preemption),
        TEST(short_requests_do_not_flush_a_long_conversation),
        TEST(an_evicted_snapshot_leaves_no_list_of_its_pages),
        TEST(a_conversation_outlives_the_pages_of_its_earlier_turns));
}
