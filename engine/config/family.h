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
typedef uint64_t ls_family_traits;
#define LS_TRAIT(bit) ((ls_family_traits)1 << (bit))

#define LS_QKV_BIAS LS_TRAIT(0)
#define LS_READS_ATTENTION_BIAS LS_TRAIT(1)
#define LS_READS_MLP_BIAS LS_TRAIT(2)
#define LS_QK_NORM LS_TRAIT(3)
#define LS_PARTIAL_ROPE LS_TRAIT(4) /* partial_rotary_factor holds for every RoPE type */

/* sliding_window applies to the layers that layer_types names. Without that list, it applies
 * to: */
#define LS_WINDOW_EVERYWHERE LS_TRAIT(5)        /* all layers */
#define LS_WINDOW_FROM_LAYER LS_TRAIT(6)        /* the layers from max_window_layers on */
#define LS_WINDOW_PATTERN LS_TRAIT(7)           /* all but every sliding_window_pattern-th */
#define LS_READS_USE_SLIDING_WINDOW LS_TRAIT(8) /* and only if use_sliding_window is set */

#define LS_GPT2_STYLE LS_TRAIT(9)         /* LayerNorm, biases everywhere, learned positions */
#define LS_TRANSPOSED LS_TRAIT(10)        /* a layer's matrices are stored [input][output] */
#define LS_READS_MULTI_QUERY LS_TRAIT(11) /* if multi_query is false, QKV is fused head by head */

#define LS_GEMMA_SCALES LS_TRAIT(12)         /* scaled embedding and scores, and soft caps */
#define LS_GAIN_PLUS_ONE LS_TRAIT(13)        /* a norm's gain is 1 + its stored weight */
#define LS_SEPARATE_WINDOW_ROPE LS_TRAIT(14) /* windowed layers have RoPE settings of their own */
#define LS_GEMMA4_STYLE LS_TRAIT(15) /* per-layer embeddings, shared caches, two head widths */

#define LS_USES_MLA LS_TRAIT(16)              /* multi-head latent attention */
#define LS_READS_ROPE_INTERLEAVE LS_TRAIT(17) /* rope_interleave */
#define LS_MINICPM_SCALES LS_TRAIT(18)        /* scale_emb, scale_depth, dim_model_base */

#define LS_BIASED_EXPERTS LS_TRAIT(19)      /* the router and the experts have biases */
#define LS_CLAMPED_SWIGLU LS_TRAIT(20)      /* swiglu_limit, swiglu_alpha */
#define LS_INTERLEAVED_GATE_UP LS_TRAIT(21) /* an expert's gate rows alternate with its up rows */

#define LS_GRANITE_SCALES LS_TRAIT(22) /* three multipliers, and logits_scaling */
#define LS_READS_USE_QK_NORM LS_TRAIT(23)
#define LS_QK_NORM_ACROSS_HEADS LS_TRAIT(24)  /* one norm for all queries, and one for all keys */
#define LS_UNBIASED_OUTPUT LS_TRAIT(25)       /* attention_bias leaves out o_proj */
#define LS_READS_NO_ROPE_LAYERS LS_TRAIT(26)  /* those layers have the window, if any */
#define LS_READS_LLAMA_4_SCALING LS_TRAIT(27) /* llama_4_scaling_beta */
#define LS_NEOX_STYLE LS_TRAIT(28)            /* LayerNorm, biases, parallel residual */

#define LS_HYBRID LS_TRAIT(29)                 /* some layers are Gated DeltaNet layers */
#define LS_READS_ATTN_OUTPUT_GATE LS_TRAIT(30) /* by default, attention's output has a gate */

typedef struct {
    const char *model_type, *name, *architecture;
    ls_family_traits traits;
    const ls_names *names;
    /* Both are JSON without its braces and with single quotes. `defaults` apply where the config
     * lacks a setting, and `fixed` override whatever it says. */
    const char *defaults, *fixed;
} ls_family;

/* Returns the names of a Gated DeltaNet layer's projections. A family that has such layers only by
 * reshaping gets Qwen3.5's. */
const ls_delta_net_names *ls_delta_net_names_of(const ls_names *names);

/* Finds a config's family, and normalises the config in place: `fields` then points at the text
 * model's settings, under their usual names and with the family's defaults filled in. Returns NULL,
 * and fails `fields`, if the family is not supported. */
const ls_family *ls_find_family(ls_fields *fields);

#endif
