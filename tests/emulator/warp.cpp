/* The warp-wide instructions: mma, ldmatrix and shuffles. As in the PTX manual, lane = 4 * g + t.
 *
 * They read the lanes' operands from `warp_operands` and leave the results there.
 * kernels/cuda/primitives.cuh has the fragment layouts. */
#include "tests/emulator/primitives.h"
#include "tests/emulator/vectors.h"

namespace emulator {

warp_exchange warp_operands;

/* mma.m16n8k16. Column pair k of A is multiplied by row pair k of B. Both are held by the lanes
 * with t = k % 4, in the first half of their registers if k < 4, and else in the second. The loops
 * compute result register j of 8 lanes at once. */
HOT_LOOP static void execute_mma() {
    const words8 lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    words8 right[8][2]; /* [k][j % 2]: lane t needs column 2t + j % 2 of B */
#pragma GCC unroll 16
    for (unsigned i = 0; i < 16; i++) {
        unsigned k = i / 2;
        const uint32_t *b = &warp_operands.b[k / 4][i % 2 * 4 + k % 4];
        right[k][i % 2] = words8{b[0], b[8], b[16], b[24], b[0], b[8], b[16], b[24]};
    }
    for (int first_lane = 0; first_lane < 32; first_lane += 8) {
        floats8 sums[4] = {};
#pragma GCC unroll 32
        for (unsigned i = 0; i < 32; i++) {
            unsigned k = i / 4, j = i % 4;
            const words8 *a = (const words8 *)&warp_operands.a[k / 4 * 2 + j / 2][first_lane];
            words8 left = __builtin_shuffle(*a, (lanes & 4) + k % 4);
            sums[j] += LOW_HALVES(left) * LOW_HALVES(right[k][j % 2]) +
                       HIGH_HALVES(left) * HIGH_HALVES(right[k][j % 2]);
        }
        for (int j = 0; j < 4; j++)
            *(floats8 *)&warp_operands.products[j][first_lane] = sums[j];
    }
}

/* ldmatrix.x4: row r of a matrix goes to lanes 4r to 4r + 3, two elements each. */
static void load_plain() {
    for (int row = 0; row < 32; row++)
        memcpy(&warp_operands.matrices[row / 8][row % 8 * 4], warp_operands.rows[row],
               sizeof(uint4));
}

/* ldmatrix.x4.trans: lane 4g + t gets column g of rows 2t and 2t + 1 of each matrix. */
static void load_transposed() {
    for (int row = 0; row < 32; row += 2) {
        ls_bf16 low[8], high[8];
        memcpy(low, warp_operands.rows[row], sizeof low);
        memcpy(high, warp_operands.rows[row + 1], sizeof high);
        for (int g = 0; g < 8; g++)
            warp_operands.matrices[row / 8][4 * g + row % 8 / 2] = low[g] | (uint32_t)high[g] << 16;
    }
}

void execute_warp_instruction(sync_point instruction) {
    if (instruction == MMA)
        execute_mma();
    else if (instruction == MATRICES)
        load_plain();
    else if (instruction == MATRICES_TRANSPOSED)
        load_transposed();
    else if (instruction == GATHER)
        memcpy(warp_operands.gathered, warp_operands.values, sizeof warp_operands.gathered);
}

} // namespace emulator
