/* An expression's operands settle its liveness, except in an intersection or a difference. There a
 * search through the derivatives has to find a match, or run out of states. */
#include "text/grammar/automaton/liveness.h"

#include <stdlib.h>

#include "text/grammar/automaton/derivative.h"

/* A state that the search for a match has reached, and the one that it came from. */
typedef struct {
    ls_rule state;
    int32_t parent; /* an index into the reached states, or -1 */
} reached_state;

typedef struct {
    reached_state *reached;
    size_t count, capacity;
    ls_rules frontier; /* indices into `reached`, with the most promising on top */
} match_search;

static void reach(ls_automaton *automaton, match_search *search, ls_rule state, int32_t parent) {
    automaton->expressions[state].liveness = LS_BEING_SEARCHED;
    search->reached =
        ls_reserve(search->reached, &search->capacity, search->count + 1, sizeof *search->reached);
    search->reached[search->count] = (reached_state){state, parent};
    ls_rules *frontier = &search->frontier;
    ls_rules_push(frontier, (int32_t)search->count++);
    /* Of the states after one parent, try first the one that may have the shortest match. */
    if (frontier->count < 2)
        return;
    int32_t *top = &frontier->items[frontier->count - 1], index = top[0];
    reached_state rival = search->reached[top[-1]];
    if (rival.parent == parent &&
        automaton->expressions[rival.state].shortest <= automaton->expressions[state].shortest) {
        top[0] = top[-1];
        top[-1] = index;
    }
}

/* Returns whether a state has a derivative that is known to be live. It queues the unknown ones. */
static bool expand(ls_automaton *automaton, match_search *search, int32_t index) {
    ls_rule state = search->reached[index].state;
    ls_byte_set untried = automaton->expressions[state].first;
    for (int byte; (byte = ls_bytes_lowest(untried)) >= 0 && --automaton->work_left >= 0;) {
        ls_byte_set alike = LS_ALL_BYTES;
        ls_rule next = ls_derive(automaton, state, byte, &alike);
        untried = ls_bytes_without(untried, alike);
        if (automaton->expressions[next].liveness == LS_LIVE)
            return true;
        if (automaton->expressions[next].liveness == LS_LIVENESS_UNKNOWN)
            reach(automaton, search, next, index);
    }
    return false;
}

/* Settles a rule's liveness by a depth-first search of its derivatives. If that finds a match, the
 * states on the way to it are live; if not, all that it reached are dead. */
static void search_for_match(ls_automaton *automaton, ls_rule rule) {
    match_search search = {0};
    int32_t found = -1;
    reach(automaton, &search, rule, -1);
    while (found < 0 && search.frontier.count && !ls_out_of_work(automaton)) {
        int32_t index = search.frontier.items[--search.frontier.count];
        found = expand(automaton, &search, index) ? index : -1;
    }
    bool is_dead = found < 0 && !ls_out_of_work(automaton);
    for (size_t i = 0; i < search.count; i++)
        automaton->expressions[search.reached[i].state].liveness =
            is_dead ? LS_DEAD : LS_LIVENESS_UNKNOWN;
    for (; found >= 0; found = search.reached[found].parent)
        automaton->expressions[search.reached[found].state].liveness = LS_LIVE;
    free(search.reached);
    free(search.frontier.items);
}

/* Records what the operands say about a rule's liveness, and returns whether it is now known. */
static bool infer_liveness(ls_automaton *automaton, ls_rule rule) {
    ls_expression *expression = &automaton->expressions[rule];
    if (expression->liveness == LS_LIVENESS_UNKNOWN)
        expression->liveness = ls_liveness_from_operands(automaton, expression);
    return expression->liveness != LS_LIVENESS_UNKNOWN;
}

bool ls_is_live(ls_automaton *automaton, ls_rule rule) {
    if (!infer_liveness(automaton, rule) && ls_automaton_descend(automaton)) {
        ls_expression expression = automaton->expressions[rule];
        /* Following a reference's definition here could go round in circles. */
        if (expression.kind != LS_EXPRESSION_REFERENCE) {
            ls_is_live(automaton, expression.left);
            if (!infer_liveness(automaton, rule) && expression.kind != LS_EXPRESSION_DIFFERENCE)
                ls_is_live(automaton, expression.right);
        }
        if (!infer_liveness(automaton, rule))
            search_for_match(automaton, rule);
        automaton->depth--;
    }
    return automaton->expressions[rule].liveness == LS_LIVE;
}

void ls_settle_liveness(ls_automaton *automaton) {
    ls_rules unknown = {0};
    for (ls_rule rule = 0, end = (ls_rule)automaton->count; rule < end; rule++) {
        ls_expression_kind kind = automaton->expressions[rule].kind;
        if (kind == LS_EXPRESSION_INTERSECTION || kind == LS_EXPRESSION_DIFFERENCE)
            ls_is_live(automaton, rule);
        else if (!infer_liveness(automaton, rule))
            ls_rules_push(&unknown, rule);
    }
    /* The least fixed point: a rule that can only be matched through itself is dead. */
    for (size_t before = 0; before != unknown.count && !ls_out_of_work(automaton);) {
        before = unknown.count;
        automaton->work_left -= (int64_t)before / 4;
        unknown.count = 0;
        for (size_t i = 0; i < before; i++)
            if (!infer_liveness(automaton, unknown.items[i]))
                unknown.items[unknown.count++] = unknown.items[i];
    }
    for (size_t i = 0; i < unknown.count; i++)
        automaton->expressions[unknown.items[i]].liveness = LS_DEAD;
    free(unknown.items);
}
