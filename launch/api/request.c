/* Reads all fields of an OpenAI request except its prompts. `fields` is the JSON body. It keeps the
 * first error, so the read_ functions need not return one, and an absent field gives the fallback
 * that follows its name in an ls_field_ call. `parsed->settings` is the request for the engine, and
 * points to memory that `parsed` owns. */
#include "launch/api/request.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/process.h"
#include "base/sampler_fields.h"
#include "launch/api/fields/bad_words.h"
#include "launch/api/fields/grammars.h"
#include "launch/api/fields/prompts.h"
#include "launch/api/fields/supported.h"

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 16 << 10, MAX_STOP_TOKENS = 1024 };
enum { MAX_CACHE_SALT_BYTES = 4096 }; /* the engine hashes it again for each prompt */

/* Defaults of max_tokens. */
enum { GENERATE_MAX_TOKENS = 256, OPENAI_COMPLETION_MAX_TOKENS = 16 };

static void read_logit_bias(ls_fields *fields, parsed_request *parsed) {
    ls_fields biases = {ls_field(fields, "logit_bias"), fields->error, fields->failed};
    if (biases.object && !json_is_object(biases.object))
        ls_fields_reject(&biases, "logit_bias", biases.object,
                         "an object of token ids and numbers");
    parsed->biases = ls_alloc(json_object_size(biases.object), sizeof(ls_bias));
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (biases.object, key, value) {
        /* Only an id's canonical spelling is accepted ("7", not "07"), so that distinct keys are
         * distinct tokens. */
        char canonical[16];
        int32_t token = (int32_t)strtol(key, NULL, 10);
        snprintf(canonical, sizeof canonical, "%d", token);
        if (strcmp(key, canonical) != 0)
            ls_fields_fail(&biases, "logit_bias has the key \"%s\", which is not a token id", key);
        if (!json_is_number(value) || fabs(json_number_value(value)) > 100)
            ls_fields_reject(&biases, "a logit_bias", value, "a number from -100 to 100");
        if (!biases.failed)
            parsed->biases[parsed->settings.bias_count++] =
                (ls_bias){token, (float)json_number_value(value)};
    }
    parsed->settings.biases = parsed->biases;
    fields->failed = biases.failed;
}

/* Reads `stop`, which is a string or a list of strings, and `stop_token_ids`. */
static void read_stops(ls_fields *fields, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    json_t *stops = ls_field(fields, "stop");
    size_t count = json_array_size(stops), bytes = 0;
    if (stops && !json_is_array(stops)) /* a single string */
        count = 1;
    if (count > MAX_STOPS)
        ls_fields_fail(fields, "stop has %zu strings; the limit is %d", count, MAX_STOPS);
    parsed->stops = ls_alloc(count, sizeof(char *));
    request->stops = (const char *const *)parsed->stops;
    for (size_t i = 0; i < count && !fields->failed; i++) {
        json_t *stop = json_is_array(stops) ? json_array_get(stops, i) : stops;
        const char *text = json_string_value(stop);
        bytes += json_string_length(stop);
        if (!text || !*text || strlen(text) != json_string_length(stop))
            ls_fields_reject(fields, "stop", stop, "a non-empty string without NUL");
        else if (bytes > MAX_STOP_BYTES)
            ls_fields_fail(fields, "stop has more than %d bytes of text", MAX_STOP_BYTES);
        else
            parsed->stops[request->stop_count++] = ls_format("%s", text);
    }
    parsed->stop_tokens = ls_field_tokens(fields, "stop_token_ids", &request->stop_token_count);
    request->stop_tokens = parsed->stop_tokens;
    if (request->stop_token_count > MAX_STOP_TOKENS)
        ls_fields_fail(fields, "stop_token_ids has more than %d ids", MAX_STOP_TOKENS);
}

/* Returns the request's seed, or a random one if it has none. */
static uint64_t read_seed(ls_fields *fields) {
    json_t *seed = ls_field(fields, "seed");
    if (seed && !json_is_integer(seed))
        ls_fields_reject(fields, "seed", seed, "a whole number");
    uint64_t value = (uint64_t)json_integer_value(seed);
    if (!seed && !fields->failed)
        fields->failed = !ls_random_bytes(&value, sizeof value, fields->error);
    return value;
}

