/* Paged attention with an online softmax over blocks of keys, as in FlashAttention, and the `merge`
 * operation. Decode is bound by reading the pages, and prefill by the two matrix products.
 *
 * A tile is some tokens times the query heads that use one KV head. A thread runs one task at a
 * time: a tile, or one split of its keys (split-KV). A task consists of passes, each over a range
 * of one sequence's pages, and a pass goes through them a block (a few pages) at a time. Keys are
 * numbered by their position in the sequence, among those that this rank stores. A span is one
 * sequence's new tokens in this step. A query's `sums` are its output before the division by the
 * softmax's total. A partition is a range of keys with a softmax of its own (attention_tasks.h);
 * unless the device is deterministic, a task has just one. A latent cache is MLA's, whose values
 * are the first elements of its keys.
 *
 * The matrix product (multiply.h) multiplies a panel of up to PANEL_ROWS queries by a strip: two
 * SIMD vectors, left and right, of keys or of value elements. Each of its steps reads one fragment
 * of K_STEP by LANES elements for each. ISA(name) is the copy of a function for the instruction set
 * being compiled. */
#include "kernels/cpu/attention_tasks.h"
#include "kernels/cpu/page.h"

enum {
    MAX_QUERIES = LS_ROUND_UP(MAX_TILE_QUERIES, PANEL_ROWS),
    MAX_VALUE_WIDTH = 512,
    MAX_KEY_STEPS = LS_MAX_HEAD_WIDTH / K_STEP,
    BLOCK_KEYS = 256,
    SMALL_BLOCK_KEYS = 64, /* with one panel of queries, which has to wait for its first block */
    BLOCK_PAGES = BLOCK_KEYS / LS_PAGE_TOKENS,
    /* The most queries that multiply 8-bit pages directly; with more, dequantising each page once
     * is faster. */
    MAX_DIRECT_QUERIES = 2 * PANEL_ROWS,
    /* The most elements in a block. With wide heads a block has fewer keys, to fit in L2. */
    BLOCK_ELEMENTS = BLOCK_KEYS / 2 * (LS_MAX_HEAD_WIDTH + MAX_VALUE_WIDTH),
};

/* A query's online softmax state, in base 2: a key's weight is 2^(score - max), and `total` is the
 * sum of the weights so far. */
typedef struct {
    float max, total;
} softmax_state;

/* The results of a tile's queries over some of their keys. */
typedef struct {
    _Alignas(64) float sums[MAX_QUERIES * MAX_VALUE_WIDTH]; /* the outputs, not yet normalised */
    softmax_state softmaxes[MAX_QUERIES];
} partial_results;

/* The pages of a block. Page i starts offsets[i] elements past `base`. */
typedef struct {
    const char *base;
    size_t offsets[BLOCK_PAGES];
} page_list;

/* A thread's working state during one task. The tile's queries are numbered token by token: query q
 * is head (q % heads) of token (q / heads). */
typedef struct {
    _Alignas(64) float scores[PANEL_ROWS][BLOCK_KEYS];           /* for one panel of queries */
    _Alignas(64) panel_element weights[PANEL_ROWS * BLOCK_KEYS]; /* the softmax of those */
    _Alignas(64) panel_element queries[MAX_QUERIES * LS_MAX_HEAD_WIDTH]; /* packed into panels */
    _Alignas(64) ls_bf16 bf16_pages[BLOCK_ELEMENTS]; /* converted from the cache */
    _Alignas(64) float value_scales[BLOCK_KEYS];     /* if 8-bit pages are multiplied directly */
    partial_results current, merged; /* over the current partition, and over the finished ones */
    key_range visible[MAX_QUERIES];  /* the keys that causality and the window let each query see */
    size_t key_step_offsets[MAX_KEY_STEPS]; /* the offset in a page of each step of the keys */
    int sums_stride;                        /* floats between consecutive queries in `sums` */
    bool deterministic;

    /* The current block of keys. Blocks end at multiples of `keys_per_block`, or with their pass.
     */
    key_range block;
    int keys_per_block;
    element_type read_type; /* of what the products read; all offsets count elements of this type */
    /* The block's pages in the cache, and the copies in `bf16_pages` that an 8-bit or latent cache
     * needs. */
    page_list in_cache, bf16_copies;
    const page_list *keys, *values; /* each points to one of those two */

    /* The prefetching of the next block: its pages' offsets in the cache, the position reached
     * within the current one of them, and the size of a page. */
    size_t prefetch_pages[BLOCK_PAGES], prefetch_offset, page_elements;
    int prefetch_page, prefetch_page_count;
} tile_state;

