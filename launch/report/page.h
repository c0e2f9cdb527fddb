/* The HTML page. It has no script, and refers to nothing outside itself. */
#ifndef LOCKSTEP_LAUNCH_REPORT_PAGE_H
#define LOCKSTEP_LAUNCH_REPORT_PAGE_H

#include "launch/report/sections.h"

/* `evaluations` are as quality.h gathers them. */
void put_page(ls_buffer *to, const cell_table *table, const json_t *evaluations,
              const section sections[SECTIONS]);

#endif
