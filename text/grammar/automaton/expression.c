#include "text/grammar/automaton/expression.h"

#include <stdlib.h>

#include "base/numbers.h"

enum { CONSTANT_COUNT = 2, MAX_DEPTH = 1000, MAX_ENTRIES = 1 << 20, LEAST_SLOTS = 1024 };

static uint64_t hash_of(const ls_expression *expression) {
    if (expression->kind == LS_EXPRESSION_BYTE)
        return ls_digest(0, &expression->first, sizeof expression->first);
    uint64_t operands = (uint64_t)expression->left << 32 | (uint32_t)expression->right;
    uint64_t counts = (uint64_t)expression->least << 32 | (uint32_t)expression->most;
    return ls_mix(operands + ls_mix(counts * 16 + expression->kind));
}

static bool are_equal(const ls_expression *a, const ls_expression *b) {
    return a->kind == b->kind && a->left == b->left && a->right == b->right &&
           a->least == b->least && a->most == b->most &&
           (a->kind != LS_EXPRESSION_BYTE || memcmp(&a->first, &b->first, sizeof a->first) == 0);
}

/* Returns the slot that has the expression, or else the free one where it belongs. */
static ls_rule *find_slot(const ls_automaton *automaton, const ls_expression *expression) {
    size_t slot = hash_of(expression) & automaton->slot_mask;
    while (automaton->slots[slot] &&
           !are_equal(&automaton->expressions[automaton->slots[slot]], expression))
        slot = (slot + 1) & automaton->slot_mask;
    return &automaton->slots[slot];
}

static void rebuild_slots(ls_automaton *automaton) {
    size_t slot_count = LEAST_SLOTS;
    while (slot_count < 4 * automaton->count)
        slot_count *= 2;
    free(automaton->slots);
    automaton->slots = ls_alloc(slot_count, sizeof *automaton->slots);
    automaton->slot_mask = slot_count - 1;
    for (ls_rule rule = CONSTANT_COUNT; (size_t)rule < automaton->count; rule++)
        *find_slot(automaton, &automaton->expressions[rule]) = rule;
}

static void forget_derivatives(ls_automaton *automaton) {
    for (size_t i = 0; i < automaton->count; i++)
        automaton->expressions[i].first_edge = automaton->expressions[i].visit = 0;
    free(automaton->edges);
    automaton->edges = NULL;
    automaton->edge_capacity = automaton->last_visit = 0;
    automaton->edge_count = 1; /* because 0 ends a list */
    rebuild_slots(automaton);
}

void ls_automaton_init(ls_automaton *automaton, const ls_token_trie *trie, const void *expressions,
                       size_t count) {
    *automaton = (ls_automaton){.trie = trie, .count = LS_MAX(count, CONSTANT_COUNT)};
    ls_expression *all = ls_reserve(NULL, &automaton->capacity, automaton->count, sizeof *all);
    if (count)
        memcpy(all, expressions, count * sizeof *all);
    all[LS_RULE_NOTHING] =
        (ls_expression){.liveness = LS_DEAD, .finite = true, .shortest_is_exact = true};
    all[LS_RULE_EMPTY] = (ls_expression){
        .liveness = LS_LIVE, .finite = true, .shortest_is_exact = true, .nullable = true};
    automaton->expressions = all;
    forget_derivatives(automaton);
}

void ls_automaton_free(ls_automaton *automaton) {
    free(automaton->expressions);
    free(automaton->slots);
    free(automaton->edges);
    free(automaton->pending.items);
    free(automaton->terms.items);
}

size_t ls_automaton_bytes(const ls_automaton *automaton) {
    return automaton->capacity * sizeof(ls_expression) +
           automaton->edge_capacity * sizeof(ls_edge) +
           (automaton->slot_mask + 1 + automaton->pending.capacity + automaton->terms.capacity) *
               sizeof(ls_rule);
}