/* Reads `logprobs` or `prompt_logprobs`, which is a number of top logprobs in OpenAI's completions
 * and a flag in its chats. Returns that number, 0 for true, and -1 for false or a missing field. */
static int read_logprobs_count(ls_fields *fields, const char *key) {
    if (json_is_boolean(ls_field(fields, key)))
        return ls_field_flag(fields, key, false) ? 0 : -1;
    return ls_field_int(fields, key, -1, 0, LS_MAX_TOP_LOGPROBS);
}

/* Reads `logprobs`, `prompt_logprobs` and `top_logprobs`: which logprobs the engine must compute,
 * and how many top logprobs the response lists. */
static void read_logprobs(ls_fields *fields, bool is_http, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    int output_top_count = read_logprobs_count(fields, "logprobs");
    int prompt_top_count = read_logprobs_count(fields, "prompt_logprobs");
    request->logprobs = output_top_count >= 0;
    parsed->wants_prompt_logprobs_field = prompt_top_count >= 0;
    request->prompt_logprobs = prompt_top_count >= 0 || (parsed->echo && request->logprobs);
    request->top_logprobs = ls_field_int(fields, "top_logprobs", 0, 0, LS_MAX_TOP_LOGPROBS);
    if (request->top_logprobs > 0 && !request->logprobs)
        ls_fields_fail(fields, "top_logprobs needs logprobs to be set");
    /* Over HTTP, a number in `logprobs` or `prompt_logprobs` asks for top logprobs. In `generate`,
     * only `top_logprobs` does. The engine computes enough for both the prompt and the output. */
    parsed->output_top_logprobs = LS_MAX(request->top_logprobs, is_http ? output_top_count : 0);
    parsed->prompt_top_logprobs = is_http ? LS_MAX(prompt_top_count, 0) : 0;
    request->top_logprobs = LS_MAX(parsed->output_top_logprobs, parsed->prompt_top_logprobs);
}

/* Reads the fields that only shape an HTTP response. */
static void read_response_options(ls_fields *fields, parsed_request *parsed) {
    parsed->wants_token_ids = ls_field_flag(fields, "return_token_ids", false);
    parsed->tokens_as_ids = ls_field_flag(fields, "return_tokens_as_token_ids", false);
    parsed->streams = ls_field_flag(fields, "stream", false);
    ls_fields stream = {ls_field(fields, "stream_options"), fields->error, fields->failed};
    if (stream.object && !json_is_object(stream.object))
        ls_fields_reject(&stream, "stream_options", stream.object, "an object");
    parsed->include_usage = ls_field_flag(&stream, "include_usage", false);
    parsed->continuous_usage = ls_field_flag(&stream, "continuous_usage_stats", false);
    fields->failed = stream.failed;
}

/* Reads `cache_salt` as the request's tenant. Only requests of one tenant share cached prefixes. */
static void read_cache_salt(ls_fields *fields, parsed_request *parsed) {
    const char *salt = ls_field_text(fields, "cache_salt", NULL);
    if (salt && strlen(salt) != json_string_length(ls_field(fields, "cache_salt")))
        ls_fields_fail(fields, "cache_salt must not contain NUL");
    if (salt && strlen(salt) > MAX_CACHE_SALT_BYTES)
        ls_fields_fail(fields, "cache_salt has more than %d bytes", MAX_CACHE_SALT_BYTES);
    parsed->tenant = salt ? ls_format("%s", salt) : NULL;
    parsed->settings.tenant = parsed->tenant;
}

/* Reads `n` and the fields of beam search. A beam search ignores the checkpoint's default sampling
 * parameters, and is refused if the request sets any of its own. */
