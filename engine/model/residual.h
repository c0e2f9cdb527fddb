/* How a sublayer (attention or the MLP) reads the residual stream and adds its output to it. All
 * communication between the ranks lives behind this header, so that forward.c need not show it.
 * There are three ways to complete a sublayer:
 *
 * - all_reduce.c, the usual one, sums the ranks' partial outputs in fp32.
 * - sequence_parallel.c, for a long prefill on GPUs, sends half as many bytes, and hides them
 * behind computation. Each rank then keeps the residual of only some rows.
 * - all_gather.c, for a deterministic model, adds nothing across ranks.
 *
 * The operation that completes the new residual also writes its prenorm (ls_prenorm) where it can,
 * so that the next sublayer's norm needs no launch. Otherwise the first reader has it written, for
 * itself and for those that follow. */
#ifndef LOCKSTEP_ENGINE_MODEL_RESIDUAL_H
#define LOCKSTEP_ENGINE_MODEL_RESIDUAL_H

#include "engine/model/pass.h"

#define LS_NO_NORM ((ls_norm){0})
#define LS_NO_PRENORM ((ls_prenorm){0})

/* Some of a step's rows, and the state of their residual. Only attention needs all rows at once. */
typedef struct {
    const ls_pass *pass;
    int index; /* among the step's micro-batches */
    ls_range rows;
    ls_range own_rows; /* those whose residual this rank keeps: all, without sequence parallelism */
    ls_prenorm prenorm;    /* the one that has been written for the residual as it is now, if any */
    bool has_partial_sums; /* the residual still has to be summed over the ranks */
    bool is_sequence_parallel;
    bool has_gathered_rows;     /* with sequence parallelism, of the residual as it is now */
    const float *gathered_gain; /* that of the norm which those rows have been through */
    bool is_communicating;      /* the device's second stream has work that must be joined */
} ls_micro_batch;

/* A step has one micro-batch, or two if one's communication is to overlap the other's compute. */
typedef struct {
    int count;
    ls_micro_batch items[LS_MICRO_BATCHES];
} ls_micro_batches;

#define LS_FOR_EACH_MICRO_BATCH(x, micro_batches)                                                  \
    for (ls_micro_batch * (x) = (micro_batches)->items;                                            \
         (x) < (micro_batches)->items + (micro_batches)->count; (x)++)

/* Chooses how a step's sublayers are completed, and divides its rows accordingly. */
ls_micro_batches ls_split_batch(const ls_pass *pass, const ls_batch *batch);
/* Returns the rows as one micro-batch, whose whole residual every rank keeps. */
ls_micro_batches ls_unsplit_batch(const ls_pass *pass, int rows);
/* Makes the device's later work wait for all the step's communication. */
void ls_finish_communication(ls_micro_batches *micro_batches);

/* A product that reads the residual: weights * norm(residual). */
typedef struct {
    ls_norm norm;
    ls_matrix weights;
    bool needs_every_row; /* on every rank; a replicated layer and the output head do not */
} ls_reader;

#define LS_NO_READER ((ls_reader){0})

static inline ls_projection ls_without_bias(ls_matrix matrix) {
    return (ls_projection){.matrix = matrix};
}

/* Returns the width of a row of the residual: the hidden size, padded as the columns of the output
 * head are. */
static inline int ls_padded_hidden(const ls_pass *pass) {
    return pass->model->head.columns;
}

/* Returns the residual of the micro-batch's own rows. */
static inline float *ls_own_residual(const ls_micro_batch *x) {
    return x->pass->residual + (size_t)x->own_rows.first * ls_padded_hidden(x->pass);
}

static inline void ls_run_linear(const ls_pass *pass, ls_linear op) {
    pass->device->kernels->linear(pass->device, &op);
}

/* Completes a lookup in a table that is sharded by vocabulary: sums the step's values[row][columns]
 * over the ranks, for at least the micro-batch's own rows. The residual must be summed last, and
 * `next` is the first to read it. */
void ls_sum_embeddings(ls_micro_batch *x, float *values, int columns, ls_reader next);

/* Describes, but does not run, output = epilogue(weights * norm(residual)) for the own rows. */
ls_linear ls_linear_of_residual(const ls_micro_batch *x, ls_norm norm, ls_projection weights,
                                ls_epilogue epilogue, void *output);
/* These run such an operation: for all of the micro-batch's rows, for its own rows only, and for
 * the `samples` rows of the step that `sample_rows` lists (NULL: the first rows). The last
 * must follow ls_finish_communication. */
void ls_run_on_every_row(ls_micro_batch *x, ls_linear op);
void ls_run_on_own_rows(ls_micro_batch *x, ls_linear op);
void ls_run_on_samples(ls_micro_batches *micro_batches, ls_linear op, const int32_t *sample_rows,
                       int samples);

/* Describes the layer's routed experts, all but their output. It must come after the router's
 * product, and before the choice of experts. */
ls_experts ls_experts_of_residual(ls_micro_batch *x, const ls_layer *layer);

/* A sublayer's output, y = routed experts + projection * input, of which either term may be absent.
 * It changes the residual to (residual + sublayer_scale * norm(y)) * sum_scale. */
typedef struct {
    const ls_experts *experts;
    const ls_projection *projection;
    const ls_bf16 *input;      /* [row][this rank's heads, or its slice of the MLP] */
    const ls_layer *attention; /* the layer, if the input is its attention's output; or NULL */
    /* If set, y = experts_norm(routed experts) + projection_norm(projection * input) instead. */
    ls_norm experts_norm, projection_norm;
    ls_norm norm;
    float sum_scale; /* 1 unless there is a norm */
    ls_reader next;  /* the first to read the new residual */
    /* Another output is added before anything reads the residual, so one all-reduce may serve both.
     * Neither has a norm. */
    bool is_followed;
} ls_sublayer_output;

/* Computes the output together with the other ranks, and adds it to the residual. */
void ls_add_output(ls_micro_batch *x, ls_sublayer_output output);
/* The same for a projection that every rank holds whole, and whose input has the own rows. */
void ls_add_replicated_output(ls_micro_batch *x, ls_sublayer_output output);

#endif
