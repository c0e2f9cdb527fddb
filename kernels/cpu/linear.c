/* The `linear` operation, and `per_head`, which has one matrix for each attention head (MLA's
 * absorbed projections). With few tokens the time goes to reading the weights, and with many to the
 * arithmetic.
 *
 * A block of tokens is packed into panels of up to PANEL_ROWS tokens (multiply.h). Each thread
 * multiplies them by some of the matrix's strips, a strip being the weights of STRIP_WIDTH
 * consecutive outputs. The epilogue LS_GATE is a gated activation such as SwiGLU, whose matrix has
 * the gate's rows and then the up projection's. ISA(name) is the copy of a function for the
 * instruction set being compiled. */
#include "kernels/cpu/matrix.h"

enum {
    MAX_SMALL_GATE_RESULTS = 16384, /* the most that `multiply_then_gate` keeps on its stack */
    RUNS_PER_THREAD = 2,            /* the fewest runs of a gated matrix */
    /* Up to this size, each thread packs a private copy of the input. */
    PRIVATE_PANEL_COLUMNS = 2048,
    PRIVATE_PANEL_TOKENS = 2,
    PACKING_PREFETCH_BYTES = 1024, /* of each plane of weights, during that packing */
};

/* A `linear` on one block of tokens. Every thread reads this struct for every strip, so it is
 * aligned to have its cache lines to itself. */
typedef struct {
    _Alignas(128) ls_linear op;
    void *panels;    /* the packed input; NULL if each thread packs a private copy */
    uint64_t job_id; /* unique to this job, so a thread can tell if its private copy is stale */
    int first_token, tokens; /* of this block */
    int output_width;
    bool deterministic;
    int gate_runs; /* into which the outputs of LS_GATE are divided */
} linear_job;

/* Packs token `i` of the job's block into `panels`. It comes from the bf16 `input` if there is one.
 * Otherwise it is normalised from the residual stream, whose rows `residual_rows` may select. */
static void pack_token(void *panels, const linear_job *job, int i) {
    const ls_linear *op = &job->op;
    size_t token = job->first_token + i;
    size_t row = op->residual_rows && !op->input ? (size_t)op->residual_rows[token] : token;
    token_input input = {.norm = op->norm};
    if (op->input)
        input.bf16 = op->input + row * op->weights.columns;
    else
        input.values = op->residual + row * op->residual_stride;
    ISA(pack_token)
    ((token_block){.panels = panels, .tokens = job->tokens}, i, &op->weights, &input);
}

/* Packs token `i` of the block into the panels that all threads share. */
static void pack_shared_token(const void *context, int i) {
    pack_token(((const linear_job *)context)->panels, context, i);
}

/* Returns this thread's private copy of the packed input, which it packs on its first call in a
 * job. For a token or two, that is faster than fetching a shared copy from another core's cache.
 * The weights of `first_output` are prefetched meanwhile. */
static void *private_packed_input(const linear_job *job, int first_output) {
    static _Thread_local _Alignas(64) panel_element panel[PANEL_ROWS * PRIVATE_PANEL_COLUMNS];
    static _Thread_local uint64_t packed_job_id;
    if (packed_job_id != job->job_id) {
        weight_strip weights = strip_at_row(job->op.weights, first_output);
        prefetch_planes(weights.elements, weights.plane_bytes, PACKING_PREFETCH_BYTES,
                        /* into_l1 */ true);
        for (int token = 0; token < job->tokens; token++)
            pack_token(panel, job, token);
        packed_job_id = job->job_id;
    }
    return panel;
}

/* Applies the epilogue to `y`, which holds LANES results of a token from index `column` on, and
 * stores them in the output, whose rows are `width` long. `up` points to the matching results of
 * the up projection, for LS_GATE. `cap` is a tanh soft cap, and `factors` are optional elementwise
 * multipliers. */
VECTOR_INLINE void apply_epilogue(const ls_linear *op, int width, size_t token, int column,
                                  vec_f32 y, const float *up) {
    float *fp32_output = (float *)op->output + token * width + column;
    ls_bf16 *bf16_output = (ls_bf16 *)op->output + token * width + column;
    switch (op->epilogue) {
    case LS_STORE:
        store(fp32_output, op->cap > 0 ? soft_cap(y, op->cap) : y);
        break;
    case LS_ADD:
        store(fp32_output, load(fp32_output) + y);
        break;
    case LS_GATE:
        store_bf16(bf16_output, activate(op->activation, y) * load(up));
        break;
    case LS_STORE_BF16: /* never given to the CPU */
        break;
    case LS_ACTIVATE:
        y = activate(op->activation, y);
        if (op->factors)
            y *= load(op->factors + token * op->factor_stride + column);
        store_bf16(bf16_output, y);
        break;
    }
}

