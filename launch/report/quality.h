/* Eval's rows in a report: the table of each comparison, and retrieval as heat maps. */
#ifndef LOCKSTEP_LAUNCH_REPORT_QUALITY_H
#define LOCKSTEP_LAUNCH_REPORT_QUALITY_H

#include "launch/report/sections.h"

/* `evaluations` is an array with an array for each run of eval, of its sides' rows. Give the rows
 * in the order of their files. */
void add_side(json_t *evaluations, json_t *row);

void draw_retrieval(const json_t *evaluations, section *to);
void put_comparisons(ls_buffer *to, const json_t *evaluations);

#endif
