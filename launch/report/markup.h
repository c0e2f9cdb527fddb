/* Helpers for writing HTML and SVG into a buffer. */
#ifndef LOCKSTEP_LAUNCH_REPORT_MARKUP_H
#define LOCKSTEP_LAUNCH_REPORT_MARKUP_H

#include "base/span.h"

/* Stands near the start of every file of a report, so that a later report knows which files it may
 * replace. */
#define REPORT_SIGNATURE "<!-- Written by lockstep report -->"

/* Appends formatted text without escaping it. The buffer then holds a C string. */
void put_markup(ls_buffer *out, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Appends UTF-8 text, escaped for an element's content or a quoted attribute. */
void put_escaped(ls_buffer *out, ls_span text);
/* Appends <tag>text</tag>, with the text escaped. */
void put_element(ls_buffer *out, const char *tag, const char *text);

/* A number for people to read: three significant digits, or all before the point, as in
 * 0.0125, 12.5 and 32,000. NaN gives a dash. */
typedef struct {
    char text[32];
} number_text;
number_text format_number(double value);

#endif
