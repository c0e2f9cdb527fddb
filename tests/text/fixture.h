/* A small byte-fallback tokenizer that tests alter and load. */
#ifndef LOCKSTEP_TESTS_TEXT_FIXTURE_H
#define LOCKSTEP_TESTS_TEXT_FIXTURE_H

#include <jansson.h>

#include "text/tokenizer/tokenizer.h"

/* The ids below 256 are the bytes' own. MARK is U+2581, which stands for a space. */
enum { BEGIN = 256, MARK, A, B, AA, AAAA, MARK_A, A_E, D_B, SPELLED_SPACE_A, ADDED, ID_COUNT };

/* Parses JSON that has ' in place of ". */
json_t *parse(const char *text);

json_t *fixture_file(void);

ls_tokenizer *load_text(const char *text, ls_error *error);
/* Takes over the file. */
ls_tokenizer *load_file(json_t *file, ls_error *error);

#endif
