/* Runs sampling with the vocabulary in shards, one for each simulated rank. `ops` holds each
 * shard's operands on the device, and `results` the host copies of its outputs. A sample is one
 * token to be chosen, and a score is a logit after logit bias and penalties. The filters (top-k,
 * top-p and min-p) keep the scores from a threshold up.
 *
 * A shard is `count` tokens from `first_token` on, and its arrays are padded to `stride`. A slot is
 * a sequence's index. Poisoned memory is filled with NaN bytes, which mark it as unwritten. */
#include "kernels/selftest/sharded_sampling.h"

/* Uploads the shard's columns of a [rows][vocabulary] array, padded with poison. */
static void *uploaded_columns(const sampling_setup *setup, const ls_sampling *op,
                              const void *all_columns, int rows, size_t element_bytes) {
    size_t count = (size_t)rows * op->stride;
    char *shard_columns = memset(host_array(count, element_bytes), POISON, count * element_bytes);
    for (size_t row = 0; row < (size_t)rows; row++)
        memcpy(shard_columns + row * op->stride * element_bytes,
               (const char *)all_columns +
                   (row * vocabulary_size(setup) + op->first_token) * element_bytes,
               op->count * element_bytes);
    return uploaded(shard_columns, count, element_bytes);
}

/* Uploads the shard's part of the masks as bits. Those of the padding are set. */
static const uint32_t *uploaded_masks(const sampling_setup *setup, const ls_sampling *op) {
    size_t words = ls_mask_words(op->stride), count = setup->sample_count * words;
    uint32_t *masks = memset(host_array(count, sizeof *masks), 0xff, count * sizeof *masks);
    for (size_t mask = 0; setup->allowed && mask < (size_t)setup->sample_count; mask++)
        for (int i = 0; i < op->count; i++)
            if (!setup->allowed[mask * vocabulary_size(setup) + op->first_token + i])
                masks[mask * words + i / LS_MASK_WORD_TOKENS] ^= 1U << i % LS_MASK_WORD_TOKENS;
    return uploaded(masks, count, sizeof *masks);
}

/* Returns one shard's operands on the device, with all the outputs poisoned. */
static ls_sampling uploaded_shard(const sampling_setup *setup, int shard) {
    int samples = setup->sample_count,
        count = setup->shard_bounds[shard + 1] - setup->shard_bounds[shard];
    ls_sampling op = {
        .sample_count = samples,
        .samples = uploaded(setup->samples, samples, sizeof(ls_sampling_params)),
        .stride = LS_ROUND_UP(count, LS_TILE),
        .first_token = setup->shard_bounds[shard],
        .count = count,
        .max_scores = poisoned_device_array(samples, sizeof(float)),
        .searches = poisoned_device_array(samples, sizeof(ls_threshold_search)),
        .histograms = poisoned_device_array(samples * LS_BINS, sizeof(uint64_t)),
        .candidates = poisoned_device_array(samples, sizeof(ls_shard_candidate)),
        .ranks = setup->shards,
        .gathered_candidates =
            poisoned_device_array(setup->shards * samples, sizeof(ls_shard_candidate)),
        .sampled = poisoned_device_array(samples, sizeof(ls_sampled_token)),
        .last_sampled =
            uploaded(setup->last_sampled, setup->slots * LS_MAX_DECODE_ROWS, sizeof(int32_t)),
        .top_count = setup->top_count,
        .top_logits = poisoned_device_array(samples * setup->top_count, sizeof(ls_top_logit)),
    };
    op.logits = uploaded_columns(setup, &op, setup->logits, samples, sizeof(float));
    op.penalty_state =
        uploaded_columns(setup, &op, setup->penalty_state, setup->slots, sizeof(ls_token_penalty));
    op.masks = uploaded_masks(setup, &op);
    if (setup->token_map)
        op.token_map = uploaded_columns(setup, &op, setup->token_map, 1, sizeof(int32_t));
    for (int i = 0; i < samples; i++)
        op.has_drafts |= setup->samples[i].draft_index > 0;
    return op;
}

/* Finds each sample's highest score: runs `local_max` on every shard, and then the all-reduce.
 * `results` gets the shards' own maxima. */
