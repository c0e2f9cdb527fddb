/* Decides how much of a rank's memory becomes KV cache. It is arithmetic only, with no device call.
 */
#ifndef LOCKSTEP_ENGINE_CACHE_BUDGET_H
#define LOCKSTEP_ENGINE_CACHE_BUDGET_H

#include <stddef.h>

#include "lockstep/error.h"

enum { LS_MAX_PAGES = 1 << 24 }; /* on each rank */

typedef struct {
    bool on_gpu;
    bool multi_rank;        /* there are several ranks, so a GPU needs room for NCCL */
    size_t available_bytes; /* this rank's share of the device */
    size_t weight_bytes, scratch_bytes, page_bytes;
    int weight_bits;          /* of most weights, which tells whether --weights could shrink them */
    size_t offload_bytes;     /* --kv-offload, which on the CPU takes from the same memory */
    size_t kv_memory_bytes;   /* --kv-memory, or 0 for the default */
    size_t max_context_pages; /* what one sequence of an explicit --max-context needs, or 0 */
    size_t max_useful_pages;  /* the most that a full batch at the longest context can use */
} ls_budget;

/* Returns how much of a device's free memory the engine may take, if it is to stay within `share`
 * of the total. A share of 0 sets no bound. */
size_t ls_bounded_free_bytes(size_t free_bytes, size_t total_bytes, float share);

/* Returns the memory that is left to libraries: cuBLAS, CUDA graphs and NCCL on a GPU, or MPI and
 * the tokenizer on the CPU. */
size_t ls_library_reserve_bytes(const ls_budget *budget);

/* Returns the memory that the weights, scratch and libraries leave for the KV cache, which may be
 * 0. On the CPU, --kv-offload is subtracted too. */
size_t ls_cache_room_bytes(const ls_budget *budget);

/* Returns the number of KV cache pages. By default the cache takes all the room on a GPU, and half
 * of it on the CPU, whose memory has other users. If nothing fits, it returns 0 and fills `error`
 * with the sizes. */
int ls_budget_pages(const ls_budget *budget, ls_error *error);

#endif
