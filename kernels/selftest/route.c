/* Checks `route`, the router of a mixture-of-experts layer, with each model family's settings. An
 * expert's score is the softmax or the sigmoid of its logit, and its selection score is that plus
 * its bias. The top-k experts by selection score are chosen from the best `kept_groups` groups of
 * experts. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/harness.h"

enum { MAX_GROUPS = 32 };

typedef enum {
    SCATTERED,
    TIED,       /* a few values, each many times */
    EXTREME,    /* large enough to overflow an exponential */
    VERY_LOW,   /* all equal, and so low that their sigmoids are zero */
    NON_FINITE, /* NaN and infinities */
    LOGIT_KINDS,
} logit_kind;

typedef struct {
    double scores[LS_MAX_EXPERTS];
    bool selected[LS_MAX_EXPERTS];
} token_routing;

/* Marks the `wanted` highest scores in `taken`. Returns false if the outcome is ambiguous: another
 * score is so close to the last one taken, without being equal, that fp32 may order them
 * differently. */
static bool mark_top_scores(bool *taken, const double *selection_scores, int count, int wanted) {
    int last_taken = 0;
    memset(taken, 0, count * sizeof *taken);
    for (int round = 0; round < wanted; round++) {
        last_taken = -1;
        for (int i = 0; i < count; i++)
            if (!taken[i] && (last_taken < 0 || selection_scores[i] > selection_scores[last_taken]))
                last_taken = i;
        taken[last_taken] = true;
    }
    for (int i = 0; i < count; i++)
        if (selection_scores[i] != selection_scores[last_taken] &&
            fabs(selection_scores[i] - selection_scores[last_taken]) < 4 * FP32_SLACK)
            return false;
    return true;
}

/* Returns the highest of a group's selection scores, or the sum of its two highest. */
static double group_selection_score(const double *selection_scores, int size, bool sum_of_two) {
    double best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; i++) {
        second = fmax(second, fmin(best, selection_scores[i]));
        best = fmax(best, selection_scores[i]);
    }
    return sum_of_two ? best + second : best;
}

/* Routes one token, and returns whether the choice of experts is unambiguous. The exponentials need
 * no maximum subtracted, since double precision holds them. */
static bool reference_routing(token_routing *reference, const ls_route *op, const float *logits) {
    double total = 0, selection_scores[LS_MAX_EXPERTS] = {0},
           group_selection_scores[MAX_GROUPS] = {0};
    for (int i = 0; i < op->experts; i++)
        total += exp((double)logits[i]);
    for (int i = 0; i < op->experts; i++) {
        double power = exp((double)logits[i]);
        reference->scores[i] = power / (op->sigmoid ? 1 + power : total);
        selection_scores[i] = reference->scores[i] + (op->bias ? op->bias[i] : 0);
    }
    int size = op->experts / op->groups;
    for (int group = 0; group < op->groups; group++)
        group_selection_scores[group] =
            group_selection_score(selection_scores + group * size, size, op->sigmoid);
    bool kept[MAX_GROUPS] = {0};
    bool unambiguous = mark_top_scores(kept, group_selection_scores, op->groups, op->kept_groups);
    for (int group = 0; group < op->groups; group++)
        for (int i = 0; !kept[group] && i < size; i++)
            selection_scores[group * size + i] = -INFINITY;
    return mark_top_scores(reference->selected, selection_scores, op->experts, op->top_k) &&
           unambiguous;
}

/* TIED gives one of four values. EXTREME gives either -200 or a small logit, which for a softmax is
 * shifted by 300 so that a plain exponential overflows in fp32. */
static float random_logit(const ls_route *op, logit_kind kind) {
    static const float non_finite[] = {NAN, NAN, INFINITY, -INFINITY, 1};
    switch (kind) {
    case TIED:
        return 0.3F + 0.7F * (float)random_between(0, 3);
    case EXTREME:
        return random_between(0, 3) ? random_float(4) + (op->sigmoid ? 0.0F : 300.0F) : -200;
    case VERY_LOW:
        return -200;
    case NON_FINITE:
        return non_finite[random_between(0, LS_COUNT(non_finite) - 1)];
    default:
        return random_float(4);
    }
}

/* Generates a token's logits and their reference routing, and retries until that routing is
 * unambiguous. With VERY_LOW logits the bias alone decides, so retrying cannot help, and a retry
 * uses SCATTERED ones. */
static void generate_logits(float *logits, token_routing *reference, const ls_route *op,
                            logit_kind kind) {
    for (bool unambiguous = false; !unambiguous; kind = kind == VERY_LOW ? SCATTERED : kind) {
        bool all_nan = kind == NON_FINITE && random_between(0, 1);
        for (int i = 0; i < op->experts; i++)
            logits[i] = all_nan ? NAN : random_logit(op, kind);
        unambiguous = kind == NON_FINITE || reference_routing(reference, op, logits);
    }
}

static bool expect_distinct_experts(const ls_route *op, int token, const ls_routed_expert *chosen) {
    bool seen[LS_MAX_EXPERTS] = {0};
    for (int i = 0; i < op->top_k; i++) {
        int expert = chosen[i].expert;
        if (!expect(expert >= 0 && expert < op->experts && !seen[expert],
                    "choice %d of token %d is expert %d, which is out of range or repeated", i,
                    token, expert))
            return false;
        seen[expert] = true;
    }
    return true;
}