static token_block packed_input(const linear_job *job, int first_output) {
    return (token_block){job->panels ? job->panels : private_packed_input(job, first_output),
                         job->tokens, job->deterministic};
}

/* Applies the epilogue to a run's sums, which are [strip][token]. `ups` are for LS_GATE. */
static void finish_run(const linear_job *job, row_run run, strip_sums *sums, strip_sums *ups) {
    const ls_linear op = job->op; /* a local copy, which the stores below cannot alias */
    const int width = job->output_width, tokens = job->tokens;
    for (int output = run.first, sum = 0; output < run.end; output += STRIP_WIDTH)
        for (int token = 0; token < tokens; token++, sum++)
            for (int i = 0; i < STRIP_WIDTH; i += LANES)
                apply_epilogue(&op, width, job->first_token + token, output + i,
                               load(sums[sum] + i), ups[sum] + i);
}

/* Computes one strip of the output for all the block's tokens. */
static void compute_output_strip(const void *context, int index) {
    const linear_job *job = context;
    const ls_linear *op = &job->op;
    row_run run = {index * STRIP_WIDTH, (index + 1) * STRIP_WIDTH};
    weight_strip weights = strip_at_row(op->weights, run.first);
    weight_strip next = strip_at_row(op->weights, run.end);
    const float *bias = op->bias ? op->bias + run.first : NULL;
    _Alignas(64) strip_sums sums[BLOCK_TOKENS];
    ISA(multiply_strip)(&weights, &next, bias, packed_input(job, run.first), sums);
    finish_run(job, run, sums, /* unused */ sums);
}

/* Computes one run of LS_GATE's output for all the block's tokens. */
static void compute_gated_run(const void *context, int index) {
    const linear_job *job = context;
    const ls_linear *op = &job->op;
    row_run run = run_at(job->output_width, index, job->gate_runs);
    weight_strip next = strip_at_row(op->weights, run.end);
    _Alignas(64) strip_sums gates[BLOCK_TOKENS], ups[BLOCK_TOKENS];
    token_block block = packed_input(job, run.first);
    ISA(multiply_gate_and_up)(&op->weights, run, &next, op->bias, block, gates, ups);
    finish_run(job, run, gates, ups);
}

/* Every strip reads all of a block's packed input, so that must stay in L3. 4-bit weights are so
 * cheap to read again that they take the smallest blocks, which stay in L2. */
static int tokens_per_block(ls_matrix weights) {
    enum { MAX_BLOCK_BYTES = 8 << 20, MIN_BLOCK_TOKENS = 2 * PANEL_ROWS_MULTIPLE };
    if (is_4_bit(weights.format))
        return MIN_BLOCK_TOKENS;
    int tokens = MAX_BLOCK_BYTES / (int)sizeof(panel_element) / LS_MAX(weights.columns, 1);
    tokens -= tokens % PANEL_ROWS_MULTIPLE;
    return LS_MIN(LS_MAX(tokens, (int)MIN_BLOCK_TOKENS), (int)BLOCK_TOKENS);
}

/* Runs `op` on a block of tokens at a time. The input is packed once into the workspace, unless
 * it is so small that each thread packs its own copy. The thread pool is told the matrix, so that
 * idle threads can prefetch the next one. */
static void run_linear_in_blocks(ls_device *device, const ls_linear *op) {
    int rows_per_output = op->epilogue == LS_GATE ? 2 : 1;
    int output_width = op->weights.rows / rows_per_output;
    size_t plane_bytes = strip_at_row(op->weights, 0).plane_bytes;
    ls_cpu_announce_weights(device, op->weights.data, plane_bytes, plane_bytes / rows_per_output);
    static _Atomic uint64_t last_job_id;
    bool shares_packed_input = op->tokens > PRIVATE_PANEL_TOKENS ||
                               ls_after_gather(op->weights).columns > PRIVATE_PANEL_COLUMNS;
    int block_tokens = tokens_per_block(op->weights);
    for (int token = 0; token < op->tokens; token += block_tokens) {
        linear_job job = {.op = *op,
                          .panels = shares_packed_input ? ((ls_cpu *)device)->workspace : NULL,
                          .job_id = ++last_job_id,
                          .first_token = token,
                          .tokens = LS_MIN(block_tokens, op->tokens - token),
                          .output_width = output_width,
                          .deterministic = device->deterministic};
        if (shares_packed_input)
            ls_cpu_parallel_for(device, is_worth_threading(job.tokens, op->weights.columns),
                                job.tokens, pack_shared_token, &job);
        if (op->epilogue == LS_GATE) {
            int fewest = RUNS_PER_THREAD * ((ls_cpu *)device)->threads;
            job.gate_runs = ISA(gate_run_count)(op->weights, job.tokens, fewest);
            ls_cpu_parallel_for(device, /* use_threads */ true, job.gate_runs, compute_gated_run,
                                &job);
        } else {
            ls_cpu_parallel_for(device, /* use_threads */ true, output_width / STRIP_WIDTH,
                                compute_output_strip, &job);
        }
    }
}

