/* The parts from which layout.c and its neighbours describe a rank's weights.
 *
 * A slice is the rank's part of one dimension of a tensor: equal runs of `run_length` indices,
 * usually one run for each head, each padded with zeros to `padded_run_length` in memory. A tile is
 * LS_TILE elements. A module is a tensor's name without prefix, layer number and suffix.
 * LS_SPEC_FROM({module, rows}, ...) starts a spec whose rows are those slices, concatenated. */
#ifndef LOCKSTEP_ENGINE_MODEL_LAYOUT_BUILDER_H
#define LOCKSTEP_ENGINE_MODEL_LAYOUT_BUILDER_H

#include "engine/model/model.h"

typedef struct {
    ls_model *model;
    ls_arena *arena;
    int layer; /* the one being laid out, or LS_NO_LAYER */
} ls_layout_builder;

/* Starts a weight spec from a list of {module, rows}, whose rows are concatenated. */
#define LS_SPEC_FROM(...)                                                                          \
    ((ls_weight_spec){.source_count =                                                              \
                          sizeof((ls_weight_source[]){__VA_ARGS__}) / sizeof(ls_weight_source),    \
                      .sources = {__VA_ARGS__}})

/* Returns the slice for a range of heads, each `width` wide and padded to `padded_width`, in a
 * dimension of `size`. */
ls_tensor_slice ls_head_slice(int size, ls_range heads, int width, int padded_width);
/* Returns the slice for one range of a dimension of `size`, padded to whole tiles. */
ls_tensor_slice ls_range_slice(int size, ls_range range);
ls_tensor_slice ls_unsharded_slice(int size);
/* Returns the slice for `count` concatenated vectors, each `width` wide and padded to tiles. */
ls_tensor_slice ls_joined_slice(int width, int count);
/* Moves a slice into a fused tensor of `size`, in which its own tensor starts at `offset`. */
ls_tensor_slice ls_slice_in_fused_tensor(ls_tensor_slice slice, int size, int offset);
/* Returns a rank's rows of the attention output and down projections. Those are row-parallel: a
 * rank has all of the outputs, and the inputs that its own heads or slice of the MLP give. In a
 * deterministic model they are column-parallel instead. */
ls_tensor_slice ls_output_rows(const ls_model *model);

/* Completes a spec, and places its array in the arena. `suffix` ends its tensors' names. */
ls_weight_spec *ls_add_weight(ls_layout_builder *self, ls_weight_spec spec, ls_weight_kind kind,
                              const char *suffix);
/* Adds the weight matrix that has the spec's rows and these columns. */
ls_matrix ls_add_matrix(ls_layout_builder *self, ls_weight_spec spec, ls_tensor_slice columns,
                        ls_matrix_role role);
/* Adds a linear layer's matrix, and its bias if it has one. */
ls_projection ls_add_projection(ls_layout_builder *self, ls_weight_spec spec,
                                ls_tensor_slice columns, bool has_bias);
/* Adds a norm's gain, and for LayerNorm its bias, padded with zeros to `padded_width`. With a NULL
 * module, the norm has no stored weight and its gain is 1. `spec.value_offset` is added to the
 * stored gain, as Gemma's (1 + weight) needs. */
ls_norm ls_add_padded_norm(ls_layout_builder *self, const char *module, int width,
                           int padded_width);
/* Adds a norm without extra padding. A NULL module means that the model has no such norm, and gives
 * one whose gain is NULL. */
ls_norm ls_add_norm(ls_layout_builder *self, const char *module, int width);

/* These add one of a layer's sublayers, with the norms before and after it. */
void ls_add_attention_weights(ls_layout_builder *self, ls_layer *layer);
void ls_add_mlp_weights(ls_layout_builder *self, ls_layer *layer);
/* Adds the matrix that only MLA's prefill uses. */
void ls_add_mla_expansion(ls_layout_builder *self, ls_layer *layer);

#endif
