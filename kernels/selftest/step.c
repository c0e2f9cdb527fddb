/* Checks a whole decode step of a one-layer model, with no synchronisation between its operations,
 * and replayed from a graph if the back end has graphs. The reference is the same step with a wait
 * after every operation, which is how the other checks verify each one. A slot is a sequence's
 * index in the page table and other per-sequence state.
 *
 * Poisoned memory is filled with NaN bytes, which mark it as unwritten.
 * LS_PADDING marks a row that only fills the batch. */
#include "kernels/selftest/batch.h"
#include "kernels/selftest/checks.h"
#include "kernels/selftest/matrix.h"
#include "kernels/selftest/norm.h"

enum {
    ROWS = 4,
    SLOTS = ROWS + 2,
    HIDDEN = 96,
    QUERY_HEADS = 4,
    KV_HEADS = 2,
    HEAD_WIDTH = 32,
    QKV_WIDTH = (QUERY_HEADS + 2 * KV_HEADS) * HEAD_WIDTH,
    MLP_WIDTH = 64,
    VOCABULARY = 160,
    PAGES = 80,
    PAGE_TABLE_WIDTH = 64,
};

typedef struct {
    ls_batch batch;
    ls_embed embed;
    ls_rope_table rope_table;
    ls_linear qkv;
    ls_rope_store rope_store;
    ls_attention attention;
    ls_linear after_attention[4]; /* the output projection, gate and up, down, and the LM head */
    ls_sampling sampling;
} decode_step;

/* Returns a random `linear` that reads the normalised residual. */
static ls_linear linear_from_residual(const float *residual, int matrix_rows,
                                      ls_epilogue epilogue) {
    return (ls_linear){
        .weights = uploaded_random_matrix(matrix_rows, HIDDEN),
        .tokens = ROWS,
        .norm = uploaded_norm(random_norm(HIDDEN, HIDDEN), HIDDEN),
        .residual = residual,
        .residual_stride = HIDDEN,
        .epilogue = epilogue,
        /* LS_GATE (SwiGLU) writes one bf16 for every two matrix rows: a byte for each. */
        .output =
            poisoned_device_array(ROWS * matrix_rows, epilogue == LS_GATE ? 1 : sizeof(float)),
    };
}

/* Returns a random `linear` that adds to the residual. */
static ls_linear linear_into_residual(float *residual, const ls_bf16 *input, int columns) {
    return (ls_linear){
        .weights = uploaded_random_matrix(HIDDEN, columns),
        .tokens = ROWS,
        .input = input,
        .epilogue = LS_ADD,
        .output = residual,
    };
}

/* Returns the operands for sampling from `logits` on one rank, with all other arrays poisoned. */
static ls_sampling unsharded_sampling(const float *logits) {
    ls_shard_candidate *candidates = poisoned_device_array(ROWS, sizeof *candidates);
    return (ls_sampling){
        .sample_count = ROWS,
        .samples = poisoned_device_array(ROWS, sizeof(ls_sampling_params)),
        .logits = logits,
        .stride = VOCABULARY,
        .count = VOCABULARY,
        .penalty_state = poisoned_device_array(SLOTS * VOCABULARY, sizeof(ls_token_penalty)),
        .max_scores = poisoned_device_array(ROWS, sizeof(float)),
        .searches = poisoned_device_array(ROWS, sizeof(ls_threshold_search)),
        .histograms = poisoned_device_array(ROWS * LS_BINS, sizeof(uint64_t)),
        .candidates = candidates,
        .ranks = 1,
        .gathered_candidates = candidates,
        .sampled = poisoned_device_array(ROWS, sizeof(ls_sampled_token)),
        .last_sampled = poisoned_device_array(SLOTS * LS_MAX_DECODE_ROWS, sizeof(int32_t)),
    };
}

/* Builds the step's operations with random weights, each connected to the outputs of those
 * before. */