/* Returns the vector in `vectors` (the queries or the outputs) of the task's query number `query`.
 * Queries are numbered as [token][head]. */
static ls_bf16 *query_vector(ls_vectors vectors, const attention_task *task, int query) {
    return ls_vector_at(vectors, task->span->first_row + task->first_token + query / task->heads,
                        task->first_head + query % task->heads);
}

/* One step of the online softmax for one query: turns its scores for the block's first `key_count`
 * keys into weights. Keys outside [first_visible, end_visible) get a weight of zero; that range
 * counts from the block's start, and may reach beyond the block at either end. If the maximum
 * rises, the query's earlier sums are rescaled. */
static void scores_to_weights(const ls_attention *op, tile_state *state, int query, int key_count,
                              int first_visible, int end_visible) {
    int row = query % PANEL_ROWS;
    float *scores = state->scores[row];
    /* The scores are not scaled yet, so the soft cap is divided by the scale to match. */
    for (int key = 0; op->cap > 0 && key < key_count; key += LANES)
        store(scores + key, soft_cap(load(scores + key), op->cap / op->scale));
    if (first_visible > 0 || end_visible < key_count)
        for (int key = 0; key < key_count; key += LANES) {
            vec_mask visible =
                (lane_indices() >= first_visible - key) & (lane_indices() < end_visible - key);
            store(scores + key, blend(visible, load(scores + key), splat(-INFINITY)));
        }
    vec_f32 maxima = splat(-INFINITY);
    for (int key = 0; key < key_count; key += LANES)
        maxima = vector_max(load(scores + key), maxima);

    softmax_state *running = &state->current.softmaxes[query];
    float scale = op->scale * LOG2_E;
    float max = max_of_lanes(maxima) * scale;
    /* With small blocks and many partitions the maximum rises often, and mispredicting that is
     * costly. So it may then lag behind, as in FlashAttention-4, and weights may reach 2^8. */
    if (max > running->max + (state->deterministic ? 8 : 0)) {
        vec_f32 rescale = vector_exp2(splat(running->max - max));
        float *sums = state->current.sums + query * state->sums_stride;
        for (int i = 0; i < op->kv.value_width; i += LANES)
            store(sums + i, load(sums + i) * rescale);
        *running = (softmax_state){max, running->total * rescale[0]};
    }
    /* The weights are written as a row of a panel, for the product with the values. */
    vec_f32 totals = {0}, row_max = splat(running->max);
    panel_element *weights = state->weights + index_in_panels(row, 0, BLOCK_KEYS);
    /* The scales of 8-bit values are folded into the weights. */
    const float *scales = state->read_type == BF16_ELEMENTS ? NULL : state->value_scales;
    for (unsigned key = 0; key < (unsigned)key_count; key += LANES) {
        vec_f32 weight = vector_exp2(load(scores + key) * scale - row_max);
        totals += weight;
        if (scales)
            weight *= load(scales + key);
        store_panel(weights + key / K_STEP * PANEL_STEP_ELEMENTS + key % K_STEP, weight);
    }
    running->total += sum_of_lanes(totals);
}

/* Runs the matrix product `args`, and has it prefetch as much of the next block's pages as it reads
 * of the current block, in address order. An 8-bit page is prefetched an eighth faster, to cover
 * the quantisation parameters at its end. */
