/* Recognises folders that hold a model in a form that Lockstep does not read. */
#ifndef LOCKSTEP_ENGINE_CONFIG_OTHER_FORMATS_H
#define LOCKSTEP_ENGINE_CONFIG_OTHER_FORMATS_H

#include "lockstep/error.h"

/* For a folder that lacks config.json or its weights. Fails if the folder holds a LoRA adapter or
 * GGUF files instead, with an error that says so and gives the remedy. */
bool ls_check_no_adapter_or_gguf(const char *folder, ls_error *error);

#endif
