/* Prints bench's rows to standard output as they are measured: as a table, JSON Lines or CSV. */
#ifndef LOCKSTEP_LAUNCH_BENCH_PRINT_H
#define LOCKSTEP_LAUNCH_BENCH_PRINT_H

#include "launch/cli/options.h"

typedef struct row_printer row_printer;

/* The options choose the form. They and the rank count also choose a table's columns. */
row_printer *create_row_printer(const options *given, int ranks);
/* The first row comes with the headings. May change `row`, which stays the caller's. */
void print_row(row_printer *self, json_t *row);
/* Prints a table's legend, and frees the printer. */
void finish_row_printer(row_printer *self);

#endif
