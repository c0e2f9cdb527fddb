/* Groups KV heads, and mixes each group linearly into one head.
 *
 * `moments` are the second moments of all heads' channels. An error vector e in a head costs e^T C
 * e, where C is that head's block of `costs`. `order` is a permutation of the heads, in which each
 * run of `group_size` is a group. A channel set is the channels that may be mixed with each other
 * across a group's heads: one RoPE pair, or all the channels that RoPE does not rotate. */
#include "engine/convert/mixing.h"

#include <float.h>
#include <math.h>

#include "kernels/operands.h"

static int head_width(const ls_head_statistics *statistics) {
    return statistics->costs.columns;
}

/* The [width][width] block of `a` for the heads `row` and `column`. */
static ls_dense head_block(ls_dense a, int row, int column, int width) {
    return ls_columns(ls_head_rows(a, row, width), column * width, width);
}

/* Adds to similarity[predictor][head] the fraction of `head`'s cost that is saved by predicting it
 * from `predictor` by linear regression. */
static void add_similarity(ls_scratch *scratch, const ls_head_statistics *statistics,
                           ls_dense similarity) {
    int width = head_width(statistics);
    for (int predictor = 0; predictor < similarity.rows; predictor++) {
        size_t mark = scratch->count;
        ls_dense cross_moments = ls_head_rows(statistics->moments, predictor, width);
        ls_dense regression =
            ls_solve(scratch, head_block(statistics->moments, predictor, predictor, width),
                     cross_moments, LS_SLIGHT_RIDGE);
        for (int head = 0; head < similarity.rows; head++) {
            ls_dense cost = ls_head_rows(statistics->costs, head, width);
            double saved_cost =
                ls_inner_product(ls_product(scratch, head_block(regression, 0, head, width), cost),
                                 head_block(cross_moments, 0, head, width));
            double total_cost =
                ls_inner_product(cost, head_block(statistics->moments, head, head, width));
            LS_AT(similarity, predictor, head) += (float)(saved_cost / (total_cost + FLT_MIN));
        }
        ls_scratch_rewind(scratch, mark);
    }
}

/* The total similarity of `head` to the group that contains order[position], without the head that
 * is at that position now. */
static double similarity_to_group(ls_dense similarity, const int *order, int group_size, int head,
                                  int position) {
    double sum = 0;
    for (int i = position - position % group_size, end = i + group_size; i < end; i++)
        if (i != position)
            sum += LS_AT(similarity, head, order[i]) + LS_AT(similarity, order[i], head);
    return sum;
}

/* Swaps the two heads of different groups whose exchange raises the similarity within groups most.
 * Returns false if no swap helps. */
static bool swap_best_pair(ls_dense similarity, int *order, int group_size) {
    double best_gain = 1e-6; /* a smaller gain may be rounding noise */
    int first = 0, second = 0;
    for (int i = 0; i < similarity.rows; i++)
        for (int j = 0; j < i - i % group_size; j++) {
            double gain = similarity_to_group(similarity, order, group_size, order[i], j) +
                          similarity_to_group(similarity, order, group_size, order[j], i) -
                          similarity_to_group(similarity, order, group_size, order[i], i) -
                          similarity_to_group(similarity, order, group_size, order[j], j);
            if (gain > best_gain) {
                best_gain = gain;
                first = i;
                second = j;
            }
        }
    int head = order[first];
    order[first] = order[second];
    order[second] = head;
    return first != second;
}

int *ls_group_heads(ls_scratch *scratch, const ls_head_statistics *keys,
                    const ls_head_statistics *values, int group_size) {
    int heads = keys->moments.rows / head_width(keys);
    int *order = ls_scratch_alloc(scratch, heads, sizeof(int));
    for (int head = 0; head < heads; head++)
        order[head] = head;
    if (group_size == heads)
        return order;
    ls_dense similarity = ls_zeros(scratch, heads, heads);
    add_similarity(scratch, keys, similarity);
    add_similarity(scratch, values, similarity);
    while (swap_best_pair(similarity, order, group_size))
        continue;
    return order;
}

/* Channels that may be mixed only among themselves, across the heads of one group: either one RoPE
 * pair, or all the channels that RoPE does not rotate. */
typedef struct {
    const int *heads; /* [group_size] */
    int group_size;
    int channels[LS_MAX_HEAD_WIDTH], channel_count; /* indices within a head */
    bool is_rope_pair;
} channel_set;

/* Maps an index into the set's [group_size][channel_count] to one into all [heads][width]. */
static int channel_index(const ls_head_statistics *statistics, const channel_set *set, int index) {
    return set->heads[index / set->channel_count] * head_width(statistics) +
           set->channels[index % set->channel_count];
}

/* Averages each 2 x 2 block of `a` over all rotations, which leaves a block [[re, -im], [im, re]].
 * A RoPE pair is a complex number, and only a complex factor commutes with RoPE; under a norm's
 * gain, only a real one (`real_only`). The average is the part of the matrix that matters to such
 * factors. */
static void average_over_rotations(ls_dense a, bool real_only) {
    for (int i = 0; i < a.rows; i += 2)
        for (int j = 0; j < a.columns; j += 2) {
            float real_part = (LS_AT(a, i, j) + LS_AT(a, i + 1, j + 1)) / 2;
            float imaginary_part = real_only ? 0 : (LS_AT(a, i + 1, j) - LS_AT(a, i, j + 1)) / 2;
            LS_AT(a, i, j) = real_part;
            LS_AT(a, i + 1, j + 1) = real_part;
            LS_AT(a, i + 1, j) = imaginary_part;
            LS_AT(a, i, j + 1) = -imaginary_part;
        }
}

