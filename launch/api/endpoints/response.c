#include "launch/api/endpoints/response.h"

#include <stdlib.h>

#include "base/numbers.h"

/* The typical sizes as JSON of a token id, and of one token with its logprob in each format. */
enum {
    TOKEN_ID_BYTES = 6,
    COMPLETION_LOGPROB_BYTES = 26,
    CHAT_LOGPROB_BYTES = 68,
    PROMPT_LOGPROB_BYTES = 68,
};

void start_response(response *self, const parsed_request *request, const char *id_prefix,
                    const ls_tokenizer *tokenizer, json_t *model) {
    self->result = start_request_output(request);
    self->tokenizer = tokenizer;
    self->id = unique_id(id_prefix);
    self->model = model;
    self->created = time(NULL);
    self->sent = ls_alloc(self->result.choice_count, sizeof *self->sent);
}

void free_response(response *self) {
    free(self->echoed_fields.text);
    json_decref(self->namespaced_tools);
    free_request_output(&self->result);
    json_decref(self->id);
    free(self->sent);
}

void stream_blocks(json_writer *out, response *self, block_writers writers, bool is_finished) {
    choice_output *choice = self->result.choices;
    for (size_t i = first_open_block(choice); i < choice->block_count; i++) {
        if (i >= choice->sent_blocks)
            writers.start(out, self, i);
        ls_span text = unsent_text(choice, i);
        if (text.bytes > 0)
            writers.add(out, self, i, text);
        if (i + 1 < choice->block_count || is_finished)
            writers.end(out, self, i);
    }
    self->sent->started = true;
    clear_sent(choice);
}

size_t count_kept_bytes(const response *self) {
    size_t bytes = self->echoed_fields.bytes;
    for (int i = 0; i < self->result.choice_count; i++)
        bytes += self->result.choices[i].block_bytes;
    return bytes;
}

/* Estimates the size of one token's `logprobs`. A completion lists the token itself twice. */
static size_t estimate_logprobs_bytes(const parsed_request *request) {
    size_t top_count = request->output_top_logprobs;
    if (!request->settings.logprobs)
        return 0;
    return request->is_chat ? (1 + top_count) * CHAT_LOGPROB_BYTES
                            : (2 + top_count) * COMPLETION_LOGPROB_BYTES;
}

size_t estimate_token_bytes(const parsed_request *request) {
    size_t as_json =
        estimate_logprobs_bytes(request) + (request->wants_token_ids ? TOKEN_ID_BYTES : 0);
    /* A token takes this much memory until it is sent, even if the response does not list it. */
    size_t in_token_list = (1 + request->settings.top_logprobs) * sizeof(ls_candidate);
    return LS_MAX(as_json, in_token_list);
}

/* Estimates the size of a prompt's echo, token ids and logprobs. */
static size_t estimate_prompt_bytes(const parsed_request *request, const parsed_prompt *prompt) {
    size_t token_bytes = request->echo ? estimate_logprobs_bytes(request) : 0;
    if (request->wants_token_ids)
        token_bytes += TOKEN_ID_BYTES;
    if (request->wants_prompt_logprobs_field)
        token_bytes += (size_t)(1 + request->prompt_top_logprobs) * PROMPT_LOGPROB_BYTES;
    return prompt->echo.bytes + prompt->tokens.count * token_bytes;
}

size_t estimate_unsent_bytes(const response *self) {
    const parsed_request *request = self->result.request;
    size_t token_bytes = estimate_token_bytes(request);
    size_t bytes = self->sent->started ? 0 : self->echoed_fields.bytes;
    for (int i = 0; i < self->result.choice_count; i++) {
        const choice_output *choice = &self->result.choices[i];
        bytes += choice->tokens.count * token_bytes + choice->text.bytes + choice->reasoning.bytes;
        for (size_t block = first_open_block(choice); block < choice->block_count; block++)
            bytes += unsent_text(choice, block).bytes;
        if (!self->sent[i].started && (i == 0 || !request->is_chat))
            bytes +=
                estimate_prompt_bytes(request, &request->prompts[i / request->settings.choices]);
    }
    return bytes;
}
