/* Cuts a template into lexemes, and takes away the white space that its tags ask to lose. */
#include <ctype.h>

#include "base/numbers.h"
#include "text/jinja/syntax.h"

typedef struct {
    ls_run *run;
    ls_span source; /* with a NUL after it */
    size_t at;
    ls_lexeme **tail;
    ls_buffer *literals;
} lexer;

/* Every kind of line end becomes \n, and the last is dropped. */
static ls_span with_plain_lines(ls_run *r, ls_span source) {
    char *text = ls_run_alloc(r, source.bytes + 1, 1);
    size_t bytes = 0;
    for (size_t i = 0; i < source.bytes; i++)
        if (source.text[i] != '\n' || i == 0 || source.text[i - 1] != '\r')
            text[bytes++] = source.text[i] == '\r' ? '\n' : source.text[i];
    if (bytes && text[bytes - 1] == '\n')
        text[--bytes] = '\0';
    return (ls_span){text, bytes};
}

static void move_to(lexer *x, size_t offset) {
    for (; x->at < offset; x->at++)
        x->run->line += x->source.text[x->at] == '\n';
}

static bool stands_at(const lexer *x, size_t offset, const char *text) {
    return strncmp(x->source.text + offset, text, strlen(text)) == 0;
}

static size_t after_blanks(const lexer *x, size_t offset) {
    for (size_t next = offset;
         next < x->source.bytes && ls_is_blank(ls_next_character(x->source, &next));)
        offset = next;
    return offset;
}

static void add(lexer *x, ls_lexeme_kind kind, ls_span spelling, ls_value value) {
    ls_lexeme *lexeme = ls_run_alloc(x->run, 1, sizeof *lexeme);
    *lexeme = (ls_lexeme){kind, x->run->line, spelling, value, NULL};
    *x->tail = lexeme;
    x->tail = &lexeme->next;
    if (value.kind == LS_STRING) {
        ls_append(x->literals, ls_bytes_of(value));
        ls_append(x->literals, (ls_span){"", 1});
    }
}

static void take(lexer *x, ls_lexeme_kind kind, size_t end, ls_value value) {
    add(x, kind, ls_slice(x->source, x->at, end), value);
    move_to(x, end);
}

/* Takes the text up to a tag or the end. A block or comment loses the blanks that begin its line.
 */
static void take_data(lexer *x, size_t tag) {
    const char *text = x->source.text;
    size_t end = tag;
    if (tag < x->source.bytes && text[tag + 2] != '+') {
        ls_value data = ls_string(ls_slice(x->source, x->at, tag), false);
        size_t blanks = x->at + ls_strip(x->run, data, ls_none(), LS_RIGHT).count, line = tag;
        while (line > blanks && text[line - 1] != '\n')
            line--;
        if (text[tag + 2] == '-')
            end = blanks;
        else if (text[tag + 1] != '{' && (line == 0 || text[line - 1] == '\n'))
            end = line;
    }
    if (end > x->at)
        take(x, LS_LEXEME_DATA, end, ls_string(ls_slice(x->source, x->at, end), false));
    move_to(x, tag);
}

static size_t after_opening(const lexer *x, size_t tag) {
    return tag + 2 + (x->source.text[tag + 2] == '-' || x->source.text[tag + 2] == '+');
}

/* Where the text goes on if `closing` stands at the offset, with or without a sign. Otherwise 0. */
static size_t after_closing(const lexer *x, size_t offset, const char *closing) {
    bool trims = closing[0] != '}';
    if (stands_at(x, offset, closing))
        return offset + 2 + (trims && x->source.text[offset + 2] == '\n');
    if (stands_at(x, offset, "-") && stands_at(x, offset + 1, closing))
        return after_blanks(x, offset + 3);
    return trims && stands_at(x, offset, "+") && stands_at(x, offset + 1, closing) ? offset + 3 : 0;
}

/* The same for a block tag that holds only `word`. */
static size_t after_lone_word(const lexer *x, size_t tag, const char *word) {
    if (!stands_at(x, tag, "{%"))
        return 0;
    size_t offset = after_blanks(x, after_opening(x, tag));
    return stands_at(x, offset, word)
               ? after_closing(x, after_blanks(x, offset + strlen(word)), "%}")
               : 0;
}

static void take_raw(lexer *x, size_t start) {
    bool trimmed = stands_at(x, start - 3, "%}\n") && !stands_at(x, start - 4, "-");
    move_to(x, start - trimmed); /* this one tag keeps its line end */
    for (size_t tag = x->at, end; tag < x->source.bytes; tag++) {
        if ((end = after_lone_word(x, tag, "endraw"))) {
            take_data(x, tag);
            move_to(x, end);
            return;
        }
    }
    ls_raise(x->run, "`raw` has no `endraw`");
}

static void skip_comment(lexer *x) {
    for (size_t offset = after_opening(x, x->at), end; offset < x->source.bytes; offset++) {
        if ((end = after_closing(x, offset, "#}"))) {
            move_to(x, end);
            return;
        }
    }
    ls_raise(x->run, "the comment does not end");
}

