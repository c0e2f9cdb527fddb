/* Checks `experts` against a reference that runs each token through each of its experts. A case is
 * written {tokens, top-k, experts, experts that may be routed to, hidden size, the experts'
 * intermediate width, weights}.
 *
 * POISON is the byte that marks memory as unwritten, and reads as NaN. A bounded_value is a
 * reference value with the error that a back end may have. */
#include "kernels/selftest/experts.h"
#include "kernels/selftest/checks.h"
#include "kernels/selftest/norm.h"
#include "kernels/selftest/prenorm.h"

/* One layer, on the host and on the device. */
typedef struct {
    ls_experts host, on_device; /* the same operation, with host arrays and with device arrays */
    const int32_t *shuffled_experts; /* a permutation, with the routable experts first */
} moe_layer;

/* These tokens are all NaN, as padding rows may be. They must not affect the others. */
static bool is_nan_token(int token) {
    return token % 7 == 2;
}

/* Gives the operation a prenorm to read and one to write, if it takes any. In place, those share
 * their arrays, as they do in a model. */
static void add_prenorms(ls_experts *op, bool in_place) {
    op->prenorm = written_prenorm(op->residual, op->norm.gain, op->tokens, op->down.rows);
    op->next_prenorm = random_next_prenorm(op->tokens, op->down.rows);
    if (in_place) {
        op->next_prenorm.values = op->prenorm.values;
        op->next_prenorm.squares = op->prenorm.squares;
    }
}

static ls_limits limits_of(const experts_case *c) {
    return (ls_limits){.rows = c->tokens,
                       .matrix_columns = LS_MAX(c->hidden, c->expert_width) +
                                         weight_kind_of(c->weights).is_gathered * LS_TILE,
                       .top_k = c->top_k,
                       .experts = c->experts,
                       .expert_width = c->expert_width,
                       .hidden = c->hidden};
}

/* Begins a case, and creates its layer. `variant` cycles through the four combinations of adding to
 * the output and of working in place. It also makes the norm 0, 7 or 14 elements narrower than the
 * padded hidden size, and leaves out every tenth case's prenorms. Experts that may not be routed to
 * get NaN weights. */
static moe_layer begin_layer_case(const char *name, int variant, const experts_case *c,
                                  weight_case gate_up_weights) {
    bool adds = variant % 2, in_place = variant / 2 % 2;
    begin_case("%s: %d tokens, top-%d among %d of %d experts, hidden %d, width %d, %s%s%s", name,
               c->tokens, c->top_k, c->routable, c->experts, c->hidden, c->expert_width,
               weight_kind_of(c->weights).name, adds ? ", added" : "",
               in_place ? ", in place" : "");
    set_up_workspace(limits_of(c));
    moe_layer layer = {.shuffled_experts = random_permutation(c->experts)};
    layer.host = (ls_experts){
        .gate_up = random_matrices(2 * c->expert_width, c->hidden, gate_up_weights, c->experts),
        .down = random_matrices(c->hidden, c->expert_width, c->weights, c->experts),
        .experts = c->experts,
        .tokens = c->tokens,
        .top_k = c->top_k,
        .norm = random_norm(c->hidden - variant % 3 * 7, c->hidden),
        .adds = adds,
    };
    for (int i = c->routable; i < c->experts; i++) {
        memset(host_matrix_at(layer.host.gate_up, layer.shuffled_experts[i]).data, POISON,
               host_matrix_bytes(layer.host.gate_up));
        memset(host_matrix_at(layer.host.down, layer.shuffled_experts[i]).data, POISON,
               host_matrix_bytes(layer.host.down));
    }
    layer.on_device = layer.host;
    layer.on_device.gate_up = uploaded_matrices(layer.host.gate_up, c->experts);
    layer.on_device.down = uploaded_matrices(layer.host.down, c->experts);
    layer.on_device.norm = uploaded_norm(layer.host.norm, c->hidden);
    layer.on_device.routed = poisoned_device_array(c->tokens * c->top_k, sizeof(ls_routed_expert));
    layer.on_device.output = poisoned_device_array(c->tokens * c->hidden, sizeof(float));
    layer.on_device.residual = in_place
                                   ? layer.on_device.output
                                   : poisoned_device_array(c->tokens * c->hidden, sizeof(float));
    if (variant % 10 != 9)
        add_prenorms(&layer.on_device, in_place);
    return layer;
}

/* This limit clamps about a third of the random experts' projections. */
static const ls_gate clamped_gate = {.limit = 0.4F, .alpha = 1.702F};

