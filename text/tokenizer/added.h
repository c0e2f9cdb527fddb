/* Added tokens: strings that are picked out of the text whole, before it is cut into words. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_ADDED_H
#define LOCKSTEP_TEXT_TOKENIZER_ADDED_H

#include <stdint.h>

#include "text/tokenizer/pattern.h"

typedef struct {
    ls_buffer content;
    int32_t id;
    bool strips_left, strips_right; /* it swallows the white space on that side */
    bool single_word;               /* it does not count next to a word character */
} ls_added_token;

/* Start from zeros. */
typedef struct {
    ls_added_token *tokens; /* sorted by content, once sealed */
    size_t count, capacity;
    bool first_bytes[256];
} ls_added_set;

/* Takes over the token's content, which is not empty. */
void ls_added_insert(ls_added_set *set, ls_added_token token);
/* Comes between the last insertion and the first search. */
void ls_added_seal(ls_added_set *set);
void ls_added_free(ls_added_set *set);

/* A walk through valid UTF-8. Leave the last two zero. */
typedef struct {
    ls_span text;
    const char *marks;    /* or NULL; a token with a typed byte does not count... */
    const bool *controls; /* ...if its id is set here */
    size_t searched, taken;
} ls_added_search;

/* Gives the plain text before the next token, leftmost and then longest, and that token. At the
 * end it gives the rest of the text and NULL. */
const ls_added_token *ls_added_next(const ls_added_set *set, ls_added_search *search,
                                    ls_match *plain);

#endif
