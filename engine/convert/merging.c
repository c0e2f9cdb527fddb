#include "engine/convert/merging.h"

#include <float.h>
#include <math.h>

#include "engine/convert/mixing.h"

enum {
    MAX_DISTANCE_TOKENS = 4096, /* between a query and a sampled key */
    VALUES_PER_SAMPLE = 4,      /* that are averaged to imitate an attention output */
};

static const ls_rope *rope_of(const ls_layer_activations *observed) {
    const ls_config *config = observed->config;
    return &config->ropes[config->one_rope ? LS_FULL_CLASS : observed->layer->config->kind];
}

static int queries_per_head(const ls_layer_activations *observed) {
    return observed->config->query_heads / observed->config->kv_heads;
}

/* A token that a query attends to, and how many positions back RoPE should take it to be. */
typedef struct {
    int token;
    float distance;
} attended_token;

/* Picks a token for the query `from` to attend to; `pick` selects one of several independent picks.
 * It imitates average attention: distances are log-uniform, and a quarter of the picks are the
 * sequence's first token. A distance may exceed the calibration window, and then the token wraps
 * around within it. */
static attended_token pick_attended_token(const ls_layer_activations *observed, int from,
                                          int pick) {
    const ls_config *config = observed->config;
    bool windowed = observed->layer->config->kind == LS_WINDOW_CLASS;
    int farthest = LS_MIN(MAX_DISTANCE_TOKENS, windowed ? config->window : config->max_positions);
    uint64_t bits = ls_random(pick, from);
    int distance = (int)pow(farthest + 1, ldexp((double)(bits >> 32), -32)) - 1;
    int position = from % observed->window_tokens;
    int back = bits % 4 == 0 ? position : distance % (position + 1);
    return (attended_token){from - back, (float)distance};
}

/* Returns [token][heads * width] samples of what attention sees of the keys. Softmax depends only
 * on differences between keys, so each sample is the difference of two keys, each rotated by RoPE
 * for its distance from the query. */
static ls_dense key_samples(ls_scratch *scratch, const ls_layer_activations *observed,
                            ls_dense keys, int width) {
    const ls_rope *rope = rope_of(observed);
    ls_dense samples = ls_zeros(scratch, keys.rows, keys.columns);
    for (int row = 0; row < keys.rows; row++)
        for (int pick = 0; pick < 2; pick++) {
            attended_token at = pick_attended_token(observed, row, pick);
            float sign = pick ? -1 : 1, *to = &LS_AT(samples, row, 0);
            const float *key = &LS_AT(keys, at.token, 0);
            for (int pair = 0; pair < rope->pairs; pair++) {
                float angle = -at.distance * rope->frequencies[0][pair];
                float cosine = sign * cosf(angle), sine = sign * sinf(angle);
                for (int i = pair, j = i + rope->pairs; i < keys.columns; i += width, j += width) {
                    to[i] += key[i] * cosine - key[j] * sine;
                    to[j] += key[i] * sine + key[j] * cosine;
                }
            }
            /* With partial RoPE, the rest of each head is not rotated. */
            for (int start = 0; start < keys.columns; start += width)
                for (int i = start + 2 * rope->pairs; i < start + width; i++)
                    to[i] += sign * key[i];
        }
    return samples;
}

/* Returns samples of what the output projection sees of the values: averages of several of them. */
static ls_dense value_samples(ls_scratch *scratch, const ls_layer_activations *observed,
                              ls_dense values) {
    ls_dense samples = ls_zeros(scratch, values.rows, values.columns);
    for (int row = 0; row < values.rows; row++)
        for (int pick = 0; pick < VALUES_PER_SAMPLE; pick++)
            ls_add(ls_rows(samples, row, 1), 1.0F / VALUES_PER_SAMPLE,
                   ls_rows(values, pick_attended_token(observed, row, pick).token, 1));
    return samples;
}

/* For a projection that a QK norm follows: scales each head so that its output has an RMS of 1 on
 * average. The norm cancels the factor, and can then be treated as if it only applied its gain. */
