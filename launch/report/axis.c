#include "launch/report/axis.h"

#include <math.h>

enum { MOST_STEPS = 6 };
/* Keeps a value that is round but for its last bits from costing another tick. */
static const double slack = 1e-9;

/* ..., 0.5, 1, 2, 5, 10, ... with 1 at index 0. */
static double round_number(int index) {
    int decade = (int)floor(index / 3.0);
    return (double[]){1, 2, 5}[index - 3 * decade] * pow(10, decade);
}

static int index_at_or_above(double value) {
    int index = 3 * (int)floor(log10(value));
    while (round_number(index) < value * (1 - slack))
        index++;
    return index;
}

axis axis_from_zero(double most) {
    double step = round_number(index_at_or_above(most / MOST_STEPS));
    axis scale = {.tick_count = (int)ceil(most / step - 2 * MOST_STEPS * slack) + 1};
    for (int i = 0; i < scale.tick_count; i++)
        scale.ticks[i] = scale.most = i * step;
    return scale;
}

axis logarithmic_axis(double least, double most) {
    int first = index_at_or_above(least * (1 + 2 * slack)) - 1, last = index_at_or_above(most);
    axis scale = {true, .least = round_number(first), .most = round_number(last)};
    /* Over a wide range, only powers of ten get a tick, and then only some of them. */
    int stride = last - first <= 9 ? 1 : 3 * (1 + (last - first) / 3 / (MOST_STEPS + 1));
    for (int index = first; index <= last; index++)
        if (index % stride == 0)
            scale.ticks[scale.tick_count++] = round_number(index);
    return scale;
}

double position_px(const axis *scale, double value) {
    double share = scale->logarithmic ? log(value / scale->least) / log(scale->most / scale->least)
                                      : (value - scale->least) / (scale->most - scale->least);
    return scale->from_px +
           (scale->most > scale->least ? share : 0.5) * (scale->to_px - scale->from_px);
}
