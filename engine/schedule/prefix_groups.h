/* Groups the decoding sequences that begin with the same pages, for cascade attention, which reads
 * a shared prefix once for its whole group. The search takes time logarithmic in the context. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_PREFIX_GROUPS_H
#define LOCKSTEP_ENGINE_SCHEDULE_PREFIX_GROUPS_H

#include "engine/schedule/scheduler.h"

/* The caller sets `sequence` and zeroes the rest. */
typedef struct {
    ls_sequence *sequence;
    ls_prefix_group prefix_group;   /* the result; it stays zero for a row that is in no group */
    int table_count;                /* kept in each row because qsort passes no context */
    int pages_shared_with_previous; /* once the rows are sorted */
} ls_decode_row;

/* Sorts the rows so that sequences that share pages are adjacent, and sets each row's prefix group.
 * Groups cannot nest, so where prefixes do, it chooses the groups that save the most reading. A
 * model with only sliding-window layers gets no groups. */
void ls_find_prefix_groups(ls_decode_row *rows, int count, const ls_tables *tables);

#endif
