/* Reads vLLM's `bad_words`, which are texts that must not be generated. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_BAD_WORDS_H
#define LOCKSTEP_LAUNCH_API_FIELDS_BAD_WORDS_H

#include "launch/api/request.h"

/* Tokenizes each word as it is at the start of a text and as it is after a space, and bans both
 * runs of tokens. */
bool read_bad_words(request_reader *reader, ls_fields *fields, parsed_request *parsed);

#endif
