/* The arrays with elements of four or eight bytes come first, so all are aligned. */
#include "engine/replicas/submission.h"

#include "text/grammar/matcher.h"

static void write_array(ls_buffer *message, const void *items, size_t count, size_t item_bytes) {
    if (count > 0)
        ls_append(message, (ls_span){items, count * item_bytes});
}

static const void *read_array(const char **cursor, size_t count, size_t item_bytes) {
    const char *items = *cursor;
    *cursor += count * item_bytes;
    return items;
}

ls_buffer ls_write_submission(const ls_request *request) {
    ls_command command = {.kind = LS_COMMAND_SUBMIT,
                          .request = *request,
                          .tenant_bytes = request->tenant ? strlen(request->tenant) + 1 : 0};
    ls_buffer message = {0};
    write_array(&message, &command, 1, sizeof command);
    write_array(&message, request->bad_words, request->bad_word_count, sizeof(ls_bad_word));
    for (int i = 0; i < request->bad_word_count; i++)
        write_array(&message, request->bad_words[i].tokens, request->bad_words[i].token_count,
                    sizeof(int32_t));
    write_array(&message, request->prompt, request->prompt_tokens, sizeof(int32_t));
    write_array(&message, request->biases, request->bias_count, sizeof(ls_bias));
    write_array(&message, request->stop_tokens, request->stop_token_count, sizeof(int32_t));
    write_array(&message, request->tenant, command.tenant_bytes, 1);
    size_t bytes_before_grammar = message.bytes;
    if (request->grammar)
        ls_grammar_write(request->grammar, &message);
    ((ls_command *)message.text)->grammar_bytes = message.bytes - bytes_before_grammar;
    return message;
}

ls_request ls_read_submission(const ls_command *command, ls_span *grammar) {
    ls_request request = command->request;
    const char *cursor = (const char *)(command + 1);
    int words = request.bad_word_count;
    ls_bad_word *bad_words =
        ls_copy(read_array(&cursor, words, sizeof *bad_words), words, sizeof *bad_words);
    for (int i = 0; i < words; i++)
        bad_words[i].tokens = read_array(&cursor, bad_words[i].token_count, sizeof(int32_t));
    request.bad_words = bad_words;
    request.prompt = read_array(&cursor, request.prompt_tokens, sizeof(int32_t));
    request.biases = read_array(&cursor, request.bias_count, sizeof(ls_bias));
    request.stop_tokens = read_array(&cursor, request.stop_token_count, sizeof(int32_t));
    request.tenant = command->tenant_bytes ? read_array(&cursor, command->tenant_bytes, 1) : NULL;
    request.tokenizer = NULL;
    request.stop_count = 0;
    request.grammar = NULL;
    *grammar = (ls_span){cursor, command->grammar_bytes};
    return request;
}
