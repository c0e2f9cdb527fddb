/* Looks at a request's headers as they arrive. evhttp reports a request only once it has all of the
 * body, which is too late to keep clients without a key from filling the memory. */
#ifndef LOCKSTEP_LAUNCH_SERVE_HEADERS_H
#define LOCKSTEP_LAUNCH_SERVE_HEADERS_H

#include "launch/serve/http.h"

/* The limits on a request's first line and headers. evhttp allocates memory for each line. */
enum { MAX_HEADER_BYTES = 64 << 10, MAX_HEADER_LINES = 256 };

enum { MAX_REQUEST_ID_BYTES = 128 };

/* What the headers so far have said. */
typedef struct {
    double start_s;
    int lines;
    /* From the first line, for the log: cut short, without the query, and only printable ASCII. */
    char method[8], path[64];
    const endpoint *endpoint;                  /* the one at that path, or NULL */
    char request_id[MAX_REQUEST_ID_BYTES + 1]; /* the client's if it is well-formed, else ours */
    const char *allowed_origin; /* the one of --cors-origin that the Origin matches, or NULL */
    bool has_valid_bearer, has_valid_api_key; /* in Authorization, and in Anthropic's x-api-key */
    bool has_body;
    bool is_complete; /* the blank line after the headers has come */
} header_summary;

/* Returns the summary of a request whose first byte has just come. */
header_summary start_headers(void);

/* Returns the key in the value of an Authorization header, or an empty span if it is no bearer
 * token. */
ls_span bearer_token(ls_span authorization);

/* Adds the whole lines in a connection's input to the summary, and leaves the input as it is.
 * evhttp consumes those lines next, so each call starts at a new line. */
void scan_headers(const http_settings *settings, struct evbuffer *input, header_summary *summary);

#endif
