/* Includes nccl.h, and declares the symmetric-window API if that header is too old to have it. The
 * library that is loaded at run time may be newer than the header. */
#ifndef LOCKSTEP_PARALLEL_COLLECTIVES_NCCL_COMPAT_H
#define LOCKSTEP_PARALLEL_COLLECTIVES_NCCL_COMPAT_H

#include <nccl.h>

#ifndef NCCL_WIN_COLL_SYMMETRIC
#define NCCL_WIN_COLL_SYMMETRIC 0x01

#ifdef __cplusplus
extern "C" {
#endif
typedef struct ncclWindow *ncclWindow_t;
ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void *memory, size_t bytes, ncclWindow_t *,
                                    int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t);
#ifdef __cplusplus
}
#endif
#endif

#ifndef NCCL_WIN_REQUIRED_ALIGNMENT
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#endif

#endif
