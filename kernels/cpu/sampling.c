/* The sampling operations (kernels/sampling.h), on this rank's shard of the vocabulary.
 *
 * A sample is one token to be chosen; `index` is its number in the step, and its slot is its
 * sequence's index, or LS_PADDING if it only fills the batch. The shard is `op->count` tokens, from
 * `op->first_token` on. A token's score is its logit after bias, penalties and mask, and its key is
 * an integer that sorts as the score does. The filters are top-k, top-p and min-p. A radix select
 * (a search) finds the lowest key that top-k keeps, and then top-p, one byte in each pass, from a
 * histogram of the tokens' weights. Of the remaining tokens, the one with the highest perturbed
 * logit (score / temperature + Gumbel noise) wins.
 *
 * Each sample is handled by one thread. It scans LANES tokens at a time, and looks at individual
 * tokens only where a vector test shows that one of them may matter. ISA(name) is the copy of a
 * function for the instruction set being compiled. */
#include "kernels/cpu/isa.h"

typedef struct {
    const ls_sampling *op;
    int pass;
} sampling_job;

/* Loads the logits of LANES tokens. Lanes past the end of the shard get `padding`. */
VECTOR_INLINE vec_f32 load_logits(const ls_sampling *op, int index, int local_token,
                                  float padding) {
    const float *logits = op->logits + (size_t)index * op->stride + local_token;
    if (local_token + LANES <= op->count)
        return load(logits);
    float tail[LANES];
    for (int lane = 0; lane < LANES; lane++)
        tail[lane] = local_token + lane < op->count ? logits[lane] : padding;
    return load(tail);
}

/* What is needed to compute one sample's scores. */
typedef struct {
    const ls_sampling *op;
    const ls_sampling_params *sample;
    int index;
    int draft_count;                /* of the earlier drafts that the penalties count */
    int drafts[LS_MAX_DECODE_ROWS]; /* as numbers of tokens in the shard */
} score_source;

static score_source scores_of(const ls_sampling *op, int index) {
    score_source source = {.op = op, .sample = &op->samples[index], .index = index};
    if (source.sample->penalised && source.sample->slot != LS_PADDING)
        source.draft_count = ls_earlier_draft_count(source.sample);
    for (int i = 0; i < source.draft_count; i++)
        source.drafts[i] = ls_earlier_draft(op, index, i + 1) - op->first_token;
    return source;
}

/* Returns the logits of LANES tokens after bias and penalties. */
VECTOR_INLINE vec_f32 penalise(const score_source *source, int local_token, vec_f32 logits) {
    const ls_sampling *op = source->op;
    const ls_token_penalty *penalty_state =
        op->penalty_state + (size_t)source->sample->slot * op->stride + local_token;
    int lanes = LS_MIN(LANES, op->count - local_token);
    vec_mask times_drafted = {0};
    for (int i = 0; i < source->draft_count; i++)
        times_drafted -= lane_indices() == source->drafts[i] - local_token; /* true is -1 */
    /* Most tokens have no bias and have not been seen, so their state, two vectors long, is
     * zero. */
    if (lanes == LANES && !any_lane((((const vec_mask *)penalty_state)[0] |
                                     ((const vec_mask *)penalty_state)[1] | times_drafted) != 0))
        return logits;
    float scores[LANES];
    store(scores, logits);
    for (int lane = 0; lane < lanes; lane++) {
        ls_token_penalty penalty = penalty_state[lane];
        penalty.seen += times_drafted[lane];
        scores[lane] = ls_penalised_score(source->sample, scores[lane], penalty);
    }
    return load(scores);
}

/* Loads the scores of LANES tokens: their logits after bias and penalties. Lanes that the mask
 * forbids, or that are past the end of the shard, get -infinity. */
VECTOR_INLINE vec_f32 load_scores(const score_source *source, int local_token) {
    vec_f32 scores = load_logits(source->op, source->index, local_token, -INFINITY);
    if (source->sample->penalised)
        scores = penalise(source, local_token, scores);
    if (!source->sample->masked)
        return scores;
    uint32_t bits =
        ls_mask_word(source->op, source->sample, local_token) >> local_token % LS_MASK_WORD_TOKENS;
    vec_mask lane_bits = ((vec_mask){0} + 1) << lane_indices();
    return blend((lane_bits & (int32_t)bits) != 0, scores, splat(-INFINITY));
}

