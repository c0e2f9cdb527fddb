/* The part of a config that says what each layer is: its heads, window, positions and MLP. */
#ifndef LOCKSTEP_ENGINE_CONFIG_LAYERS_H
#define LOCKSTEP_ENGINE_CONFIG_LAYERS_H

#include "engine/config/config.h"

/* The config has its shape and traits. */
void ls_read_layers(ls_fields *fields, unsigned traits, ls_config *config);

#endif
