/* The self-test of the collectives. It reports its cases through kernels/selftest/selftest.h. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_SELFTEST_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_SELFTEST_H

#include "parallel/collectives/collectives.h"

/* Collective. Call it between ls_selftest_begin and ls_selftest_end, with the device that these
 * collectives use. */
void ls_selftest_collectives(ls_group *group, ls_collectives *collectives);

#endif
