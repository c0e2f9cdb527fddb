/* Estimates the per-channel factors that even out a key's outlier channels for an int8 KV cache. A
 * channel is one element of a head. The cache quantises a key's distance from a zero point that the
 * keys of a page share. A weight spec says where in the checkpoint a device array comes from. */
#include "engine/checkpoint/smoothing.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/reading.h"

/* Reads from the checkpoint the vector whose device copy is `device_vector`; all zeros if that is
 * NULL. It reads only while *ok is set, and clears it on failure. The caller frees the result. */
static float *read_vector_or_zeros(const ls_model *model, const float *device_vector, int length,
                                   bool *ok, ls_error *error) {
    float *values = ls_alloc(LS_ROUND_UP(length, LS_TILE), sizeof *values);
    if (device_vector && *ok)
        *ok = ls_read_vector(&model->specs, ls_find_weight_spec(&model->specs, device_vector),
                             values, error);
    return values;
}

/* Two channels that RoPE rotates together must share a factor. They are `rope->pairs` apart.
 * Returns the first of the channel's pair, or the channel itself if it is not rotated. */
static int first_of_pair(const ls_rope *rope, int channel) {
    return channel < 2 * rope->pairs ? channel % rope->pairs : channel;
}

/* Estimates, for each RoPE pair of channels of this rank's KV head `head`, the mean square distance
 * of a key from its page's zero point, taking the layer's normalised input for white noise. The
 * key's bias cancels against the zero point, except as far as RoPE rotates it within a page.
 * `variances` must be zeroed, and is indexed by a pair's first channel. */
static bool estimate_key_variances(const ls_model *model, const ls_layer *layer, int head,
                                   float *variances, ls_error *error) {
    const ls_rope *rope = &model->config->ropes[layer->config->kind];
    ls_matrix layout = layer->qkv.matrix;
    layout = (ls_matrix){.data = layout.data, .rows = layout.rows, .columns = layout.columns};
    int width = layer->head_width, first_row = (model->heads.query.count + head) * width;
    ls_bf16 *key_weights = ls_alloc((size_t)width * layout.columns, sizeof *key_weights);
    bool ok = ls_read_rows(model, ls_find_weight_spec(&model->specs, layout.data), layout,
                           /*stack_index=*/0, first_row, width, key_weights, error);
    float *input_gains =
        read_vector_or_zeros(model, layer->attention_norm.gain, layout.columns, &ok, error);
    float *biases = read_vector_or_zeros(model, layer->qkv.bias, layout.rows, &ok, error);
    /* A norm across heads has gains for each of the rank's heads. */
    const float *key_norm =
        layer->all_keys_norm.gain ? layer->all_keys_norm.gain : layer->key_norm.gain;
    int first_gain = layer->all_keys_norm.gain ? head * width : 0;
    float *key_gains = read_vector_or_zeros(model, key_norm, layout.rows, &ok, error);
    for (int i = 0; ok && i < width; i++) {
        int pair = first_of_pair(rope, i);
        float frequency = pair < rope->pairs ? rope->frequencies[LS_MAIN_SET][pair] : 0;
        /* The angle across half a page is about the fraction of the bias that is left. */
        float rotated_bias = biases[first_row + i] * fminf(1, frequency * LS_PAGE_TOKENS / 2);
        float variance = rotated_bias * rotated_bias;
        for (int k = 0; k < layout.columns; k++) {
            float weight = ls_from_bf16(key_weights[(size_t)i * layout.columns + k]) *
                           (layer->attention_norm.gain ? input_gains[k] : 1);
            variance += weight * weight;
        }
        float gain = key_norm ? key_gains[first_gain + i] : 1;
        variances[pair] += variance * gain * gain;
    }
    free(key_weights);
    free(input_gains);
    free(biases);
    free(key_gains);
    return ok;
}

/* Chooses a power of two to divide each of a key's `width` channels by. It brings an outlier pair,
 * whose standard deviation is at least twice the geometric mean, down towards that mean. The
 * estimate is too rough to be worth following for the other pairs, which get 1. */
static void choose_divisors(const ls_rope *rope, const float *variances, int width,
                            float *divisors) {
    /* The 1e-12 keeps a logarithm finite. Half the logarithm of a variance is that of the standard
     * deviation. No divisor exceeds 2^20. */
    float mean_log_variance = 0;
    for (int i = 0; i < width; i++)
        mean_log_variance += log2f(fmaxf(variances[first_of_pair(rope, i)], 1e-12F)) / (float)width;
    for (int i = 0; i < width; i++) {
        float excess_log2 =
            floorf((log2f(variances[first_of_pair(rope, i)]) - mean_log_variance) / 2);
        divisors[i] = exp2f(fminf(fmaxf(excess_log2, 0), 20));
    }
}

/* A layer that shares another's KV cache takes its factors from that layer's keys. */
bool ls_smoothing_factors(const ls_model *model, int layer, float *factors, ls_error *error) {
    const ls_config *config = model->config;
    const ls_layer *cache_owner = &model->layers[config->layer[layer].kv_layer];
    ls_heads heads = model->heads;
    int kind = cache_owner->config->kind, width = config->head_widths[kind];
    int queries_per_kv = config->query_heads / ls_kv_heads_of_class(config, kind);
    heads.kv = ls_own_kv_heads(model, kind);
    for (int kv_head = 0; kv_head < heads.kv.count; kv_head++) {
        float variances[LS_MAX_HEAD_WIDTH] = {0}, divisors[LS_MAX_HEAD_WIDTH] = {0};
        if (!estimate_key_variances(model, cache_owner, kv_head, variances, error))
            return false;
        choose_divisors(&config->ropes[kind], variances, width, divisors);
        for (int i = 0; i < width; i++)
            factors[(heads.query.count + kv_head) * cache_owner->head_width + i] = 1 / divisors[i];
        for (int query_head = 0; query_head < heads.query.count; query_head++)
            if ((heads.query.first + query_head) / queries_per_kv == heads.kv.first + kv_head)
                memcpy(factors + query_head * cache_owner->head_width, divisors,
                       width * sizeof *factors);
    }
    return true;
}