static decode_step random_step(const host_batch *batch) {
    float *residual = poisoned_device_array(ROWS * HIDDEN, sizeof *residual);
    float *rotations = poisoned_device_array(ROWS * HEAD_WIDTH, sizeof *rotations);
    /* Vectors are {data, row stride, head stride}: the queries are stored by head, and attention's
     * output by row. */
    ls_vectors queries = {poisoned_device_array(ROWS * QUERY_HEADS * HEAD_WIDTH, sizeof(ls_bf16)),
                          HEAD_WIDTH, ROWS * HEAD_WIDTH};
    ls_bf16 *attended = poisoned_device_array(ROWS * QUERY_HEADS * HEAD_WIDTH, sizeof *attended);
    ls_kv kv = poisoned_cache(
        (ls_kv){.heads = KV_HEADS, .key_width = HEAD_WIDTH, .value_width = HEAD_WIDTH}, PAGES);

    decode_step s = {.batch = uploaded_batch(batch),
                     .qkv = linear_from_residual(residual, QKV_WIDTH, LS_STORE)};
    s.rope_store = (ls_rope_store){
        .qkv = s.qkv.output,
        .qkv_stride = QKV_WIDTH,
        .query_heads = QUERY_HEADS,
        .rotations = rotations,
        .pairs = HEAD_WIDTH / 2,
        .queries = queries,
        .kv = kv,
    };
    s.attention = (ls_attention){
        .queries = queries,
        .query_heads = QUERY_HEADS,
        .group = QUERY_HEADS / KV_HEADS,
        .kv = kv,
        .scale = 0.7F,
        .output = {attended, QUERY_HEADS * HEAD_WIDTH, HEAD_WIDTH},
    };
    /* The output projection, gate and up, down, and the LM head. */
    s.after_attention[0] = linear_into_residual(residual, attended, QUERY_HEADS * HEAD_WIDTH);
    s.after_attention[1] = linear_from_residual(residual, 2 * MLP_WIDTH, LS_GATE);
    s.after_attention[2] = linear_into_residual(residual, s.after_attention[1].output, MLP_WIDTH);
    s.after_attention[3] = linear_from_residual(residual, VOCABULARY, LS_STORE);
    s.sampling = unsharded_sampling(s.after_attention[3].output);
    s.embed = (ls_embed){
        .table = uploaded_random_matrix(VOCABULARY, HIDDEN),
        .count = VOCABULARY,
        .scale = 1,
        .last_sampled = s.sampling.last_sampled,
        .output = residual,
    };
    s.rope_table = (ls_rope_table){
        .frequencies = uploaded(random_floats(HEAD_WIDTH / 2, 1), HEAD_WIDTH / 2, sizeof(float)),
        .pairs = HEAD_WIDTH / 2,
        .amplitude = 1,
        .rotations = rotations,
    };
    return s;
}

static void no_wait(void) {}

/* Submits the step, calling `between_operations` between its operations. The step is passed by
 * value, to test that the operations' structs need not outlive the calls. */
static void run_step(decode_step s, void (*between_operations)(void)) {
    RUN(embed, &s.batch, &s.embed);
    between_operations();
    RUN(rope_table, &s.batch, &s.rope_table);
    between_operations();
    RUN(linear, &s.qkv);
    between_operations();
    RUN(rope_store, &s.batch, &s.rope_store);
    between_operations();
    RUN(attention, &s.batch, &s.attention);
    for (int i = 0; i < LS_COUNT(s.after_attention); i++) {
        between_operations();
        RUN(linear, &s.after_attention[i]);
    }
    between_operations();
    RUN(local_max, &s.sampling);
    for (int pass = 0; pass < LS_PASSES; pass++) {
        between_operations();
        RUN(histogram, &s.sampling, pass);
        between_operations();
        RUN(refine_threshold, &s.sampling, pass);
    }
    between_operations();
    RUN(local_argmax, &s.sampling);
    between_operations();
    RUN(global_argmax, &s.sampling);
}

/* Overwrites the step's inputs and cache with contents that `seed` determines. Whatever the back
 * end's layout, any finite elements make a valid bf16 cache. */
