#include "engine/model/sampler.h"

void ls_sampler_lay_out(ls_sampling *sampling, const ls_pass *pass, int ranks, size_t samples,
                        ls_arena *arena) {
    const ls_model *model = pass->model;
    sampling->stride = model->head.rows;
    sampling->first_token = model->vocabulary.first;
    sampling->count = model->vocabulary.count;
    sampling->ranks = ranks;
    sampling->logits = pass->logits;
    sampling->last_sampled = pass->last_sampled;
    LS_ARENA_ALLOC(arena, sampling->max_scores, samples);
    LS_ARENA_ALLOC(arena, sampling->searches, samples);
    LS_ARENA_ALLOC(arena, sampling->histograms, samples * LS_BINS);
    LS_ARENA_ALLOC(arena, sampling->sampled, samples);
    LS_ARENA_ALLOC(arena, sampling->candidates, samples);
    /* A single rank gathers nothing, so its own array stands for the gathered one. */
    sampling->gathered_candidates = sampling->candidates;
    if (ranks > 1)
        LS_ARENA_ALLOC(arena, sampling->gathered_candidates, samples * ranks);
}

/* If a filter is set, all-reduced maxima and histograms first find each sample's threshold. Then
 * each rank takes the argmax of its own logits plus Gumbel noise, and the ranks gather those
 * candidates and choose the best. */
void ls_sample(const ls_pass *pass, const ls_sampling *sampling, bool filters, unsigned passes) {
    ls_device *device = pass->device;
    const ls_kernels *kernels = device->kernels;
    ls_collectives *collectives = pass->collectives;
    size_t samples = sampling->sample_count;
    if (filters) {
        kernels->local_max(device, sampling);
        if (collectives)
            collectives->all_reduce(collectives, sampling->max_scores, samples, LS_MAX_FLOAT);
    }
    for (int radix_pass = 0; radix_pass < LS_PASSES; radix_pass++) {
        if (!(passes >> radix_pass & 1))
            continue;
        kernels->histogram(device, sampling, radix_pass);
        if (collectives)
            collectives->all_reduce(collectives, sampling->histograms, samples * LS_BINS,
                                    LS_SUM_UINT64);
        kernels->refine_threshold(device, sampling, radix_pass);
    }
    kernels->local_argmax(device, sampling);
    if (collectives)
        collectives->all_gather(collectives, sampling->candidates, sampling->gathered_candidates,
                                samples * sizeof(ls_shard_candidate));
    kernels->global_argmax(device, sampling);
}
