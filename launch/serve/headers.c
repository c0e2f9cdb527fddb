#include "launch/serve/headers.h"

#include "base/numbers.h"

/* Tells whether the line starts with `name` in any case, and if so sets `value` to the rest. */
static bool is_header(ls_span line, const char *name, ls_span *value) {
    size_t length = strlen(name);
    if (line.bytes < length || strncasecmp(line.text, name, length) != 0)
        return false;
    while (length < line.bytes && line.text[length] == ' ')
        length++;
    *value = ls_slice(line, length, line.bytes);
    return true;
}

/* Returns the path in a request's first line, such as "POST /v1/messages?beta=true HTTP/1.1". */
static ls_span path_of(ls_span line) {
    const char *space = memchr(line.text, ' ', line.bytes);
    size_t begin = space ? (size_t)(space + 1 - line.text) : line.bytes, end = begin;
    while (end < line.bytes && line.text[end] != ' ' && line.text[end] != '?')
        end++;
    return ls_slice(line, begin, end);
}

static void scan_line(const http_settings *settings, ls_span line, header_summary *summary) {
    ls_span value;
    summary->lines++;
    if (line.bytes == 0 || line.text[0] == '\0') /* evhttp takes both for a blank line */
        summary->is_complete = true;
    else if (summary->lines == 1)
        summary->endpoint = find_endpoint(path_of(line));
    else if (is_header(line, "Content-Length:", &value))
        summary->has_body |= !ls_spans_equal(value, ls_span_of("0"));
    else if (is_header(line, "Transfer-Encoding:", &value))
        summary->has_body = true;
    else if (settings->is_valid_key && is_header(line, "Authorization:", &value))
        summary->has_valid_key = settings->is_valid_key(settings->context, value);
}

void scan_headers(const http_settings *settings, struct evbuffer *input, header_summary *summary) {
    size_t bytes = LS_MIN(evbuffer_get_length(input), (size_t)MAX_HEADER_BYTES * 2);
    const char *text = (const char *)evbuffer_pullup(input, (ev_ssize_t)bytes);
    for (const char *line = text; line && !summary->is_complete;) {
        const char *end = memchr(line, '\n', bytes - (size_t)(line - text));
        if (!end)
            return;
        bool has_return = end > line && end[-1] == '\r';
        scan_line(settings, (ls_span){line, (size_t)(end - line) - has_return}, summary);
        line = end + 1;
    }
}
