/* Makes the mistakes that the emulator promises to catch, and checks that it does.
 *
 * `memory` is a buffer on the GPU, and `staging` its pinned twin on the host. A function that takes
 * a float pointer is a kernel. launch() makes it a dependent kernel, which may start before the
 * previous one ends, and launch_serialised() does not. */
#include <cublas_v2.h>

#include "kernels/cuda/kernel.cuh"
#include "tests/emulator/checks/errors.h"

static ls_cuda *cuda;
static float *memory, *staging;

static void expect_kernel_error(const char *message, void (*kernel)(float *),
                                launch_shape shape = {1, WARP, 16}) {
    expect_error(message, [=] { launch_serialised(cuda, shape, kernel, memory); });
}

/* Fills `staging` with a value, and queues its upload. */
static void fill_buffer(float value) {
    for (size_t i = 0; i < BUFFER_BYTES / sizeof(float); i++)
        staging[i] = value;
    upload_buffer();
}

/* Runs a kernel on a buffer of ones, and returns the buffer. */
static const float *result_of(void (*kernel)(float *), int warps = 1) {
    fill_buffer(1);
    launch_serialised(cuda, {1, warps * WARP, 1024}, kernel, memory);
    CHECK(download_and_wait(), "the kernel failed");
    return staging;
}

static void idle(float *) {}

static void increment(float *values) {
    launch_dependents_and_wait();
    values[threadIdx.x]++;
}

static void fresh_memory_is_nan() {
    CHECK(download_and_wait() && isnan(staging[0]) && isnan(staging[1023]), "device memory");
    CHECK(isnan(*result_of([](float *out) { *out = *(float *)shared_memory(); })), "shared memory");
}

static void work_runs_only_when_awaited() {
    fill_buffer(1);
    staging[0] = 2;
    CHECK(download_and_wait() && staging[0] == 2, "the upload ran when it was called");
    staging[0] = 3;
    ON_GPU(download, staging, memory, sizeof(float));
    ON_GPU(signal, 0);
    CHECK(staging[0] == 3, "the download ran before the wait");
    CHECK(download_and_wait() && staging[0] == 2, "the download never ran");
}

/* An asynchronous copy's target must read as NaN until the thread has waited for its group. */
static void a_copy_completes_at_its_wait() {
    const float *seen = result_of([](float *out) {
        float4 *own = (float4 *)shared_memory() + 2 * threadIdx.x;
        own[0] = own[1] = {};
        for (int i = 0; i < 2; i++) {
            copy_async(own + i, out + 4);
            commit_copies();
        }
        out[0] = own[0].x;
        wait_for_copies<1>();
        out[1] = own[0].x, out[2] = own[1].x;
    });
    CHECK(isnan(seen[0]) && seen[1] == 1 && isnan(seen[2]), "%g %g %g", seen[0], seen[1], seen[2]);
}

/* Each thread reads what the other warp wrote. Before the block's barrier, that must still be NaN
 * for the first warp. */
static void warps_drift_apart_between_barriers() {
    auto kernel = [](float *out) {
        float *shared = (float *)shared_memory();
        shared[threadIdx.x] = 5;
        __syncwarp();
        out[threadIdx.x] = shared[threadIdx.x ^ WARP];
        __syncthreads();
        out[100] = shared[threadIdx.x ^ WARP];
    };
    const float *seen = result_of(kernel, 2);
    CHECK(isnan(seen[0]) && seen[100] == 5, "%g before the barrier, %g after", seen[0], seen[100]);
}

static void a_dependent_kernel_overtakes_until_it_waits() {
    void (*reads_too_early)(float *) = [](float *values) {
        values[100] = values[0];
        wait_for_previous_kernel();
        values[101] = values[0];
    };
    fill_buffer(1);
    launch(cuda, {1, WARP}, increment, memory);
    launch(cuda, {1, WARP}, reads_too_early, memory);
    CHECK(download_and_wait() && staging[100] == 1 && staging[101] == 2, "it read %g, then %g",
          staging[100], staging[101]);
    expect_error("never waits", [] {
        launch(cuda, {1, WARP}, increment, memory);
        launch(cuda, {1, WARP}, idle, memory);
    });
}

