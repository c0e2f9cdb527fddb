#include "engine/runtime/runner.h"

#include <stdlib.h>

#include "base/host.h"

void ls_runner_init(ls_runner *runner, const ls_model *model, bool on_gpu, int ranks,
                    const ls_step_limits *limits) {
    *runner = (ls_runner){.limits = *limits, .on_gpu = on_gpu, .sampling.ranks = ranks};
    ls_pass_init(&runner->pass, model);
}

static ls_limits kernel_limits(const ls_runner *runner) {
    return ls_pass_limits(runner->pass.model, runner->limits.rows, runner->limits.draws);
}

static void carve_sampling(ls_runner *runner, ls_arena *scratch) {
    const ls_model *model = runner->pass.model;
    ls_sampling *op = &runner->sampling;
    size_t draws = runner->limits.draws;
    op->stride = model->head.rows;
    op->first_token = model->vocabulary.first;
    op->count = model->vocabulary.count;
    op->logits = runner->pass.logits;
    op->last_elected = runner->pass.last_elected;
    LS_CARVE(scratch, op->peaks, draws);
    LS_CARVE(scratch, op->searches, draws);
    LS_CARVE(scratch, op->histograms, draws * LS_BINS);
    LS_CARVE(scratch, op->choices, draws);
    LS_CARVE(scratch, op->marks, (size_t)runner->limits.slots * op->stride);
    op->ballot = LS_CARVE(scratch, op->nominees, draws);
    runner->all_shortlists = LS_CARVE(scratch, op->shortlists, draws * LS_MAX_LISTED);
    if (op->ranks > 1) {
        LS_CARVE(scratch, op->ballot, draws * op->ranks);
        LS_CARVE(scratch, runner->all_shortlists, draws * LS_MAX_LISTED * op->ranks);
    }
}

/* Of a member's share of the longest sequence. */
static int own_table_width(const ls_runner *runner) {
    return LS_CEIL_DIV(runner->limits.table_width, runner->limits.members);
}

void ls_runner_carve(ls_runner *runner, ls_arena *scratch, ls_arena *staging) {
    ls_limits limits = kernel_limits(runner);
    ls_step_shape largest = ls_largest_step(&runner->limits);
    size_t step_bytes = ls_step_at(NULL, &largest).bytes, draws = runner->limits.draws;
    size_t workspace_bytes =
        runner->on_gpu ? ls_cuda_workspace_bytes(&limits) : ls_cpu_workspace_bytes(&limits);

    ls_pass_carve(&runner->pass, &limits, scratch);
    carve_sampling(runner, scratch);
    runner->workspace = ls_carve(scratch, workspace_bytes, 1);
    runner->step = ls_carve(scratch, step_bytes, 1);
    runner->pass.table_entries = (size_t)runner->limits.slots * own_table_width(runner);
    LS_CARVE(scratch, runner->page_table, runner->limits.tables.count * runner->pass.table_entries);
    LS_CARVE(scratch, runner->checksum, 1);
    for (int fence = 0; fence < LS_FENCES; fence++) {
        runner->staged_steps[fence] = ls_carve(staging, step_bytes, 1);
        LS_CARVE(staging, runner->staged_clocks[fence], LS_PHASES);
        LS_CARVE(staging, runner->staged_choices[fence], draws);
        LS_CARVE(staging, runner->staged_shortlists[fence],
                 draws * LS_MAX_LISTED * runner->sampling.ranks);
    }
}

static void sample(ls_runner *runner, const ls_step_shape *shape, const ls_draw *draws) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    ls_collectives *others = runner->pass.collectives;
    ls_sampling *op = &runner->sampling;
    op->draw_count = shape->draws;
    op->draws = draws;

    if (shape->filters) {
        kernels->peak(device, op);
        if (others)
            others->all_reduce(others, op->peaks, shape->draws, LS_MAX_FLOAT);
    }
    for (int pass = 0; pass < LS_PASSES; pass++) {
        if (!(shape->passes >> pass & 1))
            continue;
        kernels->tally(device, op, pass);
        if (others)
            others->all_reduce(others, op->histograms, (size_t)shape->draws * LS_BINS,
                               LS_SUM_UINT64);
        kernels->narrow(device, op, pass);
    }
    kernels->nominate(device, op);
    if (others)
        others->all_gather(others, op->nominees, op->ballot, shape->draws * sizeof(ls_nominee));
    kernels->elect(device, op);
}

