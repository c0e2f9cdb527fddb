/* Parses statements: {% tags %} with their blocks, {{ output }} and literal text. The function for
 * a tag starts after its keyword, and stops before its last %}.
 *
 * A "lexeme" is a token of the template's source; ls_looking_at tests the next one, ls_accept
 * consumes it if it matches, and ls_expect requires it. The last two arguments of ls_new_node are
 * the node's first two children. A "target" is what is assigned to, and an LS_NODE_CAPTURE renders
 * its body to a string, to assign or output it. `run` is the context of one parse: it owns the
 * memory and tracks the source line, and ls_raise ends it with an error. */
#include "base/numbers.h"
#include "text/jinja/syntax.h"

static ls_node *parse_statements(ls_parser *parser);

/* Parses the end of an opening tag and the block after it. Stops inside the tag that continues or
 * ends the block, before its keyword (such as `else` or `endif`). */
static ls_node *parse_block(ls_parser *parser) {
    ls_accept(parser, ":"); /* Jinja allows a colon here, as in Python */
    ls_expect(parser, "%}");
    return parse_statements(parser);
}

/* Parses a block as a new scope whose parameters are `targets`. `in_loop` says whether `break` and
 * `continue` are allowed in it. */
static ls_node *parse_scope(ls_parser *parser, ls_node *targets, bool in_loop) {
    ls_node *scope = ls_new_node(parser->run, LS_NODE_SCOPE, targets, NULL);
    bool was_in_loop = parser->in_loop;
    parser->in_loop = in_loop;
    scope->statements = parse_block(parser);
    parser->in_loop = was_in_loop;
    return scope;
}

/* Parses an `if` statement through its `endif`. An `elif` becomes a nested `if` in the else
 * branch. */
static ls_node *parse_if(ls_parser *parser) {
    ls_enter_recursion(parser->run);
    ls_node *node =
        ls_new_node(parser->run, LS_NODE_IF,
                    ls_parse_item_or_tuple(parser, ls_parse_expression_without_if), NULL);
    node->then_branch = parse_block(parser);
    if (ls_accept(parser, "elif")) {
        node->else_branch = parse_if(parser);
    } else {
        node->else_branch = ls_accept(parser, "else") ? parse_block(parser) : NULL;
        ls_expect(parser, "endif");
    }
    ls_leave_recursion(parser->run);
    return node;
}

/* Returns `target`, or raises unless it is a variable or a tuple of valid targets. */
static ls_node *checked_target(ls_parser *parser, ls_node *target) {
    if (target->kind == LS_NODE_TUPLE)
        for (ls_node *item = target->items; item; item = item->next)
            checked_target(parser, item);
    else if (target->kind != LS_NODE_VARIABLE)
        ls_raise(parser->run, "only names can be assigned to");
    return target;
}

static ls_node *parse_target(ls_parser *parser) {
    return checked_target(parser, ls_parse_primary(parser));
}

/* Parses a `for` statement. The body's parameters are the variable `loop` and then the loop's
 * target. */
static ls_node *parse_for(ls_parser *parser) {
    ls_parser at_target = *parser;
    ls_node *loop_variable = ls_new_node(parser->run, LS_NODE_VARIABLE, NULL, NULL);
    loop_variable->value = ls_literal_string("loop");
    loop_variable->next = ls_parse_item_or_tuple(parser, parse_target);
    ls_expect(parser, "in");
    ls_node *node =
        ls_new_node(parser->run, LS_NODE_FOR,
                    ls_parse_item_or_tuple(parser, ls_parse_expression_without_if), NULL);
    if (ls_accept(parser, "if")) {
        /* The filter may run ahead of the body, so it gets its own copy of the target, parsed
         * again. */
        node->loop_filter = ls_new_node(parser->run, LS_NODE_SCOPE,
                                        ls_parse_item_or_tuple(&at_target, parse_target), NULL);
        node->loop_filter->expression = ls_parse_expression(parser);
    }
    if (ls_accept(parser, "recursive"))
        ls_raise(parser->run, "`recursive` loops are not supported");
    node->body = parse_scope(parser, loop_variable, /*in_loop=*/true);
    node->else_branch =
        ls_accept(parser, "else") ? parse_scope(parser, NULL, parser->in_loop) : NULL;
    ls_expect(parser, "endfor");
    return node;
}

/* Parses the filters and body of a `set` or `filter` block, through the keyword `ending`. The text
 * is assigned to `target`, or output if that is NULL. `filters` is a filter that has already been
 * parsed, or NULL. */
static ls_node *parse_capture(ls_parser *parser, ls_node *target, ls_node *filters,
                              const char *ending) {
    ls_node *node = ls_new_node(parser->run, LS_NODE_CAPTURE, target, NULL);
    while (ls_accept(parser, "|"))
        filters = ls_parse_filter(parser, filters);
    node->body = parse_scope(parser, NULL, parser->in_loop);
    node->body->expression = filters;
    ls_expect(parser, ending);
    return node;
}

/* Parses a target of `set`: a variable, a tuple of targets, or a namespace's attribute such as
 * ns.count. */
