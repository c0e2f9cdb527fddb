#include "parallel/placement/placement.h"

#include <stdlib.h>

#include "base/host.h"
#include "parallel/collectives/startup_check.h"
#include "parallel/group/group.h"
#include "parallel/placement/cores.h"

/* Collective. Counts in `placement->ranks_on_device` the ranks that have this rank's GPU, and fails
 * if there are several unless `may_share`. It compares UUIDs across the whole job, because
 * containers on one node can look like different hosts. */
static bool count_ranks_on_gpu(ls_group *group, bool may_share, int visible_gpus,
                               ls_placement *placement, ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    const ls_device *device = placement->device;
    char(*uuids)[sizeof device->uuid] = ls_alloc(self->ranks, sizeof *uuids);
    ls_group_all_gather(group, device->uuid, uuids, sizeof *uuids);
    for (int rank = 0; rank < self->ranks; rank++)
        placement->ranks_on_device += memcmp(uuids[rank], device->uuid, sizeof *uuids) == 0;
    free(uuids);
    if (placement->ranks_on_device > 1 && !may_share)
        return ls_fail(error,
                       "%d ranks on %s would share a GPU (visible GPUs: %d); start one rank for "
                       "each GPU, or use --device cpu",
                       placement->ranks_on_device, self->host, visible_gpus);
    return true;
}

/* Collective. Opens this rank's GPU. Fails on all ranks if any cannot, or if ranks would share a
 * GPU without --share-gpu. */
static bool open_gpu(ls_group *group, const ls_settings *settings, int visible_gpus,
                     ls_placement *placement, ls_error *error) {
    placement->device = ls_cuda_open(placement->affinity.gpu, error);
    if (!ls_group_all_ok(group, placement->device, error))
        return false;
    return ls_group_all_ok(
        group, count_ranks_on_gpu(group, settings->share_gpu, visible_gpus, placement, error),
        error);
}

bool ls_place_rank(ls_group *group, const ls_settings *settings, ls_placement *placement,
                   ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    *placement = (ls_placement){.affinity.gpu = -1};
    /* This comes before any CUDA call, because the driver's threads inherit the CPU binding. */
    cpu_set_t allowed = ls_allowed_cores(settings->keep_binding);

    int visible_gpus = 0;
    if (settings->device != LS_DEVICE_CPU) {
        visible_gpus = ls_cuda_count(&placement->reason);
        /* GPUs are used only if every rank has one. */
        visible_gpus =
            ls_group_all_ok(group, visible_gpus > 0, &placement->reason) ? visible_gpus : 0;
    }
    if (visible_gpus == 0 && settings->device == LS_DEVICE_CUDA)
        return ls_fail(error, "--device cuda: %s", placement->reason.message);
    if (settings->device != LS_DEVICE_AUTO)
        ls_error_set(&placement->reason, "as asked");
    else if (visible_gpus > 0)
        ls_error_set(&placement->reason, "every rank sees a GPU");

    placement->on_gpu = visible_gpus > 0;
    if (visible_gpus > 0) {
        placement->affinity.gpu = self->node_rank % visible_gpus;
        placement->affinity.bus_id = ls_cuda_bus_id(placement->affinity.gpu);
    }
    int cores = ls_bind_to_cores(group, &allowed, &placement->affinity);
    if (visible_gpus > 0) {
        if (!open_gpu(group, settings, visible_gpus, placement, error))
            return false;
    } else {
        placement->device = ls_cpu_open(/* kernel_set */ NULL,
                                        settings->threads ? settings->threads : cores, error);
        placement->ranks_on_device = self->node_ranks;
    }
    if (self->ranks == 1)
        return true;
    placement->collectives =
        visible_gpus > 0 ? ls_nccl_open(group, placement->device, settings->share_gpu, error)
                         : ls_host_collectives_open(group, error);
    return placement->collectives &&
           ls_run_trial_all_reduce(group, placement->device, placement->collectives, error);
}

void ls_placement_close(ls_placement *placement) {
    if (placement->collectives)
        placement->collectives->close(placement->collectives);
    if (placement->device)
        placement->device->kernels->close(placement->device);
}
