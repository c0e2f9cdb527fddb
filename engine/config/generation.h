/* Reads a checkpoint's settings for generation. Each one that changes the output in transformers is
 * either honoured or refused by name. */
#ifndef LOCKSTEP_ENGINE_CONFIG_GENERATION_H
#define LOCKSTEP_ENGINE_CONFIG_GENERATION_H

#include "engine/config/config.h"

/* Adds the object's eos_token_id, which is one id or a list, to the config's EOS tokens. */
void ls_read_eos_tokens(ls_fields *fields, ls_config *config);
/* Reads generation_config.json. The config's vocabulary size must be known. */
void ls_read_generation_config(ls_fields *fields, ls_config *config);

#endif
