/* An outcome in OpenAI's shapes, whole or as the chunks of a stream. */
#ifndef LOCKSTEP_LAUNCH_SERVE_OPENAI_H
#define LOCKSTEP_LAUNCH_SERVE_OPENAI_H

#include <time.h>

#include "launch/api/outcome.h"

/* How much of a choice has been sent. */
typedef struct {
    bool begun, ended;
    json_int_t characters;
} progress;

typedef struct {
    outcome result;
    const ls_tokenizer *tokenizer; /* or NULL */
    json_t *id, *model;
    time_t created;
    progress *sent; /* [choice] */
} output;

/* All three outlive the output. */
output start_output(const parsed_request *request, const ls_tokenizer *tokenizer, json_t *model);
/* Accepts a zeroed output. */
void free_output(output *self);

json_t *whole_output(output *self);
/* What is new in a choice; NULL if that is nothing. */
json_t *next_chunk(output *self, int index);
json_t *usage_chunk(const output *self);

#endif
