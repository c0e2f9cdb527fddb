/* Draws line plots and stacked bar plots as SVG. A point has a median `y`, an error bar from `low`
 * to `high`, and an `ideal`: the y that linear scaling would give, or NaN. A style is an index that
 * picks a colour and a marker shape. A chart grows downwards: its height_px is the bottom of what
 * has been drawn so far. Small unnamed numbers are spacings in pixels. */
#include "launch/report/plots.h"

#include <math.h>
#include <stdlib.h>

#include "launch/report/axis.h"

enum { PLOT_PX = 200, BAR_PX = 14, RIGHT_PX = CHART_WIDTH_PX - MARGIN_PX };
/* Values that differ by more than this factor get a logarithmic scale. */
enum { WIDE_RANGE = 8 };

/* Chooses both axes so that they hold every point, error bar and ideal. */
static void fit_axes(const line_plot *plot, axis *x, axis *y) {
    double min = INFINITY, max = 0, min_median = INFINITY, max_median = 0;
    *x = (axis){.min = INFINITY};
    for (const series *line = plot->lines; line < plot->lines + plot->count; line++) {
        for (const point *p = line->points; p < line->points + line->count; p++) {
            x->min = fmin(x->min, p->x);
            x->max = fmax(x->max, p->x);
            min = fmin(min, fmin(p->low, p->ideal));
            max = fmax(max, fmax(p->high, p->ideal));
            min_median = fmin(min_median, fmin(p->y, p->ideal));
            max_median = fmax(max_median, fmax(p->y, p->ideal));
        }
    }
    /* The medians decide, so that one stray repeat does not make the scale logarithmic. */
    bool is_wide = max_median > WIDE_RANGE * min_median;
    *y = is_wide && !plot->is_share_of_ideal ? logarithmic_axis(min, max) : axis_from_zero(max);
    /* A logarithmic y axis takes a logarithmic x axis, so that linear scaling is a straight line.
     */
    x->logarithmic = y->logarithmic || x->max > WIDE_RANGE * x->min;
}

static char *axis_name(const char *unit, const axis *scale) {
    return ls_format("%s%s", unit, scale->logarithmic ? " (log scale)" : "");
}

/* Draws the y axis and its grid, and sets its pixel range. Returns the x pixel at which the plot
 * starts, right of the tick labels. */
static double draw_y_axis(chart *canvas, axis *y, const char *unit) {
    char *name = axis_name(unit, y);
    canvas->height_px += 4;
    draw_paragraph(canvas, "soft", MARGIN_PX, name);
    free(name);
    y->to_px = canvas->height_px + 14;
    y->from_px = y->to_px + PLOT_PX;
    canvas->height_px = y->from_px;
    double left_px = 0;
    for (int i = 0; i < y->tick_count; i++)
        left_px = fmax(left_px, MARGIN_PX + text_width_px(format_number(y->ticks[i]).text) + 8);
    for (int i = 0; i < y->tick_count; i++) {
        double y_px = position_px(y, y->ticks[i]);
        draw_straight_line(canvas, "grid", left_px, y_px, RIGHT_PX, y_px);
        draw_text(canvas, "soft end", left_px - 6, y_px + 4.5, format_number(y->ticks[i]).text);
    }
    draw_straight_line(canvas, "base", left_px, y->from_px, RIGHT_PX, y->from_px);
    return left_px;
}

/* The smallest x above `after` in any line, or infinity. cursors[i] is where the search in line i
 * goes on; `after` must not decrease between calls. */
static double next_x(const line_plot *plot, size_t cursors[STYLES], double after) {
    double next = INFINITY;
    for (int i = 0; i < plot->count; i++) {
        const series *line = &plot->lines[i];
        while (cursors[i] < line->count && line->points[cursors[i]].x <= after)
            cursors[i]++;
        if (cursors[i] < line->count)
            next = fmin(next, line->points[cursors[i]].x);
    }
    return next;
}

/* Draws the x axis. Its ticks are the x values that were measured: always the last one, and each
 * other one whose label has room. */
static void draw_x_axis(chart *canvas, const axis *x, const line_plot *plot) {
    size_t cursors[STYLES] = {0};
    double taken_until_px = 0;
    double last_label_px = x->to_px - text_width_px(format_number(x->max).text) / 2;
    double value = x->min;
    while (isfinite(value)) {
        double x_px = position_px(x, value);
        double half_width_px = text_width_px(format_number(value).text) / 2 + 5;
        bool has_room =
            x_px - half_width_px >= taken_until_px && x_px + half_width_px <= last_label_px;
        if (has_room || value == x->max) {
            draw_straight_line(canvas, "base", x_px, canvas->height_px, x_px,
                               canvas->height_px + 4);
            draw_text(canvas, "soft middle", x_px, canvas->height_px + LINE_PX,
                      format_number(value).text);
            taken_until_px = x_px + half_width_px;
        }
        value = next_x(plot, cursors, value);
    }
    char *name = axis_name(plot->x_unit, x);
    canvas->height_px += 2 * LINE_PX;
    draw_text(canvas, "soft middle", (x->from_px + x->to_px) / 2, canvas->height_px, name);
    free(name);
}

/* Draws the solid line through a series' measured values, or with `is_ideal_line` the dashed
 * reference line through the values that linear scaling would give. */
