/* Rank 0 connects to the supervisor's Unix socket. That tells the supervisor which process to
 * signal, and it answers with a message for each of its open files. */
#include "launch/cli/local_ranks.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/cli/display.h"

enum {
    MAX_LOCAL_RANKS = 256,
    PASSED_FILES = 128,  /* descriptors below this are passed on; a shell's <(...) uses 63 */
    SIGNAL_STATUS = 128, /* plus its number, for a process that a signal has ended */
    /* How long mpirun may take to end a job before it is killed. Open MPI 4.1's can deadlock if it
     * ends a rank that is just connecting to it. */
    MPIRUN_GRACE_S = 5,
};

#define SOCKET_VARIABLE "LOCKSTEP_SUPERVISOR"
#define ARGUMENT_VARIABLE "LOCKSTEP_SUPERVISOR_ARGUMENT_%d"

/* Open MPI's settings for one machine, which may be a container. The user's own take precedence. */
static const char *const mpi_settings[][2] = {
    {"OMPI_MCA_plm_rsh_agent", "false"}, /* mpirun insists on an agent, but has no use for ssh */
    {"OMPI_MCA_pml", "ob1"},             /* only shared memory, without probing for networks */
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"}, /* containers forbid the others */
    {"OMPI_MCA_orte_execute_quiet", "1"},                 /* the ranks report their own failures */
};

/* The signals that rank 0 gets in place of the supervisor. */
static const int forwarded_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};

char **copy_arguments(int count, char **arguments) {
    char **copy = (char **)ls_alloc(count + 1, sizeof *copy);
    for (int i = 0; i < count; i++)
        copy[i] = ls_format("%s", arguments[i]);
    return copy;
}

void free_arguments(char **arguments) {
    for (char **argument = arguments; *argument; argument++)
        free(*argument);
    free((void *)arguments);
}

/* A message that carries an open file, with the descriptor that it is to have. */
typedef struct {
    int descriptor;
    struct iovec data;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
} file_message;

static void init_file_message(file_message *message) {
    *message = (file_message){.data = {&message->descriptor, sizeof message->descriptor},
                              .header = {.msg_iov = &message->data,
                                         .msg_iovlen = 1,
                                         .msg_control = message->control,
                                         .msg_controllen = sizeof message->control}};
}

/* Returns the process at the other end of a connection, or 0 if it belongs to another user. */
static pid_t peer_of(int connection) {
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    bool is_known = getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0;
    return is_known && peer.uid == geteuid() ? peer.pid : 0;
}

/* Sends the files that this process has inherited. Its own are all closed on exec. */
static void send_files(int connection) {
    for (int descriptor = 0; descriptor < PASSED_FILES; descriptor++) {
        if (fcntl(descriptor, F_GETFD) != 0)
            continue;
        file_message message;
        init_file_message(&message);
        message.descriptor = descriptor;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
        sendmsg(connection, &message.header, MSG_NOSIGNAL);
    }
}

/* Puts each file that arrives at its descriptor, until the supervisor closes the connection. */
static bool receive_files(int connection) {
    while (true) {
        file_message message;
        init_file_message(&message);
        ssize_t bytes = recvmsg(connection, &message.header, 0);
        const struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        if (bytes <= 0 || !rights)
            return bytes == 0;
        int file = -1;
        memcpy(&file, CMSG_DATA(rights), sizeof file);
        if (file != message.descriptor && (dup2(file, message.descriptor) < 0 || close(file) != 0))
            return false;
    }
}

static bool take_over_files(ls_error *error) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *name = address.sun_path + 1; /* the NUL before it makes the address an abstract one */
    snprintf(name, sizeof address.sun_path - 1, "%s", getenv(SOCKET_VARIABLE));
    socklen_t bytes = (socklen_t)(name + strlen(name) - (char *)&address);
    int low = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    int connection = fcntl(low, F_DUPFD, PASSED_FILES); /* where no passed file can replace it */
    close(low);
    bool ok =
        (connect(connection, (struct sockaddr *)&address, bytes) == 0 && peer_of(connection) &&
         receive_files(connection)) ||
        ls_fail(error, "rank 0 cannot reach the process that has started it: %s", strerror(errno));
    close(connection);
    return ok;
}

bool has_supervisor(void) {
    return getenv(SOCKET_VARIABLE);
}

bool join_supervisor(int *count, char ***arguments, ls_error *error) {
    static char **received; /* like main's own arguments, they are never freed */
    for (*count = 0; *count == 0 || received[*count - 1]; ++*count) {
        char *variable = ls_format(ARGUMENT_VARIABLE, *count);
        received = (char **)ls_resize((void *)received, *count + 1, sizeof *received);
        received[*count] = getenv(variable);
        free(variable);
    }
    --*count;
    *arguments = received;
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    return !rank || strcmp(rank, "0") != 0 || take_over_files(error);
}

/* Listens at an abstract address that the kernel picks, and names that in the environment. Returns
 * -1 on failure. */
static int open_socket(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t bytes = sizeof address;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address.sun_family) != 0 ||
        listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &bytes) != 0)
        return -1;
    setenv(SOCKET_VARIABLE, address.sun_path + 1, 1);
    return listener;
}

/* Blocks the signals that the supervisor handles, and returns a file from which to read them. */
static int open_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    for (int i = 0; i < LS_COUNT(forwarded_signals); i++)
        sigaddset(&signals, forwarded_signals[i]);
    if (signal(SIGHUP, SIG_IGN) == SIG_IGN) /* as under nohup */
        sigdelset(&signals, SIGHUP);
    else
        signal(SIGHUP, SIG_DFL);
    sigaddset(&signals, SIGTSTP);
    sigaddset(&signals, SIGALRM);
    sigaddset(&signals, SIGCHLD);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, mpirun's exit status would be lost */
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

