/* Formats logprobs as JSON. In a token_list, each token's entry is followed by the top logprobs at
 * its position, so token_at(list, i) + rank is the candidate of that rank, counted from 1. Choices
 * are numbered across prompts, as prompt * n + choice. */
#include "launch/api/endpoints/logprobs.h"

#include <math.h>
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

/* JSON has no infinity, so an impossible token gets the logprob that OpenAI gives it. */
static json_t *logprob_json(const ls_candidate *token) {
    return json_real(isfinite(token->logprob) ? token->logprob : -9999);
}

/* Returns a token's top logprobs for a completion. As in OpenAI's API, they always include the
 * token itself, which is added last. If two tokens have the same name, the likelier one is kept. */
static json_t *completion_top_logprobs(const response *self, const ls_candidate *token,
                                       int top_count) {
    json_t *top = json_object();
    for (int rank = 1; rank <= top_count + 1; rank++) {
        const ls_candidate *candidate = rank <= top_count ? token + rank : token;
        json_t *name = token_name(self, candidate->token);
        if (!json_object_get(top, json_string_value(name)))
            json_object_set_new(top, json_string_value(name), logprob_json(candidate));
        json_decref(name);
    }
    return top;
}

/* Returns the token's offset in the text, in characters, and advances `text_offset` past it. */
static json_t *take_text_offset(const response *self, int32_t token, json_int_t *text_offset) {
    json_t *offset = json_integer(*text_offset);
    ls_buffer text = token_bytes(self, token, /*skip_special=*/true);
    *text_offset += count_characters(ls_contents(&text));
    free(text.text);
    return offset;
}

/* The parallel lists of a completion's `logprobs`, which have one item for each token. */
typedef enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSETS, COLUMNS } logprob_column;
static const char *const column_names[COLUMNS] = {"tokens", "token_logprobs", "top_logprobs",
                                                  "text_offset"};

/* Writes one column's item for each token of the list. Only TEXT_OFFSETS advances `text_offset`. */
static void write_column_items(json_writer *out, const response *self, logprob_column column,
                               const token_list *list, json_int_t *text_offset) {
    int top_count = LS_MIN(self->result.request->output_top_logprobs, list->top_count);
    for (size_t i = 0; i < list->count && out->status == WRITER_OK; i++) {
        const ls_candidate *token = token_at(list, i);
        if (column == TOKENS)
            write_json(out, NULL, token_name(self, token->token));
        else if (column == TOKEN_LOGPROBS)
            write_json(out, NULL, logprob_json(token));
        else if (column == TOP_LOGPROBS)
            write_json(out, NULL, completion_top_logprobs(self, token, top_count));
        else
            write_json(out, NULL, take_text_offset(self, token->token, text_offset));
    }
}

/* Writes one column's items for an echoed prompt, whose first token has no logprob. */
static void write_echoed_items(json_writer *out, const response *self, logprob_column column,
                               int prompt) {
    int32_t first_token = self->result.request->prompts[prompt].tokens.ids[0];
    json_int_t text_offset = 0;
    if (column == TOKENS)
        write_json(out, NULL, token_name(self, first_token));
    else if (column == TEXT_OFFSETS)
        write_json(out, NULL, take_text_offset(self, first_token, &text_offset));
    else
        write_json(out, NULL, json_null());
    write_column_items(out, self, column, &self->result.prompt_logprobs[prompt], &text_offset);
}

void write_completion_logprobs(json_writer *out, const response *self, int choice_index,
                               choice_progress *sent) {
    const parsed_request *request = self->result.request;
    int prompt = choice_index / request->settings.choices;
    bool with_prompt = request->echo && !sent->started;
    if (with_prompt) /* the generated text starts after the echoed one */
        sent->text_offset = count_characters(ls_contents(&request->prompts[prompt].echo));
    write_open(out, "logprobs", "{");
    for (logprob_column column = 0; column < COLUMNS; column++) {
        write_open(out, column_names[column], "[");
        if (with_prompt)
            write_echoed_items(out, self, column, prompt);
        write_column_items(out, self, column, &self->result.choices[choice_index].tokens,
                           &sent->text_offset);
        write_close(out, "]");
    }
    write_close(out, "}");
}

/* Returns a token's {"token", "logprob", "bytes"} for a chat. */
static json_t *chat_entry(const response *self, const ls_candidate *token) {
    ls_buffer bytes = token_bytes(self, token->token, /*skip_special=*/false);
    json_t *byte_values = json_array();
    for (size_t i = 0; i < bytes.bytes; i++)
        json_array_append_new(byte_values, json_integer((uint8_t)bytes.text[i]));
    free(bytes.text);
    return json_pack("{s:o, s:o, s:o}", "token", token_name(self, token->token), "logprob",
                     logprob_json(token), "bytes", byte_values);
}

void write_chat_logprobs(json_writer *out, const response *self, int choice_index) {
    const token_list *list = &self->result.choices[choice_index].tokens;
    int top_count = LS_MIN(self->result.request->output_top_logprobs, list->top_count);
    write_open(out, "logprobs", "{");
    write_open(out, "content", "[");
    for (size_t i = 0; i < list->count && out->status == WRITER_OK; i++) {
        json_t *entry = chat_entry(self, token_at(list, i)), *top = json_array();
        for (int rank = 1; rank <= top_count; rank++)
            json_array_append_new(top, chat_entry(self, token_at(list, i) + rank));
        json_object_set_new(entry, "top_logprobs", top);
        write_json(out, NULL, entry);
    }
    write_close(out, "]");
    write_close(out, "}");
}

void write_prompt_logprobs(json_writer *out, const response *self, int prompt) {
    const token_list *list = &self->result.prompt_logprobs[prompt];
    int top_count = LS_MIN(self->result.request->prompt_top_logprobs, list->top_count);
    write_open(out, "prompt_logprobs", "[");
    write_json(out, NULL, json_null());
    for (size_t i = 0; i < list->count && out->status == WRITER_OK; i++) {
        json_t *entries = json_object();
        /* The prompt's own token comes first, with a null rank. If it is also among the top
         * logprobs, its entry is then replaced by one that has the rank. */
        for (int rank = 0; rank <= top_count; rank++) {
            const ls_candidate *candidate = token_at(list, i) + rank;
            char key[16];
            snprintf(key, sizeof key, "%d", candidate->token);
            json_object_set_new(entries, key,
                                json_pack("{s:o, s:o, s:o}", "logprob", logprob_json(candidate),
                                          "rank", rank > 0 ? json_integer(rank) : json_null(),
                                          "decoded_token", token_name(self, candidate->token)));
        }
        write_json(out, NULL, entries);
    }
    write_close(out, "]");
}
