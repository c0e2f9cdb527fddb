/* The public planning interface of lockstep/plan.h, on top of the engine's own sizing. A planner
 * holds a model's config. A deployment is that model's memory plan for given settings, a number of
 * ranks and a device size. */
#include <stdlib.h>

#include "base/host.h"
#include "engine/plan/cost.h"
#include "engine/plan/sequence_bytes.h"
#include "engine/plan/settings.h"
#include "engine/plan/timing.h"
#include "lockstep/hub.h"
#include "lockstep/plan.h"

struct ls_planner {
    ls_location location;
    ls_config config;
    ls_draft_choice draft_choice;
    ls_draft_model drafter; /* if that choice is a model */
};

struct ls_deployment {
    ls_config config;        /* a shallow copy of the planner's, with the position limit applied */
    size_t *available_bytes; /* [rank] */
    ls_plan_inputs inputs;   /* points to the two members above */
    ls_plan plan;
    ls_summary summary;
    bool fits;
    ls_error why_it_does_not_fit;
};

static bool read_drafter_config(ls_planner *planner, const ls_settings *settings, ls_error *error) {
    planner->draft_choice = ls_draft_choice_of(settings);
    if (!ls_wants_draft_model(settings))
        return true;
    if (planner->draft_choice == LS_DRAFT_SEPARATE &&
        !ls_hub_locate(settings->draft, LS_HUB_CONFIG, /* refresh */ false, settings->progress,
                       &planner->drafter.location, error))
        return ls_fail_to_locate_drafter(error);
    return ls_draft_model_read_config(&planner->drafter, planner->draft_choice, &planner->config,
                                      error);
}

ls_planner *ls_planner_create(const ls_settings *settings, ls_error *error) {
    if (!settings->model) {
        ls_error_set(error, "the settings need a model: a Hugging Face folder or hub name");
        return NULL;
    }
    ls_planner *planner = ls_alloc(1, sizeof *planner);
    if (ls_hub_locate(settings->model, LS_HUB_CONFIG, /* refresh */ false, settings->progress,
                      &planner->location, error) &&
        ls_config_load(planner->location.folder, settings->reshaping, &planner->config, error) &&
        read_drafter_config(planner, settings, error))
        return planner;
    ls_planner_destroy(planner);
    return NULL;
}

void ls_planner_destroy(ls_planner *planner) {
    if (!planner)
        return;
    ls_draft_model_free(&planner->drafter);
    ls_config_free(&planner->config);
    free(planner);
}

int ls_planner_max_context(const ls_planner *planner) {
    return planner->config.max_positions;
}

size_t ls_planner_sequence_bytes(const ls_planner *planner, ls_cache_type type, int kv_heads,
                                 int tokens) {
    /* Arguments out of range give 0. LS_CACHE_INT8 is the last type, and LS_HYBRID_ATTENTION is the
     * lowest special value of `kv_heads`. */
    if ((unsigned)type > LS_CACHE_INT8 || kv_heads < LS_HYBRID_ATTENTION || tokens < 0)
        return 0;
    return ls_sequence_bytes(&planner->config, type, kv_heads, tokens);
}

/* Start-up connects NCCL's peers before it measures the free memory, so a plan has to allow for
 * their buffers: 16 channels of 12 MiB for each other GPU of a node. */
static size_t nccl_peer_bytes(const ls_settings *settings, int ranks) {
    enum { NODE_GPUS = 8, PEER_MIB = 16 * 12 };
    size_t peers = settings->device == LS_DEVICE_CPU ? 0 : LS_MIN(ranks, NODE_GPUS) - 1;
    return peers * PEER_MIB << 20;
}

