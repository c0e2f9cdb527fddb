/* Planning as a user of the library does it, through lockstep/plan.h alone. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lockstep/plan.h"
#include "tests/support/suite.h"

#define GIB ((size_t)1 << 30)

enum {
    LAYERS = 2,
    HEAD_WIDTH = 64,
    TOKEN_BYTES = LAYERS * 2 * HEAD_WIDTH * 2, /* a key and a value in bf16, for one KV head */
    PAGE_BYTES = 16 * TOKEN_BYTES,
};

static ls_planner *planner; /* for an MQA model with 4 query heads and 4,096 positions */

static ls_planner *create_planner(void) {
    char folder[] = "/tmp/lockstep-planner-XXXXXX", path[64];
    if (!mkdtemp(folder))
        return NULL;
    snprintf(path, sizeof path, "%s/config.json", folder);
    FILE *file = fopen(path, "w");
    if (!file)
        return NULL;
    fprintf(file,
            "{\"model_type\": \"llama\", \"num_hidden_layers\": %d, \"head_dim\": %d,"
            " \"num_attention_heads\": 4, \"num_key_value_heads\": 1, \"hidden_size\": 256,"
            " \"intermediate_size\": 512, \"vocab_size\": 512, \"max_position_embeddings\": 4096}",
            LAYERS, HEAD_WIDTH);
    fclose(file);
    ls_error error;
    ls_planner *created = ls_planner_create(&(ls_settings){.model = folder}, &error);
    if (!created)
        fprintf(stderr, "%s\n", error.message);
    unlink(path);
    rmdir(folder);
    return created;
}

static ls_deployment *deploy(ls_settings settings, int ranks, size_t device_bytes) {
    ls_error error;
    ls_deployment *deployment =
        ls_deployment_create(planner, &settings, ranks, device_bytes, &error);
    CU_ASSERT_PTR_NOT_NULL_FATAL(deployment);
    return deployment;
}

static void sequence_bytes_follow_the_kind_of_attention(void) {
    CU_ASSERT_EQUAL(ls_planner_max_context(planner), 4096);
    CU_ASSERT_EQUAL(ls_planner_sequence_bytes(planner, LS_CACHE_BF16, LS_OWN_ATTENTION, 100),
                    100 * TOKEN_BYTES);
    CU_ASSERT_EQUAL(ls_planner_sequence_bytes(planner, LS_CACHE_BF16, 4, 100), 400 * TOKEN_BYTES);
    CU_ASSERT_EQUAL(ls_planner_sequence_bytes(planner, LS_CACHE_BF16, LS_MLA_ATTENTION, 100),
                    100 * LAYERS * 576 * 2);
    CU_ASSERT_EQUAL(ls_planner_sequence_bytes(planner, LS_CACHE_BF16, -3, 100), 0);
}

static void a_deployment_has_the_summary_and_the_cost(void) {
    ls_deployment *deployment = deploy((ls_settings){.kv_bytes = 512 * PAGE_BYTES}, 2, 8 * GIB);
    const ls_summary *summary = ls_deployment_summary(deployment);
    CU_ASSERT(ls_deployment_fits(deployment, NULL));
    CU_ASSERT(summary->on_gpu && summary->ranks == 2 && summary->rank[1].copies == 2);
    CU_ASSERT(summary->cache_tokens == 8192 && summary->striped_tokens == 16384);
    CU_ASSERT_EQUAL(summary->max_batch, ls_default_max_batch(true));
    CU_ASSERT_EQUAL(ls_deployment_reserve_bytes(deployment), 2 * GIB + (192 << 20)); /* one peer */

    ls_load load = {.sequences = 3, .tokens = 160};
    ls_cost cost = ls_deployment_cost(deployment, ls_deployment_busiest_rank(deployment), load);
    CU_ASSERT_EQUAL(cost.attention.bytes, 3 * 160 * TOKEN_BYTES);
    CU_ASSERT(cost.matrices.bytes > 0 && cost.collectives == 2 * LAYERS + 2);
    CU_ASSERT_EQUAL(ls_deployment_cost(deployment, 2, load).matrices.bytes, 0);
    ls_deployment_destroy(deployment);
}

/* A sequence of 3 pages puts 2 on one of the 2 ranks, and it may be the same rank for all. */
static void striped_sequences_count_with_their_largest_share(void) {
    ls_settings settings = {.kv_layout = LS_STRIPE, .kv_bytes = 6 * PAGE_BYTES};
    ls_deployment *deployment = deploy(settings, 2, 8 * GIB);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 48, 0), 3);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 64, 0), 3);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 64, 48), 5);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 64, 1000), 5);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 0, 0), 0);
    CU_ASSERT_EQUAL(ls_deployment_kv_bytes(deployment, 4, 48), 8 * PAGE_BYTES);
    CU_ASSERT_EQUAL(ls_deployment_kv_bytes(deployment, 1 << 30, 1 << 30), SIZE_MAX);
    ls_deployment_destroy(deployment);

    ls_capacity capacity = {0};
    ls_error error;
    CU_ASSERT(ls_planner_capacity(planner, &settings, 2, 8 * GIB, 48, &capacity, &error));
    CU_ASSERT(capacity.sequences == 3 && capacity.tokens == 2 * 6 * 16);
}

