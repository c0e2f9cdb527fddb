/* A step's time is the roofline time of its matrices and of its attention, at the share of the peak
 * rates that the kernels reach, plus fixed costs for each layer, plus its collectives. A prefill is
 * as many steps as the token budget makes it. Rows are the tokens of one step. */
#include "engine/plan/timing.h"

#include <math.h>

#include "engine/plan/cost.h"
#include "kernels/cuda/peer_mailbox.h"

/* What tests/benchmarks/calibrate.c prints for the measurements that docs/plan.md describes. */
const ls_calibration ls_h100_calibration = {
    .cache_bandwidth = 0.929,
    .dense_flops = 0.625,
    .expert_flops = 0.184,
    .mla_prefill_flops = 0.135,
    .matrices_s = 9.68e-6,
    .attention_s = 13.1e-6,
    .large_batch_s = 26.9e-6,
    .routing_s = 0.118e-6,
    .mla_s = 24.9e-6,
    .sequence_s = 0.0768e-6,
    .activation_bytes = 19.7,
    .fp8 = {.pass_tokens = 109, .growth = 0.172, .most_tokens = 482},
};

/* No whole model has been timed in 4 bits. This follows the times of the 4-bit linear kernels on
 * their own, for 1 to 256 tokens on an H100. */
static const ls_widening_cost four_bit_widening = {
    .pass_tokens = 16, .growth = 0.32, .most_tokens = 48};

/* These were measured directly on an H100: the shares of its peak rates that reading weights,
 * prefill attention and the MLA decode kernel reach, and the time from one step to the next. */
static const double weight_bandwidth = 0.95, attention_flops = 0.29, mla_decode_flops = 0.57,
                    host_s = 20e-6;

enum {
    LARGE_BATCH_ROWS = 16,
    PASS_ROWS = 32,
    /* For each element of a token, an expert reads bf16, and writes fp32 that is read again. */
    EXPERT_ACTIVATION_BYTES = 10,
};

typedef struct {
    const ls_config *config;
    const ls_calibration *calibration;
    const ls_rank_summary *rank; /* the busiest */
    int ranks;
    ls_weight_format dense_format, expert_format;
    ls_work peak;
    double rows;
} step_inputs;

/* The roofline with a rounded corner, since kernels overlap reading and computing only in part. */
static double overlapped_s(double memory_s, double computing_s) {
    return cbrt(pow(memory_s, 3) + pow(computing_s, 3));
}

static double reading_s(const step_inputs *step, double bytes) {
    return bytes / (step->peak.bytes * weight_bandwidth);
}

/* The time that widening adds to a product of `rows` tokens, which takes `token_flops` for each. */
static double widening_s(const step_inputs *step, ls_weight_format format, double token_flops,
                         double rows) {
    int bits = ls_traits_of(format).element_bits;
    if (bits > 8)
        return 0;
    ls_widening_cost cost = bits == 8 ? step->calibration->fp8 : four_bit_widening;
    double pass_tokens = cost.pass_tokens * pow(fmin(rows, PASS_ROWS), cost.growth);
    double tokens = fmin(ceil(rows / PASS_ROWS) * pass_tokens, cost.most_tokens);
    return tokens * token_flops / (step->peak.flops * step->calibration->dense_flops);
}

static int count_expert_layers(const ls_config *config) {
    int count = 0;
    for (int layer = 0; layer < config->layers; layer++)
        count += config->layer[layer].has_experts;
    return count;
}

/* The FLOPs of one token's experts. An expert has three matrices, and each rank a slice of them. */
static double expert_token_flops(const step_inputs *step) {
    const ls_config *config = step->config;
    return 2.0 * 3 * config->hidden * config->experts.width / step->ranks * config->experts.top_k *
           count_expert_layers(config);
}

static double experts_s(const step_inputs *step) {
    const ls_config *config = step->config;
    const ls_calibration *fit = step->calibration;
    int layers = count_expert_layers(config), top_k = config->experts.top_k;
    if (layers == 0)
        return 0;
    double share_read = ls_share_of_experts_read(config, step->rows);
    double experts_read = share_read * config->experts.count, flops = expert_token_flops(step);
    double computing_s = step->rows * flops / (step->peak.flops * fit->expert_flops) +
                         widening_s(step, step->expert_format, flops / top_k * experts_read,
                                    step->rows * top_k / experts_read);
    double moved_bytes = step->rows * config->hidden * layers * top_k * EXPERT_ACTIVATION_BYTES;
    return overlapped_s(reading_s(step, share_read * (double)step->rank->expert_bytes),
                        computing_s) +
           reading_s(step, moved_bytes) + layers * config->experts.count * fit->routing_s;
}

/* The time of the other matrices, with the norms and activations between them. `samples` rows go
 * through the LM head. */