static void triple(float *values) {
    values[threadIdx.x] *= 3;
}

/* Each case adds 1 to a 1 on the main stream and then triples it on the side stream, which makes 6
 * in that order. A fork makes the side stream wait for the main one, and a join the reverse. */
static void streams_keep_order_only_where_they_wait() {
    auto result = [](bool forks, bool joins) {
        fill_buffer(1);
        download_and_wait();
        launch(cuda, {1, WARP}, increment, memory);
        launch_on(cuda, forks ? ls_cuda_fork_side_stream(cuda) : cuda->side_stream, false,
                  {1, WARP}, triple, memory);
        cuda->has_unjoined_transfers = joins;
        ON_GPU(join_transfers);
        float seen = download_and_wait() ? staging[0] : NAN;
        cudaStreamSynchronize(cuda->side_stream);
        return seen;
    };
    CHECK(result(true, true) == 6, "the waits did not hold");
    CHECK(result(false, true) == 4, "without a fork, the side stream kept its place");
    CHECK(result(true, false) == 2, "without a join, the side stream ran");
}

static void a_side_stream_kernel_reaches_pinned_memory_at_its_join() {
    fill_buffer(1);
    launch_on_side_stream(cuda, {1, WARP}, triple, staging);
    launch(cuda, {1, WARP}, increment, staging);
    ON_GPU(join_transfers);
    ON_GPU(signal, 0);
    ls_error error;
    CHECK(ON_GPU(wait, 0, &error) && staging[0] == 6, "later work left %g", staging[0]);
}

/* The host must not touch device memory, and kernels and copies must not use pageable memory. */
static void memory_is_out_of_bounds_to_the_other_side() {
    expect_error("SEGV", [] { memory[0] = 1; });
    expect_error("pageable", [] {
        float own[WARP] = {};
        launch(cuda, {1, WARP}, increment, +own);
    });
    expect_error("pinned", [] { ON_GPU(upload, memory, &cuda, sizeof cuda); });
    expect_error("pinned", [] { ON_GPU(upload, memory + 1, staging, BUFFER_BYTES); });
}

static void stray_accesses_fail() {
    expect_kernel_error("SEGV", [](float *out) { out[BUFFER_BYTES / sizeof(float)] = 0; });
    expect_kernel_error("misaligned", [](float *out) { *out = ((float4 *)(out + 1))->x; });
    expect_kernel_error("misaligned", [](float *in) { copy_async(shared_memory(), in + 1); });
    expect_kernel_error("overflow", [](float *) { shared_memory()[16] = 0; });
    expect_kernel_error("stray", [](float *) { load_matrices(shared_memory() + 16); });
}

static void divergent_warps_fail() {
    expect_kernel_error("different instructions",
                        [](float *) { threadIdx.x ? __syncwarp() : __syncthreads(); });
    expect_kernel_error("exited", [](float *out) { *out = threadIdx.x ? sum_lanes(1) : 0; });
}

static void launches_have_limits() {
    expect_kernel_error("no GPU runs", idle, {0, WARP});
    expect_kernel_error("no GPU runs", idle, {dim3(1, 65536), WARP});
    expect_kernel_error("no GPU runs", idle, {1, 1024 + WARP});
    expect_kernel_error("shared memory", idle, {1, WARP, (48 << 10) + 1});
    expect_error("shared memory", [] {
        launch(cuda, {1, WARP, cuda->block_shared_bytes + 1}, increment, memory);
    });
}

