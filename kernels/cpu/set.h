/* The kernels of one instruction set. SET(name) gives each compilation its own symbols. */
#ifndef LOCKSTEP_KERNELS_CPU_SET_H
#define LOCKSTEP_KERNELS_CPU_SET_H

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/formulas.h"

#define SET_JOIN(set, name) ls_##set##_##name
#define SET_EXPAND(set, name) SET_JOIN(set, name)
#define SET(name) SET_EXPAND(SET_NAME, name)

void SET(fill)(ls_kernels *);

void SET(upload_rows)(ls_device *, ls_matrix, int first_row, int rows, const void *staging);
void SET(embed)(ls_device *, const ls_batch *, const ls_embed *);
void SET(rotate)(ls_device *, const ls_batch *, const ls_rotate *);
void SET(linear)(ls_device *, const ls_linear *);
void SET(per_head)(ls_device *, const ls_per_head *);
void SET(add_sublayer)(ls_device *, const ls_add_sublayer *);
void SET(experts)(ls_device *, const ls_experts *);
void SET(read_keys)(ls_device *, const ls_batch *, const ls_read_keys *);
void SET(rope_store)(ls_device *, const ls_batch *, const ls_rope_store *);
void SET(attention)(ls_device *, const ls_batch *, const ls_attention *);
void SET(merge)(ls_device *, const ls_merge *);

void SET(local_max)(ls_device *, const ls_sampling *);
void SET(histogram)(ls_device *, const ls_sampling *, int pass);
void SET(refine_threshold)(ls_device *, const ls_sampling *, int pass);
void SET(local_argmax)(ls_device *, const ls_sampling *);
void SET(global_argmax)(ls_device *, const ls_sampling *);
void SET(select_top_logits)(ls_device *, const ls_sampling *);

/* The context of a job whose operation takes a batch. */
typedef struct {
    const ls_batch *batch;
    const void *op;
} batch_job;

static inline void store_all_bf16(ls_bf16 *to, const float *values, int count) {
    for (int i = 0; i < count; i += LANES)
        store_bf16(to + i, load(values + i));
}

#endif
