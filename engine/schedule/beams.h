/* Beam search, as transformers does it by default. In each step the `width` likeliest continuations
 * go on. A continuation that finishes is kept only if it is among the `width` likeliest of its
 * step, and is scored by its cumulative logprob over length^length_penalty. The search stops when
 * `width` have finished and the best running beam, scored at its present length, ranks below them
 * all. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_BEAMS_H
#define LOCKSTEP_ENGINE_SCHEDULE_BEAMS_H

#include "kernels/sampling.h"

enum { LS_MAX_BEAMS = 64 };

typedef struct ls_beams ls_beams;

/* A continuation of a beam by one token. */
typedef struct {
    int32_t token;
    float logprob;
    int parent; /* the beam that it continues */
    int length; /* of the output, with this token */
    float cumulative_logprob;
    float score; /* for ranking; once it has finished, this includes the length penalty */
    bool is_stop_token;
} ls_beam_token;

/* The stop tokens are not copied, and must outlive the search. */
ls_beams *ls_beams_create(int width, float length_penalty, int max_tokens,
                          const int32_t *stop_tokens, int stop_token_count);
/* Accepts NULL. */
void ls_beams_destroy(ls_beams *beams);

/* Empties the search. Call it before the prompt's logits are offered, also after a preemption. */
void ls_beams_restart(ls_beams *beams);
/* Offers as candidates a beam's `width + stop_token_count` top logits from one shard of the
 * vocabulary; LS_NO_TOKEN ends a shorter list. `log_sum_exp` is over the beam's logits for the
 * whole vocabulary. */
void ls_beams_offer(ls_beams *beams, int beam, const ls_top_logit *top_logits, float log_sum_exp);
/* Notes that one beam has offered its candidates from all vocabulary shards. Returns whether every
 * running beam has now done so. */
bool ls_beams_end_offer(ls_beams *beams);
/* After the last beam's offer, chooses the continuations: beam i goes on from parents[i] with
 * tokens[i]. Returns false if the search is over. */
bool ls_beams_advance(ls_beams *beams, int *parents, int32_t *tokens);

/* After the search, returns the `*count` tokens of the best result for `place` 0, of the second
 * best for 1, and so on. The caller frees them. */
ls_beam_token *ls_beams_result(const ls_beams *beams, int place, int *count);

#endif
