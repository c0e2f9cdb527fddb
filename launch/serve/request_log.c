#include "launch/serve/request_log.h"

#include <poll.h>
#include <unistd.h>

/* Health checks and scrapes come every few seconds, so only their failures are logged. */
static bool is_routine(const char *path, int status) {
    return status == HTTP_OK && (strcmp(path, "/health") == 0 || strcmp(path, "/metrics") == 0);
}

/* Tells whether a line can be written without waiting. If nobody reads the log, its lines are
 * dropped, so that the event loop never stalls. */
static bool is_log_writable(void) {
    struct pollfd state = {.fd = STDERR_FILENO, .events = POLLOUT};
    return poll(&state, 1, 0) > 0 && state.revents == POLLOUT;
}

void log_request(const http_connection *connection, int status) {
    const header_summary *headers = &connection->headers;
    if (!connection->server->settings.logs_requests || is_routine(headers->path, status) ||
        !is_log_writable())
        return;
    char *client = NULL, tokens[96] = "";
    ev_uint16_t port = 0;
    evhttp_connection_get_peer(connection->evhttp, (void *)&client, &port);
    const token_counts *counts = &connection->tokens;
    if (counts->prompt > 0)
        snprintf(tokens, sizeof tokens, " prompt=%lld cached=%lld output=%lld", counts->prompt,
                 counts->cached, counts->output);
    fprintf(stderr, "Request  id=%s client=%s %s %s status=%d seconds=%.3f%s\n",
            headers->request_id, client, headers->method, headers->path, status,
            ls_seconds() - headers->start_s, tokens);
}
