/* The characters that Unicode 15.0, 15.1 and 16.0 added. The tokenizers library's regular
 * expressions know their categories, but the PCRE2 in Debian 12 and Ubuntu 22.04 does not. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_RECENT_H
#define LOCKSTEP_TEXT_TOKENIZER_RECENT_H

#include "text/unicode.h"

typedef struct {
    ls_code_range range;
    char category[3];
} ls_recent_range;

/* The ranges are in ascending order. */
extern const ls_recent_range ls_recent_ranges[];
extern const int ls_recent_range_count;

/* Returns the general category, such as "Lo", of a character that Unicode 15 or 16 added, or NULL
 * for any other character. */
const char *ls_recent_category(int32_t character);

#endif
