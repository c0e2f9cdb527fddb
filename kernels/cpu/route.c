/* The `route` operation, which selects each token's top-k experts from the router's logits. A token
 * has at most a few hundred logits, so this is scalar code that all instruction sets share.
 *
 * An expert's score is the softmax or the sigmoid of its logit, and gives its routing weight.
 * Experts are chosen by their selection score, which adds a bias. As in DeepSeek, they may form
 * groups, of which only the best are eligible. */
#include <float.h>
#include <math.h>

#include "kernels/cpu/cpu.h"

enum { MAX_GROUPS = 32 };

/* Selection scores are clamped to at least -FLT_MAX, which leaves these two values free as
 * markers. */
#define EXCLUDED (-INFINITY) /* an expert whose group was not kept */
#define SELECTED NAN         /* an expert or a group that has been selected already */

/* Clamps to at least -FLT_MAX, which NaN becomes too. */
static float clamp_selection_score(float value) {
    return value > -FLT_MAX ? value : -FLT_MAX;
}

/* Returns the index of the highest value that is not NaN, and the lowest index in a tie. If all
 * are NaN, it returns the last. */
static int argmax(const float *values, int count) {
    int best = 0;
    while (best < count - 1 && isnan(values[best]))
        best++;
    float highest = values[best];
    for (int i = best + 1; i < count; i++)
        if (values[i] > highest) {
            best = i;
            highest = values[i];
        }
    return best;
}

static void compute_scores(const ls_route *op, const float *logits, float *scores) {
    if (op->sigmoid) {
        for (int i = 0; i < op->experts; i++)
            scores[i] = 1 / (1 + expf(-logits[i]));
        return;
    }
    float max_logit = logits[argmax(logits, op->experts)], total = 0;
    for (int i = 0; i < op->experts; i++) {
        scores[i] = expf(logits[i] - max_logit);
        total += scores[i];
    }
    for (int i = 0; i < op->experts; i++)
        scores[i] /= total;
}

/* A group is ranked by its best expert, or with a sigmoid router by the sum of its best two. */
static float group_selection_score(const ls_route *op, const float *selection_scores,
                                   int group_size) {
    float best = -FLT_MAX, second_best = -FLT_MAX;
    for (int i = 0; i < group_size; i++) {
        second_best = LS_MAX(second_best, LS_MIN(best, selection_scores[i]));
        best = LS_MAX(best, selection_scores[i]);
    }
    return op->sigmoid && group_size > 1 ? clamp_selection_score(best + second_best) : best;
}

/* Marks as EXCLUDED the experts of all but the best `kept_groups` groups. SELECTED is NaN, which
 * `argmax` skips. */
static void keep_best_groups(const ls_route *op, float *selection_scores) {
    float group_scores[MAX_GROUPS] = {0};
    int group_size = op->experts / op->groups;
    for (int group = 0; group < op->groups; group++)
        group_scores[group] =
            group_selection_score(op, selection_scores + group * group_size, group_size);
    for (int i = 0; i < op->kept_groups; i++)
        group_scores[argmax(group_scores, op->groups)] = SELECTED;
    for (int group = 0; group < op->groups; group++)
        for (int i = 0; !isnan(group_scores[group]) && i < group_size; i++)
            selection_scores[group * group_size + i] = EXCLUDED;
}

static void gate_shared_expert(const ls_route *op, int token) {
    float gate = 1 / (1 + expf(-op->logits[(size_t)token * op->stride + op->experts]));
    ls_bf16 *activations = op->shared_activations + (size_t)token * op->shared_columns;
    for (int i = 0; i < op->shared_columns; i++)
        activations[i] = ls_to_bf16(ls_from_bf16(activations[i]) * gate);
}

/* Writes one token's top-k experts and their weights to the output. With `normalised`, the weights
 * are divided by their sum, to which 1e-20 is added in case it is zero. */
static void route_token(const void *context, int token) {
    const ls_route *op = context;
    float scores[LS_MAX_EXPERTS] = {0}, selection_scores[LS_MAX_EXPERTS] = {0};
    compute_scores(op, op->logits + (size_t)token * op->stride, scores);
    for (int i = 0; i < op->experts; i++)
        selection_scores[i] = clamp_selection_score(scores[i] + (op->bias ? op->bias[i] : 0));
    if (op->groups > 1)
        keep_best_groups(op, selection_scores);

    ls_routed_expert *top_k = op->output + (size_t)token * op->top_k;
    float total = 0;
    for (int i = 0; i < op->top_k; i++) {
        int expert = argmax(selection_scores, op->experts);
        selection_scores[expert] = SELECTED;
        top_k[i] = (ls_routed_expert){expert, scores[expert]};
        total += scores[expert];
    }
    for (int i = 0; i < op->top_k; i++) {
        top_k[i].weight = top_k[i].weight / (op->normalised ? total + 1e-20F : 1) * op->scale;
        if (op->expert_scales)
            top_k[i].weight *= op->expert_scales[top_k[i].expert];
    }
    if (op->shared_columns > 0)
        gate_shared_expert(op, token);
}

void ls_cpu_route(ls_device *device, const ls_route *op) {
    ls_cpu_parallel_for(device, /* use_threads */ op->tokens > 2, op->tokens, route_token, op);
}
