/* From settings to a loaded engine. Each stage ends with all ranks agreeing on its outcome, so a
 * failure anywhere is reported once and leaves no rank waiting. Cheap checks come first: nothing
 * large is downloaded or read for a model that cannot run. */
#include <stdlib.h>

#include "base/host.h"
#include "base/process.h"
#include "engine/checkpoint/weights.h"
#include "engine/plan/cost.h"
#include "engine/runtime/agreement.h"
#include "engine/runtime/engine.h"

enum { LEAST_SPARE_BYTES = 32 << 20 }; /* of the reserve, after warm-up */

/* Rank 0 settles the version and, where the ranks share a cache, does all the downloading. */
static bool locate(ls_engine *self, unsigned parts, ls_error *error) {
    const ls_settings *settings = &self->settings;
    bool leads = ls_group_self(self->group)->rank == 0;
    ls_group_expect_progress(self->group, false); /* downloads have timeouts of their own */
    bool ok = !leads || ls_hub_locate(settings->model, parts, false, settings->progress,
                                      &self->location, error);
    if (!ls_group_agree(self->group, ok, error))
        return false;
    ls_group_broadcast(self->group, self->location.commit, sizeof self->location.commit);
    ok = leads || ls_hub_locate(settings->model, parts & ~LS_HUB_TOKENIZER, false, (ls_progress){0},
                                &self->location, error);
    ok = ls_group_agree(self->group, ok, error);
    ls_group_expect_progress(self->group, true);
    return ok;
}

static int count_shards(const ls_engine *self) {
    return LS_MAX(ls_group_self(self->group)->ranks, self->settings.shard_of);
}

static bool check_experiment(const ls_engine *self, ls_error *error) {
    const ls_settings *settings = &self->settings;
    ls_reshaping to = settings->reshaping;
    if ((to.layers || to.kv_heads || to.latent) && !settings->dummy_weights)
        return ls_fail(error, "--layers, --kv-heads and --mla-latent need --dummy-weights");
    return !settings->shard_of || ls_group_self(self->group)->ranks == 1 ||
           ls_fail(error, "--shard-of runs one rank alone; start only one");
}

static bool read_config(ls_engine *self, ls_error *error) {
    const char *folder = self->location.folder;
    bool ok = check_experiment(self, error) &&
              ls_config_load(folder, self->settings.reshaping, &self->config, error) &&
              ls_check_settings(&self->config, &self->settings, count_shards(self), error);
    self->digest = ls_digest_config(folder);
    return ls_group_agree(self->group, ok, error) &&
           ls_agree_on_digest(self->group, "configs", folder, self->digest, error);
}

static void summarise(ls_engine *self, const ls_plan_inputs *inputs) {
    const ls_rank_info *cp_rank = ls_group_self(self->group);
    ls_rank_summary *first = self->plan.ranks + self->shard.model.rank - cp_rank->rank;
    ls_rank_summary own = first[cp_rank->rank];
    memcpy(own.host, cp_rank->host, sizeof own.host);
    memcpy(own.device, self->placement.device->name, sizeof own.device);
    own.gpu = self->placement.affinity.gpu;
    memcpy(own.cpus, self->placement.affinity.cpus, sizeof own.cpus);
    memcpy(own.numa_nodes, self->placement.affinity.numa_nodes, sizeof own.numa_nodes);
    ls_group_gather(self->group, &own, first, sizeof own);
    self->summary = ls_summarise_plan(inputs, &self->plan);
    self->summary.ranks = cp_rank->ranks;
    self->summary.rank = first;
    self->summary.folder = self->location.folder;
    self->summary.digest = self->digest;
    self->summary.device_reason = self->placement.reason.message;
    self->summary.striped_tokens = ls_plan_tokens(&self->striped, self->striped.pages);
}

static bool pinned_memory_fits(const ls_engine *self, ls_error *error) {
    size_t share_bytes = ls_available_host_bytes() / ls_group_self(self->group)->node_ranks;
    return self->settings.kv_offload_bytes <= share_bytes ||
           ls_fail(error, "--kv-offload %s does not fit: a rank's share of host memory is %s",
                   ls_size(self->settings.kv_offload_bytes).text, ls_size(share_bytes).text);
}

