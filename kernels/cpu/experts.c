/* The `experts` operation: a grouped GEMM. The tokens routed to an expert form a group, which is
 * multiplied by that expert's weights as in `linear`.
 *
 * Groups are processed in waves of up to BLOCK_TOKENS rows, so the workspace does not grow with the
 * number of experts. A decode step usually takes one wave. A wave is four parallel jobs: pack
 * the tokens, compute the gated activation, pack that, and project down. In the last job each
 * thread owns a range of the outputs and adds the experts to it in index order, so the sum's order
 * is fixed. Each half of the operation (ls_experts_stage) runs two of those jobs.
 *
 * Activations are packed into panels of PANEL_ROWS tokens, and a strip is the weights of
 * STRIP_WIDTH consecutive outputs (multiply.h). Each strip prefetches the start of the next one,
 * even in another expert, so a thread's reads never pause. ISA(name) is the copy of a function for
 * the instruction set being compiled. */
#include "kernels/cpu/matrix.h"

enum { MAX_WAVE_GROUPS = BLOCK_TOKENS / PANEL_ROWS, RANGES_PER_THREAD = 4 };

/* A token that is routed to some expert, with its routing weight. */
typedef struct {
    int32_t pair; /* token * top_k + the expert's place among the token's: an index into `routed` */
    float weight;
} routed_token;

_Static_assert(sizeof(routed_token) == sizeof(ls_routed_expert),
               "the workspace is sized in ls_routed_experts");

/* Some or all of one expert's tokens. */
typedef struct {
    int expert;
    int first_row; /* among the wave's rows; a multiple of PANEL_ROWS */
    int tokens;
    const routed_token *routed_tokens;
} expert_group;

/* The groups that are processed together, and their buffers. */
typedef struct {
    const ls_experts *op;
    bool has_gate_up, has_down; /* whether the operation's stage includes each projection */
    bool deterministic;
    int hidden, expert_width; /* the width of `gate_up`'s input, and of the gated activations */
    int gate_runs;            /* runs of strips into which an expert's gate is divided */
    int down_ranges;          /* ranges into which the down projection's outputs are divided */
    float *normed_tokens;     /* [token][hidden]: all the operation's tokens, normalised */
    float *gated;             /* [row][expert_width]: the wave's gated activations */
    char *panels;             /* the wave's rows, packed first for `gate_up` and later for `down` */
    int rows, group_count;
    expert_group groups[MAX_WAVE_GROUPS];
} expert_wave;

/* Adds the down biases of a token's experts, times their routing weights, to its output. */
static void add_down_biases(const ls_experts *op, size_t token) {
    float *output = op->output + token * op->down.rows;
    for (int k = 0; k < op->top_k; k++) {
        ls_routed_expert routed = op->routed[token * op->top_k + k];
        const float *bias = op->down_bias + (size_t)routed.expert * op->down.rows;
        for (int i = 0; i < op->down.rows; i += LANES)
            store(output + i, multiply_add(splat(routed.weight), load(bias + i), load(output + i)));
    }
}

/* Normalises a token of the residual stream, and starts its output with any biases. This is done
 * for all tokens before any expert runs, because the output may be the residual. */
static void prepare_token(const void *context, int token) {
    const expert_wave *wave = context;
    const ls_experts *op = wave->op;
    if (wave->has_gate_up) {
        size_t first = (size_t)token * wave->hidden;
        norm_input x = prepare_norm(op->norm, op->residual + first);
        for (int i = 0; i < wave->hidden; i += LANES)
            store(wave->normed_tokens + first + i, load_normed(&x, i));
    }
    if (wave->has_down && !op->adds)
        memset(op->output + (size_t)token * op->down.rows, 0, op->down.rows * sizeof(float));
    if (wave->has_down && op->down_bias)
        add_down_biases(op, token);
}

/* Returns the group's rows of the wave's panels, as they are packed for `matrices`. */
static token_block group_panels(const expert_wave *wave, const expert_group *group,
                                ls_matrix matrices) {
    size_t row_bytes = (size_t)ls_after_gather(matrices).columns * MAX_PACKED_BYTES;
    return (token_block){wave->panels + group->first_row * row_bytes, group->tokens,
                         wave->deterministic};
}

/* Packs a group's normalised tokens for its expert's gate and up projections. */
static void pack_group_inputs(const void *context, int index) {
    const expert_wave *wave = context;
    const expert_group *group = &wave->groups[index];
    ls_matrix matrix = ls_stacked(wave->op->gate_up, group->expert);
    for (int i = 0; i < group->tokens; i++) {
        size_t token = group->routed_tokens[i].pair / wave->op->top_k;
        token_input input = {.values = wave->normed_tokens + token * wave->hidden};
        ISA(pack_token)(group_panels(wave, group, matrix), i, &matrix, &input);
    }
}

