/* Checks `square_heads` and `scale_heads` as one rank of several runs them. Random numbers stand
 * for the squares that the other ranks would contribute. */
#include "kernels/selftest/batch.h"
#include "kernels/selftest/checks.h"

typedef struct { // NOLINT(clang-analyzer-optin.performance.Padding): the table's order
    int head_width;
    ls_head_set queries, keys;
    bool has_norms;
    int position_period;
    batch_shape batch;
} scaling_case;

static ls_norm random_norm_across_heads(const ls_head_set *set, int head_width) {
    return (ls_norm){.gain = random_floats((size_t)set->count * head_width, 2),
                     .width = set->total * (head_width - 1),
                     .epsilon = 0.25F};
}

/* Checks a row's squares for its queries or keys, and adds those of the other ranks. */
static void check_and_sum_squares(const ls_head_set *set, int head_width, int row,
                                  const float *heads, float *squares) {
    for (int head = 0; head < set->total; head++) {
        bool is_counted = head >= set->first_counted && head < set->first_counted + set->counted;
        double expected = 0;
        for (int i = 0; is_counted && i < head_width; i++)
            expected += pow(heads[(head - set->first) * head_width + i], 2);
        expect_near("squares", row, head, squares[head], expected, FP32_SLACK * expected);
        if (!is_counted)
            squares[head] = fabsf(random_float(head_width));
    }
}

/* Runs `square_heads`, and leaves the sum over the ranks both on the device and in `host`. */
static void square_and_sum(const ls_batch *batch, const ls_query_key_scaling *op,
                           ls_query_key_scaling *host) {
    size_t count = (size_t)batch->row_count * op->squares_stride;
    RUN(square_heads, batch, op);
    host->squares = downloaded(op->squares, count, sizeof(float));
    for (int row = 0; row < batch->row_count; row++) {
        const float *queries = host->qkv + row * op->qkv_stride;
        float *squares = host->squares + row * op->squares_stride;
        check_and_sum_squares(&op->queries, op->head_width, row, queries, squares);
        check_and_sum_squares(&op->keys, op->head_width, row,
                              queries + op->queries.count * op->head_width,
                              squares + op->queries.total);
        for (int i = op->queries.total + op->keys.total; i < op->squares_stride; i++)
            expect_near("padding", row, i, squares[i], 0, 0);
    }
    copy_to_device(op->squares, host->squares, count, sizeof(float));
}

/* Returns the factor on one column of a row. The columns past the keys must stay as they are. */
static double expected_factor(const ls_query_key_scaling *host, int row, int position, int column) {
    int query_columns = host->queries.count * host->head_width;
    if (column >= query_columns + host->keys.count * host->head_width)
        return 1;
    bool is_query = column < query_columns;
    const ls_head_set *set = is_query ? &host->queries : &host->keys;
    double factor = 1, squares = 0;
    if (is_query && host->position_period)
        factor += host->position_beta * log1p(floor((double)position / host->position_period));
    if (!set->norm.gain)
        return factor;
    int first_square = row * host->squares_stride + (is_query ? 0 : host->queries.total);
    for (int head = 0; head < set->total; head++)
        squares += host->squares[first_square + head];
    return factor * set->norm.gain[is_query ? column : column - query_columns] /
           sqrt(squares / set->norm.width + set->norm.epsilon);
}

static void check_scaling(const scaling_case *c) {
    begin_case("scale_heads: %d query and %d key heads of %d, norms %d, period %d",
               c->queries.count, c->keys.count, c->head_width, c->has_norms, c->position_period);
    host_batch batch = make_batch(&c->batch);
    set_up_workspace((ls_limits){.rows = batch.row_count});
    int stride = LS_ROUND_UP((c->queries.count + 2 * c->keys.count) * c->head_width, LS_TILE);
    size_t count = (size_t)batch.row_count * stride;
    ls_query_key_scaling host = {.qkv = random_floats(count, 3),
                                 .qkv_stride = stride,
                                 .head_width = c->head_width,
                                 .queries = c->queries,
                                 .keys = c->keys,
                                 .squares_stride =
                                     LS_ROUND_UP(c->queries.total + c->keys.total, LS_TILE),
                                 .position_beta = 0.3F,
                                 .position_period = c->position_period};
    if (c->has_norms) {
        host.queries.norm = random_norm_across_heads(&c->queries, c->head_width);
        host.keys.norm = random_norm_across_heads(&c->keys, c->head_width);
    }
    ls_query_key_scaling op = host;
    op.qkv = uploaded(host.qkv, count, sizeof(float));
    op.queries.norm.gain = uploaded_if_any(host.queries.norm.gain,
                                           (size_t)c->queries.count * c->head_width, sizeof(float));
    op.keys.norm.gain =
        uploaded_if_any(host.keys.norm.gain, (size_t)c->keys.count * c->head_width, sizeof(float));
    ls_batch on_device = uploaded_batch(&batch);
    if (c->has_norms) {
        op.squares =
            poisoned_device_array((size_t)batch.row_count * op.squares_stride, sizeof(float));
        square_and_sum(&on_device, &op, &host);
    }
    RUN(scale_heads, &on_device, &op);

    const float *actual = downloaded(op.qkv, count, sizeof(float));
    for (int row = 0; row < batch.row_count; row++)
        for (int column = 0; batch.rows[row].slot != LS_PADDING && column < stride; column++) {
            double expected = host.qkv[row * stride + column] *
                              expected_factor(&host, row, batch.rows[row].position, column);
            expect_near("qkv", row, column, actual[row * stride + column], expected,
                        FP32_SLACK * fabs(expected));
        }
    end_case();
}

#define HEADS(all, first_held, held, first_summed, summed)                                         \
    {                                                                                              \
        .total = (all), .first = (first_held), .count = (held), .first_counted = (first_summed),   \
        .counted = (summed)                                                                        \
    }

void scale_heads_norms_across_ranks(void) {
    static const scaling_case cases[] = {
        /* Head width, queries, keys, norms, position period, batch. */
        {128, HEADS(48, 0, 48, 0, 48), HEADS(8, 0, 8, 0, 8), true, 0, {.contexts = {1}}},
        {16,
         HEADS(9, 5, 4, 5, 4),
         HEADS(3, 1, 2, 2, 1),
         true,
         0,
         {.contexts = {5, LS_PADDING, 2}, .chunks = {{0, 19}}}},
        {272, HEADS(6, 1, 1, 1, 1), HEADS(2, 0, 1, 1, 0), true, 7, {.chunks = {{3, 13}}}},
        {48,
         HEADS(32, 11, 11, 11, 11),
         HEADS(8, 2, 4, 3, 3),
         false,
         8192,
         {.contexts = {8192, 8193, 300000, LS_PADDING}, .chunks = {{16380, 9}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_scaling(&cases[i]);
}
