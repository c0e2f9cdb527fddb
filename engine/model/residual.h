/* How a sublayer (attention or the MLP) reads the residual stream and adds its output to it. The
 * all-reduce and two optimisations live here, so that forward.c need not show them:
 *
 * - Usually a sublayer's output is added as it is. The ranks then accumulate it in the residual's
 *   own buffer, where rank 0 adds to the old residual and the others overwrite it. The all-reduce
 *   yields the new residual, and no separate addition is needed.
 * - Some models normalise or scale the output after the all-reduce. It then has its own buffer, and
 *   the addition is deferred so that it can be fused with the next projection. */
#ifndef LOCKSTEP_ENGINE_MODEL_RESIDUAL_H
#define LOCKSTEP_ENGINE_MODEL_RESIDUAL_H

#include "engine/model/pass.h"

#define LS_NO_NORM ((ls_norm){0})

static inline ls_projection ls_without_bias(ls_matrix matrix) {
    return (ls_projection){.matrix = matrix};
}

/* Returns the width of a row of the residual: the hidden size, padded as the columns of the output
 * head are. */
static inline int ls_padded_hidden(const ls_pass *pass) {
    return pass->model->head.columns;
}

static inline void ls_run_linear(const ls_pass *pass, ls_linear op) {
    pass->device->kernels->linear(pass->device, &op);
}

/* An in-place all-reduce. It does nothing on a single rank. */
void ls_sum_over_ranks(const ls_pass *pass, float *values, size_t count);

/* Describes, but does not run, output = epilogue(weights * norm(residual)). */
ls_linear ls_linear_of_residual(const ls_pass *pass, int rows, ls_norm norm, ls_projection weights,
                                ls_epilogue epilogue, void *output);
/* Runs an operation from ls_linear_of_residual on all rows of the residual, after any deferred
 * addition. */
void ls_run_linear_of_residual(ls_pass *pass, ls_linear op);
/* Makes any deferred addition, so that `pass->residual` is up to date. */
void ls_flush_deferred_add(ls_pass *pass);

/* A sublayer's output while this rank accumulates its partial sum. */
typedef struct {
    int rows;
    ls_norm norm; /* applied to the output before it is added to the residual; may be absent */
    float *sum;   /* [row][hidden]: the residual's buffer, or `pass->sublayer` */
    bool sum_is_started; /* the next term is added to `sum`; otherwise it overwrites it */
} ls_sublayer_output;

/* Chooses the buffer in which a sublayer's output is accumulated. `norm` is the norm on that
 * output, and has a NULL gain if there is none. Call this after the sublayer's first
 * ls_run_linear_of_residual, which may move the residual to another buffer. */
ls_sublayer_output ls_begin_output(const ls_pass *pass, int rows, ls_norm norm);
/* output += weights * input. Only rank 0 adds the bias, so that the all-reduce counts it once. */
void ls_accumulate_output(const ls_pass *pass, ls_sublayer_output *output, ls_projection weights,
                          const ls_bf16 *input);
void ls_all_reduce_output(const ls_pass *pass, const ls_sublayer_output *output);
/* residual = (residual + sublayer_scale * norm(output)) * sum_scale. The addition has either been
 * made in place already, or is deferred to the next ls_run_linear_of_residual or
 * ls_flush_deferred_add. */
void ls_add_to_residual(ls_pass *pass, const ls_sublayer_output *output, float sum_scale);

#endif
