/* Validates OpenAI's messages and tools, and converts them to Jinja values in the shape that a
 * template needs. The ls_adapt_ functions report bad input with ls_raise, which ends the rendering.
 */
#ifndef LOCKSTEP_TEXT_CHAT_MESSAGES_H
#define LOCKSTEP_TEXT_CHAT_MESSAGES_H

#include "text/chat/profile.h"

/* Returns the `messages` variable, in the shape that the profile's template needs. `suffix`, which
 * is appended to the last message's text, is empty or the tag that marks where to cut the prompt
 * for continue_final_message. */
ls_value ls_adapt_messages(ls_run *run, const ls_template_profile *profile, json_t *messages,
                           ls_value suffix);
/* Returns the `tools` variable, which is Jinja's None if no tools are offered. */
ls_value ls_adapt_tools(ls_run *run, const ls_template_profile *profile, json_t *tools);

/* Returns a value of the kind LS_ABSENT if `object` is no dictionary or lacks the key. */
ls_value ls_get_field(ls_run *run, ls_value object, const char *key);
void ls_set_field(ls_run *run, ls_value object, const char *key, ls_value value);
/* Copies a dictionary, except for its null fields and the fields in the space-separated list
 * `keys`. */
ls_value ls_copy_without(ls_run *run, ls_value object, const char *keys);

#endif
