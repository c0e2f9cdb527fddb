/* Computes RoPE's frequencies and amplitude from a config, as transformers does.
 *
 * RoPE rotates a head's elements in pairs, and `frequencies[LS_MAIN_SET][i]` is pair i's angle per
 * position. LongRoPE and dynamic scaling have a second set, `frequencies[LS_LONG_SET]`, for long
 * sequences. The amplitude multiplies the cosines and sines. `original_positions` is the context
 * length before scaling, and `max_positions` the config's max_position_embeddings. The numbers
 * after a setting's key are its default and its limits. */
#include "engine/config/rope.h"

#include <math.h>

/* The inputs of a scale_ function. Each of those adjusts the frequencies and the amplitude, and
 * returns the context length that the scaled model covers. */
typedef struct {
    ls_fields fields; /* the scaling's own object */
    double theta;
    double max_positions, original_positions;
} rope_scaling;

static double required_number(rope_scaling *scaling, const char *key) {
    if (!ls_field(&scaling->fields, key))
        ls_fields_fail(&scaling->fields, "the RoPE scaling has no %s", key);
    return ls_field_number(&scaling->fields, key, 1, 1e-6, 1e9);
}

/* Blends between the frequency as it is (`blend` <= 0) and divided by `factor` (`blend` >= 1). */
static void interpolate_frequency(float *frequency, double factor, double blend) {
    blend = fmin(fmax(blend, 0), 1);
    *frequency = (float)(*frequency * (blend / factor + 1 - blend));
}

/* Linear scaling: divides every frequency by `factor`. Returns the context length. */
static double scale_linear(rope_scaling *scaling, ls_rope *rope) {
    double factor = required_number(scaling, "factor");
    for (int i = 0; i < rope->pairs; i++)
        interpolate_frequency(&rope->frequencies[LS_MAIN_SET][i], factor, /*blend=*/1);
    return scaling->original_positions * factor;
}

/* Llama 3 scaling: divides low frequencies by `factor`, keeps high ones, and blends between, going
 * by a pair's full turns over the original context. Returns the context length. */
static double scale_llama3(rope_scaling *scaling, ls_rope *rope) {
    double factor = required_number(scaling, "factor");
    double low = required_number(scaling, "low_freq_factor"),
           high = required_number(scaling, "high_freq_factor");
    for (int i = 0; i < rope->pairs; i++) {
        double turns = scaling->original_positions * rope->frequencies[LS_MAIN_SET][i] / (2 * M_PI);
        interpolate_frequency(&rope->frequencies[LS_MAIN_SET][i], factor,
                              (high - turns) / (high - low));
    }
    return scaling->max_positions;
}

/* YaRN's attention factor for a context that is `factor` times longer (get_mscale in
 * transformers). */
static double yarn_amplitude(double factor, double mscale) {
    return factor <= 1 ? 1 : 1 + 0.1 * mscale * log(factor);
}

/* Returns the fractional index of the pair that makes a given number of full rotations over the
 * original context length. The setting `key` gives that number, or `fallback` if it is absent or 0.
 */
static double yarn_correction_pair(rope_scaling *scaling, int pairs, const char *key,
                                   double fallback) {
    double turns = ls_field_number(&scaling->fields, key, 0, 0, 1e9);
    turns = turns > 0 ? turns : fallback;
    return pairs * log(scaling->original_positions / (turns * 2 * M_PI)) / log(scaling->theta);
}

/* YaRN scaling: divides low frequencies by `factor`, keeps high ones, and blends between. Also sets
 * the amplitude and MLA's extra factor on attention scores. Returns the context length. */
static double scale_yarn(rope_scaling *scaling, ls_rope *rope) {
    ls_fields *fields = &scaling->fields;
    double factor = ls_field_number(
        fields, "factor", scaling->max_positions / scaling->original_positions, 1e-6, 1e9);
    double mscale = ls_field_number(fields, "mscale", 0, 0, 1e3);
    double mscale_all_dim = ls_field_number(fields, "mscale_all_dim", 0, 0, 1e3);
    double amplitude = mscale > 0 && mscale_all_dim > 0
                           ? yarn_amplitude(factor, mscale) / yarn_amplitude(factor, mscale_all_dim)
                           : yarn_amplitude(factor, 1);
    rope->amplitude = (float)ls_field_number(fields, "attention_factor", amplitude, 0, 1e3);

    rope->mla_score_factor = (float)pow(yarn_amplitude(factor, mscale_all_dim), 2);

    /* Pairs up to `first` keep their frequency, and pairs from `last` on are fully interpolated. */
    double first = yarn_correction_pair(scaling, rope->pairs, "beta_fast", 32);
    double last = yarn_correction_pair(scaling, rope->pairs, "beta_slow", 1);
    bool truncate = ls_field_flag(fields, "truncate", true);
    first = fmax(truncate ? floor(first) : first, 0);
    last = fmin(truncate ? ceil(last) : last, 2 * rope->pairs - 1);
    for (int i = 0; i < rope->pairs; i++)
        interpolate_frequency(&rope->frequencies[LS_MAIN_SET][i], factor,
                              (i - first) / (last == first ? 1e-3 : last - first));
    return scaling->original_positions * factor;
}

