/* Validates a request before it is queued, and refuses one that could never run. The engine's
 * `plan` has the sizes of this run, and `striped_plan` those that --kv-layout stripe would give;
 * that has no pages unless it would hold more. A setting of 0 was not given. */
#include "base/overflow.h"
#include "engine/runtime/constraints.h"
#include "engine/runtime/engine.h"
#include "engine/schedule/beams.h"

enum {
    MAX_CHOICES = 128,
    MAX_BAD_WORD_TOKENS = 16384, /* in all; each mask looks at every bad word */
};

static bool check_token(const ls_engine *engine, const char *field, int32_t token,
                        ls_error *error) {
    int vocabulary = engine->config.vocabulary;
    return (token >= 0 && token < vocabulary) ||
           ls_fail(error, "%s has the token id %d, outside the model's vocabulary of %d", field,
                   token, vocabulary);
}

/* Checks that every token id in the request is in the model's vocabulary. */
static bool check_tokens(const ls_engine *engine, const ls_request *request, ls_error *error) {
    bool ok = request->bias_count <= engine->config.vocabulary ||
              ls_fail(error, "logit_bias has more entries than the vocabulary");
    for (size_t i = 0; ok && i < request->prompt_tokens; i++)
        ok = check_token(engine, "the prompt", request->prompt[i], error);
    for (int i = 0; ok && i < request->bias_count; i++)
        ok = check_token(engine, "logit_bias", request->biases[i].token, error);
    for (int i = 0; ok && i < request->stop_token_count; i++)
        ok = check_token(engine, "stop_token_ids", request->stop_tokens[i], error);
    return ok;
}

static bool check_bad_words(const ls_engine *engine, const ls_request *request, ls_error *error) {
    int64_t total_tokens = 0;
    for (int i = 0; i < request->bad_word_count; i++) {
        const ls_bad_word *word = &request->bad_words[i];
        if (word->token_count < 1 || !word->tokens)
            return ls_fail(error, "entry %d of bad_words has no tokens", i);
        total_tokens += word->token_count;
        if (total_tokens > MAX_BAD_WORD_TOKENS)
            return ls_fail(error, "bad_words has more than %d tokens in all", MAX_BAD_WORD_TOKENS);
        for (int j = 0; j < word->token_count; j++)
            if (!check_token(engine, "bad_words", word->tokens[j], error))
                return false;
    }
    return true;
}

/* Completes an error about a KV cache that is too small with what to do about it: use --kv-layout
 * stripe if that would be enough, or else raise --kv-memory. Returns false. */
static bool append_cache_remedy(const ls_engine *engine, bool striping_suffices, ls_error *error) {
    if (!striping_suffices)
        return ls_fail(error, "%s; raise --kv-memory", error->message);
    return ls_fail(error, "%s; --kv-layout stripe would hold %lld tokens, %lld more",
                   error->message, (long long)engine->summary.striped_tokens,
                   (long long)(engine->summary.striped_tokens - engine->summary.cache_tokens));
}

/* Checks the prompt's length and max_tokens against the user's limits, the model's context and the
 * size of the KV cache. */
static bool check_length(const ls_engine *engine, const ls_request *request, ls_error *error) {
    const ls_settings *settings = &engine->settings;
    if (request->prompt_tokens == 0)
        return ls_fail(error, "the prompt is empty");
    int least_max_tokens = request->prompt_logprobs ? 0 : 1;
    if (request->max_tokens < least_max_tokens)
        return ls_fail(error, "max_tokens must be at least 1, or 0 with prompt_logprobs");
    ls_overflow overflow =
        ls_find_overflow(request->prompt_tokens, request->max_tokens, settings->max_input_tokens,
                         engine->plan.context_tokens);
    if (overflow == LS_INPUT_OVERFLOW)
        return ls_fail(error, "%zu prompt tokens are more than --max-input-tokens %d",
                       request->prompt_tokens, settings->max_input_tokens);
    if (settings->max_output_tokens && request->max_tokens > settings->max_output_tokens)
        return ls_fail(error, "max_tokens %d is more than --max-output-tokens %d",
                       request->max_tokens, settings->max_output_tokens);
    if (overflow == LS_NO_OVERFLOW)
        return true;

    int64_t length = (int64_t)request->prompt_tokens + request->max_tokens;
    int context_limit =
        settings->max_context ? settings->max_context : engine->config.max_positions;
    ls_error_set(error, "%zu prompt tokens and max_tokens %d are more than", request->prompt_tokens,
                 request->max_tokens);
    if (length > context_limit && !settings->max_context && engine->config.limited_by_dual_chunk)
        return ls_fail(error,
                       "%s the model's context of %d tokens; longer sequences need its "
                       "dual_chunk_attention_config, which is not supported",
                       error->message, context_limit);
    if (length > context_limit)
        return ls_fail(error, "%s %s %d tokens", error->message,
                       settings->max_context ? "--max-context," : "the model's context of",
                       context_limit);
    ls_error_set(error, "%s the %d tokens that the KV cache holds", error->message,
                 engine->plan.context_tokens);
    return append_cache_remedy(
        engine, engine->striped_plan.pages > 0 && length <= engine->striped_plan.context_tokens,
        error);
}

/* Returns the most KV cache pages that the request's beam search needs on a rank. */
static int64_t beam_pages(const ls_plan *plan, const ls_request *request) {
    return ls_beam_pages(&plan->limits, (int)request->prompt_tokens, request->max_tokens,
                         request->beam_width);
}

/* Checks a beam search's options, and that all its beams fit in the batch and the KV cache at once.
 * Each step needs top logits for the beams, the stop tokens and the suppressed tokens together. */
