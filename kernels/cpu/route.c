/* route: a token's experts, from the router's logits. A few hundred numbers a token need no
 * vectors, so all kernel sets share this. */
#include <float.h>
#include <math.h>

#include "kernels/cpu/cpu.h"

enum { MAX_GROUPS = 32 };

/* Merits are at least -FLT_MAX, which leaves two marks below them. */
#define PASSED_OVER (-INFINITY)
#define TAKEN NAN

static float as_selection_score(float value) {
    return value > -FLT_MAX ? value : -FLT_MAX;
}

static int best(const float *selection_scores, int count) {
    int winner = 0;
    while (winner < count - 1 && isnan(selection_scores[winner]))
        winner++;
    float top = selection_scores[winner];
    for (int i = winner + 1; i < count; i++)
        if (selection_scores[i] > top)
            top = selection_scores[winner = i];
    return winner;
}

static void score(const ls_route *op, const float *logits, float *scores) {
    if (op->sigmoid) {
        for (int i = 0; i < op->experts; i++)
            scores[i] = 1 / (1 + expf(-logits[i]));
        return;
    }
    float peak = logits[best(logits, op->experts)], total = 0;
    for (int i = 0; i < op->experts; i++)
        total += scores[i] = expf(logits[i] - peak);
    for (int i = 0; i < op->experts; i++)
        scores[i] /= total;
}

static float group_selection_score(const ls_route *op, const float *selection_scores, int size) {
    float first = -FLT_MAX, second = -FLT_MAX;
    for (int i = 0; i < size; i++) {
        second = LS_MAX(second, LS_MIN(first, selection_scores[i]));
        first = LS_MAX(first, selection_scores[i]);
    }
    return op->sigmoid && size > 1 ? as_selection_score(first + second) : first;
}

static void keep_best_groups(const ls_route *op, float *selection_scores) {
    float groups[MAX_GROUPS] = {0};
    int size = op->experts / op->groups;
    for (int group = 0; group < op->groups; group++)
        groups[group] = group_selection_score(op, selection_scores + group * size, size);
    for (int i = 0; i < op->kept_groups; i++)
        groups[best(groups, op->groups)] = TAKEN;
    for (int group = 0; group < op->groups; group++)
        for (int i = 0; !isnan(groups[group]) && i < size; i++)
            selection_scores[group * size + i] = PASSED_OVER;
}

static void route_token(const void *context, int token) {
    const ls_route *op = context;
    float scores[LS_MAX_EXPERTS] = {0}, selection_scores[LS_MAX_EXPERTS] = {0};
    score(op, op->logits + (size_t)token * op->stride, scores);
    for (int i = 0; i < op->experts; i++)
        selection_scores[i] = as_selection_score(scores[i] + (op->bias ? op->bias[i] : 0));
    if (op->groups > 1)
        keep_best_groups(op, selection_scores);

    ls_routed_expert *top_k = op->output + (size_t)token * op->top_k;
    float total = 0;
    for (int i = 0; i < op->top_k; i++) {
        int expert = best(selection_scores, op->experts);
        selection_scores[expert] = TAKEN;
        top_k[i] = (ls_routed_expert){expert, scores[expert]};
        total += scores[expert];
    }
    for (int i = 0; i < op->top_k; i++)
        top_k[i].weight = top_k[i].weight / (op->normalised ? total + 1e-20F : 1) * op->scale;
}

void ls_cpu_route(ls_device *device, const ls_route *op) {
    ls_cpu_share(device, op->tokens > 2, op->tokens, route_token, op);
}
