/* Divides attention into tasks for the threads.
 *
 * A span is one sequence's new tokens in this step, and a prefix group is a run of decode spans
 * that share their first `shared_keys` keys. A tile is some tokens of either, times the query heads
 * that use one KV head. It becomes one task, or several splits that each take a slice of the keys
 * (split-KV). A task runs in passes, each over one range of keys: pass 0 for all its tokens, and in
 * a prefix group one more for each span's own keys. */
#include "kernels/cpu/attention_tasks.h"

#include <string.h>

enum {
    /* The most queries in a tile, unless one token or one whole span has a few more. */
    USUAL_TILE_QUERIES = 2 * PANEL_ROWS_MULTIPLE,
    MIN_TASK_KEYS = 128, /* the fewest keys that are worth a split */
    TASKS_PER_THREAD = 4,
};

/* Returns how many of a sequence's keys before `position` the cache holds. With context parallelism
 * it holds only this rank's pages; the batch's `stripe` and the sequence's `page_offset` say which
 * those are. If the operation names a segment, the cache holds only `segment_keys` of those keys,
 * from `segment_first` on. */
static int cached_keys_before(const attention_job *job, int page_offset, int position) {
    const ls_attention *op = job->op;
    int keys = ls_local_keys_before(job->batch->stripe, page_offset, position);
    if (op->segment_first == 0 && op->segment_keys == 0)
        return keys;
    return LS_MAX(0, LS_MIN(keys - op->segment_first, op->segment_keys));
}

key_range ls_cpu_visible_keys(const attention_job *job, const attention_task *task, int token) {
    ls_row row = job->batch->rows[task->span->first_row + task->first_token + token];
    int window = job->op->window;
    int first = window > 0 ? LS_MAX(0, row.position - window + 1) : 0;
    return (key_range){cached_keys_before(job, row.page_offset, first),
                       cached_keys_before(job, row.page_offset, row.position + 1)};
}

/* Returns the part of pass `index`'s keys that the task takes. It starts at the start of a page. */
static key_range slice_of_keys(const attention_job *job, const attention_task *task, int index,
                               key_range keys) {
    int first_page = keys.first / LS_PAGE_TOKENS;
    if (job->deterministic && task->splits > 1) {
        int first = LS_MAX(first_page * LS_PAGE_TOKENS, task->partition.first);
        return (key_range){first, LS_MAX(first, LS_MIN(keys.end, task->partition.end))};
    }
    int slice = (task->split + index) % task->splits;
    int64_t page_count = LS_CEIL_DIV(keys.end, LS_PAGE_TOKENS) - first_page;
    int slice_first = first_page + (int)(page_count * slice / task->splits);
    int slice_end = first_page + (int)(page_count * (slice + 1) / task->splits);
    return (key_range){slice_first * LS_PAGE_TOKENS, LS_MIN(slice_end * LS_PAGE_TOKENS, keys.end)};
}

attention_pass ls_cpu_attention_pass(const attention_job *job, const attention_task *task,
                                     int index) {
    /* The pass's tokens: all of them in pass 0, and otherwise only those of span index - 1. */
    const ls_row_span *span = task->span + LS_MAX(index - 1, 0);
    int span_start = span->first_row - task->span->first_row - task->first_token;
    int first_token = LS_MAX(span_start, 0);
    int end_token = index > 0 ? LS_MIN(span_start + span->rows, task->tokens) : task->tokens;
    /* A prefix group's pass 0 has the shared keys. Any other pass has the keys that its tokens see,
     * less the shared ones. */
    key_range keys = {0, task->shared_keys};
    if (index > 0 || !task->shared_keys)
        keys = (key_range){
            LS_MAX(ls_cpu_visible_keys(job, task, first_token).first, task->shared_keys),
            ls_cpu_visible_keys(job, task, end_token - 1).end};
    keys = slice_of_keys(job, task, index, keys);
    int first_page = keys.first / LS_PAGE_TOKENS;
    size_t slot = span->slot; /* the sequence's row of the page table */
    return (attention_pass){.pages = job->batch->page_table + slot * job->batch->table_width +
                                     first_page,
                            .page_count = LS_CEIL_DIV(keys.end, LS_PAGE_TOKENS) - first_page,
                            .kv_head = task->kv_head,
                            .keys = keys,
                            .first_query = first_token * task->heads,
                            .end_query = end_token * task->heads};
}

typedef struct {
    attention_job job;
    int64_t max_task_cost; /* a tile with more query-key pairs than this is split */
    /* What is left of the workspace for the splits and their results. */
    int splits_left;
    float *next_results;
    size_t result_floats_left;
} task_planner;

static int count_partitions(key_range keys) {
    int count = 0;
    for (int key = keys.first; key < keys.end; key = partition_end(key))
        count++;
    return count;
}

/* Appends the tasks of a tile: one, or as many splits as its cost calls for and the workspace
 * holds. On a deterministic device a tile that is split has one split for each partition. */
