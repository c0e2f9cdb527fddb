#include "engine/schedule/prefix_groups.h"

#include <stdlib.h>

/* Below this, merging a second partial result costs as much as is saved. */
enum { LEAST_SHARED_PAGES = 4 };

/* The step's own token may go into the next one. */
static int whole_pages(const ls_decoder_row *row) {
    return (row->sequence->pages.tokens - 1) / LS_PAGE_TOKENS;
}

/* The first table keeps all pages. Past the whole ones, it is -1. */
static int32_t page_at(const ls_decoder_row *row, int place) {
    return place < whole_pages(row) ? row->sequence->pages.ids[place * row->tables] : -1;
}

/* Two sequences have one page only if all their tokens up to its end are the same. */
static int count_common(const ls_decoder_row *a, const ls_decoder_row *b) {
    int common = 0, most = LS_MIN(whole_pages(a), whole_pages(b));
    for (int probe = LEAST_SHARED_PAGES; probe <= most;
         probe = (common + most + 1) / 2 + (common == most))
        if (page_at(a, probe - 1) == page_at(b, probe - 1))
            common = probe;
        else
            most = common > 0 ? probe - 1 : 0;
    return common;
}

static int compare_pages(const void *left, const void *right) {
    const ls_decoder_row *a = left, *b = right;
    int place = LS_MAX(count_common(a, b), LEAST_SHARED_PAGES - 1);
    int32_t first = page_at(a, place), second = page_at(b, place);
    return first != second ? first - second : a->sequence->slot - b->sequence->slot;
}

/* Rows are one set, or they part where they have least in common. Returns the pages saved. */
static int64_t choose_sets(ls_decoder_row *rows, int count) {
    if (count == 1)
        return 0;
    int least = INT32_MAX;
    for (int i = 1; i < count; i++)
        least = LS_MIN(least, rows[i].common_pages);
    int64_t apart = 0, together = (int64_t)(count - 1) * least;
    for (int first = 0, end = 1; end <= count; end++)
        if (end == count || rows[end].common_pages == least) {
            apart += choose_sets(rows + first, end - first);
            first = end;
        }
    for (int i = 0; together > apart && i < count; i++)
        rows[i].prefix_group = (ls_prefix_group){least * LS_PAGE_TOKENS, i, count};
    return LS_MAX(together, apart);
}

void ls_find_prefix_groups(ls_decoder_row *rows, int count, const ls_tables *tables) {
    if (count < 2 || tables->full_tables == 0)
        return;
    for (int i = 0; i < count; i++)
        rows[i].tables = tables->count;
    qsort(rows, count, sizeof *rows, compare_pages);
    for (int i = 1; i < count; i++)
        rows[i].common_pages = count_common(&rows[i - 1], &rows[i]);
    choose_sets(rows, count);
}