static void scale_to_unit_rms(ls_scratch *scratch, const ls_layer_activations *observed,
                              ls_dense heads, int width) {
    ls_dense products = ls_product(scratch, heads, observed->moments);
    for (int head = 0; head < heads.rows / width; head++) {
        ls_dense own = ls_head(heads, head, width);
        double square =
            ls_inner_product(ls_head(products, head, width), own) / observed->inputs.rows;
        if (square > 0)
            ls_scale(own, (float)sqrt(width / square));
    }
}

/* Returns a copy of a projection with its QK norm's gain folded in, if it has such a norm. */
static ls_dense with_gain(ls_scratch *scratch, ls_dense heads, ls_norm norm) {
    ls_dense result = ls_scaled_copy(scratch, 1, heads);
    for (int row = 0; norm.gain && row < heads.rows; row++)
        ls_scale(ls_rows(result, row, 1), norm.gain[row % norm.width]);
    return result;
}

/* Applies a projection to the layer's inputs, giving [token][outputs]. */
static ls_dense outputs_of(ls_scratch *scratch, const ls_layer_activations *observed,
                           ls_dense weights) {
    return ls_product(scratch, observed->inputs, ls_transposed(weights));
}

/* Computes the samples' second moments. The costs start at zero, for add_costs to fill. */
static ls_head_statistics statistics_of(ls_scratch *scratch, ls_dense samples, int width) {
    ls_head_statistics statistics = {.moments = ls_gram(scratch, samples),
                                     .costs = ls_zeros(scratch, samples.columns, width)};
    ls_scale(statistics.moments, 1 / (float)samples.rows);
    return statistics;
}

/* The [width][width] second moments of one head with itself. */
static ls_dense head_moments(const ls_head_statistics *statistics, int head) {
    int width = statistics->costs.columns;
    return ls_columns(ls_head(statistics->moments, head, width), head * width, width);
}

static ls_dense covariance(ls_scratch *scratch, ls_dense samples) {
    ls_dense ones = ls_zeros(scratch, 1, samples.rows);
    for (int i = 0; i < samples.rows; i++)
        ones.data[i] = 1;
    ls_dense sums = ls_product(scratch, ones, samples), result = ls_gram(scratch, samples);
    ls_add_product(result, -1 / (float)samples.rows, ls_transposed(sums), sums);
    ls_scale(result, 1 / (float)samples.rows);
    return result;
}

/* Adds one query head's share to the error costs of its KV head.
 *
 * The query head is weighted by the variance of its output. Losing all of its values costs that
 * weight, and so does losing all of its keys: softmax saturates, so large scores count no more than
 * small ones. That holds down to scores of variance 1, or 2 for a difference of two, which is the 2
 * in the divisor. */