/* Maps scores to unsigned keys that sort in the same order, as ls_score_key does: negative scores
 * have all their bits flipped, and others only the sign. Adding zero turns -0 into +0. */
VECTOR_INLINE vec_u32 score_keys(vec_f32 scores) {
    vec_mask bits = (vec_mask)(scores + 0.0F);
    return (vec_u32)bits ^ ((vec_u32)(bits >> 31) | 0x80000000U);
}

/* Returns what each token adds to its histogram bin: 1 in top-k's passes, which come first, and in
 * top-p's its probability, scaled so that the most likely token has 2^40. NaN gives 0. */
VECTOR_INLINE vec_f32 histogram_weights(const ls_sampling_params *sample, int pass, vec_f32 scores,
                                        float max_score) {
    if (pass < LS_FILTER_PASSES)
        return splat(1);
    vec_f32 exponent = (scores - max_score) / sample->temperature * LOG2_E;
    return blend(exponent <= 0, vector_exp2(exponent) * 0x1p40F, splat(0));
}

/* Stores the shard's highest score for a sample that has a filter, and resets the sample's radix
 * select and histogram. */
static void find_shard_max_score(const void *context, int index) {
    const ls_sampling *op = context;
    vec_f32 maxima = splat(-INFINITY);
    int count = ls_has_filter(&op->samples[index]) ? op->count : 0;
    score_source source = scores_of(op, index);
    for (int token = 0; token < count; token += LANES)
        maxima = vector_max(load_scores(&source, token), maxima);
    op->max_scores[index] = max_of_lanes(maxima);
    op->searches[index] = (ls_threshold_search){0};
    memset(op->histograms + index * LS_BINS, 0, LS_BINS * sizeof *op->histograms);
}

void ISA(local_max)(ls_device *device, const ls_sampling *op) {
    ls_cpu_parallel_for(device, /* use_threads */ true, op->sample_count, find_shard_max_score, op);
}

/* Adds the weight of each of the shard's tokens that may still be the threshold to the sample's
 * histogram. Its bin is the byte of its key that this pass examines. */
static void add_shard_to_histogram(const void *context, int index) {
    const ls_sampling *op = ((const sampling_job *)context)->op;
    int pass = ((const sampling_job *)context)->pass;
    const ls_sampling_params *sample = &op->samples[index];
    if (!ls_takes_pass(sample, pass)) /* the sample does not use this pass's filter */
        return;
    ls_threshold_search search = op->searches[index];
    uint64_t *histogram = op->histograms + index * LS_BINS;
    float max_score = op->max_scores[index];
    /* The range of keys that start with the bytes found so far (`prefix`), and are at least
     * `min_key`, the lowest that an earlier filter keeps. ls_pass_shift is the bit position of this
     * pass's byte, from 24 down. */
    uint32_t lowest_key = LS_MAX(search.min_key, search.prefix);
    uint32_t highest_key = search.prefix | 0xffffffffU >> (24 - ls_pass_shift(pass));
    /* Top-p skips tokens whose relative probability is below e^-28: their weight rounds to 0. */
    if (pass >= LS_FILTER_PASSES)
        lowest_key = LS_MAX(lowest_key, ls_score_key(max_score - 28 * sample->temperature) - 1);
    score_source source = scores_of(op, index);
    for (int token = 0; token < op->count; token += LANES) {
        vec_f32 scores = load_scores(&source, token);
        vec_u32 keys = score_keys(scores);
        vec_mask in_range = (keys >= lowest_key) & (keys <= highest_key);
        if (!any_lane(in_range))
            continue;
        /* Lanes outside the range add a weight of zero, which is faster than an unpredictable
         * branch. */
        in_range &= lane_indices() < op->count - token;
        vec_f32 weights =
            blend(in_range, histogram_weights(sample, pass, scores, max_score), splat(0));
        vec_u32 bins = keys >> ls_pass_shift(pass) & (LS_BINS - 1);
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            histogram[bins[lane]] += (int64_t)weights[lane];
    }
}

