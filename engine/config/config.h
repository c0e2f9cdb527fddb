/* A model's shape and features, from config.json and generation_config.json. Code that uses an
 * ls_config never asks which family a model belongs to. A setting that the files leave out has the
 * default that transformers gives it. */
#ifndef LOCKSTEP_ENGINE_CONFIG_CONFIG_H
#define LOCKSTEP_ENGINE_CONFIG_CONFIG_H

#include "engine/cache/tables.h"
#include "engine/config/family.h"
#include "engine/config/quantisation.h"
#include "engine/config/rope.h"
#include "kernels/operands.h"
#include "lockstep/lockstep.h"

enum {
    LS_MAX_LAYERS = 1024,
    LS_MAX_TARGET_LAYERS = 8,  /* whose hidden states a draft head reads */
    LS_MAX_POSITIONS = 1 << 24 /* beyond this, fp32 cannot hold every position */
};

enum { LS_NO_KV_LAYER = -1 };

typedef struct {
    int kind;         /* LS_FULL_ATTENTION, LS_SLIDING_WINDOW or LS_LINEAR_ATTENTION */
    int kv_layer;     /* the layer whose KV cache it reads, usually itself; or LS_NO_KV_LAYER */
    int intermediate; /* the width of its MLP, or of its shared experts; may be 0 */
    bool has_experts;
    bool skips_rope;
    bool has_keys_as_values; /* it has no value projection, and uses the key projection's output */
    float score_scale;       /* multiplies each query-key product */
} ls_layer_config;

/* Multi-head latent attention (MLA). A head's query and key have a part without RoPE ("nope") and a
 * rotary part. The cache has one head, whose key is the latent followed by the rotary key. */
typedef struct {
    int latent;     /* kv_lora_rank; 0 if the model does not use MLA */
    int query_rank; /* q_lora_rank; 0 if queries are projected directly */
    int nope_width, rotary_width, value_width;
} ls_latent_config;

/* The Gated DeltaNet layers of a hybrid model, which are those of the kind LS_LINEAR_ATTENTION. */
typedef struct {
    int layers;                 /* 0 if the model has none */
    int key_heads, value_heads; /* each key head has a query too, and serves several value heads */
    int key_width, value_width;
    int conv_taps; /* the kernel size of the convolution */
} ls_delta_net_config;

/* The routed experts of a mixture-of-experts model. ls_route explains the router's settings. */
typedef struct {
    int count; /* 0 in a dense model */
    int top_k;
    int width; /* one expert's intermediate size */
    bool sigmoid, normalised;
    int groups, kept_groups;
    float scale;
    ls_gate gate;
    bool has_biases;          /* in the router's logits and in each projection */
    bool gates_shared_expert; /* the router has one more row, whose sigmoid scales that expert */
    bool has_own_norms;       /* they are side experts; see ls_side_experts_names */
    bool interleaves_gate_up; /* in the checkpoint, the gate's rows alternate with the up rows */
} ls_expert_config;

/* What sets a draft head apart from a whole model. engine/model/draft_head.c has the equations. */
typedef struct {
    enum { LS_NO_DRAFT_HEAD, LS_EAGLE3_HEAD, LS_MTP_HEAD } kind;
    const ls_draft_head_names *names;
    int first_stored_layer; /* the number that the checkpoint gives the head's first layer */
    int target_hidden;
    /* The head reads the inputs of these layers of its target. The target's layer count stands for
     * the output of its last layer. */
    int target_layers[LS_MAX_TARGET_LAYERS], target_layer_count;
    int vocabulary; /* the tokens that it can predict; 0 if it can predict all */
    /* Whether it is expected to store an embedding. One that does not uses its target's. */
    bool has_own_embedding;
    bool norm_before_residual, norm_before_fc, fc_norm, norm_output; /* as in config.json */
} ls_draft_head_config;