/* to[i] = unscaled[i] / the i-th number of the list that the setting `key` holds. */
static void divide_by_list(rope_scaling *scaling, const char *key, const float *unscaled, int pairs,
                           float *to) {
    json_t *list = ls_field(&scaling->fields, key);
    for (int i = 0; i < pairs; i++) {
        double factor = json_number_value(json_array_get(list, i));
        if (json_array_size(list) != (size_t)pairs || factor <= 0)
            ls_fields_fail(&scaling->fields, "the RoPE scaling's %s must be %d positive numbers",
                           key, pairs);
        to[i] = (float)(unscaled[i] / factor);
    }
}

/* LongRoPE scaling: divides each frequency by a factor of its own, from one list for sequences of
 * up to `short_tokens` and from another for longer ones. Returns the context length. */
static double scale_longrope(rope_scaling *scaling, ls_rope *rope) {
    float *short_set = rope->frequencies[LS_MAIN_SET], *long_set = rope->frequencies[LS_LONG_SET];
    divide_by_list(scaling, "long_factor", short_set, rope->pairs, long_set);
    divide_by_list(scaling, "short_factor", short_set, rope->pairs, short_set);
    if (memcmp(short_set, long_set, rope->pairs * sizeof *short_set) != 0)
        rope->short_tokens = (int)fmin(scaling->original_positions, 1e9);
    double factor =
        ls_field_number(&scaling->fields, "factor",
                        scaling->max_positions / scaling->original_positions, 1e-6, 1e9);
    double amplitude = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(scaling->original_positions));
    rope->amplitude =
        (float)ls_field_number(&scaling->fields, "attention_factor", amplitude, 0, 1e3);
    return scaling->max_positions;
}

/* Fills in the frequencies for the base `theta`. They are computed in fp32 and in this order, as in
 * training, because late positions magnify a difference in the last bit. */
static void set_frequencies(float *frequencies, int pairs, double theta) {
    for (int i = 0; i < pairs; i++)
        frequencies[i] = 1 / powf((float)theta, (float)i / (float)pairs);
}

/* Dynamic NTK scaling changes nothing up to `max_positions`. Beyond that, transformers raises the
 * base with every token and keeps the keys that it has cached, so its result depends on how the
 * sequence was computed. Here a longer sequence has the base of the longest, as in vLLM. Returns
 * the context length. */
static double scale_dynamic(rope_scaling *scaling, ls_rope *rope) {
    double factor = required_number(scaling, "factor");
    if (factor <= 1 || rope->pairs < 2)
        return scaling->max_positions;
    double growth = pow(factor * factor - (factor - 1), rope->pairs / (rope->pairs - 1.0));
    set_frequencies(rope->frequencies[LS_LONG_SET], rope->pairs, scaling->theta * growth);
    rope->short_tokens = (int)fmin(scaling->max_positions, 1e9);
    return scaling->max_positions * factor;
}

/* Gemma 4's scaling: only the first `rotary_fraction` of the pairs rotate, at the frequencies that
 * they would have if all did, divided by `factor`. Returns the context length. */
static double scale_proportional(rope_scaling *scaling, double rotary_fraction, ls_rope *rope) {
    double factor = ls_field_number(&scaling->fields, "factor", 1, 1e-6, 1e9);
    for (int i = 0; i < rope->pairs; i++)
        rope->frequencies[LS_MAIN_SET][i] =
            i < (int)(rotary_fraction * rope->pairs)
                ? (float)(rope->frequencies[LS_MAIN_SET][i] / factor)
                : 0;
    return scaling->max_positions;
}

/* Reads a number of at least `lowest` from `preferred`, or else from `other`, or else returns
 * `fallback`. */
