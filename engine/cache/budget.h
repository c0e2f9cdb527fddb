/* Decides how much of a rank's memory becomes KV cache. It is arithmetic only, with no device call.
 */
#ifndef LOCKSTEP_ENGINE_CACHE_BUDGET_H
#define LOCKSTEP_ENGINE_CACHE_BUDGET_H

#include <stddef.h>

#include "lockstep/error.h"

enum { LS_MAX_PAGES = 1 << 24 }; /* on each rank */

typedef struct {
    bool on_gpu;
    bool collectives;       /* there are several ranks, so a GPU needs room for NCCL */
    size_t available_bytes; /* this rank's share of the device */
    size_t weight_bytes, scratch_bytes, page_bytes;
    size_t offload_bytes; /* --kv-offload, which on the CPU takes from the same memory */
    size_t asked_bytes;   /* --kv-memory, or 0 for the default */
    size_t least_pages;   /* what one sequence of an explicit --max-context needs, or 0 */
    size_t useful_pages;  /* the most that a full batch at the longest context can use */
} ls_budget;

/* The memory that is left to libraries: cuBLAS, CUDA graphs and NCCL on a GPU, or MPI and the
 * tokenizer on the CPU. */
size_t ls_reserve_bytes(const ls_budget *budget);

/* The memory that the weights, scratch and reserve leave for the KV cache, which may be 0. */
size_t ls_room_bytes(const ls_budget *budget);

/* Returns the number of KV cache pages. By default the cache takes all the room on a GPU, and half
 * of it on the CPU, whose memory has other users. If nothing fits, it returns 0 and fills `error`
 * with the sizes. */
int ls_budget_pages(const ls_budget *budget, ls_error *error);

#endif
