/* The forward pass, from a batch's tokens to this rank's shard of the logits. forward.c is the
 * model, and the place to start reading. attention.c, mla.c and delta_net.c compute attention,
 * residual.h adds sublayers' outputs across ranks, and pass.c lays out the activations' memory. */
#ifndef LOCKSTEP_ENGINE_MODEL_PASS_H
#define LOCKSTEP_ENGINE_MODEL_PASS_H

#include "engine/model/model.h"
#include "lockstep/measure.h"
#include "parallel/collectives/collectives.h"

/* How many segments' partial attention results are kept before they are merged. */
enum { LS_SEGMENT_PARTS = 4 };

/* MLA's scratch memory. A long prefill expands the cached latents into per-head keys and values,
 * one segment of the sequence at a time (mla.c). */
typedef struct {
    float *projected_queries; /* [row][heads * query]: the output of `query_up` */
    ls_bf16 *queries;         /* [row][heads][query] */
    ls_bf16 *latents;         /* [row][heads][latent]: the absorbed form's output */

    int segment_keys;       /* the most keys in a segment */
    ls_row *segment_rows;   /* [key]: positions 0, 1, 2, ... */
    int32_t *segment_table; /* pages 0, 1, 2, ... */
    float *segment_latents; /* [key][expand columns] */
    float *segment_heads;   /* [key][expand rows] */
    ls_kv segment_kv;       /* a small KV cache for the expanded segment */
    ls_bf16 *parts;         /* [LS_SEGMENT_PARTS][row][heads]: outputs, each with its log-sum-exp */
} ls_latent_scratch;

/* The memory with which a deterministic model gathers arrays that the ranks share by columns. */
typedef struct {
    ls_bf16 *gated;         /* [row][top_k][own columns]: the routed experts' activations */
    ls_bf16 *input;         /* [row][columns]: the whole input of a projection */
    float *own_outputs;     /* [row][own columns of the hidden size] */
    char *messages;         /* what an all-gather receives */
    size_t message_bytes;   /* the most from one rank */
    int *first_heads;       /* host; [rank]: its first query head */
    int *first_value_heads; /* likewise, its first value head in a Gated DeltaNet layer */
    int *bounds;            /* host; [ranks + 1] */
} ls_gather_scratch;

/* The memory of sequence parallelism. */
typedef struct {
    int rows, columns;     /* the most that are summed; 0 if no step is sequence-parallel */
    ls_bf16 *exchanged;    /* [row][columns]: this rank's partial sums, and later the normed rows */
    ls_bf16 *received;     /* [rank][own row][columns]: the other ranks' partial sums */
    ls_sendrecv *messages; /* host; [rank] */
} ls_scatter_scratch;

/* Everything on the device that the pass reads and writes besides the weights. */
typedef struct ls_pass {
    const ls_model *model;
    ls_device *device;
    ls_collectives *collectives; /* NULL for a single rank */
    bool on_gpu;

    ls_page_pool cache;
    size_t page_table_stride; /* the stride from one of a batch's page tables to the next */
    /* Each is [slot][state_pages]: the `page_table` and `snapshot_table` of an ls_states. */
    const int32_t *state_tables[LS_STATE_TABLES];
    int32_t *last_sampled; /* [slot][LS_MAX_DECODE_ROWS]: the latest token, then drafts */

    float *rotations[LS_ATTENTION_KINDS]; /* [row][pairs][2]: RoPE's cosines and sines */
    float *residual;                      /* [row][hidden] */
    float *sublayer;       /* [row][hidden]: an output that is not summed in the residual's place */
    float *experts_output; /* [row][hidden]: that of side experts, before its own norm */
    float *head_squares;   /* [row][ls_head_squares_stride], for norms across heads */
    ls_bf16 *prenorm_values; /* the arrays of the residual's ls_prenorm */
    float *prenorm_squares;
    float *qkv; /* [row][qkv rows] */
    float *ba;  /* [row][ba rows], for Gated DeltaNet layers whose `qkv` does not include them */
    float *zero_block; /* zeros, as large as a block of the cache, if there are recurrent states */
    /* The queries start as zeros, because --shard-of never receives those of other ranks. */
    ls_bf16 *queries; /* [the CP group's query heads][row][query width] */
    size_t queries_bytes;
    /* [row][attended columns]: attention's output. It must start as zeros, because its padding is
     * never written. */
    ls_bf16 *attended[LS_LAYER_KINDS];
    size_t attended_bytes[LS_LAYER_KINDS];
    ls_bf16 *mlp_activations; /* [row][intermediate]: the MLP's activations */
    float *router_logits;     /* [row][experts] */
    ls_routed_expert *routed; /* [row][top_k] */
    float *per_layer_embeddings, *per_layer_projected; /* [row][layer][per-layer width] */
    float *logits;                                     /* [sample][vocabulary] */
    ls_latent_scratch mla;
    uint64_t *clocks; /* [phase]: accumulated nanoseconds; then the time of the last reading */
    bool timed;       /* whether this step reads the clocks */
    ls_gather_scratch gather;
    ls_scatter_scratch scatter;

    /* For a draft head and its target; see draft_head.c. */
    const struct ls_pass *target, *draft_head; /* each has the other; otherwise both are NULL */
    float *target_states; /* [row][target layer][the target's hidden]: a head's input */
    float *fused_states;  /* [row][hidden]: those after EAGLE-3's fc */
    float *joined_inputs; /* [row][2][hidden]: the normed embedding and hidden state */

    /* For context parallelism (CP). Each output is followed by its log-sum-exp. */
    ls_bf16 *partial_outputs;  /* [the CP group's query heads][row], over this rank's keys */
    ls_bf16 *received_outputs; /* [CP rank][own query heads][row], over that rank's keys */
    ls_range *cp_query_heads;  /* host; [CP rank]: its query heads among the group's */
    ls_sendrecv *messages;     /* host; [CP rank] */
    /* A scratch KV cache for `gathered_keys` keys from all the CP ranks (context_parallel.c). */
    int gathered_keys;
    void *gathered_pages;
    int32_t *gathered_table;
} ls_pass;

