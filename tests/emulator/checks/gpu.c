#include "tests/emulator/checks/gpu.h"

#include <stdio.h>
#include <stdlib.h>

test_gpu gpu;

static void *or_exit(void *result, const ls_error *error) {
    if (!result) {
        fprintf(stderr, "%s\n", error->message);
        exit(EXIT_FAILURE);
    }
    return result;
}

void open_gpu(int index) {
    ls_error error;
    int count = ls_cuda_count(&error);
    if (count == 0) {
        printf("Skipped: %s\n", error.message);
        exit(EXIT_SKIPPED);
    }
    gpu.device = or_exit(ls_cuda_open(index % count, &error), &error);
    gpu.memory = or_exit(ON_GPU(allocate, BUFFER_BYTES, &error), &error);
    gpu.staging = or_exit(ON_GPU(allocate_staging, BUFFER_BYTES, &error), &error);
}

void close_gpu(void) {
    ON_GPU(release, gpu.memory, BUFFER_BYTES);
    ON_GPU(release_staging, gpu.staging, BUFFER_BYTES);
    ON_GPU(close);
}

void upload_buffer(void) {
    ON_GPU(upload, gpu.memory, gpu.staging, BUFFER_BYTES);
}

bool download_and_wait(void) {
    ls_error error;
    ON_GPU(download, gpu.staging, gpu.memory, BUFFER_BYTES);
    ON_GPU(signal, 0);
    bool done = ON_GPU(wait, 0, &error);
    if (!done)
        fprintf(stderr, "%s\n", error.message);
    return done;
}
