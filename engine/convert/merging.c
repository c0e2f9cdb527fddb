/* Merges a layer's KV heads in groups, so as to change its output on the calibration tokens least.
 *
 * The tokens form sequences of equal length. "Moments" are second moments, x^T x over the
 * tokens. A KV head's cost matrix C says how much an error e in its key or value matters: e^T C e.
 * A projection is [outputs][inputs], with `width` rows (for the output projection, columns) a
 * head. */
#include "engine/convert/merging.h"

#include <float.h>
#include <math.h>

#include "engine/convert/mixing.h"

enum {
    MAX_DISTANCE_TOKENS = 4096, /* between a query and a sampled key */
    VALUES_PER_SAMPLE = 4,      /* that are averaged to imitate an attention output */
};

/* Returns the layer's RoPE settings. Some models have different ones for sliding-window layers. */
static const ls_rope *rope_of(const ls_layer_activations *activations) {
    const ls_config *config = activations->config;
    return &config->ropes[config->layers_share_rope ? LS_FULL_ATTENTION
                                                    : activations->layer->config->kind];
}

static int query_heads_per_kv_head(const ls_layer_activations *activations) {
    return activations->config->query_heads / activations->config->kv_heads;
}

/* A token that a query attends to, and how many positions back RoPE should take it to be. */
typedef struct {
    int token;
    float distance;
} attended_token;

/* Picks a token for the query `query_token` to attend to; `pick` selects one of several independent
 * picks. It imitates average attention: distances are log-uniform, and a quarter of the picks are
 * the sequence's first token. A distance may exceed the calibration sequence, and then the token
 * wraps around within it. */
static attended_token pick_attended_token(const ls_layer_activations *activations, int query_token,
                                          int pick) {
    const ls_config *config = activations->config;
    bool has_sliding_window = activations->layer->config->kind == LS_SLIDING_WINDOW;
    int farthest =
        LS_MIN(MAX_DISTANCE_TOKENS, has_sliding_window ? config->window : config->max_positions);
    /* The high 32 bits give a uniform number in [0, 1); the low two select the first token. */
    uint64_t bits = ls_random(pick, query_token);
    int distance = (int)pow(farthest + 1, ldexp((double)(bits >> 32), -32)) - 1;
    int position = query_token % activations->sequence_tokens;
    int tokens_back = bits % 4 == 0 ? position : distance % (position + 1);
    return (attended_token){.token = query_token - tokens_back, .distance = (float)distance};
}

/* Returns [token][heads * width] samples of what attention sees of the keys. Softmax depends only
 * on differences between keys, so each sample is the difference of two keys, each rotated by RoPE
 * for its distance from the query. RoPE pairs channel i of a head with channel i + `rope->pairs`.
 */
static ls_dense key_samples(ls_scratch *scratch, const ls_layer_activations *activations,
                            ls_dense keys, int width) {
    const ls_rope *rope = rope_of(activations);
    ls_dense samples = ls_zeros(scratch, keys.rows, keys.columns);
    for (int row = 0; row < keys.rows; row++)
        for (int pick = 0; pick < 2; pick++) {
            attended_token picked = pick_attended_token(activations, row, pick);
            float sign = pick ? -1 : 1, *sample = &LS_AT(samples, row, 0);
            const float *key = &LS_AT(keys, picked.token, 0);
            for (int pair = 0; pair < rope->pairs; pair++) {
                float angle = -picked.distance * rope->frequencies[LS_MAIN_SET][pair];
                float cosine = sign * cosf(angle), sine = sign * sinf(angle);
                for (int i = pair, j = i + rope->pairs; i < keys.columns; i += width, j += width) {
                    sample[i] += key[i] * cosine - key[j] * sine;
                    sample[j] += key[i] * sine + key[j] * cosine;
                }
            }
            /* With partial RoPE, the rest of each head is not rotated. */
            for (int start = 0; start < keys.columns; start += width)
                for (int i = start + 2 * rope->pairs; i < start + width; i++)
                    sample[i] += sign * key[i];
        }
    return samples;
}

/* Returns samples of what the output projection sees of the values: averages of several of them. */
static ls_dense value_samples(ls_scratch *scratch, const ls_layer_activations *activations,
                              ls_dense values) {
    ls_dense samples = ls_zeros(scratch, values.rows, values.columns);
    for (int row = 0; row < values.rows; row++)
        for (int pick = 0; pick < VALUES_PER_SAMPLE; pick++)
            ls_add_scaled(ls_rows(samples, row, 1), 1.0F / VALUES_PER_SAMPLE,
                          ls_rows(values, pick_attended_token(activations, row, pick).token, 1));
    return samples;
}

/* For a projection that a QK norm follows: scales each head so that its output has an RMS of 1 on
 * average. The norm cancels the factor, and can then be treated as if it only applied its gain. */
