/* Prints a tokenizer's load time and encoding speed, each the best of five:
 *
 *     measure_tokenizer TOKENIZER.json < TEXT */
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/span.h"
#include "text/tokenizer/tokenizer.h"

int main(int count, char **arguments) {
    if (count != 2)
        return EXIT_FAILURE;
    ls_buffer text = {0};
    for (size_t got; (got = fread(ls_buffer_reserve(&text, BUFSIZ), 1, BUFSIZ, stdin));)
        text.bytes += got;
    double load_seconds = 1e9, encode_seconds = 1e9;
    ls_error error;
    bool ok = true;
    for (int i = 0; ok && i < 5; i++) {
        ls_tokens tokens = {0};
        double start = ls_seconds();
        ls_tokenizer *tokenizer = ls_tokenizer_load(arguments[1], &error);
        double loaded = ls_seconds();
        ok = tokenizer && ls_tokenizer_encode(tokenizer, text.text, text.bytes, &tokens, &error);
        double encoded = ls_seconds();
        load_seconds = LS_MIN(load_seconds, loaded - start);
        encode_seconds = LS_MIN(encode_seconds, encoded - loaded);
        free(tokens.ids);
        ls_tokenizer_destroy(tokenizer);
    }
    if (ok)
        printf("load %.0f ms, encode %.1f MB/s\n", 1e3 * load_seconds,
               1e-6 * (double)text.bytes / encode_seconds);
    else
        fprintf(stderr, "%s\n", error.message);
    free(text.text);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
