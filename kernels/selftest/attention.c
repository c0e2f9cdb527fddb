/* Checks of `attention`, and of the fused `rope_attention`, against attention_reference.c. */
#include <sys/mman.h>

#include "kernels/selftest/attention_reference.h"
#include "kernels/selftest/checks.h"
#include "kernels/selftest/merge.h"
#include "kernels/selftest/probe.h"

/* Standard deviations of the attention scores. Flat scores make every key matter. Sharp ones move
 * the online softmax's maximum, and the largest overflow an exponential that does not subtract
 * it. */
#define FLAT 0.2
#define SHARP 4.0
#define OVERFLOWING 60.0

enum { MAX_CP_SIZE = 5 };

typedef struct {
    int query_heads, group, group_offset, key_width, value_width;
    double spread; /* the scores' standard deviation */
} head_shape;

typedef struct {
    ls_kv_type type;
    token_kind tokens;
    bool latent;
    float cap;
} variant;

static const variant plain = {.type = LS_KV_BF16, .tokens = ORDINARY};

/* Fills the cache of the batch's CP rank, runs attention on it, checks the output and returns it.
 * If the operation has no cache yet, a poisoned one just large enough for the batch is
 * allocated. */
static host_vectors attend_on_cp_rank(attention_result result, const host_batch *batch) {
    ls_attention op = result.op;
    if (!op.kv.data)
        op.kv = poisoned_cache(op.kv, batch->pages);
    fill_cache(result.past, batch, op.kv);
    if (batch->stripe.cp_size > 1) {
        host_batch stored = history_of(batch, true);
        check_other_pages(&stored, op.kv);
    }
    result.output =
        make_vectors(batch->row_count, op.query_heads, op.kv.value_width, op.with_log_sum_exp);
    op.queries = uploaded_vectors(&result.queries);
    op.output = uploaded_vectors(&result.output);
    ls_batch on_device = uploaded_batch(batch);
    RUN(attention, &on_device, &op);
    result.output = downloaded_vectors(result.output, op.output);
    check_attention_result(&result, batch);
    return result.output;
}

/* Checks attention on each CP rank in turn, and then the merge of their outputs. */
static void attend(head_shape heads, const batch_shape *shape, ls_kv kv, variant kind,
                   bool with_log_sum_exp) {
    host_batch batch = make_batch(shape);
    history past = random_history(&batch, kv, kind.tokens);
    ls_limits limits = batch_limits(&batch, heads.query_heads, kv);
    limits.rows = LS_MAX(limits.rows, past.batch.row_count);
    use_limits(limits);
    int cp_size = batch.stripe.cp_size;
    attention_result result = {
        .op = {.query_heads = heads.query_heads,
               .group = heads.group,
               .group_offset = heads.group_offset,
               .kv = kv,
               .window = shape->window,
               /* A product of a query's and a key's elements has a standard deviation of 1/3. */
               .scale = (float)(3 * heads.spread / sqrt(kv.key_width)),
               .cap = kind.cap,
               .with_log_sum_exp = with_log_sum_exp || cp_size > 1},
        .past = &past,
        .queries = random_queries(&batch, heads.query_heads, kv.key_width),
    };
    host_vectors parts[MAX_CP_SIZE] = {0};
    for (int cp_rank = 0; cp_rank < cp_size; cp_rank++) {
        batch = batch_on_cp_rank(batch, shape, cp_rank);
        parts[cp_rank] = attend_on_cp_rank(result, &batch);
    }
    if (cp_size > 1) {
        result.output = run_merge(parts, cp_size, false, false);
        result.merges = 1;
        check_attention_result(&result, &batch);
    }
}

/* Runs case number `index` of the table named `table`. Without context parallelism, every third
 * case asks for no log-sum-exp. */
static void check_attention(const char *table, int index, head_shape heads, variant kind,
                            const batch_shape *shape) {
    begin_case("attention, %s case %d: %d query heads at offset %d in groups of %d, key width %d, "
               "value width %d, %s, %s tokens, window %d, spread %g, %d CP ranks, page offset %d",
               table, index, heads.query_heads, heads.group_offset, heads.group, heads.key_width,
               heads.value_width, kv_type_names[kind.type], token_kind_names[kind.tokens],
               shape->window, heads.spread, LS_MAX(shape->cp_size, 1), shape->page_offset);
    ls_kv kv = {.heads = LS_CEIL_DIV(heads.group_offset + heads.query_heads, heads.group),
                .key_width = heads.key_width,
                .value_width = heads.value_width,
                .type = kind.type,
                .latent = kind.latent};
    attend(heads, shape, kv, kind, index % 3 != 2);
    end_case();
}

