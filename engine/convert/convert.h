/* Writes a model anew with fewer KV heads: on the CPU of one process, a layer at a time. */
#ifndef LOCKSTEP_ENGINE_CONVERT_CONVERT_H
#define LOCKSTEP_ENGINE_CONVERT_CONVERT_H

#include <stddef.h>

#include "lockstep/error.h"
#include "lockstep/progress.h"

typedef enum { LS_BEST_METHOD, LS_MEAN, LS_ALIGNED } ls_method;

typedef struct {
    const char *model, *path; /* a folder or hub name, and the new folder */
    int kv_heads;
    ls_method method;
    const char *text; /* to calibrate on, or NULL */
    size_t text_bytes;
    int calibration_tokens; /* at most; 0 is the default */
    int threads;            /* 0: the cores that the process may use */
    ls_progress downloads;
    ls_progress progress; /* of "layers", which it counts, and of "weights" */
} ls_conversion;

typedef struct {
    const char *method; /* NULL if there was nothing to merge */
    const char *family; /* if the new model is of another; else NULL */
    int old_kv_heads;
    size_t old_token_bytes, token_bytes; /* of a bf16 cache */
    int calibration_tokens;
    const char *calibration_source; /* in words; NULL for mean pooling */
} ls_converted;

/* After a failure nothing new is left on the disk, but for downloads. */
bool ls_convert(const ls_conversion *conversion, ls_converted *result, ls_error *error);

#endif
