/* Tells the expressions that match some text from those that match none. A mask allows only the
 * tokens that lead to the former, and so never leads into a dead end. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_LIVENESS_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_LIVENESS_H

#include "text/grammar/automaton/expression.h"

/* Returns whether the rule matches any text. */
bool ls_is_live(ls_automaton *automaton, ls_rule rule);
/* Settles the liveness of all expressions. It must be called once the references are defined. */
void ls_settle_liveness(ls_automaton *automaton);

#endif
