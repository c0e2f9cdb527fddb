/* Chats with tools and reasoning, in the shapes of OpenAI's API.
 *
 * Load the model's template with ls_chat_load (lockstep/text.h). For each turn, build the prompt
 * with ls_chat_build_prompt, submit it to an engine, and push the text of its events into a reply
 * parser, which splits that text into content, reasoning and tool calls. To require a call or an
 * answer of some shape, submit the grammar of ls_reply_grammar with the prompt. examples/chat.c is
 * a whole program. None of these calls needs a group or an engine. */
#ifndef LOCKSTEP_CHAT_H
#define LOCKSTEP_CHAT_H

#include <stddef.h>

#include "lockstep/error.h"
#include "lockstep/text.h"

LS_BEGIN_PUBLIC

typedef struct ls_grammar ls_grammar; /* see lockstep/grammar.h */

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

/* How a model writes its tool calls. docs/tools.md shows each format in full. */
typedef enum {
    LS_TOOL_CALLS_NONE,   /* the parser looks for no calls */
    LS_TOOL_CALLS_HERMES, /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Qwen */
    LS_TOOL_CALLS_LLAMA3, /* the whole reply is {"name": ..., "parameters": ...}, once or more */
    LS_TOOL_CALLS_QWEN3_CODER,
    LS_TOOL_CALLS_GLM45,
    LS_TOOL_CALLS_GLM47,
    LS_TOOL_CALLS_MINIMAX_M2,
    LS_TOOL_CALLS_MISTRAL_LIST, /* [TOOL_CALLS][{"name": ..., "arguments": ...}] */
    LS_TOOL_CALLS_MISTRAL,      /* [TOOL_CALLS]name[ARGS]{...} */
    LS_TOOL_CALLS_DEEPSEEK_V3,
    LS_TOOL_CALLS_DEEPSEEK_V31,
    LS_TOOL_CALLS_KIMI_K2,
    LS_TOOL_CALLS_GEMMA4,
    LS_TOOL_CALLS_GRANITE,
    LS_TOOL_CALLS_PHI4_MINI,
    LS_TOOL_CALLS_OLMO3,
    LS_TOOL_CALLS_HARMONY /* gpt-oss */
} ls_tool_call_format;

/* How a model marks its reasoning. */
typedef enum {
    LS_REASONING_THINK,   /* <think>...</think> */
    LS_REASONING_MISTRAL, /* [THINK]...[/THINK] */
    LS_REASONING_GEMMA4,  /* <|channel>thought...<channel|> */
    LS_REASONING_GRANITE, /* <think>...</think><response>...</response> */
    LS_REASONING_HARMONY  /* gpt-oss's analysis and final channels */
} ls_reasoning_format;

/* The markup to expect in a reply. With a zeroed format, all of the text is content. */
typedef struct {
    ls_tool_call_format tool_calls;
    bool may_reason;          /* the reply may open with reasoning */
    bool starts_in_reasoning; /* the prompt has already opened the reasoning */
    /* The names of the tools that were offered, ending with NULL. A call to any other tool is not a
     * valid call. If the list itself is NULL, every name is valid. */
    char **tool_names;
    ls_reasoning_format reasoning;
    /* The offered tools with their schemas, which only ls_chat_build_prompt can set; or NULL. */
    struct ls_reply_tools *tools;
    /* Set this yourself to get each tool call in pieces, as it is written, instead of whole. */
    bool streams_calls;
} ls_reply_format;

/* Frees the tools that ls_chat_build_prompt has put in a format, and zeroes the format. */
void ls_reply_format_free(ls_reply_format *format);

/* Works as ls_chat_load does, but uses the Jinja template in the file `template_path` in place of
 * all of the checkpoint's own. If that is NULL, it is ls_chat_load. */
ls_chat *ls_chat_load_template(const char *folder, const char *template_path,
                               const ls_tokenizer *tokenizer, ls_error *error);

/* Tells whether a model's folder has a chat template. It is false only if the folder's files can be
 * read and hold none, so that a damaged template is reported by ls_chat_load and not overlooked. */
bool ls_chat_exists(const char *folder);

