/* Parses tags, and the blocks between them. */
#include "base/numbers.h"
#include "text/jinja/syntax.h"

static ls_node *parse_statements(ls_parser *p);

/* The rest of the opening tag, and the statements up to the word of a tag that is not theirs. */
static ls_node *parse_block(ls_parser *p) {
    ls_accept(p, ":");
    ls_expect(p, "%}");
    return parse_statements(p);
}

static ls_node *parse_scope(ls_parser *p, ls_node *targets, bool in_loop) {
    ls_node *scope = ls_new_node(p->run, LS_NODE_SCOPE, targets, NULL);
    bool outside = p->in_loop;
    p->in_loop = in_loop;
    scope->b = parse_block(p);
    p->in_loop = outside;
    return scope;
}

static ls_node *parse_if(ls_parser *p) {
    ls_descend(p->run);
    ls_node *node = ls_new_node(p->run, LS_NODE_IF, ls_parse_items(p, ls_parse_condition), NULL);
    node->b = parse_block(p);
    if (ls_accept(p, "elif")) {
        node->c = parse_if(p);
    } else {
        node->c = ls_accept(p, "else") ? parse_block(p) : NULL;
        ls_expect(p, "endif");
    }
    ls_ascend(p->run);
    return node;
}

static ls_node *checked_target(ls_parser *p, ls_node *target) {
    if (target->kind == LS_NODE_TUPLE)
        for (ls_node *item = target->a; item; item = item->next)
            checked_target(p, item);
    else if (target->kind != LS_NODE_VARIABLE)
        ls_raise(p->run, "only names can be assigned to");
    return target;
}

static ls_node *parse_target(ls_parser *p) {
    return checked_target(p, ls_parse_primary(p));
}

static ls_node *parse_for(ls_parser *p) {
    ls_parser again = *p;
    ls_node *loop = ls_new_node(p->run, LS_NODE_VARIABLE, NULL, NULL);
    loop->value = ls_literal("loop");
    loop->next = ls_parse_items(p, parse_target);
    ls_expect(p, "in");
    ls_node *node = ls_new_node(p->run, LS_NODE_FOR, ls_parse_items(p, ls_parse_condition), NULL);
    if (ls_accept(p, "if")) { /* It may run ahead of the body, so it has targets of its own. */
        node->d = ls_new_node(p->run, LS_NODE_SCOPE, ls_parse_items(&again, parse_target), NULL);
        node->d->c = ls_parse_expression(p);
    }
    if (ls_accept(p, "recursive"))
        ls_raise(p->run, "`recursive` loops are not supported");
    node->b = parse_scope(p, loop, true);
    node->c = ls_accept(p, "else") ? parse_scope(p, NULL, p->in_loop) : NULL;
    ls_expect(p, "endfor");
    return node;
}

static ls_node *parse_capture(ls_parser *p, ls_node *target, ls_node *filters, const char *ending) {
    ls_node *node = ls_new_node(p->run, LS_NODE_CAPTURE, target, NULL);
    while (ls_accept(p, "|"))
        filters = ls_parse_filter(p, filters);
    node->b = parse_scope(p, NULL, p->in_loop);
    node->b->c = filters;
    ls_expect(p, ending);
    return node;
}

static ls_node *parse_target_or_attribute(ls_parser *p) {
    ls_node *target = parse_target(p);
    if (target->kind != LS_NODE_VARIABLE || !ls_accept(p, "."))
        return target;
    ls_node *attribute = ls_parse_variable(p);
    attribute->kind = LS_NODE_ATTRIBUTE;
    attribute->a = target;
    return attribute;
}

static ls_node *parse_set(ls_parser *p) {
    ls_node *target = ls_parse_items(p, parse_target_or_attribute);
    if (!ls_accept(p, "="))
        return parse_capture(p, target, NULL, "endset");
    return ls_new_node(p->run, LS_NODE_SET, target, ls_parse_items(p, ls_parse_expression));
}

