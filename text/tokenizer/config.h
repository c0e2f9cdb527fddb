/* Reads the files that transformers reads beside tokenizer.json: tokenizer_config.json, and in
 * older checkpoints special_tokens_map.json and added_tokens.json. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_CONFIG_H
#define LOCKSTEP_TEXT_TOKENIZER_CONFIG_H

#include <jansson.h>
#include <stdint.h>

#include "lockstep/error.h"

/* Loads a JSON object from a model's folder. A missing file counts as an empty object. Integers are
 * read as reals, because `model_max_length` is often 10^30. */
json_t *ls_load_optional_json(const char *folder, const char *name, ls_error *error);

/* Loads tokenizer_config.json. If that has no `added_tokens_decoder`, the checkpoint is an older
 * one, and special_tokens_map.json overrides it. Returns a new reference, or NULL. */
json_t *ls_load_tokenizer_config(const char *folder, ls_error *error);

/* Returns a new object that maps "bos_token", "eos_token" and the like to their strings. */
json_t *ls_named_special_tokens(json_t *config);

/* Appends the added tokens and special tokens of the folder's other files to the "added_tokens" of
 * `tokenizer_file`, which is its parsed tokenizer.json. */
bool ls_complete_added_tokens(json_t *tokenizer_file, const char *folder, ls_error *error);

/* Finds the id of the tokenizer's eos_token, usually without loading the tokenizer. It is -1 if the
 * folder's files name no such token or give it no id. */
bool ls_find_eos_token(const char *folder, int32_t *id, ls_error *error);

#endif
