/* linear and per_head. Tokens are packed into bands, and a thread takes a run of the matrix's
 * strips. Few tokens are bound by reading the weights, many by the product. */
#include "kernels/cpu/matrix.h"

enum { SMALL_GATE_SUMS = 16384, OWN_BAND_COLUMNS = 2048, OWN_BAND_TOKENS = 2 };

/* Every thread reads it for every strip, so it has cache lines to itself. */
typedef struct {
    _Alignas(128) ls_linear op;
    factor *bands; /* NULL: each thread packs its own */
    uint64_t serial;
    int first_token, tokens; /* of the block at hand */
    int width;               /* of the output */
} linear_job;

static void pack_into(factor *bands, const linear_job *job, int i) {
    const ls_linear *op = &job->op;
    int columns = op->weights.columns;
    size_t token = job->first_token + i;
    if (op->input) {
        pack_bf16(bands, i, columns, op->input + token * columns);
        return;
    }
    size_t row = op->residual_rows ? (size_t)op->residual_rows[token] : token;
    pack_normed(bands, i, columns, op->norm, op->residual + row * op->residual_stride);
}

static void pack_token(const void *context, int i) {
    pack_into(((const linear_job *)context)->bands, context, i);
}

/* A token or two are packed faster than they travel from another core's cache. */
static const factor *own_band(const linear_job *job, int first_output) {
    static _Thread_local _Alignas(64) factor band[BAND_ROWS * OWN_BAND_COLUMNS];
    static _Thread_local uint64_t serial;
    if (serial != job->serial) {
        weight_strip weights = strip_of(job->op.weights, first_output);
        for (int offset = 0; offset < 1024; offset += 64)
            for (int plane = 0; plane < PLANES; plane++)
                __builtin_prefetch(weights.numbers + plane * weights.plane_bytes + offset, 0, 3);
        for (int token = 0; token < job->tokens; token++)
            pack_into(band, job, token);
        serial = job->serial;
    }
    return band;
}

VECTOR_INLINE void finish(const ls_linear *op, int width, size_t token, int output, floats y,
                          const float *up) {
    float *wide = (float *)op->output + token * width + output;
    ls_bf16 *narrow = (ls_bf16 *)op->output + token * width + output;
    switch (op->epilogue) {
    case LS_STORE:
        store(wide, op->cap > 0 ? soft_cap(y, op->cap) : y);
        break;
    case LS_ADD:
        store(wide, load(wide) + y);
        break;
    case LS_GATE:
        store_bf16(narrow, activate(op->activation, y) * load(up));
        break;
    case LS_ACTIVATE:
        y = activate(op->activation, y);
        if (op->factors)
            y *= load(op->factors + token * op->factor_stride + output);
        store_bf16(narrow, y);
        break;
    }
}

static void multiply_outputs(const linear_job *job, int first, int next, strip_sums *sums) {
    const ls_linear *op = &job->op;
    const float *bias = op->bias ? op->bias + first : NULL;
    token_block block = {job->bands ? job->bands : own_band(job, first), job->tokens};
    weight_strip weights = strip_of(op->weights, first);
    SET(multiply_strip)(&weights, strip_of(op->weights, next).numbers, bias, block, sums);
}

static void linear_strip(const void *context, int index) {
    const linear_job *job = context;
    _Alignas(64) strip_sums sums[BLOCK_TOKENS], ups[BLOCK_TOKENS];
    int output = index * STRIP;
    bool gated = job->op.epilogue == LS_GATE;
    multiply_outputs(job, output, output + (gated ? job->width : STRIP), sums);
    if (gated)
        multiply_outputs(job, job->width + output, output + STRIP, ups);
    const ls_linear op = job->op; /* a copy that the stores cannot alias */
    for (int token = 0, width = job->width; token < job->tokens; token++)
        for (int i = 0; i < STRIP; i += LANES)
            finish(&op, width, job->first_token + token, output + i, load(sums[token] + i),
                   ups[token] + i);
}

