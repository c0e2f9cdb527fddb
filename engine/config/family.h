/* A model family is a row of data: how to read its config, and what its tensors are called. */
#ifndef LOCKSTEP_ENGINE_CONFIG_FAMILY_H
#define LOCKSTEP_ENGINE_CONFIG_FAMILY_H

#include "base/fields.h"

/* The modules that a draft head has besides those of its layers. */
typedef struct {
    const char *embedding_norm, *hidden_norm, *projection;
    const char *final_norm; /* NULL if it has the name that a whole model's has */
    /* If set, the head is stored apart from its target's layers, and this starts the names of all
     * its tensors. Otherwise these modules are in the head's layer. */
    const char *prefix;
} ls_draft_head_names;

/* The projections of a Gated DeltaNet layer. Those with the same name are parts of one tensor. */
typedef struct {
    const char *qkv, *z, *b, *a, *output;
} ls_delta_net_names;

/* The modules of routed experts that work beside a whole dense MLP, rather than beside shared
 * experts. The router and the experts then each have a norm for their input, and the dense MLP and
 * the experts each have one for their output. */
typedef struct {
    const char *router_gain, *expert_scales; /* tensors, with no suffix */
    const char *experts_norm, *dense_output_norm, *experts_output_norm;
} ls_side_experts_names;

/* The names of a family's modules in a checkpoint; NULL for one that it lacks. Modules with the
 * same name are parts of one fused tensor, and * stands for an expert's number. A checkpoint may
 * have fused experts instead, which need no names here (engine/checkpoint/fused_experts.h). */
typedef struct {
    const char *embedding, *positions, *final_norm, *layers;
    const char *attention_norm, *query, *key, *value, *output;
    const char *sinks;
    const char *mlp_norm, *gate, *up, *down; /* without a gate, the MLP is not gated */
    const char *attention_output_norm, *mlp_output_norm;
    const char *router, *expert_gate, *expert_up, *expert_down;
    const char *selection_bias; /* the module that has the router's bias, if not the router */
    const char *shared_gate, *shared_up, *shared_down;
    const char *shared_output_gate; /* its sigmoid multiplies the shared expert's output */
    const ls_delta_net_names *delta_net;
    const ls_side_experts_names *side_experts;
    const ls_draft_head_names *mtp; /* within a multi-token prediction layer */
} ls_names;

/* A family's traits. LS_READS_X means that the config's setting X applies; otherwise it is ignored.
 */
enum {
    LS_QKV_BIAS = 1 << 0,
    LS_READS_ATTENTION_BIAS = 1 << 1,
    LS_READS_MLP_BIAS = 1 << 2,
    LS_QK_NORM = 1 << 3,
    LS_PARTIAL_ROPE = 1 << 4, /* partial_rotary_factor holds for every RoPE type */

    /* sliding_window applies to the layers that layer_types names. Without that list, it applies
       to: */
    LS_WINDOW_EVERYWHERE = 1 << 5,        /* all layers */
    LS_WINDOW_FROM_LAYER = 1 << 6,        /* the layers from max_window_layers on */
    LS_WINDOW_PATTERN = 1 << 7,           /* all but every sliding_window_pattern-th */
    LS_READS_USE_SLIDING_WINDOW = 1 << 8, /* in any case, only if use_sliding_window is set */

    LS_GPT2_STYLE = 1 << 9,         /* LayerNorm, biases everywhere, learned positions */
    LS_TRANSPOSED = 1 << 10,        /* a layer's matrices are stored [input][output] */
    LS_READS_MULTI_QUERY = 1 << 11, /* if multi_query is false, QKV is fused head by head */

    LS_GEMMA_SCALES = 1 << 12,         /* scaled embedding and scores, and soft caps */
    LS_GAIN_PLUS_ONE = 1 << 13,        /* a norm's gain is 1 + its stored weight */
    LS_SEPARATE_WINDOW_ROPE = 1 << 14, /* windowed layers have RoPE settings of their own */
    LS_GEMMA4_STYLE = 1 << 15,         /* per-layer embeddings, shared caches, two head widths */

    LS_USES_MLA = 1 << 16,              /* multi-head latent attention */
    LS_READS_ROPE_INTERLEAVE = 1 << 17, /* rope_interleave */
    LS_MINICPM_SCALES = 1 << 18,        /* scale_emb, scale_depth, dim_model_base */

    LS_BIASED_EXPERTS = 1 << 19,      /* the router and the experts have biases */
    LS_CLAMPED_SWIGLU = 1 << 20,      /* swiglu_limit, swiglu_alpha */
    LS_INTERLEAVED_GATE_UP = 1 << 21, /* an expert's gate rows alternate with its up rows */

    LS_GRANITE_SCALES = 1 << 22, /* three multipliers, and logits_scaling */
    LS_READS_USE_QK_NORM = 1 << 23,
    LS_QK_NORM_ACROSS_HEADS = 1 << 24,  /* one norm for all queries, and one for all keys */
    LS_UNBIASED_OUTPUT = 1 << 25,       /* attention_bias does not apply to the output projection */
    LS_READS_NO_ROPE_LAYERS = 1 << 26,  /* without layer_types, those layers have the window */
    LS_READS_LLAMA_4_SCALING = 1 << 27, /* llama_4_scaling_beta */
    LS_NEOX_STYLE = 1 << 28, /* LayerNorm, biases, QKV fused by head, use_parallel_residual */

    LS_HYBRID = 1 << 29,                 /* some layers are Gated DeltaNet layers */
    LS_READS_ATTN_OUTPUT_GATE = 1 << 30, /* a sigmoid gate on attention's output, by default */
};

typedef struct {
    const char *model_type, *name, *architecture;
    unsigned traits;
    const ls_names *names;
    /* Both are JSON without its braces and with single quotes. `defaults` apply where the config
     * lacks a setting, and `fixed` override whatever it says. */
    const char *defaults, *fixed;
} ls_family;

/* Finds a config's family, and normalises the config in place: `fields` then points at the text
 * model's settings, under their usual names and with the family's defaults filled in. Returns NULL,
 * and fails `fields`, if the family is not supported. */
const ls_family *ls_find_family(ls_fields *fields);

#endif
