/* Checks `embed`, on shards of token tables and of position tables. A shard is one rank's `count`
 * rows of an embedding table, from entry `first` on. A row is one token of the batch, and its slot
 * is its sequence's index. */
#include "kernels/selftest/batch.h"
#include "kernels/selftest/checks.h"
#include "kernels/selftest/matrix.h"

typedef struct {
    int first, count, columns;
    float scale;
    bool by_position;
    batch_shape batch;
} embed_case;

/* Returns a token that is usually in the shard, and often at or just past one of its ends. LS_TILE
 * past the end is also past the rows that pad the shard. */
static int32_t random_token(const embed_case *c) {
    int end = c->first + c->count;
    int edges[] = {c->first - 1, c->first, end - 1, end, end + LS_TILE};
    int choice = random_between(0, 2 * LS_COUNT(edges));
    int token = choice < LS_COUNT(edges) ? edges[choice] : random_between(c->first, end);
    return LS_MAX(token, 0);
}

/* Checks that each row gets its scaled table entry, or zeros if that is outside the shard. Position
 * embeddings are added to the output instead. A negative token is a code for one of its sequence's
 * entries in `last_sampled`. */
static void check_embed(const embed_case *c, weight_case weights) {
    begin_case("embed: %s from %d, %d in the shard, %d columns, %s",
               c->by_position ? "positions" : "tokens", c->first, c->count, c->columns,
               weight_kind_of(weights).name);
    host_batch batch = make_batch(&c->batch);
    int32_t *last_sampled = host_array(batch.slots * LS_MAX_DECODE_ROWS, sizeof *last_sampled);
    /* Some sequences have sampled no token. Most decode rows, which come first in the batch, take
     * a token from the device. */
    for (int i = 0; i < batch.slots * LS_MAX_DECODE_ROWS; i++)
        last_sampled[i] = i % 5 == 4 ? LS_NO_TOKEN : random_token(c);
    for (int row = 0; row < batch.row_count; row++)
        batch.rows[row].token = row < batch.decode_spans && row % 3 != 1
                                    ? ls_device_token_code(row % LS_MAX_DECODE_ROWS)
                                    : random_token(c);
    ls_matrix table =
        random_matrices(LS_ROUND_UP(c->count, LS_TILE), c->columns, weights, /* count */ 1);
    ls_staged_rows staged = ls_staged_rows_at(table, table.rows, table.data);

    size_t outputs = (size_t)batch.row_count * c->columns;
    const float *initial_output =
        c->by_position ? random_floats(outputs, 1) : host_poison(outputs, sizeof(float));
    ls_embed op = {
        .table = uploaded_matrices(table, /* count */ 1),
        .first = c->first,
        .count = c->count,
        .scale = c->scale,
        .by_position = c->by_position,
        .last_sampled = uploaded(last_sampled, batch.slots * LS_MAX_DECODE_ROWS, sizeof(int32_t)),
        .output = uploaded(initial_output, outputs, sizeof(float)),
    };
    ls_batch on_device = uploaded_batch(&batch);
    ls_limits limits = batch_limits(&batch, /* query_heads */ 1, (ls_kv){0});
    limits.matrix_columns = c->columns;
    limits.vocabulary = table.rows;
    set_up_workspace(limits);
    RUN(embed, &on_device, &op);

    const float *output = downloaded(op.output, outputs, sizeof(float));
    bool exact = c->scale == 1 && !c->by_position && weights == BF16;
    for (int row = 0; row < batch.row_count; row++) {
        ls_row r = batch.rows[row];
        if (r.slot == LS_PADDING)
            continue;
        int token = r.token < 0
                        ? last_sampled[r.slot * LS_MAX_DECODE_ROWS + row % LS_MAX_DECODE_ROWS]
                        : r.token;
        int entry_in_shard = (c->by_position ? r.position : token) - c->first;
        for (int i = 0; i < c->columns; i++) {
            reference_sum sum = {0};
            if (entry_in_shard >= 0 && entry_in_shard < c->count)
                add_term(&sum,
                         (double)c->scale * ls_staged_weight(table, staged, entry_in_shard, i));
            if (c->by_position)
                add_term(&sum, initial_output[row * c->columns + i]);
            expect_near("output", row, i, output[row * c->columns + i], sum.value,
                        exact ? 0 : FP32_SLACK * sum.sum_of_magnitudes + LS_MIN_SCALE);
        }
    }
    end_case();
}

/* In a batch, `contexts` lists the lengths of the decoding sequences, where LS_PADDING is a row
 * that only fills the batch, and `chunks` lists the prefill chunks as {first position, tokens}. */
void embed_looks_up_its_shard(void) {
    static const embed_case cases[] = {
        /* First entry, entries, columns, scale, whether by position, batch. */
        {0, 1, 32, 1, false, {.contexts = {1}}},
        {0, 1001, 96, 1, false, {.contexts = {5, LS_PADDING, 2, LS_PADDING}, .chunks = {{0, 33}}}},
        {352, 297, 160, 12, false, {.contexts = {3, 8, 1, 7, 4, 2, 9}, .chunks = {{70, 131}}}},
        {64, 64, 2080, 45.607F, false, {.contexts = {101, 1, 17}, .chunks = {{50, 9}}}},
        {992, 9, 64, 1, false, {.contexts = {4, 6}, .chunks = {{15, 2}, {0, 15}}}},
        {1001, 0, 64, 1, false, {.contexts = {6, 2}, .chunks = {{0, 3}}}},
        {0, 64, 1056, 1, true, {.contexts = {1, LS_PADDING, 64, 65}, .chunks = {{30, 5}}}},
        {32, 41, 96, 0.3F, true, {.contexts = {32, 33, 73, 74}, .chunks = {{20, 70}}}},
        {96, 0, 32, 1, true, {.contexts = {97, 2}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_embed(&cases[i], BF16);
    for (int weights = BF16 + 1; weights < WEIGHT_CASES; weights++)
        if (!weight_kind_of(weights).is_gathered)
            check_embed(&cases[2], weights);
}
