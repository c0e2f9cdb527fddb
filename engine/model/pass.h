/* The one forward pass: from a batch's tokens to this rank's shard of the logits. pass.c lays out
 * its memory, forward.c is the model, and attention.c and latent.c are the two kinds of attention
 * layer. */
#ifndef LOCKSTEP_ENGINE_MODEL_PASS_H
#define LOCKSTEP_ENGINE_MODEL_PASS_H

#include "engine/model/model.h"
#include "lockstep/measure.h"
#include "parallel/collectives/collectives.h"

enum { LS_SEGMENT_PARTS = 4 };

/* MLA's scratch. A long prefill expands the cached latents into keys and values, a segment at a
 * time. */
typedef struct {
    float *wide_queries; /* [row][heads * query], from their low-rank form */
    ls_bf16 *queries;    /* [row][heads][query] */
    ls_bf16 *latents;    /* [row][heads][latent]: the absorbed form's output */

    int segment_keys;
    ls_row *segment_rows;   /* [key]: positions 0, 1, 2, ... */
    int32_t *segment_table; /* pages 0, 1, 2, ... */
    float *segment_latents; /* [key][expand columns] */
    float *segment_heads;   /* [key][expand rows] */
    ls_kv segment_kv;
    ls_bf16 *parts; /* [LS_SEGMENT_PARTS][row][heads] outputs with their log-sums */
} ls_latent_scratch;

/* Everything on the device that the pass reads and writes besides the weights. */
typedef struct {
    const ls_model *model;
    ls_device *device;
    ls_collectives *collectives; /* NULL for a single rank */

    ls_page_pool cache;
    size_t table_entries;  /* from one of a batch's page tables to the next */
    int32_t *last_sampled; /* [slot] */

    float *rotations[LS_CLASSES]; /* [row][pairs][2] */
    float *residual;              /* [row][hidden] */
    float *sublayer;      /* [row][hidden], where one is normed or scaled before it is added */
    float *next_residual; /* [LS_SUBLAYER_LINEAR_ROWS][hidden], where there is a branch */
    float *qkv;           /* [row][qkv rows] */
    ls_bf16 *queries;     /* [the team's query heads][row][query width] */
    size_t queries_bytes; /* which start as zeros, for a shard that runs without its team */
    /* [row][output columns]. It must start as zeros, which its padding stays. */
    ls_bf16 *attended[LS_CLASSES];
    size_t attended_bytes[LS_CLASSES];
    ls_bf16 *gated;                     /* [row][intermediate] */
    float *router_logits;               /* [row][experts] */
    ls_routed_expert *routed;           /* [row][top_k] */
    float *layer_inputs, *mixed_inputs; /* [row][layer][input width] */
    float *logits;                      /* [sample][vocabulary] */
    ls_latent_scratch mla;
    uint64_t *clocks; /* [phase], and then the last reading */
    bool timed;
    /* A branch that the residual still lacks. Only forward.c's own copy of a pass ever has one, or
     * swaps the two residuals. */
    ls_add_sublayer pending;

    /* In a team of several. Outputs come with their log-sums. */
    ls_bf16 *own_outputs;   /* [the team's query heads][row], over this member's keys */
    ls_bf16 *their_outputs; /* [member][query heads][row], over each member's */
    ls_range *team;         /* host; [member]: its query heads among the team's */
    ls_sendrecv *swaps;     /* host; [member] */
} ls_pass;

/* Without memory; `pages` are this rank's. */
ls_page_pool ls_cache_shape(const ls_model *model, int pages);
size_t ls_page_bytes(const ls_model *model);
ls_limits ls_pass_limits(const ls_model *model, int rows, int samples);

void ls_pass_init(ls_pass *pass, const ls_model *model);
/* Accepts a zeroed pass. */
void ls_pass_free(ls_pass *pass);
/* Lay out all but the cache. What the layers all-reduce comes apart, and is alike on all ranks. */
void ls_pass_lay_out(ls_pass *pass, const ls_limits *limits, ls_arena *arena);
void ls_pass_lay_out_all_reduce(ls_pass *pass, size_t rows, ls_arena *arena);
/* Writes what stays the same in all steps. The staging has room for the largest one. */
void ls_pass_prepare(const ls_pass *pass, void *staging);

/* Logits are computed for `samples` rows, listed in device memory; NULL lists the first ones. */
void ls_forward(const ls_pass *pass, const ls_batch *batch, const int32_t *sample_rows,
                int samples);
/* Its parts, for a caller that holds one layer at a time. Each leaves its result in `residual`. */
void ls_forward_embedding(const ls_pass *pass, const ls_batch *batch);
void ls_forward_attention(const ls_pass *pass, ls_batch batch, const ls_layer *layer);
void ls_forward_mlp(const ls_pass *pass, int rows, const ls_layer *layer);
/* Only fills the batch's places in the cache, with numbers of the usual kind. */
void ls_dummy_prefill(const ls_pass *pass, const ls_batch *batch);
/* Runs the largest plain matrix product on scratch, and returns its FLOPs. */
double ls_multiply_alone(const ls_pass *pass, int rows);

/* In a timed step, gives a phase the time since the last call. */
static inline void ls_charge(const ls_pass *pass, ls_phase phase) {
    if (pass->timed)
        pass->device->kernels->clock(pass->device, pass->clocks + LS_PHASES, pass->clocks + phase);
}

#endif
