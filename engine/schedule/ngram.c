/* The index is a set of hash chains, as in an LZ77 compressor: the positions that follow the same
 * two tokens are linked, the most recent first. A search compares only a chain's first few entries.
 * So it may miss a long match that ends in a common pair, but it finds that at the next rare pair,
 * and then follows it for as long as it predicts well.
 *
 * Every new token shows whether the match predicted it, even if nothing was drafted. From that,
 * each sequence learns the acceptance rate of its short and of its long matches. */
#include "engine/schedule/ngram.h"

#include <stdlib.h>

#include "base/host.h"

enum {
    MIN_MATCH = 2,         /* the tokens that are hashed */
    LONG_MATCH = 35,       /* longer matches are not told apart */
    MAX_CANDIDATES = 32,   /* that a search compares */
    LEARNING_TOKENS = 64,  /* after a pause, older tokens are indexed but not learned from */
    TOKENS_PER_BUCKET = 4, /* of the hash table, when the sequence is at its longest */
    LENGTH_CLASSES = 8,    /* matches of 2, 3, 4, 5-6, 7-10, 11-18, 19-34 and more tokens */
};

/* What a sequence assumes until it has learned better. These are a little below
 * SmolLM2-360M's rates in chat. */
static const float initial_rates[LENGTH_CLASSES] = {0.33F, 0.44F, 0.58F, 0.67F,
                                                    0.72F, 0.82F, 0.92F, 0.97F};

/* The `length` tokens before `position` are also the sequence's last ones, so the token at
 * `position` is the prediction. The length is 0 if there is no match. */
typedef struct {
    int position, length;
} match;

struct ls_ngram_index {
    int prompt_length;
    int indexed_tokens;
    match best; /* for the first `indexed_tokens` tokens */
    ls_acceptance acceptance[LENGTH_CLASSES];
    /* The chains hold positions, and 0 ends a chain. */
    int32_t *chain_heads; /* [bucket] */
    int32_t *chain_links; /* [position] the next older one in its chain */
    int bucket_count;
};

ls_ngram_index *ls_ngram_create(int prompt_length, int max_length) {
    ls_ngram_index *self = ls_alloc(1, sizeof *self);
    self->prompt_length = prompt_length;
    self->bucket_count = LS_MAX(max_length / TOKENS_PER_BUCKET, 256);
    self->chain_heads = ls_alloc(self->bucket_count, sizeof(int32_t));
    self->chain_links = ls_alloc(max_length + 1, sizeof(int32_t));
    for (int i = 0; i < LENGTH_CLASSES; i++)
        self->acceptance[i] = ls_assume_acceptance(initial_rates[i]);
    return self;
}

void ls_ngram_destroy(ls_ngram_index *index) {
    if (!index)
        return;
    free(index->chain_heads);
    free(index->chain_links);
    free(index);
}

static ls_acceptance *acceptance_of(ls_ngram_index *self, int match_length) {
    int length_class = 0;
    while (length_class < LENGTH_CLASSES - 1 && match_length > MIN_MATCH + (1 << length_class) / 2)
        length_class++;
    return &self->acceptance[length_class];
}

/* Puts `position` at the head of the chain for the two tokens before it. */
static void insert(ls_ngram_index *self, const int32_t *tokens, int position) {
    if (position < MIN_MATCH)
        return;
    uint32_t hash = ls_mix((uint64_t)tokens[position - 2] << 32 | (uint32_t)tokens[position - 1]);
    int32_t *head = &self->chain_heads[(uint64_t)hash * self->bucket_count >> 32];
    self->chain_links[position] = *head;
    *head = position;
}

/* Counts the tokens before `position` that equal those before the later position `end`. */
static int match_length(const int32_t *tokens, int position, int end) {
    int length = 0, most = LS_MIN(position, LONG_MATCH);
    while (length < most && tokens[position - 1 - length] == tokens[end - 1 - length])
        length++;
    return length;
}

/* Replaces the best match if the chain of the last indexed position has a longer one. */
static void search(ls_ngram_index *self, const int32_t *tokens) {
    int end = self->indexed_tokens, position = self->chain_links[end];
    for (int i = 0; i < MAX_CANDIDATES && position > 0 && self->best.length < LONG_MATCH; i++) {
        int length = match_length(tokens, position, end);
        if (length >= MIN_MATCH && length > self->best.length)
            self->best = (match){position, length};
        position = self->chain_links[position];
    }
}

/* Indexes one more token, learns whether the match predicted it, and finds the new best match. */
static void advance(ls_ngram_index *self, const int32_t *tokens) {
    match old = self->best;
    bool predicted = old.length > 0 && tokens[old.position] == tokens[self->indexed_tokens];
    if (old.length > 0)
        ls_update_acceptance(acceptance_of(self, old.length), predicted);
    self->best = predicted ? (match){old.position + 1, old.length + 1} : (match){0};
    insert(self, tokens, ++self->indexed_tokens);
    search(self, tokens);
}

static void catch_up(ls_ngram_index *self, const int32_t *tokens, int token_count) {
    int first_learned = LS_MAX(token_count - LEARNING_TOKENS, self->prompt_length);
    if (self->indexed_tokens < first_learned) {
        while (self->indexed_tokens < first_learned)
            insert(self, tokens, ++self->indexed_tokens);
        self->best = (match){0};
        search(self, tokens);
    }
    while (self->indexed_tokens < token_count)
        advance(self, tokens);
}

void ls_ngram_propose(ls_ngram_index *index, const int32_t *tokens, int token_count, int most,
                      ls_proposal *proposal) {
    catch_up(index, tokens, token_count);
    match best = index->best;
    proposal->count = best.length > 0 ? most : 0;
    for (int i = 0; i < proposal->count; i++) {
        /* A match that reaches the sequence's end is a repeating pattern, which goes on. */
        int source = best.position + i;
        proposal->tokens[i] =
            source < token_count ? tokens[source] : proposal->tokens[source - token_count];
        proposal->chances[i] = acceptance_of(index, best.length + i)->rate;
    }
}
