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
    SHORT_WAIT_S = 60,
    ACKNOWLEDGEMENT_MS = 500,
    REPORT_S = 2,                /* that a rank waits for another to report a fault */
    COMPANY_MICROSECONDS = 50000 /* in which a signal that ends all ranks has reached this one */
};

typedef struct {
    enum { BEAT, WAKE, FAULT, END } kind;
    uint64_t meetings, pulses;
    ls_error fault;
} note;

typedef struct {
    char host[sizeof((ls_rank_info *)0)->host];
    uint64_t meetings, pulses;
    double silent_s;
} peer;

struct ls_watchdog {
    const ls_group *group;
    ls_watch watch;
    double beat_s;
    pid_t launcher;
    pthread_t thread;
    int *sockets;         /* [rank] */
    struct pollfd *polls; /* [rank], with the signal to stop in this rank's place */
    peer *peers;          /* [rank] */
    double still_s;       /* since any rank advanced, while they are expected to */
    bool answered;        /* rank 0 has returned this rank's last beat */
    sem_t awake;
    atomic_bool expects_progress, leaving;
    const ls_short_wait *_Atomic short_wait;

    pthread_mutex_t sending, probing, ending;
    ls_probe probe;
};

double ls_watch_timeout_s(const ls_watch *watch) {
    return watch->timeout_s > 0 ? watch->timeout_s : DEFAULT_TIMEOUT_S;
}

static void send_note(ls_watchdog *self, int rank, const note *message) {
    pthread_mutex_lock(&self->sending);
    ls_link_send(self->sockets[rank], message, sizeof *message);
    pthread_mutex_unlock(&self->sending);
}

static void tell_all(ls_watchdog *self, const note *message) {
    for (int rank = 0; rank < self->group->self.ranks; rank++)
        if (self->sockets[rank] >= 0)
            send_note(self, rank, message);
}

/* Whether a node has failed to acknowledge the last notes. */
static bool is_cut_off(const ls_watchdog *self) {
    const ls_rank_info *rank_info = &self->group->self;
    double deadline_s = ls_seconds() + ACKNOWLEDGEMENT_MS / 1e3;
    for (int rank = 0; rank_info->node_ranks < rank_info->ranks && rank < rank_info->ranks; rank++)
        for (; ls_link_is_unacknowledged(self->sockets[rank]); usleep(1000))
            if (ls_seconds() > deadline_s)
                return true;
    return false;
}

/* mpirun and its daemons would wait for a node that is cut off until TCP gives up. On SIGTERM
 * mpirun waits just the same. */
static _Noreturn void end_process(const ls_watchdog *self) {
    if (self->launcher > 1 && is_cut_off(self) && ls_launcher() == self->launcher)
        kill(self->launcher, SIGKILL);
    _exit(EXIT_FAILURE);
}

/* The launcher ends all ranks as soon as one has exited, so the others wait for the report. */
static _Noreturn void report(ls_watchdog *self, const ls_error *fault) {
    pthread_mutex_lock(&self->ending);
    tell_all(self, &(note){.kind = END});
    if (self->watch.on_fault)
        self->watch.on_fault(self->watch.context, fault);
    end_process(self);
}

/* `link` leads to the rank that reports, or is -1. */
static _Noreturn void await_report(ls_watchdog *self, int link) {
    pthread_mutex_lock(&self->ending);
    poll(&(struct pollfd){.fd = link, .events = POLLRDHUP}, 1, 1000 * REPORT_S);
    end_process(self);
}

static ls_error blame(const ls_watchdog *self, int rank, const char *cause) {
    ls_error fault;
    ls_error_set(&fault, "rank %d on %s: %s", rank, self->peers[rank].host, cause);
    return fault;
}

static _Noreturn void lose(ls_watchdog *self, int rank, const char *cause) {
    ls_error fault = blame(self, rank, cause);
    if (self->group->self.rank > 1) {
        send_note(self, 0, &(note){.kind = BEAT}); /* for end_process to see if it arrives */
        await_report(self, -1);
    }
    report(self, &fault);
}

