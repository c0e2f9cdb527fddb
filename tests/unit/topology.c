/* Tests the assignment of cores and network cards to ranks, on the made-up nodes of machine.h. */
#include "parallel/placement/topology.h"

#include <hwloc/glibc-sched.h>
#include <stdio.h>

#include "tests/support/suite.h"
#include "tests/unit/machine.h"

enum { MOST_RANKS = 40, TEXT_BYTES = 512 };

static const machine plain = {2, 1, true}, smt = {2, 2, true}, sub_numa = {4, 2, true};

static cpu_set_t parse_cpus(hwloc_topology_t topology, const char *list) {
    cpu_set_t set;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    hwloc_bitmap_list_sscanf(cpus, list);
    hwloc_cpuset_to_glibc_sched_affinity(topology, cpus, &set, sizeof set);
    hwloc_bitmap_free(cpus);
    return set;
}

static void check_shares(hwloc_topology_t topology, const ls_rank_resources *resources, int ranks,
                         const char *expected) {
    char shares[TEXT_BYTES] = "", *end = shares;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    for (int rank = 0; rank < ranks; rank++) {
        ls_share_cores(topology, resources, ranks, rank, cpus);
        end = stpcpy(end, rank > 0 ? " " : "");
        end += hwloc_bitmap_list_snprintf(end, shares + sizeof shares - end, cpus);
    }
    CHECK(strcmp(shares, expected) == 0, "%s, not %s", shares, expected);
    hwloc_bitmap_free(cpus);
}

static void shares_of_known_nodes(void) {
    const struct {
        machine shape;
        const char *allowed;
        const char *ranks; /* each one's GPU, c for none, or 9 for one that hwloc does not know */
        const char *shares;
    } cases[] = {
        {plain, "0-31", "01234567", "0-3 4-7 8-11 12-15 16-19 20-23 24-27 28-31"},
        {plain, "0-31", "5", "16-31"},
        {plain, "0-31", "01", "0-7 8-15"},
        {plain, "0-31", "7160", "16-23 0-7 24-31 8-15"},
        {plain, "0-31", "01234", "0-3 4-7 8-11 12-15 16-31"},
        {plain, "0-31", "99", "0-15 16-31"},
        {smt, "0-63", "014", "0-7,32-39 8-15,40-47 16-31,48-63"},
        {sub_numa, "0-31", "0267", "0-7 8-15 24-27 28-31"},
        /* Too few near cores, or none. */
        {plain, "0-7", "0145", "0-1 2-3 4-5 6-7"},
        {plain, "9-16", "0456", "9 10-11 12-13 14-15"},
        {sub_numa, "8-23", "07", "8-15 16-23"},
        {sub_numa, "0-15", "0245", "0-3 4-7 8-11 12-15"},

        {plain, "0-31", "c", "0-31"},
        {plain, "0-31", "cc", "0-15 16-31"},
        {plain, "0-31", "ccc", "0-7 8-15 16-31"},
        {smt, "0-63", "cc", "0-15,32-47 16-31,48-63"},
        {sub_numa, "0-31", "cc", "0-15 16-31"},
        {sub_numa, "0-31", "ccc", "0-7 8-15 16-31"},
        {plain, "4-21", "ccc", "4-9 10-15 16-21"},
        /* Lopsided sets, where a NUMA node of its own would starve a rank. */
        {plain, "0-16", "cc", "0-7 8-15"},
        {sub_numa, "0-16", "cc", "0-7 8-16"},
        {plain, "0-1", "ccc", "0-1 0-1 0-1"},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        hwloc_topology_t topology = load_machine(cases[i].shape);
        ls_rank_resources resources[MACHINE_GPUS] = {0};
        int ranks = (int)strlen(cases[i].ranks);
        for (int rank = 0; rank < ranks; rank++) {
            resources[rank].allowed = parse_cpus(topology, cases[i].allowed);
            if (cases[i].ranks[rank] != 'c')
                resources[rank].gpu = machine_gpu(cases[i].ranks[rank] - '0');
        }
        check_shares(topology, resources, ranks, cases[i].shares);
        hwloc_topology_destroy(topology);
    }
}

