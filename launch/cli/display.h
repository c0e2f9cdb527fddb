/* What the program tells the user on standard error: errors, the start-up summary and progress. */
#ifndef LOCKSTEP_LAUNCH_CLI_DISPLAY_H
#define LOCKSTEP_LAUNCH_CLI_DISPLAY_H

#include "base/span.h"
#include "launch/cli/table.h"
#include "lockstep/lockstep.h"

/* Tells whether standard input or standard error is connected to a terminal. Under mpirun a rank's
 * are pipes, so this also looks at mpirun's own. */
bool ends_at_terminal(int descriptor);

/* Prints a text that a model or its files may have written. Control characters other than the tab
 * and the newline become visible symbols, so that no escape sequence reaches a terminal. */
void print_untrusted(FILE *file, ls_span text);

void show_error(const ls_error *error);

/* Prints the model, the device and why it was chosen, each rank's shard, and the cache's size. */
void show_summary(const ls_settings *settings, const ls_summary *summary);

/* The parts of the summary that `plan` prints too: the model's shape, and the table of ranks. The
 * caller chooses that table's last column. */
void print_shape(FILE *file, const char *model, const ls_summary *summary);
table *create_rank_table(table_column last_column);
void add_rank_row(table *ranks, int index, const ls_rank_summary *rank, const char *last_cell);

/* Shows a progress bar with `share` (0 to 1) done. On a terminal it is redrawn in place; a log file
 * gets a line every few seconds, and the `is_last` one. */
void show_bar(const char *label, double share, bool is_last, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Erases the bar, so that other output can be printed. */
void hide_bar(void);
/* A progress callback that shows downloads and loading as a bar, and prints notices. */
ls_progress byte_progress(void);

#endif
