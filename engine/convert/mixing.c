#include "engine/convert/mixing.h"

#include <float.h>
#include <math.h>

#include "kernels/operands.h"

static int width_of(const ls_heads_seen *seen) {
    return seen->costs.columns;
}

static ls_dense block(ls_dense a, int row, int column, int width) {
    return ls_columns(ls_head(a, row, width), column * width, width);
}

/* Adds, for each two heads, the share of the one's cost that is spared by knowing the other. */
static void add_likeness(ls_pile *pile, const ls_heads_seen *seen, ls_dense likeness) {
    int width = width_of(seen);
    for (int known = 0; known < likeness.rows; known++) {
        size_t mark = pile->count;
        ls_dense shared = ls_head(seen->spread, known, width);
        ls_dense guesses =
            ls_solve(pile, block(seen->spread, known, known, width), shared, LS_SLIGHT_RIDGE);
        for (int head = 0; head < likeness.rows; head++) {
            ls_dense cost = ls_head(seen->costs, head, width);
            double spared = ls_inner(ls_product(pile, block(guesses, 0, head, width), cost),
                                     block(shared, 0, head, width));
            double all = ls_inner(cost, block(seen->spread, head, head, width));
            LS_AT(likeness, known, head) += (float)(spared / (all + FLT_MIN));
        }
        ls_pile_cut(pile, mark);
    }
}

/* Of a head to the group of a place, leaving out the head that is there. */
static double likeness_at(ls_dense likeness, const int *order, int members, int head, int place) {
    double sum = 0;
    for (int i = place - place % members, end = i + members; i < end; i++)
        if (i != place)
            sum += LS_AT(likeness, head, order[i]) + LS_AT(likeness, order[i], head);
    return sum;
}

/* Makes the exchange of two heads that gains most, if any does. */
static bool exchange_heads(ls_dense likeness, int *order, int members) {
    double most = 1e-6;
    int first = 0, second = 0;
    for (int i = 0; i < likeness.rows; i++)
        for (int j = 0; j < i - i % members; j++) {
            double gain = likeness_at(likeness, order, members, order[i], j) +
                          likeness_at(likeness, order, members, order[j], i) -
                          likeness_at(likeness, order, members, order[i], i) -
                          likeness_at(likeness, order, members, order[j], j);
            if (gain > most) {
                most = gain;
                first = i;
                second = j;
            }
        }
    int head = order[first];
    order[first] = order[second];
    order[second] = head;
    return first != second;
}

int *ls_group_heads(ls_pile *pile, const ls_heads_seen *keys, const ls_heads_seen *values,
                    int members) {
    int heads = keys->spread.rows / width_of(keys), *order = ls_pile_take(pile, heads, sizeof(int));
    for (int head = 0; head < heads; head++)
        order[head] = head;
    if (members == heads)
        return order;
    ls_dense likeness = ls_zeros(pile, heads, heads);
    add_likeness(pile, keys, likeness);
    add_likeness(pile, values, likeness);
    while (exchange_heads(likeness, order, members))
        continue;
    return order;
}

/* Some numbers of a head, the same in all members of a group, that are mixed among themselves. */
typedef struct {
    const int *heads;
    int members;
    int numbers[LS_MAX_HEAD_WIDTH], count;
    bool turns; /* it is one of RoPE's pairs */
} band;

/* Where the band's numbers, member after member, lie among those of all heads. */
static int place_of(const ls_heads_seen *seen, const band *part, int index) {
    return part->heads[index / part->count] * width_of(seen) + part->numbers[index % part->count];
}

/* A pair is a complex number, and what commutes with RoPE is a complex factor; with a gain too, a
 * real one. This leaves the part of a matrix that such factors can tell apart. */
static void average_over_turns(ls_dense a, bool real) {
    for (int i = 0; i < a.rows; i += 2)
        for (int j = 0; j < a.columns; j += 2) {
            float along = (LS_AT(a, i, j) + LS_AT(a, i + 1, j + 1)) / 2;
            float across = real ? 0 : (LS_AT(a, i + 1, j) - LS_AT(a, i, j + 1)) / 2;
            LS_AT(a, i, j) = LS_AT(a, i + 1, j + 1) = along;
            LS_AT(a, i + 1, j) = across;
            LS_AT(a, i, j + 1) = -across;
        }
}

