/* One rank's shard of a model. Only the weights know about sharding: past the loader, code sees
 * local sizes only. QKV, gate and up are column-parallel (split by output), and the attention
 * output and down are row-parallel (split by input). Every expert is split likewise, and the
 * embedding and the output head are split by vocabulary. In a deterministic model the attention
 * output and down are column-parallel too. */
#ifndef LOCKSTEP_ENGINE_MODEL_MODEL_H
#define LOCKSTEP_ENGINE_MODEL_MODEL_H

#include "base/arena.h"
#include "engine/checkpoint/weight_spec.h"
#include "engine/config/config.h"
#include "kernels/attention_operands.h"
#include "parallel/shards.h"

typedef struct {
    ls_matrix matrix;
    float *bias; /* or NULL */
} ls_projection;

/* MLA's padded widths. A query is its non-RoPE part, which ends at `rotary_start`, and then its
 * RoPE part. A cached key is the latent and then the RoPE key. */
typedef struct {
    int query, rotary_start, value, latent, key;
} ls_latent_widths;

/* MLA's weights besides the layer's `qkv`, whose output is then the queries (or their low-rank
 * form) followed by the key to cache. `absorb`, `value_up` and `expand` are three arrangements of
 * the checkpoint's kv_b_proj; the first and the last pass the RoPE part through unchanged. */
typedef struct {
    ls_norm query_norm;
    ls_matrix query_up; /* [heads * query][query rank] */
    int key_offset;     /* in the output of `qkv` */
    ls_matrix absorb;   /* for each head [key][query]: W_UK^T, which absorbs W_UK into a query */
    ls_matrix value_up; /* for each head [value][latent]: W_UV */
    ls_matrix expand;   /* [heads * query + heads * value][key]: every head's key and value */
} ls_latent_weights;

/* One rank's heads in a Gated DeltaNet layer. */
typedef struct {
    ls_range key, value;
} ls_delta_net_heads;

/* A Gated DeltaNet layer's weights besides its `qkv` and its `output`. The output of `qkv` is then
 * what ls_gated_delta calls `qkvz`. */
typedef struct {
    ls_matrix ba;  /* [2 * value heads][hidden]; it has no rows if they are the last of `qkv` */
    int ba_offset; /* in that case, where they start */
    const float *convolution, *a_log, *dt_bias;
    ls_norm norm;
    int first_tile; /* of the layer's part of a sequence's recurrent state */
} ls_delta_net_weights;

/* One decoder layer's weights. A norm whose gain is NULL is absent. */
typedef struct {
    const ls_layer_config *config;
    int head_width;       /* padded */
    int value_width;      /* of a head in attention's output, padded */
    int attended_columns; /* of attention's output on this rank, with any padding at its end */
    ls_layer_place place; /* where its keys and values lie in the cache */

    bool reads_joined_input; /* `qkv` reads a draft head's two inputs, and there is no norm */
    ls_norm attention_norm;
    ls_projection qkv; /* [(query heads + 2 KV heads) * head_width][hidden] */
    ls_norm query_norm, key_norm, value_norm; /* of each head */
    ls_norm all_queries_norm, all_keys_norm;  /* across heads; see ls_head_set */
    float *smoothing; /* [query heads + KV heads][head_width] for an int8 cache, or NULL */
    float *sinks;     /* for each query head of the context-parallel group, or NULL */
    int gate_offset;  /* with gated attention, where the gates start in the output of `qkv` */
    ls_latent_weights mla;
    ls_delta_net_weights delta_net;
    ls_projection output; /* [hidden][query heads * value width] */
    ls_norm attention_output_norm;

    ls_norm mlp_norm;
    ls_norm router_norm, experts_norm; /* both are `mlp_norm`, except for side experts */
    float *expert_scales;              /* [experts]: factors on the router's weights; or NULL */
    ls_projection router;              /* [experts, then any shared expert's gate][hidden] */
    float *selection_bias; /* [experts]: added to the router's scores to choose experts; or NULL */
    ls_matrix expert_gate_up, expert_down;         /* expert 0's; see ls_stacked */
    float *expert_gate_up_bias, *expert_down_bias; /* [expert][the matrix's rows], or NULL */
    ls_projection gate_up; /* [2 * intermediate][hidden], or without a gate half that */
    ls_projection down;    /* [hidden][intermediate] */
    ls_norm dense_output_norm, experts_output_norm; /* only with side experts */
    ls_norm mlp_output_norm;

    ls_matrix per_layer_gate, per_layer_projection; /* Gemma 4; replicated on every rank */
    ls_norm post_per_layer_norm;
    float output_scale; /* multiplies the residual at the end of the layer */
} ls_layer;