static void scale_to_unit_rms(ls_scratch *scratch, const ls_layer_activations *activations,
                              ls_dense weights, int width) {
    /* The inner product of (W moments) and W is the sum of squares of W's outputs on all tokens. */
    ls_dense products = ls_product(scratch, weights, activations->input_moments);
    for (int head = 0; head < weights.rows / width; head++) {
        ls_dense head_weights = ls_head_rows(weights, head, width);
        double mean_squared_norm =
            ls_inner_product(ls_head_rows(products, head, width), head_weights) /
            activations->inputs.rows;
        if (mean_squared_norm > 0)
            ls_scale(head_weights, (float)sqrt(width / mean_squared_norm));
    }
}

/* Returns a copy of a projection with its QK norm's gain folded in, if it has such a norm. */
static ls_dense copy_with_norm_gain(ls_scratch *scratch, ls_dense weights, ls_norm norm) {
    ls_dense result = ls_scaled_copy(scratch, 1, weights);
    for (int row = 0; norm.gain && row < weights.rows; row++)
        ls_scale(ls_rows(result, row, 1), norm.gain[row % norm.width]);
    return result;
}

/* Applies a projection to the layer's inputs, giving [token][outputs]. */
static ls_dense project_inputs(ls_scratch *scratch, const ls_layer_activations *activations,
                               ls_dense weights) {
    return ls_product(scratch, activations->inputs, ls_transposed(weights));
}

/* Computes the samples' second moments. The costs start at zero, for add_error_costs to fill. */
static ls_head_statistics statistics_of(ls_scratch *scratch, ls_dense samples, int width) {
    ls_head_statistics statistics = {.moments = ls_gram(scratch, samples),
                                     .costs = ls_zeros(scratch, samples.columns, width)};
    ls_scale(statistics.moments, 1 / (float)samples.rows);
    return statistics;
}

/* The [width][width] second moments of one head with itself. */
static ls_dense head_moments(const ls_head_statistics *statistics, int head) {
    int width = statistics->costs.columns; /* a cost matrix is [width][width] */
    return ls_columns(ls_head_rows(statistics->moments, head, width), head * width, width);
}

/* Returns the covariance matrix of the columns of `samples`, which has one sample in each row. */
static ls_dense covariance(ls_scratch *scratch, ls_dense samples) {
    ls_dense ones = ls_zeros(scratch, 1, samples.rows);
    for (int i = 0; i < samples.rows; i++)
        ones.data[i] = 1;
    ls_dense sums = ls_product(scratch, ones, samples), result = ls_gram(scratch, samples);
    ls_add_product(result, -1 / (float)samples.rows, ls_transposed(sums), sums);
    ls_scale(result, 1 / (float)samples.rows);
    return result;
}

/* Adds one query head's share to the cost matrices of its KV head. An error in a value matters as
 * much as the output projection magnifies it, and one in a key as much as it moves the scores.
 *
 * Both are scaled so that losing all of the values, or all of the keys, costs the variance of the
 * head's output: softmax saturates, so large scores count no more than small ones. That holds down
 * to scores of variance 1, or 2 for a difference of two, which is the 2 in the divisor. */
static void add_error_costs(ls_scratch *scratch, const ls_layer_activations *activations,
                            const ls_projections *projections, int query_head,
                            ls_head_statistics *keys, ls_head_statistics *values) {
    size_t mark = scratch->count;
    int width = projections->head_width,
        kv_head = query_head / query_heads_per_kv_head(activations);
    ls_dense output_weights = ls_scaled_copy(
        scratch, 1, ls_columns(projections->matrices[LS_OUTPUT], query_head * width, width));
    ls_scale_rows(output_weights, activations->channel_importance);
    ls_dense value_cost = ls_gram(scratch, output_weights);
    ls_dense head_output = ls_columns(activations->head_outputs, query_head * width, width);
    double output_variance =
        fmax(0, ls_inner_product(value_cost, covariance(scratch, head_output)));
    double total_value_cost = ls_inner_product(value_cost, head_moments(values, kv_head));
    ls_add_scaled(ls_head_rows(values->costs, kv_head, width),
                  (float)(output_variance / (total_value_cost + FLT_MIN)), value_cost);

    /* key_cost is the mean of q q^T over the tokens' scaled queries q. */
    ls_dense query_weights = copy_with_norm_gain(
        scratch, ls_head_rows(projections->matrices[LS_QUERY], query_head, width),
        activations->layer->query_norm);
    ls_scale(query_weights,
             activations->layer->config->score_scale / sqrtf((float)activations->inputs.rows));
    ls_dense key_cost =
        ls_product(scratch, ls_product(scratch, query_weights, activations->input_moments),
                   ls_transposed(query_weights));
    double total_key_cost = ls_inner_product(key_cost, head_moments(keys, kv_head));
    ls_add_scaled(ls_head_rows(keys->costs, kv_head, width),
                  (float)(output_variance / (total_key_cost + 2)), key_cost);
    ls_scratch_rewind(scratch, mark);
}

/* Regresses an original head on the merged head of its group: returns the [width][width] map for
 * which old = new * map holds best. */
static ls_dense regress_on_merged(ls_scratch *scratch, ls_dense old_samples, ls_dense new_samples,
                                  int head, int group, int width) {
    ls_dense merged = ls_columns(new_samples, group * width, width);
    ls_dense cross_moments =
        ls_product(scratch, ls_transposed(merged), ls_columns(old_samples, head * width, width));
    return ls_solve(scratch, ls_gram(scratch, merged), cross_moments, LS_SLIGHT_RIDGE);
}

