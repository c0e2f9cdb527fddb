/* The lexer, the parser and the syntax tree of templates. */
#ifndef LOCKSTEP_TEXT_JINJA_SYNTAX_H
#define LOCKSTEP_TEXT_JINJA_SYNTAX_H

#include "text/jinja/builtins.h"

typedef enum {
    LS_LEXEME_TEXT,      /* text between tags */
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
    ls_value value; /* for LS_LEXEME_TEXT and LS_LEXEME_CONSTANT */
    struct ls_lexeme *next;
} ls_lexeme;

/* Each comment names the fields of ls_node that hold the node's children; ? marks an optional one.
 * A child that is a list, such as `items`, is linked through `next`. */
typedef enum {
    LS_NODE_CONSTANT,
    LS_NODE_VARIABLE,    /* default_value?, if it is a macro's parameter */
    LS_NODE_GLOBAL,      /* no children; a variable passed to the rendering, or a global function */
    LS_NODE_LIST,        /* items */
    LS_NODE_TUPLE,       /* items */
    LS_NODE_DICT,        /* items: keys and values alternate */
    LS_NODE_ATTRIBUTE,   /* operand */
    LS_NODE_ITEM,        /* operand, key */
    LS_NODE_SLICE,       /* operand, start?, stop?, step? */
    LS_NODE_CALL,        /* operand (the function), arguments */
    LS_NODE_FILTER,      /* operand (NULL for the text of a block), arguments */
    LS_NODE_TEST,        /* operand, arguments */
    LS_NODE_NOT,         /* operand */
    LS_NODE_SIGN,        /* operand */
    LS_NODE_AND,         /* left, right */
    LS_NODE_OR,          /* left, right */
    LS_NODE_BINARY,      /* left, right */
    LS_NODE_COMPARE,     /* left, comparisons: a chain such as a < b <= c */
    LS_NODE_COMPARISON,  /* operand: one link of that chain, such as <= c */
    LS_NODE_CONDITIONAL, /* condition, then_branch, else_branch?: the expression a if b else c */

    LS_NODE_OUTPUT,  /* operand */
    LS_NODE_IF,      /* condition, then_branch, else_branch? (both are lists of statements) */
    LS_NODE_FOR,     /* iterable, body, else_branch?, loop_filter? (the last three are scopes) */
    LS_NODE_SET,     /* target, right */
    LS_NODE_CAPTURE, /* target (NULL to output the text), body: a `set` or `filter` block */
    LS_NODE_MACRO,   /* target, body */
    LS_NODE_BREAK,
    LS_NODE_CONTINUE,
    /* parameters (of a macro, or a loop's variables), statements, expression? (a loop's `if`, or a
     * block's filters), prologue (assignments that initialise the scope's variables on entry) */
    LS_NODE_SCOPE,
} ls_node_kind;

typedef struct ls_node {
    ls_node_kind kind;
    int line;
    /* A node has up to four children. Each union gives one of them its name for every kind of node;
     * code that treats all kinds alike uses `first` to `fourth`. */
    union {
        struct ls_node *first, *operand, *left, *items, *condition, *iterable, *target, *parameters,
            *default_value;
    };
    union {
        struct ls_node *second, *right, *key, *start, *arguments, *comparisons, *then_branch, *body,
            *statements;
    };
    union {
        struct ls_node *third, *stop, *else_branch, *expression;
    };
    union {
        struct ls_node *fourth, *step, *loop_filter, *prologue;
    };
    struct ls_node *next;
    ls_value value; /* a constant, or the name of a variable, attribute, filter or test */
    ls_span
        keyword; /* for an argument: its keyword, "" if positional, or "*" or "**" to unpack it */
    ls_operator operation;
    const ls_builtin
        *builtin;   /* NULL for an unknown filter or test, which raises if it is reached */
    int frames_out; /* for a variable: how many frames out from the current one it lives */
    int slot;       /* for a variable: its index in that frame */
    int slot_count; /* for the scope of a template or macro: the size of its frame */
} ls_node;

typedef struct {
    ls_run *run;
    const ls_lexeme *current; /* the next lexeme to consume */
    bool in_loop;             /* `break` and `continue` are allowed */
} ls_parser;

/* lexer.c. Returns a linked list that ends with LS_LEXEME_END. Appends to `literals` each string
 * literal and each text between tags, with a NUL before and after it. */
const ls_lexeme *ls_lex(ls_run *run, ls_span source, ls_buffer *literals);

/* expressions.c */

/* Returns a node at the current line with its first two children, which may be NULL. */
ls_node *ls_new_node(ls_run *run, ls_node_kind kind, ls_node *first, ls_node *second);
/* These compare the next lexeme with a delimiter, name or symbol. ls_looking_at only tests it,
 * ls_accept consumes it if it matches, and ls_expect raises if it does not. */
bool ls_looking_at(const ls_parser *parser, const char *spelling);
bool ls_accept(ls_parser *parser, const char *spelling);
void ls_expect(ls_parser *parser, const char *spelling);
/* Raises "expected WANTED, not ...", quoting the next lexeme. */
void ls_raise_unexpected(const ls_parser *parser, const char *wanted) __attribute__((noreturn));
ls_node *ls_parse_variable(ls_parser *parser);
/* Parses a constant, a variable, a list or dictionary literal, or an expression in parentheses. */
ls_node *ls_parse_primary(ls_parser *parser);
/* Parses operands joined by `or`: any expression but a conditional (a if b else c). */
ls_node *ls_parse_expression_without_if(ls_parser *parser);
/* Parses a whole expression, which may be a conditional (a if b else c). */
ls_node *ls_parse_expression(ls_parser *parser);
/* Parses one item, or several comma-separated ones as a tuple without parentheses. */
ls_node *ls_parse_item_or_tuple(ls_parser *parser, ls_node *(*parse_item)(ls_parser *parser));
/* Parses a filter's name and arguments; the | has been consumed. `subject` is the expression that
 * is filtered, or NULL for the text of a block. */
ls_node *ls_parse_filter(ls_parser *parser, ls_node *subject);

/* statements.c. Returns the template's root, a scope node. */
ls_node *ls_parse_template(ls_run *run, const ls_lexeme *lexemes);

/* scopes.c. Assigns each variable a slot in a frame, and looks up each filter and test. */
void ls_resolve_names(ls_run *run, ls_node *root);

#endif
