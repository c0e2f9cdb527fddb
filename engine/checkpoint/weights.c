#include "engine/checkpoint/weights.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/reading.h"
#include "engine/checkpoint/smoothing.h"

bool ls_weights_compare_head(const ls_model *model, bool *distinct, ls_error *error) {
    const ls_config *config = model->config;
    ls_checkpoint *checkpoint = model->specs.checkpoint;
    const ls_name names[2] = {
        ls_tensor_name(&model->specs, -1, config->names->embedding, 0, ".weight"),
        ls_tensor_name(&model->specs, -1, LS_HEAD_MODULE, 0, ".weight")};
    *distinct = false;
    if (!config->tied || !ls_checkpoint_find(checkpoint, names[0].text) ||
        !ls_checkpoint_find(checkpoint, names[1].text))
        return true;
    const ls_tensor *tensors[2];
    for (int i = 0; i < 2; i++) {
        tensors[i] = ls_checkpoint_claim(checkpoint, names[i].text, config->vocabulary,
                                         config->hidden, error);
        if (!tensors[i])
            return false;
    }
    ls_bf16 pieces[2][1 << 16] = {{0}};
    size_t at = (size_t)model->vocabulary.first * config->hidden;
    size_t end = at + (size_t)model->vocabulary.count * config->hidden;
    for (size_t count = 0; at < end && !*distinct; at += count) {
        count = LS_MIN(end - at, (size_t)LS_COUNT(pieces[0]));
        for (int i = 0; i < 2; i++)
            if (!ls_tensor_read(tensors[i], at, count, pieces[i], error))
                return false;
        *distinct = memcmp(pieces[0], pieces[1], count * sizeof(ls_bf16)) != 0;
    }
    return true;
}

/* Whether transformers, too, would have no use for a layer's tensor. */
static bool is_spare(const ls_config *config, long layer, const char *rest) {
    static const char *const endings[] = {
        ".inv_freq", ".attn.bias", ".attn.masked_bias", ".input_scale", ".input_scale_ub",
        ".k_scale",  ".v_scale",   ".q_scale",          ".kv_scale",    ".activation_scale"};
    if (layer < 0 || layer >= config->layers)
        return layer >= 0 && layer < config->layers + config->unused_layers;
    for (int i = 0; i < LS_COUNT(endings); i++) {
        const char *found = strstr(rest, endings[i]);
        if (found && strcmp(found, endings[i]) == 0)
            return true;
    }
    return config->layer[layer].kv_layer != layer &&
           (strstr(rest, ".self_attn.k_") || strstr(rest, ".self_attn.v_"));
}

bool ls_weights_check(const ls_model *model, ls_number_type *type, ls_error *error) {
    const ls_weight_specs *specs = &model->specs;
    *type = LS_BF16;
    for (size_t i = 0; i < specs->count; i++)
        if (!ls_check_weight_spec(specs, &specs->items[i], type, error))
            return false;

    ls_name layers = ls_tensor_name(specs, -1, model->config->names->layers, 0, ".");
    const ls_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = ls_checkpoint_tensor(specs->checkpoint, i)); i++) {
        if (tensor->claimed || strstr(tensor->name, layers.text) != tensor->name)
            continue;
        char *rest = NULL;
        long layer = strtol(tensor->name + strlen(layers.text), &rest, 10);
        if (!is_spare(model->config, layer, rest))
            return ls_fail(error, "%s has the tensor %s, for which config.json gives no use",
                           tensor->path, tensor->name);
    }
    return true;
}

/* Two staging buffers take turns, so that reading overlaps with copying to the device. */
typedef struct {
    const ls_model *model;
    ls_device *device;
    ls_error *error;
    void *staging[LS_FENCES];
    size_t staging_bytes;
    int turn;
    ls_progress progress;
    uint64_t done_bytes, total_bytes;
} loader;

static void *take_staging(loader *self) {
    self->turn = (self->turn + 1) % LS_FENCES;
    bool ready = self->device->kernels->wait(self->device, self->turn, self->error);
    return ready ? self->staging[self->turn] : NULL;
}

static bool upload_floats(loader *self, float *to, const float *values, int count) {
    void *staging = take_staging(self);
    if (!staging)
        return false;
    memcpy(staging, values, count * sizeof *values);
    self->device->kernels->upload(self->device, to, staging, count * sizeof *values);
    self->device->kernels->signal(self->device, self->turn);
    return true;
}

static bool load_vector(loader *self, const ls_weight_spec *spec) {
    float *values = ls_alloc(LS_MAX(spec->vector_length, LS_TILE), sizeof *values);
    bool ok = ls_read_vector(&self->model->specs, spec, values, self->error);
    if (spec->kind == LS_SCALAR)
        *spec->vector = values[0];
    else
        ok = ok && upload_floats(self, spec->vector, values, spec->vector_length);
    free(values);
    return ok;
}

static bool load_frequencies(loader *self, int kind) {
    const ls_rope *rope = &self->model->config->ropes[kind];
    float sets[LS_MAX_HEAD_WIDTH];
    for (int set = 0; set < 2; set++)
        memcpy(sets + set * rope->pairs, rope->frequencies[set], rope->pairs * sizeof *sets);
    return upload_floats(self, self->model->frequencies[kind], sets, 2 * rope->pairs);
}

