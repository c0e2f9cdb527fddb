/* Parses expressions, from the tightest binding to the loosest. */
#include "base/numbers.h"
#include "text/jinja/syntax.h"

ls_node *ls_new_node(ls_run *r, ls_node_kind kind, ls_node *a, ls_node *b) {
    ls_node *node = ls_run_alloc(r, 1, sizeof *node);
    *node = (ls_node){.kind = kind, .line = r->line, .a = a, .b = b, .keyword = {"", 0}};
    return node;
}

static bool spells(const ls_lexeme *lexeme, const char *spelling) {
    return lexeme->kind != LS_LEXEME_DATA && ls_spans_equal(lexeme->spelling, ls_span_of(spelling));
}

static const ls_lexeme *advance(ls_parser *p) {
    const ls_lexeme *taken = p->at;
    p->run->line = taken->line;
    p->at = taken->next;
    return taken;
}

bool ls_looking_at(const ls_parser *p, const char *spelling) {
    return spells(p->at, spelling);
}

bool ls_accept(ls_parser *p, const char *spelling) {
    return ls_looking_at(p, spelling) && advance(p);
}

void ls_unexpected(const ls_parser *p, const char *wanted) {
    p->run->line = p->at->line;
    if (p->at->kind == LS_LEXEME_END)
        ls_raise(p->run, "expected %s, but the template ends", wanted);
    ls_raise(p->run, "expected %s, not `%.*s`", wanted, LS_SHOWN(p->at->spelling));
}

void ls_expect(ls_parser *p, const char *spelling) {
    if (ls_accept(p, spelling))
        return;
    char wanted[32];
    snprintf(wanted, sizeof wanted, "`%s`", spelling);
    ls_unexpected(p, wanted);
}

static ls_node *parse_named(ls_parser *p, ls_node_kind kind, ls_node *a) {
    if (p->at->kind != LS_LEXEME_NAME)
        ls_unexpected(p, "a name");
    ls_value name = ls_string(advance(p)->spelling, false);
    ls_node *node = ls_new_node(p->run, kind, a, NULL);
    node->value = name;
    return node;
}

ls_node *ls_parse_variable(ls_parser *p) {
    return parse_named(p, LS_NODE_VARIABLE, NULL);
}

static ls_node *constant(ls_parser *p, ls_value value) {
    ls_node *node = ls_new_node(p->run, LS_NODE_CONSTANT, NULL, NULL);
    node->value = value;
    return node;
}

/* Returns whether another item of a bracketed list follows. */
static bool goes_on(ls_parser *p, bool first, const char *closing) {
    if (!first && !ls_looking_at(p, closing) && !ls_accept(p, ","))
        ls_expect(p, closing);
    return !ls_accept(p, closing);
}

/* A list of constants is built once, and not in every round of a loop. */
static ls_node *folded(ls_parser *p, ls_node *list) {
    ls_value value = ls_empty(LS_LIST);
    for (const ls_node *item = list->a; item; item = item->next) {
        if (item->kind != LS_NODE_CONSTANT)
            return list;
        ls_add_item(p->run, &value, item->value);
    }
    value.store = NULL;
    return constant(p, value);
}

static ls_node *parse_collection(ls_parser *p, ls_node_kind kind, const char *closing) {
    ls_node *node = ls_new_node(p->run, kind, NULL, NULL);
    ls_node **tail = &node->a;
    for (bool first = true; goes_on(p, first, closing); first = false) {
        ls_node *item = *tail = ls_parse_expression(p);
        if (kind == LS_NODE_DICT) {
            ls_expect(p, ":");
            item = item->next = ls_parse_expression(p);
        }
        tail = &item->next;
    }
    return node;
}

/* Strings that follow each other are one. */
static ls_node *parse_constant(ls_parser *p) {
    ls_value value = advance(p)->value;
    if (value.kind != LS_STRING)
        return constant(p, value);
    while (p->at->kind == LS_LEXEME_CONSTANT && p->at->value.kind == LS_STRING)
        value = ls_concatenate(p->run, value, advance(p)->value);
    return constant(p, ls_string(ls_bytes_of(value), false));
}

