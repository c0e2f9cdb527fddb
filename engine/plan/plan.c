/* Sizes a run's batch limits, KV cache and memory on each rank, without allocating any of it.
 *
 * In the limits, `slots` is the most sequences that run at once, `rows` a step's token budget, and
 * `samples` the most rows whose logits are used. A sequence has several page tables, for its
 * full-attention and its sliding-window layers. With the striped KV layout, `cp_size` ranks divide
 * each sequence's pages among them (context parallelism) instead of each keeping a copy; without it
 * `cp_size` is 1. */
#include "engine/plan/plan.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/cache/budget.h"
#include "engine/plan/settings.h"

enum {
    DEFAULT_BATCH_CPU = 64,
    DEFAULT_BATCH_GPU = 256,
    DEFAULT_STEP_TOKENS_CPU = 512,
    DEFAULT_STEP_TOKENS_GPU = 4096,
    PROMPT_LOGPROBS_PER_STEP = 128, /* each of them needs a row of logits */
    /* How far a smaller model can catch up, if its target has only sliding-window layers. */
    MOST_SKIPPED_IN_WINDOW = 256,
};

int ls_default_max_batch(bool on_gpu) {
    return on_gpu ? DEFAULT_BATCH_GPU : DEFAULT_BATCH_CPU;
}

/* A model drafter works on positions before a span's first: a draft head on one, and a smaller
 * model on those that it has skipped. If it has to use the page tables of sliding-window layers,
 * those keep their pages that much longer. */
static void add_drafter_limits(const ls_config *drafter, ls_step_limits *limits) {
    ls_tables *tables = &limits->tables;
    bool is_draft_head = drafter->draft_head.kind != LS_NO_DRAFT_HEAD;
    int earlier_tokens = is_draft_head ? 1 : limits->rows;
    if (tables->full_attention_tables == 0) {
        earlier_tokens =
            LS_MIN(earlier_tokens, LS_MIN(tables->window_tokens, MOST_SKIPPED_IN_WINDOW));
        tables->window_tokens += earlier_tokens;
    }
    limits->most_skipped_tokens = is_draft_head ? 0 : earlier_tokens;
}

/* Returns a step's limits, from the user's settings or else the device's defaults. A setting of 0
 * was not given. `most_sequences` is the size of the whole workload, where that is known. */
static ls_step_limits choose_limits(const ls_plan_inputs *inputs, int context_tokens) {
    const ls_settings *settings = &inputs->settings;
    int slots = ls_default_max_batch(inputs->on_gpu);
    if (settings->most_sequences)
        slots = LS_MIN(slots, settings->most_sequences);
    if (settings->max_batch)
        slots = settings->max_batch;
    int rows = LS_MAX(slots, inputs->on_gpu ? DEFAULT_STEP_TOKENS_GPU : DEFAULT_STEP_TOKENS_CPU);
    if (settings->max_step_tokens)
        rows = settings->max_step_tokens;
    slots = LS_MIN(slots, rows);
    /* The model is built only to learn its context-parallel size and its page tables. */
    ls_settings with_drafts = *settings;
    with_drafts.draft_tokens = ls_most_drafts(settings);
    ls_model model;
    ls_model_init(&model, inputs->config, /* checkpoint */ NULL, &with_drafts, inputs->ranks,
                  /* rank */ 0);
    ls_model_free(&model);
    ls_step_limits limits = {
        .slots = slots,
        .rows = rows,
        .samples = slots + LS_MIN(rows, PROMPT_LOGPROBS_PER_STEP),
        .drafts = ls_most_drafts(settings),
        .table_width = LS_CEIL_DIV(context_tokens, LS_PAGE_TOKENS), /* in pages */
        .vocabulary = inputs->config->vocabulary,
        .cp_size = model.heads.cp_size,
        .tables = model.geometry.tables,
        .longrope_threshold = inputs->config->ropes[LS_FULL_ATTENTION].short_tokens};
    if (inputs->drafter)
        add_drafter_limits(&inputs->drafter->config, &limits);
    return limits;
}

static bool is_routed_experts(const ls_weight_spec *spec) {
    return spec->kind == LS_MATRIX && spec->stack > 1;
}

/* Some checkpoints, such as gpt-oss's, quantise only their experts. */
static ls_weight_format main_dense_format(const ls_weight_specs *specs) {
    ls_weight_specs dense = {.items = ls_alloc(specs->count, sizeof *dense.items)};
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if (!is_routed_experts(spec))
            dense.items[dense.count++] = *spec;
    ls_weight_format format = ls_main_weight_format(&dense);
    free(dense.items);
    return format;
}

