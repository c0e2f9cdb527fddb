/* The watchdog: a thread on each rank that ends the job when any rank fails, dies or hangs.
 *
 * Each rank has a link (a TCP connection) to rank 0, and sends it heartbeats with its progress
 * counters, which rank 0 echoes. A fault is an error that ends the job, and to report it is to pass
 * it to the user's `on_fault` handler, which only one rank should do. The launcher is the mpirun or
 * daemon that started this process. Other code may register a health check, and announce a quick
 * operation, which has a shorter timeout than the rest. A rank's entry in `sockets` is -1 if this
 * rank has no link to it. */
#include "parallel/watchdog/watchdog.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/process.h"
#include "parallel/group/communicator.h"
#include "parallel/watchdog/links.h"

enum {
    DEFAULT_TIMEOUT_S = 300,
    QUICK_OPERATION_S = 60,   /* the timeout under ls_group_set_quick_operation */
    ACKNOWLEDGEMENT_MS = 500, /* after which a node counts as unreachable */
    REPORT_WAIT_S = 2,        /* how long a rank waits for another to report a fault */
    /* The pause before reporting a dead rank. If a signal is ending all ranks, it reaches this one
     * meanwhile, and no rank is blamed. */
    SIGNAL_GRACE_MICROSECONDS = 50000
};

typedef struct {
    enum {
        HEARTBEAT,  /* a rank's progress counters, or rank 0's echo of them */
        WAKE,       /* from rank 0: ends ls_group_sleep */
        FAULT,      /* to rank 0: asks it to report `fault` */
        JOB_ENDING, /* the sender is reporting a fault, and the job is ending */
    } kind;
    uint64_t collective_count, progress_count;
    ls_error fault;
} link_message;

/* What this watchdog last heard from a rank. */
typedef struct {
    char host[sizeof((ls_rank_info *)0)->host];
    int job_rank;
    uint64_t collective_count, progress_count;
    double silent_s;
} peer;

struct ls_watchdog {
    const ls_group *group;
    ls_watch watch;
    double heartbeat_interval_s; /* the interval between heartbeats and between checks */
    pid_t launcher_pid;
    pthread_t thread;
    int *sockets;          /* [rank] */
    struct pollfd *polls;  /* [rank]; this rank's entry is an eventfd that stops the thread */
    peer *peers;           /* [rank] */
    double stalled_s;      /* since any rank made progress, while progress is expected */
    bool heartbeat_echoed; /* rank 0 has echoed this rank's last heartbeat */
    sem_t awake;           /* ls_group_sleep waits on it */
    atomic_bool expects_progress;
    atomic_bool shutting_down; /* the group is being destroyed, so closed links are no fault */
    const ls_quick_operation *_Atomic quick_operation;

    pthread_mutex_t send_lock; /* guards writes to the sockets */
    pthread_mutex_t health_check_lock;
    pthread_mutex_t exit_lock; /* locked for good by the thread that ends the process */
    ls_health_check health_check;
};

double ls_watch_timeout_s(const ls_watch *watch) {
    return watch->timeout_s > 0 ? watch->timeout_s : DEFAULT_TIMEOUT_S;
}

const ls_watch *ls_watchdog_settings(const ls_watchdog *watchdog) {
    return &watchdog->watch;
}

/* A replica's watchdog leaves dead and silent ranks, and all reporting, to the job's. */
static bool watches_a_replica(const ls_watchdog *self) {
    return self->group->job != self->group;
}

static void send_message(ls_watchdog *self, int rank, const link_message *message) {
    pthread_mutex_lock(&self->send_lock);
    ls_link_send(self->sockets[rank], message, sizeof *message);
    pthread_mutex_unlock(&self->send_lock);
}

/* Sends to every linked rank: from rank 0 to all the others, and from those only to rank 0. */
static void send_to_all(ls_watchdog *self, const link_message *message) {
    for (int rank = 0; rank < self->group->self.ranks; rank++)
        if (self->sockets[rank] >= 0)
            send_message(self, rank, message);
}

/* Whether another node is unreachable, which shows in its not acknowledging the last messages. */
static bool is_a_node_unreachable(const ls_watchdog *self) {
    const ls_rank_info *rank_info = &self->group->self;
    if (rank_info->node_ranks == rank_info->ranks)
        return false;
    double deadline_s = ls_seconds() + ACKNOWLEDGEMENT_MS / 1e3;
    for (int rank = 0; rank < rank_info->ranks; rank++)
        while (ls_link_is_unacknowledged(self->sockets[rank])) {
            if (ls_seconds() > deadline_s)
                return true;
            usleep(1000);
        }
    return false;
}

