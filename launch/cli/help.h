/* --help, --version, and suggestions for a mistyped command or option. */
#ifndef LOCKSTEP_LAUNCH_CLI_HELP_H
#define LOCKSTEP_LAUNCH_CLI_HELP_H

#include "launch/cli/options.h"

void print_version(void);
/* Prints a command's options, or the list of commands if `which` is COMMANDS. */
void print_help(command which);

/* Both set an error that suggests the nearest names, and return false. `word` is the argument as it
 * was typed. A value after "=" is left out of the message, since it may be a secret. */
bool fail_unknown_command(const char *word, ls_error *error);
bool fail_unknown_option(command which, const char *word, ls_error *error);

#endif