static void add_biases_and_gate(moe_layer *layer, ls_gate gate) {
    ls_experts *host = &layer->host, *op = &layer->on_device;
    int gate_up_count = host->experts * host->gate_up.rows,
        down_count = host->experts * host->down.rows;
    host->gate = op->gate = gate;
    host->gate_up_bias = random_floats(gate_up_count, 1);
    host->down_bias = random_floats(down_count, 1);
    op->gate_up_bias = uploaded(host->gate_up_bias, gate_up_count, sizeof(float));
    op->down_bias = uploaded(host->down_bias, down_count, sizeof(float));
}

/* Gives the layer random tokens, each routed among the first `expert_count` experts of
 * `shuffled_experts`. `host->output` gets what the output holds before the run. */
static void randomise_tokens(moe_layer *layer, int expert_count) {
    ls_experts *host = &layer->host;
    int hidden = host->down.rows, count = host->tokens * hidden;
    float *residual = host_array(count, sizeof *residual);
    ls_routed_expert *routed = host_array(host->tokens * host->top_k, sizeof *routed);
    for (int token = 0; token < host->tokens; token++) {
        fill_norm_input(residual + token * hidden, host->norm.width);
        if (is_nan_token(token))
            memset(residual + token * hidden, POISON, hidden * sizeof *residual);
        const int32_t *picks = random_permutation(expert_count);
        for (int i = 0; i < host->top_k; i++)
            routed[token * host->top_k + i] =
                (ls_routed_expert){layer->shuffled_experts[picks[i]],
                                   is_nan_token(token) ? NAN : 1 + random_float(0.6)};
    }
    host->routed = routed;
    host->residual = residual;
    if (layer->on_device.output == layer->on_device.residual)
        host->output = residual;
    else
        host->output = host->adds ? random_floats(count, 1) : host_poison(count, sizeof(float));
}

/* Uploads the tokens, runs the operation or replays `graph` if there is one, checks the prenorm
 * that it wrote, and returns the output. */
static const float *run_layer(const moe_layer *layer, ls_graph *graph) {
    const ls_experts *host = &layer->host;
    int count = host->tokens * host->down.rows;
    copy_to_device((void *)layer->on_device.routed, host->routed, host->tokens * host->top_k,
                   sizeof(ls_routed_expert));
    copy_to_device((void *)layer->on_device.residual, host->residual, count, sizeof(float));
    copy_to_device(layer->on_device.output, host->output, count, sizeof(float));
    const ls_experts *op = &layer->on_device;
    if (op->prenorm.values)
        RUN(write_prenorm,
            &(ls_write_prenorm){op->residual, op->tokens, op->down.rows, op->prenorm});
    if (graph)
        RUN(replay, graph);
    else
        RUN(experts, op);
    const float *output = downloaded(op->output, count, sizeof(float));
    check_prenorm(op->next_prenorm, output, op->tokens, op->down.rows);
    return output;
}

/* Returns one output of an expert's projection. `biases` are all the experts', or NULL. */
static bounded_value reference_projection(ls_matrix first, const float *biases, int expert, int row,
                                          const bounded_value *x) {
    bounded_value y = reference_row_dot(host_matrix_at(first, expert), row, x);
    return biases ? add_to_sum(y, biases[expert * first.rows + row], first.columns) : y;
}

/* A clamp makes no error larger, and g * sigmoid(alpha * g) is silu(alpha * g) / alpha. */
static bounded_value reference_gate(ls_gate gate, bounded_value y, bounded_value up) {
    if (gate.limit == 0)
        return reference_activation(gate.activation, y, up);
    double alpha = gate.alpha, clamped_up = fmax(fmin(up.value, gate.limit), -gate.limit);
    return reference_activation(
        LS_SILU, (bounded_value){alpha * fmin(y.value, gate.limit), alpha * y.error},
        (bounded_value){(clamped_up + 1) / alpha, (up.error + FP32_SLACK) / alpha});
}

/* Adds one expert's reference output for the input `x` to `sums`. Different experts' weights are
 * unrelated, so their errors are independent and add in quadrature. */
static void add_reference_expert_output(bounded_value *sums, const ls_experts *host,
                                        ls_routed_expert routed, const bounded_value *x) {
    ls_matrix gate_up = host->gate_up, down = host->down;
    bounded_value *gated = host_array(down.columns, sizeof *gated);
    for (int i = 0; i < down.columns; i++)
        gated[i] = reference_gate(
            host->gate, reference_projection(gate_up, host->gate_up_bias, routed.expert, i, x),
            reference_projection(gate_up, host->gate_up_bias, routed.expert, down.columns + i, x));
    for (int i = 0; i < down.rows; i++) {
        bounded_value y = reference_projection(down, host->down_bias, routed.expert, i, gated);
        sums[i].value += routed.weight * y.value;
        sums[i].error = hypot(sums[i].error, routed.weight * y.error);
    }
}