static void multiply_and_prefetch(const ls_kv *kv, tile_state *state, multiply_args *args) {
    static const size_t zero_offsets[MAX_KEY_STEPS]; /* for when nothing is left to prefetch */
    size_t offsets[MAX_KEY_STEPS];
    /* A step of the product reads two fragments, the left and the right one. */
    int elements_per_step = kv->type == LS_KV_BF16
                                ? 2 * FRAGMENT_ELEMENTS
                                : 2 * FRAGMENT_ELEMENTS * 9 / 8 / element_bytes(state->read_type);
    args->order = state->deterministic ? ONE_CHAIN : ANY_ORDER;
    args->prefetch = kv->data;
    args->prefetch_elements =
        state->prefetch_page < state->prefetch_page_count ? elements_per_step : 0;
    args->prefetch_offsets = args->prefetch_elements > 0 ? offsets : zero_offsets;
    for (int step = 0; args->prefetch_elements > 0 && step < args->steps; step++) {
        int page = LS_MIN(state->prefetch_page, state->prefetch_page_count - 1);
        offsets[step] = state->prefetch_pages[page] + state->prefetch_offset;
        state->prefetch_offset += elements_per_step;
        if (state->prefetch_offset >= state->page_elements) {
            state->prefetch_offset = 0;
            state->prefetch_page++;
        }
    }
    ISA(multiply)(args);
    args->prefetch_offsets = NULL; /* it pointed into this stack frame */
}

/* Returns the address `index` elements past the pages' base, in the type that the products read. */
static const void *element_at(const tile_state *state, const page_list *pages, size_t index) {
    return pages->base + index * element_bytes(state->read_type);
}

/* Returns the first fragment of the LANES keys that start at the block's key number `key`. */
static const void *key_fragment(const tile_state *state, int key) {
    return element_at(state, state->keys,
                      state->keys->offsets[key / LS_PAGE_TOKENS] +
                          key_index(key % LS_PAGE_TOKENS, 0));
}

/* Attends `rows` queries, all in one panel, to the current block's keys: computes the scores,
 * updates the softmax, and accumulates the weighted values. */
static void attend_panel(const ls_attention *op, tile_state *state, int first_query, int rows) {
    const ls_kv *kv = &op->kv;
    int row_in_panel = first_query % PANEL_ROWS;
    int end_key = LS_MIN(state->block.end, state->visible[first_query + rows - 1].end);
    int key_count = end_key - state->block.first;
    if (key_count <= 0) /* the whole block lies after the last key that these queries see */
        return;
    key_count = LS_ROUND_UP(key_count, LS_PAGE_TOKENS);

    multiply_args qk_product = {.panel =
                                    state->queries + index_in_panels(first_query, 0, kv->key_width),
                                .rows = rows,
                                .steps = kv->key_width / K_STEP,
                                .strip = {state->read_type, .offsets = state->key_step_offsets},
                                .sums_stride = BLOCK_KEYS};
    for (int key = 0; key < key_count; key += STRIP_WIDTH) {
        /* If only half a strip is left, the right side repeats the left, and its results are
         * unused. */
        int right_start = key + LANES < key_count ? key + LANES : key;
        qk_product.strip.left = key_fragment(state, key);
        qk_product.strip.right = key_fragment(state, right_start);
        qk_product.sums = state->scores[row_in_panel] + key;
        multiply_and_prefetch(kv, state, &qk_product);
    }

    /* Scores computed from raw 8-bit keys still need each page's scales and zero point. */
    for (int key = 0; state->read_type != BF16_ELEMENTS && key < key_count; key += LS_PAGE_TOKENS) {
        qk_product.sums = state->scores[row_in_panel] + key;
        ISA(dequantise_scores)(kv, key_fragment(state, key), &qk_product);
    }

    for (int query = first_query; query < first_query + rows; query++)
        scores_to_weights(op, state, query, key_count,
                          state->visible[query].first - state->block.first,
                          state->visible[query].end - state->block.first);

    /* Each step of this product sums over one page's tokens. */
    multiply_args pv_product = {.panel =
                                    state->weights + index_in_panels(row_in_panel, 0, BLOCK_KEYS),
                                .rows = rows,
                                .steps = key_count / LS_PAGE_TOKENS,
                                .strip = {state->read_type, .offsets = state->values->offsets},
                                .sums_stride = state->sums_stride,
                                .accumulate = true};
    for (int i = 0; i < kv->value_width; i += STRIP_WIDTH) {
        int right_start = i + LANES < kv->value_width ? i + LANES : i;
        pv_product.strip.left = element_at(state, state->values, value_index(kv, /* token */ 0, i));
        pv_product.strip.right =
            element_at(state, state->values, value_index(kv, /* token */ 0, right_start));
        pv_product.sums = state->current.sums + first_query * state->sums_stride + i;
        multiply_and_prefetch(kv, state, &pv_product);
    }
}