/* Runs in the supervisor's child, and replaces it by mpirun. */
static _Noreturn void become_mpirun(int ranks, char **arguments) {
    /* In a session of their own, mpirun and the ranks get no signals from the terminal, and rank 0
     * may read from it. */
    setsid();
    /* If the supervisor dies, mpirun gets SIGKILL, because it can deadlock while it handles
     * SIGTERM. The ranks notice that mpirun is gone, and exit. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigset_t no_signals;
    sigemptyset(&no_signals);
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC),
         STDIN_FILENO); /* mpirun must leave it to rank 0 */
    for (int i = 0; i < LS_COUNT(mpi_settings); i++)
        setenv(mpi_settings[i][0], mpi_settings[i][1], /*overwrite=*/0);
    for (int i = 0; arguments[i]; i++)
        setenv(ls_format(ARGUMENT_VARIABLE, i), arguments[i], /*overwrite=*/1);

    char program[PATH_MAX] = "";
    (void)!readlink("/proc/self/exe", program, sizeof program - 1);
    const char *mpirun = access(MPIRUN_PATH, X_OK) == 0 ? MPIRUN_PATH : "mpirun";
    execlp(mpirun, mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host",
           ls_format("localhost:%d", ranks), "-np", ls_format("%d", ranks), program, arguments[1],
           (char *)NULL);
    ls_error error;
    ls_error_set(&error, "cannot start %d ranks with %s: %s; it comes with Open MPI", ranks, mpirun,
                 strerror(errno));
    show_error(&error);
    _exit(EXIT_FAILURE);
}

typedef struct {
    int listener, signals;
    pid_t mpirun;
    pid_t rank_0;      /* 0 until it has connected */
    int ending_signal; /* one that rank 0 could not handle, and that has ended the job; or 0 */
} supervisor;

static void accept_rank_0(supervisor *self) {
    int connection = accept4(self->listener, NULL, NULL, SOCK_CLOEXEC);
    pid_t peer = peer_of(connection);
    if (peer &&
        getsid(peer) == self->mpirun) { /* only one of this job's processes gets the files */
        self->rank_0 = peer;
        send_files(connection);
    }
    close(connection);
}

/* Tells whether a process has a handler for a signal. If /proc does not say, it is assumed to. */
static bool catches_signal(pid_t process, int number) {
    static const char key[] = "SigCgt:";
    char *path = ls_format("/proc/%d/status", (int)process), line[256];
    FILE *status = fopen(path, "re");
    free(path);
    unsigned long long caught = ULLONG_MAX;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, key, strlen(key)) == 0)
            caught = strtoull(line + strlen(key), NULL, 16);
    if (status)
        fclose(status);
    return caught >> (number - 1) & 1;
}

/* Ends the job for a signal that rank 0 does not handle. If only rank 0 got it, the other ranks
 * would report its death. mpirun passes SIGUSR2 to all of them at once, and none catches it. */
static void end_job(supervisor *self, int number) {
    if (!self->ending_signal) {
        kill(self->mpirun, self->rank_0 ? SIGUSR2 : SIGTERM);
        alarm(MPIRUN_GRACE_S);
    }
    self->ending_signal = number;
}

/* Ends this process with a signal, by which a shell knows to stop its script or its loop. */
static void raise_by_default(int number) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, number);
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
    raise(number);
}

static void handle_signal(supervisor *self) {
    struct signalfd_siginfo received;
    if (read(self->signals, &received, sizeof received) <= 0 || received.ssi_signo == SIGCHLD)
        return;
    int number = (int)received.ssi_signo;
    if (number == SIGALRM) {
        kill(self->mpirun, SIGKILL);
    } else if (number == SIGTSTP) { /* mpirun suspends and resumes the ranks */
        kill(self->mpirun, SIGTSTP);
        raise(SIGSTOP);
        kill(self->mpirun, SIGCONT);
    } else if (self->rank_0 && catches_signal(self->rank_0, number)) {
        kill(self->rank_0, number);
    } else {
        end_job(self, number);
    }
}

static int wait_for_job(supervisor *self) {
    int status = 0;
    while (waitpid(self->mpirun, &status, WNOHANG) == 0) {
        struct pollfd sources[] = {{.fd = self->rank_0 ? -1 : self->listener, .events = POLLIN},
                                   {.fd = self->signals, .events = POLLIN}};
        poll(sources, LS_COUNT(sources), -1);
        if (sources[0].revents)
            accept_rank_0(self);
        if (sources[1].revents)
            handle_signal(self);
    }
    if (self->ending_signal) {
        raise_by_default(self->ending_signal);
        return SIGNAL_STATUS + self->ending_signal; /* a container's first process survives that */
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : SIGNAL_STATUS + WTERMSIG(status);
}

static bool start_job(supervisor *self, int ranks, char **arguments, ls_error *error) {
    if (ranks > MAX_LOCAL_RANKS)
        return ls_fail(error, "%d ranks are too many for one machine; start them with mpirun",
                       ranks);
    self->listener = open_socket();
    self->signals = self->listener >= 0 ? open_signals() : -1;
    self->mpirun = self->signals >= 0 ? fork() : -1;
    if (self->mpirun == 0)
        become_mpirun(ranks, arguments);
    return self->mpirun > 0 || ls_fail(error, "cannot start the ranks: %s", strerror(errno));
}

int supervise_ranks(int ranks, char **arguments) {
    supervisor self = {0};
    ls_error error;
    if (start_job(&self, ranks, arguments, &error))
        return wait_for_job(&self);
    show_error(&error);
    return EXIT_FAILURE;
}
