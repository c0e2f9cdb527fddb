/* The rows of one task as a table, with a column for each side. The terminal and the report's page
 * show the same one. */
#ifndef LOCKSTEP_LAUNCH_EVAL_TABLE_H
#define LOCKSTEP_LAUNCH_EVAL_TABLE_H

#include <jansson.h>
#include <stdio.h>

/* A new array of lines, each an array of strings: a name, and then a cell for each side. */
json_t *comparison_of(const json_t *rows);

/* What the sides were asked, and what one of them is. Free the results. */
char *name_task(const json_t *row);
char *name_side(const json_t *row, const json_t *first);
char letter_of_side(const json_t *row);
/* A sentence on why it lacks figures that other sides have, or NULL. */
const char *caveat_of_side(const json_t *row);

void print_comparison(FILE *file, const json_t *rows);

#endif
