/* The input and output of `chat`, on a terminal or in a pipeline. */
#ifndef LOCKSTEP_LAUNCH_CHAT_TERMINAL_H
#define LOCKSTEP_LAUNCH_CHAT_TERMINAL_H

#include <stdio.h>

#include "base/span.h"

typedef struct terminal terminal;

/* If standard input is a terminal, this sets up line editing, and makes Ctrl-C an interruption
 * instead of the end of the process. Only one terminal may be open at a time. */
terminal *open_terminal(void);
void close_terminal(terminal *self);

/* Tells whether a person types the input. */
bool is_interactive(const terminal *self);

/* Replaces the contents of `message` by the next message: a line that is not blank, or the lines
 * between two """. Returns false at the end of the input. */
bool read_message(terminal *self, ls_buffer *message);
/* Tells whether Ctrl-C has been pressed since the last message was read. */
bool is_interrupted(void);

/* Prints a text that a model has written. Control characters other than the tab and the newline
 * become visible symbols, so that no escape sequence reaches a terminal. */
void print_untrusted(FILE *file, ls_span text);

#endif
