/* Writing HTML and SVG. */
#ifndef LOCKSTEP_LAUNCH_REPORT_MARKUP_H
#define LOCKSTEP_LAUNCH_REPORT_MARKUP_H

#include "text/span.h"

/* Near the start of every file, so that a later report knows what it may replace. */
#define SIGNATURE "<!-- Written by lockstep report -->"

/* Appends as it is. The buffer is then a C string. */
void put(ls_buffer *to, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Appends UTF-8 that is to stay text, in an element or a quoted attribute. */
void put_text(ls_buffer *to, ls_span text);
void put_element(ls_buffer *to, const char *tag, const char *text);

/* Three digits, or all whole ones, as in 0.0125, 12.5 and 32,000. A dash for NaN. */
typedef struct {
    char text[32];
} number_text;
number_text number(double value);

#endif