/* Tells whether the chat template's source contains `name`. A template silently ignores a variable
 * that it never names, so use this to check for "tools" or "reasoning_effort". Some checkpoints
 * have a second template for conversations with tools, which `with_tools` selects. */
bool ls_chat_mentions(const ls_chat *chat, bool with_tools, const char *name);

/* Tells whether the prompts of this chat show the model a request's tools. */
bool ls_chat_takes_tools(const ls_chat *chat);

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

/* OpenAI's `tool_choice`. */
typedef enum {
    LS_TOOL_CHOICE_AUTO,     /* the model decides whether to call tools */
    LS_TOOL_CHOICE_NONE,     /* it calls none */
    LS_TOOL_CHOICE_REQUIRED, /* it calls at least one, and writes no content */
    LS_TOOL_CHOICE_NAMED     /* it calls `tool_name` once, and writes no content */
} ls_tool_choice;

/* What a reply must be like. A zeroed one asks only that calls of `strict` tools match their
 * schemas. At most one of the constraints on the content may be set. */
typedef struct {
    ls_tool_choice tool_choice;
    const char *tool_name;
    bool single_call; /* OpenAI's parallel_tool_calls is false */

    const char *schema_json;    /* the content matches this JSON schema */
    bool json_object;           /* it is any JSON object */
    const char *regex;          /* all of it matches this regular expression */
    const char *const *choices; /* it is one of these `choice_count` strings */
    int choice_count;
} ls_reply_constraint;

/* Compiles the grammar of a reply, for the `grammar` of an ls_request. `format` comes from
 * ls_chat_build_prompt with the same chat. The model may reason freely first. With tools and a
 * constraint on the content, the reply is then either calls or such content.
 *
 * `*grammar` receives a reference that the caller releases, or NULL if the reply needs no grammar:
 * the content is free, no call is required, and no tool is `strict`. In any grammar, the arguments
 * of a strict tool match its schema, and the call fails if that cannot be enforced. Those of other
 * tools match their schema too if it can be enforced, and are otherwise any object.
 *
 * Compiling may take a while, so keep it off the engine's thread. */
bool ls_reply_grammar(const ls_chat *chat, const ls_reply_format *format,
                      const ls_reply_constraint *constraint, ls_grammar **grammar, ls_error *error);

typedef enum {
    LS_PART_CONTENT,
    LS_PART_REASONING,
    LS_PART_TOOL_CALL, /* a whole call; only without `streams_calls` */
    /* With `streams_calls`, a call is a start, then pieces of its arguments, and then always an
     * end. No other part comes in between. */
    LS_PART_CALL_START,
    LS_PART_CALL_ARGUMENTS,
    LS_PART_CALL_END
} ls_reply_part_kind;

/* A piece of content or of reasoning, or a tool call or a piece of one. Its strings are UTF-8 and
 * not terminated. They belong to the parser, and are valid only during the callback. */
typedef struct {
    ls_reply_part_kind kind;
    /* For a call, its arguments as a JSON object, or the next piece of that. It is empty only at a
     * call's start and end. */
    const char *text;
    size_t text_bytes;
    const char *name; /* the function, in a whole call or a call's start; otherwise NULL */
    size_t name_bytes;
    /* With the name, the id that the model gave the call before its arguments; otherwise NULL. */
    const char *id;
    size_t id_bytes;
    /* At a call's end: the arguments were malformed or cut off, so their pieces are no whole JSON
     * object. */
    bool incomplete;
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
 * is UTF-8, and may be empty or end inside a character. Text that may yet turn out
 * to be markup is held back, so set `last` with the final text to release it, and push no more.
 *
 * How the reply is cut into pushes does not change the content, reasoning or calls. The call cannot
 * fail: what looks like a tool call but is malformed, or names a tool that was not offered, comes
 * out as content. With `streams_calls` that holds until the call has started, which is where its
 * arguments begin. If they go wrong, the call ends as `incomplete`, and the text from that point
 * on is content. */
void ls_reply_parser_push(ls_reply_parser *parser, const char *text, size_t bytes, bool last);

LS_END_PUBLIC

#endif
