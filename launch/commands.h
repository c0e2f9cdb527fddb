/* The commands. Every rank calls the one that was asked for. Rank 0's result is the job's. */
#ifndef LOCKSTEP_LAUNCH_COMMANDS_H
#define LOCKSTEP_LAUNCH_COMMANDS_H

#include "launch/cli/options.h"

bool run_generate(ls_group *group, const options *given, ls_error *error);
bool run_serve(ls_group *group, const options *given, ls_error *error);
bool run_bench(ls_group *group, const options *given, ls_error *error);
bool run_eval(ls_group *group, const options *given, ls_error *error);
bool run_doctor(ls_group *group, const options *given, ls_error *error);

/* These need rank 0 only. */
bool run_tokenize(const options *given, ls_error *error);
bool run_plan(const options *given, ls_error *error);
bool run_report(const options *given, ls_error *error);
bool run_fetch(const options *given, ls_error *error);
bool run_convert(const options *given, ls_error *error);

#endif
