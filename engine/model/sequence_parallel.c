/* Completes a sublayer of a long prefill on several GPUs, with Megatron-LM's sequence parallelism.
 * The all-reduce becomes a reduce-scatter and an all-gather, both in bf16, and between them a rank
 * updates and normalises the residual of only its own share of the rows. The residual itself stays
 * in fp32 and is never sent.
 *
 * NCCL's reduce-scatter would round a bf16 sum at every hop. So the ranks exchange their partial
 * sums instead, and each adds up those of its own rows in fp32.
 *
 * All of this runs on the device's second stream, while the first computes the step's other
 * micro-batch, if it has two. Every rank issues its collectives in the same order, and the first
 * stream makes none until it has joined the second, as NCCL requires. */
#include "engine/model/sublayer.h"

/* Two micro-batches read every weight twice. That is worth it from this many times the fewest rows
 * of a sequence-parallel step, if the average expert has at least those fewest rows too. */
enum { OVERLAP_FACTOR = 4 };

bool ls_is_sequence_parallel(const ls_pass *pass, int rows) {
    const ls_model *model = pass->model;
    return pass->on_gpu && model->ranks > 1 && !model->is_deterministic &&
           rows >= model->sequence_parallel_tokens;
}

static bool is_worth_overlapping(const ls_model *model, int64_t rows) {
    ls_expert_config experts = model->config->experts;
    int64_t fewest = model->sequence_parallel_tokens;
    return rows >= OVERLAP_FACTOR * fewest && rows * experts.top_k >= fewest * experts.count &&
           rows / 2 >= model->ranks;
}

/* The number of rows in a rank's message. The last ranks may own fewer, or none. */
static int share_rows(const ls_micro_batch *x) {
    return LS_CEIL_DIV(x->rows.count, x->pass->model->ranks);
}

/* Returns the rows that a rank owns, counted from the micro-batch's first. */
static ls_range share_of(const ls_micro_batch *x, int rank) {
    int first = LS_MIN(rank * share_rows(x), x->rows.count);
    return (ls_range){first, LS_MIN(share_rows(x), x->rows.count - first)};
}

/* The first of two micro-batches has equal shares, so that its all-gather ends where the second's
 * rows begin. */
ls_micro_batches ls_split_among_ranks(const ls_pass *pass, int rows) {
    const ls_model *model = pass->model;
    int split = is_worth_overlapping(model, rows) ? LS_ROUND_UP(rows / 2, model->ranks) : rows;
    ls_range ranges[LS_MICRO_BATCHES] = {{0, split}, {split, rows - split}};
    ls_micro_batches result = {.count = split < rows ? 2 : 1};
    for (int index = 0; index < result.count; index++) {
        ls_micro_batch *x = &result.items[index];
        *x = (ls_micro_batch){
            .pass = pass, .index = index, .rows = ranges[index], .is_sequence_parallel = true};
        x->own_rows = share_of(x, model->rank);
        x->own_rows.first += x->rows.first;
    }
    return result;
}

/* Returns the micro-batch's bf16 [row][columns] array. It holds this rank's partial sums until they
 * are sent, and then the gathered rows until the next projection. */
static ls_bf16 *exchanged_rows(const ls_micro_batch *x) {
    return x->pass->scatter.exchanged + (size_t)x->rows.first * x->pass->scatter.columns;
}

static void begin_communication(const ls_micro_batch *x) {
    x->pass->device->kernels->begin_overlap(x->pass->device);
}

static void end_communication(ls_micro_batch *x) {
    x->pass->device->kernels->end_overlap(x->pass->device, x->index);
    x->is_communicating = true;
}

/* A profile counts only this wait as communication, since the rest is hidden. */
void ls_await_communication(ls_micro_batch *x) {
    if (!x->is_communicating)
        return;
    ls_end_phase(x->pass, LS_MATRICES);
    x->pass->device->kernels->join_overlap(x->pass->device, x->index);
    ls_end_phase(x->pass, LS_COLLECTIVES);
    x->is_communicating = false;
}

const ls_bf16 *ls_gathered_rows(ls_micro_batch *x, ls_norm norm) {
    if (!x->has_gathered_rows || x->gathered_gain != norm.gain)
        ls_start_gathering_rows(x, (ls_reader){.norm = norm, .needs_every_row = true});
    ls_await_communication(x);
    return exchanged_rows(x);
}