/* Exits. If a node is unreachable, it first kills the mpirun or daemon that started this process,
 * which would wait for that node until TCP times out, even after SIGTERM. */
static _Noreturn void end_process(const ls_watchdog *self) {
    /* The launcher's id is 0 if there is none, and process 1 must not be killed. */
    if (self->launcher_pid > 1 && is_a_node_unreachable(self) &&
        ls_launcher_pid() == self->launcher_pid)
        kill(self->launcher_pid, SIGKILL);
    _exit(EXIT_FAILURE);
}

/* Reports a fault, and exits. The launcher kills all ranks as soon as one exits, so the others are
 * first told to wait for the report. `exit_lock` is never released, so only one thread gets past
 * it. */
static _Noreturn void report_and_exit(ls_watchdog *self, const ls_error *fault) {
    pthread_mutex_lock(&self->exit_lock);
    send_to_all(self, &(link_message){.kind = JOB_ENDING});
    if (self->watch.on_fault)
        self->watch.on_fault(self->watch.context, fault);
    end_process(self);
}

/* Gives another rank time to report a fault, and exits. `link` is the socket to that rank, whose
 * closing ends the wait early, or -1. */
static _Noreturn void await_report_and_exit(ls_watchdog *self, int link) {
    pthread_mutex_lock(&self->exit_lock);
    poll(&(struct pollfd){.fd = link, .events = POLLRDHUP}, 1, 1000 * REPORT_WAIT_S);
    end_process(self);
}

/* Returns the error "rank R on HOST: cause". */
static ls_error fault_of_rank(const ls_watchdog *self, int rank, const char *cause) {
    ls_error fault;
    ls_error_set(&fault, "rank %d on %s: %s", self->peers[rank].job_rank, self->peers[rank].host,
                 cause);
    return fault;
}

/* Ends the job because `rank` is dead, silent or stuck. Ranks 0 and 1 report that. A higher rank
 * can only have lost rank 0, and leaves the report to rank 1. */
static _Noreturn void exit_for_lost_rank(ls_watchdog *self, int rank, const char *cause) {
    ls_error fault = fault_of_rank(self, rank, cause);
    if (self->group->self.rank > 1) {
        /* end_process checks whether rank 0's node acknowledges this message. */
        send_message(self, 0, &(link_message){.kind = HEARTBEAT});
        await_report_and_exit(self, /* link */ -1);
    }
    report_and_exit(self, &fault);
}

/* Ends the job for a fault that only this rank knows of. The job's rank 0 reports it if it can. */
static _Noreturn void exit_for_fault(const ls_group *group, ls_error fault) {
    ls_watchdog *self = group->job->watchdog;
    if (group->self.job_rank > 0) {
        send_message(self, 0, &(link_message){.kind = FAULT, .fault = fault});
        /* If rank 0 reports the fault, its JOB_ENDING makes this rank's watchdog lock `exit_lock`
         * meanwhile. So this rank reports only if rank 0 has not. */
        sleep(REPORT_WAIT_S);
    }
    report_and_exit(self, &fault);
}

void ls_group_abort(const ls_group *group, const ls_error *error) {
    exit_for_fault(group, fault_of_rank(group->watchdog, group->self.rank, error->message));
}

/* Receives and handles one message from `rank`, or the closing of its link. */
static void receive_message(ls_watchdog *self, int rank) {
    peer *from = &self->peers[rank];
    link_message message;
    if (!ls_link_receive(self->sockets[rank], &message, sizeof message)) {
        self->polls[rank].fd = -1; /* so that poll ignores it */
        if (self->shutting_down || watches_a_replica(self))
            return;
        usleep(SIGNAL_GRACE_MICROSECONDS);
        exit_for_lost_rank(self, rank, "its process has died");
    }
    from->silent_s = 0;
    if (message.kind == FAULT)
        report_and_exit(self, &message.fault);
    if (message.kind == JOB_ENDING)
        await_report_and_exit(self, self->sockets[rank]);
    if (message.kind == WAKE) {
        sem_post(&self->awake);
    } else if (rank == 0) { /* the echo of this rank's heartbeat */
        self->heartbeat_echoed = true;
    } else { /* a heartbeat, which this rank, being rank 0, echoes */
        if (message.collective_count != from->collective_count ||
            message.progress_count != from->progress_count)
            self->stalled_s = 0;
        from->collective_count = message.collective_count;
        from->progress_count = message.progress_count;
        send_message(self, rank, &message);
    }
}

/* On rank 0: ends a job that has made no progress for `limit_s`. It blames the rank that has
 * entered the fewest collectives, since the others are waiting for it in the next one. `operation`
 * is the quick operation in progress, or NULL. */
