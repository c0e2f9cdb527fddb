#include "launch/report/heat.h"

#include <math.h>
#include <stdlib.h>

enum { ROW_PX = 32, GAP_PX = 2 };

/* From dark red for none to pale blue for all: a loss stands out, also without colour. */
static unsigned colour_of(double share) {
    static const double stops[][3] = {{140, 28, 19}, {244, 165, 96}, {214, 234, 246}};
    int from = share >= 0.5;
    double way = 2 * share - from;
    unsigned colour = 0;
    for (int i = 0; i < 3; i++)
        colour = colour << 8 | lround((1 - way) * stops[from][i] + way * stops[from + 1][i]);
    return colour;
}

/* It shows its own figure, so the map needs no key. */
static void draw_cell(chart *on, heat_cell cell, const char *unit, double x_px, double width_px) {
    double share = cell.count / cell.total;
    put(&on->svg,
        "<rect fill=\"#%06x\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%d\" rx=\"2\">"
        "<title>%s of %s %s</title></rect>\n",
        colour_of(share), x_px + GAP_PX / 2.0, on->height_px, width_px - GAP_PX, ROW_PX - GAP_PX,
        number(cell.count).text, number(cell.total).text, unit);
    /* Rounding must not hide the one that was missed, nor the one that was found. */
    double percent = share > 0 && share < 1 ? fmin(fmax(100 * share, 1), 99) : 100 * share;
    char *label = ls_format("%.0f%s", percent, width_px > text_width_px("100%") + 12 ? "%" : "");
    draw_text(on, share < 0.22 ? "on-dark middle" : "on-pale middle", x_px + width_px / 2,
              on->height_px + ROW_PX / 2.0 + 3.5, label);
    free(label);
}

void draw_heat_map(chart *on, const heat_map *map) {
    double left_px = 0;
    for (int row = 0; row < map->row_count; row++)
        left_px = fmax(left_px, MARGIN_PX + text_width_px(number(map->rows[row]).text) + 8);
    double width_px = (CHART_WIDTH_PX - MARGIN_PX - left_px) / map->column_count;
    on->height_px += 4;
    draw_paragraph(on, "soft", MARGIN_PX, map->y_unit);
    on->height_px += 8;
    for (int row = 0; row < map->row_count; row++) {
        draw_text(on, "soft end", left_px - 6, on->height_px + ROW_PX / 2.0 + 3.5,
                  number(map->rows[row]).text);
        for (int column = 0; column < map->column_count; column++)
            if (map->cells[row][column].total > 0)
                draw_cell(on, map->cells[row][column], map->unit, left_px + column * width_px,
                          width_px);
        on->height_px += ROW_PX;
    }
    on->height_px += LINE_PX - 4;
    for (int column = 0; column < map->column_count; column++)
        draw_text(on, "soft middle", left_px + (column + 0.5) * width_px, on->height_px,
                  number(round(map->columns[column])).text);
    on->height_px += LINE_PX;
    draw_text(on, "soft middle", (left_px + CHART_WIDTH_PX - MARGIN_PX) / 2, on->height_px,
              map->x_unit);
}
