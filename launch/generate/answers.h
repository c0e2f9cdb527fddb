/* Writing answer lines. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_ANSWERS_H
#define LOCKSTEP_LAUNCH_GENERATE_ANSWERS_H

#include "launch/api/outcome.h"
#include "launch/cli/input.h"
#include "launch/cli/output.h"

/* {"id", "error"} for a line whose body may be NULL. */
json_t *error_answer(const json_t *body, input_line line, const ls_error *problem);
json_t *whole_answer(const json_t *body, const outcome *result);
/* False, with a message for the end of the job, if any line got an error. */
bool all_answered(size_t failed, const input *file, ls_error *error);

#endif
