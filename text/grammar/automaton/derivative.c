/* A derivative is the union of "terms", one for each way in which the expression can take the byte.
 * The terms are put in a canonical order, which keeps the states of a regular expression finite.
 * Terms that begin alike are merged, so that ambiguous alternatives share their work, as in the
 * graph-structured stack of a GLR parser. */
#include "text/grammar/automaton/derivative.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/grammar/automaton/liveness.h"

enum { SHALLOW = 8, MERGED_LEVELS = 4 }; /* depths of recursion */

/* Returns `left` followed by `right`. If `left` is a sequence, its first part stays outermost, so
 * that the cost of the next step does not grow with the nesting of the text. Alternatives that
 * begin with counts each get their own `right`, so that merge_counts can see them. */
static ls_rule concatenate(ls_automaton *automaton, ls_rule left, ls_rule right) {
    ls_rule others = LS_RULE_NOTHING;
    const ls_expression *part = &automaton->expressions[left];
    while (part->kind == LS_EXPRESSION_CHOICE && part->has_count &&
           ls_automaton_descend(automaton)) {
        left = part->right;
        others = ls_make_choice(automaton, concatenate(automaton, part->left, right), others);
        automaton->depth--;
        part = &automaton->expressions[left];
    }
    if (part->kind == LS_EXPRESSION_SEQUENCE) {
        left = part->left;
        right = ls_make_sequence(automaton, part->right, right);
    }
    return ls_make_choice(automaton, ls_make_sequence(automaton, left, right), others);
}

static ls_rule head_of(const ls_expression *all, ls_rule term) {
    return all[term].kind == LS_EXPRESSION_SEQUENCE ? all[term].left : term;
}

static ls_rule tail_of(const ls_expression *all, ls_rule term) {
    return all[term].kind == LS_EXPRESSION_SEQUENCE ? all[term].right : LS_RULE_EMPTY;
}

static int compare_heads(const void *first, const void *second, void *all) {
    ls_rule a = *(const ls_rule *)first, b = *(const ls_rule *)second;
    int order = head_of(all, a) - head_of(all, b);
    return order ? order : a - b;
}

/* Returns the repeat that a term begins with, or the constant LS_RULE_NOTHING. */
static const ls_expression *repeat_of(const ls_expression *all, ls_rule term) {
    const ls_expression *head = &all[head_of(all, term)];
    return head->kind == LS_EXPRESSION_REPEAT ? head : &all[LS_RULE_NOTHING];
}

static int compare_repeats(const void *first, const void *second, void *all) {
    ls_rule a = *(const ls_rule *)first, b = *(const ls_rule *)second;
    int order = repeat_of(all, a)->left - repeat_of(all, b)->left;
    order = order ? order : tail_of(all, a) - tail_of(all, b);
    return order ? order : repeat_of(all, a)->least - repeat_of(all, b)->least;
}

/* Joins the terms from `base` on that differ only in a leading count: "a{0,3}b|a{2,5}b" becomes
 * "a{0,5}b". Otherwise a pattern like (a{1,50}b?)+ would have a state for each set of counts. */
static void merge_counts(ls_automaton *automaton, size_t base) {
    ls_rule *terms = automaton->terms.items;
    size_t end = automaton->terms.count, kept = base;
    qsort_r(terms + base, end - base, sizeof *terms, compare_repeats, automaton->expressions);
    for (size_t i = base; i < end;) {
        const ls_expression *all = automaton->expressions, *repeat = repeat_of(all, terms[i]);
        ls_rule term = terms[i], tail = tail_of(all, term);
        size_t first = i++;
        int most = repeat->most;
        for (; repeat->left && i < end && tail_of(all, terms[i]) == tail; i++) {
            const ls_expression *next = repeat_of(all, terms[i]);
            if (next->left != repeat->left || next->least - 1 > most)
                break;
            most = LS_MAX(most, next->most);
        }
        if (i > first + 1)
            term = ls_make_sequence(
                automaton, ls_make_repeat(automaton, repeat->left, repeat->least, most), tail);
        terms[kept++] = term;
    }
    automaton->terms.count = kept;
}

