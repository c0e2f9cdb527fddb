/* The work that `doctor` gives a rank's device: the checks, and the timings. */
#include <stdlib.h>

#include "base/host.h"
#include "kernels/selftest/selftest.h"
#include "launch/doctor/examination.h"
#include "lockstep/group.h"
#include "parallel/collectives/selftest.h"
#include "parallel/group/group.h"

typedef struct {
    ls_group *group;
    const char *check; /* that is running */
    bool has_failed;   /* it has */
    int checks, cases;
    json_t *failures, *skipped;
} tally;

static void count_case(void *context, ls_case_outcome outcome, const char *text) {
    tally *self = context;
    ls_group_note_progress(self->group);
    self->cases += outcome != LS_CASE_SKIPPED;
    if (outcome == LS_CASE_SKIPPED)
        json_array_append_new(self->skipped, text_value(text));
    if (outcome == LS_CASE_FAILED && !self->has_failed)
        json_array_append_new(self->failures,
                              json_pack("{ss so}", "check", self->check, "case", text_value(text)));
    self->has_failed |= outcome == LS_CASE_FAILED;
}

/* A GPU on which a kernel has crashed gives no more memory. */
static void give_up(void *context, const ls_error *error) {
    const tally *self = context;
    const json_t *last = json_array_get(self->failures, json_array_size(self->failures) - 1);
    ls_error fault = *error;
    if (last)
        ls_error_set(&fault, "%s; before that, %s", error->message, text_at(last, "case"));
    ls_group_abort(self->group, &fault);
}

static void begin_tally(tally *self, ls_group *group, const ls_placement *placement) {
    *self = (tally){group, .failures = json_array(), .skipped = json_array()};
    ls_selftest_begin(&(ls_selftest){
        .device = placement->device,
        .planned_workspace_bytes =
            placement->on_gpu ? ls_cuda_workspace_bytes : ls_cpu_workspace_bytes,
        .frugal = !placement->on_gpu || placement->sharers > 1,
        .report = count_case,
        .give_up = give_up,
        .context = self,
    });
}

static json_t *end_tally(tally *self) {
    ls_selftest_end();
    return json_pack("{si si so so}", "checks", self->checks, "cases", self->cases, "failures",
                     self->failures, "skipped", self->skipped);
}

static bool drain(ls_device *device, ls_error *error) {
    device->kernels->signal(device, 0);
    return device->kernels->wait(device, 0, error);
}

static bool is_named(const ls_check *check, const char *prefix) {
    return strncmp(check->name, prefix, strlen(prefix)) == 0;
}

bool names_kernel_checks(const char *prefix) {
    for (int i = 0; i < ls_check_count; i++)
        if (is_named(&ls_checks[i], prefix))
            return true;
    return false;
}

bool try_kernels(ls_group *group, const ls_placement *placement, const char *prefix,
                 json_t *record) {
    tally kernels;
    begin_tally(&kernels, group, placement);
    bool works = true;
    for (int i = 0; works && i < ls_check_count; i++) {
        if (!is_named(&ls_checks[i], prefix))
            continue;
        kernels.check = ls_checks[i].name;
        kernels.has_failed = false;
        kernels.checks++;
        ls_checks[i].run();
        works = drain(placement->device, &(ls_error){""});
    }
    json_t *result = end_tally(&kernels);
    json_object_set_new(result, "checks_left_out", json_integer(ls_check_count - kernels.checks));
    json_object_set_new(record, "kernels", result);
    return works;
}

void try_collectives(ls_group *group, const ls_placement *placement, json_t *record) {
    tally collectives;
    begin_tally(&collectives, group, placement);
    collectives.check = "collectives";
    collectives.checks = 1;
    ls_selftest_collectives(group, placement->collectives);
    json_object_set_new(record, "collectives", end_tally(&collectives));
}

typedef struct {
    ls_group *group;
    const ls_placement *placement;
    void *memory;
    size_t bytes;
    uint32_t *checksum;
} timed;

static void sweep(const timed *work) {
    ls_device *device = work->placement->device;
    device->kernels->stream_memory(device, work->memory, work->bytes, work->checksum);
}

