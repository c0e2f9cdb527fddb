#include "engine/config/rope.h"

#include <math.h>

typedef struct {
    ls_fields fields; /* the scaling's own object */
    double base;
    double max_positions, original_positions;
} scaling;

static double required(scaling *how, const char *key) {
    if (!ls_field(&how->fields, key))
        ls_fields_fail(&how->fields, "the RoPE scaling has no %s", key);
    return ls_field_number(&how->fields, key, 1, 1e-6, 1e9);
}

/* Slows a frequency by `factor` where `share` is 1 or more, and keeps it where it is 0 or less. */
static void stretch(float *frequency, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    *frequency = (float)(*frequency * (share / factor + 1 - share));
}

static double scale_linear(scaling *how, ls_rope *rope) {
    double factor = required(how, "factor");
    for (int i = 0; i < rope->pairs; i++)
        stretch(&rope->frequencies[0][i], factor, 1);
    return how->original_positions * factor;
}

static double scale_llama3(scaling *how, ls_rope *rope) {
    double factor = required(how, "factor");
    double low = required(how, "low_freq_factor"), high = required(how, "high_freq_factor");
    for (int i = 0; i < rope->pairs; i++) {
        double turns = how->original_positions * rope->frequencies[0][i] / (2 * M_PI);
        stretch(&rope->frequencies[0][i], factor, (high - turns) / (high - low));
    }
    return how->max_positions;
}

static double yarn_amplitude(double factor, double strength) {
    return factor <= 1 ? 1 : 1 + 0.1 * strength * log(factor);
}

/* The pair that makes as many turns over the original length as the setting `key` says. */
static double yarn_pair(scaling *how, int pairs, const char *key, double fallback) {
    double turns = ls_field_number(&how->fields, key, 0, 0, 1e9);
    turns = turns > 0 ? turns : fallback;
    return pairs * log(how->original_positions / (turns * 2 * M_PI)) / log(how->base);
}

static double scale_yarn(scaling *how, ls_rope *rope) {
    ls_fields *fields = &how->fields;
    double factor =
        ls_field_number(fields, "factor", how->max_positions / how->original_positions, 1e-6, 1e9);
    double own = ls_field_number(fields, "mscale", 0, 0, 1e3);
    double all = ls_field_number(fields, "mscale_all_dim", 0, 0, 1e3);
    double amplitude = own > 0 && all > 0
                           ? yarn_amplitude(factor, own) / yarn_amplitude(factor, all)
                           : yarn_amplitude(factor, 1);
    rope->amplitude = (float)ls_field_number(fields, "attention_factor", amplitude, 0, 1e3);

    rope->latent_gain = (float)pow(yarn_amplitude(factor, all), 2);

    double first = yarn_pair(how, rope->pairs, "beta_fast", 32);
    double last = yarn_pair(how, rope->pairs, "beta_slow", 1);
    bool whole = ls_field_flag(fields, "truncate", true);
    first = fmax(whole ? floor(first) : first, 0);
    last = fmin(whole ? ceil(last) : last, 2 * rope->pairs - 1);
    for (int i = 0; i < rope->pairs; i++)
        stretch(&rope->frequencies[0][i], factor,
                (i - first) / (last == first ? 1e-3 : last - first));
    return how->original_positions * factor;
}

static void divide_by_list(scaling *how, const char *key, const float *plain, int pairs,
                           float *to) {
    json_t *list = ls_field(&how->fields, key);
    for (int i = 0; i < pairs; i++) {
        double factor = json_number_value(json_array_get(list, i));
        if (json_array_size(list) != (size_t)pairs || factor <= 0)
            ls_fields_fail(&how->fields, "the RoPE scaling's %s must be %d positive numbers", key,
                           pairs);
        to[i] = (float)(plain[i] / factor);
    }
}

static double scale_long(scaling *how, ls_rope *rope) {
    float *first = rope->frequencies[0], *second = rope->frequencies[1];
    divide_by_list(how, "long_factor", first, rope->pairs, second);
    divide_by_list(how, "short_factor", first, rope->pairs, first);
    if (memcmp(first, second, rope->pairs * sizeof *first) != 0)
        rope->short_tokens = (int)fmin(how->original_positions, 1e9);
    double factor = ls_field_number(&how->fields, "factor",
                                    how->max_positions / how->original_positions, 1e-6, 1e9);
    double amplitude = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(how->original_positions));
    rope->amplitude = (float)ls_field_number(&how->fields, "attention_factor", amplitude, 0, 1e3);
    return how->max_positions;
}