/* Merges one query's softmax state and sums over some other keys (`part`, `part_sums`) into `into`
 * and `sums`, rescaling both to their common maximum. */
static void merge_partial(softmax_state *into, float *sums, softmax_state part,
                          const float *part_sums, int width) {
    float max = LS_MAX(into->max, part.max);
    float into_scale = exp2f(into->max - max), part_scale = exp2f(part.max - max);
    for (int i = 0; i < width; i += LANES)
        store(sums + i,
              multiply_add(load(sums + i), splat(into_scale), load(part_sums + i) * part_scale));
    *into = (softmax_state){max, fmaf(into->total, into_scale, part.total * part_scale)};
}

/* Resets the results of `count` queries from `first` on. */
static void clear_results(const tile_state *state, partial_results *results, int first, int count) {
    memset(results->sums + first * state->sums_stride, 0,
           sizeof(float) * count * state->sums_stride);
    for (int query = first; query < first + count; query++)
        results->softmaxes[query] = (softmax_state){-1e30F, 0}; /* not -inf: -inf - -inf is NaN */
}

/* Merges the current results of `count` queries from `first` on into the earlier ones, and resets
 * them. For a query that has seen no key of the partition, this changes nothing. */
static void finish_partition(const ls_attention *op, tile_state *state, int first, int count) {
    for (int query = first; query < first + count; query++)
        merge_partial(&state->merged.softmaxes[query],
                      state->merged.sums + query * state->sums_stride,
                      state->current.softmaxes[query],
                      state->current.sums + query * state->sums_stride, op->kv.value_width);
    clear_results(state, &state->current, first, count);
}

/* Stores this split's result in the workspace. If it is the last of its tile's splits to finish,
 * this also merges them all into `state`, in a fixed order, and returns true. A result is every
 * query's softmax state (two floats), followed by every query's sums. */
static bool finish_split(const ls_attention *op, attention_task *task, tile_state *state) {
    int queries = task->tokens * task->heads, width = op->kv.value_width;
    partial_results *merged = &state->merged;
    memcpy(task->split_results, merged->softmaxes, sizeof(softmax_state) * queries);
    for (int query = 0; query < queries; query++)
        memcpy(task->split_results + 2 * queries + query * width,
               merged->sums + query * state->sums_stride, sizeof(float) * width);
    attention_task *first_split = task - task->split;
    if (++first_split->splits_done < task->splits)
        return false;

    clear_results(state, merged, 0, queries);
    for (int split = 0; split < task->splits; split++) {
        const float *results = first_split[split].split_results;
        for (int query = 0; query < queries; query++)
            merge_partial(&merged->softmaxes[query], merged->sums + query * state->sums_stride,
                          (softmax_state){results[2 * query], results[2 * query + 1]},
                          results + 2 * queries + query * width, width);
    }
    return true;
}

/* Stores one query's output: `sums` divided by the softmax's total, or zeros if the query has seen
 * no key. With `append_log_sum_exp`, the natural logarithm of the softmax's denominator follows as
 * an fp32, so that outputs over different keys can be merged later. */
