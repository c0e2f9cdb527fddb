#include "launch/cli/standard_output.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/process.h"
#include "base/span.h"
#include "launch/cli/output.h"

enum {
    MAX_UNCONFIRMED_BYTES = 1 << 16, /* that rank 0 may print ahead of mpirun */
    POLLS_PER_SECOND = 1000,
};

static struct {
    FILE *file;             /* mpirun's standard output, open for reading */
    FILE *output, *errors;  /* this rank's original stdout and stderr */
    ls_buffer unconfirmed;  /* text that has been printed, but not yet seen in `file` */
    size_t open_line_bytes; /* printed since the last newline; Open MPI 5 holds those back */
    double timeout_s;
    int failure; /* an errno value, once text has been lost; ETIMEDOUT if the cause is unknown */
} watched;

static bool is_unchecked;

/* Tells whether any word of the launcher's file /proc/PID/NAME matches one of the patterns, which
 * end with NULL. */
static bool launcher_has_word(const char *name, const char *const *patterns) {
    char *path = ls_format("/proc/%d/%s", ls_launcher_pid(), name), *word = NULL;
    FILE *file = fopen(path, "re");
    size_t capacity = 0;
    bool found = false;
    while (file && getdelim(&word, &capacity, '\0', file) > 0)
        for (const char *const *pattern = patterns; *pattern; pattern++)
            found = found || fnmatch(*pattern, word, 0) == 0;
    if (file)
        fclose(file);
    free(word);
    free(path);
    return found;
}

/* Tells whether the launcher is an mpirun that copies the ranks' text to its own standard output.
 * On other nodes the launcher is one of Open MPI's daemons, and some of mpirun's options send the
 * text elsewhere or escape it. */
static bool mpirun_copies_output(void) {
    static const char *const names[] = {"mpirun*", "mpiexec*", "orterun*", "prterun*", NULL};
    static const char *const diversions[] = {
        /* Open MPI 4's options */
        "-xml", "--xml", "-*xml-file", "-*xterm", "-*output-filename*", "-*output-directory*",
        /* the values of Open MPI 5's --output */
        "xml", "xml[,:]*", "*,xml", "file=*", "*,file=*", "dir*=*", "*,dir*=*", NULL};
    return launcher_has_word("comm", names) && !launcher_has_word("cmdline", diversions);
}