void ls_automaton_collect(ls_automaton *automaton, ls_rule *const *roots, size_t root_count) {
    ls_expression *all = automaton->expressions;
    /* An entry is first a mark that the expression is reached, and then its new number. */
    ls_rule *renumbered = ls_alloc(automaton->count, sizeof *renumbered);
    ls_rules *pending = &automaton->pending;
    for (size_t i = 0; i < root_count; i++)
        ls_rules_push(pending, *roots[i]);
    renumbered[LS_RULE_NOTHING] = renumbered[LS_RULE_EMPTY] = 1;
    while (pending->count) {
        ls_rule rule = pending->items[--pending->count];
        if (renumbered[rule])
            continue;
        renumbered[rule] = 1;
        ls_rules_push(pending, all[rule].left);
        ls_rules_push(pending, all[rule].right);
    }
    ls_rule kept = 0;
    for (size_t old = 0; old < automaton->count; old++)
        if (renumbered[old]) {
            all[kept] = all[old];
            renumbered[old] = kept++;
        }
    for (ls_rule rule = 0; rule < kept; rule++) {
        all[rule].left = renumbered[all[rule].left];
        all[rule].right = renumbered[all[rule].right];
    }
    for (size_t i = 0; i < root_count; i++)
        *roots[i] = renumbered[*roots[i]];
    free(renumbered);
    automaton->count = (size_t)kept;
    automaton->capacity = LS_MIN(automaton->capacity, 2 * automaton->count + LEAST_SLOTS);
    automaton->expressions = ls_resize(all, automaton->capacity, sizeof *all);
    forget_derivatives(automaton);
}

bool ls_automaton_descend(ls_automaton *automaton) {
    if (automaton->depth >= MAX_DEPTH || automaton->edge_count >= MAX_ENTRIES)
        automaton->work_left = -1;
    if (--automaton->work_left < 0)
        return false;
    automaton->depth++;
    return true;
}

/* Returns what the length of its shortest match says about a pattern within a limit on length. */
static ls_liveness liveness_within(const ls_expression *pattern, const ls_expression *limit) {
    if (pattern->shortest > limit->most)
        return LS_DEAD;
    return pattern->shortest_is_exact && pattern->shortest >= limit->least ? LS_LIVE
                                                                           : LS_LIVENESS_UNKNOWN;
}

ls_liveness ls_liveness_from_operands(const ls_automaton *automaton,
                                      const ls_expression *expression) {
    if (expression->nullable)
        return LS_LIVE;
    const ls_expression *all = automaton->expressions;
    ls_liveness left = all[expression->left].liveness, right = all[expression->right].liveness;
    bool has_dead = left == LS_DEAD || right == LS_DEAD,
         has_live = left == LS_LIVE || right == LS_LIVE;
    switch (expression->kind) {
    case LS_EXPRESSION_BYTE:
        return LS_LIVE;
    case LS_EXPRESSION_SEQUENCE:
        if (has_dead)
            return LS_DEAD;
        return left == LS_LIVE && right == LS_LIVE ? LS_LIVE : LS_LIVENESS_UNKNOWN;
    case LS_EXPRESSION_CHOICE:
        if (has_live)
            return LS_LIVE;
        return left == LS_DEAD && right == LS_DEAD ? LS_DEAD : LS_LIVENESS_UNKNOWN;
    case LS_EXPRESSION_INTERSECTION:
        if (!has_dead && ls_limits_only_length(automaton, expression->right))
            return liveness_within(&all[expression->left], &all[expression->right]);
        return has_dead ? LS_DEAD : LS_LIVENESS_UNKNOWN;
    case LS_EXPRESSION_DIFFERENCE:
        return left == LS_DEAD ? LS_DEAD : LS_LIVENESS_UNKNOWN;
    default:
        return left == LS_BEING_SEARCHED ? LS_LIVENESS_UNKNOWN : left;
    }
}

