/* What one side of a comparison is asked, and what it has answered. */
#ifndef LOCKSTEP_LAUNCH_EVAL_EVAL_SET_H
#define LOCKSTEP_LAUNCH_EVAL_EVAL_SET_H

#include <jansson.h>

#include "lockstep/group.h"
#include "lockstep/lockstep.h"
#include "text/span.h"

/* A prompt that is either scored or answered. */
typedef struct {
    size_t start, count; /* among the exam's tokens */
    size_t scored;       /* of its last tokens */
    int max_tokens;      /* of its answer */
    const char *stop;    /* ends the answer, or NULL */
    int part, sample;

    ls_tokens answer;
    ls_buffer text;
    bool cut; /* at max_tokens */
    bool passed;
} question;

typedef struct {
    const ls_tokenizer *tokenizer;
    ls_tokens tokens;
    bool repeats_first_token; /* in place of each prompt's own first */
    question *questions;
    size_t count, capacity;
    json_t *parts; /* an object for each group of questions, which says what they share */
    int context;   /* the most tokens that a question takes */

    /* Of the scored tokens in order: each one's logprob, and the token that the model preferred. */
    float *logprobs;
    int32_t *favourites;
    size_t scored;

    /* With the baseline, at every token of the text or of the baseline's answers. */
    size_t compared, agreed;
} exam;

void add_question(exam *self, question added);
void free_exam(exam *self);

/* Whether both have the same prompts, token for token. */
bool same_questions(const exam *a, const exam *b);

/* Runs it on rank 0, greedily. The baseline is NULL, or has sat the same questions. */
bool sit_exam(exam *self, const exam *baseline, const ls_group *group, ls_engine *engine,
              ls_error *error);

#endif
