/* The experts' two projections for one token, or for so few that they rarely share an expert. Each
 * entry (a token with one of its experts) is a matrix-vector product of its own, so nothing is
 * sorted. Entries that do share an expert read it at the same time, through L2.
 *
 * Layout: there is one block per SM. The blocks go round-robin to the entries, and an entry's
 * blocks divide the strips of its matrix. A block holds the entry's whole input in shared memory,
 * so each warp streams its strip through a ring of its own, without barriers (strip_product.cuh).
 * If there are warps to spare, several take a strip's steps in turn (split-K), and are added in
 * order.
 *
 * The first launch multiplies the prenorm by the gate and up projections, and stores fp32 sums. The
 * second applies the norm's scale, any bias and the gate as it loads them. So a gate row and its up
 * row need not meet in a block, and even a thin slice of the experts spreads over the SMs.
 *
 * The first launch waits for the router before it lets the second start. The second can therefore
 * read the routing and fill its rings while the first runs, in the other half of shared memory.
 *
 * Limited by: the bandwidth of reading the weights once, and the latency of starting to. */
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/norms.cuh"
#include "kernels/cuda/strip_product.cuh"

constexpr int MAX_WARPS = 8, MAX_STAGES = 5;
constexpr int OVERLAP_STAGES = 3; /* the fewest that are worth having two kernels on an SM */

/* Shared memory holds the input, a table of sums as [strip][split][row], and each warp's ring. With
 * a `column_order`, the input is loaded to `loaded_offset`, and gathered from there. */
struct gemv_plan {
    int blocks, warps, splits, stages;
    int loaded_offset, table_offset, ring_offset, ring_bytes;
    bool fits_half_sm;
};

struct gemv_op {
    bool is_gate_up;
    ls_matrix weights; /* the first of the stack, after ls_after_gather */
    size_t matrix_bytes;
    const int32_t *column_order; /* the first matrix's, or NULL */
    int entries, top_k, hidden, expert_width;
    const ls_routed_expert *routed;
    ls_norm norm;
    ls_prenorm prenorm;
    const float *gate_up_bias;
    ls_gate gate;
    float *gate_up;    /* [entry][2 * expert_width] */
    ls_bf16 *products; /* [entry][hidden] */
};

/* An input for strip_product: one vector in shared memory, which stands for all eight tokens. */
template <int COLUMNS>
struct resident_input {
    static constexpr int COPIES = 0;
    const ls_bf16 *next, *current;
    int stride;

    __device__ resident_input(const ls_bf16 *vector, step_sequence steps)
        : next(vector + steps.first * COLUMNS + lane_index() / 8 * 8), current(next),
          stride(steps.stride * COLUMNS) {}

    __device__ void begin_step() {
        __syncwarp();
        current = next;
        next += stride;
    }

    __device__ uint4 fragments(int, int chunk, int) const {
        return load_matrices(current + chunk * CHUNK_COLUMNS);
    }
};

/* A vector's length in shared memory. It has zeros up to the end of the last step. */
LS_INLINE int padded_length(int columns) {
    return LS_ROUND_UP(columns, LS_SLAB_COLUMNS);
}

/* Copies a token's prenorm to shared memory. That shares a round trip to L2 with the load of the
 * routing. */
LS_DEVICE void load_prenorm(const gemv_op &op, int token, ls_bf16 *to) {
    const ls_bf16 *values = op.prenorm.values + token * op.hidden;
#pragma unroll 1
    for (int i = 8 * threadIdx.x; i < padded_length(op.hidden); i += 8 * blockDim.x)
        copy_async(to + i, values + LS_MIN(i, op.hidden - 8), i < op.hidden);
    commit_copies();
    wait_for_copies<0>();
}

/* Returns 1 / RMS of a token's residual, to a whole warp. Like the routing, the prenorm is read
 * before the second launch's wait. */
LS_DEVICE float load_norm_scale(const gemv_op &op, int token) {
    const volatile float *sums = op.prenorm.squares + token * ls_prenorm_sums(op.hidden);
    float squares = 0;
#pragma unroll 4
    for (int i = lane_index(); i < op.hidden / LS_TILE; i += WARP)
        squares += sums[i];
    return norm_scale(op.norm, sum_lanes(squares));
}

/* Waits for the first launch, and writes an entry's gated activations to shared memory. `scale` is
 * the norm's. */
