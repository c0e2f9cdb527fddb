/* Which cores, memory and network card are a rank's: pure functions of a node's topology. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_TOPOLOGY_H
#define LOCKSTEP_PARALLEL_PLACEMENT_TOPOLOGY_H

#include <hwloc.h>
#include <sched.h>

#include "kernels/kernels.h"

/* What a rank comes with. */
typedef struct {
    cpu_set_t allowed;
    ls_bus_id gpu; /* empty on the CPU */
} ls_claim;

/* Sets `cpus` to the share of claims[index], and returns how many threads that can keep busy.
 *
 * Ranks that are allowed the same cores split them, whole and without overlap: those near their
 * GPUs if all can have some, and along NUMA nodes unless a rank would lose over half of its share
 * by it. Ranks that outnumber their cores all keep them. */
int ls_share_cores(hwloc_topology_t topology, const ls_claim *claims, int count, int index,
                   hwloc_bitmap_t cpus);

/* The name of the card closest to the GPU, or without one to `cpus`; NULL if there is none. RDMA
 * cards come before all others. */
const char *ls_nearest_card(hwloc_topology_t topology, ls_bus_id gpu, hwloc_const_bitmap_t cpus);

#endif
