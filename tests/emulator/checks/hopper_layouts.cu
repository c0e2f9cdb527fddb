/* Compares hopper_primitives.cuh, real or emulated, bit for bit with a plain model of wgmma's
 * addresses, fragments and rounding. The model agreed with an H100 on 3.9 million results. */
#include "tests/emulator/checks/hopper_layouts.h"

#include <math.h>

#include "kernels/cuda/hopper_primitives.cuh"
#include "kernels/cuda/kernel.cuh"
#include "tests/emulator/checks/gpu.h"

constexpr int WARPGROUP = 4 * WARP, IMAGE_BYTES = 40 << 10, ATOM_BYTES = 256;

bool is_hopper() {
    cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, 0) == cudaSuccess && properties.major == 9;
}

/* Runs one block on a copy of `data` in device memory, and copies the result back. */
template <typename Data>
static void run_on_copy(void (*kernel)(Data *), int threads, int shared_bytes, Data *data) {
    ls_error error;
    void *memory = ON_GPU(allocate, sizeof *data, &error);
    void *staging = ON_GPU(allocate_staging, sizeof *data, &error);
    if (CHECK(memory && staging, "out of memory")) {
        memcpy(staging, data, sizeof *data);
        ON_GPU(upload, memory, staging, sizeof *data);
        launch_serialised(ls_cuda_of(gpu.device), {1, threads, shared_bytes}, kernel,
                          (Data *)memory);
        ON_GPU(download, staging, memory, sizeof *data);
        CHECK(download_and_wait(), "the kernel failed");
        memcpy(data, staging, sizeof *data);
    }
    ON_GPU(release, memory, sizeof *data);
    ON_GPU(release_staging, staging, sizeof *data);
}

/* Where an operand lies in shared memory, in bytes. */
struct operand_layout {
    int start, stride, leading;
};

struct alignas(16) trial {
    ls_bf16 image[IMAGE_BYTES / 2]; /* of shared memory */
    ls_bf16 a_registers[WARPGROUP][8];
    float d[WARPGROUP][128];
    operand_layout a, b;
    bool accumulate;
};

template <int COLUMNS, bool TRANSPOSED, bool A_IS_SHARED>
static __global__ void multiply(trial *op) {
    uint4 *image = (uint4 *)swizzled_shared_memory();
    for (int i = threadIdx.x; i < IMAGE_BYTES / 16; i += WARPGROUP)
        image[i] = ((const uint4 *)op->image)[i];
    fence_proxy_async();
    __syncthreads();
    auto describe = [=](operand_layout of) {
        return wgmma_descriptor(shared_address(image) + of.start, of.stride, of.leading);
    };
    uint64_t a = describe(op->a), b = describe(op->b);
    uint4 a_registers = *(const uint4 *)op->a_registers[threadIdx.x];
    bool accumulate = op->accumulate;
    float d[COLUMNS / 2];
    memcpy(d, op->d[threadIdx.x], sizeof d);
    pin_accumulators(d);
    wgmma_fence();
    if (A_IS_SHARED)
        wgmma<TRANSPOSED>(d, a, b, accumulate);
    else
        wgmma<TRANSPOSED>(d, a_registers, b, accumulate);
    wgmma_commit();
    wgmma_wait<0>();
    pin_accumulators(d);
    memcpy(op->d[threadIdx.x], d, sizeof d);
}

/* Element (n, k) of an operand in shared memory, n being a's row or d's column. */
static float model_element(const trial &op, operand_layout of, bool transposed, int n, int k) {
    int at =
        of.start + (transposed ? n / 16 * of.leading + k / 8 * of.stride + k % 8 * 32 + n % 16 * 2
                               : n / 8 * of.stride + n % 8 * 32 + 2 * k);
    return ls_from_bf16(op.image[(at ^ (at >> 3 & 16)) / 2]);
}

/* Where a thread's accumulator i lies in d, and likewise half i of its registers of a. */
static int model_row(int thread, int i) {
    return thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
}

