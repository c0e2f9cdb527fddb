/* Attention with a running softmax over blocks of keys.
 *
 * A task is a tile of queries that share a KV head (some tokens times the group's heads) against a
 * range of keys, so a page is read once for its whole group. Decoding is bound by reading the
 * pages, prefill by the two products. A tile that would keep one thread too long is cut by keys
 * into several tasks, and the thread that ends the last of them merges their results. */
#include <stdatomic.h>

#include "kernels/cpu/page.h"

enum {
    TILE_ROWS = 2 * WHOLE_BANDS, /* unless one token has more heads */
    MAX_QUERIES = LS_ROUND_UP(MAX_TILE_HEADS, BAND_ROWS),
    MAX_VALUE_WIDTH = 512,
    MAX_KEY_STEPS = LS_MAX_HEAD_WIDTH / DEPTH,
    BLOCK_KEYS = 256,
    STREAM_BLOCK_KEYS = 64, /* for a single band, which waits for its first block */
    BLOCK_PAGES = BLOCK_KEYS / LS_PAGE_TOKENS,
    /* Blocks of wide heads have fewer keys, so that they stay in L2. */
    BLOCK_NUMBERS = BLOCK_KEYS / 2 * (LS_MAX_HEAD_WIDTH + MAX_VALUE_WIDTH),
    MIN_TASK_KEYS = 128,
    TASKS_PER_THREAD = 4,
};

/* A query's softmax so far, in units of log 2: the weights are 2^(score - peak). */
typedef struct {
    float peak, total;
} softmax;

typedef struct task {
    const int32_t *pages; /* the sequence's */
    int first_row, tokens, position, phase;
    int kv_head, first_head, heads;
    int first_key, end_key;  /* among the member's keys, as all keys here are */
    int parts;               /* of the tile */
    struct task *first_part; /* the parts follow one another */
    atomic_int parts_done;   /* counted in the first part */
    float *part_results;     /* [query] softmax, then [query][value_width] */
} task;

_Static_assert(sizeof(task) <= TASK_BYTES, "the workspace holds the tasks");

typedef struct {
    const ls_attention *op;
    ls_stripe stripe;
    task *tasks;
} attention_job;

typedef struct {
    int first, end;
} key_range;

/* bf16 pages, at base + offsets[i]. */
typedef struct {
    const ls_bf16 *base;
    size_t offsets[BLOCK_PAGES];
} page_list;

/* What a thread holds while it runs a task. Query q is head q % heads of token q / heads. */
typedef struct {
    _Alignas(64) float scores[BAND_ROWS][BLOCK_KEYS];
    _Alignas(64) factor weights[BAND_ROWS * BLOCK_KEYS];
    _Alignas(64) factor queries[MAX_QUERIES * LS_MAX_HEAD_WIDTH];
    _Alignas(64) float sums[MAX_QUERIES * MAX_VALUE_WIDTH];
    _Alignas(64) ls_bf16 decoded[BLOCK_NUMBERS]; /* pages of an 8-bit or latent cache */
    softmax softmaxes[MAX_QUERIES];
    key_range visible[MAX_QUERIES];
    size_t key_steps[MAX_KEY_STEPS];
    int sums_stride;

    /* The block at hand, whose keys and values are each in `cached` or in `rebuilt`. */
    int first_key, block_keys;
    page_list cached, rebuilt;
    const page_list *keys, *values;
    /* The next one's offsets in the cache, and how far fetching it has come. */
    size_t ahead_blocks[BLOCK_PAGES], ahead_offset, block_size;
    int ahead_page, ahead_pages;
} tile;

/* How many of the cache's keys lie before a position. */
static int keys_before(const attention_job *job, int phase, int position) {
    const ls_attention *op = job->op;
    int keys = ls_keys_before(job->stripe, phase, position);
    if (op->segment_first == 0 && op->segment_keys == 0)
        return keys;
    return LS_MAX(0, LS_MIN(keys - op->segment_first, op->segment_keys));
}

static key_range visible_keys(const attention_job *job, int phase, int position) {
    int window = job->op->window, first = window > 0 ? LS_MAX(0, position - window + 1) : 0;
    return (key_range){keys_before(job, phase, first), keys_before(job, phase, position + 1)};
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
    for (unsigned key = 0; key < (unsigned)keys; key += LANES) {
        floats weight = power_of_two(load(scores + key) * scale - shift);
        store_factors(weights + key / DEPTH * BAND_STEP + key % DEPTH, weight);
        totals += weight;
    }
    running->total += lane_sum(totals);
}

