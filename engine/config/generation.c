/* Reads the settings for generation. `fields` is the JSON object that is being read. It keeps the
 * first error, and reading goes on after one; the numbers after a key are its default and its
 * limits. */
#include "engine/config/generation.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/sampler_fields.h"

/* The settings that Lockstep does not implement. A setting changes nothing if it is null, false or
 * empty, or if it is a number from `lowest` to `highest`. */
#define NO_NUMBER 1, 0 /* an empty range */
static const struct {
    const char *name;
    double lowest, highest;
    bool only_when_sampling; /* transformers applies it only with do_sample */
} unsupported_settings[] = {
    {"begin_suppress_tokens", NO_NUMBER, false},
    {"constraints", NO_NUMBER, false},
    {"dola_layers", NO_NUMBER, false},
    {"encoder_no_repeat_ngram_size", 0, 0, false},
    {"encoder_repetition_penalty", 1, 1, false},
    {"epsilon_cutoff", 0, 0, true},
    {"eta_cutoff", 0, 0, true},
    {"exponential_decay_length_penalty", NO_NUMBER, false},
    {"force_words_ids", NO_NUMBER, false},
    {"forced_bos_token_id", NO_NUMBER, false},
    {"forced_eos_token_id", NO_NUMBER, false},
    {"guidance_scale", 1, 1, false},
    {"max_time", NO_NUMBER, false},
    {"min_length", 0, 1, false}, /* it counts the prompt, which has at least one token */
    {"min_new_tokens", 0, 0, false},
    {"no_repeat_ngram_size", 0, 0, false},
    {"num_beams", 0, 1, false},
    {"penalty_alpha", 0, 0, false},
    {"sequence_bias", NO_NUMBER, false},
    {"token_healing", NO_NUMBER, false},
    {"top_h", NO_NUMBER, true},
    {"typical_p", 1, 1, true},
    {"watermarking_config", NO_NUMBER, false},
};

static void refuse_setting(ls_fields *fields, const char *setting) {
    ls_fields_fail(fields, "the setting %s is not supported; remove it to run the model without it",
                   setting);
}

/* Whether a setting's value leaves generation as it is: a number from `lowest` to `highest`, or a
 * value that is absent, null, false or empty. */
static bool changes_nothing(const json_t *value, double lowest, double highest) {
    if (json_is_number(value))
        return json_number_value(value) >= lowest && json_number_value(value) <= highest;
    return !json_is_true(value) && json_array_size(value) == 0 && json_object_size(value) == 0 &&
           json_string_length(value) == 0;
}

static void refuse_unsupported_settings(ls_fields *fields, bool do_sample) {
    for (int i = 0; i < LS_COUNT(unsupported_settings); i++) {
        const char *name = unsupported_settings[i].name;
        bool applies = do_sample || !unsupported_settings[i].only_when_sampling;
        if (applies && !changes_nothing(ls_field(fields, name), unsupported_settings[i].lowest,
                                        unsupported_settings[i].highest))
            refuse_setting(fields, name);
    }
    /* skip_special_tokens is a setting of vLLM's, not of transformers'. */
    if (!ls_field_flag(fields, "skip_special_tokens", true))
        refuse_setting(fields, "skip_special_tokens: false");
}

static bool is_eos_token(const ls_config *config, int32_t token) {
    for (int i = 0; i < config->eos_count; i++)
        if (config->eos_tokens[i] == token)
            return true;
    return false;
}

void ls_config_add_eos_token(ls_config *config, int32_t token) {
    if (is_eos_token(config, token))
        return;
    config->eos_tokens = ls_resize(config->eos_tokens, config->eos_count + 1, sizeof token);
    config->eos_tokens[config->eos_count++] = token;
}

void ls_read_eos_tokens(ls_fields *fields, ls_config *config) {
    int count = 0;
    int32_t *tokens = ls_field_tokens(fields, "eos_token_id", &count);
    for (int i = 0; i < count; i++)
        ls_config_add_eos_token(config, tokens[i]);
    free(tokens);
}

/* Bans a token from being generated. As in transformers, an id outside the vocabulary suppresses
 * nothing. */
static void suppress_token(ls_config *config, int32_t token) {
    if (token >= config->vocabulary)
        return;
    if (!config->is_suppressed)
        config->is_suppressed = ls_alloc(config->vocabulary, sizeof(bool));
    if (config->is_suppressed[token])
        return;
    config->is_suppressed[token] = true;
    config->suppressed_tokens =
        ls_resize(config->suppressed_tokens, config->suppressed_count + 1, sizeof token);
    config->suppressed_tokens[config->suppressed_count++] = token;
}

/* Reads suppress_tokens, and the bad words of one token, which mean the same. transformers does not
 * count an EOS token as a bad word. */
static void read_suppressed_tokens(ls_fields *fields, ls_config *config) {
    int count = 0;
    int32_t *tokens = ls_field_tokens(fields, "suppress_tokens", &count);
    for (int i = 0; i < count; i++)
        suppress_token(config, tokens[i]);
    free(tokens);

    const json_t *words = ls_field(fields, "bad_words_ids");
    if (words && !json_is_array(words))
        ls_fields_reject(fields, "bad_words_ids", words, "a list of lists of token ids");
    for (size_t i = 0; i < json_array_size(words); i++) {
        tokens = ls_read_tokens(fields, "bad_words_ids", json_array_get(words, i), &count);
        if (count > 1)
            refuse_setting(fields, "bad_words_ids with a word of several tokens");
        else if (count == 1 && !is_eos_token(config, tokens[0]))
            suppress_token(config, tokens[0]);
        free(tokens);
    }
    if (config->suppressed_count == config->vocabulary)
        ls_fields_fail(fields, "suppress_tokens and bad_words_ids leave no token to generate");
}

/* Reads stop_strings, which is one string or a list. */
static void read_stop_strings(ls_fields *fields, ls_config *config) {
    const json_t *stops = ls_field(fields, "stop_strings");
    size_t count = json_is_array(stops) ? json_array_size(stops) : stops != NULL;
    config->stop_strings = ls_alloc(count, sizeof(char *));
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(stops) ? json_array_get(stops, i) : stops;
        if (json_string_length(stop) > 0)
            config->stop_strings[config->stop_count++] = ls_format("%s", json_string_value(stop));
        else
            ls_fields_reject(fields, "stop_strings", stop, "strings that are not empty");
    }
}

void ls_read_generation_config(ls_fields *fields, ls_config *config) {
    ls_read_eos_tokens(fields, config);
    ls_read_sampler(fields, &config->sampler);
    config->samples = ls_field_flag(fields, "do_sample", false);
    config->max_new_tokens = ls_field_int(fields, "max_new_tokens", 0, 0, INT32_MAX);
    read_suppressed_tokens(fields, config);
    read_stop_strings(fields, config);
    refuse_unsupported_settings(fields, config->samples);
}