static void multiply_blocks(ls_device *device, const ls_linear *op) {
    int width = op->weights.rows / (op->epilogue == LS_GATE ? 2 : 1);
    static _Atomic uint64_t serials;
    bool shared = op->tokens > OWN_BAND_TOKENS || op->weights.columns > OWN_BAND_COLUMNS;
    for (int token = 0; token < op->tokens; token += BLOCK_TOKENS) {
        linear_job job = {*op,   shared ? ((ls_cpu *)device)->workspace : NULL, ++serials,
                          token, LS_MIN(BLOCK_TOKENS, op->tokens - token),      width};
        if (shared)
            ls_cpu_share(device, much_to_pack(job.tokens, op->weights.columns), job.tokens,
                         pack_token, &job);
        ls_cpu_share(device, true, width / STRIP, linear_strip, &job);
    }
}

/* Going back and forth between short gate and up strips breaks the stream of weights. */
static void gate_afterwards(ls_device *device, const ls_linear *op) {
    _Alignas(64) float sums[SMALL_GATE_SUMS];
    ls_linear plain = *op;
    plain.epilogue = LS_STORE;
    plain.cap = 0;
    plain.output = sums;
    multiply_blocks(device, &plain);
    int width = op->weights.rows / 2;
    for (int token = 0; token < op->tokens; token++)
        for (int i = 0; i < width; i += LANES) {
            const float *gate = sums + 2 * token * width + i;
            finish(op, width, token, i, load(gate), gate + width);
        }
}

void SET(linear)(ls_device *device, const ls_linear *op) {
    ls_cpu_note_weights(device, op->weights.data, strip_of(op->weights, 0).plane_bytes);
    bool small = op->weights.columns <= 1024 && op->tokens * op->weights.rows <= SMALL_GATE_SUMS;
    (op->epilogue == LS_GATE && small ? gate_afterwards : multiply_blocks)(device, op);
}

/* A head's input is narrow, so each item packs its own block of rows. */
typedef struct {
    const ls_per_head *op;
    int blocks; /* of rows */
    int runs;   /* of a head's strips */
} per_head_job;

static void multiply_head(const void *context, int index) {
    const per_head_job *job = context;
    const ls_per_head *op = job->op;
    int head = index / job->blocks / job->runs, run = index / job->blocks % job->runs;
    int first_row = index % job->blocks * WHOLE_BANDS;
    _Alignas(64) factor bands[WHOLE_BANDS * LS_MAX_HEAD_WIDTH];
    _Alignas(64) strip_sums sums[WHOLE_BANDS];
    token_block block = {bands, LS_MIN(WHOLE_BANDS, op->rows - first_row)};
    for (int i = 0; i < block.tokens; i++)
        pack_bf16(bands, i, op->weights.columns, ls_vector_at(op->input, first_row + i, head));

    int strips = op->weights.rows / STRIP;
    for (int at = strips * run / job->runs; at < strips * (run + 1) / job->runs; at++) {
        weight_strip weights = strip_of(ls_stacked(op->weights, head), at * STRIP);
        ls_matrix next = ls_stacked(op->weights, head + (at + 1) / strips);
        SET(multiply_strip)
        (&weights, strip_of(next, (at + 1) % strips * STRIP).numbers, NULL, block, sums);
        for (int i = 0; i < block.tokens; i++)
            store_all_bf16(ls_vector_at(op->output, first_row + i, head) + at * STRIP, sums[i],
                           STRIP);
    }
}

void SET(per_head)(ls_device *device, const ls_per_head *op) {
    per_head_job job = {op, LS_CEIL_DIV(op->rows, WHOLE_BANDS), 1};
    int tiles = op->heads * job.blocks;
    while (tiles * job.runs < ((ls_cpu *)device)->threads && job.runs < op->weights.rows / STRIP)
        job.runs++;
    ls_cpu_share(device, true, tiles * job.runs, multiply_head, &job);
}
