/* Runs the scheduler's steps on this rank's device. A step arrives in pinned host memory (it is
 * staged), and is uploaded as one block. `fence` is the index of the CUDA event that marks the
 * step's end, and also selects its staging buffers.
 *
 * A row is one token to compute, a span is one sequence's rows, and a sample is a new token or a
 * prompt logprob. A slot is a running sequence's place in the page table and the penalty state. The
 * filters are top-k, top-p and min-p. A timed step records how long each of its phases takes. */
#include "engine/runtime/runner.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/measure/dummy_pass.h"
#include "engine/model/attention.h"
#include "engine/model/product_check.h"

void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits) {
    *runner = (ls_runner){.limits = *limits, .on_gpu = on_gpu, .sampling.ranks = ranks};
    ls_pass_init(&runner->pass, model, on_gpu);
}

/* Returns the largest sizes that the kernels will be given, from which their workspace is sized. */
static ls_limits kernel_limits(const ls_runner *runner) {
    return ls_pass_limits(runner->pass.model, runner->limits.rows, runner->limits.samples);
}

/* Sets the sampling kernels' operands for this rank's vocabulary shard, and places their buffers in
 * `scratch`. */
static void lay_out_sampling(ls_runner *runner, ls_arena *scratch) {
    const ls_model *model = runner->pass.model;
    ls_sampling *sampling = &runner->sampling;
    size_t samples = runner->limits.samples;
    sampling->stride = model->head.rows;
    sampling->first_token = model->vocabulary.first;
    sampling->count = model->vocabulary.count;
    sampling->logits = runner->pass.logits;
    sampling->last_sampled = runner->pass.last_sampled;
    LS_ARENA_ALLOC(scratch, sampling->max_scores, samples);
    LS_ARENA_ALLOC(scratch, sampling->searches, samples);
    LS_ARENA_ALLOC(scratch, sampling->histograms, samples * LS_BINS);
    LS_ARENA_ALLOC(scratch, sampling->sampled, samples);
    LS_ARENA_ALLOC(scratch, sampling->penalty_state,
                   (size_t)runner->limits.slots * sampling->stride);
    LS_ARENA_ALLOC(scratch, sampling->candidates, samples);
    LS_ARENA_ALLOC(scratch, sampling->top_logits, samples * LS_MAX_TOP_LOGITS);
    /* A single rank gathers nothing, so its own arrays stand for the gathered ones. */
    sampling->gathered_candidates = sampling->candidates;
    runner->all_top_logits = sampling->top_logits;
    if (sampling->ranks > 1) {
        LS_ARENA_ALLOC(scratch, sampling->gathered_candidates, samples * sampling->ranks);
        LS_ARENA_ALLOC(scratch, runner->all_top_logits,
                       samples * LS_MAX_TOP_LOGITS * sampling->ranks);
    }
}

/* The width of this rank's page table: with context parallelism, its share of the longest sequence.
 */
static int local_table_width(const ls_runner *runner) {
    return LS_CEIL_DIV(runner->limits.table_width, runner->limits.cp_size);
}

void ls_runner_lay_out(ls_runner *runner, ls_arena *scratch, ls_arena *staging) {
    ls_limits limits = kernel_limits(runner);
    ls_step_shape largest = ls_largest_step(&runner->limits);
    size_t step_bytes = ls_step_at(NULL, &largest).bytes, samples = runner->limits.samples;
    size_t workspace_bytes =
        runner->on_gpu ? ls_cuda_workspace_bytes(&limits) : ls_cpu_workspace_bytes(&limits);

    ls_pass_lay_out(&runner->pass, &limits, scratch);
    lay_out_sampling(runner, scratch);
    runner->workspace = ls_arena_alloc(scratch, workspace_bytes, 1);
    runner->step = ls_arena_alloc(scratch, step_bytes, 1);
    runner->pass.page_table_stride = (size_t)runner->limits.slots * local_table_width(runner);
    LS_ARENA_ALLOC(scratch, runner->page_table,
                   runner->limits.tables.count * runner->pass.page_table_stride);
    LS_ARENA_ALLOC(scratch, runner->checksum, 1);
    for (int fence = 0; fence < LS_FENCES; fence++) {
        runner->staged_steps[fence] = ls_arena_alloc(staging, step_bytes, 1);
        LS_ARENA_ALLOC(staging, runner->staged_clocks[fence], LS_PHASES);
        LS_ARENA_ALLOC(staging, runner->staged_tokens[fence], samples);
        LS_ARENA_ALLOC(staging, runner->staged_top_logits[fence],
                       samples * LS_MAX_TOP_LOGITS * runner->sampling.ranks);
    }
}

