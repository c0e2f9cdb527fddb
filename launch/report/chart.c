/* Draws a chart's text, markers and legend as SVG. A chart grows downwards: its height_px is the
 * bottom of what has been drawn so far. A style is an index that picks a colour and a marker shape.
 * Small unnamed numbers are spacings in pixels. */
#include "launch/report/chart.h"

#include <stdlib.h>

enum { LETTER_PX = 7, BOLD_LETTER_PX = 8, KEY_PX = 26, TOP_PX = 6, MAX_LINES = 6 };

/* The rules for one colour scheme. They have literal colours, because SVG renderers other than
 * browsers do not know CSS variables. */
#define COLOUR_RULES(paper, ink, soft, rule)                                                       \
    ".paper{fill:" paper "}text{fill:" ink "}text.soft{fill:" soft "}.grid{stroke:" rule           \
    "}.base{stroke:" soft "}"

// clang-format off
const char chart_styles[] =
    COLOUR_RULES(LIGHT_PAPER, LIGHT_INK, LIGHT_SOFT, LIGHT_RULE) "\n"
    "text{font-size:13px;font-family:Helvetica,Arial,'DejaVu Sans',sans-serif}"
    "text.title{font-weight:600}\n"
    ".middle{text-anchor:middle}.end{text-anchor:end}\n"
    "text.on-dark{fill:#fff}text.on-pale{fill:#000}.on-dark,.on-pale{pointer-events:none}\n"
    ".series{fill:none;stroke-width:2;stroke-linejoin:round}\n"
    ".ideal{fill:none;stroke-width:1.2;stroke-dasharray:4 4}\n"
    "@media(prefers-color-scheme:dark){"
    COLOUR_RULES(DARK_PAPER, DARK_INK, DARK_SOFT, DARK_RULE) "}\n";
// clang-format on

/* Okabe and Ito's hues, with the palest made darker so that all show on white and on black. The
 * shapes tell series apart without colour. */
