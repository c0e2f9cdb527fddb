/* Checks of `attention`, and of the fused `rope_attention`, against attention_reference.c.
 *
 * A batch_shape lists each decoding sequence's length in `contexts`, and each prefill chunk's
 * {position, rows} in `chunks`. A span is one sequence's rows in a batch, and a history holds the
 * keys and values of all its tokens on the host. A head_shape is written {query heads, GQA group
 * size, the first head's offset in its group, key width, value width, standard deviation of the
 * scores}. With context parallelism (CP), the KV pages are spread round-robin over CP ranks. */
#include <float.h>
#include <stdio.h>
#include <sys/mman.h>

#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

static const attention_variant plain_bf16 = {.type = LS_KV_BF16, .pattern = ORDINARY};

/* Runs each {key width, value width} with every cache type. The 8-bit caches also get a different
 * pattern of keys and values from case to case. */
void attention_at_every_width(void) {
    static const int widths[][2] = {
        {16, 16},   {32, 32},   {48, 48}, {64, 64}, {80, 80},   {96, 96},  {112, 112}, {128, 128},
        {144, 144}, {256, 256}, {16, 64}, {80, 32}, {192, 128}, {32, 256}, {256, 16},  {512, 512},
    };
    static const batch_shape batch = {.contexts = {70, 3}, .chunks = {{21, 18}}};
    for (ls_kv_type type = 0; type <= LS_KV_INT8; type++)
        for (int i = 0; i < LS_COUNT(widths); i++)
            check_attention(
                "width", i,
                (head_shape){3, 2, 0, widths[i][0], widths[i][1],
                             i % 2 ? SHARP_SCORES : FLAT_SCORES},
                (attention_variant){.type = type,
                                    .pattern = type ? (i / 2 + type) % KV_PATTERNS : ORDINARY},
                &batch);
}

void attention_at_every_group_size(void) {
    /* Query heads, group, offset. */
    static const int groups[][3] = {
        {1, 1, 0},   {5, 1, 0},   {4, 2, 0},     {4, 2, 1},   {5, 3, 0},   {4, 3, 2},
        {8, 4, 0},   {13, 5, 4},  {2, 7, 3},     {14, 7, 0},  {16, 8, 0},  {11, 8, 6},
        {12, 9, 8},  {16, 16, 0}, {20, 16, 9},   {19, 17, 0}, {32, 32, 0}, {36, 33, 31},
        {3, 64, 40}, {71, 71, 0}, {131, 131, 0},
    };
    static const batch_shape batch = {.contexts = {83, LS_PADDING, 16},
                                      .chunks = {{28, 9}, {0, 1}}};
    for (int i = 0; i < LS_COUNT(groups); i++) {
        int width = i % 4 == 2 ? 64 : 16 << i % 2;
        check_attention("group", i,
                        (head_shape){groups[i][0], groups[i][1], groups[i][2], width, width, 1},
                        plain_bf16, &batch);
    }
}