/* Compares the device's output with the reference, for every token that is not NaN. `host->output`
 * is what the output held before the run. */
static void check_output(const ls_experts *host, const float *actual) {
    int hidden = host->down.rows;
    for (int token = 0; token < host->tokens; token++) {
        if (is_nan_token(token))
            continue;
        const bounded_value *x =
            reference_normed_input(host->residual + token * hidden, hidden, host->norm);
        bounded_value *sums = host_array(hidden, sizeof *sums);
        for (int i = 0; i < host->top_k; i++)
            add_reference_expert_output(sums, host, host->routed[token * host->top_k + i], x);
        for (int i = 0; i < hidden; i++) {
            bounded_value expected =
                add_to_sum(sums[i], host->adds ? host->output[token * hidden + i] : 0,
                           host->top_k * host->down.columns);
            expect_near("output", token, i, actual[token * hidden + i], expected.value,
                        expected.error);
        }
    }
}

/* Runs the layer on random tokens, checks its output and ends the case. */
static void check_layer(moe_layer layer, int routable) {
    randomise_tokens(&layer, routable);
    check_output(&layer.host, run_layer(&layer, /* graph */ NULL));
    end_case();
}

void check_experts(const experts_case *cases, int count) {
    for (int i = 0; i < count; i++)
        check_layer(begin_layer_case("experts", i, &cases[i], cases[i].weights), cases[i].routable);
}

/* Varies the load, that is, how many tokens each expert gets: from none to hundreds. */
void experts_at_every_load(void) {
    static const experts_case cases[] = {
        /* Tokens, top-k, experts, routable experts, hidden size, expert width, weights. */
        {1, 1, 1, 1, 32, 32, BF16},     {1, 2, 4, 2, 1056, 32, BF16},
        {1, 8, 12, 9, 64, 96, BF16},    {2, 2, 3, 3, 32, 544, BF16},
        {3, 16, 20, 17, 32, 32, BF16},  {8, 1, 3, 1, 96, 64, BF16},
        {9, 2, 8, 2, 64, 32, BF16},     {17, 3, 8, 7, 160, 64, BF16},
        {33, 1, 2, 1, 32, 96, BF16},    {16, 4, 384, 300, 32, 32, BF16},
        {65, 2, 5, 2, 64, 32, BF16},    {200, 1, 4, 1, 32, 64, BF16},
        {200, 3, 40, 37, 32, 32, BF16}, {131, 2, 6, 5, 64, 32, BF16},
        {550, 1, 2, 1, 32, 32, BF16},   {1, 1, 2, 1, 32, 4128, BF16},
        {4, 2, 64, 3, 96, 32, BF16},    {20, 1, 1, 1, 352, 32, BF16},
    };
    check_experts(cases, LS_COUNT(cases));

    /* A rank's slice of the experts' width may be empty. */
    static const experts_case empty[] = {{1, 2, 4, 4, 64, 0, BF16},
                                         {9, 2, 4, 4, 64, 0, FP8_128},
                                         {70, 2, 4, 4, 96, 0, BF16},
                                         {2, 1, 3, 3, 32, 0, BF16}};
    check_experts(empty, LS_COUNT(empty));
}

