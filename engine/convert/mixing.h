/* Which KV heads to merge, and the one head that keeps most of them. This is algebra alone, and the
 * same for keys and for values. */
#ifndef LOCKSTEP_ENGINE_CONVERT_MIXING_H
#define LOCKSTEP_ENGINE_CONVERT_MIXING_H

#include "engine/convert/dense.h"

/* A layer's keys or its values. An error e in head h costs e^T costs_h e. */
typedef struct {
    ls_dense spread; /* [heads * width][heads * width]: second moments */
    ls_dense costs;  /* [heads * width][width] */
    int pairs;       /* numbers i and pairs + i turn together */
    bool normed;     /* with a gain for each number, which stays where it is */
} ls_heads_seen;

/* All heads, so that each run of `members` is a group of similar ones. */
int *ls_group_heads(ls_pile *pile, const ls_heads_seen *keys, const ls_heads_seen *values,
                    int members);

/* [groups * width][heads * width]: makes the new heads from the old. It commutes with RoPE and with
 * a norm's gain. */
ls_dense ls_mixing(ls_pile *pile, const ls_heads_seen *seen, const int *order, int members);

#endif
