/* What residual.c shares with the three ways of completing a sublayer, which residual.h lists.
 * Each way can add an output to the residual (ls_add_output_by_...), or only complete it in the own
 * rows of the step's sums[row][hidden] (ls_sum_output_by_...). */
#ifndef LOCKSTEP_ENGINE_MODEL_SUBLAYER_H
#define LOCKSTEP_ENGINE_MODEL_SUBLAYER_H

#include "engine/model/residual.h"

/* residual.c */

/* Describes the prenorm that `reader` could take, or returns LS_NO_PRENORM. */
ls_prenorm ls_prenorm_for(const ls_micro_batch *x, ls_reader reader);
/* Describes result = the output's projection * input, for `rows` rows. */
ls_linear ls_projection_of_output(const ls_sublayer_output *output, int rows, ls_epilogue epilogue,
                                  void *result);
/* Returns the place of the own rows in `pass->sublayer`. */
float *ls_own_sublayer(const ls_micro_batch *x);
/* Whether the output is added to the residual as it is, so that it needs no buffer of its own. */
bool ls_is_added_as_it_is(const ls_pass *pass, const ls_sublayer_output *output);
/* Adds the complete output, which is in ls_own_sublayer, to the residual of the own rows. */
void ls_add_to_residual(ls_micro_batch *x, const ls_sublayer_output *output);

/* all_reduce.c */

/* An in-place all-reduce. It does nothing on a single rank. */
void ls_sum_over_ranks(const ls_pass *pass, float *values, size_t count);
void ls_sum_output_by_all_reduce(ls_micro_batch *x, const ls_sublayer_output *output, float *sums);
void ls_add_output_by_all_reduce(ls_micro_batch *x, const ls_sublayer_output *output);

/* all_gather.c. The last two are parts of ls_pass_lay_out and ls_pass_prepare. */

void ls_sum_output_by_all_gather(ls_micro_batch *x, const ls_sublayer_output *output, float *sums);
void ls_add_output_by_all_gather(ls_micro_batch *x, const ls_sublayer_output *output);
void ls_lay_out_all_gather(ls_pass *pass, const ls_limits *limits, ls_arena *arena);
void ls_prepare_all_gather(const ls_pass *pass);

/* sequence_parallel.c. The first two are parts of ls_pass_lay_out and ls_pass_prepare. */

void ls_lay_out_sequence_parallel(ls_pass *pass, const ls_limits *limits, ls_arena *arena);
void ls_prepare_sequence_parallel(const ls_pass *pass);
/* Whether steps of this many rows are sequence-parallel, if they have a prefill chunk. */
bool ls_is_sequence_parallel(const ls_pass *pass, int rows);
ls_micro_batches ls_split_among_ranks(const ls_pass *pass, int rows);
/* Makes the device's later work wait for the micro-batch's communication, if it has any. */
void ls_await_communication(ls_micro_batch *x);
/* Returns norm(residual) for all of the micro-batch's rows. It gathers them unless they have been
 * gathered with this norm. */
const ls_bf16 *ls_gathered_rows(ls_micro_batch *x, ls_norm norm);
/* These four start their communication, and do not wait for it. */
void ls_start_sum_of_embeddings(ls_micro_batch *x, float *values, int columns, ls_reader next);
void ls_sum_output_by_reduce_scatter(ls_micro_batch *x, const ls_sublayer_output *output,
                                     float *sums);
void ls_add_output_by_reduce_scatter(ls_micro_batch *x, const ls_sublayer_output *output);
void ls_start_gathering_rows(ls_micro_batch *x, ls_reader next);
/* Returns the residual of the listed rows on every rank, as [sample][hidden]. */
const float *ls_gather_samples(ls_micro_batches *micro_batches, const int32_t *sample_rows,
                               int samples);

#endif
