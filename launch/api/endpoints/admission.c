#include "launch/api/endpoints/admission.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/overflow.h"
#include "launch/api/common/memory.h"
#include "launch/api/fields/grammars.h"
#include "text/chat/chat.h"

enum {
    /* Token ids may stand for this many times --max-body of text. Ordinary text is no longer than
     * its ids are as JSON, but one token can be hundreds of bytes. */
    MAX_DECODED_BODIES = 4,
    /* Detokenizing takes at most this multiple of the text's size in memory. */
    DECODING_MEMORY_MULTIPLE = 6,
    /* The limit on a request's estimate_copied_bytes, if it has several prompts. */
    MAX_COPIED_BYTES = 16 << 20,
};

/* Returns the size of the text that a list of token ids stands for. Other values count as empty. */
static size_t decoded_bytes(const ls_tokenizer *tokenizer, const json_t *ids) {
    size_t total = 0;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        size_t bytes = 0;
        if (json_is_integer(json_array_get(ids, i)))
            free(ls_tokenizer_bytes(tokenizer, &id, 1, /*skip_special=*/false, &bytes));
        total += bytes;
    }
    return total;
}

bool check_decoded_size(api_call *call, const json_t *ids) {
    const api_service *service = call->service;
    const ls_tokenizer *tokenizer = service->reader->tokenizer;
    if (!tokenizer)
        return true;
    size_t bytes = decoded_bytes(tokenizer, ids);
    for (size_t i = 0; i < json_array_size(ids); i++)
        bytes += decoded_bytes(tokenizer, json_array_get(ids, i));
    if (bytes / MAX_DECODED_BODIES > service->max_body_bytes)
        return ls_fail(
            &call->error,
            "the token ids stand for %s of text, more than %d times the server's --max-body",
            ls_size(bytes).text, MAX_DECODED_BODIES);
    return check_memory(call, DECODING_MEMORY_MULTIPLE * bytes);
}

bool read_within_limits(api_call *call, json_t *body, request_purpose purpose) {
    if (call->service->only_tokenizes)
        purpose = FOR_TOKENIZE;
    if (json_is_true(json_object_get(body, "echo")) &&
        !check_decoded_size(call, json_object_get(body, "prompt")))
        return false;
    /* A chat template may make a prompt that is much larger than the body. */
    if (!ls_is_absent(json_object_get(body, "messages")) &&
        !check_memory(call, WORKING_MEMORY_MULTIPLE * ls_chat_max_prompt_bytes(call->body_bytes)))
        return false;
    return read_request_fields(call->service->reader, body, purpose, &call->parsed, &call->error);
}

/* If the engine has refused a request that overflows the context or --max-input-tokens, this puts
 * OpenAI's code and wording before the engine's message. Clients look for them to start a fallback:
 * LangChain for the code, and LiteLLM for "maximum context length is". */
static void mark_context_overflow(api_call *call, const char *input) {
    const api_service *service = call->service;
    int max_input = service->reader->max_input_tokens, max_context = service->reader->max_context;
    ls_error *error = &call->error;
    for (int i = 0; i < call->parsed.prompt_count; i++) {
        const parsed_prompt *prompt = &call->parsed.prompts[i];
        size_t tokens = prompt->tokens.count, total = tokens + prompt->max_tokens;
        ls_overflow overflow = ls_find_overflow(tokens, prompt->max_tokens, max_input, max_context);
        if (overflow == LS_INPUT_OVERFLOW)
            ls_error_set(error,
                         "This model's maximum context length is %d tokens. However, your %s "
                         "resulted in %zu tokens. Please reduce the length of the %s. (%s)",
                         LS_MIN(max_input, max_context), input, tokens, input, error->message);
        else if (overflow == LS_CONTEXT_OVERFLOW)
            ls_error_set(error,
                         "This model's maximum context length is %d tokens. However, you requested "
                         "%zu tokens (%zu in the %s, %d in the completion). Please reduce the "
                         "length of the %s or completion. (%s)",
                         max_context, total, tokens, input, prompt->max_tokens, input,
                         error->message);
        else
            continue;
        call->error_code = "context_length_exceeded";
        return;
    }
}

/* Refuses a request whose many prompts would each need a copy of large settings. */
static bool check_copied_size(const parsed_request *parsed, ls_error *error) {
    size_t bytes = estimate_copied_bytes(parsed);
    return parsed->prompt_count == 1 || bytes <= MAX_COPIED_BYTES ||
           ls_fail(error,
                   "stop, stop_token_ids, bad_words and logit_bias would take %s of memory for %d "
                   "prompts, and the limit is %s; send fewer prompts in one request",
                   ls_size(bytes).text, parsed->prompt_count, ls_size(MAX_COPIED_BYTES).text);
}

bool admit_request(api_call *call, const char *input_name) {
    parsed_request *parsed = &call->parsed;
    if (call->service->only_tokenizes)
        return true;
    if (!check_copied_size(parsed, &call->error))
        return false;
    /* Only requests with the same tenant string share cached prefixes. It starts with the API key's
     * index, so that a `cache_salt` divides a key's cache further and can never reach another's. */
    char *tenant = ls_format("%d:%s", call->key_index, parsed->tenant ? parsed->tenant : "");
    free(parsed->tenant);
    parsed->tenant = tenant;
    parsed->settings.tenant = tenant;
    if (!parsed->wants_text) /* or the response would be empty */
        parsed->wants_token_ids = true;
    find_grammar(call->service->reader, parsed);
    if (check_request(call->service->engine, parsed, &call->error))
        return true;
    mark_context_overflow(call, input_name);
    return false;
}
