#include "launch/report/markup.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void put(ls_buffer *to, const char *format, ...) {
    va_list measured, written;
    va_start(measured, format);
    va_copy(written, measured);
    size_t room = (size_t)vsnprintf(NULL, 0, format, measured) + 1;
    vsnprintf(ls_room(to, room), room, format, written);
    to->bytes += room - 1;
    va_end(written);
    va_end(measured);
}

void put_text(ls_buffer *to, ls_span text) {
    for (size_t i = 0; i < text.bytes; i++) {
        unsigned char byte = text.text[i];
        ls_span rest = ls_slice(text, i, text.bytes);
        /* XML has no way to write these two, nor control characters. */
        bool forbidden = ls_begins_with(rest, ls_span_of("\xef\xbf\xbe")) ||
                         ls_begins_with(rest, ls_span_of("\xef\xbf\xbf"));
        if (forbidden || byte < ' ')
            put(to, "&#xfffd;");
        else if (strchr("<>&\"'", byte))
            put(to, "&#%d;", byte);
        else
            ls_append(to, ls_slice(rest, 0, 1));
        i += forbidden ? 2 : 0;
    }
}

void put_element(ls_buffer *to, const char *tag, const char *text) {
    put(to, "<%s>", tag);
    put_text(to, ls_span_of(text));
    put(to, "</%s>", tag);
}

number_text number(double value) {
    number_text plain = {"–"}, grouped = {""};
    bool whole = value >= 99.95 && value < 1e13;
    if (!isnan(value))
        snprintf(plain.text, sizeof plain.text, whole ? "%.0f" : "%.3g", value);
    if (!whole)
        return plain;
    char *end = grouped.text;
    for (const char *digit = plain.text; *digit; digit++) {
        if (digit > plain.text && strlen(digit) % 3 == 0)
            *end++ = ',';
        *end++ = *digit;
    }
    return grouped;
}
