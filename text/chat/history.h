/* Gives a template the tools, and the reasoning and calls of earlier turns, where it does not take
 * them as OpenAI's API has them. The values have been validated, and are changed in place. */
#ifndef LOCKSTEP_TEXT_CHAT_HISTORY_H
#define LOCKSTEP_TEXT_CHAT_HISTORY_H

#include "text/chat/profile.h"

/* Returns the message with its reasoning and calls where the template reads them. */
ls_value ls_place_reasoning_and_calls(ls_run *run, const ls_template_profile *profile,
                                      ls_value message);

/* Renames calls as Kimi's models do, "functions.NAME:NUMBER", in their messages and their results.
 */
void ls_name_call_ids(ls_run *run, ls_value messages);

/* Puts the tools, if any, where the template reads them. `variables` already has `messages` and
 * `tools`. */
void ls_place_tools(ls_run *run, const ls_template_profile *profile, ls_value variables);

#endif
