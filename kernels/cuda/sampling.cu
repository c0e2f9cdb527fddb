/* The sampling operations of kernels/sampling.h, on this rank's shard of the vocabulary.
 *
 * A sample is one token to be chosen, and the shard has `op.count` tokens. A token's score is its
 * logit after bias, penalties and mask, and its key is an integer that sorts like the score. The
 * filters are top-k, top-p and min-p. Their threshold is found by a radix search, one byte of its
 * key per pass. A perturbed logit is score / temperature plus Gumbel noise, so its argmax is a
 * sample. A candidate is the best token of a set, with the set's sum of exponentials.
 *
 * Layout: block (x, y) takes slice x, of 1,024 tokens, of sample y's logits, so that even one
 * sample from a large vocabulary fills the GPU. One warp per sample then merges the slices'
 * results.
 *
 * Limited by: in a small batch, the latency of a few loads per kernel; in a large one, the
 * bandwidth of reading the logits. */
#include "kernels/cuda/kernel.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int THREAD_TOKENS = LS_SLICE_TOKENS / THREADS;

/* Adds the drafts that come before sample blockIdx.y to the penalty state of this thread's tokens,
 * which are every THREADS-th from `first` on. Each lane of a warp loads one draft. */
LS_DEVICE void count_earlier_drafts(const ls_sampling &op, int drafts, int first,
                                    ls_token_penalty (&penalty_state)[THREAD_TOKENS]) {
    int32_t lane_draft =
        lane_index() < drafts ? ls_earlier_draft(&op, blockIdx.y, lane_index() + 1) : LS_NO_TOKEN;
    for (int draft = 0; draft < drafts; draft++) {
        int local = __shfl_sync(ALL_LANES, lane_draft, draft) - op.first_token;
#pragma unroll
        for (int i = 0; i < THREAD_TOKENS; i++)
            penalty_state[i].seen += local == first + i * THREADS;
    }
}

/* Loads all of this thread's logits, then calls visit(local, logit, score) for each, where `local`
 * is the token's number in the shard. Whole warps call it. */
template <typename Visit>
LS_DEVICE void for_each_token(const ls_sampling &op, const ls_sampling_params &sample,
                              Visit visit) {
    int first = blockIdx.x * LS_SLICE_TOKENS + threadIdx.x;
    float logits[THREAD_TOKENS];
    ls_token_penalty penalty_state[THREAD_TOKENS];
    uint32_t mask_words[THREAD_TOKENS];
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        int local = LS_MIN(first + i * THREADS, op.count - 1);
        logits[i] = op.logits[(size_t)blockIdx.y * op.stride + local];
        penalty_state[i] = sample.penalised
                               ? op.penalty_state[(size_t)sample.slot * op.stride + local]
                               : ls_token_penalty{};
        mask_words[i] = sample.masked ? ls_mask_word(&op, &sample, local) : ~0U;
    }
    if (sample.penalised && ls_earlier_draft_count(&sample) > 0)
        count_earlier_drafts(op, ls_earlier_draft_count(&sample), first, penalty_state);
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        int local = first + i * THREADS;
        if (local >= op.count)
            break;
        float score =
            sample.penalised ? ls_penalised_score(&sample, logits[i], penalty_state[i]) : logits[i];
        bool is_allowed = mask_words[i] >> local % LS_MASK_WORD_TOKENS & 1;
        visit(local, logits[i], is_allowed ? score : -INFINITY);
    }
}

/* The candidate of no tokens, which changes nothing when it is merged. */
LS_DEVICE ls_shard_candidate empty_candidate() {
    return {-INFINITY, LS_NO_TOKEN, 0, 0, ls_empty_exp_sum()};
}

/* Returns the candidate with the higher perturbed logit, or the lower token in a tie. It is marked
 * as not finite if either is. */
LS_DEVICE ls_shard_candidate better_candidate(ls_shard_candidate a, ls_shard_candidate b) {
    bool b_wins = b.perturbed_logit > a.perturbed_logit ||
                  (b.perturbed_logit == a.perturbed_logit && b.token < a.token);
    ls_shard_candidate better = b_wins ? b : a;
    better.non_finite = a.non_finite | b.non_finite;
    return better;
}

/* Merges the candidates of two sets of tokens, and adds their sums of exponentials. */
LS_DEVICE ls_shard_candidate merge_candidates(ls_shard_candidate a, ls_shard_candidate b) {
    ls_shard_candidate both = better_candidate(a, b);
    both.exp_sum = ls_add_exp_sums(a.exp_sum, b.exp_sum);
    return both;
}