/* Returns the FLOPs of this rank's matrices in all layers for one token. A spec describes a weight
 * tensor: its `layer` is -1 outside the layers, and its `stack` is the number of matrices in it; of
 * a stack of experts, a token runs only the top k. MLA's expansion matrix (LS_EXPAND) is left out,
 * since it is an alternative to two matrices that are counted. */
static double token_flops(const ls_model *model) {
    double flops = 0;
    for (const ls_weight_spec *spec = model->specs.items;
         spec < model->specs.items + model->specs.count; spec++) {
        if (spec->layer >= 0 && spec->kind != LS_EXPAND)
            flops += 2.0 * spec->matrix.rows * spec->matrix.columns *
                     (is_routed_experts(spec) ? model->config->experts.top_k : spec->stack);
    }
    return flops;
}

static ls_drafter_work drafter_work(const ls_shard *shard) {
    const ls_model *model = &shard->drafter.model;
    ls_expert_config experts = model->config->experts;
    double routed_share = experts.count ? (double)experts.top_k / experts.count : 0;
    ls_matrix fc = model->config->draft_head.kind == LS_EAGLE3_HEAD ? model->draft_head.projection
                                                                    : (ls_matrix){0};
    return (ls_drafter_work){.bytes = (double)(model->streamed_bytes - ls_matrix_bytes(fc)) +
                                      routed_share * (double)model->expert_bytes,
                             .token_flops =
                                 token_flops(model) + 2.0 * model->head.rows * model->head.columns,
                             .cache_share = (double)ls_drafter_page_bytes(&shard->drafter) /
                                            (double)ls_page_bytes(&shard->model),
                             .layers = model->config->layers};
}

/* The most pages that a rank could ever use: a full batch at the longest context, plus the pages
 * that beams need during copy-on-write, plus those that sliding windows borrow for a prefill chunk,
 * plus two snapshots of each sequence's recurrent state. */
static size_t max_useful_pages(const ls_plan *plan) {
    const ls_step_limits *limits = &plan->limits;
    const ls_tables *tables = &limits->tables;
    size_t sequence_pages = ls_sequence_pages(tables, limits->cp_size, plan->context_tokens);
    size_t beam_copy_pages = limits->slots > 1 ? (limits->slots / 2 + 1) * tables->count : 0;
    size_t chunk_pages = ls_pages_for_tokens(LS_MIN(limits->rows, plan->context_tokens));
    size_t window_tables = tables->count - tables->full_attention_tables;
    size_t snapshot_pages = 2 * (size_t)tables->state_pages;
    return limits->slots * (sequence_pages + snapshot_pages) + beam_copy_pages +
           window_tables * chunk_pages;
}

/* Lays out a rank's memory without allocating it. Fills in the rank's summary, and returns the
 * inputs from which its KV cache is sized. Staging buffers are in host memory, so they count as
 * scratch only on the CPU. */
static ls_budget size_rank(const ls_plan_inputs *inputs, ls_plan *plan, int rank) {
    const ls_settings *settings = &inputs->settings;
    ls_shard shard;
    ls_shard_init(&shard, inputs, &plan->limits, rank);
    ls_shard_lay_out(&shard, plan->pages, plan->host_pages);
    ls_heads heads = shard.model.heads;
    size_t drafter_page_bytes = inputs->drafter ? ls_drafter_page_bytes(&shard.drafter) : 0;
    size_t page_bytes = ls_page_bytes(&shard.model) + drafter_page_bytes;
    size_t scratch_bytes = shard.scratch.used_bytes + shard.all_reduce.used_bytes +
                           (inputs->on_gpu ? 0 : shard.staging.used_bytes);
    const ls_step_limits *limits = &plan->limits;
    double pages_per_token =
        (double)ls_kv_pages(&limits->tables, /* cp_size */ 1, plan->context_tokens) /
        ls_pages_for_tokens(plan->context_tokens) / LS_PAGE_TOKENS;
    plan->page_bytes = LS_MAX(plan->page_bytes, page_bytes);
    if (rank == 0) {
        plan->parameters = ls_count_parameters(&shard.model.specs);
        plan->sequence_parallel_tokens = shard.model.sequence_parallel_tokens;
        plan->weight_format = ls_main_weight_format(&shard.model.specs);
        plan->dense_format = main_dense_format(&shard.model.specs);
        if (inputs->drafter)
            plan->drafter = drafter_work(&shard);
    }
    plan->ranks[rank] =
        (ls_rank_summary){.first_query_head = heads.query.first,
                          .query_heads = heads.query.count,
                          .first_kv_head = heads.kv.first,
                          .kv_heads = heads.kv.count,
                          .weight_bytes = shard.weights.used_bytes,
                          .drafter_weight_bytes = shard.drafter_weight_bytes,
                          .cache_bytes = shard.cache.used_bytes,
                          .scratch_bytes = scratch_bytes,
                          .offload_bytes = shard.offload.used_bytes,
                          .streamed_bytes = shard.model.streamed_bytes, /* read by every step */
                          .expert_bytes = shard.model.expert_bytes,
                          .token_flops = token_flops(&shard.model),
                          /* The LM head's FLOPs for one sampled token. */
                          .draw_flops = 2.0 * shard.model.head.rows * shard.model.head.columns,
                          /* The rank's KV cache for each token. */
                          .token_bytes = (double)page_bytes * pages_per_token / heads.cp_size,
                          .state_bytes = page_bytes * limits->tables.state_pages};
    size_t sequence_pages = ls_sequence_pages(&limits->tables, heads.cp_size, plan->context_tokens);
    ls_budget budget = {.on_gpu = inputs->on_gpu,
                        .multi_rank = inputs->ranks > 1,
                        .available_bytes = inputs->available_bytes[rank],
                        .weight_bytes = shard.weights.used_bytes,
                        .weight_bits = ls_traits_of(plan->weight_format).element_bits,
                        .scratch_bytes = scratch_bytes,
                        .page_bytes = page_bytes,
                        .offload_bytes = settings->kv_offload_bytes,
                        .kv_memory_bytes = settings->kv_bytes,
                        .max_context_pages = settings->max_context ? sequence_pages : 0,
                        .max_useful_pages = max_useful_pages(plan)};
    ls_shard_free(&shard);
    return budget;
}

