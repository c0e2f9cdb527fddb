/* Converts values to text: Python's str, repr and json.dumps, and HTML escaping.
 *
 * The write functions append to the rendering's output. What is written between ls_begin_string and
 * ls_end_string becomes a string instead of output. The last argument of ls_write_text says whether
 * the text is "tainted": it came from the request, so it may not become a control token. A "Markup"
 * string is one that went through the `safe` or `escape` filter. `run` is the context of one
 * rendering: ls_raise ends it with an error, and ls_charge_* count work against its step limit. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "text/jinja/builtins.h"

enum { INTEGER_STEPS = 16, FLOAT_STEPS = 256, ESCAPE_STEPS = 8, ESCAPE_BYTES = 16 };

/* Writes a float as Python's repr does: with the fewest digits that parse back to the same number,
 * and in scientific notation if its exponent is below -4 or above 15. */
static void write_finite_float(ls_run *run, double real, bool tainted) {
    ls_charge_steps(run, FLOAT_STEPS);
    char text[48];
    /* Fewer than DBL_DIG digits show as trailing zeros, except in subnormal numbers. */
    for (int digits = fabs(real) < DBL_MIN ? 1 : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*e", digits - 1, real);
        if (strtod(text, NULL) == real)
            break;
    }
    char *exponent = strchr(text, 'e'), *point = strchr(text, '.');
    char *end = exponent; /* moves back to the end of the mantissa without its trailing zeros */
    while (point && end > point && (end[-1] == '0' || end[-1] == '.'))
        end--;
    int power = (int)strtol(exponent + 1, NULL, 10);
    /* The digits after the point in fixed notation. */
    int decimals = (point && end > point ? (int)(end - point) - 1 : 0) - power;
    if (power < -4 || power >= 16)
        memmove(end, exponent, strlen(exponent) + 1);
    else
        snprintf(text, sizeof text, "%.*f", decimals > 1 ? decimals : 1, real);
    ls_write_text(run, text, tainted);
}

/* Writes none, a boolean or a number, in JSON's or in Python's notation. */
static void write_scalar(ls_run *run, ls_value value, bool as_json) {
    if (value.kind == LS_NONE) {
        ls_write_text(run, as_json ? "null" : "None", value.tainted);
    } else if (value.kind == LS_BOOLEAN) {
        const char *true_text = as_json ? "true" : "True",
                   *false_text = as_json ? "false" : "False";
        ls_write_text(run, value.integer ? true_text : false_text, value.tainted);
    } else if (value.kind == LS_INTEGER) {
        ls_charge_steps(run, INTEGER_STEPS);
        char text[24];
        snprintf(text, sizeof text, "%" PRId64, value.integer);
        ls_write_text(run, text, value.tainted);
    } else if (isnan(value.real)) {
        ls_write_text(run, as_json ? "NaN" : "nan", value.tainted);
    } else if (isinf(value.real)) {
        ls_write_text(run, value.real < 0 ? "-" : "", value.tainted);
        ls_write_text(run, as_json ? "Infinity" : "inf", value.tainted);
    } else {
        write_finite_float(run, value.real, value.tainted);
    }
}

/* Returns whether the character must be escaped, and if so fills `escape`. What `setting` means is
 * up to each escaper. */
typedef bool escaper(int32_t character, int setting, char escape[ESCAPE_BYTES]);

/* Writes the string, with an escape in place of each character for which `needs_escape` gives one.
 * `setting` is passed on to `needs_escape`. */
static void write_escaped(ls_run *run, ls_value string, escaper *needs_escape, int setting) {
    ls_charge_steps(run, string.count);
    size_t copied = 0;
    for (size_t begin = 0, end = 0; begin < string.count; begin = end) {
        char escape[ESCAPE_BYTES];
        if (!needs_escape(ls_next_character(ls_bytes_of(string), &end), setting, escape))
            continue;
        ls_charge_steps(run, ESCAPE_STEPS);
        ls_write(run, ls_substring(string, copied, begin));
        ls_write_text(run, escape, ls_is_tainted_at(string, begin));
        copied = end;
    }
    ls_write(run, ls_substring(string, copied, string.count));
}

/* If `character` is characters[i], sets `escape` to a backslash and letters[i], and returns
 * true. */
