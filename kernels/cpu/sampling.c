/* The sampling operations. A thread takes whole draws. It looks at LANES tokens at a time, and at
 * single ones only where a vector test says that one of them may count. */
#include "kernels/cpu/set.h"

typedef struct {
    const ls_sampling *op;
    int pass;
} sampling_job;

/* Past the shard's end the lanes hold `padding`. */
VECTOR_INLINE floats load_logits(const ls_sampling *op, int draw, int token, float padding) {
    const float *logits = op->logits + (size_t)draw * op->stride + token;
    if (token + LANES <= op->count)
        return load(logits);
    float tail[LANES];
    for (int lane = 0; lane < LANES; lane++)
        tail[lane] = token + lane < op->count ? logits[lane] : padding;
    return load(tail);
}

VECTOR_INLINE floats load_scores(const ls_sampling *op, int index, int token) {
    const ls_draw *draw = &op->draws[index];
    floats logits = load_logits(op, index, token, -INFINITY);
    if (!draw->marked)
        return logits;
    const ls_mark *marks = op->marks + (size_t)draw->slot * op->stride + token;
    int lanes = LS_MIN(LANES, op->count - token);
    if (lanes == LANES && !any((((const masks *)marks)[0] | ((const masks *)marks)[1]) != 0))
        return logits;
    float scores[LANES];
    store(scores, logits);
    for (int lane = 0; lane < lanes; lane++)
        scores[lane] = ls_marked_score(draw, scores[lane], marks[lane]);
    return load(scores);
}

/* ls_order */
VECTOR_INLINE words orders(floats scores) {
    masks bits = (masks)(scores + 0.0F);
    return (words)bits ^ ((words)(bits >> 31) | 0x80000000U);
}

/* ls_weight */
VECTOR_INLINE floats weigh(const ls_draw *draw, int pass, floats scores, float peak) {
    if (pass < LS_FILTER_PASSES)
        return splat(1);
    floats lag = (scores - peak) / draw->temperature * LOG2_E;
    return choose(lag <= 0, power_of_two(lag) * 0x1p40F, splat(0));
}

static void peak_draw(const void *context, int index) {
    const ls_sampling *op = context;
    floats peaks = splat(-INFINITY);
    int count = ls_draw_filters(&op->draws[index]) ? op->count : 0;
    for (int token = 0; token < count; token += LANES)
        peaks = larger(load_scores(op, index, token), peaks);
    op->peaks[index] = lane_max(peaks);
    op->searches[index] = (ls_search){0};
    memset(op->histograms + index * LS_BINS, 0, LS_BINS * sizeof *op->histograms);
}

void SET(peak)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->draw_count, peak_draw, op);
}

static void tally_draw(const void *context, int index) {
    const ls_sampling *op = ((const sampling_job *)context)->op;
    int pass = ((const sampling_job *)context)->pass;
    const ls_draw *draw = &op->draws[index];
    if (!ls_draw_takes_pass(draw, pass))
        return;
    ls_search search = op->searches[index];
    uint64_t *histogram = op->histograms + index * LS_BINS;
    float peak = op->peaks[index];
    uint32_t lowest = LS_MAX(search.floor, search.prefix);
    uint32_t highest = search.prefix | 0xffffffffU >> (24 - ls_pass_shift(pass));
    if (pass >= LS_FILTER_PASSES) /* e^-28 is less than a unit of ls_weight */
        lowest = LS_MAX(lowest, ls_order(peak - 28 * draw->temperature) - 1);
    for (int token = 0; token < op->count; token += LANES) {
        floats scores = load_scores(op, index, token);
        words order = orders(scores);
        masks inside = (order >= lowest) & (order <= highest);
        if (!any(inside))
            continue;
        /* The other lanes add nothing, which is faster than a branch that cannot be foreseen. */
        inside &= lane_numbers() < op->count - token;
        floats weights = choose(inside, weigh(draw, pass, scores, peak), splat(0));
        words bins = order >> ls_pass_shift(pass) & (LS_BINS - 1);
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            histogram[bins[lane]] += (int64_t)weights[lane];
    }
}

void SET(tally)(ls_device *device, const ls_sampling *op, int pass) {
    ls_cpu_share(device, true, op->draw_count, tally_draw, &(sampling_job){op, pass});
}