/* Sets each rank's `copies`: how many times the cache of its most replicated KV head is stored over
 * all ranks. Ranks that stripe a head store one copy between them. */
static void count_kv_head_copies(const ls_plan_inputs *inputs, ls_plan *plan) {
    int *ranks_with_head = ls_alloc(inputs->config->kv_heads, sizeof *ranks_with_head);
    ls_rank_summary *end = plan->ranks + inputs->ranks;
    for (const ls_rank_summary *rank = plan->ranks; rank < end; rank++)
        for (int i = 0; i < rank->kv_heads; i++)
            ranks_with_head[rank->first_kv_head + i]++;
    for (ls_rank_summary *rank = plan->ranks; rank < end; rank++)
        for (int i = 0; i < rank->kv_heads; i++)
            rank->copies = LS_MAX(rank->copies,
                                  ranks_with_head[rank->first_kv_head + i] / plan->limits.cp_size);
    free(ranks_with_head);
}

/* Finds by binary search the longest sequence, up to the planned context, that the cache holds. */
static int longest_context(const ls_plan *plan) {
    int fitting_tokens = 0;
    for (int increment = LS_MAX_POSITIONS; increment > 0; increment /= 2)
        if (fitting_tokens + increment <= plan->context_tokens &&
            ls_sequence_pages(&plan->limits.tables, plan->limits.cp_size,
                              fitting_tokens + increment) <= plan->pages)
            fitting_tokens += increment;
    return fitting_tokens;
}

static int longest_wanted_context(const ls_plan_inputs *inputs) {
    int max_context = inputs->settings.max_context;
    return max_context ? max_context : inputs->config->max_positions;
}

bool ls_size_cache(const ls_plan_inputs *inputs, int sized_ranks, ls_plan *plan, ls_error *error) {
    int context_tokens = longest_wanted_context(inputs);
    ls_plan_free(plan);
    memset(plan, 0, sizeof *plan);
    plan->limits = choose_limits(inputs, context_tokens);
    plan->context_tokens = context_tokens;
    plan->ranks = ls_alloc(inputs->ranks, sizeof *plan->ranks);
    size_t pages = LS_MAX_PAGES, room_pages = LS_MAX_PAGES, host_pages = LS_MAX_PAGES;
    for (int rank = 0; rank < sized_ranks && pages > 0; rank++) {
        ls_budget budget = size_rank(inputs, plan, rank);
        size_t rank_pages = ls_budget_pages(&budget, error);
        size_t room_bytes =
            budget.kv_memory_bytes ? budget.kv_memory_bytes : ls_cache_room_bytes(&budget);
        pages = LS_MIN(pages, rank_pages);
        room_pages = LS_MIN(room_pages, room_bytes / budget.page_bytes);
        host_pages = LS_MIN(host_pages, budget.offload_bytes / budget.page_bytes);
        plan->reserve_bytes = ls_library_reserve_bytes(&budget);
    }
    if (pages == 0) /* ls_budget_pages has set the error */
        return false;
    plan->pages = (int)pages;
    plan->room_pages = (int)room_pages; /* unlike `pages`, not cut to what a batch can use */
    plan->host_pages = (int)host_pages;
    if (inputs->settings.kv_offload_bytes > 0 && host_pages == 0)
        return ls_fail(error, "--kv-offload %s is less than one page of the cache",
                       ls_size(inputs->settings.kv_offload_bytes).text);

    /* A context that was asked for must fit. The default one shrinks, down to a prompt token and a
     * generated one. */
    int fitting_tokens = longest_context(plan);
    int state_pages = plan->limits.tables.state_pages;
    if (fitting_tokens == 0 && state_pages > 0)
        return ls_fail(error,
                       "the KV cache of %s has no room for a sequence, whose recurrent state alone "
                       "takes %s",
                       ls_size(pages * plan->page_bytes).text,
                       ls_size(state_pages * plan->page_bytes).text);
    if (fitting_tokens < LS_MAX(inputs->settings.max_context, 2))
        return ls_fail(error, "a context of %d does not fit: the KV cache has room for %d tokens",
                       plan->context_tokens, fitting_tokens);
    plan->context_tokens = fitting_tokens;
    plan->limits = choose_limits(inputs, plan->context_tokens);
    return true;
}

