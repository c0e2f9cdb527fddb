/* The comparison table of one run of `eval`: a line for each metric, and a column for each variant
 * (a model with its settings). The terminal and the HTML report show the same table. Throughout,
 * `rows` is an array of the variants' result rows, of which the first is the baseline's. */
#ifndef LOCKSTEP_LAUNCH_EVAL_COMPARISON_H
#define LOCKSTEP_LAUNCH_EVAL_COMPARISON_H

#include <jansson.h>
#include <stdio.h>

/* A new array with the table's lines. Each is an array of strings: the metric's name, and then a
 * cell for each variant. */
json_t *comparison_lines(const json_t *rows);
/* A new array that explains those lines. Each entry is an array of a name and its meaning. */
json_t *comparison_legend(const json_t *rows);

/* Returns the title of a row's task, as in "Retrieval, seed 0". Free the result. */
char *task_title(const json_t *row);
/* Returns a description such as "B: MODEL, 3 KV heads, int8 cache". It names the device only if
 * that differs from the baseline's. Free the result. */
char *variant_title(const json_t *row, const json_t *baseline_row);
/* 'A' for the baseline, 'B' for the first --versus, and so on. */
char variant_letter(const json_t *row);
/* A sentence on why the variant has no metrics against the baseline, or NULL. */
const char *variant_caveat(const json_t *row);

/* Prints the task, the variants, the table and its legend. */
void print_comparison(FILE *file, const json_t *rows);

#endif
