/* Other layers or another kind of attention on a model's shape, to compare their speeds. */
#ifndef LOCKSTEP_ENGINE_CONFIG_RESHAPING_H
#define LOCKSTEP_ENGINE_CONFIG_RESHAPING_H

#include "engine/config/family.h"
#include "lockstep/lockstep.h"

/* Rewrites a config's settings, and returns the traits to read them with. */
unsigned ls_reshape(ls_fields *fields, unsigned traits, ls_reshaping to);

#endif