/* Replaces the terms from `base` on with their alternatives, each once and in order. */
static void flatten_terms(ls_automaton *automaton, size_t base) {
    ls_rules *terms = &automaton->terms;
    uint32_t visit = ++automaton->last_visit;
    size_t kept = base, counted = 0;
    for (size_t i = base; i < terms->count; i++, automaton->work_left--) {
        ls_expression *term = &automaton->expressions[terms->items[i]];
        if (term->visit == visit || term->liveness == LS_DEAD)
            continue;
        term->visit = visit;
        if (term->kind == LS_EXPRESSION_CHOICE) {
            ls_rules_push(terms, term->left);
            ls_rules_push(terms, term->right);
        } else {
            terms->items[kept++] = terms->items[i];
            counted += term->has_count;
        }
    }
    terms->count = kept;
    if (counted > 1)
        merge_counts(automaton, base);
    qsort_r(terms->items + base, terms->count - base, sizeof(ls_rule), compare_heads,
            automaton->expressions);
}

/* Pops the terms from `base` on, and returns their union. It merges common heads `levels` deep, so
 * that "ab|ac" becomes "a(b|c)". A later derivative merges the rest if it needs to. */
static ls_rule unite_terms(ls_automaton *automaton, size_t base, int levels) {
    ls_rules *terms = &automaton->terms;
    if (terms->count > base + 1 ||
        (terms->count > base && automaton->expressions[terms->items[base]].has_count))
        flatten_terms(automaton, base);
    ls_rule united = LS_RULE_NOTHING;
    while (terms->count > base) {
        size_t last = terms->count - 1, first = last;
        ls_rule term = terms->items[last], head = head_of(automaton->expressions, term);
        while (levels && first > base &&
               head_of(automaton->expressions, terms->items[first - 1]) == head)
            first--;
        if (first < last) {
            for (size_t i = first; i <= last; i++)
                terms->items[i] = tail_of(automaton->expressions, terms->items[i]);
            /* Nested counts lie in the tails, where merge_counts has to reach them. */
            int tail_levels = automaton->expressions[head].has_count ? levels - 1 : 0;
            term = ls_make_sequence(automaton, head, unite_terms(automaton, first, tail_levels));
        }
        terms->count = first;
        united = ls_make_choice(automaton, term, united);
    }
    return united;
}

/* Lets the part of a sequence that follows an empty match take the byte. A large choice after white
 * space is met at each indent, so its derivative is worth remembering. */
static void skip_to(ls_automaton *automaton, ls_rule rest, int byte, ls_byte_set *alike) {
    if (automaton->expressions[rest].kind != LS_EXPRESSION_CHOICE || automaton->depth > SHALLOW) {
        ls_rules_push(&automaton->pending, rest);
        return;
    }
    ls_rule term = ls_derive(automaton, rest, byte, alike);
    if (term != LS_RULE_NOTHING)
        ls_rules_push(&automaton->terms, term);
}

/* Returns the term that `rule` itself gives. Its parts that can also take the byte are left on the
 * pending stack, so that long chains need no recursion. */
static ls_rule derive_term(ls_automaton *automaton, ls_rule rule, int byte, ls_byte_set *alike) {
    const ls_expression *expression = &automaton->expressions[rule];
    ls_expression_kind kind = expression->kind;
    ls_rule left = expression->left, right = expression->right;
    int least = expression->least, most = expression->most;
    if (kind == LS_EXPRESSION_BYTE)
        return ls_derive(automaton, rule, byte, alike);
    if (kind == LS_EXPRESSION_CHOICE || kind == LS_EXPRESSION_CHARACTER ||
        kind == LS_EXPRESSION_REFERENCE) {
        ls_rules_push(&automaton->pending, right);
        ls_rules_push(&automaton->pending, left);
        return LS_RULE_NOTHING;
    }
    if (kind == LS_EXPRESSION_SEQUENCE && automaton->expressions[left].nullable)
        skip_to(automaton, right, byte, alike);
    ls_rule rest = ls_derive(automaton, left, byte, alike);
    if (rest == LS_RULE_NOTHING)
        return rest;
    switch (kind) {
    case LS_EXPRESSION_SEQUENCE:
        return concatenate(automaton, rest, right);
    case LS_EXPRESSION_REPEAT:
        most -= most != LS_UNBOUNDED;
        return concatenate(automaton, rest,
                           ls_make_repeat(automaton, left, LS_MAX(least - 1, 0), most));
    case LS_EXPRESSION_INTERSECTION:
        return ls_make_intersection(automaton, rest, ls_derive(automaton, right, byte, alike));
    default:
        return ls_make_difference(automaton, rest, ls_derive(automaton, right, byte, alike));
    }
}

