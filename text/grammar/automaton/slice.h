/* A slice is a large set of tokens that a state is known to allow without a look at each of them.
 */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_SLICE_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_SLICE_H

#include "text/grammar/automaton/expression.h"

/* The tokens of up to `characters` characters, all of which are from `classes`. */
typedef struct {
    ls_classes classes;
    int characters;
    bool is_maximal; /* the state allows no longer token of these classes */
} ls_token_slice;

/* Returns the largest slice that the form of a state shows, or one with no classes. */
ls_token_slice ls_find_slice(ls_automaton *automaton, ls_rule state);

#endif
