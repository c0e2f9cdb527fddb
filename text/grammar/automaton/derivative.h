/* The automaton's transitions, which are worked out when they are first needed. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_DERIVATIVE_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_DERIVATIVE_H

#include "text/grammar/automaton/expression.h"

/* Returns the derivative of `rule` by `byte`, which may be dead. It also narrows `alike` to bytes
 * that give the same derivative, so that one call serves them all. */
ls_rule ls_derive(ls_automaton *automaton, ls_rule rule, int byte, ls_byte_set *alike);

/* Returns the edge that an expression already has for a byte, or NULL. */
static inline const ls_edge *ls_find_edge(const ls_automaton *automaton,
                                          const ls_expression *expression, int byte) {
    for (int32_t index = expression->first_edge; index; index = automaton->edges[index].next)
        if (ls_bytes_has(&automaton->edges[index].bytes, byte))
            return &automaton->edges[index];
    return NULL;
}

/* The part of ls_step_byte for a step that is not yet known to be live. */
ls_rule ls_step_slowly(ls_automaton *automaton, ls_rule state, int byte);

/* Returns the state after a byte, or LS_RULE_NOTHING if no match goes on that way. */
static inline ls_rule ls_step_byte(ls_automaton *automaton, ls_rule state, int byte) {
    const ls_expression *expression = &automaton->expressions[state];
    if (!ls_bytes_has(&expression->first, byte))
        return LS_RULE_NOTHING;
    const ls_edge *edge = ls_find_edge(automaton, expression, byte);
    if (edge && automaton->expressions[edge->target].liveness == LS_LIVE)
        return edge->target;
    return ls_step_slowly(automaton, state, byte);
}

/* Does the same for several bytes. */
ls_rule ls_step_bytes(ls_automaton *automaton, ls_rule state, ls_span bytes);

#endif
