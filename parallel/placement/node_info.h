/* Facts about the node and about MPI, hwloc and NCCL, for the `doctor` command. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_NODE_INFO_H
#define LOCKSTEP_PARALLEL_PLACEMENT_NODE_INFO_H

#include <stdio.h>

#include "kernels/cuda/gpu_info.h"

typedef struct {
    char mpi[64], hwloc[16]; /* versions */
} ls_node_info;

ls_node_info ls_read_node_info(void);

/* Returns NCCL's version, such as "2.27.3", which is empty until NCCL has been loaded. */
ls_version_text ls_nccl_version(void);

/* Redirects NCCL's log to a file in memory, since only the log says which transports NCCL uses.
 * Call it before NCCL starts. Returns NULL, and changes nothing, if the user has turned the log on.
 */
FILE *ls_divert_nccl_log(void);

/* The transports of the connections that NCCL has logged so far. It connects on first use. */
typedef struct {
    char names[8][48]; /* "P2P", "SHM", "NET/Socket", "NET/IB/GDRDMA" */
    int count;
} ls_transports;

ls_transports ls_logged_transports(FILE *log);

#endif
