/* Replaces nccl.c in a build without NCCL. */
#include "parallel/collectives/collectives.h"
#include "parallel/placement/node_info.h"

ls_collectives *ls_nccl_open(ls_group *group, ls_device *device, bool share_gpu, ls_error *error) {
    (void)group, (void)device, (void)share_gpu;
    ls_error_set(error, "this build has no NCCL, which several GPUs need; install it and rebuild, "
                        "with -DNCCL_ROOT=FOLDER if it is not found");
    return NULL;
}

ls_version_text ls_nccl_version(void) {
    return (ls_version_text){""};
}
