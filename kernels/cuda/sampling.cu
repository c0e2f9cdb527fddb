/* The sampling operations of kernels/sampling.h.
 *
 * Limit: at a small batch, the latency of a few loads for each kernel; at a large one, the
 * bandwidth of reading the logits.
 *
 * Layout: block (x, y) takes slice x of draw y's logits, 1,024 tokens, so that one draw from a
 * large vocabulary already covers the GPU. A warp for each draw then brings its slices together. */
#include "kernels/cuda/kernel.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int THREAD_TOKENS = LS_SLICE_TOKENS / THREADS;

/* Calls visit(token, logit, score) for the thread's tokens, after it has loaded them all. */
template <typename Visit>
LS_DEVICE void for_each_token(const ls_sampling &op, const ls_sampling_params &sample,
                              Visit visit) {
    int first = blockIdx.x * LS_SLICE_TOKENS + threadIdx.x;
    float logits[THREAD_TOKENS];
    ls_token_penalty penalty_state[THREAD_TOKENS];
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        int local = LS_MIN(first + i * THREADS, op.count - 1);
        logits[i] = op.logits[(size_t)blockIdx.y * op.stride + local];
        penalty_state[i] = sample.penalised
                               ? op.penalty_state[(size_t)sample.slot * op.stride + local]
                               : ls_token_penalty{};
    }
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++)
        if (first + i * THREADS < op.count)
            visit(op.first_token + first + i * THREADS, logits[i],
                  sample.penalised ? ls_penalised_score(&sample, logits[i], penalty_state[i])
                                   : logits[i]);
}

LS_DEVICE ls_shard_candidate nobody() {
    return {-INFINITY, LS_NO_TOKEN, 0, -INFINITY, 0, 0};
}

/* The nominee of two sets of tokens together. */
LS_DEVICE ls_shard_candidate unite(ls_shard_candidate a, ls_shard_candidate b) {
    bool b_wins = b.perturbed_logit > a.perturbed_logit ||
                  (b.perturbed_logit == a.perturbed_logit && b.token < a.token);
    ls_shard_candidate both = b_wins ? b : a;
    both.logit_peak = fmaxf(a.logit_peak, b.logit_peak);
    float origin = both.logit_peak == -INFINITY ? 0 : both.logit_peak;
    both.logit_sum = a.logit_sum * fast_exp2((a.logit_peak - origin) * LOG2_E) +
                     b.logit_sum * fast_exp2((b.logit_peak - origin) * LOG2_E);
    both.broken = a.broken | b.broken;
    return both;
}

LS_DEVICE ls_shard_candidate unite_lanes(ls_shard_candidate own) {
    return reduce_lanes(own, WARP,
                        [](ls_shard_candidate a, ls_shard_candidate b) { return unite(a, b); });
}

/* Finds each slice's nominee. A peak is the merit of a greedy draw's, so it is found here too. */
static __global__ void __launch_bounds__(THREADS)
    survey(ls_sampling op, ls_shard_candidate *slices, bool for_peak) {
    join_chain();
    int index = blockIdx.y;
    ls_sampling_params sample = op.samples[index];
    if (sample.slot == LS_PADDING || (for_peak && !ls_has_filter(&sample)))
        return;
    uint32_t floor = 0;
    if (for_peak)
        sample.temperature = 0;
    else if (ls_has_filter(&sample))
        floor = ls_floor(&sample, &op.searches[index], op.peaks[index]);

    ls_shard_candidate best = nobody();
    for_each_token(op, sample, [&](int token, float logit, float score) {
        float perturbed_logit =
            ls_order(score) >= floor ? ls_perturbed_logit(&sample, score, token) : -INFINITY;
        best = unite(best, {perturbed_logit, token, logit, logit, 1, !(fabsf(logit) < INFINITY)});
    });

    ls_shard_candidate *warp_best = (ls_shard_candidate *)shared_memory();
    best = unite_lanes(best);
    if (lane_index() == 0)
        warp_best[warp_index()] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < WARPS; warp++)
            best = unite(best, warp_best[warp]);
        slices[index * gridDim.x + blockIdx.x] = best;
    }
}

LS_DEVICE ls_shard_candidate unite_slices(const ls_sampling &op, const ls_shard_candidate *slices) {
    int count = ls_slice_count(op.count);
    ls_shard_candidate best = nobody();
#pragma unroll 4
    for (int i = lane_index(); i < count; i += WARP)
        best = unite(best, slices[blockIdx.x * count + i]);
    return unite_lanes(best);
}

