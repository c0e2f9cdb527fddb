/* The sets of characters that a regular expression names. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_REGEX_CLASSES_H
#define LOCKSTEP_TEXT_GRAMMAR_REGEX_CLASSES_H

#include "text/unicode.h"

/* A growing list of ranges, which may overlap. Zero-initialise it, and free `items`. */
typedef struct {
    ls_code_range *items;
    size_t count, capacity;
} ls_ranges;

void ls_ranges_add(ls_ranges *ranges, int32_t first, int32_t last);
void ls_ranges_negate(ls_ranges *ranges);
/* Adds the other cases of the letters. Returns the number of characters that it looked at. */
int ls_ranges_add_other_cases(ls_ranges *ranges);

/* Adds the class of \d, \s or \w, as ECMA-262 defines it. `letter` is in lower case. */
void ls_ranges_add_escape(ls_ranges *ranges, int letter);
/* Adds the class of \p{name}, or returns false if there is no such Unicode property. */
bool ls_ranges_add_property(ls_ranges *ranges, ls_span name);

#endif
