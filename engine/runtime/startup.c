/* Start-up, from settings to a loaded engine. Each stage ends with all ranks agreeing on its
 * outcome, so a failure anywhere is reported once and leaves no rank waiting. Cheap checks come
 * first, so that nothing large is downloaded or read for a model that cannot run.
 *
 * That is why plan_memory, which allocates no device memory, runs up to three times:
 * 1. from the config alone, to refuse a model that does not fit before downloading its weights;
 * 2. with the checkpoint's headers, which say which matrices really are quantised;
 * 3. only if the checkpoint has an output head of its own, although its config ties it. Each rank
 *    compares its own share of the head, so this needs the shards from step 2.
 *
 * The stages are collective over the whole job, so all replicas get the same model and the same
 * plan. ls_group_all_ok returns whether all ranks succeeded. With --shard-of N, a benchmark runs
 * one rank alone as if it were the busiest of N. */
#include <omp.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/process.h"
#include "engine/cache/budget.h"
#include "engine/checkpoint/weights.h"
#include "engine/measure/dummy_weights.h"
#include "engine/plan/cost.h"
#include "engine/plan/settings.h"
#include "engine/plan/step_costs.h"
#include "engine/runtime/agreement.h"
#include "engine/runtime/engine.h"
#include "engine/runtime/masks.h"
#include "engine/runtime/weights_digest.h"
#include "parallel/group/replicas.h"

enum { LEAST_SPARE_BYTES = 32 << 20 }; /* of GPU memory that must be left after warm-up */

/* The download callback of ranks other than 0. It passes on only notices, such as that this rank is
 * waiting out the hub's rate limit. */
static void report_only_notices(void *context, const char *what, uint64_t done, uint64_t total) {
    const ls_progress *progress = context;
    if (total == 0 && progress->report)
        progress->report(progress->context, what, done, total);
}

/* Collective. Finds or downloads a model's files that `parts` (LS_HUB_ flags) names, and sets
 * `location`. Rank 0 goes first and chooses the repository's commit, which the others then use.
 * So where the ranks share a download cache, rank 0 does all the downloading. */
static bool fetch(ls_engine *self, const char *model, unsigned parts, ls_location *location,
                  ls_error *error) {
    const ls_settings *settings = &self->settings;
    bool is_rank0 = ls_group_self(self->job)->rank == 0;
    ls_group_expect_progress(self->job, false); /* downloads have timeouts of their own */
    bool ok = !is_rank0 || ls_hub_locate(model, parts, false, settings->progress, location, error);
    if (!ls_group_all_ok(self->job, ok, error))
        return false;
    ls_group_broadcast(self->job, location->commit, sizeof location->commit);
    ls_progress notices = {report_only_notices, &self->settings.progress};
    ok = is_rank0 ||
         ls_hub_locate(model, parts & ~LS_HUB_TOKENIZER, false, notices, location, error);
    /* Another replica's leader needs the tokenizer only for grammars, so it may go without. */
    if (ok && !is_rank0 && (parts & LS_HUB_TOKENIZER) && ls_group_self(self->group)->rank == 0) {
        ls_location same_commit = *location;
        ls_hub_locate(model, LS_HUB_TOKENIZER, false, notices, &same_commit, &(ls_error){0});
    }
    ok = ls_group_all_ok(self->job, ok, error);
    ls_group_expect_progress(self->job, true);
    return ok;
}

static bool fetch_model(ls_engine *self, unsigned parts, ls_error *error) {
    return fetch(self, self->settings.model, parts, &self->location, error);
}

/* An MTP head lies in the model's own files. */
static bool fetch_drafter(ls_engine *self, unsigned parts, ls_error *error) {
    if (ls_draft_choice_of(&self->settings) == LS_DRAFT_SEPARATE)
        return fetch(self, self->settings.draft, parts, &self->drafter.location, error);
    self->drafter.location = self->location;
    return true;
}

