/* Checks of `attention` at the edges of the GPU's prefill kernels. attention.c explains how the
 * cases are written.
 *
 * On Hopper a step is 128 keys, and a job is 192 queries for widths that add up to at least 64, or
 * 128 queries for keys wider than 64. The cases use the narrowest heads that reach each kernel. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

typedef struct {
    head_shape heads;
    attention_variant variant;
    batch_shape batch;
} prefill_case;

static void check_cases(const char *table, const prefill_case *cases, int count) {
    for (int i = 0; i < count; i++)
        check_attention(table, i, cases[i].heads, cases[i].variant, &cases[i].batch);
}

void attention_prefills_at_the_edges_of_steps(void) {
    static const prefill_case cases[] = {
        /* Chunks that end just before, at and just after the end of a step or of a job. */
        {{1, 1, 0, 32, 32, SHARP_SCORES},
         {0},
         {.chunks = {{0, 193}, {126, 1}, {127, 2}, {127, 1}, {128, 1}, {383, 2}}}},
        /* Partial first and last GQA groups, of which only the whole one needs two jobs. */
        {{6, 3, 1, 80, 48, FLAT_SCORES}, {0}, {.chunks = {{90, 43}}}},
        /* Scores so far apart that later steps must raise the softmax's base. */
        {{1, 1, 0, 128, 128, HUGE_SCORES}, {0}, {.chunks = {{380, 9}, {379, 3}, {381, 2}}}},
        /* Keys and values in separate rings, which wrap round within a job and between jobs. */
        {{2, 1, 0, 192, 16, SHARP_SCORES}, {0}, {.chunks = {{380, 5}, {0, 3}, {250, 4}}}},
        /* The job's first step lies wholly before the windows of its last rows. */
        {{1, 1, 0, 32, 32, HUGE_SCORES}, {0}, {.chunks = {{300, 192}}, .window = 20}},
        /* A step that every row sees in full, between two that are masked. */
        {{2, 2, 0, 48, 16, FLAT_SCORES}, {.cap = 1}, {.chunks = {{70001, 7}}, .window = 300}},
        /* Whole jobs without a key, and rows without one beside rows that have some. */
        {{1, 1, 0, 32, 32, 1}, {0}, {.chunks = {{0, 9}, {500, 40}}, .window = 5, .cp_size = 3}},
        /* An invalid token in a later step than the first, which some rows see. */
        {{1, 1, 0, 32, 32, HUGE_SCORES},
         {.bad = {.position = 140, .number = NAN}},
         {.chunks = {{130, 30}}}},
    };
    check_cases("prefill", cases, LS_COUNT(cases));
}

/* A GPU splits these contexts among its SMs, even if it has only three. */
void attention_prefills_after_a_long_context(void) {
    static const prefill_case cases[] = {
        {{2, 2, 0, 32, 32, SHARP_SCORES}, {0}, {.chunks = {{895, 3}}}},
        {{1, 1, 0, 16, 16, FLAT_SCORES}, {0}, {.chunks = {{0, 5}, {4300, 2}, {1400, 1}}}},
        {{1, 1, 0, 96, 32, HUGE_SCORES}, {0}, {.contexts = {9}, .chunks = {{767, 2}}}},
        {{1, 1, 0, 32, 32, FLAT_SCORES}, {0}, {.chunks = {{9000, 4}}, .window = 777}},
        {{1, 1, 0, 32, 32, FLAT_SCORES}, {.cap = 2}, {.chunks = {{1530, 9}}, .cp_size = 2}},
        {{3, 3, 0, 48, 32, FLAT_SCORES}, {.latent = true}, {.chunks = {{770, 2}}}},
        {{1, 1, 0, 32, 32, 1}, {.bad = {.position = 771, .number = NAN}}, {.chunks = {{769, 4}}}},
    };
    check_cases("split prefill", cases, LS_COUNT(cases));
}

/* Hopper dequantises an 8-bit cache into scratch memory, which these small workspaces limit. */
void attention_prefills_from_a_quantised_cache(void) {
    static const prefill_case cases[] = {
        /* One KV head fits at a time, and the first has only part of its GQA group. */
        {{3, 2, 1, 64, 64, 1}, {.type = LS_KV_FP8}, {.chunks = {{800, 2}}}},
        /* One sequence fits at a time. */
        {{1, 1, 0, 128, 128, 1}, {.type = LS_KV_INT8}, {.chunks = {{260, 2}, {270, 1}}}},
        /* Not even that fits. */
        {{1, 1, 0, 128, 128, 1}, {.type = LS_KV_FP8}, {.chunks = {{260, 2}}}},
        /* Windows that start far into their sequences, and keys that are split. */
        {{2, 2, 0, 32, 32, FLAT_SCORES},
         {.type = LS_KV_INT8, .pattern = CONSTANT_CHANNEL},
         {.chunks = {{3, 2}, {5000, 3}}, .window = 790}},
    };
    check_cases("8-bit prefill", cases, LS_COUNT(cases));
}

/* A launch holds a limited number of sections of 128 rows, and of jobs for each SM. */
void attention_prefills_in_several_launches(void) {
    static const prefill_case cases[] = {
        {{1, 1, 0, 16, 16, 1}, {0}, {.chunks = {{0, 112 * 128 + 1}}, .window = 2}},
        {{190, 1, 0, 32, 32, 1}, {0}, {.chunks = {{1, 1}}}},
    };
    check_cases("large prefill", cases, LS_COUNT(cases));
}
