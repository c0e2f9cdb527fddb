#include "launch/report/markup.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void put_markup(ls_buffer *out, const char *format, ...) {
    va_list measured, written;
    va_start(measured, format);
    va_copy(written, measured);
    size_t room = (size_t)vsnprintf(NULL, 0, format, measured) + 1;
    vsnprintf(ls_buffer_reserve(out, room), room, format, written);
    out->bytes += room - 1;
    va_end(written);
    va_end(measured);
}

void put_escaped(ls_buffer *out, ls_span text) {
    for (size_t i = 0; i < text.bytes; i++) {
        unsigned char byte = text.text[i];
        ls_span rest = ls_slice(text, i, text.bytes);
        /* XML has no way to write U+FFFE, U+FFFF or control characters. */
        bool is_noncharacter = ls_begins_with(rest, ls_span_of("\xef\xbf\xbe")) ||
                               ls_begins_with(rest, ls_span_of("\xef\xbf\xbf"));
        if (is_noncharacter || byte < ' ')
            put_markup(out, "&#xfffd;");
        else if (strchr("<>&\"'", byte))
            put_markup(out, "&#%d;", byte);
        else
            ls_append(out, ls_slice(rest, 0, 1));
        if (is_noncharacter)
            i += 2; /* its other bytes */
    }
}

void put_element(ls_buffer *out, const char *tag, const char *text) {
    put_markup(out, "<%s>", tag);
    put_escaped(out, ls_span_of(text));
    put_markup(out, "</%s>", tag);
}

number_text format_number(double value) {
    number_text plain = {"–"}, grouped = {""};
    bool is_integer = value >= 99.95 && value < 1e13;
    if (!isnan(value))
        snprintf(plain.text, sizeof plain.text, is_integer ? "%.0f" : "%.3g", value);
    if (!is_integer)
        return plain;
    /* Copy the digits, with a comma before each group of three. */
    char *end = grouped.text;
    for (const char *digit = plain.text; *digit; digit++) {
        if (digit > plain.text && strlen(digit) % 3 == 0)
            *end++ = ',';
        *end++ = *digit;
    }
    return grouped;
}
