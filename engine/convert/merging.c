#include "engine/convert/merging.h"

#include <float.h>
#include <math.h>

#include "engine/convert/mixing.h"

enum { FARTHEST_TOKENS = 4096, BLENDED_VALUES = 4 };

static const ls_rope *rope_of(const ls_watched *watched) {
    return &watched->config
                ->ropes[watched->config->one_rope ? LS_FULL_CLASS : watched->layer->config->kind];
}

static int queries_per_head(const ls_watched *watched) {
    return watched->config->query_heads / watched->config->kv_heads;
}

/* A token that another may attend to. */
typedef struct {
    int token;
    float distance;
} glance;

/* Attention as it is on the whole: each octave of distances gets the same, and a sequence's first
 * token a quarter. Distances go on past the window, where they borrow its tokens. */
static glance draw_glance(const ls_watched *watched, int from, int draw) {
    const ls_config *config = watched->config;
    bool windowed = watched->layer->config->kind == LS_WINDOW_CLASS;
    int farthest = LS_MIN(FARTHEST_TOKENS, windowed ? config->window : config->max_positions);
    uint64_t bits = ls_random(draw, from);
    int distance = (int)pow(farthest + 1, ldexp((double)(bits >> 32), -32)) - 1;
    int position = from % watched->window_tokens;
    int back = bits % 4 == 0 ? position : distance % (position + 1);
    return (glance){from - back, (float)distance};
}

/* Softmax feels only the differences between keys, as RoPE has turned them for a query. */
static ls_dense key_samples(ls_pile *pile, const ls_watched *watched, ls_dense keys, int width) {
    const ls_rope *rope = rope_of(watched);
    ls_dense samples = ls_zeros(pile, keys.rows, keys.columns);
    for (int row = 0; row < keys.rows; row++)
        for (int draw = 0; draw < 2; draw++) {
            glance at = draw_glance(watched, row, draw);
            float sign = draw ? -1 : 1, *to = &LS_AT(samples, row, 0);
            const float *key = &LS_AT(keys, at.token, 0);
            for (int pair = 0; pair < rope->pairs; pair++) {
                float angle = -at.distance * rope->frequencies[0][pair];
                float cosine = sign * cosf(angle), sine = sign * sinf(angle);
                for (int i = pair, j = i + rope->pairs; i < keys.columns; i += width, j += width) {
                    to[i] += key[i] * cosine - key[j] * sine;
                    to[j] += key[i] * sine + key[j] * cosine;
                }
            }
            for (int start = 0; start < keys.columns; start += width)
                for (int i = start + 2 * rope->pairs; i < start + width; i++)
                    to[i] += sign * key[i];
        }
    return samples;
}

/* The output projection sees means of values. */
static ls_dense value_samples(ls_pile *pile, const ls_watched *watched, ls_dense values) {
    ls_dense samples = ls_zeros(pile, values.rows, values.columns);
    for (int row = 0; row < values.rows; row++)
        for (int draw = 0; draw < BLENDED_VALUES; draw++)
            ls_add(ls_rows(samples, row, 1), 1.0F / BLENDED_VALUES,
                   ls_rows(values, draw_glance(watched, row, draw).token, 1));
    return samples;
}

/* A norm undoes any factor of a head. With this one it has nothing to do, on average. */
static void scale_as_normed(ls_pile *pile, const ls_watched *watched, ls_dense heads, int width) {
    ls_dense products = ls_product(pile, heads, watched->moments);
    for (int head = 0; head < heads.rows / width; head++) {
        ls_dense own = ls_head(heads, head, width);
        double square = ls_inner(ls_head(products, head, width), own) / watched->inputs.rows;
        if (square > 0)
            ls_scale(own, (float)sqrt(width / square));
    }
}

/* Heads with their norm's gain, if they have a norm. */
static ls_dense with_gain(ls_pile *pile, ls_dense heads, ls_norm norm) {
    ls_dense result = ls_scaled(pile, 1, heads);
    for (int row = 0; norm.gain && row < heads.rows; row++)
        ls_scale(ls_rows(result, row, 1), norm.gain[row % norm.width]);
    return result;
}

static ls_dense outputs_of(ls_pile *pile, const ls_watched *watched, ls_dense weights) {
    return ls_product(pile, watched->inputs, ls_turned(weights));
}

static ls_heads_seen see(ls_pile *pile, ls_dense samples, int width) {
    ls_heads_seen seen = {.spread = ls_gram(pile, samples),
                          .costs = ls_zeros(pile, samples.columns, width)};
    ls_scale(seen.spread, 1 / (float)samples.rows);
    return seen;
}

static ls_dense own_spread(const ls_heads_seen *seen, int head) {
    int width = seen->costs.columns;
    return ls_columns(ls_head(seen->spread, head, width), head * width, width);
}

static ls_dense covariance(ls_pile *pile, ls_dense samples) {
    ls_dense ones = ls_zeros(pile, 1, samples.rows);
    for (int i = 0; i < samples.rows; i++)
        ones.numbers[i] = 1;
    ls_dense sums = ls_product(pile, ones, samples), result = ls_gram(pile, samples);
    ls_add_product(result, -1 / (float)samples.rows, ls_turned(sums), sums);
    ls_scale(result, 1 / (float)samples.rows);
    return result;
}

