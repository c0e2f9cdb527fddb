/* What a report shows: its sections, and which cells go into which chart. */
#ifndef LOCKSTEP_LAUNCH_REPORT_SECTIONS_H
#define LOCKSTEP_LAUNCH_REPORT_SECTIONS_H

#include "launch/report/cells.h"
#include "launch/report/chart.h"

/* The last section is retrieval's. */
enum { BENCH_SECTIONS = 8, SECTIONS, MAX_CHARTS = 48 };

typedef struct {
    const char *name; /* of its files, and its anchor */
    const char *title, *caption;
    const char *needs; /* to have a chart */
    chart charts[MAX_CHARTS];
    int count;
    size_t left_out;
} section;

/* NULL if the section is full. */
chart *add_chart(section *to, const char *subtitle, const char *footnote);

void draw_sections(const cell_table *table, section sections[BENCH_SECTIONS]);

#endif
