/* What the program tells a person, on standard error. */
#ifndef LOCKSTEP_LAUNCH_CLI_DISPLAY_H
#define LOCKSTEP_LAUNCH_CLI_DISPLAY_H

#include <stdio.h>

#include "lockstep/lockstep.h"

void show_error(const ls_error *error);

/* The model, the device and why, and who holds which heads. */
void show_summary(const ls_settings *settings, const ls_summary *summary);

/* Two parts of that, which `plan` prints too. A rank's line is left open; the first has a heading.
 */
void print_shape(FILE *file, const char *model, const ls_summary *summary);
void print_rank(FILE *file, const ls_rank_summary *rank, int index);

/* A terminal gets a bar that is redrawn; a log gets a line now and then, and the last one. */
void show_bar(const char *label, double share, bool last, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Makes way for other output. */
void hide_bar(void);
/* A bar of bytes. */
ls_progress byte_progress(void);

#endif
