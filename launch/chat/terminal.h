/* Reads the messages of `chat`, from a terminal or from a pipe. */
#ifndef LOCKSTEP_LAUNCH_CHAT_TERMINAL_H
#define LOCKSTEP_LAUNCH_CHAT_TERMINAL_H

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

#endif