/* All that a graph holds. */
static void compute(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_step step = ls_step_at(runner->step, shape);
    ls_batch batch = {.row_count = shape->rows,
                      .span_count = shape->spans,
                      .decode_spans = shape->decode_spans,
                      .rows = step.rows,
                      .spans = step.spans,
                      .host_spans = ls_step_at(runner->staged_steps[fence], shape).spans,
                      .page_table = runner->page_table,
                      .table_width = own_table_width(runner),
                      .stripe = {runner->limits.members, runner->pass.model->heads.member}};
    ls_pass *pass = &runner->pass;
    pass->timed = shape->timed;
    ls_charge(pass, LS_HOST);
    if (shape->hollow)
        ls_forward_hollow(pass, &batch);
    else
        ls_forward(pass, &batch, shape->draws < shape->rows ? step.draw_rows : NULL, shape->draws);
    ls_charge(pass, LS_MATRICES);
    if (shape->draws > 0)
        sample(runner, shape, step.draws);
    ls_charge(pass, LS_SAMPLING);
}

static ls_step_shape graph_shape(int batch, bool filters, bool timed) {
    return (ls_step_shape){.rows = batch,
                           .spans = batch,
                           .decode_spans = batch,
                           .draws = batch,
                           .passes = filters ? (1U << LS_PASSES) - 1 : 0,
                           .filters = filters,
                           .timed = timed};
}

static ls_graph *record(ls_runner *runner, int batch, bool filters, bool timed, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_step_shape shape = graph_shape(batch, filters, timed);
    device->kernels->begin_graph(device);
    compute(runner, 0, &shape);
    return runner->graphs[batch].kinds[filters][timed] = device->kernels->end_graph(device, error);
}

/* NULL if the step runs as it is. If recording fails, the device keeps the error for `wait`. */
static ls_graph *graph_for(ls_runner *runner, const ls_step_shape *shape) {
    if (!runner->graphs || shape->rows == 0 || shape->decode_spans < shape->spans)
        return NULL;
    ls_graph *graph = runner->graphs[shape->rows].kinds[shape->filters][shape->timed];
    return graph || !shape->timed
               ? graph
               : record(runner, shape->rows, shape->filters, true, &(ls_error){0});
}

typedef struct {
    ls_runner *runner;
    int fence;
    const ls_step_shape *shape;
} computation;

static void lead_computation(void *context) {
    const computation *work = context;
    compute(work->runner, work->fence, work->shape);
}

/* Keeps the writes to this rank's tokens, and points them into its own marks. */
static int localise_marks(const ls_runner *runner, ls_write *writes, int count) {
    const ls_sampling *own = &runner->sampling;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t mark = writes[i].index / 2, slot = mark / runner->limits.vocabulary;
        int token = (int)(mark % runner->limits.vocabulary) - own->first_token;
        if (token >= 0 && token < own->count)
            writes[kept++] =
                (ls_write){(slot * own->stride + token) * 2 + writes[i].index % 2, writes[i].value};
    }
    return kept;
}

static int localise_table(const ls_runner *runner, ls_write *writes, int count) {
    uint32_t members = runner->limits.members, member = runner->pass.model->heads.member;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        uint64_t row = writes[i].index / runner->limits.table_width;
        uint64_t place = writes[i].index % runner->limits.table_width;
        if (writes[i].value % members == member)
            writes[kept++] = (ls_write){row * own_table_width(runner) + place / members,
                                        writes[i].value / members};
    }
    return kept;
}

/* Both ends of a move are with one member. */
static int localise_moves(const ls_runner *runner, ls_page_move *moves, int count) {
    int members = runner->limits.members, kept = 0;
    for (int i = 0; i < count; i++)
        if (moves[i].from % members == runner->pass.model->heads.member)
            moves[kept++] = (ls_page_move){moves[i].from / members, moves[i].to / members};
    return kept;
}

/* Brings the step to the device, and makes the changes that come before its pass. */
static void apply_changes(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    const ls_sampling *sampling = &runner->sampling;
    ls_step staged = ls_step_at(runner->staged_steps[fence], shape);
    ls_step step = ls_step_at(runner->step, shape);
    int page_writes = localise_table(runner, staged.page_writes, shape->page_writes);
    int mark_writes = localise_marks(runner, staged.mark_writes, shape->mark_writes);
    int copies = localise_moves(runner, staged.copies, shape->copies);
    int loads = localise_moves(runner, staged.loads, shape->loads);
    int stores = localise_moves(runner, staged.stores, shape->stores);

    kernels->join_transfers(device); /* the last step's, which also read its lists */
    kernels->upload(device, runner->step, runner->staged_steps[fence], step.bytes);
    if (page_writes > 0)
        kernels->scatter(device, (uint32_t *)runner->page_table, step.page_writes, page_writes);
    for (int i = 0; i < shape->cleared_slots && sampling->stride > 0; i++)
        kernels->zero(device, sampling->marks + (size_t)staged.cleared_slots[i] * sampling->stride,
                      sampling->stride * sizeof(ls_mark));
    if (mark_writes > 0)
        kernels->scatter(device, (uint32_t *)sampling->marks, step.mark_writes, mark_writes);
    if (copies > 0)
        kernels->copy_pages(device, runner->pass.cache, step.copies, copies);
    if (loads > 0)
        kernels->transfer_pages(device, runner->offload, runner->pass.cache, step.loads, loads);
    if (stores > 0)
        kernels->transfer_pages(device, runner->pass.cache, runner->offload, step.stores, stores);
}

