/* The chunked form of the gated delta rule, on the GEMM microkernel (multiply.h).
 *
 * Let S be the matrix before the chunk, D[t][s] the product of the decays of tokens s + 1 to t, and
 * G[t] that of all tokens up to t. Token t adds outer(k[t], u[t]) to the matrix, where its delta is
 *
 *     u[t]      = beta[t] (v[t] - G[t] k[t] S - sum over s < t of D[t][s] (k[t] . k[s]) u[s])
 *     output[t] = G[t] q[t] S + sum over s <= t of D[t][s] (q[t] . k[s]) u[s]
 *     new S     = G[last] S + sum over s of outer(k[s], D[last][s] u[s])
 *
 * The products with k and q have bf16 operands. The two triangular sums are in fp32, and never read
 * a later token, so a NaN cannot reach an earlier output.
 *
 * Limited by: the dot-product units, at three multiplications for each element of S and token. */
#include "kernels/cpu/delta_rule.h"
#include "kernels/cpu/multiply.h"

enum {
    SIDES = 2, /* of a strip: the left vector and the right one */
    /* Each token has two rows, for its key and for its query. */
    KEY_ROW = 0,
    QUERY_ROW = 1,
    ROWS_PER_TOKEN = 2,
    CHUNK_ROWS = ROWS_PER_TOKEN * CHUNK_TOKENS,
};

_Static_assert((int)CHUNK_TOKENS == STRIP_WIDTH, "the keys of a chunk make one strip");
_Static_assert((int)CHUNK_ROWS <= LS_MAX_STATE_WIDTH, "one buffer takes both products of a strip");

/* A product of decays below this becomes 0, so that nothing gets subnormal. */
#define NEGLIGIBLE_DECAY 0x1p-60F

/* The microkernel's right-hand operand: each lane holds two consecutive rows of one column. */
typedef struct {
    vec_u32 pairs[SIDES][LS_MAX_STATE_WIDTH / 2];
} packed_strip;

/* What all the strips of the matrix share. */
typedef struct {
    delta_token *tokens;
    int count, key_width;
    /* Panels of [CHUNK_ROWS][key_width], and of [key_width][CHUNK_TOKENS]. */
    _Alignas(CACHE_LINE_BYTES)
        panel_element keys_and_queries[LS_ROUND_UP(CHUNK_ROWS, PANEL_ROWS) * LS_MAX_STATE_WIDTH];
    panel_element transposed_keys[LS_ROUND_UP(LS_MAX_STATE_WIDTH, PANEL_ROWS) * CHUNK_TOKENS];
    float scores[CHUNK_ROWS][CHUNK_TOKENS]; /* D[t][s] * (k[t] . k[s]), and likewise for q[t] */
    float decay_from_start[CHUNK_TOKENS];   /* G[t] */
    float decay_to_end[CHUNK_TOKENS];       /* D[last][s] */
} chunk_operands;

/* sums[row][n] = the sum over k < depth of panels[row][k] * operand[k][n] */
static void multiply_panels(const panel_element *panels, int rows, int depth,
                            const packed_strip *operand, float (*sums)[STRIP_WIDTH]) {
    size_t offsets[LS_MAX_STATE_WIDTH / K_STEP];
    for (int step = 0; step < LS_COUNT(offsets); step++)
        offsets[step] = (size_t)step * FRAGMENT_ELEMENTS;
    multiply_args args = {
        .steps = depth / K_STEP,
        .strip = {BF16_ELEMENTS, operand->pairs[0], operand->pairs[1], offsets, .plane_bytes = 0},
        .sums_stride = STRIP_WIDTH,
        .prefetch = operand,
        .prefetch_offsets = offsets};
    for (int row = 0; row < rows; row += PANEL_ROWS) {
        args.panel = panels + index_in_panels(row, 0, depth);
        args.rows = LS_MIN(rows - row, PANEL_ROWS);
        args.sums = sums[row];
        ISA(multiply)(&args);
    }
}

static void pack_row(chunk_operands *chunk, int row, const float *values) {
    panel_element *to = chunk->keys_and_queries + index_in_panels(row, 0, chunk->key_width);
    for (int i = 0; i < chunk->key_width; i += LANES)
        store_panel(to + index_in_panel(0, i), load(values + i));
}

/* Transposes a LANES by LANES matrix. */
VECTOR_INLINE void transpose(vec_f32 rows[LANES]) {
    UNROLLED
    for (int distance = 1; distance < LANES; distance *= 2) {
        UNROLLED
        for (int pair = 0; pair < LANES / 2; pair++) {
            int i = pair / distance * 2 * distance + pair % distance;
            exchange_lanes(&rows[i], &rows[i + distance], distance);
        }
    }
}

/* Transposes the keys of LANES tokens into `transposed_keys`, and into one side of a strip. Tokens
 * past the chunk's end are zeros. */
