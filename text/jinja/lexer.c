/* Splits a template into lexemes (tokens), and applies Jinja's white space control: the - and +
 * signs in tags, and the options trim_blocks and lstrip_blocks, which transformers turns on.
 *
 * `run` is the context of one parse: it owns the memory and tracks the source line, and ls_raise
 * ends it with an error. The `false` passed to ls_string and ls_write_character marks the text as
 * the template's own, and not tainted by the request. */
#include <ctype.h>

#include "base/numbers.h"
#include "text/jinja/syntax.h"

typedef struct {
    ls_run *run;
    ls_span source;   /* NUL-terminated */
    size_t offset;    /* the offset of the first byte that has not been consumed */
    ls_lexeme **tail; /* where the next lexeme is linked in */
    ls_buffer *literals;
} lexer_state;

/* Returns a NUL-terminated copy in which \r\n and \r are \n, and a final newline is dropped. */
static ls_span normalize_newlines(ls_run *run, ls_span source) {
    char *text = ls_run_alloc(run, source.bytes + 1, 1);
    size_t bytes = 0;
    for (size_t i = 0; i < source.bytes; i++)
        if (source.text[i] != '\n' || i == 0 || source.text[i - 1] != '\r')
            text[bytes++] = source.text[i] == '\r' ? '\n' : source.text[i];
    if (bytes && text[bytes - 1] == '\n')
        text[--bytes] = '\0';
    return (ls_span){text, bytes};
}

/* Advances to `offset`, counting the lines passed. */
static void move_to(lexer_state *lexer, size_t offset) {
    for (; lexer->offset < offset; lexer->offset++)
        lexer->run->line += lexer->source.text[lexer->offset] == '\n';
}

static bool matches_at(const lexer_state *lexer, size_t offset, const char *text) {
    return strncmp(lexer->source.text + offset, text, strlen(text)) == 0;
}

/* Returns the offset of the first character from `offset` on that is not white space. */
static size_t skip_space(const lexer_state *lexer, size_t offset) {
    for (size_t next = offset;
         next < lexer->source.bytes && ls_is_python_space(ls_next_character(lexer->source, &next));)
        offset = next;
    return offset;
}

/* Appends a lexeme to the list. A string value is also appended, with a NUL after it, to
 * `literals`, the record of all the template's literal text. */
static void add_lexeme(lexer_state *lexer, ls_lexeme_kind kind, ls_span spelling, ls_value value) {
    ls_lexeme *lexeme = ls_run_alloc(lexer->run, 1, sizeof *lexeme);
    *lexeme =
        (ls_lexeme){.kind = kind, .line = lexer->run->line, .spelling = spelling, .value = value};
    *lexer->tail = lexeme;
    lexer->tail = &lexeme->next;
    if (value.kind == LS_STRING) {
        ls_append(lexer->literals, ls_bytes_of(value));
        ls_append(lexer->literals, (ls_span){"", 1});
    }
}

/* Consumes the source up to `end` as one lexeme. */
static void take_lexeme(lexer_state *lexer, ls_lexeme_kind kind, size_t end, ls_value value) {
    add_lexeme(lexer, kind, ls_slice(lexer->source, lexer->offset, end), value);
    move_to(lexer, end);
}

/* Consumes the literal text before offset `tag`, which is a tag's start or the template's end. A
 * tag that opens with - strips all white space before it. A block or comment tag that opens without
 * a sign strips its indentation (lstrip_blocks). */
static void take_literal_text(lexer_state *lexer, size_t tag) {
    const char *text = lexer->source.text;
    size_t end = tag;
    /* text[tag + 1] is {, % or #, and text[tag + 2] is the sign if there is one. */
    if (tag < lexer->source.bytes && text[tag + 2] != '+') {
        ls_value data = ls_string(ls_slice(lexer->source, lexer->offset, tag), false);
        size_t space_start = lexer->offset + ls_strip(lexer->run, data, ls_none(), LS_RIGHT).count;
        size_t indent_start = tag;
        while (indent_start > space_start && text[indent_start - 1] != '\n')
            indent_start--;
        bool tag_starts_line = indent_start == 0 || text[indent_start - 1] == '\n';
        if (text[tag + 2] == '-')
            end = space_start;
        else if (text[tag + 1] != '{' && tag_starts_line)
            end = indent_start;
    }
    if (end > lexer->offset)
        take_lexeme(lexer, LS_LEXEME_TEXT, end,
                    ls_string(ls_slice(lexer->source, lexer->offset, end), false));
    move_to(lexer, tag);
}

/* Returns the offset after the opening delimiter at `tag`, and after its - or + sign if it has
 * one. */
static size_t after_opening(const lexer_state *lexer, size_t tag) {
    return tag + 2 + (lexer->source.text[tag + 2] == '-' || lexer->source.text[tag + 2] == '+');
}

/* If the delimiter `closing` is at `offset`, with or without a sign, returns the offset at which
 * the text resumes; otherwise returns 0. A - strips all following white space. A block or comment
 * tag without a sign strips one newline (trim_blocks). */
