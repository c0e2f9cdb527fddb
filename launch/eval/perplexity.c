/* Perplexity by the method of transformers' guide: the text is tokenized once, a window slides over
 * it, and each token is scored in the first window that has something before it. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/api/outcome.h"
#include "launch/eval/statistics.h"
#include "launch/eval/tasks.h"
#include "launch/results/results.h"

enum { DEFAULT_WINDOW_TOKENS = 2048 };

static int window_of(const syllabus *from) {
    return from->given->contexts.count > 0 ? *from->given->contexts.values
                                           : LS_MIN(DEFAULT_WINDOW_TOKENS, from->max_context);
}

static int stride_of(const syllabus *from) {
    return from->given->stride ? from->given->stride : window_of(from);
}

static bool adds_bos(const ls_tokenizer *tokenizer, int32_t first_token, ls_error *error) {
    ls_tokens added = {0};
    bool adds = ls_tokenizer_encode(tokenizer, "", 0, &added, error) && added.count > 0 &&
                *added.ids == first_token;
    free(added.ids);
    return adds;
}

static bool set_windows(const syllabus *from, exam *paper, ls_error *error) {
    const char *path = from->given->text;
    int window = window_of(from), stride = stride_of(from);
    if (window > from->max_context)
        return ls_fail(error, "--context %d is more than the %d tokens that fit", window,
                       from->max_context);
    if (window < 2)
        return ls_fail(error, "--context must be at least 2");
    if (stride > window)
        return ls_fail(error, "--stride %d is more than the window of %d tokens", stride, window);
    if (!ls_tokenizer_encode(from->tokenizer, from->text.text, from->text.bytes, &paper->tokens,
                             error))
        return ls_fail(error, "%s: %s", path, error->message);
    size_t count = paper->tokens.count;
    if (count < 2)
        return ls_fail(error, "%s has nothing to score: that takes 2 tokens, and it has %zu", path,
                       count);
    paper->repeats_first_token =
        from->given->repeat_bos && adds_bos(from->tokenizer, *paper->tokens.ids, error);
    for (size_t start = 0, done = 0; done < count && start + 1 < count; start += stride) {
        size_t end = LS_MIN(start + window, count);
        add_question(paper,
                     (question){start, end - start, .scored = end - LS_MAX(done, start + 1)});
        done = end;
    }
    return true;
}

static size_t scored_bytes(const exam *paper) {
    ls_buffer spelling = {0};
    size_t bytes = 0;
    for (const question *each = paper->questions; each < paper->questions + paper->count; each++) {
        for (size_t i = each->count - each->scored; i < each->count; i++) {
            ls_tokenizer_spell(paper->tokenizer, paper->tokens.ids[each->start + i], &spelling);
            bytes += spelling.bytes;
            spelling.bytes = 0;
        }
    }
    free(spelling.text);
    return bytes;
}

static void mark_windows(const syllabus *from, exam *paper, const exam *baseline, json_t *row) {
    mean logprob = mean_of_series(paper->logprobs, NULL, paper->scored);
    mean change = baseline ? mean_of_series(baseline->logprobs, paper->logprobs, paper->scored)
                           : (mean){NAN, NAN};
    double bits = -logprob.value * (double)paper->scored / M_LN2;
    json_object_update_new(row, json_pack("{s:o, s:I, s:i, s:b, s:I}", "text",
                                          string_of(ls_span_of(from->given->text)), "text_bytes",
                                          (json_int_t)from->text.bytes, "stride", stride_of(from),
                                          "repeat_bos", paper->repeats_first_token, "tokens",
                                          (json_int_t)paper->scored));
    put_figure(row, "perplexity", exp(-logprob.value));
    put_figure(row, "bits_per_byte", bits / (double)scored_bytes(paper));
    put_figure(row, "log_perplexity", -logprob.value);
    put_figure(row, "log_perplexity_margin", logprob.margin);
    put_figure(row, "log_perplexity_change", change.value);
    put_figure(row, "log_perplexity_change_margin", change.margin);
}

const task perplexity_task = {set_windows, mark_windows};
