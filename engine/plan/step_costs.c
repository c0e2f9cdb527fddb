/* Only ratios of costs matter, so one set of rates serves all GPUs. Where the rates are uncertain,
 * they overstate what a row costs, so that drafts are more often missed than wasted. */
#include "engine/plan/step_costs.h"

#include <math.h>

#include "engine/plan/cost.h"
#include "engine/plan/timing.h"

/* An H100's bandwidth and links, with half of its FLOP/s, which is the ratio of an A100. */
static const ls_hardware typical_gpu = {.peak_rates = {.bytes = 3350e9, .flops = 495e12},
                                        .links = {.latency_s = 16.7e-6,
                                                  .peer_latency_s = 3.6e-6,
                                                  .sum_bytes_per_s = 450e9,
                                                  .exchange_bytes_per_s = 450e9}};
/* After a step with drafts, the GPU is idle until the host has committed it and launched the next.
 * This time is assumed, not measured. Such a step also lacks the kernels that are fused for one
 * row, which save the second time in each layer. */
static const double gpu_idle_s = 150e-6, gpu_unfused_layer_s = 5e-6;
/* On the CPU, the first few rows add more than the roofline says: this fraction of a step. */
static const double cpu_drafting_share = 0.08;
/* The shares of the peak rates that decode attention reaches. */
static const ls_work gpu_attention_share = {.bytes = 0.9, .flops = 0.3},
                     cpu_attention_share = {.bytes = 1, .flops = 0.5};

/* Sets the costs of attention, which runs at `rates`. All layers see a context's first token, and
 * only those with full attention see more tokens than the sliding window has. */
static void set_attention_costs(const ls_plan_inputs *inputs, const ls_plan *plan, int rank,
                                ls_work rates, ls_step_costs *costs) {
    int window = inputs->config->window;
    const int contexts[3] = {1, window + 1, window + 2};
    ls_work work[3];
    for (int i = 0; i < 3; i++)
        work[i] = ls_step_cost(inputs, plan, rank, (ls_load){.sequences = 1, .tokens = contexts[i]})
                      .attention;
    ls_work full = {work[2].bytes - work[1].bytes, work[2].flops - work[1].flops};
    costs->reading[LS_FULL_ATTENTION] = full.bytes / rates.bytes;
    costs->attending[LS_FULL_ATTENTION] = full.flops / rates.flops;
    costs->reading[LS_SLIDING_WINDOW] = (work[0].bytes - full.bytes) / rates.bytes;
    costs->attending[LS_SLIDING_WINDOW] = (work[0].flops - full.flops) / rates.flops;
}

ls_step_costs ls_estimate_step_costs(const ls_plan_inputs *inputs, const ls_plan *plan,
                                     double cpu_flops_per_byte) {
    int rank = ls_busiest_rank(plan, inputs->ranks);
    /* The unit is a second on a GPU, and the time to read a byte on the CPU. */
    ls_work peak = inputs->on_gpu ? typical_gpu.peak_rates : (ls_work){1, cpu_flops_per_byte};
    ls_step_costs costs = {0};
    for (int rows = 1; rows <= LS_MAX_SPECULATIVE_ROWS; rows++) {
        ls_load load = {.sequences = rows, .tokens = 1};
        ls_work matrices = ls_step_cost(inputs, plan, rank, load).matrices;
        costs.rows[rows] =
            inputs->on_gpu
                ? ls_estimate_time(inputs, plan, &ls_h100_calibration, &typical_gpu, load).total_s
                : hypot(matrices.bytes / peak.bytes, matrices.flops / peak.flops);
    }
    costs.drafting = inputs->on_gpu ? gpu_idle_s + inputs->config->layers * gpu_unfused_layer_s
                                    : cpu_drafting_share * costs.rows[1];
    ls_work share = inputs->on_gpu ? gpu_attention_share : cpu_attention_share;
    set_attention_costs(inputs, plan, rank,
                        (ls_work){peak.bytes * share.bytes, peak.flops * share.flops}, &costs);
    return costs;
}
