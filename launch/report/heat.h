/* A heat map of shares. */
#ifndef LOCKSTEP_LAUNCH_REPORT_HEAT_H
#define LOCKSTEP_LAUNCH_REPORT_HEAT_H

#include "launch/report/chart.h"

enum { MAX_HEAT_COLUMNS = 11, MAX_HEAT_ROWS = 32 };

/* One with a total of 0 stays blank. */
typedef struct {
    double count, total;
} heat_cell;

typedef struct {
    const char *x_unit, *y_unit, *unit;
    double columns[MAX_HEAT_COLUMNS], rows[MAX_HEAT_ROWS]; /* their labels */
    int column_count, row_count;                           /* one or more */
    heat_cell cells[MAX_HEAT_ROWS][MAX_HEAT_COLUMNS];
} heat_map;
void draw_heat_map(chart *on, const heat_map *map);

#endif
