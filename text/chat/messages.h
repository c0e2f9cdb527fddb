/* OpenAI's messages and tools, checked and put into a template's dialect. Both functions raise. */
#ifndef LOCKSTEP_TEXT_CHAT_MESSAGES_H
#define LOCKSTEP_TEXT_CHAT_MESSAGES_H

#include "text/chat/dialect.h"

/* `ending` is put after the text of the last message. */
ls_value ls_adapt_messages(ls_run *r, const ls_dialect *dialect, json_t *messages, ls_value ending);
/* None if there are none. */
ls_value ls_adapt_tools(ls_run *r, const ls_dialect *dialect, json_t *tools);

#endif
