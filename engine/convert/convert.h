/* Converts a model to fewer KV heads (MHA to GQA or MQA, or GQA to fewer groups) and writes it as a
 * new Hugging Face folder. It runs on the CPU, in one process, one layer at a time. */
#ifndef LOCKSTEP_ENGINE_CONVERT_CONVERT_H
#define LOCKSTEP_ENGINE_CONVERT_CONVERT_H

#include <stddef.h>

#include "lockstep/error.h"
#include "lockstep/progress.h"

/* How heads are merged; see docs/convert.md. LS_BEST_METHOD is LS_ALIGNED where the model allows
 * it, and otherwise LS_MEAN. */
typedef enum { LS_BEST_METHOD, LS_MEAN, LS_ALIGNED } ls_method;

typedef struct {
    const char *model; /* a folder or a hub name */
    const char *path;  /* the folder to create */
    int kv_heads;      /* of the new model */
    ls_method method;
    const char *text; /* calibration text; NULL for the built-in one */
    size_t text_bytes;
    int calibration_tokens; /* the most to use; 0 for the default */
    int threads;            /* 0 for one on each CPU that the process may use */
    ls_progress downloads;
    ls_progress progress; /* reports "layers" (a count), then "weights" (bytes) */
} ls_conversion;

typedef struct {
    const char *method; /* NULL if there was nothing to merge */
    const char *family; /* the new model's family if it has changed; else NULL */
    int old_kv_heads;
    size_t old_token_bytes, token_bytes; /* of bf16 KV cache a token, before and after */
    int calibration_tokens;
    const char *calibration_source; /* a description for the user; NULL for mean pooling */
} ls_conversion_result;

/* Writes the converted model to `conversion->path`. A failure leaves nothing new on disk, except
 * files downloaded to the hub cache. */
bool ls_convert(const ls_conversion *conversion, ls_conversion_result *result, ls_error *error);

#endif
