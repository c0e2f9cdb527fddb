/* Grouped GEMM on mma.sync: multiplies each matrix of a stack by its own input vectors. It serves
 * the experts, and MLA's per-head projections.
 *
 * An entry is one input vector for one matrix, and a tile is a run of entries with the same matrix.
 *
 * Layout: a block takes a tile of up to 16, 32 or 64 entries, and four strips of their matrix, one
 * for each warp (strip_product.cuh). In a gated product, those are two strips of the gate and the
 * same two of the up projection. Several blocks share an SM, so that some stream
 * weights while others start or finish. The blocks of one matrix are adjacent in the grid, so a
 * second tile finds the weights in L2.
 *
 * One warp adds up all of an output's terms, so the sum depends on neither the tile's size nor its
 * other entries. Only per-head projections with few rows use split-K: a block then has one strip,
 * whose steps its warps take in turn.
 *
 * Limited by: with few entries per matrix, the bandwidth of reading the matrices that have any.
 * With hundreds, L2's bandwidth: in bf16 a block reads 24 KiB for 128 x 64 x 64 multiply-adds. */
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/norms.cuh"
#include "kernels/cuda/strip_product.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, BLOCK_ROWS = WARPS * STRIP_ROWS;

/* Without `tiles`, every matrix takes all the entries, and has its own inputs and outputs. */
struct grouped_op : ls_gemm {
    size_t matrix_bytes;
    size_t input_stride, input_matrix_stride, output_entry_stride, output_matrix_stride;
    int stages;
};

/* Shared memory holds the numbers of the tile's entries, and then the ring. A stage has each
 * split's input, and then each warp's slab. In the end, the table of sums replaces the ring. */
template <typename WeightFormat, int TILE_ENTRIES, int BLOCK_STRIPS>
struct grouped_shape {
    using Format = WeightFormat;
    static constexpr int ENTRIES = TILE_ENTRIES, STRIPS = BLOCK_STRIPS, SPLITS = WARPS / STRIPS;
    using Input = staged_input<Format::COLUMNS, ENTRIES, STRIPS>;
    static constexpr int RING_OFFSET = LS_LARGE_TILE_ENTRIES * sizeof(int);
    static constexpr int STAGE_BYTES = SPLITS * Input::BYTES + WARPS * Format::BYTES;
    /* A large tile spends so long on a step that two stages will do. With scales to apply, it needs
     * more registers than three blocks on an SM could have. */
    static constexpr bool IS_LARGE = ENTRIES == LS_LARGE_TILE_ENTRIES;
    static constexpr int MIN_STAGES = IS_LARGE ? 2 : 3, MAX_STAGES = MIN_STAGES + 1;
    static constexpr int BLOCKS_PER_SM = IS_LARGE && Format::SCALE_COLUMNS ? 2 : 3;
    /* The table is [split][entry][PITCH]. */
    static constexpr int PITCH = STRIPS * STRIP_ROWS + 4;
    static constexpr int TABLE_BYTES = SPLITS * ENTRIES * PITCH * sizeof(float);
};

/* Returns the block's tile, which has no entries if the routing left it unused. The sort's results
 * may be read before the wait (see ls_cuda_grouped_gemm), so their loads must bypass L1, which
 * `volatile` ensures. */
LS_DEVICE ls_entry_tile find_tile(const grouped_op &op) {
    if (op.tiles) {
        const volatile ls_entry_tile &tile = op.tiles[blockIdx.y];
        return {tile.matrix, tile.first, tile.count};
    }
    int first = blockIdx.y * op.tile_entries;
    return {(int)blockIdx.z, first, LS_MIN(op.tile_entries, op.entries - first)};
}

/* The entry at `index` in a tile, or the tile's last entry if it has fewer. */
LS_DEVICE int entry_at(const grouped_op &op, const ls_entry_tile &tile, int index) {
    index = tile.first + LS_MIN(index, tile.count - 1);
    return op.order ? ((const volatile int *)op.order)[index] : index;
}

/* The matrix's strip that is number `index` of the block's `strips`. Past the end of the outputs
 * it is their last strip again, whose second copy is not stored. */
LS_DEVICE int strip_at(const grouped_op &op, bool gated, int strips, int index) {
    int output_strips = strips >> gated, last = op.outputs / STRIP_ROWS - 1;
    int strip = op.first_output / STRIP_ROWS +
                LS_MIN((int)blockIdx.x * output_strips + (index & (output_strips - 1)), last);
    return index < output_strips ? strip : strip + op.weights.rows / 2 / STRIP_ROWS;
}

