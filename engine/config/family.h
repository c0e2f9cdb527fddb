/* A model family is data: what its config means, and what its tensors are called. */
#ifndef LOCKSTEP_ENGINE_CONFIG_FAMILY_H
#define LOCKSTEP_ENGINE_CONFIG_FAMILY_H

#include "base/fields.h"

/* Modules. Those that share a name are parts of one fused tensor; * stands for an expert. */
typedef struct {
    const char *embedding, *positions, *final_norm, *layers;
    const char *attention_norm, *query, *key, *value, *output;
    const char *mlp_norm, *gate, *up, *down; /* no gate: a plain MLP */
    const char *post_attention_norm, *post_mlp_norm;
    const char *router, *expert_gate, *expert_up, *expert_down;
    const char *shared_gate, *shared_up, *shared_down;
} ls_names;

enum {
    LS_QKV_BIAS = 1 << 0,
    LS_READS_ATTENTION_BIAS = 1 << 1,
    LS_READS_MLP_BIAS = 1 << 2,
    LS_QK_NORM = 1 << 3,
    LS_PARTIAL_ROPE = 1 << 4, /* partial_rotary_factor holds for every RoPE type */

    /* sliding_window holds for the layers that layer_types names, or else as the trait says. */
    LS_WINDOW_EVERYWHERE = 1 << 5,
    LS_WINDOW_FROM_LAYER = 1 << 6, /* max_window_layers on */
    LS_WINDOW_PATTERN = 1 << 7,    /* all but every sliding_window_pattern-th */
    LS_WINDOW_SWITCH = 1 << 8,     /* and only with use_sliding_window */

    LS_CLASSIC = 1 << 9,            /* LayerNorm, biases everywhere, learned positions */
    LS_TRANSPOSED = 1 << 10,        /* a layer's matrices are stored [input][output] */
    LS_READS_MULTI_QUERY = 1 << 11, /* without it, the fused QKV goes head by head */

    LS_GEMMA_SCALES = 1 << 12,  /* of embedding and scores, and soft caps */
    LS_GAIN_PLUS_ONE = 1 << 13, /* norms store their gain less one */
    LS_LOCAL_ROPE = 1 << 14,    /* windowed layers have RoPE settings of their own */
    LS_LAYER_INPUTS = 1 << 15,  /* Gemma 4: per-layer embeddings, shared caches, two head widths */

    LS_LATENT = 1 << 16,
    LS_READS_INTERLEAVE = 1 << 17,
    LS_DEPTH_SCALES = 1 << 18, /* scale_emb, scale_depth, dim_model_base */
};

typedef struct {
    const char *model_type, *name, *architecture;
    unsigned traits;
    const ls_names *names;
    /* JSON without its braces, in single quotes: settings for a config that lacks them, and those
     * that hold whatever it says. */
    const char *defaults, *fixed;
} ls_family;

/* Finds a config's family, and leaves `fields` at its text model's settings, under their usual
 * names and with the family's defaults. NULL if there is none. */
const ls_family *ls_find_family(ls_fields *fields);

#endif