/* Packs a group's gated activations for its expert's down projection. */
static void pack_group_gated(const void *context, int index) {
    const expert_wave *wave = context;
    const expert_group *group = &wave->groups[index];
    ls_matrix matrix = ls_stacked(wave->op->down, group->expert);
    for (int i = 0; i < group->tokens; i++) {
        size_t row = group->first_row + i, pair = group->routed_tokens[i].pair;
        token_input input = {.values = wave->gated + row * wave->expert_width};
        if (!wave->has_gate_up)
            input.bf16 = wave->op->gated + pair * wave->expert_width;
        ISA(pack_token)(group_panels(wave, group, matrix), i, &matrix, &input);
    }
}

/* Returns the strip at `first_row` of the group's expert. `matrices` is expert 0's matrix, which
 * the other experts' follow in memory. */
static weight_strip expert_strip(ls_matrix matrices, const expert_group *group, int first_row) {
    return strip_at_row(ls_stacked(matrices, group->expert), first_row);
}

/* Computes one run of the gated activations for one group. `index` counts [group][run]. */
static void compute_gated_run(const void *context, int index) {
    const expert_wave *wave = context;
    const int width = wave->expert_width, runs = wave->gate_runs;
    const expert_group *group = &wave->groups[index / runs];
    const expert_group *next_group = &wave->groups[(index + 1) / runs % wave->group_count];
    ls_matrix matrix = ls_stacked(wave->op->gate_up, group->expert);
    row_run run = run_at(width, index % runs, runs);
    weight_strip next_gate = expert_strip(wave->op->gate_up, next_group, run.end % width);

    _Alignas(64) strip_sums gates[BLOCK_TOKENS], ups[BLOCK_TOKENS];
    token_block block = group_panels(wave, group, matrix);
    const ls_gate gate = wave->op->gate;
    const float *bias = wave->op->gate_up_bias;
    if (bias)
        bias += (size_t)group->expert * matrix.rows;
    ISA(multiply_gate_and_up)(&matrix, run, &next_gate, bias, block, gates, ups);
    for (int output = run.first, sum = 0; output < run.end; output += STRIP_WIDTH)
        for (int token = 0; token < group->tokens; token++, sum++) {
            size_t row = group->first_row + token, pair = group->routed_tokens[token].pair;
            for (int i = 0; i < STRIP_WIDTH; i += LANES) {
                vec_f32 gated = apply_gate(gate, load(gates[sum] + i), load(ups[sum] + i));
                if (wave->has_down)
                    store(wave->gated + row * width + output + i, gated);
                else
                    store_bf16(wave->op->gated + pair * width + output + i, gated);
            }
        }
}

/* Multiplies a group by one strip of its down projection, and adds the results, times the routing
 * weights, to the tokens' outputs. The strip `next` is prefetched. */
static void add_down_strip(const expert_wave *wave, const expert_group *group, int first_output,
                           const weight_strip *weights, const weight_strip *next) {
    _Alignas(64) strip_sums sums[BLOCK_TOKENS];
    token_block block = group_panels(wave, group, wave->op->down);
    ISA(multiply_strip)(weights, next, /* bias */ NULL, block, sums);
    for (int token = 0; token < group->tokens; token++) {
        routed_token routed = group->routed_tokens[token];
        size_t output_row = routed.pair / wave->op->top_k;
        float *to = wave->op->output + output_row * wave->op->down.rows + first_output;
        for (int i = 0; i < STRIP_WIDTH; i += LANES)
            store(to + i, multiply_add(splat(routed.weight), load(sums[token] + i), load(to + i)));
    }
}

/* Runs the down projection of all the wave's groups for one range of the outputs. A thread takes a
 * range of strips rather than one, because a narrow expert's strips are short, and reading several
 * in a row gets more bandwidth. */
static void project_down_range(const void *context, int range) {
    const expert_wave *wave = context;
    ls_matrix matrices = wave->op->down;
    row_run run = run_at(matrices.rows, range, wave->down_ranges);
    const int first = run.first, end = run.end;
    for (const expert_group *group = wave->groups; group < wave->groups + wave->group_count;
         group++) {
        weight_strip weights = expert_strip(matrices, group, first);
        /* The strip to prefetch after this group's last: the next group's first, or after the last
         * group, the start of the next range. */
        weight_strip after_group = group + 1 < wave->groups + wave->group_count
                                       ? expert_strip(matrices, group + 1, first)
                                       : expert_strip(matrices, wave->groups, end);
        for (int output = first; output < end; output += STRIP_WIDTH) {
            weight_strip next = output + STRIP_WIDTH < end
                                    ? expert_strip(matrices, group, output + STRIP_WIDTH)
                                    : after_group;
            add_down_strip(wave, group, output, &weights, &next);
            weights = next;
        }
    }
}

