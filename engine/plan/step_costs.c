/* Only the ratios of costs matter, so an H100 stands for all GPUs, and two cores of an EPYC for all
 * CPUs with the same kernel set. */
#include "engine/plan/step_costs.h"

#include <math.h>

#include "engine/plan/cost.h"

/* What a device reaches in decode steps. */
typedef struct {
    ls_work matrices, attention; /* bytes and FLOPs a second */
    double state_flops_per_s;    /* of the delta rule, which runs in fp32 */
    double sent_bytes_per_s;     /* in collectives */
    double layer_s;              /* of launches and latencies */
    double logit_s;              /* of sampling with top-p, for each logit of a row */
    /* What a step with drafts adds: a time, a time for each layer, and a share of one row's step.
     */
    double drafting_s, drafting_layer_s, drafting_share;
    /* What a model drafter's pass adds to its roofline: a time, and a time for each layer. */
    double drafter_pass_s, drafter_layer_s;
} decode_rates;

/* The matrices' rates follow the times of the linear kernel for 1 to 64 tokens, in bf16 and in 4
 * bits. A step with drafts lacks the kernels that are fused for one row. After it, the GPU is idle
 * until the host has committed it and launched the next; that time, the rates of the links and of
 * the delta rule, and a model drafter's times are assumed.
 */
static const decode_rates gpu_rates = {.matrices = {.bytes = 3e12, .flops = 320e12},
                                       .attention = {.bytes = 2.9e12, .flops = 150e12},
                                       .state_flops_per_s = 40e12,
                                       .sent_bytes_per_s = 100e9,
                                       .layer_s = 15e-6,
                                       .logit_s = 0.03e-9,
                                       .drafting_s = 150e-6,
                                       .drafting_layer_s = 5e-6,
                                       .drafter_pass_s = 30e-6,
                                       .drafter_layer_s = 20e-6};

static decode_rates cpu_rates(double flops_per_byte) {
    const double bytes_per_s = 75e9, attention_share = 0.8, state_share = 0.25;
    ls_work peak = {.bytes = bytes_per_s, .flops = bytes_per_s * flops_per_byte};
    return (decode_rates){.matrices = peak,
                          .attention = {attention_share * peak.bytes, attention_share * peak.flops},
                          .state_flops_per_s = state_share * peak.flops,
                          .sent_bytes_per_s = 10e9,
                          .logit_s = 2e-9,
                          .drafting_share = 0.08,
                          .drafter_layer_s = 10e-6};
}

/* Sets the costs of attention, which runs at `rates`. Every layer with a KV cache sees a context's
 * first token, and only those with full attention see more tokens than the sliding window has. */
static void set_attention_costs(const ls_plan_inputs *inputs, const ls_plan *plan, int rank,
                                ls_work rates, ls_step_costs *costs) {
    int window = inputs->config->window;
    const int contexts[] = {0, 1, window + 1, window + 2};
    ls_work work[LS_COUNT(contexts)];
    for (int i = 0; i < LS_COUNT(contexts); i++)
        work[i] = ls_step_cost(inputs, plan, rank, (ls_load){.sequences = 1, .tokens = contexts[i]})
                      .attention;
    ls_work first = {work[1].bytes - work[0].bytes, work[1].flops - work[0].flops};
    ls_work full = {work[3].bytes - work[2].bytes, work[3].flops - work[2].flops};
    costs->reading[LS_FULL_ATTENTION] = full.bytes / rates.bytes;
    costs->attending[LS_FULL_ATTENTION] = full.flops / rates.flops;
    costs->reading[LS_SLIDING_WINDOW] = (first.bytes - full.bytes) / rates.bytes;
    costs->attending[LS_SLIDING_WINDOW] = (first.flops - full.flops) / rates.flops;
}

/* The roofline has a round corner, because kernels overlap reading and computing only in part. */
static double matrices_s(ls_work work, const decode_rates *rates) {
    return hypot(work.bytes / rates->matrices.bytes, work.flops / rates->matrices.flops);
}

ls_step_costs ls_estimate_step_costs(const ls_plan_inputs *inputs, const ls_plan *plan,
                                     double cpu_flops_per_byte) {
    const ls_config *config = inputs->config;
    int rank = ls_busiest_rank(plan, inputs->ranks);
    decode_rates rates = inputs->on_gpu ? gpu_rates : cpu_rates(cpu_flops_per_byte);
    double sample_s = rates.logit_s * config->vocabulary / inputs->ranks;
    /* Each row runs the delta rule, but a sequence's state is read and written only once. */
    ls_work state = ls_state_work(inputs, plan, rank, (ls_load){.sequences = 1});
    double row_s = sample_s + state.flops / rates.state_flops_per_s;
    ls_drafter_work drafter = plan->drafter;
    ls_step_costs costs = {0};
    for (int rows = 1; rows <= LS_MAX_SPECULATIVE_ROWS; rows++) {
        ls_cost cost = ls_step_cost(inputs, plan, rank, (ls_load){.sequences = rows, .tokens = 1});
        costs.rows[rows] = matrices_s(cost.matrices, &rates) +
                           cost.sent_bytes / rates.sent_bytes_per_s +
                           config->layers * rates.layer_s + rows * row_s;
        costs.drafter_rows[rows] =
            matrices_s((ls_work){drafter.bytes, rows * drafter.token_flops}, &rates) +
            rates.drafter_pass_s + drafter.layers * rates.drafter_layer_s + rows * sample_s;
    }
    costs.state = state.bytes / rates.attention.bytes;
    costs.drafter_attention = drafter.cache_share;
    costs.drafting = rates.drafting_s + config->layers * rates.drafting_layer_s +
                     rates.drafting_share * costs.rows[1];
    set_attention_costs(inputs, plan, rank, rates.attention, &costs);
    return costs;
}
