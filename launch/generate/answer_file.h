/* Where `generate --input` writes its answers: standard output, or the file of --output.
 *
 * Answers are only ever appended. A resumed job first answers the requests that the file has
 * skipped or failed, which puts those answers out of order. It then replaces the file, atomically,
 * by a copy in the order of the requests. So wherever the job stops, the file has every answer that
 * was written. A file that cannot be replaced still gets all its answers. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_ANSWER_FILE_H
#define LOCKSTEP_LAUNCH_GENERATE_ANSWER_FILE_H

#include <sys/types.h>

#include "launch/generate/fingerprint.h"

/* A line of the file. */
typedef struct {
    off_t offset;
    size_t bytes;  /* with the newline; 0 if the request has no answer */
    size_t number; /* the line number when the job started, from 1 */
    fingerprint fingerprint;
} stored_answer;

typedef struct {
    FILE *file;
    const char *path; /* NULL for standard output */
    bool resumable;   /* true for a regular file, false for a pipe or a device */
    job_digests job;  /* only for a resumable file */

    /* What the file held when the job started. resume.c fills these in, and they are kept up to
     * date for as long as the file needs sorting. */
    stored_answer *stored; /* [request], or NULL unless the file is resumable */
    size_t kept;           /* good answers */
    size_t reached;        /* requests up to and including the last one that has a good answer */
    size_t gaps;           /* requests among those that still have no answer */
    bool needs_sorting;    /* the file has gaps, old errors, or answers that are out of order */
} answer_file;

/* Opens and locks the file without changing its contents. A NULL path means standard output, and so
 * does a name of its pipe or terminal. The caller closes the file, also after a failure. */
bool open_answers(const char *path, const char *input_path, answer_file *answers, ls_error *error);
/* Tells whether the file has the answer to request number `request`, counting from 0. */
bool has_answer(const answer_file *answers, size_t request);
/* Removes the errors and any incomplete line after the last good answer. If there are no gaps to
 * fill, it also tries to put the file in order. Call it once, before the first add_answer. */
bool start_appending(answer_file *answers, ls_error *error);
/* Writes an answer, with its fingerprint if the file is resumable. Answers must be added in the
 * order of their requests, and none after a failure. */
bool add_answer(answer_file *answers, size_t request, const fingerprint *made_from, json_t *answer,
                ls_error *error);
/* Call it after the last answer. Fails if the file still needs sorting and cannot be replaced,
 * since its order or its old errors would mislead a reader. */
bool finish_appending(answer_file *answers, ls_error *error);
/* Syncs and closes the file. Fails if not everything that was written has reached the disk. */
bool close_answers(answer_file *answers, ls_error *error);

#endif
