#include "engine/schedule/beams.h"

#include <stdlib.h>

#include "base/host.h"

/* The best twigs so far, by falling score. */
typedef struct {
    ls_twig *twigs;
    int count, capacity;
} ranking;

struct ls_beams {
    int width, max_tokens;
    float length_penalty;
    const int32_t *stop_tokens;
    int stop_count;

    int length;    /* of the running beams */
    ls_twig *tree; /* [length][width]: what each beam was after each step */
    size_t tree_capacity;
    int beams_in;
    ranking offers; /* scored by their totals */
    ranking ended;
};

ls_beams *ls_beams_create(int width, float length_penalty, int max_tokens,
                          const int32_t *stop_tokens, int stop_count) {
    /* Enough that `width` offers go on even if every beam's stop tokens come first. */
    int offers = width * (1 + stop_count);
    ls_beams *beams = ls_alloc(1, sizeof *beams);
    *beams = (ls_beams){.width = width,
                        .max_tokens = max_tokens,
                        .length_penalty = length_penalty,
                        .stop_tokens = stop_tokens,
                        .stop_count = stop_count,
                        .offers = {ls_alloc(offers, sizeof(ls_twig)), 0, offers},
                        .ended = {ls_alloc(width, sizeof(ls_twig)), 0, width}};
    return beams;
}

void ls_beams_destroy(ls_beams *beams) {
    if (!beams)
        return;
    free(beams->tree);
    free(beams->offers.twigs);
    free(beams->ended.twigs);
    free(beams);
}

void ls_beams_restart(ls_beams *beams) {
    beams->length = beams->beams_in = beams->offers.count = beams->ended.count = 0;
}

/* Ties are broken so that the order of the offers does not matter. */
static bool beats(const ls_twig *a, const ls_twig *b) {
    return a->score != b->score     ? a->score > b->score
           : a->parent != b->parent ? a->parent < b->parent
                                    : a->token < b->token;
}

static void rank_twig(ranking *list, ls_twig twig) {
    int place = list->count;
    list->count += list->count < list->capacity;
    for (; place > 0 && beats(&twig, &list->twigs[place - 1]); place--)
        if (place < list->capacity)
            list->twigs[place] = list->twigs[place - 1];
    if (place < list->capacity)
        list->twigs[place] = twig;
}

void ls_beams_offer(ls_beams *beams, int beam, const ls_top_logit *list, float log_sum_exp) {
    float before = beams->length ? beams->tree[(beams->length - 1) * beams->width + beam].total : 0;
    for (int i = 0; i < beams->width + beams->stop_count && list[i].token != LS_NO_TOKEN; i++) {
        float logprob = list[i].logit - log_sum_exp;
        ls_twig twig = {.token = list[i].token,
                        .logprob = logprob,
                        .parent = beam,
                        .length = beams->length + 1,
                        .total = before + logprob,
                        .score = before + logprob};
        for (int stop = 0; stop < beams->stop_count; stop++)
            twig.stops |= twig.token == beams->stop_tokens[stop];
        rank_twig(&beams->offers, twig);
    }
}

bool ls_beams_count_in(ls_beams *beams) {
    return ++beams->beams_in == (beams->length ? beams->width : 1);
}

/* A beam that has children goes on as its best one, so that most pages and slots stay put. */
static void affinity(const ls_twig *chosen, int width, ls_twig *seats) {
    bool taken[LS_MAX_BEAMS] = {0}, seated[LS_MAX_BEAMS] = {0};
    for (int i = 0; i < width; i++)
        if (!taken[chosen[i].parent]) {
            seats[chosen[i].parent] = chosen[i];
            taken[chosen[i].parent] = seated[i] = true;
        }
    for (int i = 0, beam = 0; i < width; i++) {
        if (seated[i])
            continue;
        while (taken[beam])
            beam++;
        seats[beam++] = chosen[i];
    }
}

bool ls_beams_advance(ls_beams *beams, int *parents, int32_t *tokens) {
    int width = beams->width, length = beams->length + 1, chosen = 0;
    float divisor = powf((float)length, beams->length_penalty);
    ls_twig *offers = beams->offers.twigs;
    for (int i = 0; i < beams->offers.count && chosen < width; i++) {
        ls_twig twig = offers[i];
        twig.score = twig.total / divisor;
        if (!twig.stops && length < beams->max_tokens)
            offers[chosen++] = twig;
        else if (i < width)
            rank_twig(&beams->ended, twig);
    }
    beams->beams_in = beams->offers.count = 0;
    if (chosen < width ||
        (beams->ended.count == width && offers[0].score <= beams->ended.twigs[width - 1].score))
        return false;

    beams->tree =
        ls_reserve(beams->tree, &beams->tree_capacity, (size_t)length * width, sizeof(ls_twig));
    ls_twig *seats = beams->tree + beams->length++ * width;
    affinity(offers, width, seats);
    for (int beam = 0; beam < width; beam++) {
        parents[beam] = seats[beam].parent;
        tokens[beam] = seats[beam].token;
    }
    return true;
}

ls_twig *ls_beams_result(const ls_beams *beams, int rank, int *count) {
    ls_twig last = beams->ended.twigs[rank];
    ls_twig *twigs = ls_alloc(*count = last.length, sizeof *twigs);
    twigs[last.length - 1] = last;
    for (int step = last.length - 2; step >= 0; step--)
        twigs[step] = beams->tree[step * beams->width + twigs[step + 1].parent];
    return twigs;
}
