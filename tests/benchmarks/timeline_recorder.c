/* Records when each CUDA kernel of a program ran, also inside CUDA graphs. The driver loads this
 * library through CUDA_INJECTION64_PATH. It writes a line for each kernel to the file that
 * TIMELINE_FILE names, and timeline.py reads that. */
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>

enum { BUFFER_BYTES = 16 << 20 };

static FILE *output;

static void provide_buffer(uint8_t **buffer, size_t *bytes, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0; /* as many as fit */
}

static void write_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t bytes,
                         size_t used_bytes) {
    (void)context;
    (void)stream;
    (void)bytes;
    CUpti_Activity *record = NULL;
    while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
        /* CUDA 12's form of the record. CUDA 13's begins with the same members. */
        const CUpti_ActivityKernel9 *kernel = (const void *)record;
        fprintf(output, "%llu\t%llu\t%u\t%u\t%dx%d\t%d\t%d\t%d\t%s\n",
                (unsigned long long)kernel->start, (unsigned long long)kernel->end, kernel->graphId,
                kernel->correlationId, kernel->gridX, kernel->gridY, kernel->blockX,
                kernel->dynamicSharedMemory, kernel->registersPerThread, kernel->name);
    }
    free(buffer);
}

static void flush_records(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fflush(output);
}

/* The driver calls this by name. Returns 1 on success. */
int InitializeInjection(void) {
    const char *path = getenv("TIMELINE_FILE");
    output = path ? fopen(path, "w") : NULL;
    return output &&
           cuptiActivityRegisterCallbacks(provide_buffer, write_buffer) == CUPTI_SUCCESS &&
           cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS &&
           atexit(flush_records) == 0;
}
