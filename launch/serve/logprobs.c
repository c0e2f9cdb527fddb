/* Formats logprobs as JSON. In a token_list, each token's entry is followed by the top logprobs at
 * its position, so token_at(list, i) + rank is the candidate of that rank, counted from 1. Choices
 * are numbered across prompts, as prompt * n + choice. */
#include "launch/serve/logprobs.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/unicode.h"

/* Returns a token's raw bytes, which are empty without a tokenizer, or for a special token with
 * `skip_special`. The caller frees the buffer's `text`. */
static ls_buffer token_bytes(const response *self, int32_t token, bool skip_special) {
    ls_buffer bytes = {0};
    if (self->tokenizer)
        bytes.text = ls_tokenizer_bytes(self->tokenizer, &token, 1, skip_special, &bytes.bytes);
    return bytes;
}

/* Returns the string that stands for a token in logprobs. Such strings serve as JSON keys, so a
 * token with NUL or part of a character becomes "bytes:\xc3". One without any text, or any token
 * with return_tokens_as_token_ids, becomes "token_id:17". */
static json_t *token_name(const response *self, int32_t token) {
    ls_buffer bytes = token_bytes(self, token, /*skip_special=*/false), escaped = {0};
    ls_span name = ls_contents(&bytes);
    if (ls_utf8_valid_bytes(name) < name.bytes || memchr(name.text, 0, name.bytes)) {
        ls_append(&escaped, ls_span_of("bytes:"));
        for (size_t i = 0; i < name.bytes; i++)
            escaped.bytes +=
                sprintf(ls_buffer_reserve(&escaped, 5), "\\x%02x", (uint8_t)name.text[i]);
        name = ls_contents(&escaped);
    }
    json_t *string = name.bytes == 0 || self->result.request->tokens_as_ids
                         ? json_sprintf("token_id:%d", token)
                         : json_stringn_nocheck(name.text, name.bytes);
    free(escaped.text);
    free(bytes.text);
    return string;
}

/* Counts the characters of UTF-8 text, as the bytes that are not continuation bytes. */
static json_int_t count_characters(ls_span text) {
    json_int_t count = 0;
    for (size_t i = 0; i < text.bytes; i++)
        count += (text.text[i] & 0xc0) != 0x80;
    return count;
}

/* The parallel arrays of a completion's `logprobs`, which have one row for each token. */
typedef struct {
    json_t *tokens, *logprobs, *top_logprobs, *offsets;
    json_int_t *text_offset; /* the next token's offset in the text, in characters */
} logprob_columns;

/* Appends one token to each of the parallel arrays of a completion's `logprobs`, and advances the
 * text offset past it. It takes over the references to `logprob` and to `top`, its top logprobs. */
static void append_token_row(const response *self, logprob_columns columns, int32_t token,
                             json_t *logprob, json_t *top) {
    json_array_append_new(columns.tokens, token_name(self, token));
    json_array_append_new(columns.logprobs, logprob);
    json_array_append_new(columns.top_logprobs, top);
    json_array_append_new(columns.offsets, json_integer(*columns.text_offset));
    ls_buffer text = token_bytes(self, token, /*skip_special=*/true);
    *columns.text_offset += count_characters(ls_contents(&text));
    free(text.text);
}

/* Appends each token of the list to the parallel arrays of a completion's `logprobs`. As in
 * OpenAI's API, a token's top logprobs always include the token itself, which is added last. If two
 * tokens have the same name, the likelier one is kept. */
static void append_token_rows(const response *self, logprob_columns columns,
                              const token_list *list) {
    int top_count = LS_MIN(self->result.request->output_top_logprobs, list->top_count);
    for (size_t i = 0; i < list->count; i++) {
        const ls_candidate *token = token_at(list, i);
        json_t *top = json_object();
        for (int rank = 1; rank <= top_count + 1; rank++) {
            const ls_candidate *candidate = rank <= top_count ? token + rank : token;
            json_t *name = token_name(self, candidate->token);
            if (!json_object_get(top, json_string_value(name)))
                json_object_set_new(top, json_string_value(name), json_real(candidate->logprob));
            json_decref(name);
        }
        append_token_row(self, columns, token->token, json_real(token->logprob), top);
    }
}

json_t *completion_logprobs(const response *self, int choice_index, choice_progress *sent) {
    const parsed_request *request = self->result.request;
    logprob_columns columns = {.tokens = json_array(),
                               .logprobs = json_array(),
                               .top_logprobs = json_array(),
                               .offsets = json_array(),
                               .text_offset = &sent->text_offset};
    int prompt = choice_index / request->settings.choices;
    if (request->echo && !sent->started) {
        /* The prompt's first token has no logprob. */
        append_token_row(self, columns, request->prompts[prompt].tokens.ids[0], json_null(),
                         json_null());
        append_token_rows(self, columns, &self->result.prompt_logprobs[prompt]);
        sent->text_offset = count_characters(ls_contents(&request->prompts[prompt].echo));
    }
    append_token_rows(self, columns, &self->result.choices[choice_index].tokens);
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", columns.tokens, "token_logprobs",
                     columns.logprobs, "top_logprobs", columns.top_logprobs, "text_offset",
                     columns.offsets);
}

/* Returns a token's {"token", "logprob", "bytes"} for a chat. */
static json_t *chat_entry(const response *self, const ls_candidate *token) {
    ls_buffer bytes = token_bytes(self, token->token, /*skip_special=*/false);
    json_t *byte_values = json_array();
    for (size_t i = 0; i < bytes.bytes; i++)
        json_array_append_new(byte_values, json_integer((uint8_t)bytes.text[i]));
    free(bytes.text);
    return json_pack("{s:o, s:f, s:o}", "token", token_name(self, token->token), "logprob",
                     (double)token->logprob, "bytes", byte_values);
}

json_t *chat_logprobs(const response *self, int choice_index) {
    const token_list *list = &self->result.choices[choice_index].tokens;
    int top_count = LS_MIN(self->result.request->output_top_logprobs, list->top_count);
    json_t *content = json_array();
    for (size_t i = 0; i < list->count; i++) {
        json_t *entry = chat_entry(self, token_at(list, i)), *top = json_array();
        for (int rank = 1; rank <= top_count; rank++)
            json_array_append_new(top, chat_entry(self, token_at(list, i) + rank));
        json_object_set_new(entry, "top_logprobs", top);
        json_array_append_new(content, entry);
    }
    return json_pack("{s:o}", "content", content);
}

json_t *prompt_logprobs_json(const response *self, int prompt) {
    const token_list *list = &self->result.prompt_logprobs[prompt];
    int top_count = LS_MIN(self->result.request->prompt_top_logprobs, list->top_count);
    json_t *all = json_pack("[n]");
    for (size_t i = 0; i < list->count; i++) {
        json_t *entries = json_object();
        /* The prompt's own token comes first, with a null rank. If it is also among the top
         * logprobs, its entry is then replaced by one that has the rank. */
        for (int rank = 0; rank <= top_count; rank++) {
            const ls_candidate *candidate = token_at(list, i) + rank;
            char key[16];
            snprintf(key, sizeof key, "%d", candidate->token);
            json_object_set_new(entries, key,
                                json_pack("{s:f, s:o, s:o}", "logprob", (double)candidate->logprob,
                                          "rank", rank > 0 ? json_integer(rank) : json_null(),
                                          "decoded_token", token_name(self, candidate->token)));
        }
        json_array_append_new(all, entries);
    }
    return all;
}