void ls_group_abort(const ls_group *group, const ls_error *error) {
    ls_watchdog *self = group->watchdog;
    note message = {.kind = FAULT, .fault = blame(self, group->self.rank, error->message)};
    if (group->self.rank > 0) {
        send_note(self, 0, &message);
        sleep(REPORT_S); /* if rank 0 has taken it over, this rank's watchdog has `ending` by now */
    }
    report(self, &message.fault);
}

static void hear(ls_watchdog *self, int rank) {
    peer *from = &self->peers[rank];
    note message;
    if (!ls_link_receive(self->sockets[rank], &message, sizeof message)) {
        self->polls[rank].fd = -1;
        if (self->leaving)
            return;
        usleep(COMPANY_MICROSECONDS);
        lose(self, rank, "its process has died");
    }
    from->silent_s = 0;
    if (message.kind == FAULT)
        report(self, &message.fault);
    if (message.kind == END)
        await_report(self, self->sockets[rank]);
    if (message.kind == WAKE) {
        sem_post(&self->awake);
    } else if (rank == 0) {
        self->answered = true;
    } else {
        if (message.meetings != from->meetings || message.pulses != from->pulses)
            self->still_s = 0;
        from->meetings = message.meetings;
        from->pulses = message.pulses;
        send_note(self, rank, &message);
    }
}

/* The others are waiting in a collective that the slowest has not reached. */
static void name_slowest(ls_watchdog *self, const ls_short_wait *wait, double limit_s) {
    int slowest = 0, ranks = self->group->self.ranks;
    bool all_alike = ranks > 1;
    for (int rank = 1; rank < ranks; rank++) {
        all_alike &= self->peers[rank].meetings == self->peers[0].meetings;
        slowest = self->peers[rank].meetings < self->peers[slowest].meetings ? rank : slowest;
    }
    ls_error cause;
    ls_error_set(&cause, "%s for %g s (--rank-timeout)",
                 all_alike ? "a GPU, a file system or the network has held up all ranks"
                           : "it has been stuck",
                 limit_s);
    if (wait)
        ls_error_set(&cause, "%s has not ended within %g s; %s", wait->what, limit_s, wait->advice);
    if (all_alike)
        report(self, &cause);
    lose(self, slowest, cause.message);
}

static void check_progress(ls_watchdog *self, double passed_s) {
    peer *own = self->peers;
    uint64_t meetings = self->group->meetings, pulses = self->group->pulses;
    bool advanced = meetings != own->meetings || pulses != own->pulses;
    own->meetings = meetings;
    own->pulses = pulses;
    const ls_short_wait *wait = self->short_wait;
    self->still_s = advanced || !(self->expects_progress || wait) ? 0 : self->still_s + passed_s;
    double limit_s = self->watch.timeout_s;
    if (wait) /* a timeout above the default stretches this one too */
        limit_s = fmin(limit_s, SHORT_WAIT_S * fmax(1, limit_s / DEFAULT_TIMEOUT_S));
    /* Later than silence would be noticed, which names the cause better. */
    if (self->still_s > limit_s + 2 * self->beat_s)
        name_slowest(self, wait, limit_s);
}

static void check_silence(ls_watchdog *self, double passed_s) {
    for (int rank = 0; rank < self->group->self.ranks; rank++) {
        if (self->sockets[rank] < 0 ||
            (self->peers[rank].silent_s += passed_s) <= self->watch.timeout_s + self->beat_s)
            continue;
        ls_error cause;
        ls_error_set(&cause, "it has been silent for %g s (--rank-timeout): stopped, or cut off",
                     self->watch.timeout_s);
        lose(self, rank, cause.message);
    }
}

/* Open MPI 5's ranks would run on without it. An orphan has another parent. */
static bool check_launcher(const ls_watchdog *self, ls_error *error) {
    pid_t parent = self->launcher ? ls_launcher() : 0;
    return !parent || parent == self->launcher || ls_fail(error, "its launcher has died");
}

static void check_probe(ls_watchdog *self) {
    ls_error error;
    pthread_mutex_lock(&self->probing);
    bool healthy = !self->probe.check || self->probe.check(self->probe.context, &error);
    pthread_mutex_unlock(&self->probing);
    if (healthy && check_launcher(self, &error))
        return;
    note message = {.kind = FAULT, .fault = blame(self, self->group->self.rank, error.message)};
    if (self->group->self.rank == 0)
        report(self, &message.fault);
    send_note(self, 0, &message);
}

