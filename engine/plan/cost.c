#include "engine/plan/cost.h"

#include <math.h>

static ls_work matrix_work(const ls_config *config, const ls_rank_summary *rank, double rows,
                           int samples) {
    double unpicked = 1 - (double)config->experts.top_k / LS_MAX(config->experts.count, 1);
    return (ls_work){(double)rank->streamed_bytes +
                         (double)rank->expert_bytes * (1 - pow(unpicked, rows)),
                     rows * rank->token_flops + samples * rank->draw_flops};
}

/* Of one head and one sequence, in all layers. Decoding MLA works on the latents, and a prefill on
 * the keys and values that they expand to. */
static double head_flops(const ls_config *config, ls_load load) {
    const ls_latent_config *mla = &config->mla;
    double flops = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        int kind = config->layer[layer].kind, width = config->head_widths[kind];
        double keys = kind == LS_WINDOW_CLASS ? LS_MIN(load.tokens, config->window) : load.tokens;
        double pairs = load.prefill ? keys * (load.tokens - (keys - 1) / 2) : keys;
        flops += 2 * pairs *
                 (!mla->latent   ? 2 * width
                  : load.prefill ? width + mla->value_width
                                 : 2 * mla->latent + mla->rotary_width);
    }
    return flops;
}

/* Of one copy of the cache. What the sequences share is read once. */
static double attended_bytes(const ls_config *config, ls_cache_type type, ls_load load) {
    double all = (double)ls_attended_bytes(config, type, 0, load.tokens);
    double own = (double)ls_attended_bytes(config, type, load.shared_tokens, load.tokens);
    return all + own * (load.sequences - 1);
}

/* An all-reduce sends its numbers twice round the ring. A team trades queries and outputs. */
static void count_collectives(const ls_config *config, const ls_rank_summary *rank, int ranks,
                              int cp_size, double rows, ls_cost *cost) {
    int sums = 1 + 2 * config->layers, exchanges = cp_size > 1 ? 2 * config->layers : 0;
    int width = config->mla.latent ? config->mla.latent + config->mla.rotary_width
                                   : config->head_widths[LS_FULL_CLASS];
    cost->collectives = ranks > 1 ? sums + exchanges + 1 : 0;
    cost->sent_bytes =
        rows * (sums * 2.0 * config->hidden * sizeof(float) * (ranks - 1) / ranks +
                (double)exchanges * rank->query_heads * width * sizeof(ls_bf16) * (cp_size - 1));
}

ls_cost ls_cost_of(const ls_plan_inputs *inputs, const ls_plan *plan, int rank, ls_load load) {
    const ls_config *config = inputs->config;
    const ls_rank_summary *own = &plan->ranks[rank];
    double rows = (double)load.sequences * (load.prefill ? load.tokens : 1);
    ls_cost cost = {.matrices = matrix_work(config, own, rows, load.sequences),
                    .attention = {attended_bytes(config, inputs->settings.kv_type, load) *
                                      own->kv_heads / config->kv_heads / plan->limits.cp_size,
                                  head_flops(config, load) * own->query_heads * load.sequences}};
    count_collectives(config, own, inputs->ranks, plan->limits.cp_size, rows, &cost);
    return cost;
}

int ls_busiest_rank(const ls_plan *plan, int ranks) {
    const ls_rank_summary *busiest = plan->ranks;
    for (const ls_rank_summary *rank = plan->ranks; rank < plan->ranks + ranks; rank++)
        if (rank->kv_heads != busiest->kv_heads ? rank->kv_heads > busiest->kv_heads
                                                : rank->weight_bytes > busiest->weight_bytes)
            busiest = rank;
    return (int)(busiest - plan->ranks);
}