LS_DEVICE ls_shard_candidate merge_lane_candidates(ls_shard_candidate candidate) {
    return reduce_lanes(candidate, WARP, [](ls_shard_candidate a, ls_shard_candidate b) {
        return merge_candidates(a, b);
    });
}

/* Finds each slice's token with the highest perturbed logit, among those that pass the filters.
 * With `for_max_score` it finds the highest score instead, by ignoring the filters and sampling
 * greedily. */
static __global__ void __launch_bounds__(THREADS)
    find_slice_candidates(ls_sampling op, ls_shard_candidate *slices, bool for_max_score) {
    launch_dependents_and_wait();
    int index = blockIdx.y;
    ls_sampling_params sample = op.samples[index];
    if (sample.slot == LS_PADDING || (for_max_score && !ls_has_filter(&sample)))
        return;
    uint32_t threshold = 0;
    if (for_max_score)
        sample.temperature = 0;
    else if (ls_has_filter(&sample))
        threshold = ls_lowest_kept_key(&sample, &op.searches[index], op.max_scores[index]);

    ls_shard_candidate best = empty_candidate();
    ls_exp_sum exp_sum = ls_empty_exp_sum();
    for_each_token(op, sample, [&](int local, float logit, float score) {
        int token = ls_token_id(&op, local);
        float perturbed_logit = ls_score_key(score) >= threshold
                                    ? ls_perturbed_logit(&sample, score, token)
                                    : -INFINITY;
        best =
            better_candidate(best, {perturbed_logit, token, logit, !(fabsf(logit) < INFINITY), {}});
        if (sample.logprob)
            exp_sum = ls_add_exp_sums(exp_sum, ls_exp_sum_of(logit, 1));
    });
    best.exp_sum = exp_sum;

    ls_shard_candidate *warp_best = (ls_shard_candidate *)shared_memory();
    best = merge_lane_candidates(best);
    if (lane_index() == 0)
        warp_best[warp_index()] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < WARPS; warp++)
            best = merge_candidates(best, warp_best[warp]);
        slices[index * gridDim.x + blockIdx.x] = best;
    }
}

/* Merges the candidates of all the slices of sample blockIdx.x, with one warp. `slices` is
 * [sample][slice]. */
LS_DEVICE ls_shard_candidate merge_slice_candidates(const ls_sampling &op,
                                                    const ls_shard_candidate *slices) {
    int count = ls_slice_count(op.count);
    ls_shard_candidate best = empty_candidate();
#pragma unroll 4
    for (int i = lane_index(); i < count; i += WARP)
        best = merge_candidates(best, slices[blockIdx.x * count + i]);
    return merge_lane_candidates(best);
}

/* Starts the search for the top-k and top-p thresholds: stores each sample's highest score, and
 * clears its search state and histogram. The slices' candidates were found greedily, so their
 * perturbed logits are plain scores. */
static __global__ void begin_threshold_search(ls_sampling op, const ls_shard_candidate *slices) {
    launch_dependents_and_wait();
    int index = blockIdx.x;
    float max_score = ls_has_filter(&op.samples[index])
                          ? merge_slice_candidates(op, slices).perturbed_logit
                          : -INFINITY;
    for (int bin = lane_index(); bin < LS_BINS; bin += WARP)
        op.histograms[index * LS_BINS + bin] = 0;
    if (lane_index() == 0) {
        op.max_scores[index] = max_score;
        op.searches[index] = {};
    }
}

/* Stores each sample's candidate for this rank's shard, with one warp per sample. For prompt
 * logprobs, a sample's forced token replaces the best one. */
static __global__ void local_argmax(ls_sampling op, const ls_shard_candidate *slices) {
    launch_dependents_and_wait();
    if (op.samples[blockIdx.x].slot == LS_PADDING)
        return;
    ls_shard_candidate best = merge_slice_candidates(op, slices);
    if (lane_index() == 0)
        op.candidates[blockIdx.x] = ls_apply_forced_token(&op, blockIdx.x, best);
}

/* Shared memory has fast atomic adds only for 32-bit integers, so a 64-bit weight is accumulated
 * as a low and a high digit. */
constexpr int DIGIT_BITS = 20;
static_assert(LS_SLICE_TOKENS < 1 << (32 - DIGIT_BITS), "a slice's digits must not overflow");

/* One pass of the radix search for a threshold: adds each token's weight (1 for top-k, its
 * probability for top-p) to the bin of its score's next byte. */
