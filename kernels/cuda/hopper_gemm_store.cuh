/* The epilogues of hopper_gemm.cu: storing a job's sums, and adding up the splits of split-K. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_GEMM_STORE_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_GEMM_STORE_CUH

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/hopper_gemm_jobs.cuh"

/* A consumer thread's accumulators: those of two wgmma, each for 16 of its warp's rows. */
using job_sums = float[2][LS_GEMM_TILE_ENTRIES / 2];

/* In the accumulators, a lane's neighbouring sums belong to different entries. A warp transposes
 * them in shared memory, 8 entries by 32 outputs at a time, so that each lane has 16 bytes to
 * store. With a gate, the 32 are 16 outputs each of two runs of 8 entries. The rest is padding
 * against bank conflicts. */
using transpose_buffer = float[8][36];

/* Adds the biases to a gated job's sums, whose first output is `first`. A lane's sum i belongs to
 * output lane / 4 + i / 2 % 2 * 8 of those. */
LS_DEVICE void add_gate_up_bias(const ls_gemm &op, const gemm_job &job, job_sums &sums, int first) {
    const float *bias =
        op.gate_up_bias + job.tile.matrix * op.weights.rows + first + lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; half++, bias += op.weights.rows / 2) {
        float pair[] = {bias[0], bias[8]};
#pragma unroll
        for (int i = 0; i < LS_GEMM_TILE_ENTRIES / 2; i++)
            sums[half][i] += pair[i / 2 % 2];
    }
}

/* Stores a consumer warp's sums. Those past the tile's entries are garbage, and are dropped. */
template <bool GATED, typename Output>
LS_DEVICE void store_sums(const ls_gemm &op, const gemm_job &job, job_sums &sums,
                          transpose_buffer &buffer, int warp) {
    constexpr bool IS_FP32 = sizeof(Output) == sizeof(float);
    int g = lane_index() / 4, t = lane_index() % 4;
    int first = (job.row_block * CONSUMER_WARPS + warp) * (STRIP_ROWS >> GATED);
    if (first >= op.outputs)
        return;
    if (GATED && op.gate_up_bias)
        add_gate_up_bias(op, job, sums, first);
    int count = __shfl_sync(ALL_LANES, job.tile.count, 0), entries[LS_GEMM_TILE_ENTRIES / WARP];
#pragma unroll
    for (int i = 0; i < LS_GEMM_TILE_ENTRIES / WARP; i++)
        entries[i] = entry_at(op, job.tile, WARP * i + lane_index());
    int lane_output = IS_FP32 ? lane_index() % 8 * 4 : GATED ? t % 2 * 8 : t * 8;
    Output *output = (Output *)op.output + (size_t)job.split * op.entries * op.output_stride +
                     first + lane_output;
    bool adds = op.epilogue == LS_GEMM_ADD_FP32;
#pragma unroll
    for (int start = 0; start < LS_GEMM_TILE_ENTRIES; start += 8 << GATED) {
        if (start % WARP == 0 && start >= count)
            break;
        auto fill_buffer = [&](auto result) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                buffer[2 * t + i % 2][g + i / 2 * 8] = result(i);
        };
        if constexpr (GATED)
            with_gate(op.gate, [&](auto gate) {
                fill_buffer(
                    [&](int i) { return gate(sums[0][start / 2 + i], sums[1][start / 2 + i]); });
            });
        else
            fill_buffer([&](int i) { return sums[i / 4][start / 2 + i % 4]; });
        __syncwarp();
#pragma unroll
        for (int i = 0; i < (IS_FP32 ? 2 : 1); i++) {
            int index = IS_FP32 ? 4 * i + lane_index() / 8 : GATED ? g + t / 2 * 8 : g;
            const float4 *run =
                (const float4 *)(IS_FP32 ? &buffer[index][lane_output] : &buffer[g][8 * t]);
            float4 low = run[0], high = run[IS_FP32 ? 0 : 1];
            unsigned entry = __shfl_sync(ALL_LANES, entries[start / WARP], start % WARP + index);
            Output *to = output + (size_t)entry * (unsigned)op.output_stride;
            bool exists = start + index < count;
            if constexpr (IS_FP32) {
                store_if(exists && !adds, to,
                         {ls_float_bits(low.x), ls_float_bits(low.y), ls_float_bits(low.z),
                          ls_float_bits(low.w)});
                add_if(exists && adds, to, low);
            } else {
                uint2 left = pack_bf16x4(low), right = pack_bf16x4(high);
                store_if(exists, to, {left.x, left.y, right.x, right.y});
            }
        }
        __syncwarp();
    }
}

/* Adds four sums of each split, in the splits' order. All the loads are in flight together. */
LS_DEVICE float4 sum_over_splits(const float *first, size_t split_stride, int splits) {
    float4 terms[MAX_SPLITS], sum = {};
#pragma unroll
    for (int i = 0; i < MAX_SPLITS; i++)
        terms[i] = i < splits ? *(const float4 *)(first + i * split_stride) : float4{};
#pragma unroll
    for (float4 term : terms)
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    return sum;
}

constexpr int FINISH_THREADS = 256;

/* Adds up the scratch, which is [split][entry][weights.rows], and applies the epilogue. A thread
 * has four outputs. Limited by: the latency of L2. */
static __global__ void __launch_bounds__(FINISH_THREADS) finish_split_k(ls_gemm op, int splits) {
    launch_dependents_and_wait();
    unsigned index = 4 * (blockIdx.x * FINISH_THREADS + threadIdx.x);
    size_t entry = index / op.outputs, output = index % op.outputs;
    if (entry >= (size_t)op.entries)
        return;
    const float *partial = (const float *)op.scratch + entry * op.weights.rows + output;
    size_t split_stride = (size_t)op.entries * op.weights.rows,
           at = entry * op.output_stride + output;
    float4 sum = sum_over_splits(partial, split_stride, splits);
    if (op.epilogue == LS_GEMM_GATE) {
        float4 up = sum_over_splits(partial + op.outputs, split_stride, splits);
        with_gate(op.gate, [&](auto gate) { sum = map_quads(sum, up, gate); });
    }
    if (op.epilogue == LS_GEMM_ADD_FP32)
        add_if(true, (float *)op.output + at, sum);
    else if (op.epilogue == LS_GEMM_STORE_FP32)
        *(float4 *)((float *)op.output + at) = sum;
    else
        *(uint2 *)((ls_bf16 *)op.output + at) = pack_bf16x4(sum);
}

#endif
