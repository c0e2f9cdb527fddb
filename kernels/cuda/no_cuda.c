/* Stands in for the CUDA back end in a build without CUDA: it reports that there are no GPUs. */
#include "kernels/cuda/gpu_info.h"

int ls_cuda_count(ls_error *error) {
    ls_error_set(error, "this build has no CUDA back end; rebuild with CUDA toolkit 12 or newer");
    return 0;
}

ls_bus_id ls_cuda_bus_id(int ordinal) {
    (void)ordinal;
    return (ls_bus_id){""};
}

ls_device *ls_cuda_open(int ordinal, ls_error *error) {
    (void)ordinal;
    ls_cuda_count(error);
    return NULL;
}

ls_cuda_versions ls_cuda_gpu_info(void) {
    return (ls_cuda_versions){0};
}

ls_version_text ls_blas_version(void) {
    return (ls_version_text){""};
}

ls_peer_access ls_cuda_peer_access(const ls_device *device, const char *peer_uuid) {
    (void)device, (void)peer_uuid;
    return LS_PEER_HIDDEN;
}
