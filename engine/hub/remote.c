/* Requests to the Hugging Face hub, with libcurl. An http_request is a GET if it has a sink, the
 * callback that receives the body, and otherwise a HEAD. Its `offset` and `end` bound the bytes
 * that have yet to arrive, `result` is libcurl's code and `status` is HTTP's. The hub redirects
 * requests for large files to a CDN, and gives the file's checksum and size in the redirect's
 * LINKED_ headers. An origin is a URL's scheme, host and port. */
#include "engine/hub/remote.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_RETRIES = 4, /* in a row without progress */
    FIRST_PAUSE_MICROSECONDS = 250000,
    CONNECT_SECONDS = 10,
    BUFFER_BYTES = 512 << 10,
};

struct ls_remote {
    const ls_hub_settings *settings;
    const char *repository;
    char *origin; /* of the endpoint; only this origin is sent the token */
    CURL *curl;
    bool has_ever_answered, down;
};

/* The "linked" headers come with a redirect, and describe the file that it leads to. */
enum { COMMIT, ETAG, LINKED_ETAG, SIZE, LINKED_SIZE, ERROR_CODE, HEADER_COUNT };
static const char *const header_names[HEADER_COUNT] = {
    [COMMIT] = "X-Repo-Commit:",      [ETAG] = "ETag:",
    [LINKED_ETAG] = "X-Linked-Etag:", [SIZE] = "Content-Length:",
    [LINKED_SIZE] = "X-Linked-Size:", [ERROR_CODE] = "X-Error-Code:"};

/* A request with its redirects and retries: HEAD, or GET if it has a sink. */
typedef struct {
    ls_remote *remote;
    const char *revision, *file;
    ls_sink sink;
    uint64_t offset, end; /* the byte range that has yet to arrive */
    bool in_body, sink_failed;
    CURLcode result;
    long status;
    char headers[HEADER_COUNT][128];
    ls_error *error;
} http_request;

/* Returns "scheme://host:port", which the caller frees, or NULL if this is not an HTTP or HTTPS
 * URL. */
static char *origin_of(const char *url) {
    CURLU *parsed = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL, *origin = NULL;
    if (!curl_url_set(parsed, CURLUPART_URL, url, 0) &&
        !curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) &&
        !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
        !curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
        (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0))
        origin = ls_format("%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return origin;
}

/* libcurl's header callback. Stores the headers of interest, without an etag's quotes and its "W/"
 * prefix. */
static size_t on_header(char *line, size_t size, size_t count, void *context) {
    http_request *request = context;
    char text[160];
    snprintf(text, sizeof text, "%.*s", (int)(size * count), line);
    for (int i = 0; i < HEADER_COUNT; i++) {
        size_t name_bytes = strlen(header_names[i]);
        if (strncasecmp(text, header_names[i], name_bytes) != 0)
            continue;
        const char *value = text + name_bytes;
        value += strspn(value, " \tW/\"");
        snprintf(request->headers[i], sizeof request->headers[i], "%.*s",
                 (int)strcspn(value, " \"\r\n"), value);
    }
    return size * count;
}

static bool is_success(long status) {
    return status == 200 || status == 206;
}

/* libcurl's body callback. Passes a successful response's bytes to the sink; returning 0 aborts. */
static size_t on_body(char *data, size_t size, size_t count, void *context) {
    http_request *request = context;
    size_t bytes = size * count;
    curl_easy_getinfo(request->remote->curl, CURLINFO_RESPONSE_CODE, &request->status);
    if (!is_success(request->status))
        return bytes;
    /* Status 200 means that the server ignored the range, and sends the whole file. */
    if (!request->in_body && request->status == 200)
        request->offset = 0;
    request->in_body = true;
    if (bytes > request->end - request->offset)
        request->sink_failed =
            !ls_fail(request->error, "the hub sent more of %s than its %" PRIu64 " bytes",
                     request->file, request->end);
    else
        request->sink_failed = !request->sink.write(request->sink.context, request->offset, data,
                                                    bytes, request->error);
    request->offset += bytes;
    return request->sink_failed ? 0 : bytes;
}

/* Sends one HTTP request, with the token only if `url` is at the hub's own origin, and records the
 * outcome in `request`. Returns the URL that the answer redirects to, which libcurl owns, or
 * NULL. */
