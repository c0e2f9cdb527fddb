/* A weight spec says where one of a rank's weight arrays comes from: which slices of which
 * checkpoint tensors, and with what padding. The model lists its specs, and the loader follows
 * them. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_WEIGHT_SPEC_H
#define LOCKSTEP_ENGINE_CHECKPOINT_WEIGHT_SPEC_H

#include "base/arena.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/config/config.h"

/* Indices of a tensor that a slice passes over after every `runs_between` runs, because they belong
 * to other projections. All zeros stands for none. */
typedef struct {
    int length, runs_between;
    int earlier_runs; /* of the first `runs_between`, those that come before the slice */
} ls_slice_gap;

/* The indices that a rank holds along one dimension of a tensor. They come in equal runs of
 * consecutive indices, usually one run for each head. */
typedef struct {
    int full_size; /* of the whole dimension in the checkpoint */
    int first;     /* the index at which the first run starts */
    int runs, run_length;
    int run_stride; /* from one run's start to the next, in the checkpoint */
    int skipped; /* indices in the checkpoint after each one of a run; 1 if two tensors interleave
                  */
    ls_slice_gap gap;
    int leading_zeros;     /* the padding before each run, in memory */
    int padded_run_length; /* from one run's start to the next, in memory */
    /* If a down projection's g_idx scatters its groups, `sorted_by` is its module, and the indices
     * count the MLP's `sorted_width` channels in the order of those groups. The gate and up
     * projections then produce them in that order, so nothing is gathered at run time. */
    const char *sorted_by;
    int sorted_width;
} ls_tensor_slice;

/* Some rows of one module's tensor. */
typedef struct {
    const char *module; /* NULL for a norm that has no stored weight */
    ls_tensor_slice rows;
} ls_weight_source;

typedef enum {
    LS_MATRIX,
    LS_VECTOR,      /* its elements count as rows */
    LS_SCALAR,      /* a single number, which stays on the host */
    LS_CONVOLUTION, /* a vector with the taps of the rows, which are channels; see convolution.h */
    /* MLA's three arrangements of kv_b_proj; see ls_latent_weights. */
    LS_ABSORB,
    LS_VALUE_UP,
    LS_EXPAND,
} ls_weight_kind;

/* How the checkpoint stores the tensors of one matrix or stack. It is all zeros unless all of them
 * are quantised to one format. */
typedef struct {
    ls_weight_format format;
    int group_rows, group_columns; /* the largest that divide those of every tensor's ls_scheme */
    bool has_fp8_activations;
    bool is_scattered;     /* a g_idx scatters the groups over the columns */
    uint64_t order_digest; /* of the g_idx that do so */
} ls_storage;

/* What a matrix is used for, which decides whether it may be quantised on the device. */
typedef enum { LS_KEPT_IN_BF16, LS_LINEAR_LAYER, LS_OUTPUT_HEAD } ls_matrix_role;

typedef struct {
    ls_weight_kind kind;
    ls_matrix_role role;
    int layer;                   /* LS_NO_LAYER outside the layers */
    const char *suffix;          /* of the tensors' names, such as ".weight" */
    ls_weight_source sources[6]; /* their rows are concatenated */
    int source_count;
    ls_tensor_slice columns;
    int stack; /* the number of matrices or vectors, one for each expert or head; otherwise 1 */
    ls_storage storage;

    /* The destination: a matrix or a vector. */
    ls_matrix matrix;
    bool quantises_on_load; /* the matrix is read as bf16, and then quantised */
    float *vector;          /* = (stored + value_offset) * value_factor */
    int vector_length;      /* of the whole stack */
    float value_offset, value_factor;
} ls_weight_spec;

/* All of a model's weight specs, and the checkpoint that they refer to. */
typedef struct {
    const ls_config *config;
    ls_checkpoint *checkpoint; /* or NULL */
    ls_weight_type weights;    /* the setting --weights */
    bool is_deterministic;     /* a row may not depend on which other rows a rank holds */
    const char *prefix;        /* of every tensor's name except the output head's (lm_head) */
    const char *head_prefix;
    bool has_embed_out;     /* the output head is stored under that name, as in GPT-NeoX */
    const char *only_layer; /* what stands for "layers.0" if that has no number; or NULL */
    ls_weight_spec *items;
    size_t count, capacity;
} ls_weight_specs;

#define LS_HEAD_MODULE "lm_head"

/* The layer number of a weight outside the layers, and the expert number to pass for a module that
 * is no expert's. */
enum { LS_NO_LAYER = -1, LS_NO_EXPERT = 0 };

/* Returns an empty list, with the name prefixes that the checkpoint turns out to use. */
ls_weight_specs ls_weight_specs_begin(const ls_config *config, ls_checkpoint *checkpoint,
                                      ls_weight_type weights);

/* Whether the checkpoint has the weight of a module outside the layers. */
bool ls_has_module(const ls_weight_specs *specs, const char *module);

/* Returns the rows of all the spec's sources, each with its padding. */
int ls_padded_source_rows(const ls_weight_spec *spec);
/* Sizes the spec's array from its sources, allocates it in the arena, and appends the spec. The
 * result is valid until the next call. */
ls_weight_spec *ls_weight_specs_add(ls_weight_specs *specs, ls_weight_spec spec, ls_arena *arena);
/* Returns the spec whose vector or matrix is at `array`, or NULL. */
const ls_weight_spec *ls_find_weight_spec(const ls_weight_specs *specs, const void *array);

typedef struct {
    char text[160];
} ls_name;
/* Returns a tensor's full name. `layer` is negative (LS_NO_LAYER) outside the layers, and the
 * number `expert` replaces a * in the module. */
ls_name ls_tensor_name(const ls_weight_specs *specs, int layer, const char *module, int expert,
                       const char *suffix);

/* Returns the format in which the device holds most of the layers' weights. */
ls_weight_format ls_main_weight_format(const ls_weight_specs *specs);

/* Counts the parameters of the whole model, not just this rank's. */
int64_t ls_count_parameters(const ls_weight_specs *specs);

#endif