static ls_node *parse_filter_block(ls_parser *p) {
    return parse_capture(p, NULL, ls_parse_filter(p, NULL), "endfilter");
}

/* It marks the assistant's text for training, and changes nothing in it. */
static ls_node *parse_generation(ls_parser *p) {
    ls_node *node = ls_new_node(p->run, LS_NODE_CAPTURE, NULL, parse_scope(p, NULL, false));
    ls_expect(p, "endgeneration");
    return node;
}

/* A parameter is a variable whose `a` is its default. */
static ls_node *parse_macro(ls_parser *p) {
    ls_node *node = ls_new_node(p->run, LS_NODE_MACRO, ls_parse_variable(p), NULL);
    ls_node *parameters = NULL, **tail = &parameters;
    ls_expect(p, "(");
    for (; !ls_accept(p, ")"); tail = &(*tail)->next) {
        if (parameters)
            ls_expect(p, ",");
        *tail = ls_parse_variable(p);
        (*tail)->a = ls_accept(p, "=") ? ls_parse_expression(p) : NULL;
    }
    node->b = parse_scope(p, parameters, false);
    ls_expect(p, "endmacro");
    return node;
}

/* NULL at a word that continues or ends an outer block. */
static ls_node *parse_tag(ls_parser *p) {
    static const struct {
        const char *word;
        ls_node *(*parse)(ls_parser *p);
    } tags[] = {{"if", parse_if},
                {"for", parse_for},
                {"set", parse_set},
                {"macro", parse_macro},
                {"filter", parse_filter_block},
                {"generation", parse_generation}};
    for (int i = 0; i < LS_COUNT(tags); i++)
        if (ls_accept(p, tags[i].word))
            return tags[i].parse(p);
    ls_span word = p->at->spelling;
    if (ls_accept(p, "break") || ls_accept(p, "continue")) {
        if (!p->in_loop)
            ls_raise(p->run, "`%.*s` stands outside a loop", LS_SHOWN(word));
        return ls_new_node(p->run, word.text[0] == 'b' ? LS_NODE_BREAK : LS_NODE_CONTINUE, NULL,
                           NULL);
    }
    if (ls_looking_at(p, "elif") || ls_looking_at(p, "else") ||
        ls_begins_with(word, ls_span_of("end")))
        return NULL;
    ls_parse_variable(p);
    ls_raise(p->run, "the tag `%.*s` is not supported", LS_SHOWN(word));
}

static ls_node *parse_statement(ls_parser *p) {
    if (p->at->kind == LS_LEXEME_DATA) {
        p->run->line = p->at->line;
        ls_node *data = ls_new_node(p->run, LS_NODE_CONSTANT, NULL, NULL);
        data->value = p->at->value;
        p->at = p->at->next;
        return ls_new_node(p->run, LS_NODE_OUTPUT, data, NULL);
    }
    if (ls_accept(p, "{{")) {
        ls_node *value = ls_parse_items(p, ls_parse_expression);
        ls_expect(p, "}}");
        return ls_new_node(p->run, LS_NODE_OUTPUT, value, NULL);
    }
    ls_node *node = ls_accept(p, "{%") ? parse_tag(p) : NULL;
    if (node)
        ls_expect(p, "%}");
    return node;
}

static ls_node *parse_statements(ls_parser *p) {
    ls_descend(p->run);
    ls_node *first = NULL;
    for (ls_node **tail = &first; (*tail = parse_statement(p));)
        tail = &(*tail)->next;
    ls_ascend(p->run);
    return first;
}

ls_node *ls_parse_template(ls_run *r, const ls_lexeme *lexemes) {
    ls_parser p = {.run = r, .at = lexemes};
    ls_node *root = ls_new_node(r, LS_NODE_SCOPE, NULL, parse_statements(&p));
    if (p.at->kind != LS_LEXEME_END)
        ls_unexpected(&p, "a tag that opens a block");
    return root;
}
