/* --layers, --kv-heads, --mla-latent and --full-attention-interval: changes a model's depth or its
 * kind of attention, so that designs can be benchmarked with dummy weights. */
#ifndef LOCKSTEP_ENGINE_CONFIG_RESHAPING_H
#define LOCKSTEP_ENGINE_CONFIG_RESHAPING_H

#include "engine/config/config.h"

enum { LS_USUAL_FULL_ATTENTION_INTERVAL = 4 };

/* Returns the sizes, in Qwen3.5's proportions, of a Gated DeltaNet layer that takes the place of
 * attention with these heads. It leaves `layers` at 0. */
ls_delta_net_config ls_delta_net_replacing(int query_heads, int value_width);

/* Rewrites the JSON settings before they are read, and returns the traits to read them with. A
 * field of `wanted` that is 0 asks for no change; its `latent` is the width of MLA's latent. */
ls_family_traits ls_reshape(ls_fields *fields, ls_family_traits traits, ls_reshaping wanted);

#endif