void attention_at_every_length(void) {
    static const attention_case cases[] = {
        {{2, 2, 0, 32, 32, FLAT_SCORES}, {.contexts = {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65}}},
        {{3, 3, 0, 16, 16, SHARP_SCORES}, {.contexts = {127, 128, 129, 255, 256, 257, 511, 513}}},
        {{4, 4, 0, 64, 64, FLAT_SCORES}, {.contexts = {2, 2501, LS_PADDING, 19, 1}}},
        {{3, 2, 0, 16, 16, FLAT_SCORES}, {.contexts = {4099}}},
        {{8, 8, 0, 128, 128, SHARP_SCORES}, {.contexts = {1025}}},
        {{2, 1, 0, 32, 16, HUGE_SCORES}, {.contexts = {700, 5}, .chunks = {{90, 40}}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {LS_PADDING, LS_PADDING}}},
        {{1, 1, 0, 16, 16, FLAT_SCORES},
         {.chunks = {{0, 1}, {0, 2}, {0, 7}, {0, 15}, {0, 16}, {0, 17}}}},
        {{2, 1, 0, 16, 32, SHARP_SCORES},
         {.chunks = {{0, 31}, {1, 32}, {15, 33}, {16, 8}, {255, 2}}}},
        {{3, 3, 0, 32, 32, FLAT_SCORES}, {.chunks = {{0, 63}, {17, 64}, {64, 65}}}},
        {{1, 1, 0, 64, 64, SHARP_SCORES}, {.chunks = {{0, 259}}}},
        {{4, 4, 0, 128, 128, 1}, {.contexts = {130}, .chunks = {{3, 67}}}},
        {{2, 2, 0, 16, 16, FLAT_SCORES}, {.contexts = {300, 7}, .chunks = {{2040, 19}, {5, 131}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("length", i, cases[i].heads, plain_bf16, &cases[i].batch);

    batch_shape large_batch = {0};
    for (int i = 0; i < MAX_DECODES; i++)
        large_batch.contexts[i] = i % 9 == 4 ? LS_PADDING : 1 + i * i % 97;
    check_attention("large batch", 0, (head_shape){5, 2, 0, 16, 16, 1}, plain_bf16, &large_batch);
}

/* The 8-bit paths that attention_at_every_width does not reach: long contexts, larger batches,
 * large GQA groups and sliding windows. */
void attention_with_quantised_cache(void) {
    static const attention_case cases[] = {
        {{4, 4, 0, 64, 64, 1}, {.contexts = {2, 1100, LS_PADDING, 16, 17}}},
        {{19, 17, 9, 32, 32, 1}, {.contexts = {83}, .chunks = {{28, 9}, {0, 1}}}},
        {{2, 2, 0, 16, 16, SHARP_SCORES}, {.chunks = {{0, 131}, {500, 19}, {15, 2}}}},
        {{8, 8, 0, 128, 128, FLAT_SCORES}, {.contexts = {257}, .chunks = {{3, 14}}}},
        {{3, 2, 1, 16, 32, 1}, {.contexts = {41, 100003}, .chunks = {{115, 30}}, .window = 40}},
        {{32, 32, 0, 128, 128, SHARP_SCORES}, {.contexts = {203, 3}}},
        {{43, 40, 3, 80, 96, 1}, {.contexts = {70}}},
    };
    for (ls_kv_type type = LS_KV_FP8; type <= LS_KV_INT8; type++)
        for (int i = 0; i < LS_COUNT(cases); i++)
            check_attention(
                "8-bit", i, cases[i].heads,
                (attention_variant){.type = type,
                                    .pattern = (i + type) % 2 ? CONSTANT_CHANNEL : ORDINARY},
                &cases[i].batch);
}

void attention_with_sliding_window(void) {
    static const int windows[] = {1, 2, 15, 16, 17, 40, 64, 65, 129};
    for (int i = 0; i < LS_COUNT(windows); i++) {
        int window = windows[i], width = i == 5 ? 64 : 16;
        batch_shape batch = {
            .contexts = {1, window, window + 1, window + 16, window + 47, 100003},
            .chunks = {{0, window + 20}, {window + 75, 70}, {70001, 3}},
            .window = window,
        };
        check_attention("window", i,
                        (head_shape){3, 2, 1, width, width, i % 2 ? SHARP_SCORES : FLAT_SCORES},
                        plain_bf16, &batch);
    }
    static const batch_shape wide = {.contexts = {5000, 9}, .chunks = {{1490, 20}}, .window = 1500};
    check_attention("wide window", 0, (head_shape){2, 2, 0, 32, 32, FLAT_SCORES}, plain_bf16,
                    &wide);
}

/* Short sequences and narrow windows leave some CP ranks with no key to see. Every rank is run, so
 * each span is tested at every distance between a rank and the rank of the span's first page. */
void attention_with_context_parallelism(void) {
    static const int cp_sizes[] = {2, 3, MAX_CP_SIZE};
    static const attention_case cases[] = {
        {{3, 2, 1, 16, 16, FLAT_SCORES}, {.contexts = {1, 16, 17, LS_PADDING, 48, 49, 81, 700}}},
        {{2, 2, 0, 32, 16, SHARP_SCORES},
         {.chunks = {{0, 1}, {0, 100}, {15, 2}, {32, 16}, {203, 37}}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {9, 33, 100003}, .chunks = {{70, 45}}, .window = 2}},
        {{1, 1, 0, 16, 32, FLAT_SCORES},
         {.contexts = {40, 56, 70009}, .chunks = {{0, 70}, {155, 66}}, .window = 40}},
        {{8, 8, 0, 64, 64, 1}, {.contexts = {150}, .chunks = {{27, 6}}}},
    };
    for (int size_index = 0; size_index < LS_COUNT(cp_sizes); size_index++)
        for (int i = 0; i < LS_COUNT(cases); i++) {
            batch_shape shape = cases[i].batch;
            shape.cp_size = cp_sizes[size_index];
            shape.page_offset = i % shape.cp_size;
            check_attention("context-parallel", i, cases[i].heads,
                            (attention_variant){.type = (i + size_index) % KV_TYPES}, &shape);
        }
}

/* The soft caps are far below the scores, about as large, and far above them. A capped score is
 * never -infinity, so a kernel has to mask after it caps. */
void attention_with_soft_cap(void) {
    static const float caps[] = {2, 5, 50, 1.5F};
    static const attention_case cases[] = {
        {{4, 2, 0, 32, 32, HUGE_SCORES}, {.contexts = {300, 5}, .chunks = {{20, 35}}}},
        {{2, 2, 0, 256, 256, SHARP_SCORES}, {.contexts = {70}, .chunks = {{37, 5}}, .window = 24}},
        {{3, 3, 0, 16, 16, SHARP_SCORES}, {.contexts = {33, LS_PADDING}, .chunks = {{0, 67}}}},
        {{2, 1, 0, 64, 64, 1}, {.contexts = {9, 50}, .chunks = {{10, 12}}, .cp_size = 2}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("cap", i, cases[i].heads,
                        (attention_variant){.type = i % KV_TYPES, .cap = caps[i]}, &cases[i].batch);
}

/* Cascade attention. Beyond the shared prefix, a span has only its new key, a few keys, or many.
 * Prefix groups are written {size, first span, shared tokens}. */
void attention_with_shared_prefixes(void) {
    static const struct {
        head_shape heads;
        attention_variant variant;
        batch_shape batch;
    } cases[] = {
        {{3, 3, 0, 64, 64, FLAT_SCORES},
         {0},
         {.contexts = {65, 65}, .prefix_groups = {{2, 0, 64}}}},
        {{2, 1, 0, 16, 16, SHARP_SCORES},
         {0},
         {.contexts = {17, 600, 33}, .prefix_groups = {{3, 0, 16}}}},
        {{4, 4, 0, 32, 32, FLAT_SCORES},
         {0},
         {.contexts = {1105, 1130, 1106}, .prefix_groups = {{3, 0, 1104}}}},
        {{5, 3, 2, 16, 32, HUGE_SCORES},
         {0},
         {.contexts = {40, 81, 90, LS_PADDING, 33, 49, 300, 270, 257, 7, LS_PADDING},
          .chunks = {{28, 9}, {0, 1}},
          .prefix_groups = {{2, 1, 80}, {3, 4, 32}, {2, 7, 256}}}},
        {{8, 8, 0, 128, 128, SHARP_SCORES},
         {.type = LS_KV_FP8, .pattern = CONSTANT_CHANNEL},
         {.contexts = {97, 112, 113}, .prefix_groups = {{3, 0, 96}}}},
        {{20, 17, 9, 32, 16, 1},
         {.type = LS_KV_INT8, .cap = 2},
         {.contexts = {5, 70, 65, 99, 81}, .prefix_groups = {{4, 1, 64}}}},
        {{20, 20, 0, 128, 128, 1},
         {.type = LS_KV_INT8},
         {.contexts = {81, 90, 83, 97, 82}, .prefix_groups = {{5, 0, 80}}}},
        {{6, 6, 0, 256, 256, FLAT_SCORES},
         {0},
         {.contexts = {65, 70, 66}, .prefix_groups = {{3, 0, 64}}}},
        {{131, 131, 0, 16, 16, 1}, {0}, {.contexts = {35, 33}, .prefix_groups = {{2, 0, 32}}}},
        {{5, 5, 0, 576, 512, 1},
         {.latent = true},
         {.contexts = {33, 50}, .prefix_groups = {{2, 0, 32}}}},
        {{4, 4, 0, 48, 32, FLAT_SCORES},
         {.latent = true},
         {.contexts = {7, 321, 330, 400, 322, 323, 337}, .prefix_groups = {{6, 1, 320}}}},
        {{20, 20, 0, 48, 32, SHARP_SCORES},
         {.type = LS_KV_FP8, .latent = true},
         {.contexts = {81, 85, 140, 96, 97}, .prefix_groups = {{5, 0, 80}}, .cp_size = 2}},
        /* Some CP ranks have none of the shared keys, and some have only shared keys. */
        {{3, 2, 1, 16, 16, FLAT_SCORES},
         {0},
         {.contexts = {9, 17, 70, 290, 273, 330, 33, 40},
          .chunks = {{15, 2}},
          .prefix_groups = {{2, 1, 16}, {3, 3, 272}, {2, 6, 32}},
          .cp_size = 3,
          .page_offset = 1}},
        {{2, 2, 0, 16, 16, FLAT_SCORES},
         {0},
         {.contexts = {65, 70, 200, 33, 36},
          .prefix_groups = {{3, 0, 64}, {2, 3, 32}},
          .window = 40}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("prefix group", i, cases[i].heads, cases[i].variant, &cases[i].batch);

    /* Spans in the prefix group, GQA group size. */
    static const int large_groups[][2] = {{8, 4}, {17, 1}, {32, 3}, {33, 2}, {MAX_DECODES - 1, 2}};
    for (int i = 0; i < LS_COUNT(large_groups); i++) {
        int size = large_groups[i][0], group = large_groups[i][1], tokens = i == 2 ? 272 : 48;
        batch_shape large_batch = {.contexts = {20}, .prefix_groups = {{size, 1, tokens}}};
        for (int span = 0; span < size; span++)
            large_batch.contexts[1 + span] = tokens + 1 + span * span % 37;
        check_attention("large prefix group", i, (head_shape){group + 1, group, 0, 16, 16, 1},
                        plain_bf16, &large_batch);
    }
}

/* Checks one shape with every cache type, and with a bad number in a key and in a value. */
static void check_bad_numbers(int index, const attention_case *c, attention_variant variant) {
    static const float numbers[] = {NAN, INFINITY, -INFINITY, FLT_MAX};
    for (variant.type = 0; variant.type <= LS_KV_INT8; variant.type++)
        for (int in_value = 0; in_value < 2; in_value++) {
            variant.bad.in_value = in_value;
            variant.bad.number = numbers[(index + variant.type + in_value) % LS_COUNT(numbers)];
            char table[32];
            snprintf(table, sizeof table, "%g in a %s", variant.bad.number,
                     in_value ? "value" : "key");
            check_attention(table, index, c->heads, variant, &c->batch);
        }
}

/* A token with a bad number must make NaN of the rows that see it, and leave all others right: the
 * earlier rows of its chunk, and the later ones whose window has passed it. At a multiple of 16 it
 * is an 8-bit page's zero point too. */
void attention_confines_non_finite_tokens(void) {
    static const struct {
        int position; /* of the bad token, in every sequence */
        attention_variant variant;
        attention_case shape;
    } cases[] = {
        {17, {0}, {{4, 2, 0, 16, 16, 1}, {.contexts = {17, 18, 300}, .chunks = {{0, 20}}}}},
        {32, {0}, {{1, 1, 0, 64, 64, 1}, {.contexts = {33}, .chunks = {{7, 30}, {31, 2}}}}},
        {16, {0}, {{2, 2, 0, 32, 16, 1}, {.contexts = {19, 20}, .chunks = {{9, 27}}, .window = 3}}},
        {21, {.cap = 2}, {{2, 1, 0, 128, 128, 1}, {.contexts = {22}, .chunks = {{14, 9}}}}},
        {35, {0}, {{2, 2, 0, 16, 32, 1}, {.contexts = {50}, .chunks = {{10, 40}}, .cp_size = 2}}},
        {18, {0}, {{1, 1, 0, 192, 128, 1}, {.contexts = {19}, .chunks = {{14, 6}}}}},
        {17, {0}, {{1, 1, 0, 512, 512, 1}, {.contexts = {18}, .chunks = {{15, 4}}}}},
        {16, {.latent = true}, {{3, 3, 0, 48, 32, 1}, {.contexts = {17, 40}, .chunks = {{5, 14}}}}},
        {17, {.latent = true}, {{2, 2, 0, 576, 512, 1}, {.contexts = {18}, .chunks = {{14, 5}}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        attention_variant variant = cases[i].variant;
        variant.bad.position = cases[i].position;
        check_bad_numbers(i, &cases[i].shape, variant);
    }
}

/* Returns a `rope_store` whose outputs are exactly the queries, keys and values in `result`. It
 * rotates each RoPE pair by a quarter turn and multiplies by 2 (`smoothing`), so its input is made
 * by the inverse of that. */
static ls_rope_store rope_store_inputs(const attention_result *result, const host_batch *batch) {
    const kv_history *past = result->past;
    int heads = result->op.query_heads, width = past->kv.key_width, pairs = width / 2;
    int rotated_elements = (heads + past->kv.heads) * width, stride = heads * width + past->stride;
    float *qkv = host_poison((size_t)batch->row_count * stride, sizeof *qkv);
    float *rotations = host_array((size_t)batch->row_count * width, sizeof *rotations);
    float *smoothing = host_array(rotated_elements, sizeof *smoothing);
    for (int row = 0; row < batch->row_count; row++) {
        float *qkv_row = qkv + row * stride;
        if (batch->rows[row].slot == LS_PADDING)
            continue;
        for (int i = 0; i < heads * width; i++)
            qkv_row[i] = (float)element_of(&result->queries, row, i / width, i % width);
        memcpy(qkv_row + heads * width,
               past->qkv + key_index(past, history_row(past, batch->rows[row]), 0),
               past->stride * sizeof *qkv_row);
        for (float *head = qkv_row; head < qkv_row + rotated_elements; head += width)
            for (int i = 0; i < pairs; i++) {
                float first = head[i];
                head[i] = head[pairs + i] / 2;
                head[pairs + i] = -first / 2;
                rotations[row * width + 2 * i + 1] = 1;
            }
    }
    for (int i = 0; i < rotated_elements; i++)
        smoothing[i] = 2;
    return (ls_rope_store){
        .qkv = uploaded(qkv, (size_t)batch->row_count * stride, sizeof *qkv),
        .qkv_stride = stride,
        .query_heads = heads,
        .rotations = uploaded(rotations, (size_t)batch->row_count * width, sizeof *rotations),
        .pairs = pairs,
        .smoothing = uploaded(smoothing, rotated_elements, sizeof *smoothing),
    };
}

/* Runs the fused `rope_attention` twice and then plain `attention`. The second run exposes any
 * state that the first left in the workspace, and the third checks what they stored in the cache.
 * `rope_attention` may return false for a shape that it does not support, and the case then
 * passes. */
static void check_rope_attention(int index, const attention_case *c) {
    head_shape heads = c->heads;
    begin_case("rope_attention, case %d: %d query heads at offset %d in groups of %d, key width "
               "%d, value width %d",
               index, heads.query_heads, heads.group_offset, heads.group, heads.key_width,
               heads.value_width);
    host_batch batch = make_batch(&c->batch);
    ls_kv kv = {.heads = LS_CEIL_DIV(heads.group_offset + heads.query_heads, heads.group),
                .key_width = heads.key_width,
                .value_width = heads.value_width};
    kv_history past = random_history(&batch, kv, ORDINARY);
    ls_limits limits = batch_limits(&batch, heads.query_heads, kv);
    limits.rows = LS_MAX(limits.rows, past.batch.row_count);
    set_up_workspace(limits);
    attention_result result = {
        .op = {.query_heads = heads.query_heads,
               .group = heads.group,
               .group_offset = heads.group_offset,
               .kv = poisoned_cache(kv, batch.pages),
               .window = c->batch.window,
               /* A product of a query's and a key's elements has a standard deviation of 1/3. */
               .scale = (float)(3 * heads.score_deviation / sqrt(kv.key_width)),
               .cap = index % 4 == 3 ? 2 : 0},
        .past = &past,
        .queries = random_queries(&batch, heads.query_heads, kv.key_width),
    };
    if (index % 3 == 1)
        add_random_sinks(&result);
    ls_attention op = result.op;
    store_rows_in_cache(&past, history_batch(&batch, false), op.kv);
    ls_rope_store store = rope_store_inputs(&result, &batch);
    store.kv = op.kv;
    store.queries = op.queries = uploaded_vectors(&result.queries);
    ls_batch on_device = uploaded_batch(&batch);
    for (int round = 0; round < 3; round++) {
        result.output = poisoned_vectors(batch.row_count, op.query_heads, kv.value_width, false);
        op.output = uploaded_vectors(&result.output);
        if (round == 2)
            RUN(attention, &on_device, &op);
        else if (!RUN(rope_attention, &on_device, &store, &op))
            break;
        result.output = downloaded_vectors(result.output, op.output);
        check_attention_result(&result, &batch);
    }
    end_case();
}

/* The fused operation is optional, so nothing runs on a back end that lacks it. */
void rope_attention_fused(void) {
    static const attention_case cases[] = {
        {{1, 1, 0, 16, 16, FLAT_SCORES}, {.contexts = {1}}},
        {{8, 4, 0, 64, 64, SHARP_SCORES}, {.contexts = {129}}},
        {{8, 8, 0, 128, 128, FLAT_SCORES}, {.contexts = {192}}},
        {{7, 7, 0, 128, 128, SHARP_SCORES}, {.contexts = {193}}},
        {{4, 4, 0, 64, 64, HUGE_SCORES}, {.contexts = {2501}}},
        {{8, 8, 0, 128, 128, FLAT_SCORES}, {.contexts = {4500}}},
        {{11, 8, 6, 80, 96, 1}, {.contexts = {700}}},
        {{3, 3, 0, 96, 32, 1}, {.contexts = {900}}},
        {{2, 2, 0, 16, 64, FLAT_SCORES}, {.contexts = {LS_PADDING}}},
        {{2, 2, 0, 32, 32, FLAT_SCORES}, {.contexts = {100003}, .window = 1}},
        {{3, 2, 1, 128, 128, FLAT_SCORES}, {.contexts = {100003}, .window = 410}},
        {{45, 1, 0, 16, 80, 1}, {.contexts = {600}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {17, 40}}},
    };
    for (int i = 0; device->kernels->rope_attention && i < LS_COUNT(cases); i++)
        check_rope_attention(i, &cases[i]);
}

enum { HUGE_CACHE_USED_PAGES = 16 };

/* Checks attention and `copy_pages` in the last pages of a huge cache, whose offsets need more than
 * 32 bits. */
static void check_last_pages(ls_kv kv) {
    ls_page_pool pool = page_pool_of(kv);
    size_t bytes = HUGE_CACHE_USED_PAGES * pool.block_bytes;
    char *last_pages = (char *)kv.data + kv_cache_bytes(kv) - bytes;
    RUN(zero, last_pages, bytes);
    batch_shape shape = {
        .contexts = {40}, .chunks = {{10, 20}}, .first_page = pool.pages - HUGE_CACHE_USED_PAGES};
    check_on_all_cp_ranks((head_shape){2 * kv.heads, 2, 0, kv.key_width, kv.value_width, 1}, &shape,
                          kv, plain_bf16, true);
    /* If `rope_store` and `attention` truncated their offsets alike, the check above would still
     * pass. */
    expect(memcmp(downloaded(last_pages, bytes, 1), host_array(bytes, 1), bytes) != 0,
           "nothing was stored in the cache's last pages");

    char *last_block = last_pages + bytes - pool.block_bytes;
    const uint32_t *words = random_words(pool.block_bytes / sizeof *words);
    ls_page_move move = {pool.pages - 2, pool.pages - 1};
    copy_to_device(last_block - pool.block_bytes, words, pool.block_bytes, 1);
    RUN(copy_pages, pool, uploaded(&move, 1, sizeof move), 1);
    expect(memcmp(downloaded(last_block, pool.block_bytes, 1), words, pool.block_bytes) == 0,
           "nothing was copied to the cache's last page");
}

/* Checks attention in a KV cache of 8 GiB. On the CPU (which has no `stream`) the cache is only
 * mapped, and most of it is never touched. A GPU has to have the memory free. */
void attention_with_offsets_past_32_bits(void) {
    ls_kv kv = {.heads = 2, .key_width = 128, .value_width = 128};
    kv.page_stride_bytes = ls_head_page_bytes(kv);
    kv.head_stride_bytes =
        (sizeof(ls_bf16) << 32) / kv.heads + HUGE_CACHE_USED_PAGES * kv.page_stride_bytes;
    size_t bytes = kv_cache_bytes(kv);
    if (skip_huge_cases ||
        (device->stream && device->kernels->available_bytes(device) < 2 * bytes)) {
        skip_case("attention in a KV cache of 8 GiB");
        return;
    }
    begin_case("attention in a KV cache of %zu bytes", bytes);
    ls_error error = {"the cache's memory cannot be mapped"};
    kv.data = device->stream ? RUN(allocate, bytes, &error)
                             : mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (expect(kv.data && kv.data != MAP_FAILED, "%s", error.message)) {
        check_last_pages(kv);
        if (device->stream)
            RUN(release, kv.data, bytes);
        else
            munmap(kv.data, bytes);
    }
    end_case();
}
