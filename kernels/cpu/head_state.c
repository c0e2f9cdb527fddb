#include "kernels/cpu/head_state.h"

head_state ls_cpu_find_state(const ls_states *states, const int32_t *table, int slot, int head) {
    head_state state;
    const int32_t *pages = table + (size_t)slot * states->table_width;
    int tiles = ls_lay_out_state(states->shape).tiles, per_block = ls_tiles_per_block(states->pool);
    /* Tiles are consecutive within a block, so only the first of each needs looking up. */
    int left_in_block = per_block - (states->first_tile + head * tiles) % per_block;
    for (int tile = 0; tile < tiles; left_in_block = per_block) {
        float *address = ls_state_tile_at(states, pages, head, tile);
        for (int i = 0; i < left_in_block && tile < tiles; i++)
            state.tiles[tile++] = address + i * LS_STATE_TILE;
    }
    return state;
}
