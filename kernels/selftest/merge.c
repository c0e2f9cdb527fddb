/* Checks `merge`, which combines attention outputs over disjoint sets of keys. Each such output is
 * a "part", and each of its vectors is followed in memory by its fp32 log-sum-exp.
 *
 * `with_log_sum_exp` says whether the merged vectors are followed by theirs too. Poisoned memory is
 * filled with NaN bytes, which mark it as unwritten. */
#include "kernels/selftest/merge.h"

#include "kernels/selftest/checks.h"

enum { MAX_PARTS = 16 };

host_vectors run_merge(const host_vectors *parts, int count, bool with_log_sum_exp, bool in_place) {
    int rows = parts->rows, heads = parts->heads, width = parts->width;
    /* `merge` needs all parts in one array with one layout. 8 elements are left between them. */
    size_t part_stride = parts->elements + 8;
    host_vectors packed_parts = parts[0],
                 output = poisoned_vectors(rows, heads, width, with_log_sum_exp);
    packed_parts.elements = count * part_stride;
    packed_parts.host.data = host_poison(packed_parts.elements, sizeof(ls_bf16));
    for (int part = 0; part < count; part++)
        for (int i = 0; i < rows * heads; i++)
            memcpy(ls_vector_at(packed_parts.host, i / heads, i % heads) + part * part_stride,
                   ls_vector_at(parts[part].host, i / heads, i % heads),
                   width * sizeof(ls_bf16) + sizeof(float));
    ls_vectors device_parts = uploaded_vectors(&packed_parts);
    ls_merge op = {.parts = device_parts,
                   .part_stride = part_stride,
                   .part_count = count,
                   .rows = rows,
                   .heads = heads,
                   .width = width,
                   .output = in_place ? device_parts : uploaded_vectors(&output),
                   .with_log_sum_exp = with_log_sum_exp};
    RUN(merge, &op);
    return downloaded_vectors(in_place ? parts[0] : output, op.output);
}

/* Fills all the parts for one query. Their log-sum-exps are close together or far apart, and
 * sometimes so large or small that their exponentials overflow or vanish. Some parts have seen no
 * key, and for some queries no part has. */
static void randomise_parts(host_vectors *parts, int count, int row, int head) {
    float centre = 300.0F * (float)random_between(-1, 1), spread = random_between(0, 3) ? 2 : 200;
    int part_with_keys = random_between(0, count - 1);
    bool all_empty = (row + head) % 5 == 2;
    for (int part = 0; part < count; part++) {
        bool empty = all_empty || (part != part_with_keys && random_between(0, 2) == 0);
        float log_sum_exp = empty ? -INFINITY : centre + random_float(spread);
        ls_bf16 *elements = ls_vector_at(parts[part].host, row, head);
        for (int i = 0; i < parts->width; i++)
            elements[i] = ls_to_bf16(empty ? 0 : random_float(3));
        memcpy(elements + parts->width, &log_sum_exp, sizeof log_sum_exp);
    }
}

/* Checks that one query's output is the mean of its parts, each weighted by the exponential of its
 * log-sum-exp. An exponential amplifies its argument's rounding, so the tolerance grows with the
 * largest log-sum-exp. */
static void check_merged_head(const host_vectors *output, const host_vectors *parts, int count,
                              int row, int head) {
    double weights[MAX_PARTS], total = 0, largest_magnitude = 0;
    for (int part = 0; part < count; part++) {
        double log_sum_exp = log_sum_exp_of(&parts[part], row, head);
        weights[part] = exp(log_sum_exp);
        total += weights[part];
        largest_magnitude =
            isfinite(log_sum_exp) ? fmax(largest_magnitude, fabs(log_sum_exp)) : largest_magnitude;
    }
    if (output->with_log_sum_exp)
        expect_near("log-sum-exp", row, head, log_sum_exp_of(output, row, head), log(total),
                    FP32_SLACK * (1 + largest_magnitude));
    for (int i = 0; i < output->width; i++) {
        reference_sum mean = {0};
        for (int part = 0; total > 0 && part < count; part++)
            add_term(&mean, weights[part] / total * element_of(&parts[part], row, head, i));
        expect_near("output", row, head * output->width + i, element_of(output, row, head, i),
                    mean.value,
                    error_after_rounding(mean.value, FP32_SLACK * (1 + largest_magnitude) *
                                                         mean.sum_of_magnitudes));
    }
}

void merge_weights_parts_by_log_sum_exp(void) {
    /* Parts, rows, heads, width. */
    static const int shapes[][4] = {{1, 3, 2, 16},  {2, 1, 1, 128}, {2, 67, 3, 32},
                                    {3, 5, 11, 80}, {5, 9, 1, 256}, {MAX_PARTS, 4, 4, 48},
                                    {8, 2, 3, 512}, {2, 7, 2, 512}};
    for (int i = 0; i < LS_COUNT(shapes); i++) {
        int count = shapes[i][0], rows = shapes[i][1], heads = shapes[i][2], width = shapes[i][3];
        begin_case("merge: %d parts, %d rows, %d heads of width %d", count, rows, heads, width);
        set_up_workspace((ls_limits){.rows = rows, .query_heads = heads, .head_width = width});
        host_vectors parts[MAX_PARTS] = {0};
        for (int part = 0; part < count; part++)
            parts[part] = poisoned_vectors(rows, heads, width, /* with_log_sum_exp */ true);
        for (int j = 0; j < rows * heads; j++)
            randomise_parts(parts, count, j / heads, j % heads);
        bool with_log_sum_exp = i % 2, in_place = i / 2 % 2;
        host_vectors output = run_merge(parts, count, with_log_sum_exp, in_place);
        output.with_log_sum_exp = with_log_sum_exp;
        for (int j = 0; j < rows * heads; j++)
            check_merged_head(&output, parts, count, j / heads, j % heads);
        end_case();
    }
}
