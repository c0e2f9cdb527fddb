/* A byte-level tokenizer for the tests of grammars, and random regular expressions. */
#ifndef LOCKSTEP_TESTS_TEXT_GRAMMAR_FIXTURE_H
#define LOCKSTEP_TESTS_TEXT_GRAMMAR_FIXTURE_H

#include "text/grammar/builder.h"
#include "text/grammar/matcher.h"
#include "text/tokenizer/tokenizer.h"

/* Loads a tokenizer with a token for every byte but `missing_byte`, which may be -1. It also has
 * some words, random tokens of which many split a character, the special tokens <|end|> and
 * <|call|>, and the ordinary added token <tool>. */
ls_tokenizer *load_byte_level(int missing_byte);

/* Appends up to `most` characters of the small alphabet that the random tokens and expressions use.
 */
void append_random_text(ls_buffer *text, int most);
/* Returns a random expression that ECMA-262 and PCRE2 read alike. The caller frees it. */
char *random_regex(void);

/* Returns whether the grammar matches the whole text. */
bool grammar_matches(const ls_grammar *grammar, ls_span text);

#endif
