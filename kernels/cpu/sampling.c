/* The sampling operations. A thread takes whole draws. It looks at LANES tokens at a time, and at
 * single ones only where a vector test says that one of them may count. */
#include "kernels/cpu/set.h"

typedef struct {
    const ls_sampling *op;
    int pass;
} sampling_job;

/* Past the shard's end the lanes hold `padding`. */
VECTOR_INLINE floats load_logits(const ls_sampling *op, int sample, int token, float padding) {
    const float *logits = op->logits + (size_t)sample * op->stride + token;
    if (token + LANES <= op->count)
        return load(logits);
    float tail[LANES];
    for (int lane = 0; lane < LANES; lane++)
        tail[lane] = token + lane < op->count ? logits[lane] : padding;
    return load(tail);
}

VECTOR_INLINE floats load_scores(const ls_sampling *op, int index, int token) {
    const ls_sampling_params *sample = &op->samples[index];
    floats logits = load_logits(op, index, token, -INFINITY);
    if (!sample->penalised)
        return logits;
    const ls_token_penalty *penalty_state =
        op->penalty_state + (size_t)sample->slot * op->stride + token;
    int lanes = LS_MIN(LANES, op->count - token);
    if (lanes == LANES &&
        !any((((const masks *)penalty_state)[0] | ((const masks *)penalty_state)[1]) != 0))
        return logits;
    float scores[LANES];
    store(scores, logits);
    for (int lane = 0; lane < lanes; lane++)
        scores[lane] = ls_penalised_score(sample, scores[lane], penalty_state[lane]);
    return load(scores);
}

/* ls_order */
VECTOR_INLINE words orders(floats scores) {
    masks bits = (masks)(scores + 0.0F);
    return (words)bits ^ ((words)(bits >> 31) | 0x80000000U);
}

/* ls_weight */
VECTOR_INLINE floats weigh(const ls_sampling_params *sample, int pass, floats scores, float peak) {
    if (pass < LS_FILTER_PASSES)
        return splat(1);
    floats lag = (scores - peak) / sample->temperature * LOG2_E;
    return choose(lag <= 0, power_of_two(lag) * 0x1p40F, splat(0));
}

static void peak_sample(const void *context, int index) {
    const ls_sampling *op = context;
    floats peaks = splat(-INFINITY);
    int count = ls_has_filter(&op->samples[index]) ? op->count : 0;
    for (int token = 0; token < count; token += LANES)
        peaks = larger(load_scores(op, index, token), peaks);
    op->peaks[index] = lane_max(peaks);
    op->searches[index] = (ls_search){0};
    memset(op->histograms + index * LS_BINS, 0, LS_BINS * sizeof *op->histograms);
}

void SET(local_max)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->sample_count, peak_sample, op);
}

static void tally_sample(const void *context, int index) {
    const ls_sampling *op = ((const sampling_job *)context)->op;
    int pass = ((const sampling_job *)context)->pass;
    const ls_sampling_params *sample = &op->samples[index];
    if (!ls_takes_pass(sample, pass))
        return;
    ls_search search = op->searches[index];
    uint64_t *histogram = op->histograms + index * LS_BINS;
    float peak = op->peaks[index];
    uint32_t lowest = LS_MAX(search.min_key, search.prefix);
    uint32_t highest = search.prefix | 0xffffffffU >> (24 - ls_pass_shift(pass));
    if (pass >= LS_FILTER_PASSES) /* e^-28 is less than a unit of ls_weight */
        lowest = LS_MAX(lowest, ls_order(peak - 28 * sample->temperature) - 1);
    for (int token = 0; token < op->count; token += LANES) {
        floats scores = load_scores(op, index, token);
        words order = orders(scores);
        masks inside = (order >= lowest) & (order <= highest);
        if (!any(inside))
            continue;
        /* The other lanes add nothing, which is faster than a branch that cannot be foreseen. */
        inside &= lane_numbers() < op->count - token;
        floats weights = choose(inside, weigh(sample, pass, scores, peak), splat(0));
        words bins = order >> ls_pass_shift(pass) & (LS_BINS - 1);
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            histogram[bins[lane]] += (int64_t)weights[lane];
    }
}

void SET(histogram)(ls_device *device, const ls_sampling *op, int pass) {
    ls_cpu_share(device, true, op->sample_count, tally_sample, &(sampling_job){op, pass});
}