static void write_output(ls_bf16 *output, const float *sums, softmax_state softmax, int width,
                         bool append_log_sum_exp) {
    float scale = softmax.total == 0 ? 0 : 1 / softmax.total;
    for (int i = 0; i < width; i += LANES)
        store_bf16(output + i, load(sums + i) * scale);
    if (append_log_sum_exp) {
        float log_sum_exp = (softmax.max + log2f(softmax.total)) / LOG2_E;
        memcpy(output + width, &log_sum_exp, sizeof log_sum_exp);
    }
}

/* Stores the finished outputs of all the task's queries, each followed by its log-sum-exp if the
 * operation asks for that. */
static void write_tile(const ls_attention *op, const attention_task *task,
                       const tile_state *state) {
    for (int query = 0; query < task->tokens * task->heads; query++)
        write_output(query_vector(op->output, task, query),
                     state->merged.sums + query * state->sums_stride,
                     state->merged.softmaxes[query], op->kv.value_width, op->with_log_sum_exp);
}

/* Prepares `state` for a task: sets up the offsets that the products use, clears the sums, packs
 * the queries into panels, and notes which keys each may see. In a tile's first split, each query's
 * softmax starts with its head's sink. */
static void begin_tile(const attention_job *job, const attention_task *task, tile_state *state) {
    const ls_kv *kv = &job->op->kv;
    int queries = task->tokens * task->heads;
    state->sums_stride = LS_ROUND_UP(kv->value_width, STRIP_WIDTH);
    state->in_cache = (page_list){.base = kv->data};
    state->bf16_copies.base = (const char *)state->bf16_pages;
    for (int i = 0; i < BLOCK_PAGES; i++)
        state->bf16_copies.offsets[i] =
            (size_t)i * LS_PAGE_TOKENS * (kv->key_width + kv->value_width);
    state->deterministic = job->deterministic;
    clear_results(state, &state->current, 0, queries);
    clear_results(state, &state->merged, 0, queries);
    for (int i = 0; i < kv->key_width; i += K_STEP)
        state->key_step_offsets[i / K_STEP] = key_index(/* token */ 0, i);
    for (int query = 0; query < queries; query++) {
        pack_bf16_row(state->queries, query, kv->key_width,
                      query_vector(job->op->queries, task, query));
        state->visible[query] = ls_cpu_visible_keys(job, task, query / task->heads);
        if (job->op->sinks && task->split == 0)
            state->merged.softmaxes[query] =
                (softmax_state){job->op->sinks[task->first_head + query % task->heads] * LOG2_E, 1};
    }
}

/* Returns the offset in the cache of the pass's page number `page`, in elements of `read_type`,
 * which are bf16 or single bytes. */
static size_t page_offset_in_cache(const ls_kv *kv, const tile_state *state,
                                   const attention_pass *pass, int page) {
    size_t bytes = ls_head_page_at(*kv, pass->kv_head, pass->pages[page]) - (char *)kv->data;
    return state->read_type == BF16_ELEMENTS ? bytes / sizeof(ls_bf16) : bytes;
}

/* For a latent cache: fills the values of the bf16 page `page` with the first `value_width`
 * elements of each of the page's `keys`. Keys have tokens along the lanes and values have elements,
 * so each LANES by LANES square is transposed. */
static void transpose_keys_to_values(const ls_kv *kv, const ls_bf16 *keys, ls_bf16 *page) {
    ls_bf16 *values = page + value_index(kv, /* token */ 0, 0);
    for (int i = 0, width = kv->value_width; i < width; i += LANES, values += FRAGMENT_ELEMENTS)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
            transpose_pairs((const vec_u32 *)(keys + key_index(token, i)),
                            (vec_u32 *)(values + fragment_index(token, 0)));
}

/* Makes the block that starts at the pass's key `first_key` the current one: finds its
 * pages, and dequantises or transposes them if need be. It also lists the pages to prefetch, which
 * are one block ahead, and so may belong to `next_pass`. */
