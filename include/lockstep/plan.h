/* Capacity planning: the engine's own sizing, run for devices that need not exist.
 *
 * Planning reads only the model's config.json and generation_config.json. It needs no group, MPI,
 * device or weights. Create a planner for a model, and from it a deployment for each choice of
 * settings, rank count and device memory that you want to examine. Neither object changes after
 * its creation, so any thread may query it.
 *
 * A checkpoint that stores an output head although its config ties the head to the embedding needs
 * that much more memory than planned. */
#ifndef LOCKSTEP_PLAN_H
#define LOCKSTEP_PLAN_H

#include "lockstep/lockstep.h"
#include "lockstep/measure.h"

LS_BEGIN_PUBLIC

/* A model's config, loaded for planning. */
typedef struct ls_planner ls_planner;
/* The plan for running that model with given settings on given devices. */
typedef struct ls_deployment ls_deployment;

/* Loads the config of settings->model, downloading it if that is a hub name that is not cached.
 * Of the other settings it reads only `reshaping`, `progress` and `draft`, whose config it loads
 * likewise, and it keeps no pointer to any. The caller destroys the result. On failure it fills
 * `error`, returns NULL and leaves nothing to destroy. */
ls_planner *ls_planner_create(const ls_settings *settings, ls_error *error);
/* Frees the planner, whose deployments must have been destroyed. Accepts NULL. */
void ls_planner_destroy(ls_planner *planner);

/* Returns the longest context that the model's config allows. To plan beyond it, set
 * `position_limit` in the settings. */
int ls_planner_max_context(const ls_planner *planner);

/* Special values of `kv_heads` below. */
enum {
    LS_OWN_ATTENTION = 0,  /* the model as it is */
    LS_MLA_ATTENTION = -1, /* the model's MLA latent, or DeepSeek's if the model has none */
    /* A hybrid model as it is, or any other with Gated DeltaNet in three layers of every four. */
    LS_HYBRID_ATTENTION = -2
};

/* Returns the bytes of one copy of the KV cache of a sequence of `tokens`, not rounded up to pages.
 * They include a hybrid's recurrent state, so 0 tokens give that alone. A positive `kv_heads` asks
 * what they would be if the model had that many KV heads. With that or with LS_MLA_ATTENTION, full
 * attention takes the place of any Gated DeltaNet layers. Returns 0 if an argument is out of range.
 */
size_t ls_planner_sequence_bytes(const ls_planner *planner, ls_cache_type type, int kv_heads,
                                 int tokens);

/* What the KV cache could hold if it took settings->kv_bytes, or without that setting all the
 * memory that the model leaves. Unlike the engine's default cache size, this is neither capped at
 * a full batch nor halved on the CPU. Both members are 0 if the model does not fit. */
typedef struct {
    int64_t tokens;
    int64_t sequences; /* of the length that was asked about, sure to fit at once */
} ls_capacity;

/* Works out the capacity for sequences of `tokens`. This is faster than creating a deployment, so
 * it suits a search over rank counts or settings. The other arguments, and the reasons to fail, are
 * those of ls_deployment_create. A failure fills `error` and leaves `capacity` unchanged. */
bool ls_planner_capacity(const ls_planner *planner, const ls_settings *settings, int ranks,
                         size_t device_bytes, int tokens, ls_capacity *capacity, ls_error *error);

/* Returns the fewest ranks whose capacity is at least `sequences` of `tokens`; with LS_LAYOUT_AUTO,
 * in either layout. Returns 0 if no rank count has it, or if an argument is out of range. */
int ls_planner_fewest_ranks(const ls_planner *planner, const ls_settings *settings,
                            size_t device_bytes, int sequences, int tokens);

/* Returns the max_batch that an engine takes if its settings do not limit the batch. */
int ls_default_max_batch(bool on_gpu);

/* Plans a run on `ranks` ranks that have `device_bytes` of free memory each. The ranks are GPUs
 * unless settings->device is LS_DEVICE_CPU. The settings are copied; their `model` and `reshaping`
 * are ignored in favour of the planner's. So is the model that `draft` names. So is `replicas`: a
 * deployment is one replica. The summary says which KV layout LS_LAYOUT_AUTO has chosen. The caller
 * destroys the result before the planner.
 *
 * Too little memory is not a failure: ask ls_deployment_fits. The call fails for what no amount of
 * memory would allow, such as a setting out of range, more ranks than query heads, or a max_context
 * beyond the model's. It then fills `error`, returns NULL and leaves nothing to destroy. */
ls_deployment *ls_deployment_create(const ls_planner *planner, const ls_settings *settings,
                                    int ranks, size_t device_bytes, ls_error *error);
/* Frees the deployment and its summary. Accepts NULL. */
void ls_deployment_destroy(ls_deployment *deployment);

/* Returns whether the engine would have enough device memory to start. If not, it fills `reason`,
 * unless that is NULL, with the engine's refusal. The calls below work in either case. */
bool ls_deployment_fits(const ls_deployment *deployment, ls_error *reason);

/* Returns the summary that the engine would start with, which the deployment owns. Members that
 * need a machine or the weights are empty: `digest`, `rounded_from`, `device_reason`, and each
 * rank's `host`, `device`, `gpu`, `cpus` and `numa_nodes`. */
const ls_summary *ls_deployment_summary(const ls_deployment *deployment);

/* Returns the memory that each rank leaves to libraries such as cuBLAS, NCCL and MPI. */
size_t ls_deployment_reserve_bytes(const ls_deployment *deployment);

/* Returns what ls_engine_sequences would: how many sequences of `tokens` are sure to fit in the KV
 * cache at once if their first `shared_tokens` are the same. max_batch may allow fewer to run. */
int64_t ls_deployment_sequences(const ls_deployment *deployment, int tokens, int shared_tokens);

/* Returns the least `kv_bytes` setting with which so many sequences of `tokens` are sure to fit at
 * once, whether or not the devices have that much. Returns 0 unless both counts are positive, and
 * SIZE_MAX if the result is too large for its type. */
size_t ls_deployment_kv_bytes(const ls_deployment *deployment, int sequences, int tokens);

/* Returns the rank with the most KV heads, and among those the one with the most weights. The other
 * ranks wait for it in a step. */
int ls_deployment_busiest_rank(const ls_deployment *deployment);

/* Returns what ls_engine_cost would: the work of one rank for a decode step or a prefill. The
 * result is all zeros if there is no such rank. */
ls_cost ls_deployment_cost(const ls_deployment *deployment, int rank, ls_load load);

/* The connections between the ranks of a deployment. Rates are what one rank can send. */
typedef struct {
    double latency_s;      /* of a small NCCL collective */
    double peer_latency_s; /* of one through peer memory; 0 if the ranks cannot use that */
    double sum_bytes_per_s;
    double exchange_bytes_per_s; /* among ranks that stripe the same KV heads */
} ls_links;

/* A GPU as its maker describes it. All rates must be positive. */
typedef struct {
    ls_work peak_rates; /* memory bandwidth, and dense bf16 FLOP/s on tensor cores */
    ls_links links;
} ls_hardware;

typedef struct {
    double phase_s[LS_PHASES], total_s;
} ls_timing;

/* Estimates the time of a decode step or of a whole prefill on such GPUs. The estimate is
 * calibrated on one H100 SXM, and takes other GPUs to reach the same shares of their peak rates.
 * The result is all zeros unless the load's sequences and tokens are positive. */
ls_timing ls_deployment_time(const ls_deployment *deployment, const ls_hardware *hardware,
                             ls_load load);

LS_END_PUBLIC

#endif
