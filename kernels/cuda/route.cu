/* The MoE router: selects each token's top-k experts from its router logits.
 *
 * Layout: one block per token and one thread per expert. Each thread counts the experts that
 * outscore its own. That ranks all the experts at once, and makes the selected ones distinct
 * whatever the logits.
 *
 * An expert's score is the sigmoid or softmax of its logit, and becomes its routing weight. Its
 * selection score adds the router's bias, and decides only which experts are selected. With groups
 * of experts, as in DeepSeek, only the best `kept_groups` groups are eligible.
 *
 * The block also applies the gate of its token's shared expert, which thus needs no launch.
 *
 * Limited by: the latency of a few barriers, and of one pass over the scores in shared memory. */
#include <float.h>

#include "kernels/cuda/norms.cuh"

struct route_memory {
    char reduction[REDUCTION_BYTES];
    float selection_scores[LS_MAX_EXPERTS], group_selection_scores[WARP];
};

/* Maps NaN and minus infinity to the lowest finite float, so that every eligible expert outranks
 * an excluded one, whose score is minus infinity. */
LS_DEVICE float as_selection_score(float value) {
    return fmaxf(value, -FLT_MAX);
}

/* How many of the scores beat score number `index`. The lower index wins a tie. */
LS_DEVICE int rank_among(const float *selection_scores, int count, int index) {
    float selection_score = selection_scores[index];
    int rank = 0;
#pragma unroll 8
    for (int i = 0; i < count; i++)
        rank += i < index ? selection_scores[i] >= selection_score
                          : selection_scores[i] > selection_score;
    return rank;
}

/* The score of a group of experts: its best score, or with a sigmoid router the sum of its two
 * best. */
LS_DEVICE float group_selection_score(const ls_route &op, const float *selection_scores, int size) {
    float first = -FLT_MAX, second = -FLT_MAX;
    for (int i = 0; i < size; i++) {
        second = fmaxf(second, fminf(first, selection_scores[i]));
        first = fmaxf(first, selection_scores[i]);
    }
    return op.sigmoid && size > 1 ? as_selection_score(first + second) : first;
}

/* The sigmoid of this thread's logit, or its softmax over the block's logits. */
LS_DEVICE float score_of(const ls_route &op, float logit) {
    if (op.sigmoid)
        return 1 / (1 + expf(-logit));
    float max_score = reduce_block(logit, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
    float weight = expf(logit - max_score);
    return weight / sum_block(weight);
}

LS_DEVICE void gate_shared_expert(const ls_route &op, size_t token) {
    for (int column = 4 * threadIdx.x; column < op.shared_columns; column += 4 * blockDim.x) {
        float gate = op.logits[token * op.stride + op.experts];
        apply_sigmoid_gates(op.shared_activations + token * op.shared_columns + column,
                            {gate, gate, gate, gate});
    }
}

static __global__ void __launch_bounds__(LS_MAX_EXPERTS) route(ls_route op) {
    launch_dependents_and_wait();
    route_memory *shared = (route_memory *)shared_memory();
    int expert = threadIdx.x;
    size_t token = blockIdx.x;
    bool exists = expert < op.experts;
    float bias = exists && op.bias ? op.bias[expert] : 0;
    float own_scale = exists && op.expert_scales ? op.expert_scales[expert] : 1;
    float score = score_of(op, exists ? op.logits[token * op.stride + expert] : -INFINITY);
    shared->selection_scores[expert] = exists ? as_selection_score(score + bias) : -INFINITY;
    __syncthreads();
    if (op.groups > 1) {
        int size = op.experts / op.groups;
        if (expert < op.groups)
            shared->group_selection_scores[expert] =
                group_selection_score(op, shared->selection_scores + expert * size, size);
        __syncthreads();
        if (exists &&
            rank_among(shared->group_selection_scores, op.groups, expert / size) >= op.kept_groups)
            shared->selection_scores[expert] = -INFINITY;
        __syncthreads();
    }
    int rank = rank_among(shared->selection_scores, op.experts, expert);
    bool routed = exists && rank < op.top_k;
    float total = op.normalised ? sum_block(routed ? score : 0) + 1e-20F : 1;
    if (routed)
        op.output[token * op.top_k + rank] = {expert, score / total * op.scale * own_scale};
    gate_shared_expert(op, token);
}

void ls_cuda_route(ls_device *device, const ls_route *op) {
    if (op->tokens > 0)
        launch(ls_cuda_of(device),
               {op->tokens, LS_ROUND_UP(op->experts, WARP), sizeof(route_memory)}, route, *op);
}
