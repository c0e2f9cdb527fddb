/* Fills the table of kernels for one instruction set, and implements its memory bandwidth test.
 *
 * ISA(name) is that instruction set's copy of a function. Like the weights, the test's memory is
 * read as PLANES concurrent streams, called planes. */
#include "kernels/cpu/isa.h"

/* Memory is divided among threads in grains of one cache line for each plane. */
enum { GRAIN_BYTES = PLANES * CACHE_LINE_BYTES, PREFETCH_DISTANCE_BYTES = 1024 };

typedef struct {
    const char *memory;
    size_t grain_count;
    int shares;
    uint32_t *checksum;
} stream_job;

/* Reads one of `job->shares` equal parts of the memory, and XORs its 32-bit words into the
 * checksum. */
static void read_share_of_memory(const void *context, int share) {
    const stream_job *job = context;
    const char *at = job->memory + job->grain_count * share / job->shares * GRAIN_BYTES;
    const char *stop = job->memory + job->grain_count * (share + 1) / job->shares * GRAIN_BYTES;
    /* The share is cut into PLANES equal planes, and `at` runs through the first of them. */
    size_t plane_bytes = (stop - at) / PLANES;
    vec_u32 lane_checksums = {0};
    for (stop = at + plane_bytes; at < stop; at += CACHE_LINE_BYTES)
        for (int plane = 0; plane < PLANES; plane++) {
            const char *line = at + plane * plane_bytes;
            __builtin_prefetch(line + PREFETCH_DISTANCE_BYTES, 0, 3);
            for (size_t i = 0; i < CACHE_LINE_BYTES / sizeof lane_checksums; i++)
                lane_checksums ^= ((const vec_u32 *)line)[i];
        }
    uint32_t checksum = 0;
    for (int lane = 0; lane < LANES; lane++)
        checksum ^= lane_checksums[lane];
    __atomic_fetch_xor(job->checksum, checksum, __ATOMIC_RELAXED);
}

/* The bandwidth test: reads `memory` on all threads, and stores the XOR of its 32-bit words in
 * *checksum. */
static void stream_memory(ls_device *device, const void *memory, size_t bytes, uint32_t *checksum) {
    stream_job job = {.memory = memory,
                      .grain_count = bytes / GRAIN_BYTES,
                      /* Several for each thread, so that work stealing can balance them. */
                      .shares = 16 * ((ls_cpu *)device)->threads,
                      .checksum = checksum};
    *checksum = 0;
    ls_cpu_parallel_for(device, /* use_threads */ true, job.shares, read_share_of_memory, &job);
}

void ISA(fill)(ls_kernels *kernels) {
    kernels->upload_rows = ISA(upload_rows);
    kernels->merge = ISA(merge);
    kernels->select_top_logits = ISA(select_top_logits);
    kernels->embed = ISA(embed);
    kernels->rope_table = ISA(rope_table);
    kernels->linear = ISA(linear);
    kernels->per_head = ISA(per_head);
    kernels->add_sublayer = ISA(add_sublayer);
    kernels->copy_rows = ISA(copy_rows);
    kernels->sigmoid_gate = ISA(sigmoid_gate);
    kernels->experts = ISA(experts);
    kernels->read_keys = ISA(read_keys);
    kernels->square_heads = ISA(square_heads);
    kernels->scale_heads = ISA(scale_heads);
    kernels->rope_store = ISA(rope_store);
    kernels->attention = ISA(attention);
    kernels->gated_delta = ISA(gated_delta);
    kernels->local_max = ISA(local_max);
    kernels->histogram = ISA(histogram);
    kernels->refine_threshold = ISA(refine_threshold);
    kernels->local_argmax = ISA(local_argmax);
    kernels->global_argmax = ISA(global_argmax);
    kernels->stream_memory = stream_memory;
}
