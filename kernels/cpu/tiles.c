#include "kernels/cpu/tiles.h"

#include <string.h>

enum {
    TILE_ROWS = 2 * WHOLE_BANDS, /* unless one token has more heads */
    MIN_TASK_KEYS = 128,
    TASKS_PER_THREAD = 4,
};

/* How many of the cache's keys lie before a position. */
static int keys_before(const attention_job *job, int page_offset, int position) {
    const ls_attention *op = job->op;
    int keys = ls_keys_before(job->batch->stripe, page_offset, position);
    if (op->segment_first == 0 && op->segment_keys == 0)
        return keys;
    return LS_MAX(0, LS_MIN(keys - op->segment_first, op->segment_keys));
}

key_range ls_cpu_visible_keys(const attention_job *job, const task *work, int token) {
    int page_offset = work->span->page_offset;
    int position = work->shared_keys ? work->span[token].position
                                     : work->span->position + work->first_token + token;
    int window = job->op->window, first = window > 0 ? LS_MAX(0, position - window + 1) : 0;
    return (key_range){keys_before(job, page_offset, first),
                       keys_before(job, page_offset, position + 1)};
}

pass ls_cpu_pass_of(const attention_job *job, const task *work, int index) {
    int token = LS_MAX(index - 1, 0), end_token = index > 0 ? index : work->tokens;
    key_range keys = {0, work->shared_keys};
    if (index > 0 || !work->shared_keys)
        keys = (key_range){LS_MAX(ls_cpu_visible_keys(job, work, token).first, work->shared_keys),
                           ls_cpu_visible_keys(job, work, end_token - 1).end};
    int page = keys.first / LS_PAGE_TOKENS, slice = (work->part + index) % work->parts;
    int64_t pages = LS_CEIL_DIV(keys.end, LS_PAGE_TOKENS) - page;
    int first = page + (int)(pages * slice / work->parts);
    int end = page + (int)(pages * (slice + 1) / work->parts);
    size_t slot = work->span[token].slot;
    return (pass){.pages = job->batch->page_table + slot * job->batch->table_width + first,
                  .page_count = end - first,
                  .kv_head = work->kv_head,
                  .keys = {first * LS_PAGE_TOKENS, LS_MIN(end * LS_PAGE_TOKENS, keys.end)},
                  .first_query = token * work->heads,
                  .end_query = end_token * work->heads};
}

typedef struct {
    attention_job job;
    int64_t task_cost; /* queries times keys, above which a tile is cut */
    int parts_left;
    float *results;
    size_t floats_left;
} planner;

/* Adds a tile, which has its queries set, as one task or several. */
static void plan_tile(planner *plan, const task *whole) {
    int64_t keys = 0, cost = 0;
    for (int i = 0; i < count_passes(whole); i++) {
        pass run = ls_cpu_pass_of(&plan->job, whole, i);
        int64_t pass_keys = (int64_t)run.page_count * LS_PAGE_TOKENS;
        keys += pass_keys;
        cost += pass_keys * (run.end_query - run.first_query);
    }
    size_t part_floats = (size_t)whole->tokens * whole->heads * (2 + plan->job.op->kv.value_width);
    int64_t wanted = LS_MIN(LS_CEIL_DIV(cost, plan->task_cost), keys / MIN_TASK_KEYS);
    int room = (int)LS_MIN((size_t)plan->parts_left, plan->floats_left / part_floats);
    int parts = (int)LS_MAX(1, LS_MIN(wanted, room));

    for (int part = 0; part < parts; part++) {
        task *work = memcpy(plan->job.tasks + plan->job.count++, whole, sizeof *whole);
        work->part = part;
        work->parts = parts;
        if (parts > 1) {
            work->part_results = plan->results;
            plan->results += part_floats;
            plan->floats_left -= part_floats;
            plan->parts_left--;
        }
    }
}

/* Returns how many spans that took: one, or a set. */
static int plan_spans(planner *plan, const ls_row_span *span) {
    const ls_attention *op = plan->job.op;
    int shared_keys =
        op->window ? 0 : keys_before(&plan->job, span->page_offset, span->prefix_group.tokens);
    int spans = shared_keys ? span->prefix_group.size : 1, tokens = spans * span->rows;
    task whole = {.span = span, .shared_keys = shared_keys, .parts = 1};
    for (int head = 0; head < op->query_heads; head += whole.heads) {
        int in_group = (op->group_offset + head) % op->group;
        whole.kv_head = (op->group_offset + head) / op->group;
        whole.first_head = head;
        whole.heads = LS_MIN(LS_MIN(op->group - in_group, op->query_heads - head), MAX_TILE_HEADS);
        for (int token = 0; token < tokens; token += whole.tokens) {
            whole.tokens = LS_MIN(LS_MAX(1, TILE_ROWS / whole.heads), tokens - token);
            if (shared_keys)
                whole.span = span + token;
            else
                whole.first_token = token;
            plan_tile(plan, &whole);
        }
    }
    return spans;
}

attention_job ls_cpu_plan_attention(ls_device *device, const ls_batch *batch,
                                    const ls_attention *op) {
    ls_cpu *cpu = (ls_cpu *)device;
    planner plan = {.job = {op, batch, (task *)((float *)cpu->workspace + cpu->part_floats), 0},
                    .parts_left = cpu->threads > 1 ? MAX_PARTS : 0,
                    .results = cpu->workspace,
                    .floats_left = cpu->part_floats};
    int64_t cost = 0;
    for (const ls_row_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        key_range keys = ls_cpu_visible_keys(&plan.job, &(task){.span = span}, span->rows - 1);
        if (span->slot != LS_PADDING)
            cost += (int64_t)span->rows * op->query_heads * (keys.end - keys.first);
    }
    plan.task_cost = cost / (TASKS_PER_THREAD * cpu->threads) + 1;
    for (int i = 0; i < batch->span_count;)
        i += batch->spans[i].slot == LS_PADDING ? 1 : plan_spans(&plan, batch->spans + i);
    return plan.job;
}