static double dense_s(const step_inputs *step, double samples) {
    const ls_config *config = step->config;
    const ls_calibration *fit = step->calibration;
    double token_flops = fmax(step->rank->token_flops - expert_token_flops(step), 0);
    double flops = step->rows * token_flops + samples * step->rank->draw_flops;
    double computing_s = flops / (step->peak.flops * fit->dense_flops) +
                         widening_s(step, step->dense_format, token_flops, step->rows);
    double moved_bytes = step->rows * config->hidden * config->layers * fit->activation_bytes;
    double layer_s =
        fit->matrices_s + fit->large_batch_s * fmin((step->rows - 1) / (LARGE_BATCH_ROWS - 1), 1);
    return overlapped_s(reading_s(step, (double)step->rank->streamed_bytes), computing_s) +
           reading_s(step, moved_bytes) + config->layers * layer_s;
}

/* The time of the load's attention, which does `work` in all its `steps` together. */
static double attention_s(const step_inputs *step, ls_load load, ls_work work, double steps) {
    const ls_calibration *fit = step->calibration;
    double layer_s = fit->attention_s, flops_share = attention_flops;
    if (step->config->mla.latent) {
        layer_s += fit->mla_s;
        flops_share = load.prefill ? fit->mla_prefill_flops : mla_decode_flops;
    }
    return step->config->layers * (steps * layer_s + load.sequences * fit->sequence_s) +
           overlapped_s(work.bytes / (step->peak.bytes * fit->cache_bandwidth),
                        work.flops / (step->peak.flops * flops_share));
}

/* The time of decode's collectives of one kind, through peer memory if that is possible and faster.
 * Peer memory sends a flag with every word, which doubles the bytes. */
static double decode_collectives_s(ls_collective_traffic traffic, double max_peer_bytes,
                                   double bytes_per_s, const ls_links *links) {
    double sending_s = traffic.sent_bytes / bytes_per_s;
    double nccl_s = traffic.count * links->latency_s + sending_s;
    if (links->peer_latency_s == 0 || traffic.message_bytes > max_peer_bytes)
        return nccl_s;
    return fmin(traffic.count * links->peer_latency_s + 2 * sending_s, nccl_s);
}

/* The time for which collectives hold up the rank, which computes for `computing_s`. */
static double collectives_s(ls_traffic traffic, const ls_links *links, bool prefill,
                            double computing_s) {
    if (!prefill)
        return decode_collectives_s(traffic.sums, LS_MAX_PEER_SUM_BYTES, links->sum_bytes_per_s,
                                    links) +
               decode_collectives_s(traffic.exchanges, LS_MAX_PEER_MESSAGE_BYTES,
                                    links->exchange_bytes_per_s, links);
    /* Overlap is taken to hide half of the sums' time, as far as there is computing to hide it. */
    double sums_s =
        traffic.sums.count * links->latency_s + traffic.sums.sent_bytes / links->sum_bytes_per_s;
    double hidden_s = traffic.sums.is_overlapped ? fmin(sums_s / 2, computing_s) : 0;
    return sums_s - hidden_s + traffic.exchanges.count * links->latency_s +
           traffic.exchanges.sent_bytes / links->exchange_bytes_per_s;
}

ls_timing ls_estimate_time(const ls_plan_inputs *inputs, const ls_plan *plan,
                           const ls_calibration *calibration, const ls_hardware *hardware,
                           ls_load load) {
    int busiest = ls_busiest_rank(plan, inputs->ranks);
    double steps = ls_count_steps(plan, load);
    step_inputs step = {.config = inputs->config,
                        .calibration = calibration,
                        .rank = &plan->ranks[busiest],
                        .ranks = inputs->ranks,
                        .dense_format = plan->dense_format,
                        .expert_format = plan->weight_format,
                        .peak = hardware->peak_rates,
                        .rows = ls_count_rows(load) / steps};
    ls_timing time = {0};
    double *phase_s = time.phase_s;
    phase_s[LS_MATRICES] = steps * (dense_s(&step, load.sequences / steps) + experts_s(&step));
    phase_s[LS_ATTENTION] =
        attention_s(&step, load, ls_step_cost(inputs, plan, busiest, load).attention, steps);
    phase_s[LS_COLLECTIVES] =
        collectives_s(ls_step_traffic(inputs, plan, busiest, load), &hardware->links, load.prefill,
                      phase_s[LS_MATRICES] + phase_s[LS_ATTENTION]);
    /* Greedy sampling reads the rank's logits twice. */
    double logit_bytes = (double)sizeof(float) * inputs->config->vocabulary / inputs->ranks;
    phase_s[LS_SAMPLING] = load.sequences * 2 * logit_bytes / step.peak.bytes;
    phase_s[LS_HOST] = steps * host_s;
    for (int phase = 0; phase < LS_PHASES; phase++)
        time.total_s += phase_s[phase];
    return time;
}
