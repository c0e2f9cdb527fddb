#include "engine/convert/calibration.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "text/tokenizer/tokenizer.h"

enum { DEFAULT_TOKENS = 16384, FEWEST_TOKENS = 256, MOST_TOKENS = 1 << 20, WINDOW_TOKENS = 1024 };

/* sample.txt: a few pages in many styles, written for this purpose. */
extern const char ls_sample_text[];

static int longest_window(const ls_config *config) {
    int tokens = LS_MIN(WINDOW_TOKENS, config->max_positions);
    int short_tokens = config->ropes[LS_FULL_CLASS].short_tokens;
    return short_tokens > 0 ? LS_MIN(tokens, short_tokens) : tokens;
}

static bool encode(const ls_tokenizer *tokenizer, ls_span text, int vocabulary, ls_tokens *tokens,
                   ls_error *error) {
    if (!tokenizer || !ls_tokenizer_encode_bare(tokenizer, text.text, text.bytes, tokens, error))
        return false;
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= vocabulary)
            return ls_fail(error, "its token %d is not among the model's %d", tokens->ids[i],
                           vocabulary);
    return tokens->count >= FEWEST_TOKENS ||
           ls_fail(error, "it has %zu tokens; that takes at least %d, and %d are good",
                   tokens->count, FEWEST_TOKENS, DEFAULT_TOKENS);
}

/* BPE numbers its tokens from the common to the rare, so Zipf's law holds for the ids. */
static int32_t draw_token(uint64_t bits, int first, int vocabulary) {
    double share = ldexp((double)(bits >> 32), -32);
    return LS_MIN((int)(first * pow((double)vocabulary / first, share)), vocabulary - 1);
}

/* Repeats a sample up to `count` tokens. Each time half of its rarer words are replaced, so that
 * the fit meets more of the vocabulary, in sentences that keep their form. Without a sample, all
 * tokens are drawn. */
static void fill_up(ls_tokens *tokens, size_t count, int vocabulary) {
    size_t sample = tokens->count;
    int first_rare = LS_MAX(LS_MIN(2048, vocabulary / 16), 1);
    tokens->ids = ls_reserve(tokens->ids, &tokens->capacity, count, sizeof *tokens->ids);
    for (size_t i = sample; i < count; i++) {
        int32_t token = sample ? tokens->ids[i % sample] : 0;
        uint64_t bits = sample ? ls_random(i / sample, token) : ls_random(0, i);
        bool stays = sample && (token < first_rare || bits % 2);
        tokens->ids[tokens->count++] = stays ? token : draw_token(bits, first_rare, vocabulary);
    }
}

static void cut_windows(ls_tokens all, int most_tokens, int longest, ls_calibration *result) {
    int usable = (int)LS_MIN(all.count, (size_t)most_tokens);
    int window = LS_MIN(usable, longest), windows = usable / window;
    result->tokens = ls_alloc(usable, sizeof *all.ids);
    result->count = windows * window;
    result->window_tokens = window;
    for (size_t i = 0; i < (size_t)windows; i++)
        memcpy(result->tokens + i * window, all.ids + i * (all.count / windows),
               window * sizeof *all.ids);
}

/* A model that is always given BOS leans on it. */
static void start_windows(const ls_tokenizer *tokenizer, int vocabulary, ls_calibration *result) {
    ls_tokens added = {0};
    if (ls_tokenizer_encode(tokenizer, "", 0, &added, &(ls_error){0}) && added.count > 0 &&
        *added.ids < vocabulary)
        for (int first = 0; first < result->count; first += result->window_tokens)
            result->tokens[first] = *added.ids;
    free(added.ids);
}

bool ls_choose_calibration(const ls_conversion *asked, const char *folder, const ls_config *config,
                           ls_calibration *result, ls_error *error) {
    int most_tokens = asked->calibration_tokens ? asked->calibration_tokens : DEFAULT_TOKENS;
    if (most_tokens < FEWEST_TOKENS || most_tokens > MOST_TOKENS)
        return ls_fail(error, "--calibration-tokens is from %d to %d", FEWEST_TOKENS, MOST_TOKENS);
    ls_tokenizer *tokenizer = ls_tokenizer_open(folder, error);
    ls_tokens all = {0};
    ls_span text =
        asked->text ? (ls_span){asked->text, asked->text_bytes} : ls_span_of(ls_sample_text);
    bool encoded = encode(tokenizer, text, config->vocabulary, &all, error);
    bool ok = encoded || !asked->text ||
              ls_fail(error, "cannot calibrate on the text: %s", error->message);
    result->source = asked->text ? "the given text"
                     : encoded   ? "the built-in text"
                                 : "random ids, for lack of a usable tokenizer";
    if (!asked->text) {
        all.count = encoded ? all.count : 0;
        fill_up(&all, most_tokens, config->vocabulary);
    }
    if (ok)
        cut_windows(all, most_tokens, longest_window(config), result);
    if (ok && tokenizer)
        start_windows(tokenizer, config->vocabulary, result);
    ls_tokenizer_destroy(tokenizer);
    free(all.ids);
    return ok;
}