static __global__ void begin_search(ls_sampling op, const ls_shard_candidate *slices) {
    join_chain();
    int index = blockIdx.x;
    float peak =
        ls_has_filter(&op.samples[index]) ? unite_slices(op, slices).perturbed_logit : -INFINITY;
    for (int bin = lane_index(); bin < LS_BINS; bin += WARP)
        op.histograms[index * LS_BINS + bin] = 0;
    if (lane_index() == 0) {
        op.peaks[index] = peak;
        op.searches[index] = {};
    }
}

static __global__ void local_argmax(ls_sampling op, const ls_shard_candidate *slices) {
    join_chain();
    if (op.samples[blockIdx.x].slot == LS_PADDING)
        return;
    ls_shard_candidate best = unite_slices(op, slices);
    if (lane_index() == 0)
        op.candidates[blockIdx.x] = ls_apply_forced_token(&op, blockIdx.x, best);
}

/* Shared memory adds only 32-bit integers in one step, so a weight goes there as two digits. */
constexpr int DIGIT_BITS = 20;
static_assert(LS_SLICE_TOKENS < 1 << (32 - DIGIT_BITS), "a slice's digits must not overflow");

static __global__ void __launch_bounds__(THREADS) tally(ls_sampling op, int pass) {
    join_chain();
    int index = blockIdx.y;
    ls_sampling_params sample = op.samples[index];
    if (!ls_takes_pass(&sample, pass))
        return;
    ls_search search = op.searches[index];
    float peak = op.peaks[index];
    uint32_t *low = (uint32_t *)shared_memory(), *high = low + LS_BINS;
    for (int bin = threadIdx.x; bin < LS_BINS; bin += THREADS)
        low[bin] = high[bin] = 0;
    __syncthreads();

    for_each_token(op, sample, [&](int, float, float score) {
        int bin = ls_bin(&search, pass, ls_order(score));
        if (bin < 0)
            return;
        uint64_t weight = ls_weight(&sample, pass, score, peak);
        atomicAdd(&low[bin], (uint32_t)weight % (1U << DIGIT_BITS));
        if (weight >> DIGIT_BITS)
            atomicAdd(&high[bin], (uint32_t)(weight >> DIGIT_BITS));
    });
    __syncthreads();

    for (int bin = threadIdx.x; bin < LS_BINS; bin += THREADS) {
        unsigned long long weight = ((uint64_t)high[bin] << DIGIT_BITS) + low[bin];
        if (weight)
            atomicAdd((unsigned long long *)&op.histograms[index * LS_BINS + bin], weight);
    }
}

/* Lane 0 takes the highest bins, so a running sum over the lanes is the weight from the top. */
static __global__ void narrow(ls_sampling op, int pass) {
    constexpr int LANE_BINS = LS_BINS / WARP;
    join_chain();
    int index = blockIdx.x;
    ls_sampling_params sample = op.samples[index];
    if (!ls_takes_pass(&sample, pass))
        return;
    ls_search search = op.searches[index];
    int top_bin = LS_BINS - 1 - lane_index() * LANE_BINS;
    uint64_t *histogram = op.histograms + index * LS_BINS, weights[LANE_BINS], own = 0;
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) {
        own += weights[i] = histogram[top_bin - i];
        histogram[top_bin - i] = 0;
    }
    uint64_t through = running_sum(own), above = through - own;
    if (pass % LS_FILTER_PASSES == 0)
        search.wanted = ls_wanted(&sample, pass, __shfl_sync(ALL_LANES, through, WARP - 1));

    bool last = lane_index() == WARP - 1;
    int holder = __ffs(__ballot_sync(ALL_LANES, through >= search.wanted || last)) - 1;
    int bin = top_bin;
#pragma unroll
    for (int i = 0; i < LANE_BINS - 1; i++) {
        if (bin == top_bin - i && above + weights[i] < search.wanted) {
            above += weights[i];
            bin--;
        }
    }
    ls_descend(&search, pass, bin, above);
    __syncwarp();
    if (lane_index() == holder)
        op.searches[index] = search;
}

static __global__ void global_argmax(ls_sampling op) {
    join_chain();
    int index = blockIdx.x * WARP + threadIdx.x;
    if (index < op.sample_count)
        ls_global_argmax(&op, index);
}

constexpr int LIST_THREADS = 512;

/* A token's standing orders it by logit, and then the lower token first. No token has 0. Finds the
 * slice's highest one under `limit`, by a warp. */
