/* Recognises from a chat template how its model marks reasoning and writes tool calls. */
#ifndef LOCKSTEP_TEXT_CHAT_RECOGNITION_H
#define LOCKSTEP_TEXT_CHAT_RECOGNITION_H

#include "base/span.h"
#include "lockstep/chat.h"

/* The call that a probe conversation has. */
#define LS_PROBE_TOOL "look_about"
#define LS_PROBE_PLACE "Aalborg"

/* Returns the format of a template's replies, without tools. `probe` is the template's rendering of
 * the probe's call, or is empty if it shows no calls. The form of calls is the one whose parser
 * reads that call back. Without a rendering, the markers in the source decide. */
ls_reply_format ls_recognise_reply_format(ls_span source, ls_span probe);

/* Adjusts a template's format to a prompt, which may have opened or closed the reasoning, or may
 * end inside a message that the model `continues`. */
ls_reply_format ls_reply_format_after(ls_reply_format format, ls_span prompt, bool continues);

#endif
