/* Generating billions of random numbers would be slow. So the loader's staging buffers are filled
 * once, and the same random bytes are uploaded for every matrix. */
#include "engine/measure/dummy_weights.h"

#include "engine/checkpoint/quantise.h"
#include "engine/checkpoint/reading.h"

/* Fills a staging buffer with bf16 weights between -1/32 and 1/32, or with bytes that are random
 * weights in every quantised format. The buffer's number is the seed. */
static void fill_staging_randomly(void *staging, size_t bytes, int buffer, bool quantised) {
    ls_bf16 *words = staging;
    for (size_t i = 0; i < bytes / sizeof *words; i++) {
        uint16_t bits = (uint16_t)ls_random(buffer, i);
        /* A byte whose low 7 bits are all set would be NaN in e4m3, so it loses the last one. */
        uint16_t nan_bytes = ((bits & 0x7f7f) + 0x0101) >> 7 & 0x0101;
        words[i] = quantised ? bits ^ nan_bytes : ls_to_bf16((float)(int16_t)bits * 0x1p-20F);
    }
}

/* Stands in for reading `rows` rows of a matrix, and leaves the random weights in the staging
 * buffer. Only a quantised matrix's scales, which follow its weights there, have to be written. */
static bool stage_dummy_rows(const ls_model *model, const ls_weight_spec *spec, ls_matrix layout,
                             int stack_index, int first_row, int rows, void *staging,
                             ls_error *error) {
    (void)model, (void)spec, (void)stack_index, (void)first_row, (void)error;
    ls_staged_rows staged = ls_staged_rows_at(layout, rows, staging);
    float scale = ls_scale_for_random_elements(layout.format);
    for (int i = 0; i < rows * staged.row_scales; i++)
        staged.scales[i] = scale;
    return true;
}

/* Stands in for reading a vector: gains are 1 and biases are 0. The vector consists of runs of real
 * elements, usually one for each head, and the padding around them stays 0. */
static bool fill_neutral_vector(const ls_weight_specs *specs, const ls_weight_spec *spec,
                                float *values, ls_error *error) {
    (void)specs, (void)error;
    for (int source = 0; source < spec->source_count; source++) {
        ls_tensor_slice slice = spec->sources[source].rows;
        for (int run = 0; run < slice.runs; run++, values += slice.padded_run_length)
            for (int i = 0; i < slice.run_length; i++)
                values[slice.leading_zeros + i] = ls_neutral_value(spec);
    }
    return true;
}

/* Writes layer `index`'s per-channel factors on queries and keys, which even out outliers for an
 * int8 KV cache. Random weights have no outliers, so every factor is 1. */
static bool fill_neutral_smoothing(const ls_model *model, int index, float *factors,
                                   ls_error *error) {
    (void)error;
    const ls_layer *layer = &model->layers[index];
    int width = model->config->head_widths[layer->config->kind];
    int kv_heads = ls_own_kv_heads(model, layer->config->kind).count;
    for (int head = 0; head < model->heads.query.count + kv_heads; head++)
        for (int i = 0; i < width; i++)
            factors[head * layer->head_width + i] = 1;
    return true;
}

bool ls_dummy_weights_load(const ls_model *model, ls_device *device, ls_progress progress,
                           ls_error *error) {
    static const ls_weight_reader reader = {.read_vector = fill_neutral_vector,
                                            .read_rows = stage_dummy_rows,
                                            .smoothing_factors = fill_neutral_smoothing,
                                            .prepare_staging = fill_staging_randomly};
    return ls_weights_load_from(&reader, model, device, progress, error);
}