/* Checks the arguments, and returns a deployment that has its inputs but no plan yet. */
static ls_deployment *create_unplanned(const ls_planner *planner, const ls_settings *settings,
                                       int ranks, size_t device_bytes, ls_error *error) {
    if (ranks < 1) {
        ls_error_set(error, "a plan needs at least 1 rank, not %d", ranks);
        return NULL;
    }
    bool has_drafter = ls_wants_draft_model(settings);
    if (has_drafter && ls_draft_choice_of(settings) != planner->draft_choice) {
        ls_error_set(error, "a plan's model drafter must be given to ls_planner_create too");
        return NULL;
    }
    ls_deployment *self = ls_alloc(1, sizeof *self);
    self->config = planner->config;
    if (!ls_check_setting_ranges(settings, error) ||
        !ls_check_settings(&self->config, settings, ranks, error)) {
        ls_deployment_destroy(self);
        return NULL;
    }
    self->available_bytes = ls_alloc(ranks, sizeof *self->available_bytes);
    for (int rank = 0; rank < ranks; rank++)
        self->available_bytes[rank] =
            device_bytes - LS_MIN(nccl_peer_bytes(settings, ranks), device_bytes);
    self->inputs = (ls_plan_inputs){.config = &self->config,
                                    .drafter = has_drafter ? &planner->drafter : NULL,
                                    .settings = *settings,
                                    .on_gpu = settings->device != LS_DEVICE_CPU,
                                    .ranks = ranks,
                                    .threads = settings->threads,
                                    .available_bytes = self->available_bytes};
    return self;
}

bool ls_planner_capacity(const ls_planner *planner, const ls_settings *settings, int ranks,
                         size_t device_bytes, int tokens, ls_capacity *capacity, ls_error *error) {
    ls_deployment *deployment = create_unplanned(planner, settings, ranks, device_bytes, error);
    if (!deployment)
        return false;
    ls_plan *plan = &deployment->plan;
    /* `room_pages` is all the KV cache that --kv-memory or the device has room for, however small
     * the batch. It stays 0 if the model does not fit. */
    deployment->inputs.settings.kv_layout = ls_choose_layout(&deployment->inputs);
    ls_size_cache(&deployment->inputs, ranks, plan, &deployment->why_it_does_not_fit);
    capacity->tokens = ls_plan_token_capacity(plan, plan->room_pages);
    capacity->sequences =
        ls_plan_sequence_capacity(plan, plan->room_pages, tokens, /* shared_tokens */ 0);
    ls_deployment_destroy(deployment);
    return true;
}

/* Whether the first `sized_ranks` ranks have room for the load in this layout. */
static bool has_room(ls_deployment *self, ls_layout layout, int sized_ranks, ls_load load) {
    self->inputs.settings.kv_layout = layout;
    ls_size_cache(&self->inputs, sized_ranks, &self->plan, &self->why_it_does_not_fit);
    return ls_plan_sequence_capacity(&self->plan, self->plan.room_pages, load.tokens,
                                     /* shared_tokens */ 0) >= load.sequences;
}

/* Sizing every rank is slow, so two cheaper tests come first: an even share of the weights and of
 * the load's KV cache must fit, and so must rank 0. */
static bool holds_load(ls_deployment *self, ls_layout layout, ls_load load, size_t weight_bytes) {
    const ls_settings *settings = &self->inputs.settings;
    int ranks = self->inputs.ranks;
    const ls_config *config = &self->config;
    size_t state_bytes = ls_sequence_bytes(config, settings->kv_type, LS_OWN_ATTENTION, 0);
    size_t kv_bytes =
        ls_sequence_bytes(config, settings->kv_type, LS_OWN_ATTENTION, load.tokens) - state_bytes;
    /* No layer has more KV heads than a sliding-window one. */
    int kv_shards = layout == LS_STRIPE ? ranks : LS_MIN(ranks, config->window_kv_heads);
    double sequence_bytes = (double)kv_bytes / kv_shards + (double)state_bytes / ranks;
    double least_bytes = sequence_bytes * load.sequences + (double)weight_bytes / ranks;
    return least_bytes <= (double)self->available_bytes[0] && has_room(self, layout, 1, load) &&
           has_room(self, layout, ranks, load);
}

