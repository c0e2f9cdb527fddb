/* Matrix products for many tokens on Hopper's wgmma, dense or grouped by expert, with weights in
 * any format. ls_gemm in device.h says what is computed, and what entries and tiles are.
 *
 * Layout: each SM has one persistent block, which takes jobs (hopper_gemm_jobs.cuh) from a counter.
 * A producer warpgroup fills a ring of stages. A stage is one step of 64 or 128 columns: a slab of
 * weights (hopper_gemm_slabs.cuh) for each consumer warp, and then the panels of the tile's inputs.
 * Two consumer warpgroups dequantise 16 columns into registers while the 16 before them are being
 * multiplied. The weights are wgmma's A, 32 rows to a warp, and the entries are its N.
 *
 * Which block gets a job depends on timing, but no bit of the job's result does.
 *
 * Limited by: the bandwidth of reading the weights with a few dozen entries for each matrix. With
 * hundreds, the tensor cores, or for FP8 the instructions that dequantise. */
#include "kernels/cuda/hopper_gemm_slabs.cuh"
#include "kernels/cuda/hopper_gemm_store.cuh"

constexpr int THREADS = CONSUMER_WARPS * WARP + WARPGROUP_THREADS;
constexpr int CONSUMER_REGISTERS = 224, PRODUCER_REGISTERS = 56;
constexpr int MAX_STAGES = 8, PRODUCER_BARRIER = 1;

/* A job takes at least one stage, so the producer is never this many jobs ahead of a consumer. */
constexpr int JOB_SLOTS = 2 * MAX_STAGES;

using position = ring_position<MAX_STAGES>;

/* The start of a block's shared memory. The stages follow it. */
struct block_header {
    transpose_buffer buffers[CONSUMER_WARPS];
    uint64_t full[MAX_STAGES], empty[MAX_STAGES];
    gemm_job jobs[JOB_SLOTS];
};
constexpr int STAGES_OFFSET = LS_ROUND_UP(sizeof(block_header), 8 * PANEL_ROW_BYTES);

LS_DEVICE char *stage_at(block_header &shared, const gemm_plan &plan, position place) {
    return (char *)&shared + STAGES_OFFSET + place.stage * plan.stage_bytes;
}

/* Copies a tile's input vectors. The producer warpgroup copies 16 entries at a time, and eight
 * lanes share an entry's row of a panel. */
template <typename Slab>
struct input_source {
    static constexpr int ROUND_ENTRIES = 16, ROUNDS = LS_GEMM_TILE_ENTRIES / ROUND_ENTRIES;
    int row, piece = lane_index() % 8;
    int entries_left; /* from the thread's row on */
    /* Where the thread's vectors start, in 16-byte pieces. Pointers would take twice the registers.
     */
    unsigned starts[ROUNDS];

    __device__ __forceinline__ input_source(const ls_gemm &op, const ls_entry_tile &tile, int warp)
        : row(warp * 4 + lane_index() / 8), entries_left(force_into_register(tile.count - row)) {
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
            starts[i] = entry_at(op, tile, ROUND_ENTRIES * i + row);
#pragma unroll
        for (unsigned &start : starts)
            start = start / op.entries_per_input * (op.weights.columns / PIECE_COLUMNS);
    }

    /* Starts copying a step's columns to a stage's panels. Those past the end of a vector become
     * zeros, and rows past the tile's entries keep what they held. The targets are forced into
     * registers, or the compiler works each one out again for every copy. */
    __device__ __forceinline__ void copy(char *panels, const ls_gemm &op, int step) const {
        constexpr int PANELS = Slab::COLUMNS / PANEL_COLUMNS;
        int column = step * Slab::COLUMNS + piece * PIECE_COLUMNS;
        int columns_left = force_into_register(op.weights.columns - column);
        const uint4 *from = (const uint4 *)(op.input + column);
        uint32_t targets[PANELS];
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            targets[panel] = force_into_register(shared_address(panels) +
                                                 panel * op.tile_entries * PANEL_ROW_BYTES +
                                                 panel_offset(row, piece));
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++)
                if (ROUND_ENTRIES * i < entries_left)
                    copy_async(
                        shared_pointer_to(targets[panel] + i * ROUND_ENTRIES * PANEL_ROW_BYTES),
                        from + starts[i] + panel * (PANEL_COLUMNS / PIECE_COLUMNS),
                        panel * PANEL_COLUMNS < columns_left);
    }
};

