/* The state of the reply parser, which reply.c and calls.c share. The parser is a state machine
 * over a reply's text as it is streamed. It splits the text into reasoning, content and tool calls,
 * and drops the "markup": markers such as <think>, and the source text of calls.
 *
 * To "emit" a part is to pass it to the `on_part` callback. Text between the offsets `emitted` and
 * `scanned` is "held", because it may yet turn out to be markup. Each handle_ function handles one
 * state: it returns true after it has made progress, and false if it needs more text. */
#ifndef LOCKSTEP_TEXT_OUTPUT_PARSER_H
#define LOCKSTEP_TEXT_OUTPUT_PARSER_H

#include <jansson.h>

#include "text/output/values.h"

typedef enum {
    /* reply.c handles these. */
    BEFORE_MESSAGE, /* at the start, or after reasoning */
    IN_REASONING,
    IN_CONTENT,
    /* calls.c handles these. */
    BEFORE_BLOCK,
    BEFORE_CALL,
    BEFORE_MEMBER, /* of a call that is a JSON object */
    IN_MEMBER,
    BEFORE_OBJECT, /* of all the arguments */
    IN_OBJECT,
    BEFORE_ARGUMENT, /* of a list */
    BEFORE_ARGUMENT_VALUE,
    IN_ARGUMENT_VALUE,
    IN_RAW_STRING,
    BEFORE_FOOTER,
    AFTER_CALL
} ls_parser_state;

/* The tool call that is being read. */
typedef struct {
    ls_buffer name, id;
    ls_buffer arguments; /* as JSON; with `streams_calls`, only what has not been emitted */
    bool has_arguments;  /* they have begun */
    bool in_arguments;   /* and they have not ended */
    bool has_started;
    int member_count; /* of its JSON object, or of its list of arguments */

    /* The member or argument that is being read. */
    ls_buffer key, value;
    ls_value_reader reader;
    unsigned types;     /* a bit for each json_type that the tool's schema allows */
    bool may_be_raw;    /* if it is not a value of those types, it is read again as a raw string */
    size_t ahead_bytes; /* how far past `scanned` it has been read meanwhile */
} ls_parsed_call;

struct ls_reply_parser {
    ls_reply_format format;
    const ls_reasoning_form *reasoning; /* NULL if the reply has none */
    const ls_call_form *calls;          /* likewise */
    void (*on_part)(void *context, const ls_reply_part *part);
    void *context;
    ls_parser_state state;

    ls_buffer text;
    ls_buffer unfinished; /* the first bytes of a character, which are not in `text` yet */
    /* Offsets in `text`. Bytes before `emitted` have been passed on or dropped, and bytes from
     * there up to `scanned` have been looked at and are held back. */
    size_t emitted, scanned;
    size_t marker_end;   /* of the marker that began the calls; no call begins before it again */
    bool at_end;         /* no more text will be pushed */
    bool follows_markup; /* nothing has been emitted since the last marker or call */
    bool has_content;    /* some content has been emitted */
    bool has_reasoned;
    bool content_is_open; /* the form's `content_open` has come */

    ls_parsed_call call;
    /* [name, id, arguments] of whole calls that become content if the wrong text follows. */
    json_t *pending_calls;
};

static inline ls_span ls_unscanned(const ls_reply_parser *parser) {
    return ls_slice(ls_contents(&parser->text), parser->scanned, parser->text.bytes);
}

/* reply.c */

/* Matches a pattern at `ahead_bytes` past the scanned text. */
ls_outcome ls_match_ahead(const ls_reply_parser *parser, size_t ahead_bytes, const char *pattern,
                          ls_captures *captures);
/* Scans white space and then the pattern, if it matches. A NULL or empty pattern matches at once.
 */
ls_outcome ls_scan_markup(ls_reply_parser *parser, const char *pattern, ls_captures *captures);
/* Drops the held text as markup. */
void ls_drop_markup(ls_reply_parser *parser);
/* Emits the held text as content, since it has turned out not to be a tool call. */
void ls_fall_back_to_content(ls_reply_parser *parser);

/* calls.c */

/* Handles any of its states. */
bool ls_handle_calls(ls_reply_parser *parser);
/* With `streams_calls`, emits the arguments that have been read since the last time. */
void ls_emit_arguments(ls_reply_parser *parser);

#endif
