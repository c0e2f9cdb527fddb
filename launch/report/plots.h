/* The kinds of plot that a chart can hold. */
#ifndef LOCKSTEP_LAUNCH_REPORT_PLOTS_H
#define LOCKSTEP_LAUNCH_REPORT_PLOTS_H

#include "launch/report/chart.h"

/* All are above 0, but `ideal` is NaN where there is none. */
typedef struct {
    double x, y, low, high, ideal;
} point;

typedef struct {
    char *label;
    int style;
    point *points; /* one or more, by x */
    size_t count;
} series;

typedef struct {
    const char *x_unit, *y_unit;
    bool of_ideal; /* the values are shares of it, so they start at zero and have one in common */
    series lines[STYLES];
    int count;
} line_plot;
void draw_lines(chart *on, const line_plot *plot);

typedef struct {
    char *label;
    double parts[STYLES]; /* none below 0, and some above */
} bar;

typedef struct {
    const char *unit, *const *part_names;
    int part_count;
    bar *bars; /* one or more */
    size_t count;
} bar_plot;
void draw_bars(chart *on, const bar_plot *plot);

#endif