static int model_column(int thread, int i) {
    return i / 4 * 8 + thread % 4 * 2 + i % 2;
}

/* d + a . b, for normal numbers and zeros. The products are exact. All 17 terms are truncated 25
 * bits below the largest exponent, a product's being the sum of its factors'. Their exact sum is
 * truncated to fp32. Zero times NaN is NaN. */
static float model_dot(float d, const float *a, const float *b) {
    double plain = d;
    for (int k = 0; k < 16; k++)
        plain += (double)a[k] * b[k];
    if (!isfinite(plain))
        return plain;
    int top = d != 0 ? ilogbf(d) : -300;
    for (int k = 0; k < 16; k++)
        if (a[k] != 0 && b[k] != 0)
            top = LS_MAX(top, ilogbf(a[k]) + ilogbf(b[k]));
    double unit = ldexp(1, top - 25), units = trunc(d / unit);
    for (int k = 0; k < 16; k++)
        units += trunc((double)a[k] * b[k] / unit);
    float nearest = units * unit;
    return fabs(nearest) > fabs(units * unit) ? nextafterf(nearest, 0) : nearest;
}

/* Any number from 2^-8 to 2^8 of either sign, and a rare zero or NaN. */
static ls_bf16 random_element() {
    if (random_between(0, 999) == 0)
        return ls_to_bf16(NAN);
    if (random_between(0, 15) == 0)
        return 0;
    return random_between(0, 1) << 15 | (ls_to_bf16(0x1p-8F) + random_between(0, 16 * 128 - 1));
}

/* Even 256 columns stay inside the image. */
static operand_layout random_layout() {
    return {ATOM_BYTES * random_between(0, 30), ATOM_BYTES * random_between(1, 4),
            ATOM_BYTES * random_between(1, 8)};
}

static void check_form(void (*kernel)(trial *), int columns, bool transposed, bool a_is_shared,
                       bool accumulate) {
    static trial before, after;
    before.a = random_layout(), before.b = random_layout(), before.accumulate = accumulate;
    for (ls_bf16 &element : before.image)
        element = random_element();
    float a[64][16], b[256][16];
    for (int thread = 0; thread < WARPGROUP; thread++) {
        for (int i = 0; i < 8; i++) {
            int row = model_row(thread, i), k = model_column(thread, i);
            ls_bf16 element = before.a_registers[thread][i] = random_element();
            a[row][k] = a_is_shared ? model_element(before, before.a, false, row, k)
                                    : ls_from_bf16(element);
        }
        for (int i = 0; i < columns / 2; i++)
            before.d[thread][i] = ls_from_bf16(random_element()) * random_between(1, 99999) * 1e-3F;
    }
    for (int i = 0; i < columns * 16; i++)
        b[i / 16][i % 16] = model_element(before, before.b, transposed, i / 16, i % 16);

    after = before;
    run_on_copy(kernel, WARPGROUP, IMAGE_BYTES, &after);
    int differences = 0;
    for (int thread = 0; thread < WARPGROUP; thread++)
        for (int i = 0; i < columns / 2; i++) {
            float result = after.d[thread][i];
            float expected = model_dot(accumulate ? before.d[thread][i] : 0,
                                       a[model_row(thread, i)], b[model_column(thread, i)]);
            differences += result != expected && !(isnan(result) && isnan(expected));
        }
    CHECK(differences == 0,
          "%d results differ: %d columns, transposed %d, shared a %d, accumulate %d", differences,
          columns, transposed, a_is_shared, accumulate);
}

template <int COLUMNS>
static void check_forms() {
    for (int accumulate = 0; accumulate < 2; accumulate++) {
        check_form(multiply<COLUMNS, false, false>, COLUMNS, false, false, accumulate);
        check_form(multiply<COLUMNS, false, true>, COLUMNS, false, true, accumulate);
        check_form(multiply<COLUMNS, true, false>, COLUMNS, true, false, accumulate);
        check_form(multiply<COLUMNS, true, true>, COLUMNS, true, true, accumulate);
    }
}

