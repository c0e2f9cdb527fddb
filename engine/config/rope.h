/* Rotary positions. Every supported scaling comes down to frequencies and an amplitude. */
#ifndef LOCKSTEP_ENGINE_CONFIG_ROPE_H
#define LOCKSTEP_ENGINE_CONFIG_ROPE_H

#include "base/fields.h"
#include "kernels/operands.h"

typedef struct {
    int pairs;
    /* Radians a position. LongRoPE has a second set, for sequences longer than `short_tokens`. */
    float frequencies[2][LS_MAX_HEAD_WIDTH / 2];
    int short_tokens;  /* 0: there is one set */
    float amplitude;   /* of cosine and sine */
    float latent_gain; /* by which YaRN raises the scores of MLA */
    double positions;  /* that the model covers, which a scaling may raise above the config's */
} ls_rope;

typedef struct {
    const char *layer_type; /* under which rope_parameters has the settings, or NULL */
    bool local;             /* for the windowed layers, where they have their own */
    bool partial;           /* the family heeds partial_rotary_factor */
    int width, max_positions;
} ls_rope_request;

/* Reads a config's RoPE settings in any of their spellings. */
void ls_read_rope(ls_fields *config, ls_rope_request request, ls_rope *rope);

#endif