bool ls_make_plan(const ls_plan_inputs *inputs, ls_plan *plan, ls_error *error) {
    bool fits = ls_size_cache(inputs, inputs->ranks, plan, error);
    /* The page counts are now known, so the ranks' summaries are filled in again. */
    for (int rank = 0; rank < inputs->ranks; rank++)
        size_rank(inputs, plan, rank);
    count_kv_head_copies(inputs, plan);
    return fits;
}

bool ls_may_stripe(const ls_plan_inputs *inputs) {
    return inputs->config->kv_heads % inputs->ranks != 0 &&
           inputs->settings.determinism != LS_DETERMINISM_ON;
}

/* Returns how many sequences of the longest context the settings ask to run at once. That is 1
 * unless they give both a count and a length, since few sequences reach a model's own maximum. */
static int sequences_in_load(const ls_settings *settings, const ls_plan *plan) {
    if (!settings->max_context && !settings->position_limit)
        return 1;
    if (settings->most_sequences)
        return LS_MIN(settings->most_sequences, plan->limits.slots);
    return settings->max_batch ? plan->limits.slots : 1;
}

typedef enum { HOLDS_NEITHER, HOLDS_CONTEXT, HOLDS_LOAD } layout_fit;

static layout_fit try_layout(ls_plan_inputs inputs, ls_layout layout) {
    inputs.settings.kv_layout = layout;
    int tokens = longest_wanted_context(&inputs);
    ls_plan plan = {0};
    ls_error ignored;
    layout_fit fit = HOLDS_NEITHER;
    if (ls_size_cache(&inputs, inputs.ranks, &plan, &ignored) && plan.context_tokens == tokens) {
        int64_t sequences =
            ls_plan_sequence_capacity(&plan, plan.room_pages, tokens, /* shared_tokens */ 0);
        fit = sequences >= sequences_in_load(&inputs.settings, &plan) ? HOLDS_LOAD : HOLDS_CONTEXT;
    }
    ls_plan_free(&plan);
    return fit;
}

ls_layout ls_choose_layout(const ls_plan_inputs *inputs) {
    if (inputs->settings.kv_layout != LS_LAYOUT_AUTO)
        return inputs->settings.kv_layout;
    if (!ls_may_stripe(inputs))
        return LS_REPLICATE;
    layout_fit replicated = try_layout(*inputs, LS_REPLICATE);
    bool stripe_holds_more = replicated < HOLDS_LOAD && try_layout(*inputs, LS_STRIPE) > replicated;
    return stripe_holds_more ? LS_STRIPE : LS_REPLICATE;
}

bool ls_plan_striped(const ls_plan_inputs *inputs, const ls_plan *plan, ls_plan *striped) {
    ls_plan_inputs striped_inputs = *inputs;
    striped_inputs.settings.kv_layout = LS_STRIPE;
    /* Striping helps only if KV heads are replicated. It is first tried with a cache of the same
     * bytes. */
    bool replicates_kv_heads = false;
    for (int rank = 0; rank < inputs->ranks; rank++) {
        replicates_kv_heads |= plan->ranks[rank].copies > 1;
        striped_inputs.settings.kv_bytes =
            LS_MAX(striped_inputs.settings.kv_bytes, plan->ranks[rank].cache_bytes);
    }
    bool fits = false;
    if (ls_may_stripe(inputs) && replicates_kv_heads && plan->pages > 0) {
        ls_error ignored;
        fits = ls_make_plan(&striped_inputs, striped, &ignored);
        if (!fits) {
            /* Striping needs a little more for weights and scratch, so a cache of the same size may
             * not fit. Try again with the user's own setting. */
            striped_inputs.settings.kv_bytes = inputs->settings.kv_bytes;
            fits = ls_make_plan(&striped_inputs, striped, &ignored);
        }
    }
    if (!fits || ls_plan_token_capacity(striped, striped->pages) <=
                     ls_plan_token_capacity(plan, plan->pages))
        striped->pages = 0;
    return striped->pages > 0;
}

