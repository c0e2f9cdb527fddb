#include "launch/generate/answer_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/cli/output.h"

static bool fail_to_write(const char *path, ls_error *error) {
    return ls_fail(error, "cannot write %s: %s", path, strerror(errno));
}

/* Tells whether `path` is a name of the open file. */
static bool is_same_file(const char *path, int descriptor) {
    struct stat named, opened;
    return stat(path, &named) == 0 && fstat(descriptor, &opened) == 0 &&
           named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

/* Fails only if another process has the lock, since some network file systems have no locks. */
static bool try_lock(FILE *file) {
    return flock(fileno(file), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool open_answers(const char *path, const char *input_path, answer_file *answers, ls_error *error) {
    struct stat status;
    bool resumable = path && (stat(path, &status) != 0 || S_ISREG(status.st_mode));
    *answers = (answer_file){.file = stdout, .resumable = resumable};
    /* Opening /dev/stdout anew would bypass the checks that `stdout` has under mpirun. */
    if (!path || (!resumable && is_same_file(path, STDOUT_FILENO)))
        return true;
    answers->path = path;
    answers->file = fopen(path, answers->resumable ? "a+e" : "ae");
    if (!answers->file)
        return fail_to_write(path, error);
    if (!answers->resumable)
        return true;
    if (is_same_file(strcmp(input_path, "-") == 0 ? "/dev/stdin" : input_path,
                     fileno(answers->file)))
        return ls_fail(error, "--input and --output are the same file, %s; name another --output",
                       path);
    /* If the path now names another file, a job has just replaced it with its sorted copy. */
    return (try_lock(answers->file) && is_same_file(path, fileno(answers->file))) ||
           ls_fail(error, "another job is writing %s", path);
}

bool has_answer(const answer_file *answers, size_t request) {
    return answers->stored && answers->stored[request].bytes > 0;
}

/* Copies the stored answers in the order of their requests, and syncs the copy. */
static bool copy_in_order(const answer_file *answers, FILE *copy) {
    ls_buffer buffer = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < answers->reached; i++) {
        const stored_answer *stored = &answers->stored[i];
        char *line = ls_buffer_reserve(&buffer, stored->bytes);
        ok = fseeko(answers->file, stored->offset, SEEK_SET) == 0 &&
             fread(line, stored->bytes, 1, answers->file) == 1 &&
             fwrite(line, stored->bytes, 1, copy) == 1;
    }
    free(buffer.text);
    return ok && fflush(copy) == 0 && fsync(fileno(copy)) == 0;
}

/* Creates a locked file with the permissions of `original`. It replaces any copy that a killed job
 * has left at `path`. Returns NULL on failure. */
static FILE *create_copy(const char *path, FILE *original) {
    struct stat status;
    unlink(path);
    FILE *copy = fstat(fileno(original), &status) == 0 ? fopen(path, "a+xe") : NULL;
    if (copy) {
        /* These may fail, since not every file system or user can set a mode or a group. */
        fchmod(fileno(copy), status.st_mode & ACCESSPERMS);
        (void)!fchown(fileno(copy), status.st_uid, status.st_gid);
        try_lock(copy);
    }
    return copy;
}

/* Replaces the file by a copy that has only the stored answers, in the order of their requests. A
 * failure leaves the file as it was, and ready for more answers. */
static bool sort_file(answer_file *answers, ls_error *error) {
    char *path = realpath(answers->path, NULL); /* so that a symbolic link stays one */
    if (!path)
        return fail_to_write(answers->path, error);
    char *copy_path = ls_format("%s.lockstep-sorting", path);
    FILE *copy = create_copy(copy_path, answers->file);
    bool ok = copy && copy_in_order(answers, copy) && rename(copy_path, path) == 0;
    if (ok) {
        fclose(answers->file);
        answers->file = copy;
        answers->needs_sorting = false;
    } else {
        ls_error_set(error,
                     "%s has an answer to every request, but is out of order or still has old "
                     "errors, because it cannot be replaced by a sorted copy: %s; copy it to a "
                     "writable folder with room for it twice, and run the job with that --output",
                     answers->path, strerror(errno));
        if (copy)
            fclose(copy);
        unlink(copy_path);
        fseeko(answers->file, 0, SEEK_END);
    }
    free(copy_path);
    free(path);
    return ok;
}

/* Sorts the file while it is still small. If that fails, finish_appending tries again. */
static void sort_early(answer_file *answers) {
    if (answers->needs_sorting)
        sort_file(answers, &(ls_error){0});
}

bool start_appending(answer_file *answers, ls_error *error) {
    if (!answers->resumable)
        return true;
    off_t end = 0;
    for (size_t i = 0; i < answers->reached; i++)
        end = LS_MAX(end, answers->stored[i].offset + (off_t)answers->stored[i].bytes);
    if (ftruncate(fileno(answers->file), end) != 0 || fseeko(answers->file, 0, SEEK_END) != 0)
        return fail_to_write(answers->path, error);
    if (answers->gaps == 0)
        sort_early(answers);
    return true;
}

bool add_answer(answer_file *answers, size_t request, const fingerprint *made_from, json_t *answer,
                ls_error *error) {
    json_t *line =
        json_pack("{s:o*}", "fingerprint", answers->resumable ? fingerprint_json(made_from) : NULL);
    json_object_update(line, answer);
    off_t offset = answers->needs_sorting ? ftello(answers->file) : 0;
    write_json_line(answers->file, line);
    if (!flush_output(answers->file, error))
        return false;
    if (!answers->needs_sorting)
        return true;
    answers->stored[request] =
        (stored_answer){.offset = offset, .bytes = ftello(answers->file) - offset};
    if (request >= answers->reached)
        answers->reached = request + 1;
    else if (--answers->gaps == 0)
        sort_early(answers);
    return true;
}

bool finish_appending(answer_file *answers, ls_error *error) {
    return !answers->needs_sorting || sort_file(answers, error);
}

bool close_answers(answer_file *answers, ls_error *error) {
    free(answers->stored);
    if (!answers->path || !answers->file)
        return true;
    bool ok =
        fflush(answers->file) == 0 && (!answers->resumable || fsync(fileno(answers->file)) == 0);
    return (fclose(answers->file) == 0 && ok) || fail_to_write(answers->path, error);
}
