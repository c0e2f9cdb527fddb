/* Checks of `attention` on MLA's latent cache, in which the value is the start of the key. The
 * cases are written as in attention.c. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

/* The first four cases run with every cache type, and the others with one type each. */
static void check_any_widths(void) {
    static const attention_case cases[] = {
        {{16, 16, 0, 576, 512, 1}, {.contexts = {35}, .chunks = {{15, 2}}}},
        {{5, 5, 0, 288, 256, SHARP_SCORES}, {.contexts = {1, 70}, .chunks = {{12, 7}}}},
        {{20, 20, 0, 48, 32, FLAT_SCORES},
         {.contexts = {16, LS_PADDING, 131}, .chunks = {{28, 9}}}},
        {{1, 1, 0, 144, 128, 1}, {.contexts = {17, 64}, .chunks = {{0, 35}}, .cp_size = 2}},
        {{128, 128, 0, 576, 512, SHARP_SCORES}, {.contexts = {18}}},
        {{64, 64, 0, 144, 128, 1}, {.contexts = {33}, .chunks = {{0, 3}}}},
        {{128, 128, 0, 48, 32, 1}, {.contexts = {65, 2}, .chunks = {{30, 3}}}},
        {{2, 2, 0, 576, 512, FLAT_SCORES}, {.contexts = {530}}},
        {{20, 20, 0, 288, 256, 1}, {.contexts = {50, 3}, .cp_size = 3, .page_offset = 2}},
        {{5, 5, 0, 48, 32, HUGE_SCORES}, {.contexts = {1100, 32}, .chunks = {{60, 67}}}},
        {{3, 16, 9, 48, 32, FLAT_SCORES}, {.contexts = {200}, .chunks = {{5, 40}}, .cp_size = 3}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        for (ls_kv_type type = 0; type <= LS_KV_INT8; type++)
            if (i < 4 || type == (ls_kv_type)((i + 2) % KV_TYPES))
                check_attention(
                    "latent", i, cases[i].heads,
                    (attention_variant){.type = type,
                                        .pattern = type ? (i + type) % KV_PATTERNS : ORDINARY,
                                        .latent = true},
                    &cases[i].batch);
}

/* Decode with DeepSeek's widths and more than 16 heads, which has its own kernel on Hopper. That
 * takes 64 heads at a time, in steps of 64 keys that pass through three stages, or two with an
 * 8-bit cache. It cuts a row between blocks only if the row is much longer than the others. */
static void check_many_heads(void) {
    static const struct { // NOLINT(clang-analyzer-optin.performance.Padding): the table's order
        int query_heads;
        double score_deviation;
        attention_variant variant;
        batch_shape batch;
    } cases[] = {
        /* Several rows for each block, which end on both sides of a step's edge. */
        {17, FLAT_SCORES, {0}, {.contexts = {65, LS_PADDING, 1, 64, 193, 15, LS_PADDING}}},
        /* Rows that are cut. The first lies between short ones, and its maximum jumps often. */
        {17, HUGE_SCORES, {0}, {.contexts = {2, 900, 3}}},
        {17, SHARP_SCORES, {.type = LS_KV_FP8, .cap = 3}, {.contexts = {700}, .window = 650}},
        /* Windows that start within a page, and CP ranks that see no key. */
        {18, 1, {.cap = 1}, {.contexts = {100, 5}, .window = 70, .cp_size = 2}},
        {17, FLAT_SCORES, {.type = LS_KV_INT8}, {.contexts = {150, 17, 1, 70}, .window = 129}},
        /* A second block with one head, a shared prefix, and given enough SMs a cut row. */
        {65, 1, {0}, {.contexts = {449, 20}, .prefix_groups = {{2, 0, 16}}}},
        /* A token that is not finite, which one row sees and the other's window has passed. */
        {17, 1, {.bad = {.position = 17, .number = NAN}}, {.contexts = {18, 22}, .window = 4}},
        {17,
         1,
         {.type = LS_KV_FP8, .bad = {.position = 17, .number = INFINITY}},
         {.contexts = {18, 22}, .window = 4}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        int heads = cases[i].query_heads;
        attention_variant variant = cases[i].variant;
        variant.latent = true;
        check_attention("many-headed latent", i,
                        (head_shape){heads, heads, 0, 576, 512, cases[i].score_deviation}, variant,
                        &cases[i].batch);
    }
}

void attention_with_mla_cache(void) {
    check_any_widths();
    check_many_heads();
}