static bool check_beams(const ls_engine *engine, const ls_request *request, ls_error *error) {
    const ls_plan *plan = &engine->plan, *striped_plan = &engine->striped_plan;
    int width = request->beam_width;
    int stop_tokens =
        request->stop_token_count + (request->ignore_eos ? 0 : engine->config.eos_count);
    if (width > LS_MAX_BEAMS)
        return ls_fail(error, "beam_width is at most %d", LS_MAX_BEAMS);
    if (width > plan->limits.slots)
        return ls_fail(error,
                       "beam_width %d is more than the batch of %d that --max-batch and "
                       "--max-step-tokens allow",
                       width, plan->limits.slots);
    int suppressed_tokens = engine->config.suppressed_count;
    if (width + stop_tokens + suppressed_tokens >
        LS_MIN(LS_MAX_TOP_LOGITS, engine->config.vocabulary))
        return ls_fail(error, "beam_width and the stop tokens together%s are more than %d",
                       suppressed_tokens ? ", with the checkpoint's suppress_tokens," : "",
                       LS_MIN(LS_MAX_TOP_LOGITS, engine->config.vocabulary));
    if (ls_checkpoint_stop_string_count(engine, request) > 0)
        return ls_fail(error, "beam search takes no stop strings, and this checkpoint's "
                              "generation_config.json has stop_strings");
    if (ls_has_constraints(request))
        return ls_fail(error, "beam search takes no grammar, bad_words or min_tokens");
    if (request->choices > width)
        return ls_fail(error, "n %d is more than beam_width %d", request->choices, width);
    if (request->max_tokens == 0 || request->stop_count > 0 || request->bias_count > 0 ||
        request->top_logprobs > 0)
        return ls_fail(error, "beam search takes no stop strings, logit_bias, top_logprobs or "
                              "max_tokens of 0");
    if (beam_pages(plan, request) <= plan->pages)
        return true;
    ls_error_set(
        error, "%d beams may need a KV cache of %lld tokens, and it holds %lld", width,
        (long long)ls_plan_token_capacity(plan, (int)LS_MIN(beam_pages(plan, request), INT32_MAX)),
        (long long)engine->summary.cache_tokens);
    return append_cache_remedy(
        engine, striped_plan->pages > 0 && beam_pages(striped_plan, request) <= striped_plan->pages,
        error);
}

static bool check_list(const char *name, const void *items, int64_t count, ls_error *error) {
    return count == 0 || (count > 0 && items) ||
           ls_fail(error, "%s is NULL, or its count is negative", name);
}

static bool check_range(const char *name, float value, float lowest, float highest,
                        ls_error *error) {
    return (value >= lowest && value <= highest) ||
           ls_fail(error, "%s is from %g to %g, not %g", name, lowest, highest, value);
}

/* Catches values that the JSON API has refused already, but that a library caller can still pass.
 */
static bool check_fields(const ls_request *request, ls_error *error) {
    const ls_sampler *sampler = &request->sampler;
    bool ok =
        check_list("prompt", request->prompt, (int64_t)request->prompt_tokens, error) &&
        check_list("biases", request->biases, request->bias_count, error) &&
        check_list("stop_tokens", request->stop_tokens, request->stop_token_count, error) &&
        check_list("stops", (const void *)request->stops, request->stop_count, error) &&
        check_list("bad_words", request->bad_words, request->bad_word_count, error) &&
        check_range("temperature", sampler->temperature, 0, 1000, error) &&
        check_range("top_p", sampler->top_p, 0, 1, error) &&
        check_range("min_p", sampler->min_p, 0, 1, error) &&
        (sampler->repetition_penalty == 0 ||
         check_range("repetition_penalty", sampler->repetition_penalty, 0.001F, 1000, error)) &&
        check_range("frequency_penalty", sampler->frequency_penalty, -2, 2, error) &&
        check_range("presence_penalty", sampler->presence_penalty, -2, 2, error) &&
        check_range("length_penalty", request->length_penalty, -10, 10, error);
    for (int i = 0; ok && i < request->bias_count; i++)
        ok = check_range("a bias", request->biases[i].bias, -100, 100, error);
    for (int i = 0; ok && i < request->stop_count; i++)
        ok = request->stops[i] || ls_fail(error, "a stop string is NULL");
    return ok && ((sampler->top_k >= 0 && request->choices >= 0 && request->beam_width >= 0) ||
                  ls_fail(error, "top_k, choices and beam_width cannot be negative"));
}

bool ls_engine_check(const ls_engine *engine, const ls_request *request, ls_error *error) {
    if (!check_fields(request, error))
        return false;
    if (request->stop_count > 0 && !request->tokenizer)
        return ls_fail(error, "stop strings need a tokenizer");
    if (request->choices > MAX_CHOICES)
        return ls_fail(error, "n is at most %d", MAX_CHOICES);
    if (request->top_logprobs < 0 || request->top_logprobs > LS_MAX_TOP_LOGPROBS)
        return ls_fail(error, "top_logprobs is from 0 to %d", LS_MAX_TOP_LOGPROBS);
    if (request->min_tokens < 0 || request->min_tokens > LS_MAX(request->max_tokens, 0))
        return ls_fail(error, "min_tokens is from 0 to max_tokens, which is %d, not %d",
                       request->max_tokens, request->min_tokens);
    return check_length(engine, request, error) && check_tokens(engine, request, error) &&
           check_bad_words(engine, request, error) &&
           (request->beam_width <= 1 || check_beams(engine, request, error));
}
