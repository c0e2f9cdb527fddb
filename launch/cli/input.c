#include "launch/cli/input.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launch/api/request.h"
#include "text/unicode.h"

enum { MAX_LINE_BYTES = 64 << 20, MAX_TEXT_BYTES = 64 << 20, READ_BYTES = 1 << 16 };
enum { MIN_TEXT_BYTES = 128 }; /* a file that starts with this much UTF-8 is taken for text */

#define SIGNATURE(bytes)                                                                           \
    { bytes, sizeof(bytes) - 1 }

/* Files that people mistake for text, by their first bytes. */
static const struct {
    ls_span signature;
    const char *description;
} other_formats[] = {
    {SIGNATURE("\x1f\x8b"), "compressed with gzip; decompress it first (gunzip)"},
    {SIGNATURE("\x28\xb5\x2f\xfd"), "compressed with zstd; decompress it first (unzstd)"},
    {SIGNATURE("\xfd"
               "7zXZ"),
     "compressed with xz; decompress it first (unxz)"},
    {SIGNATURE("BZh"), "compressed with bzip2; decompress it first (bunzip2)"},
    {SIGNATURE("\x04\x22\x4d\x18"), "compressed with LZ4; decompress it first (unlz4)"},
    {SIGNATURE("PK\x03\x04"), "a zip archive or an Office document; extract or export its text"},
    {SIGNATURE("PAR1"), "a Parquet file; export it as text first"},
    {SIGNATURE("%PDF-"), "a PDF file; export it as text first"},
    {SIGNATURE("\xff\xfe\0\0"), "UTF-32 text; save it as UTF-8"},
    {SIGNATURE("\0\0\xfe\xff"), "UTF-32 text; save it as UTF-8"},
    {SIGNATURE("\xff\xfe"), "UTF-16 text; save it as UTF-8"},
    {SIGNATURE("\xfe\xff"), "UTF-16 text; save it as UTF-8"},
};

/* Says what a file is, if `start` shows that it is not UTF-8 text. Otherwise returns NULL. */
static const char *describe_other_format(ls_span start) {
    ls_span before_nul = ls_slice(start, 0, strnlen(start.text, start.bytes));
    if (ls_utf8_valid_bytes(before_nul) >= LS_MIN(start.bytes, MIN_TEXT_BYTES))
        return NULL; /* it is text, even if it begins with the letters of a signature */
    for (int i = 0; i < LS_COUNT(other_formats); i++)
        if (ls_begins_with(start, other_formats[i].signature))
            return other_formats[i].description;
    return before_nul.bytes < start.bytes ? "a binary file or UTF-16; save it as UTF-8 text" : NULL;
}

/* Fails, with a message that names the byte, unless all of `text` is UTF-8. Sets *valid_bytes. */
static bool check_utf8(ls_span text, size_t *valid_bytes, ls_error *error) {
    *valid_bytes = ls_utf8_valid_bytes(text);
    return *valid_bytes == text.bytes || ls_fail(error,
                                                 "this is not UTF-8 text: the byte 0x%02x suggests "
                                                 "Latin-1 or Windows-1252; save it as UTF-8",
                                                 (uint8_t)text.text[*valid_bytes]);
}

/* Reads a file into a NUL-terminated buffer. It stops early once it has more than `enough_bytes`,
 * or if the first bytes show that the file is not text. */
static bool read_all(const char *path, size_t enough_bytes, char **text, size_t *bytes,
                     ls_error *error) {
    bool is_stdin = strcmp(path, "-") == 0;
    FILE *file = is_stdin ? stdin : fopen(path, "rbe");
    if (!file)
        return ls_fail(error, "cannot open %s: %s", path, strerror(errno));
    const char *other_format = NULL;
    size_t capacity = 0;
    do {
        bool is_start = *bytes == 0;
        *text = ls_reserve(*text, &capacity, *bytes + READ_BYTES + 1, 1);
        *bytes += fread(*text + *bytes, 1, READ_BYTES, file);
        (*text)[*bytes] = '\0';
        if (is_start)
            other_format = describe_other_format((ls_span){*text, *bytes});
    } while (!other_format && !feof(file) && !ferror(file) && *bytes <= enough_bytes);
    const char *name = is_stdin ? "standard input" : path;
    bool ok = !ferror(file) || ls_fail(error, "cannot read %s: %s", name, strerror(errno));
    if (!is_stdin)
        fclose(file);
    return ok && (!other_format || ls_fail(error, "%s is %s", name, other_format));
}