/* The tensor-parallel size: a replica's ranks, or the number that --shard-of imitates. */
static int tensor_parallel_size(const ls_engine *self) {
    return LS_MAX(ls_group_self(self->group)->ranks, self->settings.shard_of);
}

static bool check_benchmark_settings(const ls_engine *self, ls_error *error) {
    const ls_settings *settings = &self->settings;
    if (ls_is_reshaped(settings->reshaping) && !settings->dummy_weights)
        return ls_fail(error, "--layers, --kv-heads, --mla-latent and --full-attention-interval "
                              "need --dummy-weights");
    return !settings->shard_of || ls_group_self(self->job)->ranks == 1 ||
           ls_fail(error, "--shard-of runs one rank alone; start only one");
}

/* Collective. Loads the model's config, checks the settings against it, and checks that all ranks
 * have the same one. */
static bool read_config(ls_engine *self, ls_error *error) {
    const char *folder = self->location.folder;
    bool ok = check_benchmark_settings(self, error) &&
              ls_config_load(folder, self->settings.reshaping, &self->config, error) &&
              ls_check_settings(&self->config, &self->settings, tensor_parallel_size(self), error);
    self->digest = ls_digest_config(folder, self->config.quantisation.file);
    return ls_group_all_ok(self->job, ok, error) &&
           ls_agree_on_digest(self->job, "configs", folder, self->digest, error);
}

/* Collective. Does the same for a model drafter, if there is one. Its digest is only compared
 * between the ranks: a drafter changes no answer. */
static bool read_drafter_config(ls_engine *self, ls_error *error) {
    if (!ls_wants_draft_model(&self->settings))
        return true;
    if (!fetch_drafter(self, LS_HUB_CONFIG, error))
        return ls_fail_to_locate_drafter(error);
    ls_draft_model *drafter = &self->drafter;
    const char *folder = drafter->location.folder;
    bool ok = ls_draft_model_read_config(drafter, ls_draft_choice_of(&self->settings),
                                         &self->config, error);
    return ls_group_all_ok(self->job, ok, error) &&
           ls_agree_on_digest(self->job, "configs", folder,
                              ls_digest_config(folder, drafter->config.quantisation.file), error);
}

/* Collective. Fills in the engine's public summary from the plan and from every rank's placement.
 */
static void summarise(ls_engine *self, const ls_plan_inputs *inputs) {
    const ls_rank_info *process = ls_group_self(self->group);
    int job_ranks = ls_group_self(self->job)->ranks;
    ls_rank_summary own = self->plan.ranks[self->shard.model.rank];
    own.job_rank = process->job_rank;
    memcpy(own.host, process->host, sizeof own.host);
    memcpy(own.device, self->placement.device->name, sizeof own.device);
    own.gpu = self->placement.affinity.gpu;
    memcpy(own.cpus, self->placement.affinity.cpus, sizeof own.cpus);
    memcpy(own.numa_nodes, self->placement.affinity.numa_nodes, sizeof own.numa_nodes);
    self->rank_summaries = ls_resize(self->rank_summaries, job_ranks, sizeof own);
    ls_gather_by_replica(self->group, &own, self->rank_summaries, sizeof own);
    self->summary = ls_summarise_plan(inputs, &self->plan);
    self->summary.ranks = process->ranks;
    self->summary.replicas = job_ranks / process->ranks;
    self->summary.rank = self->rank_summaries;
    self->summary.deterministic = self->shard.model.is_deterministic;
    self->summary.folder = self->location.folder;
    self->summary.digest = self->digest;
    self->summary.device_reason = self->placement.reason.message;
    const char *all_reduce = self->placement.choice.description.message;
    self->summary.all_reduce = *all_reduce ? all_reduce : NULL;
    self->summary.striped_tokens =
        ls_plan_token_capacity(&self->striped_plan, self->striped_plan.pages);
}

