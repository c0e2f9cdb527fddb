/* Writes the converted checkpoint. A shard is one safetensors file, and an entry is one tensor,
 * whose `source` is the tensor of the same name in the original checkpoint. */
#include "engine/convert/output.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"

enum { COPY_CHUNK_BYTES = 4 << 20 };

/* A tensor of the new checkpoint. */
typedef struct {
    const ls_tensor *source;
    enum { COPIED, TRANSPOSED, REPLACED, DROPPED } action;
    json_t *shape;
    int shard;
    int64_t start_bytes, bytes, written_bytes; /* within the shard's data */
} tensor_entry;

/* One safetensors file of the new checkpoint. */
typedef struct {
    char name[48];
    int file;
    char *header; /* the JSON header, after its 8-byte length */
    int64_t header_bytes, data_bytes;
} shard;

struct ls_output {
    tensor_entry *entries; /* in the order of the source's files */
    size_t count;
    json_t *index_by_name; /* maps a tensor's name to its index in `entries` */
    shard *shards;
    int shard_count;
    const ls_folder *folder;
};

static int compare_file_position(const void *first, const void *second) {
    const ls_tensor *a = ((const tensor_entry *)first)->source,
                    *b = ((const tensor_entry *)second)->source;
    int order = strcmp(a->path, b->path);
    return order ? order
                 : (a->offset_bytes > b->offset_bytes) - (a->offset_bytes < b->offset_bytes);
}

ls_output *ls_output_create(const ls_checkpoint *source) {
    ls_output *self = ls_alloc(1, sizeof *self);
    while (ls_checkpoint_tensor(source, self->count))
        self->count++;
    self->entries = ls_alloc(self->count, sizeof(tensor_entry));
    for (size_t i = 0; i < self->count; i++) {
        const ls_tensor *tensor = ls_checkpoint_tensor(source, i);
        self->entries[i] = (tensor_entry){
            .source = tensor, .shape = json_loads(tensor->shape, 0, NULL), .bytes = tensor->bytes};
    }
    qsort(self->entries, self->count, sizeof(tensor_entry), compare_file_position);
    self->index_by_name = json_object();
    for (size_t i = 0; i < self->count; i++) {
        tensor_entry *entry = &self->entries[i];
        bool starts_file = i == 0 || entry->source->file != self->entries[i - 1].source->file;
        if (starts_file)
            self->shard_count++;
        entry->shard = self->shard_count - 1;
        json_object_set_new(self->index_by_name, entry->source->name, json_integer((json_int_t)i));
    }
    self->shards = ls_alloc(self->shard_count, sizeof(shard));
    for (int i = 0; i < self->shard_count; i++) {
        self->shards[i].file = -1;
        if (self->shard_count == 1)
            strcpy(self->shards[i].name, "model.safetensors");
        else
            snprintf(self->shards[i].name, sizeof self->shards[i].name,
                     "model-%05d-of-%05d.safetensors", i + 1, self->shard_count);
    }
    return self;
}

void ls_output_destroy(ls_output *output) {
    if (!output)
        return;
    for (size_t i = 0; i < output->count; i++)
        json_decref(output->entries[i].shape);
    for (int i = 0; i < output->shard_count; i++) {
        if (output->shards[i].file >= 0)
            close(output->shards[i].file);
        free(output->shards[i].header);
    }
    json_decref(output->index_by_name);
    free(output->entries);
    free(output->shards);
    free(output);
}

static tensor_entry *find_entry(const ls_output *self, const char *name) {
    json_t *index = json_object_get(self->index_by_name, name);
    return index ? &self->entries[json_integer_value(index)] : NULL;
}

static int element_bytes(const tensor_entry *entry) {
    return entry->source->type == LS_FP32 ? 4 : 2; /* the others are bf16 and fp16 */
}

static int dimension(const tensor_entry *entry, int axis) {
    return (int)json_integer_value(json_array_get(entry->shape, axis));
}

void ls_output_plan_replace(ls_output *output, const char *name, int rows, int columns) {
    tensor_entry *entry = find_entry(output, name);
    if (!entry)
        return;
    json_decref(entry->shape);
    entry->shape = rows ? json_pack("[ii]", rows, columns) : json_pack("[i]", columns);
    entry->bytes = (int64_t)LS_MAX(rows, 1) * columns * element_bytes(entry);
    entry->action = REPLACED;
}

