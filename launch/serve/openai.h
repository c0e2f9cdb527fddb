/* Formats a request's output as OpenAI's JSON: as one whole response, or as the chunks of a stream.
 */
#ifndef LOCKSTEP_LAUNCH_SERVE_OPENAI_H
#define LOCKSTEP_LAUNCH_SERVE_OPENAI_H

#include <time.h>

#include "launch/api/request_output.h"
#include "launch/serve/json_writer.h"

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

/* Writes all unsent output, and marks it as sent. For a stream, that is one server-sent event for
 * each choice that has any, and the usage if it was asked for and the request `is_finished`.
 * Otherwise it is the whole response, and the request must have finished. */
void write_response(json_writer *out, response *self, bool is_finished);
/* Writes a prompt's token ids as the member `key` of an open object. */
void write_prompt_ids(json_writer *out, const char *key, const parsed_prompt *prompt);

/* Estimates the size of the unsent output as JSON. It includes what each choice will repeat of the
 * prompt, even before the engine has computed that. */
size_t estimate_unsent_bytes(const response *self);
/* Estimates what each generated token adds to that, apart from its text. */
size_t estimate_token_bytes(const parsed_request *request);

#endif
