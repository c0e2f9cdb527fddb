/* A matcher follows one sequence through a grammar, and says which tokens may come next. Any text
 * that it allows can be completed. One thread uses a matcher at a time; matchers of one grammar
 * share its caches under a lock.
 *
 * The work and memory of each call are bounded. A call that would pass the bound fails, and so does
 * every later ls_grammar_matcher_fill_mask of that matcher, which reports the error. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_MATCHER_H
#define LOCKSTEP_TEXT_GRAMMAR_MATCHER_H

#include "base/span.h"
#include "lockstep/grammar.h"

typedef struct ls_grammar_matcher ls_grammar_matcher;

enum { LS_MAX_ROLLBACK = 31 };
enum { LS_GRAMMAR_MAX_COMPILE_BYTES = 160 << 20 }; /* about the most heap that a builder takes */

/* Takes another reference, and returns the grammar. */
ls_grammar *ls_grammar_retain(const ls_grammar *grammar);
/* Returns the heap that the grammar and its caches hold now. It never waits for a matcher. */
size_t ls_grammar_bytes(const ls_grammar *grammar);
/* Appends the grammar as bytes, which only the same build of Lockstep can read. */
void ls_grammar_write(const ls_grammar *grammar, ls_buffer *bytes);
/* Returns the grammar that ls_grammar_write wrote, or NULL. The tokenizer must be loaded from the
 * same files as the writer's. */
ls_grammar *ls_grammar_read(const ls_tokenizer *tokenizer, ls_span bytes, ls_error *error);

/* Returns a matcher at the start of the grammar, to which it holds a reference. `end_tokens`, such
 * as the EOS ids, are copied. They are allowed where the text may end, and otherwise only where the
 * grammar itself asks for them. They may be ids that the tokenizer lacks. */
ls_grammar_matcher *ls_grammar_matcher_create(const ls_grammar *grammar, const int32_t *end_tokens,
                                              int end_token_count);
ls_grammar_matcher *ls_grammar_matcher_copy(const ls_grammar_matcher *matcher);
/* Accepts NULL. */
void ls_grammar_matcher_destroy(ls_grammar_matcher *matcher);

/* Gives all matchers of this one's grammar a new budget of work, which they share until the next
 * call of this. Only costly calls draw on it, and they fail once it is spent. An engine renews it
 * for each step, so that many slow sequences cannot hold up one step. Without this call, only the
 * bound on each call applies. */
void ls_grammar_matcher_renew_work(ls_grammar_matcher *matcher);

/* Consumes a token if the mask would allow it. Otherwise it returns false and stays where it was.
 * After an end token that ended the text, only end tokens are allowed. */
bool ls_grammar_matcher_advance(ls_grammar_matcher *matcher, int32_t token);
/* Does the same for bytes of ordinary text, which count as one token for rolling back. */
bool ls_grammar_matcher_advance_text(ls_grammar_matcher *matcher, ls_span text);
/* Undoes the last `count` advances. Only the newest LS_MAX_ROLLBACK can be undone. */
void ls_grammar_matcher_roll_back(ls_grammar_matcher *matcher, int count);

/* Returns whether the text so far is a complete match. */
bool ls_grammar_matcher_may_end(ls_grammar_matcher *matcher);
/* Returns whether it is complete and cannot go on, so that the mask has only the end tokens. */
bool ls_grammar_matcher_must_end(ls_grammar_matcher *matcher);

/* Writes all (vocabulary_size + 31) / 32 words of `mask`. Bit t % 32 of word t / 32 is set if token
 * t is allowed. `vocabulary_size` is the model's, which may differ from the tokenizer's. */
bool ls_grammar_matcher_fill_mask(ls_grammar_matcher *matcher, uint32_t *mask, int vocabulary_size,
                                  ls_error *error);

/* Writes up to `most` tokens that spell the text which the grammar forces next, and returns their
 * number, without advancing. They are split as the tokenizer would split them, and the last ones
 * are held back if they could merge with what follows. They never include an end token. */
int ls_grammar_matcher_forced_tokens(ls_grammar_matcher *matcher, int32_t *tokens, int most);

#endif
