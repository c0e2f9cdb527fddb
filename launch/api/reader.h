/* What requests are read against: the model's defaults and limits, its tokenizer and its chat
 * template. */
#ifndef LOCKSTEP_LAUNCH_API_READER_H
#define LOCKSTEP_LAUNCH_API_READER_H

#include "lockstep/lockstep.h"
#include "text/chat/chat.h"

typedef struct {
    const char *folder; /* of the model */
    json_t *defaults;   /* fields for the bodies that lack them */
    ls_sampler sampler; /* where both do */
    int max_context, max_output_tokens;
    int max_new_tokens; /* the checkpoint's default, or 0 */

    /* Each is loaded when first needed, so that token ids work with any model. Once both have been
     * asked for, the reader is constant and threads may share it. */
    ls_tokenizer *tokenizer;
    ls_chat *chat;
    ls_error tokenizer_error, chat_error;
} request_reader;

request_reader reader_for(const ls_engine *engine, const ls_settings *settings, json_t *defaults);
void free_reader(request_reader *reader);

const ls_tokenizer *need_tokenizer(request_reader *reader, ls_error *error);
const ls_chat *need_chat(request_reader *reader, ls_error *error);

#endif
