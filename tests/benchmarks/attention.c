/* Times attention alone on the first GPU, and prints a call's seconds, the bytes of its pages and
 * its FLOPs.
 *
 *     time_attention_gpu HEADS KV_HEADS|latent bf16|fp8 CONTEXT BATCH CACHE_MIB [CHUNK]
 *
 * Each of BATCH sequences decodes, or with CHUNK prefills that many tokens, at the end of its
 * CONTEXT. A graph attends to as many layers as make CACHE_MIB, so that none is still in L2 at its
 * turn. */
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "kernels/selftest/batch.h"

enum { HEAD_WIDTH = 128, LATENT_WIDTH = 512, REPLAYS_A_TRY = 8, TRIES = 3 };

static void give_up(void *unused, const ls_error *error) {
    (void)unused;
    fprintf(stderr, "%s\n", error->message);
    exit(EXIT_FAILURE);
}

static void report(void *unused, ls_case_outcome outcome, const char *text) {
    ls_error error;
    ls_error_set(&error, "%s", text);
    if (outcome == LS_CASE_FAILED)
        give_up(unused, &error);
}

/* Zeros would draw less power than real numbers. These are from 1/2 to 1 of either sign as bf16,
 * and so finite also as an 8-bit page's scales. */
static void *random_memory(size_t bytes) {
    const size_t piece_bytes = LS_MIN(bytes, (size_t)4 << 20);
    uint32_t *piece = staging_array(piece_bytes, 1);
    for (size_t i = 0; i < piece_bytes / sizeof *piece; i++)
        piece[i] = (ls_random(0, i) & 0x807f807f) | 0x3f003f00;
    char *memory = poisoned_device_array(bytes, 1);
    for (size_t done = 0; done < bytes; done += piece_bytes)
        RUN(upload, memory + done, piece, LS_MIN(bytes - done, piece_bytes));
    return memory;
}

static ls_vectors random_vectors(int rows, int heads, int width) {
    size_t row_stride = (size_t)heads * width;
    return (ls_vectors){random_memory(rows * row_stride * sizeof(ls_bf16)), row_stride, width};
}

static double replay_seconds(ls_graph *graph) {
    double least_s = INFINITY;
    for (int try = 0; try < TRIES; try++) {
        wait_for_device();
        double start_s = ls_seconds();
        for (int i = 0; i < REPLAYS_A_TRY; i++)
            RUN(replay, graph);
        wait_for_device();
        least_s = fmin(least_s, (ls_seconds() - start_s) / REPLAYS_A_TRY);
    }
    return least_s;
}

static double call_seconds(int heads, ls_kv kv, const host_batch *batch, size_t cache_bytes) {
    set_up_workspace(batch_limits(batch, heads, kv));
    kv.page_stride_bytes = ls_head_page_bytes(kv);
    kv.head_stride_bytes = batch->pages * kv.page_stride_bytes;
    size_t layers = LS_MAX(LS_CEIL_DIV(cache_bytes, kv_cache_bytes(kv)), 1);
    char *cache = kv.data = random_memory(layers * kv_cache_bytes(kv));
    ls_attention op = {.queries = random_vectors(batch->row_count, heads, kv.key_width),
                       .query_heads = heads,
                       .group = heads / kv.heads,
                       .kv = kv,
                       .scale = 1 / sqrtf((float)kv.key_width),
                       .output = random_vectors(batch->row_count, heads, kv.value_width)};
    ls_batch on_device = uploaded_batch(batch);
    RUN(attention, &on_device, &op); /* which loads the kernels */
    begin_recording();
    for (size_t layer = 0; layer < layers; layer++) {
        op.kv.data = cache + layer * kv_cache_bytes(kv);
        RUN(attention, &on_device, &op);
    }
    ls_graph *graph = end_recording();
    double seconds = graph ? replay_seconds(graph) / (double)layers : NAN;
    RUN(destroy_graph, graph);
    return seconds;
}

int main(int count, char **words) {
    enum { HEADS = 1, KV_HEADS, TYPE, CONTEXT, BATCH, CACHE_MIB, CHUNK, WORDS };
    int given[WORDS] = {0};
    bool is_complete = count == WORDS || count == WORDS - 1;
    for (int i = HEADS; is_complete && i < count; i++)
        given[i] = (int)strtol(words[i], NULL, 10);
    bool latent = is_complete && strcmp(words[KV_HEADS], "latent") == 0;
    ls_kv kv = {.heads = latent ? 1 : given[KV_HEADS],
                .key_width = latent ? LS_MAX_HEAD_WIDTH : HEAD_WIDTH,
                .value_width = latent ? LATENT_WIDTH : HEAD_WIDTH,
                .latent = latent};
    if (kv.heads < 1 || given[HEADS] < 1 || given[HEADS] % kv.heads || given[CONTEXT] < 1 ||
        given[BATCH] < 1 || given[BATCH] > (given[CHUNK] ? MAX_CHUNKS : MAX_DECODES) ||
        given[CACHE_MIB] < 0 || given[CHUNK] < 0 || given[CHUNK] > given[CONTEXT])
        give_up(NULL, &(ls_error){
                          "usage: HEADS KV_HEADS|latent bf16|fp8 CONTEXT BATCH CACHE_MIB [CHUNK]"});
    kv.type = strcmp(words[TYPE], "fp8") == 0 ? LS_KV_FP8 : LS_KV_BF16;

    ls_error error;
    ls_device *gpu = ls_cuda_count(&error) ? ls_cuda_open(0, &error) : NULL;
    if (!gpu)
        give_up(NULL, &error);
    ls_selftest_begin(&(ls_selftest){gpu, ls_cuda_workspace_bytes, .report = report,
                                     .on_out_of_memory = give_up});
    begin_case("timing attention");
    batch_shape shape = {0};
    for (int row = 0; row < given[BATCH]; row++) {
        shape.contexts[row] = given[CHUNK] ? 0 : given[CONTEXT];
        if (given[CHUNK]) {
            shape.chunks[row].position = given[CONTEXT] - given[CHUNK];
            shape.chunks[row].rows = given[CHUNK];
        }
    }
    host_batch batch = make_batch(&shape);
    double seconds = call_seconds(given[HEADS], kv, &batch, (size_t)given[CACHE_MIB] << 20);
    end_case();
    ls_selftest_end();
    gpu->kernels->close(gpu);
    size_t pages = (size_t)given[BATCH] * LS_CEIL_DIV(given[CONTEXT], LS_PAGE_TOKENS);
    double tokens = LS_MAX(given[CHUNK], 1), mean_keys = given[CONTEXT] - (tokens - 1) / 2;
    double flops =
        2.0 * given[BATCH] * given[HEADS] * tokens * mean_keys * (kv.key_width + kv.value_width);
    printf("%g %zu %g\n", seconds, pages * kv.heads * ls_head_page_bytes(kv), flops);
}
