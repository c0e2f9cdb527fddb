/* Tables for the terminal: aligned columns, and a legend that explains them. */
#ifndef LOCKSTEP_LAUNCH_CLI_TABLE_H
#define LOCKSTEP_LAUNCH_CLI_TABLE_H

#include <stdbool.h>
#include <stdio.h>

typedef struct {
    const char *heading; /* a newline in it makes two lines */
    const char *meaning; /* for the legend; NULL if the heading says it all */
    bool right_aligned;
    bool hidden_if_empty; /* left out if no row has text in it */
    int min_width;        /* for a table that is printed before all its rows are known */
} table_column;

typedef struct table table;

/* Copies the array, but not its strings. Every printed line starts with `indent` spaces. */
table *table_create(const table_column *columns, int column_count, int indent);
void table_destroy(table *self);

/* Fills the next cell, from left to right. The last column's cell ends the row. An empty cell is
 * printed as "-". */
void table_add(table *self, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The same for a number, with `unit` after it. NaN leaves the cell empty. */
void table_add_number(table *self, double value, int decimals, const char *unit);
/* Ends a row early, with a text that runs across its remaining columns. */
void table_end_row(table *self, const char *text);
/* Puts a * in the indent of the row that is about to be filled. */
void table_star_row(table *self);

/* Prints the rows that were completed since the last call. The first call prints the headings too,
 * and fixes the columns' widths. */
void table_print(table *self, FILE *file);
/* After table_print: a line for each visible column that has a meaning. */
void table_print_legend(const table *self, FILE *file);

#endif
