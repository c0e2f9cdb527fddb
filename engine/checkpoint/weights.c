/* Checks a checkpoint against the model, and loads a rank's weights to the device.
 *
 * A weight spec says which slices of which tensors make up one of the rank's arrays. Values pass
 * through LS_FENCES (two) pinned staging buffers in turn. Each has a fence (a CUDA event) of the
 * same number: `signal` records it after an upload, and `wait` blocks until that upload has
 * finished. */
#include "engine/checkpoint/weights.h"

#include <stdlib.h>

#include "base/host.h"
#include "engine/checkpoint/reading.h"
#include "engine/checkpoint/slices.h"
#include "engine/checkpoint/smoothing.h"

bool ls_compare_lm_head_to_embedding(const ls_model *model, bool *distinct, ls_error *error) {
    const ls_config *config = model->config;
    const ls_weight_specs *specs = &model->specs;
    *distinct = false;
    if (!config->tied || !ls_has_module(specs, config->names->embedding))
        return true;
    ls_module head = {LS_NO_LAYER, LS_HEAD_MODULE, LS_NO_EXPERT, config->vocabulary,
                      config->hidden};
    ls_stored_matrix stored_head;
    if (!ls_find_stored_matrix(specs, head, &stored_head, error))
        return !ls_has_module(specs, LS_HEAD_MODULE);
    *distinct = stored_head.format != LS_FORMAT_BF16;

    ls_name name =
        ls_tensor_name(specs, LS_NO_LAYER, config->names->embedding, LS_NO_EXPERT, ".weight");
    const ls_tensor *embedding =
        ls_checkpoint_claim(specs->checkpoint, name.text, head.rows, head.columns, error);
    if (!embedding)
        return false;
    float chunks[2][1 << 15];
    size_t offset = (size_t)model->vocabulary.first * config->hidden;
    size_t end = offset + (size_t)model->vocabulary.count * config->hidden;
    for (size_t count = 0; offset < end && !*distinct; offset += count) {
        count = LS_MIN(end - offset, (size_t)LS_COUNT(chunks[0]));
        if (!ls_tensor_read_floats(embedding, offset, count, chunks[0], error) ||
            !ls_tensor_read_floats(stored_head.elements.tensor, offset, count, chunks[1], error))
            return false;
        bool differs = false;
        for (size_t i = 0; i < count; i++)
            differs |= ls_to_bf16(chunks[0][i]) != ls_to_bf16(chunks[1][i]);
        *distinct = differs;
    }
    return true;
}

static bool ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

/* Older quantising tools give every linear layer a bias, or zero points, that are all zeros. */
static bool is_zero_placeholder(const ls_config *config, const ls_tensor *tensor) {
    bool is_zero = config->quantisation.method &&
                   (ends_with(tensor->name, ".bias") || ends_with(tensor->name, "_zero_point"));
    static const char zeros[1 << 14];
    char chunk[sizeof zeros];
    for (size_t done = 0; is_zero && done < (size_t)tensor->bytes; done += sizeof chunk) {
        size_t bytes = LS_MIN(tensor->bytes - done, sizeof chunk);
        is_zero = ls_tensor_read_bytes(tensor, done, bytes, chunk, &(ls_error){0}) &&
                  memcmp(chunk, zeros, bytes) == 0;
    }
    return is_zero;
}

/* Whether an unused tensor of a layer is one that transformers ignores too: a buffer, a scale for
 * activations or the cache, a multi-token prediction layer, or the key and value weights of a layer
 * that shares another's cache. `rest` is the tensor's name after the layer's number. That number is
 * parsed from the name, so it may be out of range. */
