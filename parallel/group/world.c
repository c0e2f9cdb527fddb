/* Starts and ends MPI. A `watch` holds the user's timeout for unresponsive ranks, and the handler
 * that reports a fault, which is an error that ends the job. A deadline is a thread that ends the
 * process if MPI_Init or MPI_Finalize outlasts that timeout, or if mpirun dies meanwhile. */
#include "parallel/group/world.h"

#include <semaphore.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"
#include "parallel/watchdog/watchdog.h"

enum {
    TICKS_PER_SECOND = 10,
    LAUNCH_ALLOWANCE_S = 3, /* added to the timeout, for the launcher to start all ranks */
    REPORT_DELAY_S = 2,     /* that a rank leaves a lower rank to report a fault first */
};

/* A timeout for MPI_Init or MPI_Finalize. Both wait for all ranks while no watchdog is running. */
typedef struct {
    const ls_watch *watch;
    const char *message_start; /* for when time runs out */
    int rank;
    pid_t launcher;
    sem_t cancelled; /* posted when the call has returned */
    pthread_t thread;
} deadline;

static _Noreturn void report_and_exit(const ls_watch *watch, const ls_error *fault) {
    if (watch->on_fault)
        watch->on_fault(watch->context, fault);
    _exit(EXIT_FAILURE);
}

/* Exits for a fault that every rank has seen. Rank 0 reports it, and the others give it time to. */
static _Noreturn void exit_on_all_ranks(const ls_watch *watch, long rank, const ls_error *fault) {
    if (rank == 0)
        report_and_exit(watch, fault);
    sleep(REPORT_DELAY_S);
    _exit(EXIT_FAILURE);
}

/* The deadline's thread. The first rank to exit ends the job, so ranks 0, 1 and the rest time out
 * one after another, and the fault is reported once. Time is counted in ticks, so that a suspension
 * of the whole job does not count. */
static void *run_deadline(void *context) {
    deadline *self = context;
    double seconds = ls_watch_timeout_s(self->watch) + LAUNCH_ALLOWANCE_S +
                     REPORT_DELAY_S * LS_MIN(self->rank, 2);
    for (int64_t tick = 0; (double)tick < seconds * TICKS_PER_SECOND; tick++) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += 1000000000 / TICKS_PER_SECOND;
        until = (struct timespec){until.tv_sec + until.tv_nsec / 1000000000,
                                  until.tv_nsec % 1000000000};
        if (sem_clockwait(&self->cancelled, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
        if (ls_launcher_has_died(self->launcher))
            exit_on_all_ranks(self->watch, self->rank, &(ls_error){"mpirun has died"});
    }
    ls_error fault;
    ls_error_set(&fault,
                 "%s within %g s (--rank-timeout); one is stopped, or cut off from the network",
                 self->message_start, ls_watch_timeout_s(self->watch));
    report_and_exit(self->watch, &fault);
}

/* Returns the rank that the launcher gave this process, as text, or NULL without a launcher. */
static const char *launched_rank(void) {
    return getenv("PMIX_RANK") ? getenv("PMIX_RANK") : getenv("PMI_RANK");
}

/* Starts the deadline's thread. `message_start` begins the error if time runs out. */
static void start_deadline(deadline *self, const ls_watch *watch, const char *message_start) {
    const char *rank = launched_rank();
    *self = (deadline){.watch = watch,
                       .message_start = message_start,
                       .rank = rank ? (int)strtol(rank, NULL, 10) : 0,
                       .launcher = ls_launcher_pid()};
    sem_init(&self->cancelled, /* pshared */ false, /* value */ 0);
    self->thread = ls_start_thread(run_deadline, self);
}

static void cancel_deadline(deadline *self) {
    sem_post(&self->cancelled);
    pthread_join(self->thread, NULL);
}

/* Returns an environment variable's value, or 0 if it is not set. */
static long getenv_integer(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

/* Returns how many copies of this program srun has started. A batch script is not a Slurm job step,
 * and `srun --pty` runs a shell in one task, so both give 0. */
static long count_srun_tasks(void) {
    return getenv("SLURM_PTY_PORT") ? 0 : getenv_integer("SLURM_STEP_NUM_TASKS");
}

bool ls_world_has_launcher(void) {
    return launched_rank() || count_srun_tasks() > 1;
}

/* Called on a process that is the only rank of its MPI world. Exits if srun has started several
 * such tasks, each of which would run the whole job by itself. */
static void refuse_unconnected_tasks(const ls_watch *watch) {
    long tasks = count_srun_tasks();
    if (tasks <= 1 || getenv("OMPI_COMM_WORLD_SIZE"))
        return;
    ls_error fault;
    ls_error_set(&fault,
                 "srun has started %ld tasks that are not connected by MPI; use `srun "
                 "--mpi=pmix`, or mpirun if `srun --mpi=list` has no pmix",
                 tasks);
    exit_on_all_ranks(watch, getenv_integer("SLURM_PROCID"), &fault);
}

/* Makes Open MPI prefer System V shared memory, which vanishes with the last process that uses it.
 * Its default is a file in /dev/shm for each rank, which stays for good if mpirun is killed. The
 * hint variable passes mpirun's own choice on, and would override the priority. A priority that the
 * user has set is kept. */
static void prefer_system_v_shared_memory(void) {
    unsetenv("OMPI_MCA_shmem_RUNTIME_QUERY_hint");
    setenv("OMPI_MCA_shmem_sysv_priority", "100", 0);
}

ls_group *ls_world_join(const ls_watch *watch) {
    /* Without a launcher, Open MPI would start a daemon, which needs ssh, and probe networks for
     * 200 ms. These settings prevent both; setenv's 0 keeps a value that the user has set. */
    if (!launched_rank()) {
        refuse_unconnected_tasks(watch); /* before Open MPI 4 aborts for it */
        setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
        /* Concurrent runs would otherwise share one session folder, and delete it under one
         * another. */
        setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
        unsetenv("SLURM_STEP_ID"); /* Open MPI would abort in a single task of srun */
        setenv("OMPI_MCA_pml", "ob1", 0);
        setenv("OMPI_MCA_btl", "self", 0);
    }
    prefer_system_v_shared_memory();
    deadline init_deadline;
    start_deadline(&init_deadline, watch, "the ranks have not all started");
    int thread_support = 0;
    /* Only replicas need more than MPI_THREAD_FUNNELED, and they check for it themselves. */
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &thread_support);
    ls_error error;
    ls_group *group = ls_group_create(MPI_COMM_WORLD, watch, &error);
    if (thread_support < MPI_THREAD_FUNNELED)
        ls_error_set(&error,
                     "this MPI lacks MPI_THREAD_FUNNELED; use one built with thread support");
    if (!group || thread_support < MPI_THREAD_FUNNELED)
        exit_on_all_ranks(watch, init_deadline.rank, &error);
    if (ls_group_self(group)->ranks == 1) /* srun may have used a PMI that this MPI lacks */
        refuse_unconnected_tasks(watch);
    cancel_deadline(&init_deadline);
    return group;
}

void ls_world_leave(ls_group *group, const ls_watch *watch) {
    deadline finalize_deadline;
    start_deadline(&finalize_deadline, watch, "the ranks have not all finished");
    ls_group_destroy(group);
    MPI_Finalize();
    cancel_deadline(&finalize_deadline);
}