/* Adds up the splits, applies any bias and gate, and stores the outputs, four for each thread. */
template <typename Shape>
LS_DEVICE void store_outputs(const grouped_op &op, bool gated, const ls_entry_tile &tile,
                             const int *entries, const float *table) {
    constexpr int ROWS = Shape::STRIPS * STRIP_ROWS;
    int outputs = ROWS >> gated, place = 4 * threadIdx.x & (outputs - 1);
    int output = blockIdx.x * outputs + place;
    if (output >= op.outputs)
        return;
    ls_bf16 *to = (ls_bf16 *)op.output + tile.matrix * op.output_matrix_stride + output;
    int gate_row = tile.matrix * op.weights.rows + output;
    float4 gate_bias = bias_quad(op.gate_up_bias, gate_row);
    float4 up_bias = bias_quad(op.gate_up_bias, gate_row + op.weights.rows / 2);
    auto add = [](float4 a, float4 b) {
        return map_quads(a, b, [](float x, float y) { return x + y; });
    };
#pragma unroll 2
    for (int i = (4 * threadIdx.x << gated) / ROWS; i < tile.count;
         i += 4 * THREADS / ROWS << gated) {
        const float *sums = table + i * Shape::PITCH + place;
        float4 y = *(const float4 *)sums;
#pragma unroll
        for (int split = 1; split < Shape::SPLITS; split++)
            y = add(y, *(const float4 *)(sums + split * Shape::ENTRIES * Shape::PITCH));
        if (gated)
            with_gate(op.gate, [&](auto gate) {
                y = map_quads(add(y, gate_bias), add(*(const float4 *)(sums + ROWS / 2), up_bias),
                              gate);
            });
        *(uint2 *)(to + entries[i] * op.output_entry_stride) = pack_bf16x4(y);
    }
}

/* The grid is [matrix, if there are no tiles][tile][block of rows]. A gated product waits for the
 * sort before it lets the next kernel start. All others load weights before their wait. */
template <typename Shape>
static __global__ void __launch_bounds__(THREADS, Shape::BLOCKS_PER_SM) grouped(grouped_op op) {
    using Format = typename Shape::Format;
    using Input = typename Shape::Input;
    bool gated = Shape::SPLITS == 1 && op.epilogue == LS_GEMM_GATE;
    if (gated)
        wait_for_previous_kernel();
    launch_dependents();
    ls_entry_tile tile = find_tile(op);
    if (tile.count == 0)
        return wait_for_previous_kernel();

    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    int split = Shape::SPLITS > 1 ? warp : 0, strip = Shape::SPLITS > 1 ? 0 : warp;
    int *entries = (int *)shared_memory();
    char *ring = shared_memory() + Shape::RING_OFFSET;
    step_sequence steps = {split, Shape::SPLITS};
    ls_matrix weights = op.weights;
    weights.data = (char *)weights.data + tile.matrix * op.matrix_bytes;
    int own_entry = entry_at(op, tile, threadIdx.x);
    strip_product<Format, Shape::ENTRIES, Shape::MAX_STAGES> product(
        ring + Shape::SPLITS * Input::BYTES + warp * Format::BYTES, {op.stages, Shape::STAGE_BYTES},
        weights, strip_at(op, gated, Shape::STRIPS, strip), steps);
    product.start_weights();

    /* Offsets have 32 bits, so consecutive rows, which may lie far apart, count from the first. */
    if (threadIdx.x < Shape::ENTRIES)
        entries[threadIdx.x] = own_entry;
    __syncthreads();
    int first_row = op.order ? 0 : tile.first;
    Input input(ring + split * Input::BYTES, {1, Shape::STRIPS, strip}, steps,
                op.input + first_row * op.input_stride + tile.matrix * op.input_matrix_stride,
                [&](int i) {
                    int row = (unsigned)entries[i] / op.entries_per_input - first_row;
                    return i < tile.count ? row * (int)op.input_stride : -1;
                });
    wait_for_previous_kernel();
    product.start_input(input);
    product.multiply(input);

    __syncthreads();
    float *table = (float *)ring;
    product.store_sums(table + split * Shape::ENTRIES * Shape::PITCH + strip * STRIP_ROWS,
                       Shape::PITCH);
    __syncthreads();
    store_outputs<Shape>(op, gated, tile, entries, table);
}