/* Opens the file behind one of mpirun's descriptors. Returns -1 on failure. */
static int open_mpirun_file(int descriptor, int flags) {
    char *path = ls_format("/proc/%d/fd/%d", ls_launcher_pid(), descriptor);
    int file = open(path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    free(path);
    return file;
}

static bool is_regular_file(int file) {
    struct stat status;
    return fstat(file, &status) == 0 && S_ISREG(status.st_mode);
}

/* Points this rank's `descriptor` at the pipe or device behind mpirun's, unless mpirun has to tag
 * the text. That would not do for a regular file: mpirun and the shell would keep their old offset
 * in it, and overwrite the text. Returns whether it has done so. */
static bool bypass_mpirun(int descriptor) {
    static const char *const tags[] = {"-*tag-output",
                                       "-*timestamp-output",
                                       "tag",
                                       "tag[-,]*",
                                       "timestamp",
                                       "timestamp,*",
                                       "rank",
                                       "rank,*",
                                       NULL};
    int file = open_mpirun_file(descriptor, O_WRONLY);
    if (file < 0)
        return false;
    signal(SIGTTOU, SIG_IGN); /* a rank is not in the terminal's foreground process group */
    /* Tags do not matter on a device that refuses even an empty write. */
    bool bypasses =
        !is_regular_file(file) && (!launcher_has_word("cmdline", tags) || write(file, "", 0) < 0);
    if (bypasses) {
        fcntl(file, F_SETFL, 0); /* writes are to block */
        dup2(file, descriptor);
    }
    close(file);
    return bypasses;
}

/* Reads what the file has gained, and drops the unconfirmed text that has arrived. Other bytes are
 * skipped, since mpirun may add tags or standard error. Returns whether any text has arrived. */
static bool confirm_new_text(void) {
    ls_buffer *text = &watched.unconfirmed;
    size_t arrived = 0;
    clearerr(watched.file);
    for (int byte; arrived < text->bytes && (byte = getc(watched.file)) != EOF;)
        arrived += (char)byte == text->text[arrived];
    text->bytes -= arrived;
    memmove(text->text, text->text + arrived, text->bytes);
    return arrived > 0;
}

static bool is_disk_full(void) {
    struct statvfs disk;
    return fstatvfs(fileno(watched.file), &disk) == 0 && disk.f_blocks > 0 && disk.f_bavail == 0;
}

/* Waits until at most `bytes` of whole lines are unconfirmed, or sets `failure`. Time is counted in
 * polls, so that a suspension of the whole job does not count. */
static void wait_for_mpirun(size_t bytes) {
    bytes += watched.open_line_bytes;
    for (int64_t idle_polls = 0; !watched.failure && watched.unconfirmed.bytes > bytes;) {
        if (confirm_new_text())
            idle_polls = 0;
        else if (++idle_polls % POLLS_PER_SECOND == 0 && is_disk_full())
            watched.failure = ENOSPC;
        else if ((double)idle_polls > watched.timeout_s * POLLS_PER_SECOND)
            watched.failure = ETIMEDOUT;
        else
            usleep(1000000 / POLLS_PER_SECOND);
    }
}

static bool write_and_flush(FILE *file, const char *text, size_t bytes) {
    return fwrite(text, 1, bytes, file) == bytes && fflush(file) == 0;
}

/* The write function of the stream that replaces `stdout`. It returns 0 for a failure. */
static ssize_t write_output(void *unused, const char *text, size_t bytes) {
    (void)unused;
    if (watched.unconfirmed.bytes == 0) /* what the file has so far cannot confirm this text */
        fseeko(watched.file, 0, SEEK_END);
    if (!write_and_flush(watched.output, text, bytes))
        return 0;
    ls_append(&watched.unconfirmed, (ls_span){text, bytes});
    const char *newline = memrchr(text, '\n', bytes);
    watched.open_line_bytes =
        newline ? (size_t)(text + bytes - (newline + 1)) : watched.open_line_bytes + bytes;
    wait_for_mpirun(MAX_UNCONFIRMED_BYTES);
    errno = watched.failure;
    return watched.failure ? 0 : (ssize_t)bytes;
}

/* The same for `stderr`. If Open MPI 5 has read part of a line from standard output when this text
 * arrives, it sends that part to standard error. So the lines must be out of its hands first. Other
 * threads print only faults, which must not wait. */
static ssize_t write_errors(void *unused, const char *text, size_t bytes) {
    (void)unused;
    if (gettid() == getpid())
        wait_for_mpirun(0);
    return write_and_flush(watched.errors, text, bytes) ? (ssize_t)bytes : 0;
}

/* Replaces `stdout` and `stderr` by streams that check mpirun's output file. */
static void start_watching(int file, double timeout_s) {
    watched.file = fdopen(file, "r");
    watched.timeout_s = timeout_s;
    watched.output = stdout;
    watched.errors = stderr;
    stdout = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_output});
    stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_errors});
    setvbuf(stdout, NULL, _IOLBF, 0);
    setvbuf(stderr, NULL, _IONBF, 0);
    /* Open MPI 5 would put a terminal's progress bar, which has no newline, into the file. */
    bypass_mpirun(STDERR_FILENO);
}

/* Returns false if text that mpirun loses would go unnoticed. */
static bool watch_or_bypass_mpirun(double timeout_s) {
    int file = open_mpirun_file(STDOUT_FILENO, O_RDONLY);
    if (is_regular_file(file)) {
        start_watching(file, timeout_s);
        return true;
    }
    /* Output for a terminal stays with mpirun, so that it keeps its order with standard error. */
    bool is_terminal = isatty(file);
    if (file >= 0)
        close(file);
    return is_terminal || bypass_mpirun(STDOUT_FILENO);
}

void watch_standard_output(double timeout_s) {
    bool has_launcher = getenv("PMIX_RANK") || getenv("PMI_RANK");
    /* Without the pseudo-terminal, a wrapper script has redirected this rank's output. A pipe may
     * still lead to the launcher, but through a program that changes the text. */
    if (isatty(STDOUT_FILENO) && mpirun_copies_output())
        is_unchecked = !watch_or_bypass_mpirun(timeout_s);
    else
        is_unchecked = has_launcher && !is_regular_file(STDOUT_FILENO);
}

bool is_standard_output_unchecked(void) {
    return is_unchecked;
}

/* Waits until mpirun has written all the text, and until that has reached the disk. */
static bool confirm_all_text(ls_error *error) {
    wait_for_mpirun(0);
    if (!watched.failure && fsync(fileno(watched.file)) != 0 && errno != EINVAL)
        watched.failure = errno;
    if (watched.failure == ETIMEDOUT)
        return ls_fail(error,
                       "mpirun has not written all the results to its standard output within %g "
                       "s; check the disk and your quota",
                       watched.timeout_s);
    return !watched.failure ||
           ls_fail(error, "mpirun cannot write the results: %s", strerror(watched.failure));
}

bool finish_standard_output(bool command_ok, ls_error *error) {
    bool ok = flush_output(stdout, command_ok ? error : &(ls_error){0}) && command_ok;
    if (watched.unconfirmed.text) /* something has been printed through mpirun */
        return confirm_all_text(error) && ok;
    /* NFS reports a full disk only when a file is closed, and closing a duplicate is enough. */
    return ok && (close(dup(STDOUT_FILENO)) == 0 || errno == EBADF ||
                  ls_fail(error, "cannot write the results: %s", strerror(errno)));
}
