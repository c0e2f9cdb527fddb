#include "kernels/cpu/set.h"

enum { LINE_BYTES = 64, SWEEP_GRAIN_BYTES = PLANES * LINE_BYTES, SWEEP_AHEAD_BYTES = 1024 };

typedef struct {
    const char *memory;
    size_t grains;
    int shares;
    uint32_t *checksum;
} sweep_job;

static void sweep_share(const void *context, int share) {
    const sweep_job *job = context;
    const char *at = job->memory + job->grains * share / job->shares * SWEEP_GRAIN_BYTES;
    const char *stop = job->memory + job->grains * (share + 1) / job->shares * SWEEP_GRAIN_BYTES;
    size_t plane_bytes = (stop - at) / PLANES;
    words sums = {0};
    for (stop = at + plane_bytes; at < stop; at += LINE_BYTES)
        for (int plane = 0; plane < PLANES; plane++) {
            const char *line = at + plane * plane_bytes;
            __builtin_prefetch(line + SWEEP_AHEAD_BYTES, 0, 3);
            for (size_t i = 0; i < LINE_BYTES / sizeof sums; i++)
                sums ^= ((const words *)line)[i];
        }
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum ^= sums[lane];
    __atomic_fetch_xor(job->checksum, sum, __ATOMIC_RELAXED);
}

static void stream_memory(ls_device *device, const void *memory, size_t bytes, uint32_t *checksum) {
    sweep_job job = {memory, bytes / SWEEP_GRAIN_BYTES, 16 * ((ls_cpu *)device)->threads, checksum};
    *checksum = 0;
    ls_cpu_share(device, true, job.shares, sweep_share, &job);
}

void SET(fill)(ls_kernels *kernels) {
    kernels->upload_rows = SET(upload_rows);
    kernels->merge = SET(merge);
    kernels->select_top_logits = SET(select_top_logits);
    kernels->embed = SET(embed);
    kernels->rotate = SET(rotate);
    kernels->linear = SET(linear);
    kernels->per_head = SET(per_head);
    kernels->add_sublayer = SET(add_sublayer);
    kernels->experts = SET(experts);
    kernels->read_keys = SET(read_keys);
    kernels->rope_store = SET(rope_store);
    kernels->attention = SET(attention);
    kernels->local_max = SET(local_max);
    kernels->histogram = SET(histogram);
    kernels->refine_threshold = SET(refine_threshold);
    kernels->local_argmax = SET(local_argmax);
    kernels->global_argmax = SET(global_argmax);
    kernels->stream_memory = stream_memory;
}
