#include "launch/report/plots.h"

#include <math.h>
#include <stdlib.h>

#include "launch/report/axis.h"

enum { PLOT_PX = 200, BAR_PX = 14, RIGHT_PX = CHART_WIDTH_PX - MARGIN_PX };
/* Values that differ by more than this factor get a logarithmic scale. */
enum { WIDE_RANGE = 8 };

static void fit_axes(const line_plot *plot, axis *x, axis *y) {
    double least = INFINITY, most = 0, least_median = INFINITY, most_median = 0;
    *x = (axis){.least = INFINITY};
    for (const series *line = plot->lines; line < plot->lines + plot->count; line++) {
        for (const point *at = line->points; at < line->points + line->count; at++) {
            x->least = fmin(x->least, at->x), x->most = fmax(x->most, at->x);
            least = fmin(least, fmin(at->low, at->ideal));
            most = fmax(most, fmax(at->high, at->ideal));
            least_median = fmin(least_median, fmin(at->y, at->ideal));
            most_median = fmax(most_median, fmax(at->y, at->ideal));
        }
    }
    /* One stray repeat must not give a chart another kind of scale than its neighbours have. */
    bool is_wide = most_median > WIDE_RANGE * least_median;
    *y = is_wide && !plot->of_ideal ? logarithmic_axis(least, most) : axis_from_zero(most);
    /* With both alike, what is proportional is straight. */
    x->logarithmic = y->logarithmic || x->most > WIDE_RANGE * x->least;
}

static char *axis_name(const char *unit, const axis *scale) {
    return ls_format("%s%s", unit, scale->logarithmic ? " (log scale)" : "");
}

/* Returns where the plot begins, right of the labels. */
static double draw_y_axis(chart *on, axis *y, const char *unit) {
    char *name = axis_name(unit, y);
    on->height_px += 4;
    draw_paragraph(on, "soft", MARGIN_PX, name);
    free(name);
    y->to_px = on->height_px + 14;
    y->from_px = on->height_px = y->to_px + PLOT_PX;
    double left_px = 0;
    for (int i = 0; i < y->tick_count; i++)
        left_px = fmax(left_px, MARGIN_PX + text_width_px(number(y->ticks[i]).text) + 8);
    for (int i = 0; i < y->tick_count; i++) {
        double y_px = position_px(y, y->ticks[i]);
        draw_rule(on, "grid", left_px, y_px, RIGHT_PX, y_px);
        draw_text(on, "soft end", left_px - 6, y_px + 4.5, number(y->ticks[i]).text);
    }
    draw_rule(on, "base", left_px, y->from_px, RIGHT_PX, y->from_px);
    return left_px;
}

static double next_x(const line_plot *plot, size_t passed[STYLES], double after) {
    double next = INFINITY;
    for (int i = 0; i < plot->count; i++) {
        const series *line = &plot->lines[i];
        while (passed[i] < line->count && line->points[passed[i]].x <= after)
            passed[i]++;
        next = passed[i] < line->count ? fmin(next, line->points[passed[i]].x) : next;
    }
    return next;
}

/* The ticks are the values that were measured: the last, and the others that have room. */
static void draw_x_axis(chart *on, const axis *x, const line_plot *plot) {
    size_t passed[STYLES] = {0};
    double free_px = 0, last_px = x->to_px - text_width_px(number(x->most).text) / 2;
    double value = x->least;
    while (isfinite(value)) {
        double x_px = position_px(x, value), half_px = text_width_px(number(value).text) / 2 + 5;
        if (value == x->most || (x_px - half_px >= free_px && x_px + half_px <= last_px)) {
            draw_rule(on, "base", x_px, on->height_px, x_px, on->height_px + 4);
            draw_text(on, "soft middle", x_px, on->height_px + LINE_PX, number(value).text);
            free_px = x_px + half_px;
        }
        value = next_x(plot, passed, value);
    }
    char *name = axis_name(plot->x_unit, x);
    on->height_px += 2 * LINE_PX;
    draw_text(on, "soft middle", (x->from_px + x->to_px) / 2, on->height_px, name);
    free(name);
}