/* Works out the properties of a new expression from those of its operands. */
static void describe(const ls_automaton *automaton, ls_expression *new) {
    const ls_expression *left = &automaton->expressions[new->left];
    const ls_expression *right = &automaton->expressions[new->right];
    int64_t shortest = 1;
    int highest_count = new->most == LS_UNBOUNDED ? new->least : new->most;
    new->finite = left->finite && right->finite;
    new->shortest_is_exact = left->shortest_is_exact &&
                             right->shortest_is_exact &&new->kind < LS_EXPRESSION_INTERSECTION;
    switch (new->kind) {
    case LS_EXPRESSION_CHARACTER:
        new->first = left->first;
        break;
    case LS_EXPRESSION_SEQUENCE:
        new->first = left->nullable ? ls_bytes_or(left->first, right->first) : left->first;
        new->nullable = left->nullable && right->nullable;
        new->classes =
            (right->nullable ? left->classes : 0) | (left->nullable ? right->classes : 0);
        new->has_count = left->has_count;
        new->has_long_count = left->has_long_count;
        shortest = left->shortest + right->shortest;
        break;
    case LS_EXPRESSION_CHOICE:
        new->first = ls_bytes_or(left->first, right->first);
        new->nullable = left->nullable || right->nullable;
        new->classes = left->classes | right->classes;
        new->has_count = left->has_count || right->has_count;
        new->has_long_count = left->has_long_count || right->has_long_count;
        shortest = LS_MIN(left->shortest, right->shortest);
        break;
    case LS_EXPRESSION_REPEAT:
        new->first = left->first;
        new->nullable = new->least == 0;
        new->classes = new->least <= 1 ? left->classes : 0;
        new->finite = left->finite &&new->most != LS_UNBOUNDED;
        new->has_count = highest_count > 1;
        new->has_long_count = highest_count > automaton->trie->longest_bytes;
        shortest = (int64_t)left->shortest * new->least;
        break;
    case LS_EXPRESSION_INTERSECTION:
        new->first = ls_bytes_and(left->first, right->first);
        new->nullable = left->nullable && right->nullable;
        new->classes = left->classes & right->classes;
        new->finite = left->finite || right->finite;
        shortest = LS_MAX(left->shortest, right->shortest);
        break;
    case LS_EXPRESSION_DIFFERENCE:
        new->first = left->first;
        new->nullable = left->nullable && !right->nullable;
        new->finite = left->finite;
        shortest = left->shortest;
        break;
    case LS_EXPRESSION_REFERENCE:
        new->first = LS_ALL_BYTES;
        new->finite = false;
        break;
    default:
        break;
    }
    new->shortest_is_exact &= shortest < UINT16_MAX;
    new->shortest = (uint16_t)LS_MIN(shortest, UINT16_MAX);
    if (new->kind != LS_EXPRESSION_REFERENCE)
        new->liveness = ls_liveness_from_operands(automaton, new);
}

/* Returns the number of the expression, which is added if it is new. */
static ls_rule intern(ls_automaton *automaton, ls_expression expression) {
    if (automaton->count >= MAX_ENTRIES)
        automaton->work_left = -1;
    if (--automaton->work_left < 0)
        return LS_RULE_NOTHING;
    ls_rule *slot = find_slot(automaton, &expression);
    if (*slot)
        return *slot;
    describe(automaton, &expression);
    ls_rule rule = *slot = (ls_rule)automaton->count++;
    automaton->expressions = ls_reserve(automaton->expressions, &automaton->capacity,
                                        automaton->count, sizeof expression);
    automaton->expressions[rule] = expression;
    if (2 * automaton->count > automaton->slot_mask)
        rebuild_slots(automaton);
    return rule;
}

static ls_rule intern_pair(ls_automaton *automaton, ls_expression_kind kind, ls_rule left,
                           ls_rule right) {
    return intern(automaton, (ls_expression){.kind = kind, .left = left, .right = right});
}

ls_rule ls_make_byte(ls_automaton *automaton, ls_byte_set bytes) {
    if (ls_bytes_lowest(bytes) < 0)
        return LS_RULE_NOTHING;
    return intern(automaton, (ls_expression){.kind = LS_EXPRESSION_BYTE, .first = bytes});
}