LS_DEVICE void load_activations(const gemv_op &op, int entry, int expert, float scale,
                                ls_bf16 *to) {
    constexpr int LOADS = 4; /* pairs of loads that share one round trip to L2 */
    int quads = op.expert_width / 4, threads = blockDim.x;
    unsigned gates = force_into_register(entry * 2 * quads);
    const float4 *sums = (const float4 *)op.gate_up;
    const float *bias = op.gate_up_bias ? op.gate_up_bias + expert * 2 * op.expert_width : nullptr;
    if (bias && warp_index() == 0)
        prefetch_bytes(bias, 2 * op.expert_width * sizeof *bias);
    auto load = [&](unsigned quad) {
        return map_quads(sums[gates + quad], bias_quad(bias, 4 * quad),
                         [&](float sum, float addend) { return sum * scale + addend; });
    };
    /* The padding has fewer quads than a warp has lanes. */
    if (int at = quads + threadIdx.x; at < padded_length(op.expert_width) / 4)
        ((uint2 *)to)[at] = {};
    wait_for_previous_kernel();
#pragma unroll 1
    for (int first = threadIdx.x; first < quads; first += LOADS * threads) {
        float4 gate[LOADS], up[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            unsigned quad = LS_MIN(first + i * threads, quads - 1);
            gate[i] = load(quad);
            up[i] = load(quad + quads);
        }
        with_gate(op.gate, [&](auto gated) {
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                uint2 activations = pack_bf16x4(map_quads(gate[i], up[i], gated));
                if (first + i * threads < quads)
                    ((uint2 *)to)[first + i * threads] = activations;
            }
        });
    }
}

/* Copies a vector within shared memory, in the order of an expert's stored columns. */
LS_DEVICE void gather_input(const gemv_op &op, int expert, const ls_bf16 *from, ls_bf16 *to) {
    int columns = op.weights.columns;
#pragma unroll 4
    for (int i = threadIdx.x; i < padded_length(columns); i += blockDim.x) {
        int column = i < columns ? op.column_order[expert * columns + i] : LS_NO_COLUMN;
        to[i] = column == LS_NO_COLUMN ? 0 : from[column];
    }
}

/* Adds up the splits of the block's `rows` rows, which start at `first_row`, and stores them. */
LS_DEVICE void store_rows(const gemv_op &op, const float *table, int splits, int entry,
                          int first_row, int rows) {
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        const float *sums = table + row / STRIP_ROWS * splits * STRIP_ROWS + lane_index();
        float sum = 0;
#pragma unroll
        for (int split = 0; split < MAX_WARPS; split++)
            sum += split < splits ? sums[split * STRIP_ROWS] : 0;
        int index = entry * op.weights.rows + first_row + row;
        if (op.is_gate_up)
            op.gate_up[index] = sum;
        else
            op.products[index] = (ls_bf16)pack_bf16(sum, 0);
    }
}

/* The kernel. A warp's first strip is all that it has, unless the block has more strips than warps.
 * The routing is read before the second launch's wait, so its load must bypass L1, which `volatile`
 * ensures. */
template <typename Format>
static __global__ void __launch_bounds__(MAX_WARPS *WARP, 2) gemv(gemv_op op, gemv_plan plan) {
    int entry = blockIdx.x % op.entries, token = force_into_register(entry / op.top_k);
    int block = blockIdx.x / op.entries, blocks = LS_CEIL_DIV(plan.blocks - entry, op.entries);
    int matrix_strips = op.weights.rows / STRIP_ROWS;
    int first_strip = force_into_register(block * matrix_strips / blocks);
    int strips = force_into_register((block + 1) * matrix_strips / blocks - first_strip);
    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    int strip = force_into_register(warp / plan.splits);
    int strip_stride = force_into_register(plan.warps / plan.splits);
    step_sequence steps = {warp - strip * plan.splits, plan.splits};
    ls_bf16 *input = (ls_bf16 *)shared_memory();
    ls_bf16 *loaded = (ls_bf16 *)(shared_memory() + plan.loaded_offset);
    float *table = (float *)(shared_memory() + plan.table_offset);
    char *ring = shared_memory() + plan.ring_offset + warp * plan.ring_bytes;

    if (op.is_gate_up)
        wait_for_previous_kernel();
    launch_dependents();
    int expert = ((const volatile ls_routed_expert *)op.routed)[entry].expert;
    if (op.is_gate_up)
        load_prenorm(op, token, loaded);
    ls_matrix weights = op.weights;
    weights.data = (char *)weights.data + expert * op.matrix_bytes;
    auto start_strip = [&] {
        strip_product<Format, MMA_TOKENS, MAX_STAGES> product(
            ring, {plan.stages, Format::BYTES}, weights, first_strip + LS_MIN(strip, strips - 1),
            steps);
        if (strip < strips)
            product.template start_weights<true>();
        return product;
    };
    auto product = start_strip();
    if (!op.is_gate_up)
        load_activations(op, entry, expert, load_norm_scale(op, token), loaded);
    __syncthreads();
    if (op.column_order) {
        gather_input(op, expert, loaded, input);
        __syncthreads();
    }

    while (strip < strips) {
        resident_input<Format::COLUMNS> vector(input, steps);
        product.multiply(vector);
        float *sums = table + (strip * plan.splits + steps.first) * STRIP_ROWS + lane_index() / 4;
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (lane_index() % 4 == 0)
                sums[8 * j] = product.sum(j, 0, 0);
        __syncwarp();
        strip += strip_stride;
        if (strip < strips)
            product = start_strip();
    }
    __syncthreads();
    store_rows(op, table, plan.splits, entry, first_strip * STRIP_ROWS, strips * STRIP_ROWS);
}

