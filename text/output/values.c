/* Each read_ function takes the unread text, which is not empty. If that begins with a whole token,
 * it appends the token's JSON, sets `*bytes` to its length and returns LS_MATCH. */
#include "text/output/values.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/unicode.h"

enum { MAX_WORD_BYTES = 512 };

void ls_append_json_escaped(ls_buffer *json, ls_span text) {
    static const char escaped[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    for (size_t i = 0; i < text.bytes; i++) {
        char byte = text.text[i], escape[8];
        if ((unsigned char)byte >= ' ' && byte != '"' && byte != '\\') {
            *ls_buffer_reserve(json, 1) = byte;
            json->bytes++;
            continue;
        }
        if (ls_is_one_of(byte, escaped))
            snprintf(escape, sizeof escape, "\\%c", letters[strchr(escaped, byte) - escaped]);
        else
            snprintf(escape, sizeof escape, "\\u%04x", (unsigned char)byte);
        ls_append(json, ls_span_of(escape));
    }
}

void ls_start_value(ls_value_reader *reader, ls_value_syntax syntax) {
    reader->syntax = syntax;
    reader->state = LS_BEFORE_VALUE;
    reader->is_empty = false;
    reader->depth = 0;
}

static ls_outcome copy_bytes(ls_span text, size_t count, size_t *bytes, ls_buffer *json) {
    ls_append(json, ls_slice(text, 0, count));
    *bytes = count;
    return LS_MATCH;
}

/* Matches `prefix` and then `digits` hexadecimal digits, whose value it stores. */
static ls_outcome match_code(const char *prefix, size_t digits, ls_span text, long *code) {
    ls_outcome found = ls_match_literal(ls_span_of(prefix), text);
    char hexadecimal[9] = "";
    for (size_t i = 0, at = strlen(prefix); found == LS_MATCH && i < digits; i++, at++) {
        if (at == text.bytes)
            return LS_PARTIAL;
        if (!isxdigit((unsigned char)text.text[at]))
            return LS_NO_MATCH;
        hexadecimal[i] = text.text[at];
    }
    *code = strtol(hexadecimal, NULL, 16);
    return found;
}

static bool is_surrogate(long code) {
    return code >= 0xd800 && code <= 0xdfff;
}

/* Reads \u00e9, or a surrogate pair. */
static ls_outcome read_unicode_escape(ls_span text, size_t *bytes, ls_buffer *json) {
    long first, second;
    ls_outcome found = match_code("\\u", 4, text, &first);
    if (found != LS_MATCH)
        return found;
    if (!is_surrogate(first))
        return copy_bytes(text, 6, bytes, json);
    found = match_code("\\u", 4, ls_slice(text, 6, text.bytes), &second);
    if (found != LS_MATCH)
        return found;
    bool is_pair = first < 0xdc00 && second >= 0xdc00 && is_surrogate(second);
    return is_pair ? copy_bytes(text, 12, bytes, json) : LS_NO_MATCH;
}

/* Reads \', \xe9 or \U0001f600, which only Python has. */
static ls_outcome read_python_escape(ls_span text, size_t *bytes, ls_buffer *json) {
    long code = '\'';
    size_t digits = text.text[1] == '\'' ? 0 : text.text[1] == 'x' ? 2 : 8;
    ls_outcome found =
        digits ? match_code(digits == 2 ? "\\x" : "\\U", digits, text, &code) : LS_MATCH;
    if (found != LS_MATCH)
        return found;
    if (code > 0x10ffff || is_surrogate(code))
        return LS_NO_MATCH;
    if (code < 0x80)
        ls_append_json_escaped(json, (ls_span){&(char){(char)code}, 1});
    else
        ls_append_character(json, (int32_t)code);
    *bytes = 2 + digits;
    return LS_MATCH;
}

static ls_outcome read_escape(const ls_value_reader *reader, ls_span text, size_t *bytes,
                              ls_buffer *json) {
    if (text.bytes < 2)
        return LS_PARTIAL;
    if (ls_is_one_of(text.text[1], "\"\\/bfnrt"))
        return copy_bytes(text, 2, bytes, json);
    if (text.text[1] == 'u')
        return read_unicode_escape(text, bytes, json);
    return reader->syntax.python ? read_python_escape(text, bytes, json) : LS_NO_MATCH;
}

/* Reads a string's closing quote, one escape or one other byte. */
static ls_outcome read_in_string(ls_value_reader *reader, ls_span text, size_t *bytes,
                                 ls_buffer *json) {
    ls_span quote = reader->quote ? (ls_span){&reader->quote, 1} : ls_span_of(reader->syntax.quote);
    ls_outcome found = ls_match_literal(quote, text);
    if (found == LS_MATCH) {
        ls_append(json, ls_span_of("\""));
        *bytes = quote.bytes;
        reader->state = reader->after_string;
    }
    if (found != LS_NO_MATCH)
        return found;
    if (reader->quote && *text.text == '\\')
        return read_escape(reader, text, bytes, json);
    if (reader->quote && (unsigned char)*text.text < ' ')
        return LS_NO_MATCH;
    ls_append_json_escaped(json, ls_slice(text, 0, 1));
    *bytes = 1;
    return LS_MATCH;
}

static ls_outcome read_opening_quote(ls_value_reader *reader, ls_span text, size_t *bytes,
                                     ls_buffer *json) {
    ls_outcome found = LS_NO_MATCH;
    if (*text.text == '"' || (*text.text == '\'' && reader->syntax.python)) {
        found = LS_MATCH;
        reader->quote = *text.text;
        *bytes = 1;
    } else if (reader->syntax.quote) {
        found = ls_match_literal(ls_span_of(reader->syntax.quote), text);
        reader->quote = 0;
        *bytes = strlen(reader->syntax.quote);
    }
    if (found == LS_MATCH) {
        ls_append(json, ls_span_of("\""));
        reader->after_string = reader->state == LS_BEFORE_KEY ? LS_BEFORE_COLON : LS_AFTER_VALUE;
        reader->state = LS_IN_STRING;
    }
    return found;
}

static ls_outcome read_key(ls_value_reader *reader, ls_span text, size_t *bytes, ls_buffer *json) {
    ls_outcome found = read_opening_quote(reader, text, bytes, json);
    if (found != LS_NO_MATCH || !reader->syntax.quote)
        return found;
    ls_captures bare;
    found = ls_match_markup(LS_KEY ":", (ls_markup_input){.text = text}, &bare);
    if (found == LS_MATCH) {
        ls_append(json, ls_span_of("\""));
        ls_append_json_escaped(json, bare.key);
        ls_append(json, ls_span_of("\":"));
        *bytes = bare.bytes;
        reader->state = LS_BEFORE_VALUE;
    }
    return found;
}

/* Moves past digits, and tells whether there were any. */
static bool skip_digits(const char **text) {
    size_t count = strspn(*text, "0123456789");
    *text += count;
    return count > 0;
}

static bool skip_one_of(const char **text, const char *set) {
    bool found = ls_is_one_of(**text, set);
    *text += found;
    return found;
}

static bool is_json_number(const char *text) {
    skip_one_of(&text, "-");
    if (!skip_one_of(&text, "0") && !skip_digits(&text))
        return false;
    if (skip_one_of(&text, ".") && !skip_digits(&text))
        return false;
    if (!skip_one_of(&text, "eE"))
        return !*text;
    skip_one_of(&text, "+-");
    return skip_digits(&text) && !*text;
}

/* Reads a number, true, false or null. */
static ls_outcome read_word(ls_value_reader *reader, ls_span text, size_t *bytes, ls_buffer *json) {
    static const struct {
        const char *json, *python;
    } constants[] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    char word[MAX_WORD_BYTES + 1];
    size_t count = 0;
    for (; count < text.bytes; count++) {
        if (!isalnum((unsigned char)text.text[count]) && !ls_is_one_of(text.text[count], "+-."))
            break;
        if (count == MAX_WORD_BYTES)
            return LS_NO_MATCH;
        word[count] = text.text[count];
    }
    if (count == text.bytes)
        return LS_PARTIAL;
    word[count] = '\0';
    const char *value = is_json_number(word) ? word : NULL;
    for (int i = 0; !value && i < LS_COUNT(constants); i++)
        if (strcmp(word, constants[i].json) == 0 ||
            (reader->syntax.python && strcmp(word, constants[i].python) == 0))
            value = constants[i].json;
    if (!value)
        return LS_NO_MATCH;
    ls_append(json, ls_span_of(value));
    *bytes = count;
    reader->state = LS_AFTER_VALUE;
    return LS_MATCH;
}

static ls_outcome read_value_start(ls_value_reader *reader, ls_span text, size_t *bytes,
                                   ls_buffer *json) {
    bool is_object = *text.text == '{';
    if (!is_object && *text.text != '[') {
        ls_outcome found = read_opening_quote(reader, text, bytes, json);
        return found == LS_NO_MATCH ? read_word(reader, text, bytes, json) : found;
    }
    if (reader->depth == LS_MAX_VALUE_DEPTH)
        return LS_NO_MATCH;
    reader->closing_brackets[reader->depth++] = is_object ? '}' : ']';
    reader->state = is_object ? LS_BEFORE_KEY : LS_BEFORE_VALUE;
    reader->is_empty = true;
    return copy_bytes(text, 1, bytes, json);
}

static ls_outcome read_token(ls_value_reader *reader, ls_span text, size_t *bytes,
                             ls_buffer *json) {
    char byte = *text.text;
    if (reader->state == LS_IN_STRING)
        return read_in_string(reader, text, bytes, json);
    if (ls_is_json_space(byte)) {
        *bytes = 1;
        return reader->depth ? copy_bytes(text, 1, bytes, json) : LS_MATCH;
    }
    const char *closing = reader->depth ? &reader->closing_brackets[reader->depth - 1] : "";
    bool may_close = reader->is_empty || reader->state == LS_AFTER_VALUE;
    reader->is_empty = false;
    if (may_close && byte == *closing) {
        reader->depth--;
        reader->state = LS_AFTER_VALUE;
        return copy_bytes(text, 1, bytes, json);
    }
    if (reader->state == LS_BEFORE_VALUE)
        return read_value_start(reader, text, bytes, json);
    if (reader->state == LS_BEFORE_KEY)
        return read_key(reader, text, bytes, json);
    if (byte != (reader->state == LS_BEFORE_COLON ? ':' : ','))
        return LS_NO_MATCH;
    reader->state = byte == ',' && *closing == '}' ? LS_BEFORE_KEY : LS_BEFORE_VALUE;
    return copy_bytes(text, 1, bytes, json);
}

ls_outcome ls_read_value(ls_value_reader *reader, ls_span text, size_t *offset, ls_buffer *json) {
    while (reader->depth || reader->state != LS_AFTER_VALUE) {
        if (*offset == text.bytes)
            return LS_PARTIAL;
        size_t bytes = 0;
        ls_outcome found = read_token(reader, ls_slice(text, *offset, text.bytes), &bytes, json);
        if (found != LS_MATCH)
            return found;
        *offset += bytes;
    }
    return LS_MATCH;
}
