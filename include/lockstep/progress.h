/* Progress reports for downloading and loading. The library itself prints nothing. */
#ifndef LOCKSTEP_PROGRESS_H
#define LOCKSTEP_PROGRESS_H

#include <stdint.h>

/* `report` may be NULL. Otherwise it is called repeatedly for each task, which `what` names, and
 * for the last time with done_bytes equal to total_bytes.
 *
 * A call with total_bytes 0 is a notice instead: `what` is then a sentence for the user, such as
 * how long the hub has asked this process to wait. */
typedef struct {
    void (*report)(void *context, const char *what, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
} ls_progress;

#endif
