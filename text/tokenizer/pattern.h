/* The patterns of tokenizer.json: literal strings and regular expressions. The expressions are
 * written for the Oniguruma engine, and are translated here for PCRE2. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_PATTERN_H
#define LOCKSTEP_TEXT_TOKENIZER_PATTERN_H

#include "base/span.h"
#include "lockstep/error.h"

typedef struct ls_pattern ls_pattern;

/* Compiles a pattern. Fails on syntax that Oniguruma and PCRE2 interpret differently, and on a
 * pattern that can match empty text. */
ls_pattern *ls_pattern_create(ls_span source, bool literal, ls_error *error);
void ls_pattern_destroy(ls_pattern *pattern);

/* Match state for one thread. Its backtracking limit suits texts of up to `text_bytes`. */
typedef struct ls_matcher ls_matcher;
ls_matcher *ls_matcher_create(size_t text_bytes);
void ls_matcher_destroy(ls_matcher *matcher);

typedef struct {
    size_t begin, end;
} ls_match;

/* Finds the first match at or after offset `from`; `text` must be valid UTF-8. If there is none,
 * *match is the empty range at the end of the text. Fails if the backtracking limit is reached. */
bool ls_pattern_find(const ls_pattern *pattern, ls_matcher *matcher, ls_span text, size_t from,
                     ls_match *match, ls_error *error);

#endif