/* The strip in slab `slab` of a job's stages. With a gate, an even slab is a strip of the gate, and
 * the next one is the same strip of the up projection. Slabs past the outputs repeat the last
 * strip. */
template <bool GATED>
LS_DEVICE unsigned strip_of(const ls_gemm &op, const gemm_job &job, int slab) {
    unsigned strip =
        LS_MIN((job.row_block * CONSUMER_WARPS + slab) >> GATED, op.outputs / STRIP_ROWS - 1);
    return (op.first_output + (GATED ? slab % 2 * op.weights.rows / 2 : 0)) / STRIP_ROWS + strip;
}

/* An empty stage tells the consumers that no job is left. The producer then waits until they have
 * released it, so that it does not exit with copies in flight. */
LS_DEVICE void announce_the_end(block_header &shared, position place) {
    uint32_t full = place.mbarrier(shared_address(shared.full));
    place.wait(shared_address(shared.empty));
    if (lane_index() == 0)
        mbarrier_arrive(full);
    mbarrier_arrive_after_copies(full);
    position{place.stage, place.parity ^ 1}.wait(shared_address(shared.empty));
}

/* The producer's loop. Each of its warps copies two slabs. A block's first job is its own index,
 * and its later ones come from the counter. Every job increments the counter once, so it ends at 0
 * again. A dense product starts to copy weights before the previous kernel has ended. */
template <typename Slab, bool GATED>
LS_DEVICE void produce(block_header &shared, const ls_gemm &op, const gemm_plan &plan, int warp) {
    if (op.tiles)
        wait_for_previous_kernel();
    unsigned tiles = op.tiles ? *op.tile_count : LS_CEIL_DIV(op.entries, op.tile_entries);
    unsigned jobs = tiles * plan.row_blocks * plan.splits, taken = 0;
    bool is_leader = warp == 0 && lane_index() == 0;
    position place = {0, 1};
    for (unsigned round = 0;; round++) {
        gemm_job &slot = shared.jobs[round % JOB_SLOTS];
        if (is_leader) {
            unsigned index = round == 0 ? blockIdx.x : gridDim.x + taken;
            slot = index < jobs ? job_at(op, plan, index, tiles) : gemm_job{};
        }
        named_barrier_sync(PRODUCER_BARRIER, WARPGROUP_THREADS);
        gemm_job job = slot;
        if (job.tile.count == 0)
            return announce_the_end(shared, place);
        ls_matrix matrix = op.weights;
        matrix.data = (char *)matrix.data + job.tile.matrix * plan.matrix_bytes;
        input_source<Slab> inputs(op, job.tile, warp);
        int end = job.first_step + job.steps;
#pragma unroll 1
        for (int step = job.first_step; step < end; step++, place = place.next(plan.stages)) {
            char *stage = stage_at(shared, plan, place);
            uint32_t full = place.mbarrier(shared_address(shared.full));
            place.wait(shared_address(shared.empty));
            if (lane_index() == 0)
                mbarrier_arrive_expecting(full, 2 * Slab::BULK_BYTES);
#pragma unroll
            for (int i = 0; i < 2; i++)
                Slab::copy(stage + (2 * warp + i) * Slab::BYTES, matrix,
                           strip_of<GATED>(op, job, 2 * warp + i), step, full);
            if (step == job.first_step)
                wait_for_previous_kernel();
            inputs.copy(stage + CONSUMER_WARPS * Slab::BYTES, op, step);
            mbarrier_arrive_after_copies(full);
            /* Taking the next job one step early hides the atomic's latency. */
            if (is_leader && step == LS_MAX(end - 2, job.first_step))
                taken = atomicInc(plan.job_counter, jobs - 1);
        }
    }
}

LS_DEVICE void release_stage(block_header &shared, position place) {
    if (lane_index() == 0)
        mbarrier_arrive(place.mbarrier(shared_address(shared.empty)));
}

