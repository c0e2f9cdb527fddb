#include "engine/convert/output.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"

enum { PIECE_BYTES = 4 << 20 };

typedef struct {
    const ls_tensor *source;
    enum { COPIED, TURNED, REPLACED, DROPPED } fate;
    json_t *shape;
    int shard;
    int64_t start_bytes, bytes, written_bytes; /* within the shard's data */
} entry;

typedef struct {
    char name[48];
    int file;
    char *header; /* with its length before it */
    int64_t header_bytes, data_bytes;
} shard;

struct ls_output {
    entry *entries; /* as they lie in the source */
    size_t count;
    json_t *numbers; /* of the entries, by name */
    shard *shards;
    int shard_count;
    const ls_folder *folder;
};

static int by_place(const void *first, const void *second) {
    const ls_tensor *a = ((const entry *)first)->source, *b = ((const entry *)second)->source;
    int order = strcmp(a->path, b->path);
    return order ? order
                 : (a->offset_bytes > b->offset_bytes) - (a->offset_bytes < b->offset_bytes);
}

ls_output *ls_output_create(const ls_checkpoint *source) {
    ls_output *self = ls_alloc(1, sizeof *self);
    while (ls_checkpoint_tensor(source, self->count))
        self->count++;
    self->entries = ls_alloc(self->count, sizeof(entry));
    for (size_t i = 0; i < self->count; i++) {
        const ls_tensor *tensor = ls_checkpoint_tensor(source, i);
        self->entries[i] = (entry){
            .source = tensor, .shape = json_loads(tensor->shape, 0, NULL), .bytes = tensor->bytes};
    }
    qsort(self->entries, self->count, sizeof(entry), by_place);
    self->numbers = json_object();
    for (size_t i = 0; i < self->count; i++) {
        entry *one = &self->entries[i];
        self->shard_count += i == 0 || one->source->file != one[-1].source->file;
        one->shard = self->shard_count - 1;
        json_object_set_new(self->numbers, one->source->name, json_integer((json_int_t)i));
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
    json_decref(output->numbers);
    free(output->entries);
    free(output->shards);
    free(output);
}

static entry *find(const ls_output *self, const char *name) {
    json_t *number = json_object_get(self->numbers, name);
    return number ? &self->entries[json_integer_value(number)] : NULL;
}

static int number_bytes(const entry *one) {
    return one->source->type == LS_FP32 ? 4 : 2;
}

static int side(const entry *one, int axis) {
    return (int)json_integer_value(json_array_get(one->shape, axis));
}

void ls_output_replace(ls_output *output, const char *name, int rows, int columns) {
    entry *one = find(output, name);
    if (!one)
        return;
    json_decref(one->shape);
    one->shape = rows ? json_pack("[ii]", rows, columns) : json_pack("[i]", columns);
    one->bytes = (int64_t)LS_MAX(rows, 1) * columns * number_bytes(one);
    one->fate = REPLACED;
}

void ls_output_turn(ls_output *output, const char *name) {
    entry *one = find(output, name);
    if (!one)
        return;
    ls_output_replace(output, name, side(one, 1), side(one, 0));
    one->fate = TURNED;
}

void ls_output_drop(ls_output *output, const char *name) {
    entry *one = find(output, name);
    if (one)
        one->fate = DROPPED;
}

static bool lay_out(ls_output *self, int index, json_t *weight_map, ls_error *error) {
    shard *to = &self->shards[index];
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    bool ok = true;
    for (entry *one = self->entries; ok && one < self->entries + self->count; one++) {
        if (one->shard != index || one->fate == DROPPED)
            continue;
        one->start_bytes = to->data_bytes;
        to->data_bytes += one->bytes;
        json_object_set_new(weight_map, one->source->name, json_string(to->name));
        json_t *record =
            json_pack("{s:s, s:O, s:[II]}", "dtype", one->source->type_name, "shape", one->shape,
                      "data_offsets", (json_int_t)one->start_bytes, (json_int_t)to->data_bytes);
        ok = json_object_set_new(header, one->source->name, record) == 0 ||
             ls_fail(error, "%s: the tensor %s has too many dimensions", one->source->path,
                     one->source->name);
    }
    /* Spaces fill it up, so that the numbers are aligned. */
    uint64_t text_bytes = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t padded_bytes = LS_ROUND_UP(text_bytes, sizeof(uint64_t));
    to->header_bytes = (int64_t)(sizeof padded_bytes + padded_bytes);
    to->header = memset(ls_alloc(to->header_bytes, 1), ' ', to->header_bytes);
    memcpy(to->header, &padded_bytes, sizeof padded_bytes);
    json_dumpb(header, to->header + sizeof padded_bytes, text_bytes, JSON_COMPACT);
    json_decref(header);
    return ok;
}

/* A full disk shows now, not after hours of work, wherever the file system can set room aside. */
static bool reserve(const ls_output *self, shard *to, int64_t total_bytes, ls_error *error) {
    to->file = ls_folder_create_file(self->folder, to->name, error);
    if (to->file < 0)
        return false;
    if (fallocate(to->file, 0, 0, to->header_bytes + to->data_bytes) == 0 || errno == EOPNOTSUPP)
        return true;
    ls_folder_fail(self->folder, to->name, error);
    return ls_fail(error, "%s; the model needs %s", error->message, ls_size(total_bytes).text);
}

bool ls_output_open(ls_output *output, const ls_folder *folder, ls_error *error) {
    output->folder = folder;
    json_t *weight_map = json_object();
    json_int_t total_bytes = 0;
    bool ok = true;
    for (int i = 0; ok && i < output->shard_count; i++) {
        ok = lay_out(output, i, weight_map, error);
        total_bytes += output->shards[i].data_bytes;
    }
    for (int i = 0; ok && i < output->shard_count; i++)
        ok = reserve(output, &output->shards[i], total_bytes, error);
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", total_bytes, "weight_map",
                              weight_map);
    ok = ok && (output->shard_count == 1 ||
                ls_folder_add_json(folder, "model.safetensors.index.json", index, error));
    json_decref(index);
    return ok;
}

