/* A small byte-fallback tokenizer that tests can modify and load. */
#ifndef LOCKSTEP_TESTS_TEXT_FIXTURE_H
#define LOCKSTEP_TESTS_TEXT_FIXTURE_H

#include <jansson.h>

#include "text/tokenizer/tokenizer.h"

/* The fixture's token ids. Ids below 256 are the byte-fallback tokens. BEGIN is <s>, and MARK is
 * U+2581, which stands for a space. */
enum { BEGIN = 256, MARK, A, B, AA, AAAA, MARK_A, A_E, D_B, SPELLED_SPACE_A, ADDED, ID_COUNT };

/* Parses JSON that is written with ' in place of ". */
json_t *parse(const char *text);

/* Returns a new copy of the fixture's tokenizer.json. */
json_t *fixture_file(void);

/* Loads a tokenizer from the text of a tokenizer.json. */
ls_tokenizer *load_text(const char *text, ls_error *error);
/* Loads a tokenizer from parsed JSON, and takes ownership of `file`. */
ls_tokenizer *load_file(json_t *file, ls_error *error);

#endif
