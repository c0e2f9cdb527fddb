/* Answering a file of requests with continuous batching, in the order of its lines. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_BATCH_H
#define LOCKSTEP_LAUNCH_GENERATE_BATCH_H

#include "launch/api/request.h"
#include "launch/generate/resume.h"

/* A bad line gets an error as its answer. The others still run, and then the result is false. */
bool answer_batch(const ls_group *group, ls_engine *engine, request_reader *reader,
                  const input *file, const answer_file *output, ls_error *error);

#endif
