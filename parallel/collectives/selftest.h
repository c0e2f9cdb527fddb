/* The check of a rank's collectives, in the manner of kernels/selftest/selftest.h. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_SELFTEST_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_SELFTEST_H

#include "parallel/collectives/collectives.h"

/* Collective, between ls_selftest_begin and ls_selftest_end for the device of these collectives. */
void ls_selftest_collectives(ls_group *group, ls_collectives *collectives);

#endif