ls_node *ls_parse_primary(ls_parser *p) {
    if (ls_accept(p, "true") || ls_accept(p, "True"))
        return constant(p, ls_boolean(true));
    if (ls_accept(p, "false") || ls_accept(p, "False"))
        return constant(p, ls_boolean(false));
    if (ls_accept(p, "none") || ls_accept(p, "None"))
        return constant(p, ls_none());
    if (p->at->kind == LS_LEXEME_NAME)
        return ls_parse_variable(p);
    if (p->at->kind == LS_LEXEME_CONSTANT)
        return parse_constant(p);
    if (ls_accept(p, "["))
        return folded(p, parse_collection(p, LS_NODE_LIST, "]"));
    if (ls_accept(p, "{"))
        return parse_collection(p, LS_NODE_DICT, "}");
    if (!ls_accept(p, "("))
        ls_unexpected(p, "an expression");
    ls_node *inner = ls_looking_at(p, ")") ? ls_new_node(p->run, LS_NODE_TUPLE, NULL, NULL)
                                           : ls_parse_items(p, ls_parse_expression);
    ls_expect(p, ")");
    return inner;
}

/* After the opening parenthesis. */
static ls_node *parse_arguments(ls_parser *p) {
    ls_node *first = NULL, **tail = &first;
    bool named = false;
    for (; goes_on(p, !first, ")"); tail = &(*tail)->next) {
        ls_span keyword = {"", 0};
        if (ls_looking_at(p, "*") || ls_looking_at(p, "**")) {
            keyword = advance(p)->spelling;
            named = true;
        } else if (p->at->kind == LS_LEXEME_NAME && spells(p->at->next, "=")) {
            keyword = advance(p)->spelling;
            advance(p);
            named = true;
        } else if (named) {
            ls_unexpected(p, "a named argument");
        }
        *tail = ls_parse_expression(p);
        (*tail)->keyword = keyword;
    }
    return first;
}

static ls_node *parse_call(ls_parser *p, ls_node *function) {
    ls_node *call = ls_new_node(p->run, LS_NODE_CALL, function, NULL);
    call->b = parse_arguments(p);
    return call;
}

static ls_node *parse_bound(ls_parser *p) {
    return ls_looking_at(p, ":") || ls_looking_at(p, "]") ? NULL : ls_parse_expression(p);
}

static ls_node *parse_subscript(ls_parser *p, ls_node *owner) {
    ls_node *node = ls_new_node(p->run, LS_NODE_ITEM, owner, NULL);
    node->b = ls_looking_at(p, ":") ? NULL : ls_parse_expression(p);
    if (ls_accept(p, ":")) {
        node->kind = LS_NODE_SLICE;
        node->c = parse_bound(p);
        node->d = ls_accept(p, ":") ? parse_bound(p) : NULL;
    }
    ls_expect(p, "]");
    return node;
}

static ls_node *parse_postfix(ls_parser *p, ls_node *node) {
    for (;;) {
        if (ls_accept(p, "["))
            node = parse_subscript(p, node);
        else if (ls_accept(p, "("))
            node = parse_call(p, node);
        else if (!ls_accept(p, "."))
            return node;
        else if (p->at->value.kind == LS_INTEGER)
            node = ls_new_node(p->run, LS_NODE_ITEM, node, parse_constant(p));
        else
            node = parse_named(p, LS_NODE_ATTRIBUTE, node);
    }
}

ls_node *ls_parse_filter(ls_parser *p, ls_node *subject) {
    ls_node *filter = parse_named(p, LS_NODE_FILTER, subject);
    filter->b = ls_accept(p, "(") ? parse_arguments(p) : NULL;
    return filter;
}

/* A test takes one argument without parentheses, as in `is divisibleby 3`. */
static bool begins_argument(const ls_parser *p) {
    if (ls_looking_at(p, "is"))
        ls_unexpected(p, "the end of the test");
    if (p->at->kind == LS_LEXEME_NAME)
        return !ls_looking_at(p, "else") && !ls_looking_at(p, "or") && !ls_looking_at(p, "and");
    return p->at->kind == LS_LEXEME_CONSTANT || ls_looking_at(p, "[") || ls_looking_at(p, "{");
}

static ls_node *parse_test(ls_parser *p, ls_node *subject) {
    bool negated = ls_accept(p, "not");
    ls_node *test = parse_named(p, LS_NODE_TEST, subject);
    if (ls_accept(p, "("))
        test->b = parse_arguments(p);
    else if (begins_argument(p))
        test->b = parse_postfix(p, ls_parse_primary(p));
    return negated ? ls_new_node(p->run, LS_NODE_NOT, test, NULL) : test;
}

static ls_node *parse_signed(ls_parser *p) {
    bool minus = ls_accept(p, "-");
    if (!minus && !ls_accept(p, "+"))
        return parse_postfix(p, ls_parse_primary(p));
    ls_descend(p->run);
    ls_node *node = ls_new_node(p->run, LS_NODE_SIGN, parse_signed(p), NULL);
    ls_ascend(p->run);
    node->operation = minus ? LS_SUBTRACT : LS_ADD;
    return node;
}

