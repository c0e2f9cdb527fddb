#include "kernels/selftest/sampling_reference.h"

#include <stdlib.h>

static double penalized(const ls_draw *draw, double logit, ls_mark mark) {
    uint32_t generated = mark.seen % LS_IN_PROMPT;
    double score = logit + mark.bias;
    if (mark.seen)
        score *= score > 0 ? 1.0 / draw->repetition_penalty : draw->repetition_penalty;
    if (generated)
        score -= draw->presence_penalty + (double)draw->frequency_penalty * generated;
    return score;
}

static int descending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a < b) - (a > b);
}

/* The last score of the shortest head of `sorted` that holds `share` of its probability. */
static double nucleus_floor(const double *sorted, int count, double temperature, double share) {
    double total = 0, held = 0;
    for (int i = 0; i < count; i++)
        total += exp((sorted[i] - sorted[0]) / temperature);
    for (int i = 0; i < count - 1; i++) {
        held += exp((sorted[i] - sorted[0]) / temperature);
        if (held >= share * total)
            return sorted[i];
    }
    return sorted[count - 1];
}

static cut search(const ls_draw *draw, const double *scores, int count) {
    if (draw->top_k == 0 && draw->top_p == 1)
        return (cut){-INFINITY, -INFINITY};
    double *sorted = memcpy(host_array(count, sizeof *sorted), scores, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, descending);
    int kept = draw->top_k > 0 ? LS_MIN(draw->top_k, count) : count;
    while (kept < count && sorted[kept] == sorted[kept - 1])
        kept++;
    if (draw->top_p == 1)
        return (cut){sorted[kept - 1], sorted[kept - 1]};
    return (cut){nucleus_floor(sorted, kept, draw->temperature, draw->top_p + FP32_SLACK),
                 nucleus_floor(sorted, kept, draw->temperature, draw->top_p - FP32_SLACK)};
}

reference_draw reference_filter(const ls_draw *draw, const float *logits, const ls_mark *marks,
                                int vocabulary) {
    reference_draw result = {
        .draw = draw, .logits = logits, .scores = host_array(vocabulary, sizeof(double))};
    for (int i = 0; i < vocabulary; i++)
        result.scores[i] = draw->marked ? penalized(draw, logits[i], marks[i]) : logits[i];
    result.filtered = result.searched = search(draw, result.scores, vocabulary);
    if (draw->min_p > 0) {
        double peak = reference_peak(&result, 0, vocabulary);
        double drop = -draw->temperature * log((double)draw->min_p);
        double slack = FP32_SLACK * (fabs(peak) + drop);
        result.filtered.lenient = fmax(result.searched.lenient, peak - drop - slack);
        result.filtered.strict = fmax(result.searched.strict, fmin(peak - drop + slack, peak));
    }
    return result;
}

double reference_merit(const reference_draw *reference, int token) {
    const ls_draw *draw = reference->draw;
    if (draw->forced)
        return 0;
    if (draw->temperature == 0)
        return reference->scores[token];
    double exponential = -log(1 - (double)ls_uniform(draw, token));
    return reference->scores[token] / draw->temperature - log(exponential);
}

bool reference_may_win(const reference_draw *reference, int token, int first, int end) {
    int forced = reference->draw->forced_token;
    if (reference->draw->forced)
        return token == (forced >= first && forced < end ? forced : LS_NO_TOKEN);
    int best = LS_NO_TOKEN;
    double best_merit = -INFINITY;
    for (int i = first; i < end; i++) {
        if (reference->scores[i] < reference->filtered.strict)
            continue;
        double merit = reference_merit(reference, i);
        if (merit > best_merit) {
            best = i;
            best_merit = merit;
        }
    }
    if (token == best)
        return true;
    /* Scores are exact in fp32, so a greedy draw has no near ties. */
    if (reference->draw->temperature == 0 || token < first || token >= end)
        return false;
    double merit = reference_merit(reference, token);
    return reference->scores[token] >= reference->filtered.lenient &&
           merit >= best_merit - FP32_SLACK * (fabs(merit) + 1);
}

static int listed_earlier(const void *left, const void *right) {
    const ls_listed *a = left, *b = right;
    return a->logit == b->logit ? a->token - b->token : a->logit > b->logit ? -1 : 1;
}

const ls_listed *reference_shortlist(const float *logits, int first, int end, int listed) {
    int count = end - first;
    ls_listed *list = host_array(count + listed, sizeof *list);
    for (int i = 0; i < count + listed; i++)
        list[i] = i < count ? (ls_listed){logits[first + i], first + i}
                            : (ls_listed){-INFINITY, LS_NO_TOKEN};
    qsort(list, count, sizeof *list, listed_earlier);
    return list;
}

double reference_peak(const reference_draw *reference, int first, int end) {
    double peak = -INFINITY;
    for (int i = first; i < end; i++)
        peak = fmax(peak, reference->scores[i]);
    return peak;
}

double reference_log_sum_exp(const float *logits, int count) {
    double peak = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++)
        peak = fmax(peak, logits[i]);
    for (int i = 0; i < count; i++)
        sum += exp(logits[i] - peak);
    return peak + log(sum);
}