static void bindings_are_kept_even_far_from_the_gpu(void) {
    hwloc_topology_t topology = load_machine(plain);
    ls_rank_resources resources[] = {{parse_cpus(topology, "20-23"), machine_gpu(0)},
                                     {parse_cpus(topology, "0-15"), machine_gpu(1)},
                                     {parse_cpus(topology, "0-15"), machine_gpu(7)}};
    check_shares(topology, resources, LS_COUNT(resources), "20-23 0-7 8-15");
    hwloc_topology_destroy(topology);
}

/* Returns whether every share is made of whole, allowed cores, and the shares are disjoint whenever
 * there are enough cores. */
static bool shares_are_sound(hwloc_topology_t topology, const ls_rank_resources *resources,
                             int ranks, uint32_t cores, int core_threads) {
    bool sound = true, enough = __builtin_popcount(cores) >= ranks;
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    uint32_t taken = 0;
    for (int rank = 0; rank < ranks; rank++) {
        int threads = ls_share_cores(topology, resources, ranks, rank, cpus);
        uint64_t mask = hwloc_bitmap_to_ulong(cpus);
        uint32_t own = (uint32_t)mask;
        sound &= own && !(own & ~cores) && mask >> MACHINE_CORES == (core_threads > 1 ? own : 0);
        sound &= enough ? !(own & taken) && threads == __builtin_popcount(own) : threads == 1;
        taken |= own;
    }
    hwloc_bitmap_free(cpus);
    return sound;
}

static void random_cpusets_are_split_soundly(void) {
    random_seed(6);
    const machine shapes[] = {plain, smt, sub_numa};
    for (int i = 0; i < LS_COUNT(shapes); i++) {
        hwloc_topology_t topology = load_machine(shapes[i]);
        for (int round = 0; round < 200; round++) {
            uint32_t cores = 1U << random_between(0, MACHINE_CORES - 1);
            double density = random_unit();
            for (int core = 0; core < MACHINE_CORES; core++)
                cores |= (uint32_t)(random_unit() < density) << core;
            ls_rank_resources resources[MOST_RANKS] = {0};
            int ranks = round % 20 ? random_between(1, MACHINE_GPUS) : MOST_RANKS;
            for (int rank = 0; rank < ranks; rank++) {
                for (int cpu = 0; cpu < MACHINE_CORES * shapes[i].core_threads; cpu++)
                    if (cores >> cpu % MACHINE_CORES & 1)
                        CPU_SET(cpu, &resources[rank].allowed);
                if (round % 3)
                    resources[rank].gpu = machine_gpu(random_between(0, MACHINE_GPUS - 1));
            }
            CHECK(shares_are_sound(topology, resources, ranks, cores, shapes[i].core_threads),
                  "machine %d, round %d: %d ranks on %08x", i, round, ranks, cores);
        }
        hwloc_topology_destroy(topology);
    }
}

static void nearest_cards(void) {
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    hwloc_bitmap_set_range(cpus, 16, 19);
    hwloc_topology_t topology = load_machine(plain);
    for (int gpu = 0; gpu < MACHINE_GPUS; gpu++) {
        const char *card = ls_nearest_card(topology, machine_gpu(gpu), cpus);
        CHECK(strncmp(card, "mlx5_", 5) == 0 && card[5] == '0' + gpu / 2, "GPU %d: %s", gpu, card);
    }
    CU_ASSERT_STRING_EQUAL(ls_nearest_card(topology, (ls_bus_id){""}, cpus), "mlx5_2");
    hwloc_topology_destroy(topology);

    topology = load_machine((machine){2, 1, false});
    CU_ASSERT_STRING_EQUAL(ls_nearest_card(topology, machine_gpu(7), cpus), "eth0");
    hwloc_topology_destroy(topology);
    hwloc_bitmap_free(cpus);
}

int main(void) {
    return RUN_SUITE(TEST(shares_of_known_nodes), TEST(bindings_are_kept_even_far_from_the_gpu),
                     TEST(random_cpusets_are_split_soundly), TEST(nearest_cards));
}