static void draw_path(chart *on, const series *line, bool ideal, int style, const axis *x,
                      const axis *y) {
    put(&on->svg, "<polyline class=\"%s\" stroke=\"%s\" points=\"", ideal ? "ideal" : "series",
        style_colour(style));
    for (const point *at = line->points; at < line->points + line->count; at++)
        put(&on->svg, "%.1f,%.1f ", position_px(x, at->x),
            position_px(y, ideal ? at->ideal : at->y));
    put(&on->svg, "\"/>\n");
}

static void draw_series(chart *on, const line_plot *plot, const series *line, const axis *x,
                        const axis *y) {
    if (!isnan(line->points->ideal))
        draw_path(on, line, true, plot->of_ideal ? GREY_STYLE : line->style, x, y);
    draw_path(on, line, false, line->style, x, y);
    for (const point *at = line->points; at < line->points + line->count; at++) {
        double x_px = position_px(x, at->x);
        ls_buffer tip = {0};
        put(&tip, "%s %s", number(at->y).text, plot->y_unit);
        if (at->low < at->high) {
            put(&tip, " (%s to %s)", number(at->low).text, number(at->high).text);
            put(&on->svg,
                "<path class=\"spread\" fill=\"none\" stroke=\"%s\" "
                "d=\"M%.1f %.1fh10m-5 0V%.1fm-5 0h10\"/>\n",
                style_colour(line->style), x_px - 5, position_px(y, at->low),
                position_px(y, at->high));
        }
        draw_marker(on, line->style, x_px, position_px(y, at->y), tip.text);
        free(tip.text);
    }
}

void draw_lines(chart *on, const line_plot *plot) {
    legend_key keys[STYLES + 1];
    for (int i = 0; i < plot->count; i++)
        keys[i] = (legend_key){plot->lines[i].label, MARKER_KEY, plot->lines[i].style};
    keys[plot->count] =
        (legend_key){isnan(plot->lines->points->ideal) ? "" : "ideal", DASHES_KEY, 0};
    draw_legend(on, keys, plot->count + 1);

    axis x, y;
    fit_axes(plot, &x, &y);
    x.from_px = draw_y_axis(on, &y, plot->y_unit) + 16;
    x.to_px = RIGHT_PX - fmax(16, text_width_px(number(x.most).text) / 2);
    draw_x_axis(on, &x, plot);
    for (int i = 0; i < plot->count; i++)
        draw_series(on, plot, &plot->lines[i], &x, &y);
}

static double bar_length(const bar *each) {
    double sum = 0;
    for (int part = 0; part < STYLES; part++)
        sum += each->parts[part];
    return sum;
}

static void draw_bar(chart *on, const bar_plot *plot, const bar *each, const axis *x) {
    on->height_px += 6;
    draw_paragraph(on, "key", MARGIN_PX, each->label);
    double top_px = on->height_px + 5, sum = 0;
    for (int part = 0; part < plot->part_count; part++) {
        if (each->parts[part] == 0)
            continue;
        double from_px = position_px(x, sum), to_px = position_px(x, sum += each->parts[part]);
        /* A gap parts neighbours for those who see their colours alike. */
        put(&on->svg,
            "<rect fill=\"%s\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\">"
            "<title>%s: %s %s</title></rect>\n",
            style_colour(part), from_px, top_px, fmax(to_px - from_px - 1, 0.5), BAR_PX,
            plot->part_names[part], number(each->parts[part]).text, plot->unit);
    }
    on->height_px = top_px + BAR_PX;
    char *total = ls_format("%s %s", number(sum).text, plot->unit);
    draw_text(on, "soft", position_px(x, sum) + 5, on->height_px - 2.5, total);
    free(total);
}

/* Each bar has its label above it and its sum beside it, so it needs no ticks. */
void draw_bars(chart *on, const bar_plot *plot) {
    legend_key keys[STYLES] = {0};
    for (int part = 0; part < plot->part_count; part++)
        keys[part] = (legend_key){"", BLOCK_KEY, part};
    axis x = {.from_px = MARGIN_PX, .to_px = RIGHT_PX - 70};
    for (const bar *each = plot->bars; each < plot->bars + plot->count; each++) {
        x.most = fmax(x.most, bar_length(each));
        for (int part = 0; part < plot->part_count; part++)
            keys[part].label = each->parts[part] > 0 ? plot->part_names[part] : keys[part].label;
    }
    draw_legend(on, keys, plot->part_count);
    for (size_t i = 0; i < plot->count; i++)
        draw_bar(on, plot, &plot->bars[i], &x);
}
