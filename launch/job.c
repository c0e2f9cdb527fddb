#include "launch/job.h"

#include "launch/display.h"
#include "parallel/group.h"

void abort_job(const ls_group *group, ls_error *error) {
    const ls_member *self = ls_group_self(group);
    ls_error_set(error, "rank %d on %s: %s", self->rank, self->host, error->message);
    show_error(error);
    ls_group_abort(group);
}

void step_or_abort(const ls_group *group, ls_engine *engine) {
    ls_error error;
    if (!ls_engine_step(engine, &error))
        abort_job(group, &error);
}

bool run_job(ls_group *group, const ls_settings *settings, job work, ls_error *error) {
    ls_engine *engine = ls_engine_create(group, settings, error);
    if (!engine)
        return false;
    const ls_summary *summary = ls_engine_summary(engine);
    bool leads = ls_group_self(group)->rank == 0;
    if (leads)
        show_summary(settings, summary);
    bool ok = !leads || !work.prepare || work.prepare(work.context, engine, error);
    ok = ls_group_agree(group, ok, error) && ls_engine_load(engine, error);
    if (ok && work.loaded) {
        work.loaded(work.context);
        ls_group_barrier(group);
    }
    if (ok && leads)
        ok = work.lead(work.context, engine, error);
    else if (ok && !ls_engine_follow(engine, error))
        abort_job(group, error);
    ls_engine_destroy(engine);
    return ok;
}
