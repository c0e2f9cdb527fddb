/* Who may use the server: the address that it listens on, and the keys. */
#ifndef LOCKSTEP_LAUNCH_SERVE_ACCESS_H
#define LOCKSTEP_LAUNCH_SERVE_ACCESS_H

#include <openssl/sha.h>

#include "launch/cli/options.h"
#include "launch/serve/http.h"

typedef struct {
    int socket_fd; /* bound, and not listening yet; or -1 */
    char url[128];
    bool local_only; /* there is no key, and nobody opted out of one */
    unsigned char (*digests)[SHA256_DIGEST_LENGTH]; /* of the keys */
    size_t key_count;
} entrance;

/* Free the entrance also after a failure. */
bool open_entrance(const options *given, entrance *opened, ls_error *error);
void free_entrance(entrance *self);

/* Returns the number of the call's key, 0 without keys. Or refuses the call and returns -1. */
int admit(const entrance *self, http_call *call);

#endif
