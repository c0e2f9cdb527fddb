#include "engine/checkpoint/smoothing.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/reading.h"

/* All zeros for an array that the layer lacks. Free the result. */
static float *read_vector(const ls_model *model, const float *array, int length, bool *ok,
                          ls_error *error) {
    float *values = ls_alloc(LS_ROUND_UP(length, LS_TILE), sizeof *values);
    if (array && *ok)
        *ok = ls_read_vector(&model->specs, ls_weight_spec_of(&model->specs, array), values, error);
    return values;
}

/* Channels that RoPE turns into each other must have one factor: that of the first of them. */
static int first_of_pair(const ls_rope *rope, int channel) {
    return channel < 2 * rope->pairs ? channel % rope->pairs : channel;
}

/* The mean square by which each pair of a head's channels differs from the page's anchor, were the
 * normed residual white noise. A bias cancels, except as far as it turns within a page. */
static bool estimate_pairs(const ls_model *model, const ls_layer *layer, int head, float *squares,
                           ls_error *error) {
    const ls_rope *rope = &model->config->ropes[layer->config->kind];
    ls_matrix form = layer->qkv.matrix;
    form.scale_columns = 0;
    int width = layer->head_width, top = (model->heads.query.count + head) * width;
    ls_bf16 *weights = ls_alloc((size_t)width * form.columns, sizeof *weights);
    bool ok = ls_read_rows(model, ls_weight_spec_of(&model->specs, form.data), form, 0, top, width,
                           weights, error);
    float *gains = read_vector(model, layer->attention_norm.gain, form.columns, &ok, error);
    float *biases = read_vector(model, layer->qkv.bias, form.rows, &ok, error);
    float *key_gains = read_vector(model, layer->key_norm.gain, width, &ok, error);
    for (int i = 0; ok && i < width; i++) {
        int pair = first_of_pair(rope, i);
        float frequency = pair < rope->pairs ? rope->frequencies[0][pair] : 0;
        float turned = biases[top + i] * fminf(1, frequency * LS_PAGE_TOKENS / 2),
              square = turned * turned;
        for (int k = 0; k < form.columns; k++) {
            float weight = ls_from_bf16(weights[(size_t)i * form.columns + k]) * gains[k];
            square += weight * weight;
        }
        squares[pair] += layer->key_norm.gain ? square * key_gains[i] * key_gains[i] : square;
    }
    free(weights);
    free(gains);
    free(biases);
    free(key_gains);
    return ok;
}

/* Brings the pairs that stand out by two times or more down to the geometric mean. The estimate is
 * too rough to be worth following for the others. */
static void choose_divisors(const ls_rope *rope, const float *squares, int width, float *divisors) {
    float mean_log = 0;
    for (int i = 0; i < width; i++)
        mean_log += log2f(fmaxf(squares[first_of_pair(rope, i)], 1e-12F)) / (float)width;
    for (int i = 0; i < width; i++) {
        float excess = floorf((log2f(squares[first_of_pair(rope, i)]) - mean_log) / 2);
        divisors[i] = exp2f(fminf(fmaxf(excess, 0), 20));
    }
}

bool ls_smoothing_factors(const ls_model *model, int layer, float *factors, ls_error *error) {
    const ls_config *config = model->config;
    const ls_layer *keys = &model->layers[config->layer[layer].kv_layer];
    ls_heads heads = model->heads;
    int width = config->head_widths[keys->config->kind],
        group = config->query_heads / config->kv_heads;
    for (int kv = 0; kv < heads.kv.count; kv++) {
        float squares[LS_MAX_HEAD_WIDTH] = {0}, divisors[LS_MAX_HEAD_WIDTH] = {0};
        if (model->specs.checkpoint && !estimate_pairs(model, keys, kv, squares, error))
            return false;
        choose_divisors(&config->ropes[keys->config->kind], squares, width, divisors);
        for (int i = 0; i < width; i++)
            factors[(heads.query.count + kv) * keys->head_width + i] = 1 / divisors[i];
        for (int query = 0; query < heads.query.count; query++)
            if ((heads.query.first + query) / group == heads.kv.first + kv)
                memcpy(factors + query * keys->head_width, divisors, width * sizeof *factors);
    }
    return true;
}