static bool may_be_ignored(const ls_config *config, long layer, const char *rest) {
    static const char *const ignored_suffixes[] = {".inv_freq",
                                                   ".attn.bias",
                                                   ".attn.masked_bias",
                                                   ".attention.bias",
                                                   ".attention.masked_bias",
                                                   ".input_scale",
                                                   ".input_scale_ub",
                                                   ".k_scale",
                                                   ".v_scale",
                                                   ".q_scale",
                                                   ".kv_scale",
                                                   ".activation_scale",
                                                   ".input_zero_point",
                                                   ".weight_shape"};
    if (layer < 0 || layer >= config->layers)
        return layer >= 0 && layer < config->layers + config->mtp_layers;
    for (int i = 0; i < LS_COUNT(ignored_suffixes); i++)
        if (ends_with(rest, ignored_suffixes[i]))
            return true;
    return config->layer[layer].kv_layer != layer &&
           (strstr(rest, ".self_attn.k_") || strstr(rest, ".self_attn.v_"));
}

bool ls_weights_check(const ls_model *model, ls_number_type *type, ls_error *error) {
    const ls_weight_specs *specs = &model->specs;
    const char *file_refusal = model->config->quantisation.file_refusal.message;
    *type = LS_BF16;
    for (size_t i = 0; i < specs->count; i++)
        if (!ls_check_weight_spec(specs, &specs->items[i], type, error))
            return *file_refusal ? ls_fail(error, "%s; %s", error->message, file_refusal) : false;

    if (model->config->draft_head.kind == LS_MTP_HEAD)
        return true; /* the other tensors are its target's */

    /* Checking a spec marks its tensors as claimed, so those that remain are unexpected. */
    ls_name layers_prefix =
        ls_tensor_name(specs, LS_NO_LAYER, model->config->names->layers, LS_NO_EXPERT, ".");
    const ls_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = ls_checkpoint_tensor(specs->checkpoint, i)); i++) {
        if (tensor->claimed || strstr(tensor->name, layers_prefix.text) != tensor->name)
            continue;
        char *rest = NULL;
        long layer = strtol(tensor->name + strlen(layers_prefix.text), &rest, 10);
        if (ends_with(rest, ".act.scales"))
            return ls_fail(error,
                           "%s has the tensor %s: AWQ with scaled activations is not supported",
                           tensor->path, tensor->name);
        if (!may_be_ignored(model->config, layer, rest) &&
            !is_zero_placeholder(model->config, tensor))
            return ls_fail(error,
                           "%s has the tensor %s, for which the model in config.json has no use; "
                           "check that the config belongs to these weights",
                           tensor->path, tensor->name);
    }
    return true;
}

/* The loader's state. Two staging buffers alternate, so that reading a file overlaps with copying
 * to the device. Each buffer has the fence of the same number. */
typedef struct {
    const ls_weight_reader *reader;
    const ls_model *model;
    ls_device *device;
    ls_error *error;
    void *staging[LS_FENCES];
    size_t staging_bytes;
    int current_buffer; /* the one that is being filled */
    ls_progress progress;
    uint64_t done_bytes, total_bytes;
} loader;

/* Switches to the other staging buffer, once its last upload has finished. NULL on failure. */
static void *next_staging_buffer(loader *self) {
    self->current_buffer = (self->current_buffer + 1) % LS_FENCES;
    bool ready = self->device->kernels->wait(self->device, self->current_buffer, self->error);
    return ready ? self->staging[self->current_buffer] : NULL;
}

/* Queues a copy of host memory to the device address `to`, through a staging buffer. */
static bool upload(loader *self, void *to, const void *values, size_t bytes) {
    void *staging = next_staging_buffer(self);
    if (!staging)
        return false;
    memcpy(staging, values, bytes);
    self->device->kernels->upload(self->device, to, staging, bytes);
    self->device->kernels->signal(self->device, self->current_buffer);
    return true;
}

/* Reads a vector, such as a norm's gain or a bias, and uploads it. A scalar stays on the host. */
static bool load_vector(loader *self, const ls_weight_spec *spec) {
    float *values = ls_alloc(LS_MAX(spec->vector_length, LS_TILE), sizeof *values);
    bool ok = self->reader->read_vector(&self->model->specs, spec, values, self->error);
    if (spec->kind == LS_SCALAR)
        *spec->vector = values[0];
    else
        ok = ok && upload(self, spec->vector, values, spec->vector_length * sizeof *values);
    free(values);
    return ok;
}

/* Uploads the RoPE frequencies of the full-attention or the sliding-window layers (`kind`). There
 * are two sets, because LongRoPE has another for long sequences. */
