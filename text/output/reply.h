/* The private side of the reply parser, whose calls lockstep/chat.h declares. */
#ifndef LOCKSTEP_TEXT_OUTPUT_REPLY_H
#define LOCKSTEP_TEXT_OUTPUT_REPLY_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/chat.h"

/* Works out, from the tags in a chat template and from how the prompt ends, which markup the
 * model's reply may have. The caller clears `tool_calls` if the request offers no tools. */
ls_reply_format ls_detect_reply_format(ls_span template_source, ls_span prompt);

/* Sets `format->tool_names` to the names in `tools`, a validated list of OpenAI's tool objects. */
void ls_set_tool_names(ls_reply_format *format, const json_t *tools);

#endif