void SET(narrow)(ls_device *device, const ls_sampling *op, int pass) {
    (void)device;
    for (int index = 0; index < op->draw_count; index++) {
        if (!ls_draw_takes_pass(&op->draws[index], pass))
            continue;
        ls_search *search = &op->searches[index];
        uint64_t *histogram = op->histograms + index * LS_BINS;
        if (pass % LS_FILTER_PASSES == 0) {
            uint64_t total = 0;
            for (int bin = 0; bin < LS_BINS; bin++)
                total += histogram[bin];
            search->wanted = ls_wanted(&op->draws[index], pass, total);
        }
        int bin = LS_BINS - 1;
        uint64_t above = 0;
        for (; bin > 0 && above + histogram[bin] < search->wanted; bin--)
            above += histogram[bin];
        ls_descend(search, pass, bin, above);
        memset(histogram, 0, LS_BINS * sizeof *histogram);
    }
}

static void survey_logits(const ls_sampling *op, int index, ls_nominee *nominee) {
    floats zeros = {0}; /* a NaN or an infinity times zero is NaN */
    for (int token = 0; token < op->count; token += LANES)
        zeros += load_logits(op, index, token, 0) * 0;
    nominee->broken = isnan(lane_sum(zeros)) != 0;
    if (!op->draws[index].logprob)
        return;
    floats peaks = splat(-INFINITY), sums = {0};
    for (int token = 0; token < op->count; token += LANES)
        peaks = larger(load_logits(op, index, token, -INFINITY), peaks);
    float peak = lane_max(peaks);
    for (int token = 0; token < op->count; token += LANES)
        sums += power_of_two((load_logits(op, index, token, -INFINITY) - peak) * LOG2_E);
    nominee->logit_peak = peak;
    nominee->logit_sum = lane_sum(sums);
}

/* The lanes whose merit may exceed `best`, with a margin for rounding. */
VECTOR_INLINE masks contenders(const ls_draw *draw, floats scores, int token, float best) {
    if (draw->temperature == 0 || isinf(best))
        return scores > best;
    floats lead = scores / draw->temperature - best + (0.01F + 1e-6F * fabsf(best));
    float uniforms[LANES];
    for (int lane = 0; lane < LANES; lane++)
        uniforms[lane] = ls_uniform(draw, token + lane);
    return (lead >= 0) | (load(uniforms) <= power_of_two(lead * LOG2_E));
}

static ls_nominee find_nominee(const ls_sampling *op, int index) {
    const ls_draw *draw = &op->draws[index];
    ls_nominee best = {.merit = -INFINITY, .token = LS_NO_TOKEN, .logit_peak = -INFINITY};
    if (draw->slot == LS_PADDING)
        return best;
    uint32_t floor =
        ls_draw_filters(draw) ? ls_floor(draw, &op->searches[index], op->peaks[index]) : 0;
    for (int local = 0; local < op->count; local += LANES) {
        int token = op->first_token + local;
        floats scores = load_scores(op, index, local);
        masks open = orders(scores) >= floor;
        if (!any(open) || !any(open &= contenders(draw, scores, token, best.merit)))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            float merit = open[lane] ? ls_merit(draw, scores[lane], token + lane) : -INFINITY;
            if (merit > best.merit) {
                best.merit = merit;
                best.token = token + lane;
                best.logit = op->logits[(size_t)index * op->stride + local + lane];
            }
        }
    }
    survey_logits(op, index, &best);
    return ls_heed_forcing(op, index, best);
}

static void nominate_draw(const void *context, int index) {
    const ls_sampling *op = context;
    op->nominees[index] = find_nominee(op, index);
}

void SET(nominate)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->draw_count, nominate_draw, op);
}

void SET(elect)(ls_device *device, const ls_sampling *op) {
    (void)device;
    for (int index = 0; index < op->draw_count; index++)
        ls_elect_draw(op, index);
}

static void list_draw(const void *context, int index) {
    const ls_sampling *op = context;
    if (!op->draws[index].lists || op->draws[index].slot == LS_PADDING || op->listed == 0)
        return;
    ls_listed *list = op->shortlists + index * op->listed;
    int last = op->listed - 1;
    for (int place = 0; place <= last; place++)
        list[place] = (ls_listed){-INFINITY, LS_NO_TOKEN};
    for (int local = 0; local < op->count; local += LANES) {
        floats logits = load_logits(op, index, local, -INFINITY);
        if (!any(logits > list[last].logit))
            continue;
        for (int lane = 0; lane < LANES; lane++) {
            int place = op->listed;
            for (; place > 0 && logits[lane] > list[place - 1].logit; place--)
                if (place <= last)
                    list[place] = list[place - 1];
            if (place <= last)
                list[place] = (ls_listed){logits[lane], op->first_token + local + lane};
        }
    }
}

void SET(shortlist)(ls_device *device, const ls_sampling *op) {
    ls_cpu_share(device, true, op->draw_count, list_draw, op);
}
