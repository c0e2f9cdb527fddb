/* An SVG chart, which is drawn from the top down, and the shapes and text that go on it. plots.h
 * and heat_map.h draw the data. */
#ifndef LOCKSTEP_LAUNCH_REPORT_CHART_H
#define LOCKSTEP_LAUNCH_REPORT_CHART_H

#include "launch/report/markup.h"

enum { CHART_WIDTH_PX = 440, MARGIN_PX = 14, LINE_PX = 18 };
/* A style is a colour and the shape of a marker. Styles are numbered from 0. */
enum { STYLES = 8, GREY_STYLE = 4 };

typedef struct {
    ls_buffer svg;
    double height_px;       /* of what has been drawn so far */
    char *title, *footnote; /* drawn only in the chart's own file */
} chart;

/* The background, the text, the less important text, and grid lines, in both colour schemes. */
#define LIGHT_PAPER "#fff"
#define LIGHT_INK "#1f2328"
#define LIGHT_SOFT "#59636e"
#define LIGHT_RULE "#dfe4e9"
#define DARK_PAPER "#0d1117"
#define DARK_INK "#e6edf3"
#define DARK_SOFT "#9ba5b0"
#define DARK_RULE "#2f3742"

/* The CSS that a page with charts must include. */
extern const char chart_styles[];

/* Starts a chart, and draws its subtitle. Copies the strings; call free_chart afterwards. */
chart begin_chart(const char *title, const char *subtitle, const char *footnote);
/* Appends the chart as an inline <svg> element. */
void put_chart_in_page(ls_buffer *out, const chart *drawn);
/* Appends a complete SVG file, with the styles, the title and the footnote. */
void put_chart_as_file(ls_buffer *out, const chart *drawn);
void free_chart(chart *drawn);

const char *style_colour(int style);
/* Draws a data point in the style's colour and shape. `tooltip` may be NULL. */
void draw_marker(chart *canvas, int style, double x_px, double y_px, const char *tooltip);
void draw_straight_line(chart *canvas, const char *class, double x1_px, double y1_px, double x2_px,
                        double y2_px);
/* Of the CSS classes, "middle" and "end" align the text, and "soft" makes it paler. */
void draw_text(chart *canvas, const char *classes, double x_px, double y_px, const char *text);
/* Draws wrapped text below all that has been drawn, and adds to the chart's height. */
void draw_paragraph(chart *canvas, const char *classes, double x_px, const char *text);
/* An estimate, since the reader's browser picks the font. */
double text_width_px(const char *text);

typedef struct {
    const char *label;
    enum { MARKER_KEY, BLOCK_KEY, DASHES_KEY } look;
    int style;
} legend_key;
/* Draws the legend's entries side by side, in as many lines as they need. Skips those with an empty
 * label. */
void draw_legend(chart *canvas, const legend_key *keys, int count);

#endif