static const struct {
    const char *colour, *shape;
} styles[STYLES] = {
    {"#1479bd", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"},
    {"#dd9500", "m-3.5-3.5h7v7h-7z"},
    {"#009e73", "m0-5l5 8.5h-10z"},
    {"#cc79a7", "m0-5l5 5l-5 5l-5-5z"},
    {"#858585", "m0 5l5-8.5h-10z"},
    {"#d55e00", "m-1.5-5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5v-3h3.5z"},
    {"#4aabe3", "m-5 0l8.5-5v10z"},
    {"#9a8f1f", "m5 0l-8.5-5v10z"},
};

const char *style_colour(int style) {
    return styles[style].colour;
}

void draw_marker(chart *canvas, int style, double x_px, double y_px, const char *tooltip) {
    put_markup(&canvas->svg, "<path fill=\"%s\" d=\"M%.1f %.1f%s\">", styles[style].colour, x_px,
               y_px, styles[style].shape);
    if (tooltip)
        put_element(&canvas->svg, "title", tooltip);
    put_markup(&canvas->svg, "</path>\n");
}

void draw_straight_line(chart *canvas, const char *class, double x1_px, double y1_px, double x2_px,
                        double y2_px) {
    put_markup(&canvas->svg, "<path class=\"%s\" d=\"M%.1f %.1fL%.1f %.1f\"/>\n", class, x1_px,
               y1_px, x2_px, y2_px);
}

void draw_text(chart *canvas, const char *classes, double x_px, double y_px, const char *text) {
    put_markup(&canvas->svg, "<text class=\"%s\" x=\"%.1f\" y=\"%.1f\">", classes, x_px, y_px);
    put_escaped(&canvas->svg, ls_span_of(text));
    put_markup(&canvas->svg, "</text>\n");
}

double text_width_px(const char *text) {
    return LETTER_PX * (double)strlen(text);
}

/* Returns how many bytes of `text` go on a line of at most `max_bytes`. The line ends between
 * phrases if that fills over a third of it, else between words, else between UTF-8 characters. */
static size_t first_line_bytes(const char *text, size_t max_bytes) {
    if (strnlen(text, max_bytes + 1) <= max_bytes)
        return strlen(text);
    static const char *const separators[] = {"· ", ", ", " ", "/"};
    for (size_t i = 0; i < sizeof separators / sizeof *separators; i++) {
        size_t width = strlen(separators[i]);
        for (size_t bytes = max_bytes; bytes > max_bytes / 3; bytes--)
            if (memcmp(text + bytes - width, separators[i], width) == 0)
                return bytes;
    }
    size_t bytes = max_bytes;
    while ((text[bytes] & 0xc0) == 0x80) /* a continuation byte */
        bytes--;
    return bytes;
}

/* Draws wrapped text below all that has been drawn, and cuts it off after MAX_LINES lines.
 * `classes` are CSS classes, and `letter_px` is the estimated width of a letter. */
static void draw_wrapped(chart *canvas, const char *classes, double x_px, int letter_px,
                         const char *text) {
    size_t max_bytes = (size_t)(CHART_WIDTH_PX - MARGIN_PX - x_px) / letter_px;
    for (int lines = 1; *text && lines <= MAX_LINES; lines++) {
        size_t bytes = first_line_bytes(text, max_bytes);
        char *line =
            ls_format("%.*s%s", (int)bytes, text, lines == MAX_LINES && text[bytes] ? "…" : "");
        canvas->height_px += LINE_PX;
        draw_text(canvas, classes, x_px, canvas->height_px, line);
        free(line);
        text += bytes;
    }
}

void draw_paragraph(chart *canvas, const char *classes, double x_px, const char *text) {
    draw_wrapped(canvas, classes, x_px, LETTER_PX, text);
}

void draw_legend(chart *canvas, const legend_key *keys, int count) {
    double x_px = CHART_WIDTH_PX; /* so that the first key starts a line */
    canvas->height_px += 4;
    for (const legend_key *key = keys; key < keys + count; key++) {
        if (!*key->label)
            continue;
        double width_px = KEY_PX + text_width_px(key->label);
        if (x_px + width_px > CHART_WIDTH_PX - MARGIN_PX)
            x_px = MARGIN_PX;
        else
            canvas->height_px -= LINE_PX; /* undoes draw_paragraph's move to a new line */
        double y_px = canvas->height_px + LINE_PX - 4.5;
        /* The symbol before the label is a filled block, a dashed line or a marker. */
        if (key->look == BLOCK_KEY)
            put_markup(&canvas->svg, "<path fill=\"%s\" d=\"M%.1f %.1fh20v10h-20z\"/>\n",
                       style_colour(key->style), x_px, y_px - 5);
        else if (key->look == DASHES_KEY)
            draw_straight_line(canvas, "ideal base", x_px, y_px, x_px + 20, y_px);
        else
            draw_marker(canvas, key->style, x_px + 14, y_px, NULL);
        draw_paragraph(canvas, "key", x_px + KEY_PX, key->label);
        x_px += width_px + 10;
    }
}

chart begin_chart(const char *title, const char *subtitle, const char *footnote) {
    chart drawn = {.title = ls_format("%s", title), .footnote = ls_format("%s", footnote)};
    put_element(&drawn.svg, "title", title);
    draw_wrapped(&drawn, "subtitle", MARGIN_PX, BOLD_LETTER_PX, subtitle);
    return drawn;
}

void put_chart_in_page(ls_buffer *out, const chart *drawn) {
    put_markup(out, "<svg role=\"img\" viewBox=\"0 %d %d %.0f\">\n%s</svg>\n", -TOP_PX,
               CHART_WIDTH_PX, TOP_PX + drawn->height_px + MARGIN_PX, drawn->svg.text);
}

void put_chart_as_file(ls_buffer *out, const chart *drawn) {
    /* The title and the footnote are drawn around the chart, which stays as it is. */
    chart frame = {.height_px = drawn->height_px + 8};
    draw_text(&frame, "title", MARGIN_PX, 0, drawn->title);
    draw_paragraph(&frame, "soft", MARGIN_PX, drawn->footnote);
    int top_px = TOP_PX + LINE_PX;
    double height_px = top_px + frame.height_px + MARGIN_PX, zoom = 1.25;
    put_markup(
        out,
        REPORT_SIGNATURE "\n<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" width=\"%.0f\" "
                         "height=\"%.0f\" viewBox=\"0 %d %d %.0f\">\n<style>\n%s</style>\n",
        zoom * CHART_WIDTH_PX, zoom * height_px, -top_px, CHART_WIDTH_PX, height_px, chart_styles);
    /* The file has its own background, because a page that shows it may use another theme than the
     * browser reports. */
    put_markup(
        out,
        "<rect class=\"paper\" y=\"%d\" width=\"100%%\" height=\"100%%\" rx=\"8\"/>\n%s%s</svg>\n",
        -top_px, drawn->svg.text, frame.svg.text);
    free_chart(&frame);
}

void free_chart(chart *drawn) {
    free(drawn->svg.text);
    free(drawn->title);
    free(drawn->footnote);
}
