/* A chart's axes: their range, their ticks, and the mapping from values to pixels. */
#ifndef LOCKSTEP_LAUNCH_REPORT_AXIS_H
#define LOCKSTEP_LAUNCH_REPORT_AXIS_H

#include <stdbool.h>

enum { MAX_TICKS = 12 };

typedef struct {
    bool logarithmic;
    double min, max;
    double from_px, to_px; /* the positions of `min` and `max`, which the caller sets */
    double ticks[MAX_TICKS];
    int tick_count;
} axis;

/* Each returns an axis that holds its arguments, which must be above 0, and ends on round numbers.
 */
axis axis_from_zero(double max);
axis logarithmic_axis(double min, double max);

/* Returns the pixel coordinate of `value`. An axis whose ends are equal puts all in its middle. */
double position_px(const axis *scale, double value);

#endif
