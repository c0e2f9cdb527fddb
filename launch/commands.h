/* The entry points of the commands. If one fails on any rank, main prints the error once. */
#ifndef LOCKSTEP_LAUNCH_COMMANDS_H
#define LOCKSTEP_LAUNCH_COMMANDS_H

#include "launch/cli/options.h"

/* These run on every rank. */
bool run_generate(ls_group *group, const options *given, ls_error *error);
bool run_serve(ls_group *group, const options *given, ls_error *error);
bool run_chat(ls_group *group, const options *given, ls_error *error);
bool run_bench(ls_group *group, const options *given, ls_error *error);
bool run_eval(ls_group *group, const options *given, ls_error *error);
bool run_doctor(ls_group *group, const options *given, ls_error *error);

/* These run on rank 0 only. */
bool run_tokenize(const options *given, ls_error *error);
bool run_plan(const options *given, ls_error *error);
bool run_report(const options *given, ls_error *error);
bool run_fetch(const options *given, ls_error *error);
bool run_convert(const options *given, ls_error *error);

#endif