/* The main loop, over a job's steps, with the least N that covers its entries. A warp has both
 * halves of its slab, or with a gate the same half of two slabs. No wgmma stays in flight from one
 * step to the next, since ptxas 13.0 would then serialise them all. */
template <typename Slab, bool GATED, int N = LS_GEMM_TILE_ENTRIES>
LS_DEVICE void multiply(block_header &shared, job_sums &all_sums, const ls_gemm &op,
                        const gemm_plan &plan, int entries, int steps, position &place, int warp) {
    if constexpr (N > LS_GEMM_ENTRY_MULTIPLE)
        if (entries <= N - LS_GEMM_ENTRY_MULTIPLE)
            return multiply<Slab, GATED, N - LS_GEMM_ENTRY_MULTIPLE>(shared, all_sums, op, plan,
                                                                     entries, steps, place, warp);
    constexpr int FRAGMENTS = Slab::COLUMNS / 16;
    auto sums = [&](int i) -> float(&)[N / 2] { return (float(&)[N / 2]) all_sums[i]; };
#pragma unroll 1
    for (; steps > 0; steps--, place = place.next(plan.stages)) {
        const char *stage = stage_at(shared, plan, place);
        const char *slab = stage + (GATED ? warp & ~1 : warp) * Slab::BYTES;
        uint32_t panels = shared_address(stage) + CONSUMER_WARPS * Slab::BYTES;
        place.wait(shared_address(shared.full));
        Slab halves[2] = {{slab, GATED ? warp % 2 : 0},
                          {slab + GATED * Slab::BYTES, GATED ? warp % 2 : 1}};
        fence_proxy_async();
        uint4 a[2][2]; /* one pair is written while the other is in flight */
#pragma unroll
        for (int k = 0; k < FRAGMENTS; k++) {
            uint64_t b = wgmma_panel_descriptor(panels + k / 4 * op.tile_entries * PANEL_ROW_BYTES +
                                                k % 4 * 32);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                a[k % 2][i] = halves[i].fragment(k);
                pin_fragment(a[k % 2][i]);
            }
            wgmma_fence();
            wgmma(sums(0), a[k % 2][0], b);
            wgmma(sums(1), a[k % 2][1], b);
            wgmma_commit();
            k + 1 < FRAGMENTS ? wgmma_wait<1>() : wgmma_wait<0>();
        }
        release_stage(shared, place);
    }
}

/* A consumer warp's loop. A job's first stage also tells it that the job is in its slot. The
 * shuffles tell the compiler that a whole warp goes one way. */
template <typename Slab, bool GATED>
LS_DEVICE void consume(block_header &shared, const ls_gemm &op, const gemm_plan &plan, int warp) {
    wait_for_previous_kernel();
    position place = {0, 0};
    for (unsigned round = 0;; round++) {
        place.wait(shared_address(shared.full));
        const gemm_job &job = shared.jobs[round % JOB_SLOTS];
        int entries = __shfl_sync(ALL_LANES, job.tile.count, 0);
        if (entries == 0)
            return release_stage(shared, place);
        job_sums sums = {};
        pin_accumulators(sums);
        multiply<Slab, GATED>(shared, sums, op, plan, entries, __shfl_sync(ALL_LANES, job.steps, 0),
                              place, warp);
        pin_accumulators(sums);
        if (GATED || op.epilogue == LS_GEMM_STORE_BF16)
            store_sums<GATED, ls_bf16>(op, job, sums, shared.buffers[warp], warp);
        else
            store_sums<false, float>(op, job, sums, shared.buffers[warp], warp);
    }
}

