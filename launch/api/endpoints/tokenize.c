#include "launch/api/endpoints/tokenize.h"

#include <stdlib.h>

#include "launch/api/endpoints/admission.h"
#include "launch/api/endpoints/completions.h"

bool answer_tokenize(api_call *call, json_t *body) {
    if (!read_within_limits(call, body, FOR_TOKENIZE))
        return false;
    const parsed_prompt *prompt = call->parsed.prompts;
    json_writer *out = &call->output;
    write_open(out, NULL, "{");
    write_json(out, "count", json_integer((json_int_t)prompt->tokens.count));
    write_json(out, "max_model_len", json_integer(call->service->reader->max_context));
    write_prompt_ids(out, "tokens", prompt);
    write_close(out, "}");
    return true;
}

bool answer_detokenize(api_call *call, json_t *body) {
    request_reader *reader = call->service->reader;
    ls_fields fields = {.object = body, .error = &call->error};
    json_t *tokens = ls_field(&fields, "tokens");
    if (!json_is_array(tokens))
        ls_fields_reject(&fields, "tokens", tokens, "a list of token ids");
    int count = 0;
    int32_t *ids = ls_field_tokens(&fields, "tokens", &count);
    char *text = NULL;
    size_t bytes = 0;
    if (!fields.failed && get_tokenizer(reader, &call->error) && check_decoded_size(call, tokens))
        text = ls_tokenizer_text(reader->tokenizer, ids, count, &bytes, &call->error);
    free(ids);
    if (!text)
        return false;
    write_json(&call->output, NULL,
               json_pack("{s:o}", "prompt", json_stringn_nocheck(text, bytes)));
    free(text);
    return true;
}