static int32_t read_code(lexer *x, size_t *offset, int base, int most_digits) {
    char digits[9] = "";
    int count = 0;
    for (char c; count < most_digits && isxdigit((uint8_t)(c = x->source.text[*offset])) &&
                 (base == 16 || c < '8');
         ++*offset)
        digits[count++] = c;
    long code = strtol(digits, NULL, base);
    if ((base == 16 && count < most_digits) || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
        ls_raise(x->run, "an escape in a string names no character");
    return (int32_t)code;
}

/* From the character after the backslash. */
static void write_escape(lexer *x, size_t *offset) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = x->source.text[*offset];
    const char *letter = c ? strchr(letters, c) : NULL;
    if (c >= '0' && c <= '7') {
        ls_write_character(x->run, read_code(x, offset, 8, 3), false);
    } else if (c == 'x' || c == 'u' || c == 'U') {
        ++*offset;
        ls_write_character(x->run,
                           read_code(x, offset, 16,
                                     c == 'x'   ? 2
                                     : c == 'u' ? 4
                                                : 8),
                           false);
    } else if (c == 'N' || c & 0x80) {
        ls_raise(x->run, "a backslash before N or beyond ASCII is not supported");
    } else if (c == '\n') {
        ++*offset;
    } else {
        ls_write_character(x->run, letter ? meanings[letter - letters] : '\\', false);
        *offset += letter != NULL;
    }
}

static void take_string(lexer *x) {
    size_t offset = x->at + 1;
    for (;;) {
        if (offset == x->source.bytes)
            ls_raise(x->run, "the string does not end");
        int32_t character = ls_next_character(x->source, &offset);
        if (character == x->source.text[x->at])
            break;
        if (character == '\\')
            write_escape(x, &offset);
        else
            ls_write_character(x->run, character, false);
    }
    /* Without a store, which renderings in several threads would grow. */
    take(x, LS_LEXEME_CONSTANT, offset, ls_string(ls_bytes_of(ls_take_written(x->run, 0)), false));
}

static size_t after_digits(const char *text, size_t offset) {
    while (isdigit((uint8_t)text[offset]))
        offset += 1 + (text[offset + 1] == '_' && isdigit((uint8_t)text[offset + 2]));
    return offset;
}

static void take_number(lexer *x) {
    const char *text = x->source.text;
    size_t whole = after_digits(text, x->at), end = whole;
    if (text[x->at - 1] != '.') { /* a.0.1 is two indices */
        if (text[end] == '.' && isdigit((uint8_t)text[end + 1]))
            end = after_digits(text, end + 1);
        size_t power = tolower((uint8_t)text[end]) == 'e'
                           ? end + 1 + (text[end + 1] == '+' || text[end + 1] == '-')
                           : 0;
        if (power && isdigit((uint8_t)text[power]))
            end = after_digits(text, power);
    }
    ls_value digits = ls_string(ls_slice(x->source, x->at, end), false);
    ls_value number = ls_read_number(x->run, digits, end > whole ? LS_FLOAT : LS_INTEGER);
    if (end == whole && text[x->at] == '0' &&
        (number.integer ||
         (text[end] && strchr("xXoObB", text[end]) && isxdigit((uint8_t)text[end + 1]))))
        ls_raise(x->run, "only decimal numbers without a leading zero are supported");
    take(x, LS_LEXEME_CONSTANT, end, number);
}

static size_t symbol_bytes(const lexer *x) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (int i = 0; i < LS_COUNT(pairs); i++)
        if (stands_at(x, x->at, pairs[i]))
            return 2;
    size_t end = x->at;
    int32_t c = ls_next_character(x->source, &end);
    if (!c || c >= 0x80 || !strchr("+-*/%~[](){}<>=.:|,", c))
        ls_raise(x->run, "unexpected character `%.*s`", LS_SHOWN(ls_slice(x->source, x->at, end)));
    return 1;
}

static void take_tag(lexer *x, const char *opening, const char *closing) {
    const char *text = x->source.text;
    add(x, LS_LEXEME_DELIMITER, ls_span_of(opening), ls_none());
    move_to(x, after_opening(x, x->at));
    for (int open_braces = 0;;) {
        move_to(x, after_blanks(x, x->at));
        size_t end = open_braces > 0 ? 0 : after_closing(x, x->at, closing);
        uint8_t c = (uint8_t)text[x->at];
        if (end) {
            add(x, LS_LEXEME_DELIMITER, ls_span_of(closing), ls_none());
            move_to(x, end);
            return;
        }
        if (x->at == x->source.bytes)
            ls_raise(x->run, "`%s` has no `%s`", opening, closing);
        if (c == '"' || c == '\'') {
            take_string(x);
        } else if (isdigit(c)) {
            take_number(x);
        } else if (isalpha(c) || c == '_') {
            for (end = x->at; isalnum((uint8_t)text[end]) || text[end] == '_';)
                end++;
            take(x, LS_LEXEME_NAME, end, ls_none());
        } else {
            open_braces += (c == '{') - (c == '}');
            take(x, LS_LEXEME_SYMBOL, x->at + symbol_bytes(x), ls_none());
        }
    }
}

const ls_lexeme *ls_lex(ls_run *r, ls_span source, ls_buffer *literals) {
    ls_lexeme *first = NULL;
    lexer x = {
        .run = r, .source = with_plain_lines(r, source), .tail = &first, .literals = literals};
    const char *text = x.source.text;
    ls_append(literals, (ls_span){"", 1});
    r->line = 1;
    for (;;) {
        size_t tag = x.at, end;
        while (tag < x.source.bytes &&
               (text[tag] != '{' || !text[tag + 1] || !strchr("{%#", text[tag + 1])))
            tag++;
        take_data(&x, tag);
        if (tag == x.source.bytes)
            break;
        if (text[tag + 1] == '#')
            skip_comment(&x);
        else if (text[tag + 1] == '{')
            take_tag(&x, "{{", "}}");
        else if ((end = after_lone_word(&x, tag, "raw")))
            take_raw(&x, end);
        else
            take_tag(&x, "{%", "%}");
    }
    add(&x, LS_LEXEME_END, ls_span_of(""), ls_none());
    return first;
}
