/* MLA decode attention on Hopper's wgmma, for a latent cache with keys of 576 elements whose first
 * 512 are the values.
 *
 * Layout: a block takes up to 64 queries, which are wgmma's M dimension, through one run of keys
 * after another (hopper_mla_schedule.cuh). They are a row's heads, or with few heads those of
 * several rows of a span. A step is four pages, and a stage is the shared memory for one step. The
 * block has three warpgroups:
 *
 * - The score warpgroup computes Q * transpose(K) and the online softmax. It keeps most of the
 *   queries in registers, which leaves room for three stages. It writes a page's softmax weights
 *   over that page's 64 RoPE columns, which the product with the values does not read.
 * - Two value warpgroups multiply the weights by 256 columns of the values each, and then refill
 *   the stage. The first is the producer: each of its warps copies one page.
 *
 * A bf16 page in the cache already has wgmma's 32-byte swizzle, so it is one bulk copy. 8-bit pages
 * are copied into the third stage's memory instead, from where the value warpgroups dequantise them
 * into the other two stages.
 *
 * A tile is 16 tokens by 16 elements. Thread 32w + 4g + t of a warpgroup has results for two
 * queries, 16w + g + 8r for r = 0 and 1. Scores are multiplied by log2(e), so that exp2 can be
 * used.
 *
 * Limited by: bandwidth for up to 64 heads, and with 128 heads by the tensor cores as well. */
#include "kernels/cuda/hopper_mla_scores.cuh"
#include "kernels/cuda/hopper_mla_values.cuh"

/* `scale` is op.scale * log2(e), or 1 with a soft cap. As a parameter, it takes no register in the
 * main loop. Only the GENERAL kernel can apply a soft cap, or give a block several rows. */
template <bool QUANTISED, bool GENERAL>
static __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    hopper_mla(ls_batch batch, ls_attention op, decode_plan plan, float scale) {
    launch_dependents();
    mla_shared_memory &shared = mla_memory();
    int warp = warp_uniform(warp_index());
    if (warp == 0) {
        advance_schedule(batch, op, plan, start_schedule(batch, op, plan), 0);
    } else if (warp == 1 && lane_index() < MAX_STAGES) {
        mbarrier_init(shared_address(&shared.full[lane_index()]), STEP_PAGES);
        fence_proxy_async();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp < WARPGROUP_WARPS) {
        increase_registers<SCORE_REGISTERS>();
        score_warpgroup<QUANTISED, GENERAL>(batch, op, plan, scale, warp);
    } else {
        decrease_registers<VALUE_REGISTERS>();
        value_warpgroup<QUANTISED>(batch, op, plan, warp / WARPGROUP_WARPS - 1,
                                   warp % WARPGROUP_WARPS);
    }
}

/* With up to 16 queries, attention_wide.cuh is already limited by bandwidth. This kernel takes the
 * maximum of the scores before it scales them, so it needs a positive scale. It has no sinks. */
bool ls_hopper_mla_suits(const ls_cuda *cuda, const ls_attention *op, int span_rows) {
    return cuda->use_hopper_attention && op->kv.latent && op->kv.key_width == KEY_WIDTH &&
           op->kv.value_width == VALUE_WIDTH && span_rows * largest_gqa_group(*op) > TILE &&
           op->scale > 0 && !op->sinks;
}

/* A block takes a whole SM. With a single split no row is cut, so that needs no scratch for partial
 * results. */
void ls_hopper_mla_launch(ls_cuda *cuda, const ls_batch *batch, const ls_attention *op,
                          const decode_plan &plan) {
    int splits = LS_MAX((int)block_count(cuda, op, plan, 1) / plan.jobs_per_row, 1);
    bool general = op->cap != 0 || plan.job_rows > 1;
    auto kernel = op->kv.type == LS_KV_BF16
                      ? (general ? hopper_mla<false, true> : hopper_mla<false, false>)
                      : (general ? hopper_mla<true, true> : hopper_mla<true, false>);
    launch(cuda, {dim3(plan.jobs_per_row, splits), BLOCK_THREADS, sizeof(mla_shared_memory)},
           kernel, without_host_spans(batch), *op, plan, op->cap != 0 ? 1 : op->scale * LOG2_E);
}
