/* Attention with a running softmax over blocks of keys. A thread takes a task (tiles.h) at a time.
 * Decoding is bound by reading the pages, prefill by the two products. */
#include "kernels/cpu/page.h"
#include "kernels/cpu/tiles.h"

enum {
    MAX_QUERIES = LS_ROUND_UP(MAX_TILE_HEADS, BAND_ROWS),
    MAX_VALUE_WIDTH = 512,
    MAX_KEY_STEPS = LS_MAX_HEAD_WIDTH / DEPTH,
    BLOCK_KEYS = 256,
    STREAM_BLOCK_KEYS = 64, /* for a single band, which waits for its first block */
    BLOCK_PAGES = BLOCK_KEYS / LS_PAGE_TOKENS,
    MAX_CODE_ROWS = 2 * BAND_ROWS, /* for more, decoding an 8-bit page once is faster */
    /* Blocks of wide heads have fewer keys, so that they stay in L2. */
    BLOCK_NUMBERS = BLOCK_KEYS / 2 * (LS_MAX_HEAD_WIDTH + MAX_VALUE_WIDTH),
};

/* A query's softmax so far, in units of log 2: the weights are 2^(score - peak). */
typedef struct {
    float peak, total;
} softmax;

/* Pages, offsets[i] numbers past `base`. */
typedef struct {
    const char *base;
    size_t offsets[BLOCK_PAGES];
} page_list;

/* What a thread holds while it runs a task. Query q is head q % heads of token q / heads. */
typedef struct {
    _Alignas(64) float scores[BAND_ROWS][BLOCK_KEYS];
    _Alignas(64) factor weights[BAND_ROWS * BLOCK_KEYS];
    _Alignas(64) factor queries[MAX_QUERIES * LS_MAX_HEAD_WIDTH];
    _Alignas(64) float sums[MAX_QUERIES * MAX_VALUE_WIDTH];
    _Alignas(64) ls_bf16 decoded[BLOCK_NUMBERS]; /* pages of an 8-bit or latent cache */
    _Alignas(64) float value_scales[BLOCK_KEYS]; /* if the products take codes */
    softmax softmaxes[MAX_QUERIES];
    key_range visible[MAX_QUERIES];
    size_t key_steps[MAX_KEY_STEPS];
    int sums_stride;

    /* The block at hand, whose keys and values are each in `cached` or in `rebuilt`. */
    int first_key, block_keys;
    number_kind kind; /* that the products take; all offsets count such numbers */
    page_list cached, rebuilt;
    const page_list *keys, *values;
    /* The next one's offsets in the cache, and how far fetching it has come. */
    size_t ahead_blocks[BLOCK_PAGES], ahead_offset, block_size;
    int ahead_page, ahead_pages;
} tile;

static ls_bf16 *vector_of(ls_vectors vectors, const task *work, int query) {
    return ls_vector_at(vectors, work->span->first_row + work->first_token + query / work->heads,
                        work->first_head + query % work->heads);
}

/* Turns the scores of the keys from `first` to before `end` into weights, and the rest to zero. */
static void weigh(const ls_attention *op, tile *state, int query, int keys, int first, int end) {
    int row = query % BAND_ROWS;
    float *scores = state->scores[row];
    for (int key = 0; op->cap > 0 && key < keys; key += LANES)
        store(scores + key, soft_cap(load(scores + key), op->cap / op->scale));
    if (first > 0 || end < keys)
        for (int key = 0; key < keys; key += LANES) {
            masks visible = (lane_numbers() >= first - key) & (lane_numbers() < end - key);
            store(scores + key, choose(visible, load(scores + key), splat(-INFINITY)));
        }
    floats peaks = splat(-INFINITY);
    for (int key = 0; key < keys; key += LANES)
        peaks = larger(load(scores + key), peaks);

    softmax *running = &state->softmaxes[query];
    float scale = op->scale * LOG2_E, peak = lane_max(peaks) * scale;
    if (peak > running->peak) {
        floats shrink = power_of_two(splat(running->peak - peak));
        float *sums = state->sums + query * state->sums_stride;
        for (int i = 0; i < op->kv.value_width; i += LANES)
            store(sums + i, load(sums + i) * shrink);
        *running = (softmax){peak, running->total * shrink[0]};
    }
    floats totals = {0}, shift = splat(running->peak);
    factor *weights = state->weights + band_index(row, 0, BLOCK_KEYS);
    const float *scales = state->kind == BF16_NUMBERS ? NULL : state->value_scales;
    for (unsigned key = 0; key < (unsigned)keys; key += LANES) {
        floats weight = power_of_two(load(scores + key) * scale - shift);
        totals += weight;
        if (scales)
            weight *= load(scales + key);
        store_factors(weights + key / DEPTH * BAND_STEP + key % DEPTH, weight);
    }
    running->total += lane_sum(totals);
}

