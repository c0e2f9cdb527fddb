#include "engine/runtime/constraints.h"

#include <stdlib.h>

#include "kernels/sampling.h"
#include "text/grammar/matcher.h"

_Static_assert((int)LS_MAX_DECODE_ROWS <= (int)LS_MAX_ROLLBACK, "a span can be rolled back");

typedef struct {
    ls_grammar_matcher *matcher; /* NULL without a grammar */
    int consumed_tokens;         /* of the choice's output */
} choice_state;

struct ls_constraints {
    int vocabulary, min_tokens;
    int32_t *end_tokens;
    int end_token_count;
    ls_bad_word *bad_words;
    int bad_word_count;
    ls_error failure; /* empty unless a matcher has failed */
    int choice_count;
    choice_state choices[];
};

bool ls_has_constraints(const ls_request *request) {
    return request->grammar || request->bad_word_count > 0 || request->min_tokens > 0;
}

ls_constraints *ls_constraints_create(const ls_request *request, const int32_t *end_tokens,
                                      int end_token_count, int vocabulary) {
    int choices = LS_MAX(request->choices, 1);
    ls_constraints *self = ls_alloc(1, sizeof *self + choices * sizeof(choice_state));
    self->vocabulary = vocabulary;
    self->min_tokens = request->min_tokens;
    self->end_tokens = ls_copy(end_tokens, end_token_count, sizeof *end_tokens);
    self->end_token_count = end_token_count;
    self->bad_words = ls_copy(request->bad_words, request->bad_word_count, sizeof(ls_bad_word));
    self->bad_word_count = request->bad_word_count;
    for (ls_bad_word *word = self->bad_words; word < self->bad_words + self->bad_word_count; word++)
        word->tokens = ls_copy(word->tokens, word->token_count, sizeof *word->tokens);
    self->choice_count = choices;
    for (int i = 0; request->grammar && i < choices; i++)
        self->choices[i].matcher =
            i == 0 ? ls_grammar_matcher_create(request->grammar, end_tokens, end_token_count)
                   : ls_grammar_matcher_copy(self->choices[0].matcher);
    return self;
}

void ls_constraints_destroy(ls_constraints *constraints) {
    if (!constraints)
        return;
    for (int i = 0; i < constraints->choice_count; i++)
        ls_grammar_matcher_destroy(constraints->choices[i].matcher);
    for (int i = 0; i < constraints->bad_word_count; i++)
        free((void *)constraints->bad_words[i].tokens);
    free(constraints->bad_words);
    free(constraints->end_tokens);
    free(constraints);
}

void ls_constraints_begin_step(ls_constraints *constraints) {
    if (constraints->choices[0].matcher)
        ls_grammar_matcher_renew_work(constraints->choices[0].matcher);
}

bool ls_constraints_read_tokens(const ls_constraints *constraints) {
    return constraints->choices[0].matcher || constraints->bad_word_count > 0;
}

bool ls_constraints_need_mask(const ls_constraints *constraints, int generated) {
    return ls_constraints_read_tokens(constraints) || generated < constraints->min_tokens;
}

/* Returns the choice's matcher, advanced to the end of its output, or NULL without a grammar. The
 * tokens were sampled under masks, so only a matcher that has failed can refuse one, and its next
 * mask reports that. */
static ls_grammar_matcher *matcher_after(ls_constraints *self, ls_choice_output output) {
    choice_state *choice = &self->choices[output.choice];
    while (choice->matcher && choice->consumed_tokens < output.token_count)
        ls_grammar_matcher_advance(choice->matcher, output.tokens[choice->consumed_tokens++]);
    return choice->matcher;
}

static bool is_allowed(const uint32_t *mask, int32_t token) {
    return mask[token / LS_MASK_WORD_TOKENS] >> token % LS_MASK_WORD_TOKENS & 1;
}

static void forbid(uint32_t *mask, int32_t token) {
    mask[token / LS_MASK_WORD_TOKENS] &= ~(1U << token % LS_MASK_WORD_TOKENS);
}

/* The tokens that a mask follows: a choice's output, and then some drafts. */
typedef struct {
    ls_choice_output output;
    const int32_t *drafts;
    int length; /* of both together */
} history;