static bool escape_with_letter(int32_t character, const char *characters, const char *letters,
                               char *escape) {
    const char *found = character && character <= '\\' ? strchr(characters, character) : NULL;
    if (found)
        memcpy(escape, (char[]){'\\', letters[found - characters], '\0'}, 3);
    return found;
}

/* Returns whether Python's repr escapes the character in a string delimited by `quote`, and if so
 * fills `escape`. */
static bool escape_for_repr(int32_t character, int quote, char escape[ESCAPE_BYTES]) {
    if (escape_with_letter(character, quote == '"' ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'", escape))
        return true;
    utf8proc_category_t category = utf8proc_category(character);
    /* CN is unassigned; the categories from ZS on are separators, controls and private use. */
    bool is_printable = category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
    if (character == ' ' || is_printable)
        return false;
    if (character < 0x100)
        snprintf(escape, ESCAPE_BYTES, "\\x%02x", character);
    else if (character < 0x10000)
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", character);
    else
        snprintf(escape, ESCAPE_BYTES, "\\U%08x", character);
    return true;
}

/* Returns whether json.dumps escapes the character, and if so fills `escape`. `ascii` is its option
 * ensure_ascii. */
static bool escape_for_json(int32_t character, int ascii, char escape[ESCAPE_BYTES]) {
    if (character >= ' ' && character != '"' && character != '\\' && (!ascii || character < 0x7f))
        return false;
    if (character >= 0x10000) /* a UTF-16 surrogate pair; 0xd7c0 is 0xd800 - (0x10000 >> 10) */
        snprintf(escape, ESCAPE_BYTES, "\\u%04x\\u%04x", (uint16_t)(0xd7c0 + (character >> 10)),
                 0xdc00 + (character & 0x3ff));
    else if (!escape_with_letter(character, "\"\\\n\r\t\b\f", "\"\\nrtbf", escape))
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", character);
    return true;
}

/* Returns whether HTML needs the character escaped, and if so fills `escape`. */
static bool escape_for_html(int32_t character, int setting, char escape[ESCAPE_BYTES]) {
    (void)setting;
    if (character == '"' || character == '\'')
        snprintf(escape, ESCAPE_BYTES, "&#%d;", character);
    else if (character == '&')
        snprintf(escape, ESCAPE_BYTES, "&amp;");
    else if (character == '<' || character == '>')
        snprintf(escape, ESCAPE_BYTES, character == '<' ? "&lt;" : "&gt;");
    else
        return false;
    return true;
}

ls_value ls_escape_html(ls_run *run, ls_value value) {
    if (value.is_markup)
        return value;
    size_t string_start = ls_begin_string(run);
    write_escaped(run, ls_to_string(run, value), escape_for_html, 0);
    value = ls_end_string(run, string_start);
    value.is_markup = true;
    return value;
}

/* Writes a string's repr. Like Python, it uses double quotes only if that avoids escaping. */
static void write_string_repr(ls_run *run, ls_value string) {
    bool uses_double_quotes =
        memchr(string.text, '\'', string.count) && !memchr(string.text, '"', string.count);
    const char *quote = uses_double_quotes ? "\"" : "'";
    ls_write_text(run, string.is_markup ? "Markup(" : "", false);
    ls_write_text(run, quote, false);
    write_escaped(run, string, escape_for_repr, *quote);
    ls_write_text(run, quote, false);
    ls_write_text(run, string.is_markup ? ")" : "", false);
}

void ls_write_repr(ls_run *run, ls_value value) {
    ls_enter_recursion(run);
    if (value.kind == LS_UNDEFINED) {
        ls_write_text(run, "Undefined", false);
    } else if (value.kind == LS_NONE || ls_is_number(value)) {
        write_scalar(run, value, /*as_json=*/false);
    } else if (value.kind == LS_STRING) {
        write_string_repr(run, value);
    } else if (ls_is_list_or_tuple(value)) {
        ls_write_text(run, value.kind == LS_LIST ? "[" : "(", value.tainted);
        for (size_t i = 0; i < value.count; i++) {
            ls_write_text(run, i ? ", " : "", value.tainted);
            ls_write_repr(run, value.items[i]);
        }
        const char *tuple_end = value.count == 1 ? ",)" : ")";
        ls_write_text(run, value.kind == LS_LIST ? "]" : tuple_end, value.tainted);
    } else if (value.kind == LS_DICT) {
        ls_write_text(run, "{", value.tainted);
        for (size_t i = 0; i < value.table->count; i++) {
            ls_write_text(run, i ? ", " : "", value.tainted);
            ls_write_repr(run, value.table->keys[i]);
            ls_write_text(run, ": ", value.tainted);
            ls_write_repr(run, value.table->values[i]);
        }
        ls_write_text(run, "}", value.tainted);
    } else {
        ls_raise_type_error(run, "a printable value", value);
    }
    ls_leave_recursion(run);
}

void ls_write_value(ls_run *run, ls_value value) {
    if (value.kind == LS_STRING)
        ls_write(run, value);
    else if (value.kind != LS_UNDEFINED)
        ls_write_repr(run, value);
}

ls_value ls_to_string(ls_run *run, ls_value value) {
    if (value.kind == LS_STRING)
        return value;
    size_t string_start = ls_begin_string(run);
    ls_write_value(run, value);
    return ls_end_string(run, string_start);
}

/* If the style is indented, starts a new line at `level`. */
static void write_json_newline(ls_run *run, const ls_json_style *style, int level) {
    if (style->indent.kind == LS_ABSENT)
        return;
    ls_write_text(run, "\n", false);
    for (int i = 0; i < level; i++)
        ls_write(run, style->indent);
}

static void write_json(ls_run *run, ls_value value, const ls_json_style *style, int level);

/* Writes an object's key and the colon. As in json.dumps, None, a boolean or a number becomes a
 * string. */
static void write_json_key(ls_run *run, ls_value key, const ls_json_style *style) {
    if (key.kind == LS_NONE || ls_is_number(key)) {
        size_t string_start = ls_begin_string(run);
        write_scalar(run, key, /*as_json=*/true);
        key = ls_end_string(run, string_start);
    }
    write_json(run, ls_require_string(run, key), style, 0);
    ls_write(run, style->colon);
}

/* Writes a dictionary as a JSON object, or a list or tuple as an array. `level` is its depth of
 * nesting, for indentation. */
static void write_json_members(ls_run *run, ls_value value, const ls_json_style *style, int level) {
    bool object = value.kind == LS_DICT;
    ls_value members = ls_items_of(run, value); /* for a dictionary, its keys */
    if (object && style->sorted)
        members = ls_sort(run, members, members, /*descending=*/false);
    ls_write_text(run, object ? "{" : "[", value.tainted);
    for (size_t i = 0; i < members.count; i++) {
        if (i)
            ls_write(run, style->comma);
        write_json_newline(run, style, level + 1);
        ls_value member = members.items[i];
        if (object) {
            write_json_key(run, member, style);
            member =
                style->sorted ? ls_table_get(run, value.table, member) : value.table->values[i];
        }
        write_json(run, member, style, level + 1);
    }
    if (members.count)
        write_json_newline(run, style, level);
    ls_write_text(run, object ? "}" : "]", value.tainted);
}

/* Writes any value as JSON. `level` is its depth of nesting, for indentation. */
static void write_json(ls_run *run, ls_value value, const ls_json_style *style, int level) {
    ls_enter_recursion(run);
    if (value.kind == LS_NONE || ls_is_number(value)) {
        write_scalar(run, value, /*as_json=*/true);
    } else if (value.kind == LS_STRING) {
        ls_write_text(run, "\"", false);
        write_escaped(run, value, escape_for_json, style->ascii);
        ls_write_text(run, "\"", false);
    } else if (ls_is_list_or_tuple(value) || value.kind == LS_DICT) {
        write_json_members(run, value, style, level);
    } else {
        ls_raise_type_error(run, "a value that JSON can represent", value);
    }
    ls_leave_recursion(run);
}

ls_json_style ls_default_json_style(void) {
    return (ls_json_style){.comma = ls_literal_string(", "), .colon = ls_literal_string(": ")};
}

ls_value ls_to_json(ls_run *run, ls_value value, ls_json_style style) {
    size_t string_start = ls_begin_string(run);
    write_json(run, value, &style, 0);
    return ls_end_string(run, string_start);
}
