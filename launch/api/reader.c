#include "launch/api/reader.h"

request_reader make_reader(const ls_engine *engine, const ls_settings *settings, json_t *defaults) {
    const ls_summary *summary = ls_engine_summary(engine);
    return (request_reader){.folder = summary->folder,
                            .defaults = defaults,
                            .sampler = summary->sampler,
                            .max_context = summary->max_context,
                            .max_input_tokens = settings->max_input_tokens,
                            .max_output_tokens = settings->max_output_tokens,
                            .max_new_tokens = summary->max_new_tokens};
}

void free_reader(request_reader *reader) {
    ls_chat_destroy(reader->chat);
    ls_tokenizer_destroy(reader->tokenizer);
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
