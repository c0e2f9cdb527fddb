/* Finds the answers that a resumed job can keep from its output file.
 *
 * An answer is matched to its request by its fingerprint, not by its position. So requests may be
 * added, and those that have no good answer may be changed or removed. Error lines are never kept:
 * their requests run again. Neither function changes the file. */
#ifndef LOCKSTEP_LAUNCH_GENERATE_RESUME_H
#define LOCKSTEP_LAUNCH_GENERATE_RESUME_H

#include "launch/generate/answer_file.h"
#include "launch/generate/line_request.h"

/* Reads a resumable file and records its good answers in `answers`. Fails if the file has a line
 * that `generate` did not write, or a good answer that this job would not compute. It runs before
 * the weights are loaded, so it can compare only samples of them. */
bool read_stored_answers(answer_file *answers, const line_reader *reader, ls_error *error);
/* Once the weights are loaded, checks that the stored answers were computed with them. */
bool check_stored_weights(const answer_file *answers, ls_error *error);

#endif
