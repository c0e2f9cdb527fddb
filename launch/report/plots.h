/* Line plots and stacked bar plots, which are drawn on a chart. */
#ifndef LOCKSTEP_LAUNCH_REPORT_PLOTS_H
#define LOCKSTEP_LAUNCH_REPORT_PLOTS_H

#include "launch/report/chart.h"

/* `low` and `high` are the ends of the error bar, and `ideal` lies on a dashed reference line. All
 * values are above 0, but `ideal` is NaN if there is no such line. */
typedef struct {
    double x, y, low, high, ideal;
} point;

typedef struct {
    char *label;
    int style;
    point *points; /* one or more, sorted by x */
    size_t count;
} series;

typedef struct {
    const char *x_unit, *y_unit;
    bool is_share_of_ideal; /* then the y axis starts at zero, and all lines have one grey ideal */
    series lines[STYLES];
    int count;
} line_plot;
/* Draws the legend, the axes and every series, below all that the chart has so far. */
void draw_line_plot(chart *canvas, const line_plot *plot);

typedef struct {
    char *label;
    double segments[STYLES]; /* stacked; none is below 0, and some are above */
} bar;

typedef struct {
    const char *unit, *const *segment_names;
    int segment_count;
    bar *bars; /* one or more */
    size_t count;
} bar_plot;
void draw_bar_plot(chart *canvas, const bar_plot *plot);

#endif
