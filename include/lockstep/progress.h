/* Progress reports for downloading and loading. The library itself prints nothing. */
#ifndef LOCKSTEP_PROGRESS_H
#define LOCKSTEP_PROGRESS_H

#include <stdint.h>

/* `report` may be NULL. Otherwise it is called repeatedly for each task, which `what` names, and
 * for the last time with done_bytes equal to total_bytes. */
typedef struct {
    void (*report)(void *context, const char *what, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
} ls_progress;

#endif