static void begin_block(const ls_kv *kv, const attention_pass *pass,
                        const attention_pass *next_pass, tile_state *state, int first_key) {
    int block_pages = state->keys_per_block / LS_PAGE_TOKENS;
    int first_page = (first_key - pass->keys.first) / LS_PAGE_TOKENS;
    int end_key = LS_MIN(LS_ROUND_UP(first_key + 1, state->keys_per_block), pass->keys.end);
    state->block = (key_range){first_key, end_key};
    state->prefetch_page = 0;
    state->prefetch_page_count = 0;
    state->prefetch_offset = 0;
    for (int i = 0; i < LS_CEIL_DIV(end_key - first_key, LS_PAGE_TOKENS); i++) {
        ls_bf16 *bf16_copy = state->bf16_pages + state->bf16_copies.offsets[i];
        state->in_cache.offsets[i] = page_offset_in_cache(kv, state, pass, first_page + i);
        const void *head_page = element_at(state, &state->in_cache, state->in_cache.offsets[i]);
        if (state->read_type != BF16_ELEMENTS)
            ISA(read_value_scales)(kv, head_page, state->value_scales + i * LS_PAGE_TOKENS);
        else if (kv->type != LS_KV_BF16)
            ISA(dequantise_page)(kv, head_page, bf16_copy);
        if (kv->latent)
            transpose_keys_to_values(kv, key_fragment(state, i * LS_PAGE_TOKENS), bf16_copy);

        int page_ahead = first_page + i + LS_MIN(block_pages, pass->page_count);
        if (page_ahead < pass->page_count)
            state->prefetch_pages[state->prefetch_page_count++] =
                page_offset_in_cache(kv, state, pass, page_ahead);
        else if (next_pass->pages && page_ahead - pass->page_count < next_pass->page_count)
            state->prefetch_pages[state->prefetch_page_count++] =
                page_offset_in_cache(kv, state, next_pass, page_ahead - pass->page_count);
    }
}

/* Chooses, for a pass with this many `queries`, the size of the blocks and whether the products
 * read the cache directly or a bf16 copy of each block. Both affect the rounding, so on a
 * deterministic device neither depends on the queries. */
static void begin_pass(const ls_kv *kv, int queries, tile_state *state) {
    state->keys_per_block = queries <= PANEL_ROWS ? SMALL_BLOCK_KEYS : BLOCK_KEYS;
    if (state->keys_per_block * (kv->key_width + kv->value_width) > BLOCK_ELEMENTS)
        state->keys_per_block /= 2;
    if (state->deterministic)
        state->keys_per_block = DETERMINISTIC_BLOCK_KEYS;
    bool prefers_copies = queries > MAX_DIRECT_QUERIES && !state->deterministic;
    bool dequantises = kv->type != LS_KV_BF16 && (kv->latent || prefers_copies);
    if (dequantises || kv->type == LS_KV_BF16)
        state->read_type = BF16_ELEMENTS;
    else
        state->read_type = kv->type == LS_KV_FP8 ? FP8_KV : INT8_KV;
    state->page_elements = ls_head_page_bytes(*kv) / element_bytes(state->read_type);
    state->keys = dequantises ? &state->bf16_copies : &state->in_cache;
    state->values = kv->latent ? &state->bf16_copies : state->keys;
}

/* Attends the queries of `pass` to its keys, block by block and panel by panel. `next_pass` is
 * only for prefetching. */
static void run_pass(const ls_attention *op, const attention_pass *pass,
                     const attention_pass *next_pass, tile_state *state) {
    const ls_kv *kv = &op->kv;
    begin_pass(kv, pass->end_query - pass->first_query, state);
    for (int key = pass->keys.first; key < pass->keys.end; key = state->block.end) {
        begin_block(kv, pass, next_pass, state, key);
        for (int query = pass->first_query, rows; query < pass->end_query; query += rows) {
            rows = LS_MIN(PANEL_ROWS - query % PANEL_ROWS, pass->end_query - query);
            attend_panel(op, state, query, rows);
        }
        if (state->deterministic && state->block.end == partition_end(key))
            finish_partition(op, state, pass->first_query, pass->end_query - pass->first_query);
    }
}

