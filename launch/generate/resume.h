/* The output file of `generate --output`, from which an interrupted job resumes.
 *
 * Answers are written in the order of the requests, so the file always holds the answers to the
 * first requests. Each line opens with a fingerprint of the model, the options and its request,
 * which tells this job's answers from any other contents. The only thing that is ever removed from
 * the file is an incomplete last line. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_RESUME_H
#define LOCKSTEP_LAUNCH_GENERATE_RESUME_H

#include <stdint.h>

#include "launch/cli/input.h"

typedef struct {
    FILE *file;
    const char *path;        /* NULL for standard output */
    bool resumable;          /* true for a regular file, false for a pipe or a device */
    uint64_t job_digest;     /* a hash of the model and the options */
    size_t answered, failed; /* answers that the file already had, and errors among them */
} answer_file;

/* Opens and locks the file without changing its contents. A NULL path means standard output. The
 * caller closes the file, also after a failure. */
bool open_answers(const char *path, answer_file *answers, ls_error *error);
/* Counts the answers that the file already has, and removes an incomplete last line. Fails, and
 * leaves the file unchanged, if it holds anything but this job's answers. */
bool resume_answers(answer_file *answers, uint64_t job_digest, const input *requests,
                    ls_error *error);
/* Writes an answer, with its fingerprint if the file is resumable, and releases `answer`. */
void add_answer(const answer_file *answers, input_line request, json_t *answer);
/* Syncs and closes the file. Fails if not everything that was written has reached the disk. */
bool close_answers(answer_file *answers, ls_error *error);

#endif
