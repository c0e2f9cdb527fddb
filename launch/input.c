#include "launch/input.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "launch/request.h"

enum { MAX_LINE_BYTES = 64 << 20, READ_BYTES = 1 << 16 };

static bool read_all(const char *path, char **text, size_t *bytes, ls_error *error) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!file)
        return ls_fail(error, "cannot open %s: %s", path, strerror(errno));
    size_t capacity = 0;
    do {
        *text = ls_reserve(*text, &capacity, *bytes + READ_BYTES + 1, 1);
        *bytes += fread(*text + *bytes, 1, READ_BYTES, file);
        (*text)[*bytes] = '\0';
        /* UTF-8 JSON never starts so; UTF-16 and binary files do, and need not be read to the end.
         */
        if (memchr(*text, '\0', *bytes < 4 ? *bytes : 4)) {
            fclose(file);
            return ls_fail(error, "%s is not UTF-8 text (UTF-16?); save it as UTF-8", path);
        }
    } while (!feof(file) && !ferror(file));
    bool ok = !ferror(file) || ls_fail(error, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

bool read_input(const char *path, input *file, ls_error *error) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    *file = (input){0};
    size_t bytes = 0, capacity = 0, number = 1;
    if (!read_all(path, &file->text, &bytes, error))
        return false;
    for (const char *at = file->text, *end = at + bytes; at < end; number++) {
        /* Files that were joined have their marks in the middle. */
        at += strncmp(at, byte_order_mark, strlen(byte_order_mark)) == 0 ? strlen(byte_order_mark)
                                                                         : 0;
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
