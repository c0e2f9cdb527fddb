#include "launch/cli/input.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launch/api/request.h"
#include "text/unicode.h"

enum { MAX_LINE_BYTES = 64 << 20, MAX_TEXT_BYTES = 64 << 20, READ_BYTES = 1 << 16 };

static const char byte_order_mark[] = "\xef\xbb\xbf";

/* The length of the byte-order mark at the start of `text`, or 0 if there is none. */
static size_t byte_order_mark_bytes(const char *text) {
    size_t bytes = strlen(byte_order_mark);
    return strncmp(text, byte_order_mark, bytes) == 0 ? bytes : 0;
}

/* Reads a file into a NUL-terminated buffer. It stops early once it has more than `enough_bytes`.
 */
static bool read_all(const char *path, size_t enough_bytes, char **text, size_t *bytes,
                     ls_error *error) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!file)
        return ls_fail(error, "cannot open %s: %s", path, strerror(errno));
    size_t capacity = 0;
    do {
        *text = ls_reserve(*text, &capacity, *bytes + READ_BYTES + 1, 1);
        *bytes += fread(*text + *bytes, 1, READ_BYTES, file);
        (*text)[*bytes] = '\0';
        /* A NUL in the first bytes means UTF-16 or a binary file, so the rest is not read. */
        if (memchr(*text, '\0', *bytes < 4 ? *bytes : 4)) {
            fclose(file);
            return ls_fail(error, "%s is not UTF-8 text (UTF-16?); save it as UTF-8", path);
        }
    } while (!feof(file) && !ferror(file) && *bytes <= enough_bytes);
    bool ok = !ferror(file) || ls_fail(error, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

bool read_input(const char *path, input *file, ls_error *error) {
    *file = (input){0};
    size_t bytes = 0, capacity = 0, number = 1;
    if (!read_all(path, SIZE_MAX, &file->text, &bytes, error))
        return false;
    for (const char *at = file->text, *end = at + bytes; at < end; number++) {
        /* Files that were concatenated have byte-order marks in the middle too. */
        at += byte_order_mark_bytes(at);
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

bool read_text(const char *path, size_t max_bytes, ls_buffer *text, ls_error *error) {
    size_t limit = max_bytes > 0 && max_bytes < MAX_TEXT_BYTES ? max_bytes : MAX_TEXT_BYTES;
    size_t bytes = 0, kept = 0;
    /* Turning "\r\n" into "\n" can halve the text, so read up to twice the limit. */
    if (!read_all(path, 2 * limit + strlen(byte_order_mark), &text->text, &bytes, error))
        return false;
    char *all = text->text;
    /* In place, drop the byte-order mark and turn "\r\n" and "\r" into "\n". */
    for (size_t i = byte_order_mark_bytes(all); i < bytes; i++)
        if (all[i] != '\r' || all[i + 1] != '\n')
            all[kept++] = (char)(all[i] == '\r' ? '\n' : all[i]);
    /* The text is cut short only at the caller's own limit, not at MAX_TEXT_BYTES. */
    if (kept > limit && limit != max_bytes)
        return ls_fail(error, "%s is past the limit of %s; use --max-text to take only its start",
                       path, ls_size(limit).text);
    text->bytes = LS_MIN(kept, limit);
    /* Do not cut inside a character. */
    while (text->bytes > 0 && text->bytes < kept && (all[text->bytes] & 0xc0) == 0x80)
        text->bytes--;
    /* Find the line of the first invalid byte or NUL, for the error. */
    size_t valid_bytes = strnlen(all, ls_utf8_valid_bytes(ls_contents(text))), line = 1;
    for (size_t i = 0; i < valid_bytes; i++)
        line += all[i] == '\n';
    return valid_bytes == text->bytes ||
           ls_fail(error, "%s, line %zu: this is not UTF-8 text; save it as UTF-8", path, line);
}

json_t *parse_line(input_line line, ls_error *error) {
    if (line.bytes > MAX_LINE_BYTES) {
        ls_error_set(error, "a request of %s is past the limit of %s", ls_size(line.bytes).text,
                     ls_size(MAX_LINE_BYTES).text);
        return NULL;
    }
    json_t *body = parse_body((ls_span){line.text, line.bytes}, error);
    if (!body)
        ls_error_set(error, "%s; each request takes one line", error->message);
    return body;
}
