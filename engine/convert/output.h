/* Writes a safetensors checkpoint with the same tensors, dtypes and shard files as a source
 * checkpoint, except for the tensors that the caller changes. All file offsets are fixed first, so
 * tensors can be written in any order and none has to stay in memory. */
#ifndef LOCKSTEP_ENGINE_CONVERT_OUTPUT_H
#define LOCKSTEP_ENGINE_CONVERT_OUTPUT_H

#include "engine/checkpoint/checkpoint.h"
#include "engine/convert/dense.h"
#include "engine/convert/folder.h"
#include "lockstep/progress.h"

typedef struct ls_output ls_output;

/* Starts with every tensor of `source` to be copied, and one shard file for each of its files.
 * `source` must outlive the result. ls_output_destroy accepts NULL. */
ls_output *ls_output_create(const ls_checkpoint *source);
void ls_output_destroy(ls_output *output);

/* Step 1: declare the changes. A name that the source lacks is ignored. A replaced tensor gets the
 * given shape, where `rows` is LS_VECTOR_SHAPE (0) for a vector, and its contents from
 * ls_output_append. */
void ls_output_plan_replace(ls_output *output, const char *name, int rows, int columns);
void ls_output_plan_transpose(ls_output *output, const char *name);
void ls_output_plan_drop(ls_output *output, const char *name);

/* Step 2: create the files, and reserve their disk space. */
bool ls_output_open(ls_output *output, const ls_folder *folder, ls_error *error);
/* Step 3: write the next rows of a replaced tensor. Fails for values that its dtype cannot hold. */
bool ls_output_append(ls_output *output, const char *name, ls_dense rows, ls_error *error);
/* Step 4: write all other tensors. The headers come last, so incomplete files cannot be loaded. */
bool ls_output_finish(ls_output *output, ls_progress progress, ls_error *error);

#endif
