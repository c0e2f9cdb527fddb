/* What the retrieval and instruction tasks share: both ask questions whose answers pass or fail. */
#ifndef LOCKSTEP_LAUNCH_EVAL_PASS_FAIL_H
#define LOCKSTEP_LAUNCH_EVAL_PASS_FAIL_H

#include "launch/eval/tasks.h"

/* --samples, or its default. */
int sample_count(const task_settings *settings);

/* Appends to `tokens` a prompt that asks `question`, through the chat template if there is one.
 * The model's answer is prefilled with `answer_prefix`, which may be empty. */
bool encode_question(const task_settings *settings, ls_span question, const char *answer_prefix,
                     ls_tokens *tokens, ls_error *error);

/* Adds to a result row the pass rates, overall and for each part, and the changes against
 * `baseline` unless that is NULL. Each item's `passed` must have been set. */
void add_pass_counts(const task_settings *settings, const eval_set *set, const eval_set *baseline,
                     json_t *row);

#endif