/* Checks that --kv-offload fits in this rank's share of its node's free host memory. */
static bool pinned_memory_fits(const ls_engine *self, ls_error *error) {
    size_t share_bytes = ls_available_host_bytes() / ls_group_self(self->job)->node_ranks;
    return self->settings.kv_offload_bytes <= share_bytes ||
           ls_fail(error, "--kv-offload %s does not fit: a rank's share of host memory is %s",
                   ls_size(self->settings.kv_offload_bytes).text, ls_size(share_bytes).text);
}

/* Collective. Returns the free device memory of each tensor-parallel rank: the least that it has in
 * any replica, since a request must fit wherever it is sent. The caller frees the array. */
static size_t *gather_available_bytes(const ls_engine *self) {
    const ls_placement *placement = &self->placement;
    ls_device *device = placement->device;
    size_t own_bytes =
        ls_bounded_free_bytes(device->kernels->available_bytes(device),
                              device->kernels->total_bytes(device), self->settings.memory_share) /
        placement->ranks_on_device;
    int ranks = tensor_parallel_size(self), job_ranks = ls_group_self(self->job)->ranks;
    size_t *bytes = ls_alloc(LS_MAX(ranks, job_ranks), sizeof own_bytes);
    for (int rank = 0; rank < ranks; rank++) /* for the ranks that --shard-of imitates */
        bytes[rank] = own_bytes;
    ls_gather_by_replica(self->group, &own_bytes, bytes, sizeof own_bytes);
    for (int i = ranks; i < job_ranks; i++)
        bytes[i % ranks] = LS_MIN(bytes[i % ranks], bytes[i]);
    return bytes;
}

/* Collective. Sizes the KV cache and the batch from the free memory of all ranks, and lays out this
 * rank's shard. Every rank computes the same plan. It replaces any earlier plan. */
static bool plan_memory(ls_engine *self, ls_error *error) {
    const ls_rank_info *process = ls_group_self(self->group);
    size_t *available_bytes = gather_available_bytes(self);
    ls_plan_inputs inputs = {.config = &self->config,
                             .checkpoint = self->checkpoint,
                             .drafter =
                                 ls_wants_draft_model(&self->settings) ? &self->drafter : NULL,
                             .settings = self->settings,
                             .on_gpu = self->placement.on_gpu,
                             .ranks = tensor_parallel_size(self),
                             .threads = -ls_group_min(self->group, -self->placement.threads),
                             .available_bytes = available_bytes};
    inputs.settings.kv_layout = ls_choose_layout(&inputs);
    bool ok = ls_make_plan(&inputs, &self->plan, error);
    if (ls_plan_striped(&inputs, &self->plan, &self->striped_plan) && !ok)
        ls_error_set(
            error, "%s; with --kv-layout stripe it would hold %lld", error->message,
            (long long)ls_plan_token_capacity(&self->striped_plan, self->striped_plan.pages));
    free(available_bytes);
    if (!ok && self->settings.memory_share > 0)
        ls_error_set(error, "%s. --gpu-memory-utilization %g limits the memory", error->message,
                     (double)self->settings.memory_share);
    int sharers = self->placement.ranks_on_device;
    if (!ok && !inputs.on_gpu && sharers > ls_group_self(self->job)->node_ranks)
        ls_error_set(error,
                     "%s. The node's memory is divided among all its %d MPI processes, "
                     "unless kv_bytes is set",
                     error->message, sharers);
    /* All ranks have the same `ok`, so they skip the agreement together. */
    if (!ok || !ls_group_all_ok(self->job, pinned_memory_fits(self, error), error))
        return false;

    ls_shard_free(&self->shard);
    inputs.available_bytes = NULL;
    int rank = self->settings.shard_of ? ls_busiest_rank(&self->plan, inputs.ranks) : process->rank;
    ls_shard_init(&self->shard, &inputs, &self->plan.limits, rank);
    ls_shard_lay_out(&self->shard, self->plan.pages, self->plan.host_pages);
    summarise(self, &inputs);
    return true;
}

/* Collective. Downloads and opens a model drafter's checkpoint, if there is one. Only rank 0 has
 * the tokenizers. */
