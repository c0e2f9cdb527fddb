/* Checks the two sigmoid gates: `sigmoid_gate`, and the one that `route` applies to the activations
 * of a shared expert. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/harness.h"

/* Logits of every size, including some whose exponential is not finite in fp32. */
static float *random_gates(size_t count) {
    float *gates = random_floats(count, 8);
    for (size_t i = 0; i < count; i += 5)
        gates[i] *= 30;
    return gates;
}

static void expect_gated(int row, int column, ls_bf16 actual, ls_bf16 value, float gate) {
    const double underflow = 1e-30;
    double expected = ls_from_bf16(value) / (1 + exp(-(double)gate));
    double error = FP32_SLACK * (1 + fabsf(gate)) * fabs(expected) + underflow;
    expect_near("values", row, column, ls_from_bf16(actual), expected,
                error_after_rounding(expected, error));
}

static void check_sigmoid_gate(int rows, int columns, int padding) {
    begin_case("sigmoid_gate: %d rows, %d columns, %d of padding", rows, columns, padding);
    set_up_workspace((ls_limits){.rows = rows});
    ls_sigmoid_gate op = {.value_stride = columns + padding,
                          .gate_stride = columns + LS_HEAD_TILE,
                          .rows = rows,
                          .columns = columns};
    size_t count = (size_t)rows * op.value_stride, gate_count = (size_t)rows * op.gate_stride;
    const ls_bf16 *values = random_bf16s(count, 4);
    const float *gates = random_gates(gate_count);
    op.values = uploaded(values, count, sizeof *values);
    op.gates = uploaded(gates, gate_count, sizeof *gates);
    RUN(sigmoid_gate, &op);
    const ls_bf16 *actual = downloaded(op.values, count, sizeof *actual);
    for (int row = 0; row < rows; row++, actual += op.value_stride, values += op.value_stride) {
        for (int i = 0; i < columns; i++)
            expect_gated(row, i, actual[i], values[i], gates[row * op.gate_stride + i]);
        expect_same_bits("padding", actual + columns, values + columns, padding * sizeof *values);
    }
    end_case();
}

void sigmoid_gate_scales_each_element(void) {
    check_sigmoid_gate(1, 16, 0);
    check_sigmoid_gate(3, 48, 16);
    check_sigmoid_gate(2, 6144, 0);
    check_sigmoid_gate(19, 1296, 16);
}

static void check_shared_expert_gate(int tokens, int experts, int columns) {
    begin_case("route with a shared expert's gate: %d tokens, %d experts, %d columns", tokens,
               experts, columns);
    set_up_workspace((ls_limits){.rows = tokens, .top_k = 1, .experts = experts});
    ls_route op = {.stride = LS_ROUND_UP(experts + 1, LS_TILE),
                   .tokens = tokens,
                   .experts = experts,
                   .top_k = 1,
                   .groups = 1,
                   .kept_groups = 1,
                   .scale = 1,
                   .output = poisoned_device_array(tokens, sizeof(ls_routed_expert)),
                   .shared_columns = columns};
    size_t count = (size_t)tokens * columns, logit_count = (size_t)tokens * op.stride;
    const ls_bf16 *values = random_bf16s(count, 4);
    const float *logits = random_gates(logit_count);
    op.logits = uploaded(logits, logit_count, sizeof *logits);
    op.shared_activations = uploaded(values, count, sizeof *values);
    RUN(route, &op);
    const ls_bf16 *actual = downloaded(op.shared_activations, count, sizeof *actual);
    for (int token = 0; token < tokens; token++, actual += columns, values += columns)
        for (int i = 0; i < columns; i++)
            expect_gated(token, i, actual[i], values[i], logits[token * op.stride + experts]);
    end_case();
}

void route_gates_a_shared_expert(void) {
    check_shared_expert_gate(11, 7, 288);
    check_shared_expert_gate(2, LS_MAX_EXPERTS, 32);
    check_shared_expert_gate(5, 32, 512);
}
