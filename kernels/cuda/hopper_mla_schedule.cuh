/* Divides the keys of a decode batch among the blocks of hopper_mla.cu (split-KV). Each block works
 * out its own part from the lengths in device memory, so the launch does not depend on them.
 *
 * The grid is jobs by splits. A job is up to 64 of a row's heads. All the blocks of one split walk
 * through the same keys at the same time, each for its own heads, so that a page comes from DRAM
 * once and from L2 for the other jobs.
 *
 * A row tile is as many of a span's rows as a block takes at a time: one, unless the span has
 * drafts and a job has at most 32 heads. Work is counted in steps of 64 keys. A row tile costs its
 * steps, preceded by TILE_OVERHEAD_STEPS that have no keys. The tiles' costs are laid end to end,
 * and each split takes an equal share. A run is a block's part of one tile. A tile that has several
 * runs is finished by attention_decode.cu's merge kernel, in the order of its keys. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCHEDULE_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_MLA_SCHEDULE_CUH

#include "kernels/cuda/attention_decode.cuh"

constexpr int STEP_PAGES = 4, STEP_KEYS = STEP_PAGES * LS_PAGE_TOKENS;

/* Both costs are estimates, from the bytes moved. Beside its keys, a run reads queries as large as
 * a step's keys, waits for its first pages, and writes an output of nearly that size. Cutting tiles
 * adds a run to each block, fp32 partial results of twice that size, and their merge. */
constexpr int TILE_OVERHEAD_STEPS = 3, SPLIT_OVERHEAD_STEPS = 6;

/* A block's progress through its share. */
struct mla_schedule {
    int share;         /* the cost that each split takes */
    int min_tile_cost; /* cheaper tiles are padded to this cost, at their end */
    int span, row;     /* where the next tile starts; `row` counts from the span's first */
    int cost_before;   /* of the tiles before that one */
};

/* Some consecutive rows of a span. */
struct row_tile {
    int slot;
    int first_row, rows;
    int position, page_offset;
};

struct mla_run {
    row_tile tile; /* its first row is NO_ROW once the block has finished its share */
    range keys;
    int steps;        /* 0 if the tile sees no key on this rank */
    int tile_splits;  /* how many splits have a run of this tile */
    bool starts_tile; /* the run has the tile's first keys */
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

/* If this block has the first run of a tile, tells the merge kernel which blocks have the others.
 * A whole warp calls it. */
LS_DEVICE void record_run(const decode_plan &plan, const mla_run &run) {
    if (run.starts_tile && lane_index() < run.tile.rows)
        record_split(plan, run.tile.first_row, lane_index(), blockIdx.x,
                     {merge_block_index(), merge_block_index() + run.tile_splits},
                     /* shared */ false, /* has_prefix */ false);
}

/* The tile that starts at a span's row number `row`. */
LS_DEVICE row_tile tile_at(const decode_plan &plan, const ls_row_span &span, int row) {
    return {span.slot, span.first_row + row, LS_MIN(span.rows - row, plan.job_rows),
            span.position + row, span.page_offset};
}

/* The steps that a tile counts for. Padding has none. A tile that sees no key counts for one, so
 * that some block writes its zero output. */
LS_DEVICE int tile_steps(const row_tile &tile, range keys) {
    int steps = LS_CEIL_DIV(keys.end - page_first_key(keys.first), STEP_KEYS);
    return tile.slot == LS_PADDING ? 0 : LS_MAX(steps, 1);
}

LS_DEVICE int tile_cost(int steps, int min_tile_cost) {
    return steps ? LS_MAX(TILE_OVERHEAD_STEPS + steps, min_tile_cost) : 0;
}

/* Sums up the costs of some row tiles. */
struct cost_tally {
    int tiles = 0, total = 0, longest = 0;

    __device__ __forceinline__ void add_span(const ls_batch &batch, const ls_attention &op,
                                             const decode_plan &plan, const ls_row_span &span,
                                             int min_tile_cost) {
#pragma unroll 1
        for (int row = 0; row < span.rows; row += plan.job_rows) {
            row_tile tile = tile_at(plan, span, row);
            int cost = tile_cost(tile_steps(tile, keys_of_rows(batch, op, tile)), min_tile_cost);
            tiles += cost > 0;
            total += cost;
            longest = LS_MAX(longest, cost);
        }
    }
};

/* Chooses the size of a share, and finds the span in which this block's share starts. A whole warp
 * calls it.
 *
 * Equal shares would cut nearly every tile of a batch such as 64 tiles on 66 splits, to save less
 * than the merge costs. In such a case all tiles are padded to the cost of the longest, and a share
 * is a whole number of tiles. */
LS_DEVICE mla_schedule start_schedule(const ls_batch &batch, const ls_attention &op,
                                      const decode_plan &plan) {
    cost_tally own;
#pragma unroll 1
    for (int span = lane_index(); span < batch.decode_spans; span += WARP)
        own.add_span(batch, op, plan, batch.spans[span], 0);
    int longest = max_lanes(own.longest), splits = gridDim.y;
    int equal_share = LS_CEIL_DIV(sum_lanes(own.total), splits);
    int whole_tiles_share = LS_CEIL_DIV(sum_lanes(own.tiles), splits) * longest;
    bool keeps_tiles_whole = whole_tiles_share <= equal_share + SPLIT_OVERHEAD_STEPS;
    int share = keeps_tiles_whole ? whole_tiles_share : equal_share;
    int min_tile_cost = keeps_tiles_whole ? longest : 0;
    span_position first = find_span(batch.spans, batch.decode_spans, blockIdx.y * share,
                                    [&](const ls_row_span &span) {
                                        cost_tally costs;
                                        costs.add_span(batch, op, plan, span, min_tile_cost);
                                        return costs.total;
                                    });
    return {share, min_tile_cost, first.span, 0, first.work_before};
}

/* Returns the block's next run, and advances the schedule past its tile. A whole warp calls it. */
LS_DEVICE mla_run next_run(const ls_batch &batch, const ls_attention &op, const decode_plan &plan,
                           mla_schedule &schedule) {
    int share_first = blockIdx.y * schedule.share, share_end = share_first + schedule.share;
    while (warp_uniform(schedule.span < batch.decode_spans && schedule.cost_before < share_end)) {
        ls_row_span span = batch.spans[schedule.span];
        row_tile tile = tile_at(plan, span, schedule.row);
        bool ends_span = schedule.row + tile.rows == span.rows;
        schedule.span += ends_span;
        schedule.row = ends_span ? 0 : schedule.row + tile.rows;
        range visible = keys_of_rows(batch, op, tile);
        int all_steps = tile_steps(tile, visible);
        /* The run has the tile's steps `first` to `end`. Step 0 lies at the cost `tile_first`. */
        int tile_first = schedule.cost_before + TILE_OVERHEAD_STEPS;
        int first = LS_MAX(share_first - tile_first, 0);
        int end = LS_MIN(share_end - tile_first, all_steps);
        schedule.cost_before += tile_cost(all_steps, schedule.min_tile_cost);
        if (warp_uniform(first >= end))
            continue;
        int tile_key = page_first_key(visible.first);
        range keys = {LS_MAX(tile_key + first * STEP_KEYS, visible.first),
                      LS_MIN(tile_key + end * STEP_KEYS, visible.end)};
        int steps = keys.first < keys.end ? end - first : 0;
        int tile_splits =
            (tile_first + all_steps - 1) / schedule.share - tile_first / schedule.share + 1;
        return {tile, keys, steps, tile_splits, first == 0};
    }
    mla_run none = {};
    none.tile.first_row = NO_ROW;
    return none;
}

#endif
