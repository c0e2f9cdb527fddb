/* Checks that each way of dividing a query's keys counts its head's sink exactly once. attention.c
 * explains how the cases are written, and checks the fused kernel's sinks; those of a deterministic
 * device are checked in attention_deterministic.c. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

void attention_with_sinks(void) {
    static const struct {
        head_shape heads;
        attention_variant variant;
        batch_shape batch;
    } cases[] = {
        /* Whole and split decodes and chunks, with a partial GQA group. */
        {{5, 3, 2, 16, 16, FLAT_SCORES},
         {0},
         {.contexts = {1, 900, LS_PADDING, 19}, .chunks = {{0, 21}}}},
        {{2, 2, 0, 16, 16, FLAT_SCORES}, {0}, {.chunks = {{1400, 2}}}},
        /* The same on wgmma, where a block takes several jobs. */
        {{9, 2, 1, 32, 32, SHARP_SCORES}, {0}, {.contexts = {40}, .chunks = {{0, 9}}, .window = 7}},
        {{2, 2, 0, 32, 32, FLAT_SCORES}, {.cap = 2}, {.chunks = {{895, 3}}}},
        {{2, 1, 0, 192, 16, HUGE_SCORES}, {0}, {.chunks = {{130, 5}}}},
        /* Drafts, and a shared prefix. */
        {{4, 4, 0, 32, 32, 1},
         {0},
         {.contexts = {9, 81, 90}, .drafts = {1, 3, 0}, .prefix_groups = {{2, 1, 80}}}},
        /* 8-bit caches. Hopper dequantises the first for one KV head at a time. */
        {{3, 2, 1, 64, 64, 1}, {.type = LS_KV_FP8}, {.contexts = {70}, .chunks = {{800, 2}}}},
        {{20, 20, 0, 80, 16, 1}, {.type = LS_KV_INT8}, {.contexts = {35}}},
        /* Wide heads and latents. */
        {{2, 2, 0, 272, 16, 1}, {0}, {.contexts = {3, 300}, .chunks = {{14, 5}}}},
        {{17, 17, 0, 576, 512, 1}, {.latent = true}, {.contexts = {5}}},
        /* The context-parallel rank that counts the sinks has no key for some rows. */
        {{3, 2, 1, 32, 32, 1},
         {0},
         {.contexts = {9, 33, 60},
          .chunks = {{10, 30}},
          .window = 5,
          .cp_size = 3,
          .page_offset = 1}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        attention_variant variant = cases[i].variant;
        variant.has_sinks = true;
        check_attention("sink", i, cases[i].heads, variant, &cases[i].batch);
    }
}
