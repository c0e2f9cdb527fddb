#include "parallel/collectives/startup_check.h"

#include "lockstep/group.h"
#include "parallel/group/group.h"

enum { ELEMENTS = 4096, BYTES = ELEMENTS * sizeof(float) };

static const ls_quick_operation on_gpus = {
    .what = "a trial all-reduce between the GPUs",
    .advice =
        "if it works with NCCL_P2P_DISABLE=1, PCIe ACS or the IOMMU blocks writes between GPUs and "
        "should be turned off; between nodes, check NCCL_SOCKET_IFNAME and NCCL_IB_HCA"};
static const ls_quick_operation on_cpus = {
    .what = "a trial all-reduce between the ranks",
    .advice = "check MPI's network, and name the interface that joins the nodes in "
              "OMPI_MCA_btl_tcp_if_include"};

/* A rank's input. These are arbitrary small integers, whose sum is exact in any order. */
static float input_value(int rank, int index) {
    return (float)((rank + 1) * (index + 1) % 251 + 1);
}

/* Fails, with the trial's name and advice, unless `sums` are the sums of all ranks' inputs. */
static bool check_sums(const float *sums, int ranks, const ls_quick_operation *trial,
                       ls_error *error) {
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
    /* Only a GPU has a stream. */
    const ls_quick_operation *trial = device->stream ? &on_gpus : &on_cpus;
    void *device_values = ls_allocate_for_all_reduce(device, collectives, BYTES, error);
    float *host_values = device_values ? kernels->allocate_staging(device, BYTES, error) : NULL;
    bool ok = ls_group_all_ok(group, host_values, error) && host_values;
    if (ok) {
        for (int i = 0; i < ELEMENTS; i++)
            host_values[i] = input_value(self->rank, i);
        ls_group_set_quick_operation(group, trial);
        kernels->upload(device, device_values, host_values, BYTES);
        collectives->all_reduce(collectives, device_values, ELEMENTS, LS_SUM_FLOAT);
        kernels->download(device, host_values, device_values, BYTES);
        kernels->signal(device, /* fence */ 0);
        /* If this rank could not run the all-reduce, the others are stuck in it, so the job must be
         * aborted. */
        if (!collectives->check(collectives, error) || !kernels->wait(device, /* fence */ 0, error))
            ls_group_abort(group, error);
        ok = ls_group_all_ok(group, check_sums(host_values, self->ranks, trial, error), error);
        ls_group_set_quick_operation(group, NULL);
    }
    if (device_values)
        ls_release_for_all_reduce(device, collectives, device_values, BYTES);
    if (host_values)
        kernels->release_staging(device, host_values, BYTES);
    return ok;
}
