#include "launch/serve/headers.h"

#include <ctype.h>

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

header_summary start_headers(void) {
    header_summary summary = {.start_s = ls_seconds(), .method = "-", .path = "-"};
    json_t *id = unique_id("req_");
    snprintf(summary.request_id, sizeof summary.request_id, "%s", ls_string_span(id).text);
    json_decref(id);
    return summary;
}

ls_span bearer_token(ls_span authorization) {
    ls_span key = ls_span_of("");
    is_header(authorization, "Bearer ", &key);
    return key;
}

/* Returns the text before the first space or question mark. */
static ls_span first_word(ls_span text) {
    size_t end = 0;
    while (end < text.bytes && text.text[end] != ' ' && text.text[end] != '?')
        end++;
    return ls_slice(text, 0, end);
}

/* Copies as much of a text as fits, with '?' for each byte that is not printable ASCII. */
static void copy_printable(ls_span text, char *copy, size_t capacity) {
    size_t bytes = LS_MIN(text.bytes, capacity - 1);
    for (size_t i = 0; i < bytes; i++)
        copy[i] = (char)(text.text[i] > ' ' && text.text[i] <= '~' ? text.text[i] : '?');
    copy[bytes] = '\0';
}

/* Reads a request's first line, such as "POST /v1/messages?beta=true HTTP/1.1". */
static void scan_first_line(ls_span line, header_summary *summary) {
    ls_span method = first_word(line);
    ls_span path = first_word(ls_slice(line, LS_MIN(method.bytes + 1, line.bytes), line.bytes));
    copy_printable(method, summary->method, sizeof summary->method);
    copy_printable(path, summary->path, sizeof summary->path);
    summary->endpoint = find_endpoint(path);
}

/* Takes the client's request id, if it is safe to repeat in a header and in the log. */
static void scan_request_id(ls_span id, header_summary *summary) {
    for (size_t i = 0; i < id.bytes; i++)
        if (!isalnum((unsigned char)id.text[i]) && !(id.text[i] && strchr("-_.:", id.text[i])))
            return;
    if (id.bytes > 0 && id.bytes <= MAX_REQUEST_ID_BYTES)
        copy_printable(id, summary->request_id, sizeof summary->request_id);
}

static const char *find_allowed_origin(const http_settings *settings, ls_span origin) {
    for (int i = 0; i < settings->cors_origin_count; i++) {
        const char *allowed = settings->cors_origins[i];
        if (strcmp(allowed, "*") == 0 || ls_spans_equal(origin, ls_span_of(allowed)))
            return allowed;
    }
    return NULL;
}

static void scan_line(const http_settings *settings, ls_span line, header_summary *summary) {
    ls_span value;
    summary->lines++;
    if (line.bytes == 0 || line.text[0] == '\0') /* evhttp takes both for a blank line */
        summary->is_complete = true;
    else if (summary->lines == 1)
        scan_first_line(line, summary);
    else if (is_header(line, "Content-Length:", &value))
        summary->has_body |= !ls_spans_equal(value, ls_span_of("0"));
    else if (is_header(line, "Transfer-Encoding:", &value))
        summary->has_body = true;
    else if (is_header(line, "X-Request-Id:", &value))
        scan_request_id(value, summary);
    else if (is_header(line, "Origin:", &value))
        summary->allowed_origin = find_allowed_origin(settings, value);
    else if (settings->is_valid_key && is_header(line, "Authorization:", &value))
        summary->has_valid_bearer = settings->is_valid_key(settings->context, bearer_token(value));
    else if (settings->is_valid_key && is_header(line, "X-Api-Key:", &value))
        summary->has_valid_api_key = settings->is_valid_key(settings->context, value);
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
