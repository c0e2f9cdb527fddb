/* A slice comes from a repeat of some set of characters at the start of a state. It may leave out
 * tokens that the state allows, since the walk of the trie finds those, but must have no others. */
#include "text/grammar/automaton/slice.h"

#include "base/numbers.h"
#include "text/grammar/automaton/derivative.h"
#include "text/grammar/automaton/liveness.h"

enum {
    SEARCH_DEPTH = 32,
    SEARCH_STEPS = 10000,
    UNKNOWN_COMPLETION = LS_UNBOUNDED,
};

#define ALL_CLASSES UINT32_MAX

/* Any text of up to `characters` characters from `classes` begins a match of some rule. After it,
 * there is a way to complete the match in no more than `completion` characters. */
typedef struct {
    ls_classes classes;
    int characters;
    int64_t completion;
} prefix_set;

typedef struct {
    ls_automaton *automaton;
    int steps_left;
} slice_search;

/* Estimates how many tokens a set has. Most tokens are short and have lower-case letters, and half
 * of those begin with a space. */
static int worth(prefix_set set) {
    if (!(set.classes & LS_CLASS_LOWER_CASE) || set.characters < 1)
        return 0;
    int weight = __builtin_popcount(set.classes) * (set.classes & LS_CLASS_LEADING_SPACE ? 4 : 1);
    return weight * LS_MIN(set.characters, LS_LENGTH_BITMAPS);
}

static prefix_set better(prefix_set a, prefix_set b) {
    return worth(b) > worth(a) || (worth(b) == worth(a) && b.completion < a.completion) ? b : a;
}

static bool may_begin_with_any_lower_case(const ls_expression *expression) {
    uint64_t letters = ((1ULL << 26) - 1) << 'a' % 64;
    return (expression->first.words['a' / 64] & letters) == letters;
}

/* Returns the set, for a rule that goes on with `rest`, `times` times. */
static prefix_set followed_by(prefix_set set, const ls_expression *rest, int64_t times) {
    if (times && !rest->nullable)
        set.completion += rest->shortest_is_exact ? times * rest->shortest : UNKNOWN_COMPLETION;
    set.completion = LS_MIN(set.completion, UNKNOWN_COMPLETION);
    return set;
}

/* Returns the set, for a rule whose matches must also have the length that `limit` repeats. A text
 * that is too short can be lengthened within the set, and then needs room for its completion. */
static prefix_set within_length(prefix_set set, const ls_expression *limit, ls_classes countable) {
    if (limit->most != LS_UNBOUNDED)
        set.characters = (int)LS_MIN(set.characters, limit->most - set.completion);
    set.classes &= countable;
    set.completion = limit->least ? UNKNOWN_COMPLETION : set.completion;
    return set.characters >= limit->least ? set : (prefix_set){0};
}

/* Returns classes such that each match of the rule has a character from one of them. */
static ls_classes needed_classes(slice_search *search, ls_rule rule, int depth) {
    const ls_expression *expression = &search->automaton->expressions[rule];
    if (expression->nullable || depth > SEARCH_DEPTH || --search->steps_left < 0)
        return ALL_CLASSES;
    if (expression->kind == LS_EXPRESSION_BYTE)
        return ls_classes_of_bytes(expression->first);
    if (expression->kind != LS_EXPRESSION_SEQUENCE && expression->kind != LS_EXPRESSION_CHOICE)
        return ALL_CLASSES;
    ls_classes left = needed_classes(search, expression->left, depth + 1);
    ls_classes right = needed_classes(search, expression->right, depth + 1);
    if (expression->kind == LS_EXPRESSION_CHOICE)
        return left | right;
    /* Either will do. The classes with the lowest numbers are the most common. */
    return __builtin_ctz(left) > __builtin_ctz(right) ? left : right;
}

