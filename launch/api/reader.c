#include "launch/api/reader.h"

#include "base/numbers.h"

request_reader make_reader(const ls_engine *engine, const ls_settings *settings, json_t *defaults) {
    const ls_summary *summary = ls_engine_summary(engine);
    return (request_reader){.folder = summary->folder,
                            .defaults = defaults,
                            .sampler = summary->sampler,
                            .max_context = summary->max_context,
                            .max_input_tokens = settings->max_input_tokens,
                            .max_output_tokens = settings->max_output_tokens,
                            .max_new_tokens = summary->max_new_tokens,
                            .reports_drafts =
                                settings->draft && strcmp(settings->draft, "off") != 0,
                            .grammars = create_grammar_cache()};
}

void free_reader(request_reader *reader) {
    destroy_grammar_cache(reader->grammars);
    ls_chat_destroy(reader->chat);
    ls_tokenizer_destroy(reader->tokenizer);
}

int max_prompt_tokens(const request_reader *reader, int max_tokens) {
    int tokens = LS_MAX(reader->max_context - LS_MAX(max_tokens, 1), 1);
    return reader->max_input_tokens > 0 ? LS_MIN(tokens, reader->max_input_tokens) : tokens;
}

const ls_tokenizer *get_tokenizer(request_reader *reader, ls_error *error) {
    ls_error *load_error = &reader->tokenizer_error;
    if (!reader->tokenizer && !load_error->message[0])
        reader->tokenizer = ls_tokenizer_open(reader->folder, load_error);
    if (!reader->tokenizer)
        *error = *load_error;
    return reader->tokenizer;
}

const ls_chat *get_chat_template(request_reader *reader, ls_error *error) {
    ls_error *load_error = &reader->chat_error;
    if (!reader->chat && !load_error->message[0] && get_tokenizer(reader, load_error))
        reader->chat = ls_chat_load(reader->folder, reader->tokenizer, load_error);
    if (!reader->chat)
        *error = *load_error;
    return reader->chat;
}

bool use_chat_template(request_reader *reader, const char *path, ls_error *error) {
    if (path && get_tokenizer(reader, error))
        reader->chat = ls_chat_load_template(reader->folder, path, reader->tokenizer, error);
    return !path || reader->chat || ls_fail(error, "--chat-template: %s", error->message);
}