static ls_node *parse_target_or_attribute(ls_parser *parser) {
    ls_node *target = parse_target(parser);
    if (target->kind != LS_NODE_VARIABLE || !ls_accept(parser, "."))
        return target;
    ls_node *attribute = ls_parse_variable(parser);
    attribute->kind = LS_NODE_ATTRIBUTE;
    attribute->operand = target;
    return attribute;
}

/* Parses {% set target = value %}, or the block form {% set target %}...{% endset %}. */
static ls_node *parse_set(ls_parser *parser) {
    ls_node *target = ls_parse_item_or_tuple(parser, parse_target_or_attribute);
    if (!ls_accept(parser, "="))
        return parse_capture(parser, target, NULL, "endset");
    return ls_new_node(parser->run, LS_NODE_SET, target,
                       ls_parse_item_or_tuple(parser, ls_parse_expression));
}

/* Parses {% filter name %}...{% endfilter %}, which outputs its body's text through the filter. */
static ls_node *parse_filter_block(ls_parser *parser) {
    return parse_capture(parser, NULL, ls_parse_filter(parser, NULL), "endfilter");
}

/* {% generation %} marks the assistant's text for training. Its body is rendered unchanged. */
static ls_node *parse_generation(ls_parser *parser) {
    ls_node *node = ls_new_node(parser->run, LS_NODE_CAPTURE, NULL,
                                parse_scope(parser, NULL, /*in_loop=*/false));
    ls_expect(parser, "endgeneration");
    return node;
}

/* Parses a macro definition. Each parameter is a variable node, with its default value if it has
 * one. */
static ls_node *parse_macro(ls_parser *parser) {
    ls_node *node = ls_new_node(parser->run, LS_NODE_MACRO, ls_parse_variable(parser), NULL);
    ls_node *parameters = NULL, **tail = &parameters;
    ls_expect(parser, "(");
    for (; !ls_accept(parser, ")"); tail = &(*tail)->next) {
        if (parameters)
            ls_expect(parser, ",");
        *tail = ls_parse_variable(parser);
        (*tail)->default_value = ls_accept(parser, "=") ? ls_parse_expression(parser) : NULL;
    }
    node->body = parse_scope(parser, parameters, /*in_loop=*/false);
    ls_expect(parser, "endmacro");
    return node;
}

/* Parses a statement from its keyword on. Returns NULL, and consumes nothing, at a keyword that
 * continues or ends an enclosing block. */
static ls_node *parse_tag(ls_parser *parser) {
    static const struct {
        const char *word;
        ls_node *(*parse)(ls_parser *parser);
    } tags[] = {{"if", parse_if},
                {"for", parse_for},
                {"set", parse_set},
                {"macro", parse_macro},
                {"filter", parse_filter_block},
                {"generation", parse_generation}};
    for (int i = 0; i < LS_COUNT(tags); i++)
        if (ls_accept(parser, tags[i].word))
            return tags[i].parse(parser);
    ls_span word = parser->current->spelling;
    if (ls_accept(parser, "break") || ls_accept(parser, "continue")) {
        if (!parser->in_loop)
            ls_raise(parser->run, "`%.*s` is outside a loop", LS_EXCERPT(word));
        return ls_new_node(parser->run, word.text[0] == 'b' ? LS_NODE_BREAK : LS_NODE_CONTINUE,
                           NULL, NULL);
    }
    if (ls_looking_at(parser, "elif") || ls_looking_at(parser, "else") ||
        ls_begins_with(word, ls_span_of("end")))
        return NULL;
    ls_parse_variable(parser); /* raises a better error if this is not a name at all */
    ls_raise(parser->run, "the tag `%.*s` is not supported", LS_EXCERPT(word));
}

/* Parses literal text, an {{ expression }} or a {% tag %}. Returns NULL at the end of the template,
 * or after the {% of a tag that continues or ends the enclosing block. */
static ls_node *parse_statement(ls_parser *parser) {
    if (parser->current->kind == LS_LEXEME_TEXT) {
        parser->run->line = parser->current->line;
        ls_node *data = ls_new_node(parser->run, LS_NODE_CONSTANT, NULL, NULL);
        data->value = parser->current->value;
        parser->current = parser->current->next;
        return ls_new_node(parser->run, LS_NODE_OUTPUT, data, NULL);
    }
    if (ls_accept(parser, "{{")) {
        ls_node *value = ls_parse_item_or_tuple(parser, ls_parse_expression);
        ls_expect(parser, "}}");
        return ls_new_node(parser->run, LS_NODE_OUTPUT, value, NULL);
    }
    ls_node *node = ls_accept(parser, "{%") ? parse_tag(parser) : NULL;
    if (node)
        ls_expect(parser, "%}");
    return node;
}

static ls_node *parse_statements(ls_parser *parser) {
    ls_enter_recursion(parser->run);
    ls_node *first = NULL;
    for (ls_node **tail = &first; (*tail = parse_statement(parser));)
        tail = &(*tail)->next;
    ls_leave_recursion(parser->run);
    return first;
}

ls_node *ls_parse_template(ls_run *run, const ls_lexeme *lexemes) {
    ls_parser parser = {.run = run, .current = lexemes};
    ls_node *root = ls_new_node(run, LS_NODE_SCOPE, NULL, parse_statements(&parser));
    if (parser.current->kind != LS_LEXEME_END)
        ls_raise_unexpected(&parser, "a tag that opens a block");
    return root;
}
