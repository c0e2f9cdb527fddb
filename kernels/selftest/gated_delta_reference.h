/* A whole Gated DeltaNet layer with random weights, random inputs for it, and its outputs in double
 * precision. Everything here is on the host. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_GATED_DELTA_REFERENCE_H
#define LOCKSTEP_KERNELS_SELFTEST_GATED_DELTA_REFERENCE_H

#include "kernels/selftest/harness.h"

typedef struct {
    int key_heads, group;
    int key_width, value_width;
    int padding; /* the zeros at the end of each of those widths */
} delta_shape;

/* The parts of a token's inputs, in order. The convolution takes the first three. */
typedef enum { PART_Q, PART_K, PART_V, PART_Z, PART_B, PART_A, DELTA_PARTS } delta_part;

typedef struct {
    delta_shape shape;
    int value_heads;
    int widths[DELTA_PARTS];      /* of one head in each part */
    int columns[DELTA_PARTS + 1]; /* where each part begins, and the last ends */
    float *conv_weights;          /* [LS_CONV_TAPS][columns[PART_Z]] */
    float *a_log, *dt_bias;       /* the heads take turns at moderate, weak and strong decay */
    float query_scale;
    ls_norm norm;
} delta_layer;

typedef struct {
    double value;
    /* How far the value moves if the operands that lead to it have a relative error of 1. */
    double sensitivity;
} delta_output;

/* The inputs of a sequence of tokens, and what the layer makes of them. */
typedef struct {
    int length;
    float *inputs;          /* [position][columns[DELTA_PARTS]] */
    delta_output *expected; /* [position][value head][value_width] */
    ls_bf16 *first_results; /* likewise: what a deterministic device first gave, or POISON */
} delta_text;

delta_layer random_delta_layer(delta_shape shape);
/* Returns `rows` rows of inputs. */
float *random_delta_inputs(const delta_layer *layer, int rows);
delta_text delta_text_of(const delta_layer *layer, float *inputs, int length);
delta_text random_delta_text(const delta_layer *layer, int length);

/* Returns where a value head's part of a row of inputs begins. */
static inline int delta_column(const delta_layer *layer, delta_part part, int value_head) {
    int head = part <= PART_K ? value_head / layer->shape.group : value_head;
    return layer->columns[part] + head * layer->widths[part];
}

#endif