static size_t after_closing(const lexer_state *lexer, size_t offset, const char *closing) {
    bool trims_newline = closing[0] != '}';
    if (matches_at(lexer, offset, closing))
        return offset + 2 + (trims_newline && lexer->source.text[offset + 2] == '\n');
    if (matches_at(lexer, offset, "-") && matches_at(lexer, offset + 1, closing))
        return skip_space(lexer, offset + 3);
    return trims_newline && matches_at(lexer, offset, "+") && matches_at(lexer, offset + 1, closing)
               ? offset + 3
               : 0;
}

/* If the tag {% word %} starts at offset `tag`, returns the offset at which the text resumes, past
 * any white space that the tag strips. Otherwise returns 0. */
static size_t after_keyword_tag(const lexer_state *lexer, size_t tag, const char *word) {
    if (!matches_at(lexer, tag, "{%"))
        return 0;
    size_t offset = skip_space(lexer, after_opening(lexer, tag));
    return matches_at(lexer, offset, word)
               ? after_closing(lexer, skip_space(lexer, offset + strlen(word)), "%}")
               : 0;
}

/* Consumes a raw block's contents as literal text, and its {% endraw %}. `start` is the offset
 * after {% raw %} and after any white space that trim_blocks or a - sign strips; a newline stripped
 * by trim_blocks is given back. */
static void take_raw(lexer_state *lexer, size_t start) {
    bool trimmed = matches_at(lexer, start - 3, "%}\n") && !matches_at(lexer, start - 4, "-");
    move_to(lexer, start - trimmed); /* trim_blocks does not apply to {% raw %} */
    for (size_t tag = lexer->offset, end; tag < lexer->source.bytes; tag++) {
        if ((end = after_keyword_tag(lexer, tag, "endraw"))) {
            take_literal_text(lexer, tag);
            move_to(lexer, end);
            return;
        }
    }
    ls_raise(lexer->run, "`raw` has no `endraw`");
}

/* Consumes a {# comment #}, and any white space that its closing delimiter strips. */
static void skip_comment(lexer_state *lexer) {
    for (size_t offset = after_opening(lexer, lexer->offset), end; offset < lexer->source.bytes;
         offset++) {
        if ((end = after_closing(lexer, offset, "#}"))) {
            move_to(lexer, end);
            return;
        }
    }
    ls_raise(lexer->run, "`{#` has no `#}`");
}

/* Reads the digits of a string escape, and returns their code point. A hexadecimal escape has
 * exactly `max_digits` digits; an octal one may have fewer. */
static int32_t read_escape_digits(lexer_state *lexer, size_t *offset, int base, int max_digits) {
    char digits[9] = "";
    int count = 0;
    for (; count < max_digits; ++*offset) {
        char digit = lexer->source.text[*offset];
        if (!isxdigit((uint8_t)digit) || (base == 8 && digit >= '8'))
            break;
        digits[count++] = digit;
    }
    long code = strtol(digits, NULL, base);
    bool is_surrogate = code >= 0xd800 && code < 0xe000;
    if ((base == 16 && count < max_digits) || code > 0x10ffff || is_surrogate)
        ls_raise(lexer->run, "an escape in a string literal is not a valid character");
    return (int32_t)code;
}

/* Writes the character that a string escape stands for. *offset starts just after the backslash,
 * and is moved past the escape. As in Python, an unknown escape keeps its backslash. */
static void write_escape(lexer_state *lexer, size_t *offset) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = lexer->source.text[*offset];
    const char *letter = c ? strchr(letters, c) : NULL;
    if (c >= '0' && c <= '7') {
        ls_write_character(lexer->run, read_escape_digits(lexer, offset, 8, 3), false);
    } else if (c == 'x' || c == 'u' || c == 'U') {
        ++*offset;
        int digits = 2;
        if (c != 'x')
            digits = c == 'u' ? 4 : 8;
        ls_write_character(lexer->run, read_escape_digits(lexer, offset, 16, digits), false);
    } else if (c == 'N' || c & 0x80) {
        ls_raise(lexer->run, "a backslash before N or a non-ASCII character is not supported");
    } else if (c == '\n') {
        ++*offset;
    } else {
        ls_write_character(lexer->run, letter ? meanings[letter - letters] : '\\', false);
        *offset += letter != NULL;
    }
}

/* Consumes a quoted string literal. Its decoded contents are built in the run's output buffer,
 * which is otherwise empty while parsing, so they start at offset 0. */
static void take_string(lexer_state *lexer) {
    size_t offset = lexer->offset + 1;
    for (;;) {
        if (offset == lexer->source.bytes)
            ls_raise(lexer->run, "a string literal has no closing quote");
        int32_t character = ls_next_character(lexer->source, &offset);
        if (character == lexer->source.text[lexer->offset])
            break;
        if (character == '\\')
            write_escape(lexer, &offset);
        else
            ls_write_character(lexer->run, character, false);
    }
    /* Drop the backing buffer: threads share the constant, so none may append to it in place. */
    ls_span contents = ls_bytes_of(ls_end_string(lexer->run, 0));
    take_lexeme(lexer, LS_LEXEME_CONSTANT, offset, ls_string(contents, false));
}