static void tick(ls_watchdog *self) {
    const ls_group *group = self->group;
    check_probe(self);
    check_silence(self, self->beat_s);
    if (group->self.rank == 0) {
        check_progress(self, self->beat_s);
    } else if (self->answered) { /* so that beats never pile up */
        self->answered = false;
        send_note(self, 0, &(note){BEAT, group->meetings, group->pulses, {""}});
    }
}

/* Time is counted in ticks, so a job that is suspended as a whole goes on afterwards. */
static void *watch_over(void *context) {
    ls_watchdog *self = context;
    const ls_rank_info *rank_info = &self->group->self;
    for (double tick_s = ls_seconds() + self->beat_s;;) {
        int wait_ms = (int)ceil(1e3 * fmax(tick_s - ls_seconds(), 0));
        int ready = poll(self->polls, rank_info->ranks, wait_ms);
        if (ready > 0 && self->polls[rank_info->rank].revents)
            return NULL;
        for (int rank = 0; ready > 0 && rank < rank_info->ranks; rank++)
            if (self->polls[rank].revents)
                hear(self, rank);
        if (ls_seconds() >= tick_s) {
            tick(self);
            tick_s = ls_seconds() + self->beat_s;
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
                          .launcher = ls_launcher(),
                          .sockets = ls_alloc(rank_info->ranks, sizeof(int)),
                          .polls = ls_alloc(rank_info->ranks, sizeof(struct pollfd)),
                          .peers = ls_alloc(rank_info->ranks, sizeof(peer)),
                          .answered = true,
                          .sending = PTHREAD_MUTEX_INITIALIZER,
                          .probing = PTHREAD_MUTEX_INITIALIZER,
                          .ending = PTHREAD_MUTEX_INITIALIZER};
    self->watch.timeout_s = ls_watch_timeout_s(watch);
    ls_group_broadcast(group, &self->watch.timeout_s, sizeof self->watch.timeout_s);
    self->beat_s = fmin(self->watch.timeout_s / 8, 1);
    peer own = {0};
    memcpy(own.host, rank_info->host, sizeof own.host);
    ls_group_gather(group, &own, self->peers, sizeof own);
    if (!ls_link_ranks(group, self->sockets, error)) {
        free_watchdog(self);
        return NULL;
    }
    for (int rank = 0; rank < rank_info->ranks; rank++)
        self->polls[rank] = (struct pollfd){.fd = self->sockets[rank], .events = POLLIN};
    self->polls[rank_info->rank].fd = eventfd(0, EFD_CLOEXEC);
    sem_init(&self->awake, false, 0);
    self->thread = ls_start_thread(watch_over, self);
    return self;
}

/* No rank gets through the barrier, and closes its links, before all know that this is coming. */
void ls_watchdog_stop(ls_group *group) {
    ls_watchdog *self = group->watchdog;
    self->leaving = true;
    ls_group_barrier(group);
    int stop = self->polls[group->self.rank].fd;
    eventfd_write(stop, 1);
    pthread_join(self->thread, NULL);
    close(stop);
    free_watchdog(self);
}

void ls_group_expect_progress(ls_group *group, bool expected) {
    group->watchdog->expects_progress = expected;
    ls_group_note_progress(group);
}

void ls_group_expect_soon(ls_group *group, const ls_short_wait *wait) {
    ls_group_note_progress(group);
    group->watchdog->short_wait = wait;
}

void ls_group_probe(ls_group *group, ls_probe probe) {
    pthread_mutex_lock(&group->watchdog->probing);
    group->watchdog->probe = probe;
    pthread_mutex_unlock(&group->watchdog->probing);
}

void ls_group_sleep(ls_group *group) {
    TEMP_FAILURE_RETRY(sem_wait(&group->watchdog->awake));
}

void ls_group_wake(ls_group *group) {
    tell_all(group->watchdog, &(note){.kind = WAKE});
}
