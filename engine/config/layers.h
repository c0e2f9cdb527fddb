/* The part of a config that says what each layer is: its heads, window, positions and MLP. */
#ifndef LOCKSTEP_ENGINE_CONFIG_LAYERS_H
#define LOCKSTEP_ENGINE_CONFIG_LAYERS_H

#include "engine/config/config.h"

/* Fills in the per-layer part of a config whose sizes and features have been read already. */
void ls_read_layers(ls_fields *fields, ls_family_traits traits, ls_config *config);

#endif
