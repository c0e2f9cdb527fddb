/* One rank's shard of a model. Sharding belongs to the weights: past the loader, code sees local
 * sizes only. QKV, gate and up are split by output, the attention output and down by input, every
 * expert likewise, the embedding and the head by vocabulary. */
#ifndef LOCKSTEP_ENGINE_MODEL_MODEL_H
#define LOCKSTEP_ENGINE_MODEL_MODEL_H

#include "base/arena.h"
#include "engine/checkpoint/weight_spec.h"
#include "engine/config/config.h"
#include "parallel/shards.h"

typedef struct {
    ls_matrix matrix;
    float *bias; /* or NULL */
} ls_projection;

/* MLA's padded widths. A query is its plain part, which ends at `rotary_start`, and then the rotary
 * one. A cached key is the latent and then the rotary key. */
typedef struct {
    int query, rotary_start, value, latent, key;
} ls_latent_widths;

/* All that MLA has besides `qkv`, which for it gives the queries or their low-rank form, and then
 * the key. `absorb` and `expand` pass the rotary part through as it is. */
typedef struct {
    ls_norm query_norm;
    ls_matrix query_up; /* [heads * query][query rank] */
    int key_offset;     /* in the output of `qkv` */
    ls_matrix absorb;   /* for each head [key][query]: turns a query into one for cached keys */
    ls_matrix restore;  /* for each head [value][latent] */
    ls_matrix expand;   /* [heads * query + heads * value][key]: every head's key and value */
} ls_latent_weights;

/* A norm without a gain is absent. */
typedef struct {
    const ls_layer_config *config;
    int head_width; /* padded */
    ls_layer_place place;

    ls_norm attention_norm;
    ls_projection qkv; /* [(query heads + 2 KV heads) * head_width][hidden] */
    ls_norm query_norm, key_norm, value_norm;
    float *smoothing; /* [query heads + KV heads][head_width] for an int8 cache, or NULL */
    ls_latent_weights mla;
    ls_projection output; /* [hidden][query heads * value width] */
    ls_norm post_attention_norm;

    ls_norm mlp_norm;
    ls_projection router;                  /* [experts][hidden]; its bias is added to the scores */
    ls_matrix expert_gate_up, expert_down; /* the first of each stack */
    ls_projection gate_up; /* [2 * intermediate][hidden], or without a gate half that */
    ls_projection down;    /* [hidden][intermediate] */
    ls_norm post_mlp_norm;

    ls_matrix input_gate, input_projection; /* for the layer's own embedding; whole on every rank */
    ls_norm post_input_norm;
    float output_scale;
} ls_layer;

typedef struct {
    const ls_config *config;
    int rank, ranks;
    ls_kv_type kv_type;
    ls_heads heads;
    ls_range vocabulary, positions;
    ls_latent_widths mla;
    ls_geometry geometry;

    ls_matrix embedding, head; /* [vocabulary][hidden]; the same when tied */
    ls_matrix position_embedding;
    ls_matrix input_embedding;  /* [vocabulary][layers * input width] */
    ls_matrix input_projection; /* [layers * input width][hidden] */
    ls_norm input_norm;
    ls_layer *layers;
    ls_norm final_norm;
    float *frequencies[LS_CLASSES];

    ls_weight_specs specs;
    size_t streamed_bytes; /* that every decode step reads */
    size_t expert_bytes;   /* of which it reads those that are picked */
} ls_model;

ls_kv_type ls_kv_type_of(ls_cache_type type);
ls_heads ls_heads_of(const ls_config *config, ls_layout layout, int ranks, int rank);

/* Without a checkpoint, the model is what the config alone suggests. */
void ls_model_init(ls_model *model, const ls_config *config, ls_checkpoint *checkpoint,
                   const ls_settings *settings, int ranks, int rank);
void ls_model_free(ls_model *model);

/* The cache of a layer of that class, without memory. */
ls_kv ls_class_kv(const ls_model *model, int kind);

/* Gives every weight its place and its recipe. */
void ls_model_lay_out(ls_model *model, ls_arena *arena);
/* After that, lays out one layer alone, or with -1 the embeddings of tokens and positions. The
 * recipes are then its own. */
void ls_model_lay_out_part(ls_model *model, int layer, ls_arena *arena);

#endif
