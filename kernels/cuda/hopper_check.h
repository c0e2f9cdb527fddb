/* The start-up check of the wgmma attention kernels (hopper_*.cu) against the mma.sync ones. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_CHECK_H
#define LOCKSTEP_KERNELS_CUDA_HOPPER_CHECK_H

#include "kernels/cuda/device.h"

/* If this environment variable is set, the wgmma kernels are never used. */
#define LS_NO_WGMMA_VARIABLE "LOCKSTEP_NO_WGMMA"

/* The operation `check_attention` of kernels/kernels.h. */
bool ls_cuda_check_attention(ls_device *device, const ls_attention *shape, ls_error *notice,
                             ls_error *error);

#endif
