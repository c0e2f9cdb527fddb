/* What a request may not generate: its grammar, bad_words and min_tokens, as masks over the
 * vocabulary. This makes no device or MPI call.
 *
 * Each choice has its own matcher. It catches up with the sequence's committed tokens whenever it
 * is asked something, and is rolled back after drafts, so preemption does not concern it. */
#ifndef LOCKSTEP_ENGINE_RUNTIME_CONSTRAINTS_H
#define LOCKSTEP_ENGINE_RUNTIME_CONSTRAINTS_H

#include "lockstep/lockstep.h"

typedef struct ls_constraints ls_constraints;

/* What one choice of the request has generated and committed so far. */
typedef struct {
    int choice;
    const int32_t *tokens;
    int token_count;
} ls_choice_output;

bool ls_has_constraints(const ls_request *request);
/* Copies what it needs of the request. `end_tokens` are its stop tokens and the model's EOS tokens.
 */
ls_constraints *ls_constraints_create(const ls_request *request, const int32_t *end_tokens,
                                      int end_token_count, int vocabulary);
/* Accepts NULL. */
void ls_constraints_destroy(ls_constraints *constraints);

/* Call this before each step. It renews the budget of work that a grammar's sequences share. */
void ls_constraints_begin_step(ls_constraints *constraints);

/* Whether a mask depends on the tokens before it, which the host must then know. With only
 * min_tokens, it depends on their number alone. */
bool ls_constraints_read_tokens(const ls_constraints *constraints);
/* Whether the token that follows `generated` others needs a mask. */
bool ls_constraints_need_mask(const ls_constraints *constraints, int generated);

/* Writes the masks for a decode span: one for the token after `output`, and then one for the token
 * after each of the drafts. The masks after a forbidden draft are empty. So are those of drafts
 * that it reaches after `deadline`, in ls_seconds, and all masks once the grammar has failed. */
void ls_constraints_fill_masks(ls_constraints *constraints, ls_choice_output output,
                               const int32_t *drafts, int draft_count, double deadline,
                               uint32_t *masks);
/* For a choice in which no token was allowed: returns why, or NULL if its grammar is simply
 * complete and the model has no token with which to end. */
const char *ls_constraints_explain_dead_end(ls_constraints *constraints, ls_choice_output output);

/* Writes up to `most` tokens that the grammar forces after `output`, and returns their number. */
int ls_constraints_forced_tokens(ls_constraints *constraints, ls_choice_output output,
                                 int32_t *tokens, int most);
/* Returns how many of `count` tokens the grammar allows after `output`, one after the other.
 * `count` is at most LS_MAX_ROLLBACK. */
int ls_constraints_allowed_tokens(ls_constraints *constraints, ls_choice_output output,
                                  const int32_t *tokens, int count);

#endif
