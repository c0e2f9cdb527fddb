/* Batches for the checks, with shuffled slots and pages, and garbage wherever a page table may. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_BATCH_H
#define LOCKSTEP_KERNELS_SELFTEST_BATCH_H

#include "kernels/selftest/rig.h"

enum { MAX_DECODES = 70, MAX_CHUNKS = 12, MAX_SETS = 6 };

/* Each list ends at its first zero. */
typedef struct {
    int contexts[MAX_DECODES]; /* tokens of a decoding sequence with its new one, or LS_PADDING */
    struct {
        int position, rows;
    } chunks[MAX_CHUNKS];
    struct {
        int size, first_span, tokens;
    } sets[MAX_SETS]; /* see ls_prefix_group; each member has its own copy of the shared pages */
    int window;       /* pages wholly before it are gone */
    int table_width;  /* 0: just enough */
    int first_page;   /* the pool's lower pages are not used */
    int cp_size;      /* of the team; 0: a rank alone */
    int page_offset;  /* of the first span; each later one has the next, or its set's */
} batch_shape;

/* A batch on the host. Its tokens are zero. */
typedef struct {
    int row_count, span_count, decode_spans;
    ls_row *rows;
    ls_row_span *spans;
    int window;
    ls_stripe stripe;
    int slots;
    int table_width; /* 0: all slots share one table of `pages` entries */
    int32_t *page_table;
    int pages; /* of a pool that holds it, with some to spare */
} host_batch;

/* As member 0 has it. */
host_batch make_batch(const batch_shape *shape);

/* The same rows, with the pages of another member. */
host_batch batch_of_member(host_batch batch, const batch_shape *shape, int cp_rank);

/* Whether the row is a token in one of the member's pages. */
bool stores_row(const host_batch *batch, ls_row row);

/* `page` is one of the member's, and counts from the start of the sequence. */
int32_t *table_entry(const host_batch *batch, int slot, int page);

/* The prefill of the tokens that the batch's pages hold, with or without the batch's new ones. */
host_batch history_of(const host_batch *batch, bool with_new);

ls_batch uploaded_batch(const host_batch *batch);

/* Limits that just hold the batch. */
ls_limits batch_limits(const host_batch *batch, int query_heads, ls_kv kv);

/* The cache's blocks may be wider than its own, as if other layers had the rest of each. */
ls_kv poisoned_cache(ls_kv shape, int pages);
ls_page_pool pool_of(ls_kv kv);
size_t pool_bytes(ls_kv kv);

#endif