/* Has the product fetch as much of the next block as it uses of this one, in address order. */
static void multiply_and_fetch(const ls_kv *kv, tile *state, product *job) {
    static const size_t nowhere[MAX_KEY_STEPS];
    size_t offsets[MAX_KEY_STEPS];
    int pace = kv->type == LS_KV_BF16 ? 2 * CELL : 2 * CELL * 9 / 8 / number_bytes(state->kind);
    job->ahead = kv->data;
    job->ahead_numbers = state->ahead_page < state->ahead_pages ? pace : 0;
    job->ahead_offsets = job->ahead_numbers > 0 ? offsets : nowhere;
    for (int step = 0; job->ahead_numbers > 0 && step < job->steps; step++) {
        int page = LS_MIN(state->ahead_page, state->ahead_pages - 1);
        offsets[step] = state->ahead_blocks[page] + state->ahead_offset;
        state->ahead_offset += pace;
        if (state->ahead_offset >= state->block_size) {
            state->ahead_offset = 0;
            state->ahead_page++;
        }
    }
    SET(multiply)(job);
    job->ahead_offsets = NULL;
}

static const void *number_at(const tile *state, const page_list *pages, size_t index) {
    return pages->base + index * number_bytes(state->kind);
}

/* For LANES keys of the block. */
static const void *key_cells(const tile *state, int key) {
    return number_at(state, state->keys,
                     state->keys->offsets[key / LS_PAGE_TOKENS] +
                         key_index(key % LS_PAGE_TOKENS, 0));
}

/* Queries of one band meet the block. */
static void attend_band(const ls_attention *op, tile *state, int first_query, int rows,
                        int end_key) {
    const ls_kv *kv = &op->kv;
    int first_row = first_query % BAND_ROWS;
    end_key = LS_MIN(end_key, state->visible[first_query + rows - 1].end);
    int keys = LS_MIN(end_key - state->first_key, state->block_keys);
    if (keys <= 0)
        return;
    keys = LS_ROUND_UP(keys, LS_PAGE_TOKENS);

    product scores = {.band = state->queries + band_index(first_query, 0, kv->key_width),
                      .rows = rows,
                      .steps = kv->key_width / DEPTH,
                      .strip = {state->kind, .offsets = state->key_steps},
                      .sums_stride = BLOCK_KEYS};
    for (int key = 0; key < keys; key += STRIP) {
        int right = key + LANES < keys ? key + LANES : key;
        scores.strip.left = key_cells(state, key);
        scores.strip.right = key_cells(state, right);
        scores.sums = state->scores[first_row] + key;
        multiply_and_fetch(kv, state, &scores);
    }

    for (int key = 0; state->kind != BF16_NUMBERS && key < keys; key += LS_PAGE_TOKENS) {
        scores.sums = state->scores[first_row] + key;
        SET(decode_scores)(kv, key_cells(state, key), &scores);
    }

    for (int query = first_query; query < first_query + rows; query++)
        weigh(op, state, query, keys, state->visible[query].first - state->first_key,
              state->visible[query].end - state->first_key);

    product values = {.band = state->weights + band_index(first_row, 0, BLOCK_KEYS),
                      .rows = rows,
                      .steps = keys / LS_PAGE_TOKENS,
                      .strip = {state->kind, .offsets = state->values->offsets},
                      .sums_stride = state->sums_stride,
                      .accumulate = true};
    for (int i = 0; i < kv->value_width; i += STRIP) {
        int right = i + LANES < kv->value_width ? i + LANES : i;
        values.strip.left = number_at(state, state->values, value_index(kv, 0, i));
        values.strip.right = number_at(state, state->values, value_index(kv, 0, right));
        values.sums = state->sums + first_query * state->sums_stride + i;
        multiply_and_fetch(kv, state, &values);
    }
}

/* Folds a part's result for one query into another's. */
static void merge(softmax *into, float *sums, softmax part, const float *part_sums, int width) {
    float peak = LS_MAX(into->peak, part.peak);
    float own = exp2f(into->peak - peak), other = exp2f(part.peak - peak);
    for (int i = 0; i < width; i += LANES)
        store(sums + i, load(sums + i) * own + load(part_sums + i) * other);
    *into = (softmax){peak, into->total * own + part.total * other};
}

