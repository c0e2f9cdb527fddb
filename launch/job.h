/* Runs an engine on all ranks: creates it, loads it, lets rank 0 drive it, and destroys it. */
#ifndef LOCKSTEP_LAUNCH_JOB_H
#define LOCKSTEP_LAUNCH_JOB_H

#include "lockstep/group.h"
#include "lockstep/lockstep.h"

typedef struct {
    /* Runs on rank 0 before the weights are loaded, so that bad input fails early. May be NULL. */
    bool (*prepare)(void *context, const ls_engine *engine, ls_error *error);
    /* Runs on rank 0, and submits and steps the requests while the other ranks follow. */
    bool (*lead)(void *context, ls_engine *engine, ls_error *error);
    void *context;
    /* Runs on every rank, after loading and before `lead`. May be NULL. */
    void (*loaded)(void *context);
    /* Receives a hash of all the weights before `lead` runs. NULL on all ranks saves that work. */
    uint64_t *weights_digest;
} job;

/* Creates and loads an engine, and runs work.lead on rank 0 while the other ranks follow its steps.
 * Every rank must call it. A failure of work.lead is returned only on rank 0. */
bool run_job(ls_group *group, const ls_settings *settings, job work, ls_error *error);

/* Runs one step. A failure leaves the other ranks waiting, so it ends the whole job. */
void step_or_abort(const ls_group *group, ls_engine *engine);

/* The watchdog's settings for this program: a fault is printed on standard error. */
ls_watch watchdog_settings(int timeout_s);
/* Registers a function that is also called, from any thread, before a fault ends the process. NULL
 * removes it. */
void set_fault_handler(void (*handle)(void *context, const ls_error *fault), void *context);

#endif
