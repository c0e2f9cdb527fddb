/* Beam search. In each step, every running beam offers its likeliest next tokens as candidates, and
 * the `width` best candidates that do not end become the next step's beams. A candidate that ends,
 * at a stop token or at `max_tokens`, may become one of the `finished` results. `history` is
 * [step][beam]: the candidate that each beam took in each step. */
#include "engine/schedule/beams.h"

#include <stdlib.h>

#include "base/host.h"

/* The best candidates so far, highest score first. */
typedef struct {
    ls_beam_token *items;
    int count, capacity;
} ranking;

struct ls_beams {
    int width, max_tokens;
    float length_penalty;
    const int32_t *stop_tokens;
    int stop_token_count;

    int generated_tokens;   /* by each running beam */
    ls_beam_token *history; /* [step][beam]: each beam's last token after each step */
    size_t history_capacity;
    int beams_offered;
    ranking candidates; /* of this step, scored by their cumulative logprobs */
    ranking finished;
};

ls_beams *ls_beams_create(int width, float length_penalty, int max_tokens,
                          const int32_t *stop_tokens, int stop_token_count) {
    /* Enough that `width` candidates go on even if every beam's stop tokens rank first. */
    int capacity = width * (1 + stop_token_count);
    ls_beams *beams = ls_alloc(1, sizeof *beams);
    *beams = (ls_beams){
        .width = width,
        .max_tokens = max_tokens,
        .length_penalty = length_penalty,
        .stop_tokens = stop_tokens,
        .stop_token_count = stop_token_count,
        .candidates = {.items = ls_alloc(capacity, sizeof(ls_beam_token)), .capacity = capacity},
        .finished = {.items = ls_alloc(width, sizeof(ls_beam_token)), .capacity = width}};
    return beams;
}

void ls_beams_destroy(ls_beams *beams) {
    if (!beams)
        return;
    free(beams->history);
    free(beams->candidates.items);
    free(beams->finished.items);
    free(beams);
}

void ls_beams_restart(ls_beams *beams) {
    beams->generated_tokens = beams->beams_offered = beams->candidates.count =
        beams->finished.count = 0;
}

/* Returns whether `a` is the better candidate. Ties are broken so that the order in which
 * candidates are offered does not matter. */
static bool ranks_before(const ls_beam_token *a, const ls_beam_token *b) {
    if (a->score != b->score)
        return a->score > b->score;
    if (a->parent != b->parent)
        return a->parent < b->parent;
    return a->token < b->token;
}

/* Inserts a candidate in order. If the list is full, the worst one drops out. */
static void insert_ranked(ranking *list, ls_beam_token candidate) {
    int place = list->count;
    if (list->count < list->capacity)
        list->count++;
    for (; place > 0 && ranks_before(&candidate, &list->items[place - 1]); place--)
        if (place < list->capacity)
            list->items[place] = list->items[place - 1];
    if (place < list->capacity)
        list->items[place] = candidate;
}

void ls_beams_offer(ls_beams *beams, int beam, const ls_top_logit *top_logits, float log_sum_exp) {
    float parent_logprob = 0;
    if (beams->generated_tokens > 0)
        parent_logprob =
            beams->history[(beams->generated_tokens - 1) * beams->width + beam].cumulative_logprob;
    for (int i = 0;
         i < beams->width + beams->stop_token_count && top_logits[i].token != LS_NO_TOKEN; i++) {
        float logprob = top_logits[i].logit - log_sum_exp;
        ls_beam_token candidate = {.token = top_logits[i].token,
                                   .logprob = logprob,
                                   .parent = beam,
                                   .length = beams->generated_tokens + 1,
                                   .cumulative_logprob = parent_logprob + logprob,
                                   .score = parent_logprob + logprob};
        for (int stop = 0; stop < beams->stop_token_count; stop++)
            candidate.is_stop_token |= candidate.token == beams->stop_tokens[stop];
        insert_ranked(&beams->candidates, candidate);
    }
}

bool ls_beams_end_offer(ls_beams *beams) {
    /* At first there is only the prompt. */
    int running_beams = beams->generated_tokens > 0 ? beams->width : 1;
    beams->beams_offered++;
    return beams->beams_offered == running_beams;
}

/* Places the `width` chosen candidates, which are sorted best first, in next[beam]. A beam keeps
 * its own best continuation, so that most KV cache pages stay where they are. The other candidates
 * take over the beams that have none. */
static void assign_beams(const ls_beam_token *chosen, int width, ls_beam_token *next) {
    bool beam_is_taken[LS_MAX_BEAMS] = {0}, candidate_is_placed[LS_MAX_BEAMS] = {0};
    for (int i = 0; i < width; i++)
        if (!beam_is_taken[chosen[i].parent]) {
            next[chosen[i].parent] = chosen[i];
            beam_is_taken[chosen[i].parent] = true;
            candidate_is_placed[i] = true;
        }
    for (int i = 0, beam = 0; i < width; i++) {
        if (candidate_is_placed[i])
            continue;
        while (beam_is_taken[beam])
            beam++;
        next[beam++] = chosen[i];
    }
}

bool ls_beams_advance(ls_beams *beams, int *parents, int32_t *tokens) {
    int width = beams->width, new_length = beams->generated_tokens + 1, chosen_count = 0;
    float length_divisor = powf((float)new_length, beams->length_penalty);
    ls_beam_token *candidates = beams->candidates.items;
    /* The candidates that go on are moved to the front of their list. One that ends is a result
     * only if it is among the `width` best. */
    for (int i = 0; i < beams->candidates.count && chosen_count < width; i++) {
        ls_beam_token candidate = candidates[i];
        candidate.score = candidate.cumulative_logprob / length_divisor;
        if (!candidate.is_stop_token && new_length < beams->max_tokens)
            candidates[chosen_count++] = candidate;
        else if (i < width)
            insert_ranked(&beams->finished, candidate);
    }
    beams->beams_offered = beams->candidates.count = 0;
    if (chosen_count < width)
        return false;
    const ranking *finished = &beams->finished;
    /* Stop early if the best running beam scores no better than the worst of a full set of results.
     */
    if (finished->count == width && candidates[0].score <= finished->items[width - 1].score)
        return false;

    beams->history = ls_reserve(beams->history, &beams->history_capacity,
                                (size_t)new_length * width, sizeof(ls_beam_token));
    ls_beam_token *next_beams = beams->history + beams->generated_tokens * width;
    beams->generated_tokens = new_length;
    assign_beams(candidates, width, next_beams);
    for (int beam = 0; beam < width; beam++) {
        parents[beam] = next_beams[beam].parent;
        tokens[beam] = next_beams[beam].token;
    }
    return true;
}

ls_beam_token *ls_beams_result(const ls_beams *beams, int place, int *count) {
    ls_beam_token last = beams->finished.items[place];
    ls_beam_token *path = ls_alloc(last.length, sizeof *path);
    path[last.length - 1] = last;
    for (int step = last.length - 2; step >= 0; step--)
        path[step] = beams->history[step * beams->width + path[step + 1].parent];
    *count = last.length;
    return path;
}
