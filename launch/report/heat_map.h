/* A heat map whose cells each show a count as a percentage of a total. */
#ifndef LOCKSTEP_LAUNCH_REPORT_HEAT_MAP_H
#define LOCKSTEP_LAUNCH_REPORT_HEAT_MAP_H

#include "launch/report/chart.h"

enum { MAX_HEAT_COLUMNS = 11, MAX_HEAT_ROWS = 32 };

/* A cell with a total of 0 stays blank. */
typedef struct {
    double count, total;
} heat_cell;

typedef struct {
    const char *x_unit, *y_unit;
    const char *unit; /* ends a tooltip, as in "3 of 4 found" */
    double columns[MAX_HEAT_COLUMNS], rows[MAX_HEAT_ROWS]; /* their labels */
    int column_count, row_count;                           /* one or more */
    heat_cell cells[MAX_HEAT_ROWS][MAX_HEAT_COLUMNS];
} heat_map;
/* Draws the cells, with the rows' labels on their left and the columns' labels below. */
void draw_heat_map(chart *canvas, const heat_map *map);

#endif