/* Divides a matrix among the blocks and warps, and gives the rings as many stages as fit: in half
 * of an SM if that is enough, and otherwise in all of it. There may be too few to run. */
template <typename Format>
static gemv_plan plan_gemv(const ls_cuda *cuda, const ls_matrix &weights, int entries,
                           bool is_gate_up) {
    int columns = ls_after_gather(weights).columns;
    int strips = weights.rows / STRIP_ROWS, steps = LS_CEIL_DIV(columns, Format::COLUMNS);
    gemv_plan plan = {};
    plan.blocks = LS_MAX(entries, LS_MIN(cuda->sm_count, entries * strips));
    int block_strips = LS_CEIL_DIV(strips, plan.blocks / entries);
    int rounds = LS_CEIL_DIV(block_strips, MAX_WARPS);
    plan.splits = LS_MAX(LS_MIN(MAX_WARPS / block_strips, steps), 1);
    plan.warps = LS_CEIL_DIV(block_strips, rounds) * plan.splits;
    plan.loaded_offset = padded_length(weights.gathered_columns) * sizeof(ls_bf16);
    plan.table_offset = plan.loaded_offset + padded_length(weights.columns) * sizeof(ls_bf16);
    plan.ring_offset = plan.table_offset + block_strips * plan.splits * STRIP_ROWS * sizeof(float);

    auto stages_in = [&](int bytes) {
        return LS_MIN((bytes - plan.ring_offset) / (plan.warps * Format::BYTES), MAX_STAGES);
    };
    plan.stages = stages_in(half_sm_bytes(cuda, is_gate_up));
    plan.fits_half_sm = cuda->supports_pdl && plan.stages >= OVERLAP_STAGES;
    if (!plan.fits_half_sm)
        plan.stages = stages_in(cuda->block_shared_bytes);
    plan.ring_bytes = plan.stages * Format::BYTES;
    return plan;
}

static void launch_gemv(ls_cuda *cuda, gemv_op op, ls_matrix weights, bool is_gate_up) {
    op.is_gate_up = is_gate_up;
    op.weights = ls_after_gather(weights);
    op.matrix_bytes = ls_matrix_bytes(weights);
    op.column_order = weights.column_order;
    with_format(weights, [&](auto format) {
        using Format = typename decltype(format)::type;
        gemv_plan plan = plan_gemv<Format>(cuda, weights, op.entries, is_gate_up);
        launch_shape shape = {plan.blocks, plan.warps * WARP,
                              plan.ring_offset + plan.warps * plan.ring_bytes};
        if (is_gate_up || !plan.fits_half_sm)
            return launch_on_larger_half(cuda, shape, gemv<Format>, op, plan);
        shape.shared_bytes =
            half_sm_bytes(cuda, false); /* so that only one fits beside the first */
        launch_one_block_per_sm(cuda, shape, gemv<Format>, op, plan);
    });
}

static bool fits_shared_memory(const ls_cuda *cuda, ls_matrix weights, int entries) {
    int stages = 0;
    with_format(weights, [&](auto format) {
        using Format = typename decltype(format)::type;
        stages = plan_gemv<Format>(cuda, weights, entries, false).stages;
    });
    return stages >= 2;
}

/* Several tokens must have at least two SMs for each entry, or many SMs would finish early. */
bool ls_experts_gemv_suits(const ls_cuda *cuda, const ls_experts *op) {
    int entries = op->tokens * op->top_k;
    return op->prenorm.values && op->norm.gain &&
           entries <= ls_max_unsorted_entries(op->top_k, op->experts) &&
           (op->tokens == 1 || 2 * entries <= cuda->sm_count) &&
           fits_shared_memory(cuda, op->gate_up, entries) &&
           fits_shared_memory(cuda, op->down, entries);
}

const ls_bf16 *ls_experts_gemv(ls_cuda *cuda, const ls_experts *experts) {
    gemv_op op = {};
    op.entries = experts->tokens * experts->top_k;
    op.top_k = experts->top_k;
    op.hidden = experts->down.rows;
    op.expert_width = experts->down.columns;
    op.routed = experts->routed;
    op.norm = experts->norm;
    op.prenorm = experts->prenorm;
    op.gate_up_bias = experts->gate_up_bias;
    op.gate = experts->gate;
    op.gate_up = (float *)cuda->scratch;
    op.products = (ls_bf16 *)(cuda->scratch + ls_gate_up_bytes(op.entries, op.expert_width));
    launch_gemv(cuda, op, experts->gate_up, /*is_gate_up=*/true);
    launch_gemv(cuda, op, experts->down, /*is_gate_up=*/false);
    return op.products;
}
