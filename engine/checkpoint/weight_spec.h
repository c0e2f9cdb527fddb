/* A recipe says where an array of weights comes from: which parts of which tensors, and how padded.
 */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_WEIGHT_SPEC_H
#define LOCKSTEP_ENGINE_CHECKPOINT_WEIGHT_SPEC_H

#include "base/arena.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/config/config.h"

/* The indices of one side of a tensor that a rank holds. They come in runs (heads), `stride` apart.
 * In memory a run takes `padded_run`, and starts after `lead` zeros. */
typedef struct {
    int size; /* in the checkpoint */
    int first, runs, run, stride;
    int lead, padded_run;
} ls_tensor_slice;

typedef struct {
    const char *module; /* NULL: zeros */
    ls_tensor_slice rows;
} ls_source;

typedef enum {
    LS_MATRIX,
    LS_VECTOR, /* whose indices count as rows */
    LS_SCALAR, /* on the host */
    /* MLA's three arrangements of one up-projection (model.h). */
    LS_ABSORB,
    LS_RESTORE,
    LS_EXPAND,
} ls_weight_kind;

typedef struct {
    ls_weight_kind kind;
    int layer;            /* -1 outside the layers */
    const char *suffix;   /* of the tensors' names */
    ls_source sources[3]; /* their rows, one under the other */
    int source_count;
    ls_tensor_slice columns;
    int stack; /* matrices of one shape: an expert's or a head's each; else 1 */

    ls_matrix matrix;
    float *vector; /* = (stored + offset) * factor */
    int vector_length;
    float offset, factor;
} ls_weight_spec;

typedef struct {
    const ls_config *config;
    ls_checkpoint *checkpoint; /* or NULL */
    const char *prefix;        /* of all names but the head's */
    const char *head_prefix;
    ls_weight_spec *items;
    size_t count, capacity;
} ls_weight_specs;

#define LS_HEAD_MODULE "lm_head"

/* Finds the prefixes that the checkpoint uses. */
ls_weight_specs ls_weight_specs_begin(const ls_config *config, ls_checkpoint *checkpoint);

/* Whether the checkpoint has the weight of a module outside the layers. */
bool ls_has_module(const ls_weight_specs *specs, const char *module);

/* Completes a recipe's array from its sources, carves it and lists the recipe. With `eight_bit`, a
 * matrix stays so if the checkpoint has it so and its scales can be cut along with its columns. */
ls_weight_spec *ls_weight_specs_add(ls_weight_specs *specs, ls_weight_spec spec, bool eight_bit,
                                    ls_arena *arena);
/* The one that fills this array. */
const ls_weight_spec *ls_weight_spec_of(const ls_weight_specs *specs, const void *array);

typedef struct {
    char text[160];
} ls_name;
/* `item` of the stack stands for a * in the module. */
ls_name ls_tensor_name(const ls_weight_specs *specs, int layer, const char *module, int item,
                       const char *suffix);

/* Of the whole model. */
int64_t ls_count_parameters(const ls_weight_specs *specs);

#endif
