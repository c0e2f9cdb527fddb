/* Reads the residual stream, keeps track of its prenorm, and chooses among the ways of adding a
 * sublayer's output to it. */
#include "engine/model/sublayer.h"

ls_micro_batches ls_unsplit_batch(const ls_pass *pass, int rows) {
    ls_range all = {.first = 0, .count = rows};
    return (ls_micro_batches){.count = 1, .items = {{.pass = pass, .rows = all, .own_rows = all}}};
}

/* A step without a prefill chunk may be recorded in a graph, which has only one stream. */
ls_micro_batches ls_split_batch(const ls_pass *pass, const ls_batch *batch) {
    bool has_prefill = batch->span_count > batch->decode_spans;
    if (has_prefill && pass->collectives && ls_is_sequence_parallel(pass, batch->row_count))
        return ls_split_among_ranks(pass, batch->row_count);
    return ls_unsplit_batch(pass, batch->row_count);
}

void ls_finish_communication(ls_micro_batches *micro_batches) {
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        ls_await_communication(x);
}

/* A product rounds a prenorm differently from a normed residual, so a deterministic model, whose
 * large batches could not have one, never does. */
ls_prenorm ls_prenorm_for(const ls_micro_batch *x, ls_reader reader) {
    const ls_pass *pass = x->pass;
    bool is_supported = pass->device->kernels->write_prenorm &&
                        x->rows.count <= LS_PRENORM_TOKENS && !x->is_sequence_parallel &&
                        !pass->model->is_deterministic;
    bool has_reader = reader.weights.columns > 0, is_layer_norm = reader.norm.bias;
    if (!is_supported || !has_reader || is_layer_norm || reader.weights.gathered_columns > 0)
        return LS_NO_PRENORM;
    return (ls_prenorm){
        .gain = reader.norm.gain, .values = pass->prenorm_values, .squares = pass->prenorm_squares};
}

/* Returns the residual's prenorm for weights * norm(residual), which it has written if need be, or
 * LS_NO_PRENORM if that product cannot take one. */
static ls_prenorm written_prenorm(ls_micro_batch *x, ls_norm norm, ls_matrix weights) {
    ls_prenorm prenorm = ls_prenorm_for(x, (ls_reader){.norm = norm, .weights = weights});
    bool is_written = x->prenorm.values && x->prenorm.gain == prenorm.gain;
    if (prenorm.values && !is_written) {
        ls_write_prenorm op = {.residual = ls_own_residual(x),
                               .tokens = x->rows.count,
                               .columns = ls_padded_hidden(x->pass),
                               .output = prenorm};
        x->pass->device->kernels->write_prenorm(x->pass->device, &op);
        x->prenorm = prenorm;
    }
    return prenorm;
}

void ls_sum_embeddings(ls_micro_batch *x, float *values, int columns, ls_reader next) {
    if (x->is_sequence_parallel)
        ls_start_sum_of_embeddings(x, values, columns, next);
    else
        ls_sum_over_ranks(x->pass, values, (size_t)x->rows.count * columns);
}

ls_linear ls_linear_of_residual(const ls_micro_batch *x, ls_norm norm, ls_projection weights,
                                ls_epilogue epilogue, void *output) {
    return (ls_linear){.weights = weights.matrix,
                       .bias = weights.bias,
                       .tokens = x->own_rows.count,
                       .norm = norm,
                       .residual = ls_own_residual(x),
                       .residual_stride = ls_padded_hidden(x->pass),
                       .epilogue = epilogue,
                       .activation = x->pass->model->config->activation,
                       .output = output};
}

void ls_run_on_own_rows(ls_micro_batch *x, ls_linear op) {
    ls_await_communication(x);
    op.prenorm = written_prenorm(x, op.norm, op.weights);
    ls_run_linear(x->pass, op);
}

void ls_run_on_every_row(ls_micro_batch *x, ls_linear op) {
    if (!x->is_sequence_parallel) {
        ls_run_on_own_rows(x, op);
        return;
    }
    op.tokens = x->rows.count;
    op.input = ls_gathered_rows(x, op.norm);
    ls_run_linear(x->pass, op);
}

void ls_run_on_samples(ls_micro_batches *micro_batches, ls_linear op, const int32_t *sample_rows,
                       int samples) {
    ls_micro_batch *x = &micro_batches->items[0];
    op.tokens = samples;
    if (x->is_sequence_parallel)
        op.residual = ls_gather_samples(micro_batches, sample_rows, samples);
    else if (sample_rows)
        op.residual_rows = sample_rows;
    else
        op.prenorm = written_prenorm(x, op.norm, op.weights);
    ls_run_linear(x->pass, op);
}

/* The experts share the prenorm, or the gathered rows, that the router has read, if they have its
 * norm. Where the ranks' outputs are summed, only rank 0 adds the down biases. */
