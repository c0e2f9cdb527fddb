/* Parses expressions by recursive descent. The functions run from the tightest-binding syntax to
 * the loosest.
 *
 * A "lexeme" is a token of the template's source; ls_looking_at tests the next one, ls_accept
 * consumes it if it matches, and ls_expect requires it. The last two arguments of ls_new_node are
 * the node's first two children, and a list of nodes is linked through `next`. `run` is the context
 * of one parse: it owns the memory and tracks the source line, and ls_raise ends it with an
 * error. */
#include "base/numbers.h"
#include "text/jinja/syntax.h"

ls_node *ls_new_node(ls_run *run, ls_node_kind kind, ls_node *first, ls_node *second) {
    ls_node *node = ls_run_alloc(run, 1, sizeof *node);
    *node = (ls_node){
        .kind = kind, .line = run->line, .first = first, .second = second, .keyword = {"", 0}};
    return node;
}

/* Returns whether the lexeme is spelled that way. Text outside the tags never matches. */
static bool lexeme_is(const ls_lexeme *lexeme, const char *spelling) {
    return lexeme->kind != LS_LEXEME_TEXT && ls_spans_equal(lexeme->spelling, ls_span_of(spelling));
}

/* Consumes and returns the next lexeme, and notes its line for error messages. */
static const ls_lexeme *advance(ls_parser *parser) {
    const ls_lexeme *taken = parser->current;
    parser->run->line = taken->line;
    parser->current = taken->next;
    return taken;
}

bool ls_looking_at(const ls_parser *parser, const char *spelling) {
    return lexeme_is(parser->current, spelling);
}

bool ls_accept(ls_parser *parser, const char *spelling) {
    return ls_looking_at(parser, spelling) && advance(parser);
}

void ls_raise_unexpected(const ls_parser *parser, const char *wanted) {
    parser->run->line = parser->current->line;
    if (parser->current->kind == LS_LEXEME_END)
        ls_raise(parser->run, "expected %s, but the template ends", wanted);
    ls_raise(parser->run, "expected %s, not `%.*s`", wanted, LS_EXCERPT(parser->current->spelling));
}

void ls_expect(ls_parser *parser, const char *spelling) {
    if (ls_accept(parser, spelling))
        return;
    char wanted[32];
    snprintf(wanted, sizeof wanted, "`%s`", spelling);
    ls_raise_unexpected(parser, wanted);
}

/* Consumes a name, and returns a node of `kind` with that name and the given operand. */
static ls_node *parse_name_into_node(ls_parser *parser, ls_node_kind kind, ls_node *operand) {
    if (parser->current->kind != LS_LEXEME_NAME)
        ls_raise_unexpected(parser, "a name");
    ls_value name = ls_string(advance(parser)->spelling, /*tainted=*/false);
    ls_node *node = ls_new_node(parser->run, kind, operand, NULL);
    node->value = name;
    return node;
}

ls_node *ls_parse_variable(ls_parser *parser) {
    return parse_name_into_node(parser, LS_NODE_VARIABLE, NULL);
}

static ls_node *new_constant(ls_parser *parser, ls_value value) {
    ls_node *node = ls_new_node(parser->run, LS_NODE_CONSTANT, NULL, NULL);
    node->value = value;
    return node;
}

/* Consumes the comma before the next item of a bracketed list and returns true, or consumes the
 * closing bracket and returns false. A trailing comma is allowed. */
static bool advance_to_next_item(ls_parser *parser, bool first, const char *closing) {
    if (!first && !ls_looking_at(parser, closing) && !ls_accept(parser, ","))
        ls_expect(parser, closing);
    return !ls_accept(parser, closing);
}

/* Turns a list of constants into one constant, so that it is built once and not at every
 * evaluation. Other lists are returned unchanged. */
static ls_node *fold_constant_list(ls_parser *parser, ls_node *list) {
    ls_value value = ls_empty_sequence(LS_LIST);
    for (const ls_node *item = list->items; item; item = item->next) {
        if (item->kind != LS_NODE_CONSTANT)
            return list;
        ls_list_append(parser->run, &value, item->value);
    }
    value.backing = NULL; /* threads share the constant, so none may append to it in place */
    return new_constant(parser, value);
}

/* Parses a list or dictionary literal whose opening bracket has been consumed. A dictionary's keys
 * and values alternate in the node's `items`. */
