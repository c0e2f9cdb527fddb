/* Formats a request's output as OpenAI's JSON: as one whole response, or as the chunks of a stream.
 */
#ifndef LOCKSTEP_LAUNCH_SERVE_OPENAI_H
#define LOCKSTEP_LAUNCH_SERVE_OPENAI_H

#include <time.h>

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
} response;

/* Returns an empty response with a new id. The request, the tokenizer and the model's name must
 * outlive it. */
response start_response(const parsed_request *request, const ls_tokenizer *tokenizer,
                        json_t *model);
/* Frees what the response owns. It accepts a zeroed response. */
void free_response(response *self);

/* Each of the following functions returns a new JSON value. */

/* Returns the response to a finished request that is not streamed. Call it only once. */
json_t *full_response(response *self);
/* Returns a chunk with the unsent output of the choice `choice_index`, and marks that output as
 * sent. Returns NULL if there is nothing to send. */
json_t *next_chunk(response *self, int choice_index);
/* Returns a stream's last chunk, which has the usage and no choices. */
json_t *usage_chunk(const response *self);

#endif
