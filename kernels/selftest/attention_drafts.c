/* Checks of `rope_store` and `attention` on decode spans that have draft tokens, as in speculative
 * decoding. The cases are written as in attention.c. A span's `contexts` entry counts its first
 * row, and its `drafts` follow that. */
#include "kernels/selftest/attention_case.h"
#include "kernels/selftest/checks.h"

typedef struct {
    head_shape heads;
    attention_variant variant;
    batch_shape batch;
} drafts_case;

static void check_cases(const char *table, const drafts_case *cases, int count) {
    for (int i = 0; i < count; i++)
        check_attention(table, i, cases[i].heads, cases[i].variant, &cases[i].batch);
}

void attention_verifies_drafts(void) {
    static const drafts_case cases[] = {
        /* Spans that cross the edges of pages and of a GPU's stages, and one that has no past. */
        {{4, 4, 0, 64, 64, SHARP_SCORES}, {0}, {.contexts = {15, 62, 1, 9}, .drafts = {3, 3, 2}}},
        /* A long context is split, and its last split has only keys that some rows do not see. */
        {{2, 2, 0, 16, 16, FLAT_SCORES}, {0}, {.contexts = {1020}, .drafts = {15}}},
        {{5, 5, 0, 32, 32, HUGE_SCORES}, {0}, {.contexts = {3, 510}, .drafts = {1, 7}}},
        /* The launch is for more rows than the spans have. */
        {{3, 2, 1, 16, 32, 1},
         {0},
         {.contexts = {300, 20, LS_PADDING}, .drafts = {0, 2}, .draft_rows = 9, .most_drafts = 7}},
        /* More queries than a block takes, with partial GQA groups, and beside prefill chunks. */
        {{19, 17, 9, 16, 16, 1},
         {0},
         {.contexts = {130, 7}, .drafts = {9, 4}, .chunks = {{28, 9}, {0, 1}}}},
        {{71, 71, 0, 16, 16, 1}, {0}, {.contexts = {64}, .drafts = {2}}},
        /* In an 8-bit cache, a draft may be the zero point of the page that it starts. */
        {{6, 6, 0, 128, 128, 1},
         {.type = LS_KV_FP8, .pattern = DRIFTING_CHANNEL},
         {.contexts = {14, 127}, .drafts = {5, 2}}},
        {{2, 1, 0, 256, 256, SHARP_SCORES},
         {.type = LS_KV_INT8, .cap = 3},
         {.contexts = {32, 17}, .drafts = {1, 3}}},
        /* Windows that are shorter than a span, and whose start moves to another page within it. */
        {{2, 2, 0, 16, 16, 1}, {0}, {.contexts = {2, 100003}, .drafts = {6, 15}, .window = 2}},
        {{2, 1, 0, 32, 32, FLAT_SCORES},
         {.cap = 2},
         {.contexts = {198, 460}, .drafts = {4, 9}, .window = 200}},
        {{2, 2, 0, 512, 512, 1}, {0}, {.contexts = {46, 5}, .drafts = {8, 1}, .window = 33}},
        /* With context parallelism, a rank may have keys for only some of a span's rows. */
        {{3, 3, 0, 16, 16, 1},
         {0},
         {.contexts = {14, 31, 290, LS_PADDING}, .drafts = {4, 1, 15}, .cp_size = 3}},
        {{2, 2, 0, 32, 16, 1},
         {.type = LS_KV_INT8},
         {.contexts = {29, 45}, .drafts = {12, 7}, .window = 5, .cp_size = 2, .page_offset = 1}},
    };
    check_cases("drafts", cases, LS_COUNT(cases));
}

/* DeepSeek's widths have a kernel of their own on Hopper, for 64 queries at a time. */
void attention_verifies_drafts_with_mla_cache(void) {
    static const drafts_case cases[] = {
        {{5, 5, 0, 48, 32, SHARP_SCORES},
         {.latent = true},
         {.contexts = {383, 2, LS_PADDING}, .drafts = {7, 3}, .chunks = {{12, 7}}}},
        {{40, 40, 0, 48, 32, 1},
         {.type = LS_KV_INT8, .latent = true},
         {.contexts = {15, 70}, .drafts = {2, 1}, .cp_size = 2}},
        /* Several rows in a block, of which the first see no key of the last step. */
        {{6, 6, 0, 576, 512, SHARP_SCORES},
         {.latent = true},
         {.contexts = {62, 1, LS_PADDING}, .drafts = {3, 1}}},
        /* A span that takes two blocks, and a span that is cut. */
        {{22, 22, 0, 576, 512, 1},
         {.type = LS_KV_FP8, .latent = true},
         {.contexts = {15, 3}, .drafts = {2}, .window = 9, .cp_size = 2}},
        {{2, 2, 0, 576, 512, FLAT_SCORES},
         {.latent = true, .cap = 3},
         {.contexts = {703}, .drafts = {2}, .most_drafts = 15, .draft_rows = 15}},
    };
    check_cases("latent drafts", cases, LS_COUNT(cases));
}