static void report_stall(ls_watchdog *self, const ls_quick_operation *operation, double limit_s) {
    int slowest = 0, ranks = self->group->self.ranks;
    bool all_equally_far = ranks > 1;
    for (int rank = 1; rank < ranks; rank++) {
        all_equally_far &= self->peers[rank].collective_count == self->peers[0].collective_count;
        if (self->peers[rank].collective_count < self->peers[slowest].collective_count)
            slowest = rank;
    }
    ls_error cause;
    ls_error_set(&cause, "%s for %g s (--rank-timeout)",
                 all_equally_far
                     ? "all ranks have been stuck on a GPU, a file system or the network"
                     : "it has been stuck",
                 limit_s);
    if (operation)
        ls_error_set(&cause, "%s has not finished within %g s; %s", operation->what, limit_s,
                     operation->advice);
    if (!all_equally_far)
        cause = fault_of_rank(self, slowest, cause.message);
    else if (watches_a_replica(self))
        ls_error_set(&cause, "replica %d: %s", self->group->self.replica, cause.message);
    exit_for_fault(self->group, cause);
}

/* On rank 0: ends the job if progress is expected and no rank has made any for too long. */
static void check_progress(ls_watchdog *self, double elapsed_s) {
    peer *own = &self->peers[0];
    uint64_t collective_count = self->group->collective_count;
    uint64_t progress_count = self->group->progress_count;
    bool advanced =
        collective_count != own->collective_count || progress_count != own->progress_count;
    own->collective_count = collective_count;
    own->progress_count = progress_count;
    const ls_quick_operation *operation = self->quick_operation;
    bool stalled = !advanced && (self->expects_progress || operation);
    self->stalled_s = stalled ? self->stalled_s + elapsed_s : 0;
    double limit_s = self->watch.timeout_s;
    if (operation) /* a timeout above the default stretches this one too */
        limit_s = fmin(limit_s, QUICK_OPERATION_S * fmax(1, limit_s / DEFAULT_TIMEOUT_S));
    /* The margin lets check_silence fire first for a stopped rank, since it names the cause better.
     */
    if (self->stalled_s > limit_s + 2 * self->heartbeat_interval_s)
        report_stall(self, operation, limit_s);
}

/* Ends the job if a linked rank has sent nothing for too long. */
static void check_silence(ls_watchdog *self, double elapsed_s) {
    for (int rank = 0; rank < self->group->self.ranks; rank++) {
        if (self->sockets[rank] < 0)
            continue;
        self->peers[rank].silent_s += elapsed_s;
        if (self->peers[rank].silent_s <= self->watch.timeout_s + self->heartbeat_interval_s)
            continue;
        ls_error cause;
        ls_error_set(&cause,
                     "it has been silent for %g s (--rank-timeout); it is stopped, or cut off from "
                     "the network",
                     self->watch.timeout_s);
        exit_for_lost_rank(self, rank, cause.message);
    }
}

/* Fails if the launcher has died. Under Open MPI 5 the ranks would otherwise keep running. */
static bool check_launcher(const ls_watchdog *self, ls_error *error) {
    return !ls_launcher_has_died(self->launcher_pid) || ls_fail(error, "its launcher has died");
}

/* Runs the registered health check and the launcher check, and has rank 0 report a failure. */
static void run_health_checks(ls_watchdog *self) {
    ls_error error;
    pthread_mutex_lock(&self->health_check_lock);
    bool healthy =
        !self->health_check.check || self->health_check.check(self->health_check.context, &error);
    pthread_mutex_unlock(&self->health_check_lock);
    if (healthy && check_launcher(self, &error))
        return;
    link_message message = {.kind = FAULT,
                            .fault = fault_of_rank(self, self->group->self.rank, error.message)};
    if (self->group->self.rank == 0)
        report_and_exit(self, &message.fault);
    send_message(self, 0, &message);
}

/* Runs once in every heartbeat interval: makes the periodic checks, and on ranks other than 0 sends
 * a heartbeat. */
static void tick(ls_watchdog *self) {
    const ls_group *group = self->group;
    if (!watches_a_replica(self)) {
        run_health_checks(self);
        check_silence(self, self->heartbeat_interval_s);
    }
    if (group->self.rank == 0) {
        check_progress(self, self->heartbeat_interval_s);
    } else if (self->heartbeat_echoed) { /* so that heartbeats never queue up */
        self->heartbeat_echoed = false;
        send_message(self, 0,
                     &(link_message){.kind = HEARTBEAT,
                                     .collective_count = group->collective_count,
                                     .progress_count = group->progress_count});
    }
}

