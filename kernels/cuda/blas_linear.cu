/* A linear layer on many tokens: a large matrix product, and then a kernel for any bias, activation
 * or soft cap. bf16 weights go to cuBLAS. Quantised ones go to the first of these that takes them:
 * cuBLASLt with FP8 activations, the wgmma kernel, and cuBLAS after dequantising.
 *
 * Products are the sums before the bias and the epilogue. They are bf16 if an activation follows,
 * and otherwise fp32. With LS_GATE the matrix holds the gate rows and then the up rows, so it has
 * half as many outputs as rows.
 *
 * Layout: in the epilogue's kernels, a thread has 16 bytes of the output.
 *
 * Limited by: the tensor cores in the product, and bandwidth in the epilogue. */
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/norms.cuh"

constexpr int THREADS = 256;

/* Adds their bias, if any, to four products from `row` on. */
LS_DEVICE float4 plus_bias(const ls_linear &op, float4 y, int row) {
    float4 bias = bias_quad(op.bias, row);
    return {y.x + bias.x, y.y + bias.y, y.z + bias.z, y.w + bias.w};
}

/* Applies the bias and the soft cap, in place, to fp32 products. Block x has token x, and a thread
 * four of its outputs. */
static __global__ void bias_and_cap(ls_linear op) {
    launch_dependents_and_wait();
    int row = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (row >= op.weights.rows)
        return;
    float4 *quad = (float4 *)((float *)op.output + (size_t)blockIdx.x * op.weights.rows + row);
    *quad = soft_capped(plus_bias(op, *quad, row), op.cap);
}

/* Applies the bias and the activation to bf16 products, in fp32, and multiplies by the up
 * projection or by the factors. Block x has token x, and a thread eight of its outputs. */
template <ls_activation ACTIVATION>
static __global__ void activate(ls_linear op, const ls_bf16 *products, int outputs) {
    launch_dependents_and_wait();
    size_t token = blockIdx.x;
    int first = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (first >= outputs)
        return;
    bool gated = op.epilogue == LS_GATE;
    const ls_bf16 *token_products = products + token * op.weights.rows;
    uint4 gate = *(const uint4 *)(token_products + first);
    uint4 up = gated ? *(const uint4 *)(token_products + outputs + first) : uint4{};

    auto activate_quad = [&](int output, float4 gate_quad, float4 up_quad) {
        float4 by = gated ? plus_bias(op, up_quad, outputs + output)
                          : activation_factors(op, token, output);
        return activated(ACTIVATION, plus_bias(op, gate_quad, output), by);
    };
    uint2 low = activate_quad(first, unpack_bf16(gate.x, gate.y), unpack_bf16(up.x, up.y));
    uint2 high = activate_quad(first + 4, unpack_bf16(gate.z, gate.w), unpack_bf16(up.z, up.w));
    *(uint4 *)((ls_bf16 *)op.output + token * outputs + first) = {low.x, low.y, high.x, high.y};
}

static ls_gemm_epilogue gemm_epilogue(const ls_linear &op) {
    if (has_activation(op) || op.epilogue == LS_STORE_BF16)
        return LS_GEMM_STORE_BF16;
    return op.epilogue == LS_ADD ? LS_GEMM_ADD_FP32 : LS_GEMM_STORE_FP32;
}

/* Dequantises the matrix to bf16 for cuBLAS, as many rows at a time as fit in the scratch. */
static void multiply_dequantised(ls_cuda *cuda, const ls_product &product) {
    ls_matrix slice = {};
    slice.data = product.scratch;
    slice.columns = product.weights.columns;
    int rows = product.weights.rows;
    int slice_rows =
        ls_slice_rows(rows, LS_TILE, slice.columns * sizeof(ls_bf16), product.scratch_bytes);
    for (int first = 0; first < rows; first += slice_rows) {
        slice.rows = LS_MIN(slice_rows, rows - first);
        ls_cuda_dequantise_rows(cuda, product.weights, first, slice.rows, (ls_bf16 *)slice.data);
        ls_blas_multiply(cuda, slice, product.input, product.tokens, product.epilogue,
                         product.output + first * ls_product_bytes(product.epilogue), rows);
    }
}

