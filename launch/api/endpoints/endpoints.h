/* The table of the API's endpoints that take a JSON body. */
#ifndef LOCKSTEP_LAUNCH_API_ENDPOINTS_ENDPOINTS_H
#define LOCKSTEP_LAUNCH_API_ENDPOINTS_ENDPOINTS_H

#include "launch/api/endpoints/response.h"

/* HTTP statuses. */
enum {
    STATUS_OK = 200,
    STATUS_BAD_REQUEST = 400,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_TOO_LARGE = 413,
    STATUS_TOO_MANY = 429,
    STATUS_SERVER_ERROR = 500,
    STATUS_UNAVAILABLE = 503,
};

typedef struct api_call api_call; /* see launch/api/call.h */

/* What an API that is translated into a chat calls one of the chat's fields. */
typedef struct {
    const char *chat_words, *own_words;
} field_name;

typedef struct {
    const char *path;
    /* Reads a body into the call, or fails with the call's error set. An endpoint that does not
     * generate also writes its response. */
    bool (*read)(api_call *call, json_t *body);
    const field_name *field_names; /* for its errors; NULL, or ending with a zeroed entry */
    /* Returns an error object. If this is NULL, errors have OpenAI's shape. */
    json_t *(*error)(int status, const char *message);
    const char *request_id_header; /* where its clients look for x-request-id's value, or NULL */

    bool generates;  /* it runs the model, and has the members below */
    bool has_blocks; /* its reply lists reasoning, text and tool calls in their order */
    const char *id_prefix;
    /* Writes all unsent output, and marks it as sent; see write_call_output. */
    void (*write)(json_writer *out, response *self, bool is_finished);
    /* Ends a stream that has had `events` events with an error object, which it releases. */
    void (*write_stream_error)(json_writer *out, json_t *error, int events);
} endpoint;

/* Returns the endpoint at a URL's path, or NULL. */
const endpoint *find_endpoint(ls_span path);

/* Returns a new error object in the shape of the endpoint's API, or in OpenAI's if `target` is
 * NULL. `code` is OpenAI's code for the error, or NULL. */
json_t *error_json(const endpoint *target, int status, const char *code, const char *message);

#endif