static void clear_tile(tile *state, int queries) {
    memset(state->sums, 0, sizeof(float) * queries * state->sums_stride);
    for (int query = 0; query < queries; query++)
        state->softmaxes[query] = (softmax){-1e30F, 0}; /* finite, so that differences are too */
}

/* Hands in a part. For the last one, returns true with the whole tile's result in `state`. */
static bool join_parts(const ls_attention *op, task *work, tile *state) {
    int queries = work->tokens * work->heads, width = op->kv.value_width;
    memcpy(work->part_results, state->softmaxes, sizeof(softmax) * queries);
    for (int query = 0; query < queries; query++)
        memcpy(work->part_results + 2 * queries + query * width,
               state->sums + query * state->sums_stride, sizeof(float) * width);
    task *first_part = work - work->part;
    if (++first_part->parts_done < work->parts)
        return false;

    clear_tile(state, queries);
    for (int part = 0; part < work->parts; part++) {
        const float *results = first_part[part].part_results;
        for (int query = 0; query < queries; query++)
            merge(&state->softmaxes[query], state->sums + query * state->sums_stride,
                  (softmax){results[2 * query], results[2 * query + 1]},
                  results + 2 * queries + query * width, width);
    }
    return true;
}

static void write_output(ls_bf16 *output, const float *sums, softmax result, int width,
                         bool with_log_sum_exp) {
    float scale = result.total == 0 ? 0 : 1 / result.total;
    for (int i = 0; i < width; i += LANES)
        store_bf16(output + i, load(sums + i) * scale);
    if (with_log_sum_exp) {
        float log_sum_exp = (result.peak + log2f(result.total)) / LOG2_E;
        memcpy(output + width, &log_sum_exp, sizeof log_sum_exp);
    }
}

static void write_tile(const ls_attention *op, const task *work, const tile *state) {
    for (int query = 0; query < work->tokens * work->heads; query++)
        write_output(vector_of(op->output, work, query), state->sums + query * state->sums_stride,
                     state->softmaxes[query], op->kv.value_width, op->with_log_sum_exp);
}

static void open_tile(const attention_job *job, const task *work, tile *state) {
    const ls_kv *kv = &job->op->kv;
    int queries = work->tokens * work->heads;
    state->sums_stride = LS_ROUND_UP(kv->value_width, STRIP);
    state->cached = (page_list){.base = kv->data};
    state->rebuilt.base = (const char *)state->decoded;
    for (int i = 0; i < BLOCK_PAGES; i++)
        state->rebuilt.offsets[i] = (size_t)i * LS_PAGE_TOKENS * (kv->key_width + kv->value_width);
    clear_tile(state, queries);
    for (int i = 0; i < kv->key_width; i += DEPTH)
        state->key_steps[i / DEPTH] = key_index(0, i);
    for (int query = 0; query < queries; query++) {
        pack_bf16(state->queries, query, kv->key_width, vector_of(job->op->queries, work, query));
        state->visible[query] = ls_cpu_visible_keys(job, work, query / work->heads);
    }
}

static size_t block_offset(const ls_kv *kv, const tile *state, const pass *run, int page) {
    size_t bytes = ls_block_at(*kv, run->kv_head, run->pages[page]) - (char *)kv->data;
    return state->kind == BF16_NUMBERS ? bytes / sizeof(ls_bf16) : bytes;
}

/* Fills a page's values with the start of the keys. */
static void transpose_keys(const ls_kv *kv, const ls_bf16 *keys, ls_bf16 *page) {
    ls_bf16 *values = page + value_index(kv, 0, 0);
    for (int i = 0, width = kv->value_width; i < width; i += LANES, values += CELL)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
            transpose_pairs((const words *)(keys + key_index(token, i)),
                            (words *)(values + cell_index(token, 0)));
}

/* Fetching stays a block ahead, and so runs on into the next pass. */
static void open_block(const ls_kv *kv, const pass *run, const pass *next, tile *state, int page) {
    int block_pages = state->block_keys / LS_PAGE_TOKENS;
    state->first_key = run->keys.first + page * LS_PAGE_TOKENS;
    state->ahead_page = state->ahead_pages = 0;
    state->ahead_offset = 0;
    for (int i = 0; i < LS_MIN(block_pages, run->page_count - page); i++) {
        ls_bf16 *rebuilt = state->decoded + state->rebuilt.offsets[i];
        state->cached.offsets[i] = block_offset(kv, state, run, page + i);
        const void *block = number_at(state, &state->cached, state->cached.offsets[i]);
        if (state->kind != BF16_NUMBERS)
            SET(decode_value_scales)(kv, block, state->value_scales + i * LS_PAGE_TOKENS);
        else if (kv->type != LS_KV_BF16)
            SET(decode_page)(kv, block, rebuilt);
        if (kv->latent)
            transpose_keys(kv, key_cells(state, i * LS_PAGE_TOKENS), rebuilt);

        int ahead = page + i + LS_MIN(block_pages, run->page_count);
        if (ahead < run->page_count)
            state->ahead_blocks[state->ahead_pages++] = block_offset(kv, state, run, ahead);
        else if (ahead - run->page_count < next->page_count)
            state->ahead_blocks[state->ahead_pages++] =
                block_offset(kv, state, next, ahead - run->page_count);
    }
}

