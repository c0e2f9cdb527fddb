/* The inside of the emulator, which stands in for the CUDA runtime, cuBLAS, NCCL and the GPU.
 *
 * A call that real CUDA would refuse prints why and returns an error. What a real GPU would get
 * wrong in silence, or hang on, prints why and aborts. */
#ifndef LOCKSTEP_TESTS_EMULATOR_EMULATOR_H
#define LOCKSTEP_TESTS_EMULATOR_EMULATOR_H

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

namespace emulator {

/* gpu.cpp */

struct gpu_model {
    int architecture; /* such as 90 */
    int sm_count;
    int sm_shared_bytes, block_shared_bytes;
};
const gpu_model &gpu();
size_t current_gpu(); /* the calling thread's; differs between hosts */

cudaError_t check_argument(const void *argument, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t *, const void *kernel, std::function<void()> thread);

cudaError_t refuse(cudaError_t status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* With EMULATED_TRACE=FOLDER, adds a line to the file there that has the rank's number. */
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* memory.cpp */

enum memory_kind { PAGEABLE, PINNED, DEVICE };
/* PAGEABLE unless one allocation holds all the bytes. */
memory_kind kind_of(const void *memory, size_t bytes);
/* Whether a word of a kernel's arguments looks like a pointer to the host's own memory. */
bool points_to_pageable(uintptr_t word);
/* Device memory is accessible only while a stream runs. Copies see to that themselves. */
void expose_device_memory(bool exposed);

/* threads.cpp */

struct grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    bool dependent;               /* may start before the kernel ahead of it ends */
    std::function<void()> thread; /* the kernel with its arguments */
};
/* What kernels have done since the last graph began. */
struct kernel_work {
    size_t copied_bytes;  /* from global to shared memory */
    size_t pair_products; /* of bf16, which widen 8-bit numbers */
};
extern kernel_work work_done;

/* Runs the first block of a dependent grid up to its wait_for_inputs(). */
void start_early(const grid &);
void run(const grid &, bool started_early);

/* streams.cpp */

/* The moment when a stream has finished so many tasks since its start. */
struct milestone {
    cudaStream_t stream;
    uint64_t tasks;
};

enum task_kind { COPY, COMPUTATION, COLLECTIVE, WAIT };
struct task {
    task_kind kind;
    std::function<void()> action; /* unless it is a kernel or a WAIT */
    std::shared_ptr<grid> kernel = nullptr;
    milestone awaited = {}; /* by a WAIT */
    bool in_window = false; /* a COLLECTIVE on symmetric memory */
};
/* Queues the task, or records it if the stream is capturing. */
cudaError_t submit(cudaStream_t, task);
bool is_capturing(cudaStream_t);
/* For a call that capture forbids: spoils the captures under way, and says if there were any. */
bool interrupts_capture(const char *call);
void finish_all_streams();

} // namespace emulator

#endif