/* Returns the offset after a run of digits, in which single underscores may separate digits. */
static size_t after_digits(const char *text, size_t offset) {
    while (isdigit((uint8_t)text[offset]))
        offset += 1 + (text[offset + 1] == '_' && isdigit((uint8_t)text[offset + 2]));
    return offset;
}

/* Consumes a decimal integer or float. An integer such as 007 or 0x1f raises. */
static void take_number(lexer_state *lexer) {
    const char *text = lexer->source.text;
    size_t integer_end = after_digits(text, lexer->offset), end = integer_end;
    if (text[lexer->offset - 1] != '.') { /* in a.0.1, "0.1" is two indices and not a float */
        if (text[end] == '.' && isdigit((uint8_t)text[end + 1]))
            end = after_digits(text, end + 1);
        if (tolower((uint8_t)text[end]) == 'e') {
            size_t exponent = end + 1 + (text[end + 1] == '+' || text[end + 1] == '-');
            if (isdigit((uint8_t)text[exponent]))
                end = after_digits(text, exponent);
        }
    }
    ls_value digits = ls_string(ls_slice(lexer->source, lexer->offset, end), false);
    ls_value number =
        ls_parse_number(lexer->run, digits, end > integer_end ? LS_FLOAT : LS_INTEGER);
    bool has_radix = text[end] && strchr("xXoObB", text[end]) && isxdigit((uint8_t)text[end + 1]);
    if (end == integer_end && text[lexer->offset] == '0' && (number.integer || has_radix))
        ls_raise(lexer->run, "only decimal numbers without a leading zero are supported");
    take_lexeme(lexer, LS_LEXEME_CONSTANT, end, number);
}

/* Returns the length of the operator or punctuation at the current offset, or raises if there is
 * none. */
static size_t symbol_length(const lexer_state *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (int i = 0; i < LS_COUNT(pairs); i++)
        if (matches_at(lexer, lexer->offset, pairs[i]))
            return 2;
    size_t end = lexer->offset;
    int32_t c = ls_next_character(lexer->source, &end);
    if (!c || c >= 0x80 || !strchr("+-*/%~[](){}<>=.:|,", c))
        ls_raise(lexer->run, "unexpected character `%.*s`",
                 LS_EXCERPT(ls_slice(lexer->source, lexer->offset, end)));
    return 1;
}

/* Consumes a {{ ... }} or {% ... %} tag with its delimiters. Inside a dictionary literal, }} does
 * not close the tag. */
static void take_tag(lexer_state *lexer, const char *opening, const char *closing) {
    const char *text = lexer->source.text;
    add_lexeme(lexer, LS_LEXEME_DELIMITER, ls_span_of(opening), ls_none());
    move_to(lexer, after_opening(lexer, lexer->offset));
    for (int open_braces = 0;;) {
        move_to(lexer, skip_space(lexer, lexer->offset));
        size_t end = open_braces > 0 ? 0 : after_closing(lexer, lexer->offset, closing);
        uint8_t c = (uint8_t)text[lexer->offset];
        if (end) {
            add_lexeme(lexer, LS_LEXEME_DELIMITER, ls_span_of(closing), ls_none());
            move_to(lexer, end);
            return;
        }
        if (lexer->offset == lexer->source.bytes)
            ls_raise(lexer->run, "`%s` has no `%s`", opening, closing);
        if (c == '"' || c == '\'') {
            take_string(lexer);
        } else if (isdigit(c)) {
            take_number(lexer);
        } else if (isalpha(c) || c == '_') {
            for (end = lexer->offset; isalnum((uint8_t)text[end]) || text[end] == '_';)
                end++;
            take_lexeme(lexer, LS_LEXEME_NAME, end, ls_none());
        } else {
            open_braces += (c == '{') - (c == '}');
            take_lexeme(lexer, LS_LEXEME_SYMBOL, lexer->offset + symbol_length(lexer), ls_none());
        }
    }
}

const ls_lexeme *ls_lex(ls_run *run, ls_span source, ls_buffer *literals) {
    ls_lexeme *first = NULL;
    lexer_state lexer = {.run = run,
                         .source = normalize_newlines(run, source),
                         .tail = &first,
                         .literals = literals};
    const char *text = lexer.source.text;
    ls_append(literals, (ls_span){"", 1});
    run->line = 1;
    for (;;) {
        size_t tag = lexer.offset, end;
        while (tag < lexer.source.bytes &&
               (text[tag] != '{' || !text[tag + 1] || !strchr("{%#", text[tag + 1])))
            tag++;
        take_literal_text(&lexer, tag);
        if (tag == lexer.source.bytes)
            break;
        if (text[tag + 1] == '#')
            skip_comment(&lexer);
        else if (text[tag + 1] == '{')
            take_tag(&lexer, "{{", "}}");
        else if ((end = after_keyword_tag(&lexer, tag, "raw")))
            take_raw(&lexer, end);
        else
            take_tag(&lexer, "{%", "%}");
    }
    add_lexeme(&lexer, LS_LEXEME_END, ls_span_of(""), ls_none());
    return first;
}
