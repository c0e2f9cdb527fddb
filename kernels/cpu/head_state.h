/* Finds one head's recurrent state (recurrent_operands.h) in the page pool. */
#ifndef LOCKSTEP_KERNELS_CPU_HEAD_STATE_H
#define LOCKSTEP_KERNELS_CPU_HEAD_STATE_H

#include "kernels/recurrent_operands.h"

/* Upper bounds on the sizes in an ls_state_layout. */
enum {
    MAX_RING_SIZE = LS_CONV_TAPS - 1 + LS_MAX_DECODE_ROWS - 1,
    MAX_CHANNELS = 3 * LS_MAX_STATE_WIDTH,
    MAX_MATRIX_TILES = LS_MAX_STATE_WIDTH * LS_MAX_STATE_WIDTH / LS_STATE_TILE,
    MAX_TILES =
        MAX_MATRIX_TILES + LS_CEIL_DIV(MAX_RING_SIZE * (MAX_CHANNELS + 2) + 1, LS_STATE_TILE),
};

/* The addresses of the tiles of one head's state. */
typedef struct {
    float *tiles[MAX_TILES];
} head_state;

/* `table` is either of the tables of `states`. */
head_state ls_cpu_find_state(const ls_states *states, const int32_t *table, int slot, int head);

static inline float *element_at(const head_state *state, int element) {
    return state->tiles[element / LS_STATE_TILE] + element % LS_STATE_TILE;
}

#endif
