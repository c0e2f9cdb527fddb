/* The tiktoken.model that Kimi-K2 has in place of a tokenizer.json. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_TIKTOKEN_H
#define LOCKSTEP_TEXT_TOKENIZER_TIKTOKEN_H

#include <jansson.h>

#include "lockstep/error.h"

/* Reads the tiktoken.model at `path`, and returns the equivalent contents of a tokenizer.json, or
 * NULL. `config` is the model's tokenizer_config.json, which names the special tokens. */
json_t *ls_read_tiktoken(const char *path, json_t *config, ls_error *error);

#endif
