/* Groups decoding sequences by the KV cache pages that they begin with, so that cascade attention
 * reads a shared prefix once for its whole group. A row stands for one decoding sequence. Of a
 * sequence's page tables only the first is compared, which belongs to full-attention layers. */
#include "engine/schedule/prefix_groups.h"

#include <stdlib.h>

/* With a shorter prefix, merging a second partial attention result costs as much as is saved. */
enum { MIN_SHARED_PAGES = 4 };

/* Counts the sequence's pages that are filled without this step's own token. Only those can be
 * shared. */
static int filled_pages(const ls_decode_row *row) {
    return (row->sequence->pages.computed_tokens - 1) / LS_PAGE_TOKENS;
}

/* Returns the id of the sequence's page number `page_index`, or -1 past its filled pages. `ids` is
 * [page index][page table], and the first table is the one that is read. */
static int32_t page_id_at(const ls_decode_row *row, int page_index) {
    return page_index < filled_pages(row) ? row->sequence->pages.ids[page_index * row->table_count]
                                          : -1;
}

/* Counts the leading pages that two sequences share, or returns 0 if they are too few. A binary
 * search will do, because sequences share a page only if all tokens up to its end are the same. */
static int count_common_pages(const ls_decode_row *a, const ls_decode_row *b) {
    int low = MIN_SHARED_PAGES, high = LS_MIN(filled_pages(a), filled_pages(b));
    if (high < low || page_id_at(a, low - 1) != page_id_at(b, low - 1))
        return 0;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (page_id_at(a, middle - 1) == page_id_at(b, middle - 1))
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* Orders rows by the id of the first page in which they differ, like words in a dictionary, and
 * then by batch slot. Pages before number MIN_SHARED_PAGES - 1 are ignored, since a shorter prefix
 * forms no group. */
static int compare_pages(const void *left, const void *right) {
    const ls_decode_row *a = left, *b = right;
    int first_differing = LS_MAX(count_common_pages(a, b), MIN_SHARED_PAGES - 1);
    int32_t page_a = page_id_at(a, first_differing), page_b = page_id_at(b, first_differing);
    return page_a != page_b ? page_a - page_b : a->sequence->slot - b->sequence->slot;
}

/* Sets the prefix groups of sorted rows, and returns the page reads that they save. It either makes
 * all rows one group, on the prefix that they all share, or splits them where neighbours have the
 * fewest pages in common and groups each part, whichever saves more. */
static int64_t choose_groups(ls_decode_row *rows, int count) {
    if (count == 1)
        return 0;
    int pages_shared_by_all = INT32_MAX;
    for (int i = 1; i < count; i++)
        pages_shared_by_all = LS_MIN(pages_shared_by_all, rows[i].pages_shared_with_previous);
    int64_t saved_together = (int64_t)(count - 1) * pages_shared_by_all;
    int64_t saved_apart = 0;
    for (int first = 0, end = 1; end <= count; end++)
        if (end == count || rows[end].pages_shared_with_previous == pages_shared_by_all) {
            saved_apart += choose_groups(rows + first, end - first);
            first = end;
        }
    if (saved_together <= saved_apart)
        return saved_apart;
    for (int i = 0; i < count; i++)
        rows[i].prefix_group = (ls_prefix_group){.tokens = pages_shared_by_all * LS_PAGE_TOKENS,
                                                 .index = i, /* the row's place in the group */
                                                 .size = count};
    return saved_together;
}

void ls_find_prefix_groups(ls_decode_row *rows, int count, const ls_tables *tables) {
    if (count < 2 || tables->full_attention_tables == 0)
        return;
    for (int i = 0; i < count; i++)
        rows[i].table_count = tables->count;
    qsort(rows, count, sizeof *rows, compare_pages);
    for (int i = 1; i < count; i++)
        rows[i].pages_shared_with_previous = count_common_pages(&rows[i - 1], &rows[i]);
    choose_groups(rows, count);
}
