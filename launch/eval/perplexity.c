/* The perplexity task, by the sliding-window method of transformers' guide: the text is tokenized
 * once, and each token is scored in the first window in which another token comes before it. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/eval/statistics.h"
#include "launch/eval/tasks.h"
#include "launch/results/results.h"
#include "lockstep/chat.h"
#include "text/tokenizer/tokens.h"

enum { DEFAULT_WINDOW_TOKENS = 2048, NO_BOS = -1 };

static int window_tokens(const task_settings *settings) {
    if (settings->given->contexts.count > 0)
        return settings->given->contexts.values[0];
    return LS_MIN(DEFAULT_WINDOW_TOKENS, settings->max_context);
}

/* Returns how far each window starts after the one before. By default they do not overlap. */
static int stride_tokens(const task_settings *settings) {
    return settings->given->stride ? settings->given->stride : window_tokens(settings);
}

/* Returns the token that the model expects at the start of every text, or NO_BOS. Most tokenizers
 * add it themselves, even to an empty text. Some, such as DeepSeek's, leave it to the chat
 * template. */
static int32_t find_bos(const task_settings *settings) {
    const char *from_template = settings->chat ? ls_chat_bos_token(settings->chat) : NULL;
    const char *text = from_template ? from_template : "";
    ls_tokens tokens = {0};
    bool ok = ls_tokenizer_encode(settings->tokenizer, text, strlen(text), &tokens, &(ls_error){0});
    int32_t bos = ok && tokens.count > 0 ? tokens.ids[0] : NO_BOS;
    free(tokens.ids);
    return bos;
}

/* Fills `set->tokens` with the text's tokens, and decides whether every window gets a BOS. */
static bool tokenize_text(const task_settings *settings, eval_set *set, ls_error *error) {
    ls_tokens *tokens = &set->tokens;
    ls_span text = settings->text;
    if (!ls_tokenizer_encode(settings->tokenizer, text.text, text.bytes, tokens, error))
        return ls_fail(error, "%s: %s", settings->given->text, error->message);
    int32_t bos = settings->given->no_repeat_bos ? NO_BOS : find_bos(settings);
    set->repeats_bos = bos != NO_BOS;
    if (set->repeats_bos && (tokens->count == 0 || tokens->ids[0] != bos)) {
        ls_tokens_push(tokens, bos); /* only to make room */
        memmove(tokens->ids + 1, tokens->ids, (tokens->count - 1) * sizeof bos);
        tokens->ids[0] = bos;
    }
    return true;
}

/* Tokenizes the text, and adds a prompt to the set for each window. A window scores (takes the
 * logprobs of) only the tokens that no earlier one covered, and never its own first token. */
static bool build_windows(const task_settings *settings, eval_set *set, ls_error *error) {
    const char *path = settings->given->text;
    int window = window_tokens(settings), stride = stride_tokens(settings);
    if (window > settings->max_context)
        return ls_fail(error, "--context %d is more than the %d tokens that fit", window,
                       settings->max_context);
    if (window < 2)
        return ls_fail(error, "--context must be at least 2");
    if (stride > window)
        return ls_fail(
            error, "--stride %d is more than the window of %d tokens; lower it, or raise --context",
            stride, window);
    if (!tokenize_text(settings, set, error))
        return false;
    size_t count = set->tokens.count;
    if (count < 2)
        return ls_fail(error, "%s has nothing to score: perplexity needs 2 tokens, and it has %zu",
                       path, count);
    size_t previous_end = 0;
    for (size_t start = 0; previous_end < count && start + 1 < count; start += stride) {
        size_t end = LS_MIN(start + window, count);
        size_t first_scored = LS_MAX(previous_end, start + 1);
        add_item(set, (eval_item){.first_token = start,
                                  .prompt_tokens = end - start,
                                  .scored_tokens = end - first_scored});
        previous_end = end;
    }
    return true;
}

/* The bytes of text that the scored tokens stand for, special tokens included. */
static size_t scored_bytes(const eval_set *set) {
    size_t bytes = 0;
    for (const eval_item *item = set->items; item < set->items + set->item_count; item++) {
        size_t first_scored = item->first_token + item->prompt_tokens - item->scored_tokens;
        size_t item_bytes = 0;
        free(ls_tokenizer_bytes(set->tokenizer, set->tokens.ids + first_scored, item->scored_tokens,
                                false, &item_bytes));
        bytes += item_bytes;
    }
    return bytes;
}

/* Adds the perplexity metrics to the result row. With a `baseline` model's results, it also adds
 * the change in log-perplexity, paired token by token; above 0 is worse. */
static void grade_windows(const task_settings *settings, eval_set *set, const eval_set *baseline,
                          json_t *row) {
    mean_estimate logprob = mean_of_series(set->logprobs, NULL, set->scored_tokens);
    mean_estimate change = {NAN, NAN};
    if (baseline)
        change = mean_of_series(baseline->logprobs, set->logprobs, set->scored_tokens);
    double bits = -logprob.value * (double)set->scored_tokens / M_LN2;
    set_string(row, "text", settings->given->text);
    set_integer(row, "text_bytes", (int64_t)settings->text.bytes);
    set_integer(row, "stride", stride_tokens(settings));
    set_flag(row, "repeat_bos", set->repeats_bos);
    set_integer(row, "tokens", (int64_t)set->scored_tokens);
    set_number(row, "perplexity", exp(-logprob.value));
    set_number(row, "bits_per_byte", bits / (double)scored_bytes(set));
    set_number(row, "log_perplexity", -logprob.value);
    set_number(row, "log_perplexity_margin", logprob.margin);
    set_number(row, "log_perplexity_change", change.value);
    set_number(row, "log_perplexity_change_margin", change.margin);
}

const task_functions perplexity_task = {.build = build_windows, .grade = grade_windows};