/* Returns the set, for a rule from which the matches of `excluded` are taken away. */
static prefix_set except(slice_search *search, prefix_set set, ls_rule excluded) {
    /* An unbounded set's texts each have infinitely many completions. */
    if (set.characters == LS_UNBOUNDED && search->automaton->expressions[excluded].finite)
        return (prefix_set){set.classes, set.characters, UNKNOWN_COMPLETION};
    /* Texts that are matches already remain so if they lack what the excluded ones need. */
    set.classes &= set.completion ? 0 : ~needed_classes(search, excluded, 0);
    return set;
}

static prefix_set find_prefixes(slice_search *search, ls_rule rule, int depth) {
    ls_automaton *automaton = search->automaton;
    if (depth > SEARCH_DEPTH || !may_begin_with_any_lower_case(&automaton->expressions[rule]) ||
        --search->steps_left < 0 || !ls_is_live(automaton, rule))
        return (prefix_set){0};
    ls_expression expression = automaton->expressions[rule];
    ls_expression left = automaton->expressions[expression.left];
    ls_expression right = automaton->expressions[expression.right];
    if (expression.kind == LS_EXPRESSION_CHARACTER || expression.kind == LS_EXPRESSION_REFERENCE)
        return (prefix_set){0};
    prefix_set set = find_prefixes(search, expression.left, depth + 1);
    switch (expression.kind) {
    case LS_EXPRESSION_REPEAT:
        return better(
            followed_by((prefix_set){left.classes, expression.most, 0}, &left, expression.least),
            followed_by(set, &left, LS_MAX(expression.least - 1, 0)));
    case LS_EXPRESSION_CHOICE:
        /* The terms of a derivative are a chain to the right, and are many in a large object. */
        for (rule = expression.right;
             automaton->expressions[rule].kind == LS_EXPRESSION_CHOICE && --search->steps_left >= 0;
             rule = automaton->expressions[rule].right)
            set = better(set, find_prefixes(search, automaton->expressions[rule].left, depth + 1));
        return better(set, find_prefixes(search, rule, depth + 1));
    case LS_EXPRESSION_SEQUENCE: {
        set = followed_by(set, &right, 1);
        if (!left.nullable && !left.classes)
            return set;
        prefix_set later = find_prefixes(search, expression.right, depth + 1);
        if (!left.nullable) { /* so the text's first character has to match it */
            later.classes &= left.classes;
            later = followed_by(later, &left, 1);
        }
        return better(set, later);
    }
    case LS_EXPRESSION_INTERSECTION:
        if (!ls_limits_only_length(automaton, expression.right))
            return (prefix_set){0};
        return within_length(set, &right, automaton->expressions[right.left].classes);
    default:
        return except(search, set, expression.right);
    }
}

/* Returns whether a state is a repeat of single characters that ends at the set's length, and
 * whatever follows it begins outside the set's classes. */
static bool is_counted_string(const ls_automaton *automaton, ls_rule state, prefix_set set) {
    const ls_expression *all = automaton->expressions, *head = &all[state];
    if (head->kind == LS_EXPRESSION_SEQUENCE) {
        if (ls_classes_of_bytes(all[head->right].first) & set.classes)
            return false;
        head = &all[head->left];
    }
    return head->kind == LS_EXPRESSION_REPEAT && head->most == set.characters &&
           (all[head->left].is_any_character || all[head->left].kind == LS_EXPRESSION_CHARACTER);
}

ls_token_slice ls_find_slice(ls_automaton *automaton, ls_rule state) {
    slice_search search = {automaton, SEARCH_STEPS};
    prefix_set set = find_prefixes(&search, state, 0);
    if (!worth(set))
        return (ls_token_slice){0};
    prefix_set spaced = find_prefixes(&search, ls_step_byte(automaton, state, ' '), 0);
    spaced.classes = (spaced.classes & set.classes) | LS_CLASS_LEADING_SPACE;
    spaced.characters = (int)LS_MIN(spaced.characters + 1LL, set.characters);
    set = better(set, spaced);
    return (ls_token_slice){set.classes, set.characters, is_counted_string(automaton, state, set)};
}