/* Every rank makes the whole plan, from the memory that each one finds. */
static bool fit(ls_engine *self, ls_error *error) {
    const ls_rank_info *cp_rank = ls_group_self(self->group);
    const ls_placement *placement = &self->placement;
    size_t own_bytes =
        placement->device->kernels->available_bytes(placement->device) / placement->sharers;
    size_t *available_bytes = ls_alloc(count_shards(self), sizeof own_bytes);
    for (int rank = 0; rank < count_shards(self); rank++)
        available_bytes[rank] = own_bytes;
    ls_group_gather(self->group, &own_bytes, available_bytes, sizeof own_bytes);
    ls_plan_inputs inputs = {&self->config,     self->checkpoint,   self->settings,
                             placement->on_gpu, count_shards(self), available_bytes};
    bool ok = ls_make_plan(&inputs, &self->plan, error);
    if (ls_plan_striped(&inputs, &self->plan, &self->striped) && !ok)
        ls_error_set(error, "%s; with --kv-layout stripe it would hold %lld", error->message,
                     (long long)ls_plan_tokens(&self->striped, self->striped.pages));
    free(available_bytes);
    if (!ok || !ls_group_agree(self->group, pinned_memory_fits(self, error), error))
        return false;

    ls_shard_free(&self->shard);
    inputs.available_bytes = NULL;
    ls_shard_init(&self->shard, &inputs, &self->plan.limits,
                  self->settings.shard_of ? ls_busiest_rank(&self->plan, inputs.ranks)
                                          : cp_rank->rank);
    ls_shard_lay_out(&self->shard, self->plan.pages, self->plan.host_pages);
    summarise(self, &inputs);
    return true;
}

static bool open_checkpoint(ls_engine *self, ls_error *error) {
    if (!locate(self, LS_HUB_TOKENIZER | LS_HUB_WEIGHTS, error))
        return false;
    self->checkpoint = ls_checkpoint_open(self->location.folder, error);
    bool ok = self->checkpoint && ls_checkpoint_digest(self->checkpoint, &self->digest, error);
    if (!ls_group_agree(self->group, ok, error) ||
        !ls_agree_on_digest(self->group, "weights", self->location.folder, self->digest, error))
        return false;
    /* The checkpoint has the last word on what is tied and what is FP8. */
    bool distinct_head = false;
    if (!fit(self, error) ||
        !ls_group_agree(self->group,
                        ls_weights_compare_head(&self->shard.model, &distinct_head, error), error))
        return false;
    if (!ls_group_min(self->group, !distinct_head)) {
        self->config.tied = false;
        if (!fit(self, error))
            return false;
    }
    ls_number_type type = LS_BF16;
    ok = ls_weights_check(&self->shard.model, &type, error);
    self->summary.rounded_from = type == LS_FP16 ? "fp16" : type == LS_FP32 ? "fp32" : NULL;
    return ls_group_agree(self->group, ok, error);
}

static bool check_ranges(const ls_settings *settings, ls_error *error) {
    if (!settings->model)
        return ls_fail(error, "the settings need a model: a Hugging Face folder or hub name");
    if ((unsigned)settings->device > LS_DEVICE_CUDA || (unsigned)settings->kv_layout > LS_STRIPE ||
        (unsigned)settings->kv_type > LS_CACHE_INT8)
        return ls_fail(error, "device, kv_layout or kv_type has a value that its type lacks");
    const int counts[] = {settings->max_context,       settings->max_batch,
                          settings->max_step_tokens,   settings->most_sequences,
                          settings->max_input_tokens,  settings->max_queue,
                          settings->max_output_tokens, settings->threads};
    for (int i = 0; i < LS_COUNT(counts); i++)
        if (counts[i] < 0 || counts[i] > 1 << 24)
            return ls_fail(error, "a count in the settings is %d, not from 0 to 16777216",
                           counts[i]);
    return true;
}

