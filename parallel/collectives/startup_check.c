#include "parallel/collectives/startup_check.h"

#include "lockstep/group.h"
#include "parallel/group/group.h"

enum { ELEMENTS = 4096, BYTES = ELEMENTS * sizeof(float) };

static const ls_short_wait on_gpus = {
    "a trial all-reduce between the GPUs",
    "if it works with NCCL_P2P_DISABLE=1, PCIe ACS or the IOMMU blocks writes between GPUs and "
    "should be turned off; between nodes, check NCCL_SOCKET_IFNAME and NCCL_IB_HCA"};
static const ls_short_wait on_cpus = {
    "a trial all-reduce between the ranks",
    "check MPI's network, and name the interface that joins the nodes in "
    "OMPI_MCA_btl_tcp_if_include"};

/* A rank's input. These are small integers, whose sum is exact in any order. */
static float input_value(int rank, int index) {
    return (float)((rank + 1) * (index + 1) % 251 + 1);
}

/* Fails, with the trial's name and advice, unless `sums` are the sums of all ranks' inputs. */
static bool check_sums(const float *sums, int ranks, const ls_short_wait *trial, ls_error *error) {
    for (int i = 0; i < ELEMENTS; i++) {
        float expected = 0;
        for (int rank = 0; rank < ranks; rank++)
            expected += input_value(rank, i);
        if (sums[i] != expected)
            return ls_fail(error, "%s gave %g instead of %g; %s", trial->what, sums[i], expected,
                           trial->advice);
    }
    return true;
}

bool ls_run_trial_all_reduce(ls_group *group, ls_device *device, ls_collectives *collectives,
                             ls_error *error) {
    const ls_rank_info *self = ls_group_self(group);
    const ls_kernels *kernels = device->kernels;
    const ls_short_wait *trial = device->stream ? &on_gpus : &on_cpus;
    void *values = ls_allocate_for_all_reduce(device, collectives, BYTES, error);
    float *staging = values ? kernels->allocate_staging(device, BYTES, error) : NULL;
    bool ok = ls_group_all_ok(group, staging, error) && staging;
    if (ok) {
        for (int i = 0; i < ELEMENTS; i++)
            staging[i] = input_value(self->rank, i);
        ls_group_set_short_wait(group, trial);
        kernels->upload(device, values, staging, BYTES);
        collectives->all_reduce(collectives, values, ELEMENTS, LS_SUM_FLOAT);
        kernels->download(device, staging, values, BYTES);
        kernels->signal(device, /* fence */ 0);
        /* If this rank could not run the all-reduce, the others are stuck in it, so the job must be
         * aborted. */
        if (!collectives->check(collectives, error) || !kernels->wait(device, /* fence */ 0, error))
            ls_group_abort(group, error);
        ok = ls_group_all_ok(group, check_sums(staging, self->ranks, trial, error), error);
        ls_group_set_short_wait(group, NULL);
    }
    if (values)
        ls_release_for_all_reduce(device, collectives, values, BYTES);
    if (staging)
        kernels->release_staging(device, staging, BYTES);
    return ok;
}
