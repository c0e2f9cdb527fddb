/* Tests how ranks are divided into replicas, and how requests are spread over those. */
#include "parallel/group/replicas.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "engine/replicas/balancer.h"
#include "parallel/group/launcher.h"
#include "tests/support/suite.h"

enum { MAX_RANKS = 12, MAX_TOKENS = 4096 };

static void replicas_stay_within_nodes_where_they_can(void) {
    static const struct {
        int ranks, replicas, node_of[MAX_RANKS], expected[MAX_RANKS];
    } jobs[] = {
        {4, 2, {0, 0, 0, 0}, {0, 0, 1, 1}},
        {4, 2, {0, 1, 0, 1}, {0, 1, 0, 1}},
        {4, 2, {0, 1, 1, 3}, {0, 1, 1, 0}},
        {6, 3, {0, 0, 0, 3, 3, 3}, {0, 0, 1, 2, 2, 1}},
        {8, 2, {0, 1, 2, 3, 0, 1, 2, 3}, {0, 0, 1, 1, 0, 0, 1, 1}},
    };
    for (int i = 0; i < LS_COUNT(jobs); i++) {
        int replica_of[MAX_RANKS] = {0};
        ls_assign_replicas(jobs[i].node_of, jobs[i].ranks, jobs[i].replicas, replica_of);
        CHECK(memcmp(replica_of, jobs[i].expected, sizeof replica_of) == 0, "job %d", i);
    }
}

static void slurm_tells_the_tasks_on_each_node(void) {
    static const char *const nodes[] = {"0", "2", "3", "4"};
    static const int tasks[] = {8, 8, 4, 2};
    setenv("SLURM_STEP_TASKS_PER_NODE", "8(x3),4,2(x2)", 1);
    setenv("SLURM_LOCALID", "1", 1);
    for (int i = 0; i < LS_COUNT(nodes); i++) {
        setenv("SLURM_NODEID", nodes[i], 1);
        int index = 0, count = 0;
        CU_ASSERT(ls_find_launched_processes(&index, &count) && index == 1 && count == tasks[i]);
    }
}

static ls_balancer *balancer;
static ls_assignment *unfinished[256];
static int unfinished_count;

static void start(int slots, int cache_tokens) {
    balancer = ls_balancer_create(
        &(ls_balancer_settings){.replicas = 2,
                                .limits = {.slots = slots,
                                           .cp_size = 1,
                                           .tables = {.count = 1, .full_attention_tables = 1}},
                                .pages = cache_tokens / LS_PAGE_TOKENS,
                                .cached_tokens = cache_tokens});
}

static void finish_all(void) {
    while (unfinished_count > 0)
        ls_balancer_remove(balancer, unfinished[--unfinished_count]);
}

static void stop(void) {
    finish_all();
    ls_balancer_destroy(balancer);
}

/* Adds a request whose prompt is `prefix_tokens` copies of `prefix` and then 32 tokens of its own,
 * and returns its replica. */
static int add(int32_t prefix, int prefix_tokens, const char *tenant) {
    static int32_t prompt[MAX_TOKENS], serial = 1000;
    serial++;
    for (int i = 0; i < prefix_tokens + 32; i++)
        prompt[i] = i < prefix_tokens ? prefix : serial;
    ls_request request = {.prompt = prompt, .prompt_tokens = prefix_tokens + 32, .tenant = tenant};
    unfinished[unfinished_count] = ls_balancer_add(balancer, &request, NULL);
    return unfinished[unfinished_count++]->replica;
}

/* Dispatches all that fits, gives each its first token, and returns how many there were. */
static int dispatch(void) {
    int count = 0;
    for (ls_assignment *next; (next = ls_balancer_dispatch(balancer)); count++)
        ls_balancer_note_event(balancer, next, &(ls_event){0});
    return count;
}

/* Runs a request to its end, and returns its replica. */
static int run(int32_t prefix, int prefix_tokens, const char *tenant) {
    int replica = add(prefix, prefix_tokens, tenant);
    dispatch();
    finish_all();
    return replica;
}

static void a_prefix_attracts_only_its_own_tenant(void) {
    start(8, 1 << 16);
    int home = run(1, 256, "a");
    CU_ASSERT(run(1, 256, "a") == home && run(1, 256, "a") == home);
    CU_ASSERT(run(1, 256, "b") != home);
    CU_ASSERT(run(1, 256, "b") != home && run(1, 256, "a") == home);
    stop();
}

static void an_evicted_prefix_attracts_nothing(void) {
    start(8, 1024);
    int home = run(1, 256, NULL);
    for (int32_t other = 2; other < 10; other++)
        run(other, 512, NULL);
    CU_ASSERT(add(1, 256, NULL) != home && unfinished[0]->cached_tokens == 0);
    stop();
}