void attention_verifies_drafts_after_shared_prefixes(void) {
    static const drafts_case cases[] = {
        {{4, 4, 0, 32, 32, FLAT_SCORES},
         {0},
         {.contexts = {9, 321, 330, 321, LS_PADDING},
          .drafts = {1, 3, 0, 2},
          .prefix_groups = {{3, 1, 320}}}},
        /* The group has more queries than a block takes, and so has one of its spans. */
        {{13, 12, 0, 16, 16, SHARP_SCORES},
         {.type = LS_KV_FP8},
         {.contexts = {65, 70, 80, 66, 33, 40},
          .drafts = {1, 11, 2, 2, 0, 1},
          .prefix_groups = {{4, 0, 64}, {2, 4, 32}}}},
        {{3, 3, 0, 48, 32, 1},
         {.latent = true},
         {.contexts = {81, 95, 140},
          .drafts = {2, 3},
          .prefix_groups = {{3, 0, 80}},
          .cp_size = 2}},
        {{9, 9, 0, 576, 512, 1},
         {.latent = true},
         {.contexts = {17, 20}, .drafts = {1, 1}, .prefix_groups = {{2, 0, 16}}}},
    };
    check_cases("prefix group's drafts", cases, LS_COUNT(cases));
}

/* A wrong draft may make a key or value that is not finite. The rows before it must stay right. */
void attention_confines_non_finite_drafts(void) {
    static const drafts_case cases[] = {
        {{4, 4, 0, 64, 64, 1}, {.bad = {NAN, 17, true}}, {.contexts = {15, 17}, .drafts = {5, 1}}},
        {{2, 2, 0, 16, 16, 1},
         {.type = LS_KV_FP8, .bad = {INFINITY, 16, false}},
         {.contexts = {15}, .drafts = {7}, .window = 3}},
        {{2, 1, 0, 32, 32, 1},
         {.type = LS_KV_INT8, .bad = {NAN, 66, true}},
         {.contexts = {65, 66}, .drafts = {3, 3}, .prefix_groups = {{2, 0, 64}}}},
        {{3, 3, 0, 48, 32, 1},
         {.type = LS_KV_INT8, .latent = true, .bad = {NAN, 16, true}},
         {.contexts = {14}, .drafts = {4}}},
        {{6, 6, 0, 576, 512, 1},
         {.latent = true, .bad = {-INFINITY, 3, true}},
         {.contexts = {2}, .drafts = {3}}},
    };
    check_cases("non-finite drafts", cases, LS_COUNT(cases));
}

enum { SPANS = 3, DRAFT_ROWS = 7, ROWS = SPANS + DRAFT_ROWS, TABLE_WIDTH = 32, PAGES = 48 };
enum { QUERY_HEADS = 5, WIDTH = 32, QKV_WIDTH = 2 * WIDTH };

/* The operations that a graph holds. */
typedef struct {
    ls_batch batch;
    ls_rope_store store;
    ls_attention attention;
} verification;

static void run_verification(const verification *step) {
    RUN(rope_store, &step->batch, &step->store);
    RUN(attention, &step->batch, &step->attention);
}

/* Builds a batch with the sizes that the graph was recorded for. */
static host_batch padded_batch(batch_shape shape) {
    shape.draft_rows = shape.most_drafts = DRAFT_ROWS;
    shape.table_width = TABLE_WIDTH;
    return make_batch(&shape);
}

/* Writes other tokens, one of them NaN, from each span's position to well past its end, as rejected
 * drafts would have. Gives `batch` the page table that holds them. */
