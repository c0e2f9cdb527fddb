/* Writes the report's HTML page, which has no script and needs no other file. */
#ifndef LOCKSTEP_LAUNCH_REPORT_PAGE_H
#define LOCKSTEP_LAUNCH_REPORT_PAGE_H

#include "launch/report/sections.h"

/* `table` holds bench's results, and `evaluations` eval's, as add_eval_row groups them. */
void put_page(ls_buffer *out, const experiment_table *table, const json_t *evaluations,
              const section sections[SECTIONS]);

#endif