static bool append_bytes(const ls_output *self, entry *one, const void *data, size_t bytes,
                         ls_error *error) {
    const shard *to = &self->shards[one->shard];
    int64_t offset = to->header_bytes + one->start_bytes + one->written_bytes;
    one->written_bytes += (int64_t)bytes;
    return ls_write_at(to->file, offset, data, bytes) ||
           ls_folder_fail(self->folder, to->name, error);
}

/* Of a magnitude below 65520. Rounds to nearest, ties to even. */
static uint16_t narrow_fp16(float value) {
    int exponent = LS_MAX(ilogbf(value), -14);
    int steps = (int)rintf(scalbnf(fabsf(value), 10 - exponent));
    return (uint16_t)((signbit(value) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps));
}

bool ls_output_append(ls_output *output, const char *name, ls_dense rows, ls_error *error) {
    entry *one = find(output, name);
    ls_number_type type = one->source->type;
    float limit = type == LS_FP16 ? 65520 : type == LS_BF16 ? 0x1.ffp127F : INFINITY;
    size_t count = (size_t)rows.rows * rows.columns, at = 0;
    void *numbers = ls_alloc(count, number_bytes(one));
    bool ok = true;
    for (int row = 0; ok && row < rows.rows; row++)
        for (int column = 0; ok && column < rows.columns; column++, at++) {
            float value = LS_AT(rows, row, column);
            if (!(fabsf(value) < limit))
                ok = ls_fail(error, "the tensor %s would hold %g, which is no finite %s number",
                             name, value, one->source->type_name);
            else if (type == LS_FP32)
                ((float *)numbers)[at] = value;
            else
                ((uint16_t *)numbers)[at] =
                    type == LS_BF16 ? ls_to_bf16(value) : narrow_fp16(value);
        }
    ok = ok && append_bytes(output, one, numbers, count * number_bytes(one), error);
    free(numbers);
    return ok;
}

static bool write_turned(ls_output *self, const entry *one, ls_error *error) {
    ls_pile pile = {0};
    ls_dense stored = ls_zeros(&pile, side(one, 1), side(one, 0));
    bool ok = ls_tensor_read_floats(one->source, 0, one->source->elements, stored.numbers, error) &&
              ls_output_append(self, one->source->name, ls_turned(stored), error);
    ls_pile_cut(&pile, 0);
    return ok;
}

static bool write_copy(const ls_output *self, entry *one, ls_error *error) {
    void *piece = ls_resize(NULL, PIECE_BYTES, 1);
    bool ok = true;
    while (ok && one->written_bytes < one->bytes) {
        size_t bytes = LS_MIN(one->bytes - one->written_bytes, PIECE_BYTES);
        ok = ls_tensor_read_bytes(one->source, one->written_bytes, bytes, piece, error) &&
             append_bytes(self, one, piece, bytes, error);
    }
    free(piece);
    return ok;
}

bool ls_output_finish(ls_output *output, ls_progress progress, ls_error *error) {
    uint64_t done_bytes = 0, total_bytes = 0;
    for (int i = 0; i < output->shard_count; i++)
        total_bytes += output->shards[i].data_bytes;
    for (entry *one = output->entries; one < output->entries + output->count; one++) {
        if ((one->fate == COPIED && !write_copy(output, one, error)) ||
            (one->fate == TURNED && !write_turned(output, one, error)))
            return false;
        done_bytes += one->written_bytes;
        if (progress.report && one->written_bytes > 0)
            progress.report(progress.context, "weights", done_bytes, total_bytes);
    }
    for (shard *to = output->shards; to < output->shards + output->shard_count; to++)
        if (!ls_write_at(to->file, 0, to->header, to->header_bytes) || fsync(to->file) != 0)
            return ls_folder_fail(output->folder, to->name, error);
    return true;
}
