/* What `doctor` asks about the CUDA software and about pairs of GPUs. It is in every build. */
#ifndef LOCKSTEP_KERNELS_CUDA_GPU_INFO_H
#define LOCKSTEP_KERNELS_CUDA_GPU_INFO_H

#include "kernels/kernels.h"

/* What is not there is empty. */
typedef struct {
    char driver[32], runtime[32], architectures[256];
} ls_cuda_versions;
ls_cuda_versions ls_cuda_gpu_info(void);

/* Empty until a GPU has been opened. */
typedef struct {
    char text[40];
} ls_version_text;
ls_version_text ls_blas_version(void);

/* Whether a GPU can reach the memory of another on its node, which this process may not see. */
typedef enum { LS_PEER_SAME, LS_PEER_DIRECT, LS_PEER_NONE, LS_PEER_HIDDEN } ls_peer_access;
ls_peer_access ls_cuda_peer_access(const ls_device *device, const char *peer_uuid);

#endif
