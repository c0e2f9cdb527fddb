/* Beam search as transformers does it by default. The `width` likeliest continuations go on. One
 * that ends counts only if it is among the `width` likeliest of its step, and is ranked by its
 * log-probability over length^length_penalty. The search stops when `width` have ended and the best
 * running beam, at its present length, ranks below them all. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_BEAMS_H
#define LOCKSTEP_ENGINE_SCHEDULE_BEAMS_H

#include "kernels/sampling.h"

enum { LS_MAX_BEAMS = 64 };

typedef struct ls_beams ls_beams;

/* A continuation of a beam by one token. */
typedef struct {
    int32_t token;
    float logprob;
    int parent;
    int length;
    float total; /* log-probability */
    float score; /* of one that has ended */
    bool stops;
} ls_twig;

/* The stop tokens outlive the search. Shortlists are `width + stop_count` long. */
ls_beams *ls_beams_create(int width, float length_penalty, int max_tokens,
                          const int32_t *stop_tokens, int stop_count);
void ls_beams_destroy(ls_beams *beams);

/* Before the draw from the prompt, also when the search starts again. */
void ls_beams_restart(ls_beams *beams);
/* Takes a shard's shortlist for a beam, whose logits' log-sum-exp is `log_sum_exp`. */
void ls_beams_offer(ls_beams *beams, int beam, const ls_top_logit *list, float log_sum_exp);
/* Says that a beam's shortlists are all in. Returns whether that holds for every beam now. */
bool ls_beams_count_in(ls_beams *beams);
/* Then gives the arguments of ls_scheduler_branch, or false when the search is over. */
bool ls_beams_advance(ls_beams *beams, int *parents, int32_t *tokens);

/* Afterwards, the twigs of the result of some rank, from first to last. Free them. */
ls_twig *ls_beams_result(const ls_beams *beams, int rank, int *count);

#endif