typedef struct {
    const char *family;
    const ls_names *names;
    ls_reshaping reshaping;
    int layers, hidden, vocabulary;
    int mtp_layers; /* multi-token prediction layers that may follow the last */
    int query_heads;
    int kv_heads;                        /* of a full-attention layer */
    int window_kv_heads;                 /* of a sliding-window layer: a multiple of `kv_heads` */
    int head_widths[LS_ATTENTION_KINDS]; /* of queries and keys */
    int window;                          /* the sliding window, in tokens; 0 if no layer has one */
    ls_rope ropes[LS_ATTENTION_KINDS];
    bool layers_share_rope;     /* all layers use ropes[LS_FULL_ATTENTION] */
    bool interleaved;           /* RoPE pairs adjacent elements, as in GPT-J, not the two halves */
    int max_positions;          /* the longest sequence that this run may have */
    int model_max_positions;    /* the model's own limit, before any setting overrides it */
    bool limited_by_dual_chunk; /* that limit is where dual chunk attention would begin */
    int learned_positions;      /* rows of the position embedding; 0 with RoPE */
    ls_layer_config layer[LS_MAX_LAYERS + 1]; /* the first MTP layer, if any, follows the last */
    ls_draft_head_config draft_head;
    ls_latent_config mla;
    ls_delta_net_config delta_net;
    ls_expert_config experts;
    ls_quantisation quantisation;
    int per_layer_embedding_width, per_layer_vocabulary; /* only Gemma 4 has these; else 0 */

    float norm_epsilon;
    float gain_offset; /* added to the stored norm weights: 1 for a gain of (1 + weight) */
    ls_activation activation;
    bool tied;                    /* the output head is the embedding */
    bool layer_norm;              /* LayerNorm instead of RMSNorm */
    bool transposed;              /* the layers' matrices are stored [input][output] */
    bool qkv_interleaved_by_head; /* the fused QKV tensor has Q, K and V for each head in turn */
    bool qkv_bias, output_bias, mlp_bias, qk_norm, value_norm;
    bool gated_mlp;               /* the MLP has a gate projection beside its up projection */
    bool has_output_norms;        /* a sublayer's output is normed before it joins the residual */
    bool has_sinks;               /* each query head has an attention sink */
    bool gated_attention;         /* each head's query is stored with a gate for its output */
    bool qk_norm_across_heads;    /* one norm for all of a token's queries, and one for its keys */
    bool parallel_residual;       /* attention and the MLP both read the layer's input */
    bool has_layer_output_scales; /* each layer stores a factor for its output */
    float embedding_scale, sublayer_scale, logit_scale;
    float score_cap, logit_cap; /* soft caps of attention scores and of logits; 0 for none */

    int32_t *eos_tokens; /* from both files; the engine adds the tokenizer's */
    int eos_count;
    int32_t *suppressed_tokens; /* these are never generated */
    int suppressed_count;
    bool *is_suppressed; /* [vocabulary]; NULL if no token is */
    char **stop_strings;
    int stop_count;
    ls_sampler sampler; /* the default sampling parameters */
    bool samples;       /* do_sample */
    int max_new_tokens; /* or 0 */
} ls_config;

/* Returns the KV heads of a LS_FULL_ATTENTION or LS_SLIDING_WINDOW layer. */
static inline int ls_kv_heads_of_class(const ls_config *config, int kind) {
    return kind == LS_SLIDING_WINDOW ? config->window_kv_heads : config->kv_heads;
}

/* Reads the folder's configs, with the changes that `reshaping` asks for (zeros for none). Free the
 * config also after a failure. */
bool ls_config_load(const char *folder, ls_reshaping reshaping, ls_config *config, ls_error *error);
/* Reads the config.json of a smaller model or an EAGLE-3 head that is to draft for `target`. Free
 * the config also after a failure. */
bool ls_config_load_drafter(const char *folder, const ls_config *target, ls_config *config,
                            ls_error *error);
void ls_config_free(ls_config *config);

/* Adds an EOS token, unless the config already has it. */
void ls_config_add_eos_token(ls_config *config, int32_t token);

#endif
