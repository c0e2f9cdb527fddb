/* Completes a sublayer as Megatron-LM does: each rank's projection gives a partial sum of the
 * output, and one all-reduce adds them up.
 *
 * Usually the output is added to the residual as it is. The ranks then accumulate it in the
 * residual's own buffer, where rank 0 adds to the old residual and the others overwrite it. The
 * all-reduce yields the new residual, and no separate addition is needed. Some models normalise or
 * scale the output after the all-reduce, and it then has its own buffer.
 *
 * ls_end_phase charges the time since its last call to a phase, for profiling. */
#include "engine/model/sublayer.h"

void ls_sum_over_ranks(const ls_pass *pass, float *values, size_t count) {
    if (!pass->collectives)
        return;
    ls_end_phase(pass, LS_MATRICES);
    pass->collectives->all_reduce(pass->collectives, values, count, LS_SUM_FLOAT);
    ls_end_phase(pass, LS_COLLECTIVES);
}

/* Whether the output's last term should do the all-reduce itself. A timed step keeps the two apart,
 * to time each. */
static bool fuses_all_reduce(const ls_pass *pass, int rows) {
    ls_collectives *collectives = pass->collectives;
    return collectives && collectives->fuses_all_reduce && !pass->timed &&
           collectives->fuses_all_reduce(collectives, rows, ls_padded_hidden(pass));
}

/* Sums [row][hidden] values over the ranks. Returns whether that has also written `prenorm`. */
static bool sum_rows(const ls_pass *pass, float *values, int rows, ls_prenorm prenorm) {
    ls_collectives *collectives = pass->collectives;
    int columns = ls_padded_hidden(pass);
    if (!collectives)
        return false;
    ls_end_phase(pass, LS_MATRICES);
    bool is_done =
        collectives->all_reduce_with_prenorm &&
        collectives->all_reduce_with_prenorm(collectives, values, rows, columns, prenorm);
    if (!is_done)
        collectives->all_reduce(collectives, values, (size_t)rows * columns, LS_SUM_FLOAT);
    ls_end_phase(pass, LS_COLLECTIVES);
    return is_done;
}

/* Sets `sum` to the output, or with `adds`, adds the output to rank 0's `sum`. Returns whether it
 * has written `prenorm`, which is that of the complete sum. */
static bool accumulate(const ls_micro_batch *x, const ls_sublayer_output *output, float *sum,
                       bool adds, ls_prenorm prenorm) {
    const ls_pass *pass = x->pass;
    bool is_alone = pass->model->ranks == 1, is_first_rank = pass->model->rank == 0;
    bool is_started = adds && (is_first_rank || x->has_partial_sums), is_complete = is_alone;
    if (output->experts) {
        ls_experts op = *output->experts;
        op.adds = is_started;
        op.output = sum;
        op.all_reduce = !output->projection && fuses_all_reduce(pass, op.tokens);
        is_complete = is_alone || op.all_reduce;
        op.next_prenorm = is_complete ? prenorm : LS_NO_PRENORM;
        pass->device->kernels->experts(pass->device, &op);
        is_started = true;
    }
    if (output->projection) {
        ls_linear op =
            ls_projection_of_output(output, x->rows.count, is_started ? LS_ADD : LS_STORE, sum);
        op.bias = is_first_rank ? op.bias : NULL; /* so that the all-reduce counts it once */
        op.all_reduce = fuses_all_reduce(pass, op.tokens);
        is_complete = is_alone || op.all_reduce;
        op.next_prenorm = is_complete ? prenorm : LS_NO_PRENORM;
        ls_run_linear(pass, op);
    }
    return is_complete || sum_rows(pass, sum, x->rows.count, prenorm);
}

void ls_sum_output_by_all_reduce(ls_micro_batch *x, const ls_sublayer_output *output, float *sums) {
    accumulate(x, output, sums, /*adds=*/false, LS_NO_PRENORM);
}

/* Adds this rank's part of a projection, and leaves the all-reduce to the output that follows. */
static void add_partial_sums(ls_micro_batch *x, const ls_sublayer_output *output) {
    bool is_first_rank = x->pass->model->rank == 0;
    ls_linear op = ls_projection_of_output(output, x->rows.count, is_first_rank ? LS_ADD : LS_STORE,
                                           ls_own_residual(x));
    op.bias = is_first_rank ? op.bias : NULL;
    ls_run_linear(x->pass, op);
    x->has_partial_sums = true;
    x->prenorm = LS_NO_PRENORM;
}

void ls_add_output_by_all_reduce(ls_micro_batch *x, const ls_sublayer_output *output) {
    if (output->is_followed && ls_is_added_as_it_is(x->pass, output)) {
        add_partial_sums(x, output);
    } else if (ls_is_added_as_it_is(x->pass, output)) {
        ls_prenorm prenorm = ls_prenorm_for(x, output->next);
        bool is_written = accumulate(x, output, ls_own_residual(x), /*adds=*/true, prenorm);
        x->prenorm = is_written ? prenorm : LS_NO_PRENORM;
        x->has_partial_sums = false;
    } else {
        ls_sum_output_by_all_reduce(x, output, ls_own_sublayer(x));
        ls_add_to_residual(x, output);
    }
}
