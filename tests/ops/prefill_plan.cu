/* Checks that prefill attention's plans keep an H100's SMs busy, at sizes that are too large to
 * emulate. No kernel runs: the test only finds each job, as a block would. */
#include <numeric>
#include <vector>

#include "kernels/cuda/prefill_planner.cuh"
#include "tests/support/suite.h"

constexpr int SMS = 132;
constexpr size_t SCRATCH_BYTES = 64 << 20;

struct chunk {
    int position, rows;
};

struct outcome {
    int jobs, most_splits;
    double busy; /* the mean of the blocks' keys, over the largest */
    size_t partials_bytes;
};

static ls_attention heads_of(int query_heads, int group) {
    ls_attention op = {};
    op.query_heads = query_heads;
    op.group = group;
    op.kv.key_width = op.kv.value_width = 128;
    op.scale = 1;
    return op;
}

/* Plans the chunks, and gives the jobs to the blocks as the persistent kernel does. */
static outcome plan_chunks(const ls_attention &op, const prefill_kernel &kernel,
                           const std::vector<chunk> &chunks, size_t scratch_bytes = SCRATCH_BYTES) {
    ls_batch batch = {};
    batch.stripe.cp_size = 1;
    prefill_planner planner(batch, op, kernel, SMS);
    for (chunk each : chunks)
        for (int row = 0; row < each.rows; row += 128)
            planner.add({0, LS_MIN(each.rows - row, 128), each.position + row, 0, 0, 1, 0, 0});
    prefill_plan plan = planner.take_plan(nullptr, scratch_bytes);

    int blocks = SMS * kernel.blocks_per_sm, partial_rows = 0;
    std::vector<double> keys(blocks);
    for (int index = 0; index < plan.job_count; index++) {
        range job_keys = find_job(batch, op, plan, index).keys;
        int block = index / blocks % 2 ? blocks - 1 - index % blocks : index % blocks;
        keys[block] += job_keys.end - job_keys.first;
    }
    for (int i = 0; i < plan.section_count && plan.sections[i].splits > 1; i++)
        partial_rows += plan.sections[i].splits * plan.sections[i].rows;
    double mean = std::accumulate(keys.begin(), keys.end(), 0.0) / blocks;
    return {plan.job_count, plan.sections[0].splits,
            mean / *std::max_element(keys.begin(), keys.end()),
            ls_partials_bytes((size_t)partial_rows * op.query_heads, op.kv.value_width)};
}

static prefill_kernel mma_kernel(const ls_attention &op) {
    ls_cuda h100 = {};
    h100.sm_shared_bytes = 228 << 10;
    return ls_cuda_mma_prefill_kernel(&h100, op.kv);
}

static void a_short_chunk_after_a_long_context_fills_the_sms() {
    for (ls_attention op : {heads_of(32, 4), heads_of(8, 8), heads_of(28, 7)})
        for (prefill_kernel kernel : {ls_cuda_hopper_prefill_kernel(op), mma_kernel(op)})
            for (int rows : {2, 20, 100, 300, 600}) {
                outcome planned = plan_chunks(op, kernel, {{100000, rows}});
                CHECK(planned.busy > 0.8,
                      "%d heads, %d rows, %d blocks per SM: %d jobs keep %.2f of the GPU busy",
                      op.query_heads, rows, kernel.blocks_per_sm, planned.jobs, planned.busy);
            }
}

static void a_long_context_among_new_prompts_is_split() {
    ls_attention op = heads_of(32, 4);
    outcome planned = plan_chunks(op, ls_cuda_hopper_prefill_kernel(op),
                                  {{0, 900}, {60000, 30}, {0, 2000}, {500, 70}});
    CHECK(planned.busy > 0.8, "%.2f of the GPU is busy", planned.busy);
}

static void long_prompts_are_balanced_without_splits() {
    ls_attention op = heads_of(32, 4);
    const std::vector<chunk> batches[] = {
        {{0, 4096}}, {{4096, 4096}}, {{0, 700}, {0, 2000}, {0, 1396}}};
    for (const auto &chunks : batches) {
        outcome planned = plan_chunks(op, ls_cuda_hopper_prefill_kernel(op), chunks);
        CHECK(planned.most_splits == 1 && planned.busy > 0.9, "%d splits; %.2f of the GPU is busy",
              planned.most_splits, planned.busy);
    }
}

static void partial_results_stay_within_the_scratch() {
    ls_attention op = heads_of(32, 4);
    for (size_t bytes = 1; bytes < SCRATCH_BYTES; bytes *= 3) {
        outcome planned = plan_chunks(op, ls_cuda_hopper_prefill_kernel(op), {{50000, 20}}, bytes);
        CHECK(planned.partials_bytes <= bytes, "%zu bytes in %zu", planned.partials_bytes, bytes);
        CHECK(planned.most_splits > 1 || bytes < 1 << 20, "no splits in %zu bytes", bytes);
    }
}

int main() {
    CU_TestInfo tests[] = {TEST(a_short_chunk_after_a_long_context_fills_the_sms),
                           TEST(a_long_context_among_new_prompts_is_split),
                           TEST(long_prompts_are_balanced_without_splits),
                           TEST(partial_results_stay_within_the_scratch), CU_TEST_INFO_NULL};
    return run_suite(__FILE__, tests);
}
