/* The private side of the reply parser, whose calls lockstep/chat.h declares. */
#ifndef LOCKSTEP_TEXT_OUTPUT_REPLY_H
#define LOCKSTEP_TEXT_OUTPUT_REPLY_H

#include "base/span.h"
#include "lockstep/chat.h"

/* Works out, from the tags in a chat template and from how the prompt ends, which markup the
 * model's reply may have. The caller clears `tool_calls` if the request offers no tools. */
ls_reply_format ls_detect_reply_format(ls_span template_source, ls_span prompt);

#endif