static void read_n_and_beam_search(ls_fields *fields, ls_request *request) {
    request->choices = ls_field_int(fields, "n", 1, 1, INT_MAX);
    request->beam_width = ls_field_int(fields, "beam_width", 0, 1, INT_MAX);
    request->length_penalty = (float)ls_field_number(fields, "length_penalty", 1, -10, 10);
    if (request->beam_width == 0)
        return;
    const ls_sampler no_sampling = {.top_p = 1, .repetition_penalty = 1};
    request->sampler = no_sampling;
    ls_sampler requested = no_sampling;
    ls_read_sampler(fields, &requested);
    if ((requested.temperature != 0 && requested.temperature != 1) || requested.top_k != 0 ||
        requested.top_p != 1 || requested.min_p != 0 || requested.repetition_penalty != 1 ||
        requested.frequency_penalty != 0 || requested.presence_penalty != 0)
        ls_fields_fail(
            fields,
            "beam_width cannot be combined with temperature, top_k, top_p, min_p or penalties");
    if (request->choices > request->beam_width)
        ls_fields_fail(fields, "n %d is more than beam_width %d", request->choices,
                       request->beam_width);
}

/* Reads every field but the prompts. It leaves max_tokens at -1 if the body does not set it. */
static void read_settings(ls_fields *fields, bool is_http, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    refuse_unsupported_fields(fields, parsed->is_chat);
    request->max_tokens = ls_field_int(fields, "max_tokens", -1, 0, INT_MAX);
    request->max_tokens =
        ls_field_int(fields, "max_completion_tokens", request->max_tokens, 0, INT_MAX);
    ls_read_sampler(fields, &request->sampler);
    request->seed = read_seed(fields);
    request->ignore_eos = ls_field_flag(fields, "ignore_eos", false);
    request->min_tokens = ls_field_int(fields, "min_tokens", 0, 0, INT_MAX);
    request->priority = ls_field_int(fields, "priority", 0, INT_MIN, INT_MAX);
    request->keeps_special_tokens = !ls_field_flag(fields, "skip_special_tokens", true);
    request->keeps_stop_string = ls_field_flag(fields, "include_stop_str_in_output", false);
    parsed->echo = ls_field_flag(fields, "echo", false);
    parsed->wants_text = ls_field_flag(fields, "detokenize", parsed->wants_text);
    read_logprobs(fields, is_http, parsed);
    if (is_http)
        read_response_options(fields, parsed);
    read_cache_salt(fields, parsed);
    read_n_and_beam_search(fields, request);
    read_logit_bias(fields, parsed);
    read_stops(fields, parsed);
    read_content_constraint(fields, &parsed->constraint);
}

/* Returns max_tokens for a request that does not set it, clamped to the limit on output tokens and
 * to the context that the prompt leaves. */
static int default_max_tokens(const request_reader *reader, request_purpose purpose,
                              size_t prompt_tokens) {
    int64_t tokens = INT_MAX; /* as in OpenAI's API, a chat may fill the context */
    if (purpose == FOR_GENERATE)
        tokens = GENERATE_MAX_TOKENS;
    else if (reader->max_new_tokens > 0)
        tokens = reader->max_new_tokens;
    else if (purpose == FOR_COMPLETION)
        tokens = OPENAI_COMPLETION_MAX_TOKENS;
    if (reader->max_output_tokens > 0)
        tokens = LS_MIN(tokens, reader->max_output_tokens);
    return (int)LS_MAX(1, LS_MIN(tokens, reader->max_context - (int64_t)prompt_tokens));
}