int ls_planner_fewest_ranks(const ls_planner *planner, const ls_settings *settings,
                            size_t device_bytes, int sequences, int tokens) {
    ls_load load = {.sequences = sequences, .tokens = tokens};
    bool is_auto = settings->kv_layout == LS_LAYOUT_AUTO;
    size_t weight_bytes = 0; /* of the whole model */
    /* More ranks do not always hold more, so every count is tried, until one is refused. */
    for (int ranks = 1; sequences > 0 && tokens > 0; ranks++) {
        ls_deployment *tried =
            create_unplanned(planner, settings, ranks, device_bytes, &(ls_error){0});
        if (!tried)
            break;
        if (ranks == 1) {
            has_room(tried, LS_REPLICATE, ranks, load);
            weight_bytes = tried->plan.ranks[0].weight_bytes;
        }
        bool holds =
            holds_load(tried, is_auto ? LS_REPLICATE : settings->kv_layout, load, weight_bytes) ||
            (is_auto && ls_may_stripe(&tried->inputs) &&
             holds_load(tried, LS_STRIPE, load, weight_bytes));
        ls_deployment_destroy(tried);
        if (holds)
            return ranks;
    }
    return 0;
}

ls_deployment *ls_deployment_create(const ls_planner *planner, const ls_settings *settings,
                                    int ranks, size_t device_bytes, ls_error *error) {
    ls_deployment *self = create_unplanned(planner, settings, ranks, device_bytes, error);
    if (!self)
        return NULL;
    self->inputs.settings.kv_layout = ls_choose_layout(&self->inputs);
    self->fits = ls_make_plan(&self->inputs, &self->plan, &self->why_it_does_not_fit);
    self->summary = ls_summarise_plan(&self->inputs, &self->plan);
    self->summary.folder = planner->location.folder;
    self->summary.device_reason = ""; /* a plan chooses no device */

    /* The summary also says what --kv-layout stripe would hold, if that is more. */
    ls_plan striped = {0};
    if (ls_plan_striped(&self->inputs, &self->plan, &striped))
        self->summary.striped_tokens = ls_plan_token_capacity(&striped, striped.pages);
    ls_plan_free(&striped);
    return self;
}

void ls_deployment_destroy(ls_deployment *deployment) {
    if (!deployment)
        return;
    ls_plan_free(&deployment->plan);
    free(deployment->available_bytes);
    free(deployment);
}

bool ls_deployment_fits(const ls_deployment *deployment, ls_error *reason) {
    if (!deployment->fits && reason)
        *reason = deployment->why_it_does_not_fit;
    return deployment->fits;
}

const ls_summary *ls_deployment_summary(const ls_deployment *deployment) {
    return &deployment->summary;
}

size_t ls_deployment_reserve_bytes(const ls_deployment *deployment) {
    return deployment->plan.reserve_bytes +
           nccl_peer_bytes(&deployment->inputs.settings, deployment->inputs.ranks);
}

int64_t ls_deployment_sequences(const ls_deployment *deployment, int tokens, int shared_tokens) {
    return ls_plan_sequence_capacity(&deployment->plan, deployment->plan.pages, tokens,
                                     shared_tokens);
}

size_t ls_deployment_kv_bytes(const ls_deployment *deployment, int sequences, int tokens) {
    if (sequences < 1 || tokens < 1)
        return 0;
    const ls_plan *plan = &deployment->plan;
    size_t pages = ls_sequence_pages(&plan->limits.tables, plan->limits.cp_size, tokens);
    size_t sequence_bytes = pages * plan->page_bytes;
    return sequence_bytes > SIZE_MAX / sequences ? SIZE_MAX : sequence_bytes * sequences;
}

int ls_deployment_busiest_rank(const ls_deployment *deployment) {
    return ls_busiest_rank(&deployment->plan, deployment->inputs.ranks);
}

ls_cost ls_deployment_cost(const ls_deployment *deployment, int rank, ls_load load) {
    if (rank < 0 || rank >= deployment->inputs.ranks)
        return (ls_cost){0};
    return ls_step_cost(&deployment->inputs, &deployment->plan, rank, load);
}

ls_timing ls_deployment_time(const ls_deployment *deployment, const ls_hardware *hardware,
                             ls_load load) {
    if (load.sequences < 1 || load.tokens < 1)
        return (ls_timing){0};
    return ls_estimate_time(&deployment->inputs, &deployment->plan, &ls_h100_calibration, hardware,
                            load);
}
