/* Expressions over bytes, which are both a grammar's rules and the states of its automaton. The
 * state after a byte is Brzozowski's derivative: the expression for the texts that may follow. With
 * recursive rules, it also holds what a pushdown automaton would keep on its stack.
 *
 * Expressions are hash-consed, so equal ones have one number. An operand has a lower number than
 * its user, except for the definition of a reference. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_EXPRESSION_H
#define LOCKSTEP_TEXT_GRAMMAR_AUTOMATON_EXPRESSION_H

#include "text/grammar/builder.h"
#include "text/tokenizer/trie.h"

typedef enum {
    LS_EXPRESSION_CONSTANT,     /* LS_RULE_NOTHING or LS_RULE_EMPTY */
    LS_EXPRESSION_BYTE,         /* one byte from `first` */
    LS_EXPRESSION_CHARACTER,    /* one character, spelled by `left`; see ls_make_character */
    LS_EXPRESSION_SEQUENCE,     /* `left`, then `right` */
    LS_EXPRESSION_CHOICE,       /* `left` or `right` */
    LS_EXPRESSION_REPEAT,       /* `left`, from `least` to `most` times */
    LS_EXPRESSION_INTERSECTION, /* both `left` and `right` */
    LS_EXPRESSION_DIFFERENCE,   /* `left`, but not `right` */
    LS_EXPRESSION_REFERENCE,    /* the declared rule `label`, defined as `left` */
} ls_expression_kind;

/* An expression is live if it matches some text, and dead if it matches none. LS_BEING_SEARCHED
 * marks the states that the search for a match has reached, until it ends. */
typedef enum { LS_LIVENESS_UNKNOWN, LS_LIVE, LS_DEAD, LS_BEING_SEARCHED } ls_liveness;

typedef struct {
    ls_byte_set first;  /* has every byte that a match can begin with, and perhaps more */
    int32_t first_edge; /* its derivatives so far, as a list that ends with 0 */
    uint8_t kind;       /* an ls_expression_kind */
    uint8_t liveness : 2;
    bool nullable : 1;         /* it matches the empty text */
    bool finite : 1;           /* it is known to match only finitely many texts */
    bool has_count : 1;        /* it begins with a repeat other than ?, * and + */
    bool has_long_count : 1;   /* one of those counts is more than a token can use up */
    bool is_any_character : 1; /* it matches every one character, in UTF-8 or escaped for JSON */
    bool shortest_is_exact : 1;
    uint16_t shortest;   /* a lower bound on the characters of a match, between characters */
    ls_rule left, right; /* LS_RULE_NOTHING where unused */
    union {
        int32_t least, label;
    };
    int32_t most;
    ls_classes classes; /* any one character of these classes is a match */
    uint32_t visit;     /* the latest traversal that has come here */
} ls_expression;

/* A derivative that has been worked out, with all the bytes that are known to give it. */
typedef struct {
    ls_byte_set bytes;
    ls_rule target;
    int32_t next;
} ls_edge;

/* A growing list of expressions. Zero-initialise it, and free `items`. */
typedef struct {
    ls_rule *items;
    size_t count, capacity;
} ls_rules;

static inline void ls_rules_push(ls_rules *rules, ls_rule rule) {
    if (rules->count == rules->capacity)
        rules->items = ls_reserve(rules->items, &rules->capacity, rules->count + 1, sizeof rule);
    rules->items[rules->count++] = rule;
}

/* A lazily built automaton. Making an expression may move `expressions`. */
typedef struct {
    const ls_token_trie *trie;
    ls_expression *expressions;
    size_t count, capacity;
    ls_rule *slots; /* [slot_mask + 1]: a linear-probing hash table, in which 0 is free */
    size_t slot_mask;
    ls_edge *edges;
    size_t edge_count, edge_capacity;
    ls_rules pending, terms; /* stacks for the derivatives in progress */
    uint32_t last_visit;
    int depth; /* of recursion */
    /* Operations count their steps down from this. Once it is negative, their results are
     * meaningless, and none of them is remembered. */
    int64_t work_left;
} ls_automaton;

/* Starts an automaton with the two constants, and then with copies of `count` expressions. */
void ls_automaton_init(ls_automaton *automaton, const ls_token_trie *trie, const void *expressions,
                       size_t count);
void ls_automaton_free(ls_automaton *automaton);
size_t ls_automaton_bytes(const ls_automaton *automaton);
/* Forgets all edges, and drops the expressions that the roots do not reach. The rest keep their
 * order, and the roots are given their new numbers. */
void ls_automaton_collect(ls_automaton *automaton, ls_rule *const *roots, size_t root_count);

static inline bool ls_out_of_work(const ls_automaton *automaton) {
    return automaton->work_left < 0;
}

/* Returns whether a rule is a repeat of any character. */
static inline bool ls_limits_only_length(const ls_automaton *automaton, ls_rule rule) {
    const ls_expression *repeat = &automaton->expressions[rule];
    return repeat->kind == LS_EXPRESSION_REPEAT &&
           automaton->expressions[repeat->left].is_any_character;
}

/* Begins a level of recursion, which the caller ends by decrementing `depth`. Returns false instead
 * if the work is used up, as going too deep also does. */
bool ls_automaton_descend(ls_automaton *automaton);

ls_rule ls_make_byte(ls_automaton *automaton, ls_byte_set bytes);
/* `set` is an index into the builder's sets, the complement (~) of the only character, or
 * LS_ESCAPED_SET for a character that is escaped for JSON. */
enum { LS_ESCAPED_SET = INT32_MAX };
ls_rule ls_make_character(ls_automaton *automaton, ls_rule spelling, int set, ls_classes classes);
ls_rule ls_make_sequence(ls_automaton *automaton, ls_rule left, ls_rule right);
ls_rule ls_make_choice(ls_automaton *automaton, ls_rule left, ls_rule right);
ls_rule ls_make_repeat(ls_automaton *automaton, ls_rule body, int least, int most);
ls_rule ls_make_intersection(ls_automaton *automaton, ls_rule left, ls_rule right);
ls_rule ls_make_difference(ls_automaton *automaton, ls_rule left, ls_rule right);
ls_rule ls_make_reference(ls_automaton *automaton, int label);

/* Returns what the liveness of an expression's operands says about its own. */
ls_liveness ls_liveness_from_operands(const ls_automaton *automaton,
                                      const ls_expression *expression);

#endif