ls_engine *ls_engine_create(ls_group *group, const ls_settings *settings, ls_error *error) {
    if (!ls_group_agree(group, check_ranges(settings, error), error) ||
        !ls_group_claim(group, error))
        return NULL;
    ls_engine *self = ls_alloc(1, sizeof *self);
    self->group = group;
    self->settings = *settings;
    bool ok = ls_agree_on_settings(group, settings, error) && locate(self, LS_HUB_CONFIG, error) &&
              read_config(self, error) && ls_place_rank(group, settings, &self->placement, error) &&
              fit(self, error) && (settings->dummy_weights || open_checkpoint(self, error));
    ls_group_expect_progress(group, false);
    if (ok)
        return self;
    ls_engine_destroy(self);
    return NULL;
}

static void report_loading(void *context, const char *what, uint64_t done, uint64_t total) {
    const ls_engine *self = context;
    ls_progress progress = self->settings.progress;
    ls_group_note_progress(self->group);
    if (progress.report && ls_group_self(self->group)->rank == 0)
        progress.report(progress.context, what, done, total);
}

static bool allocate_and_read(ls_engine *self, ls_error *error) {
    ls_shard *shard = &self->shard;
    ls_device *device = self->placement.device;
    if (!ls_shard_allocate(shard, device, self->placement.collectives, error))
        return false;
    /* Linux gives memory only when it is touched. What the user sized is taken now, for good. */
    if (!self->placement.on_gpu && self->settings.kv_bytes > 0)
        ls_shard_touch(shard);
    return ls_weights_load(&shard->model, device, (ls_progress){report_loading, self}, error);
}

static bool warm_up(ls_engine *self, ls_error *error) {
    ls_device *device = self->placement.device;
    if (!ls_runner_warm_up(&self->shard.runner, error))
        return false;
    if (self->placement.on_gpu && device->kernels->available_bytes(device) < LEAST_SPARE_BYTES)
        return ls_fail(error,
                       "the GPU's libraries have used up their reserve; set --kv-memory below %s",
                       ls_size(self->shard.cache.used_bytes).text);
    return true;
}

bool ls_engine_load(ls_engine *engine, ls_error *error) {
    if (engine->stage != LS_CREATED)
        return ls_fail(error, "ls_engine_load has been called on this engine before");
    engine->stage = LS_LOAD_FAILED;
    uint64_t hash_key = 0;
    ls_group_expect_progress(engine->group, true);
    bool ok =
        allocate_and_read(engine, error) && ls_random_bytes(&hash_key, sizeof hash_key, error);
    ok = ls_group_agree(engine->group, ok, error) &&
         ls_group_agree(engine->group, warm_up(engine, error), error);
    ls_group_expect_progress(engine->group, false);
    if (!ok)
        return false;
    ls_checkpoint_close(engine->checkpoint);
    engine->checkpoint = engine->shard.model.specs.checkpoint = NULL;
    ls_schedule_settings schedule = {.limits = engine->plan.limits,
                                     .pages = engine->plan.pages,
                                     .host_pages = engine->plan.host_pages,
                                     .hash_key = hash_key,
                                     .shares_prefixes = !engine->settings.no_prefix_cache,
                                     .pads = engine->shard.runner.graphs};
    if (ls_group_self(engine->group)->rank == 0)
        engine->scheduler = ls_scheduler_create(&schedule);
    engine->stage = LS_LOADED;
    return true;
}

const ls_summary *ls_engine_summary(const ls_engine *engine) {
    return &engine->summary;
}

void ls_engine_destroy(ls_engine *engine) {
    if (!engine)
        return;
    ls_group_expect_progress(engine->group, true);
    if (engine->stage >= LS_LOADED)
        ls_stop_stepping(engine);
    if (engine->scheduler)
        ls_drop_requests(engine);
    ls_scheduler_destroy(engine->scheduler);
    ls_shard_free(&engine->shard);
    ls_placement_close(&engine->placement);
    ls_checkpoint_close(engine->checkpoint);
    ls_plan_free(&engine->plan);
    ls_plan_free(&engine->striped);
    ls_config_free(&engine->config);
    ls_group_expect_progress(engine->group, false);
    ls_group_release(engine->group);
    free(engine);
}
