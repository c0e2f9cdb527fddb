/* A model's shape and traits, from config.json and generation_config.json. Past this point no code
 * knows a family's name. Absent settings mean what they mean to transformers. */
#ifndef LOCKSTEP_ENGINE_CONFIG_CONFIG_H
#define LOCKSTEP_ENGINE_CONFIG_CONFIG_H

#include "engine/cache/tables.h"
#include "engine/config/family.h"
#include "engine/config/rope.h"
#include "lockstep/lockstep.h"

enum { LS_MAX_LAYERS = 1024, LS_MAX_POSITIONS = 1 << 24 /* fp32 counts no further */ };

typedef struct {
    int kind;         /* LS_FULL_CLASS or LS_WINDOW_CLASS: the index of its head width and RoPE */
    int kv_layer;     /* whose cache it reads; most have their own */
    int intermediate; /* of its MLP, or of its shared experts; may be 0 */
    bool has_experts;
    float score_scale;
} ls_layer_config;

/* MLA. A head's query and key have a plain and a rotary part. The cache has one head, whose key is
 * the latent and the rotary key. */
typedef struct {
    int latent;     /* 0: not MLA */
    int query_rank; /* 0: queries are projected directly */
    int plain_width, rotary_width, value_width;
} ls_latent_config;

typedef struct {
    int count; /* 0: none */
    int top_k, width;
    bool sigmoid, normalised;
    int groups, kept_groups;
    float scale;
} ls_expert_config;

typedef struct {
    bool present;
    int block_rows, block_columns; /* of a scale; 0: it is a row's or the tensor's */
} ls_fp8_config;

typedef struct {
    const char *family;
    const ls_names *names;
    ls_reshaping reshaping;
    int layers, hidden, vocabulary;
    int unused_layers; /* that a checkpoint may have after the last, for speculative decoding */
    int query_heads, kv_heads;
    int head_widths[LS_CLASSES]; /* of queries and keys */
    int window;                  /* of the layers of that class; 0 without any */
    ls_rope ropes[LS_CLASSES];
    bool one_rope, interleaved;
    int max_positions; /* that a run may use */
    int model_positions, learned_positions;
    ls_layer_config layer[LS_MAX_LAYERS];
    ls_latent_config mla;
    ls_expert_config experts;
    ls_fp8_config fp8;
    int input_width, input_vocabulary; /* of the embeddings that each layer gets; 0: none */

    float norm_epsilon, gain_offset;
    ls_activation activation;
    bool tied; /* the output head is the embedding */
    bool layer_norm, transposed, qkv_by_head;
    bool qkv_bias, output_bias, mlp_bias, qk_norm, value_norm, layer_scalars;
    float embedding_scale, sublayer_scale, logit_scale, score_cap, logit_cap;

    int32_t *eos_tokens; /* of both files */
    int eos_count;
    ls_sampler sampler;
    bool samples;
    int max_new_tokens; /* or 0 */
} ls_config;

/* Free the config also after a failure. */
bool ls_config_load(const char *folder, ls_reshaping reshaping, ls_config *config, ls_error *error);
void ls_config_free(ls_config *config);

/* Replaces the settings that the object has. Requests and generation_config.json name them alike.
 */
void ls_read_sampler(ls_fields *fields, ls_sampler *sampler);

#endif