void ISA(histogram)(ls_device *device, const ls_sampling *op, int pass) {
    ls_cpu_parallel_for(device, /* use_threads */ true, op->sample_count, add_shard_to_histogram,
                        &(sampling_job){op, pass});
}

/* Finds the next byte of each sample's threshold: the bin at which the histogram, summed from the
 * top, reaches the weight that the filter must still keep. A filter's first pass sets that weight
 * to k, or to p times the total. */
void ISA(refine_threshold)(ls_device *device, const ls_sampling *op, int pass) {
    (void)device;
    for (int index = 0; index < op->sample_count; index++) {
        if (!ls_takes_pass(&op->samples[index], pass))
            continue;
        ls_threshold_search *search = &op->searches[index];
        uint64_t *histogram = op->histograms + index * LS_BINS;
        if (pass % LS_FILTER_PASSES == 0) {
            uint64_t total = 0;
            for (int bin = 0; bin < LS_BINS; bin++)
                total += histogram[bin];
            search->remaining_weight = ls_target_weight(&op->samples[index], pass, total);
        }
        int bin = LS_BINS - 1;
        uint64_t weight_above = 0;
        for (; bin > 0 && weight_above + histogram[bin] < search->remaining_weight; bin--)
            weight_above += histogram[bin];
        ls_select_bin(search, pass, bin, weight_above);
        memset(histogram, 0, LS_BINS * sizeof *histogram);
    }
}

/* Returns the sum of the exponentials of LS_TILE raw logits. No shard cuts such a tile, so it can
 * be added up in floating point, as long as the order is fixed. */
static ls_exp_sum tile_exp_sum(const ls_sampling *op, int index, int first_token) {
    vec_f32 logits[LS_TILE / LANES], maxima = splat(-INFINITY), sums = {0};
    for (int i = 0; i < LS_COUNT(logits); i++) {
        logits[i] = load_logits(op, index, first_token + i * LANES, -INFINITY);
        maxima = vector_max(logits[i], maxima);
    }
    float maximum = max_of_lanes(maxima);
    for (int i = 0; i < LS_COUNT(logits); i++)
        sums += vector_exp2((logits[i] - maximum) * LOG2_E);
    return ls_exp_sum_of(maximum, sum_of_lanes(sums));
}

/* Fills in the candidate's statistics of the raw logits: whether any is not finite, and, if a
 * logprob is wanted, their sum of exponentials. */
static void summarise_logits(const ls_sampling *op, int index, ls_shard_candidate *candidate) {
    vec_f32 zeros = {0}; /* a NaN or an infinity times zero is NaN */
    for (int token = 0; token < op->count; token += LANES)
        zeros += load_logits(op, index, token, /* padding */ 0) * 0;
    candidate->non_finite = isnan(sum_of_lanes(zeros)) != 0;
    ls_exp_sum sum = ls_empty_exp_sum();
    for (int token = 0; op->samples[index].logprob && token < op->count; token += LS_TILE)
        sum = ls_add_exp_sums(sum, tile_exp_sum(op, index, token));
    candidate->exp_sum = sum;
}

/* Returns which of the LANES tokens from `local_token` on may have a perturbed logit above `best`,
 * without computing logarithms. The Gumbel noise is at most -log(uniform), so a token can win only
 * if its uniform random number is at most exp(score / temperature - best). A margin covers rounding
 * errors. */
VECTOR_INLINE vec_mask may_beat_best(const score_source *source, vec_f32 scores, int local_token,
                                     float best) {
    const ls_sampling *op = source->op;
    const ls_sampling_params *sample = source->sample;
    if (sample->temperature == 0 || isinf(best))
        return scores > best;
    vec_f32 log_bound = scores / sample->temperature - best + (0.01F + 1e-6F * fabsf(best));
    float uniforms[LANES];
    if (op->token_map)
        for (int lane = 0; lane < LANES; lane++)
            uniforms[lane] =
                ls_uniform(sample, op->token_map[LS_MIN(local_token + lane, op->count - 1)]);
    else /* this loop is vectorised */
        for (int lane = 0; lane < LANES; lane++)
            uniforms[lane] = ls_uniform(sample, op->first_token + local_token + lane);
    return (log_bound >= 0) | (load(uniforms) <= vector_exp2(log_bound * LOG2_E));
}

