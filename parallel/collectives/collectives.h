/* Collectives on a device's memory, in order with the device's other work. Every rank makes the
 * same calls in the same order. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_COLLECTIVES_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_COLLECTIVES_H

#include "kernels/kernels.h"

typedef struct ls_group ls_group;
typedef struct ls_collectives ls_collectives;

typedef enum { LS_SUM_FLOAT, LS_MAX_FLOAT, LS_SUM_UINT64 } ls_reduction;

/* What goes to one rank, and what comes from it. Neither is empty; the rank may be this one. */
typedef struct {
    int rank;
    const void *send;
    size_t send_bytes;
    void *receive;
    size_t receive_bytes;
} ls_sendrecv;

struct ls_collectives {
    void (*all_reduce)(ls_collectives *, void *values, size_t count, ls_reduction); /* in place */
    /* `all` is [rank][bytes] and does not overlap `own`. */
    void (*all_gather)(ls_collectives *, const void *own, void *all, size_t bytes);
    /* All at once, with the ranks named, each at most once, which name this one in turn. */
    void (*exchange)(ls_collectives *, const ls_sendrecv *swaps, int count);
    /* Returns the first error since the start, without waiting. */
    bool (*check)(ls_collectives *, ls_error *);
    /* Destroy the graphs that hold collectives first. */
    void (*close)(ls_collectives *);
    /* For the two functions below; NULL where all memory is alike. */
    void *(*allocate)(ls_collectives *, size_t bytes, ls_error *);
    void (*release)(ls_collectives *, void *memory, size_t bytes);
};

/* Collective, with one size on all ranks. Device memory in which sums of floats are fastest; each
 * must have the same place in it on all ranks. `collectives` may be NULL. */
void *ls_allocate_for_all_reduce(ls_device *device, ls_collectives *collectives, size_t bytes,
                                 ls_error *error);
/* After the graphs that use the memory, and before the collectives. Not collective. */
void ls_release_for_all_reduce(ls_device *device, ls_collectives *collectives, void *memory,
                               size_t bytes);

/* Both are collective, for groups of two or more, and fail on all ranks or on none. */
ls_collectives *ls_host_collectives_open(ls_group *group, ls_error *error);
/* `share_gpu` lets ranks use one GPU, slowly, for tests. */
ls_collectives *ls_nccl_open(ls_group *group, ls_device *device, bool share_gpu, ls_error *error);

#endif
