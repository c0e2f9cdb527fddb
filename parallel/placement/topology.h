/* Assigns CPU cores and a network card to each rank of a node. These are pure functions of the
 * node's hwloc topology. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_TOPOLOGY_H
#define LOCKSTEP_PARALLEL_PLACEMENT_TOPOLOGY_H

#include <hwloc.h>
#include <sched.h>

#include "kernels/kernels.h"

/* The CPUs that a rank may use, and the GPU that it should be near. */
typedef struct {
    cpu_set_t allowed;
    ls_bus_id gpu; /* empty on the CPU */
} ls_rank_resources;

/* Sets `cpus` to the share of the rank with resources[node_rank], among the `node_ranks` on this
 * machine, and returns how many threads it should run there.
 *
 * Ranks that are allowed the same CPUs split them into whole cores, without overlap. Each gets
 * cores near its GPU, if that is possible for all of them. The split follows NUMA nodes, unless a
 * rank would then lose over half of an even share. If ranks outnumber their cores, each keeps them
 * all. */
int ls_share_cores(hwloc_topology_t topology, const ls_rank_resources *resources, int node_ranks,
                   int node_rank, hwloc_bitmap_t cpus);

/* Returns the name of the network card closest to the GPU, or to `cpus` if there is no GPU. RDMA
 * cards are preferred to all others. Returns NULL if there is no card. */
const char *ls_nearest_card(hwloc_topology_t topology, ls_bus_id gpu, hwloc_const_bitmap_t cpus);

#endif
