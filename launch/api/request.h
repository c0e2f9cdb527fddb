/* Reads the body of an OpenAI completion or chat request. A field that would change the result is
 * either honoured or refused, never ignored. request.c reads the settings, and the files in fields/
 * the prompts and the constraints. */
#ifndef LOCKSTEP_LAUNCH_API_REQUEST_H
#define LOCKSTEP_LAUNCH_API_REQUEST_H

#include "base/fields.h"
#include "base/span.h"
#include "launch/api/common/body.h"
#include "launch/api/fields/constraint.h"
#include "launch/api/reader.h"

/* Where a body came from, which decides a few defaults and whether it must be a chat. */
typedef enum {
    FOR_GENERATE,   /* the `generate` command; a completion or a chat */
    FOR_TOKENIZE,   /* the `tokenize` command or /tokenize; a completion or a chat */
    FOR_COMPLETION, /* /v1/completions */
    FOR_CHAT        /* /v1/chat/completions, and the APIs that are translated into it */
} request_purpose;

typedef struct {
    ls_tokens tokens;
    ls_buffer echo; /* with `echo`, the prompt's text, which goes before the generated text */
    int max_tokens;
} parsed_prompt;

/* A validated and tokenized request. It owns its memory, and does not point into the JSON body. */
typedef struct {
    ls_request settings; /* all but the prompt and the callback, which make_engine_request adds */
    parsed_prompt *prompts;
    int prompt_count; /* above 1 only for /v1/completions */

    bool is_chat;
    ls_reply_format reply_format;
    size_t tool_bytes;     /* the memory of the parsed tools, which reply_format keeps */
    bool single_tool_call; /* `parallel_tool_calls` is false: calls after the first are dropped */
    bool wants_text;       /* the output is detokenized */
    bool wants_blocks;     /* the output keeps the order of its reasoning, text and tool calls */
    bool echo;
    bool wants_prompt_logprobs_field; /* vLLM's `prompt_logprobs`, as opposed to those of `echo` */
    int output_top_logprobs;          /* how many to list with each generated token */
    int prompt_top_logprobs;          /* how many to list in the `prompt_logprobs` field */
    bool wants_token_ids;             /* `return_token_ids` */
    bool tokens_as_ids;               /* `return_tokens_as_token_ids` */
    bool reports_drafts;
    bool streams;
    bool include_usage, continuous_usage; /* from `stream_options` */

    output_constraint constraint; /* until it has become the grammar of `settings` */

    /* The memory that `settings` points to. */
    int32_t *stop_tokens;
    ls_bias *biases;
    char **stops, *tenant;
    ls_bad_word *bad_words;
    cached_grammar *grammar;
} parsed_request;

/* Validates the fields of `body`, tokenizes its prompts and compiles its grammar, after adding to
 * it the command line's defaults for the fields that it lacks. `purpose` says which command or
 * endpoint it came from. The caller frees `parsed`, also after a failure. */
bool read_request(request_reader *reader, json_t *body, request_purpose purpose,
                  parsed_request *parsed, ls_error *error);
/* Does the same, but leaves the grammar to fields/grammars.h. */
bool read_request_fields(request_reader *reader, json_t *body, request_purpose purpose,
                         parsed_request *parsed, ls_error *error);
void free_request(parsed_request *parsed);

/* Returns the engine's request for the prompt number `prompt`. It points into `parsed`. */
ls_request make_engine_request(const parsed_request *parsed, int prompt,
                               void (*on_event)(void *context, const ls_event *event),
                               void *context);
/* Checks that the engine could run each of the request's prompts, given enough time. */
bool check_request(const ls_engine *engine, const parsed_request *parsed, ls_error *error);

/* Returns an upper bound on the sequences that a request runs at once, from the `n` and
 * `beam_width` in its body and in the command line's `defaults`. The body may be invalid or
 * NULL. */
int max_sequences_of(const json_t *body, const json_t *defaults);
/* Validates request fields that were given as command-line options, before any model is loaded. */
bool check_defaults(json_t *defaults, ls_error *error);
/* Returns a new request body for --prompt: a completion, or a chat with one user message. */
json_t *prompt_body(const char *prompt, bool as_chat, ls_error *error);

#endif
