/* Reads an OpenAI completion or chat body. A field that would change the result is honoured or
 * refused, never dropped. request.c reads the settings and prompts.c the prompts. */
#ifndef LOCKSTEP_LAUNCH_API_REQUEST_H
#define LOCKSTEP_LAUNCH_API_REQUEST_H

#include "base/fields.h"
#include "launch/api/reader.h"
#include "text/output/reply.h"

/* Where a body came from. That settles a few defaults, and whether it has to be a chat. */
typedef enum { FOR_LINE, FOR_TOKENS, FOR_COMPLETION, FOR_CHAT } request_purpose;

typedef struct {
    ls_tokens tokens;
    ls_buffer echo; /* what goes before the text */
    int max_tokens;
} parsed_prompt;

/* It holds nothing of the body. */
typedef struct {
    ls_request settings; /* all but the prompt and the callback; see request_of */
    parsed_prompt *prompts;
    int prompt_count; /* only a served completion may have several */

    bool is_chat;
    ls_reply_form reply_form;
    bool one_call; /* tool calls after the first are dropped */
    bool wants_text, echo;
    bool lists_prompt_logprobs; /* in a field of their own */
    int output_candidates, prompt_candidates;
    bool wants_token_ids, names_tokens_by_id;
    bool streams, streams_usage, repeats_usage;

    /* What the settings point to. */
    int32_t *stop_tokens;
    ls_bias *biases;
    char **stops, *tenant;
} parsed_request;

/* A JSON object, or NULL. */
json_t *parse_body(ls_span text, ls_error *error);
/* Fills the body up with the defaults. Free the request also after a failure. */
bool read_request(request_reader *reader, json_t *body, request_purpose purpose,
                  parsed_request *parsed, ls_error *error);
void free_request(parsed_request *parsed);

/* For the engine; it points into `parsed`. */
ls_request request_of(const parsed_request *parsed, int prompt,
                      void (*on_event)(void *context, const ls_event *event), void *context);
/* Whether the engine could ever run all of it. */
bool check_request(const ls_engine *engine, const parsed_request *parsed, ls_error *error);

/* At least as many as the request runs at once, whether or not it is valid. */
int sequences_of(const json_t *body, const json_t *defaults);
/* Refuses defaults that no request could use. */
bool check_defaults(json_t *defaults, ls_error *error);
/* The body for --prompt. */
json_t *prompt_body(const char *prompt, bool as_chat, ls_error *error);

#endif
