/* Reads safetensors files. A shard here is one file of the checkpoint, not a rank's part of a
 * model. */
#include "engine/checkpoint/checkpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fields.h"
#include "base/host.h"
#include "engine/config/other_formats.h"
#include "engine/hub/shard_index.h"

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000 }; /* the format's own limit */
enum { HASHED_PIECE_BYTES = 1 << 18 };

static const struct {
    const char *name;
    int bytes;
} dtypes[] = {[LS_BF16] = {"BF16", 2},
              [LS_FP16] = {"F16", 2},
              [LS_FP32] = {"F32", 4},
              [LS_FP8] = {"F8_E4M3", 1}};

typedef struct {
    char *path;
    int file;
    int64_t data_start, file_bytes;
} shard;

struct ls_checkpoint {
    shard *shards;
    size_t shard_count, shard_capacity;
    ls_tensor *tensors;
    size_t tensor_count, tensor_capacity;
    json_t *index_by_name;  /* a hash table from a tensor's name to its index in `tensors` */
    ls_tensor_hash *hashes; /* [tensor], or NULL */
};

static bool read_bytes(int file, const char *path, int64_t offset, size_t bytes, void *to,
                       ls_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file, (char *)to + done, bytes - done, offset + (int64_t)done);
        if (got == 0)
            return ls_fail(error, "%s is cut short; download it again", path);
        if (got < 0 && errno != EINTR)
            return ls_fail(error, "cannot read %s: %s", path, strerror(errno));
        done += LS_MAX(got, 0);
    }
    return true;
}

/* A safetensors file starts with the 64-bit length of a JSON header, which the data follows.
 * Returns the header, or NULL on failure, and sets the shard's sizes. */
static json_t *read_header(shard *shard_file, ls_error *error) {
    struct stat status;
    uint64_t header_bytes = 0;
    if (shard_file->file < 0 || fstat(shard_file->file, &status) != 0) {
        ls_error_set(error, "cannot open %s: %s", shard_file->path, strerror(errno));
        return NULL;
    }
    if (!read_bytes(shard_file->file, shard_file->path, 0, sizeof header_bytes, &header_bytes,
                    error))
        return NULL;
    if (header_bytes > MAX_HEADER_BYTES) {
        bool is_lfs_pointer = memcmp(&header_bytes, "version ", sizeof header_bytes) == 0;
        ls_error_set(error, "%s is not a safetensors file%s", shard_file->path,
                     is_lfs_pointer ? " but a Git LFS pointer; run git lfs pull" : "");
        return NULL;
    }
    shard_file->file_bytes = status.st_size;
    shard_file->data_start = (int64_t)(sizeof header_bytes + header_bytes);

    char *text = ls_alloc(header_bytes, 1);
    json_t *header = NULL;
    if (read_bytes(shard_file->file, shard_file->path, sizeof header_bytes, header_bytes, text,
                   error)) {
        json_error_t problem;
        header = json_loadb(text, header_bytes, JSON_REJECT_DUPLICATES, &problem);
        if (!header)
            ls_error_set(error, "%s has a damaged header: %s", shard_file->path, problem.text);
    }
    free(text);
    return header;
}

/* Writes the shape as text to `tensor->shape`. Returns its element count, as a double so that it
 * cannot overflow, or -1 if the shape is invalid.
 */
static double describe_shape(const json_t *shape, ls_tensor *tensor) {
    double elements = json_is_array(shape) ? 1 : -1;
    for (size_t i = 0; i < json_array_size(shape); i++) {
        json_t *dimension = json_array_get(shape, i);
        if (!json_is_integer(dimension) || json_integer_value(dimension) < 0)
            return -1;
        elements *= json_number_value(dimension);
    }
    char *text = json_dumps(shape, 0);
    snprintf(tensor->shape, sizeof tensor->shape, "%s", text ? text : "");
    free(text);
    return elements;
}