static void multiply_on_hopper(ls_cuda *cuda, const ls_product &product) {
    ls_gemm gemm = {};
    gemm.weights = product.weights;
    gemm.outputs = gemm.output_stride = product.weights.rows >> (product.epilogue == LS_GEMM_GATE);
    gemm.entries = product.tokens;
    gemm.input = product.input;
    gemm.entries_per_input = 1;
    gemm.epilogue = product.epilogue;
    gemm.output = product.output;
    gemm.scratch = product.scratch;
    gemm.scratch_bytes = product.scratch_bytes;
    ls_hopper_gemm(cuda, &gemm);
}

static bool multiplies_on_hopper(const ls_cuda *cuda, ls_matrix weights) {
    return ls_is_quantised(weights) && ls_hopper_gemm_suits(cuda, weights);
}

/* Multiplies the tokens from `first_token` on, with bf16 activations. A rank's shard may have no
 * columns, and its products are then zero. */
static void multiply_bf16_activations(ls_cuda *cuda, ls_product product, int first_token) {
    ls_matrix weights = product.weights;
    size_t token_bytes = weights.rows * ls_product_bytes(product.epilogue);
    product.input += (size_t)first_token * weights.columns;
    product.output += first_token * token_bytes;
    product.tokens -= first_token;
    if (weights.columns == 0) {
        if (product.epilogue != LS_GEMM_ADD_FP32)
            cuda->base.kernels->zero(&cuda->base, product.output, product.tokens * token_bytes);
    } else if (multiplies_on_hopper(cuda, weights)) {
        multiply_on_hopper(cuda, product);
    } else if (ls_is_quantised(weights)) {
        multiply_dequantised(cuda, product);
    } else {
        ls_blas_multiply(cuda, weights, product.input, product.tokens, product.epilogue,
                         product.output, weights.rows);
    }
}

/* Applies any bias, activation or soft cap to the products. */
static void launch_epilogue(ls_cuda *cuda, const ls_linear &op, const char *products) {
    int outputs = op.weights.rows >> (op.epilogue == LS_GATE);
    if (has_activation(op)) {
        auto kernel = op.activation == LS_SILU   ? activate<LS_SILU>
                      : op.activation == LS_GELU ? activate<LS_GELU>
                                                 : activate<LS_GELU_TANH>;
        launch(cuda, {dim3(op.tokens, LS_CEIL_DIV(outputs, 8 * THREADS)), THREADS}, kernel, op,
               (const ls_bf16 *)products, outputs);
    } else if (op.bias || op.cap != 0) {
        launch(cuda, {dim3(op.tokens, LS_CEIL_DIV(outputs, 4 * THREADS)), THREADS}, bias_and_cap,
               op);
    }
}

void ls_cuda_linear_many_tokens(ls_cuda *cuda, const ls_linear *op) {
    ls_product product = {op->weights,
                          op->input,
                          op->tokens,
                          gemm_epilogue(*op),
                          (char *)op->output,
                          cuda->scratch + ls_normed_bytes(op->tokens, op->weights.columns),
                          0};
    if (has_activation(*op)) {
        product.output = product.scratch;
        product.scratch += ls_aligned_bytes((size_t)op->tokens * op->weights.rows, sizeof(ls_bf16));
    }
    product.scratch_bytes = ls_cuda_scratch_left(cuda, product.scratch);
    int done_tokens = ls_cuda_multiply_fp8_activations(cuda, &product);
    bool is_plain_swiglu = op->epilogue == LS_GATE && op->activation == LS_SILU && !op->bias;
    if (done_tokens == 0 && is_plain_swiglu && multiplies_on_hopper(cuda, op->weights)) {
        product.epilogue = LS_GEMM_GATE;
        product.output = (char *)op->output;
        return multiply_on_hopper(cuda, product);
    }
    if (done_tokens < op->tokens)
        multiply_bf16_activations(cuda, product, done_tokens);
    launch_epilogue(cuda, *op, product.output);
}
