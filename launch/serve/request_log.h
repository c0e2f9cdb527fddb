/* The server's log of requests: one line for each on standard error, without any of its text. */
#ifndef LOCKSTEP_LAUNCH_SERVE_REQUEST_LOG_H
#define LOCKSTEP_LAUNCH_SERVE_REQUEST_LOG_H

#include "launch/serve/connection.h"

/* nginx's status for a request whose client went away. It is logged, but never sent. */
enum { HTTP_CLIENT_CLOSED = 499 };

/* Logs the connection's request, whose response is ending with this status. */
void log_request(const http_connection *connection, int status);

#endif
