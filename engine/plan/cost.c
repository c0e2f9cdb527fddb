/* The roofline model of a step on one rank. A load is one decode step for `sequences` that have
 * `tokens` each, or the prefill of as many prompts of that length. Rows are the tokens that the
 * step computes. `cp_size` ranks split the pages of each KV head; it is 1 unless the cache is
 * striped. `mla.latent` is the width of the MLA latent, or 0 without MLA. */
#include "engine/plan/cost.h"

#include <limits.h>
#include <math.h>

#include "engine/model/delta_net.h"
#include "engine/plan/sequence_bytes.h"

double ls_count_rows(ls_load load) {
    return (double)load.sequences * (load.prefill ? load.tokens : 1);
}

double ls_count_steps(const ls_plan *plan, ls_load load) {
    return load.prefill ? ceil(ls_count_rows(load) / plan->limits.rows) : 1;
}

double ls_share_of_experts_read(const ls_config *config, double rows) {
    double miss_chance = 1 - (double)config->experts.top_k / LS_MAX(config->experts.count, 1);
    return 1 - pow(miss_chance, rows);
}

/* Returns the bytes read and the FLOPs of the rank's weight matrices for `rows` tokens, of which
 * `samples` go through the LM head (`draw_flops` each). The `streamed_bytes` are always read, and
 * an expert's weights only if a token is routed to it. */
static ls_work matrix_work(const ls_config *config, const ls_rank_summary *rank, double rows,
                           int samples) {
    return (ls_work){.bytes = (double)rank->streamed_bytes +
                              (double)rank->expert_bytes * ls_share_of_experts_read(config, rows),
                     .flops = rows * rank->token_flops + samples * rank->draw_flops};
}

/* The key width plus the value width that attention multiplies with, in a layer of this class: full
 * or sliding-window attention. MLA decodes on the latents, but prefills on the keys and values that
 * the latents expand to. */
static int key_and_value_width(const ls_config *config, int layer_class, bool prefill) {
    const ls_latent_config *mla = &config->mla;
    int width = config->head_widths[layer_class];
    if (!mla->latent)
        return 2 * width;
    return prefill ? width + mla->value_width : 2 * mla->latent + mla->rotary_width;
}

/* The attention FLOPs of one query head and one sequence, summed over the layers. */
static double head_flops(const ls_config *config, ls_load load) {
    double flops = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        int layer_class = config->layer[layer].kind;
        if (layer_class == LS_LINEAR_ATTENTION)
            continue;
        double keys =
            layer_class == LS_SLIDING_WINDOW ? LS_MIN(load.tokens, config->window) : load.tokens;
        /* In a prefill, causal masking leaves the first queries fewer keys. */
        double query_key_pairs = load.prefill ? keys * (load.tokens - (keys - 1) / 2) : keys;
        flops += 2 * query_key_pairs * key_and_value_width(config, layer_class, load.prefill);
    }
    return flops;
}

/* The bytes that attention reads from the rank's part of the KV cache. A shared prefix is read
 * once, and a cache that several layers share once for each of them. A layer that uses its keys as
 * values still stores both, since they differ in their norms and in RoPE. */
static double rank_attended_bytes(const ls_plan_inputs *inputs, const ls_plan *plan, int rank,
                                  ls_load load) {
    const ls_config *config = inputs->config;
    ls_cache_type type = inputs->settings.kv_type;
    int cp_size = plan->limits.cp_size;
    ls_heads heads =
        ls_heads_of(config, cp_size > 1 ? LS_STRIPE : LS_REPLICATE, inputs->ranks, rank);
    int unshared_tokens = LS_MAX(load.tokens - load.shared_tokens, 0);
    double bytes = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        int kind = config->layer[layer].kind;
        if (kind == LS_LINEAR_ATTENTION)
            continue;
        double first_bytes = (double)ls_kv_head_bytes(config, type, kind, load.tokens);
        double unshared_bytes = (double)ls_kv_head_bytes(config, type, kind, unshared_tokens);
        bytes += (first_bytes + unshared_bytes * (load.sequences - 1)) *
                 ls_kv_heads_for(config, kind, heads.cp_query).count;
    }
    return bytes / cp_size;
}

/* Each step of a sequence reads and writes every head's matrix once. A token decays each element,
 * and uses it in three multiply-adds. */
