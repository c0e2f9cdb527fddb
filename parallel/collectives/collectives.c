/* Memory for all-reduces. `collectives` is NULL for a single rank, and has an allocator of its own
 * only where some memory is faster than the device's ordinary kind, as with NCCL. */
#include "parallel/collectives/collectives.h"

void *ls_allocate_for_all_reduce(ls_device *device, ls_collectives *collectives, size_t bytes,
                                 ls_error *error) {
    return collectives && collectives->allocate ? collectives->allocate(collectives, bytes, error)
                                                : device->kernels->allocate(device, bytes, error);
}

void ls_release_for_all_reduce(ls_device *device, ls_collectives *collectives, void *memory,
                               size_t bytes) {
    if (collectives && collectives->release)
        collectives->release(collectives, memory, bytes);
    else
        device->kernels->release(device, memory, bytes);
}
