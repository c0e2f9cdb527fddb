/* The operations on plain words of memory. */
#include "kernels/cuda/kernel.cuh"

constexpr int THREADS = 256;
constexpr int SWEEP_LOADS = 4, SWEEP_BLOCKS_PER_SM = 4;

/* A thread for each write. Limit: the launch. */
static __global__ void scatter(uint32_t *words, const ls_write *writes, int count) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index < count)
        words[writes[index].index] = writes[index].value;
}

/* The grid strides over the memory with 64 KiB of loads in flight on each SM. Limit: bandwidth. */
static __global__ void sweep(const uint4 *memory, size_t count, uint32_t *checksum) {
    size_t stride = (size_t)gridDim.x * THREADS;
    uint32_t sum = 0;
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += SWEEP_LOADS * stride) {
        uint4 loaded[SWEEP_LOADS];
#pragma unroll
        for (int j = 0; j < SWEEP_LOADS; j++)
            loaded[j] = i + j * stride < count ? memory[i + j * stride] : uint4{};
#pragma unroll
        for (uint4 words : loaded)
            sum ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    sum = reduce_lanes(sum, WARP, [](uint32_t a, uint32_t b) { return a ^ b; });
    if (lane_index() == 0)
        atomicXor(checksum, sum);
}

static __global__ void read_clock(uint64_t *reading, uint64_t *total) {
    admit_next_kernel();
    wait_for_inputs();
    if (threadIdx.x > 0)
        return;
    uint64_t now = nanoseconds();
    *total += now - *reading;
    *reading = now;
}

void ls_cuda_clock(ls_device *device, uint64_t *reading, uint64_t *total) {
    launch(ls_cuda_of(device), {1, WARP}, read_clock, reading, total);
}

/* Alone, because it writes the page table, which later kernels read ahead of their inputs. */
void ls_cuda_scatter(ls_device *device, uint32_t *words, const ls_write *writes, int count) {
    if (count > 0)
        launch_alone(ls_cuda_of(device), {LS_CEIL_DIV(count, THREADS), THREADS}, scatter, words,
                     writes, count);
}

void ls_cuda_stream_memory(ls_device *device, const void *memory, size_t bytes,
                           uint32_t *checksum) {
    ls_cuda *cuda = ls_cuda_of(device);
    device->kernels->zero(device, checksum, sizeof *checksum);
    launch_alone(cuda, {SWEEP_BLOCKS_PER_SM * cuda->sm_count, THREADS}, sweep,
                 (const uint4 *)memory, bytes / sizeof(uint4), checksum);
}

cudaError_t ls_cuda_compiled_architecture(int *architecture) {
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, (const void *)scatter);
    *architecture = attributes.ptxVersion;
    return status;
}
