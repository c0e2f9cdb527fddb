/* How hopper_gemm.cu divides a product into jobs.
 *
 * A job is BLOCK_ROWS rows of one matrix by one tile of entries, over one split of the columns. If
 * the epilogue is gated, half of those rows are the gate's and half the up projection's. */
#ifndef LOCKSTEP_KERNELS_CUDA_HOPPER_GEMM_JOBS_CUH
#define LOCKSTEP_KERNELS_CUDA_HOPPER_GEMM_JOBS_CUH

#include "kernels/cuda/hopper_ring.cuh"
#include "kernels/cuda/weight_layout.cuh"

constexpr int CONSUMER_WARPS = 2 * WARPGROUP_WARPS, BLOCK_ROWS = CONSUMER_WARPS * STRIP_ROWS;
constexpr int MAX_SPLITS = 8;

/* What the host works out for a launch. */
struct gemm_plan {
    int row_blocks, steps;
    int splits; /* split i stores its sums i * entries rows further on in the output */
    int stages, stage_bytes;
    size_t matrix_bytes;
    unsigned *job_counter;
};

struct gemm_job {
    ls_entry_tile tile; /* its count is 0 when no job is left */
    int row_block, split, first_step, steps;
};

/* Consecutive jobs go through this many tiles and then on to the next rows, so that the blocks that
 * run together find both the weights and the inputs in L2. */
constexpr unsigned SWIZZLE_TILES = 8;

LS_DEVICE gemm_job job_at(const ls_gemm &op, const gemm_plan &plan, unsigned index,
                          unsigned tiles) {
    unsigned run_jobs = SWIZZLE_TILES * plan.row_blocks * plan.splits;
    unsigned first_tile = index / run_jobs * SWIZZLE_TILES, rest = index % run_jobs;
    unsigned run_tiles = LS_MIN(SWIZZLE_TILES, tiles - first_tile);
    int tile = first_tile + rest % run_tiles, first_entry = tile * op.tile_entries;
    int split = rest / run_tiles % plan.splits, row_block = rest / run_tiles / plan.splits;
    int first_step = split * plan.steps / plan.splits;
    ls_entry_tile dense = {0, first_entry, LS_MIN(op.tile_entries, op.entries - first_entry)};
    return {op.tiles ? op.tiles[tile] : dense, row_block, split, first_step,
            (split + 1) * plan.steps / plan.splits - first_step};
}

/* The entry at `index` in a tile, or its last entry if it has no such index. */
LS_DEVICE int entry_at(const ls_gemm &op, const ls_entry_tile &tile, int index) {
    index = tile.first + LS_MIN(index, tile.count - 1);
    return op.order ? op.order[index] : index;
}

/* The matrix rows that the product uses. */
static inline int used_rows(const ls_gemm &op) {
    return op.outputs << (op.epilogue == LS_GEMM_GATE);
}

struct dense_division {
    int tile_entries, splits;
};

/* Chooses a dense product's tiles, and splits its columns (split-K) if it would leave SMs idle. The
 * costs are rough microseconds on an H100: a job's time grows with its entries from about 96 on,
 * and splits take a second launch that reads their sums. */
static inline dense_division divide_dense_product(const ls_cuda *cuda, const ls_gemm &op) {
    int rows = used_rows(op), columns = op.weights.columns;
    size_t sums = (size_t)op.entries * rows;
    int max_splits = LS_MIN(op.scratch_bytes / (sums * sizeof(float)), (size_t)MAX_SPLITS);
    max_splits = rows < op.weights.rows ? 1 : LS_MIN(max_splits, columns / LS_SLAB_COLUMNS);
    dense_division best = {};
    float least_cost = INFINITY;
    for (int tile_entries : {64, 128, (int)LS_GEMM_TILE_ENTRIES}) {
        int jobs = LS_CEIL_DIV(op.entries, tile_entries) * LS_CEIL_DIV(rows, BLOCK_ROWS);
        float job_cost = 6e-5F * (LS_MAX(tile_entries, 96) + 40) * columns;
        for (int splits : {1, LS_MAX(LS_MIN(cuda->sm_count / jobs, max_splits), 1)}) {
            float cost = LS_CEIL_DIV(jobs * splits, cuda->sm_count) * job_cost / splits +
                         (splits > 1 ? 2 + 1.6e-6F * splits * sums : 0);
            if (cost < least_cost) {
                least_cost = cost;
                best = {tile_entries, splits};
            }
        }
    }
    return best;
}

#endif