static bool open_drafter(ls_engine *self, ls_error *error) {
    if (!ls_wants_draft_model(&self->settings))
        return true;
    if (!fetch_drafter(self, LS_HUB_TOKENIZER | LS_HUB_WEIGHTS, error))
        return ls_fail_in("--draft", error);
    uint64_t digest = 0;
    bool ok = (ls_group_self(self->job)->rank > 0 ||
               ls_check_same_tokens(&self->drafter, self->location.folder, error)) &&
              ls_draft_model_open(&self->drafter, &digest, error);
    return ls_group_all_ok(self->job, ok, error) &&
           ls_agree_on_digest(self->job, "weights", self->drafter.location.folder, digest, error);
}

/* Collective. Downloads and opens the checkpoint, plans again with it, and checks its tensors. */
static bool open_checkpoint(ls_engine *self, ls_error *error) {
    if (!fetch_model(self, LS_HUB_TOKENIZER | LS_HUB_WEIGHTS, error))
        return false;
    self->checkpoint = ls_checkpoint_open(self->location.folder, error);
    bool ok = self->checkpoint && ls_checkpoint_digest(self->checkpoint, &self->digest, error);
    if (!ls_group_all_ok(self->job, ok, error) ||
        !ls_agree_on_digest(self->job, "weights", self->location.folder, self->digest, error) ||
        !open_drafter(self, error))
        return false;

    /* If the config ties the LM head to the embedding, but the checkpoint stores a different head,
     * the stored one is used and needs memory of its own. */
    bool distinct_head = false;
    if (!plan_memory(self, error) ||
        !ls_group_all_ok(self->job,
                         ls_compare_lm_head_to_embedding(&self->shard.model, &distinct_head, error),
                         error))
        return false;
    bool tied_on_all_ranks = ls_group_min(self->job, !distinct_head);
    if (!tied_on_all_ranks) {
        self->config.tied = false;
        if (!plan_memory(self, error))
            return false;
    }
    ls_number_type stored_type = LS_BF16; /* fp16 and fp32 matrices will be rounded to bf16 */
    ok = ls_weights_check(&self->shard.model, &stored_type, error);
    if (stored_type == LS_FP16 || stored_type == LS_FP32)
        self->summary.rounded_from = stored_type == LS_FP16 ? "fp16" : "fp32";
    if (ok && self->drafter.checkpoint)
        ok = ls_weights_check(&self->shard.drafter.model, &stored_type, error) ||
             ls_fail_in("--draft", error);
    return ls_group_all_ok(self->job, ok, error);
}

static bool check_basic_settings(const ls_settings *settings, ls_error *error) {
    if (!settings->model)
        return ls_fail(error, "the settings need a model: a Hugging Face folder or hub name");
    if (settings->replicas < 0)
        return ls_fail(error, "--replicas cannot be negative");
    if (!(settings->memory_share >= 0 && settings->memory_share <= 1))
        return ls_fail(error, "the setting memory_share must be from 0 to 1");
    return ls_check_setting_ranges(settings, error);
}

static bool join_replica(ls_engine *self, ls_error *error) {
    self->group = ls_join_replica(self->job, LS_MAX(self->settings.replicas, 1), error);
    return self->group != NULL;
}

ls_engine *ls_engine_create(ls_group *group, const ls_settings *settings, ls_error *error) {
    if (!ls_group_all_ok(group, check_basic_settings(settings, error), error) ||
        !ls_group_claim(group, error))
        return NULL;
    ls_engine *self = ls_alloc(1, sizeof *self);
    self->job = group;
    self->settings = *settings;
    bool ok = ls_agree_on_settings(group, settings, error) && join_replica(self, error) &&
              fetch_model(self, LS_HUB_CONFIG, error) && read_config(self, error) &&
              read_drafter_config(self, error) &&
              ls_place_rank(self->group, settings, &self->placement, error) &&
              plan_memory(self, error) &&
              (settings->dummy_weights ||
               (open_checkpoint(self, error) && ls_load_stop_conditions(self, error)));
    ls_group_expect_progress(group, false);
    if (ok)
        return self;
    ls_engine_destroy(self);
    return NULL;
}

