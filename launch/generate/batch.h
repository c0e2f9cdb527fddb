/* Runs a file of requests with continuous batching, and writes the answers in the file's order. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_BATCH_H
#define LOCKSTEP_LAUNCH_GENERATE_BATCH_H

#include "launch/generate/answer_file.h"
#include "launch/generate/line_request.h"

/* Answers the lines that `output` has no answers for yet. A bad line gets an error as its answer;
 * the other lines still run, and the function then returns false. */
bool answer_batch(const ls_group *group, ls_engine *engine, const line_reader *reader,
                  answer_file *output, ls_error *error);

#endif