static double number_from_either(ls_fields *preferred, ls_fields *other, const char *key,
                                 double fallback, double lowest) {
    fallback = ls_field_number(other, key, fallback, lowest, 1e15);
    return ls_field_number(preferred, key, fallback, lowest, 1e15);
}

/* Returns the object with the requested RoPE settings, or NULL if they are all defaults. It is
 * rope_scaling in older configs, and rope_parameters in newer ones, where there may be one object
 * for each layer type. Sliding-window layers with their own RoPE ignore an object for all
 * layers. */
static json_t *find_settings(ls_fields *config, ls_rope_request request) {
    const char *key = "rope_scaling";
    json_t *object = request.is_separate_window_rope ? NULL : ls_field(config, key);
    if (!object || (json_is_object(object) && json_object_size(object) == 0)) {
        key = "rope_parameters";
        object = ls_field(config, key);
    }
    bool by_type =
        json_object_get(object, "full_attention") || json_object_get(object, "sliding_attention");
    if (object && (!json_is_object(object) || (by_type && !request.layer_type)))
        ls_fields_reject(config, key, object, "one object for all layers");
    if (by_type && request.layer_type)
        return json_object_get(object, request.layer_type);
    return request.is_separate_window_rope ? NULL : object;
}

void ls_read_rope(ls_fields *config, ls_rope_request request, ls_rope *rope) {
    json_t *object = find_settings(config, request);
    rope_scaling scaling = {
        .fields = {.object = object, .error = config->error, .failed = config->failed},
        .max_positions = request.max_positions};
    ls_fields *scaling_fields = &scaling.fields;
    double top_level_theta = ls_field_number(
        config, request.is_separate_window_rope ? "rope_local_base_freq" : "rope_theta", 1e4, 1.001,
        1e15);
    scaling.theta = ls_field_number(scaling_fields, "rope_theta", top_level_theta, 1.001, 1e15);
    scaling.original_positions =
        number_from_either(config, scaling_fields, "original_max_position_embeddings",
                           scaling.max_positions, /*lowest=*/2);

    const char *type = ls_field_text(scaling_fields, "rope_type",
                                     ls_field_text(scaling_fields, "type", "default"));
    bool proportional = strcmp(type, "proportional") == 0;
    double rotary_dim = request.allows_partial
                            ? ls_field_int(config, "rotary_dim", request.width, 1, request.width)
                            : request.width;
    double rotary_fraction =
        number_from_either(scaling_fields, config, "partial_rotary_factor",
                           /*fallback=*/rotary_dim / request.width, /*lowest=*/0);
    int width = proportional ? request.width : (int)(request.width * fmin(rotary_fraction, 1));
    if (rotary_fraction > 1 || width % 2 != 0 ||
        (rotary_fraction != 1 && !proportional && !request.allows_partial))
        ls_fields_fail(
            scaling_fields,
            "a partial_rotary_factor of %g is not supported for this model and RoPE type",
            rotary_fraction);

    *rope = (ls_rope){.pairs = width / 2,
                      .amplitude = 1,
                      .mla_score_factor = 1,
                      .context_length = scaling.max_positions};
    set_frequencies(rope->frequencies[LS_MAIN_SET], rope->pairs, scaling.theta);
    if (request.scales_queries)
        rope->query_beta =
            (float)ls_field_number(scaling_fields, "llama_4_scaling_beta", 0, 0, 1e3);
    if (rope->query_beta > 0)
        rope->query_period = (int)fmin(scaling.original_positions, 1e9);

    if (strcmp(type, "longrope") == 0 ||
        ls_field(scaling_fields, "long_factor")) /* older configs call it "su" or "yarn" */
        rope->context_length = scale_longrope(&scaling, rope);
    else if (strcmp(type, "linear") == 0)
        rope->context_length = scale_linear(&scaling, rope);
    else if (strcmp(type, "dynamic") == 0)
        rope->context_length = scale_dynamic(&scaling, rope);
    else if (strcmp(type, "llama3") == 0)
        rope->context_length = scale_llama3(&scaling, rope);
    else if (strcmp(type, "yarn") == 0)
        rope->context_length = scale_yarn(&scaling, rope);
    else if (proportional)
        rope->context_length = scale_proportional(&scaling, rotary_fraction, rope);
    else if (strcmp(type, "default") != 0)
        ls_fields_fail(scaling_fields,
                       "the RoPE type \"%s\" is not supported; the supported types are default, "
                       "linear, dynamic, llama3, yarn, longrope, proportional",
                       type);
    rope->context_length = fmax(rope->context_length, scaling.max_positions);
    config->failed |= scaling_fields->failed;
}