static bool load_frequencies(loader *self, int kind) {
    const ls_rope *rope = &self->model->config->ropes[kind];
    float sets[LS_MAX_HEAD_WIDTH];
    for (int set = 0; set < 2; set++)
        memcpy(sets + set * rope->pairs, rope->frequencies[set], rope->pairs * sizeof *sets);
    return upload(self, self->model->frequencies[kind], sets, sizeof *sets * 2 * rope->pairs);
}

/* Computes and uploads layer `index`'s per-channel factors on queries and keys, which even out
 * outliers for an int8 KV cache. */
static bool load_smoothing(loader *self, int index) {
    const ls_model *model = self->model;
    const ls_layer *layer = &model->layers[index];
    int count = (model->heads.query.count + ls_own_kv_heads(model, layer->config->kind).count) *
                layer->head_width;
    float *factors = ls_alloc(count, sizeof *factors);
    bool ok = self->reader->smoothing_factors(model, index, factors, self->error) &&
              upload(self, layer->smoothing, factors, count * sizeof *factors);
    free(factors);
    return ok;
}

/* Uploads the `column_order` of each matrix in a spec's stack. */
static bool load_column_orders(loader *self, const ls_weight_spec *spec) {
    bool ok = true;
    for (int expert = 0; ok && expert < spec->stack; expert++) {
        ls_matrix matrix = ls_stacked(spec->matrix, expert);
        int32_t *order = ls_column_order(&self->model->specs, spec, expert, self->error);
        ok = order && upload(self, (void *)matrix.column_order, order,
                             matrix.gathered_columns * sizeof *order);
        free(order);
    }
    return ok;
}

/* Returns how many of a spec's rows are staged at a time. Some rows of a column-major tensor, as
 * AWQ's and GPTQ's are, make a short read in each column, so such tensors take larger chunks. */
static int chunk_rows(const ls_weight_specs *specs, const ls_weight_spec *spec) {
    enum { CHUNK_BYTES = 4 << 20, COLUMN_MAJOR_CHUNK_BYTES = 32 << 20 };
    ls_stored_matrix stored;
    bool is_column_major = specs->checkpoint && !spec->quantises_on_load &&
                           ls_find_stored_matrix(specs, ls_source_module(spec, 0, LS_NO_EXPERT),
                                                 &stored, &(ls_error){0}) &&
                           stored.elements.order != LS_ROW_MAJOR;
    size_t rows = (is_column_major ? COLUMN_MAJOR_CHUNK_BYTES : CHUNK_BYTES) /
                  ls_staged_row_bytes(spec->matrix);
    return (int)LS_MIN(LS_MAX(rows / LS_TILE, 1) * LS_TILE, (size_t)spec->matrix.rows);
}

/* Lets the reader fill each staging buffer in advance, if it has such a hook. Dummy weights use it
 * to generate their random values only once. */
static bool prepare_staging(loader *self, bool quantised) {
    for (int buffer = 0; self->reader->prepare_staging && buffer < LS_FENCES; buffer++) {
        void *staging = next_staging_buffer(self);
        if (!staging)
            return false;
        self->reader->prepare_staging(staging, self->staging_bytes, buffer, quantised);
    }
    return true;
}

/* Loads matrix `stack_index` of a spec, which has one for each expert or head or else just one, in
 * chunks of rows that fit a staging buffer. */
static bool load_matrix(loader *self, const ls_weight_spec *spec, int stack_index) {
    ls_matrix matrix = ls_stacked(spec->matrix, stack_index);
    size_t row_bytes = ls_staged_row_bytes(matrix);
    int chunk = chunk_rows(&self->model->specs, spec);
    for (int first_row = 0; first_row < matrix.rows; first_row += chunk) {
        int rows = LS_MIN(chunk, matrix.rows - first_row);
        void *staging = next_staging_buffer(self);
        if (!staging || !self->reader->read_rows(self->model, spec, matrix, stack_index, first_row,
                                                 rows, staging, self->error))
            return false;
        self->device->kernels->upload_rows(self->device, matrix, first_row, rows, staging);
        self->device->kernels->signal(self->device, self->current_buffer);
        self->done_bytes += rows * row_bytes;
        if (self->progress.report)
            self->progress.report(self->progress.context, "weights", self->done_bytes,
                                  self->total_bytes);
    }
    return true;
}

