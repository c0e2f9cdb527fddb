/* Chat templates disagree on the shape of a conversation with tool calls. A template's profile is
 * the parsed template together with the shape that it needs, which is found by probing it. */
#ifndef LOCKSTEP_TEXT_CHAT_PROFILE_H
#define LOCKSTEP_TEXT_CHAT_PROFILE_H

#include "text/chat/chat.h"
#include "text/jinja/template.h"

/* How the template wants a tool call's `arguments`. */
typedef enum {
    LS_ARGUMENTS_AS_GIVEN, /* it takes both of the other forms */
    LS_ARGUMENTS_AS_OBJECT,
    LS_ARGUMENTS_AS_TEXT /* a string of JSON */
} ls_arguments_form;

/* How the template wants the `content` of a message that has tool calls and no text: absent, the
 * empty string, or Python's None. */
typedef enum { LS_CONTENT_LEFT_OUT, LS_CONTENT_EMPTY, LS_CONTENT_NONE } ls_missing_content_form;

/* Where the template reads the tools. */
typedef enum {
    LS_TOOLS_IN_VARIABLE,       /* `tools`, if anywhere */
    LS_TOOLS_IN_OTHER_VARIABLE, /* the profile's `tools_variable` */
    LS_TOOLS_IN_SYSTEM_FIELD,   /* as JSON text in the `tools` of the system message */
    LS_TOOLS_IN_SYSTEM_TEXT     /* nowhere, so they are described in the system message's text */
} ls_tools_place;

/* Where the template reads a message's reasoning. */
typedef enum {
    LS_REASONING_AS_USUAL, /* `reasoning_content` or `thinking`, if anywhere */
    LS_REASONING_IN_FIELD, /* `reasoning` */
    LS_REASONING_IN_PART   /* a part of the content, of the type "thinking" */
} ls_reasoning_place;

/* With all settings zero, a conversation reaches the template as transformers would pass it. */
typedef struct {
    ls_template *template;
    json_t *special_tokens; /* the variables bos_token, eos_token and the like */
    ls_reply_format format; /* of the model's replies, without tools */
    ls_tools_place tools_place;
    const char *tools_variable;
    ls_reasoning_place reasoning_place;
    ls_arguments_form arguments;
    ls_missing_content_form missing_content;
    bool lacks_developer_role;    /* so "developer" is passed as "system" */
    bool lacks_tool_calls;        /* so a conversation with tool calls is refused */
    bool needs_calls_in_content;  /* unless they are written into the content instead */
    bool needs_text_in_reasoning; /* a message with calls may have text or reasoning, not both */
    bool needs_short_ids;         /* a call's id must be nine letters and digits */
    bool needs_named_ids;         /* it must be "functions.NAME:NUMBER" */
    bool needs_separate_text_message; /* a message may have text or calls, but not both */
    bool needs_single_calls;      /* a message may have one call, and its result must come next */
    bool needs_tool_descriptions; /* every tool must have a description, even an empty one */
} ls_template_profile;

/* Fills in the profile's settings by rendering small probe conversations. Appends some of the
 * renderings to `markup`, the text in which the caller looks for control tokens, because they show
 * tags that the template builds from several pieces. */
void ls_probe_template(ls_template_profile *profile, ls_buffer *markup);

/* Validates and renders the conversation, and replaces the contents of `prompt` with the result.
 * It is defined in conversation.c. */
bool ls_render_conversation(const ls_template_profile *profile, const ls_conversation *conversation,
                            ls_template_limits limits, ls_tainted_text *prompt, ls_error *error);

#endif
