/* The recurrent form of the gated delta rule. A token needs the product of its key with the matrix
 * before it can update the matrix. So each pass over a strip applies one token, and also multiplies
 * the result by that token's query and by the next token's key.
 *
 * Limited by: memory bandwidth for one token, and for more by the loads and stores in L1. */
#include "kernels/cpu/delta_rule.h"

enum {
    STRIP_VECTORS = 2,
    CHAINS = 2, /* even and odd keys are summed apart, to hide the FMA's latency */
    HALF_TILE = LS_STATE_TILE / 2,
};

/* Some columns of the matrix. `vectors` is a compile-time constant after inlining. */
typedef struct {
    float *const *tiles, *const *next_tiles;
    int key_width, first_column, vectors;
} matrix_strip;

/* The product of a key or query with a strip. */
typedef struct {
    vec_f32 sums[CHAINS][STRIP_VECTORS];
} product;

VECTOR_INLINE void add_to_product(product *result, int key, int vector, float factor,
                                  vec_f32 elements) {
    vec_f32 *sum = &result->sums[key % CHAINS][vector];
    *sum = multiply_add(splat(factor), elements, *sum);
}

VECTOR_INLINE vec_f32 total(const product *result, int vector) {
    return result->sums[0][vector] + result->sums[1][vector];
}

VECTOR_INLINE int keys_per_tile(matrix_strip strip) {
    return LS_STATE_TILE / (strip.vectors * LANES);
}

/* Decoding makes two passes over a strip. Each prefetches half of every tile, so that memory is
 * busy during both. */
VECTOR_INLINE void prefetch_half_tile(const float *half) {
    UNROLLED
    for (int i = 0; i < HALF_TILE; i += CACHE_LINE_BYTES / (int)sizeof(float))
        __builtin_prefetch(half + i, 0, /* L2 */ 2);
}

/* Returns the product of a key with the strip. */
VECTOR_INLINE product recall(matrix_strip strip, const float *key) {
    product recalled = {0};
    for (int tile = 0, first = 0; first < strip.key_width; tile++, first += keys_per_tile(strip)) {
        const float *elements = strip.tiles[tile];
        prefetch_half_tile(strip.next_tiles[tile]);
        UNROLLED
        for (int i = 0; i < keys_per_tile(strip); i++) {
            UNROLLED
            for (int v = 0; v < strip.vectors; v++, elements += LANES)
                add_to_product(&recalled, i, v, key[first + i], load(elements));
        }
    }
    return recalled;
}

/* Applies a token to the strip, and writes its output. `recalled` is the product of its key with
 * the strip. Returns the product of `next_key` with the updated strip, exactly as `recall` would.
 */
VECTOR_INLINE product apply_token(matrix_strip strip, delta_token *token, product recalled,
                                  const float *next_key) {
    vec_f32 decay = splat(token->gates.decay), delta[STRIP_VECTORS];
    UNROLLED
    for (int v = 0; v < strip.vectors; v++) {
        vec_f32 value = load(token->value + strip.first_column + v * LANES);
        delta[v] = token->gates.beta * multiply_add(-decay, total(&recalled, v), value);
    }
    product output = {0}, next_recalled = {0};
    for (int tile = 0, first = 0; first < strip.key_width; tile++, first += keys_per_tile(strip)) {
        float *elements = strip.tiles[tile];
        prefetch_half_tile(strip.next_tiles[tile] + HALF_TILE);
        UNROLLED
        for (int i = 0; i < keys_per_tile(strip); i++) {
            float key = token->key[first + i], query = token->query[first + i],
                  next = next_key[first + i];
            UNROLLED
            for (int v = 0; v < strip.vectors; v++, elements += LANES) {
                vec_f32 updated = multiply_add(splat(key), delta[v], decay * load(elements));
                store(elements, updated);
                add_to_product(&output, i, v, query, updated);
                add_to_product(&next_recalled, i, v, next, updated);
            }
        }
    }
    UNROLLED
    for (int v = 0; v < strip.vectors; v++)
        store(token->output + strip.first_column + v * LANES, total(&output, v));
    return next_recalled;
}

VECTOR_INLINE void apply_tokens(matrix_strip strip, int vectors, delta_token *tokens, int count) {
    strip.vectors = vectors;
    product recalled = recall(strip, tokens[0].key);
    for (int i = 0; i < count; i++)
        recalled = apply_token(strip, &tokens[i], recalled, tokens[LS_MIN(i + 1, count - 1)].key);
}

void ISA(delta_rule)(ls_state_shape shape, float *const *tiles, float *const *next_tiles,
                     delta_token *tokens, int count) {
    for (int column = 0; column < shape.value_width; column += STRIP_VECTORS * LANES) {
        int first_tile = column * shape.key_width / LS_STATE_TILE;
        matrix_strip strip = {.tiles = tiles + first_tile,
                              .next_tiles = next_tiles + first_tile,
                              .key_width = shape.key_width,
                              .first_column = column};
        if ((int)LANES == LS_HEAD_TILE && column + LANES == shape.value_width)
            apply_tokens(strip, /* vectors */ 1, tokens, count);
        else
            apply_tokens(strip, STRIP_VECTORS, tokens, count);
    }
}
