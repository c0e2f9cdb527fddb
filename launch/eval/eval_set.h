/* An eval set holds the prompts of a task for one model, and after a run also the model's results.
 */
#ifndef LOCKSTEP_LAUNCH_EVAL_EVAL_SET_H
#define LOCKSTEP_LAUNCH_EVAL_EVAL_SET_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/group.h"
#include "lockstep/lockstep.h"

/* One prompt. The model either scores its tokens (perplexity) or generates an answer to it. */
typedef struct {
    size_t first_token, prompt_tokens; /* the prompt's range in the set's `tokens` */
    size_t scored_tokens;              /* how many of the prompt's last tokens are scored; or 0 */
    int max_tokens;                    /* of the answer; 0 for a prompt that is scored */
    const char *stop;                  /* a stop string, or NULL */
    int part_index;                    /* an index into the set's `parts` */
    int sample;                        /* which of the task's --samples this is */

    ls_tokens answer_tokens;
    ls_buffer answer_text;
    bool truncated; /* the answer reached max_tokens */
    bool passed;
} eval_item;

typedef struct {
    const ls_tokenizer *tokenizer;
    ls_tokens tokens; /* of all prompts, which may overlap */
    bool repeats_bos; /* tokens.ids[0] is the BOS, and replaces every prompt's first token */
    eval_item *items;
    size_t item_count, item_capacity;
    /* Results are broken down into parts, such as one context and depth. This array has an object
     * that describes each. */
    json_t *parts;
    int context; /* the most tokens that a prompt and its answer can take */

    /* For each scored token in order: its logprob, and the model's top-1 token at its position. */
    float *logprobs;
    int32_t *top_tokens;
    size_t scored_tokens;

    /* At how many positions the top-1 token was compared with the baseline model's, and equal. */
    size_t compared_tokens, agreeing_tokens;
} eval_set;

/* Appends a prompt, and updates the set's longest context and its count of scored tokens. */
void add_item(eval_set *set, eval_item item);
void free_eval_set(eval_set *set);

/* Whether both sets have the same prompts, token for token. */
bool have_same_prompts(const eval_set *a, const eval_set *b);

/* Runs every item on rank 0, with greedy decoding, and stores the results in `set`. `baseline` is
 * NULL, or a set with the same prompts that another model has already run. */
bool run_eval_set(eval_set *set, const eval_set *baseline, const ls_group *group, ls_engine *engine,
                  ls_error *error);

#endif