static bool load_balance(loader *self, int index) {
    const ls_model *model = self->model;
    const ls_layer *layer = &model->layers[index];
    int count = (model->heads.query.count + model->heads.kv.count) * layer->head_width;
    float *factors = ls_alloc(count, sizeof *factors);
    bool ok = ls_smoothing_factors(model, index, factors, self->error) &&
              upload_floats(self, layer->smoothing, factors, count);
    free(factors);
    return ok;
}

/* Dummy numbers are whatever the staging buffers hold, so only 8-bit scales are written each time.
 */
static bool stage_rows(loader *self, const ls_weight_spec *spec, int item, int top, int rows,
                       char *staging) {
    ls_matrix matrix = spec->matrix;
    if (self->model->specs.checkpoint)
        return ls_read_rows(self->model, spec, matrix, item, top, rows, staging, self->error);
    float *scales = (float *)(staging + (size_t)rows * matrix.columns);
    for (int i = 0; i < rows * ls_row_scales(matrix); i++)
        scales[i] = 0x1p-13F;
    return true;
}

static bool randomise_staging(loader *self, bool eight_bit) {
    for (int turn = 0; turn < LS_FENCES; turn++) {
        ls_bf16 *staging = take_staging(self);
        if (!staging)
            return false;
        for (size_t i = 0; i < self->staging_bytes / sizeof *staging; i++) {
            int16_t bits = (int16_t)ls_random(turn, i);
            staging[i] = eight_bit ? (ls_bf16)(bits & 0xfefe) /* no NaN */
                                   : ls_to_bf16((float)bits * 0x1p-20F);
        }
    }
    return true;
}

static bool load_matrix(loader *self, const ls_weight_spec *spec, int item) {
    ls_matrix matrix = ls_stacked(spec->matrix, item);
    size_t row_bytes = ls_matrix_bytes(matrix) / matrix.rows;
    int most_rows = (int)(self->staging_bytes / row_bytes) / LS_TILE * LS_TILE;
    for (int top = 0; top < matrix.rows; top += most_rows) {
        int rows = LS_MIN(most_rows, matrix.rows - top);
        void *staging = take_staging(self);
        if (!staging || !stage_rows(self, spec, item, top, rows, staging))
            return false;
        self->device->kernels->upload_rows(self->device, matrix, top, rows, staging);
        self->device->kernels->signal(self->device, self->turn);
        self->done_bytes += rows * row_bytes;
        if (self->progress.report)
            self->progress.report(self->progress.context, "weights", self->done_bytes,
                                  self->total_bytes);
    }
    return true;
}

static bool load_matrices(loader *self, bool eight_bit) {
    const ls_weight_specs *specs = &self->model->specs;
    bool ok = specs->checkpoint || randomise_staging(self, eight_bit);
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if (ls_matrix_bytes(spec->matrix) > 0 && (spec->matrix.scale_columns > 0) == eight_bit)
            for (int item = 0; ok && item < spec->stack; item++)
                ok = load_matrix(self, spec, item);
    return ok;
}

static bool load_all(loader *self) {
    const ls_model *model = self->model;
    bool ok = load_frequencies(self, LS_FULL_CLASS) && load_frequencies(self, LS_WINDOW_CLASS);
    for (size_t i = 0; ok && i < model->specs.count; i++)
        ok = !model->specs.items[i].vector || load_vector(self, &model->specs.items[i]);
    for (int layer = 0; ok && layer < model->config->layers; layer++)
        ok = !model->layers[layer].smoothing || load_balance(self, layer);
    return ok && load_matrices(self, false) &&
           (!model->config->fp8.present || load_matrices(self, true));
}

bool ls_weights_load(const ls_model *model, ls_device *device, ls_progress progress,
                     ls_error *error) {
    const ls_kernels *kernels = device->kernels;
    loader self = {model, device, error, .staging_bytes = 4 << 20, .progress = progress};
    for (size_t i = 0; i < model->specs.count; i++) {
        const ls_weight_spec *spec = &model->specs.items[i];
        self.total_bytes += spec->stack * ls_matrix_bytes(spec->matrix);
        self.staging_bytes =
            LS_MAX(self.staging_bytes, sizeof(ls_bf16) * LS_TILE * spec->matrix.columns);
        self.staging_bytes = LS_MAX(self.staging_bytes, sizeof(float) * spec->vector_length);
    }
    char *staging = kernels->allocate_staging(device, LS_FENCES * self.staging_bytes, error);
    if (!staging)
        return false;
    for (int turn = 0; turn < LS_FENCES; turn++) {
        self.staging[turn] = staging + turn * self.staging_bytes;
        kernels->signal(device, turn);
    }
    bool ok = load_all(&self);
    ls_error later_error;
    for (int turn = 0; turn < LS_FENCES; turn++)
        ok = kernels->wait(device, turn, ok ? error : &later_error) && ok;
    kernels->release_staging(device, staging, LS_FENCES * self.staging_bytes);
    return ok;
}
