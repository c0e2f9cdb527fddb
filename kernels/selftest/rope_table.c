/* Checks the RoPE table that `rope_table` computes, at positions up to a million. It holds
 * amplitude * {cos, sin} for each row and each pair of rotated elements. Each row uses one of
 * several sets of frequencies, as LongRoPE needs. */
#include "kernels/selftest/batch.h"
#include "kernels/selftest/checks.h"

typedef struct {
    int pairs, frequency_sets;
    float amplitude;
    batch_shape batch;
} rope_table_case;

static void check_row(const rope_table_case *c, int row, int position, const float *frequencies,
                      const float *rotations) {
    for (int i = 0; i < c->pairs; i++) {
        double angle = (float)position * frequencies[i];
        double expected[] = {cos(angle) * c->amplitude, sin(angle) * c->amplitude};
        for (int j = 0; j < 2; j++)
            expect_near("rotations", row, 2 * i + j, rotations[(row * c->pairs + i) * 2 + j],
                        expected[j], FP32_SLACK * c->amplitude);
    }
}

static void check_rope_table(const rope_table_case *c) {
    begin_case("rope_table: %d pairs, %d sets of frequencies", c->pairs, c->frequency_sets);
    host_batch batch = make_batch(&c->batch);
    set_up_workspace(
        batch_limits(&batch, /* query_heads */ 1, (ls_kv){.key_width = LS_MAX_HEAD_WIDTH}));
    for (int row = 0; row < batch.row_count; row++)
        batch.rows[row].frequency_set = (row + 1) % c->frequency_sets;
    /* Llama 3's frequencies (theta is 500000), divided by a different number in each set. */
    float *frequencies = host_array(c->frequency_sets * c->pairs, sizeof *frequencies);
    for (int set = 0; set < c->frequency_sets; set++)
        for (int i = 0; i < c->pairs; i++)
            frequencies[set * c->pairs + i] = (float)pow(500000, -(double)i / c->pairs) / (1 + set);
    size_t count = (size_t)batch.row_count * c->pairs * 2;
    ls_rope_table op = {uploaded(frequencies, c->frequency_sets * c->pairs, sizeof(float)),
                        c->pairs, c->amplitude, poisoned_device_array(count, sizeof(float))};
    ls_batch on_device = uploaded_batch(&batch);
    RUN(rope_table, &on_device, &op);

    const float *rotations = downloaded(op.rotations, count, sizeof(float));
    for (int row = 0; row < batch.row_count; row++) {
        ls_row r = batch.rows[row];
        if (r.slot != LS_PADDING)
            check_row(c, row, r.position, frequencies + r.frequency_set * c->pairs, rotations);
    }
    end_case();
}

/* In a batch, `contexts` lists the lengths of the decoding sequences, where LS_PADDING is a row
 * that only fills the batch, and `chunks` lists the prefill chunks as {first position, tokens}. */
void rope_table_has_cosines_and_sines(void) {
    static const rope_table_case cases[] = {
        /* Pairs, sets of frequencies, amplitude, batch. */
        {1, 1, 1, {.contexts = {1}}},
        {12, 2, 1, {.contexts = {5, 9, LS_PADDING, 2, LS_PADDING}, .chunks = {{0, 33}}}},
        {20, 1, 1.25F, {.contexts = {3, 8, 1, 7, 4, 2, 9}, .chunks = {{70, 131}}}},
        {64, 2, 0.75F, {.contexts = {100001, 131072, 17}, .chunks = {{1048570, 9}}}},
        {256, 1, 1, {.contexts = {4097, 65537}, .chunks = {{15, 2}, {0, 15}}}},
        {33, 3, 1, {.contexts = {6, 2}, .chunks = {{0, 3}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_rope_table(&cases[i]);
}