static ls_node *parse_collection(ls_parser *parser, ls_node_kind kind, const char *closing) {
    ls_node *node = ls_new_node(parser->run, kind, NULL, NULL);
    ls_node **tail = &node->items;
    for (bool first = true; advance_to_next_item(parser, first, closing); first = false) {
        ls_node *item = ls_parse_expression(parser);
        *tail = item;
        if (kind == LS_NODE_DICT) {
            ls_expect(parser, ":");
            item->next = ls_parse_expression(parser);
            item = item->next;
        }
        tail = &item->next;
    }
    return node;
}

/* Parses a number or a string. Adjacent string literals are concatenated, as in Python. */
static ls_node *parse_constant(ls_parser *parser) {
    ls_value value = advance(parser)->value;
    if (value.kind != LS_STRING)
        return new_constant(parser, value);
    while (parser->current->kind == LS_LEXEME_CONSTANT && parser->current->value.kind == LS_STRING)
        value = ls_concatenate(parser->run, value, advance(parser)->value);
    /* Drop the backing buffer: threads share the constant, so none may append to it in place. */
    return new_constant(parser, ls_string(ls_bytes_of(value), /*tainted=*/false));
}

ls_node *ls_parse_primary(ls_parser *parser) {
    if (ls_accept(parser, "true") || ls_accept(parser, "True"))
        return new_constant(parser, ls_boolean(true));
    if (ls_accept(parser, "false") || ls_accept(parser, "False"))
        return new_constant(parser, ls_boolean(false));
    if (ls_accept(parser, "none") || ls_accept(parser, "None"))
        return new_constant(parser, ls_none());
    if (parser->current->kind == LS_LEXEME_NAME)
        return ls_parse_variable(parser);
    if (parser->current->kind == LS_LEXEME_CONSTANT)
        return parse_constant(parser);
    if (ls_accept(parser, "["))
        return fold_constant_list(parser, parse_collection(parser, LS_NODE_LIST, "]"));
    if (ls_accept(parser, "{"))
        return parse_collection(parser, LS_NODE_DICT, "}");
    if (!ls_accept(parser, "("))
        ls_raise_unexpected(parser, "an expression");
    ls_node *inner = ls_looking_at(parser, ")")
                         ? ls_new_node(parser->run, LS_NODE_TUPLE, NULL, NULL)
                         : ls_parse_item_or_tuple(parser, ls_parse_expression);
    ls_expect(parser, ")");
    return inner;
}

/* Parses an argument list, and returns its first node; the opening parenthesis has been consumed.
 * Each node's `keyword` is the argument's name, "" if it is positional, or "*" or "**". */
static ls_node *parse_arguments(ls_parser *parser) {
    ls_node *first = NULL, **tail = &first;
    bool keyword_seen = false;
    for (; advance_to_next_item(parser, !first, ")"); tail = &(*tail)->next) {
        ls_span keyword = {"", 0};
        if (ls_looking_at(parser, "*") || ls_looking_at(parser, "**")) {
            keyword = advance(parser)->spelling;
            keyword_seen = true;
        } else if (parser->current->kind == LS_LEXEME_NAME &&
                   lexeme_is(parser->current->next, "=")) {
            keyword = advance(parser)->spelling;
            advance(parser);
            keyword_seen = true;
        } else if (keyword_seen) {
            ls_raise_unexpected(parser, "a keyword argument");
        }
        *tail = ls_parse_expression(parser);
        (*tail)->keyword = keyword;
    }
    return first;
}

static ls_node *parse_call(ls_parser *parser, ls_node *function) {
    ls_node *call = ls_new_node(parser->run, LS_NODE_CALL, function, NULL);
    call->arguments = parse_arguments(parser);
    return call;
}

/* Parses a slice's stop or step, or returns NULL if it is omitted. */
static ls_node *parse_slice_bound(ls_parser *parser) {
    return ls_looking_at(parser, ":") || ls_looking_at(parser, "]") ? NULL
                                                                    : ls_parse_expression(parser);
}