static void transpose_keys(chunk_operands *chunk, int first_token, vec_u32 *side) {
    for (int first = 0; first < chunk->key_width; first += LANES) {
        vec_f32 rows[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = first_token + i < chunk->count
                          ? load(chunk->tokens[first_token + i].key + first)
                          : splat(0);
        transpose(rows);
        UNROLLED
        for (int i = 0; i < LANES / 2; i++)
            side[first / 2 + i] = pack_bf16_pairs(rows[2 * i], rows[2 * i + 1]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            store_panel(chunk->transposed_keys +
                            index_in_panels(first + i, first_token, CHUNK_TOKENS),
                        rows[i]);
    }
}

/* Works out the products of decays, and multiplies the scores by them. */
static void apply_decays(chunk_operands *chunk) {
    float from_start = 1, *to_end = chunk->decay_to_end;
    memset(to_end, 0, sizeof chunk->decay_to_end);
    for (int t = 0; t < chunk->count; t++) {
        float decay = chunk->tokens[t].gates.decay;
        from_start = from_start * decay < NEGLIGIBLE_DECAY ? 0 : from_start * decay;
        chunk->decay_from_start[t] = from_start;
        for (int s = 0; s <= t; s += LANES) {
            vec_f32 decays = load(to_end + s) * decay;
            decays = blend(decays < NEGLIGIBLE_DECAY, splat(0), decays);
            decays = blend(lane_indices() == t - s, splat(1), decays);
            store(to_end + s, decays);
            for (int row = ROWS_PER_TOKEN * t; row < ROWS_PER_TOKEN * (t + 1); row++)
                store(chunk->scores[row] + s, load(chunk->scores[row] + s) * decays);
        }
    }
}

static void prepare_chunk(chunk_operands *chunk) {
    for (int t = 0; t < chunk->count; t++) {
        pack_row(chunk, ROWS_PER_TOKEN * t + KEY_ROW, chunk->tokens[t].key);
        pack_row(chunk, ROWS_PER_TOKEN * t + QUERY_ROW, chunk->tokens[t].query);
    }
    packed_strip keys;
    for (int side = 0; side < SIDES; side++)
        transpose_keys(chunk, side * LANES, keys.pairs[side]);
    multiply_panels(chunk->keys_and_queries, ROWS_PER_TOKEN * chunk->count, chunk->key_width, &keys,
                    chunk->scores);
    apply_decays(chunk);
}

/* Returns one row of a strip of the matrix. */
static float *matrix_row(float *const *tiles, unsigned row) {
    return tiles[row * STRIP_WIDTH / LS_STATE_TILE] + row * STRIP_WIDTH % LS_STATE_TILE;
}

/* Finds a strip's deltas by forward substitution, and writes its outputs. `products` has the
 * products of the keys and queries with the strip. */
static void solve(const chunk_operands *chunk, int first_column, float (*products)[STRIP_WIDTH],
                  vec_f32 (*deltas)[SIDES]) {
    for (int t = 0; t < chunk->count; t++) {
        delta_token *token = &chunk->tokens[t];
        int key_row = ROWS_PER_TOKEN * t + KEY_ROW, query_row = ROWS_PER_TOKEN * t + QUERY_ROW;
        vec_f32 recalled[SIDES], output[SIDES];
        UNROLLED
        for (int side = 0; side < SIDES; side++) {
            recalled[side] = chunk->decay_from_start[t] * load(products[key_row] + side * LANES);
            output[side] = chunk->decay_from_start[t] * load(products[query_row] + side * LANES);
        }
        for (int s = 0; s < t; s++) {
            UNROLLED
            for (int side = 0; side < SIDES; side++) {
                recalled[side] += chunk->scores[key_row][s] * deltas[s][side];
                output[side] += chunk->scores[query_row][s] * deltas[s][side];
            }
        }
        UNROLLED
        for (int side = 0; side < SIDES; side++) {
            int column = first_column + side * LANES;
            vec_f32 delta = token->gates.beta * (load(token->value + column) - recalled[side]);
            deltas[t][side] = delta;
            store(token->output + column, output[side] + chunk->scores[query_row][t] * delta);
        }
    }
}

static void apply_to_strip(const chunk_operands *chunk, float *const *tiles, int first_column) {
    _Alignas(CACHE_LINE_BYTES) float products[LS_MAX_STATE_WIDTH][STRIP_WIDTH];
    packed_strip operand;
    for (int row = 0; row < chunk->key_width; row += 2)
        for (int side = 0; side < SIDES; side++)
            operand.pairs[side][row / 2] =
                pack_bf16_pairs(load(matrix_row(tiles, row) + side * LANES),
                                load(matrix_row(tiles, row + 1) + side * LANES));
    multiply_panels(chunk->keys_and_queries, ROWS_PER_TOKEN * chunk->count, chunk->key_width,
                    &operand, products);

    vec_f32 deltas[CHUNK_TOKENS][SIDES];
    solve(chunk, first_column, products, deltas);
    memset(deltas + chunk->count, 0, (CHUNK_TOKENS - chunk->count) * sizeof *deltas);

    const float *to_end = chunk->decay_to_end;
    for (int s = 0; s < CHUNK_TOKENS; s += 2)
        for (int side = 0; side < SIDES; side++)
            operand.pairs[side][s / 2] =
                pack_bf16_pairs(to_end[s] * deltas[s][side], to_end[s + 1] * deltas[s + 1][side]);
    multiply_panels(chunk->transposed_keys, chunk->key_width, CHUNK_TOKENS, &operand, products);
    float decay = chunk->decay_from_start[chunk->count - 1];
    for (int row = 0; row < chunk->key_width; row++) {
        float *elements = matrix_row(tiles, row);
        for (int i = 0; i < STRIP_WIDTH; i += LANES)
            store(elements + i, decay * load(elements + i) + load(products[row] + i));
    }
}

void ISA(delta_chunk)(ls_state_shape shape, float *const *tiles, delta_token *tokens, int count) {
    chunk_operands chunk;
    chunk.tokens = tokens;
    chunk.count = count;
    chunk.key_width = shape.key_width;
    prepare_chunk(&chunk);
    for (int column = 0; column < shape.value_width; column += STRIP_WIDTH)
        apply_to_strip(&chunk, tiles + column * shape.key_width / LS_STATE_TILE, column);
}
