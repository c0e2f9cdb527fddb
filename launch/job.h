/* The life of an engine on all ranks, around what rank 0 wants of it. */
#ifndef LOCKSTEP_LAUNCH_JOB_H
#define LOCKSTEP_LAUNCH_JOB_H

#include "lockstep/group.h"
#include "lockstep/lockstep.h"

typedef struct {
    /* Before the weights are loaded, for what can fail early. May be NULL. */
    bool (*prepare)(void *context, const ls_engine *engine, ls_error *error);
    bool (*lead)(void *context, ls_engine *engine, ls_error *error);
    void *context;
    /* On every rank, between loading and leading. May be NULL. */
    void (*loaded)(void *context);
} job;

/* Collective. Only rank 0 prepares and leads. */
bool run_job(ls_group *group, const ls_settings *settings, job work, ls_error *error);

void step_or_abort(const ls_group *group, ls_engine *engine);

/* The watch whose faults are printed. */
ls_watch watch_for(int timeout_s);
/* Has `say` called too, from any thread, before a fault ends the process; NULL ends that. */
void set_fault_handler(void (*say)(void *context, const ls_error *fault), void *context);

#endif