static void add_costs(ls_scratch *scratch, const ls_layer_activations *observed,
                      const ls_projections *layer, int head, ls_head_statistics *keys,
                      ls_head_statistics *values) {
    size_t mark = scratch->count;
    int width = layer->head_width, kv_head = head / queries_per_head(observed);
    ls_dense output =
        ls_scaled_copy(scratch, 1, ls_columns(layer->matrices[LS_OUTPUT], head * width, width));
    ls_scale_rows(output, observed->importance);
    ls_dense value_cost = ls_gram(scratch, output);
    ls_dense attended = ls_columns(observed->attended, head * width, width);
    double head_weight = fmax(0, ls_inner_product(value_cost, covariance(scratch, attended)));
    double total_value_cost = ls_inner_product(value_cost, head_moments(values, kv_head));
    ls_add(ls_head(values->costs, kv_head, width),
           (float)(head_weight / (total_value_cost + FLT_MIN)), value_cost);

    ls_dense queries = with_gain(scratch, ls_head(layer->matrices[LS_QUERY], head, width),
                                 observed->layer->query_norm);
    ls_scale(queries, observed->layer->config->score_scale / sqrtf((float)observed->inputs.rows));
    ls_dense key_cost = ls_product(scratch, ls_product(scratch, queries, observed->moments),
                                   ls_transposed(queries));
    double total_key_cost = ls_inner_product(key_cost, head_moments(keys, kv_head));
    ls_add(ls_head(keys->costs, kv_head, width), (float)(head_weight / (total_key_cost + 2)),
           key_cost);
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

/* Reduces a map to a sign for each RoPE pair. Under a QK norm, that is the only change that can be
 * folded into the queries without changing their scale. */
static void keep_signs(ls_dense map, int pairs) {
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

/* Moves the query heads into the order of the groups. Each gets the regression of its old KV head
 * on the merged one folded in: for the keys into its Q rows, for the values into its output
 * columns. */
static void refit_query_heads(ls_scratch *scratch, const ls_layer_activations *observed,
                              kv_samples old_samples, kv_samples new_samples, const int *order,
                              int group_size, ls_projections *projections) {
    ls_dense *matrices = projections->matrices;
    int width = projections->head_width, queries_per_kv_head = queries_per_head(observed);
    ls_dense queries = ls_scaled_copy(scratch, 1, matrices[LS_QUERY]);
    ls_dense outputs = ls_scaled_copy(scratch, 1, ls_transposed(matrices[LS_OUTPUT]));
    for (int place = 0; place < observed->config->kv_heads; place++) {
        int old = order[place], group = place / group_size;
        ls_dense key_map =
            regress_on_merged(scratch, old_samples.keys, new_samples.keys, old, group, width);
        ls_dense value_map =
            regress_on_merged(scratch, old_samples.values, new_samples.values, old, group, width);
        if (observed->layer->key_norm.gain)
            keep_signs(key_map, rope_of(observed)->pairs);
        for (int i = 0; i < queries_per_kv_head; i++) {
            int from = old * queries_per_kv_head + i, to = place * queries_per_kv_head + i;
            ls_copy_elements(ls_head(matrices[LS_QUERY], to, width),
                             ls_product(scratch, key_map, ls_head(queries, from, width)));
            ls_copy_elements(ls_head(ls_transposed(matrices[LS_OUTPUT]), to, width),
                             ls_product(scratch, value_map, ls_head(outputs, from, width)));
        }
    }
}

void ls_merge_heads(ls_scratch *scratch, const ls_layer_activations *observed, int kv_heads,
                    ls_projections *projections) {
    const ls_config *config = observed->config;
    ls_norm key_norm = observed->layer->key_norm;
    ls_dense *matrices = projections->matrices;
    int width = projections->head_width, group_size = config->kv_heads / kv_heads;
    if (key_norm.gain) {
        scale_to_unit_rms(scratch, observed, matrices[LS_QUERY], width);
        scale_to_unit_rms(scratch, observed, matrices[LS_KEY], width);
    }
    ls_dense all_keys =
        outputs_of(scratch, observed, with_gain(scratch, matrices[LS_KEY], key_norm));
    ls_dense old_keys = key_samples(scratch, observed, all_keys, width);
    ls_dense old_values =
        value_samples(scratch, observed, outputs_of(scratch, observed, matrices[LS_VALUE]));
    ls_head_statistics keys = statistics_of(scratch, old_keys, width);
    ls_head_statistics values = statistics_of(scratch, old_values, width);
    keys.pairs = rope_of(observed)->pairs;
    keys.normed = key_norm.gain;
    for (int head = 0; head < config->query_heads; head++)
        add_costs(scratch, observed, projections, head, &keys, &values);

    const int *order = ls_group_heads(scratch, &keys, &values, group_size);
    ls_dense key_mixing = ls_mixing_matrix(scratch, &keys, order, group_size);
    ls_dense value_mixing = ls_mixing_matrix(scratch, &values, order, group_size);
    matrices[LS_KEY] = ls_product(scratch, key_mixing, matrices[LS_KEY]);
    matrices[LS_VALUE] = ls_product(scratch, value_mixing, matrices[LS_VALUE]);

    ls_dense new_keys = key_samples(
        scratch, observed, ls_product(scratch, all_keys, ls_transposed(key_mixing)), width);
    ls_dense new_values = ls_product(scratch, old_values, ls_transposed(value_mixing));
    refit_query_heads(scratch, observed, (kv_samples){old_keys, old_values},
                      (kv_samples){new_keys, new_values}, order, group_size, projections);
}