void SET(refine_threshold)(ls_device *device, const ls_sampling *op, int pass) {
    (void)device;
    for (int index = 0; index < op->sample_count; index++) {
        if (!ls_takes_pass(&op->samples[index], pass))
            continue;
        ls_search *search = &op->searches[index];
        uint64_t *histogram = op->histograms + index * LS_BINS;
        if (pass % LS_FILTER_PASSES == 0) {
            uint64_t total = 0;
            for (int bin = 0; bin < LS_BINS; bin++)
                total += histogram[bin];
            search->wanted = ls_wanted(&op->samples[index], pass, total);
        }
        int bin = LS_BINS - 1;
        uint64_t above = 0;
        for (; bin > 0 && above + histogram[bin] < search->wanted; bin--)
            above += histogram[bin];
        ls_descend(search, pass, bin, above);
        memset(histogram, 0, LS_BINS * sizeof *histogram);
    }
}

static void survey_logits(const ls_sampling *op, int index, ls_shard_candidate *candidate) {
    floats zeros = {0}; /* a NaN or an infinity times zero is NaN */
    for (int token = 0; token < op->count; token += LANES)
        zeros += load_logits(op, index, token, 0) * 0;
    candidate->broken = isnan(lane_sum(zeros)) != 0;
    if (!op->samples[index].logprob)
        return;
    floats peaks = splat(-INFINITY), sums = {0};
    for (int token = 0; token < op->count; token += LANES)
        peaks = larger(load_logits(op, index, token, -INFINITY), peaks);
    float peak = lane_max(peaks);
    for (int token = 0; token < op->count; token += LANES)
        sums += power_of_two((load_logits(op, index, token, -INFINITY) - peak) * LOG2_E);
    candidate->logit_peak = peak;
    candidate->logit_sum = lane_sum(sums);
}

/* The lanes whose merit may exceed `best`, with a margin for rounding. */
VECTOR_INLINE masks contenders(const ls_sampling_params *sample, floats scores, int token,
                               float best) {
    if (sample->temperature == 0 || isinf(best))
        return scores > best;
    floats lead = scores / sample->temperature - best + (0.01F + 1e-6F * fabsf(best));
    float uniforms[LANES];
    for (int lane = 0; lane < LANES; lane++)
        uniforms[lane] = ls_uniform(sample, token + lane);
    return (lead >= 0) | (load(uniforms) <= power_of_two(lead * LOG2_E));
}

static ls_shard_candidate find_candidate(const ls_sampling *op, int index) {
    const ls_sampling_params *sample = &op->samples[index];
    ls_shard_candidate best = {
        .perturbed_logit = -INFINITY, .token = LS_NO_TOKEN, .logit_peak = -INFINITY};
    if (sample->slot == LS_PADDING)
        return best;
    uint32_t floor =
        ls_has_filter(sample) ? ls_floor(sample, &op->searches[index], op->peaks[index]) : 0;
    for (int local = 0; local < op->count; local += LANES) {
        int token = op->first_token + local;
        floats scores = load_scores(op, index, local);
        masks open = orders(scores) >= floor;
        if (!any(open) || !any(open &= contenders(sample, scores, token, best.perturbed_logit)))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            float perturbed_logit =
                open[lane] ? ls_perturbed_logit(sample, scores[lane], token + lane) : -INFINITY;
            if (perturbed_logit > best.perturbed_logit) {
                best.perturbed_logit = perturbed_logit;
                best.token = token + lane;
                best.logit = op->logits[(size_t)index * op->stride + local + lane];
            }
        }
    }
    survey_logits(op, index, &best);
    return ls_apply_forced_token(op, index, best);
}

static void local_argmax_sample(const void *context, int index) {
    const ls_sampling *op = context;
    op->candidates[index] = find_candidate(op, index);
}

void SET(local_argmax)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->sample_count, local_argmax_sample, op);
}

void SET(global_argmax)(ls_device *device, const ls_sampling *op) {
    (void)device;
    for (int index = 0; index < op->sample_count; index++)
        ls_global_argmax(op, index);
}

static void list_sample(const void *context, int index) {
    const ls_sampling *op = context;
    if (!op->samples[index].wants_top_logits || op->samples[index].slot == LS_PADDING ||
        op->top_count == 0)
        return;
    ls_top_logit *list = op->top_logits + index * op->top_count;
    int last = op->top_count - 1;
    for (int place = 0; place <= last; place++)
        list[place] = (ls_top_logit){-INFINITY, LS_NO_TOKEN};
    for (int local = 0; local < op->count; local += LANES) {
        floats logits = load_logits(op, index, local, -INFINITY);
        if (!any(logits > list[last].logit))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            int place = op->top_count;
            for (; place > 0 && logits[lane] > list[place - 1].logit; place--)
                if (place <= last)
                    list[place] = list[place - 1];
            if (place <= last)
                list[place] = (ls_top_logit){logits[lane], op->first_token + local + lane};
        }
    }
}

void SET(select_top_logits)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->sample_count, list_sample, op);
}