bool read_input(const char *path, input *file, ls_error *error) {
    *file = (input){0};
    size_t bytes = 0, capacity = 0, number = 1;
    if (!read_all(path, SIZE_MAX, &file->text, &bytes, error))
        return false;
    for (const char *at = file->text, *end = at + bytes; at < end; number++) {
        /* Files that were concatenated have byte-order marks in the middle too. */
        at = ls_skip_byte_order_mark((ls_span){at, end - at}).text;
        const char *start = at;
        while (at < end && *at != '\r' && *at != '\n')
            at++;
        if (start + strspn(start, " \t") < at) {
            file->lines = ls_reserve(file->lines, &capacity, file->count + 1, sizeof(input_line));
            file->lines[file->count++] = (input_line){start, (size_t)(at - start), number};
        }
        at += at[0] == '\r' && at[1] == '\n' ? 2 : 1;
    }
    return true;
}

void free_input(input *file) {
    free(file->text);
    free(file->lines);
}

/* Does the work of read_text. `advice` ends the error for a file that is too large. */
static bool read_limited_text(const char *path, size_t max_bytes, const char *advice,
                              ls_buffer *text, ls_error *error) {
    const char *name = strcmp(path, "-") == 0 ? "standard input" : path;
    size_t limit = max_bytes > 0 && max_bytes < MAX_TEXT_BYTES ? max_bytes : MAX_TEXT_BYTES;
    size_t bytes = 0, kept = 0;
    /* Turning "\r\n" into "\n" can halve the text, so read up to twice the limit, and a byte-order
     * mark. */
    if (!read_all(path, 2 * limit + 3, &text->text, &bytes, error))
        return false;
    char *all = text->text;
    /* In place, drop the byte-order mark and turn "\r\n" and "\r" into "\n". */
    for (size_t i = ls_skip_byte_order_mark((ls_span){all, bytes}).text - all; i < bytes; i++)
        if (all[i] != '\r' || all[i + 1] != '\n')
            all[kept++] = (char)(all[i] == '\r' ? '\n' : all[i]);
    /* The text is cut short only at the caller's own limit, not at MAX_TEXT_BYTES. */
    if (kept > limit && limit != max_bytes)
        return ls_fail(error, "%s is past the limit of %s%s", name, ls_size(limit).text, advice);
    text->bytes = LS_MIN(kept, limit);
    /* Do not cut inside a character. */
    while (text->bytes > 0 && text->bytes < kept && (all[text->bytes] & 0xc0) == 0x80)
        text->bytes--;
    /* Find the line of the first invalid byte or NUL, for the error. */
    size_t valid_bytes = 0, line = 1;
    if (check_utf8((ls_span){all, strnlen(all, text->bytes)}, &valid_bytes, error) &&
        valid_bytes < text->bytes)
        ls_error_set(error, "this is not UTF-8 text: it has a NUL byte");
    for (size_t i = 0; i < valid_bytes; i++)
        line += all[i] == '\n';
    return valid_bytes == text->bytes ||
           ls_fail(error, "%s, line %zu: %s", name, line, error->message);
}

bool read_text(const char *path, size_t max_bytes, ls_buffer *text, ls_error *error) {
    return read_limited_text(path, max_bytes, "; take only its start with a --max-text up to that",
                             text, error);
}

json_t *read_prompt_option(const char *prompt, bool as_chat, ls_error *error) {
    if (strcmp(prompt, "-") != 0)
        return prompt_body(prompt, as_chat, error);
    ls_buffer text = {0};
    json_t *body = NULL;
    if (read_limited_text("-", 0, "", &text, error)) {
        text.text[text.bytes - (text.bytes > 0 && text.text[text.bytes - 1] == '\n')] = '\0';
        body = prompt_body(text.text, as_chat, error);
    }
    free(text.text);
    return body;
}

json_t *parse_line(input_line line, ls_error *error) {
    if (line.bytes > MAX_LINE_BYTES) {
        ls_error_set(error, "a line of %s is past the limit of %s", ls_size(line.bytes).text,
                     ls_size(MAX_LINE_BYTES).text);
        return NULL;
    }
    ls_span text = {line.text, line.bytes};
    json_t *body = parse_body(text, error);
    if (!body && check_utf8(text, &(size_t){0}, error))
        ls_error_set(error, "%s; each line must be one whole JSON object", error->message);
    return body;
}