void ls_output_plan_transpose(ls_output *output, const char *name) {
    tensor_entry *entry = find_entry(output, name);
    if (!entry)
        return;
    ls_output_plan_replace(output, name, dimension(entry, 1), dimension(entry, 0));
    entry->action = TRANSPOSED;
}

void ls_output_plan_drop(ls_output *output, const char *name) {
    tensor_entry *entry = find_entry(output, name);
    if (entry)
        entry->action = DROPPED;
}

/* Assigns offsets to the tensors of one shard, builds its header, and adds them to `weight_map`,
 * the index file's map from tensor name to file name. */
static bool lay_out_shard(ls_output *self, int index, json_t *weight_map, ls_error *error) {
    shard *file_shard = &self->shards[index];
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    bool ok = true;
    for (tensor_entry *entry = self->entries; ok && entry < self->entries + self->count; entry++) {
        if (entry->shard != index || entry->action == DROPPED)
            continue;
        entry->start_bytes = file_shard->data_bytes;
        file_shard->data_bytes += entry->bytes;
        json_object_set_new(weight_map, entry->source->name, json_string(file_shard->name));
        json_t *record = json_pack("{s:s, s:O, s:[II]}", "dtype", entry->source->type_name, "shape",
                                   entry->shape, "data_offsets", (json_int_t)entry->start_bytes,
                                   (json_int_t)file_shard->data_bytes);
        ok = json_object_set_new(header, entry->source->name, record) == 0 ||
             ls_fail(error, "%s: the tensor %s has too many dimensions", entry->source->path,
                     entry->source->name);
    }
    /* The header is padded with spaces, so that the tensor data is 8-byte aligned. */
    uint64_t text_bytes = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t padded_bytes = LS_ROUND_UP(text_bytes, sizeof(uint64_t));
    file_shard->header_bytes = (int64_t)(sizeof padded_bytes + padded_bytes);
    file_shard->header =
        memset(ls_alloc(file_shard->header_bytes, 1), ' ', file_shard->header_bytes);
    memcpy(file_shard->header, &padded_bytes, sizeof padded_bytes);
    json_dumpb(header, file_shard->header + sizeof padded_bytes, text_bytes, JSON_COMPACT);
    json_decref(header);
    return ok;
}

/* Creates a shard's file and reserves its space, where the file system can. A full disk then fails
 * now, and not after hours of work. `total_bytes`, the size of all the shards, is for the
 * message. */
static bool create_shard_file(const ls_output *self, shard *to, int64_t total_bytes,
                              ls_error *error) {
    to->file = ls_folder_create_file(self->folder, to->name, error);
    if (to->file < 0)
        return false;
    if (fallocate(to->file, 0, 0, to->header_bytes + to->data_bytes) == 0 || errno == EOPNOTSUPP)
        return true;
    ls_folder_write_error(self->folder, to->name, error);
    return ls_fail(error, "%s; the model needs %s", error->message, ls_size(total_bytes).text);
}

bool ls_output_open(ls_output *output, const ls_folder *folder, ls_error *error) {
    output->folder = folder;
    json_t *weight_map = json_object();
    json_int_t total_bytes = 0;
    bool ok = true;
    for (int i = 0; ok && i < output->shard_count; i++) {
        ok = lay_out_shard(output, i, weight_map, error);
        total_bytes += output->shards[i].data_bytes;
    }
    for (int i = 0; ok && i < output->shard_count; i++)
        ok = create_shard_file(output, &output->shards[i], total_bytes, error);
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", total_bytes, "weight_map",
                              weight_map);
    ok = ok && (output->shard_count == 1 ||
                ls_folder_add_json(folder, "model.safetensors.index.json", index, error));
    json_decref(index);
    return ok;
}

/* Writes the next bytes of a tensor, at their place in its shard's file. */
static bool append_bytes(const ls_output *self, tensor_entry *entry, const void *data, size_t bytes,
                         ls_error *error) {
    const shard *to = &self->shards[entry->shard];
    int64_t offset = to->header_bytes + entry->start_bytes + entry->written_bytes;
    entry->written_bytes += (int64_t)bytes;
    return ls_write_at(to->file, offset, data, bytes) ||
           ls_folder_write_error(self->folder, to->name, error);
}