static void find_max_scores(const sampling_setup *setup, const ls_sampling *ops,
                            ls_sampling *results) {
    float *max_scores = host_array(setup->sample_count, sizeof *max_scores);
    for (int shard = 0; shard < setup->shards; shard++) {
        RUN(local_max, &ops[shard]);
        float *shard_maxima =
            downloaded(ops[shard].max_scores, setup->sample_count, sizeof *shard_maxima);
        results[shard].max_scores = shard_maxima;
        for (int i = 0; i < setup->sample_count; i++)
            max_scores[i] = shard == 0 ? shard_maxima[i] : fmaxf(max_scores[i], shard_maxima[i]);
    }
    for (int shard = 0; shard < setup->shards; shard++)
        copy_to_device(ops[shard].max_scores, max_scores, setup->sample_count, sizeof *max_scores);
}

/* Runs one pass of the radix select, which finds one more byte of each sample's threshold: the
 * shards' histograms, their all-reduce, and the refinement. */
static void run_radix_pass(const sampling_setup *setup, const ls_sampling *ops, int pass) {
    int bins = setup->sample_count * LS_BINS;
    uint64_t *sums = host_array(bins, sizeof *sums);
    for (int shard = 0; shard < setup->shards; shard++) {
        RUN(histogram, &ops[shard], pass);
        const uint64_t *shard_histograms =
            downloaded(ops[shard].histograms, bins, sizeof *shard_histograms);
        for (int i = 0; i < bins; i++)
            sums[i] += shard_histograms[i];
    }
    for (int shard = 0; shard < setup->shards; shard++) {
        copy_to_device(ops[shard].histograms, sums, bins, sizeof *sums);
        RUN(refine_threshold, &ops[shard], pass);
    }
}

/* Runs the filters' operations, leaving out those that no sample needs, as the engine does. The
 * radix select's first LS_FILTER_PASSES passes are for top-k, and the others for top-p. */
static void find_thresholds(const sampling_setup *setup, const ls_sampling *ops,
                            ls_sampling *results) {
    bool top_k = false, top_p = false, min_p = false;
    for (const ls_sampling_params *sample = setup->samples;
         sample < setup->samples + setup->sample_count; sample++)
        if (sample->slot != LS_PADDING) {
            top_k |= sample->top_k > 0;
            top_p |= sample->top_p < 1;
            min_p |= sample->min_p > 0;
        }
    if (top_k || top_p || min_p)
        find_max_scores(setup, ops, results);
    for (int pass = 0; pass < LS_PASSES; pass++)
        if (pass < LS_FILTER_PASSES ? top_k : top_p)
            run_radix_pass(setup, ops, pass);
}

const ls_sampling *run_sharded_sampling(const sampling_setup *setup) {
    int samples = setup->sample_count;
    ls_sampling *ops = host_array(setup->shards, sizeof *ops);
    ls_sampling *results = host_array(setup->shards, sizeof *results);
    ls_limits limits = {.spans = samples};
    for (int shard = 0; shard < setup->shards; shard++) {
        ops[shard] = uploaded_shard(setup, shard);
        limits.vocabulary = LS_MAX(limits.vocabulary, ops[shard].stride);
    }
    set_up_workspace(limits);
    for (int shard = 0; setup->top_count > 0 && shard < setup->shards; shard++)
        RUN(select_top_logits, &ops[shard]);
    find_thresholds(setup, ops, results);

    ls_shard_candidate *gathered_candidates =
        host_array(setup->shards * samples, sizeof *gathered_candidates);
    for (int shard = 0; shard < setup->shards; shard++) {
        RUN(local_argmax, &ops[shard]);
        results[shard].candidates =
            memcpy(gathered_candidates + shard * samples,
                   downloaded(ops[shard].candidates, samples, sizeof *gathered_candidates),
                   samples * sizeof *gathered_candidates);
    }
    for (int shard = 0; shard < setup->shards; shard++) {
        const ls_sampling *op = &ops[shard];
        copy_to_device(op->gathered_candidates, gathered_candidates, setup->shards * samples,
                       sizeof *gathered_candidates);
        RUN(global_argmax, op);
        ls_sampling *result = &results[shard];
        result->stride = op->stride;
        result->first_token = op->first_token;
        result->count = op->count;
        result->penalty_state =
            downloaded(op->penalty_state, setup->slots * op->stride, sizeof(ls_token_penalty));
        result->searches = downloaded(op->searches, samples, sizeof(ls_threshold_search));
        result->sampled = downloaded(op->sampled, samples, sizeof(ls_sampled_token));
        result->top_logits =
            downloaded(op->top_logits, samples * setup->top_count, sizeof(ls_top_logit));
        result->last_sampled =
            downloaded(op->last_sampled, setup->slots * LS_MAX_DECODE_ROWS, sizeof(int32_t));
    }
    return results;
}
