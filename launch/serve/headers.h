/* Looks at a request's headers as they arrive. evhttp reports a request only once it has all of the
 * body, which is too late to keep clients without a key from filling the memory. */
#ifndef LOCKSTEP_LAUNCH_SERVE_HEADERS_H
#define LOCKSTEP_LAUNCH_SERVE_HEADERS_H

#include "launch/serve/http.h"

/* The limits on a request's first line and headers. evhttp allocates memory for each line. */
enum { MAX_HEADER_BYTES = 64 << 10, MAX_HEADER_LINES = 256 };

/* What the headers so far have said. Zero it for each request. */
typedef struct {
    int lines;
    const endpoint *endpoint; /* the one that the first line names, or NULL */
    bool has_valid_key, has_body;
    bool is_complete; /* the blank line after the headers has come */
} header_summary;

/* Adds the whole lines in a connection's input to the summary, and leaves the input as it is.
 * evhttp consumes those lines next, so each call starts at a new line. */
void scan_headers(const http_settings *settings, struct evbuffer *input, header_summary *summary);

#endif