template <typename Slab, bool GATED>
static __global__ void __launch_bounds__(THREADS, 1) hopper_gemm(ls_gemm op, gemm_plan plan) {
    int warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    /* Without this shuffle, ptxas reads a special register for the address in every step. */
    block_header &shared = *(block_header *)shared_pointer_to(
        __shfl_sync(ALL_LANES, shared_address(swizzled_shared_memory()), 0));
    launch_dependents();
    if (threadIdx.x < MAX_STAGES) {
        /* Each producer thread arrives after its copies, and each warp with its bulk bytes. */
        mbarrier_init(shared_address(shared.full + threadIdx.x),
                      WARPGROUP_THREADS + WARPGROUP_WARPS);
        mbarrier_init(shared_address(shared.empty + threadIdx.x), CONSUMER_WARPS);
        fence_proxy_async();
    }
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        decrease_registers<PRODUCER_REGISTERS>();
        produce<Slab, GATED>(shared, op, plan, warp - CONSUMER_WARPS);
    } else {
        increase_registers<CONSUMER_REGISTERS>();
        consume<Slab, GATED>(shared, op, plan, warp);
    }
}

template <typename Slab>
static void launch_gemm(ls_cuda *cuda, const ls_gemm &op, int splits) {
    static_assert(CONSUMER_WARPS * Slab::BYTES % (8 * PANEL_ROW_BYTES) == 0,
                  "the swizzle's alignment");
    gemm_plan plan = {};
    plan.row_blocks = LS_CEIL_DIV(used_rows(op), BLOCK_ROWS);
    plan.steps = LS_CEIL_DIV(op.weights.columns, Slab::COLUMNS);
    plan.splits = splits;
    plan.stage_bytes =
        CONSUMER_WARPS * Slab::BYTES + op.tile_entries * Slab::COLUMNS * sizeof(ls_bf16);
    plan.stages = LS_MIN((cuda->block_shared_bytes - STAGES_OFFSET) / plan.stage_bytes, MAX_STAGES);
    plan.matrix_bytes = ls_matrix_bytes(op.weights);
    plan.job_counter = cuda->arrival_counters + LS_ARRIVAL_COUNTERS - 1;
    auto kernel = op.epilogue == LS_GEMM_GATE ? hopper_gemm<Slab, true> : hopper_gemm<Slab, false>;
    launch(cuda, {cuda->sm_count, THREADS, STAGES_OFFSET + plan.stages * plan.stage_bytes}, kernel,
           op, plan);
}

using gemm_launcher = void (*)(ls_cuda *, const ls_gemm &, int splits);

/* Returns NULL for FP8 in groups of 32 columns, which is too rare to be worth a kernel. */
static gemm_launcher launcher_for(const ls_matrix &weights) {
    int group = weights.group_columns;
    switch (weights.format) {
    case LS_FORMAT_FP8:
        if (weights.has_block_scales)
            return launch_gemm<fp8_slab<true>>;
        return group >= fp8_slab<false>::COLUMNS ? launch_gemm<fp8_slab<false>> : nullptr;
    case LS_FORMAT_INT4:
        return group == 32   ? launch_gemm<four_bit_slab<int4_group, 32>>
               : group == 64 ? launch_gemm<four_bit_slab<int4_group, 64>>
                             : launch_gemm<four_bit_slab<int4_group, 128>>;
    case LS_FORMAT_MXFP4:
        return launch_gemm<four_bit_slab<mxfp4_group, 32>>;
    default:
        return launch_gemm<bf16_slab>;
    }
}

bool ls_hopper_gemm_suits(const ls_cuda *cuda, ls_matrix weights) {
    return cuda->use_hopper_gemm && !cuda->base.deterministic && weights.rows > 0 &&
           ls_after_gather(weights).columns > 0 && launcher_for(weights);
}

void ls_hopper_gemm(ls_cuda *cuda, const ls_gemm *given) {
    ls_gemm op = *given;
    if (op.entries == 0 || op.outputs == 0)
        return;
    int splits = 1;
    if (!op.tiles) {
        dense_division division = divide_dense_product(cuda, op);
        op.tile_entries = division.tile_entries;
        splits = division.splits;
    }
    if (splits == 1)
        return launcher_for(op.weights)(cuda, op, 1);

    ls_gemm partial = op;
    partial.epilogue = LS_GEMM_STORE_FP32;
    partial.output = op.scratch;
    partial.outputs = partial.output_stride = op.weights.rows;
    launcher_for(op.weights)(cuda, partial, splits);
    launch(cuda, {LS_CEIL_DIV(op.entries * op.outputs, 4 * FINISH_THREADS), FINISH_THREADS},
           finish_split_k, op, splits);
}
