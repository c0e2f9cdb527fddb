#include "launch/serve/logprobs.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/decoder.h"
#include "text/unicode.h"

static ls_buffer bytes_of(const output *self, int32_t token) {
    ls_buffer bytes = {0};
    if (self->tokenizer)
        ls_tokenizer_spell(self->tokenizer, token, &bytes);
    return bytes;
}

/* Names are keys, so a token that has NUL or part of a character is named by its bytes. */
static json_t *name_of(const output *self, int32_t token) {
    ls_buffer bytes = bytes_of(self, token), escaped = {0};
    ls_span name = ls_contents(&bytes);
    if (ls_utf8_valid_bytes(name) < name.bytes || memchr(name.text, 0, name.bytes)) {
        ls_append(&escaped, ls_span_of("bytes:"));
        for (size_t i = 0; i < name.bytes; i++)
            escaped.bytes += sprintf(ls_room(&escaped, 5), "\\x%02x", (uint8_t)name.text[i]);
        name = ls_contents(&escaped);
    }
    json_t *string = name.bytes == 0 || self->result.request->names_tokens_by_id
                         ? json_sprintf("token_id:%d", token)
                         : json_stringn_nocheck(name.text, name.bytes);
    free(escaped.text);
    free(bytes.text);
    return string;
}

static json_int_t count_characters(ls_span text) {
    json_int_t count = 0;
    for (size_t i = 0; i < text.bytes; i++)
        count += (text.text[i] & 0xc0) != 0x80;
    return count;
}

typedef struct {
    json_t *tokens, *logprobs, *tops, *offsets;
    json_int_t *characters;
} columns;

static void add_row(const output *self, columns to, int32_t token, json_t *logprob, json_t *top) {
    json_array_append_new(to.tokens, name_of(self, token));
    json_array_append_new(to.logprobs, logprob);
    json_array_append_new(to.tops, top);
    json_array_append_new(to.offsets, json_integer(*to.characters));
    ls_buffer text = {0};
    if (self->tokenizer)
        ls_tokenizer_decode(self->tokenizer, token, &text);
    *to.characters += count_characters(ls_contents(&text));
    free(text.text);
}

/* The token itself is always among its candidates. Of two with one name, the likelier stays. */
static void add_rows(const output *self, columns to, const token_list *list) {
    int wanted = LS_MIN(self->result.request->output_candidates, list->width);
    for (size_t i = 0; i < list->count; i++) {
        const ls_candidate *token = token_at(list, i);
        json_t *top = json_object();
        for (int place = 1; place <= wanted + 1; place++) {
            const ls_candidate *each = place <= wanted ? token + place : token;
            json_t *name = name_of(self, each->token);
            if (!json_object_get(top, json_string_value(name)))
                json_object_set_new(top, json_string_value(name), json_real(each->logprob));
            json_decref(name);
        }
        add_row(self, to, token->token, json_real(token->logprob), top);
    }
}

json_t *completion_logprobs(const output *self, int index, progress *sent) {
    const parsed_request *request = self->result.request;
    columns to = {json_array(), json_array(), json_array(), json_array(), &sent->characters};
    int prompt = index / request->settings.choices;
    if (request->echo && !sent->begun) {
        add_row(self, to, request->prompts[prompt].tokens.ids[0], json_null(), json_null());
        add_rows(self, to, &self->result.prompt_scores[prompt]);
        sent->characters = count_characters(ls_contents(&request->prompts[prompt].echo));
    }
    add_rows(self, to, &self->result.choices[index].tokens);
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", to.tokens, "token_logprobs", to.logprobs,
                     "top_logprobs", to.tops, "text_offset", to.offsets);
}

static json_t *chat_entry(const output *self, const ls_candidate *token) {
    ls_buffer bytes = bytes_of(self, token->token);
    json_t *numbers = json_array();
    for (size_t i = 0; i < bytes.bytes; i++)
        json_array_append_new(numbers, json_integer((uint8_t)bytes.text[i]));
    free(bytes.text);
    return json_pack("{s:o, s:f, s:o}", "token", name_of(self, token->token), "logprob",
                     (double)token->logprob, "bytes", numbers);
}

json_t *chat_logprobs(const output *self, int index) {
    const token_list *list = &self->result.choices[index].tokens;
    json_t *content = json_array();
    for (size_t i = 0; i < list->count; i++) {
        json_t *entry = chat_entry(self, token_at(list, i)), *top = json_array();
        for (int place = 1; place <= LS_MIN(self->result.request->output_candidates, list->width);
             place++)
            json_array_append_new(top, chat_entry(self, token_at(list, i) + place));
        json_object_set_new(entry, "top_logprobs", top);
        json_array_append_new(content, entry);
    }
    return json_pack("{s:o}", "content", content);
}

json_t *prompt_logprobs(const output *self, int prompt) {
    const token_list *list = &self->result.prompt_scores[prompt];
    json_t *all = json_pack("[n]");
    for (size_t i = 0; i < list->count; i++) {
        json_t *entries = json_object();
        for (int place = 0; place <= LS_MIN(self->result.request->prompt_candidates, list->width);
             place++) {
            const ls_candidate *each = token_at(list, i) + place;
            char key[16];
            snprintf(key, sizeof key, "%d", each->token);
            json_object_set_new(entries, key,
                                json_pack("{s:f, s:o, s:o}", "logprob", (double)each->logprob,
                                          "rank", place > 0 ? json_integer(place) : json_null(),
                                          "decoded_token", name_of(self, each->token)));
        }
        json_array_append_new(all, entries);
    }
    return all;
}
