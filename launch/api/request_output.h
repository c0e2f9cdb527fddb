/* Collects what the engine has produced for a request so far, like vLLM's RequestOutput. The answer
 * lines of `generate`, HTTP responses and streamed chunks are all built from it, so they cannot
 * disagree. */
#ifndef LOCKSTEP_LAUNCH_API_REQUEST_OUTPUT_H
#define LOCKSTEP_LAUNCH_API_REQUEST_OUTPUT_H

#include "launch/api/request.h"

/* The error message for an LS_BROKEN event that has no constraint_error. */
#define NON_FINITE_LOGITS_MESSAGE "the model's logits are not finite; are its weights damaged?"

/* Tokens with their logprobs, each followed by the top logprobs at its position. */
typedef struct {
    ls_candidate *items; /* [token][1 + top_count] */
    size_t count, capacity;
    int top_count;
} token_list;

/* Returns a token's entry. Its top logprobs are the next `top_count` entries, best first. */
static inline const ls_candidate *token_at(const token_list *list, size_t index) {
    return list->items + index * (1 + list->top_count);
}

typedef enum { TEXT_BLOCK, REASONING_BLOCK, CALL_BLOCK } block_kind;

/* A tool call, or a run of text or of reasoning. */
typedef struct {
    block_kind kind;
    ls_buffer text;     /* for a call, its arguments as JSON */
    json_t *id, *name;  /* of a call */
    bool is_incomplete; /* a streamed call's arguments were malformed or cut off */
} output_block;

/* The output of one of a request's `n` choices. */
typedef struct {
    /* These hold only what has come since the last clear_sent. */
    ls_buffer text, reasoning;
    token_list tokens;

    /* All tool calls so far. If the request `wants_blocks`, the text and the reasoning are among
     * them too, and not in the buffers above. */
    output_block *blocks;
    size_t block_count, block_capacity;
    size_t block_bytes; /* the memory that they take */
    size_t sent_blocks; /* how many of them have started to be sent */
    size_t sent_bytes;  /* how much of the last of those has been sent */
    bool wants_blocks;

    ls_state state;
    int matched_stop; /* as in ls_event */
    int accepted_drafts, rejected_drafts;
    json_int_t generated_tokens;
    json_int_t reasoning_tokens; /* those up to the latest text of reasoning */
    float score;                 /* in a beam search, the beam's score */
    int call_count;
    int max_calls;   /* later tool calls are dropped */
    bool drops_call; /* the call that is being streamed is one of those */
    ls_reply_parser *parser;
} choice_output;

typedef struct {
    const parsed_request *request;
    choice_output *choices; /* [prompt][n] */
    int choice_count;
    token_list *prompt_logprobs; /* [prompt]; each list starts at its prompt's second token */
    json_int_t prompt_tokens, completion_tokens, cached_tokens;
    int *cached_by_prompt;
    ls_error *failure;      /* why an LS_BROKEN event has ended the request, or NULL */
    bool non_finite_logits; /* it was the model's fault, and not the request's */
} request_output;

/* Returns an empty output, with `n` choices for each prompt. The request must have passed
 * check_request, and must outlive the output. */
request_output start_request_output(const parsed_request *request);
/* Frees what the output owns. It accepts a zeroed output. */
void free_request_output(request_output *self);

/* Adds an engine event that belongs to the request's prompt number `prompt`. After an LS_BROKEN
 * event, no more output is kept. */
void record_event(request_output *self, int prompt, const ls_event *event);
/* Empties a choice's text, reasoning and tokens, and marks its blocks as sent. */
void clear_sent(choice_output *choice);

/* Returns the first block that may have unsent text. */
size_t first_open_block(const choice_output *choice);
/* Returns the text that a block, from the first open one on, has gained since clear_sent. */
ls_span unsent_text(const choice_output *choice, size_t block);
bool has_unsent_blocks(const choice_output *choice);

/* Returns OpenAI's `finish_reason`, or NULL while the choice is still running. */
const char *finish_reason(const choice_output *choice);
/* Appends the tokens' logprobs to a JSON array, and returns that array. */
json_t *append_logprobs(json_t *array, const token_list *list);

/* Each of the following functions returns a new JSON value. */

/* Returns OpenAI's `usage` object, with the token counts so far. */
json_t *usage_json(const request_output *self);
/* Returns a tool call in the shape of OpenAI's chats, with these arguments. */
json_t *tool_call_json(const output_block *call, ls_span arguments);
/* Returns the list of all calls of a choice whose request does not want blocks. */
json_t *tool_calls_json(const choice_output *choice);
json_t *token_ids_json(const token_list *list);
json_t *prompt_ids_json(const parsed_prompt *prompt);
/* Returns the echoed prompt, which may be empty, followed by the choice's text. */
json_t *completion_text(const ls_buffer *echo, const choice_output *choice);
/* Returns an id such as "cmpl-" and 16 hexadecimal digits. It is unique, but not secret. */
json_t *unique_id(const char *prefix);
/* Returns the text as a JSON string, in which bytes that are not UTF-8 have become U+FFFD. */
json_t *to_json_string(ls_span text);

#endif