static __global__ void __launch_bounds__(THREADS) add_to_histogram(ls_sampling op, int pass) {
    launch_dependents_and_wait();
    int index = blockIdx.y;
    ls_sampling_params sample = op.samples[index];
    if (!ls_takes_pass(&sample, pass))
        return;
    ls_threshold_search search = op.searches[index];
    float max_score = op.max_scores[index];
    uint32_t *low = (uint32_t *)shared_memory(), *high = low + LS_BINS;
    for (int bin = threadIdx.x; bin < LS_BINS; bin += THREADS)
        low[bin] = high[bin] = 0;
    __syncthreads();

    for_each_token(op, sample, [&](int, float, float score) {
        int bin = ls_histogram_bin(&search, pass, ls_score_key(score));
        if (bin < 0)
            return;
        uint64_t weight = ls_histogram_weight(&sample, pass, score, max_score);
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

/* Finds the histogram bin that contains the threshold, and clears the histogram, with one warp per
 * sample. Lane 0 takes the highest bins, so a prefix sum over the lanes gives the cumulative weight
 * from the top. A filter's first pass also sets the weight that the kept tokens must reach: k, or p
 * times the total. */
static __global__ void refine_threshold(ls_sampling op, int pass) {
    constexpr int LANE_BINS = LS_BINS / WARP;
    launch_dependents_and_wait();
    int index = blockIdx.x;
    ls_sampling_params sample = op.samples[index];
    if (!ls_takes_pass(&sample, pass))
        return;
    ls_threshold_search search = op.searches[index];
    int top_bin = LS_BINS - 1 - lane_index() * LANE_BINS;
    uint64_t *histogram = op.histograms + index * LS_BINS, weights[LANE_BINS], lane_weight = 0;
#pragma unroll
    for (int i = 0; i < LANE_BINS; i++) {
        weights[i] = histogram[top_bin - i];
        lane_weight += weights[i];
        histogram[top_bin - i] = 0;
    }
    uint64_t weight_through = warp_prefix_sum(lane_weight),
             weight_above = weight_through - lane_weight;
    if (pass % LS_FILTER_PASSES == 0)
        search.remaining_weight =
            ls_target_weight(&sample, pass, __shfl_sync(ALL_LANES, weight_through, WARP - 1));

    bool last = lane_index() == WARP - 1;
    int owner_lane =
        __ffs(__ballot_sync(ALL_LANES, weight_through >= search.remaining_weight || last)) - 1;
    int bin = top_bin;
#pragma unroll
    for (int i = 0; i < LANE_BINS - 1; i++) {
        if (bin == top_bin - i && weight_above + weights[i] < search.remaining_weight) {
            weight_above += weights[i];
            bin--;
        }
    }
    ls_select_bin(&search, pass, bin, weight_above);
    __syncwarp();
    if (lane_index() == owner_lane)
        op.searches[index] = search;
}

/* Picks each sample's token from all the ranks' candidates, with one thread per sample. */
static __global__ void global_argmax(ls_sampling op) {
    launch_dependents_and_wait();
    int index = blockIdx.x * WARP + threadIdx.x;
    if (index < op.sample_count)
        ls_choose_token(&op, index);
}

constexpr int ACCEPT_THREADS = 256;

/* Does the same for a step with drafts, and then judges each span's drafts with one thread. It is
 * a single block, because a span needs the results of all its samples. */
static __global__ void __launch_bounds__(ACCEPT_THREADS) global_argmax_with_drafts(ls_sampling op) {
    launch_dependents_and_wait();
    for (int index = threadIdx.x; index < op.sample_count; index += ACCEPT_THREADS)
        ls_choose_token(&op, index);
    __syncthreads();
    for (int index = threadIdx.x; index < op.sample_count; index += ACCEPT_THREADS)
        ls_accept_span(&op, index);
}

constexpr int TOP_LOGITS_THREADS = 512;

/* Returns the largest sort key below `limit` in a slice, or 0 if there is none. A token's sort
 * key orders it by logit, and puts the lower token first in a tie; it is never 0. A whole warp
 * calls it. */
LS_DEVICE uint64_t largest_sort_key(const float *logits, int count, int slice, uint64_t limit) {
    uint64_t best = 0;
#pragma unroll
    for (int i = 0; i < LS_SLICE_TOKENS; i += WARP) {
        uint32_t local = LS_MIN(slice * LS_SLICE_TOKENS + i + lane_index(), count - 1);
        uint64_t sort_key = (uint64_t)ls_score_key(logits[local]) << 32 | ~local;
        best = sort_key < limit ? LS_MAX(best, sort_key) : best;
    }
    return max_lanes(best);
}

/* Lists a sample's highest logits, for top logprobs. One block per sample finds the maximum of
 * every slice. One warp then repeatedly takes the largest of these maxima, and searches only
 * that slice again. Limited by: one SM's bandwidth for the logits, then one round trip to L2 per
 * entry. */
static __global__ void __launch_bounds__(TOP_LOGITS_THREADS, 1) select_top_logits(ls_sampling op) {
    launch_dependents_and_wait();
    size_t index = blockIdx.x;
    if (op.samples[index].slot == LS_PADDING || !op.samples[index].wants_top_logits)
        return;
    const float *logits = op.logits + index * op.stride;
    uint64_t *slice_maxima = (uint64_t *)shared_memory();
    auto find_slice_max = [&](int slice, uint64_t limit) {
        uint64_t slice_max = largest_sort_key(logits, op.count, slice, limit);
        if (lane_index() == slice % WARP) /* the lane that will read it */
            slice_maxima[slice] = slice_max;
    };
    int slices = ls_slice_count(op.count);
    for (int slice = warp_index(); slice < slices; slice += TOP_LOGITS_THREADS / WARP)
        find_slice_max(slice, UINT64_MAX);
    __syncthreads();

    for (int rank = 0; warp_index() == 0 && rank < op.top_count; rank++) {
        uint64_t best = 0;
        for (int slice = lane_index(); slice < slices; slice += WARP)
            best = LS_MAX(best, slice_maxima[slice]);
        best = max_lanes(best);
        ls_top_logit entry = {-INFINITY, LS_NO_TOKEN};
        if (best) {
            int local = ~(uint32_t)best;
            entry = {logits[local], op.first_token + local};
            find_slice_max(local / LS_SLICE_TOKENS, best);
        }
        if (lane_index() == 0)
            op.top_logits[index * op.top_count + rank] = entry;
    }
}

/* A grid with one block for each slice of each sample. */
static launch_shape slice_launch_shape(const ls_sampling *op, int shared_bytes) {
    return {dim3(ls_slice_count(op->count), op->sample_count), THREADS, shared_bytes};
}

/* Finds each slice's candidate, and then launches `final_kernel` to merge each sample's slices. If
 * that kernel begins the threshold search, the candidates are the highest scores, without filters
 * or noise. */
static void launch_slice_argmax(void (*final_kernel)(ls_sampling, const ls_shard_candidate *),
                                ls_cuda *cuda, const ls_sampling *op) {
    if (op->sample_count == 0)
        return;
    ls_shard_candidate *slices = (ls_shard_candidate *)cuda->scratch;
    if (op->count > 0)
        launch(cuda, slice_launch_shape(op, WARPS * sizeof(ls_shard_candidate)),
               find_slice_candidates, *op, slices, final_kernel == begin_threshold_search);
    launch(cuda, {op->sample_count, WARP}, final_kernel, *op, (const ls_shard_candidate *)slices);
}

/* Finds the highest score in this shard of each sample that has a filter, and resets the threshold
 * search. */
void ls_cuda_local_max(ls_device *device, const ls_sampling *op) {
    launch_slice_argmax(begin_threshold_search, ls_cuda_of(device), op);
}

void ls_cuda_histogram(ls_device *device, const ls_sampling *op, int pass) {
    if (op->sample_count > 0 && op->count > 0)
        launch(ls_cuda_of(device), slice_launch_shape(op, 2 * LS_BINS * sizeof(uint32_t)),
               add_to_histogram, *op, pass);
}

void ls_cuda_refine_threshold(ls_device *device, const ls_sampling *op, int pass) {
    if (op->sample_count > 0)
        launch(ls_cuda_of(device), {op->sample_count, WARP}, refine_threshold, *op, pass);
}

void ls_cuda_local_argmax(ls_device *device, const ls_sampling *op) {
    launch_slice_argmax(local_argmax, ls_cuda_of(device), op);
}

void ls_cuda_global_argmax(ls_device *device, const ls_sampling *op) {
    if (op->has_drafts)
        launch(ls_cuda_of(device), {1, ACCEPT_THREADS}, global_argmax_with_drafts, *op);
    else if (op->sample_count > 0)
        launch(ls_cuda_of(device), {LS_CEIL_DIV(op->sample_count, WARP), WARP}, global_argmax, *op);
}

void ls_cuda_select_top_logits(ls_device *device, const ls_sampling *op) {
    int shared_bytes = ls_slice_count(op->count) * sizeof(uint64_t);
    if (op->sample_count > 0)
        launch(ls_cuda_of(device), {op->sample_count, TOP_LOGITS_THREADS, shared_bytes},
               select_top_logits, *op);
}
