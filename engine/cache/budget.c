/* Sizes a rank's KV cache. Its room is the memory that the weights, the scratch buffers and the
 * libraries leave. A page is vLLM's KV cache block. */
#include "engine/cache/budget.h"

#include "base/host.h"
#include "base/numbers.h"

size_t ls_bounded_free_bytes(size_t free_bytes, size_t total_bytes, float share) {
    if (share == 0)
        return free_bytes;
    /* CUDA does not say whose the memory in use is. This much of it may be the process's own
     * context and NCCL's buffers, which count towards the share. */
    const size_t most_own_bytes = 1 << 30;
    size_t own_bytes = LS_MIN(LS_MAX(total_bytes, free_bytes) - free_bytes, most_own_bytes);
    size_t share_bytes = (size_t)((double)total_bytes * share);
    return LS_MIN(free_bytes, LS_MAX(share_bytes, own_bytes) - own_bytes);
}

size_t ls_library_reserve_bytes(const ls_budget *budget) {
    const size_t mib = 1 << 20;
    if (!budget->on_gpu)
        return 128 * mib;
    return budget->multi_rank ? 2048 * mib : 1024 * mib;
}

static size_t overhead_bytes(const ls_budget *budget) {
    return budget->scratch_bytes + ls_library_reserve_bytes(budget);
}

size_t ls_cache_room_bytes(const ls_budget *budget) {
    size_t fixed_bytes = budget->weight_bytes + overhead_bytes(budget) +
                         (budget->on_gpu ? 0 : budget->offload_bytes);
    return LS_MAX(budget->available_bytes, fixed_bytes) - fixed_bytes;
}

/* Returns the advice to quantise, as an item of a list, or "" if no format is smaller. */
static const char *smaller_weights(const ls_budget *budget) {
    if (budget->weight_bits > 8)
        return " --weights fp8 or int4,";
    return budget->weight_bits > 4 ? " --weights int4," : "";
}

int ls_budget_pages(const ls_budget *budget, ls_error *error) {
    if (budget->weight_bytes + overhead_bytes(budget) + budget->page_bytes >
        budget->available_bytes) {
        ls_error_set(error,
                     "the model does not fit: a rank needs %s for weights and %s for scratch and "
                     "libraries, and has %s of %s memory; use more %s,%s or a smaller model",
                     ls_size(budget->weight_bytes).text, ls_size(overhead_bytes(budget)).text,
                     ls_size(budget->available_bytes).text, budget->on_gpu ? "GPU" : "host",
                     budget->on_gpu ? "GPUs" : "nodes", smaller_weights(budget));
        return 0;
    }
    size_t room_bytes = ls_cache_room_bytes(budget);
    size_t room_pages = room_bytes / budget->page_bytes;
    if (room_pages == 0) {
        ls_error_set(error, "--kv-offload %s leaves no memory for the cache itself",
                     ls_size(budget->offload_bytes).text);
        return 0;
    }
    if (budget->kv_memory_bytes > room_bytes) {
        ls_error_set(error, "--kv-memory %s does not fit: beside the model a rank has %s left",
                     ls_size(budget->kv_memory_bytes).text, ls_size(room_bytes).text);
        return 0;
    }
    if (budget->kv_memory_bytes > 0 && budget->kv_memory_bytes < budget->page_bytes) {
        ls_error_set(error, "--kv-memory %s is less than one page of the cache, which takes %s",
                     ls_size(budget->kv_memory_bytes).text, ls_size(budget->page_bytes).text);
        return 0;
    }
    size_t pages = budget->kv_memory_bytes / budget->page_bytes;
    if (budget->kv_memory_bytes == 0) { /* no --kv-memory */
        pages = budget->on_gpu ? room_pages
                               : LS_MAX(LS_CEIL_DIV(room_pages, 2), budget->max_context_pages);
        pages = LS_MIN(LS_MIN(pages, room_pages), budget->max_useful_pages);
    }
    return (int)LS_MIN(pages, LS_MAX_PAGES);
}
