/* Sampling parameters as JSON fields. Requests and generation_config.json use the same names. */
#ifndef LOCKSTEP_BASE_SAMPLER_FIELDS_H
#define LOCKSTEP_BASE_SAMPLER_FIELDS_H

#include "base/fields.h"
#include "lockstep/lockstep.h"

/* Overwrites the parameters that the object has, and leaves the others as they are. */
void ls_read_sampler(ls_fields *fields, ls_sampler *sampler);

#endif
