/* N-gram drafting, also known as prompt lookup: finds an earlier occurrence of a sequence's last
 * tokens, and proposes what followed it. It prefers the longest match, and of equal ones the most
 * recent. A token costs constant time, and about 5 bytes. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_NGRAM_H
#define LOCKSTEP_ENGINE_SCHEDULE_NGRAM_H

#include "engine/schedule/draft_policy.h"

typedef struct ls_ngram_index ls_ngram_index;

/* Creates an empty index for a sequence of at most `max_length` tokens. */
ls_ngram_index *ls_ngram_create(int prompt_length, int max_length);
/* Accepts NULL. */
void ls_ngram_destroy(ls_ngram_index *index);

/* Proposes `most` tokens to follow the sequence's `token_count` tokens, or none if nothing matches.
 * The sequence may have grown by any number of tokens since the last call. */
void ls_ngram_propose(ls_ngram_index *index, const int32_t *tokens, int token_count, int most,
                      ls_proposal *proposal);

#endif