/* Makes the first row's factors real, if they must be, and the second row its quarter turn. */
static void complete_pair(ls_dense rows, bool real) {
    ls_dense pairs = {rows.numbers, rows.columns / 2, 2, 2, 1};
    ls_dense along = ls_columns(pairs, 0, 1), across = ls_columns(pairs, 1, 1);
    /* With real factors both columns are multiples of the answer, and one may be zero. */
    if (real && ls_inner(across, across) > ls_inner(along, along))
        ls_put(along, across);
    if (real)
        ls_scale(across, 0);
    for (int j = 0; j < rows.columns; j += 2) {
        LS_AT(rows, 1, j) = -LS_AT(rows, 0, j + 1);
        LS_AT(rows, 1, j + 1) = LS_AT(rows, 0, j);
    }
}

/* The root of its costs takes each member into a basis where all errors cost alike. There the
 * principal components are the best that can be kept (Eckart and Young). */
static ls_dense principal_mixes(ls_pile *pile, const ls_heads_seen *seen, const band *part,
                                ls_dense spread) {
    int count = part->count;
    ls_dense roots = ls_zeros(pile, spread.rows, count);
    for (int i = 0; i < roots.rows; i++)
        for (int j = 0; j < count; j++)
            LS_AT(roots, i, j) = LS_AT(seen->costs, place_of(seen, part, i), part->numbers[j]);
    if (part->turns)
        average_over_turns(roots, true);
    for (int member = 0; member < part->members; member++)
        ls_take_root(pile, ls_head(roots, member, count));
    ls_dense half = ls_product_by_head(pile, roots, spread);
    ls_dense components =
        ls_principal_components(pile, ls_product_by_head(pile, roots, ls_turned(half)), count);
    if (part->turns)
        complete_pair(components, seen->normed);
    return ls_turned(ls_product_by_head(pile, roots, ls_turned(components)));
}

static void mix_band(ls_pile *pile, const ls_heads_seen *seen, const band *part, ls_dense to) {
    size_t mark = pile->count;
    int size = part->members * part->count;
    ls_dense spread = ls_zeros(pile, size, size);
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++)
            LS_AT(spread, i, j) =
                LS_AT(seen->spread, place_of(seen, part, i), place_of(seen, part, j));
    if (part->turns)
        average_over_turns(spread, seen->normed);
    ls_dense mixes = principal_mixes(pile, seen, part, spread);
    /* The new numbers get the size of the old, which suits fp16, an 8-bit cache and training. */
    ls_dense spreads = ls_product(pile, mixes, spread);
    double usual = ls_trace(spread) / size;
    for (int i = 0; i < part->count; i++) {
        ls_dense mix = ls_rows(mixes, i, 1);
        double own = ls_inner(ls_rows(spreads, i, 1), mix);
        own = fmax(own, 1e-4 * usual * ls_inner(mix, mix));
        for (int j = 0; own > 0 && j < size; j++)
            LS_AT(to, part->numbers[i], place_of(seen, part, j)) =
                (float)(LS_AT(mix, 0, j) * sqrt(usual / own));
    }
    ls_pile_cut(pile, mark);
}

ls_dense ls_mixing(ls_pile *pile, const ls_heads_seen *seen, const int *order, int members) {
    int width = width_of(seen);
    ls_dense mixing = ls_zeros(pile, seen->spread.rows / members, seen->spread.rows);
    for (int group = 0; group < mixing.rows / width; group++, order += members) {
        ls_dense to = ls_head(mixing, group, width);
        for (int i = 0; i < seen->pairs; i++)
            mix_band(pile, seen, &(band){order, members, {i, seen->pairs + i}, 2, true}, to);
        band still = {order, members, {0}, 0, false};
        for (int i = 2 * seen->pairs; i < width; i++)
            still.numbers[still.count++] = i;
        if (still.count > 0)
            mix_band(pile, seen, &still, to);
    }
    return mixing;
}