/* A query head counts by how much its output varies. To lose all of its values costs that much, and
 * so does to lose all of its keys: softmax saturates, so large scores count no more than small
 * ones, down to those of variance 1, which makes 2 for a difference. */
static void add_costs(ls_pile *pile, const ls_watched *watched, const ls_projections *layer,
                      int head, ls_heads_seen *keys, ls_heads_seen *values) {
    size_t mark = pile->count;
    int width = layer->head_width, kv_head = head / queries_per_head(watched);
    ls_dense output = ls_scaled(pile, 1, ls_columns(layer->of[LS_OUTPUT], head * width, width));
    ls_scale_rows(output, watched->importance);
    ls_dense value_cost = ls_gram(pile, output);
    ls_dense attended = ls_columns(watched->attended, head * width, width);
    double worth = fmax(0, ls_inner(value_cost, covariance(pile, attended)));
    double all_values = ls_inner(value_cost, own_spread(values, kv_head));
    ls_add(ls_head(values->costs, kv_head, width), (float)(worth / (all_values + FLT_MIN)),
           value_cost);

    ls_dense queries =
        with_gain(pile, ls_head(layer->of[LS_QUERY], head, width), watched->layer->query_norm);
    ls_scale(queries, watched->layer->config->score_scale / sqrtf((float)watched->inputs.rows));
    ls_dense key_cost =
        ls_product(pile, ls_product(pile, queries, watched->moments), ls_turned(queries));
    double all_keys = ls_inner(key_cost, own_spread(keys, kv_head));
    ls_add(ls_head(keys->costs, kv_head, width), (float)(worth / (all_keys + 2)), key_cost);
    ls_pile_cut(pile, mark);
}

/* old = new * result, by least squares, for an old head and the one that it was merged into. */
static ls_dense guesses(ls_pile *pile, ls_dense old_samples, ls_dense new_samples, int head,
                        int group, int width) {
    ls_dense known = ls_columns(new_samples, group * width, width);
    ls_dense shared =
        ls_product(pile, ls_turned(known), ls_columns(old_samples, head * width, width));
    return ls_solve(pile, ls_gram(pile, known), shared, LS_SLIGHT_RIDGE);
}

/* Under a norm, all that queries can do without changing their scale is to negate pairs. */
static void keep_signs(ls_dense map, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float sign = LS_AT(map, i, i) + LS_AT(map, pairs + i, pairs + i) < 0 ? -1 : 1;
        for (int row = i; row < map.rows; row += pairs) {
            ls_scale(ls_rows(map, row, 1), 0);
            LS_AT(map, row, row) = sign;
        }
    }
}

void ls_merge_heads(ls_pile *pile, const ls_watched *watched, int kv_heads,
                    ls_projections *projections) {
    const ls_config *config = watched->config;
    ls_norm key_norm = watched->layer->key_norm;
    ls_dense *of = projections->of;
    int width = projections->head_width, members = config->kv_heads / kv_heads;
    if (key_norm.gain) {
        scale_as_normed(pile, watched, of[LS_QUERY], width);
        scale_as_normed(pile, watched, of[LS_KEY], width);
    }
    ls_dense all_keys = outputs_of(pile, watched, with_gain(pile, of[LS_KEY], key_norm));
    ls_dense old_keys = key_samples(pile, watched, all_keys, width);
    ls_dense old_values = value_samples(pile, watched, outputs_of(pile, watched, of[LS_VALUE]));
    ls_heads_seen keys = see(pile, old_keys, width), values = see(pile, old_values, width);
    keys.pairs = rope_of(watched)->pairs;
    keys.normed = key_norm.gain;
    for (int head = 0; head < config->query_heads; head++)
        add_costs(pile, watched, projections, head, &keys, &values);

    const int *order = ls_group_heads(pile, &keys, &values, members);
    ls_dense key_mixing = ls_mixing(pile, &keys, order, members);
    ls_dense value_mixing = ls_mixing(pile, &values, order, members);
    of[LS_KEY] = ls_product(pile, key_mixing, of[LS_KEY]);
    of[LS_VALUE] = ls_product(pile, value_mixing, of[LS_VALUE]);

    ls_dense new_keys =
        key_samples(pile, watched, ls_product(pile, all_keys, ls_turned(key_mixing)), width);
    ls_dense new_values = ls_product(pile, old_values, ls_turned(value_mixing));
    ls_dense queries = ls_scaled(pile, 1, of[LS_QUERY]);
    ls_dense outputs = ls_scaled(pile, 1, ls_turned(of[LS_OUTPUT]));
    for (int place = 0, each = queries_per_head(watched); place < config->kv_heads; place++) {
        int old = order[place], group = place / members;
        ls_dense key_map = guesses(pile, old_keys, new_keys, old, group, width);
        ls_dense value_map = guesses(pile, old_values, new_values, old, group, width);
        if (keys.normed)
            keep_signs(key_map, keys.pairs);
        for (int i = 0; i < each; i++) {
            ls_put(ls_head(of[LS_QUERY], place * each + i, width),
                   ls_product(pile, key_map, ls_head(queries, old * each + i, width)));
            ls_put(ls_head(ls_turned(of[LS_OUTPUT]), place * each + i, width),
                   ls_product(pile, value_map, ls_head(outputs, old * each + i, width)));
        }
    }
}
