#include "launch/api/request.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/process.h"
#include "engine/config/config.h"
#include "launch/api/prompts.h"

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 16 << 10, MAX_STOP_TOKENS = 1024 };

static const char shared_fields[] =
    " max_tokens max_completion_tokens temperature top_k top_p min_p repetition_penalty"
    " frequency_penalty presence_penalty logit_bias seed stop stop_token_ids ignore_eos logprobs"
    " top_logprobs prompt_logprobs n beam_width length_penalty cache_salt detokenize"
    " add_special_tokens return_token_ids return_tokens_as_token_ids stream stream_options"
    /* These have no bearing on the result. */
    " id model user metadata service_tier safety_identifier prompt_cache_key ";
static const char completion_fields[] = " prompt echo ";
static const char chat_fields[] =
    " messages tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_effort"
    " add_generation_prompt continue_final_message ";

/* Other fields are refused, unless they have the one value that changes nothing. */
static const struct {
    const char *name, *value;
} neutral_fields[] = {
    {"best_of", "1"},
    {"echo", "false"},
    {"include_stop_str_in_output", "false"},
    {"min_tokens", "0"},
    {"modalities", "[\"text\"]"},
    {"priority", "0"},
    {"response_format", "{\"type\": \"text\"}"},
    {"return_token_strs", "false"},
    {"skip_special_tokens", "true"},
    {"spaces_between_special_tokens", "true"},
    {"store", "false"},
    {"suffix", "\"\""},
    {"use_beam_search", "false"},
};

static bool is_among(const char *names, const char *name) {
    char word[64];
    return snprintf(word, sizeof word, " %s ", name) < (int)sizeof word && !strchr(name, ' ') &&
           strstr(names, word);
}

static void refuse_unless_neutral(ls_fields *fields, const char *name, const json_t *value,
                                  bool is_chat) {
    for (int i = 0; i < LS_COUNT(neutral_fields); i++) {
        if (strcmp(name, neutral_fields[i].name) != 0)
            continue;
        json_t *neutral = json_loads(neutral_fields[i].value, JSON_DECODE_ANY, NULL);
        if (!json_equal(value, neutral))
            ls_fields_reject(fields, name, value, neutral_fields[i].value);
        json_decref(neutral);
        return;
    }
    if (is_among(is_chat ? completion_fields : chat_fields, name))
        ls_fields_fail(fields, "the field \"%s\" is not for a %s", name,
                       is_chat ? "chat" : "completion");
    ls_fields_fail(fields, "the field \"%.100s\" is not supported", name);
}

static void refuse_unknown(ls_fields *fields, bool is_chat) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (fields->object, name, value)
        if (!fields->failed && !json_is_null(value) && !is_among(shared_fields, name) &&
            !is_among(is_chat ? chat_fields : completion_fields, name))
            refuse_unless_neutral(fields, name, value, is_chat);
}

static void read_biases(ls_fields *fields, parsed_request *parsed) {
    ls_fields biases = {ls_field(fields, "logit_bias"), fields->error, fields->failed};
    if (biases.object && !json_is_object(biases.object))
        ls_fields_reject(&biases, "logit_bias", biases.object,
                         "an object of token ids and numbers");
    parsed->biases = ls_alloc(json_object_size(biases.object), sizeof(ls_bias));
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (biases.object, key, value) {
        /* Ids have one spelling, so that distinct keys are distinct tokens. */
        char spelling[16];
        int32_t token = (int32_t)strtol(key, NULL, 10);
        snprintf(spelling, sizeof spelling, "%d", token);
        if (strcmp(key, spelling) != 0)
            ls_fields_fail(&biases, "logit_bias has the key \"%s\", which is no token id", key);
        if (!json_is_number(value) || fabs(json_number_value(value)) > 100)
            ls_fields_reject(&biases, "a logit_bias", value, "a number from -100 to 100");
        if (!biases.failed)
            parsed->biases[parsed->settings.bias_count++] =
                (ls_bias){token, (float)json_number_value(value)};
    }
    parsed->settings.biases = parsed->biases;
    fields->failed = biases.failed;
}

