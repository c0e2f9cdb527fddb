/* The tasks. Each sets an exam, and makes figures of its results. docs/eval.md describes them. */
#ifndef LOCKSTEP_LAUNCH_EVAL_TASKS_H
#define LOCKSTEP_LAUNCH_EVAL_TASKS_H

#include "launch/cli/options.h"
#include "launch/eval/eval_set.h"

/* What an exam is made from. Sides differ only in the tokenizer and the chat template. */
typedef struct {
    const eval_options *given;
    uint64_t seed;
    ls_span text;    /* of --text */
    int max_context; /* that all sides take */
    const ls_tokenizer *tokenizer;
    const ls_chat *chat; /* NULL: prompts are plain text */
} syllabus;

typedef struct {
    bool (*set)(const syllabus *from, exam *paper, ls_error *error);
    /* Adds to the side's row. The baseline is NULL, or has sat the same questions. */
    void (*mark)(const syllabus *from, exam *paper, const exam *baseline, json_t *row);
} task;

extern const task perplexity_task, retrieval_task, instructions_task;

#endif
