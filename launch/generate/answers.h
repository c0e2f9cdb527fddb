/* Builds answers: the JSON lines that `generate --input` writes, one for each request. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_ANSWERS_H
#define LOCKSTEP_LAUNCH_GENERATE_ANSWERS_H

#include "launch/api/request_output.h"
#include "launch/cli/input.h"
#include "launch/cli/output.h"

/* Returns a new string with the line's number and the problem. */
json_t *line_error_json(input_line line, const ls_error *problem);
/* Returns a new {"id", "error"} object. `body` is NULL if the line could not be parsed. */
json_t *error_answer(const json_t *body, input_line line, const ls_error *problem);
/* Returns a new object with the `id` of `body` and all that the request has generated. */
json_t *success_answer(const json_t *body, const request_output *result);
/* Returns true if `failed`, the number of requests whose answer is an error, is 0. Otherwise it
 * sets the error with which the command ends. */
bool check_none_failed(size_t failed, const input *file, ls_error *error);

#endif
