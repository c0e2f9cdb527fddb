#include "launch/cli/standard_output.h"

#include <errno.h>
#include <fnmatch.h>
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
    FILE *file;            /* mpirun's standard output, open for reading; NULL if not watched */
    FILE *terminal;        /* this rank's real standard output */
    ls_buffer unconfirmed; /* text that has been printed, but not yet seen in `file` */
    bool is_full_device;   /* `file` is /dev/full, which stands for a full disk in people's tests */
    double timeout_s;
    int failure; /* an errno value, once text has been lost; ETIMEDOUT if the cause is unknown */
} watched;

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

/* On other nodes, a rank's launcher is one of Open MPI's daemons. */
static bool is_child_of_mpirun(void) {
    static const char *const names[] = {"mpirun*", "mpiexec*", "orterun*", "prterun*", NULL};
    return launcher_has_word("comm", names);
}

/* Tells whether mpirun copies this rank's text to its own standard output. It does not if a wrapper
 * script has redirected the rank, or if an option of mpirun sends the text elsewhere or escapes it.
 */
static bool mpirun_copies_output(void) {
    static const char *const diversions[] = {"-xml*",   "--xml*",       "xml", "-xterm",
                                             "--xterm", "*[:,]nocopy*", NULL};
    return isatty(STDOUT_FILENO) && is_child_of_mpirun() &&
           !launcher_has_word("cmdline", diversions);
}

bool is_launcher_out_of_reach(void) {
    return (getenv("PMIX_RANK") || getenv("PMI_RANK")) && !is_child_of_mpirun();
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

/* Waits until at most `bytes` are unconfirmed, or sets `failure`. Time is counted in polls, so that
 * a suspension of the whole job does not count. */
static void wait_for_mpirun(size_t bytes) {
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

/* The write function of the stream that replaces `stdout`. It returns 0 for a failure. */
static ssize_t write_and_remember(void *unused, const char *text, size_t bytes) {
    (void)unused;
    if (watched.unconfirmed.bytes == 0) /* what the file has so far cannot confirm this text */
        fseeko(watched.file, 0, SEEK_END);
    if (fwrite(text, 1, bytes, watched.terminal) != bytes || fflush(watched.terminal) != 0)
        return 0;
    ls_append(&watched.unconfirmed, (ls_span){text, bytes});
    if (watched.is_full_device)
        watched.failure = ENOSPC;
    wait_for_mpirun(MAX_UNCONFIRMED_BYTES);
    errno = watched.failure;
    return watched.failure ? 0 : (ssize_t)bytes;
}

void watch_standard_output(double timeout_s) {
    if (!mpirun_copies_output())
        return;
    char *path = ls_format("/proc/%d/fd/%d", ls_launcher_pid(), STDOUT_FILENO);
    struct stat target = {0}, full_device = {0};
    stat(path, &target);
    stat("/dev/full", &full_device);
    bool is_full_device = S_ISCHR(target.st_mode) && target.st_rdev == full_device.st_rdev;
    if (S_ISREG(target.st_mode) || is_full_device)
        watched.file = fopen(path, "re");
    free(path);
    if (!watched.file)
        return;
    watched.is_full_device = is_full_device;
    watched.timeout_s = timeout_s;
    watched.terminal = stdout;
    stdout = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_and_remember});
    setlinebuf(stdout);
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
