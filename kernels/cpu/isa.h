/* The kernels that are compiled once for each instruction set. ISA(name) expands to a symbol such
 * as ls_avx2_name, so that all the compilations can be linked into one program. */
#ifndef LOCKSTEP_KERNELS_CPU_ISA_H
#define LOCKSTEP_KERNELS_CPU_ISA_H

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/norm_activation.h"

#define ISA_JOIN(set, name) ls_##set##_##name
#define ISA_EXPAND(set, name) ISA_JOIN(set, name)
#define ISA(name) ISA_EXPAND(ISA_NAME, name)

/* Puts this instruction set's kernels into the table. */
void ISA(fill)(ls_kernels *);

void ISA(upload_rows)(ls_device *, ls_matrix, int first_row, int rows, const void *staging);
void ISA(embed)(ls_device *, const ls_batch *, const ls_embed *);
void ISA(rope_table)(ls_device *, const ls_batch *, const ls_rope_table *);
void ISA(linear)(ls_device *, const ls_linear *);
void ISA(per_head)(ls_device *, const ls_per_head *);
void ISA(add_sublayer)(ls_device *, const ls_add_sublayer *);
void ISA(copy_rows)(ls_device *, const ls_copy_rows *);
void ISA(sigmoid_gate)(ls_device *, const ls_sigmoid_gate *);
void ISA(experts)(ls_device *, const ls_experts *);
void ISA(read_keys)(ls_device *, const ls_batch *, const ls_read_keys *);
void ISA(square_heads)(ls_device *, const ls_batch *, const ls_query_key_scaling *);
void ISA(scale_heads)(ls_device *, const ls_batch *, const ls_query_key_scaling *);
void ISA(rope_store)(ls_device *, const ls_batch *, const ls_rope_store *);
void ISA(attention)(ls_device *, const ls_batch *, const ls_attention *);
void ISA(merge)(ls_device *, const ls_merge *);
void ISA(gated_delta)(ls_device *, const ls_batch *, const ls_gated_delta *);

void ISA(local_max)(ls_device *, const ls_sampling *);
void ISA(histogram)(ls_device *, const ls_sampling *, int pass);
void ISA(refine_threshold)(ls_device *, const ls_sampling *, int pass);
void ISA(local_argmax)(ls_device *, const ls_sampling *);
void ISA(global_argmax)(ls_device *, const ls_sampling *);
void ISA(select_top_logits)(ls_device *, const ls_sampling *);

/* The context of a parallel job whose operation takes a batch. */
typedef struct {
    const ls_batch *batch;
    const void *op;
} batch_job;

/* Converts `count` floats to bf16. `count` is a multiple of LANES. */
static inline void store_all_bf16(ls_bf16 *to, const float *values, int count) {
    for (int i = 0; i < count; i += LANES)
        store_bf16(to + i, load(values + i));
}

#endif