ls_experts ls_experts_of_residual(ls_micro_batch *x, const ls_layer *layer) {
    ls_expert_config experts = x->pass->model->config->experts;
    bool adds_down_bias = x->pass->model->rank == 0 || x->pass->model->is_deterministic;
    return (ls_experts){.gate_up = layer->expert_gate_up,
                        .down = layer->expert_down,
                        .gate_up_bias = layer->expert_gate_up_bias,
                        .down_bias = adds_down_bias ? layer->expert_down_bias : NULL,
                        .gate = experts.gate,
                        .experts = experts.count,
                        .tokens = x->rows.count,
                        .top_k = experts.top_k,
                        .routed = x->pass->routed,
                        .norm = layer->experts_norm,
                        .residual = ls_own_residual(x),
                        .input = x->is_sequence_parallel ? ls_gathered_rows(x, layer->experts_norm)
                                                         : NULL,
                        .prenorm = written_prenorm(x, layer->experts_norm, layer->router.matrix)};
}

ls_linear ls_projection_of_output(const ls_sublayer_output *output, int rows, ls_epilogue epilogue,
                                  void *result) {
    return (ls_linear){.weights = output->projection->matrix,
                       .bias = output->projection->bias,
                       .tokens = rows,
                       .input = output->input,
                       .epilogue = epilogue,
                       .output = result,
                       .next_weights = output->next.weights};
}

float *ls_own_sublayer(const ls_micro_batch *x) {
    return x->pass->sublayer + (size_t)x->own_rows.first * ls_padded_hidden(x->pass);
}

bool ls_is_added_as_it_is(const ls_pass *pass, const ls_sublayer_output *output) {
    return !output->norm.gain && !output->experts_norm.gain &&
           pass->model->config->sublayer_scale == 1;
}

/* Replaces the projection's term, which is in ls_own_sublayer, by the sum of both normed terms. */
static void join_normed_terms(const ls_micro_batch *x, const ls_sublayer_output *output) {
    const ls_pass *pass = x->pass;
    int hidden = ls_padded_hidden(pass);
    ls_copy_rows first = {.input = ls_own_sublayer(x),
                          .output = ls_own_sublayer(x),
                          .input_stride = hidden,
                          .output_stride = hidden,
                          .count = x->own_rows.count,
                          .columns = hidden,
                          .norm = output->projection_norm};
    ls_add_sublayer second = {.residual = ls_own_sublayer(x),
                              .sublayer = pass->experts_output + (size_t)x->own_rows.first * hidden,
                              .rows = x->own_rows.count,
                              .columns = hidden,
                              .norm = output->experts_norm,
                              .sublayer_scale = 1,
                              .sum_scale = 1};
    pass->device->kernels->copy_rows(pass->device, &first);
    pass->device->kernels->add_sublayer(pass->device, &second);
}

void ls_add_to_residual(ls_micro_batch *x, const ls_sublayer_output *output) {
    const ls_pass *pass = x->pass;
    if (output->experts_norm.gain)
        join_normed_terms(x, output);
    x->prenorm = ls_prenorm_for(x, output->next);
    ls_add_sublayer op = {.residual = ls_own_residual(x),
                          .sublayer = ls_own_sublayer(x),
                          .rows = x->own_rows.count,
                          .columns = ls_padded_hidden(pass),
                          .norm = output->norm,
                          .sublayer_scale = pass->model->config->sublayer_scale,
                          .sum_scale = output->sum_scale,
                          .next_prenorm = x->prenorm};
    pass->device->kernels->add_sublayer(pass->device, &op);
}

/* Completes the experts' term alone in `pass->experts_output`, since its norm needs the whole sum.
 */
static void sum_experts(ls_micro_batch *x, const ls_experts *experts) {
    ls_sublayer_output term = {.experts = experts};
    if (x->pass->model->is_deterministic)
        ls_sum_output_by_all_gather(x, &term, x->pass->experts_output);
    else if (x->is_sequence_parallel)
        ls_sum_output_by_reduce_scatter(x, &term, x->pass->experts_output);
    else
        ls_sum_output_by_all_reduce(x, &term, x->pass->experts_output);
}

void ls_add_output(ls_micro_batch *x, ls_sublayer_output output) {
    if (output.experts_norm.gain) {
        sum_experts(x, output.experts);
        output.experts = NULL;
    }
    if (x->pass->model->is_deterministic)
        ls_add_output_by_all_gather(x, &output);
    else if (x->is_sequence_parallel)
        ls_add_output_by_reduce_scatter(x, &output);
    else
        ls_add_output_by_all_reduce(x, &output);
}

void ls_add_replicated_output(ls_micro_batch *x, ls_sublayer_output output) {
    ls_run_linear(
        x->pass, ls_projection_of_output(&output, x->own_rows.count, LS_STORE, ls_own_sublayer(x)));
    ls_add_to_residual(x, &output);
    if (x->is_sequence_parallel)
        ls_start_gathering_rows(x, output.next);
}
