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
    int draws = e->draw_count, count = e->cuts[shard + 1] - e->cuts[shard];
    ls_sampling op = {
        .draw_count = draws,
        .draws = uploaded(e->draws, draws, sizeof(ls_draw)),
        .stride = LS_ROUND_UP(count, LS_TILE),
        .first_token = e->cuts[shard],
        .count = count,
        .peaks = poisoned(draws, sizeof(float)),
        .searches = poisoned(draws, sizeof(ls_search)),
        .histograms = poisoned(draws * LS_BINS, sizeof(uint64_t)),
        .nominees = poisoned(draws, sizeof(ls_nominee)),
        .ranks = e->shards,
        .ballot = poisoned(e->shards * draws, sizeof(ls_nominee)),
        .choices = poisoned(draws, sizeof(ls_choice)),
        .last_elected = poisoned(e->slots, sizeof(int32_t)),
        .listed = e->listed,
        .shortlists = poisoned(draws * e->listed, sizeof(ls_listed)),
    };
    op.logits = uploaded_columns(e, &op, e->logits, draws, sizeof(float));
    op.marks = uploaded_columns(e, &op, e->marks, e->slots, sizeof(ls_mark));
    return op;
}

static void find_peaks(const election *e, const ls_sampling *ops, ls_sampling *results) {
    float *peaks = host_array(e->draw_count, sizeof *peaks);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(peak, &ops[shard]);
        float *own = results[shard].peaks =
            downloaded(ops[shard].peaks, e->draw_count, sizeof *own);
        for (int i = 0; i < e->draw_count; i++)
            peaks[i] = shard == 0 ? own[i] : fmaxf(peaks[i], own[i]);
    }
    for (int shard = 0; shard < e->shards; shard++)
        overwrite(ops[shard].peaks, peaks, e->draw_count, sizeof *peaks);
}

static void run_pass(const election *e, const ls_sampling *ops, int pass) {
    int bins = e->draw_count * LS_BINS;
    uint64_t *sums = host_array(bins, sizeof *sums);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(tally, &ops[shard], pass);
        const uint64_t *own = downloaded(ops[shard].histograms, bins, sizeof *own);
        for (int i = 0; i < bins; i++)
            sums[i] += own[i];
    }
    for (int shard = 0; shard < e->shards; shard++) {
        overwrite(ops[shard].histograms, sums, bins, sizeof *sums);
        RUN(narrow, &ops[shard], pass);
    }
}

static void find_thresholds(const election *e, const ls_sampling *ops, ls_sampling *results) {
    bool top_k = false, top_p = false, min_p = false;
    for (const ls_draw *draw = e->draws; draw < e->draws + e->draw_count; draw++)
        if (draw->slot != LS_PADDING) {
            top_k |= draw->top_k > 0;
            top_p |= draw->top_p < 1;
            min_p |= draw->min_p > 0;
        }
    if (top_k || top_p || min_p)
        find_peaks(e, ops, results);
    for (int pass = 0; pass < LS_PASSES; pass++)
        if (pass < LS_FILTER_PASSES ? top_k : top_p)
            run_pass(e, ops, pass);
}

const ls_sampling *hold_election(const election *e) {
    int draws = e->draw_count;
    ls_sampling *ops = host_array(e->shards, sizeof *ops);
    ls_sampling *results = host_array(e->shards, sizeof *results);
    ls_limits limits = {.spans = draws};
    for (int shard = 0; shard < e->shards; shard++) {
        ops[shard] = uploaded_shard(e, shard);
        limits.vocabulary = LS_MAX(limits.vocabulary, ops[shard].stride);
    }
    use_limits(limits);
    for (int shard = 0; e->listed > 0 && shard < e->shards; shard++)
        RUN(shortlist, &ops[shard]);
    find_thresholds(e, ops, results);

    ls_nominee *ballot = host_array(e->shards * draws, sizeof *ballot);
    for (int shard = 0; shard < e->shards; shard++) {
        RUN(nominate, &ops[shard]);
        results[shard].nominees =
            memcpy(ballot + shard * draws, downloaded(ops[shard].nominees, draws, sizeof *ballot),
                   draws * sizeof *ballot);
    }
    for (int shard = 0; shard < e->shards; shard++) {
        const ls_sampling *op = &ops[shard];
        overwrite(op->ballot, ballot, e->shards * draws, sizeof *ballot);
        RUN(elect, op);
        ls_sampling *result = &results[shard];
        result->stride = op->stride;
        result->first_token = op->first_token;
        result->count = op->count;
        result->marks = downloaded(op->marks, e->slots * op->stride, sizeof(ls_mark));
        result->searches = downloaded(op->searches, draws, sizeof(ls_search));
        result->choices = downloaded(op->choices, draws, sizeof(ls_choice));
        result->shortlists = downloaded(op->shortlists, draws * e->listed, sizeof(ls_listed));
        result->last_elected = downloaded(op->last_elected, e->slots, sizeof(int32_t));
    }
    return results;
}