/* Sizes the ring and launches the kernel. Stages that a short matrix would never fill get no
 * memory, so that more blocks fit on an SM. */
template <typename Shape>
static void launch_grouped(ls_cuda *cuda, grouped_op op, int tiles, int matrices) {
    int room_bytes = cuda->sm_shared_bytes / Shape::BLOCKS_PER_SM - cuda->reserved_shared_bytes -
                     Shape::RING_OFFSET;
    op.stages = Shape::MAX_STAGES * Shape::STAGE_BYTES <= room_bytes ? Shape::MAX_STAGES
                                                                     : Shape::MIN_STAGES;
    op.matrix_bytes = ls_matrix_bytes(op.weights);
    op.tile_entries = Shape::ENTRIES;
    int steps = LS_CEIL_DIV(op.weights.columns, Shape::SPLITS * Shape::Format::COLUMNS);
    int ring_bytes = LS_MAX(LS_MIN(op.stages, steps) * Shape::STAGE_BYTES, Shape::TABLE_BYTES);
    int rows = op.outputs << (op.epilogue == LS_GEMM_GATE);
    dim3 blocks(LS_CEIL_DIV(rows, Shape::STRIPS * STRIP_ROWS), tiles, matrices);
    launch(cuda, {blocks, THREADS, Shape::RING_OFFSET + ring_bytes}, grouped<Shape>, op);
}

static void launch_for_tiles(ls_cuda *cuda, const grouped_op &op, int tiles, int matrices) {
    with_format(op.weights, [&](auto format) {
        using Format = typename decltype(format)::type;
        auto launcher = op.tile_entries == LS_SMALL_TILE_ENTRIES
                            ? launch_grouped<grouped_shape<Format, LS_SMALL_TILE_ENTRIES, WARPS>>
                        : op.tile_entries == LS_MEDIUM_TILE_ENTRIES
                            ? launch_grouped<grouped_shape<Format, LS_MEDIUM_TILE_ENTRIES, WARPS>>
                            : launch_grouped<grouped_shape<Format, LS_LARGE_TILE_ENTRIES, WARPS>>;
        launcher(cuda, op, tiles, matrices);
    });
}

void ls_cuda_grouped_gemm(ls_cuda *cuda, const ls_gemm *product, int max_tiles) {
    grouped_op op = {
        *product, 0, (size_t)product->weights.columns, 0, (size_t)product->output_stride, 0, 0};
    launch_for_tiles(cuda, op, max_tiles, 1);
}

/* Multiplies each head's vectors by that head's matrix: a grouped GEMM in which every matrix takes
 * all the rows. It takes the largest tiles that the rows need and that still fill the GPU. If even
 * the smallest do not, and a warp's first stages would not hold its strip, it uses split-K. That
 * changes the order of the sums, so a deterministic device never does. */
void ls_cuda_per_head(ls_device *device, const ls_per_head *heads) {
    ls_cuda *cuda = ls_cuda_of(device);
    if (heads->rows == 0 || heads->heads == 0 || heads->weights.rows == 0)
        return;
    grouped_op op = {};
    op.weights = heads->weights;
    op.outputs = heads->weights.rows;
    op.entries = heads->rows;
    op.entries_per_input = 1;
    op.input = heads->input.data;
    op.input_stride = heads->input.row_stride;
    op.input_matrix_stride = heads->input.head_stride;
    op.epilogue = LS_GEMM_STORE_BF16;
    op.output = heads->output.data;
    op.output_entry_stride = heads->output.row_stride;
    op.output_matrix_stride = heads->output.head_stride;

    auto tiles = [&] { return LS_CEIL_DIV(op.entries, op.tile_entries); };
    auto fills_gpu = [&] {
        return heads->heads * tiles() * LS_CEIL_DIV(op.outputs, BLOCK_ROWS) >= cuda->sm_count;
    };
    op.tile_entries = LS_LARGE_TILE_ENTRIES;
    while (op.tile_entries > LS_SMALL_TILE_ENTRIES &&
           (op.entries <= op.tile_entries / 2 || !fills_gpu()))
        op.tile_entries /= 2;
    using Split = grouped_shape<bf16_format, LS_SMALL_TILE_ENTRIES, 1>;
    if (!device->deterministic && !fills_gpu() &&
        op.weights.columns >= Split::MIN_STAGES * bf16_format::COLUMNS)
        launch_grouped<Split>(cuda, op, tiles(), heads->heads);
    else
        launch_for_tiles(cuda, op, tiles(), heads->heads);
}
