/* Small kernels outside the model: scattered writes to tables, the memory-bandwidth probe, and
 * the clock. Each kernel states its own layout and limit. */
#include "kernels/cuda/kernel.cuh"

constexpr int THREADS = 256;
constexpr int READ_LOADS = 4, READ_BLOCKS_PER_SM = 4;

/* One thread per write. Limited by: the launch. */
static __global__ void scatter(uint32_t *words, const ls_word_write *writes, int count) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index < count)
        words[writes[index].index] = writes[index].value;
}

/* Reads all the memory, and XORs its words into `checksum` so that no load can be optimised away. A
 * grid-stride loop with 64 KiB of loads in flight on each SM. Limited by: bandwidth. */
static __global__ void read_all_memory(const uint4 *memory, size_t count, uint32_t *checksum) {
    size_t stride = (size_t)gridDim.x * THREADS;
    uint32_t sum = 0;
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += READ_LOADS * stride) {
        uint4 loaded[READ_LOADS];
#pragma unroll
        for (int j = 0; j < READ_LOADS; j++)
            loaded[j] = i + j * stride < count ? memory[i + j * stride] : uint4{};
#pragma unroll
        for (uint4 words : loaded)
            sum ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    sum = reduce_lanes(sum, WARP, [](uint32_t a, uint32_t b) { return a ^ b; });
    if (lane_index() == 0)
        atomicXor(checksum, sum);
}

/* Once the previous kernel has ended, adds the nanoseconds since `*reading` to `*total`, and stores
 * the current time in `*reading`. Limited by: the launch. */
static __global__ void read_clock(uint64_t *reading, uint64_t *total) {
    launch_dependents();
    wait_for_previous_kernel();
    if (threadIdx.x > 0)
        return;
    uint64_t now = nanoseconds();
    *total += now - *reading;
    *reading = now;
}

void ls_cuda_clock(ls_device *device, uint64_t *reading, uint64_t *total) {
    launch(ls_cuda_of(device), {1, WARP}, read_clock, reading, total);
}

/* Applies sparse updates to an array such as the page table. No kernel may overlap this one,
 * because kernels read the page table before wait_for_previous_kernel(). */
void ls_cuda_scatter(ls_device *device, uint32_t *words, const ls_word_write *writes, int count) {
    if (count > 0)
        launch_serialised(ls_cuda_of(device), {LS_CEIL_DIV(count, THREADS), THREADS}, scatter,
                          words, writes, count);
}

void ls_cuda_stream_memory(ls_device *device, const void *memory, size_t bytes,
                           uint32_t *checksum) {
    ls_cuda *cuda = ls_cuda_of(device);
    device->kernels->zero(device, checksum, sizeof *checksum);
    launch_serialised(cuda, {READ_BLOCKS_PER_SM * cuda->sm_count, THREADS}, read_all_memory,
                      (const uint4 *)memory, bytes / sizeof(uint4), checksum);
}

cudaError_t ls_cuda_compiled_architecture(int *architecture) {
    /* All kernels are compiled alike, so any of them will do. */
    cudaFuncAttributes attributes = {};
    cudaError_t status = cudaFuncGetAttributes(&attributes, (const void *)scatter);
    *architecture = attributes.ptxVersion;
    return status;
}