/* Samples from logits that are sharded by vocabulary, without ever gathering them. If a top-k,
 * top-p or min-p filter is set, all-reduced maxima and histograms first find each sample's
 * threshold. Then each rank takes the argmax of its own logits plus Gumbel noise, and the ranks
 * gather those candidates and choose the best (kernels/sampling.h). */
static void sample_tokens(ls_runner *runner, const ls_step_shape *shape,
                          const ls_sampling_params *samples) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    ls_collectives *collectives = runner->pass.collectives;
    ls_sampling *sampling = &runner->sampling;
    sampling->sample_count = shape->samples;
    sampling->samples = samples;

    if (shape->filters) {
        kernels->local_max(device, sampling);
        if (collectives)
            collectives->all_reduce(collectives, sampling->max_scores, shape->samples,
                                    LS_MAX_FLOAT);
    }
    for (int pass = 0; pass < LS_PASSES; pass++) {
        if (!(shape->passes >> pass & 1))
            continue;
        kernels->histogram(device, sampling, pass);
        if (collectives)
            collectives->all_reduce(collectives, sampling->histograms,
                                    (size_t)shape->samples * LS_BINS, LS_SUM_UINT64);
        kernels->refine_threshold(device, sampling, pass);
    }
    kernels->local_argmax(device, sampling);
    if (collectives)
        collectives->all_gather(collectives, sampling->candidates, sampling->gathered_candidates,
                                shape->samples * sizeof(ls_shard_candidate));
    kernels->global_argmax(device, sampling);
}

/* Launches the forward pass and the sampling for the uploaded step. This is the part of a step that
 * a CUDA graph captures. Each ls_end_phase charges the time since the one before to the phase that
 * it names. */
static void forward_and_sample(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_step step = ls_step_at(runner->step, shape);
    ls_batch batch = {.row_count = shape->rows,
                      .span_count = shape->spans,
                      .decode_spans = shape->decode_spans,
                      .rows = step.rows,
                      .spans = step.spans,
                      .host_spans = ls_step_at(runner->staged_steps[fence], shape).spans,
                      .page_table = runner->page_table,
                      .table_width = local_table_width(runner),
                      .stripe = {.cp_size = runner->limits.cp_size,
                                 .cp_rank = runner->pass.model->heads.cp_rank}};
    ls_pass *pass = &runner->pass;
    pass->timed = shape->timed;
    ls_end_phase(pass, LS_HOST);
    /* Without a list, every row is sampled. */
    const int32_t *sample_rows = shape->samples < shape->rows ? step.sample_rows : NULL;
    if (shape->dummy_prefill) /* for benchmarks: made-up keys and values */
        ls_dummy_prefill(pass, &batch);
    else
        ls_forward(pass, &batch, sample_rows, shape->samples);
    ls_end_phase(pass, LS_MATRICES);
    if (shape->samples > 0)
        sample_tokens(runner, shape, step.samples);
    ls_end_phase(pass, LS_SAMPLING);
}

