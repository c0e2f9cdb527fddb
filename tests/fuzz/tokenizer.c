/* Fuzzes loading, encoding and detokenizing. The input has three parts: a tokenizer.json, a text
 * and a stop string. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"
#include "text/output/detokenizer.h"
#include "text/unicode.h"

static bool is_valid(ls_span text) {
    return ls_utf8_valid_bytes(text) == text.bytes;
}

static void decode(const ls_tokenizer *tokenizer, const ls_tokens *tokens, ls_span stop_part) {
    char *stop = ls_format("%.*s", (int)stop_part.bytes, stop_part.text);
    ls_detokenizer *stream = ls_detokenizer_create(tokenizer, (const char *[]){stop},
                                                   *stop && is_valid(ls_span_of(stop)));
    for (size_t i = 0; i <= tokens->count; i++) {
        ls_text_delta piece = i < tokens->count ? ls_detokenizer_push(stream, tokens->ids[i])
                                                : ls_detokenizer_finish(stream);
        REQUIRE(is_valid((ls_span){piece.text, piece.bytes}));
    }
    ls_detokenizer_destroy(stream);
    free(stop);

    ls_buffer text = {0};
    ls_tokenizer_detokenize(tokenizer, tokens->ids, tokens->count, &text, &(ls_error){0});
    REQUIRE(is_valid(ls_contents(&text)));
    free(text.text);
}

void fuzz(ls_span input) {
    ls_error error;
    const char *path = write_file("tokenizer.json", next_part(&input));
    ls_tokenizer *tokenizer = ls_tokenizer_load(path, &error);
    if (!tokenizer)
        return;
    ls_span text = next_part(&input);
    ls_tokens tokens = {0};
    bool encoded = ls_tokenizer_encode(tokenizer, text.text, text.bytes, &tokens, &error);
    REQUIRE(encoded ? is_valid(text) : tokens.count == 0);
    for (size_t i = 0; i < tokens.count; i++)
        REQUIRE(tokens.ids[i] >= 0);
    decode(tokenizer, &tokens, input);

    /* A model may generate any ids in any order, so decode arbitrary ones too. */
    tokens.ids = ls_resize(tokens.ids, text.bytes + 1, sizeof *tokens.ids);
    for (tokens.count = 0; tokens.count < text.bytes; tokens.count++)
        tokens.ids[tokens.count] = (uint8_t)text.text[tokens.count] * (1 + (int)(text.bytes % 2));
    decode(tokenizer, &tokens, input);
    free(tokens.ids);
    ls_tokenizer_destroy(tokenizer);
}
