#include "parallel/group/world.h"

#include <semaphore.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "parallel/watchdog/watchdog.h"

enum { TICKS_A_SECOND = 10, LAUNCH_S = 3, TURN_S = 2 };

/* MPI_Init and MPI_Finalize wait for all ranks, at times when there are no watchdogs. */
typedef struct {
    const ls_watch *watch;
    const char *fault;
    int rank;
    sem_t passed;
    pthread_t thread;
} deadline;

static _Noreturn void end_for(const ls_watch *watch, const ls_error *fault) {
    if (watch->on_fault)
        watch->on_fault(watch->context, fault);
    _exit(EXIT_FAILURE);
}

/* The first rank to exit ends the job, so ranks take turns and the fault is reported once. */
static void *keep_deadline(void *context) {
    deadline *self = context;
    double seconds = ls_watch_timeout_s(self->watch) + LAUNCH_S + TURN_S * LS_MIN(self->rank, 2);
    for (int64_t tick = 0; (double)tick < seconds * TICKS_A_SECOND; tick++) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += 1000000000 / TICKS_A_SECOND;
        until = (struct timespec){until.tv_sec + until.tv_nsec / 1000000000,
                                  until.tv_nsec % 1000000000};
        if (sem_clockwait(&self->passed, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
    }
    ls_error fault;
    ls_error_set(&fault, "%s within %g s (--rank-timeout); one is stopped, or cut off", self->fault,
                 ls_watch_timeout_s(self->watch));
    end_for(self->watch, &fault);
}

/* NULL without a launcher. */
static const char *launched_rank(void) {
    return getenv("PMIX_RANK") ? getenv("PMIX_RANK") : getenv("PMI_RANK");
}

static void set_deadline(deadline *self, const ls_watch *watch, const char *fault) {
    const char *rank = launched_rank();
    *self = (deadline){watch, fault, .rank = rank ? (int)strtol(rank, NULL, 10) : 0};
    sem_init(&self->passed, false, 0);
    self->thread = ls_start_thread(keep_deadline, self);
}

static void meet_deadline(deadline *self) {
    sem_post(&self->passed);
    pthread_join(self->thread, NULL);
}

/* For a fault that all ranks know of. */
static _Noreturn void end_together(const ls_watch *watch, long rank, const ls_error *fault) {
    if (rank == 0)
        end_for(watch, fault);
    sleep(TURN_S);
    _exit(EXIT_FAILURE);
}

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

/* For a rank that is alone. A batch script is no step, and `srun --pty` gives one task a shell. */
static void refuse_separate_worlds(const ls_watch *watch) {
    long tasks = number_in("SLURM_STEP_NUM_TASKS");
    if (tasks <= 1 || getenv("SLURM_PTY_PORT") || getenv("OMPI_COMM_WORLD_SIZE"))
        return;
    ls_error fault;
    ls_error_set(&fault,
                 "srun has started %ld tasks that know nothing of one another; use `srun "
                 "--mpi=pmix`, or mpirun if `srun --mpi=list` has no pmix",
                 tasks);
    end_together(watch, number_in("SLURM_PROCID"), &fault);
}

ls_group *ls_world_join(const ls_watch *watch) {
    /* Alone, Open MPI would start a daemon, which needs ssh, and probe networks for 200 ms. */
    if (!launched_rank()) {
        refuse_separate_worlds(watch); /* before Open MPI 4 aborts for it */
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        /* Such runs would all share one session folder, and remove it under one another. */
        setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
        unsetenv("SLURM_STEP_ID"); /* it would abort in a lone task of srun */
        setenv("OMPI_MCA_pml", "ob1", 0);
        setenv("OMPI_MCA_btl", "self", 0);
    }
    deadline start;
    set_deadline(&start, watch, "the ranks have not all started");
    int provided = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    ls_error error;
    ls_group *group = ls_group_create(MPI_COMM_WORLD, watch, &error);
    if (provided < MPI_THREAD_FUNNELED)
        ls_error_set(&error, "this MPI was built without the threads that Lockstep needs");
    if (!group || provided < MPI_THREAD_FUNNELED)
        end_together(watch, start.rank, &error);
    if (ls_group_self(group)->ranks == 1) /* srun spoke a PMI that this MPI does not */
        refuse_separate_worlds(watch);
    meet_deadline(&start);
    return group;
}

void ls_world_leave(ls_group *group, const ls_watch *watch) {
    deadline end;
    set_deadline(&end, watch, "the ranks have not all finished");
    ls_group_destroy(group);
    MPI_Finalize();
    meet_deadline(&end);
}
