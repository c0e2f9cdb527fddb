/* What is needed to read requests for one model: its defaults and limits, its tokenizer and its
 * chat template. */
#ifndef LOCKSTEP_LAUNCH_API_READER_H
#define LOCKSTEP_LAUNCH_API_READER_H

#include <jansson.h>

#include "launch/api/fields/grammar_cache.h"
#include "lockstep/chat.h"
#include "lockstep/lockstep.h"

typedef struct {
    const char *folder; /* the model's folder */
    json_t *defaults;   /* request fields from the command line, for bodies that lack them */
    ls_sampler sampler; /* sampling parameters that neither a body nor `defaults` sets */
    int max_context, max_input_tokens, max_output_tokens;
    int max_new_tokens; /* the checkpoint's default, or 0 */
    /* Whether `usage` counts draft tokens. They depend on the batch, so by default the answers in
     * files leave them out. */
    bool reports_drafts;
    bool refuses_negative_priority; /* so that no request can go ahead of ordinary ones */
    grammar_cache *grammars;

    /* The tokenizer and the chat template are loaded on first use, so that prompts of token ids
     * work with a model that has neither. A failure is remembered. Once both have been asked for,
     * the reader no longer changes, and threads may share it. */
    ls_tokenizer *tokenizer;
    ls_chat *chat;
    ls_error tokenizer_error, chat_error;
} request_reader;

/* Returns a reader with the engine's limits and the checkpoint's sampling defaults. `defaults` has
 * the request fields that were given on the command line. It and the engine must outlive the
 * reader. */
request_reader make_reader(const ls_engine *engine, const ls_settings *settings, json_t *defaults);
void free_reader(request_reader *reader);

/* Returns the longest prompt that is allowed, and that leaves room for `max_tokens`. */
int max_prompt_tokens(const request_reader *reader, int max_tokens);

/* Returns the model's tokenizer, which is loaded on first use. If that fails, this and every later
 * call return NULL with the same error. */
const ls_tokenizer *get_tokenizer(request_reader *reader, ls_error *error);
/* Like get_tokenizer, for the model's chat template. */
const ls_chat *get_chat_template(request_reader *reader, ls_error *error);
/* Makes the reader use the template in the file at `path`, instead of the model's. It loads that at
 * once, and does nothing if `path` is NULL. Call it before get_chat_template. */
bool use_chat_template(request_reader *reader, const char *path, ls_error *error);

#endif
