/* A request as one message from the router to a leader: an LS_COMMAND_SUBMIT, and then copies of
 * all that the request points to. */
#ifndef LOCKSTEP_ENGINE_REPLICAS_SUBMISSION_H
#define LOCKSTEP_ENGINE_REPLICAS_SUBMISSION_H

#include "base/span.h"
#include "engine/replicas/messages.h"

/* Returns the message, whose command has no id yet. */
ls_buffer ls_write_submission(const ls_request *request);
/* Returns the request, which points into the message. The caller frees its array of `bad_words`. It
 * has no tokenizer, stop strings or grammar; `grammar` is set to what ls_grammar_write wrote, which
 * is empty if there was none. */
ls_request ls_read_submission(const ls_command *command, ls_span *grammar);

#endif