/* Only a share of the pairs turn, at the frequencies that they would have among all. */
static double scale_proportional(scaling *how, double share, ls_rope *rope) {
    double factor = ls_field_number(&how->fields, "factor", 1, 1e-6, 1e9);
    for (int i = 0; i < rope->pairs; i++)
        rope->frequencies[0][i] =
            i < (int)(share * rope->pairs) ? (float)(rope->frequencies[0][i] / factor) : 0;
    return how->max_positions;
}

/* A setting that may stand in the scaling's object or beside it. */
static double either(ls_fields *preferred, ls_fields *other, const char *key, double fallback,
                     double lowest) {
    fallback = ls_field_number(other, key, fallback, lowest, 1e15);
    return ls_field_number(preferred, key, fallback, lowest, 1e15);
}

static json_t *find_settings(ls_fields *config, ls_rope_request request) {
    const char *key = "rope_scaling";
    json_t *object = request.local ? NULL : ls_field(config, key);
    if (!object || (json_is_object(object) && json_object_size(object) == 0))
        object = ls_field(config, key = "rope_parameters");
    bool by_type =
        json_object_get(object, "full_attention") || json_object_get(object, "sliding_attention");
    if (object && (!json_is_object(object) || (by_type && !request.layer_type)))
        ls_fields_reject(config, key, object, "one object for all layers");
    return by_type && request.layer_type ? json_object_get(object, request.layer_type)
           : request.local               ? NULL
                                         : object;
}

void ls_read_rope(ls_fields *config, ls_rope_request request, ls_rope *rope) {
    json_t *object = find_settings(config, request);
    scaling how = {.fields = {object, config->error, config->failed},
                   .max_positions = request.max_positions};
    ls_fields *own = &how.fields;
    double base = ls_field_number(config, request.local ? "rope_local_base_freq" : "rope_theta",
                                  1e4, 1.001, 1e15);
    how.base = ls_field_number(own, "rope_theta", base, 1.001, 1e15);
    how.original_positions =
        either(config, own, "original_max_position_embeddings", how.max_positions, 2);

    const char *type = ls_field_text(own, "rope_type", ls_field_text(own, "type", "default"));
    bool proportional = strcmp(type, "proportional") == 0;
    double share = either(own, config, "partial_rotary_factor", 1, 0);
    int width = proportional ? request.width : (int)(request.width * fmin(share, 1));
    if (share > 1 || width % 2 != 0 || (share != 1 && !proportional && !request.partial))
        ls_fields_fail(own, "a partial_rotary_factor of %g is not supported here", share);

    /* In fp32 and in this order, as the models were trained: late positions magnify the last bit.
     */
    *rope = (ls_rope){
        .pairs = width / 2, .amplitude = 1, .latent_gain = 1, .positions = how.max_positions};
    for (int i = 0; i < rope->pairs; i++)
        rope->frequencies[0][i] = 1 / powf((float)how.base, (float)i / (float)rope->pairs);

    if (strcmp(type, "longrope") == 0 || ls_field(own, "long_factor")) /* once "su" or "yarn" */
        rope->positions = scale_long(&how, rope);
    else if (strcmp(type, "linear") == 0)
        rope->positions = scale_linear(&how, rope);
    else if (strcmp(type, "llama3") == 0)
        rope->positions = scale_llama3(&how, rope);
    else if (strcmp(type, "yarn") == 0)
        rope->positions = scale_yarn(&how, rope);
    else if (proportional)
        rope->positions = scale_proportional(&how, share, rope);
    else if (strcmp(type, "default") != 0)
        ls_fields_fail(own,
                       "the RoPE type \"%s\" is not supported; these are: default, linear, llama3, "
                       "yarn, longrope, proportional",
                       type);
    rope->positions = fmax(rope->positions, how.max_positions);
    config->failed |= own->failed;
}
