/* The reference for sampling. A token's score is its logit after logit bias and penalties. A filter
 * (top-k, top-p or min-p) keeps the scores from a threshold up. Rounding makes that a range: scores
 * below `lenient` are certainly rejected, and those from `strict` up certainly kept. */
#include "kernels/selftest/sampling_reference.h"

#include <stdlib.h>

/* Applies the logit bias, and the repetition, presence and frequency penalties. `penalty.seen`
 * counts the times that the token was generated, plus LS_IN_PROMPT if the prompt has it. */
static double penalised_score(const ls_sampling_params *sample, double logit,
                              ls_token_penalty penalty) {
    uint32_t generated = penalty.seen % LS_IN_PROMPT;
    double score = logit + penalty.bias;
    if (penalty.seen)
        score *= score > 0 ? 1.0 / sample->repetition_penalty : sample->repetition_penalty;
    if (generated)
        score -= sample->presence_penalty + (double)sample->frequency_penalty * generated;
    return score;
}

static int descending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a < b) - (a > b);
}

/* Returns top-p's threshold: the last score of the shortest prefix of `sorted` that holds the
 * fraction `share` of the probability. */
static double top_p_threshold(const double *sorted, int count, double temperature, double share) {
    double total = 0, covered = 0;
    for (int i = 0; i < count; i++)
        total += exp((sorted[i] - sorted[0]) / temperature);
    for (int i = 0; i < count - 1; i++) {
        covered += exp((sorted[i] - sorted[0]) / temperature);
        if (covered >= share * total)
            return sorted[i];
    }
    return sorted[count - 1];
}

/* Returns the threshold of top-k followed by top-p. Scores that tie with the k-th are all kept. */
static threshold_range top_k_top_p_threshold(const ls_sampling_params *sample, const double *scores,
                                             int count) {
    if (sample->top_k == 0 && sample->top_p == 1)
        return (threshold_range){-INFINITY, -INFINITY};
    double *sorted = memcpy(host_array(count, sizeof *sorted), scores, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, descending);
    int kept = sample->top_k > 0 ? LS_MIN(sample->top_k, count) : count;
    while (kept < count && sorted[kept] == sorted[kept - 1])
        kept++;
    if (sample->top_p == 1)
        return (threshold_range){sorted[kept - 1], sorted[kept - 1]};
    return (threshold_range){
        top_p_threshold(sorted, kept, sample->temperature, sample->top_p + FP32_SLACK),
        top_p_threshold(sorted, kept, sample->temperature, sample->top_p - FP32_SLACK)};
}

reference_sample make_reference_sample(const ls_sampling_params *sample, const float *logits,
                                       const ls_token_penalty *penalty_state, const bool *allowed,
                                       int vocabulary) {
    reference_sample result = {
        .sample = sample, .logits = logits, .scores = host_array(vocabulary, sizeof(double))};
    for (int i = 0; i < vocabulary; i++)
        result.scores[i] =
            sample->penalised ? penalised_score(sample, logits[i], penalty_state[i]) : logits[i];
    for (int i = 0; allowed && i < vocabulary; i++)
        if (!allowed[i])
            result.scores[i] = -INFINITY;
    result.all_filters = result.top_k_top_p =
        top_k_top_p_threshold(sample, result.scores, vocabulary);
    /* Min-p keeps the scores within -temperature * log(min_p) of the highest, which itself is
     * always kept. */
    if (sample->min_p > 0) {
        double maximum = reference_max_score(&result, 0, vocabulary);
        double min_p_gap = -sample->temperature * log((double)sample->min_p);
        double slack = FP32_SLACK * (fabs(maximum) + min_p_gap);
        result.all_filters.lenient = fmax(result.top_k_top_p.lenient, maximum - min_p_gap - slack);
        result.all_filters.strict =
            fmax(result.top_k_top_p.strict, fmin(maximum - min_p_gap + slack, maximum));
    }
    return result;
}

double reference_perturbed_logit(const reference_sample *reference, int token) {
    const ls_sampling_params *sample = reference->sample;
    if (sample->forced)
        return 0;
    if (sample->temperature == 0)
        return reference->scores[token];
    /* Gumbel noise is minus the logarithm of an exponentially distributed number. */
    double exponential = -log(1 - (double)ls_uniform(sample, token));
    return reference->scores[token] / sample->temperature - log(exponential);
}

int reference_winner(const reference_sample *reference, int first, int end) {
    int best = LS_NO_TOKEN;
    double best_perturbed_logit = -INFINITY;
    for (int i = first; i < end; i++) {
        if (reference->scores[i] < reference->all_filters.strict)
            continue;
        double perturbed_logit = reference_perturbed_logit(reference, i);
        if (perturbed_logit > best_perturbed_logit) {
            best = i;
            best_perturbed_logit = perturbed_logit;
        }
    }
    return best;
}

bool reference_may_win(const reference_sample *reference, int token, int first, int end) {
    int forced = reference->sample->forced_token;
    if (reference->sample->forced)
        return token == (forced >= first && forced < end ? forced : LS_NO_TOKEN);
    /* Another token may win instead of the best if it may be kept and comes within rounding error
     * of that one, or above it. */
    int best = reference_winner(reference, first, end);
    if (token == best)
        return true;
    /* The scores are exact in fp32, so greedy sampling has no near ties to allow for. */
    if (reference->sample->temperature == 0 || token < first || token >= end)
        return false;
    double perturbed_logit = reference_perturbed_logit(reference, token);
    double best_perturbed_logit =
        best == LS_NO_TOKEN ? -INFINITY : reference_perturbed_logit(reference, best);
    return isfinite(perturbed_logit) &&
           reference->scores[token] >= reference->all_filters.lenient &&
           perturbed_logit >= best_perturbed_logit - FP32_SLACK * (fabs(perturbed_logit) + 1);
}

static int compare_top_logits(const void *left, const void *right) {
    const ls_top_logit *a = left, *b = right;
    if (a->logit == b->logit)
        return a->token - b->token;
    return a->logit > b->logit ? -1 : 1;
}

const ls_top_logit *reference_top_logits(const float *logits, int first, int end, int top_count) {
    int count = end - first;
    ls_top_logit *list = host_array(count + top_count, sizeof *list);
    for (int i = 0; i < count + top_count; i++)
        list[i] = i < count ? (ls_top_logit){logits[first + i], first + i}
                            : (ls_top_logit){-INFINITY, LS_NO_TOKEN};
    qsort(list, count, sizeof *list, compare_top_logits);
    return list;
}

double reference_max_score(const reference_sample *reference, int first, int end) {
    double maximum = -INFINITY;
    for (int i = first; i < end; i++)
        maximum = fmax(maximum, reference->scores[i]);
    return maximum;
}

double reference_log_sum_exp(const float *logits, int count) {
    double maximum = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++)
        maximum = fmax(maximum, logits[i]);
    for (int i = 0; i < count; i++)
        sum += exp(logits[i] - maximum);
    return maximum + log(sum);
}
