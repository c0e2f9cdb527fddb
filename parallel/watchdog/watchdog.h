/* The thread that ends the job when a rank fails, dies or hangs.
 *
 * Every other rank sends rank 0 a beat now and then, and gets one back. A link that closes is a
 * dead rank, and one that falls silent a stopped rank or a cut network. A rank that hangs still
 * beats, so beats also say how far it has come. Rank 0 reports the fault if it lives, else rank 1.
 */
#ifndef LOCKSTEP_PARALLEL_WATCHDOG_WATCHDOG_H
#define LOCKSTEP_PARALLEL_WATCHDOG_WATCHDOG_H

#include "lockstep/group.h"
#include "parallel/group/group.h"

typedef struct ls_watchdog ls_watchdog;

double ls_watch_timeout_s(const ls_watch *watch);

/* Collective. The group's other functions work without one, but for sleeping and aborting. */
ls_watchdog *ls_watchdog_start(ls_group *group, const ls_watch *watch, ls_error *error);
/* Collective. */
void ls_watchdog_stop(ls_group *group);

#endif
