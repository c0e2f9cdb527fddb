/* The reference for attention. The history (`past`) holds every token's key and value on the host,
 * one token to a row. `cap` is the soft cap of the scores, or 0 for none. */
#include "kernels/selftest/attention_reference.h"

host_vectors random_queries(const host_batch *batch, int heads, int width) {
    host_vectors queries = poisoned_vectors(batch->row_count, heads, width, false);
    for (int row = 0; row < batch->row_count; row++)
        if (batch->rows[row].slot != LS_PADDING)
            randomise_row(&queries, row);
    return queries;
}

void add_random_sinks(attention_result *result) {
    float *sinks = random_floats(result->op.query_heads, 4);
    for (int head = 0; head < result->op.query_heads; head++)
        sinks[head] += 5;
    result->sinks = sinks;
    result->op.sinks = uploaded(sinks, result->op.query_heads, sizeof *sinks);
}

/* A key that a row sees. */
typedef struct {
    int row;       /* its row in the history */
    double weight; /* its score, until `reference_softmax` turns that into its weight */
    double error;  /* the error bound of the score, and later the relative one of the weight */
} visible_key;

typedef struct {
    double max_score, total;
    double total_error;  /* the total's relative error bound */
    double lowest_total; /* the lowest that a back end's total may be */
} softmax;

/* Sets the weight of each of `keys` to exp(score - max_score) for one query, with a relative error
 * bound. Returns the maximum and the total of the weights and any sink, by which they are not yet
 * divided. */
static softmax reference_softmax(const attention_result *result, int row, int head, int kv_head,
                                 visible_key *keys, int count) {
    const ls_bf16 *query = ls_vector_at(result->queries.host, row, head);
    double scale = result->op.scale, cap = result->op.cap;
    double magnitude = result->sinks ? fabsf(result->sinks[head]) : 0;
    softmax s = {.max_score = result->sinks ? result->sinks[head] : -INFINITY};
    for (visible_key *visible = keys; visible < keys + count; visible++) {
        const cached_element *key =
            result->past->cached + key_index(result->past, visible->row, kv_head);
        reference_sum score = {0}, key_errors = {0};
        for (int i = 0; i < result->queries.width; i++) {
            add_term(&score, (double)ls_from_bf16(query[i]) * key[i].value);
            if (key[i].error > 0)
                add_term(&key_errors,
                         (double)ls_from_bf16(query[i]) * key[i].error / BF16_ROUNDING);
        }
        visible->weight = cap ? cap * tanh(score.value * scale / cap) : score.value * scale;
        visible->error = rounded_terms_error(&key_errors) * scale;
        s.max_score = fmax(s.max_score, visible->weight);
        magnitude = fmax(magnitude, score.sum_of_magnitudes * scale);
    }
    for (visible_key *visible = keys; visible < keys + count; visible++) {
        visible->weight = exp(visible->weight - s.max_score);
        visible->error = expm1(visible->error + FP32_SLACK * (magnitude + cap + 1 + log(count)));
        s.total += visible->weight;
        s.total_error += visible->weight * visible->error;
        s.lowest_total += visible->weight / (1 + visible->error);
    }
    if (result->sinks) {
        double weight = exp(result->sinks[head] - s.max_score),
               error = FP32_SLACK * (magnitude + 1);
        s.total += weight;
        s.total_error += weight * error;
        s.lowest_total += weight / (1 + error);
    }
    s.total_error /= s.total;
    return s;
}

/* Checks one query's output and log-sum-exp against the weighted mean of the values of `keys`.
 * If one of the keys is NaN, the whole output must be NaN. */
static void check_head(const attention_result *result, int row, int head, visible_key *keys,
                       int count) {
    const host_vectors *output = &result->output;
    int kv_head = (result->op.group_offset + head) / result->op.group;
    softmax s = reference_softmax(result, row, head, kv_head, keys, count);
    if (isnan(s.total)) {
        for (int i = 0; i < output->width; i++)
            expect(isnan(element_of(output, row, head, i)),
                   "head %d of row %d sees an invalid token, but its output is not NaN", head, row);
        return;
    }
    if (output->with_log_sum_exp)
        expect_near("log-sum-exp", row, head, log_sum_exp_of(output, row, head),
                    s.max_score + log(s.total), (1 + result->merges) * log1p(s.total_error));

    const cached_element *values = result->past->cached + value_index(result->past, 0, kv_head);
    for (int i = 0; i < output->width; i++) {
        reference_sum sum = {0};
        double error = 0;
        for (const visible_key *visible = keys; visible < keys + count; visible++) {
            cached_element value = values[(size_t)visible->row * result->past->stride + i];
            add_term(&sum, visible->weight * value.value);
            error += visible->weight * (value.error + visible->error * fabsf(value.value));
        }
        error += s.total_error * fabs(sum.value) + rounded_terms_error(&sum);
        error += result->merges * BF16_ROUNDING * sum.sum_of_magnitudes;
        double expected = count ? sum.value / s.total : 0;
        expect_near("output", row, head * output->width + i, element_of(output, row, head, i),
                    expected, count ? error_after_rounding(expected, error / s.lowest_total) : 0);
    }
}

/* The cache may hold only a segment of a sequence's keys: `segment_keys` of them from position
 * `segment_first` on, or all if `segment_keys` is 0. Returns whether `key` is among them. */
static bool is_in_segment(const ls_attention *op, ls_row key) {
    int index = key.position - op->segment_first;
    return op->segment_keys == 0 || (index >= 0 && index < op->segment_keys);
}

void check_attention_result(const attention_result *result, const host_batch *batch) {
    const kv_history *past = result->past;
    visible_key *keys = host_array(past->batch.row_count, sizeof *keys);
    const ls_row_span *last_span = &batch->spans[batch->span_count - 1];
    for (int row = batch->spans->first_row; row < last_span->first_row + last_span->rows; row++) {
        ls_row r = batch->rows[row];
        if (r.slot == LS_PADDING)
            continue;
        /* A sequence's tokens are consecutive rows of the history, up to this row's own. */
        int window = result->op.window, last = history_row(past, r), count = 0;
        int visible_count = window ? LS_MIN(window, r.position + 1) : r.position + 1;
        for (int key = last + 1 - visible_count; key <= last; key++)
            if (is_in_segment(&result->op, past->batch.rows[key]) &&
                (result->merges || row_is_on_rank(batch, past->batch.rows[key])))
                keys[count++].row = key;
        for (int head = 0; head < result->op.query_heads; head++)
            check_head(result, row, head, keys, count);
    }
}
