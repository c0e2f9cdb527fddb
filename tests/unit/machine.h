/* A made-up node, written as hwloc's XML.
 *
 * It has two sockets of 16 cores, and CPU n + 32 is the second thread of core n. Four PCIe switches
 * each hold two GPUs and the RDMA card mlx5_SWITCH; the first also has the Ethernet card eth0. */
#ifndef LOCKSTEP_TESTS_UNIT_MACHINE_H
#define LOCKSTEP_TESTS_UNIT_MACHINE_H

#include "parallel/placement/topology.h"

enum { MACHINE_CORES = 32, MACHINE_GPUS = 8 };

typedef struct {
    int numa_nodes;   /* 2, or 4 for sub-NUMA clustering */
    int core_threads; /* 1 or 2 */
    bool rdma;
} machine;

hwloc_topology_t load_machine(machine shape);
/* The PCI address of one of the node's GPUs. */
ls_bus_id machine_gpu(int gpu);

#endif