/* The loader's progress callback. It also tells the watchdog that this rank is not stuck. */
static void report_loading(void *context, const char *what, uint64_t done, uint64_t total) {
    const ls_engine *self = context;
    ls_progress progress = self->settings.progress;
    ls_group_note_progress(self->job);
    if (progress.report && ls_group_self(self->job)->rank == 0)
        progress.report(progress.context, what, done, total);
}

static bool load_weights(ls_engine *self, const ls_model *model, ls_error *error) {
    ls_device *device = self->placement.device;
    ls_progress progress = {report_loading, self};
    if (self->settings.dummy_weights)
        return ls_dummy_weights_load(model, device, progress, error);
    /* Quantising runs on OpenMP's default number of threads, which belongs to our caller. */
    int callers_threads = omp_get_max_threads();
    omp_set_num_threads(self->placement.threads);
    bool ok = ls_weights_load(model, device, progress, error);
    omp_set_num_threads(callers_threads);
    return ok;
}

static bool allocate_and_load_weights(ls_engine *self, ls_error *error) {
    ls_shard *shard = &self->shard;
    ls_device *device = self->placement.device;
    if (!ls_shard_allocate(shard, device, self->placement.collectives, error))
        return false;
    /* Linux commits memory only when it is touched. If the user set --kv-memory, commit it all now,
     * so that a shortage shows at start-up. */
    if (!self->placement.on_gpu && self->settings.kv_bytes > 0)
        ls_shard_prefault(shard);
    return load_weights(self, &shard->model, error) &&
           (!shard->runner.drafter || load_weights(self, &shard->drafter.model, error) ||
            ls_fail_in("--draft", error));
}

/* Collective. Each replica has read all the weights, so each finds their digest by itself. */
static bool digest_weights(ls_engine *self, uint64_t *digest, ls_error *error) {
    bool ok = ls_digest_weights(self->group, self->checkpoint, digest, error);
    return ls_all_replicas_ok(self->group, ok, error) &&
           ls_agree_on_digest(self->job, "weights", self->location.folder, *digest, error);
}

/* Collective. Loads the weights, and hashes them on the way if any rank has passed a `digest`. */
static bool load_and_digest_weights(ls_engine *self, uint64_t *digest, ls_error *error) {
    bool hashing = !ls_group_min(self->job, !digest) && self->checkpoint;
    if (hashing)
        ls_checkpoint_start_hashing(self->checkpoint);
    uint64_t result = 0;
    bool ok = ls_group_all_ok(self->job, allocate_and_load_weights(self, error), error) &&
              (!hashing || digest_weights(self, &result, error));
    if (digest)
        *digest = result;
    return ok;
}

/* Collective. Initialises the runner and captures its CUDA graphs, and then checks that they have
 * left some GPU memory free. */
static bool warm_up(ls_engine *self, ls_error *error) {
    ls_device *device = self->placement.device;
    ls_error notice = {""};
    if (!ls_runner_warm_up(&self->shard.runner, &notice, error))
        return false;
    ls_progress progress = self->settings.progress;
    if (*notice.message && progress.report)
        progress.report(progress.context, notice.message, 0, 0);
    if (self->placement.on_gpu && device->kernels->available_bytes(device) < LEAST_SPARE_BYTES)
        return ls_fail(error,
                       "too little GPU memory is left after CUDA and NCCL have started; set "
                       "--kv-memory below %s",
                       ls_size(self->shard.cache.used_bytes).text);
    return true;
}

static ls_draft_settings draft_settings(const ls_engine *self) {
    ls_plan_inputs inputs = {.config = &self->config,
                             .settings = self->settings,
                             .on_gpu = self->placement.on_gpu,
                             .ranks = tensor_parallel_size(self)};
    return (ls_draft_settings){
        .source = self->shard.runner.drafter ? LS_DRAFTS_FROM_MODEL : LS_DRAFTS_FROM_NGRAMS,
        .fixed_length = self->settings.draft_tokens > 0,
        .acceptance = self->settings.draft_acceptance,
        .costs =
            ls_estimate_step_costs(&inputs, &self->plan, self->placement.device->flops_per_byte)};
}