static void all_reduce(const timed *work) {
    ls_collectives *collectives = work->placement->collectives;
    collectives->all_reduce(collectives, work->memory, work->bytes / sizeof(float), LS_SUM_FLOAT);
}

/* All ranks start together, as they do in a step. */
static double seconds_each(void (*run)(const timed *), const timed *work, int rounds) {
    ls_group_barrier(work->group);
    double start = ls_seconds();
    for (int round = 0; round < rounds; round++)
        run(work);
    ls_error error;
    if (!drain(work->placement->device, &error))
        ls_group_abort(work->group, &error);
    return (ls_seconds() - start) / rounds;
}

static double best_seconds(void (*run)(const timed *), const timed *work) {
    const double trial_s = 0.03;
    seconds_each(run, work, 1); /* NCCL connects on first use */
    double once_s = seconds_each(run, work, 1), best = INFINITY;
    int rounds = ls_group_min(work->group, 1 + (int)fmin(trial_s / once_s, 1000));
    for (int trial = 0; trial < 3; trial++)
        best = fmin(best, seconds_each(run, work, rounds));
    return best;
}

/* With `summed_by` NULL, it is the device's ordinary memory. */
static void *zeroed(const timed *work, ls_collectives *summed_by, size_t bytes) {
    ls_device *device = work->placement->device;
    ls_error error;
    void *memory = ls_allocate_for_all_reduce(device, summed_by, bytes, &error);
    if (!memory)
        ls_group_abort(work->group, &error);
    device->kernels->zero(device, memory, bytes);
    return memory;
}

/* The memory grows until reading it takes longer than any cache would. */
static double memory_bytes_per_s(timed work) {
    const double uncached_s = 0.02;
    const size_t least_bytes = 1 << 20, most_bytes = 1 << 30;
    ls_device *device = work.placement->device;
    size_t spare_bytes = device->kernels->available_bytes(device) / work.placement->sharers / 2;
    for (work.bytes = least_bytes;; work.bytes *= 4) {
        work.memory = zeroed(&work, NULL, work.bytes);
        seconds_each(sweep, &work, 1);
        bool is_quick = seconds_each(sweep, &work, 1) < uncached_s;
        bool has_room = 4 * work.bytes <= LS_MIN(most_bytes, spare_bytes);
        bool grows = !ls_group_min(work.group, !is_quick) && ls_group_min(work.group, has_room);
        double seconds = grows ? 0 : best_seconds(sweep, &work);
        device->kernels->release(device, work.memory, work.bytes);
        if (!grows)
            return (double)work.bytes / seconds;
    }
}

static void measure_all_reduce(timed work, json_t *record) {
    ls_device *device = work.placement->device;
    work.memory = zeroed(&work, work.placement->collectives, BANDWIDTH_BYTES);
    work.bytes = LATENCY_BYTES;
    json_object_set_new(record, "all_reduce_latency_s", json_real(best_seconds(all_reduce, &work)));
    work.bytes = BANDWIDTH_BYTES;
    json_object_set_new(record, "all_reduce_bytes_per_s",
                        json_real(BANDWIDTH_BYTES / best_seconds(all_reduce, &work)));
    ls_release_for_all_reduce(device, work.placement->collectives, work.memory, BANDWIDTH_BYTES);
}

void measure_speeds(ls_group *group, const ls_placement *placement, json_t *record) {
    static const ls_limits least = {.rows = 1,
                                    .spans = 1,
                                    .matrix_columns = LS_TILE,
                                    .query_heads = 1,
                                    .head_width = LS_HEAD_TILE};
    ls_device *device = placement->device;
    timed work = {.group = group, .placement = placement};
    size_t workspace_bytes = device->kernels->workspace_bytes(&least);
    void *workspace = zeroed(&work, NULL, workspace_bytes);
    device->kernels->use_workspace(device, workspace, &least);
    work.checksum = zeroed(&work, NULL, sizeof *work.checksum);
    json_object_set_new(record, "memory_bytes_per_s", json_real(memory_bytes_per_s(work)));
    if (placement->collectives)
        measure_all_reduce(work, record);
    device->kernels->release(device, work.checksum, sizeof *work.checksum);
    device->kernels->release(device, workspace, workspace_bytes);
}
