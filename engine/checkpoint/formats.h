/* Chooses the format in which the device holds each matrix, and how an MLP's width is cut, from the
 * checkpoint's quantisation and the setting --weights. */
#ifndef LOCKSTEP_ENGINE_CHECKPOINT_FORMATS_H
#define LOCKSTEP_ENGINE_CHECKPOINT_FORMATS_H

#include "engine/checkpoint/packings.h"

/* Returns how a module is stored, or with a * in its name, how all of the layer's experts are. The
 * result is the same on every rank, and is all zeros with --weights bf16. */
ls_storage ls_module_storage(const ls_weight_specs *specs, ls_module module);

/* Returns the number of columns at whose multiples a row-parallel matrix should be cut, so that
 * each of `ranks` ranks gets whole groups, and if the shares stay even, whole slabs. */
int ls_column_multiple(const ls_weight_specs *specs, ls_module module, int ranks);

/* Sets the format of a spec's matrix, which has its rows and columns already, along with the spec's
 * `storage` and `quantises_on_load`. */
void ls_choose_format(const ls_weight_specs *specs, ls_weight_spec *spec);

/* Whether a linear layer is stored quantised, or --weights asks for that. */
bool ls_may_be_quantised(const ls_weight_specs *specs, ls_module module);

#endif