static void stage_shortlists(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    ls_collectives *others = runner->pass.collectives;
    ls_sampling *op = &runner->sampling;
    op->draw_count = shape->draws;
    op->draws = ls_step_at(runner->step, shape).draws;
    op->listed = shape->listed;
    size_t bytes = sizeof(ls_listed) * shape->draws * shape->listed;
    device->kernels->shortlist(device, op);
    if (others)
        others->all_gather(others, op->shortlists, runner->all_shortlists, bytes);
    device->kernels->download(device, runner->staged_shortlists[fence], runner->all_shortlists,
                              bytes * op->ranks);
}

void ls_runner_start(ls_runner *runner, int fence, const ls_step_shape *shape) {
    ls_device *device = runner->pass.device;
    const ls_kernels *kernels = device->kernels;
    apply_changes(runner, fence, shape);

    ls_graph *graph = graph_for(runner, shape);
    if (graph)
        kernels->replay(device, graph);
    else if (shape->rows > 0 && kernels->stand_by)
        kernels->stand_by(device, lead_computation, &(computation){runner, fence, shape});
    else if (shape->rows > 0)
        compute(runner, fence, shape);

    if (shape->listed > 0)
        stage_shortlists(runner, fence, shape);
    if (shape->draws > 0)
        kernels->download(device, runner->staged_choices[fence], runner->sampling.choices,
                          shape->draws * sizeof(ls_choice));
    if (shape->timed)
        kernels->download(device, runner->staged_clocks[fence], runner->pass.clocks,
                          LS_PHASES * sizeof(uint64_t));
    kernels->signal(device, fence);
}

bool ls_runner_wait(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_collectives *others = runner->pass.collectives;
    return device->kernels->wait(device, fence, error) && (!others || others->check(others, error));
}

bool ls_runner_drain(ls_runner *runner, int fence, ls_error *error) {
    ls_device *device = runner->pass.device;
    device->kernels->signal(device, fence);
    return ls_runner_wait(runner, fence, error);
}

/* NCCL connects, and CUDA loads a kernel, on first use, which recording forbids. So each size runs
 * once as it is, with nothing but padding. */
static bool record_batch(ls_runner *runner, int batch, ls_error *error) {
    ls_step_shape shape = graph_shape(batch, true, false);
    ls_step staged = ls_step_at(runner->staged_steps[0], &shape);
    ls_pad_step(&staged, &shape, 0);
    ls_runner_start(runner, 0, &shape);
    return ls_runner_wait(runner, 0, error) && record(runner, batch, false, false, error) &&
           record(runner, batch, true, false, error);
}

bool ls_runner_warm_up(ls_runner *runner, ls_error *error) {
    ls_device *device = runner->pass.device;
    ls_limits limits = kernel_limits(runner);
    device->kernels->use_workspace(device, runner->workspace, &limits);
    ls_pass_prepare(&runner->pass, runner->staged_steps[0]);
    if (!ls_runner_drain(runner, 0, error))
        return false;
    if (!device->kernels->begin_graph)
        return true;

    int slots = runner->limits.slots;
    runner->graphs = ls_alloc(slots + 1, sizeof *runner->graphs);
    for (int batch = 1; batch <= slots; batch++)
        if (batch == ls_padded_batch(batch, slots) && !record_batch(runner, batch, error))
            return false;
    return true;
}

void ls_runner_free(ls_runner *runner) {
    ls_device *device = runner->pass.device;
    for (int batch = 1; runner->graphs && batch <= runner->limits.slots; batch++)
        for (int kind = 0; kind < 4; kind++) {
            ls_graph *graph = runner->graphs[batch].kinds[kind / 2][kind % 2];
            if (graph)
                device->kernels->destroy_graph(device, graph);
        }
    free(runner->graphs);
    ls_pass_free(&runner->pass);
}
