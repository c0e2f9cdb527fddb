/* The sections of charts in a report, and which of bench's experiments go into which chart. */
#ifndef LOCKSTEP_LAUNCH_REPORT_SECTIONS_H
#define LOCKSTEP_LAUNCH_REPORT_SECTIONS_H

#include "launch/report/chart.h"
#include "launch/report/experiments.h"

/* After bench's sections comes one for eval's retrieval task. MAX_CHARTS is for each section. */
enum { BENCH_SECTIONS = 8, SECTIONS = BENCH_SECTIONS + 1, MAX_CHARTS = 48 };

typedef struct {
    const char *name; /* starts the names of its SVG files, and is its anchor in the page */
    const char *title, *caption;
    const char *needs; /* the rows that a chart would take; shown if there is none */
    chart charts[MAX_CHARTS];
    int chart_count;
    size_t omitted_charts; /* beyond MAX_CHARTS */
} section;

/* Starts a chart for the caller to draw on. Returns NULL if the section is full. */
chart *add_chart(section *target, const char *subtitle, const char *footnote);

/* Fills every section with charts of the experiments that have that section's metric. */
void draw_bench_sections(const experiment_table *table, section sections[BENCH_SECTIONS]);

#endif
