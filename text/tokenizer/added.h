/* Added tokens (the "added_tokens" of tokenizer.json): strings such as <|im_end|> that are matched
 * whole in the text before it is split into words. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_ADDED_H
#define LOCKSTEP_TEXT_TOKENIZER_ADDED_H

#include <stdint.h>

#include "text/tokenizer/pattern.h"

typedef struct {
    ls_buffer content;
    int32_t id;
    bool strips_left, strips_right; /* a match also consumes the white space on that side */
    bool single_word;               /* the token does not match next to a word character */
} ls_added_token;

/* Zero-initialise before use. */
typedef struct {
    ls_added_token *tokens; /* sorted by content after ls_added_sort */
    size_t count, capacity;
    bool is_first_byte[256]; /* whether any token starts with that byte */
} ls_added_set;

/* The set takes ownership of the token's content, which must not be empty. */
void ls_added_insert(ls_added_set *set, ls_added_token token);
/* Call this after the last insertion and before the first search. */
void ls_added_sort(ls_added_set *set);
void ls_added_free(ls_added_set *set);

/* The state of a left-to-right search for added tokens. Start with both offsets at zero. */
typedef struct {
    ls_span text;           /* valid UTF-8 */
    const char *taint;      /* for each byte, whether it came from a request; or NULL */
    const bool *is_control; /* by token id: control tokens, which do not match tainted bytes */
    size_t search_offset;   /* where matching resumes */
    size_t consumed;        /* the text before this offset has been returned or stripped */
} ls_added_search;

/* Returns the next added token (the leftmost match, and the longest there), and sets *plain to the
 * range of ordinary text before it. If none is left, returns NULL with *plain as the rest. White
 * space that a token strips (its "lstrip" and "rstrip") is left out of *plain. */
const ls_added_token *ls_added_next(const ls_added_set *set, ls_added_search *search,
                                    ls_match *plain);

#endif
