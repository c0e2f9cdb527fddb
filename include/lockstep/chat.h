/* Chats with tools and reasoning, in the shapes of OpenAI's API.
 *
 * Load the model's template with ls_chat_load (lockstep/text.h). For each turn, build the prompt
 * with ls_chat_build_prompt, submit it to an engine, and push the text of its events into a reply
 * parser, which splits that text into content, reasoning and tool calls. examples/chat.c is a whole
 * program. None of these calls needs a group or an engine. */
#ifndef LOCKSTEP_CHAT_H
#define LOCKSTEP_CHAT_H

#include <stddef.h>

#include "lockstep/error.h"
#include "lockstep/text.h"

LS_BEGIN_PUBLIC

/* A conversation, as the fields of OpenAI's chat request. The strings are terminated JSON texts. */
typedef struct {
    /* The list of messages, which may have tool calls, tool results and reasoning. */
    const char *messages_json;
    /* The list of tools that the model may call, or NULL. An empty list offers none. */
    const char *tools_json;
    /* An object of further template variables (vLLM's chat_template_kwargs), such as
     * {"enable_thinking": false}, or NULL. */
    const char *variables_json;
    /* Ends the prompt with the start of a new assistant message. Set it to get a reply. */
    bool add_generation_prompt;
    /* Ends the prompt inside the last message, so that the model continues that message. It cannot
     * be combined with add_generation_prompt. */
    bool continue_final_message;
} ls_chat_request;

/* How a model writes its tool calls. */
typedef enum {
    LS_TOOL_CALLS_NONE,   /* the parser looks for no calls */
    LS_TOOL_CALLS_HERMES, /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Qwen */
    LS_TOOL_CALLS_LLAMA3  /* the whole reply is {"name": ..., "parameters": ...}, once or more */
} ls_tool_call_format;

/* The markup to expect in a reply. With a zeroed format, all of the text is content. */
typedef struct {
    ls_tool_call_format tool_calls;
    bool may_reason;          /* the reply may open with <think>...</think> */
    bool starts_in_reasoning; /* the prompt already ends with <think> */
    /* The names of the tools that were offered, ending with NULL. A call to any other tool is not a
     * valid call. If the list itself is NULL, every name is valid. */
    char **tool_names;
} ls_reply_format;

/* Frees the tool names that ls_chat_build_prompt has put in a format, and zeroes the format. */
void ls_reply_format_free(ls_reply_format *format);

/* Tells whether a model's folder has a chat template. It is false only if the folder's files can be
 * read and hold none, so that a damaged template is reported by ls_chat_load and not overlooked. */
bool ls_chat_exists(const char *folder);

/* Tells whether the chat template's source contains `name`. A template silently ignores a variable
 * that it never names, so use this to check for "tools" or "reasoning_effort". Some checkpoints
 * have a second template for conversations with tools, which `with_tools` selects. */
bool ls_chat_mentions(const ls_chat *chat, bool with_tools, const char *name);

/* Returns the text of the BOS token that the template writes, or NULL if it writes none. The result
 * lives as long as the chat. */
const char *ls_chat_bos_token(const ls_chat *chat);

/* Applies the chat template to a conversation, and appends the prompt's ids to `tokens`. Only the
 * template can write a control token: one that is spelled out in the request is encoded as ordinary
 * text. Nothing of the request is kept after the call.
 *
 * Unless `format` is NULL, it receives the format of the reply to this prompt, which the caller
 * frees with ls_reply_format_free. Its `tool_calls` is LS_TOOL_CALLS_NONE if the request offers no
 * tools, and also if the model writes its calls in a format that the parser does not know; such
 * calls would come out as content.
 *
 * The call fails if a JSON text is malformed, if a message or a tool has the wrong shape, or if the
 * template raises an error. The message names the place, as in `messages[3].content[0]`. A failure
 * leaves `tokens` and `format` as they were. */
bool ls_chat_build_prompt(const ls_chat *chat, const ls_chat_request *request, ls_tokens *tokens,
                          ls_reply_format *format, ls_error *error);

typedef enum { LS_PART_CONTENT, LS_PART_REASONING, LS_PART_TOOL_CALL } ls_reply_part_kind;

/* A piece of content, a piece of reasoning, or one whole tool call. Its strings are UTF-8 and not
 * terminated. They belong to the parser, and are valid only during the callback. */
typedef struct {
    ls_reply_part_kind kind;
    const char *text; /* never empty; for a tool call, its arguments as a JSON object */
    size_t text_bytes;
    const char *name; /* the function that a tool call names; otherwise NULL */
    size_t name_bytes;
} ls_reply_part;

/* Splits one streamed reply into parts. Use one parser for each choice of a request, from one
 * thread at a time. */
typedef struct ls_reply_parser ls_reply_parser;

/* Returns a parser that the caller destroys before it frees the format. The call cannot fail.
 * `on_part` is called from ls_reply_parser_push, and must neither push to the parser nor destroy
 * it. */
ls_reply_parser *ls_reply_parser_create(ls_reply_format format,
                                        void (*on_part)(void *context, const ls_reply_part *part),
                                        void *context);
/* Frees a parser, and drops any text that it still holds back. Accepts NULL. */
void ls_reply_parser_destroy(ls_reply_parser *parser);

/* Copies the reply's next text, and calls `on_part` for each part that is now certain. The text
 * must be whole UTF-8 characters, as an ls_event's is; it may be empty. Text that may yet turn out
 * to be markup is held back, so set `last` with the final text to release it, and push no more.
 *
 * How the reply is cut into pushes does not change the content, reasoning or calls. The call cannot
 * fail: what looks like a tool call but is malformed, or names a tool that was not offered, comes
 * out as content. */
void ls_reply_parser_push(ls_reply_parser *parser, const char *text, size_t bytes, bool last);

LS_END_PUBLIC

#endif