static void read_stops(ls_fields *fields, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    json_t *stops = ls_field(fields, "stop");
    size_t count = json_is_array(stops) ? json_array_size(stops) : stops != NULL, bytes = 0;
    if (count > MAX_STOPS)
        ls_fields_fail(fields, "stop has %zu strings; the limit is %d", count, MAX_STOPS);
    parsed->stops = ls_alloc(count, sizeof(char *));
    request->stops = (const char *const *)parsed->stops;
    for (size_t i = 0; i < count && !fields->failed; i++) {
        json_t *stop = json_is_array(stops) ? json_array_get(stops, i) : stops;
        const char *text = json_string_value(stop);
        bytes += json_string_length(stop);
        if (!text || !*text || strlen(text) != json_string_length(stop))
            ls_fields_reject(fields, "stop", stop, "text that is not empty and has no NUL");
        else if (bytes > MAX_STOP_BYTES)
            ls_fields_fail(fields, "stop has more than %d bytes of text", MAX_STOP_BYTES);
        else
            parsed->stops[request->stop_count++] = ls_format("%s", text);
    }
    request->stop_tokens = parsed->stop_tokens =
        ls_field_tokens(fields, "stop_token_ids", &request->stop_token_count);
    if (request->stop_token_count > MAX_STOP_TOKENS)
        ls_fields_fail(fields, "stop_token_ids has more than %d ids", MAX_STOP_TOKENS);
}

static uint64_t read_seed(ls_fields *fields) {
    json_t *seed = ls_field(fields, "seed");
    if (seed && !json_is_integer(seed))
        ls_fields_reject(fields, "seed", seed, "a whole number");
    uint64_t value = (uint64_t)json_integer_value(seed);
    if (!seed && !fields->failed)
        fields->failed = !ls_random_bytes(&value, sizeof value, fields->error);
    return value;
}

/* OpenAI's completions give a number of candidates where its chats give a flag. -1 is no. */
static int read_wish(ls_fields *fields, const char *key) {
    return json_is_boolean(ls_field(fields, key))
               ? ls_field_flag(fields, key, false) - 1
               : ls_field_int(fields, key, -1, 0, LS_MAX_TOP_LOGPROBS);
}

static void read_logprobs(ls_fields *fields, bool served, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    int of_output = read_wish(fields, "logprobs"), of_prompt = read_wish(fields, "prompt_logprobs");
    request->logprobs = of_output >= 0;
    parsed->lists_prompt_logprobs = of_prompt >= 0;
    request->prompt_logprobs = of_prompt >= 0 || (parsed->echo && request->logprobs);
    request->top_logprobs = ls_field_int(fields, "top_logprobs", 0, 0, LS_MAX_TOP_LOGPROBS);
    if (request->top_logprobs > 0 && !request->logprobs)
        ls_fields_fail(fields, "top_logprobs needs logprobs to be set");
    /* An answer line has candidates only for top_logprobs. */
    parsed->output_candidates = LS_MAX(request->top_logprobs, served ? of_output : 0);
    parsed->prompt_candidates = served ? LS_MAX(of_prompt, 0) : 0;
    request->top_logprobs = LS_MAX(parsed->output_candidates, parsed->prompt_candidates);
}

static void read_delivery(ls_fields *fields, parsed_request *parsed) {
    parsed->wants_token_ids = ls_field_flag(fields, "return_token_ids", false);
    parsed->names_tokens_by_id = ls_field_flag(fields, "return_tokens_as_token_ids", false);
    parsed->streams = ls_field_flag(fields, "stream", false);
    ls_fields stream = {ls_field(fields, "stream_options"), fields->error, fields->failed};
    if (stream.object && !json_is_object(stream.object))
        ls_fields_reject(&stream, "stream_options", stream.object, "an object");
    parsed->streams_usage = ls_field_flag(&stream, "include_usage", false);
    parsed->repeats_usage = ls_field_flag(&stream, "continuous_usage_stats", false);
    fields->failed = stream.failed;
}

static void read_tenant(ls_fields *fields, parsed_request *parsed) {
    const char *salt = ls_field_text(fields, "cache_salt", NULL);
    if (salt && strlen(salt) != json_string_length(ls_field(fields, "cache_salt")))
        ls_fields_fail(fields, "cache_salt must have no NUL");
    parsed->settings.tenant = parsed->tenant = salt ? ls_format("%s", salt) : NULL;
}

static void read_choices(ls_fields *fields, ls_request *request) {
    request->choices = ls_field_int(fields, "n", 1, 1, INT_MAX);
    request->beam_width = ls_field_int(fields, "beam_width", 0, 1, INT_MAX);
    request->length_penalty = (float)ls_field_number(fields, "length_penalty", 1, -10, 10);
    if (request->beam_width == 0)
        return;
    const ls_sampler plain = {.top_p = 1, .repetition_penalty = 1};
    ls_sampler asked = request->sampler = plain;
    ls_read_sampler(fields, &asked);
    if ((asked.temperature != 0 && asked.temperature != 1) || asked.top_k != 0 ||
        asked.top_p != 1 || asked.min_p != 0 || asked.repetition_penalty != 1 ||
        asked.frequency_penalty != 0 || asked.presence_penalty != 0)
        ls_fields_fail(fields,
                       "beam_width goes with no temperature, top_k, top_p, min_p or penalty");
    if (request->choices > request->beam_width)
        ls_fields_fail(fields, "n %d is more than beam_width %d", request->choices,
                       request->beam_width);
}

