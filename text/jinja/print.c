/* Values as text. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "text/jinja/builtins.h"

enum { INTEGER_STEPS = 16, FLOAT_STEPS = 256, ESCAPE_STEPS = 8, ESCAPE_BYTES = 16 };

/* The fewest digits that read back as the same number, laid out as Python does. */
static void write_finite(ls_run *r, double real, bool typed) {
    ls_spend(r, FLOAT_STEPS);
    char text[48];
    for (int digits = fabs(real) < DBL_MIN ? 1 : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*e", digits - 1, real);
        if (strtod(text, NULL) == real)
            break;
    }
    char *exponent = strchr(text, 'e'), *point = strchr(text, '.'), *end = exponent;
    while (point && end > point && (end[-1] == '0' || end[-1] == '.'))
        end--;
    int power = (int)strtol(exponent + 1, NULL, 10);
    int decimals = (point && end > point ? (int)(end - point) - 1 : 0) - power;
    if (power < -4 || power >= 16)
        memmove(end, exponent, strlen(exponent) + 1);
    else
        snprintf(text, sizeof text, "%.*f", decimals > 1 ? decimals : 1, real);
    ls_write_text(r, text, typed);
}

static void write_scalar(ls_run *r, ls_value v, bool json) {
    if (v.kind == LS_NONE) {
        ls_write_text(r, json ? "null" : "None", v.typed);
    } else if (v.kind == LS_BOOLEAN) {
        ls_write_text(r, v.integer ? json ? "true" : "True" : json ? "false" : "False", v.typed);
    } else if (v.kind == LS_INTEGER) {
        ls_spend(r, INTEGER_STEPS);
        char text[24];
        snprintf(text, sizeof text, "%" PRId64, v.integer);
        ls_write_text(r, text, v.typed);
    } else if (isnan(v.real)) {
        ls_write_text(r, json ? "NaN" : "nan", v.typed);
    } else if (isinf(v.real)) {
        ls_write_text(r, v.real < 0 ? "-" : "", v.typed);
        ls_write_text(r, json ? "Infinity" : "inf", v.typed);
    } else {
        write_finite(r, v.real, v.typed);
    }
}

/* Fills `escape` and returns true if the character cannot stand for itself. */
typedef bool escaper(int32_t c, int setting, char escape[ESCAPE_BYTES]);

static void write_escaped(ls_run *r, ls_value string, escaper *needs_escape, int setting) {
    ls_spend(r, string.count);
    size_t copied = 0;
    for (size_t begin = 0, end = 0; begin < string.count; begin = end) {
        char escape[ESCAPE_BYTES];
        if (!needs_escape(ls_next_character(ls_bytes_of(string), &end), setting, escape))
            continue;
        ls_spend(r, ESCAPE_STEPS);
        ls_write(r, ls_substring(string, copied, begin));
        ls_write_text(r, escape, ls_typed_at(string, begin));
        copied = end;
    }
    ls_write(r, ls_substring(string, copied, string.count));
}

static bool escapes_by_letter(int32_t c, const char *characters, const char *letters,
                              char *escape) {
    const char *found = c && c <= '\\' ? strchr(characters, c) : NULL;
    if (found)
        memcpy(escape, (char[]){'\\', letters[found - characters], '\0'}, 3);
    return found;
}