/* Returns the shape of a step that decodes one token for each of `batch` sequences. */
static ls_step_shape decode_shape(int batch, bool filters, bool timed) {
    return (ls_step_shape){.rows = batch,
                           .spans = batch,
                           .decode_spans = batch,
                           .samples = batch,
                           .passes = filters ? (1U << LS_PASSES) - 1 : 0,
                           .filters = filters,
                           .timed = timed};
}

/* Captures, stores and returns the CUDA graph for a decode step of `batch` sequences. Returns NULL
 * on failure. */
static ls_graph *capture_graph(ls_runner *runner, int batch, bool filters, bool timed,
                               ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_step_shape shape = decode_shape(batch, filters, timed);
    device->kernels->begin_graph(device);
    forward_and_sample(runner, 0, &shape);
    ls_graph *graph = device->kernels->end_graph(device, error);
    runner->graphs[batch].variants[filters][timed] = graph;
    return graph;
}

/* Returns the graph to replay, or NULL if the step must run eagerly, as any step with a prefill
 * does. */
static ls_graph *graph_for(ls_runner *runner, const ls_step_shape *shape) {
    if (!runner->graphs || shape->rows == 0 || shape->decode_spans < shape->spans)
        return NULL;
    ls_graph *graph = runner->graphs[shape->rows].variants[shape->filters][shape->timed];
    /* If this capture fails, the device keeps the error and the next wait reports it. */
    if (!graph && shape->timed)
        graph = capture_graph(runner, shape->rows, shape->filters, true, &(ls_error){0});
    return graph;
}

/* forward_and_sample's arguments, for a back end that calls it from inside its thread pool. */
typedef struct {
    ls_runner *runner;
    int fence;
    const ls_step_shape *shape;
} forward_arguments;

static void call_forward_and_sample(void *context) {
    const forward_arguments *arguments = context;
    forward_and_sample(arguments->runner, arguments->fence, arguments->shape);
}

/* Keeps only the writes to the penalty state of tokens in this rank's vocabulary shard, and returns
 * how many they are. Their indices, [slot][token][word], are converted in place from the whole
 * vocabulary to the shard. */
static int localise_penalty_writes(const ls_runner *runner, ls_word_write *writes, int count) {
    enum { WORDS = 2 }; /* in an ls_token_penalty */
    const ls_sampling *shard = &runner->sampling;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t entry = writes[i].index / WORDS, word = writes[i].index % WORDS;
        uint64_t slot = entry / runner->limits.vocabulary;
        int token = (int)(entry % runner->limits.vocabulary) - shard->first_token;
        if (token >= 0 && token < shard->count)
            writes[kept++] =
                (ls_word_write){(slot * shard->stride + token) * WORDS + word, writes[i].value};
    }
    return kept;
}

/* Keeps only the page table writes for this rank's pages, converts them in place to its own table
 * and page ids, and returns how many they are. With context parallelism, the scheduler's page p is
 * page p / cp_size on CP rank p % cp_size. */
static int localise_page_writes(const ls_runner *runner, ls_word_write *writes, int count) {
    uint32_t cp_size = runner->limits.cp_size, cp_rank = runner->pass.model->heads.cp_rank;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t table_row = writes[i].index / runner->limits.table_width;
        uint64_t entry = writes[i].index % runner->limits.table_width;
        if (writes[i].value % cp_size == cp_rank)
            writes[kept++] = (ls_word_write){
                table_row * local_table_width(runner) + entry / cp_size, writes[i].value / cp_size};
    }
    return kept;
}

/* Keeps only the copies of this rank's pages, converts them in place to its own page ids, and
 * returns how many they are. The scheduler's page p is on context-parallel rank p % cp_size, and a
 * copy never crosses ranks. */
static int localise_moves(const ls_runner *runner, ls_page_move *moves, int count) {
    int cp_size = runner->limits.cp_size, kept = 0;
    for (int i = 0; i < count; i++)
        if (moves[i].from % cp_size == runner->pass.model->heads.cp_rank)
            moves[kept++] = (ls_page_move){moves[i].from / cp_size, moves[i].to / cp_size};
    return kept;
}

