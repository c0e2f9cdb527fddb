/* Finding the decoding sequences that begin with the same pages, so that attention reads those once
 * for all of them. The cost grows with the logarithm of the contexts. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_PREFIX_GROUPS_H
#define LOCKSTEP_ENGINE_SCHEDULE_PREFIX_GROUPS_H

#include "engine/schedule/scheduler.h"

typedef struct {
    ls_sequence *sequence;
    int tables;
    int common_pages; /* with the one before it */
    ls_prefix_group prefix_group;
} ls_decoder_row;

/* Puts sequences that share pages next to one another, and gives each its set. Sets do not nest,
 * so where prefixes do, it picks those that save the most reading. */
void ls_find_prefix_groups(ls_decoder_row *rows, int count, const ls_tables *tables);

#endif
