/* Scales and their ticks. */
#ifndef LOCKSTEP_LAUNCH_REPORT_AXIS_H
#define LOCKSTEP_LAUNCH_REPORT_AXIS_H

#include <stdbool.h>

enum { MAX_TICKS = 12 };

typedef struct {
    bool logarithmic;
    double least, most;
    double from_px, to_px; /* where those two lie; the caller sets them */
    double ticks[MAX_TICKS];
    int tick_count;
} axis;

/* These end on round numbers. Their arguments are above 0. */
axis axis_from_zero(double most);
axis logarithmic_axis(double least, double most);

double position_px(const axis *scale, double value);

#endif
