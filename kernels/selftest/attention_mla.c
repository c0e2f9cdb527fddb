/* Checks of `attention` on MLA's latent cache, in which the value is the start of the key. The
 * cases are written as in attention.c. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

/* The first four cases run with every cache type, and the others with one type each. */
void attention_with_mla_cache(void) {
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