static const char *send_to(http_request *request, const char *url) {
    ls_remote *remote = request->remote;
    char *origin = origin_of(url), range[24];
    if (!origin) {
        request->result = CURLE_UNSUPPORTED_PROTOCOL;
        return NULL;
    }
    const char *token = strcmp(origin, remote->origin) == 0 ? remote->settings->token : NULL;
    free(origin);
    snprintf(range, sizeof range, "%" PRIu64 "-", request->offset);

    CURL *curl = remote->curl;
    struct curl_slist *headers = NULL;
    if (token) {
        char *line = ls_format("Authorization: Bearer %s", token);
        headers = curl_slist_append(NULL, line);
        free(line);
    }
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, request->sink.write ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request->offset ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    request->in_body = false;
    request->headers[ETAG][0] = request->headers[SIZE][0] = '\0';
    request->result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(headers);

    char *target = NULL;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &request->status);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    remote->has_ever_answered |= request->status != 0;
    return request->result == CURLE_OK ? target : NULL;
}

/* Makes one attempt at a request. It follows redirects itself, to decide which hosts get the token,
 * and to skip the HEAD request to the CDN when the redirect already describes the file. */
static void attempt_request(http_request *request) {
    char *revision = curl_easy_escape(request->remote->curl, request->revision, 0);
    char *url = ls_format("%s/%s/resolve/%s/%s", request->remote->settings->endpoint,
                          request->remote->repository, revision, request->file);
    curl_free(revision);
    memset(request->headers, 0, sizeof request->headers);
    const char *target;
    for (int hops = 0; (target = send_to(request, url)); hops++) {
        if (!request->sink.write && *request->headers[LINKED_ETAG] &&
            *request->headers[LINKED_SIZE]) {
            request->status = 200;
            break;
        }
        if (hops == MAX_REDIRECTS) {
            request->result = CURLE_TOO_MANY_REDIRECTS;
            break;
        }
        free(url);
        url = ls_format("%s", target);
    }
    free(url);
    if (request->result == CURLE_OK && is_success(request->status) &&
        request->offset < request->end)
        request->result = CURLE_PARTIAL_FILE;
}

/* Whether the request failed because of the network or the server. */
static bool is_outage(const http_request *request) {
    if (request->sink_failed || request->result == CURLE_TOO_MANY_REDIRECTS ||
        request->result == CURLE_UNSUPPORTED_PROTOCOL)
        return false;
    return request->result != CURLE_OK || request->status == 408 || request->status == 429 ||
           request->status >= 500;
}

/* An outage is retried if the hub has answered before, or took the connection and then dropped it.
 * So a machine with no network fails at once. */
static bool is_worth_retrying(const http_request *request) {
    bool dropped = request->result == CURLE_GOT_NOTHING || request->result == CURLE_RECV_ERROR;
    return is_outage(request) && (request->remote->has_ever_answered || dropped);
}

/* Runs a request with retries and exponential backoff; the count of retries starts again whenever
 * new bytes arrive. Returns whether a response came and the sink took it. The caller checks its
 * status. */
static bool perform_with_retries(http_request *request) {
    uint64_t furthest = request->offset;
    for (int retries = 0;; retries++) {
        attempt_request(request);
        if (request->offset > furthest) {
            furthest = request->offset;
            retries = 0;
        }
        if (request->end && request->offset == request->end &&
            !request->sink_failed) { /* all bytes came, so a later error is harmless */
            request->result = CURLE_OK;
            break;
        }
        if (retries == MAX_RETRIES || !is_worth_retrying(request))
            break;
        usleep(FIRST_PAUSE_MICROSECONDS << retries);
    }
    request->remote->down = is_outage(request);
    if (request->result == CURLE_OK || request->sink_failed)
        return !request->sink_failed;
    return ls_fail(request->error,
                   "cannot get %s from the hub at %s: %s; check the network, or run `lockstep "
                   "fetch` on a machine that has one and shares this cache",
                   request->file, request->remote->origin, curl_easy_strerror(request->result));
}

