/* The patterns of tokenizer.json: literal strings, and regular expressions in the dialect of
 * Oniguruma, which are translated for PCRE2. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_PATTERN_H
#define LOCKSTEP_TEXT_TOKENIZER_PATTERN_H

#include "lockstep/error.h"
#include "text/span.h"

typedef struct ls_pattern ls_pattern;

/* Refuses syntax that the two dialects read differently, and a pattern that matches empty text. */
ls_pattern *ls_pattern_create(ls_span source, bool literal, ls_error *error);
void ls_pattern_destroy(ls_pattern *pattern);

/* One thread's working memory, for searches in a text of `text_bytes` and in its parts. */
typedef struct ls_matcher ls_matcher;
ls_matcher *ls_matcher_create(size_t text_bytes);
void ls_matcher_destroy(ls_matcher *matcher);

typedef struct {
    size_t begin, end;
} ls_match;

/* Finds the first match at or after `from` in valid UTF-8. If there is none, the match is empty
 * and stands at the text's end. Fails when a pattern backtracks without bound. */
bool ls_pattern_find(const ls_pattern *pattern, ls_matcher *matcher, ls_span text, size_t from,
                     ls_match *match, ls_error *error);

#endif