ls_work ls_state_work(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load) {
    const ls_delta_net_config *net = &inputs->config->delta_net;
    int heads = ls_delta_net_heads_of(inputs->config, inputs->ranks, rank).value.count;
    double elements = (double)net->layers * heads * net->key_width * net->value_width;
    double chunks = load.prefill ? ceil((double)load.tokens / plan->limits.rows) : 1;
    return (ls_work){.bytes = 2 * elements * sizeof(float) * chunks * load.sequences,
                     .flops = 7 * elements * ls_count_rows(load)};
}

/* Returns the width of the input of a layer's attention output projection. */
static int attention_output_width(const ls_config *config, const ls_layer_config *layer) {
    if (layer->kind == LS_LINEAR_ATTENTION)
        return config->delta_net.value_heads * config->delta_net.value_width;
    return config->query_heads *
           (config->mla.latent ? config->mla.value_width : config->head_widths[layer->kind]);
}

/* Whether the layer's experts have a norm of their own, for which their sum is completed apart. */
static bool has_side_experts(const ls_config *config, const ls_layer_config *layer) {
    return layer->has_experts && config->experts.has_own_norms;
}

/* Returns how often a layer sums the residual over the ranks. With sequence parallelism, a
 * reduce-scatter and an all-gather are half a sum each. A parallel residual then has two and one of
 * those, and side experts add one and two, since the router and the experts norm their own inputs.
 */
static double sums_of_layer(const ls_config *config, const ls_layer_config *layer,
                            bool is_sequence_parallel) {
    if (config->parallel_residual)
        return is_sequence_parallel ? 1.5 : 1;
    if (has_side_experts(config, layer))
        return is_sequence_parallel ? 3.5 : 3;
    return 2;
}

/* A step sums over the ranks for the embedding and in each layer, and has one gather for sampling.
 * A sum is an all-reduce of fp32, but in a large prefill step on GPUs a reduce-scatter and an
 * all-gather of bf16, and in a larger one those of each half in turn (sequence_parallel.c). Either
 * way, a rank sends 2 (ranks - 1) / ranks times the vector. */
static ls_collective_traffic sum_traffic(const ls_plan_inputs *inputs, const ls_plan *plan,
                                         ls_load load) {
    const ls_config *config = inputs->config;
    int ranks = inputs->ranks;
    double steps = ls_count_steps(plan, load), step_rows = ls_count_rows(load) / steps;
    double fewest_rows = plan->sequence_parallel_tokens;
    bool sends_bf16 = load.prefill && inputs->on_gpu && step_rows >= fewest_rows;
    bool in_halves = sends_bf16 && step_rows >= 4 * fewest_rows &&
                     step_rows * config->experts.top_k >= fewest_rows * config->experts.count;
    int collectives_per_sum = (sends_bf16 ? 2 : 1) * (in_halves ? 2 : 1);
    double sums = 1;
    for (int layer = 0; layer < config->layers; layer++)
        sums += sums_of_layer(config, &config->layer[layer], sends_bf16);
    double vector_bytes =
        step_rows * config->hidden * (sends_bf16 ? sizeof(ls_bf16) : sizeof(float));
    return (ls_collective_traffic){.count = steps * (sums * collectives_per_sum + 1),
                                   .sent_bytes =
                                       steps * sums * 2 * vector_bytes * (ranks - 1) / ranks,
                                   .message_bytes = vector_bytes,
                                   .is_overlapped = in_halves};
}

/* A deterministic model sums only the embedding. Each sublayer instead gathers the inputs of its
 * last matrices in bf16, and their output in fp32. */
static ls_collective_traffic gather_traffic(const ls_plan_inputs *inputs, const ls_plan *plan,
                                            ls_load load) {
    const ls_config *config = inputs->config;
    double residual_bytes = (double)config->hidden * sizeof(float);
    double count = 2, row_bytes = 2 * residual_bytes; /* the embedding's sum, and sampling */
    for (const ls_layer_config *layer = config->layer; layer < config->layer + config->layers;
         layer++) {
        double input_width = (double)attention_output_width(config, layer) + layer->intermediate +
                             layer->has_experts * config->experts.top_k * config->experts.width;
        int outputs = 2 + has_side_experts(config, layer);
        count += outputs + 1 + (layer->intermediate > 0) + layer->has_experts;
        row_bytes += input_width * sizeof(ls_bf16) + outputs * residual_bytes;
    }
    return (ls_collective_traffic){.count = ls_count_steps(plan, load) * count,
                                   .sent_bytes = ls_count_rows(load) * row_bytes *
                                                 (inputs->ranks - 1) / inputs->ranks,
                                   .message_bytes = ls_count_rows(load) * residual_bytes};
}