ls_rule ls_make_character(ls_automaton *automaton, ls_rule spelling, int set, ls_classes classes) {
    if (spelling == LS_RULE_NOTHING)
        return LS_RULE_NOTHING;
    return intern(automaton, (ls_expression){.kind = LS_EXPRESSION_CHARACTER,
                                             .left = spelling,
                                             .label = set,
                                             .classes = classes});
}

ls_rule ls_make_sequence(ls_automaton *automaton, ls_rule left, ls_rule right) {
    if (left == LS_RULE_NOTHING || right == LS_RULE_EMPTY)
        return left;
    if (right == LS_RULE_NOTHING || left == LS_RULE_EMPTY)
        return right;
    return intern_pair(automaton, LS_EXPRESSION_SEQUENCE, left, right);
}

ls_rule ls_make_choice(ls_automaton *automaton, ls_rule left, ls_rule right) {
    if (left == right || right == LS_RULE_NOTHING)
        return left;
    if (left == LS_RULE_NOTHING)
        return right;
    return intern_pair(automaton, LS_EXPRESSION_CHOICE, left, right);
}

ls_rule ls_make_repeat(ls_automaton *automaton, ls_rule body, int least, int most) {
    if (least > most || (body == LS_RULE_NOTHING && least > 0))
        return LS_RULE_NOTHING;
    if (most == 0 || body == LS_RULE_NOTHING || body == LS_RULE_EMPTY)
        return LS_RULE_EMPTY;
    bool nullable = automaton->expressions[body].nullable;
    if (most == 1 && (least == 1 || nullable))
        return body;
    return intern(automaton, (ls_expression){.kind = LS_EXPRESSION_REPEAT,
                                             .left = body,
                                             .least = nullable ? 0 : least,
                                             .most = most});
}

/* Returns whether a rule is any text, or is a derivative that has that as one of its terms. This is
 * what a lookahead or a search becomes once it has found its match. */
static bool is_any_text(ls_automaton *automaton, ls_rule rule) {
    const ls_expression *all = automaton->expressions;
    for (; all[rule].nullable; rule = all[rule].right, automaton->work_left--) {
        bool is_last = all[rule].kind != LS_EXPRESSION_CHOICE;
        ls_rule term = is_last ? rule : all[rule].left;
        if (all[term].nullable && all[term].most == LS_UNBOUNDED &&
            ls_limits_only_length(automaton, term))
            return true;
        if (is_last)
            break;
    }
    return false;
}

ls_rule ls_make_intersection(ls_automaton *automaton, ls_rule left, ls_rule right) {
    const ls_expression *a = &automaton->expressions[left], *b = &automaton->expressions[right];
    if (left == right || is_any_text(automaton, right))
        return left;
    if (is_any_text(automaton, left))
        return right;
    if (ls_bytes_lowest(ls_bytes_and(a->first, b->first)) < 0)
        return a->nullable && b->nullable ? LS_RULE_EMPTY : LS_RULE_NOTHING;
    return intern_pair(automaton, LS_EXPRESSION_INTERSECTION, left, right);
}

ls_rule ls_make_difference(ls_automaton *automaton, ls_rule left, ls_rule right) {
    if (left == right || left == LS_RULE_NOTHING || is_any_text(automaton, right))
        return LS_RULE_NOTHING;
    if (left == LS_RULE_EMPTY)
        return automaton->expressions[right].nullable ? LS_RULE_NOTHING : LS_RULE_EMPTY;
    if (right == LS_RULE_NOTHING)
        return left;
    return intern_pair(automaton, LS_EXPRESSION_DIFFERENCE, left, right);
}

ls_rule ls_make_reference(ls_automaton *automaton, int label) {
    return intern(automaton, (ls_expression){.kind = LS_EXPRESSION_REFERENCE, .label = label});
}
