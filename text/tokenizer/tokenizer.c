/* Loads a tokenizer, and encodes and decodes with it. A byte is "tainted" if it came from a request
 * and not from the chat template, and tainted bytes must never become a control token such as
 * <|im_end|>. */
#include "text/tokenizer/tokenizer.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "base/small_files.h"
#include "text/output/forms.h"
#include "text/tokenizer/components.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/guard.h"
#include "text/tokenizer/tiktoken.h"
#include "text/tokenizer/tokens.h"
#include "text/tokenizer/trie.h"
#include "text/unicode.h"

/* With the pipeline's MAX_GROWTH, this limit keeps positions in a word within 31 bits. */
enum { MAX_TEXT_BYTES = 100 << 20 };

struct ls_tokenizer {
    ls_vocabulary vocabulary;
    ls_pipeline pipeline;
    ls_decoder decoder;
    ls_added_set specials;       /* as their strings spell them, with no stripping or normalizing */
    ls_token_trie *_Atomic trie; /* NULL until a grammar needs it */
};

/* The parser of reasoning and tool calls needs the text of its markers, even of special ones. */
static void find_reply_markers(ls_tokenizer *tokenizer) {
    ls_vocabulary *vocabulary = &tokenizer->vocabulary;
    for (int32_t id = 0; (size_t)id < vocabulary->id_count; id++)
        vocabulary->entries[id].is_reply_marker =
            vocabulary->entries[id].special &&
            ls_is_reply_marker(tokenizer, ls_token_string(vocabulary, id));
}

static void collect_specials(ls_tokenizer *tokenizer) {
    for (int32_t id = 0; (size_t)id < tokenizer->vocabulary.id_count; id++)
        if (ls_tokenizer_is_special(tokenizer, id)) {
            ls_added_token token = {.id = id};
            ls_append(&token.content, ls_token_string(&tokenizer->vocabulary, id));
            ls_added_insert(&tokenizer->specials, token);
        }
    ls_added_sort(&tokenizer->specials);
}

static bool read_sections(ls_tokenizer *tokenizer, json_t *file, ls_error *error) {
    if (!ls_read_pipeline(file, &tokenizer->pipeline, &tokenizer->vocabulary, error))
        return false;
    collect_specials(tokenizer);
    find_reply_markers(tokenizer);
    return ls_decoder_read(&tokenizer->decoder, json_object_get(file, "decoder"), error) ||
           ls_fail_in("decoder", error);
}

/* Builds a tokenizer from the contents of the file `path`. */
static ls_tokenizer *create_tokenizer(json_t *file, const char *path, ls_error *error) {
    ls_tokenizer *tokenizer = ls_alloc(1, sizeof *tokenizer);
    if (read_sections(tokenizer, file, error))
        return tokenizer;
    ls_fail_in(path, error);
    ls_tokenizer_destroy(tokenizer);
    return NULL;
}

ls_tokenizer *ls_tokenizer_load(const char *path, ls_error *error) {
    json_t *file = ls_load_json(path, JSON_ALLOW_NUL, error);
    ls_tokenizer *tokenizer = file ? create_tokenizer(file, path, error) : NULL;
    json_decref(file);
    return tokenizer;
}

static json_t *load_tiktoken(const char *folder, const char *path, ls_error *error) {
    json_t *config = ls_load_tokenizer_config(folder, error);
    json_t *file = config ? ls_read_tiktoken(path, config, error) : NULL;
    json_decref(config);
    return file;
}

ls_tokenizer *ls_tokenizer_open(const char *folder, ls_error *error) {
    bool has_json = ls_file_exists(folder, LS_TOKENIZER_FILE);
    bool is_tiktoken = !has_json && ls_file_exists(folder, LS_TIKTOKEN_FILE);
    char *path = ls_format("%s/%s", folder, is_tiktoken ? LS_TIKTOKEN_FILE : LS_TOKENIZER_FILE);
    json_t *file = NULL;
    if (has_json)
        file = ls_load_json(path, JSON_ALLOW_NUL, error);
    else if (is_tiktoken)
        file = load_tiktoken(folder, path, error);
    else
        ls_error_set(error, "text needs %s, which does not exist; give token ids instead", path);
    bool ok = file && ls_complete_added_tokens(file, folder, error);
    ls_tokenizer *tokenizer = ok ? create_tokenizer(file, path, error) : NULL;
    json_decref(file);
    free(path);
    return tokenizer;
}