LS_DEVICE uint64_t best_standing(const float *logits, int count, int slice, uint64_t limit) {
    uint64_t best = 0;
#pragma unroll
    for (int i = 0; i < LS_SLICE_TOKENS; i += WARP) {
        uint32_t local = LS_MIN(slice * LS_SLICE_TOKENS + i + lane_index(), count - 1);
        uint64_t standing = (uint64_t)ls_order(logits[local]) << 32 | ~local;
        best = standing < limit ? LS_MAX(best, standing) : best;
    }
    return max_lanes(best);
}

/* A block for each draw notes the best of every slice. One warp then takes the best of those, again
 * and again, and searches only the winner's slice anew. Limit: one SM's bandwidth for the logits,
 * then a round trip to L2 for each entry. */
static __global__ void __launch_bounds__(LIST_THREADS, 1) select_top_logits(ls_sampling op) {
    join_chain();
    size_t index = blockIdx.x;
    if (op.samples[index].slot == LS_PADDING || !op.samples[index].wants_top_logits)
        return;
    const float *logits = op.logits + index * op.stride;
    uint64_t *leaders = (uint64_t *)shared_memory();
    auto find_leader = [&](int slice, uint64_t limit) {
        uint64_t leader = best_standing(logits, op.count, slice, limit);
        if (lane_index() == slice % WARP) /* the lane that reads it */
            leaders[slice] = leader;
    };
    int slices = ls_slice_count(op.count);
    for (int slice = warp_index(); slice < slices; slice += LIST_THREADS / WARP)
        find_leader(slice, UINT64_MAX);
    __syncthreads();

    for (int place = 0; warp_index() == 0 && place < op.top_count; place++) {
        uint64_t best = 0;
        for (int slice = lane_index(); slice < slices; slice += WARP)
            best = LS_MAX(best, leaders[slice]);
        best = max_lanes(best);
        ls_top_logit entry = {-INFINITY, LS_NO_TOKEN};
        if (best) {
            int local = ~(uint32_t)best;
            entry = {logits[local], op.first_token + local};
            find_leader(local / LS_SLICE_TOKENS, best);
        }
        if (lane_index() == 0)
            op.top_logits[index * op.top_count + place] = entry;
    }
}

static launch_shape over_slices(const ls_sampling *op, int shared_bytes) {
    return {dim3(ls_slice_count(op->count), op->sample_count), THREADS, shared_bytes};
}

static void survey_then(void (*conclude)(ls_sampling, const ls_shard_candidate *), ls_cuda *cuda,
                        const ls_sampling *op) {
    if (op->sample_count == 0)
        return;
    ls_shard_candidate *slices = (ls_shard_candidate *)cuda->scratch;
    if (op->count > 0)
        launch(cuda, over_slices(op, WARPS * sizeof(ls_shard_candidate)), survey, *op, slices,
               conclude == begin_search);
    launch(cuda, {op->sample_count, WARP}, conclude, *op, (const ls_shard_candidate *)slices);
}

void ls_cuda_local_max(ls_device *device, const ls_sampling *op) {
    survey_then(begin_search, ls_cuda_of(device), op);
}

void ls_cuda_histogram(ls_device *device, const ls_sampling *op, int pass) {
    if (op->sample_count > 0 && op->count > 0)
        launch(ls_cuda_of(device), over_slices(op, 2 * LS_BINS * sizeof(uint32_t)), tally, *op,
               pass);
}

void ls_cuda_refine_threshold(ls_device *device, const ls_sampling *op, int pass) {
    if (op->sample_count > 0)
        launch(ls_cuda_of(device), {op->sample_count, WARP}, narrow, *op, pass);
}

void ls_cuda_local_argmax(ls_device *device, const ls_sampling *op) {
    survey_then(local_argmax, ls_cuda_of(device), op);
}

void ls_cuda_elect(ls_device *device, const ls_sampling *op) {
    if (op->sample_count > 0)
        launch(ls_cuda_of(device), {LS_CEIL_DIV(op->sample_count, WARP), WARP}, global_argmax, *op);
}

void ls_cuda_select_top_logits(ls_device *device, const ls_sampling *op) {
    int shared_bytes = ls_slice_count(op->count) * sizeof(uint64_t);
    if (op->sample_count > 0)
        launch(ls_cuda_of(device), {op->sample_count, LIST_THREADS, shared_bytes},
               select_top_logits, *op);
}
