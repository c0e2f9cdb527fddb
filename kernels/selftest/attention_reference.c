#include "kernels/selftest/attention_reference.h"

host_vectors random_queries(const host_batch *batch, int heads, int width) {
    host_vectors queries = make_vectors(batch->row_count, heads, width, false);
    for (int row = 0; row < batch->row_count; row++)
        if (batch->rows[row].slot != LS_PADDING)
            fill_row(&queries, row);
    return queries;
}

/* A key that a row sees. */
typedef struct {
    int row;       /* of the history */
    double weight; /* first its score */
    double doubt;  /* of the score; then of the weight, relative to it */
} seen_key;

typedef struct {
    double peak, total;
    double total_doubt; /* relative to the total */
    double least_total;
} softmax;

static softmax weigh(const attention_result *result, int row, int head, int kv_head, seen_key *keys,
                     int count) {
    const ls_bf16 *query = ls_vector_at(result->queries.host, row, head);
    double scale = result->op.scale, cap = result->op.cap, magnitude = 0;
    softmax s = {.peak = -INFINITY};
    for (seen_key *seen = keys; seen < keys + count; seen++) {
        const cached_number *key =
            result->past->cached + key_index(result->past, seen->row, kv_head);
        exact_sum score = {0}, doubts = {0};
        for (int i = 0; i < result->queries.width; i++) {
            add_term(&score, (double)ls_from_bf16(query[i]) * key[i].value);
            if (key[i].doubt > 0)
                add_term(&doubts, (double)ls_from_bf16(query[i]) * key[i].doubt / BF16_ROUNDING);
        }
        seen->weight = cap ? cap * tanh(score.value * scale / cap) : score.value * scale;
        seen->doubt = rounded_terms_error(&doubts) * scale;
        s.peak = fmax(s.peak, seen->weight);
        magnitude = fmax(magnitude, score.magnitudes * scale);
    }
    for (seen_key *seen = keys; seen < keys + count; seen++) {
        seen->weight = exp(seen->weight - s.peak);
        seen->doubt = expm1(seen->doubt + FP32_SLACK * (magnitude + cap + 1 + log(count)));
        s.total += seen->weight;
        s.total_doubt += seen->weight * seen->doubt;
        s.least_total += seen->weight / (1 + seen->doubt);
    }
    s.total_doubt /= s.total;
    return s;
}

static void check_head(const attention_result *result, int row, int head, seen_key *keys,
                       int count) {
    const host_vectors *output = &result->output;
    int kv_head = (result->op.group_offset + head) / result->op.group;
    softmax s = weigh(result, row, head, kv_head, keys, count);
    if (output->with_log_sum_exp)
        expect_near("log-sum", row, head, log_sum_exp_of(output, row, head), s.peak + log(s.total),
                    (1 + result->merges) * log1p(s.total_doubt));

    const cached_number *values = result->past->cached + value_index(result->past, 0, kv_head);
    for (int i = 0; i < output->width; i++) {
        exact_sum sum = {0};
        double doubt = 0;
        for (const seen_key *seen = keys; seen < keys + count; seen++) {
            cached_number value = values[(size_t)seen->row * result->past->stride + i];
            add_term(&sum, seen->weight * value.value);
            doubt += seen->weight * (value.doubt + seen->doubt * fabsf(value.value));
        }
        doubt += s.total_doubt * fabs(sum.value) + rounded_terms_error(&sum);
        doubt += result->merges * BF16_ROUNDING * sum.magnitudes;
        double expected = count ? sum.value / s.total : 0;
        expect_near("output", row, head * output->width + i, number_of(output, row, head, i),
                    expected, count ? narrowed_error(expected, doubt / s.least_total) : 0);
    }
}

static bool is_in_segment(const ls_attention *op, ls_row key) {
    int index = key.position - op->segment_first;
    return op->segment_keys == 0 || (index >= 0 && index < op->segment_keys);
}

void check_attention_result(const attention_result *result, const host_batch *batch) {
    const history *past = result->past;
    seen_key *keys = host_array(past->batch.row_count, sizeof *keys);
    const ls_row_span *last_span = &batch->spans[batch->span_count - 1];
    for (int row = batch->spans->first_row; row < last_span->first_row + last_span->rows; row++) {
        ls_row r = batch->rows[row];
        if (r.slot == LS_PADDING)
            continue;
        int window = result->op.window, last = history_row(past, r), count = 0;
        int reach = window ? LS_MIN(window, r.position + 1) : r.position + 1;
        for (int key = last + 1 - reach; key <= last; key++)
            if (is_in_segment(&result->op, past->batch.rows[key]) &&
                (result->merges || stores_row(batch, past->batch.rows[key])))
                keys[count++].row = key;
        for (int head = 0; head < result->op.query_heads; head++)
            check_head(result, row, head, keys, count);
    }
}