static void a_conversation_leaves_only_a_much_busier_replica(void) {
    start(64, 1 << 16);
    int home = run(1, 256, NULL), away = 1 - home;
    run(2, 256, NULL);
    for (int32_t chat = 10; chat < 30; chat++)
        run(chat, 256, NULL); /* the even ones make their home with the first */
    int stayed = 0;
    while (stayed < 10 && add(10 + 2 * stayed, 256, NULL) == home)
        stayed++;
    CHECK(stayed == 5, "%d stayed", stayed);
    CU_ASSERT(unfinished[unfinished_count - 1]->replica == away);
    stop();
}

static void a_shared_system_prompt_is_spread(void) {
    start(64, 1 << 16);
    int on_replica[2] = {0};
    for (int i = 0; i < 16; i++) {
        on_replica[add(1, 2048, NULL)]++;
        dispatch();
    }
    CHECK(abs(on_replica[0] - on_replica[1]) <= 2, "%d and %d", on_replica[0], on_replica[1]);
    stop();
}

static void an_idle_replica_steals(void) {
    start(1, 1 << 16);
    for (int i = 0; i < 6; i++)
        add(i, 16, NULL);
    CU_ASSERT(dispatch() == 2);
    /* The first request never ends, and the other replica runs all the rest. */
    while (unfinished_count > 1) {
        int i = 1;
        while (i < unfinished_count && !unfinished[i]->is_dispatched)
            i++;
        CU_ASSERT_FATAL(i < unfinished_count && unfinished[i]->replica != unfinished[0]->replica);
        ls_balancer_remove(balancer, unfinished[i]);
        unfinished[i] = unfinished[--unfinished_count];
        dispatch();
    }
    stop();
}

static void nothing_is_sent_to_a_replica_without_room(void) {
    start(8, 1024);
    CU_ASSERT(add(1, 16, NULL) != add(2, 16, NULL) && dispatch() == 2);
    ls_balancer_set_status(balancer, 0, (ls_replica_status){.has_backlog = true});
    ls_balancer_set_status(balancer, 1, (ls_replica_status){.counters.held_pages = 60});
    add(3, 256, NULL);
    CU_ASSERT(dispatch() == 0);
    ls_balancer_set_status(balancer, 1, (ls_replica_status){0});
    CU_ASSERT(dispatch() == 1 && unfinished[2]->replica == 1);
    stop();
}

static void choices_start_with_one_free_slot_and_beams_wait_for_all(void) {
    for (int beam_width = 0; beam_width <= 4; beam_width += 4) {
        start(4, 1 << 16);
        CU_ASSERT(add(1, 16, NULL) != add(2, 16, NULL) && dispatch() == 2);
        ls_request request = {
            .prompt = (int32_t[]){1}, .prompt_tokens = 1, .choices = 4, .beam_width = beam_width};
        unfinished[unfinished_count++] = ls_balancer_add(balancer, &request, NULL);
        CU_ASSERT(dispatch() == (beam_width ? 0 : 1));
        stop();
    }
}

static void urgent_requests_are_dispatched_first(void) {
    static const int priorities[] = {5, 5, 0, 0, 9, 9, -1, -1}; /* the two replicas take turns */
    static const int expected_order[] = {6, 2, 0, 4, 7, 3, 1, 5};
    start(8, 1 << 16);
    for (int i = 0; i < LS_COUNT(priorities); i++) {
        ls_request request = {
            .prompt = (int32_t[]){1}, .prompt_tokens = 1, .priority = priorities[i]};
        unfinished[unfinished_count++] = ls_balancer_add(balancer, &request, NULL);
    }
    for (int i = 0; i < LS_COUNT(expected_order); i++)
        CHECK(ls_balancer_dispatch(balancer) == unfinished[expected_order[i]], "dispatch %d", i);
    stop();
}

int main(void) {
    return RUN_SUITE(
        TEST(replicas_stay_within_nodes_where_they_can), TEST(slurm_tells_the_tasks_on_each_node),
        TEST(a_prefix_attracts_only_its_own_tenant), TEST(an_evicted_prefix_attracts_nothing),
        TEST(a_conversation_leaves_only_a_much_busier_replica),
        TEST(a_shared_system_prompt_is_spread), TEST(an_idle_replica_steals),
        TEST(urgent_requests_are_dispatched_first), TEST(nothing_is_sent_to_a_replica_without_room),
        TEST(choices_start_with_one_free_slot_and_beams_wait_for_all));
}