void ls_plan_free(ls_plan *plan) {
    free(plan->ranks);
}

/* With a striped cache, a sequence's pages seldom divide evenly among the ranks, and the odd pages
 * of all sequences may land on the same rank. So each sequence counts with its largest share. */
int64_t ls_plan_sequence_capacity(const ls_plan *plan, int pages, int tokens, int shared_tokens) {
    if (tokens < 1)
        return 0;
    const ls_step_limits *limits = &plan->limits;
    /* The last shared page may be computed again, and sliding-window layers count as unshared. */
    int prefix_pages = LS_MAX(LS_MIN(shared_tokens, tokens) / LS_PAGE_TOKENS - 1, 0);
    int shared_pages = prefix_pages / limits->cp_size * limits->tables.full_attention_tables;
    int64_t unshared_pages =
        ls_sequence_pages(&limits->tables, limits->cp_size, tokens) - shared_pages;
    /* With recurrent states, the first two sequences each compute the prefix, and the others start
     * from a snapshot of it. */
    if (limits->tables.state_pages > 0 && shared_pages > 0) {
        int64_t unshared_fit = pages / (unshared_pages + shared_pages);
        int64_t prefix_cost = 2 * (int64_t)shared_pages + limits->tables.state_pages;
        return LS_MAX((pages - prefix_cost) / unshared_pages, LS_MIN(unshared_fit, 1));
    }
    return LS_MAX(pages - shared_pages, 0) / unshared_pages;
}

int64_t ls_plan_token_capacity(const ls_plan *plan, int pages) {
    if (pages == 0)
        return 0;
    const ls_step_limits *limits = &plan->limits;
    int64_t all_pages = (int64_t)pages * limits->cp_size;
    int64_t sequence_pages = ls_kv_pages(&limits->tables, /* cp_size */ 1, plan->context_tokens) +
                             (int64_t)limits->cp_size * limits->tables.state_pages;
    return all_pages * ls_pages_for_tokens(plan->context_tokens) / sequence_pages * LS_PAGE_TOKENS;
}

ls_summary ls_summarise_plan(const ls_plan_inputs *inputs, const ls_plan *plan) {
    const ls_config *config = inputs->config;
    ls_format_traits weights = ls_traits_of(plan->weight_format);
    int first_kind = config->layer[0].kind;
    return (ls_summary){
        .family = config->family,
        .layers = config->layers,
        .linear_attention_layers = config->delta_net.layers,
        .query_heads = config->query_heads,
        .kv_heads = config->kv_heads,
        .head_width =
            config->head_widths[first_kind == LS_LINEAR_ATTENTION ? LS_FULL_ATTENTION : first_kind],
        .latent_width = config->mla.latent ? config->mla.latent + config->mla.rotary_width : 0,
        .window = config->window,
        .experts = config->experts.count,
        .picks = config->experts.top_k, /* experts for each token */
        .weight_format = weights.name,
        .fp8_weights = weights.element_bits == 8,
        .vocabulary = config->vocabulary,
        .parameters = plan->parameters,
        .sampler = config->sampler,
        .samples = config->samples, /* the checkpoint's do_sample */
        .max_new_tokens = config->max_new_tokens,
        .on_gpu = inputs->on_gpu,
        .drafter = ls_drafter_name(&inputs->settings, inputs->drafter),
        .most_draft_tokens = plan->limits.drafts,
        .max_context = plan->context_tokens,
        .max_batch = plan->limits.slots,
        .max_step_tokens = plan->limits.rows,
        .kv_layout = inputs->settings.kv_layout,
        .cache_tokens = ls_plan_token_capacity(plan, plan->pages),
        .offload_tokens = ls_plan_token_capacity(plan, plan->host_pages),
        .team_ranks = plan->limits.cp_size, /* in a context-parallel group */
        .page_tokens = LS_PAGE_TOKENS,
        .ranks = inputs->ranks,
        .replicas = 1,
        .rank = plan->ranks /* a summary for each */};
}