static void open_pass(const ls_kv *kv, int rows, tile *state) {
    state->block_keys = rows <= BAND_ROWS ? STREAM_BLOCK_KEYS : BLOCK_KEYS;
    if (state->block_keys * (kv->key_width + kv->value_width) > BLOCK_NUMBERS)
        state->block_keys /= 2;
    bool decodes = kv->type != LS_KV_BF16 && (kv->latent || rows > MAX_CODE_ROWS);
    state->kind = decodes || kv->type == LS_KV_BF16 ? BF16_NUMBERS
                  : kv->type == LS_KV_FP8           ? FP8_CODES
                                                    : INT8_CODES;
    state->block_size = ls_block_bytes(*kv) / number_bytes(state->kind);
    state->keys = decodes ? &state->rebuilt : &state->cached;
    state->values = kv->latent ? &state->rebuilt : state->keys;
}

static void run_pass(const ls_attention *op, const pass *run, const pass *next, tile *state) {
    const ls_kv *kv = &op->kv;
    open_pass(kv, run->end_query - run->first_query, state);
    for (int page = 0; page < run->page_count; page += state->block_keys / LS_PAGE_TOKENS) {
        open_block(kv, run, next, state, page);
        for (int query = run->first_query, rows; query < run->end_query; query += rows) {
            rows = LS_MIN(BAND_ROWS - query % BAND_ROWS, run->end_query - query);
            attend_band(op, state, query, rows, run->keys.end);
        }
    }
}

/* The task before may have been another thread's. */
static void fetch_first_pages(const ls_kv *kv, const pass *run) {
    for (int page = 0; page < LS_MIN(run->page_count, STREAM_BLOCK_KEYS / LS_PAGE_TOKENS); page++) {
        const char *block = ls_block_at(*kv, run->kv_head, run->pages[page]);
        for (size_t offset = 0; offset < ls_block_bytes(*kv); offset += 64)
            __builtin_prefetch(block + offset, 0, 3);
    }
}

static void run_task(const void *context, int index) {
    const attention_job *job = context;
    const ls_attention *op = job->op;
    tile state;
    task *work = job->tasks + index;
    pass next = ls_cpu_pass_of(job, work, 0);
    fetch_first_pages(&op->kv, &next);
    open_tile(job, work, &state);
    for (int i = 1; i <= count_passes(work); i++) {
        pass run = next;
        next = i < count_passes(work)   ? ls_cpu_pass_of(job, work, i)
               : index + 1 < job->count ? ls_cpu_pass_of(job, work + 1, 0)
                                        : (pass){0};
        run_pass(op, &run, &next, &state);
    }
    if (work->parts == 1 || join_parts(op, work, &state))
        write_tile(op, work, &state);
}

static void merge_row(const void *context, int row) {
    const ls_merge *op = context;
    float sums[LS_MAX_HEAD_WIDTH], part_sums[LS_MAX_HEAD_WIDTH];
    for (int head = 0; head < op->heads; head++) {
        softmax result = {-1e30F, 0};
        memset(sums, 0, op->width * sizeof *sums);
        for (int part = 0; part < op->part_count; part++) {
            const ls_bf16 *from = ls_vector_at(op->parts, row, head) + part * op->part_stride;
            float log_sum_exp = 0;
            memcpy(&log_sum_exp, from + op->width, sizeof log_sum_exp);
            for (int i = 0; i < op->width; i += LANES)
                store(part_sums + i, load_bf16(from + i));
            merge(&result, sums, (softmax){log_sum_exp * LOG2_E, 1}, part_sums, op->width);
        }
        write_output(ls_vector_at(op->output, row, head), sums, result, op->width,
                     op->with_log_sum_exp);
    }
}

void SET(merge)(ls_device *device, const ls_merge *op) {
    ls_cpu_share(device, op->rows > 4, op->rows, merge_row, op);
}

void SET(attention)(ls_device *device, const ls_batch *batch, const ls_attention *op) {
    attention_job job = ls_cpu_plan_attention(device, batch, op);
    ls_cpu_share(device, true, job.count, run_task, &job);
}
