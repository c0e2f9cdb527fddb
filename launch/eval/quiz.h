/* What retrieval and instructions have in common: questions in words, which pass or fail, and are
 * counted in parts. */
#ifndef LOCKSTEP_LAUNCH_EVAL_QUIZ_H
#define LOCKSTEP_LAUNCH_EVAL_QUIZ_H

#include "launch/eval/tasks.h"

int samples_of(const syllabus *from);

/* Appends a prompt that leaves the model to answer, or to go on from `opening` unless that is
 * empty. */
bool encode_question(const syllabus *from, ls_span message, const char *opening, ls_tokens *tokens,
                     ls_error *error);

/* Adds the counts to the row, once each question's `passed` is set. */
void count_passes(const syllabus *from, const exam *paper, const exam *baseline, json_t *row);

#endif
