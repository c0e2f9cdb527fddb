/* The output file of `generate`, from which an interrupted job resumes. An "answer" is the JSON
 * line that is written for one request, in the requests' order. It opens with a "fingerprint": a
 * hash of the request's line and of `job_digest`, which covers the model and the options. */
#include "launch/generate/resume.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "launch/generate/answers.h"

bool open_answers(const char *path, answer_file *answers, ls_error *error) {
    struct stat status;
    *answers = (answer_file){.file = stdout, .path = path};
    if (!path)
        return true;
    answers->resumable = stat(path, &status) != 0 || S_ISREG(status.st_mode);
    answers->file = fopen(path, answers->resumable ? "a+e" : "ae");
    if (!answers->file)
        return ls_fail(error, "cannot write %s: %s", path, strerror(errno));
    if (answers->resumable && flock(fileno(answers->file), LOCK_EX | LOCK_NB) != 0 &&
        errno == EWOULDBLOCK)
        return ls_fail(error, "another job is writing %s", path);
    return true;
}

typedef struct {
    char text[17]; /* 16 hexadecimal digits */
} fingerprint;

static fingerprint fingerprint_of(const answer_file *answers, input_line request) {
    fingerprint result;
    snprintf(result.text, sizeof result.text, "%016" PRIx64,
             ls_digest(answers->job_digest, request.text, request.bytes));
    return result;
}

/* Tells whether a line of the output file belongs to this job: it must be the answer to the next
 * request, or the incomplete start of that answer. A complete answer is counted in `answered`, and
 * also in `failed` if it is an error. */
static bool accept_answer_line(answer_file *answers, const input *requests, ls_span line) {
    if (answers->answered == requests->count)
        return false;
    char prefix[64];
    size_t bytes = snprintf(prefix, sizeof prefix, "{\"fingerprint\": \"%s\", ",
                            fingerprint_of(answers, requests->lines[answers->answered]).text);
    if (memcmp(line.text, prefix, LS_MIN(bytes, line.bytes)) != 0)
        return false;
    if (line.text[line.bytes - 1] != '\n')
        return true;
    json_t *answer = json_loadb(line.text, line.bytes, JSON_ALLOW_NUL, NULL);
    bool is_valid = answer;
    answers->answered += is_valid;
    answers->failed += json_object_get(answer, "error") != NULL;
    json_decref(answer);
    return is_valid;
}

bool resume_answers(answer_file *answers, uint64_t job_digest, const input *requests,
                    ls_error *error) {
    answers->job_digest = job_digest;
    if (!answers->resumable)
        return true;
    char *line = NULL;
    size_t capacity = 0;
    off_t complete_bytes = 0;
    bool matches = true;
    rewind(answers->file);
    for (ssize_t bytes; matches && (bytes = getline(&line, &capacity, answers->file)) > 0;) {
        matches = accept_answer_line(answers, requests, (ls_span){line, bytes});
        complete_bytes += line[bytes - 1] == '\n' ? bytes : 0;
    }
    free(line);
    if (!matches)
        return ls_fail(error,
                       "cannot resume %s: its line %zu is not an answer from this model, these "
                       "options and this input; remove the file or name another --output",
                       answers->path, answers->answered + 1);
    if (!feof(answers->file) || ftruncate(fileno(answers->file), complete_bytes) != 0 ||
        fseeko(answers->file, 0, SEEK_END) != 0)
        return ls_fail(error, "cannot resume %s: %s", answers->path, strerror(errno));
    return true;
}

void add_answer(const answer_file *answers, input_line request, json_t *answer) {
    json_t *line = json_pack("{s:s*}", "fingerprint",
                             answers->resumable ? fingerprint_of(answers, request).text : NULL);
    json_object_update_new(line, answer);
    write_json_line(answers->file, line);
}

bool close_answers(answer_file *answers, ls_error *error) {
    if (!answers->path || !answers->file)
        return true;
    bool ok =
        fflush(answers->file) == 0 && (!answers->resumable || fsync(fileno(answers->file)) == 0);
    return (fclose(answers->file) == 0 && ok) ||
           ls_fail(error, "cannot write %s: %s", answers->path, strerror(errno));
}
