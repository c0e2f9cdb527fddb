/* --layers, --kv-heads and --mla-latent: changes a model's depth or its kind of attention, so that
 * designs can be benchmarked with dummy weights. */
#ifndef LOCKSTEP_ENGINE_CONFIG_RESHAPING_H
#define LOCKSTEP_ENGINE_CONFIG_RESHAPING_H

#include "engine/config/family.h"
#include "lockstep/lockstep.h"

/* Rewrites the JSON settings before they are read, and returns the traits to read them with. A
 * field of `wanted` that is 0 asks for no change; its `latent` is the width of MLA's latent. */
ls_family_traits ls_reshape(ls_fields *fields, ls_family_traits traits, ls_reshaping wanted);

#endif