void attention_at_every_width(void) {
    static const int widths[][2] = {
        {16, 16},   {32, 32},   {48, 48}, {64, 64}, {80, 80},   {96, 96},  {112, 112}, {128, 128},
        {144, 144}, {256, 256}, {16, 64}, {80, 32}, {192, 128}, {32, 256}, {256, 16},  {512, 512},
    };
    static const batch_shape batch = {.contexts = {70, 3}, .chunks = {{21, 18}}};
    for (ls_kv_type type = 0; type <= LS_KV_INT8; type++)
        for (int i = 0; i < LS_COUNT(widths); i++)
            check_attention(
                "width", i, (head_shape){3, 2, 0, widths[i][0], widths[i][1], i % 2 ? SHARP : FLAT},
                (variant){.type = type, .tokens = type ? (i / 2 + type) % TOKEN_KINDS : ORDINARY},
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
                        plain, &batch);
    }
}

typedef struct {
    head_shape heads;
    batch_shape batch;
} attention_case;

void attention_at_every_length(void) {
    static const attention_case cases[] = {
        {{2, 2, 0, 32, 32, FLAT}, {.contexts = {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65}}},
        {{3, 3, 0, 16, 16, SHARP}, {.contexts = {127, 128, 129, 255, 256, 257, 511, 513}}},
        {{4, 4, 0, 64, 64, FLAT}, {.contexts = {2, 2501, LS_PADDING, 19, 1}}},
        {{3, 2, 0, 16, 16, FLAT}, {.contexts = {4099}}},
        {{8, 8, 0, 128, 128, SHARP}, {.contexts = {1025}}},
        {{2, 1, 0, 32, 16, OVERFLOWING}, {.contexts = {700, 5}, .chunks = {{90, 40}}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {LS_PADDING, LS_PADDING}}},
        {{1, 1, 0, 16, 16, FLAT}, {.chunks = {{0, 1}, {0, 2}, {0, 7}, {0, 15}, {0, 16}, {0, 17}}}},
        {{2, 1, 0, 16, 32, SHARP}, {.chunks = {{0, 31}, {1, 32}, {15, 33}, {16, 8}, {255, 2}}}},
        {{3, 3, 0, 32, 32, FLAT}, {.chunks = {{0, 63}, {17, 64}, {64, 65}}}},
        {{1, 1, 0, 64, 64, SHARP}, {.chunks = {{0, 259}}}},
        {{4, 4, 0, 128, 128, 1}, {.contexts = {130}, .chunks = {{3, 67}}}},
        {{2, 2, 0, 16, 16, FLAT}, {.contexts = {300, 7}, .chunks = {{2040, 19}, {5, 131}}}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("length", i, cases[i].heads, plain, &cases[i].batch);

    batch_shape large_batch = {0};
    for (int i = 0; i < MAX_DECODES; i++)
        large_batch.contexts[i] = i % 9 == 4 ? LS_PADDING : 1 + i * i % 97;
    check_attention("large batch", 0, (head_shape){5, 2, 0, 16, 16, 1}, plain, &large_batch);
}

/* The 8-bit paths that attention_at_every_width does not reach: long contexts, larger batches,
 * large GQA groups and sliding windows. */
void attention_with_quantised_cache(void) {
    static const attention_case cases[] = {
        {{4, 4, 0, 64, 64, 1}, {.contexts = {2, 1100, LS_PADDING, 16, 17}}},
        {{19, 17, 9, 32, 32, 1}, {.contexts = {83}, .chunks = {{28, 9}, {0, 1}}}},
        {{2, 2, 0, 16, 16, SHARP}, {.chunks = {{0, 131}, {500, 19}, {15, 2}}}},
        {{8, 8, 0, 128, 128, FLAT}, {.contexts = {257}, .chunks = {{3, 14}}}},
        {{3, 2, 1, 16, 32, 1}, {.contexts = {41, 100003}, .chunks = {{115, 30}}, .window = 40}},
        {{32, 32, 0, 128, 128, SHARP}, {.contexts = {203, 3}}},
        {{43, 40, 3, 80, 96, 1}, {.contexts = {70}}},
    };
    for (ls_kv_type type = LS_KV_FP8; type <= LS_KV_INT8; type++)
        for (int i = 0; i < LS_COUNT(cases); i++)
            check_attention(
                "8-bit", i, cases[i].heads,
                (variant){.type = type, .tokens = (i + type) % 2 ? CONSTANT_CHANNEL : ORDINARY},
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
        check_attention("window", i, (head_shape){3, 2, 1, width, width, i % 2 ? SHARP : FLAT},
                        plain, &batch);
    }
    static const batch_shape wide = {.contexts = {5000, 9}, .chunks = {{1490, 20}}, .window = 1500};
    check_attention("wide window", 0, (head_shape){2, 2, 0, 32, 32, FLAT}, plain, &wide);
}

/* Short sequences and narrow windows leave some CP ranks with no key to see. Every rank is run, so
 * each span is tested at every distance between a rank and the rank of the span's first page. */
void attention_with_context_parallelism(void) {
    static const int cp_sizes[] = {2, 3, MAX_CP_SIZE};
    static const attention_case cases[] = {
        {{3, 2, 1, 16, 16, FLAT}, {.contexts = {1, 16, 17, LS_PADDING, 48, 49, 81, 700}}},
        {{2, 2, 0, 32, 16, SHARP}, {.chunks = {{0, 1}, {0, 100}, {15, 2}, {32, 16}, {203, 37}}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {9, 33, 100003}, .chunks = {{70, 45}}, .window = 2}},
        {{1, 1, 0, 16, 32, FLAT},
         {.contexts = {40, 56, 70009}, .chunks = {{0, 70}, {155, 66}}, .window = 40}},
        {{8, 8, 0, 64, 64, 1}, {.contexts = {150}, .chunks = {{27, 6}}}},
    };
    for (int size_index = 0; size_index < LS_COUNT(cp_sizes); size_index++)
        for (int i = 0; i < LS_COUNT(cases); i++) {
            batch_shape shape = cases[i].batch;
            shape.cp_size = cp_sizes[size_index];
            shape.page_offset = i % shape.cp_size;
            check_attention("context-parallel", i, cases[i].heads,
                            (variant){.type = (i + size_index) % KV_TYPES}, &shape);
        }
}

/* The soft caps are far below the scores, about as large, and far above them. A capped score is
 * never -infinity, so a kernel has to mask after it caps. */
void attention_with_soft_cap(void) {
    static const float caps[] = {2, 5, 50, 1.5F};
    static const attention_case cases[] = {
        {{4, 2, 0, 32, 32, OVERFLOWING}, {.contexts = {300, 5}, .chunks = {{20, 35}}}},
        {{2, 2, 0, 256, 256, SHARP}, {.contexts = {70}, .chunks = {{37, 5}}, .window = 24}},
        {{3, 3, 0, 16, 16, SHARP}, {.contexts = {33, LS_PADDING}, .chunks = {{0, 67}}}},
        {{2, 1, 0, 64, 64, 1}, {.contexts = {9, 50}, .chunks = {{10, 12}}, .cp_size = 2}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("cap", i, cases[i].heads, (variant){.type = i % KV_TYPES, .cap = caps[i]},
                        &cases[i].batch);
}

/* The first four cases run with every cache type, and the others with one type each. */
void attention_with_mla_cache(void) {
    static const attention_case cases[] = {
        {{16, 16, 0, 576, 512, 1}, {.contexts = {35}, .chunks = {{15, 2}}}},
        {{5, 5, 0, 288, 256, SHARP}, {.contexts = {1, 70}, .chunks = {{12, 7}}}},
        {{20, 20, 0, 48, 32, FLAT}, {.contexts = {16, LS_PADDING, 131}, .chunks = {{28, 9}}}},
        {{1, 1, 0, 144, 128, 1}, {.contexts = {17, 64}, .chunks = {{0, 35}}, .cp_size = 2}},
        {{128, 128, 0, 576, 512, SHARP}, {.contexts = {18}}},
        {{64, 64, 0, 144, 128, 1}, {.contexts = {33}, .chunks = {{0, 3}}}},
        {{128, 128, 0, 48, 32, 1}, {.contexts = {65, 2}, .chunks = {{30, 3}}}},
        {{2, 2, 0, 576, 512, FLAT}, {.contexts = {530}}},
        {{20, 20, 0, 288, 256, 1}, {.contexts = {50, 3}, .cp_size = 3, .page_offset = 2}},
        {{5, 5, 0, 48, 32, OVERFLOWING}, {.contexts = {1100, 32}, .chunks = {{60, 67}}}},
        {{3, 16, 9, 48, 32, FLAT}, {.contexts = {200}, .chunks = {{5, 40}}, .cp_size = 3}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        for (ls_kv_type type = 0; type <= LS_KV_INT8; type++)
            if (i < 4 || type == (ls_kv_type)((i + 2) % KV_TYPES))
                check_attention("latent", i, cases[i].heads,
                                (variant){.type = type,
                                          .tokens = type ? (i + type) % TOKEN_KINDS : ORDINARY,
                                          .latent = true},
                                &cases[i].batch);
}

/* Cascade attention. Beyond the shared prefix, a span has only its new key, a few keys, or many.
 * Prefix groups are written {size, first span, shared tokens}. */
void attention_with_shared_prefixes(void) {
    static const struct {
        head_shape heads;
        variant kind;
        batch_shape batch;
    } cases[] = {
        {{3, 3, 0, 64, 64, FLAT}, {0}, {.contexts = {65, 65}, .prefix_groups = {{2, 0, 64}}}},
        {{2, 1, 0, 16, 16, SHARP}, {0}, {.contexts = {17, 600, 33}, .prefix_groups = {{3, 0, 16}}}},
        {{4, 4, 0, 32, 32, FLAT},
         {0},
         {.contexts = {1105, 1130, 1106}, .prefix_groups = {{3, 0, 1104}}}},
        {{5, 3, 2, 16, 32, OVERFLOWING},
         {0},
         {.contexts = {40, 81, 90, LS_PADDING, 33, 49, 300, 270, 257, 7, LS_PADDING},
          .chunks = {{28, 9}, {0, 1}},
          .prefix_groups = {{2, 1, 80}, {3, 4, 32}, {2, 7, 256}}}},
        {{8, 8, 0, 128, 128, SHARP},
         {.type = LS_KV_FP8, .tokens = CONSTANT_CHANNEL},
         {.contexts = {97, 112, 113}, .prefix_groups = {{3, 0, 96}}}},
        {{20, 17, 9, 32, 16, 1},
         {.type = LS_KV_INT8, .cap = 2},
         {.contexts = {5, 70, 65, 99, 81}, .prefix_groups = {{4, 1, 64}}}},
        {{20, 20, 0, 128, 128, 1},
         {.type = LS_KV_INT8},
         {.contexts = {81, 90, 83, 97, 82}, .prefix_groups = {{5, 0, 80}}}},
        {{6, 6, 0, 256, 256, FLAT}, {0}, {.contexts = {65, 70, 66}, .prefix_groups = {{3, 0, 64}}}},
        {{131, 131, 0, 16, 16, 1}, {0}, {.contexts = {35, 33}, .prefix_groups = {{2, 0, 32}}}},
        {{5, 5, 0, 576, 512, 1},
         {.latent = true},
         {.contexts = {33, 50}, .prefix_groups = {{2, 0, 32}}}},
        {{4, 4, 0, 48, 32, FLAT},
         {.latent = true},
         {.contexts = {7, 321, 330, 400, 322, 323, 337}, .prefix_groups = {{6, 1, 320}}}},
        {{20, 20, 0, 48, 32, SHARP},
         {.type = LS_KV_FP8, .latent = true},
         {.contexts = {81, 85, 140, 96, 97}, .prefix_groups = {{5, 0, 80}}, .cp_size = 2}},
        /* Some CP ranks have none of the shared keys, and some have only shared keys. */
        {{3, 2, 1, 16, 16, FLAT},
         {0},
         {.contexts = {9, 17, 70, 290, 273, 330, 33, 40},
          .chunks = {{15, 2}},
          .prefix_groups = {{2, 1, 16}, {3, 3, 272}, {2, 6, 32}},
          .cp_size = 3,
          .page_offset = 1}},
        {{2, 2, 0, 16, 16, FLAT},
         {0},
         {.contexts = {65, 70, 200, 33, 36},
          .prefix_groups = {{3, 0, 64}, {2, 3, 32}},
          .window = 40}},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_attention("prefix group", i, cases[i].heads, cases[i].kind, &cases[i].batch);

    /* Spans in the prefix group, GQA group size. */
    static const int large_groups[][2] = {{8, 4}, {17, 1}, {32, 3}, {33, 2}, {MAX_DECODES - 1, 2}};
    for (int i = 0; i < LS_COUNT(large_groups); i++) {
        int size = large_groups[i][0], group = large_groups[i][1], tokens = i == 2 ? 272 : 48;
        batch_shape large_batch = {.contexts = {20}, .prefix_groups = {{size, 1, tokens}}};
        for (int span = 0; span < size; span++)
            large_batch.contexts[1 + span] = tokens + 1 + span * span % 37;
        check_attention("large prefix group", i, (head_shape){group + 1, group, 0, 16, 16, 1},
                        plain, &large_batch);
    }
}

/* Returns a `rope_store` whose results are exactly the batch's queries, keys and values. It rotates
 * each pair by a quarter turn and smooths by a factor of 2, so its input is the inverse of that. */
static ls_rope_store rope_store_inputs(const attention_result *result, const host_batch *batch) {
    const history *past = result->past;
    int heads = result->op.query_heads, width = past->kv.key_width, pairs = width / 2;
    int rotated = (heads + past->kv.heads) * width, stride = heads * width + past->stride;
    float *qkv = host_poison((size_t)batch->row_count * stride, sizeof *qkv);
    float *rotations = host_array((size_t)batch->row_count * width, sizeof *rotations);
    float *smoothing = host_array(rotated, sizeof *smoothing);
    for (int row = 0; row < batch->row_count; row++) {
        float *own = qkv + row * stride;
        if (batch->rows[row].slot == LS_PADDING)
            continue;
        for (int i = 0; i < heads * width; i++)
            own[i] = (float)element_of(&result->queries, row, i / width, i % width);
        memcpy(own + heads * width,
               past->qkv + key_index(past, history_row(past, batch->rows[row]), 0),
               past->stride * sizeof *own);
        for (float *head = own; head < own + rotated; head += width)
            for (int i = 0; i < pairs; i++) {
                float first = head[i];
                head[i] = head[pairs + i] / 2;
                head[pairs + i] = -first / 2;
                rotations[row * width + 2 * i + 1] = 1;
            }
    }
    for (int i = 0; i < rotated; i++)
        smoothing[i] = 2;
    return (ls_rope_store){
        .qkv = uploaded(qkv, (size_t)batch->row_count * stride, sizeof *qkv),
        .qkv_stride = stride,
        .query_heads = heads,
        .rotations = uploaded(rotations, (size_t)batch->row_count * width, sizeof *rotations),
        .pairs = pairs,
        .smoothing = uploaded(smoothing, rotated, sizeof *smoothing),
    };
}

/* Runs `rope_attention` twice and then plain `attention`. The second run exposes any state that the
 * first left in the workspace, and the third checks what they stored in the cache. A device may
 * decline any case. */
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
    history past = random_history(&batch, kv, ORDINARY);
    ls_limits limits = batch_limits(&batch, heads.query_heads, kv);
    limits.rows = LS_MAX(limits.rows, past.batch.row_count);
    use_limits(limits);
    attention_result result = {
        .op = {.query_heads = heads.query_heads,
               .group = heads.group,
               .group_offset = heads.group_offset,
               .kv = poisoned_cache(kv, batch.pages),
               .window = c->batch.window,
               .scale = (float)(3 * heads.spread / sqrt(kv.key_width)),
               .cap = index % 4 == 3 ? 2 : 0},
        .past = &past,
        .queries = random_queries(&batch, heads.query_heads, kv.key_width),
    };
    ls_attention op = result.op;
    store_rows(&past, history_of(&batch, false), op.kv);
    ls_rope_store store = rope_store_inputs(&result, &batch);
    store.kv = op.kv;
    store.queries = op.queries = uploaded_vectors(&result.queries);
    ls_batch on_device = uploaded_batch(&batch);
    for (int round = 0; round < 3; round++) {
        result.output = make_vectors(batch.row_count, op.query_heads, kv.value_width, false);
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

void rope_attention_fused(void) {
    static const attention_case cases[] = {
        {{1, 1, 0, 16, 16, FLAT}, {.contexts = {1}}},
        {{8, 4, 0, 64, 64, SHARP}, {.contexts = {129}}},
        {{8, 8, 0, 128, 128, FLAT}, {.contexts = {192}}},
        {{7, 7, 0, 128, 128, SHARP}, {.contexts = {193}}},
        {{4, 4, 0, 64, 64, OVERFLOWING}, {.contexts = {2501}}},
        {{8, 8, 0, 128, 128, FLAT}, {.contexts = {4500}}},
        {{11, 8, 6, 80, 96, 1}, {.contexts = {700}}},
        {{3, 3, 0, 96, 32, 1}, {.contexts = {900}}},
        {{2, 2, 0, 16, 64, FLAT}, {.contexts = {LS_PADDING}}},
        {{2, 2, 0, 32, 32, FLAT}, {.contexts = {100003}, .window = 1}},
        {{3, 2, 1, 128, 128, FLAT}, {.contexts = {100003}, .window = 410}},
        {{45, 1, 0, 16, 80, 1}, {.contexts = {600}}},
        {{2, 2, 0, 16, 16, 1}, {.contexts = {17, 40}}},
    };
    for (int i = 0; device->kernels->rope_attention && i < LS_COUNT(cases); i++)
        check_rope_attention(i, &cases[i]);
}

enum { HUGE_CACHE_USED_PAGES = 16 };

/* Checks attention and `copy_pages` in the last pages of a huge cache, whose offsets need more than
 * 32 bits. */
static void attend_in_last_pages(ls_kv kv) {
    ls_page_pool pool = pool_of(kv);
    size_t bytes = HUGE_CACHE_USED_PAGES * pool.block_bytes;
    char *last_pages = (char *)kv.data + pool_bytes(kv) - bytes;
    RUN(zero, last_pages, bytes);
    batch_shape shape = {
        .contexts = {40}, .chunks = {{10, 20}}, .first_page = pool.pages - HUGE_CACHE_USED_PAGES};
    attend((head_shape){2 * kv.heads, 2, 0, kv.key_width, kv.value_width, 1}, &shape, kv, plain,
           true);
    /* If `rope_store` and `attention` truncated their offsets alike, the check above would still
     * pass. */
    expect(memcmp(downloaded(last_pages, bytes, 1), host_array(bytes, 1), bytes) != 0,
           "nothing was stored in the cache's last pages");

    char *last_block = last_pages + bytes - pool.block_bytes;
    const uint32_t *words = random_words(pool.block_bytes / sizeof *words);
    ls_page_move move = {pool.pages - 2, pool.pages - 1};
    overwrite(last_block - pool.block_bytes, words, pool.block_bytes, 1);
    RUN(copy_pages, pool, uploaded(&move, 1, sizeof move), 1);
    expect(memcmp(downloaded(last_block, pool.block_bytes, 1), words, pool.block_bytes) == 0,
           "nothing was copied to the cache's last page");
}

/* On the CPU the 8 GiB cache is only mapped, and most of it is never touched. A GPU has to have the
 * memory free. */
void attention_with_offsets_past_32_bits(void) {
    ls_kv kv = {.heads = 2, .key_width = 128, .value_width = 128};
    kv.page_stride_bytes = ls_block_bytes(kv);
    kv.head_stride_bytes =
        (sizeof(ls_bf16) << 32) / kv.heads + HUGE_CACHE_USED_PAGES * kv.page_stride_bytes;
    size_t bytes = pool_bytes(kv);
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
        attend_in_last_pages(kv);
        if (device->stream)
            RUN(release, kv.data, bytes);
        else
            munmap(kv.data, bytes);
    }
    end_case();
}
