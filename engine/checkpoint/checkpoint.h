/* The tensors of a safetensors checkpoint, single or sharded. Opening it reads the headers only,
 * and proves that every file is there and whole. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_CHECKPOINT_H
#define LOCKSTEP_ENGINE_CHECKPOINT_CHECKPOINT_H

#include "base/numbers.h"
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
    bool claimed;
} ls_tensor;

ls_checkpoint *ls_checkpoint_open(const char *folder, ls_error *error);
void ls_checkpoint_close(ls_checkpoint *checkpoint);

/* Folds in the tensors' names, and samples from all over the files: enough to tell two trainings of
 * a model apart, though not to find a damaged byte. */
bool ls_checkpoint_digest(const ls_checkpoint *checkpoint, uint64_t *digest, ls_error *error);

/* NULL if there is none. */
const ls_tensor *ls_checkpoint_find(const ls_checkpoint *checkpoint, const char *name);
/* The tensor, if it has this shape and a supported type. A vector has 0 rows; with -1, any shape
 * will do. */
const ls_tensor *ls_checkpoint_claim(ls_checkpoint *checkpoint, const char *name, int rows,
                                     int columns, ls_error *error);
/* The tensors one by one; NULL past the last. */
const ls_tensor *ls_checkpoint_tensor(const ls_checkpoint *checkpoint, size_t index);

/* An e4m3 number. */
float ls_from_fp8(uint8_t code);

/* Part of a tensor of any type, as it is stored. */
bool ls_tensor_read_bytes(const ls_tensor *tensor, size_t first_byte, size_t bytes, void *to,
                          ls_error *error);
/* These count in elements, in row-major order. The first gives FP8 as it is, and all else as bf16.
 */
bool ls_tensor_read(const ls_tensor *tensor, size_t first, size_t count, void *to, ls_error *error);
bool ls_tensor_read_floats(const ls_tensor *tensor, size_t first, size_t count, float *to,
                           ls_error *error);
/* Lets the system fetch a range in large reads, ahead of many small ones inside it. */
void ls_tensor_expect(const ls_tensor *tensor, size_t first, size_t count);

#endif