void experts_with_quantised_weights(void) {
    static const experts_case cases[] = {
        /* Tokens, top-k, experts, routable experts, hidden size, expert width, weights. */
        /* One token, or so few that they need no sort. */
        {1, 2, 4, 3, 416, 160, FP8_BLOCKS},
        {1, 6, 9, 8, 96, 64, FP8_32},
        {1, 3, 3, 3, 800, 96, INT4_128},
        {1, 2, 3, 3, 96, 64, INT4_GATHERED},
        {1, 2, 3, 3, 288, 32, INT4_32},
        {2, 2, 32, 3, 160, 32, MXFP4},
        /* A few entries for each expert. */
        {2, 3, 5, 4, 160, 32, MXFP4},
        {4, 2, 3, 2, 160, 96, FP8_64},
        {9, 1, 2, 1, 64, 160, FP8_ROWS},
        {11, 2, 4, 3, 544, 32, INT4_32},
        {20, 3, 16, 14, 64, 32, FP8_128},
        /* A dozen or two. */
        {21, 2, 2, 2, 160, 32, INT4_128},
        {35, 1, 2, 1, 32, 160, FP8_BLOCKS},
        /* Many. */
        {40, 2, 3, 3, 64, 32, INT4_GATHERED},
        {70, 1, 2, 1, 160, 32, FP8_BLOCKS},
        {70, 1, 2, 2, 288, 32, INT4_64},
        {70, 1, 2, 2, 64, 32, FP8_32},
        {90, 1, 2, 1, 64, 64, MXFP4},
        {200, 2, 7, 6, 32, 64, INT4_128},
    };
    check_experts(cases, LS_COUNT(cases));

    /* A rank whose slice cuts a group gathers only the down projections' inputs. */
    static const experts_case cut[] = {{1, 2, 4, 3, 96, 32, INT4_GATHERED},
                                       {12, 2, 4, 3, 96, 32, INT4_GATHERED}};
    for (int i = 0; i < LS_COUNT(cut); i++)
        check_layer(begin_layer_case("experts with a cut group", 2 + i, &cut[i], INT4_64),
                    cut[i].routable);
}

/* Each of a GPU's kernels for the experts gets the clamped gate and then GELU. */
void experts_with_biases_and_other_gates(void) {
    static const experts_case cases[] = {
        /* Tokens, top-k, experts, routable experts, hidden size, expert width, weights. */
        {1, 3, 5, 4, 96, 160, MXFP4},
        {1, 2, 3, 3, 64, 32, BF16},
        {7, 2, 4, 3, 64, 96, MXFP4},
        {21, 2, 2, 2, 32, 64, BF16},
        {90, 1, 3, 2, 32, 160, MXFP4},
        {50, 2, 2, 2, 64, 32, BF16},
        /* A rank whose slice of the width is empty may still have the down biases. */
        {5, 2, 4, 4, 64, 0, BF16},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        moe_layer layer =
            begin_layer_case(i % 2 ? "biased GELU experts" : "biased, clamped experts", i,
                             &cases[i], cases[i].weights);
        add_biases_and_gate(&layer, i % 2 ? (ls_gate){.activation = LS_GELU_TANH} : clamped_gate);
        check_layer(layer, cases[i].routable);
    }
}

/* On a GPU, a layer whose results outgrow the workspace runs in slices of its outputs, and if need
 * be in passes over its tokens. A workspace for one token brings that about at a small size. */
void experts_run_in_slices_of_a_small_workspace(void) {
    static const experts_case c = {50, 8, 8, 8, 544, 32, INT4_128};
    if (!device->kernels->check_products)
        return;
    moe_layer layer = begin_layer_case("experts in slices", 3, &c, c.weights);
    add_biases_and_gate(&layer, clamped_gate);
    set_up_workspace((ls_limits){.rows = 1});
    check_layer(layer, c.routable);
}

/* One graph must serve both tokens that all go to the same few experts and tokens that spread over
 * many. The order of the sum is fixed, so a second run must give the same bits. */
void experts_graph_replays_with_new_routing(void) {
    /* Tokens, top-k, experts, routable experts, hidden size, expert width, weights. */
    static const experts_case cases[] = {{1, 3, 9, 8, 64, 32, FP8_64},
                                         {24, 3, 16, 15, 32, 32, BF16}};
    for (const experts_case *c = cases; c < cases + LS_COUNT(cases); c++) {
        /* Variant 0 overwrites a separate output, and variant 3 adds to the residual in place. */
        moe_layer layer = begin_layer_case("replayed experts", 3 * (int)(c - cases), c, c->weights);
        ls_graph *graph = NULL;
        if (begin_recording()) {
            RUN(experts, &layer.on_device);
            graph = end_recording();
        }
        for (int round = 0; round < 2; round++) {
            randomise_tokens(&layer, round ? c->routable : c->top_k);
            const float *first = run_layer(&layer, graph),
                        *second = run_layer(&layer, /* graph */ NULL);
            check_output(&layer.host, first);
            for (int i = 0; i < c->tokens * c->hidden; i++)
                if (!is_nan_token(i / c->hidden))
                    expect_near("second run", i / c->hidden, i % c->hidden, second[i], first[i], 0);
        }
        if (graph)
            RUN(destroy_graph, graph);
        end_case();
    }
}

/* Uploads the part's outputs of `count` biases that each have `outputs`. NULL stays NULL. */
static const float *uploaded_biases(const float *biases, int count, int outputs,
                                    product_part part) {
    if (!biases)
        return NULL;
    part.first_token = 0;
    part.tokens = count;
    return uploaded(outputs_of_part(biases, outputs, sizeof *biases, part), count * part.outputs,
                    sizeof *biases);
}