/* Returns the shard's token with the highest perturbed logit among those that pass the filters,
 * with the statistics for its logprob. A sample whose token is given (forced) gets that instead. */
static ls_shard_candidate find_candidate(const ls_sampling *op, int index) {
    const ls_sampling_params *sample = &op->samples[index];
    ls_shard_candidate best = {
        .perturbed_logit = -INFINITY, .token = LS_NO_TOKEN, .exp_sum = ls_empty_exp_sum()};
    if (sample->slot == LS_PADDING)
        return best;
    uint32_t min_key = ls_has_filter(sample)
                           ? ls_lowest_kept_key(sample, &op->searches[index], op->max_scores[index])
                           : 0;
    score_source source = scores_of(op, index);
    for (int local_token = 0; local_token < op->count; local_token += LANES) {
        vec_f32 scores = load_scores(&source, local_token);
        vec_mask eligible = (score_keys(scores) >= min_key) & (scores > -INFINITY);
        if (!any_lane(eligible))
            continue;
        eligible &= may_beat_best(&source, scores, local_token, best.perturbed_logit);
        if (!any_lane(eligible))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!eligible[lane])
                continue;
            int token = ls_token_id(op, local_token + lane);
            float perturbed_logit = ls_perturbed_logit(sample, scores[lane], token);
            if (perturbed_logit > best.perturbed_logit) {
                best.perturbed_logit = perturbed_logit;
                best.token = token;
                best.logit = op->logits[(size_t)index * op->stride + local_token + lane];
            }
        }
    }
    summarise_logits(op, index, &best);
    return ls_apply_forced_token(op, index, best);
}

static void store_candidate(const void *context, int index) {
    const ls_sampling *op = context;
    op->candidates[index] = find_candidate(op, index);
}

void ISA(local_argmax)(ls_device *device, const ls_sampling *op) {
    ls_cpu_parallel_for(device, /* use_threads */ true, op->sample_count, store_candidate, op);
}

/* Chooses each sample's token from the candidates that were gathered from all the ranks, and
 * judges the drafts. */
void ISA(global_argmax)(ls_device *device, const ls_sampling *op) {
    (void)device;
    for (int index = 0; index < op->sample_count; index++)
        ls_choose_token(op, index);
    for (int index = 0; op->has_drafts && index < op->sample_count; index++)
        ls_accept_span(op, index);
}

/* Lists the shard's `top_count` highest raw logits for one sample, in descending order, by an
 * insertion sort of the logits that beat the list's last. */
static void list_top_logits(const void *context, int index) {
    const ls_sampling *op = context;
    if (!op->samples[index].wants_top_logits || op->samples[index].slot == LS_PADDING ||
        op->top_count == 0)
        return;
    ls_top_logit *list = op->top_logits + index * op->top_count;
    int last = op->top_count - 1;
    for (int place = 0; place <= last; place++)
        list[place] = (ls_top_logit){-INFINITY, LS_NO_TOKEN};
    for (int local_token = 0; local_token < op->count; local_token += LANES) {
        vec_f32 logits = load_logits(op, index, local_token, -INFINITY);
        if (!any_lane(logits > list[last].logit))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            int place = op->top_count;
            for (; place > 0 && logits[lane] > list[place - 1].logit; place--)
                if (place <= last)
                    list[place] = list[place - 1];
            if (place <= last)
                list[place] = (ls_top_logit){logits[lane], op->first_token + local_token + lane};
        }
    }
}

void ISA(select_top_logits)(ls_device *device, const ls_sampling *op) {
    ls_cpu_parallel_for(device, /* use_threads */ true, op->sample_count, list_top_logits, op);
}
