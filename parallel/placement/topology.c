/* Divides a machine's cores among its ranks, and finds their nearest network cards. A CPU is a
 * hardware thread, and a core's index counts only the cores of the CPU set in question. A rank's
 * pool is the set of its allowed CPUs that are nearest to its GPU. A range is {first, count}, and
 * ls_shard_width(n, 1, ranks, rank) is a rank's even share of n things. */
#include "parallel/placement/topology.h"

#include <hwloc/glibc-sched.h>
#include <limits.h>
#include <stdlib.h>

#include "base/host.h"
#include "parallel/shards.h"

/* Iterates over the cores that have a CPU in `cpus`. Start with NULL; it returns NULL at the end.
 */
static hwloc_obj_t next_core(hwloc_topology_t topology, hwloc_const_bitmap_t cpus,
                             hwloc_obj_t core) {
    int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    return hwloc_get_next_obj_covering_cpuset_by_depth(topology, cpus, depth, core);
}

static int count_cores(hwloc_topology_t topology, hwloc_const_bitmap_t cpus) {
    int cores = 0;
    for (hwloc_obj_t core = NULL; (core = next_core(topology, cpus, core));)
        cores++;
    return cores;
}

/* Groups the cores of `cpus` by NUMA node. Fills `numa_nodes` with each one's range of core
 * indices, and returns how many there are. */
static int find_numa_nodes(hwloc_topology_t topology, hwloc_const_bitmap_t cpus,
                           ls_range *numa_nodes) {
    int numa_count = 0, core_index = 0;
    for (hwloc_obj_t core = NULL, last = NULL; (core = next_core(topology, cpus, core));
         last = core, core_index++) {
        if (!last || !hwloc_bitmap_isequal(core->nodeset, last->nodeset))
            numa_nodes[numa_count++] = (ls_range){core_index, 0};
        numa_nodes[numa_count - 1].count++;
    }
    return numa_count;
}

/* Returns a rank's range of core indices, such that a rank gets either whole NUMA nodes or a part
 * of a single one. `numa_nodes` has the core indices of each of them. */
static ls_range split_by_numa_node(const ls_range *numa_nodes, int numa_count, int ranks,
                                   int rank) {
    if (ranks < numa_count) {
        ls_range own = ls_shard_width(numa_count, 1, ranks, rank);
        ls_range first = numa_nodes[own.first], last = numa_nodes[own.first + own.count - 1];
        return (ls_range){first.first, last.first + last.count - first.first};
    }
    /* Assigns each rank in turn to the NUMA node where it gets the most cores. */
    int *ranks_on_numa = ls_alloc(numa_count, sizeof *ranks_on_numa);
    for (int placed = 0; placed < ranks; placed++) {
        int best = 0;
        for (int numa = 1; numa < numa_count; numa++)
            if (numa_nodes[numa].count * (ranks_on_numa[best] + 1) >
                numa_nodes[best].count * (ranks_on_numa[numa] + 1))
                best = numa;
        ranks_on_numa[best]++;
    }
    int numa = 0;
    while (rank >= ranks_on_numa[numa])
        rank -= ranks_on_numa[numa++];
    ls_range share = ls_shard_width(numa_nodes[numa].count, 1, ranks_on_numa[numa], rank);
    free(ranks_on_numa);
    return (ls_range){numa_nodes[numa].first + share.first, share.count};
}

/* Narrows `cpus` to one rank's share, and returns its number of cores. With fewer cores than ranks,
 * it leaves `cpus` as it is and returns 1. */
static int narrow_to_share(hwloc_topology_t topology, hwloc_bitmap_t cpus, int ranks, int rank) {
    int cores = count_cores(topology, cpus);
    if (cores < ranks)
        return 1;
    ls_range *numa_nodes = ls_alloc(cores, sizeof *numa_nodes);
    int numa_count = find_numa_nodes(topology, cpus, numa_nodes);
    /* Every step waits for the slowest rank, so none may get less than half of an even share. */
    bool fair = true;
    for (int other_rank = 0; other_rank < ranks; other_rank++)
        fair &= 2 * split_by_numa_node(numa_nodes, numa_count, ranks, other_rank).count >=
                cores / ranks;
    ls_range share = fair ? split_by_numa_node(numa_nodes, numa_count, ranks, rank)
                          : ls_shard_width(cores, 1, ranks, rank);
    free(numa_nodes);

    int core_index = 0;
    for (hwloc_obj_t core = NULL; (core = next_core(topology, cpus, core)); core_index++)
        if (core_index < share.first || core_index >= share.first + share.count)
            hwloc_bitmap_andnot(cpus, cpus, core->cpuset);
    return share.count;
}

/* Sets `cpus` to the allowed CPUs that are nearest to the rank's GPU in the topology tree, or to
 * all allowed CPUs if it has no known GPU. */