static ls_node *parse_filtered(ls_parser *p) {
    for (ls_node *node = parse_signed(p);;) {
        if (ls_accept(p, "|"))
            node = ls_parse_filter(p, node);
        else if (ls_accept(p, "is"))
            node = parse_test(p, node);
        else if (ls_accept(p, "("))
            node = parse_call(p, node);
        else
            return node;
    }
}

enum { COMPARISON, SUM, JOINING, PRODUCT, POWER };

static const struct {
    const char *spelling;
    int level;
} operators[] = {[LS_ADD] = {"+", SUM},
                 [LS_SUBTRACT] = {"-", SUM},
                 [LS_JOIN] = {"~", JOINING},
                 [LS_MULTIPLY] = {"*", PRODUCT},
                 [LS_DIVIDE] = {"/", PRODUCT},
                 [LS_FLOOR_DIVIDE] = {"//", PRODUCT},
                 [LS_MODULO] = {"%", PRODUCT},
                 [LS_POWER] = {"**", POWER},
                 [LS_EQUAL] = {"==", COMPARISON},
                 [LS_UNEQUAL] = {"!=", COMPARISON},
                 [LS_LESS] = {"<", COMPARISON},
                 [LS_AT_MOST] = {"<=", COMPARISON},
                 [LS_GREATER] = {">", COMPARISON},
                 [LS_AT_LEAST] = {">=", COMPARISON},
                 [LS_IN] = {"in", COMPARISON},
                 [LS_NOT_IN] = {"not", COMPARISON}};

/* Takes an operator of that level or a tighter one, if one comes next. */
static ls_node *accept_operator(ls_parser *p, ls_node_kind kind, int level) {
    for (int i = 0; i < LS_COUNT(operators); i++) {
        if (operators[i].level < level || !ls_accept(p, operators[i].spelling))
            continue;
        if (i == LS_NOT_IN)
            ls_expect(p, "in");
        ls_node *node = ls_new_node(p->run, kind, NULL, NULL);
        node->operation = (ls_operator)i;
        return node;
    }
    return NULL;
}

static ls_node *parse_arithmetic(ls_parser *p, int level) {
    ls_node *left = parse_filtered(p);
    for (ls_node *node; (node = accept_operator(p, LS_NODE_BINARY, level)); left = node) {
        node->a = left;
        node->b = parse_arithmetic(p, operators[node->operation].level + 1);
    }
    return left;
}

static ls_node *parse_comparison(ls_parser *p) {
    ls_node *first = parse_arithmetic(p, SUM), *links = NULL;
    for (ls_node **tail = &links; (*tail = accept_operator(p, LS_NODE_LINK, COMPARISON));
         tail = &(*tail)->next)
        (*tail)->a = parse_arithmetic(p, SUM);
    return links ? ls_new_node(p->run, LS_NODE_COMPARE, first, links) : first;
}

static ls_node *parse_negation(ls_parser *p) {
    ls_descend(p->run);
    ls_node *node = ls_accept(p, "not") ? ls_new_node(p->run, LS_NODE_NOT, parse_negation(p), NULL)
                                        : parse_comparison(p);
    ls_ascend(p->run);
    return node;
}

static ls_node *parse_conjunction(ls_parser *p) {
    ls_node *node = parse_negation(p);
    while (ls_accept(p, "and"))
        node = ls_new_node(p->run, LS_NODE_AND, node, parse_negation(p));
    return node;
}

ls_node *ls_parse_condition(ls_parser *p) {
    ls_node *node = parse_conjunction(p);
    while (ls_accept(p, "or"))
        node = ls_new_node(p->run, LS_NODE_OR, node, parse_conjunction(p));
    return node;
}

ls_node *ls_parse_expression(ls_parser *p) {
    ls_descend(p->run);
    ls_node *node = ls_parse_condition(p);
    while (ls_accept(p, "if")) {
        node = ls_new_node(p->run, LS_NODE_CHOICE, ls_parse_condition(p), node);
        node->c = ls_accept(p, "else") ? ls_parse_expression(p) : NULL;
    }
    ls_ascend(p->run);
    return node;
}

ls_node *ls_parse_items(ls_parser *p, ls_node *(*parse_item)(ls_parser *p)) {
    ls_node *first = parse_item(p);
    if (!ls_looking_at(p, ","))
        return first;
    for (ls_node *last = first;
         ls_accept(p, ",") && p->at->kind != LS_LEXEME_DELIMITER && !ls_looking_at(p, ")");
         last = last->next)
        last->next = parse_item(p);
    return ls_new_node(p->run, LS_NODE_TUPLE, first, NULL);
}