static ls_edge work_out_edge(ls_automaton *automaton, ls_rule rule, int byte) {
    ls_edge edge = {.bytes = LS_ALL_BYTES};
    ls_rules *pending = &automaton->pending;
    size_t pending_base = pending->count, term_base = automaton->terms.count;
    uint32_t visit = ++automaton->last_visit;
    ls_rules_push(pending, rule);
    while (pending->count > pending_base && --automaton->work_left >= 0) {
        ls_rule part = pending->items[--pending->count];
        ls_expression *expression = &automaton->expressions[part];
        if (!ls_bytes_has(&expression->first, byte)) {
            edge.bytes = ls_bytes_without(edge.bytes, expression->first);
        } else if (expression->visit != visit && expression->liveness != LS_DEAD) {
            expression->visit = visit;
            ls_rule term = derive_term(automaton, part, byte, &edge.bytes);
            if (term != LS_RULE_NOTHING)
                ls_rules_push(&automaton->terms, term);
        }
    }
    pending->count = pending_base;
    edge.target = unite_terms(automaton, term_base, MERGED_LEVELS);
    return edge;
}

/* Returns the new edge, or NULL if the work is used up. It goes last in the list, since the walk of
 * the token trie comes to ASCII first, and needs it most. */
static const ls_edge *add_edge(ls_automaton *automaton, ls_rule rule, int byte) {
    if (!ls_automaton_descend(automaton))
        return NULL;
    ls_edge edge = work_out_edge(automaton, rule, byte);
    automaton->depth--;
    if (ls_out_of_work(automaton))
        return NULL;
    automaton->edges = ls_reserve(automaton->edges, &automaton->edge_capacity,
                                  automaton->edge_count + 1, sizeof edge);
    int32_t *link = &automaton->expressions[rule].first_edge;
    while (*link)
        link = &automaton->edges[*link].next;
    *link = (int32_t)automaton->edge_count++;
    automaton->edges[*link] = edge;
    return &automaton->edges[*link];
}

ls_rule ls_derive(ls_automaton *automaton, ls_rule rule, int byte, ls_byte_set *alike) {
    const ls_expression *expression = &automaton->expressions[rule];
    if (!ls_bytes_has(&expression->first, byte)) {
        *alike = ls_bytes_without(*alike, expression->first);
        return LS_RULE_NOTHING;
    }
    if (expression->kind == LS_EXPRESSION_BYTE) {
        *alike = ls_bytes_and(*alike, expression->first);
        return LS_RULE_EMPTY;
    }
    const ls_edge *edge = ls_find_edge(automaton, expression, byte);
    if (!edge)
        edge = add_edge(automaton, rule, byte);
    if (!edge)
        return LS_RULE_NOTHING;
    *alike = ls_bytes_and(*alike, edge->bytes);
    return edge->target;
}

ls_rule ls_step_slowly(ls_automaton *automaton, ls_rule state, int byte) {
    ls_byte_set alike = LS_ALL_BYTES;
    ls_rule next = ls_derive(automaton, state, byte, &alike);
    return ls_is_live(automaton, next) ? next : LS_RULE_NOTHING;
}

ls_rule ls_step_bytes(ls_automaton *automaton, ls_rule state, ls_span bytes) {
    for (size_t i = 0; i < bytes.bytes && state != LS_RULE_NOTHING; i++)
        state = ls_step_byte(automaton, state, (uint8_t)bytes.text[i]);
    return state;
}
