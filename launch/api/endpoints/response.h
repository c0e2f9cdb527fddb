/* The state of a response to a request that generates, whichever endpoint formats it. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_RESPONSE_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_RESPONSE_H

#include <time.h>

#include "launch/api/common/json_writer.h"
#include "launch/api/request_output.h"

/* How much of a choice has been sent. */
typedef struct {
    bool started;           /* its first chunk, which has the role or the echoed prompt */
    bool finished;          /* its finish_reason */
    json_int_t text_offset; /* the characters so far, for a completion's logprobs */
} choice_progress;

typedef struct {
    request_output result;
    const ls_tokenizer *tokenizer; /* NULL if the model has none */
    json_t *id, *model;
    time_t created;
    choice_progress *sent; /* [choice] */
    int events;            /* the numbered events that its stream has had */

    /* The endpoint sets these while it reads the request. */
    ls_buffer echoed_fields;  /* Responses: what it repeats of the request, as members in JSON */
    json_t *namespaced_tools; /* Responses: maps a tool's name in the chat to its two names */
    bool omits_reasoning;     /* Messages: thinking blocks have no text */
    bool may_fill_context;    /* Messages: max_tokens has been cut to fit the context */
} response;

/* Starts an empty response with a new id. The request, the tokenizer and the model's name must
 * outlive it. */
void start_response(response *self, const parsed_request *request, const char *id_prefix,
                    const ls_tokenizer *tokenizer, json_t *model);
/* Frees what the response owns. It accepts a zeroed response. */
void free_response(response *self);

/* The next three are for an endpoint that `has_blocks`, whose requests have one choice. */

static inline const output_block *block_at(const response *self, size_t index) {
    return &self->result.choices->blocks[index];
}

/* How an API streams the block with this index. */
typedef struct {
    void (*start)(json_writer *out, response *self, size_t index);
    void (*add)(json_writer *out, response *self, size_t index, ls_span text);
    void (*end)(json_writer *out, response *self, size_t index);
} block_writers;

/* Writes the events of the unsent output, and marks it as sent. A block ends when the next one
 * starts, or when the request `is_finished`. */
void stream_blocks(json_writer *out, response *self, block_writers writers, bool is_finished);

/* Returns the memory that the response keeps until its end, even once its stream has sent it. */
size_t count_kept_bytes(const response *self);
/* Estimates the size of the unsent output as JSON. It includes what each choice will repeat of the
 * prompt, even before the engine has computed that. */
size_t estimate_unsent_bytes(const response *self);
/* Estimates what each generated token adds to that, apart from its text. */
size_t estimate_token_bytes(const parsed_request *request);

#endif
