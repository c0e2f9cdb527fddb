/* Runs an engine on all ranks: rank 0 leads, by submitting and stepping requests, and the others
 * follow its steps. A fault is an error that ends the whole job, such as a rank that hangs. */
#include "launch/job.h"

#include <pthread.h>

#include "launch/cli/display.h"
#include "parallel/group/group.h"

static struct {
    pthread_mutex_t lock;
    void (*handle)(void *context, const ls_error *fault);
    void *context;
} fault_handler = {.lock = PTHREAD_MUTEX_INITIALIZER};

void set_fault_handler(void (*handle)(void *context, const ls_error *fault), void *context) {
    pthread_mutex_lock(&fault_handler.lock);
    fault_handler.handle = handle;
    fault_handler.context = context;
    pthread_mutex_unlock(&fault_handler.lock);
}

/* Prints the fault, and calls the registered handler. The lock is never released, since the process
 * is about to end. */
static void on_fault(void *unused, const ls_error *fault) {
    (void)unused;
    pthread_mutex_lock(&fault_handler.lock);
    show_error(fault);
    if (fault_handler.handle)
        fault_handler.handle(fault_handler.context, fault);
}

ls_watch watchdog_settings(int timeout_s) {
    return (ls_watch){timeout_s, on_fault, NULL};
}

void step_or_abort(const ls_group *group, ls_engine *engine) {
    ls_error error;
    if (!ls_engine_step(engine, &error))
        ls_group_abort(group, &error);
}

bool run_job(ls_group *group, const ls_settings *settings, job work, ls_error *error) {
    ls_engine *engine = ls_engine_create(group, settings, error);
    if (!engine)
        return false;
    const ls_summary *summary = ls_engine_summary(engine);
    bool is_rank_0 = ls_group_rank(group) == 0;
    if (is_rank_0)
        show_summary(settings, summary);
    bool ok = !is_rank_0 || !work.prepare || work.prepare(work.context, engine, error);
    ok = ls_group_all_ok(group, ok, error) &&
         ls_engine_load_with_digest(engine, work.weights_digest, error);
    if (ok && work.loaded) {
        work.loaded(work.context);
        ls_group_barrier(group);
    }
    if (ok && is_rank_0)
        ok = work.lead(work.context, engine, error);
    else if (ok && !ls_engine_follow(engine, error))
        ls_group_abort(group, error);
    ls_engine_destroy(engine);
    return ok;
}