void ls_tokenizer_destroy(ls_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    ls_token_trie_destroy(tokenizer->trie);
    ls_added_free(&tokenizer->specials);
    ls_decoder_free(&tokenizer->decoder);
    ls_pipeline_free(&tokenizer->pipeline);
    ls_vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer);
}

static void push_all(ls_tokens *tokens, const ls_tokens *more) {
    for (size_t i = 0; i < more->count; i++)
        ls_tokens_push(tokens, more->ids[i]);
}

/* Validates the text and appends its token ids. `taint` flags the tainted bytes and `is_control`
 * the control tokens' ids, or both are NULL. After a failure, `tokens` has no new ids. */
static bool encode(const ls_tokenizer *tokenizer, ls_span text, const char *taint,
                   const bool *is_control, ls_tokens *tokens, ls_error *error) {
    if (text.bytes > MAX_TEXT_BYTES)
        return ls_fail(error, "a text of %s is too long to tokenize; the limit is %s",
                       ls_size(text.bytes).text, ls_size(MAX_TEXT_BYTES).text);
    size_t valid_bytes = ls_utf8_valid_bytes(text);
    if (valid_bytes < text.bytes)
        return ls_fail(error, "the text is not valid UTF-8 at byte offset %zu", valid_bytes);
    size_t first = tokens->count;
    if (ls_pipeline_encode(&tokenizer->pipeline, text, taint, is_control, tokens, error))
        return true;
    tokens->count = first;
    return false;
}

bool ls_tokenizer_encode_no_special(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                                    ls_tokens *tokens, ls_error *error) {
    return encode(tokenizer, (ls_span){text, bytes}, NULL, NULL, tokens, error);
}

bool ls_tokenizer_encode_guarded(const ls_tokenizer *tokenizer, const ls_tainted_text *text,
                                 const bool *is_control, ls_tokens *tokens, ls_error *error) {
    return encode(tokenizer, ls_contents(&text->text), text->taint.text, is_control, tokens, error);
}

bool ls_tokenizer_encode(const ls_tokenizer *tokenizer, const char *text, size_t bytes,
                         ls_tokens *tokens, ls_error *error) {
    size_t first = tokens->count;
    push_all(tokens, &tokenizer->pipeline.leading_specials);
    if (!ls_tokenizer_encode_no_special(tokenizer, text, bytes, tokens, error)) {
        tokens->count = first;
        return false;
    }
    push_all(tokens, &tokenizer->pipeline.trailing_specials);
    return true;
}

bool ls_tokenizer_encode_continuation(const ls_tokenizer *tokenizer, ls_span text,
                                      ls_tokens *tokens, ls_error *error) {
    return ls_pipeline_encode_continuation(&tokenizer->pipeline, text, tokens, error);
}

bool ls_tokenizer_adds_space(const ls_tokenizer *tokenizer) {
    for (int i = 0; i < tokenizer->pipeline.step_count; i++)
        if (tokenizer->pipeline.steps[i].kind == LS_STEP_PREFIX)
            return true;
    return false;
}

const ls_token_trie *ls_tokenizer_trie(const ls_tokenizer *tokenizer) {
    static pthread_mutex_t building = PTHREAD_MUTEX_INITIALIZER;
    if (!tokenizer->trie) {
        pthread_mutex_lock(&building);
        if (!tokenizer->trie)
            ((ls_tokenizer *)tokenizer)->trie =
                ls_token_trie_create(tokenizer, (int)tokenizer->vocabulary.id_count);
        pthread_mutex_unlock(&building);
    }
    return tokenizer->trie;
}

/* Returns whether an added token has a letter, and neither starts nor ends with a letter or digit,
 * like <tool_call>. Some tokenizers also add plain words and runs of white space, which must not
 * count as control tokens just because the chat template contains them. */