/* Prefetches a task's first block. The previous task has prefetched it too, but perhaps on another
 * core. */
static void prefetch_first_block(const ls_kv *kv, const attention_pass *pass) {
    for (int page = 0; page < LS_MIN(pass->page_count, SMALL_BLOCK_KEYS / LS_PAGE_TOKENS); page++) {
        const char *head_page = ls_head_page_at(*kv, pass->kv_head, pass->pages[page]);
        for (size_t offset = 0; offset < ls_head_page_bytes(*kv); offset += CACHE_LINE_BYTES)
            __builtin_prefetch(head_page + offset, /* read */ 0, /* into L1 */ 3);
    }
}

/* Runs task `index`, and writes its tile's outputs unless other splits of the tile are
 * unfinished. */
static void run_task(const void *context, int index) {
    const attention_job *job = context;
    const ls_attention *op = job->op;
    tile_state state;
    attention_task *task = job->tasks + index;
    attention_pass next_pass = ls_cpu_attention_pass(job, task, 0);
    prefetch_first_block(&op->kv, &next_pass);
    begin_tile(job, task, &state);
    for (int i = 1; i <= count_passes(task); i++) {
        attention_pass pass = next_pass;
        /* The pass to prefetch: this task's next one, or else the next task's first. */
        if (i < count_passes(task))
            next_pass = ls_cpu_attention_pass(job, task, i);
        else if (index + 1 < job->task_count)
            next_pass = ls_cpu_attention_pass(job, task + 1, 0);
        else
            next_pass = (attention_pass){0};
        run_pass(op, &pass, &next_pass, &state);
    }
    finish_partition(op, &state, 0, task->tokens * task->heads);
    if (task->splits == 1 || finish_split(op, task, &state))
        write_tile(op, task, &state);
}

/* Merges one token's partial attention outputs, each of which is followed by its log-sum-exp. A
 * part is already normalised, so it counts as a softmax state whose maximum is that log-sum-exp and
 * whose total is 1. */
static void merge_row(const void *context, int row) {
    const ls_merge *op = context;
    float sums[LS_MAX_HEAD_WIDTH], part_sums[LS_MAX_HEAD_WIDTH];
    for (int head = 0; head < op->heads; head++) {
        softmax_state result = {-1e30F, 0}; /* empty; not -inf, as -inf - -inf is NaN */
        memset(sums, 0, op->width * sizeof *sums);
        for (int part = 0; part < op->part_count; part++) {
            const ls_bf16 *from = ls_vector_at(op->parts, row, head) + part * op->part_stride;
            float log_sum_exp = 0;
            memcpy(&log_sum_exp, from + op->width, sizeof log_sum_exp);
            for (int i = 0; i < op->width; i += LANES)
                store(part_sums + i, load_bf16(from + i));
            merge_partial(&result, sums, (softmax_state){log_sum_exp * LOG2_E, 1}, part_sums,
                          op->width);
        }
        write_output(ls_vector_at(op->output, row, head), sums, result, op->width,
                     op->with_log_sum_exp);
    }
}

/* Combines attention outputs over disjoint sets of keys, one token to a work item. A few tokens are
 * not worth waking the threads for. */
void ISA(merge)(ls_device *device, const ls_merge *op) {
    ls_cpu_parallel_for(device, /* use_threads */ op->rows > 4, op->rows, merge_row, op);
}

void ISA(attention)(ls_device *device, const ls_batch *batch, const ls_attention *op) {
    attention_job job = ls_cpu_plan_attention(device, batch, op);
    ls_cpu_parallel_for(device, /* use_threads */ true, job.task_count, run_task, &job);
}
