#include "kernels/selftest/sharded_sampling.h"

/* Uploads the shard's columns of a [rows][vocabulary] array, padded with poison. */
static void *uploaded_columns(const election *e, const ls_sampling *op, const void *whole, int rows,
                              size_t size) {
    size_t count = (size_t)rows * op->stride;
    char *part = memset(host_array(count, size), POISON, count * size);
    for (size_t row = 0; row < (size_t)rows; row++)
        memcpy(part + row * op->stride * size,
               (const char *)whole + (row * vocabulary_of(e) + op->first_token) * size,
               op->count * size);
    return uploaded(part, count, size);
}

static ls_sampling uploaded_shard(const election *e, int shard) {
    int samples = e->sample_count, count = e->cuts[shard + 1] - e->cuts[shard];
    ls_sampling op = {
        .sample_count = samples,
        .samples = uploaded(e->samples, samples, sizeof(ls_sampling_params)),
        .stride = LS_ROUND_UP(count, LS_TILE),
        .first_token = e->cuts[shard],
        .count = count,
        .peaks = poisoned(samples, sizeof(float)),
        .searches = poisoned(samples, sizeof(ls_search)),
        .histograms = poisoned(samples * LS_BINS, sizeof(uint64_t)),
        .candidates = poisoned(samples, sizeof(ls_shard_candidate)),
        .ranks = e->shards,
        .gathered_candidates = poisoned(e->shards * samples, sizeof(ls_shard_candidate)),
        .sampled = poisoned(samples, sizeof(ls_sampled_token)),
        .last_sampled = poisoned(e->slots, sizeof(int32_t)),
        .top_count = e->top_count,
        .top_logits = poisoned(samples * e->top_count, sizeof(ls_top_logit)),
    };
    op.logits = uploaded_columns(e, &op, e->logits, samples, sizeof(float));
    op.penalty_state =
        uploaded_columns(e, &op, e->penalty_state, e->slots, sizeof(ls_token_penalty));
    return op;
}

static void find_peaks(const election *e, const ls_sampling *ops, ls_sampling *results) {
    float *peaks = host_array(e->sample_count, sizeof *peaks);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(local_max, &ops[shard]);
        float *own = results[shard].peaks =
            downloaded(ops[shard].peaks, e->sample_count, sizeof *own);
        for (int i = 0; i < e->sample_count; i++)
            peaks[i] = shard == 0 ? own[i] : fmaxf(peaks[i], own[i]);
    }
    for (int shard = 0; shard < e->shards; shard++)
        overwrite(ops[shard].peaks, peaks, e->sample_count, sizeof *peaks);
}

static void run_pass(const election *e, const ls_sampling *ops, int pass) {
    int bins = e->sample_count * LS_BINS;
    uint64_t *sums = host_array(bins, sizeof *sums);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(histogram, &ops[shard], pass);
        const uint64_t *own = downloaded(ops[shard].histograms, bins, sizeof *own);
        for (int i = 0; i < bins; i++)
            sums[i] += own[i];
    }
    for (int shard = 0; shard < e->shards; shard++) {
        overwrite(ops[shard].histograms, sums, bins, sizeof *sums);
        RUN(refine_threshold, &ops[shard], pass);
    }
}

static void find_thresholds(const election *e, const ls_sampling *ops, ls_sampling *results) {
    bool top_k = false, top_p = false, min_p = false;
    for (const ls_sampling_params *sample = e->samples; sample < e->samples + e->sample_count;
         sample++)
        if (sample->slot != LS_PADDING) {
            top_k |= sample->top_k > 0;
            top_p |= sample->top_p < 1;
            min_p |= sample->min_p > 0;
        }
    if (top_k || top_p || min_p)
        find_peaks(e, ops, results);
    for (int pass = 0; pass < LS_PASSES; pass++)
        if (pass < LS_FILTER_PASSES ? top_k : top_p)
            run_pass(e, ops, pass);
}

const ls_sampling *hold_election(const election *e) {
    int samples = e->sample_count;
    ls_sampling *ops = host_array(e->shards, sizeof *ops);
    ls_sampling *results = host_array(e->shards, sizeof *results);
    ls_limits limits = {.spans = samples};
    for (int shard = 0; shard < e->shards; shard++) {
        ops[shard] = uploaded_shard(e, shard);
        limits.vocabulary = LS_MAX(limits.vocabulary, ops[shard].stride);
    }
    use_limits(limits);
    for (int shard = 0; e->top_count > 0 && shard < e->shards; shard++)
        RUN(select_top_logits, &ops[shard]);
    find_thresholds(e, ops, results);

    ls_shard_candidate *gathered_candidates =
        host_array(e->shards * samples, sizeof *gathered_candidates);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(local_argmax, &ops[shard]);
        results[shard].candidates =
            memcpy(gathered_candidates + shard * samples,
                   downloaded(ops[shard].candidates, samples, sizeof *gathered_candidates),
                   samples * sizeof *gathered_candidates);
    }
    for (int shard = 0; shard < e->shards; shard++) {
        const ls_sampling *op = &ops[shard];
        overwrite(op->gathered_candidates, gathered_candidates, e->shards * samples,
                  sizeof *gathered_candidates);
        RUN(global_argmax, op);
        ls_sampling *result = &results[shard];
        result->stride = op->stride;
        result->first_token = op->first_token;
        result->count = op->count;
        result->penalty_state =
            downloaded(op->penalty_state, e->slots * op->stride, sizeof(ls_token_penalty));
        result->searches = downloaded(op->searches, samples, sizeof(ls_search));
        result->sampled = downloaded(op->sampled, samples, sizeof(ls_sampled_token));
        result->top_logits =
            downloaded(op->top_logits, samples * e->top_count, sizeof(ls_top_logit));
        result->last_sampled = downloaded(op->last_sampled, e->slots, sizeof(int32_t));
    }
    return results;
}
