/* Checks the command-line options of `eval`, and parses its --versus values. */
#ifndef LOCKSTEP_LAUNCH_EVAL_ARGUMENTS_H
#define LOCKSTEP_LAUNCH_EVAL_ARGUMENTS_H

#include "launch/cli/options.h"

/* Sets parsed->eval.task from its name, and checks that the other options apply to that task. */
bool check_eval(options *parsed, ls_error *error);

/* The engine settings of one of the compared variants: 0 is MODEL, and each --versus is one more.
 * Free settings->model, also after a failure. */
bool variant_settings(const options *given, int variant, ls_settings *settings, ls_error *error);

#endif
