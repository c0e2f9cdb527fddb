/* The one GEMM that Lockstep asks of cuBLAS. It is column-major like the real one, and stricter
 * about its arguments. */
#include <stdlib.h>

#include "tests/emulator/cublas.h"
#include "tests/emulator/vectors.h"

using namespace emulator;

struct cublasContext {
    cudaStream_t stream;
    void *workspace;
    cublasMath_t math_mode;
};

/* c[m x n] = alpha * transpose(a[k x m]) * b[k x n] + beta * c */
struct gemm_operands {
    int m, n, k;
    float alpha, beta;
    const ls_bf16 *a, *b;
    void *c;
    bool c_is_bf16; /* or else fp32 */
    size_t lda, ldb, ldc;
};

constexpr int TILE_SIDE = 4, VECTOR_ELEMENTS = 16;

/* Computes the TILE_SIDE x TILE_SIDE outputs from (row, column) on. It takes VECTOR_ELEMENTS bf16
 * at a time as 8 words of two, and then the rest of k one by one. */
HOT_LOOP static void multiply_tile(const gemm_operands &p, int row, int column) {
    floats8 sums[TILE_SIDE][TILE_SIDE] = {};
    const ls_bf16 *a[TILE_SIDE], *b[TILE_SIDE];
    for (int i = 0; i < TILE_SIDE; i++) {
        a[i] = p.a + LS_MIN(row + i, p.m - 1) * p.lda;
        b[i] = p.b + LS_MIN(column + i, p.n - 1) * p.ldb;
    }
    int vectorised_k = p.k / VECTOR_ELEMENTS * VECTOR_ELEMENTS;
    for (int k = 0; k < vectorised_k; k += VECTOR_ELEMENTS) {
#pragma GCC unroll 16
        for (int i = 0; i < TILE_SIDE * TILE_SIDE; i++) {
            words8 left = *(const words8 *)(a[i / TILE_SIDE] + k);
            words8 right = *(const words8 *)(b[i % TILE_SIDE] + k);
            sums[i / TILE_SIDE][i % TILE_SIDE] +=
                LOW_HALVES(left) * LOW_HALVES(right) + HIGH_HALVES(left) * HIGH_HALVES(right);
        }
    }
    for (int i = 0; i < TILE_SIDE && row + i < p.m; i++) {
        for (int j = 0; j < TILE_SIDE && column + j < p.n; j++) {
            float sum = 0;
            for (int part = 0; part < 8; part++)
                sum += sums[i][j][part];
            for (int k = vectorised_k; k < p.k; k++)
                sum += ls_from_bf16(a[i][k]) * ls_from_bf16(b[j][k]);
            update_output(p.c, p.c_is_bf16, (column + j) * p.ldc + row + i, p.alpha * sum, p.beta);
        }
    }
}

static void multiply(const gemm_operands &p) {
    for (int row = 0; row < p.m; row += TILE_SIDE)
        for (int column = 0; column < p.n; column += TILE_SIDE)
            multiply_tile(p, row, column);
    /* Fault injection: the GPU with this device number gets its products wrong. */
    const char *faulty = getenv("EMULATED_WRONG_PRODUCTS_ON");
    int ordinal = 0;
    cudaGetDevice(&ordinal);
    if (faulty && strtol(faulty, nullptr, 10) == ordinal)
        for (int column = 0; column < p.n; column++)
            update_output(p.c, p.c_is_bf16, column * p.ldc, 1, 1);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int lda, const void *b,
                            cudaDataType b_type, int ldb, const void *beta, void *c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute_type,
                            cublasGemmAlgo_t) {
    bool c_is_bf16 = c_type == CUDA_R_16BF;
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != CUDA_R_16BF ||
        b_type != CUDA_R_16BF || (c_type != CUDA_R_32F && !c_is_bf16) ||
        compute_type != CUBLAS_COMPUTE_32F)
        return refuse_argument("only transposed bf16 times bf16, in fp32, is emulated");
    if (c_is_bf16 && !(handle->math_mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))
        return refuse_argument("in this math mode it may round partial sums to bf16");
    for (const char *error :
         {matrix_error(a, k, m, lda, sizeof(ls_bf16)), matrix_error(b, k, n, ldb, sizeof(ls_bf16)),
          matrix_error(c, m, n, ldc, c_is_bf16 ? sizeof(ls_bf16) : sizeof(float))})
        if (error)
            return refuse_argument(error);
    if (!handle->workspace)
        return refuse_argument("without a workspace it would allocate one");
    gemm_operands p = {m,
                       n,
                       k,
                       *(const float *)alpha,
                       *(const float *)beta,
                       (const ls_bf16 *)a,
                       (const ls_bf16 *)b,
                       c,
                       c_is_bf16,
                       (size_t)lda,
                       (size_t)ldb,
                       (size_t)ldc};
    return submit(handle->stream, {COMPUTATION, [=] { multiply(p); }})
               ? CUBLAS_STATUS_EXECUTION_FAILED
               : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    *handle = new cublasContext();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

/* Like real cuBLAS, this drops the workspace. */
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    handle->workspace = nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    handle->math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes) {
    if ((uintptr_t)workspace % 256 || memory_kind_of(workspace, bytes) != DEVICE)
        return refuse_argument("the workspace is not aligned device memory");
    handle->workspace = workspace;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetProperty(libraryPropertyType part, int *value) {
    *value = part == MAJOR_VERSION   ? CUBLAS_VER_MAJOR
             : part == MINOR_VERSION ? CUBLAS_VER_MINOR
                                     : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t) {
    return cudaGetErrorString(cudaErrorInvalidValue);
}