/* The watchdog's thread. It counts time in ticks and not by the clock, so a job that is suspended
 * as a whole can resume without timing out. */
static void *run_watchdog(void *context) {
    ls_watchdog *self = context;
    const ls_rank_info *rank_info = &self->group->self;
    for (double next_tick_s = ls_seconds() + self->heartbeat_interval_s;;) {
        int wait_ms = (int)ceil(1e3 * fmax(next_tick_s - ls_seconds(), 0));
        int ready = poll(self->polls, rank_info->ranks, wait_ms);
        if (ready > 0 && self->polls[rank_info->rank].revents) /* from ls_watchdog_stop */
            return NULL;
        for (int rank = 0; ready > 0 && rank < rank_info->ranks; rank++)
            if (self->polls[rank].revents)
                receive_message(self, rank);
        if (ls_seconds() >= next_tick_s) {
            tick(self);
            next_tick_s = ls_seconds() + self->heartbeat_interval_s;
        }
    }
}

static void free_watchdog(ls_watchdog *self) {
    for (int rank = 0; rank < self->group->self.ranks; rank++)
        if (self->sockets[rank] >= 0)
            close(self->sockets[rank]);
    free(self->sockets);
    free(self->polls);
    free(self->peers);
    free(self);
}

ls_watchdog *ls_watchdog_start(ls_group *group, const ls_watch *watch, ls_error *error) {
    const ls_rank_info *rank_info = &group->self;
    ls_watchdog *self = ls_alloc(1, sizeof *self);
    *self = (ls_watchdog){.group = group,
                          .watch = *watch,
                          .launcher_pid = ls_launcher_pid(),
                          .sockets = ls_alloc(rank_info->ranks, sizeof(int)),
                          .polls = ls_alloc(rank_info->ranks, sizeof(struct pollfd)),
                          .peers = ls_alloc(rank_info->ranks, sizeof(peer)),
                          .heartbeat_echoed = true,
                          .send_lock = PTHREAD_MUTEX_INITIALIZER,
                          .health_check_lock = PTHREAD_MUTEX_INITIALIZER,
                          .exit_lock = PTHREAD_MUTEX_INITIALIZER};
    self->watch.timeout_s = ls_watch_timeout_s(watch);
    ls_group_broadcast(group, &self->watch.timeout_s, sizeof self->watch.timeout_s);
    self->heartbeat_interval_s = fmin(self->watch.timeout_s / 8, 1);
    peer own = {.job_rank = rank_info->job_rank};
    memcpy(own.host, rank_info->host, sizeof own.host);
    ls_group_all_gather(group, &own, self->peers, sizeof own);
    if (!ls_link_ranks(group, self->sockets, error)) {
        free_watchdog(self);
        return NULL;
    }
    for (int rank = 0; rank < rank_info->ranks; rank++)
        self->polls[rank] = (struct pollfd){.fd = self->sockets[rank], .events = POLLIN};
    /* A rank has no link to itself, so its own entry is the eventfd that stops the thread. */
    self->polls[rank_info->rank].fd = eventfd(0, EFD_CLOEXEC);
    sem_init(&self->awake, /* pshared */ false, /* value */ 0);
    self->thread = ls_start_thread(run_watchdog, self);
    return self;
}

/* The barrier ensures that every rank has set `shutting_down` before any closes its links. */
void ls_watchdog_stop(ls_group *group) {
    ls_watchdog *self = group->watchdog;
    self->shutting_down = true;
    ls_group_barrier(group);
    int stop_eventfd = self->polls[group->self.rank].fd;
    eventfd_write(stop_eventfd, 1);
    pthread_join(self->thread, NULL);
    close(stop_eventfd);
    free_watchdog(self);
}

double ls_group_timeout_s(const ls_group *group) {
    return group->watchdog->watch.timeout_s;
}

void ls_group_expect_progress(ls_group *group, bool expected) {
    group->watchdog->expects_progress = expected;
    ls_group_note_progress(group);
}

void ls_group_set_quick_operation(ls_group *group, const ls_quick_operation *operation) {
    ls_group_note_progress(group);
    group->watchdog->quick_operation = operation;
}

void ls_group_set_health_check(ls_group *group, ls_health_check health_check) {
    ls_watchdog *self = group->job->watchdog;
    pthread_mutex_lock(&self->health_check_lock);
    self->health_check = health_check;
    pthread_mutex_unlock(&self->health_check_lock);
}

void ls_group_sleep(ls_group *group) {
    TEMP_FAILURE_RETRY(sem_wait(&group->watchdog->awake));
}

void ls_group_wake(ls_group *group) {
    send_to_all(group->watchdog, &(link_message){.kind = WAKE});
}
