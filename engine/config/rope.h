/* Rotary position embeddings (RoPE). Every supported scaling reduces to a table of frequencies and
 * an amplitude. */
#ifndef LOCKSTEP_ENGINE_CONFIG_ROPE_H
#define LOCKSTEP_ENGINE_CONFIG_ROPE_H

#include "base/fields.h"
#include "kernels/operands.h"

/* Indices into `frequencies`. Only LongRoPE and dynamic scaling have the second set. */
enum { LS_MAIN_SET, LS_LONG_SET };

typedef struct {
    int pairs; /* of a head's elements that are rotated */
    /* In radians per position. The second set is for sequences longer than `short_tokens`.
     */
    float frequencies[2][LS_MAX_HEAD_WIDTH / 2];
    int short_tokens;       /* 0: there is one set */
    float amplitude;        /* of cosine and sine */
    float mla_score_factor; /* by which YaRN multiplies MLA's attention scores */
    /* The queries at position p are multiplied by 1 + query_beta * log(1 + floor(p /
     * query_period)). */
    float query_beta;
    int query_period;      /* 0 if they are not */
    double context_length; /* the context length, which a scaling may raise above the config's */
} ls_rope;

/* Says which of a config's RoPE settings to read. */
typedef struct {
    const char *layer_type;       /* the key in rope_parameters for this kind of layer, or NULL */
    bool is_separate_window_rope; /* for sliding-window layers that have settings of their own */
    bool allows_partial;          /* the family supports partial_rotary_factor */
    bool scales_queries;          /* the family reads llama_4_scaling_beta */
    int width;                    /* of the part of a head that RoPE may rotate */
    int max_positions;
} ls_rope_request;

/* Reads a config's RoPE settings in any of their spellings. */
void ls_read_rope(ls_fields *config, ls_rope_request request, ls_rope *rope);

#endif
