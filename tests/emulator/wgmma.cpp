/* wgmma, with the addresses, fragments and rounding that were measured on an H100.
 *
 * A lane only records a wgmma, and replaces its accumulators by NaN. The wait then computes the
 * warp's 16 rows of every product that it covers. */
#include "tests/emulator/hopper.h"
#include "tests/emulator/vectors.h"

namespace emulator {

constexpr int ROWS = 16, DEPTH = 16, MAX_COLUMNS = 256, ATOM_ROWS = 8;
/* A signalling NaN, so that even arithmetic on it changes its bits. */
constexpr uint32_t IN_FLIGHT = 0x7fa0dead;
constexpr size_t MAX_WATCHED_STACK_BYTES = 8192;

/* Where a lane's accumulator i lies in its warp's rows of d, and likewise half i of its a. */
static inline int row_of(int lane, int i) {
    return lane / 4 + i / 2 % 2 * 8;
}

static inline int column_of(int lane, int i) {
    return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

/* The fence */

/* Reads the stack between variables, which the sanitizers would object to. */
HOT_LOOP static void copy_stack(uint32_t *__restrict to, const char *from, size_t words) {
    size_t i = 0;
    for (; i + 8 <= words; i += 8)
        *(words8 *)(to + i) = *(const words8 *)(from + 4 * i);
    for (; i < words; i++)
        to[i] = ((const volatile uint32_t *)from)[i];
}

void wgmma_fence() {
    wgmma_lane &own = hopper().warps[running_warp()].lanes[lane()];
    own.fenced = true;
    size_t bytes = own.registers_end - own.registers_start;
    own.copy_start = own.registers_start;
    own.copy_at_fence.resize(bytes <= MAX_WATCHED_STACK_BYTES ? bytes / sizeof(uint32_t) : 0);
    copy_stack(own.copy_at_fence.data(), (const char *)own.copy_start, own.copy_at_fence.size());
}

/* The fence copies only registers that an earlier wgmma has used, so a write after the fence shows
 * from a loop's second round on. */
static void check_unchanged_since_fence(wgmma_lane &own, const void *registers, size_t bytes) {
    uintptr_t start = (uintptr_t)registers, end = start + bytes;
    if (start >= own.copy_start &&
        end <= own.copy_start + own.copy_at_fence.size() * sizeof(uint32_t)) {
        if (memcmp(registers, (char *)own.copy_at_fence.data() + (start - own.copy_start), bytes))
            fault("a wgmma uses registers that were written after the last wgmma_fence()");
    } else {
        own.registers_start = own.registers_end ? LS_MIN(own.registers_start, start) : start;
        own.registers_end = LS_MAX(own.registers_end, end);
    }
}

/* Starting a product */

HOT_LOOP static void take_registers(accumulator &d, int lane) {
    float *registers = d.registers[lane], *values = d.values.get();
    for (int i = 0; i < d.columns / 2; i += 2)
        memcpy(&values[row_of(lane, i) * d.columns + column_of(lane, i)], &registers[i], 8);
    for (int i = 0; i < d.columns / 2; i += 8)
        *(words8 *)&registers[i] = words8{} + IN_FLIGHT;
}

/* Called by the first lane of the warp that reaches the wgmma. */
static void add_product(hopper_block &block, const wgmma_instruction &instruction, float *d) {
    int columns = instruction.columns;
    if (columns < 32 || columns % 32 || (columns > 160 && columns != MAX_COLUMNS))
        fault("hopper_primitives.cuh has no wgmma of %d columns", columns);
    if (!block.is_aligned_for_swizzle)
        fault("a kernel with wgmma must take its memory from swizzled_shared_memory()");
    block.has_used_wgmma = true;
    block.record_warpgroup_instruction(running_warp(), 3 * instruction.a + instruction.b + columns);

    hopper_warp &warp = block.warps[running_warp()];
    wgmma_product &product = *warp.products.emplace_back(new wgmma_product());
    product.instruction = instruction;
    product.group = warp.lanes[lane()].groups;
    product.started = warp.clock;
    product.fenced = warp.clock_at_proxy_fence;
    product.d = warp.accumulators.begin();
    while (product.d != warp.accumulators.end() && product.d->registers[lane()] != d)
        ++product.d;
    product.is_first_on_d = product.d == warp.accumulators.end();
    if (product.is_first_on_d) {
        product.d = warp.accumulators.emplace(product.d);
        product.d->columns = columns;
        product.d->values.reset(new float[ROWS * columns]);
    }
    if (product.d->columns != columns)
        fault("two wgmma of different shapes are in flight on the same accumulators");
    product.d->products_in_flight++;
}

void start_wgmma(const wgmma_instruction &instruction, float *d, const uint4 *a, bool watches_a) {
    hopper_block &block = hopper();
    hopper_warp &warp = block.warps[running_warp()];
    int own_lane = lane();
    wgmma_lane &own = warp.lanes[own_lane];
    if (!own.fenced)
        fault("a wgmma has no wgmma_fence() since the kernel's start or the last wait");
    if (own.products_in_flight == warp.products.size())
        add_product(block, instruction, d);
    wgmma_product &product = *warp.products[own.products_in_flight++];
    const wgmma_instruction &first = product.instruction;
    if (instruction.a != first.a || instruction.b != first.b ||
        instruction.columns != first.columns || instruction.transposed != first.transposed ||
        instruction.accumulate != first.accumulate || own.groups != product.group)
        fault("the lanes of a warp differ in a wgmma's descriptors, shape or group");
    if (product.is_first_on_d) {
        if (instruction.accumulate)
            check_unchanged_since_fence(own, d, instruction.columns / 2 * sizeof(float));
        product.d->registers[own_lane] = d;
        take_registers(*product.d, own_lane);
    }
    if (a)
        product.a[own_lane] = *a;
    if (watches_a) {
        check_unchanged_since_fence(own, a, sizeof *a);
        product.watched_a[own_lane] = a;
    }
}

void wgmma_commit() {
    hopper().warps[running_warp()].lanes[lane()].groups++;
}

/* Reading the operands */

struct descriptor_fields {
    uint32_t start, leading, stride;
};

static descriptor_fields decode(uint64_t descriptor) {
    auto field = [=](int shift) { return (uint32_t)(descriptor >> shift & 0x3fff) * 16; };
    descriptor_fields fields = {field(0), field(16), field(32)};
    if (descriptor != wgmma_descriptor(fields.start, fields.stride, fields.leading) ||
        (fields.start | fields.leading | fields.stride) % ATOM_BYTES)
        fault("the descriptor %016llx is not of the 32-byte swizzle, or not aligned to %d bytes",
              (unsigned long long)descriptor, ATOM_BYTES);
    return fields;
}

static const ls_bf16 *read_atom(uint32_t address, const wgmma_product &product, event waited) {
    const char *atom = shared_pointer(address, ATOM_BYTES, ATOM_BYTES);
    record_wgmma_read(address - FIRST_SHARED_ADDRESS, product, waited);
    return (const ls_bf16 *)atom;
}

/* Widens an atom's 8 rows of 16 elements. The last four rows have their halves swapped. */
ALWAYS_INLINE void unswizzle(float *to, int row_step, int element_step, const ls_bf16 *atom) {
    for (int row = 0; row < ATOM_ROWS; row++)
        for (int half = 0; half < 2; half++)
            for (int i = 0; i < 8; i++) {
                uint32_t bits = (uint32_t)atom[row * 16 + (half ^ row / 4) * 8 + i] << 16;
                memcpy(&to[row * row_step + (half * 8 + i) * element_step], &bits, sizeof bits);
            }
}

HOT_LOOP static void widen_rows(float *to, int row_step, const ls_bf16 *atom) {
    unswizzle(to, row_step, 1, atom);
}

HOT_LOOP static void widen_columns(float *to, int element_step, const ls_bf16 *atom) {
    unswizzle(to, 1, element_step, atom);
}

/* A warp needs only its own rows, but nothing promises that it reads no others. */
static void read_shared_a(float *a, const wgmma_product &product, event waited) {
    descriptor_fields fields = decode(product.instruction.a);
    for (int row = 0; row < WARPGROUP_WARPS * ROWS; row += ATOM_ROWS) {
        const ls_bf16 *atom =
            read_atom(fields.start + row / ATOM_ROWS * fields.stride, product, waited);
        if (row / ROWS == waited.agent % WARPGROUP_WARPS)
            widen_rows(a + row % ROWS * DEPTH, DEPTH, atom);
    }
}

HOT_LOOP static void read_register_a(float *a, const wgmma_product &product) {
    for (int lane = 0; lane < WARP; lane++) {
        const uint4 *now = product.watched_a[lane], &then = product.a[lane];
        if (now && (now->x != then.x || now->y != then.y || now->z != then.z || now->w != then.w))
            fault("the registers of a wgmma's a changed while it was in flight");
        for (int i = 0; i < 8; i++) {
            uint32_t bits = (uint32_t)((const ls_bf16 *)&then)[i] << 16;
            memcpy(&a[row_of(lane, i) * DEPTH + column_of(lane, i)], &bits, sizeof bits);
        }
    }
}

/* Widens 16 elements of each of a panel's rows, from piece `first_piece` of the row on. */
HOT_LOOP static void widen_panel(float *b, int rows, const ls_bf16 *panel, int first_piece) {
    for (int row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
            const ls_bf16 *piece = panel + row * 64 + ((first_piece + half) ^ row % 8) * 8;
            for (int i = 0; i < 8; i++)
                b[(half * 8 + i) * rows + row] =
                    __builtin_bit_cast(float, (uint32_t)piece[i] << 16);
        }
}

static void read_panel_b(float *b, const wgmma_product &product, event waited) {
    constexpr int ROW_BYTES = 128, SWIZZLE_BYTES = 8 * ROW_BYTES;
    const wgmma_instruction &instruction = product.instruction;
    uint32_t start = (instruction.b & 0x3fff) * 16, offset = start % SWIZZLE_BYTES;
    if (instruction.b != wgmma_panel_descriptor(start) || offset >= ROW_BYTES || offset % 32 ||
        instruction.transposed)
        fault("the descriptor %016llx is not that of a panel aligned to %d bytes",
              (unsigned long long)instruction.b, SWIZZLE_BYTES);
    int bytes = instruction.columns * ROW_BYTES;
    const char *panel = shared_pointer(start - offset, bytes, SWIZZLE_BYTES);
    for (int at = 0; at < bytes; at += ATOM_BYTES)
        record_wgmma_read(start - offset + at - FIRST_SHARED_ADDRESS, product, waited);
    widen_panel(b, instruction.columns, (const ls_bf16 *)panel, offset / 16);
}

/* Fills b[DEPTH][columns]. */
static void read_b(float *b, const wgmma_product &product, event waited) {
    if (product.instruction.b >> 62 == wgmma_panel_descriptor(0) >> 62)
        return read_panel_b(b, product, waited);
    descriptor_fields fields = decode(product.instruction.b);
    int columns = product.instruction.columns;
    for (int i = 0; i < columns / ATOM_ROWS; i++)
        if (product.instruction.transposed) {
            uint32_t address = fields.start + i / 2 * fields.leading + i % 2 * fields.stride;
            widen_rows(b + i % 2 * ATOM_ROWS * columns + i / 2 * 16, columns,
                       read_atom(address, product, waited));
        } else {
            widen_columns(b + i * ATOM_ROWS, columns,
                          read_atom(fields.start + i * fields.stride, product, waited));
        }
}

/* The arithmetic */

/* The largest power of two that is at most |x|, or 0 for a subnormal number. */
#define POWER_BELOW(x) __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x) & 0x7f800000)

/* d[ROWS][columns] += a[ROWS][DEPTH] * b[DEPTH][columns], rounded as the tensor cores do. Products
 * are exact. All 17 terms of a result are truncated 25 bits below the largest exponent among them,
 * a product's being the sum of its factors'. Their exact sum is truncated to fp32. */
HOT_LOOP static void multiply(float *__restrict d, const float *a, const float *b, int columns) {
    constexpr int CHUNK = 16; /* columns, which make one vector */
    float a_powers[ROWS * DEPTH], b_chunk[DEPTH][CHUNK], b_powers[DEPTH][CHUNK];
    for (int i = 0; i < ROWS * DEPTH; i++)
        a_powers[i] = POWER_BELOW(a[i]);
    for (int first = 0; first < columns; first += CHUNK) {
        for (int k = 0; k < DEPTH; k++)
            for (int n = 0; n < CHUNK; n++) {
                b_chunk[k][n] = b[k * columns + first + n];
                b_powers[k][n] = POWER_BELOW(b_chunk[k][n]);
            }
        for (int m = 0; m < ROWS; m++) {
            float *sums = d + m * columns + first;
#pragma GCC unroll 1
            for (int n = 0; n < CHUNK; n++) {
                /* The lower limit keeps `scale` finite. */
                float plain = sums[n], top = LS_MAX(POWER_BELOW(plain), 0x1p-100F), terms[DEPTH];
#pragma GCC unroll 16
                for (int k = 0; k < DEPTH; k++) {
                    terms[k] = a[m * DEPTH + k] * b_chunk[k][n];
                    plain += terms[k];
                    float power = a_powers[m * DEPTH + k] * b_powers[k][n];
                    top = power > top ? power : top;
                }
                float scale = 0x1p25F / top;
                uint32_t units = 0; /* 16 products fit in an int, but not with d */
#pragma GCC unroll 16
                for (int k = 0; k < DEPTH; k++)
                    units += (int32_t)(terms[k] * scale);
                double exact = (double)(int32_t)units + (int32_t)(sums[n] * scale);
                uint64_t truncated = __builtin_bit_cast(uint64_t, exact) >> 29 << 29;
                float result = (float)__builtin_bit_cast(double, truncated) * (top * 0x1p-25F);
                sums[n] = plain - plain == 0 ? result : plain;
            }
        }
    }
}

/* Completing a product */

HOT_LOOP static void return_registers(const accumulator &d) {
    const float *values = d.values.get();
    uint32_t changes = 0;
    for (int lane = 0; lane < WARP; lane++) {
        float *registers = d.registers[lane];
        for (int i = 0; i < d.columns / 2; i++)
            changes |= __builtin_bit_cast(uint32_t, registers[i]) ^ IN_FLIGHT;
        for (int i = 0; i < d.columns / 2; i += 2)
            memcpy(&registers[i], &values[row_of(lane, i) * d.columns + column_of(lane, i)], 8);
    }
    if (changes)
        fault("a wgmma's accumulators were written while it was in flight");
}

static void compute(const wgmma_product &product, event waited) {
    alignas(64) static float a[ROWS * DEPTH], b[DEPTH * MAX_COLUMNS];
    if (product.instruction.a)
        read_shared_a(a, product, waited);
    else
        read_register_a(a, product);
    read_b(b, product, waited);
    /* Fault injection: with EMULATED_WRONG_WGMMA, every product has the wrong sign. */
    static const bool is_wrong = getenv("EMULATED_WRONG_WGMMA");
    for (int i = 0; is_wrong && i < ROWS * DEPTH; i++)
        a[i] = -a[i];
    accumulator &d = *product.d;
    if (!product.instruction.accumulate)
        memset(d.values.get(), 0, ROWS * d.columns * sizeof(float));
    multiply(d.values.get(), a, b, d.columns);
}

void complete_products(int warp_index, int pending_groups) {
    hopper_warp &warp = hopper().warps[warp_index];
    event waited = hopper().new_event(warp_index);
    unsigned groups = warp.lanes[0].groups;
    for (const wgmma_lane &own : warp.lanes)
        if (own.products_in_flight != warp.products.size() || own.groups != groups)
            fault("only some lanes of a warp execute a wgmma or its commit");
    size_t completed = 0;
    for (; completed < warp.products.size(); completed++) {
        const wgmma_product &product = *warp.products[completed];
        if (product.group + pending_groups >= groups)
            break;
        compute(product, waited);
        if (--product.d->products_in_flight == 0) {
            return_registers(*product.d);
            warp.accumulators.erase(product.d);
        }
    }
    warp.products.erase(warp.products.begin(), warp.products.begin() + completed);
    for (wgmma_lane &own : warp.lanes) {
        own.products_in_flight = warp.products.size();
        own.fenced = false;
    }
}

} // namespace emulator
