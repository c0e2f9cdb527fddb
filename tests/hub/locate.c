/* ls_hub_locate as a command under the sanitizers, for the tests that run a mock hub:
 *
 *     hub_locate MODEL PARTS REFRESH [COMMIT]
 *
 * Prints each report of progress, then the folder. If the variable FLOCK_ERRNO is set, flock takes
 * no lock: it succeeds for 0, as it can on Lustre, and otherwise fails with that error. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lockstep/hub.h"

int flock(int fd, int operation) {
    const char *outcome = getenv("FLOCK_ERRNO");
    if (!outcome)
        return (int)syscall(SYS_flock, fd, operation);
    errno = (int)strtol(outcome, NULL, 10);
    return errno ? -1 : 0;
}

static void report(void *context, const char *what, uint64_t done_bytes, uint64_t total_bytes) {
    fprintf(context, "%s %" PRIu64 " %" PRIu64 "\n", what, done_bytes, total_bytes);
}

int main(int count, char **arguments) {
    if (count < 4)
        return EXIT_FAILURE;
    ls_location location = {0};
    snprintf(location.commit, sizeof location.commit, "%s", count > 4 ? arguments[4] : "");
    ls_error error;
    if (!ls_hub_locate(arguments[1], (unsigned)strtoul(arguments[2], NULL, 10),
                       *arguments[3] == '1', (ls_progress){report, stdout}, &location, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return EXIT_FAILURE;
    }
    puts(location.folder);
    return EXIT_SUCCESS;
}