static bool ends_with(const history *before, const int32_t *tokens, int count) {
    int committed = before->output.token_count, start = before->length - count;
    if (start < 0)
        return false;
    for (int i = start; i < before->length; i++)
        if (tokens[i - start] !=
            (i < committed ? before->output.tokens[i] : before->drafts[i - committed]))
            return false;
    return true;
}

/* Writes the mask for the token after `before`, which is where the matcher is, if there is one.
 * Returns false if the matcher fails. A grammar that cannot go on may end before min_tokens. */
static bool fill_mask(ls_constraints *self, ls_grammar_matcher *matcher, const history *before,
                      uint32_t *mask) {
    if (*self->failure.message) /* another choice has failed, which ends the request */
        return false;
    if (!matcher)
        memset(mask, 0xff, ls_mask_words(self->vocabulary) * sizeof *mask);
    else if (!ls_grammar_matcher_fill_mask(matcher, mask, self->vocabulary, &self->failure))
        return false;
    if (before->length < self->min_tokens && !(matcher && ls_grammar_matcher_must_end(matcher)))
        for (int i = 0; i < self->end_token_count; i++)
            if (self->end_tokens[i] < self->vocabulary) /* a config may name any EOS token */
                forbid(mask, self->end_tokens[i]);
    for (int i = 0; i < self->bad_word_count; i++) {
        const ls_bad_word *word = &self->bad_words[i];
        if (ends_with(before, word->tokens, word->token_count - 1))
            forbid(mask, word->tokens[word->token_count - 1]);
    }
    return true;
}

void ls_constraints_fill_masks(ls_constraints *constraints, ls_choice_output output,
                               const int32_t *drafts, int draft_count, double deadline,
                               uint32_t *masks) {
    ls_grammar_matcher *matcher = matcher_after(constraints, output);
    size_t words = ls_mask_words(constraints->vocabulary);
    history before = {output, drafts, output.token_count};
    int filled = 0;
    while (fill_mask(constraints, matcher, &before, masks + filled * words)) {
        int draft = filled++;
        if (draft == draft_count)
            break;
        if (matcher &&
            (ls_seconds() > deadline || !is_allowed(masks + draft * words, drafts[draft]) ||
             !ls_grammar_matcher_advance(matcher, drafts[draft])))
            break;
        before.length++;
    }
    if (matcher)
        ls_grammar_matcher_roll_back(matcher, before.length - output.token_count);
    memset(masks + filled * words, 0, (1 + draft_count - filled) * words * sizeof *masks);
}

const char *ls_constraints_explain_dead_end(ls_constraints *constraints, ls_choice_output output) {
    if (*constraints->failure.message)
        return constraints->failure.message;
    ls_grammar_matcher *matcher = matcher_after(constraints, output);
    if (!matcher)
        return "bad_words and min_tokens forbid every token";
    if (ls_grammar_matcher_may_end(matcher))
        return NULL;
    return "every token that the grammar allows next is forbidden, by bad_words, min_tokens or the "
           "checkpoint's suppress_tokens, or is missing from the model's vocabulary";
}

int ls_constraints_forced_tokens(ls_constraints *constraints, ls_choice_output output,
                                 int32_t *tokens, int most) {
    ls_grammar_matcher *matcher = matcher_after(constraints, output);
    int count = matcher ? ls_grammar_matcher_forced_tokens(matcher, tokens, most) : 0;
    for (int i = 0; i < count; i++)
        if (tokens[i] >= constraints->vocabulary) /* the tokenizer may have more than the model */
            return i;
    return count;
}

int ls_constraints_allowed_tokens(ls_constraints *constraints, ls_choice_output output,
                                  const int32_t *tokens, int count) {
    ls_grammar_matcher *matcher = matcher_after(constraints, output);
    if (!matcher)
        return count;
    int allowed = 0;
    while (allowed < count && ls_grammar_matcher_advance(matcher, tokens[allowed]))
        allowed++;
    ls_grammar_matcher_roll_back(matcher, allowed);
    return allowed;
}