/* Turns an HTTP error status into a message with advice, and returns false. */
static bool fail_with_status(const http_request *request) {
    const char *code = request->headers[ERROR_CODE];
    const char *advice = request->remote->settings->token
                             ? "check that the token (HF_TOKEN, or the token file) may read it"
                             : "set HF_TOKEN to a token that may read it";
    if (strcmp(code, "RevisionNotFound") == 0)
        return ls_fail(request->error, "the hub has no revision \"%s\" of this model",
                       request->revision);
    if (strcmp(code, "GatedRepo") == 0)
        return ls_fail(request->error,
                       "the model is gated (HTTP %ld): accept its terms on the hub, and %s",
                       request->status, advice);
    if (request->status == 401 || request->status == 403 || request->status == 404)
        return ls_fail(request->error,
                       "there is no such folder, and the hub does not give out such a model (HTTP "
                       "%ld for %s): check the name, and if it is private or gated, %s",
                       request->status, request->file, advice);
    return ls_fail(request->error, "the hub at %s answered HTTP %ld for %s; try again later",
                   request->remote->origin, request->status, request->file);
}

/* Reports that the response header that should give `what` is missing or invalid. Returns false. */
static bool fail_with_header(const http_request *request, const char *what) {
    return ls_fail(request->error, "%s sent no valid %s for %s; check that HF_ENDPOINT names a hub",
                   request->remote->origin, what, request->file);
}

bool ls_remote_resolve(ls_remote *remote, const char *revision, const char *likely_file,
                       char commit[LS_SHA1_DIGITS + 1], ls_error *error) {
    http_request request = {
        .remote = remote, .revision = revision, .file = likely_file, .error = error};
    if (!perform_with_retries(&request))
        return false;
    const char *found = request.headers[COMMIT];
    /* A 404 that names a commit means that only the file is missing. */
    if (request.status != 200 && !(request.status == 404 && *found))
        return fail_with_status(&request);
    if (!ls_is_commit(found) || (ls_is_commit(revision) && strcmp(found, revision) != 0))
        return fail_with_header(&request, "commit");
    memcpy(commit, found, LS_SHA1_DIGITS + 1);
    return true;
}

bool ls_remote_describe(ls_remote *remote, ls_remote_file *file, ls_error *error) {
    http_request request = {
        .remote = remote, .revision = file->commit, .file = file->name, .error = error};
    if (!perform_with_retries(&request))
        return false;
    file->exists = request.status == 200;
    if (!file->exists)
        return request.status == 404 || fail_with_status(&request);
    const char *etag = request.headers[*request.headers[LINKED_ETAG] ? LINKED_ETAG : ETAG];
    const char *size = request.headers[*request.headers[LINKED_SIZE] ? LINKED_SIZE : SIZE];
    char *end;
    long long bytes = strtoll(size, &end, 10);
    if (!ls_is_etag(etag))
        return fail_with_header(&request, "checksum (ETag)");
    if (end == size || *end || bytes < 0)
        return fail_with_header(&request, "size");
    memcpy(file->etag, etag, sizeof file->etag);
    file->bytes = (uint64_t)bytes;
    return true;
}

bool ls_remote_download(ls_remote *remote, const ls_remote_file *file, uint64_t offset,
                        ls_sink sink, ls_error *error) {
    http_request request = {.remote = remote,
                            .revision = file->commit,
                            .file = file->name,
                            .sink = sink,
                            .offset = offset,
                            .end = file->bytes,
                            .error = error};
    return offset == file->bytes || (perform_with_retries(&request) &&
                                     (is_success(request.status) || fail_with_status(&request)));
}

bool ls_remote_is_down(const ls_remote *remote) {
    return remote->down;
}

ls_remote *ls_remote_create(const ls_hub_settings *settings, const char *repository,
                            ls_error *error) {
    ls_remote *remote = ls_alloc(1, sizeof *remote);
    *remote = (ls_remote){.settings = settings,
                          .repository = repository,
                          .origin = origin_of(settings->endpoint),
                          .curl = curl_easy_init()};
    CURL *curl = remote->curl;
    if (!remote->origin || !curl) {
        ls_error_set(error, "%s",
                     curl ? "HF_ENDPOINT must be an https:// or http:// URL"
                          : "libcurl did not start");
        ls_remote_destroy(remote);
        return NULL;
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)settings->stall_seconds);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    return remote;
}

void ls_remote_destroy(ls_remote *remote) {
    if (!remote)
        return;
    curl_easy_cleanup(remote->curl);
    free(remote->origin);
    free(remote);
}
