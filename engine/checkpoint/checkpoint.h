/* Reads a safetensors checkpoint, single or sharded. Opening it reads only the headers, and checks
 * that every file is present and complete. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_CHECKPOINT_H
#define LOCKSTEP_ENGINE_CHECKPOINT_CHECKPOINT_H

#include "base/numbers.h"
#include "engine/checkpoint/tensor_hash.h"
#include "lockstep/error.h"

typedef struct ls_checkpoint ls_checkpoint;

typedef enum { LS_BF16, LS_FP16, LS_FP32, LS_FP8, LS_OTHER_TYPE } ls_number_type;

typedef struct {
    char *name;
    const char *path;
    int file; /* descriptor */
    int64_t offset_bytes, bytes;
    ls_number_type type;
    char type_name[16];
    char shape[64]; /* "[4096, 128]" */
    int64_t elements;
    bool claimed;         /* the model uses it; see ls_checkpoint_claim */
    ls_tensor_hash *hash; /* of the bytes read since ls_checkpoint_start_hashing; NULL before it */
} ls_tensor;

ls_checkpoint *ls_checkpoint_open(const char *folder, ls_error *error);
void ls_checkpoint_close(ls_checkpoint *checkpoint);

/* Mixes the tensors' names, and samples of their data, into *digest. That tells two trainings of a
 * model apart, but does not find a damaged byte. Resume fingerprints depend on the exact value. */
bool ls_checkpoint_digest(const ls_checkpoint *checkpoint, uint64_t *digest, ls_error *error);
/* From now on, every read of a tensor is added to its `hash`, so only one thread may read. */
void ls_checkpoint_start_hashing(ls_checkpoint *checkpoint);

/* Values for `rows` that stand for a vector, and for whatever shape the tensor has. */
enum { LS_VECTOR_SHAPE = 0, LS_ANY_SHAPE = -1 };

/* Returns the tensor of that name, or NULL. */
const ls_tensor *ls_checkpoint_find(const ls_checkpoint *checkpoint, const char *name);
/* Returns the tensor and marks it as used, or fails unless it exists with this shape and a
 * supported type. `rows` may be LS_VECTOR_SHAPE (0), for a vector of `columns` elements, or
 * LS_ANY_SHAPE (-1). The supported types are BF16, F16 and F32. */
const ls_tensor *ls_checkpoint_claim(ls_checkpoint *checkpoint, const char *name, int rows,
                                     int columns, ls_error *error);
typedef struct {
    int count, sizes[4];
} ls_shape;
bool ls_tensor_has_shape(const ls_tensor *tensor, ls_shape shape);
/* As ls_checkpoint_claim, for any number of dimensions. With none, any shape will do. */
const ls_tensor *ls_checkpoint_claim_floats(ls_checkpoint *checkpoint, const char *name,
                                            ls_shape shape, ls_error *error);
/* As ls_checkpoint_claim, for a tensor of one type, such as "I32", whose elements have this size.
 */
const ls_tensor *ls_checkpoint_claim_packed(ls_checkpoint *checkpoint, const char *name,
                                            const char *type_name, int element_bytes,
                                            ls_shape shape, ls_error *error);
/* For iterating: returns tensor `index`, or NULL past the last. */
const ls_tensor *ls_checkpoint_tensor(const ls_checkpoint *checkpoint, size_t index);
size_t ls_checkpoint_tensor_count(const ls_checkpoint *checkpoint);

/* Returns the size of a number of any type but LS_OTHER_TYPE. */
int ls_number_bytes(ls_number_type type);
/* Converts bf16, fp16 or fp32 numbers to fp32. */
void ls_widen_numbers(ls_number_type type, const void *numbers, size_t count, float *to);

/* Reads raw bytes of a tensor of any type. */
bool ls_tensor_read_bytes(const ls_tensor *tensor, size_t first_byte, size_t bytes, void *to,
                          ls_error *error);
/* Reads a range of a bf16, fp16 or fp32 tensor's elements, in row-major order. */
bool ls_tensor_read_floats(const ls_tensor *tensor, size_t first, size_t count, float *to,
                           ls_error *error);
/* Asks the system to read a range ahead, before many small reads inside it. */
void ls_tensor_prefetch(const ls_tensor *tensor, size_t first_byte, size_t bytes);

#endif
