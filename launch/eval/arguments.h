/* The options of `eval`. */
#ifndef LOCKSTEP_LAUNCH_EVAL_ARGUMENTS_H
#define LOCKSTEP_LAUNCH_EVAL_ARGUMENTS_H

#include "launch/cli/options.h"

/* Sets the task from its name, and checks that the other options go with it. */
bool check_eval(options *parsed, ls_error *error);

/* Side 0 is MODEL, and each --versus is one more. Free settings->model, also after a failure. */
bool side_settings(const options *given, int side, ls_settings *settings, ls_error *error);

#endif