/* Converts to fp16, rounding to nearest with ties to even. The magnitude must be below 65520. */
static uint16_t to_fp16(float value) {
    /* fp16 has 10 bits of fraction, and its lowest exponent, that of subnormals too, is -14. */
    int exponent = LS_MAX(ilogbf(value), -14);
    int mantissa = (int)rintf(scalbnf(fabsf(value), 10 - exponent));
    /* The exponent's bias is 15, of which the mantissa's leading bit supplies 1. */
    return (uint16_t)((signbit(value) ? 0x8000 : 0) | (((exponent + 14) << 10) + mantissa));
}

/* Returns the smallest magnitude that rounds to infinity in a type: its largest finite value plus
 * half a step. */
static float overflow_threshold(ls_number_type type) {
    if (type == LS_FP16)
        return 65520;
    return type == LS_BF16 ? 0x1.ffp127F : INFINITY;
}

bool ls_output_append(ls_output *output, const char *name, ls_dense rows, ls_error *error) {
    tensor_entry *entry = find_entry(output, name);
    ls_number_type type = entry->source->type;
    float limit = overflow_threshold(type);
    size_t count = (size_t)rows.rows * rows.columns, at = 0;
    void *elements = ls_alloc(count, element_bytes(entry));
    bool ok = true;
    for (int row = 0; ok && row < rows.rows; row++)
        for (int column = 0; ok && column < rows.columns; column++, at++) {
            float value = LS_AT(rows, row, column);
            if (!(fabsf(value) < limit))
                ok = ls_fail(error, "the tensor %s would hold %g, which is not a finite %s value",
                             name, value, entry->source->type_name);
            else if (type == LS_FP32)
                ((float *)elements)[at] = value;
            else
                ((uint16_t *)elements)[at] = type == LS_BF16 ? ls_to_bf16(value) : to_fp16(value);
        }
    ok = ok && append_bytes(output, entry, elements, count * element_bytes(entry), error);
    free(elements);
    return ok;
}

/* Writes the transpose of the source tensor. The entry's shape is already the transposed one. */
static bool write_transposed(ls_output *self, const tensor_entry *entry, ls_error *error) {
    ls_scratch scratch = {0};
    ls_dense untransposed = ls_zeros(&scratch, dimension(entry, 1), dimension(entry, 0));
    bool ok = ls_tensor_read_floats(entry->source, 0, entry->source->elements, untransposed.data,
                                    error) &&
              ls_output_append(self, entry->source->name, ls_transposed(untransposed), error);
    ls_scratch_free(&scratch);
    return ok;
}

static bool write_copy(const ls_output *self, tensor_entry *entry, ls_error *error) {
    void *chunk = ls_resize(NULL, COPY_CHUNK_BYTES, 1);
    bool ok = true;
    while (ok && entry->written_bytes < entry->bytes) {
        size_t bytes = LS_MIN(entry->bytes - entry->written_bytes, COPY_CHUNK_BYTES);
        ok = ls_tensor_read_bytes(entry->source, entry->written_bytes, bytes, chunk, error) &&
             append_bytes(self, entry, chunk, bytes, error);
    }
    free(chunk);
    return ok;
}

bool ls_output_finish(ls_output *output, ls_progress progress, ls_error *error) {
    uint64_t done_bytes = 0, total_bytes = 0;
    for (int i = 0; i < output->shard_count; i++)
        total_bytes += output->shards[i].data_bytes;
    for (tensor_entry *entry = output->entries; entry < output->entries + output->count; entry++) {
        if ((entry->action == COPIED && !write_copy(output, entry, error)) ||
            (entry->action == TRANSPOSED && !write_transposed(output, entry, error)))
            return false;
        done_bytes += entry->written_bytes;
        if (progress.report && entry->written_bytes > 0)
            progress.report(progress.context, "weights", done_bytes, total_bytes);
    }
    for (shard *to = output->shards; to < output->shards + output->shard_count; to++)
        if (!ls_write_at(to->file, 0, to->header, to->header_bytes) || fsync(to->file) != 0)
            return ls_folder_write_error(output->folder, to->name, error);
    return true;
}