/* Uploads the step, and launches what must precede its forward pass: updates of the page table and
 * the penalty state, copy-on-write page copies, and transfers to and from the offload pool. */
static void upload_and_apply_step(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    const ls_sampling *sampling = &runner->sampling;
    ls_step staged = ls_step_at(runner->staged_steps[fence], shape);
    ls_step step = ls_step_at(runner->step, shape);
    int page_writes = localise_page_writes(runner, staged.page_writes, shape->page_writes);
    int penalty_writes =
        localise_penalty_writes(runner, staged.penalty_writes, shape->penalty_writes);
    int copies = localise_moves(runner, staged.copies, shape->copies);
    int swap_ins = localise_moves(runner, staged.swap_ins, shape->swap_ins);
    int swap_outs = localise_moves(runner, staged.swap_outs, shape->swap_outs);

    kernels->join_transfers(device); /* the previous step's transfers still read `runner->step` */
    kernels->upload(device, runner->step, runner->staged_steps[fence], step.bytes);
    if (page_writes > 0)
        kernels->scatter(device, (uint32_t *)runner->page_table, step.page_writes, page_writes);
    for (int i = 0; i < shape->cleared_slots && sampling->stride > 0; i++)
        kernels->zero(device,
                      sampling->penalty_state + (size_t)staged.cleared_slots[i] * sampling->stride,
                      sampling->stride * sizeof(ls_token_penalty));
    if (penalty_writes > 0)
        kernels->scatter(device, (uint32_t *)sampling->penalty_state, step.penalty_writes,
                         penalty_writes);
    if (copies > 0)
        kernels->copy_pages(device, runner->pass.cache, step.copies, copies);
    if (swap_ins > 0)
        kernels->transfer_pages(device, runner->offload, runner->pass.cache, step.swap_ins,
                                swap_ins);
    if (swap_outs > 0)
        kernels->transfer_pages(device, runner->pass.cache, runner->offload, step.swap_outs,
                                swap_outs);
}

/* For top logprobs and beam search: gathers each rank's highest logits, and downloads them. */
static void download_top_logits(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    ls_collectives *collectives = runner->pass.collectives;
    ls_sampling *sampling = &runner->sampling;
    sampling->sample_count = shape->samples;
    sampling->samples = ls_step_at(runner->step, shape).samples;
    sampling->top_count = shape->top_count;
    size_t bytes = sizeof(ls_top_logit) * shape->samples * shape->top_count;
    device->kernels->select_top_logits(device, sampling);
    if (collectives)
        collectives->all_gather(collectives, sampling->top_logits, runner->all_top_logits, bytes);
    device->kernels->download(device, runner->staged_top_logits[fence], runner->all_top_logits,
                              bytes * sampling->ranks);
}

void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    upload_and_apply_step(runner, fence, shape);

    ls_graph *graph = graph_for(runner, shape);
    if (graph)
        kernels->replay(device, graph);
    else if (shape->rows > 0 && kernels->with_threads)
        kernels->with_threads(device, call_forward_and_sample,
                              &(forward_arguments){runner, fence, shape});
    else if (shape->rows > 0)
        forward_and_sample(runner, fence, shape);

    if (shape->top_count > 0)
        download_top_logits(runner, fence, shape);
    if (shape->samples > 0)
        kernels->download(device, runner->staged_tokens[fence], runner->sampling.sampled,
                          shape->samples * sizeof(ls_sampled_token));
    if (shape->timed)
        kernels->download(device, runner->staged_clocks[fence], runner->pass.clocks,
                          LS_PHASES * sizeof(uint64_t));
    kernels->signal(device, fence);
}

bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_collectives *collectives = runner->pass.collectives;
    return device->kernels->wait(device, fence, error) &&
           (!collectives || collectives->check(collectives, error));
}

bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    device->kernels->signal(device, fence);
    return ls_runner_wait(runner, fence, error);
}

/* Captures the untimed graphs for one batch size, without and with filters. NCCL connects, and CUDA
 * loads a kernel, on first use, and neither is allowed during a capture. So the step first runs
 * eagerly, on padding rows. */
static bool capture_batch_size(ls_runner *runner, int batch, ls_error *error) {
    ls_step_shape shape = decode_shape(batch, /* filters */ true, /* timed */ false);
    ls_step staged = ls_step_at(runner->staged_steps[0], &shape);
    ls_pad_step(&staged, &shape, 0, 0);
    ls_runner_start(runner, 0, &shape);
    return ls_runner_wait(runner, 0, error) && capture_graph(runner, batch, false, false, error) &&
           capture_graph(runner, batch, true, false, error);
}

/* All-reduces `count` elements, then half as many, and so on down to one. */
static void all_reduce_every_size(ls_collectives *collectives, void *values, size_t count,
                                  ls_reduction reduction) {
    for (; count > 0; count /= 2)
        collectives->all_reduce(collectives, values, count, reduction);
}

/* NCCL chooses a collective's algorithm by its size, and allocates an algorithm's buffers on first
 * use. So this runs each all-reduce and all-gather of a step from its largest size down, on buffers
 * that hold nothing yet. The exchanges of context parallelism need no such run: NCCL makes all
 * connections to a peer for the first message, whatever its size. */
static void warm_up_collectives(ls_runner *runner) {
    const ls_pass *pass = &runner->pass;
    const ls_model *model = pass->model;
    const ls_sampling *sampling = &runner->sampling;
    ls_collectives *collectives = ls_library_collectives(pass->collectives);
    size_t rows = runner->limits.rows, samples = runner->limits.samples;
    all_reduce_every_size(collectives, pass->residual, rows * model->head.columns, LS_SUM_FLOAT);
    all_reduce_every_size(collectives, sampling->max_scores, samples, LS_MAX_FLOAT);
    all_reduce_every_size(collectives, sampling->histograms, samples * LS_BINS, LS_SUM_UINT64);
    for (size_t count = samples * LS_MAX_TOP_LOGITS; count > 0; count /= 2)
        collectives->all_gather(collectives, sampling->top_logits, runner->all_top_logits,
                                count * sizeof(ls_top_logit));
}

bool ls_runner_warm_up(ls_runner *runner, ls_error *notice, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_limits limits = kernel_limits(runner);
    device->kernels->use_workspace(device, runner->workspace, &limits);
    ls_pass_prepare(&runner->pass, runner->staged_steps[0]);
    if (runner->on_gpu && runner->pass.collectives)
        warm_up_collectives(runner);
    if (!ls_runner_drain(runner, 0, error) ||
        !ls_check_attention_kernels(&runner->pass, notice, error) ||
        !ls_check_product_kernels(&runner->pass, notice, error))
        return false;
    if (!device->kernels->begin_graph)
        return true;

    int slots = runner->limits.slots;
    runner->graphs = ls_alloc(slots + 1, sizeof *runner->graphs);
    for (int batch = 1; batch <= slots; batch++)
        if (batch == ls_padded_batch(batch, slots) && !capture_batch_size(runner, batch, error))
            return false;
    return true;
}

void ls_runner_free(ls_runner *runner) {
    ls_device *device = runner->pass.device;
    for (int batch = 1; runner->graphs && batch <= runner->limits.slots; batch++)
        for (int variant = 0; variant < 4; variant++) { /* with and without filters, timed or not */
            ls_graph *graph = runner->graphs[batch].variants[variant / 2][variant % 2];
            if (graph)
                device->kernels->destroy_graph(device, graph);
        }
    free(runner->graphs);
    ls_pass_free(&runner->pass);
}