static inline int ls_head_squares_stride(const ls_config *config) {
    return LS_ROUND_UP(config->query_heads + config->window_kv_heads, LS_TILE);
}

/* Returns the shape of this rank's KV cache with `pages` pages. It has no memory yet. */
ls_page_pool ls_cache_shape(const ls_model *model, int pages);
/* Places such a cache in the arena. */
ls_page_pool ls_lay_out_page_pool(const ls_model *model, ls_arena *arena, int pages);
/* The size of one page on this rank, over all layers. */
size_t ls_page_bytes(const ls_model *model);
/* Returns the largest operand sizes of a step with up to `rows` tokens and `samples` sampled
 * sequences, from which a back end sizes its workspace. */
ls_limits ls_pass_limits(const ls_model *model, int rows, int samples);

/* Allocates the pass's host arrays. Its device buffers are placed later, by ls_pass_lay_out. */
void ls_pass_init(ls_pass *pass, const ls_model *model, bool on_gpu);
/* Accepts a zeroed pass. */
void ls_pass_free(ls_pass *pass);
/* These two place all buffers except the KV cache. The second places those that are all-reduced:
 * they get an arena of their own, whose layout is the same on all ranks. */
void ls_pass_lay_out(ls_pass *pass, const ls_limits *limits, ls_arena *arena);
void ls_pass_lay_out_all_reduce(ls_pass *pass, size_t rows, ls_arena *arena);
/* Zeroes the buffers that must start as zeros, and uploads those that never change. `staging` is
 * pinned memory with room for the largest step; only MLA and context parallelism use it. It is
 * collective, because it also makes the first calls of the collectives that only some steps use. */
void ls_pass_prepare(const ls_pass *pass, void *staging);

/* Runs the whole model. Logits are computed for `samples` rows, which `sample_rows` lists in device
 * memory; NULL stands for the first rows. */
void ls_forward(const ls_pass *pass, const ls_batch *batch, const int32_t *sample_rows,
                int samples);
/* Runs only as much of the model as it takes to cache the batch's keys and values. It is for
 * drafters, which have no recurrent states. */
void ls_forward_into_cache(const ls_pass *pass, const ls_batch *batch);
/* The parts of ls_forward, for `convert`, which holds one layer at a time. Each leaves its result
 * in `residual`. */
void ls_forward_embedding(const ls_pass *pass, const ls_batch *batch);
void ls_forward_attention(const ls_pass *pass, ls_batch batch, const ls_layer *layer);
void ls_forward_mlp(const ls_pass *pass, int rows, const ls_layer *layer);

/* For profiling: adds the device's time since the previous call, which `clocks[LS_PHASES]`
 * remembers, to the total of `phase`. It does nothing unless the step is timed. */
static inline void ls_end_phase(const ls_pass *pass, ls_phase phase) {
    if (pass->timed)
        pass->device->kernels->clock(pass->device, pass->clocks + LS_PHASES, pass->clocks + phase);
}

#endif
