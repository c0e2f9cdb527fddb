/* Prints bench's rows to standard output as they are measured: as a table, JSON Lines or CSV. */
#ifndef LOCKSTEP_LAUNCH_BENCH_PRINT_H
#define LOCKSTEP_LAUNCH_BENCH_PRINT_H

#include "launch/cli/options.h"

typedef struct row_printer row_printer;

/* Creates a printer for JSON (--json), CSV (--csv) or else a table. A table has only the columns
 * that these options and this rank count give values for. */
row_printer *create_row_printer(const options *given, const ls_summary *summary);
/* Prints one result row, after the headings if it is the first. May change `row`, which the caller
 * still owns. */
void print_row(row_printer *self, json_t *row);
/* Prints a table's legend, and frees the printer. */
void finish_row_printer(row_printer *self);

#endif
