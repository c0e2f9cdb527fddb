/* Chooses a chart's axes. They end, and have their ticks, on round numbers: the sequence ..., 0.5,
 * 1, 2, 5, 10, ..., which has three entries a decade, and 1 at index 0. */
#include "launch/report/axis.h"

#include <math.h>

enum { MAX_STEPS = 6 };
/* A relative tolerance, so that a rounding error in a round value does not add a tick. */
static const double tolerance = 1e-9;

/* Returns the round number with this index, which may be negative. */
static double round_number_at(int index) {
    static const double mantissas[] = {1, 2, 5};
    int decade = (int)floor(index / 3.0);
    return mantissas[index - 3 * decade] * pow(10, decade);
}

/* The index of the smallest round number that is not below `value`. */
static int round_index_at_or_above(double value) {
    int index = 3 * (int)floor(log10(value));
    while (round_number_at(index) < value * (1 - tolerance))
        index++;
    return index;
}

/* The step between ticks is the smallest round number that reaches `max` in MAX_STEPS steps. */
axis axis_from_zero(double max) {
    double step = round_number_at(round_index_at_or_above(max / MAX_STEPS));
    axis scale = {.tick_count = (int)ceil(max / step - 2 * MAX_STEPS * tolerance) + 1};
    for (int i = 0; i < scale.tick_count; i++)
        scale.ticks[i] = i * step;
    scale.max = (scale.tick_count - 1) * step;
    return scale;
}

axis logarithmic_axis(double min, double max) {
    /* The indices of the largest round number at or below `min`, and the smallest from `max` up. */
    int first = round_index_at_or_above(min * (1 + 2 * tolerance)) - 1,
        last = round_index_at_or_above(max);
    axis scale = {.logarithmic = true, .min = round_number_at(first), .max = round_number_at(last)};
    /* Over a wide range, only powers of ten get a tick, and then only some of them. */
    int stride = 1;
    if (last - first > 9) {
        int decades = (last - first) / 3;
        stride = 3 * (1 + decades / (MAX_STEPS + 1));
    }
    for (int index = first; index <= last; index++)
        if (index % stride == 0)
            scale.ticks[scale.tick_count++] = round_number_at(index);
    return scale;
}

double position_px(const axis *scale, double value) {
    double share = 0.5;
    if (scale->max > scale->min && scale->logarithmic)
        share = log(value / scale->min) / log(scale->max / scale->min);
    else if (scale->max > scale->min)
        share = (value - scale->min) / (scale->max - scale->min);
    return scale->from_px + share * (scale->to_px - scale->from_px);
}