/* Adds the fp32 sums that only some models have, deterministic or not: that of the per-layer
 * embeddings, and in each layer with norms across heads, that of the heads' squares. */
static void add_other_sums(const ls_plan_inputs *inputs, const ls_plan *plan, ls_load load,
                           ls_collective_traffic *traffic) {
    const ls_config *config = inputs->config;
    int norms = config->qk_norm_across_heads ? config->layers - config->delta_net.layers : 0;
    double row_elements = (double)config->layers * config->per_layer_embedding_width +
                          (double)norms * ls_head_squares_stride(config);
    traffic->count +=
        ls_count_steps(plan, load) * (norms + (config->per_layer_embedding_width > 0));
    traffic->sent_bytes += ls_count_rows(load) * row_elements * sizeof(float) * 2 *
                           (inputs->ranks - 1) / inputs->ranks;
}

/* The mean width of a query in the layers that have a KV cache. */
static double mean_query_width(const ls_config *config) {
    if (config->mla.latent)
        return config->mla.latent + config->mla.rotary_width;
    double sum = 0;
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer[layer].kind != LS_LINEAR_ATTENTION)
            sum += config->head_widths[config->layer[layer].kind];
    return sum / (config->layers - config->delta_net.layers);
}

/* With a striped cache, the `cp_size` ranks exchange queries and attention outputs in each layer
 * with a KV cache. A prefill instead gathers the cache for each chunk, if that is fewer bytes. */
static ls_collective_traffic exchange_traffic(const ls_plan_inputs *inputs, const ls_plan *plan,
                                              int rank, ls_load load) {
    const ls_config *config = inputs->config;
    int exchanges = 2 * (config->layers - config->delta_net.layers),
        other_ranks = plan->limits.cp_size - 1;
    double query_bytes = ls_count_rows(load) * plan->ranks[rank].query_heads *
                         mean_query_width(config) * sizeof(ls_bf16);
    ls_collective_traffic traffic = {.count = ls_count_steps(plan, load) * exchanges,
                                     .sent_bytes = exchanges * query_bytes * other_ranks};
    if (!load.prefill) {
        traffic.message_bytes = query_bytes * plan->limits.cp_size;
        return traffic;
    }
    /* A prompt's cache grows with each of its chunks, so the average chunk gathers half of it. */
    double chunks = ceil((double)load.tokens / plan->limits.rows);
    double cache_bytes = rank_attended_bytes(inputs, plan, rank, load) * (chunks + 1) / 2;
    traffic.sent_bytes = fmin(traffic.sent_bytes, cache_bytes * other_ranks);
    return traffic;
}

ls_traffic ls_step_traffic(const ls_plan_inputs *inputs, const ls_plan *plan, int rank,
                           ls_load load) {
    ls_traffic traffic = {0};
    if (inputs->ranks > 1) {
        traffic.sums = inputs->settings.determinism == LS_DETERMINISM_ON
                           ? gather_traffic(inputs, plan, load)
                           : sum_traffic(inputs, plan, load);
        add_other_sums(inputs, plan, load, &traffic.sums);
    }
    if (plan->limits.cp_size > 1)
        traffic.exchanges = exchange_traffic(inputs, plan, rank, load);
    return traffic;
}

ls_cost ls_step_cost(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load) {
    const ls_config *config = inputs->config;
    const ls_rank_summary *summary = &plan->ranks[rank];
    ls_traffic traffic = ls_step_traffic(inputs, plan, rank, load);
    ls_work states = ls_state_work(inputs, plan, rank, load);
    return (ls_cost){
        .matrices = matrix_work(config, summary, ls_count_rows(load), load.sequences),
        .attention = {.bytes = rank_attended_bytes(inputs, plan, rank, load) + states.bytes,
                      .flops = head_flops(config, load) * summary->query_heads * load.sequences +
                               states.flops},
        .collectives = (int)fmin(traffic.sums.count + traffic.exchanges.count, INT_MAX),
        .sent_bytes = traffic.sums.sent_bytes + traffic.exchanges.sent_bytes};
}

static bool is_busier(const ls_rank_summary *a, const ls_rank_summary *b) {
    if (a->kv_heads != b->kv_heads)
        return a->kv_heads > b->kv_heads;
    return a->weight_bytes > b->weight_bytes;
}

int ls_busiest_rank(const ls_plan *plan, int ranks) {
    int busiest = 0;
    for (int rank = 1; rank < ranks; rank++)
        if (is_busier(&plan->ranks[rank], &plan->ranks[busiest]))
            busiest = rank;
    return busiest;
}
