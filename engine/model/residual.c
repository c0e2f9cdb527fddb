/* Adds the output of a sublayer (attention or the MLP) to the residual stream, which has one row
 * for each token. Usually the ranks' partial sums go straight into the residual's buffer. An output
 * that must first be normalised or scaled goes to `pass->sublayer`, and its addition waits in
 * `pass->deferred_add` so that it can be fused with the next projection. None is waiting if that
 * one's `sublayer` is NULL. ls_end_phase charges the time since its last call to a phase, for
 * profiling. */
#include "engine/model/residual.h"

void ls_sum_over_ranks(const ls_pass *pass, float *values, size_t count) {
    if (!pass->collectives)
        return;
    ls_end_phase(pass, LS_MATRICES);
    pass->collectives->all_reduce(pass->collectives, values, count, LS_SUM_FLOAT);
    ls_end_phase(pass, LS_COLLECTIVES);
}

ls_linear ls_linear_of_residual(const ls_pass *pass, int rows, ls_norm norm, ls_projection weights,
                                ls_epilogue epilogue, void *output) {
    return (ls_linear){.weights = weights.matrix,
                       .bias = weights.bias,
                       .tokens = rows,
                       .norm = norm,
                       .residual = pass->residual,
                       .residual_stride = ls_padded_hidden(pass),
                       .epilogue = epilogue,
                       .activation = pass->model->config->activation,
                       .output = output};
}

/* Tries to run the deferred addition and `op` as one kernel, and returns whether it did. That
 * kernel, `sublayer_linear`, is optional in a back end, takes only a few tokens, and may decline.
 * The fused kernel's rounding depends on the rank's shard. So it is not used in models with
 * experts, where all ranks need the same bits to choose the same experts. */
static bool try_fused_add_and_project(ls_pass *pass, ls_linear op) {
    const ls_kernels *kernels = pass->device->kernels;
    if (!pass->deferred_add.sublayer || !kernels->sublayer_linear ||
        op.tokens > LS_SUBLAYER_LINEAR_ROWS || pass->model->config->experts.count > 0)
        return false;
    ls_sublayer_linear fused = {
        .sublayer = pass->deferred_add, .sum = pass->next_residual, .linear = op};
    if (!kernels->sublayer_linear(pass->device, &fused))
        return false;
    /* The kernel wrote the new residual to the second buffer, so the two swap roles. */
    pass->residual = pass->next_residual;
    pass->next_residual = pass->deferred_add.residual;
    pass->deferred_add.sublayer = NULL;
    return true;
}

void ls_run_linear_of_residual(ls_pass *pass, ls_linear op) {
    if (try_fused_add_and_project(pass, op))
        return;
    ls_flush_deferred_add(pass);
    ls_run_linear(pass, op);
}

void ls_flush_deferred_add(ls_pass *pass) {
    if (pass->deferred_add.sublayer)
        pass->device->kernels->add_sublayer(pass->device, &pass->deferred_add);
    pass->deferred_add.sublayer = NULL;
}

ls_sublayer_output ls_begin_output(const ls_pass *pass, int rows, ls_norm norm) {
    bool in_place = !norm.gain && pass->model->config->sublayer_scale == 1;
    return (ls_sublayer_output){.rows = rows,
                                .norm = norm,
                                .sum = in_place ? pass->residual : pass->sublayer,
                                /* Only rank 0 keeps the old residual in its partial sum. */
                                .sum_is_started = in_place && pass->model->rank == 0};
}

void ls_accumulate_output(const ls_pass *pass, ls_sublayer_output *output, ls_projection weights,
                          const ls_bf16 *input) {
    ls_run_linear(pass, (ls_linear){.weights = weights.matrix,
                                    .bias = pass->model->rank == 0 ? weights.bias : NULL,
                                    .tokens = output->rows,
                                    .input = input,
                                    .epilogue = output->sum_is_started ? LS_ADD : LS_STORE,
                                    .output = output->sum});
    output->sum_is_started = true;
}

void ls_all_reduce_output(const ls_pass *pass, const ls_sublayer_output *output) {
    ls_sum_over_ranks(pass, output->sum, (size_t)output->rows * ls_padded_hidden(pass));
}

void ls_add_to_residual(ls_pass *pass, const ls_sublayer_output *output, float sum_scale) {
    bool added_in_place = output->sum == pass->residual;
    if (added_in_place)
        return;
    pass->deferred_add = (ls_add_sublayer){.residual = pass->residual,
                                           .sublayer = output->sum,
                                           .rows = output->rows,
                                           .columns = ls_padded_hidden(pass),
                                           .norm = output->norm,
                                           .sublayer_scale = pass->model->config->sublayer_scale,
                                           .sum_scale = sum_scale};
}
