/* Divides the keys of a decode batch among the blocks of hopper_mla.cu (split-KV). Each block works
 * out its own part from the lengths in device memory, so the launch does not depend on them.
 *
 * The grid is jobs by splits. A job is up to 64 of a row's heads. All the blocks of one split walk
 * through the same keys at the same time, each for its own heads, so that a page comes from DRAM
 * once and from L2 for the other jobs.
 *
 * Work is counted in steps of 64 keys. A row costs its steps, preceded by ROW_OVERHEAD_STEPS that
 * have no keys. The rows' costs are laid end to end, and each split takes an equal share. A run is
 * a block's part of one row. A row that has several runs is finished by attention_decode.cu's merge
 * kernel, in the order of its keys. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCHEDULE_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCHEDULE_CUH

#include "kernels/cuda/attention_decode.cuh"

constexpr int STEP_PAGES = 4, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;

/* Both costs are estimates, from the bytes moved. Beside its keys, a run reads queries as large as
 * a step's keys, waits for its first pages, and writes an output of nearly that size. Cutting rows
 * adds a run to each block, fp32 partial results of twice that size, and their merge. */
constexpr int ROW_OVERHEAD_STEPS = 3, SPLIT_OVERHEAD_STEPS = 6;

/* A block's progress through its share. */
struct mla_schedule {
    int share;        /* the cost that each split takes */
    int min_row_cost; /* cheaper rows are padded to this cost, at their end */
    int row;          /* the next row to look at */
    int cost_before;  /* of the rows before that one */
};

struct mla_run {
    int row; /* NO_ROW once the block has finished its share */
    int slot;
    range keys;
    int steps;       /* 0 if the row sees no key on this rank */
    int row_splits;  /* how many splits have a run of this row */
    bool starts_row; /* the run has the row's first keys */
};

constexpr int NO_ROW = -1;

/* Returns lane 0's value. This tells the compiler that all lanes agree, so that it keeps what
 * follows from the value, such as wgmma's descriptors, in uniform registers. */
LS_DEVICE int warp_uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* The number by which the merge kernel knows this block. A job's splits are consecutive. */
LS_DEVICE int merge_block_index() {
    return blockIdx.x * gridDim.y + blockIdx.y;
}

/* If this block has the first run of a row, tells the merge kernel which blocks have the others. */
LS_DEVICE void record_split(const decode_plan &plan, const mla_run &run) {
    if (run.starts_row && lane_index() == 0)
        split_of(plan, run.row, blockIdx.x, false) = {merge_block_index(), run.row_splits};
}

/* The steps that a row counts for. A padding row has none. A row that sees no key counts for one,
 * so that some block writes its zero output. */
LS_DEVICE int row_steps(const ls_row_span &span, range keys) {
    int steps = LS_CEIL_DIV(keys.end - page_first_key(keys.first), STEP_KEYS);
    return span.slot == LS_PADDING ? 0 : LS_MAX(steps, 1);
}

LS_DEVICE int row_cost(int steps, int min_row_cost) {
    return steps ? LS_MAX(ROW_OVERHEAD_STEPS + steps, min_row_cost) : 0;
}

/* Chooses the size of a share, and finds the row in which this block's share starts. A whole warp
 * calls it.
 *
 * Equal shares would cut nearly every row of a batch such as 64 rows on 66 splits, to save less
 * than the merge costs. In such a case all rows are padded to the cost of the longest, and a share
 * is a whole number of rows. */
LS_DEVICE mla_schedule start_schedule(const ls_batch &batch, const ls_attention &op) {
    auto cost_of = [&](const ls_row_span &span, int min_row_cost) {
        range keys = visible_keys(batch, op, span.page_offset, span.position);
        return row_cost(row_steps(span, keys), min_row_cost);
    };
    int rows = 0, total = 0, longest = 0, splits = gridDim.y;
#pragma unroll 1
    for (int row = lane_index(); row < batch.decode_spans; row += WARP) {
        int cost = cost_of(batch.spans[row], 0);
        rows += cost > 0;
        total += cost;
        longest = LS_MAX(longest, cost);
    }
    longest = max_lanes(longest);
    int equal_share = LS_CEIL_DIV(sum_lanes(total), splits);
    int whole_rows_share = LS_CEIL_DIV(sum_lanes(rows), splits) * longest;
    bool keeps_rows_whole = whole_rows_share <= equal_share + SPLIT_OVERHEAD_STEPS;
    int share = keeps_rows_whole ? whole_rows_share : equal_share;
    int min_row_cost = keeps_rows_whole ? longest : 0;
    span_position first =
        find_span(batch.spans, batch.decode_spans, blockIdx.y * share,
                  [&](const ls_row_span &span) { return cost_of(span, min_row_cost); });
    return {share, min_row_cost, first.span, first.work_before};
}

/* Returns the block's next run, and advances the schedule past its row. A whole warp calls it. */
LS_DEVICE mla_run next_run(const ls_batch &batch, const ls_attention &op, mla_schedule &schedule) {
    int share_first = blockIdx.y * schedule.share, share_end = share_first + schedule.share;
    while (warp_uniform(schedule.row < batch.decode_spans && schedule.cost_before < share_end)) {
        int row = schedule.row++;
        ls_row_span span = batch.spans[row];
        range visible = visible_keys(batch, op, span.page_offset, span.position);
        int all_steps = row_steps(span, visible);
        /* The run has the row's steps `first` to `end`. Step 0 lies at the cost `row_first`. */
        int row_first = schedule.cost_before + ROW_OVERHEAD_STEPS;
        int first = LS_MAX(share_first - row_first, 0);
        int end = LS_MIN(share_end - row_first, all_steps);
        schedule.cost_before += row_cost(all_steps, schedule.min_row_cost);
        if (warp_uniform(first >= end))
            continue;
        int row_key = page_first_key(visible.first);
        range keys = {LS_MAX(row_key + first * STEP_KEYS, visible.first),
                      LS_MIN(row_key + end * STEP_KEYS, visible.end)};
        int steps = keys.first < keys.end ? end - first : 0;
        int row_splits =
            (row_first + all_steps - 1) / schedule.share - row_first / schedule.share + 1;
        return {row, span.slot, keys, steps, row_splits, first == 0};
    }
    mla_run none = {};
    none.row = NO_ROW;
    return none;
}

#endif