static void plan_tile(task_planner *plan, const attention_task *tile) {
    int64_t keys = 0, cost = 0;
    key_range all_keys = {INT32_MAX, 0};
    for (int i = 0; i < count_passes(tile); i++) {
        attention_pass pass = ls_cpu_attention_pass(&plan->job, tile, i);
        int64_t pass_keys = (int64_t)pass.page_count * LS_PAGE_TOKENS;
        all_keys = (key_range){LS_MIN(all_keys.first, pass.keys.first),
                               LS_MAX(all_keys.end, pass.keys.end)};
        keys += pass_keys;
        cost += pass_keys * (pass.end_query - pass.first_query);
    }
    /* For each query, a split stores its softmax's maximum and total, and an output vector. */
    size_t floats_per_split =
        (size_t)tile->tokens * tile->heads * (2 + plan->job.op->kv.value_width);
    int64_t wanted_splits = LS_MIN(LS_CEIL_DIV(cost, plan->max_task_cost), keys / MIN_TASK_KEYS);
    int room_for_splits =
        (int)LS_MIN((size_t)plan->splits_left, plan->result_floats_left / floats_per_split);
    int splits = (int)LS_MAX(1, LS_MIN(wanted_splits, room_for_splits));
    if (plan->job.deterministic && splits > 1)
        splits = count_partitions(all_keys) <= room_for_splits ? count_partitions(all_keys) : 1;

    for (int split = 0; split < splits; split++) {
        attention_task *task = memcpy(plan->job.tasks + plan->job.task_count++, tile, sizeof *tile);
        task->split = split;
        task->splits = splits;
        if (plan->job.deterministic) {
            task->partition = (key_range){all_keys.first, partition_end(all_keys.first)};
            all_keys.first = task->partition.end;
        }
        if (splits > 1) {
            task->split_results = plan->next_results;
            plan->next_results += floats_per_split;
            plan->result_floats_left -= floats_per_split;
            plan->splits_left--;
        }
    }
}

/* Appends the tasks of all the tokens from the tile's span up to `end_span`, for the tile's heads.
 * Tiles hold whole spans where they can, so that a span's own keys are read only once. */
static void plan_tokens(task_planner *plan, attention_task *tile, const ls_row_span *end_span,
                        int max_tokens) {
    while (tile->span < end_span) {
        int tokens_left = tile->span->rows - tile->first_token;
        tile->tokens = LS_MIN(tokens_left, max_tokens);
        tile->spans = 1;
        while (tile->span + tile->spans < end_span &&
               tile->tokens + tile->span[tile->spans].rows <= max_tokens)
            tile->tokens += tile->span[tile->spans++].rows;
        plan_tile(plan, tile);
        if (tokens_left > max_tokens) {
            tile->first_token += max_tokens;
        } else {
            tile->span += tile->spans;
            tile->first_token = 0;
        }
    }
}

/* Appends the tasks of a span, or of the whole prefix group that starts with it. Returns the number
 * of spans covered. A tile's heads never cross a GQA group, which is `op->group` query heads; this
 * rank's first head is `op->group_offset` heads into its group. */
static int plan_spans(task_planner *plan, const ls_row_span *span) {
    const ls_attention *op = plan->job.op;
    /* Prefix groups apply only to layers without a sliding window. */
    int shared_keys =
        op->window ? 0
                   : cached_keys_before(&plan->job, span->page_offset, span->prefix_group.tokens);
    if (plan->job.deterministic)
        shared_keys -= shared_keys % DETERMINISTIC_BLOCK_KEYS;
    int spans = shared_keys ? span->prefix_group.size : 1;
    attention_task tile = {.shared_keys = shared_keys, .splits = 1};
    for (int head = 0; head < op->query_heads; head += tile.heads) {
        int head_in_gqa_group = (op->group_offset + head) % op->group;
        tile.kv_head = (op->group_offset + head) / op->group;
        tile.first_head = head;
        tile.heads =
            LS_MIN(LS_MIN(op->group - head_in_gqa_group, op->query_heads - head), MAX_TILE_QUERIES);
        tile.span = span;
        bool span_fits = span->rows * tile.heads <= MAX_TILE_QUERIES;
        int max_tokens = LS_MAX(USUAL_TILE_QUERIES / tile.heads, span_fits ? span->rows : 1);
        plan_tokens(plan, &tile, span + spans, max_tokens);
    }
    return spans;
}

attention_job ls_cpu_plan_attention(ls_device *device, const ls_batch *batch,
                                    const ls_attention *op) {
    ls_cpu *cpu = (ls_cpu *)device;
    /* The workspace holds the splits' results, and then the tasks. */
    attention_task *tasks = (attention_task *)((float *)cpu->workspace + cpu->split_kv_floats);
    task_planner plan = {
        .job = {.op = op, .batch = batch, .tasks = tasks, .deterministic = device->deterministic},
        .splits_left = cpu->threads > 1 ? MAX_SPLITS : 0,
        .next_results = cpu->workspace,
        .result_floats_left = cpu->split_kv_floats};
    /* The total cost, in query-key pairs, sets the cost above which a tile is split. */
    int64_t cost = 0;
    for (const ls_row_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        if (span->slot == LS_PADDING)
            continue;
        /* The span's last token stands for all of them. */
        key_range keys =
            ls_cpu_visible_keys(&plan.job, &(attention_task){.span = span}, span->rows - 1);
        cost += (int64_t)span->rows * op->query_heads * (keys.end - keys.first);
    }
    plan.max_task_cost = cost / (TASKS_PER_THREAD * cpu->threads) + 1;
    for (int i = 0; i < batch->span_count;)
        i += batch->spans[i].slot == LS_PADDING ? 1 : plan_spans(&plan, batch->spans + i);
    return plan.job;
}
