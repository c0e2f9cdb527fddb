/* The part of a report that shows eval's results: a comparison table for each run, and retrieval as
 * heat maps. */
#ifndef LOCKSTEP_LAUNCH_REPORT_QUALITY_H
#define LOCKSTEP_LAUNCH_REPORT_QUALITY_H

#include "launch/report/sections.h"

/* Adds a row to `evaluations`, which has an array for each run of eval, with a row for each variant
 * that the run compared. Add the rows in the order of their files. */
void add_eval_row(json_t *evaluations, json_t *row);

/* Fills the section with a heat map for each variant of each retrieval run. */
void draw_retrieval_section(const json_t *evaluations, section *target);
/* Appends the page's "Quality" section. */
void put_comparisons(ls_buffer *out, const json_t *evaluations);

#endif
