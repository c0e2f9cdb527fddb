/* The configs of draft heads: EAGLE-3 heads, and a checkpoint's multi-token prediction (MTP) layer.
 * A draft head predicts a token from the token before it and from the hidden states of the model
 * that it drafts for, which is called its target. */
#ifndef LOCKSTEP_ENGINE_CONFIG_DRAFT_HEAD_H
#define LOCKSTEP_ENGINE_CONFIG_DRAFT_HEAD_H

#include "engine/config/config.h"

/* Returns whether config.json describes a draft head of any kind, rather than a whole model. */
bool ls_is_draft_head(const ls_fields *fields);

/* Reads an EAGLE-3 head's own settings into `head`, and then moves `fields` to the settings of its
 * layers, which it makes those of an ordinary model. */
void ls_read_eagle3_head(ls_fields *fields, const ls_config *target, ls_draft_head_config *head);

/* Makes `config` describe the target's first MTP layer, or fails if it has none. The result shares
 * memory with the target, so it must not be freed. */
bool ls_config_of_mtp_head(const ls_config *target, ls_config *config, ls_error *error);

#endif