/* Makes two rows into a mix that commutes with RoPE. Row 0 holds a complex factor (real part,
 * imaginary part) for each head, which is made real if `real_only` is set. Row 1 becomes row 0
 * rotated by 90 degrees. */
static void make_mix_commute_with_rope(ls_dense mix, bool real_only) {
    /* A view of row 0 as [head][2]. */
    ls_dense factors = {.data = mix.data,
                        .rows = mix.columns / 2,
                        .columns = 2,
                        .row_stride = 2,
                        .column_stride = 1};
    ls_dense real_part = ls_columns(factors, 0, 1), imaginary_part = ls_columns(factors, 1, 1);
    /* If the factors must be real, both columns are multiples of the solution. One may be zero, so
     * the larger is kept. */
    if (real_only &&
        ls_inner_product(imaginary_part, imaginary_part) > ls_inner_product(real_part, real_part))
        ls_copy_elements(real_part, imaginary_part);
    if (real_only)
        ls_scale(imaginary_part, 0);
    for (int j = 0; j < mix.columns; j += 2) {
        LS_AT(mix, 1, j) = -LS_AT(mix, 0, j + 1);
        LS_AT(mix, 1, j + 1) = LS_AT(mix, 0, j);
    }
}

/* Returns the best [channel_count][group_size * channel_count] mix of a channel set, by weighted
 * PCA. The square root of a head's cost matrix maps it to a basis in which all errors cost the
 * same. There the top principal components are the best low-rank approximation (Eckart-Young).
 * `moments` are those of the set's own channels. */
static ls_dense principal_mixes(ls_scratch *scratch, const ls_head_statistics *statistics,
                                const channel_set *set, ls_dense moments) {
    int count = set->channel_count;
    ls_dense cost_roots = ls_zeros(scratch, moments.rows, count);
    for (int i = 0; i < cost_roots.rows; i++)
        for (int j = 0; j < count; j++)
            LS_AT(cost_roots, i, j) =
                LS_AT(statistics->costs, channel_index(statistics, set, i), set->channels[j]);
    if (set->is_rope_pair)
        average_over_rotations(cost_roots, /*real_only=*/true);
    for (int head = 0; head < set->group_size; head++)
        ls_take_square_root(scratch, ls_head_rows(cost_roots, head, count));
    /* weighted = cost_roots * moments * cost_roots */
    ls_dense left_weighted = ls_block_diagonal_product(scratch, cost_roots, moments);
    ls_dense weighted =
        ls_block_diagonal_product(scratch, cost_roots, ls_transposed(left_weighted));
    ls_dense components = ls_principal_components(scratch, weighted, count);
    if (set->is_rope_pair)
        make_mix_commute_with_rope(components, statistics->has_qk_norm);
    return ls_transposed(ls_block_diagonal_product(scratch, cost_roots, ls_transposed(components)));
}

/* Writes the rows of one channel set into `mixing_rows`, the mixing matrix of its group's merged
 * head. */
static void mix_channels(ls_scratch *scratch, const ls_head_statistics *statistics,
                         const channel_set *set, ls_dense mixing_rows) {
    size_t mark = scratch->count;
    int size = set->group_size * set->channel_count;
    ls_dense moments = ls_zeros(scratch, size, size);
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++)
            LS_AT(moments, i, j) = LS_AT(statistics->moments, channel_index(statistics, set, i),
                                         channel_index(statistics, set, j));
    if (set->is_rope_pair)
        average_over_rotations(moments, statistics->has_qk_norm);
    ls_dense mixes = principal_mixes(scratch, statistics, set, moments);
    /* Scales each new channel to the mean square of the old ones, which suits fp16, an 8-bit KV
     * cache and further training. */
    ls_dense mixed_moments = ls_product(scratch, mixes, moments);
    double old_mean_square = ls_trace(moments) / size;
    for (int i = 0; i < set->channel_count; i++) {
        ls_dense mix = ls_rows(mixes, i, 1);
        double mean_square = ls_inner_product(ls_rows(mixed_moments, i, 1), mix);
        /* The floor keeps a channel that is nearly zero from being magnified without limit. */
        mean_square = fmax(mean_square, 1e-4 * old_mean_square * ls_inner_product(mix, mix));
        for (int j = 0; mean_square > 0 && j < size; j++)
            LS_AT(mixing_rows, set->channels[i], channel_index(statistics, set, j)) =
                (float)(LS_AT(mix, 0, j) * sqrt(old_mean_square / mean_square));
    }
    ls_scratch_rewind(scratch, mark);
}

ls_dense ls_mixing_matrix(ls_scratch *scratch, const ls_head_statistics *statistics,
                          const int *order, int group_size) {
    int width = head_width(statistics);
    ls_dense mixing =
        ls_zeros(scratch, statistics->moments.rows / group_size, statistics->moments.rows);
    for (int group = 0; group < mixing.rows / width; group++) {
        const int *heads = order + group * group_size;
        ls_dense mixing_rows = ls_head_rows(mixing, group, width);
        for (int i = 0; i < statistics->rope_pairs; i++) {
            channel_set pair = {.heads = heads,
                                .group_size = group_size,
                                .channels = {i, statistics->rope_pairs + i},
                                .channel_count = 2,
                                .is_rope_pair = true};
            mix_channels(scratch, statistics, &pair, mixing_rows);
        }
        channel_set unrotated = {.heads = heads, .group_size = group_size};
        for (int i = 2 * statistics->rope_pairs; i < width; i++)
            unrotated.channels[unrotated.channel_count++] = i;
        if (unrotated.channel_count > 0)
            mix_channels(scratch, statistics, &unrotated, mixing_rows);
    }
    return mixing;
}