/* Validates one entry of a shard's header, and appends its tensor. */
static bool add_tensor(ls_checkpoint *self, const shard *shard_file, const char *name,
                       json_t *entry, ls_error *error) {
    ls_tensor tensor = {.path = shard_file->path, .file = shard_file->file};
    const char *type = "";
    json_t *shape = NULL;
    json_int_t begin = 0, end = 0;
    /* If this fails, `shape` stays NULL and the entry is refused below. */
    json_unpack(entry, "{s:s, s:[II!], s:o}", "dtype", &type, "data_offsets", &begin, &end, "shape",
                &shape);
    double elements = describe_shape(shape, &tensor);
    /* Looks the dtype up; an unknown one ends as LS_OTHER_TYPE. */
    while (tensor.type < LS_OTHER_TYPE && strcmp(type, dtypes[tensor.type].name) != 0)
        tensor.type++;
    bool is_valid = elements >= 0 && begin >= 0 && end >= begin;
    if (is_valid && tensor.type != LS_OTHER_TYPE)
        is_valid = elements * dtypes[tensor.type].bytes == (double)(end - begin);
    if (!is_valid)
        return ls_fail(error, "%s has a damaged entry for the tensor %s", shard_file->path, name);
    if (end > shard_file->file_bytes - shard_file->data_start)
        return ls_fail(error,
                       "%s is cut short: the tensor %s reaches past its %lld bytes; download it "
                       "again",
                       shard_file->path, name, (long long)shard_file->file_bytes);

    snprintf(tensor.type_name, sizeof tensor.type_name, "%s", type);
    tensor.name = ls_format("%s", name);
    tensor.elements = (int64_t)fmin(elements, 0x1p62); /* an unknown dtype's count is unchecked */
    tensor.offset_bytes = shard_file->data_start + begin;
    tensor.bytes = end - begin;
    json_object_set_new(self->index_by_name, name, json_integer((json_int_t)self->tensor_count));
    self->tensors =
        ls_reserve(self->tensors, &self->tensor_capacity, self->tensor_count + 1, sizeof tensor);
    self->tensors[self->tensor_count++] = tensor;
    return true;
}

/* Opens one safetensors file, and adds all the tensors that its header lists. */
static bool add_shard(ls_checkpoint *self, const char *folder, const char *file_name,
                      ls_error *error) {
    self->shards =
        ls_reserve(self->shards, &self->shard_capacity, self->shard_count + 1, sizeof(shard));
    shard *added = &self->shards[self->shard_count++];
    added->path = ls_format("%s/%s", folder, file_name);
    added->file = open(added->path, O_RDONLY | O_CLOEXEC);

    json_t *header = read_header(added, error), *entry = NULL;
    bool ok = header;
    const char *name = NULL;
    json_object_del(header, "__metadata__");
    json_object_foreach (header, name, entry) {
        if (ok && ls_checkpoint_find(self, name))
            ok = ls_fail(error, "%s repeats the tensor %s of another shard", added->path, name);
        ok = ok && add_tensor(self, added, name, entry, error);
    }
    json_decref(header);
    return ok;
}

/* Adds the folder's single weights file and any MTP layers beside it, or else the shards that its
 * index names. */
static bool add_all_shards(ls_checkpoint *self, const char *folder, ls_error *error) {
    if (ls_file_exists(folder, LS_WEIGHTS_FILE))
        return add_shard(self, folder, LS_WEIGHTS_FILE, error) &&
               (!ls_file_exists(folder, LS_MTP_WEIGHTS_FILE) ||
                add_shard(self, folder, LS_MTP_WEIGHTS_FILE, error));
    if (!ls_file_exists(folder, LS_SHARD_INDEX_FILE))
        return ls_check_no_adapter_or_gguf(folder, error) &&
               ls_fail(error, "%s has neither %s nor %s; save other formats as safetensors first",
                       folder, LS_WEIGHTS_FILE, LS_SHARD_INDEX_FILE);
    ls_shard_index index;
    bool ok = ls_shard_index_read(folder, &index, error);
    for (size_t i = 0; ok && i < index.count; i++)
        ok = add_shard(self, folder, index.files[i], error);
    ls_shard_index_free(&index);
    return ok;
}

ls_checkpoint *ls_checkpoint_open(const char *folder, ls_error *error) {
    ls_checkpoint *self = ls_alloc(1, sizeof *self);
    self->index_by_name = json_object();
    if (add_all_shards(self, folder, error))
        return self;
    ls_checkpoint_close(self);
    return NULL;
}

void ls_checkpoint_close(ls_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        if (checkpoint->shards[i].file >= 0)
            close(checkpoint->shards[i].file);
        free(checkpoint->shards[i].path);
    }
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        free(checkpoint->tensors[i].name);
    free(checkpoint->shards);
    free(checkpoint->tensors);
    free(checkpoint->hashes);
    json_decref(checkpoint->index_by_name);
    free(checkpoint);
}

