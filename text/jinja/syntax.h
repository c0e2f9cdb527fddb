/* From a template's text to its tree. */
#ifndef LOCKSTEP_TEXT_JINJA_SYNTAX_H
#define LOCKSTEP_TEXT_JINJA_SYNTAX_H

#include "text/jinja/builtins.h"

typedef enum {
    LS_LEXEME_DATA,      /* text between tags */
    LS_LEXEME_DELIMITER, /* {{, }}, {% or %} */
    LS_LEXEME_NAME,
    LS_LEXEME_SYMBOL,
    LS_LEXEME_CONSTANT,
    LS_LEXEME_END,
} ls_lexeme_kind;

typedef struct ls_lexeme {
    ls_lexeme_kind kind;
    int line;
    ls_span spelling;
    ls_value value; /* of data or a constant */
    struct ls_lexeme *next;
} ls_lexeme;

/* The comments name a node's parts, from `a` on. Lists are linked by `next`. */
typedef enum {
    LS_NODE_CONSTANT,
    LS_NODE_VARIABLE,
    LS_NODE_GLOBAL,    /* a variable of the rendering, or a function */
    LS_NODE_LIST,      /* items */
    LS_NODE_TUPLE,     /* items */
    LS_NODE_DICT,      /* keys and values in turn */
    LS_NODE_ATTRIBUTE, /* owner */
    LS_NODE_ITEM,      /* owner, key */
    LS_NODE_SLICE,     /* owner, start?, stop?, step? */
    LS_NODE_CALL,      /* function, arguments */
    LS_NODE_FILTER,    /* subject, or NULL for a block's text; arguments */
    LS_NODE_TEST,      /* subject, arguments */
    LS_NODE_NOT,       /* operand */
    LS_NODE_SIGN,      /* operand */
    LS_NODE_AND,       /* left, right */
    LS_NODE_OR,        /* left, right */
    LS_NODE_BINARY,    /* left, right */
    LS_NODE_COMPARE,   /* first, links */
    LS_NODE_LINK,      /* the right side of a comparison */
    LS_NODE_CHOICE,    /* condition, value, other value? */

    LS_NODE_OUTPUT,  /* expression */
    LS_NODE_IF,      /* condition, statements, other statements */
    LS_NODE_FOR,     /* items, scope, scope of `else`?, scope of the condition? */
    LS_NODE_SET,     /* target, value */
    LS_NODE_CAPTURE, /* target, or NULL to write the text; scope */
    LS_NODE_MACRO,   /* target, scope */
    LS_NODE_BREAK,
    LS_NODE_CONTINUE,
    LS_NODE_SCOPE, /* targets that are given a value, statements, expression?, SETs that open it */
} ls_node_kind;

typedef struct ls_node {
    ls_node_kind kind;
    int line;
    struct ls_node *a, *b, *c, *d, *next;
    ls_value value;  /* a constant, or the name of a variable, attribute, filter or test */
    ls_span keyword; /* under which it is passed as an argument; "*" and "**" unpack it */
    ls_operator operation;
    const ls_builtin *builtin; /* NULL for a filter or test that is an error once it is reached */
    int hops, slot;            /* of a variable: how many macros outward, and where in that frame */
    int slot_count;            /* of the scope of a template or macro */
} ls_node;

typedef struct {
    ls_run *run;
    const ls_lexeme *at;
    bool in_loop;
} ls_parser;

/* lexer.c. Appends to `literals` as ls_template_literals describes. */
const ls_lexeme *ls_lex(ls_run *r, ls_span source, ls_buffer *literals);

/* expressions.c */
ls_node *ls_new_node(ls_run *r, ls_node_kind kind, ls_node *a, ls_node *b);
/* These take a delimiter, a name or a symbol. */
bool ls_looking_at(const ls_parser *p, const char *spelling);
bool ls_accept(ls_parser *p, const char *spelling);
void ls_expect(ls_parser *p, const char *spelling);
void ls_unexpected(const ls_parser *p, const char *wanted) __attribute__((noreturn));
ls_node *ls_parse_variable(ls_parser *p);
ls_node *ls_parse_primary(ls_parser *p);
ls_node *ls_parse_condition(ls_parser *p); /* an expression without `if` */
ls_node *ls_parse_expression(ls_parser *p);
/* One item, or a tuple of them without parentheses. */
ls_node *ls_parse_items(ls_parser *p, ls_node *(*parse_item)(ls_parser *p));
/* From the filter's name on. */
ls_node *ls_parse_filter(ls_parser *p, ls_node *subject);

/* statements.c. Returns a scope. */
ls_node *ls_parse_template(ls_run *r, const ls_lexeme *lexemes);

/* scopes.c. Gives each variable its slot, and each filter and test its function. */
void ls_resolve_names(ls_run *r, ls_node *root);

#endif