/* Reduces a [width][width] map to a diagonal of 1 or -1, with one sign for both channels of a RoPE
 * pair, i and pairs + i. Under a QK norm, that is the only change that can be folded into the
 * queries without changing their scale. */
static void reduce_to_signs(ls_dense map, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float sign = LS_AT(map, i, i) + LS_AT(map, pairs + i, pairs + i) < 0 ? -1 : 1;
        for (int row = i; row < map.rows; row += pairs) {
            ls_scale(ls_rows(map, row, 1), 0);
            LS_AT(map, row, row) = sign;
        }
    }
}

/* Samples of the keys and of the values, each [token][heads * width]. */
typedef struct {
    ls_dense keys, values;
} kv_samples;

/* Moves the query heads into the order of the groups: `order` lists the old KV heads, `group_size`
 * to a group. Each query head gets the regression of its old KV head on the merged one folded in:
 * for the keys into its Q rows, for the values into its output columns. */
static void refit_query_heads(ls_scratch *scratch, const ls_layer_activations *activations,
                              kv_samples old_samples, kv_samples new_samples, const int *order,
                              int group_size, ls_projections *projections) {
    ls_dense *matrices = projections->matrices;
    int width = projections->head_width, queries_per_kv_head = query_heads_per_kv_head(activations);
    ls_dense old_query_weights = ls_scaled_copy(scratch, 1, matrices[LS_QUERY]);
    ls_dense old_output_weights = ls_scaled_copy(scratch, 1, ls_transposed(matrices[LS_OUTPUT]));
    for (int new_index = 0; new_index < activations->config->kv_heads; new_index++) {
        int old_index = order[new_index], group = new_index / group_size;
        ls_dense key_map =
            regress_on_merged(scratch, old_samples.keys, new_samples.keys, old_index, group, width);
        ls_dense value_map = regress_on_merged(scratch, old_samples.values, new_samples.values,
                                               old_index, group, width);
        if (activations->layer->key_norm.gain)
            reduce_to_signs(key_map, rope_of(activations)->pairs);
        for (int i = 0; i < queries_per_kv_head; i++) {
            int from = old_index * queries_per_kv_head + i,
                to = new_index * queries_per_kv_head + i;
            ls_copy_elements(
                ls_head_rows(matrices[LS_QUERY], to, width),
                ls_product(scratch, key_map, ls_head_rows(old_query_weights, from, width)));
            ls_copy_elements(
                ls_head_rows(ls_transposed(matrices[LS_OUTPUT]), to, width),
                ls_product(scratch, value_map, ls_head_rows(old_output_weights, from, width)));
        }
    }
}

void ls_merge_heads(ls_scratch *scratch, const ls_layer_activations *activations, int kv_heads,
                    ls_projections *projections) {
    const ls_config *config = activations->config;
    ls_norm key_norm = activations->layer->key_norm;
    ls_dense *matrices = projections->matrices;
    int width = projections->head_width, group_size = config->kv_heads / kv_heads;
    if (key_norm.gain) {
        scale_to_unit_rms(scratch, activations, matrices[LS_QUERY], width);
        scale_to_unit_rms(scratch, activations, matrices[LS_KEY], width);
    }
    /* Measures the old heads, and what errors in them cost. */
    ls_dense all_keys = project_inputs(scratch, activations,
                                       copy_with_norm_gain(scratch, matrices[LS_KEY], key_norm));
    ls_dense old_keys = key_samples(scratch, activations, all_keys, width);
    ls_dense old_values = value_samples(scratch, activations,
                                        project_inputs(scratch, activations, matrices[LS_VALUE]));
    ls_head_statistics keys = statistics_of(scratch, old_keys, width);
    ls_head_statistics values = statistics_of(scratch, old_values, width);
    keys.rope_pairs = rope_of(activations)->pairs;
    keys.has_qk_norm = key_norm.gain;
    for (int head = 0; head < config->query_heads; head++)
        add_error_costs(scratch, activations, projections, head, &keys, &values);

    /* Groups similar heads, and mixes each group into one head. */
    const int *order = ls_group_heads(scratch, &keys, &values, group_size);
    ls_dense key_mixing = ls_mixing_matrix(scratch, &keys, order, group_size);
    ls_dense value_mixing = ls_mixing_matrix(scratch, &values, order, group_size);
    matrices[LS_KEY] = ls_product(scratch, key_mixing, matrices[LS_KEY]);
    matrices[LS_VALUE] = ls_product(scratch, value_mixing, matrices[LS_VALUE]);

    /* Adapts the Q and output projections to the merged heads. */
    ls_dense new_keys = key_samples(
        scratch, activations, ls_product(scratch, all_keys, ls_transposed(key_mixing)), width);
    ls_dense new_values = ls_product(scratch, old_values, ls_transposed(value_mixing));
    refit_query_heads(scratch, activations, (kv_samples){.keys = old_keys, .values = old_values},
                      (kv_samples){.keys = new_keys, .values = new_values}, order, group_size,
                      projections);
}