bool ls_checkpoint_digest(const ls_checkpoint *checkpoint, uint64_t *digest, ls_error *error) {
    enum { SAMPLED_TENSORS = 512, SAMPLE_BYTES = 256 };
    /* Every name is hashed, and the first bytes of one tensor in `stride`, picked by a hash. */
    size_t stride = LS_CEIL_DIV(checkpoint->tensor_count, SAMPLED_TENSORS);
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const ls_tensor *tensor = &checkpoint->tensors[i];
        *digest = ls_digest(*digest, tensor->name, strlen(tensor->name));
        if (tensor->type == LS_OTHER_TYPE || ls_mix(i) % stride != 0)
            continue;
        char sample[SAMPLE_BYTES];
        size_t bytes = LS_MIN(tensor->elements * dtypes[tensor->type].bytes, SAMPLE_BYTES);
        if (!read_bytes(tensor->file, tensor->path, tensor->offset_bytes, bytes, sample, error))
            return false;
        *digest = ls_digest(*digest, sample, bytes);
    }
    return true;
}

void ls_checkpoint_start_hashing(ls_checkpoint *checkpoint) {
    checkpoint->hashes = ls_alloc(checkpoint->tensor_count, sizeof *checkpoint->hashes);
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        checkpoint->tensors[i].hash = &checkpoint->hashes[i];
}

static ls_tensor *find_tensor(const ls_checkpoint *checkpoint, const char *name) {
    json_t *index = json_object_get(checkpoint->index_by_name, name);
    return index ? &checkpoint->tensors[json_integer_value(index)] : NULL;
}

const ls_tensor *ls_checkpoint_find(const ls_checkpoint *checkpoint, const char *name) {
    return find_tensor(checkpoint, name);
}

static ls_tensor *find_required(const ls_checkpoint *checkpoint, const char *name,
                                ls_error *error) {
    ls_tensor *tensor = find_tensor(checkpoint, name);
    if (!tensor)
        ls_error_set(error, "the checkpoint has no tensor %s, which config.json calls for", name);
    return tensor;
}

typedef struct {
    char text[sizeof((ls_tensor){0}.shape)];
} shape_text;

static shape_text text_of_shape(ls_shape shape) {
    shape_text result = {""};
    for (int i = 0, length = 0; i < shape.count; i++)
        length += snprintf(result.text + length, sizeof result.text - length, "%s%d%s",
                           i ? ", " : "[", shape.sizes[i], i == shape.count - 1 ? "]" : "");
    return result;
}

bool ls_tensor_has_shape(const ls_tensor *tensor, ls_shape shape) {
    return strcmp(text_of_shape(shape).text, tensor->shape) == 0;
}

static bool check_shape(const ls_tensor *tensor, ls_shape shape, ls_error *error) {
    return ls_tensor_has_shape(tensor, shape) ||
           ls_fail(error, "%s: the tensor %s has the shape %s, but config.json calls for %s",
                   tensor->path, tensor->name, tensor->shape, text_of_shape(shape).text);
}

const ls_tensor *ls_checkpoint_claim_floats(ls_checkpoint *checkpoint, const char *name,
                                            ls_shape shape, ls_error *error) {
    ls_tensor *tensor = find_required(checkpoint, name, error);
    if (!tensor)
        return NULL;
    if (tensor->type == LS_OTHER_TYPE || tensor->type == LS_FP8) {
        ls_error_set(error, "%s: the tensor %s has the type %s; BF16, F16 and F32 are supported",
                     tensor->path, name, tensor->type_name);
        return NULL;
    }
    if (shape.count > 0 && !check_shape(tensor, shape, error))
        return NULL;
    tensor->claimed = true;
    return tensor;
}

const ls_tensor *ls_checkpoint_claim(ls_checkpoint *checkpoint, const char *name, int rows,
                                     int columns, ls_error *error) {
    ls_shape shape =
        rows == LS_VECTOR_SHAPE ? (ls_shape){1, {columns}} : (ls_shape){2, {rows, columns}};
    return ls_checkpoint_claim_floats(checkpoint, name,
                                      rows == LS_ANY_SHAPE ? (ls_shape){0} : shape, error);
}