/* Returns one half of the layer's operation on the part's tokens, as yet without its matrices. */
static ls_experts half_of(const moe_layer *layer, ls_experts_stage stage, product_part part) {
    const ls_experts *host = &layer->host;
    return (ls_experts){.stage = stage,
                        .gate = host->gate,
                        .experts = host->experts,
                        .tokens = part.tokens,
                        .top_k = host->top_k,
                        .routed = uploaded(host->routed + part.first_token * host->top_k,
                                           part.tokens * host->top_k, sizeof *host->routed)};
}

/* Returns the gated activations of a part of the layer. */
static const ls_bf16 *run_gate_up(const moe_layer *layer, product_part part) {
    const ls_experts *host = &layer->host;
    int hidden = host->gate_up.columns, count = part.tokens * host->top_k * part.outputs;
    ls_experts op = half_of(layer, LS_EXPERTS_GATE_UP, part);
    op.gate_up = uploaded_matrices(rows_of_part(host->gate_up, op.experts, part, true), op.experts);
    op.gate_up_bias = uploaded_biases(host->gate_up_bias, 2 * op.experts, host->down.columns, part);
    op.norm = layer->on_device.norm;
    op.residual =
        uploaded(host->residual + part.first_token * hidden, part.tokens * hidden, sizeof(float));
    op.gated = poisoned_device_array(count, sizeof *op.gated);
    RUN(experts, &op);
    return downloaded(op.gated, count, sizeof *op.gated);
}

/* Returns the output of a part of the layer. `gated` is the whole layer's. */
static const float *run_down(const moe_layer *layer, product_part part, const ls_bf16 *gated) {
    const ls_experts *host = &layer->host;
    int token_elements = host->top_k * host->down.columns, count = part.tokens * part.outputs;
    ls_experts op = half_of(layer, LS_EXPERTS_DOWN, part);
    op.down = uploaded_matrices(rows_of_part(host->down, op.experts, part, false), op.experts);
    op.down_bias = uploaded_biases(host->down_bias, op.experts, host->down.rows, part);
    op.gated = uploaded(gated + part.first_token * token_elements, part.tokens * token_elements,
                        sizeof *gated);
    op.output = poisoned_device_array(count, sizeof(float));
    RUN(experts, &op);
    return downloaded(op.output, count, sizeof(float));
}

/* The parts have none of the NaN tokens, whose results are unspecified. */
void deterministic_experts_ignore_other_tokens_and_rows(void) {
    /* Tokens, top-k, experts, routable experts, hidden size, expert width, weights. */
    static const experts_case cases[] = {{70, 3, 4, 3, 64, 64, BF16},
                                         {20, 2, 4, 4, 288, 64, FP8_ROWS},
                                         {20, 3, 5, 4, 64, 160, INT4_64},
                                         {20, 2, 3, 3, 64, 64, INT4_GATHERED}};
    static const product_part parts[] = {
        {19, 1, 0, 64}, {4, 2, 32, 32}, {10, 6, 0, 32}, {0, 2, 0, 0}};
    for (const experts_case *c = cases; c < cases + LS_COUNT(cases); c++) {
        moe_layer layer = begin_layer_case("deterministic experts", 0, c, c->weights);
        if ((c - cases) % 2 == 0)
            add_biases_and_gate(&layer, clamped_gate);
        ls_limits limits = limits_of(c);
        limits.deterministic = true;
        set_up_workspace(limits);
        randomise_tokens(&layer, c->routable);
        const ls_bf16 *gated =
            run_gate_up(&layer, (product_part){0, c->tokens, 0, c->expert_width});
        const float *output = run_down(&layer, (product_part){0, c->tokens, 0, c->hidden}, gated);
        check_output(&layer.host, output);
        for (int i = 0; i < LS_COUNT(parts); i++) {
            product_part part = parts[i], pairs = part; /* of a token and an expert */
            pairs.first_token *= c->top_k;
            pairs.tokens *= c->top_k;
            expect_same_bits("a part's gated activations", run_gate_up(&layer, part),
                             outputs_of_part(gated, c->expert_width, sizeof *gated, pairs),
                             sizeof *gated * pairs.tokens * part.outputs);
            expect_same_bits("a part's outputs", run_down(&layer, part, gated),
                             outputs_of_part(output, c->hidden, sizeof *output, part),
                             sizeof *output * part.tokens * part.outputs);
        }
        end_case();
    }
}