static void a_graph_records_and_freezes_its_arguments() {
    ls_error error;
    float *target = memory;
    fill_buffer(1);
    ON_GPU(begin_graph);
    launch(cuda, {1, WARP}, increment, target);
    target += WARP;
    ls_graph *graph = ON_GPU(end_graph, &error);
    ON_GPU(replay, graph);
    ON_GPU(replay, graph);
    CHECK(download_and_wait() && staging[0] == 3 && staging[WARP] == 1, "%g, %g", staging[0],
          staging[WARP]);
    ON_GPU(destroy_graph, graph);
}

static void capture_forbids_allocating_and_waiting() {
    static ls_error error;
    for (auto forbidden :
         {+[] { ON_GPU(allocate, 1, &error); }, +[] { ON_GPU(signal, 0); },
          +[] { ON_GPU(wait, 0, &error); }, +[] { ls_cuda_fork_side_stream(cuda); }})
        expect_error("capture forbids", [=] {
            ON_GPU(begin_graph);
            forbidden();
            ON_GPU(end_graph, &error);
        });
}

/* Multiplies two 8 x 8 matrices into the start of the buffer. */
static void multiply(int lda, int ldc) {
    float one = 1, zero = 0;
    if (cublasGemmEx(cuda->blas, CUBLAS_OP_T, CUBLAS_OP_N, 8, 8, 8, &one, memory + 256, CUDA_R_16BF,
                     lda, memory + 512, CUDA_R_16BF, 8, &zero, memory, CUDA_R_32F, ldc,
                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT))
        ls_cuda_fail(cuda, "multiply", "refused");
}

static void cublas_is_column_major_and_strict() {
    expect_error("workspace", [] { multiply(8, 8); });
    cublasSetWorkspace(cuda->blas, memory + 768, 256);
    expect_error("leading dimension", [] { multiply(8, 4); });
    expect_error("aligned", [] { multiply(9, 8); });
    expect_error("device memory", [] { multiply(8, 1024); });

    fill_buffer(0);
    ((ls_bf16 *)(staging + 256))[2 * 16 + 5] = ls_to_bf16(3); /* row 5 of column 2 */
    ((ls_bf16 *)(staging + 512))[7 * 8 + 5] = ls_to_bf16(4);
    multiply(16, 12);
    CHECK(download_and_wait() && staging[7 * 12 + 2] == 12, "c[2][7] is %g", staging[7 * 12 + 2]);
}

static void work_goes_to_the_threads_gpu_which_an_operation_sets() {
    expect_error("another GPU", [] {
        cudaSetDevice(1);
        launch_serialised(cuda, {1, WARP}, idle, memory);
    });
    cudaSetDevice(1);
    CHECK(download_and_wait(), "an operation failed after its caller had chosen another GPU");
}

int main() {
    setenv("LOCKSTEP_EMULATED_GPU", "90,2", 1);
    open_gpu(0);
    cuda = ls_cuda_of(gpu.device);
    memory = (float *)gpu.memory, staging = (float *)gpu.staging;
    CU_TestInfo tests[] = {TEST(fresh_memory_is_nan),
                           TEST(work_runs_only_when_awaited),
                           TEST(a_copy_completes_at_its_wait),
                           TEST(warps_drift_apart_between_barriers),
                           TEST(a_dependent_kernel_overtakes_until_it_waits),
                           TEST(streams_keep_order_only_where_they_wait),
                           TEST(a_side_stream_kernel_reaches_pinned_memory_at_its_join),
                           TEST(memory_is_out_of_bounds_to_the_other_side),
                           TEST(stray_accesses_fail),
                           TEST(divergent_warps_fail),
                           TEST(launches_have_limits),
                           TEST(a_graph_records_and_freezes_its_arguments),
                           TEST(capture_forbids_allocating_and_waiting),
                           TEST(cublas_is_column_major_and_strict),
                           TEST(work_goes_to_the_threads_gpu_which_an_operation_sets),
                           CU_TEST_INFO_NULL};
    int status = run_suite(gpu.device->name, tests);
    close_gpu();
    return status;
}

/* The sanitizers' reports are expected here, and naming their functions takes most of the time. */
extern "C" const char *__asan_default_options() {
    return "symbolize=0";
}