static void compute_gated(ls_device *device, expert_wave *wave) {
    int most_tokens = 1, ranges = RANGES_PER_THREAD * ((ls_cpu *)device)->threads;
    for (int i = 0; i < wave->group_count; i++)
        most_tokens = LS_MAX(most_tokens, wave->groups[i].tokens);
    wave->gate_runs =
        ISA(gate_run_count)(wave->op->gate_up, most_tokens, LS_CEIL_DIV(ranges, wave->group_count));
    ls_cpu_parallel_for(device, /* use_threads */ true, wave->group_count * wave->gate_runs,
                        compute_gated_run, wave);
}

/* Runs the groups collected so far, and empties the wave. */
static void run_wave(ls_device *device, expert_wave *wave) {
    bool use_threads = is_worth_threading(wave->op->tokens * wave->op->top_k,
                                          LS_MAX(wave->hidden, wave->expert_width));
    if (wave->has_gate_up) {
        ls_cpu_parallel_for(device, use_threads, wave->group_count, pack_group_inputs, wave);
        compute_gated(device, wave);
    }
    if (wave->has_down) {
        ls_cpu_parallel_for(device, use_threads, wave->group_count, pack_group_gated, wave);
        ls_cpu_parallel_for(device, /* use_threads */ true, wave->down_ranges, project_down_range,
                            wave);
    }
    wave->rows = 0;
    wave->group_count = 0;
}

/* Sorts the (token, expert) pairs by expert into `routed_tokens`, with a counting sort. `ends` must
 * be zeroed; on return, ends[expert] is the index just past that expert's tokens. */
static void sort_by_expert(const ls_experts *op, routed_token *routed_tokens, int *ends) {
    int pairs = op->tokens * op->top_k;
    for (int i = 0; i < pairs; i++)
        ends[op->routed[i].expert]++;
    /* Turn the counts into starting indices, which the last loop advances to the ends. */
    for (int expert = 0, first = 0; expert < op->experts; expert++) {
        int count = ends[expert];
        ends[expert] = first;
        first += count;
    }
    for (int i = 0; i < pairs; i++) {
        int place = ends[op->routed[i].expert]++;
        routed_tokens[place] = (routed_token){.pair = i, .weight = op->routed[i].weight};
    }
}

/* Lays out the buffers in the workspace, sorts the tokens by expert, and runs a wave whenever the
 * next group would not fit in it. This rank's slice of the experts may have a width of 0. */
void ISA(experts)(ls_device *device, const ls_experts *op) {
    expert_wave wave = {.op = op,
                        .has_gate_up = op->stage != LS_EXPERTS_DOWN,
                        .has_down = op->stage != LS_EXPERTS_GATE_UP,
                        .deterministic = device->deterministic};
    if (wave.has_down && op->down.rows == 0)
        return;
    wave.hidden = wave.has_gate_up ? op->gate_up.columns : 0;
    wave.expert_width = wave.has_gate_up ? op->gate_up.rows / 2 : op->down.columns;
    wave.down_ranges =
        LS_MIN(op->down.rows / STRIP_WIDTH, RANGES_PER_THREAD * ((ls_cpu *)device)->threads);
    size_t wave_rows = ls_cpu_wave_rows(op->tokens, op->top_k);
    wave.normed_tokens = ((ls_cpu *)device)->workspace;
    wave.gated = wave.normed_tokens + (size_t)op->tokens * wave.hidden;
    wave.panels = (char *)(wave.gated + wave_rows * wave.expert_width);
    int packed_columns = LS_MAX(wave.has_gate_up ? ls_after_gather(op->gate_up).columns : 0,
                                wave.has_down ? ls_after_gather(op->down).columns : 0);
    routed_token *routed_tokens =
        (routed_token *)(wave.panels + wave_rows * packed_columns * MAX_PACKED_BYTES);
    ls_cpu_parallel_for(device, is_worth_threading(op->tokens, wave.hidden), op->tokens,
                        prepare_token, &wave);
    if (wave.expert_width == 0)
        return;

    int ends[LS_MAX_EXPERTS] = {0};
    sort_by_expert(op, routed_tokens, ends);
    for (int expert = 0, first = 0; expert < op->experts; expert++)
        while (first < ends[expert]) {
            int tokens = LS_MIN(ends[expert] - first, BLOCK_TOKENS);
            if (wave.rows + tokens > BLOCK_TOKENS)
                run_wave(device, &wave);
            wave.groups[wave.group_count++] =
                (expert_group){.expert = expert,
                               .first_row = wave.rows,
                               .tokens = tokens,
                               .routed_tokens = routed_tokens + first};
            wave.rows += LS_ROUND_UP(tokens, PANEL_ROWS);
            first += tokens;
        }
    if (wave.group_count > 0)
        run_wave(device, &wave);
}
