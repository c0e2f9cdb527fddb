/* What the engine has produced for a request so far. Answer lines, HTTP answers and the chunks of a
 * stream are all views of it, so they cannot disagree. */
#ifndef LOCKSTEP_LAUNCH_API_OUTCOME_H
#define LOCKSTEP_LAUNCH_API_OUTCOME_H

#include "launch/api/request.h"

/* What to say of an LS_BROKEN event. */
#define BROKEN_MESSAGE "the model's logits are not finite; are its weights damaged?"

typedef struct {
    ls_candidate *items; /* [token][1 + width]: the token itself, then the likeliest ones */
    size_t count, capacity;
    int width;
} token_list;

static inline const ls_candidate *token_at(const token_list *list, size_t index) {
    return list->items + index * (1 + list->width);
}

typedef struct {
    /* Since the start, or since clear_choice. */
    ls_buffer text, reasoning;
    json_t *calls; /* in OpenAI's shape */
    token_list tokens;

    ls_state state;
    float score; /* of a beam */
    int call_count, most_calls;
    ls_reply *reply;
} choice;

typedef struct {
    const parsed_request *request;
    choice *choices; /* [prompt][n] */
    int choice_count;
    token_list *prompt_scores; /* [prompt], from its second token on */
    json_int_t prompt_tokens, completion_tokens, cached_tokens;
    bool broken;
} outcome;

/* The request has passed check_request, and outlives the outcome. */
outcome start_outcome(const parsed_request *request);
/* Accepts a zeroed outcome. */
void free_outcome(outcome *self);

void record_event(outcome *self, int prompt, const ls_event *event);
/* Forgets what a stream has sent. */
void clear_choice(choice *sent);

/* NULL while it runs. */
const char *finish_reason(const choice *of);
json_t *usage_of(const outcome *self);
json_t *ids_of(const token_list *list);
json_t *prompt_ids_of(const parsed_prompt *prompt);
/* Appends to the array, and returns it. */
json_t *logprobs_of(json_t *array, const token_list *list);
json_t *joined_text(const ls_buffer *echo, const choice *of);
/* Unique, not secret. */
json_t *fresh_id(const char *prefix);
/* A JSON string; bytes that are not UTF-8 become U+FFFD. */
json_t *string_of(ls_span text);

#endif
