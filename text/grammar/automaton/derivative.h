/* The automaton's transitions, which are worked out when they are first needed. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_DERIVATIVE_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_DERIVATIVE_H

#include "text/grammar/automaton/expression.h"

/* Returns the derivative of `rule` by `byte`, which may be dead. It also narrows `alike` to bytes
 * that give the same derivative, so that one call serves them all. */
ls_rule ls_derive(ls_automaton *automaton, ls_rule rule, int byte, ls_byte_set *alike);

/* Returns whether the rule matches any text. */
bool ls_is_live(ls_automaton *automaton, ls_rule rule);
/* Settles the liveness of all expressions. It must be called once the references are defined. */
void ls_settle_liveness(ls_automaton *automaton);

/* Returns the state after a byte, or LS_RULE_NOTHING if no match goes on that way. */
ls_rule ls_step_byte(ls_automaton *automaton, ls_rule state, int byte);
/* Does the same for several bytes. */
ls_rule ls_step_bytes(ls_automaton *automaton, ls_rule state, ls_span bytes);

#endif