const ls_tensor *ls_checkpoint_claim_packed(ls_checkpoint *checkpoint, const char *name,
                                            const char *type_name, int element_bytes,
                                            ls_shape shape, ls_error *error) {
    ls_tensor *tensor = find_required(checkpoint, name, error);
    if (!tensor)
        return NULL;
    if (strcmp(tensor->type_name, type_name) != 0) {
        ls_error_set(error, "%s: the tensor %s has the type %s, but config.json calls for %s",
                     tensor->path, name, tensor->type_name, type_name);
        return NULL;
    }
    if (!check_shape(tensor, shape, error))
        return NULL;
    if (tensor->bytes != tensor->elements * element_bytes) {
        ls_error_set(error, "%s has a damaged entry for the tensor %s", tensor->path, name);
        return NULL;
    }
    tensor->claimed = true;
    return tensor;
}

const ls_tensor *ls_checkpoint_tensor(const ls_checkpoint *checkpoint, size_t index) {
    return index < checkpoint->tensor_count ? &checkpoint->tensors[index] : NULL;
}

size_t ls_checkpoint_tensor_count(const ls_checkpoint *checkpoint) {
    return checkpoint->tensor_count;
}

bool ls_tensor_read_bytes(const ls_tensor *tensor, size_t first_byte, size_t bytes, void *to,
                          ls_error *error) {
    /* Hashing is several times as fast while the bytes are still in the CPU's cache. */
    size_t piece_bytes = tensor->hash ? HASHED_PIECE_BYTES : bytes;
    for (size_t done = 0; done < bytes; done += piece_bytes) {
        size_t first = first_byte + done, count = LS_MIN(bytes - done, piece_bytes);
        char *piece = (char *)to + done;
        if (!read_bytes(tensor->file, tensor->path, tensor->offset_bytes + (int64_t)first, count,
                        piece, error))
            return false;
        if (tensor->hash)
            ls_tensor_hash_add(tensor->hash, first, piece, count);
    }
    return true;
}

int ls_number_bytes(ls_number_type type) {
    return dtypes[type].bytes;
}

/* Converts fp16 to fp32. It uses masks instead of branches, so that loops over it vectorise. */
static float widen_fp16(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t subnormal = -(uint32_t)(magnitude < 0x400),
             infinite_or_nan = -(uint32_t)(magnitude >= 0x7c00);
    /* Shift the bits to their places in fp32, and correct the exponent's bias. */
    uint32_t bits =
        (((uint32_t)magnitude << 13) + ((127U - 15U) << 23)) | (infinite_or_nan & 0x7f800000U);
    /* A subnormal fp16 is its mantissa times 2^-24. */
    bits = (bits & ~subnormal) | (ls_float_bits((float)magnitude * 0x1p-24F) & subnormal);
    return ls_bits_float(bits | (uint32_t)(half & 0x8000U) << 16);
}

/* Placed in an fp16, e4m3's bits give 1/256 of their value, since the exponents' biases differ
 * by 8. Bit 0x80 is the sign, and the magnitude 0x7f is e4m3's NaN. */
void ls_widen_numbers(ls_number_type type, const void *numbers, size_t count, float *to) {
    const uint16_t *halves = numbers;
    if (type == LS_FP32)
        memcpy(to, numbers, count * sizeof *to);
    else if (type == LS_BF16)
        for (size_t i = 0; i < count; i++)
            to[i] = ls_from_bf16(halves[i]);
    else
        for (size_t i = 0; i < count; i++)
            to[i] = widen_fp16(halves[i]);
}

bool ls_tensor_read_floats(const ls_tensor *tensor, size_t first, size_t count, float *to,
                           ls_error *error) {
    enum { CHUNK_ELEMENTS = 1 << 16 }; /* these fit in the CPU's cache */
    size_t size = dtypes[tensor->type].bytes;
    void *stored = ls_resize(NULL, LS_MIN(count, CHUNK_ELEMENTS), size);
    bool ok = true;
    for (size_t done = 0; ok && done < count; done += CHUNK_ELEMENTS) {
        size_t chunk = LS_MIN(count - done, CHUNK_ELEMENTS);
        ok = ls_tensor_read_bytes(tensor, (first + done) * size, chunk * size, stored, error);
        if (ok)
            ls_widen_numbers(tensor->type, stored, chunk, to + done);
    }
    free(stored);
    return ok;
}

void ls_tensor_prefetch(const ls_tensor *tensor, size_t first_byte, size_t bytes) {
    posix_fadvise(tensor->file, tensor->offset_bytes + (off_t)first_byte, (off_t)bytes,
                  POSIX_FADV_WILLNEED);
}