static void randomise_step_inputs(decode_step *s, const batch_shape *shape, uint64_t seed) {
    random_seed(seed);
    host_batch batch = make_batch(shape);
    int32_t last_sampled[SLOTS * LS_MAX_DECODE_ROWS] = {0};
    for (int slot = 0; slot < SLOTS; slot++)
        last_sampled[slot * LS_MAX_DECODE_ROWS] = random_between(0, VOCABULARY - 1);
    ls_sampling_params samples[ROWS];
    for (int row = 0; row < ROWS; row++) {
        /* Every other row samples with filters and takes the last sampled token as its input. The
         * rest are greedy, and are given their token. */
        bool is_stochastic = (row + seed) % 2;
        batch.rows[row].token = is_stochastic ? LS_LAST_SAMPLED : random_between(0, VOCABULARY - 1);
        samples[row] = (ls_sampling_params){
            .noise_key = ls_random(seed, row),
            .slot = batch.rows[row].slot,
            .top_k = is_stochastic ? 9 : 0,
            .temperature = is_stochastic ? 1 : 0,
            .top_p = is_stochastic ? 0.8F : 1,
            .logprob = true,
        };
    }
    size_t cache_elements = kv_cache_bytes(s->attention.kv) / sizeof(ls_bf16);
    copy_to_device(s->attention.kv.data, random_bf16s(cache_elements, 2), cache_elements,
                   sizeof(ls_bf16));
    copy_to_device((void *)s->batch.rows, batch.rows, ROWS, sizeof(ls_row));
    copy_to_device((void *)s->batch.spans, batch.spans, ROWS, sizeof(ls_row_span));
    copy_to_device((void *)s->batch.page_table, batch.page_table, SLOTS * PAGE_TABLE_WIDTH,
                   sizeof(int32_t));
    copy_to_device((void *)s->sampling.samples, samples, ROWS, sizeof *samples);
    copy_to_device(s->sampling.last_sampled, last_sampled, LS_COUNT(last_sampled),
                   sizeof *last_sampled);
    s->batch.host_spans = batch.spans;
}

/* Runs the step first without waits, from `graph` if there is one, and then with waits, and
 * compares the results. */
static void check_replay(decode_step *s, ls_graph *graph, const batch_shape *shape, uint64_t seed) {
    const float *logits[2];
    const ls_sampled_token *choices[2];
    for (int run = 0; run < 2; run++) {
        randomise_step_inputs(s, shape, seed);
        if (run == 0 && graph)
            RUN(replay, graph);
        else
            run_step(*s, run == 0 ? no_wait : wait_for_device);
        logits[run] = downloaded(s->sampling.logits, ROWS * VOCABULARY, sizeof(float));
        choices[run] = downloaded(s->sampling.sampled, ROWS, sizeof(ls_sampled_token));
    }
    /* Summing in another order may flip a rounding to bf16. The logits' magnitude is about 1. */
    for (int row = 0; row < ROWS; row++) {
        if (shape->contexts[row] == LS_PADDING)
            continue;
        for (int i = row * VOCABULARY; i < (row + 1) * VOCABULARY; i++)
            expect_near("logits", row, i % VOCABULARY, logits[0][i], logits[1][i], BF16_ROUNDING);
        expect_near("token", row, 0, choices[0][row].token, choices[1][row].token, 0);
        expect_near("logprob", row, 0, choices[0][row].logprob, choices[1][row].logprob,
                    2 * BF16_ROUNDING);
    }
}

/* Records the step once, and replays it for batches of different lengths and padding. `contexts`
 * lists the sequences' lengths, and `prefix_groups` the sequences that share a prefix, as {how
 * many, the first of them, shared tokens}. */
void step_graph_replays_with_new_inputs(void) {
    static const batch_shape shapes[] = {
        {.contexts = {1, LS_PADDING, LS_PADDING, LS_PADDING}, .table_width = PAGE_TABLE_WIDTH},
        {.contexts = {17, 1000, 2, 64}, .table_width = PAGE_TABLE_WIDTH},
        {.contexts = {300, 33, 257, LS_PADDING}, .table_width = PAGE_TABLE_WIDTH},
        {.contexts = {9, 70, 130, 65},
         .prefix_groups = {{3, 1, 64}},
         .table_width = PAGE_TABLE_WIDTH},
    };
    begin_case("a decode step");
    host_batch batch = make_batch(&shapes[0]);
    decode_step s = random_step(&batch);
    set_up_workspace((ls_limits){.rows = 64,
                                 .spans = 8,
                                 .matrix_columns = QUERY_HEADS * HEAD_WIDTH,
                                 .gate_rows = 2 * MLP_WIDTH,
                                 .query_heads = QUERY_HEADS,
                                 .head_width = HEAD_WIDTH,
                                 .vocabulary = VOCABULARY});
    ls_graph *graph = NULL;
    if (begin_recording()) {
        run_step(s, no_wait);
        graph = end_recording();
        expect(is_poison(downloaded(s.embed.output, HIDDEN, sizeof(float)), HIDDEN, sizeof(float)),
               "recording the graph ran the step");
    }
    for (int i = 0; i < LS_COUNT(shapes); i++)
        check_replay(&s, graph, &shapes[i], i);
    if (graph)
        RUN(destroy_graph, graph);
    end_case();
}
