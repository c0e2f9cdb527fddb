/* Finds out without CUDA whether this process has been given an NVIDIA GPU. That tells a machine
 * with no GPU from one whose GPU CUDA cannot use. */
#ifndef LOCKSTEP_PARALLEL_PLACEMENT_GPU_PRESENCE_H
#define LOCKSTEP_PARALLEL_PLACEMENT_GPU_PRESENCE_H

/* Returns the path of a GPU's device file or, on a host that has none, of its PCI device. Returns
 * NULL if there is no GPU, or if CUDA_VISIBLE_DEVICES, Slurm or a container withholds them all.
 * Free the result. */
char *ls_find_present_gpu(void);

#endif