/* Rounds fp32 partial sums, from the step's values[row][columns], into exchanged_rows. */
static void round_partial_sums(const ls_micro_batch *x, const float *values, int columns) {
    ls_norm_rows op = {.input = values + (size_t)x->rows.first * columns,
                       .rows = x->rows.count,
                       .columns = columns,
                       .norm = LS_NO_NORM,
                       .output = exchanged_rows(x)};
    x->pass->device->kernels->norm_rows(x->pass->device, &op);
}

/* Sends every other rank its rows of the partial sums in exchanged_rows. A message cannot be empty,
 * so a rank without rows is sent one, and ignores it. */
static void exchange_partial_sums(const ls_micro_batch *x, int columns) {
    const ls_pass *pass = x->pass;
    size_t received_elements = (size_t)LS_MAX(x->own_rows.count, 1) * columns;
    int count = 0;
    for (int rank = 0; rank < pass->model->ranks; rank++) {
        ls_range theirs = share_of(x, rank);
        if (rank != pass->model->rank)
            pass->scatter.messages[count++] = (ls_sendrecv){
                .rank = rank,
                .send = exchanged_rows(x) + (size_t)theirs.first * columns,
                .send_bytes = (size_t)LS_MAX(theirs.count, 1) * columns * sizeof(ls_bf16),
                .receive = pass->scatter.received + rank * received_elements,
                .receive_bytes = received_elements * sizeof(ls_bf16)};
    }
    pass->collectives->exchange(pass->collectives, pass->scatter.messages, count);
}

/* Sums the ranks' exchanged_rows into the own rows of the step's sums[row][columns]. */
static void reduce_scatter(const ls_micro_batch *x, float *sums, int columns, const float *bias,
                           bool adds) {
    const ls_pass *pass = x->pass;
    exchange_partial_sums(x, columns);
    size_t own_offset = (size_t)(x->own_rows.first - x->rows.first) * columns;
    ls_sum_partials op = {.received = pass->scatter.received,
                          .own = exchanged_rows(x) + own_offset,
                          .ranks = pass->model->ranks,
                          .own_rank = pass->model->rank,
                          .rows = x->own_rows.count,
                          .columns = columns,
                          .bias = bias,
                          .adds = adds,
                          .output = sums + (size_t)x->own_rows.first * columns};
    pass->device->kernels->sum_partials(pass->device, &op);
}

/* Normalises the own rows for `next`, and all-gathers them into exchanged_rows if it needs that. */
static void gather_rows(ls_micro_batch *x, ls_reader next) {
    const ls_pass *pass = x->pass;
    x->has_gathered_rows = next.needs_every_row;
    x->gathered_gain = next.norm.gain;
    if (!next.needs_every_row)
        return;
    size_t share_elements = (size_t)share_rows(x) * ls_padded_hidden(pass);
    ls_norm_rows op = {.input = ls_own_residual(x),
                       .rows = x->own_rows.count,
                       .columns = ls_padded_hidden(pass),
                       .norm = next.norm,
                       .output = exchanged_rows(x) + pass->model->rank * share_elements};
    pass->device->kernels->norm_rows(pass->device, &op);
    pass->collectives->all_gather(pass->collectives, op.output, exchanged_rows(x),
                                  share_elements * sizeof(ls_bf16));
}

void ls_start_gathering_rows(ls_micro_batch *x, ls_reader next) {
    begin_communication(x);
    gather_rows(x, next);
    end_communication(x);
}

void ls_start_sum_of_embeddings(ls_micro_batch *x, float *values, int columns, ls_reader next) {
    begin_communication(x);
    round_partial_sums(x, values, columns);
    reduce_scatter(x, values, columns, /*bias=*/NULL, /*adds=*/false);
    gather_rows(x, next);
    end_communication(x);
}

