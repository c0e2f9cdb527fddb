/* Writes a checkpoint that has another's tensors, types and shards, with some tensors changed. All
 * places are settled first, so tensors are written in any order and none is kept in memory. */
#ifndef LOCKSTEP_ENGINE_CONVERT_OUTPUT_H
#define LOCKSTEP_ENGINE_CONVERT_OUTPUT_H

#include "engine/checkpoint/checkpoint.h"
#include "engine/convert/dense.h"
#include "engine/convert/folder.h"
#include "lockstep/progress.h"

typedef struct ls_output ls_output;

/* The source outlives it. `destroy` accepts NULL. */
ls_output *ls_output_create(const ls_checkpoint *source);
void ls_output_destroy(ls_output *output);

/* First the changes. A name that the source lacks changes nothing. A vector has 0 rows. */
void ls_output_replace(ls_output *output, const char *name, int rows, int columns);
void ls_output_turn(ls_output *output, const char *name);
void ls_output_drop(ls_output *output, const char *name);

/* Then the files, and all their room on the disk. */
bool ls_output_open(ls_output *output, const ls_folder *folder, ls_error *error);
/* The next rows of a replaced tensor. Refuses numbers that its type cannot hold. */
bool ls_output_append(ls_output *output, const char *name, ls_dense rows, ls_error *error);
/* Writes all other tensors, and last the headers, without which nothing loads the files. */
bool ls_output_finish(ls_output *output, ls_progress progress, ls_error *error);

#endif
