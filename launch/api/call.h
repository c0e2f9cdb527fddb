/* One call of an API endpoint, from its JSON body to its response or its error. It knows nothing of
 * HTTP or threads, so the server and the Batch files of `generate` share it:
 *
 *     api_call call = make_call(&service, find_endpoint(path));
 *     if (read_call(&call, body) && call.endpoint->generates) {
 *         start_call_response(&call);
 *         ... submit make_engine_request(&call.parsed, prompt, ...) for each prompt, and pass the
 *             events to record_event(&call.response.result, prompt, event) ...
 *     }
 *     json_t *reply = finish_call(&call, &status);
 *     free_call(&call);
 *
 * A call must not be moved once its response has started. */
#ifndef LOCKSTEP_LAUNCH_API_CALL_H
#define LOCKSTEP_LAUNCH_API_CALL_H

#include <stdatomic.h>

#include "launch/api/endpoints/endpoints.h"

/* Limits the memory that calls keep for their grammars, and for their tools, until they end. */
typedef struct {
    size_t max_bytes;         /* for all grammars together, and again for all tools */
    atomic_size_t tool_bytes; /* of all calls; the grammar cache counts the grammars */
} shared_limits;

/* What all calls to one model share. Any thread may use it, once the reader's tokenizer and chat
 * template have been asked for. */
typedef struct {
    const ls_engine *engine; /* only for ls_engine_check */
    request_reader *reader;
    json_t *model_name; /* as responses give it */
    /* A body that names a model which is not in this list gets a 404. NULL accepts any. */
    const json_t *accepted_names;
    bool only_tokenizes; /* calls get their prompts, but are neither checked nor run */
    bool can_stream;     /* otherwise `stream` is ignored, and each call ends with finish_call */
    /* The limits on a body and on a response, as --max-body and --max-response set them. */
    size_t max_body_bytes, max_response_bytes;
    shared_limits *limits; /* NULL for none */
    bool defers_grammars;  /* read_call leaves the compiling of a grammar to compile_call_grammar */
} api_service;

struct api_call {
    const api_service *service;
    const endpoint *endpoint;
    int key_index;     /* which API key it came with; 0 without keys */
    size_t body_bytes; /* the size of its body as text, if the caller knows it */

    size_t counted_tool_bytes;    /* its share of the limits' `tool_bytes` */
    size_t checked_grammar_bytes; /* the size of its grammar when that was last checked */

    parsed_request parsed;
    response response;
    json_writer output; /* the response as text, so far as it has been written and not taken */

    int error_status;       /* the HTTP status if the call has failed, else 0 */
    const char *error_code; /* OpenAI's `code` for the error, or NULL */
    ls_error error;
};

/* Returns a call that owns nothing yet. The service must outlive it. */
api_call make_call(const api_service *service, const endpoint *target);
void free_call(api_call *call);

/* Returns the one of the service's `accepted_names` that equals `name`, or NULL. */
json_t *find_model_name(const api_service *service, ls_span name);

/* Reads a body, which it may change and does not keep. For an endpoint that generates, the engine
 * can then run `parsed`. Any other endpoint has written its response to `output`. On a failure, the
 * call has its error and its `error_status`. */
bool read_call(api_call *call, json_t *body);
/* Compiles the grammar of a call that has been read, and whose `parsed.constraint` still needs one.
 */
bool compile_call_grammar(api_call *call);
/* Makes a running call fail if its grammar's caches have grown large while the grammars of other
 * calls exceed the limit. It is quick enough to be called for each token. */
bool check_grammar_growth(api_call *call);
/* Sets up the response of a call that generates, before its first event is recorded. */
void start_call_response(api_call *call);
/* Writes the unsent output of a call that generates. For a stream, that is its next server-sent
 * events. Otherwise it is the whole response, and the request must have finished. */
void write_call_output(api_call *call, bool is_finished);
/* Returns a new reference to the whole response of a finished call, or to its error object, and
 * sets *status to the HTTP status. */
json_t *finish_call(api_call *call, int *status);

/* Makes the call fail with an HTTP status. `message` may be the call's own. Returns false. */
bool fail_call(api_call *call, int status, const char *message);
/* In an error about the chat that a call was translated into, replaces the first of the endpoint's
 * `field_names` that occurs. */
void rename_chat_field(api_call *call);
/* Makes the call fail because its response would exceed max_response_bytes. */
void fail_as_too_large(api_call *call);
/* Makes the call fail if the engine has broken it off, or if its output could not be written.
 * Tells whether the call is still free of errors. */
bool check_output(api_call *call);
/* Tells whether the system would grant this much memory for the call, and gives the call a 503 if
 * not. The allocations of the tokenizer and the engine abort the process if they fail, so this is
 * called beforehand. */
bool check_memory(api_call *call, size_t bytes);

#endif
