/* Chooses the tokens on which a converted model is fitted to the original. They are cut into
 * sequences of equal length, each of which is run by itself. */
#include "engine/convert/calibration.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "text/tokenizer/tokenizer.h"

enum { DEFAULT_TOKENS = 16384, MIN_TOKENS = 256, MAX_TOKENS = 1 << 20, MAX_SEQUENCE_TOKENS = 1024 };

/* sample.txt: a few pages in many styles, written for this purpose. */
extern const char ls_sample_text[];

/* Returns the longest that a sequence may be. It stays within the model's context and within
 * `short_tokens`, the length beyond which LongRoPE switches to other frequencies (0 without
 * LongRoPE). */
static int max_sequence_tokens(const ls_config *config) {
    int tokens = LS_MIN(MAX_SEQUENCE_TOKENS, config->max_positions);
    int short_tokens = config->ropes[LS_FULL_ATTENTION].short_tokens;
    return short_tokens > 0 ? LS_MIN(tokens, short_tokens) : tokens;
}

/* Tokenizes calibration text, and checks that there is enough of it. With a NULL tokenizer it
 * fails, and leaves in `error` the reason why none could be opened. */
static bool tokenize_text(const ls_tokenizer *tokenizer, ls_span text, int vocabulary,
                          ls_tokens *tokens, ls_error *error) {
    if (!tokenizer ||
        !ls_tokenizer_encode_no_special(tokenizer, text.text, text.bytes, tokens, error))
        return false;
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= vocabulary)
            return ls_fail(error,
                           "its token id %d is not among the model's %d tokens; the tokenizer does "
                           "not match the model",
                           tokens->ids[i], vocabulary);
    return tokens->count >= MIN_TOKENS ||
           ls_fail(error, "it has %zu tokens; at least %d are needed, and %d are recommended",
                   tokens->count, MIN_TOKENS, DEFAULT_TOKENS);
}

/* Turns random bits into a token id of at least `first`, with a Zipf distribution. That fits
 * because BPE numbers its tokens from the common to the rare. */
static int32_t random_token(uint64_t bits, int first, int vocabulary) {
    double uniform = ldexp((double)(bits >> 32), -32); /* in [0, 1) */
    return LS_MIN((int)(first * pow((double)vocabulary / first, uniform)), vocabulary - 1);
}

/* Repeats the tokens until there are `count`. Each repetition replaces half of the rare tokens by
 * random ones, so that the fit sees more of the vocabulary in sentences that keep their form. If
 * there are no tokens to repeat, all are random. */
static void repeat_with_variations(ls_tokens *tokens, size_t count, int vocabulary) {
    size_t original_count = tokens->count;
    int first_rare = LS_MAX(LS_MIN(2048, vocabulary / 16), 1);
    tokens->ids = ls_reserve(tokens->ids, &tokens->capacity, count, sizeof *tokens->ids);
    for (size_t i = original_count; i < count; i++) {
        int32_t token = original_count ? tokens->ids[i % original_count] : 0;
        /* Seeding by repetition and token gives a token one replacement throughout a repetition. */
        uint64_t bits = original_count ? ls_random(i / original_count, token) : ls_random(0, i);
        /* Low ids are the common tokens. The lowest random bit is a coin toss. */
        bool stays = original_count && (token < first_rare || bits % 2);
        tokens->ids[tokens->count++] = stays ? token : random_token(bits, first_rare, vocabulary);
    }
}

/* Takes as many whole sequences as fit in `max_tokens`, evenly spaced over `all`. */
static void take_sequences(ls_tokens all, int max_tokens, int max_length, ls_calibration *result) {
    int usable = (int)LS_MIN(all.count, (size_t)max_tokens);
    int length = LS_MIN(usable, max_length), sequences = usable / length;
    result->tokens = ls_alloc(usable, sizeof *all.ids);
    result->count = sequences * length;
    result->sequence_tokens = length;
    for (size_t i = 0; i < (size_t)sequences; i++)
        memcpy(result->tokens + i * length, all.ids + i * (all.count / sequences),
               length * sizeof *all.ids);
}

/* Starts each sequence with the BOS token, if the tokenizer adds one. A model that was trained with
 * BOS depends on it. */
static void start_sequences_with_bos(const ls_tokenizer *tokenizer, int vocabulary,
                                     ls_calibration *result) {
    ls_tokens added = {0};
    /* Encoding the empty string gives only the tokens that the tokenizer adds. */
    if (ls_tokenizer_encode(tokenizer, "", 0, &added, &(ls_error){0}) && added.count > 0 &&
        *added.ids < vocabulary)
        for (int first = 0; first < result->count; first += result->sequence_tokens)
            result->tokens[first] = *added.ids;
    free(added.ids);
}

bool ls_choose_calibration(const ls_conversion *request, const char *folder,
                           const ls_config *config, ls_calibration *result, ls_error *error) {
    int max_tokens = request->calibration_tokens ? request->calibration_tokens : DEFAULT_TOKENS;
    if (max_tokens < MIN_TOKENS || max_tokens > MAX_TOKENS)
        return ls_fail(error, "--calibration-tokens must be from %d to %d", MIN_TOKENS, MAX_TOKENS);
    ls_tokenizer *tokenizer = ls_tokenizer_open(folder, error);
    ls_tokens all = {0};
    ls_span text =
        request->text ? (ls_span){request->text, request->text_bytes} : ls_span_of(ls_sample_text);
    bool encoded = tokenize_text(tokenizer, text, config->vocabulary, &all, error);
    /* The user's text must be usable, but the built-in one can give way to random ids. */
    bool ok = encoded || !request->text ||
              ls_fail(error, "cannot calibrate on the text: %s", error->message);
    if (request->text) {
        result->source = "the given text";
    } else {
        result->source =
            encoded ? "the built-in text" : "random ids, for lack of a usable tokenizer";
        all.count = encoded ? all.count : 0;
        repeat_with_variations(&all, max_tokens, config->vocabulary);
    }
    if (ok)
        take_sequences(all, max_tokens, max_sequence_tokens(config), result);
    if (ok && tokenizer)
        start_sequences_with_bos(tokenizer, config->vocabulary, result);
    ls_tokenizer_destroy(tokenizer);
    free(all.ids);
    return ok;
}