/* Each of 2 ranks has 6 pages, which hold 96 tokens if replicated, and 192 if striped. */
static ls_layout automatic_layout(ls_settings settings) {
    settings.kv_bytes = 6 * PAGE_BYTES;
    ls_deployment *deployment = deploy(settings, 2, 8 * GIB);
    ls_layout layout = ls_deployment_summary(deployment)->kv_layout;
    ls_deployment_destroy(deployment);
    return layout;
}

static void the_automatic_layout_stripes_only_where_that_helps(void) {
    CU_ASSERT_EQUAL(automatic_layout((ls_settings){0}), LS_REPLICATE); /* neither holds 4,096 */
    CU_ASSERT_EQUAL(automatic_layout((ls_settings){.max_context = 96}), LS_REPLICATE);
    CU_ASSERT_EQUAL(automatic_layout((ls_settings){.max_context = 192}), LS_STRIPE);
    CU_ASSERT_EQUAL(automatic_layout((ls_settings){.max_context = 96, .most_sequences = 2}),
                    LS_STRIPE);
    CU_ASSERT_EQUAL(
        automatic_layout((ls_settings){.max_context = 192, .determinism = LS_DETERMINISM_ON}),
        LS_REPLICATE);

    ls_settings settings = {.max_context = 272, .kv_bytes = 6 * PAGE_BYTES};
    CU_ASSERT_EQUAL(ls_planner_fewest_ranks(planner, &settings, 8 * GIB, 1, 272), 3);
    settings.determinism = LS_DETERMINISM_ON;
    CU_ASSERT_EQUAL(ls_planner_fewest_ranks(planner, &settings, 8 * GIB, 1, 272), 0);
}

static void too_little_memory_is_a_result_and_not_a_failure(void) {
    ls_deployment *deployment = deploy((ls_settings){0}, 1, GIB);
    ls_error reason;
    CU_ASSERT(!ls_deployment_fits(deployment, &reason) && strstr(reason.message, "does not fit"));
    CU_ASSERT(ls_deployment_summary(deployment)->rank[0].weight_bytes > 0);
    CU_ASSERT_EQUAL(ls_deployment_sequences(deployment, 16, 0), 0);
    ls_deployment_destroy(deployment);
}

static void check_refused(ls_settings settings, int ranks, const char *expected) {
    ls_error error = {""};
    ls_capacity capacity = {7, 7};
    CU_ASSERT_PTR_NULL(ls_deployment_create(planner, &settings, ranks, 8 * GIB, &error));
    CHECK(strstr(error.message, expected), "\"%s\" lacks \"%s\"", error.message, expected);
    CU_ASSERT(!ls_planner_capacity(planner, &settings, ranks, 8 * GIB, 16, &capacity, &error));
    CU_ASSERT(capacity.tokens == 7 && capacity.sequences == 7);
}

static void impossible_settings_are_refused(void) {
    check_refused((ls_settings){0}, 0, "at least 1 rank");
    check_refused((ls_settings){0}, 5, "4 query heads");
    check_refused((ls_settings){.max_batch = -1}, 1, "max_batch");
    check_refused((ls_settings){.kv_type = 9}, 1, "kv_type");
    check_refused((ls_settings){.weights = 9}, 1, "weights");
    /* A position limit lifts the model's context for its own deployment only. */
    ls_deployment_destroy(
        deploy((ls_settings){.max_context = 5000, .position_limit = 5000}, 1, 8 * GIB));
    check_refused((ls_settings){.max_context = 5000}, 1, "4096 positions");

    ls_error error;
    CU_ASSERT_PTR_NULL(ls_planner_create(&(ls_settings){0}, &error));
    CU_ASSERT_PTR_NULL(ls_planner_create(&(ls_settings){.model = "/no/such/folder"}, &error));
    ls_planner_destroy(NULL);
    ls_deployment_destroy(NULL);
}

int main(void) {
    planner = create_planner();
    if (!planner)
        return EXIT_FAILURE;
    int status = RUN_SUITE(TEST(sequence_bytes_follow_the_kind_of_attention),
                           TEST(a_deployment_has_the_summary_and_the_cost),
                           TEST(striped_sequences_count_with_their_largest_share),
                           TEST(the_automatic_layout_stripes_only_where_that_helps),
                           TEST(too_little_memory_is_a_result_and_not_a_failure),
                           TEST(impossible_settings_are_refused));
    ls_planner_destroy(planner);
    return status;
}
