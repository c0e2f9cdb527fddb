/* experts: each expert's tokens form a group, which meets its weights as in `linear`.
 *
 * Groups are taken in waves that fill a block of bands, so the workspace does not grow with the
 * experts; a decode step is mostly one wave. A wave is three jobs: gather the tokens, gate, and
 * project down. In the last a thread owns a run of the outputs and adds the experts to it in the
 * order of their numbers. Each strip fetches the start of the next across experts, so a thread's
 * reads never pause. */
#include "kernels/cpu/matrix.h"

enum { WAVE_BANDS = BLOCK_TOKENS / BAND_ROWS, RUNS_PER_THREAD = 4 };

typedef struct {
    int32_t token;
    float weight;
} member;

_Static_assert(sizeof(member) == sizeof(ls_routed_expert), "the workspace holds the members");

typedef struct {
    int expert;
    int first_row; /* in the wave; it starts a band */
    int tokens;
    const member *members;
} group;

typedef struct {
    const ls_experts *op;
    int hidden, width;
    int runs;               /* into which the strips of the outputs are cut */
    factor *tokens;         /* bands of all of them, normed */
    factor *inputs, *gated; /* bands of the wave's rows */
    int rows, group_count;
    group groups[WAVE_BANDS];
} wave;

/* All tokens are normed first, since the output may be the residual. */
static void open_token(const void *context, int token) {
    const wave *work = context;
    const ls_experts *op = work->op;
    pack_normed(work->tokens, token, work->hidden, op->norm,
                op->residual + (size_t)token * work->hidden);
    if (!op->adds)
        memset(op->output + (size_t)token * op->down.rows, 0, op->down.rows * sizeof(float));
}

static void gather_group(const void *context, int index) {
    const wave *work = context;
    const group *own = &work->groups[index];
    for (int i = 0; i < own->tokens; i++) {
        const factor *from = work->tokens + band_index(own->members[i].token, 0, work->hidden);
        factor *to = work->inputs + band_index(own->first_row + i, 0, work->hidden);
        for (int at = 0; at < work->hidden * BAND_ROWS; at += BAND_STEP)
            memcpy(to + at, from + at, DEPTH * sizeof *to);
    }
}

static weight_strip expert_strip(ls_matrix stack, const group *own, int first_row) {
    return strip_of(ls_stacked(stack, own->expert), first_row);
}

static token_block rows_of(const group *own, const factor *bands, int columns) {
    return (token_block){bands + band_index(own->first_row, 0, columns), own->tokens};
}

static void gate_strip(const void *context, int index) {
    const wave *work = context;
    int strips = work->width / STRIP, output = index % strips * STRIP;
    const group *own = &work->groups[index / strips];
    const group *next = &work->groups[(index + 1) / strips % work->group_count];
    ls_matrix stack = work->op->gate_up;
    weight_strip gate = expert_strip(stack, own, output);
    weight_strip up = expert_strip(stack, own, work->width + output);
    weight_strip next_gate = expert_strip(stack, next, (output + STRIP) % work->width);

    _Alignas(64) strip_sums gates[BLOCK_TOKENS], ups[BLOCK_TOKENS];
    token_block block = rows_of(own, work->inputs, work->hidden);
    SET(multiply_strip)(&gate, up.numbers, NULL, block, gates);
    SET(multiply_strip)(&up, next_gate.numbers, NULL, block, ups);
    for (int token = 0; token < own->tokens; token++)
        for (int i = 0; i < STRIP; i += LANES)
            store_factors(work->gated + band_index(own->first_row + token, output + i, work->width),
                          activate(LS_SILU, load(gates[token] + i)) * load(ups[token] + i));
}

static void add_down_strip(const wave *work, const group *own, int output,
                           const weight_strip *weights, const void *next) {
    _Alignas(64) strip_sums sums[BLOCK_TOKENS];
    SET(multiply_strip)(weights, next, NULL, rows_of(own, work->gated, work->width), sums);
    for (int token = 0; token < own->tokens; token++) {
        member picker = own->members[token];
        float *to = work->op->output + (size_t)picker.token * work->op->down.rows + output;
        for (int i = 0; i < STRIP; i += LANES)
            store(to + i, load(to + i) + picker.weight * load(sums[token] + i));
    }
}

/* A narrow expert's strips are short, and memory is faster for several in a row. */
static void down_run(const void *context, int run) {
    const wave *work = context;
    ls_matrix stack = work->op->down;
    int strips = stack.rows / STRIP;
    int first = strips * run / work->runs * STRIP, end = strips * (run + 1) / work->runs * STRIP;
    for (const group *own = work->groups; own < work->groups + work->group_count; own++) {
        weight_strip weights = expert_strip(stack, own, first);
        weight_strip afterwards = own + 1 < work->groups + work->group_count
                                      ? expert_strip(stack, own + 1, first)
                                      : expert_strip(stack, work->groups, end);
        for (int output = first; output < end; output += STRIP) {
            weight_strip next =
                output + STRIP < end ? expert_strip(stack, own, output + STRIP) : afterwards;
            add_down_strip(work, own, output, &weights, next.numbers);
            weights = next;
        }
    }
}

static void run_wave(ls_device *device, wave *work) {
    bool much = much_to_pack(work->op->tokens * work->op->top_k, work->hidden);
    ls_cpu_share(device, much, work->group_count, gather_group, work);
    ls_cpu_share(device, true, work->group_count * (work->width / STRIP), gate_strip, work);
    ls_cpu_share(device, true, work->runs, down_run, work);
    work->rows = work->group_count = 0;
}

/* Lists the picks by expert. An expert's members end at ends[expert]. */
static void sort_picks(const ls_experts *op, member *members, int *ends) {
    int top_k = op->tokens * op->top_k;
    for (int i = 0; i < top_k; i++)
        ends[op->routed[i].expert]++;
    for (int expert = 0, first = 0; expert < op->experts; expert++) {
        int count = ends[expert];
        ends[expert] = first;
        first += count;
    }
    for (int i = 0; i < top_k; i++)
        members[ends[op->routed[i].expert]++] = (member){i / op->top_k, op->routed[i].weight};
}

void SET(experts)(ls_device *device, const ls_experts *op) {
    wave work = {.op = op, .hidden = op->gate_up.columns, .width = op->gate_up.rows / 2};
    work.runs = LS_MIN(op->down.rows / STRIP, RUNS_PER_THREAD * ((ls_cpu *)device)->threads);
    size_t wave_rows = ls_cpu_wave_rows(op->tokens, op->top_k);
    work.tokens = ((ls_cpu *)device)->workspace;
    work.inputs = work.tokens + (size_t)LS_ROUND_UP(op->tokens, BAND_ROWS) * work.hidden;
    work.gated = work.inputs + wave_rows * work.hidden;
    member *members = (member *)(work.gated + wave_rows * work.width);
    ls_cpu_share(device, much_to_pack(op->tokens, work.hidden), op->tokens, open_token, &work);
    if (work.width == 0)
        return;

    int ends[LS_MAX_EXPERTS] = {0};
    sort_picks(op, members, ends);
    for (int expert = 0, first = 0; expert < op->experts; expert++)
        while (first < ends[expert]) {
            int tokens = LS_MIN(ends[expert] - first, BLOCK_TOKENS);
            if (work.rows + tokens > BLOCK_TOKENS)
                run_wave(device, &work);
            work.groups[work.group_count++] = (group){expert, work.rows, tokens, members + first};
            work.rows += LS_ROUND_UP(tokens, BAND_ROWS);
            first += tokens;
        }
    if (work.group_count > 0)
        run_wave(device, &work);
}
