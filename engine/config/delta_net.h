/* Reads the settings of a hybrid model's Gated DeltaNet layers. */
#ifndef LOCKSTEP_ENGINE_CONFIG_DELTA_NET_H
#define LOCKSTEP_ENGINE_CONFIG_DELTA_NET_H

#include "engine/config/config.h"

/* Marks the layers that have linear attention, and fills in `config->delta_net`. The layer count
 * and the activation must have been read. */
void ls_read_delta_net(ls_fields *fields, ls_config *config);

#endif
