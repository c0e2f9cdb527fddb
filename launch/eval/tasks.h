/* The tasks of `eval`. Each builds an eval set, and turns its results into metrics. docs/eval.md
 * describes them. */
#ifndef LOCKSTEP_LAUNCH_EVAL_TASKS_H
#define LOCKSTEP_LAUNCH_EVAL_TASKS_H

#include "launch/cli/options.h"
#include "launch/eval/eval_set.h"

/* What an eval set is built from. Models that are compared differ only in the last two fields. */
typedef struct {
    const eval_options *given;
    uint64_t seed;
    ls_span text;    /* the contents of --text */
    int max_context; /* the longest context that all compared models take */
    const ls_tokenizer *tokenizer;
    const ls_chat *chat; /* the chat template; NULL for prompts in plain text */
} task_settings;

typedef struct {
    bool (*build)(const task_settings *settings, eval_set *set, ls_error *error);
    /* Adds the metrics of a set that has run to its result row. `baseline` is NULL, or a set with
     * the same prompts that has been graded before. */
    void (*grade)(const task_settings *settings, eval_set *set, const eval_set *baseline,
                  json_t *row);
} task_functions;

extern const task_functions perplexity_task, retrieval_task, instructions_task;

#endif