static void draw_polyline(chart *canvas, const series *line, bool is_ideal_line, int style,
                          const axis *x, const axis *y) {
    put_markup(&canvas->svg, "<polyline class=\"%s\" stroke=\"%s\" points=\"",
               is_ideal_line ? "ideal" : "series", style_colour(style));
    for (const point *p = line->points; p < line->points + line->count; p++)
        put_markup(&canvas->svg, "%.1f,%.1f ", position_px(x, p->x),
                   position_px(y, is_ideal_line ? p->ideal : p->y));
    put_markup(&canvas->svg, "\"/>\n");
}

/* Draws a series' reference line if it has one, its measured line, and each point's error bar and
 * marker. */
static void draw_series(chart *canvas, const line_plot *plot, const series *line, const axis *x,
                        const axis *y) {
    if (!isnan(line->points[0].ideal))
        draw_polyline(canvas, line, true, plot->is_share_of_ideal ? GREY_STYLE : line->style, x, y);
    draw_polyline(canvas, line, false, line->style, x, y);
    for (const point *p = line->points; p < line->points + line->count; p++) {
        double x_px = position_px(x, p->x);
        ls_buffer tooltip = {0};
        put_markup(&tooltip, "%s %s", format_number(p->y).text, plot->y_unit);
        if (p->low < p->high) {
            put_markup(&tooltip, " (%s to %s)", format_number(p->low).text,
                       format_number(p->high).text);
            put_markup(&canvas->svg,
                       "<path class=\"spread\" fill=\"none\" stroke=\"%s\" "
                       "d=\"M%.1f %.1fh10m-5 0V%.1fm-5 0h10\"/>\n",
                       style_colour(line->style), x_px - 5, position_px(y, p->low),
                       position_px(y, p->high));
        }
        draw_marker(canvas, line->style, x_px, position_px(y, p->y), tooltip.text);
        free(tooltip.text);
    }
}

void draw_line_plot(chart *canvas, const line_plot *plot) {
    legend_key keys[STYLES + 1];
    for (int i = 0; i < plot->count; i++)
        keys[i] = (legend_key){plot->lines[i].label, MARKER_KEY, plot->lines[i].style};
    bool has_ideal = !isnan(plot->lines[0].points[0].ideal);
    keys[plot->count] = (legend_key){.label = has_ideal ? "ideal" : "", .look = DASHES_KEY};
    draw_legend(canvas, keys, plot->count + 1);

    axis x, y;
    fit_axes(plot, &x, &y);
    x.from_px = draw_y_axis(canvas, &y, plot->y_unit) + 16;
    x.to_px = RIGHT_PX - fmax(16, text_width_px(format_number(x.max).text) / 2);
    draw_x_axis(canvas, &x, plot);
    for (int i = 0; i < plot->count; i++)
        draw_series(canvas, plot, &plot->lines[i], &x, &y);
}

static double bar_length(const bar *drawn) {
    double sum = 0;
    for (int segment = 0; segment < STYLES; segment++)
        sum += drawn->segments[segment];
    return sum;
}

/* Draws one horizontal bar below all that has been drawn: its label, its segments, and its
 * total. */
static void draw_bar(chart *canvas, const bar_plot *plot, const bar *drawn, const axis *x) {
    canvas->height_px += 6;
    draw_paragraph(canvas, "key", MARGIN_PX, drawn->label);
    double top_px = canvas->height_px + 5, sum = 0;
    for (int segment = 0; segment < plot->segment_count; segment++) {
        if (drawn->segments[segment] == 0)
            continue;
        double from_px = position_px(x, sum);
        sum += drawn->segments[segment];
        double to_px = position_px(x, sum);
        /* A gap of one pixel separates the segments for colour-blind readers. */
        put_markup(&canvas->svg,
                   "<rect fill=\"%s\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\">"
                   "<title>%s: %s %s</title></rect>\n",
                   style_colour(segment), from_px, top_px, fmax(to_px - from_px - 1, 0.5), BAR_PX,
                   plot->segment_names[segment], format_number(drawn->segments[segment]).text,
                   plot->unit);
    }
    canvas->height_px = top_px + BAR_PX;
    char *total = ls_format("%s %s", format_number(sum).text, plot->unit);
    draw_text(canvas, "soft", position_px(x, sum) + 5, canvas->height_px - 2.5, total);
    free(total);
}

/* Each bar has its label above it and its total beside it, so the plot needs no ticks. The legend
 * names only the segments that some bar has. */
void draw_bar_plot(chart *canvas, const bar_plot *plot) {
    legend_key keys[STYLES] = {0};
    for (int segment = 0; segment < plot->segment_count; segment++)
        keys[segment] = (legend_key){"", BLOCK_KEY, segment};
    axis x = {.from_px = MARGIN_PX, .to_px = RIGHT_PX - 70};
    for (const bar *drawn = plot->bars; drawn < plot->bars + plot->count; drawn++) {
        x.max = fmax(x.max, bar_length(drawn));
        for (int segment = 0; segment < plot->segment_count; segment++)
            if (drawn->segments[segment] > 0)
                keys[segment].label = plot->segment_names[segment];
    }
    draw_legend(canvas, keys, plot->segment_count);
    for (size_t i = 0; i < plot->count; i++)
        draw_bar(canvas, plot, &plot->bars[i], &x);
}