static void store_rejected_drafts(host_batch *batch, batch_shape shape, ls_kv kv) {
    for (int i = 0; i < SPANS && shape.contexts[i] != LS_PADDING; i++)
        shape.drafts[i] = LS_MAX_DECODE_ROWS - 1;
    shape.table_width = TABLE_WIDTH;
    host_batch rejected = make_batch(&shape);
    for (int i = 0; i < SPANS && shape.contexts[i] != LS_PADDING; i++)
        memcpy(page_table_entry(batch, batch->spans[i].slot, 0),
               page_table_entry(&rejected, rejected.spans[i].slot, 0),
               TABLE_WIDTH * sizeof(int32_t));
    kv_history wrong = random_history(&rejected, kv, DRIFTING_CHANNEL);
    plant_bad_token(&wrong, (bad_token){NAN, shape.contexts[0] + shape.drafts[0] / 2, true});
    fill_cache(&wrong, &rejected, kv);
}

static void check_replay(verification *step, ls_graph *graph, const batch_shape *shape,
                         host_vectors output) {
    ls_kv kv = step->store.kv;
    host_batch batch = padded_batch(*shape);
    store_rejected_drafts(&batch, *shape, kv);
    kv_history past = random_history(&batch, kv, ORDINARY);
    store_rows_in_cache(&past, history_batch(&batch, false), kv);
    attention_result result = {.op = step->attention,
                               .past = &past,
                               .queries = random_queries(&batch, QUERY_HEADS, WIDTH)};
    copy_to_device((void *)step->store.qkv, history_rows(&past, &batch), ROWS * QKV_WIDTH,
                   sizeof(float));
    for (int row = 0; row < ROWS; row++)
        for (int head = 0; head < QUERY_HEADS; head++)
            copy_to_device(ls_vector_at(step->attention.queries, row, head),
                           ls_vector_at(result.queries.host, row, head), WIDTH, sizeof(ls_bf16));
    copy_to_device((void *)step->batch.rows, batch.rows, ROWS, sizeof(ls_row));
    copy_to_device((void *)step->batch.spans, batch.spans, SPANS, sizeof(ls_row_span));
    copy_to_device((void *)step->batch.page_table, batch.page_table, batch.slots * TABLE_WIDTH,
                   sizeof(int32_t));
    if (graph)
        RUN(replay, graph);
    else
        run_verification(step);
    result.output = downloaded_vectors(output, step->attention.output);
    check_attention_result(&result, &batch);
}

/* Records one step, and replays it for spans of other lengths, over what rejected drafts left. */
void attention_graph_replays_after_rejected_drafts(void) {
    static const batch_shape shapes[] = {
        {.contexts = {5, LS_PADDING, LS_PADDING}},
        {.contexts = {12, 260, 33}, .drafts = {0, 7}},
        {.contexts = {47, 33, LS_PADDING}, .drafts = {3, 2}, .prefix_groups = {{2, 0, 32}}},
    };
    for (ls_kv_type type = 0; type <= LS_KV_INT8; type++) {
        begin_case("drafts in a graph, with a %s cache", kv_type_names[type]);
        host_batch batch = padded_batch(shapes[0]);
        ls_kv kv = poisoned_cache(
            (ls_kv){.heads = 1, .key_width = WIDTH, .value_width = WIDTH, .type = type}, PAGES);
        ls_limits limits = batch_limits(&batch, QUERY_HEADS, kv);
        limits.rows = PAGES * LS_PAGE_TOKENS;
        set_up_workspace(limits);
        host_vectors queries = poisoned_vectors(ROWS, QUERY_HEADS, WIDTH, false);
        host_vectors output = poisoned_vectors(ROWS, QUERY_HEADS, WIDTH, false);
        verification step = {
            .batch = uploaded_batch(&batch),
            .store = {.qkv = poisoned_device_array(ROWS * QKV_WIDTH, sizeof(float)),
                      .qkv_stride = QKV_WIDTH,
                      .kv = kv},
            .attention = {.queries = uploaded_vectors(&queries),
                          .query_heads = QUERY_HEADS,
                          .group = QUERY_HEADS,
                          .kv = kv,
                          .scale = 0.5F,
                          .output = uploaded_vectors(&output)}};
        ls_graph *graph = NULL;
        if (begin_recording()) {
            run_verification(&step);
            graph = end_recording();
        }
        for (int i = 0; i < LS_COUNT(shapes); i++)
            check_replay(&step, graph, &shapes[i], output);
        if (graph)
            RUN(destroy_graph, graph);
        end_case();
    }
}