void wgmma_follows_the_model() {
    check_forms<32>();
    check_forms<64>();
    check_forms<128>();
    check_forms<256>();
}

constexpr int STAGES = 2, STEPS = 9, CONSUMERS = 2 * WARPGROUP,
              RING_THREADS = CONSUMERS + WARPGROUP;

struct alignas(16) ring_data {
    uint32_t sent[STEPS][CONSUMERS], received[STEPS][CONSUMERS];
};

struct ring_memory {
    uint32_t stages[STAGES][CONSUMERS];
    uint64_t full[STAGES], empty[STAGES];
};

/* Two warps each copy half of every step, one with each kind of bulk copy. */
LS_DEVICE void produce(const ring_data &data, ring_memory &ring, int half) {
    constexpr int WORDS = CONSUMERS / 2, BYTES = WORDS * sizeof(uint32_t);
    for (int step = 0; step < STEPS; step++) {
        int stage = step % STAGES;
        uint32_t full = shared_address(&ring.full[stage]);
        uint32_t target = shared_address(&ring.stages[stage][half * WORDS]);
        mbarrier_wait(shared_address(&ring.empty[stage]), (step / STAGES + 1) % 2);
        mbarrier_arrive_expecting(full, BYTES);
        if (half == 0)
            copy_bulk(target, &data.sent[step][0], BYTES, full);
        else
            copy_bulk_evict_first(target, &data.sent[step][WORDS], BYTES, full);
    }
}

/* The first warpgroup stores what it has received. After a named barrier, the second one copies
 * that, and adds its own word of the stage. */
LS_DEVICE void consume(ring_data &data, ring_memory &ring) {
    for (int step = 0; step < STEPS; step++) {
        int stage = step % STAGES, own = threadIdx.x;
        mbarrier_wait(shared_address(&ring.full[stage]), step / STAGES % 2);
        if (own < WARPGROUP) {
            data.received[step][own] = ring.stages[stage][own];
            named_barrier_arrive(1 + stage, CONSUMERS);
        } else {
            named_barrier_sync(1 + stage, CONSUMERS);
            data.received[step][own] =
                data.received[step][own - WARPGROUP] + ring.stages[stage][own];
        }
        mbarrier_arrive(shared_address(&ring.empty[stage]));
    }
}

static __global__ void __launch_bounds__(RING_THREADS, 1) pass_through_ring(ring_data *data) {
    ring_memory &ring = *(ring_memory *)swizzled_shared_memory();
    if (threadIdx.x < STAGES) {
        mbarrier_init(shared_address(&ring.full[threadIdx.x]), 2);
        mbarrier_init(shared_address(&ring.empty[threadIdx.x]), CONSUMERS);
        fence_proxy_async();
    }
    __syncthreads();
    if (threadIdx.x < CONSUMERS) {
        increase_registers<232>();
        consume(*data, ring);
    } else {
        decrease_registers<32>();
        if (lane_index() == 0 && warp_index() % 4 < 2)
            produce(*data, ring, warp_index() % 4);
    }
}

/* Uses mbarriers over several phases, bulk copies, named barriers and setmaxnreg together. */
void a_ring_of_stages_delivers_every_copy() {
    static ring_data data;
    for (int i = 0; i < STEPS * CONSUMERS; i++)
        data.sent[i / CONSUMERS][i % CONSUMERS] = random_between(1, 1000000);
    run_on_copy(pass_through_ring, RING_THREADS, sizeof(ring_memory), &data);
    int differences = 0;
    for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < CONSUMERS; i++)
            differences +=
                data.received[step][i] !=
                data.sent[step][i] + (i < WARPGROUP ? 0 : data.sent[step][i - WARPGROUP]);
    CHECK(differences == 0, "%d words differ", differences);
}