static bool looks_like_a_tag(ls_span token_string) {
    uint8_t first = (uint8_t)token_string.text[0],
            last = (uint8_t)token_string.text[token_string.bytes - 1];
    bool has_letter = false;
    for (size_t i = 0; i < token_string.bytes; i++)
        has_letter = has_letter || isalpha((uint8_t)token_string.text[i]);
    return has_letter && !isalnum(first) && !isalnum(last);
}

bool *ls_tokenizer_find_controls(const ls_tokenizer *tokenizer, ls_span markup) {
    const ls_vocabulary *vocabulary = &tokenizer->vocabulary;
    bool *is_control = ls_alloc(vocabulary->id_count, sizeof *is_control);
    for (int step = 0; step < tokenizer->pipeline.step_count; step++) {
        const ls_added_set *added = tokenizer->pipeline.steps[step].added;
        for (size_t i = 0; added && i < added->count; i++) {
            int32_t id = added->tokens[i].id;
            ls_span token_string = ls_token_string(vocabulary, id);
            is_control[id] =
                vocabulary->entries[id].special ||
                (looks_like_a_tag(token_string) &&
                 memmem(markup.text, markup.bytes, token_string.text, token_string.bytes));
        }
    }
    return is_control;
}

static bool has_id(const ls_vocabulary *vocabulary, int32_t id) {
    return id >= 0 && (size_t)id < vocabulary->id_count && vocabulary->entries[id].defined;
}

int32_t ls_tokenizer_find(const ls_tokenizer *tokenizer, ls_span token_string) {
    const ls_vocabulary *vocabulary = &tokenizer->vocabulary;
    for (int32_t id = 0; (size_t)id < vocabulary->id_count; id++)
        if (has_id(vocabulary, id) && ls_spans_equal(ls_token_string(vocabulary, id), token_string))
            return id;
    return LS_UNKNOWN_TOKEN;
}

bool ls_tokenizer_is_special(const ls_tokenizer *tokenizer, int32_t id) {
    return has_id(&tokenizer->vocabulary, id) && tokenizer->vocabulary.entries[id].special;
}

int32_t ls_tokenizer_find_special(const ls_tokenizer *tokenizer, ls_span text, size_t *begin,
                                  size_t *end) {
    ls_added_search search = {.text = text};
    ls_match before;
    const ls_added_token *token = ls_added_next(&tokenizer->specials, &search, &before);
    *begin = before.end;
    *end = token ? search.consumed : text.bytes;
    return token ? token->id : LS_UNKNOWN_TOKEN;
}

void ls_tokenizer_token_bytes(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes) {
    if (has_id(&tokenizer->vocabulary, id))
        ls_decode_token_string(&tokenizer->decoder, ls_token_string(&tokenizer->vocabulary, id),
                               false, bytes);
}

void ls_tokenizer_decode_generated(const ls_tokenizer *tokenizer, int32_t id, ls_buffer *bytes) {
    const ls_vocabulary *vocabulary = &tokenizer->vocabulary;
    if (has_id(vocabulary, id) &&
        (!vocabulary->entries[id].special || vocabulary->entries[id].is_reply_marker))
        ls_tokenizer_token_bytes(tokenizer, id, bytes);
}

bool ls_tokenizer_detokenize(const ls_tokenizer *tokenizer, const int32_t *ids, size_t count,
                             ls_buffer *text, ls_error *error) {
    const ls_vocabulary *vocabulary = &tokenizer->vocabulary;
    for (size_t i = 0; i < count; i++)
        if (!has_id(vocabulary, ids[i]))
            return ls_fail(error, "the tokenizer has no token with the id %d", ids[i]);
    ls_buffer raw = {0};
    for (size_t i = 0; i < count; i++)
        ls_decode_token_string(&tokenizer->decoder, ls_token_string(vocabulary, ids[i]), i == 0,
                               &raw);
    ls_append_valid_utf8(text, ls_decoder_strip(&tokenizer->decoder, ls_contents(&raw)));
    free(raw.text);
    return true;
}