/* Computes this rank's partial sums of the output, without the bias, into exchanged_rows. */
static void compute_partial_sums(ls_micro_batch *x, const ls_sublayer_output *output) {
    const ls_pass *pass = x->pass;
    ls_await_communication(x); /* an earlier output's partial sums may still be on their way */
    x->has_gathered_rows = false;
    float *sums = pass->sublayer + (size_t)x->rows.first * ls_padded_hidden(pass);
    if (output->experts) {
        ls_experts op = *output->experts;
        op.output = sums;
        pass->device->kernels->experts(pass->device, &op);
    }
    if (output->projection) {
        ls_linear op =
            output->experts
                ? ls_projection_of_output(output, x->rows.count, LS_ADD, sums)
                : ls_projection_of_output(output, x->rows.count, LS_STORE_BF16, exchanged_rows(x));
        op.bias = NULL;
        ls_run_linear(pass, op);
    }
    if (output->experts)
        round_partial_sums(x, pass->sublayer, ls_padded_hidden(pass));
}

void ls_sum_output_by_reduce_scatter(ls_micro_batch *x, const ls_sublayer_output *output,
                                     float *sums) {
    compute_partial_sums(x, output);
    begin_communication(x);
    reduce_scatter(x, sums, ls_padded_hidden(x->pass),
                   output->projection ? output->projection->bias : NULL, /*adds=*/false);
    end_communication(x);
}

void ls_add_output_by_reduce_scatter(ls_micro_batch *x, const ls_sublayer_output *output) {
    const ls_pass *pass = x->pass;
    const float *bias = output->projection ? output->projection->bias : NULL;
    bool in_place = ls_is_added_as_it_is(pass, output);
    compute_partial_sums(x, output);
    begin_communication(x);
    reduce_scatter(x, in_place ? pass->residual : pass->sublayer, ls_padded_hidden(pass), bias,
                   /*adds=*/in_place);
    if (!in_place)
        ls_add_to_residual(x, output);
    gather_rows(x, output->next);
    end_communication(x);
}

/* A rank has zeros for the rows of other ranks, so the sum gathers them. */
const float *ls_gather_samples(ls_micro_batches *micro_batches, const int32_t *sample_rows,
                               int samples) {
    const ls_pass *pass = micro_batches->items[0].pass;
    const ls_kernels *kernels = pass->device->kernels;
    size_t elements = (size_t)samples * ls_padded_hidden(pass);
    kernels->zero(pass->device, pass->sublayer, elements * sizeof *pass->sublayer);
    LS_FOR_EACH_MICRO_BATCH (x, micro_batches)
        kernels->select_rows(pass->device, &(ls_select_rows){.input = ls_own_residual(x),
                                                             .first_row = x->own_rows.first,
                                                             .rows = x->own_rows.count,
                                                             .columns = ls_padded_hidden(pass),
                                                             .indices = sample_rows,
                                                             .count = samples,
                                                             .output = pass->sublayer});
    ls_sum_over_ranks(pass, pass->sublayer, elements);
    return pass->sublayer;
}

/* Equal shares can add almost a row for each rank. */
void ls_lay_out_sequence_parallel(ls_pass *pass, const ls_limits *limits, ls_arena *arena) {
    ls_scatter_scratch *scatter = &pass->scatter;
    scatter->rows = limits->rows;
    scatter->columns = LS_MAX(limits->hidden, pass->model->per_layer_projection.rows);
    size_t elements = (size_t)(limits->rows + pass->model->ranks) * scatter->columns;
    LS_ARENA_ALLOC(arena, scatter->exchanged, elements);
    LS_ARENA_ALLOC(arena, scatter->received, elements);
}

/* NCCL chooses an all-gather's algorithm by its size, and allocates buffers on first use.
 * Opening NCCL has already connected the ranks for exchanges. */
void ls_prepare_sequence_parallel(const ls_pass *pass) {
    if (!pass->collectives)
        return;
    ls_micro_batch x = {.pass = pass, .rows = {0, pass->scatter.rows}};
    begin_communication(&x);
    for (size_t count = (size_t)share_rows(&x) * ls_padded_hidden(pass); count >= LS_TILE;
         count /= 2)
        pass->collectives->all_gather(pass->collectives,
                                      exchanged_rows(&x) + pass->model->rank * count,
                                      exchanged_rows(&x), count * sizeof(ls_bf16));
    end_communication(&x);
    ls_await_communication(&x);
}
