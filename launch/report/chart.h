/* An SVG chart, drawn from the top down. It knows nothing of what its numbers mean. */
#ifndef LOCKSTEP_LAUNCH_REPORT_CHART_H
#define LOCKSTEP_LAUNCH_REPORT_CHART_H

#include "launch/report/markup.h"

enum { CHART_WIDTH_PX = 440, MARGIN_PX = 14, LINE_PX = 18, STYLES = 8, GREY_STYLE = 4 };

typedef struct {
    ls_buffer svg;
    double height_px;       /* so far */
    char *title, *footnote; /* for a reader who sees the chart without its page */
} chart;

/* For a page that holds charts. */
extern const char chart_styles[];

chart begin_chart(const char *title, const char *subtitle, const char *footnote);
void put_chart_in_page(ls_buffer *to, const chart *drawn);
void put_chart_as_file(ls_buffer *to, const chart *drawn);
void free_chart(chart *drawn);

/* The parts of a plot. A style, below STYLES, is a colour and the shape of a marker. */

const char *style_colour(int style);
void draw_marker(chart *on, int style, double x_px, double y_px, const char *tip);
void draw_rule(chart *on, const char *class, double x1_px, double y1_px, double x2_px,
               double y2_px);
/* Classes: "middle" and "end" align, "soft" is paler. */
void draw_text(chart *on, const char *classes, double x_px, double y_px, const char *text);
/* Wraps, below all that has been drawn. */
void draw_paragraph(chart *on, const char *classes, double x_px, const char *text);
/* A guess, since the reader's browser picks the font. */
double text_width_px(const char *text);

typedef struct {
    const char *label;
    enum { MARKER_KEY, BLOCK_KEY, DASHES_KEY } look;
    int style;
} legend_key;
void draw_legend(chart *on, const legend_key *keys, int count);

#endif
