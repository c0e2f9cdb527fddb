/* Vectors are a bf16 [row][head][width] tensor, stored by row or by head. The gaps between them are
 * filled with POISON, so that stray writes are detected. With `with_log_sum_exp`, each vector is
 * followed by room for attention's fp32 log-sum-exp. */
#include "kernels/selftest/vectors.h"

/* Returns the elements that one vector takes, including its log-sum-exp. */
static size_t vector_length(const host_vectors *vectors) {
    return vectors->width + (vectors->with_log_sum_exp ? LS_LOG_SUM_EXP_ELEMENTS : 0);
}

/* Returns 0 or 8 elements, since strides must be multiples of 8. */
static size_t random_gap(void) {
    return 8 * (size_t)random_between(0, 1);
}

host_vectors poisoned_vectors_with_layout(bool by_head, int rows, int heads, int width,
                                          bool with_log_sum_exp) {
    host_vectors vectors = {
        .rows = rows, .heads = heads, .width = width, .with_log_sum_exp = with_log_sum_exp};
    size_t inner_stride = vector_length(&vectors) + random_gap();
    size_t outer_stride = inner_stride * (by_head ? rows : heads) + random_gap();
    vectors.elements = outer_stride * (by_head ? heads : rows);
    vectors.host = (ls_vectors){host_poison(vectors.elements, sizeof(ls_bf16)),
                                /* row stride */ by_head ? inner_stride : outer_stride,
                                /* head stride */ by_head ? outer_stride : inner_stride};
    return vectors;
}

host_vectors poisoned_vectors(int rows, int heads, int width, bool with_log_sum_exp) {
    return poisoned_vectors_with_layout(/* by_head */ random_between(0, 1), rows, heads, width,
                                        with_log_sum_exp);
}

void randomise_row(host_vectors *vectors, int row) {
    for (int head = 0; head < vectors->heads; head++)
        for (int i = 0; i < vectors->width; i++)
            ls_vector_at(vectors->host, row, head)[i] = ls_to_bf16(random_float(1));
}

ls_vectors uploaded_vectors(const host_vectors *vectors) {
    ls_vectors on_device = vectors->host;
    on_device.data = uploaded(vectors->host.data, vectors->elements, sizeof(ls_bf16));
    return on_device;
}

host_vectors downloaded_vectors(host_vectors like, ls_vectors on_device) {
    like.host.data = downloaded(on_device.data, like.elements, sizeof(ls_bf16));
    size_t bytes = like.elements * sizeof(ls_bf16);
    /* In a copy whose vectors are poisoned again, only a written gap can differ from POISON. */
    ls_vectors gaps = like.host;
    gaps.data = memcpy(host_array(bytes, 1), like.host.data, bytes);
    for (int row = 0; row < like.rows; row++)
        for (int head = 0; head < like.heads; head++)
            memset(ls_vector_at(gaps, row, head), POISON, vector_length(&like) * sizeof(ls_bf16));
    expect(is_poison(gaps.data, bytes, 1), "a gap between vectors was written");
    return like;
}

double element_of(const host_vectors *vectors, int row, int head, int index) {
    return ls_from_bf16(ls_vector_at(vectors->host, row, head)[index]);
}

float log_sum_exp_of(const host_vectors *vectors, int row, int head) {
    float log_sum_exp;
    memcpy(&log_sum_exp, ls_vector_at(vectors->host, row, head) + vectors->width,
           sizeof log_sum_exp);
    return log_sum_exp;
}