static void find_near_cpus(hwloc_topology_t topology, const ls_rank_resources *rank,
                           hwloc_bitmap_t cpus) {
    hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, &rank->allowed, sizeof rank->allowed);
    hwloc_obj_t ancestor = hwloc_get_pcidev_by_busidstring(topology, rank->gpu.text);
    while (ancestor && !(ancestor->cpuset && hwloc_bitmap_intersects(ancestor->cpuset, cpus)))
        ancestor = ancestor->parent;
    if (ancestor)
        hwloc_bitmap_and(cpus, cpus, ancestor->cpuset);
}

/* Returns how many of the first `count` pools equal `pool`. */
static int count_equal_pools(hwloc_bitmap_t *pools, int count, hwloc_const_bitmap_t pool) {
    int equal = 0;
    for (int i = 0; i < count; i++)
        equal += hwloc_bitmap_isequal(pools[i], pool);
    return equal;
}

/* Replaces overlapping pools by their union. Pools are subtrees of the topology, so of two that
 * overlap, one contains the other. */
static void merge_nested_pools(hwloc_bitmap_t *pools, int count) {
    for (int i = 0; i < count; i++)
        for (int other = 0; other < count; other++)
            if (hwloc_bitmap_intersects(pools[i], pools[other]))
                hwloc_bitmap_or(pools[i], pools[i], pools[other]);
}

int ls_share_cores(hwloc_topology_t topology, const ls_rank_resources *resources, int node_ranks,
                   int node_rank, hwloc_bitmap_t cpus) {
    const cpu_set_t *allowed = &resources[node_rank].allowed;
    hwloc_bitmap_t *pools = (hwloc_bitmap_t *)ls_alloc(node_ranks, sizeof(hwloc_bitmap_t));
    /* The peers are the ranks with the same allowed CPUs as this one, which is peer number
     * `own_peer`. Each has a pool of the CPUs near its GPU. */
    int peers = 0, own_peer = 0;
    for (int i = 0; i < node_ranks; i++) {
        if (!CPU_EQUAL(&resources[i].allowed, allowed))
            continue;
        own_peer += i < node_rank;
        pools[peers] = hwloc_bitmap_alloc();
        find_near_cpus(topology, &resources[i], pools[peers++]);
    }
    merge_nested_pools(pools, peers);
    bool pools_are_large_enough = true; /* every pool has a core for each rank that shares it */
    for (int i = 0; i < peers; i++)
        pools_are_large_enough &=
            count_cores(topology, pools[i]) >= count_equal_pools(pools, peers, pools[i]);

    int threads = 0;
    if (pools_are_large_enough) {
        /* The peers with this pool divide it, in their order. */
        hwloc_bitmap_copy(cpus, pools[own_peer]);
        threads = narrow_to_share(topology, cpus, /* ranks */ count_equal_pools(pools, peers, cpus),
                                  /* rank */ count_equal_pools(pools, own_peer, cpus));
    } else {
        hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, allowed, sizeof *allowed);
        threads = narrow_to_share(topology, cpus, peers, own_peer);
    }
    for (int i = 0; i < peers; i++)
        hwloc_bitmap_free(pools[i]);
    free((void *)pools);
    return threads;
}

/* Counts the levels from `start` up to its lowest common ancestor with `card`. */
static int levels_to_common_ancestor(hwloc_obj_t start, hwloc_obj_t card) {
    int steps = 0;
    for (; start; start = start->parent, steps++)
        for (hwloc_obj_t above = card; above; above = above->parent)
            if (above == start)
                return steps;
    return steps;
}

/* Returns the name of the card of this type that is nearest to `start` in the topology tree, or
 * NULL if there is none. */
static const char *nearest_card_of_type(hwloc_topology_t topology, hwloc_obj_t start,
                                        hwloc_obj_osdev_type_t type) {
    const char *name = NULL;
    int fewest = INT_MAX;
    for (hwloc_obj_t card = NULL; (card = hwloc_get_next_osdev(topology, card));)
        if (card->attr->osdev.type == type && levels_to_common_ancestor(start, card) < fewest) {
            fewest = levels_to_common_ancestor(start, card);
            name = card->name;
        }
    return name;
}

const char *ls_nearest_card(hwloc_topology_t topology, ls_bus_id gpu, hwloc_const_bitmap_t cpus) {
    hwloc_obj_t start = hwloc_get_pcidev_by_busidstring(topology, gpu.text);
    start = start ? start : hwloc_get_obj_covering_cpuset(topology, cpus);
    const char *rdma = nearest_card_of_type(topology, start, HWLOC_OBJ_OSDEV_OPENFABRICS);
    return rdma ? rdma : nearest_card_of_type(topology, start, HWLOC_OBJ_OSDEV_NETWORK);
}
