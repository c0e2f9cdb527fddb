/* The roofline model of a step on one rank. A load is one decode step for `sequences` that have
 * `tokens` each, or the prefill of as many prompts of that length. Rows are the tokens that the
 * step computes. `cp_size` ranks split the pages of each KV head; it is 1 unless the cache is
 * striped. `mla.latent` is the width of the MLA latent, or 0 without MLA. */
#include "engine/plan/cost.h"

#include <math.h>

/* Returns the bytes read and the FLOPs of the rank's weight matrices for `rows` tokens, of which
 * `samples` go through the LM head (`draw_flops` each). The `streamed_bytes` are always read, and
 * an expert's weights only if a token is routed to it; routing counts as random. */
static ls_work matrix_work(const ls_config *config, const ls_rank_summary *rank, double rows,
                           int samples) {
    double miss_chance = 1 - (double)config->experts.top_k / LS_MAX(config->experts.count, 1);
    double share_of_experts_read = 1 - pow(miss_chance, rows);
    return (ls_work){.bytes = (double)rank->streamed_bytes +
                              (double)rank->expert_bytes * share_of_experts_read,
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
        double keys =
            layer_class == LS_SLIDING_WINDOW ? LS_MIN(load.tokens, config->window) : load.tokens;
        /* In a prefill, causal masking leaves the first queries fewer keys. */
        double query_key_pairs = load.prefill ? keys * (load.tokens - (keys - 1) / 2) : keys;
        flops += 2 * query_key_pairs * key_and_value_width(config, layer_class, load.prefill);
    }
    return flops;
}

/* The bytes that attention reads from one copy of the KV cache. A shared prefix is read once. */
static double attended_bytes(const ls_config *config, ls_cache_type type, ls_load load) {
    double first_sequence_bytes =
        (double)ls_attended_bytes(config, type, /* first_position */ 0, load.tokens);
    double unshared_bytes =
        (double)ls_attended_bytes(config, type, load.shared_tokens, load.tokens);
    return first_sequence_bytes + unshared_bytes * (load.sequences - 1);
}

/* Sets the cost's number of collectives and the bytes that the rank sends in them. A step has a
 * ring all-reduce for the embedding and two for each layer, and one gather for sampling. With a
 * striped cache, the `cp_size` ranks also exchange queries and attention outputs in each layer. */
static void count_collectives(const ls_config *config, const ls_rank_summary *rank, int ranks,
                              int cp_size, double rows, ls_cost *cost) {
    int all_reduces = 1 + 2 * config->layers;
    int exchanges = cp_size > 1 ? 2 * config->layers : 0;
    int query_width = config->mla.latent ? config->mla.latent + config->mla.rotary_width
                                         : config->head_widths[LS_FULL_ATTENTION];
    /* These are for one row. A ring sends 2 (ranks - 1) / ranks times the size of the vector. */
    double all_reduce_bytes =
        all_reduces * 2.0 * config->hidden * sizeof(float) * (ranks - 1) / ranks;
    double exchange_bytes =
        (double)exchanges * rank->query_heads * query_width * sizeof(ls_bf16) * (cp_size - 1);
    cost->collectives = ranks > 1 ? all_reduces + exchanges + 1 : 0;
    cost->sent_bytes = rows * (all_reduce_bytes + exchange_bytes);
}

ls_cost ls_step_cost(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load) {
    const ls_config *config = inputs->config;
    const ls_rank_summary *rank_summary = &plan->ranks[rank];
    int cp_size = plan->limits.cp_size;
    double rows = (double)load.sequences * (load.prefill ? load.tokens : 1);
    double kv_bytes = attended_bytes(config, inputs->settings.kv_type, load);
    ls_cost cost = {.matrices = matrix_work(config, rank_summary, rows, load.sequences)};
    cost.attention.bytes = kv_bytes * rank_summary->kv_heads / config->kv_heads / cp_size;
    cost.attention.flops = head_flops(config, load) * rank_summary->query_heads * load.sequences;
    count_collectives(config, rank_summary, inputs->ranks, cp_size, rows, &cost);
    return cost;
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
