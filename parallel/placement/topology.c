#include "parallel/placement/topology.h"

#include <hwloc/glibc-sched.h>
#include <limits.h>
#include <stdlib.h>

#include "base/host.h"
#include "parallel/shards.h"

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

/* Fills `nodes` with the runs of cores that have the same memory, and returns their number. */
static int find_nodes(hwloc_topology_t topology, hwloc_const_bitmap_t cpus, ls_range *nodes) {
    int count = 0, index = 0;
    for (hwloc_obj_t core = NULL, last = NULL; (core = next_core(topology, cpus, core));
         last = core, index++) {
        if (!last || !hwloc_bitmap_isequal(core->nodeset, last->nodeset))
            nodes[count++] = (ls_range){index, 0};
        nodes[count - 1].count++;
    }
    return count;
}

/* Whole nodes for a rank, or whole ranks for a node. */
static ls_range cut_along_nodes(const ls_range *nodes, int count, int ranks, int rank) {
    if (ranks < count) {
        ls_range own = ls_shard_width(count, 1, ranks, rank);
        ls_range first = nodes[own.first], last = nodes[own.first + own.count - 1];
        return (ls_range){first.first, last.first + last.count - first.first};
    }
    /* Each rank in turn goes where it gets the most cores. */
    int *guests = ls_alloc(count, sizeof *guests);
    for (int placed = 0; placed < ranks; placed++) {
        int best = 0;
        for (int node = 1; node < count; node++)
            if (nodes[node].count * (guests[best] + 1) > nodes[best].count * (guests[node] + 1))
                best = node;
        guests[best]++;
    }
    int node = 0;
    while (rank >= guests[node])
        rank -= guests[node++];
    ls_range share = ls_shard_width(nodes[node].count, 1, guests[node], rank);
    free(guests);
    return (ls_range){nodes[node].first + share.first, share.count};
}

/* Narrows `cpus` to one rank's cores. */
static int split(hwloc_topology_t topology, hwloc_bitmap_t cpus, int ranks, int rank) {
    int cores = count_cores(topology, cpus);
    if (cores < ranks)
        return 1;
    ls_range *nodes = ls_alloc(cores, sizeof *nodes);
    int count = find_nodes(topology, cpus, nodes);
    bool fair = true; /* all ranks go at the pace of the slowest */
    for (int each = 0; each < ranks; each++)
        fair &= 2 * cut_along_nodes(nodes, count, ranks, each).count >= cores / ranks;
    ls_range share =
        fair ? cut_along_nodes(nodes, count, ranks, rank) : ls_shard_width(cores, 1, ranks, rank);
    free(nodes);

    int index = 0;
    for (hwloc_obj_t core = NULL; (core = next_core(topology, cpus, core)); index++)
        if (index < share.first || index >= share.first + share.count)
            hwloc_bitmap_andnot(cpus, cpus, core->cpuset);
    return share.count;
}

/* The allowed cores near the GPU; if there are none, those of the next larger part of the node. */
static void find_near_cpus(hwloc_topology_t topology, const ls_claim *claim, hwloc_bitmap_t cpus) {
    hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, &claim->allowed, sizeof claim->allowed);
    hwloc_obj_t part = hwloc_get_pcidev_by_busidstring(topology, claim->gpu.text);
    while (part && !(part->cpuset && hwloc_bitmap_intersects(part->cpuset, cpus)))
        part = part->parent;
    if (part)
        hwloc_bitmap_and(cpus, cpus, part->cpuset);
}

static int count_equal(hwloc_bitmap_t *pools, int count, hwloc_const_bitmap_t pool) {
    int equal = 0;
    for (int i = 0; i < count; i++)
        equal += hwloc_bitmap_isequal(pools[i], pool);
    return equal;
}

/* Pools are parts of a tree, so two that meet are nested. Afterwards they are equal. */
static void merge_nested(hwloc_bitmap_t *pools, int count) {
    for (int i = 0; i < count; i++)
        for (int other = 0; other < count; other++)
            if (hwloc_bitmap_intersects(pools[i], pools[other]))
                hwloc_bitmap_or(pools[i], pools[i], pools[other]);
}

int ls_share_cores(hwloc_topology_t topology, const ls_claim *claims, int count, int index,
                   hwloc_bitmap_t cpus) {
    const cpu_set_t *allowed = &claims[index].allowed;
    hwloc_bitmap_t *pools = (hwloc_bitmap_t *)ls_alloc(count, sizeof(hwloc_bitmap_t));
    int rivals = 0, own = 0;
    for (int i = 0; i < count; i++) {
        if (!CPU_EQUAL(&claims[i].allowed, allowed))
            continue;
        own += i < index;
        pools[rivals] = hwloc_bitmap_alloc();
        find_near_cpus(topology, &claims[i], pools[rivals++]);
    }
    merge_nested(pools, rivals);
    bool enough = true;
    for (int i = 0; i < rivals; i++)
        enough &= count_cores(topology, pools[i]) >= count_equal(pools, rivals, pools[i]);

    int threads = 0;
    if (enough) {
        hwloc_bitmap_copy(cpus, pools[own]);
        threads =
            split(topology, cpus, count_equal(pools, rivals, cpus), count_equal(pools, own, cpus));
    } else {
        hwloc_cpuset_from_glibc_sched_affinity(topology, cpus, allowed, sizeof *allowed);
        threads = split(topology, cpus, rivals, own);
    }
    for (int i = 0; i < rivals; i++)
        hwloc_bitmap_free(pools[i]);
    free((void *)pools);
    return threads;
}

/* How far up from `start` the way to `card` turns down. */
static int steps_to(hwloc_obj_t start, hwloc_obj_t card) {
    int steps = 0;
    for (; start; start = start->parent, steps++)
        for (hwloc_obj_t above = card; above; above = above->parent)
            if (above == start)
                return steps;
    return steps;
}

static const char *nearest_of(hwloc_topology_t topology, hwloc_obj_t start,
                              hwloc_obj_osdev_type_t type) {
    const char *name = NULL;
    int fewest = INT_MAX;
    for (hwloc_obj_t card = NULL; (card = hwloc_get_next_osdev(topology, card));)
        if (card->attr->osdev.type == type && steps_to(start, card) < fewest) {
            fewest = steps_to(start, card);
            name = card->name;
        }
    return name;
}

const char *ls_nearest_card(hwloc_topology_t topology, ls_bus_id gpu, hwloc_const_bitmap_t cpus) {
    hwloc_obj_t start = hwloc_get_pcidev_by_busidstring(topology, gpu.text);
    start = start ? start : hwloc_get_obj_covering_cpuset(topology, cpus);
    const char *rdma = nearest_of(topology, start, HWLOC_OBJ_OSDEV_OPENFABRICS);
    return rdma ? rdma : nearest_of(topology, start, HWLOC_OBJ_OSDEV_NETWORK);
}