static bool escapes_in_python(int32_t c, int quote, char escape[ESCAPE_BYTES]) {
    if (escapes_by_letter(c, quote == '"' ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'", escape))
        return true;
    utf8proc_category_t category = utf8proc_category(c);
    if (c == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS))
        return false;
    snprintf(escape, ESCAPE_BYTES, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    return true;
}

static bool escapes_in_json(int32_t c, int ascii, char escape[ESCAPE_BYTES]) {
    if (c >= ' ' && c != '"' && c != '\\' && (!ascii || c < 0x7f))
        return false;
    if (c >= 0x10000)
        snprintf(escape, ESCAPE_BYTES, "\\u%04x\\u%04x", (uint16_t)(0xd7c0 + (c >> 10)),
                 0xdc00 + (c & 0x3ff));
    else if (!escapes_by_letter(c, "\"\\\n\r\t\b\f", "\"\\nrtbf", escape))
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", c);
    return true;
}

static bool escapes_in_html(int32_t c, int setting, char escape[ESCAPE_BYTES]) {
    (void)setting;
    if (c == '"' || c == '\'')
        snprintf(escape, ESCAPE_BYTES, "&#%d;", c);
    else if (c == '&' || c == '<' || c == '>')
        snprintf(escape, ESCAPE_BYTES, "&%s;", c == '&' ? "amp" : c == '<' ? "lt" : "gt");
    else
        return false;
    return true;
}

ls_value ls_escape(ls_run *r, ls_value v) {
    if (v.safe)
        return v;
    size_t position = ls_written(r);
    write_escaped(r, ls_string_of(r, v), escapes_in_html, 0);
    v = ls_take_written(r, position);
    v.safe = true;
    return v;
}

static void write_quoted(ls_run *r, ls_value string) {
    bool doubled =
        memchr(string.text, '\'', string.count) && !memchr(string.text, '"', string.count);
    const char *quote = doubled ? "\"" : "'";
    ls_write_text(r, string.safe ? "Markup(" : "", false);
    ls_write_text(r, quote, false);
    write_escaped(r, string, escapes_in_python, *quote);
    ls_write_text(r, quote, false);
    ls_write_text(r, string.safe ? ")" : "", false);
}

void ls_write_repr(ls_run *r, ls_value v) {
    ls_descend(r);
    if (v.kind == LS_UNDEFINED) {
        ls_write_text(r, "Undefined", false);
    } else if (v.kind == LS_NONE || ls_is_number(v)) {
        write_scalar(r, v, false);
    } else if (v.kind == LS_STRING) {
        write_quoted(r, v);
    } else if (ls_is_array(v)) {
        ls_write_text(r, v.kind == LS_LIST ? "[" : "(", v.typed);
        for (size_t i = 0; i < v.count; i++) {
            ls_write_text(r, i ? ", " : "", v.typed);
            ls_write_repr(r, v.items[i]);
        }
        ls_write_text(r, v.kind == LS_LIST ? "]" : v.count == 1 ? ",)" : ")", v.typed);
    } else if (v.kind == LS_DICT) {
        ls_write_text(r, "{", v.typed);
        for (size_t i = 0; i < v.table->count; i++) {
            ls_write_text(r, i ? ", " : "", v.typed);
            ls_write_repr(r, v.table->keys[i]);
            ls_write_text(r, ": ", v.typed);
            ls_write_repr(r, v.table->values[i]);
        }
        ls_write_text(r, "}", v.typed);
    } else {
        ls_mismatch(r, "data to print", v);
    }
    ls_ascend(r);
}

void ls_write_value(ls_run *r, ls_value v) {
    if (v.kind == LS_STRING)
        ls_write(r, v);
    else if (v.kind != LS_UNDEFINED)
        ls_write_repr(r, v);
}

ls_value ls_string_of(ls_run *r, ls_value v) {
    if (v.kind == LS_STRING)
        return v;
    size_t position = ls_written(r);
    ls_write_value(r, v);
    return ls_take_written(r, position);
}

static void write_json_line(ls_run *r, const ls_json_style *style, int level) {
    if (style->indent.kind == LS_ABSENT)
        return;
    ls_write_text(r, "\n", false);
    for (int i = 0; i < level; i++)
        ls_write(r, style->indent);
}

static void write_json(ls_run *r, ls_value v, const ls_json_style *style, int level);

static void write_json_key(ls_run *r, ls_value key, const ls_json_style *style) {
    if (key.kind == LS_NONE || ls_is_number(key)) {
        size_t position = ls_written(r);
        write_scalar(r, key, true);
        key = ls_take_written(r, position);
    }
    write_json(r, ls_need_string(r, key), style, 0);
    ls_write(r, style->colon);
}

static void write_json_members(ls_run *r, ls_value v, const ls_json_style *style, int level) {
    bool object = v.kind == LS_DICT;
    ls_value members = ls_items_of(r, v);
    if (object && style->sorted)
        members = ls_sort(r, members, members, false);
    ls_write_text(r, object ? "{" : "[", v.typed);
    for (size_t i = 0; i < members.count; i++) {
        if (i)
            ls_write(r, style->comma);
        write_json_line(r, style, level + 1);
        ls_value member = members.items[i];
        if (object) {
            write_json_key(r, member, style);
            member = style->sorted ? ls_table_get(r, v.table, member) : v.table->values[i];
        }
        write_json(r, member, style, level + 1);
    }
    if (members.count)
        write_json_line(r, style, level);
    ls_write_text(r, object ? "}" : "]", v.typed);
}

static void write_json(ls_run *r, ls_value v, const ls_json_style *style, int level) {
    ls_descend(r);
    if (v.kind == LS_NONE || ls_is_number(v)) {
        write_scalar(r, v, true);
    } else if (v.kind == LS_STRING) {
        ls_write_text(r, "\"", false);
        write_escaped(r, v, escapes_in_json, style->ascii);
        ls_write_text(r, "\"", false);
    } else if (ls_is_array(v) || v.kind == LS_DICT) {
        write_json_members(r, v, style, level);
    } else {
        ls_mismatch(r, "data for JSON", v);
    }
    ls_ascend(r);
}

ls_json_style ls_default_json_style(void) {
    return (ls_json_style){.comma = ls_literal(", "), .colon = ls_literal(": ")};
}

ls_value ls_to_json(ls_run *r, ls_value v, ls_json_style style) {
    size_t position = ls_written(r);
    write_json(r, v, &style, 0);
    return ls_take_written(r, position);
}