/* LS_GATE for a small matrix: computes the plain product first, and gates it afterwards. Even runs
 * of its strips are short, and alternating between the gate's and the up projection's would
 * break the sequential reads of the weights. */
static void multiply_then_gate(ls_device *device, const ls_linear *op) {
    _Alignas(64) float sums[MAX_SMALL_GATE_RESULTS];
    ls_linear plain = *op;
    plain.epilogue = LS_STORE;
    plain.cap = 0;
    plain.output = sums;
    run_linear_in_blocks(device, &plain);
    int width = op->weights.rows / 2;
    for (int token = 0; token < op->tokens; token++)
        for (int i = 0; i < width; i += LANES) {
            const float *gate = sums + 2 * token * width + i;
            apply_epilogue(op, width, token, i, load(gate), gate + width);
        }
}

/* A gated matrix is small if its rows are short and all its results fit on the
 * stack. */
void ISA(linear)(ls_device *device, const ls_linear *op) {
    bool small =
        op->weights.columns <= 1024 && op->tokens * op->weights.rows <= MAX_SMALL_GATE_RESULTS;
    if (op->epilogue == LS_GATE && small)
        multiply_then_gate(device, op);
    else
        run_linear_in_blocks(device, op);
}

/* `per_head` is divided into items of [head][range of strips][block of rows]. A head's input is
 * narrow, so each item packs its own block of rows. */
typedef struct {
    const ls_per_head *op;
    int token_blocks; /* blocks of PANEL_ROWS_MULTIPLE rows */
    int strip_ranges; /* ranges into which a head's strips are divided */
    bool deterministic;
} per_head_job;

/* Multiplies one block of tokens by one range of the strips of one head's matrix. `index` counts
 * [head][range][block]. The heads' matrices lie back to back, and ls_stacked selects one. */
static void multiply_head_item(const void *context, int index) {
    const per_head_job *job = context;
    const ls_per_head *op = job->op;
    int head = index / job->token_blocks / job->strip_ranges,
        range = index / job->token_blocks % job->strip_ranges;
    int first_row = index % job->token_blocks * PANEL_ROWS_MULTIPLE;
    _Alignas(64) panel_element panels[PANEL_ROWS_MULTIPLE * LS_MAX_HEAD_WIDTH];
    _Alignas(64) strip_sums sums[PANEL_ROWS_MULTIPLE];
    token_block block = {panels, LS_MIN(PANEL_ROWS_MULTIPLE, op->rows - first_row),
                         job->deterministic};
    for (int i = 0; i < block.tokens; i++)
        pack_bf16_row(panels, packed_row(block, i), op->weights.columns,
                      ls_vector_at(op->input, first_row + i, head));

    int strips = op->weights.rows / STRIP_WIDTH;
    for (int strip_index = strips * range / job->strip_ranges;
         strip_index < strips * (range + 1) / job->strip_ranges; strip_index++) {
        weight_strip weights =
            strip_at_row(ls_stacked(op->weights, head), strip_index * STRIP_WIDTH);
        /* The strip to prefetch, which after a head's last is the next head's first. */
        ls_matrix next = ls_stacked(op->weights, head + (strip_index + 1) / strips);
        weight_strip next_strip = strip_at_row(next, (strip_index + 1) % strips * STRIP_WIDTH);
        ISA(multiply_strip)(&weights, &next_strip, /* bias */ NULL, block, sums);
        for (int i = 0; i < block.tokens; i++)
            store_all_bf16(ls_vector_at(op->output, first_row + i, head) +
                               strip_index * STRIP_WIDTH,
                           sums[i], STRIP_WIDTH);
    }
}

void ISA(per_head)(ls_device *device, const ls_per_head *op) {
    per_head_job job = {.op = op,
                        .token_blocks = LS_CEIL_DIV(op->rows, PANEL_ROWS_MULTIPLE),
                        .strip_ranges = 1,
                        .deterministic = device->deterministic};
    /* Each head's strips are divided only as far as it takes to give every thread an item. */
    int head_blocks = op->heads * job.token_blocks;
    while (head_blocks * job.strip_ranges < ((ls_cpu *)device)->threads &&
           job.strip_ranges < op->weights.rows / STRIP_WIDTH)
        job.strip_ranges++;
    ls_cpu_parallel_for(device, /* use_threads */ true, head_blocks * job.strip_ranges,
                        multiply_head_item, &job);
}