/* Loads either all the quantised matrices or all the bf16 ones. */
static bool load_matrices(loader *self, bool quantised) {
    const ls_weight_specs *specs = &self->model->specs;
    bool ok = true, is_prepared = false;
    for (const ls_weight_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        if (ls_matrix_bytes(spec->matrix) > 0 && ls_is_quantised(spec->matrix) == quantised) {
            ok = ok && (is_prepared || prepare_staging(self, quantised));
            is_prepared = true;
            for (int stack_index = 0; ok && stack_index < spec->stack; stack_index++)
                ok = load_matrix(self, spec, stack_index);
        }
    return ok;
}

/* Loads the RoPE frequencies, the vectors and column orders, any int8 KV smoothing factors, and
 * then the matrices. */
static bool load_all(loader *self) {
    const ls_model *model = self->model;
    bool ok =
        load_frequencies(self, LS_FULL_ATTENTION) && load_frequencies(self, LS_SLIDING_WINDOW);
    for (size_t i = 0; ok && i < model->specs.count; i++)
        ok = !model->specs.items[i].vector || load_vector(self, &model->specs.items[i]);
    for (size_t i = 0; ok && i < model->specs.count; i++)
        ok = !model->specs.items[i].matrix.gathered_columns ||
             load_column_orders(self, &model->specs.items[i]);
    for (int layer = 0; ok && layer < model->config->layers; layer++)
        ok = !model->layers[layer].smoothing || load_smoothing(self, layer);
    return ok && load_matrices(self, /*quantised=*/false) &&
           load_matrices(self, /*quantised=*/true);
}

bool ls_weights_load_from(const ls_weight_reader *reader, const ls_model *model, ls_device *device,
                          ls_progress progress, ls_error *error) {
    const ls_kernels *kernels = device->kernels;
    loader self = {.reader = reader,
                   .model = model,
                   .device = device,
                   .error = error,
                   .staging_bytes = 4 << 20,
                   .progress = progress};
    /* A staging buffer must hold a chunk of any matrix, and any whole vector or column order. */
    for (size_t i = 0; i < model->specs.count; i++) {
        const ls_weight_spec *spec = &model->specs.items[i];
        self.total_bytes += ls_staged_row_bytes(spec->matrix) * spec->matrix.rows * spec->stack;
        size_t bytes = sizeof(float) * spec->vector_length;
        if (ls_matrix_bytes(spec->matrix) > 0)
            bytes = ls_staged_row_bytes(spec->matrix) * chunk_rows(&model->specs, spec);
        self.staging_bytes = LS_MAX(self.staging_bytes, LS_ROUND_UP(bytes, 256));
    }
    char *staging = kernels->allocate_staging(device, LS_FENCES * self.staging_bytes, error);
    if (!staging)
        return false;
    for (int buffer = 0; buffer < LS_FENCES; buffer++) {
        self.staging[buffer] = staging + buffer * self.staging_bytes;
        kernels->signal(device, buffer); /* so that the first wait has a fence to wait for */
    }
    bool ok = load_all(&self);
    /* Uploads must finish before the staging is released, even after a failure. The first error is
     * kept. */
    ls_error later_error;
    for (int buffer = 0; buffer < LS_FENCES; buffer++)
        ok = kernels->wait(device, buffer, ok ? error : &later_error) && ok;
    kernels->release_staging(device, staging, LS_FENCES * self.staging_bytes);
    return ok;
}

bool ls_weights_load(const ls_model *model, ls_device *device, ls_progress progress,
                     ls_error *error) {
    static const ls_weight_reader reader = {.read_vector = ls_read_vector,
                                            .read_rows = ls_read_rows,
                                            .smoothing_factors = ls_smoothing_factors};
    return ls_weights_load_from(&reader, model, device, progress, error);
}
