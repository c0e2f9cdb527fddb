/* Checks a grammar's matcher along a path that the fuzzer chooses. */
#ifndef LOCKSTEP_TESTS_FUZZ_WALK_H
#define LOCKSTEP_TESTS_FUZZ_WALK_H

#include "tests/fuzz/fuzz.h"
#include "tests/text/grammar_fixture.h"

const ls_tokenizer *walk_tokenizer(void);

/* Checks that a compiler's error has a message, in valid UTF-8. */
void check_error(const ls_error *error);

/* Takes one allowed token for each byte of `choices`, and checks the matcher's calls against one
 * another at each. Appends the text, and returns whether it is a complete match. */
bool walk(const ls_grammar *grammar, ls_span choices, ls_buffer *text);

/* Returns whether the grammar matches the text, or its matcher gives up. */
bool may_match(const ls_grammar *grammar, ls_span text);

#endif
