/* What this floor's libraries say about themselves and the node, for `doctor`. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_NODE_INFO_H
#define LOCKSTEP_PARALLEL_PLACEMENT_NODE_INFO_H

#include <stdio.h>

#include "kernels/cuda/gpu_info.h"

typedef struct {
    char mpi[64], hwloc[16]; /* versions */
    int nvidia_gpus;         /* on the PCI bus, whether or not they can be used */
} ls_node_info;

ls_node_info ls_read_node_info(void);

/* Empty until NCCL has been loaded. */
ls_version_text ls_nccl_version(void);

/* NCCL says only in its log how it reaches its peers. Called before NCCL starts, this sends that
 * log to a file in memory. NULL if the user has asked for the log. */
FILE *ls_divert_nccl_log(void);

/* The kinds of connection that NCCL has made so far, which is on first use. */
typedef struct {
    char names[8][48]; /* "P2P", "SHM", "NET/Socket", "NET/IB/GDRDMA" */
    int count;
} ls_transports;

ls_transports ls_logged_transports(FILE *log);

#endif