/* Parses owner[key] or owner[start:stop:step]; the [ has been consumed. */
static ls_node *parse_subscript(ls_parser *parser, ls_node *owner) {
    ls_node *node = ls_new_node(parser->run, LS_NODE_ITEM, owner, NULL);
    node->key =
        ls_looking_at(parser, ":") ? NULL : ls_parse_expression(parser); /* or a slice's start */
    if (ls_accept(parser, ":")) {
        node->kind = LS_NODE_SLICE;
        node->stop = parse_slice_bound(parser);
        node->step = ls_accept(parser, ":") ? parse_slice_bound(parser) : NULL;
    }
    ls_expect(parser, "]");
    return node;
}

/* Parses the subscripts, calls and attributes that follow `node`. As in Jinja, a.0 means a[0]. */
static ls_node *parse_postfix(ls_parser *parser, ls_node *node) {
    for (;;) {
        if (ls_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (ls_accept(parser, "("))
            node = parse_call(parser, node);
        else if (!ls_accept(parser, "."))
            return node;
        else if (parser->current->value.kind == LS_INTEGER)
            node = ls_new_node(parser->run, LS_NODE_ITEM, node, parse_constant(parser));
        else
            node = parse_name_into_node(parser, LS_NODE_ATTRIBUTE, node);
    }
}

ls_node *ls_parse_filter(ls_parser *parser, ls_node *subject) {
    ls_node *filter = parse_name_into_node(parser, LS_NODE_FILTER, subject);
    filter->arguments = ls_accept(parser, "(") ? parse_arguments(parser) : NULL;
    return filter;
}

/* Returns whether a test's argument without parentheses comes next, as in `is divisibleby 3`. */
static bool looking_at_test_argument(const ls_parser *parser) {
    if (ls_looking_at(parser, "is"))
        ls_raise_unexpected(parser, "the end of the test");
    if (parser->current->kind == LS_LEXEME_NAME)
        return !ls_looking_at(parser, "else") && !ls_looking_at(parser, "or") &&
               !ls_looking_at(parser, "and");
    return parser->current->kind == LS_LEXEME_CONSTANT || ls_looking_at(parser, "[") ||
           ls_looking_at(parser, "{");
}

/* Parses the rest of `subject is [not] test`, with any arguments; the `is` has been consumed. */
static ls_node *parse_test(ls_parser *parser, ls_node *subject) {
    bool negated = ls_accept(parser, "not");
    ls_node *test = parse_name_into_node(parser, LS_NODE_TEST, subject);
    if (ls_accept(parser, "("))
        test->arguments = parse_arguments(parser);
    else if (looking_at_test_argument(parser))
        test->arguments = parse_postfix(parser, ls_parse_primary(parser));
    return negated ? ls_new_node(parser->run, LS_NODE_NOT, test, NULL) : test;
}

/* Parses an operand with any unary + and - before it, and any subscripts, calls and attributes
 * after it. */
static ls_node *parse_signed(ls_parser *parser) {
    bool minus = ls_accept(parser, "-");
    if (!minus && !ls_accept(parser, "+"))
        return parse_postfix(parser, ls_parse_primary(parser));
    ls_enter_recursion(parser->run);
    ls_node *node = ls_new_node(parser->run, LS_NODE_SIGN, parse_signed(parser), NULL);
    ls_leave_recursion(parser->run);
    node->operation = minus ? LS_SUBTRACT : LS_ADD;
    return node;
}

/* Parses an operand with the filters, tests and calls that follow it. */
static ls_node *parse_filtered(ls_parser *parser) {
    for (ls_node *node = parse_signed(parser);;) {
        if (ls_accept(parser, "|"))
            node = ls_parse_filter(parser, node);
        else if (ls_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (ls_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

/* Precedence levels, from the loosest to the tightest. */
enum { COMPARISON, SUM, CONCATENATION, PRODUCT, POWER };

static const struct {
    const char *spelling;
    int level;
} operators[] = {[LS_ADD] = {"+", SUM},
                 [LS_SUBTRACT] = {"-", SUM},
                 [LS_CONCATENATE] = {"~", CONCATENATION},
                 [LS_MULTIPLY] = {"*", PRODUCT},
                 [LS_DIVIDE] = {"/", PRODUCT},
                 [LS_FLOOR_DIVIDE] = {"//", PRODUCT},
                 [LS_MODULO] = {"%", PRODUCT},
                 [LS_POWER] = {"**", POWER},
                 [LS_EQUAL] = {"==", COMPARISON},
                 [LS_NOT_EQUAL] = {"!=", COMPARISON},
                 [LS_LESS] = {"<", COMPARISON},
                 [LS_LESS_EQUAL] = {"<=", COMPARISON},
                 [LS_GREATER] = {">", COMPARISON},
                 [LS_GREATER_EQUAL] = {">=", COMPARISON},
                 [LS_IN] = {"in", COMPARISON},
                 [LS_NOT_IN] = {"not", COMPARISON}};

/* If the next lexeme is an operator of precedence `level` or tighter, consumes it and returns a
 * node of `kind` without operands. Otherwise returns NULL. */
static ls_node *accept_operator(ls_parser *parser, ls_node_kind kind, int level) {
    for (int i = 0; i < LS_COUNT(operators); i++) {
        if (operators[i].level < level || !ls_accept(parser, operators[i].spelling))
            continue;
        if (i == LS_NOT_IN)
            ls_expect(parser, "in");
        ls_node *node = ls_new_node(parser->run, kind, NULL, NULL);
        node->operation = (ls_operator)i;
        return node;
    }
    return NULL;
}

/* Parses operators of precedence `level` or tighter by precedence climbing. As in Jinja, all of
 * them are left-associative, even **. */
static ls_node *parse_arithmetic(ls_parser *parser, int level) {
    ls_node *left = parse_filtered(parser);
    for (ls_node *node; (node = accept_operator(parser, LS_NODE_BINARY, level)); left = node) {
        node->left = left;
        node->right = parse_arithmetic(parser, operators[node->operation].level + 1);
    }
    return left;
}

/* Parses an arithmetic expression, or a chain such as a < b <= c. A chain's node holds `a` and a
 * list of links, here `< b` and `<= c`. */
static ls_node *parse_comparison(ls_parser *parser) {
    ls_node *left = parse_arithmetic(parser, SUM);
    ls_node *comparisons = NULL, **tail = &comparisons;
    for (ls_node *node; (node = accept_operator(parser, LS_NODE_COMPARISON, COMPARISON));
         tail = &node->next) {
        node->operand = parse_arithmetic(parser, SUM);
        *tail = node;
    }
    return comparisons ? ls_new_node(parser->run, LS_NODE_COMPARE, left, comparisons) : left;
}

static ls_node *parse_negation(ls_parser *parser) {
    ls_enter_recursion(parser->run);
    ls_node *node = ls_accept(parser, "not")
                        ? ls_new_node(parser->run, LS_NODE_NOT, parse_negation(parser), NULL)
                        : parse_comparison(parser);
    ls_leave_recursion(parser->run);
    return node;
}

static ls_node *parse_conjunction(ls_parser *parser) {
    ls_node *node = parse_negation(parser);
    while (ls_accept(parser, "and"))
        node = ls_new_node(parser->run, LS_NODE_AND, node, parse_negation(parser));
    return node;
}

ls_node *ls_parse_expression_without_if(ls_parser *parser) {
    ls_node *node = parse_conjunction(parser);
    while (ls_accept(parser, "or"))
        node = ls_new_node(parser->run, LS_NODE_OR, node, parse_conjunction(parser));
    return node;
}

ls_node *ls_parse_expression(ls_parser *parser) {
    ls_enter_recursion(parser->run);
    ls_node *node = ls_parse_expression_without_if(parser);
    while (ls_accept(parser, "if")) {
        /* What has been parsed so far is the value for a true condition. */
        node = ls_new_node(parser->run, LS_NODE_CONDITIONAL, ls_parse_expression_without_if(parser),
                           node);
        node->else_branch = ls_accept(parser, "else") ? ls_parse_expression(parser) : NULL;
    }
    ls_leave_recursion(parser->run);
    return node;
}

ls_node *ls_parse_item_or_tuple(ls_parser *parser, ls_node *(*parse_item)(ls_parser *parser)) {
    ls_node *first = parse_item(parser);
    if (!ls_looking_at(parser, ","))
        return first;
    for (ls_node *last = first; ls_accept(parser, ","); last = last->next) {
        if (parser->current->kind == LS_LEXEME_DELIMITER || ls_looking_at(parser, ")"))
            break; /* a trailing comma */
        last->next = parse_item(parser);
    }
    return ls_new_node(parser->run, LS_NODE_TUPLE, first, NULL);
}
