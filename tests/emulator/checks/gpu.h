/* A GPU, real or emulated according to what is linked, with one buffer on it and one in pinned
 * host memory. */
#ifndef LOCKSTEP_TESTS_EMULATOR_CHECKS_GPU_H
#define LOCKSTEP_TESTS_EMULATOR_CHECKS_GPU_H

#include "kernels/kernels.h"
#include "tests/support/suite.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { BUFFER_BYTES = 8192 };

typedef struct {
    ls_device *device;
    void *memory, *staging; /* BUFFER_BYTES each */
} test_gpu;
extern test_gpu gpu;

#define ON_GPU(operation, ...) gpu.device->kernels->operation(gpu.device, ##__VA_ARGS__)

/* Opens GPU `index` modulo the number of GPUs. Exits with the status for a skipped test if there
 * is none. */
void open_gpu(int index);
void close_gpu(void);

/* Uploads `staging` to `memory`. */
void upload_buffer(void);
/* Downloads `memory` to `staging`, and waits. Returns false if the device has had an error. */
bool download_and_wait(void);

#ifdef __cplusplus
}
#endif
#endif
