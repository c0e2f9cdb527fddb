/* Sorts a chat model's text, as it comes, into content, reasoning and tool calls. How the text is
 * cut into pieces has no bearing on the result. */
#ifndef LOCKSTEP_TEXT_OUTPUT_REPLY_H
#define LOCKSTEP_TEXT_OUTPUT_REPLY_H

#include "text/span.h"

typedef enum { LS_NO_CALLS, LS_HERMES_CALLS, LS_LLAMA_CALLS } ls_call_form;

/* Zeros leave all of the text as content. */
typedef struct {
    ls_call_form calls;
    bool may_reason;   /* the text may open with a stretch of reasoning */
    bool is_reasoning; /* the prompt has opened that already */
} ls_reply_form;

/* What a model with this template writes after this prompt. Set `calls` to LS_NO_CALLS where the
 * request has no tools. */
ls_reply_form ls_reply_form_of(ls_span template_source, ls_span prompt);

/* Valid UTF-8, during the call that hands it over. A tool call comes whole. */
typedef struct {
    enum { LS_CONTENT, LS_REASONING, LS_CALL } kind;
    ls_span text; /* of a call, its arguments as a JSON object */
    ls_span name; /* of a call */
} ls_reply_part;

typedef struct ls_reply ls_reply;

ls_reply *ls_reply_create(ls_reply_form form, void (*take)(void *context, const ls_reply_part *),
                          void *context);
/* Accepts NULL. */
void ls_reply_destroy(ls_reply *reply);

/* `text` is whole characters. The last piece also releases what was held back. */
void ls_reply_push(ls_reply *reply, ls_span text, bool last);

#endif
