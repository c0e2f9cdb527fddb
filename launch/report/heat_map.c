/* Draws a heat map as SVG. A chart grows downwards: its height_px is the bottom of what has been
 * drawn so far. Small unnamed numbers are spacings in pixels. */
#include "launch/report/heat_map.h"

#include <math.h>
#include <stdlib.h>

enum { ROW_PX = 32, GAP_PX = 2 };

/* Returns 0xRRGGBB, from dark red at a share of 0 through orange to pale blue at 1. Failures are
 * the darkest, so they stand out even without colour. */
static unsigned colour_of(double share) {
    static const double stops[][3] = {{140, 28, 19}, {244, 165, 96}, {214, 234, 246}};
    int lower = share >= 0.5 ? 1 : 0;
    double fraction = 2 * share - lower;
    unsigned colour = 0;
    for (int channel = 0; channel < 3; channel++) {
        double level =
            (1 - fraction) * stops[lower][channel] + fraction * stops[lower + 1][channel];
        colour = colour << 8 | lround(level);
    }
    return colour;
}

/* Draws one cell at the chart's current height, with its left edge at `x_px`. It is labelled with
 * its percentage, in white on the dark colours of low shares, so the map needs no colour key. */
static void draw_cell(chart *canvas, heat_cell cell, const char *unit, double x_px,
                      double width_px) {
    double share = cell.count / cell.total;
    put_markup(&canvas->svg,
               "<rect fill=\"#%06x\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\" rx=\"2\">"
               "<title>%s of %s %s</title></rect>\n",
               colour_of(share), x_px + GAP_PX / 2.0, canvas->height_px, width_px - GAP_PX,
               ROW_PX - GAP_PX, format_number(cell.count).text, format_number(cell.total).text,
               unit);
    /* Rounding must not show 100% if one was missed, nor 0% if one was found. */
    double percent = share > 0 && share < 1 ? fmin(fmax(100 * share, 1), 99) : 100 * share;
    char *label = ls_format("%.0f%s", percent, width_px > text_width_px("100%") + 12 ? "%" : "");
    draw_text(canvas, share < 0.22 ? "on-dark middle" : "on-pale middle", x_px + width_px / 2,
              canvas->height_px + ROW_PX / 2.0 + 3.5, label);
    free(label);
}

void draw_heat_map(chart *canvas, const heat_map *map) {
    double left_px = 0;
    for (int row = 0; row < map->row_count; row++)
        left_px = fmax(left_px, MARGIN_PX + text_width_px(format_number(map->rows[row]).text) + 8);
    double width_px = (CHART_WIDTH_PX - MARGIN_PX - left_px) / map->column_count;
    canvas->height_px += 4;
    draw_paragraph(canvas, "soft", MARGIN_PX, map->y_unit);
    canvas->height_px += 8;
    for (int row = 0; row < map->row_count; row++) {
        draw_text(canvas, "soft end", left_px - 6, canvas->height_px + ROW_PX / 2.0 + 3.5,
                  format_number(map->rows[row]).text);
        for (int column = 0; column < map->column_count; column++)
            if (map->cells[row][column].total > 0)
                draw_cell(canvas, map->cells[row][column], map->unit, left_px + column * width_px,
                          width_px);
        canvas->height_px += ROW_PX;
    }
    canvas->height_px += LINE_PX - 4;
    for (int column = 0; column < map->column_count; column++)
        draw_text(canvas, "soft middle", left_px + (column + 0.5) * width_px, canvas->height_px,
                  format_number(round(map->columns[column])).text);
    canvas->height_px += LINE_PX;
    draw_text(canvas, "soft middle", (left_px + CHART_WIDTH_PX - MARGIN_PX) / 2, canvas->height_px,
              map->x_unit);
}