bool read_request_fields(request_reader *reader, json_t *body, request_purpose purpose,
                         parsed_request *parsed, ls_error *error) {
    ls_fields fields = {body, error, false};
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (reader->defaults, name, value)
        if (!ls_field(&fields, name))
            json_object_set(body, name, value);

    bool is_http = purpose == FOR_COMPLETION || purpose == FOR_CHAT;
    bool is_chat = is_http ? purpose == FOR_CHAT : ls_field(&fields, "messages") != NULL;
    /* Unless `detokenize` says otherwise, `generate` answers token ids with token ids alone, and
     * the server gives text whenever the model has a tokenizer. */
    bool wants_text =
        is_chat || (is_http && reader->tokenizer) || json_is_string(ls_field(&fields, "prompt"));
    *parsed = (parsed_request){.settings.sampler = reader->sampler,
                               .is_chat = is_chat,
                               .wants_text = wants_text,
                               .reports_drafts = reader->reports_drafts};
    ls_request *request = &parsed->settings;
    read_settings(&fields, is_http, parsed);
    if (request->priority < 0 && reader->refuses_negative_priority)
        ls_fields_fail(&fields, "priority must not be negative, unless the server has "
                                "--scheduling-policy priority");
    if (fields.failed || !read_bad_words(reader, &fields, parsed) ||
        !read_prompts(reader, &fields, purpose, parsed))
        return false;
    for (int i = 0; i < parsed->prompt_count; i++) {
        parsed_prompt *prompt = &parsed->prompts[i];
        prompt->max_tokens = request->max_tokens;
        if (prompt->max_tokens < 0)
            prompt->max_tokens = default_max_tokens(reader, purpose, prompt->tokens.count);
    }
    /* The engine needs a tokenizer only to produce text or to match stop strings. */
    if (!parsed->wants_text && request->stop_count == 0)
        return true;
    request->tokenizer = get_tokenizer(reader, error);
    return request->tokenizer;
}

bool read_request(request_reader *reader, json_t *body, request_purpose purpose,
                  parsed_request *parsed, ls_error *error) {
    return read_request_fields(reader, body, purpose, parsed, error) &&
           (purpose == FOR_TOKENIZE || find_grammar(reader, parsed) ||
            compile_grammar(reader, parsed, error));
}

void free_request(parsed_request *parsed) {
    for (int i = 0; i < parsed->prompt_count; i++) {
        free(parsed->prompts[i].tokens.ids);
        free(parsed->prompts[i].echo.text);
    }
    for (int i = 0; i < parsed->settings.stop_count; i++)
        free(parsed->stops[i]);
    for (int i = 0; i < parsed->settings.bad_word_count; i++)
        free((void *)parsed->bad_words[i].tokens);
    free(parsed->bad_words);
    clear_constraint(&parsed->constraint);
    stop_using_grammar(parsed->grammar);
    free(parsed->prompts);
    free(parsed->stop_tokens);
    free(parsed->biases);
    free((void *)parsed->stops);
    free(parsed->tenant);
    ls_reply_format_free(&parsed->reply_format);
}

ls_request make_engine_request(const parsed_request *parsed, int prompt,
                               void (*on_event)(void *context, const ls_event *event),
                               void *context) {
    ls_request request = parsed->settings;
    request.prompt = parsed->prompts[prompt].tokens.ids;
    request.prompt_tokens = parsed->prompts[prompt].tokens.count;
    request.max_tokens = parsed->prompts[prompt].max_tokens;
    request.on_event = on_event;
    request.context = context;
    return request;
}

bool check_request(const ls_engine *engine, const parsed_request *parsed, ls_error *error) {
    for (int prompt = 0; prompt < parsed->prompt_count; prompt++) {
        ls_request request = make_engine_request(parsed, prompt, NULL, NULL);
        if (ls_engine_check(engine, &request, error))
            continue;
        if (parsed->prompt_count > 1)
            ls_error_set(error, "prompt[%d]: %s", prompt, error->message);
        return false;
    }
    return true;
}

int max_sequences_of(const json_t *body, const json_t *defaults) {
    static const char *const keys[] = {"n", "beam_width"};
    double sequences = 1;
    for (int i = 0; i < LS_COUNT(keys); i++) {
        sequences = fmax(sequences, json_number_value(json_object_get(body, keys[i])));
        sequences = fmax(sequences, json_number_value(json_object_get(defaults, keys[i])));
    }
    return (int)fmin(sequences, SHRT_MAX);
}

bool check_defaults(json_t *defaults, ls_error *error) {
    parsed_request parsed = {0};
    ls_fields fields = {defaults, error, false};
    read_settings(&fields, false, &parsed);
    free_request(&parsed);
    return !fields.failed;
}

json_t *prompt_body(const char *prompt, bool as_chat, ls_error *error) {
    json_t *body =
        as_chat ? json_pack("{s:[{s:s, s:s}]}", "messages", "role", "user", "content", prompt)
                : json_pack("{s:s}", "prompt", prompt);
    if (!body)
        ls_error_set(error, "--prompt is not UTF-8 text");
    return body;
}