/* The weights with which a draft head takes its inputs; see draft_head.c. All ranks hold them
 * whole. */
typedef struct {
    ls_norm embedding_norm, hidden_norm;
    ls_matrix projection; /* EAGLE-3's fc, or an MTP layer's eh_proj */
    ls_norm input_norm, fc_norms[LS_MAX_TARGET_LAYERS]; /* optional norms before EAGLE-3's fc */
} ls_draft_head_weights;

typedef struct ls_model {
    const ls_config *config;
    const struct ls_model *target; /* the model that this one drafts for, or NULL */
    int rank, ranks;
    bool is_deterministic; /* results have the same bits at any rank count and in any batch */
    int sequence_parallel_tokens; /* the fewest rows of a sequence-parallel step */
    ls_kv_type kv_type;
    ls_heads heads;                      /* its `kv` are those of a full-attention layer */
    ls_range vocabulary;                 /* this rank's rows of the output head */
    ls_range embedded_tokens, positions; /* and of the embedding tables */
    ls_latent_widths mla;
    ls_delta_net_heads delta_net_heads;
    ls_state_shape state_shape;
    ls_geometry geometry;
    int windows[LS_ATTENTION_KINDS]; /* the tokens that a layer of each class sees; 0 for all */

    ls_matrix embedding, head; /* [vocabulary][hidden]; the same when tied */
    ls_matrix position_embedding;
    ls_matrix per_layer_embedding;  /* [vocabulary][layers * per-layer width] */
    ls_matrix per_layer_projection; /* [layers * per-layer width][hidden] */
    ls_norm per_layer_norm;
    ls_draft_head_weights draft_head;
    ls_layer *layers;
    ls_norm final_norm;
    float *frequencies[LS_ATTENTION_KINDS]; /* RoPE's, for full and for sliding-window layers */

    ls_weight_specs specs;
    size_t streamed_bytes; /* the weights that every decode step reads */
    size_t expert_bytes;   /* the routed experts, of which a step reads only the top-k */
} ls_model;

/* Converts the public API's KV cache type to the kernels'. */
ls_kv_type ls_kv_type_of(ls_cache_type type);
/* Returns the query and KV heads that a rank holds. With the layout LS_STRIPE, ranks that have the
 * same KV heads share out the pages (context parallelism); otherwise each keeps a copy. */
ls_heads ls_heads_of(const ls_config *config, ls_layout layout, int ranks, int rank);

/* Returns the KV heads that some query heads use in a layer of this class. */
ls_range ls_kv_heads_for(const ls_config *config, int kind, ls_range queries);
/* Returns the KV heads that this rank holds in a layer of this class. */
static inline ls_range ls_own_kv_heads(const ls_model *model, int kind) {
    return ls_kv_heads_for(model->config, kind, model->heads.cp_query);
}

/* Returns `settings->determinism`, with LS_DETERMINISM_AUTO turned on or off. */
ls_determinism ls_resolve_determinism(const ls_config *config, const ls_settings *settings,
                                      bool on_gpu, int ranks, int threads);

/* Works out a rank's shard, without placing any weight. `checkpoint` may be NULL; tensor names and
 * types are then assumed from the config. LS_DETERMINISM_AUTO counts as off. Recurrent states get
 * room for `settings->draft_tokens` drafts, and none if that is 0. */
void ls_model_init(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                   const ls_settings *settings, int ranks, int rank);
/* Likewise for a model or a draft head that drafts for `target`, on the target's rank. Its cache is
 * addressed by the page tables of the target, but is never striped. If it has fewer query heads
 * than there are ranks, each rank holds all of its layers. Its output head is always sharded, so
 * that the ranks agree on each draft. */
void ls_model_init_drafter(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                           const ls_settings *settings, const ls_model *target);
void ls_model_free(ls_model *model);

/* Whether the model is a drafter whose logits are laid out as its target's are. */
static inline bool ls_shares_vocabulary_shard(const ls_model *model) {
    return model->target && model->config->draft_head.vocabulary == 0;
}

/* Returns the cache's shape, without memory, for LS_FULL_ATTENTION or LS_SLIDING_WINDOW layers. */
ls_kv ls_kv_shape_of_class(const ls_model *model, int kind);

/* Gives every weight its place in the arena, and lists its weight spec in `model->specs`. */
void ls_model_lay_out(ls_model *model, ls_arena *arena);
/* After ls_model_lay_out, lays out one layer alone, or with LS_NO_LAYER (-1) the token and position
 * embeddings. `model->specs` then lists only that part's weights. */
void ls_model_lay_out_part(ls_model *model, int layer, ls_arena *arena);

#endif