/* Collective. Creates a scheduler on each replica's leader. With several replicas, it also connects
 * the leaders to a router on rank 0. */
static bool start_scheduling(ls_engine *self, uint64_t hash_key, ls_error *error) {
    int replicas = self->summary.replicas;
    ls_channel *to_leaders = ls_alloc(replicas, sizeof *to_leaders);
    bool ok = replicas == 1 || ls_connect_leaders(self->group, to_leaders, &self->to_router, error);
    ls_schedule_settings schedule = {.limits = self->plan.limits,
                                     .drafts = draft_settings(self),
                                     .pages = self->plan.pages,
                                     .host_pages = self->plan.host_pages,
                                     .hash_key = hash_key,
                                     .prefix_caching = !self->settings.no_prefix_cache,
                                     .pad_batches = self->shard.runner.has_graphs,
                                     .constraints = ls_request_constraint_hooks};
    if (ok && ls_group_self(self->group)->rank == 0)
        self->scheduler = ls_scheduler_create(&schedule);
    if (ok && replicas > 1 && ls_group_self(self->job)->rank == 0)
        self->router = ls_router_create(self, to_leaders, hash_key);
    for (int replica = 0; !self->router && replica < replicas; replica++)
        ls_channel_free(&to_leaders[replica]);
    free(to_leaders);
    return ok;
}

bool ls_engine_load(ls_engine *engine, ls_error *error) {
    return ls_engine_load_with_digest(engine, NULL, error);
}

bool ls_engine_load_with_digest(ls_engine *engine, uint64_t *digest, ls_error *error) {
    if (engine->stage != LS_CREATED)
        return ls_fail(error, "ls_engine_load has been called on this engine before");
    engine->stage = LS_LOAD_FAILED; /* until it has succeeded */
    uint64_t hash_key = 0;          /* a secret, so that prefix cache collisions cannot be forced */
    ls_group_expect_progress(engine->job, true);
    bool ok =
        load_and_digest_weights(engine, digest, error) &&
        ls_group_all_ok(engine->job, ls_random_bytes(&hash_key, sizeof hash_key, error), error) &&
        ls_group_all_ok(engine->job, warm_up(engine, error), error) &&
        start_scheduling(engine, hash_key, error);
    ls_group_expect_progress(engine->job, false);
    if (!ok)
        return false;
    ls_checkpoint_close(engine->checkpoint);
    engine->checkpoint = engine->shard.model.specs.checkpoint = NULL;
    ls_checkpoint_close(engine->drafter.checkpoint);
    engine->drafter.checkpoint = engine->shard.drafter.model.specs.checkpoint = NULL;
    engine->stage = LS_LOADED;
    return true;
}

const ls_summary *ls_engine_summary(const ls_engine *engine) {
    return &engine->summary;
}

void ls_engine_destroy(ls_engine *engine) {
    if (!engine)
        return;
    ls_router_destroy(engine->router);
    ls_group_expect_progress(engine->job, true);
    if (engine->stage >= LS_LOADED)
        ls_stop_stepping(engine);
    if (engine->scheduler)
        ls_drop_requests(engine);
    ls_scheduler_destroy(engine->scheduler);
    ls_shard_free(&engine->shard);
    ls_placement_close(&engine->placement);
    ls_channel_free(&engine->to_router);
    ls_leave_replica(engine->group);
    ls_checkpoint_close(engine->checkpoint);
    free(engine->rank_summaries);
    ls_plan_free(&engine->plan);
    ls_plan_free(&engine->striped_plan);
    ls_tokenizer_destroy(engine->tokenizer);
    free(engine->masks);
    ls_draft_model_free(&engine->drafter);
    ls_config_free(&engine->config);
    ls_group_expect_progress(engine->job, false);
    ls_group_release(engine->job);
    free(engine);
}
