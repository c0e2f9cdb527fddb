/* Builds batches for the checks. Their slots and pages are shuffled, and their page tables hold
 * garbage wherever operands.h allows it. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_BATCH_H
#define LOCKSTEP_KERNELS_SELFTEST_BATCH_H

#include "kernels/selftest/harness.h"

enum { MAX_DECODES = 70, MAX_CHUNKS = 12, MAX_PREFIX_GROUPS = 6 };

/* The description of a batch. Each list ends at its first zero entry. */
typedef struct {
    /* For each decode span, the sequence's length including the new token, or LS_PADDING. */
    int contexts[MAX_DECODES];
    int drafts[MAX_DECODES]; /* the rows that follow that token; this list may have zeros in it */
    /* Upper limits, as in ls_batch; 0 for the least that fit. With drafts, padding comes last. */
    int draft_rows, most_drafts;
    struct {
        int position, rows;
    } chunks[MAX_CHUNKS]; /* the prefill spans */
    struct {
        int size, first_span, tokens;
    } prefix_groups[MAX_PREFIX_GROUPS]; /* each span has its own copy of the shared pages */
    int window;                         /* pages wholly before the sliding window are left out */
    int table_width;                    /* 0 for just enough */
    int first_page;                     /* the cache's pages below this one are not used */
    int cp_size;                        /* 0 for no context parallelism */
    /* Of the first span; it rises by one with each span, except that a prefix group shares one. */
    int page_offset;
} batch_shape;

/* A batch on the host. The token IDs of its rows start as zero. */
typedef struct {
    int row_count, span_count, decode_spans;
    int draft_rows, most_drafts;
    ls_row *rows;
    ls_row_span *spans;
    int window;
    ls_stripe stripe;
    int slots;
    int table_width; /* 0: all slots share one table of `pages` entries */
    int32_t *page_table;
    int pages; /* the size of a cache that holds the batch, with some pages to spare */
} host_batch;

/* Builds the batch that `shape` describes, with the page table of CP rank 0. */
host_batch make_batch(const batch_shape *shape);

/* Returns the same batch with a new page table, for another context-parallel (CP) rank. The rank's
 * live pages get distinct random places in the cache. */
host_batch batch_on_cp_rank(host_batch batch, const batch_shape *shape, int cp_rank);

/* Returns whether the row is a real token whose page is on the batch's CP rank. */
bool row_is_on_rank(const host_batch *batch, ls_row row);

/* Returns a page's entry in the page table. `page` counts from the start of the sequence, and must
 * be on the batch's CP rank. */
int32_t *page_table_entry(const host_batch *batch, int slot, int page);

/* Returns a batch that prefills the tokens in this batch's pages: those cached before it and, if
 * `with_new`, its own new tokens too. It shares the page table of `batch`. */
host_batch history_batch(const host_batch *batch, bool with_new);

/* Copies the batch's rows, spans and page table to the device. */
ls_batch uploaded_batch(const host_batch *batch);

/* Returns the smallest limits that fit the batch. Limits determine a back end's workspace size. */
ls_limits batch_limits(const host_batch *batch, int query_heads, ls_kv kv);

/* Allocates a cache filled with POISON. Its pages may have gaps between them, as if other layers'
 * blocks lay there. */
ls_kv poisoned_cache(ls_kv shape, int pages);
/* Returns the cache as the plain array of [head][page] blocks that `copy_pages` takes. */
ls_page_pool page_pool_of(ls_kv kv);
size_t kv_cache_bytes(ls_kv kv);

#endif