/* Has the product fetch as much of the next block as it uses of this one, in address order. */
static void multiply_and_fetch(const ls_kv *kv, tile *state, product *job) {
    static const size_t nowhere[MAX_KEY_STEPS];
    size_t offsets[MAX_KEY_STEPS];
    int pace = kv->type == LS_KV_BF16 ? 2 * CELL : CELL * 9 / 8;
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

/* For LANES keys of the block. */
static const ls_bf16 *key_cells(const tile *state, int key) {
    return state->keys->base + state->keys->offsets[key / LS_PAGE_TOKENS] +
           key_index(key % LS_PAGE_TOKENS, 0);
}

/* One band of queries meets the block. */
static void attend_band(const ls_attention *op, const task *work, tile *state, int first_query) {
    const ls_kv *kv = &op->kv;
    int rows = LS_MIN(BAND_ROWS, work->tokens * work->heads - first_query);
    int end_key = LS_MIN(work->end_key, state->visible[first_query + rows - 1].end);
    int keys = LS_MIN(end_key - state->first_key, state->block_keys);
    if (keys <= 0)
        return;
    keys = LS_ROUND_UP(keys, LS_PAGE_TOKENS);

    product scores = {.band = state->queries + band_index(first_query, 0, kv->key_width),
                      .rows = rows,
                      .steps = kv->key_width / DEPTH,
                      .strip.offsets = state->key_steps,
                      .sums_stride = BLOCK_KEYS};
    for (int key = 0; key < keys; key += STRIP) {
        int right = key + LANES < keys ? key + LANES : key;
        scores.strip.left = key_cells(state, key);
        scores.strip.right = key_cells(state, right);
        scores.sums = state->scores[0] + key;
        multiply_and_fetch(kv, state, &scores);
    }

    for (int query = first_query; query < first_query + rows; query++)
        weigh(op, state, query, keys, state->visible[query].first - state->first_key,
              state->visible[query].end - state->first_key);

    product values = {.band = state->weights,
                      .rows = rows,
                      .steps = keys / LS_PAGE_TOKENS,
                      .strip.offsets = state->values->offsets,
                      .sums_stride = state->sums_stride,
                      .accumulate = true};
    for (int i = 0; i < kv->value_width; i += STRIP) {
        const ls_bf16 *cells = state->values->base + value_index(kv, 0, i);
        values.strip.left = cells;
        values.strip.right = cells + (i + LANES < kv->value_width ? CELL : 0);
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
static bool join_parts(const ls_attention *op, const task *work, tile *state) {
    int queries = work->tokens * work->heads, width = op->kv.value_width;
    memcpy(work->part_results, state->softmaxes, sizeof(softmax) * queries);
    for (int query = 0; query < queries; query++)
        memcpy(work->part_results + 2 * queries + query * width,
               state->sums + query * state->sums_stride, sizeof(float) * width);
    if (++work->first_part->parts_done < work->parts)
        return false;

    clear_tile(state, queries);
    for (int part = 0; part < work->parts; part++) {
        const float *results = work->first_part[part].part_results;
        for (int query = 0; query < queries; query++)
            merge(&state->softmaxes[query], state->sums + query * state->sums_stride,
                  (softmax){results[2 * query], results[2 * query + 1]},
                  results + 2 * queries + query * width, width);
    }
    return true;
}

static void write_output(ls_bf16 *output, const float *sums, softmax result, int width,
                         bool with_log_sum) {
    float scale = result.total == 0 ? 0 : 1 / result.total;
    for (int i = 0; i < width; i += LANES)
        store_bf16(output + i, load(sums + i) * scale);
    if (with_log_sum) {
        float log_sum = (result.peak + log2f(result.total)) / LOG2_E;
        memcpy(output + width, &log_sum, sizeof log_sum);
    }
}

static void write_tile(const ls_attention *op, const task *work, const tile *state) {
    for (int query = 0; query < work->tokens * work->heads; query++) {
        softmax result = state->softmaxes[query];
        ls_bf16 *output = ls_vector_at(op->output, work->first_row + query / work->heads,
                                       work->first_head + query % work->heads);
        write_output(output, state->sums + query * state->sums_stride, result, op->kv.value_width,
                     op->with_log_sum);
    }
}

static void open_tile(const attention_job *job, const task *work, tile *state) {
    const ls_kv *kv = &job->op->kv;
    int queries = work->tokens * work->heads;
    state->sums_stride = LS_ROUND_UP(kv->value_width, STRIP);
    state->block_keys = queries <= BAND_ROWS ? STREAM_BLOCK_KEYS : BLOCK_KEYS;
    if (state->block_keys * (kv->key_width + kv->value_width) > BLOCK_NUMBERS)
        state->block_keys /= 2;
    state->block_size = ls_block_bytes(*kv) / sizeof(ls_bf16);
    state->cached = (page_list){.base = kv->data};
    state->rebuilt.base = state->decoded;
    for (int i = 0; i < BLOCK_PAGES; i++)
        state->rebuilt.offsets[i] = (size_t)i * LS_PAGE_TOKENS * (kv->key_width + kv->value_width);
    state->keys = kv->type == LS_KV_BF16 ? &state->cached : &state->rebuilt;
    state->values = kv->latent ? &state->rebuilt : state->keys;
    clear_tile(state, queries);
    for (int i = 0; i < kv->key_width; i += DEPTH)
        state->key_steps[i / DEPTH] = key_index(0, i);
    for (int query = 0; query < queries; query++) {
        int token = query / work->heads;
        const ls_bf16 *from = ls_vector_at(job->op->queries, work->first_row + token,
                                           work->first_head + query % work->heads);
        pack_bf16(state->queries, query, kv->key_width, from);
        state->visible[query] = visible_keys(job, work->phase, work->position + token);
    }
}

static size_t block_offset(const ls_kv *kv, int head, int page) {
    return (ls_bf16 *)ls_block_at(*kv, head, page) - (ls_bf16 *)kv->data;
}

/* Fills a page's values with the start of the keys. */
static void transpose_keys(const ls_kv *kv, const ls_bf16 *keys, ls_bf16 *page) {
    ls_bf16 *values = page + value_index(kv, 0, 0);
    for (int i = 0, width = kv->value_width; i < width; i += LANES, values += CELL)
        for (int token = 0; token < LS_PAGE_TOKENS; token += LANES)
            transpose_pairs((const words *)(keys + key_index(token, i)),
                            (words *)(values + cell_index(token, 0)));
}

static void open_block(const ls_kv *kv, const task *work, tile *state, int key) {
    int block_pages = state->block_keys / LS_PAGE_TOKENS;
    int pages_left = LS_CEIL_DIV(work->end_key - key, LS_PAGE_TOKENS);
    const int32_t *ids = work->pages + key / LS_PAGE_TOKENS;
    state->first_key = key;
    for (int i = 0; i < LS_MIN(block_pages, pages_left); i++) {
        ls_bf16 *rebuilt = state->decoded + state->rebuilt.offsets[i];
        state->cached.offsets[i] = block_offset(kv, work->kv_head, ids[i]);
        if (kv->type != LS_KV_BF16)
            SET(decode_page)(kv, state->cached.base + state->cached.offsets[i], rebuilt);
        if (kv->latent)
            transpose_keys(kv, state->keys->base + state->keys->offsets[i], rebuilt);
    }
    state->ahead_page = 0;
    state->ahead_offset = 0;
    state->ahead_pages = LS_MIN(block_pages, pages_left - block_pages);
    for (int i = 0; i < state->ahead_pages; i++)
        state->ahead_blocks[i] = block_offset(kv, work->kv_head, ids[block_pages + i]);
}

/* No block comes before them to do it. */
static void fetch_first_pages(const ls_kv *kv, const task *work) {
    int end_key = LS_MIN(work->end_key, work->first_key + STREAM_BLOCK_KEYS);
    for (int key = work->first_key; key < end_key; key += LS_PAGE_TOKENS) {
        const char *block = ls_block_at(*kv, work->kv_head, work->pages[key / LS_PAGE_TOKENS]);
        for (size_t offset = 0; offset < ls_block_bytes(*kv); offset += 64)
            __builtin_prefetch(block + offset, 0, 3);
    }
}

static void run_task(const void *context, int index) {
    const attention_job *job = context;
    const ls_attention *op = job->op;
    tile state;
    const task *work = job->tasks + index;
    fetch_first_pages(&op->kv, work);
    open_tile(job, work, &state);
    for (int key = work->first_key; key < work->end_key; key += state.block_keys) {
        open_block(&op->kv, work, &state, key);
        for (int query = 0; query < work->tokens * work->heads; query += BAND_ROWS)
            attend_band(op, work, &state, query);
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
            float log_sum = 0;
            memcpy(&log_sum, from + op->width, sizeof log_sum);
            for (int i = 0; i < op->width; i += LANES)
                store(part_sums + i, load_bf16(from + i));
            merge(&result, sums, (softmax){log_sum * LOG2_E, 1}, part_sums, op->width);
        }
        write_output(ls_vector_at(op->output, row, head), sums, result, op->width,
                     op->with_log_sum);
    }
}

void SET(merge)(ls_device *device, const ls_merge *op) {
    ls_cpu_share(device, op->rows > 4, op->rows, merge_row, op);
}

typedef struct {
    attention_job job;
    int count;
    int64_t task_cost; /* queries times keys, above which a tile is cut */
    int parts_left;
    float *results;
    size_t floats_left;
} planner;

/* Adds a tile, which has its queries set, as one task or several. */
static void plan_tile(planner *plan, const task *whole) {
    int first_page = visible_keys(&plan->job, whole->phase, whole->position).first / LS_PAGE_TOKENS;
    int end_key = visible_keys(&plan->job, whole->phase, whole->position + whole->tokens - 1).end;
    int pages = LS_CEIL_DIV(end_key, LS_PAGE_TOKENS) - first_page;
    int queries = whole->tokens * whole->heads;
    size_t part_floats = (size_t)queries * (2 + plan->job.op->kv.value_width);

    int64_t keys = (int64_t)pages * LS_PAGE_TOKENS;
    int64_t wanted = LS_MIN(LS_CEIL_DIV(queries * keys, plan->task_cost), keys / MIN_TASK_KEYS);
    int room = (int)LS_MIN((size_t)plan->parts_left, plan->floats_left / part_floats);
    int parts = (int)LS_MAX(1, LS_MIN(wanted, room));

    task *first_part = plan->job.tasks + plan->count;
    for (int64_t part = 0; part < parts; part++) {
        task *work = memcpy(plan->job.tasks + plan->count++, whole, sizeof *whole);
        work->first_key = (first_page + (int)(pages * part / parts)) * LS_PAGE_TOKENS;
        work->end_key = (first_page + (int)(pages * (part + 1) / parts)) * LS_PAGE_TOKENS;
        work->end_key = LS_MIN(work->end_key, end_key);
        work->parts = parts;
        work->first_part = first_part;
        if (parts > 1) {
            work->part_results = plan->results;
            plan->results += part_floats;
            plan->floats_left -= part_floats;
            plan->parts_left--;
        }
    }
}

static void plan_span(planner *plan, const ls_batch *batch, ls_row_span span) {
    const ls_attention *op = plan->job.op;
    task whole = {.pages = batch->page_table + (size_t)span.slot * batch->table_width,
                  .phase = span.phase};
    for (int head = 0; head < op->query_heads; head += whole.heads) {
        int in_group = (op->group_offset + head) % op->group;
        whole.kv_head = (op->group_offset + head) / op->group;
        whole.first_head = head;
        whole.heads = LS_MIN(LS_MIN(op->group - in_group, op->query_heads - head), MAX_TILE_HEADS);
        for (int token = 0; token < span.rows; token += whole.tokens) {
            whole.tokens = LS_MIN(LS_MAX(1, TILE_ROWS / whole.heads), span.rows - token);
            whole.first_row = span.first_row + token;
            whole.position = span.position + token;
            plan_tile(plan, &whole);
        }
    }
}

void SET(attention)(ls_device *device, const ls_batch *batch, const ls_attention *op) {
    ls_cpu *cpu = (ls_cpu *)device;
    planner plan = {
        .job = {op, batch->stripe, (task *)((float *)cpu->workspace + cpu->part_floats)},
        .parts_left = cpu->threads > 1 ? MAX_PARTS : 0,
        .results = cpu->workspace,
        .floats_left = cpu->part_floats};
    int64_t cost = 0;
    for (const ls_row_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        key_range keys = visible_keys(&plan.job, span->phase, span->position + span->rows - 1);
        if (span->slot != LS_PADDING)
            cost += (int64_t)span->rows * op->query_heads * (keys.end - keys.first);
    }
    plan.task_cost = cost / (TASKS_PER_THREAD * cpu->threads) + 1;
    for (int i = 0; i < batch->span_count; i++)
        if (batch->spans[i].slot != LS_PADDING)
            plan_span(&plan, batch, batch->spans[i]);
    ls_cpu_share(device, true, plan.count, run_task, &plan.job);
}
