/* Chooses which KV heads to merge, and the linear combination of each group that loses least. This
 * is pure linear algebra, and is the same for keys and for values. */
#ifndef LOCKSTEP_ENGINE_CONVERT_MIXING_H
#define LOCKSTEP_ENGINE_CONVERT_MIXING_H

#include "engine/convert/dense.h"

/* Statistics of a layer's keys, or of its values. An error vector e in head h costs e^T C e, where
 * C is the head's [width][width] block of `costs`. */
typedef struct {
    ls_dense moments; /* [heads * width][heads * width]: second moments */
    ls_dense costs;   /* [heads * width][width] */
    int rope_pairs;   /* RoPE rotates channel i with channel rope_pairs + i; 0 for values */
    bool has_qk_norm; /* a norm follows, whose gain for each channel stays as it is */
} ls_head_statistics;

/* Returns a permutation of the heads in which each run of `group_size` is a group of similar ones.
 */
int *ls_group_heads(ls_scratch *scratch, const ls_head_statistics *keys,
                    const ls_head_statistics *values, int group_size);

/* Returns the [groups * width][heads * width] matrix that makes the merged heads from the original
 * ones. `order` lists the heads, `group_size` to a group. The matrix commutes with RoPE and with a
 * norm's gain. */
ls_dense ls_mixing_matrix(ls_scratch *scratch, const ls_head_statistics *statistics,
                          const int *order, int group_size);

#endif
