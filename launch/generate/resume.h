/* The file of `generate --output`, which a job that was cut short goes on with.
 *
 * Answers are in the order of the requests, so those that are there are the first ones. Each opens
 * with a fingerprint of all that it was made from, which tells this job's answers from any other
 * contents. Only a last line that is cut short is ever removed. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_RESUME_H
#define LOCKSTEP_LAUNCH_GENERATE_RESUME_H

#include <stdint.h>

#include "launch/cli/input.h"

typedef struct {
    FILE *file;
    const char *path;        /* NULL for standard output */
    bool resumable;          /* it is a regular file */
    uint64_t job_digest;     /* of the model and the options */
    size_t answered, failed; /* before this job */
} answer_file;

/* Changes no contents yet. Close the file also after a failure. */
bool open_answers(const char *path, answer_file *answers, ls_error *error);
/* Counts the answers that are there, or refuses the file. */
bool resume_answers(answer_file *answers, uint64_t job_digest, const input *requests,
                    ls_error *error);
/* Takes the answer over. */
void add_answer(const answer_file *answers, input_line request, json_t *answer);
/* Says whether all that was written is on the disk. */
bool close_answers(answer_file *answers, ls_error *error);

#endif
