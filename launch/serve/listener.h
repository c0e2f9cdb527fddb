/* The server's listening socket, and its access control: which addresses and API keys it accepts.
 */
#ifndef LOCKSTEP_LAUNCH_SERVE_LISTENER_H
#define LOCKSTEP_LAUNCH_SERVE_LISTENER_H

#include <openssl/sha.h>

#include "launch/cli/options.h"
#include "launch/serve/http.h"

typedef struct {
    int socket_fd; /* bound but not listening yet, or -1 */
    char url[128];
    bool local_only; /* there is no API key, and --no-api-key was not given */
    unsigned char (*key_digests)[SHA256_DIGEST_LENGTH];
    size_t key_count;
} listener;

/* Reads the API keys and binds the socket. The caller frees the listener, also after a failure. */
bool open_listener(const options *given, listener *opened, ls_error *error);
void free_listener(listener *self);

/* Returns the index of an API key, or -1. It compares with
 * every key's digest in constant time, so that timing reveals neither a key nor its length. */
int find_key(const listener *self, ls_span key);
/* Returns the index of the request's API key, or 0 if the server has no keys. If the request is not
 * allowed, it sends a 401 or 403 and returns -1. */
int authorise(const listener *self, http_connection *connection);

#endif
