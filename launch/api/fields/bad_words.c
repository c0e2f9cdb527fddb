#include "launch/api/fields/bad_words.h"

#include <stdlib.h>

#include "launch/api/common/objects.h"

enum { MAX_BAD_WORDS = 256, MAX_BAD_WORD_BYTES = 256 };

/* Adds the tokens of a text as one of the request's banned runs. */
static bool ban_text(const ls_tokenizer *tokenizer, const char *text, parsed_request *parsed,
                     ls_error *error) {
    ls_tokens tokens = {0};
    bool ok = ls_tokenizer_encode_no_special(tokenizer, text, strlen(text), &tokens, error);
    parsed->bad_words[parsed->settings.bad_word_count++] =
        (ls_bad_word){tokens.ids, (int)tokens.count};
    return ok;
}

bool read_bad_words(request_reader *reader, ls_fields *fields, parsed_request *parsed) {
    const json_t *words = ls_field(fields, "bad_words");
    size_t count = json_array_size(words);
    if (words && !json_is_array(words))
        ls_fields_reject(fields, "bad_words", words, "a list of strings");
    if (count > MAX_BAD_WORDS)
        ls_fields_fail(fields, "bad_words has %zu strings; the limit is %d", count, MAX_BAD_WORDS);
    if (fields->failed || count == 0)
        return !fields->failed;
    const ls_tokenizer *tokenizer = get_tokenizer(reader, fields->error);
    parsed->bad_words = ls_alloc(2 * count, sizeof(ls_bad_word));
    parsed->settings.bad_words = parsed->bad_words;
    bool ok = tokenizer;
    for (size_t i = 0; ok && i < count; i++) {
        const json_t *value = json_array_get(words, i);
        const char *word = ls_string_span(value).text;
        word += strspn(word, " ");
        if (!is_plain_string(value) || !*word || strlen(word) > MAX_BAD_WORD_BYTES)
            return ls_fail(fields->error,
                           "bad_words[%zu] must be a string of 1 to %d bytes, without NUL", i,
                           MAX_BAD_WORD_BYTES);
        char *after_space = ls_format(" %s", word);
        ok = ban_text(tokenizer, word, parsed, fields->error) &&
             ban_text(tokenizer, after_space, parsed, fields->error);
        free(after_space);
    }
    return ok;
}