/* All but the prompt. max_tokens is left -1 if the body does not set it. */
static void read_settings(ls_fields *fields, bool served, parsed_request *parsed) {
    ls_request *request = &parsed->settings;
    refuse_unknown(fields, parsed->is_chat);
    request->max_tokens = ls_field_int(fields, "max_tokens", -1, 0, INT_MAX);
    request->max_tokens =
        ls_field_int(fields, "max_completion_tokens", request->max_tokens, 0, INT_MAX);
    ls_read_sampler(fields, &request->sampler);
    request->seed = read_seed(fields);
    request->ignore_eos = ls_field_flag(fields, "ignore_eos", false);
    parsed->echo = ls_field_flag(fields, "echo", false);
    parsed->wants_text = ls_field_flag(fields, "detokenize", parsed->wants_text);
    read_logprobs(fields, served, parsed);
    if (served)
        read_delivery(fields, parsed);
    read_tenant(fields, parsed);
    read_choices(fields, request);
    read_biases(fields, parsed);
    read_stops(fields, parsed);
}

json_t *parse_body(ls_span text, ls_error *error) {
    json_error_t problem;
    json_t *body =
        json_loadb(text.text, text.bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (json_is_object(body))
        return body;
    if (!body && json_error_code(&problem) == json_error_numeric_overflow)
        ls_error_set(error, "%s; whole numbers must be below 2^63", problem.text);
    else
        ls_error_set(error, "not a JSON object: %s", body ? "it is a list" : problem.text);
    json_decref(body);
    return NULL;
}

static int default_max_tokens(const request_reader *reader, request_purpose purpose,
                              size_t prompt_tokens) {
    /* The server's are OpenAI's, unless the checkpoint has its own. */
    int64_t tokens = purpose == FOR_LINE          ? 256
                     : reader->max_new_tokens > 0 ? reader->max_new_tokens
                     : purpose == FOR_COMPLETION  ? 16
                                                  : INT_MAX;
    if (reader->max_output_tokens > 0)
        tokens = LS_MIN(tokens, reader->max_output_tokens);
    return (int)LS_MAX(1, LS_MIN(tokens, reader->max_context - (int64_t)prompt_tokens));
}

bool read_request(request_reader *reader, json_t *body, request_purpose purpose,
                  parsed_request *parsed, ls_error *error) {
    ls_fields fields = {body, error, false};
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (reader->defaults, name, value)
        if (!ls_field(&fields, name))
            json_object_set(body, name, value);

    bool served = purpose == FOR_COMPLETION || purpose == FOR_CHAT;
    bool is_chat = served ? purpose == FOR_CHAT : ls_field(&fields, "messages") != NULL;
    *parsed = (parsed_request){.settings.sampler = reader->sampler,
                               .is_chat = is_chat,
                               .wants_text = is_chat || (served && reader->tokenizer) ||
                                             json_is_string(ls_field(&fields, "prompt"))};
    ls_request *request = &parsed->settings;
    read_settings(&fields, served, parsed);
    if (fields.failed || !read_prompts(reader, &fields, purpose, parsed))
        return false;
    for (parsed_prompt *prompt = parsed->prompts; prompt < parsed->prompts + parsed->prompt_count;
         prompt++)
        prompt->max_tokens = request->max_tokens >= 0
                                 ? request->max_tokens
                                 : default_max_tokens(reader, purpose, prompt->tokens.count);
    if (!parsed->wants_text && request->stop_count == 0)
        return true;
    request->tokenizer = need_tokenizer(reader, error);
    return request->tokenizer;
}

void free_request(parsed_request *parsed) {
    for (int i = 0; i < parsed->prompt_count; i++) {
        free(parsed->prompts[i].tokens.ids);
        free(parsed->prompts[i].echo.text);
    }
    for (int i = 0; i < parsed->settings.stop_count; i++)
        free(parsed->stops[i]);
    free(parsed->prompts);
    free(parsed->stop_tokens);
    free(parsed->biases);
    free((void *)parsed->stops);
    free(parsed->tenant);
}

ls_request request_of(const parsed_request *parsed, int prompt,
                      void (*on_event)(void *context, const ls_event *event), void *context) {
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
        ls_request request = request_of(parsed, prompt, NULL, NULL);
        if (!ls_engine_check(engine, &request, error))
            return parsed->prompt_count > 1 &&
                   ls_fail(error, "prompt[%d]: %s", prompt, error->message);
    }
    return true;
}

int sequences_of(const json_t *body, const json_t *defaults) {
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
