/* How each family of models marks its reasoning and writes its tool calls. The parser, the grammar
 * and the recognition of templates all read these descriptions, so a new form is a row in forms.c.
 * The strings are patterns (markup.h) unless their comment says otherwise. */
#ifndef LOCKSTEP_TEXT_OUTPUT_FORMS_H
#define LOCKSTEP_TEXT_OUTPUT_FORMS_H

#include "lockstep/chat.h"
#include "text/output/markup.h"

enum {
    LS_CALL_FORM_COUNT = LS_TOOL_CALLS_HARMONY + 1,
    LS_REASONING_FORM_COUNT = LS_REASONING_HARMONY + 1
};

/* Plain texts, all of which a template of some form contains. The second may be NULL. */
typedef const char *ls_signature[2];

typedef struct {
    ls_signature signature;
    const char *open, *close; /* `close` is one marker */
    /* What may stand around the content, or NULL. `content_close` is one marker. */
    const char *content_open, *content_close;
    /* If set, the reply is a series of messages with this between them. Each is reasoning, content
     * within its markers, or a call. */
    const char *next_message;
} ls_reasoning_form;

typedef enum {
    LS_CALL_IS_JSON,    /* a call is {"name": NAME, "arguments": OBJECT} */
    LS_CALL_HAS_OBJECT, /* a call is `header`, the arguments as an object, and `footer` */
    LS_CALL_HAS_LIST    /* a call is `header`, each argument by itself, and `footer` */
} ls_call_shape;

/* How values differ from JSON's. */
typedef struct {
    bool python; /* Python's literals are allowed too: 'text', True, False and None */
    /* If set, strings stand between two of this marker, without escapes, and keys are bare. */
    const char *quote;
} ls_value_syntax;

/* A block of calls is `open`, then calls with `separator` between them, and then `close`. */
typedef struct {
    ls_signature signature;
    ls_call_shape shape;
    ls_value_syntax values;
    const char *open, *close;
    const char *separator;       /* NULL if a block has one call */
    const char *block_separator; /* NULL if a reply has one block */
    const char *header, *footer;

    /* For LS_CALL_IS_JSON: the plain key of the arguments, and any members that follow them. */
    const char *arguments_key, *last_members;

    /* For LS_CALL_HAS_LIST: an argument is `key`, its value and `value_end`. With a `value_end`, a
     * string is raw text, so only the tool's schema tells "1" from 1. */
    const char *key, *value_end;
    const char *argument_separator; /* for the grammar, or NULL; `key` tolerates it */
    bool value_has_own_lines;       /* a line feed stands on each side of a value */

    bool only_at_start; /* calls have no marker, so they cannot follow content */
    bool needs_close;   /* a block without its `close` may be ordinary text, and so is no call */
    bool may_lack_open; /* models sometimes leave out `open` */
    bool sorts_keys;    /* the template writes the keys of objects in alphabetical order */
} ls_call_form;

/* These are indexed by ls_reasoning_format and ls_tool_call_format. The row of LS_TOOL_CALLS_NONE
 * is empty. */
extern const ls_reasoning_form ls_reasoning_forms[LS_REASONING_FORM_COUNT];
extern const ls_call_form ls_call_forms[LS_CALL_FORM_COUNT];

/* These return NULL if a reply of this format has no reasoning, or no calls. */
const ls_reasoning_form *ls_reasoning_form_of(const ls_reply_format *format);
const ls_call_form *ls_call_form_of(const ls_reply_format *format);

/* Tells whether a form, which may be NULL, writes a call's arguments as one JSON object. */
bool ls_has_json_arguments(const ls_call_form *form);

enum { LS_MAX_CALL_MARKERS = 2 };
/* Stores the markers with which calls can begin after content, and returns their number. The first
 * is that of `open`, and the second that of `header`. `form` may be NULL. */
int ls_call_markers(const ls_call_form *form, ls_span markers[LS_MAX_CALL_MARKERS]);

/* Tells whether a special token is a marker that the parser must see, although generated text
 * leaves out other special tokens. */
bool ls_is_reply_marker(const ls_tokenizer *tokenizer, ls_span token_string);

#endif
