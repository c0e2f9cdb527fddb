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
    int events;            /* the named events that its stream has had */
} response;

/* Returns an empty response with a new id. The request, the tokenizer and the model's name must
 * outlive it. */
response start_response(const parsed_request *request, const char *id_prefix,
                        const ls_tokenizer *tokenizer, json_t *model);
/* Frees what the response owns. It accepts a zeroed response. */
void free_response(response *self);

/* Estimates the size of the unsent output as JSON. It includes what each choice will repeat of the
 * prompt, even before the engine has computed that. */
size_t estimate_unsent_bytes(const response *self);
/* Estimates what each generated token adds to that, apart from its text. */
size_t estimate_token_bytes(const parsed_request *request);

#endif