/* Checks the experts that the device chose for a token, and their weights, against the reference
 * `reference`. */
static void check_routing(const ls_route *op, int token, const token_routing *reference,
                          const ls_routed_expert *chosen) {
    /* The router adds 1e-20 to the total. `underflow` allows for a score that fp32 loses, which may
     * be divided by as little as that and then scaled. */
    const double underflow = 1e-15;
    double total = 1e-20;
    for (int i = 0; i < op->experts; i++)
        total += reference->selected[i] ? reference->scores[i] : 0;
    for (const ls_routed_expert *routed = chosen; routed < chosen + op->top_k; routed++) {
        double weight =
            reference->scores[routed->expert] / (op->normalised ? total : 1) * op->scale;
        weight *= op->expert_scales ? op->expert_scales[routed->expert] : 1;
        expect(reference->selected[routed->expert],
               "token %d was routed to expert %d, which is not in its top-k", token,
               routed->expert);
        expect_near("weights", token, routed->expert, routed->weight, weight,
                    2 * FP32_SLACK * fabs(weight) + underflow);
    }
}

typedef struct {
    const char *name;
    int tokens, experts, top_k, groups, kept_groups;
    bool sigmoid, biased, normalised;
    float scale; /* 0 for a random one for each expert */
} route_case;

/* Routes tokens that cycle through all kinds of logits. With non-finite logits, the experts only
 * have to be valid and distinct. */
static void check_route(const route_case *c) {
    begin_case("route as %s: %d tokens", c->name, c->tokens);
    set_up_workspace((ls_limits){.rows = c->tokens, .top_k = c->top_k, .experts = c->experts});
    ls_route host = {
        /* Odd token counts get extra padding, so that both kinds of stride are tested. */
        .stride = LS_ROUND_UP(c->experts, LS_TILE) + c->tokens % 2 * LS_TILE,
        .tokens = c->tokens,
        .experts = c->experts,
        .top_k = c->top_k,
        .sigmoid = c->sigmoid,
        .normalised = c->normalised,
        .groups = c->groups,
        .kept_groups = c->kept_groups,
        .scale = c->scale == 0 ? 1 : c->scale,
        .expert_scales = c->scale == 0 ? random_floats(c->experts, 2) : NULL,
    };
    if (c->biased) {
        float *bias = random_floats(c->experts, 0.3);
        for (int i = 0; i < c->experts; i++)
            bias[i] -= 1; /* negative scores must still beat the excluded groups' experts */
        host.bias = bias;
    }
    size_t count = (size_t)c->tokens * host.stride, outputs = (size_t)c->tokens * c->top_k;
    float *logits = host_array(count, sizeof *logits);
    for (size_t i = 0; i < count; i++)
        logits[i] = 1e30F; /* padding past the experts, which would win if it were read */
    token_routing *routings = host_array(c->tokens, sizeof *routings);
    for (int token = 0; token < c->tokens; token++)
        generate_logits(logits + token * host.stride, &routings[token], &host, token % LOGIT_KINDS);

    ls_route op = host;
    op.logits = uploaded(logits, count, sizeof *logits);
    op.bias = uploaded_if_any(host.bias, c->experts, sizeof(float));
    op.expert_scales = uploaded_if_any(host.expert_scales, c->experts, sizeof(float));
    op.output = poisoned_device_array(outputs, sizeof(ls_routed_expert));
    RUN(route, &op);
    const ls_routed_expert *actual = downloaded(op.output, outputs, sizeof *actual);
    for (int token = 0; token < c->tokens; token++, actual += c->top_k)
        if (expect_distinct_experts(&host, token, actual) && token % LOGIT_KINDS != NON_FINITE)
            check_routing(&host, token, &routings[token], actual);
    end_case();
}

void route_selects_top_k_for_each_family(void) {
    static const route_case cases[] = {
        /* Name, tokens, experts, top-k, groups, kept groups, sigmoid, biased, normalised, scale. */
        {"Mixtral", 131, 8, 2, 1, 1, false, false, true, 1},
        {"Qwen3-MoE", 17, 128, 8, 1, 1, false, false, true, 1},
        {"DeepSeek-V2-Lite", 32, 64, 6, 1, 1, false, false, false, 1},
        {"DeepSeek-V2", 20, 160, 6, 8, 3, false, false, false, 16},
        {"DeepSeek-V3", 1, 256, 8, 8, 4, true, true, true, 2.5F},
        {"DeepSeek-V3", 33, 256, 8, 8, 4, true, true, true, 2.5F},
        {"Kimi-K2", 15, 384, 8, 1, 1, true, true, true, 2.827F},
        {"Gemma 4", 12, 128, 8, 1, 1, false, false, true, 0},
        {"sigmoids without a bias", 40, 12, 3, 4, 2, true, false, false, 1.5F},
        {"all of the kept groups", 10, 6, 4, 3, 2, true, true, true, 1},
        {"a biased softmax", 10, 33, 5, 3, 1, false, true, true, 1},
        {"a single expert", 5, 1, 1, 1, 1, false, false, true, 1},
        {"the largest", 10, LS_MAX_EXPERTS, LS_MAX_EXPERTS_PER_TOKEN, MAX_GROUPS, 5, true, false,
         true, 1},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_route(&cases[i]);
}
