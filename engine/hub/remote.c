/* Requests to the Hugging Face hub, with libcurl. An http_request is a GET if it has a sink, the
 * callback that receives the body, and otherwise a HEAD. Its `offset` and `end` bound the bytes
 * that have yet to arrive, `result` is libcurl's code and `status` is HTTP's. The hub redirects
 * requests for large files to a CDN, and gives the file's checksum and size in the redirect's
 * LINKED_ headers. An origin is a URL's scheme, host and port. */
#include "engine/hub/remote.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "base/numbers.h"
#include "base/span.h"
#include "engine/hub/notice.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_RETRIES = 4, /* in a row without progress */
    FIRST_PAUSE_MICROSECONDS = 250000,
    MAX_WAIT_SECONDS = 15 * 60, /* in a row; the hub's rate limits reset every 5 minutes */
    CONNECT_SECONDS = 10,
    QUICK_SECONDS = 3,
    MAX_LISTING_BYTES = 64 << 20,
    BUFFER_BYTES = 512 << 10,
};

struct ls_remote {
    const ls_hub_settings *settings;
    const char *repository;
    char *origin; /* of the endpoint; only this origin is sent the token */
    CURL *curl;
    ls_progress progress;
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
    bool is_listing; /* it asks for the list of files, and `end` is only a limit on its size */
    bool quick;      /* it has QUICK_SECONDS, and no retries */
    ls_sink sink;
    uint64_t offset, end; /* the byte range that has yet to arrive */
    bool in_body, sink_failed;
    CURLcode result;
    long status;
    int64_t wait_seconds; /* how long the answer says to wait before trying again, or 0 */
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

/* Reads the value of a RateLimit header, which lists quotas with the requests that remain in each
 * and the seconds until it resets: `"api";r=12;t=200, "resolvers";r=0;t=55`. Returns the seconds
 * until all the exhausted ones have reset. It modifies `value`. */
static int64_t seconds_until_reset(char *value) {
    int64_t longest = 0;
    for (const char *quota; (quota = strsep(&value, ","));) {
        int64_t remaining = -1, seconds = 0;
        for (const char *next = quota; (next = strchr(next, ';'));) {
            next += strspn(next, "; \t");
            if (strncmp(next, "r=", 2) == 0)
                remaining = strtoll(next + 2, NULL, 10);
            else if (strncmp(next, "t=", 2) == 0)
                seconds = strtoll(next + 2, NULL, 10);
        }
        if (remaining == 0)
            longest = LS_MAX(longest, seconds);
    }
    return longest;
}

/* libcurl's header callback. Stores the headers of interest, without an etag's quotes and its "W/"
 * prefix. */
static size_t on_header(char *line, size_t size, size_t count, void *context) {
    http_request *request = context;
    static const char rate_limit[] = "RateLimit:";
    char text[512];
    snprintf(text, sizeof text, "%.*s", (int)(size * count), line);
    if (strncasecmp(text, rate_limit, strlen(rate_limit)) == 0) {
        int64_t seconds = seconds_until_reset(text + strlen(rate_limit));
        request->wait_seconds = LS_MAX(request->wait_seconds, seconds);
    }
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
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, request->quick ? (long)QUICK_SECONDS : 0L);
    request->in_body = false;
    request->wait_seconds = 0;
    request->headers[ETAG][0] = request->headers[SIZE][0] = '\0';
    request->result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(headers);

    char *target = NULL;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &request->status);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    curl_off_t retry_after = 0; /* libcurl reads both forms of the header: seconds, and a date */
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
    bool is_busy = request->status == 429 || request->status == 503;
    request->wait_seconds = is_busy ? LS_MAX(request->wait_seconds, retry_after) : 0;
    remote->has_ever_answered |= request->status != 0;
    return request->result == CURLE_OK ? target : NULL;
}

/* Returns the URL at the hub where a request starts. The caller frees it. */
static char *first_url(const http_request *request) {
    const ls_remote *remote = request->remote;
    const char *endpoint = remote->settings->endpoint;
    char *revision = curl_easy_escape(remote->curl, request->revision, 0);
    char *url = request->is_listing ? ls_format("%s/api/models/%s/revision/%s", endpoint,
                                                remote->repository, revision)
                                    : ls_format("%s/%s/resolve/%s/%s", endpoint, remote->repository,
                                                revision, request->file);
    curl_free(revision);
    return url;
}

/* Makes one attempt at a request. It follows redirects itself, to decide which hosts get the token,
 * and to skip the HEAD request to the CDN when the redirect already describes the file. */
static void attempt_request(http_request *request) {
    char *url = first_url(request);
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
    if (request->result == CURLE_OK && is_success(request->status) && !request->is_listing &&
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
    return !request->quick && is_outage(request) && (request->remote->has_ever_answered || dropped);
}

/* Tells the user, and sleeps for as long as the hub's answer says. */
static void wait_as_told(const http_request *request) {
    ls_report_notice(request->remote->progress,
                     "the hub at %s is busy or rate-limited (HTTP %ld); waiting %" PRId64
                     " s as it asks, and then trying %s again",
                     request->remote->origin, request->status, request->wait_seconds,
                     request->file);
    for (unsigned left = (unsigned)request->wait_seconds; left > 0;)
        left = sleep(left); /* a signal ends the sleep early */
}

/* Reports why a request got no complete response, with advice. Returns false. */
static bool fail_with_result(const http_request *request) {
    const ls_hub_settings *settings = request->remote->settings;
    ls_error *error = request->error;
    ls_error_set(error, "cannot get %s from the hub at %s: %s", request->file,
                 request->remote->origin, curl_easy_strerror(request->result));
    if (request->result != CURLE_PEER_FAILED_VERIFICATION &&
        request->result != CURLE_SSL_CACERT_BADFILE)
        return ls_fail(error,
                       "%s; check the network, or run `lockstep fetch` on a machine that has one "
                       "and shares this cache",
                       error->message);
    if (settings->certificates)
        return ls_fail(error, "%s; check the CA certificates in %s, which %s names", error->message,
                       settings->certificates, settings->certificates_variable);
    return ls_fail(error, "%s; if your site has its own CA, set SSL_CERT_FILE to its certificate",
                   error->message);
}

/* Runs a request with retries. Before each it waits as long as the hub says, or else backs off
 * exponentially. The limits on both start again whenever new bytes arrive. Returns whether a
 * response came and the sink took it. The caller checks its status. */
static bool perform_with_retries(http_request *request) {
    uint64_t furthest = request->offset;
    int retries = 0;
    int64_t waited_seconds = 0;
    for (;;) {
        attempt_request(request);
        if (request->offset > furthest) {
            furthest = request->offset;
            retries = 0;
            waited_seconds = 0;
        }
        if (request->end && request->offset == request->end &&
            !request->sink_failed) { /* all bytes came, so a later error is harmless */
            request->result = CURLE_OK;
            break;
        }
        if (!is_worth_retrying(request) ||
            request->wait_seconds > MAX_WAIT_SECONDS - waited_seconds)
            break;
        if (request->wait_seconds > 0) {
            wait_as_told(request);
            waited_seconds += request->wait_seconds;
        } else if (retries < MAX_RETRIES) {
            usleep(FIRST_PAUSE_MICROSECONDS << retries++);
        } else {
            break;
        }
    }
    request->remote->down = is_outage(request);
    if (request->result == CURLE_OK || request->sink_failed)
        return !request->sink_failed;
    return fail_with_result(request);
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
    if (request->wait_seconds > 0)
        return ls_fail(
            request->error,
            "the hub at %s is busy or rate-limited (HTTP %ld for %s); try again in %" PRId64 " s%s",
            request->remote->origin, request->status, request->file, request->wait_seconds,
            request->remote->settings->token ? "" : ", or set HF_TOKEN for a higher limit");
    return ls_fail(request->error, "the hub at %s answered HTTP %ld for %s; try again later",
                   request->remote->origin, request->status, request->file);
}

/* Reports that the response header that should give `what` is missing or invalid. Returns false. */
static bool fail_with_header(const http_request *request, const char *what) {
    return ls_fail(request->error, "%s sent no valid %s for %s; check that HF_ENDPOINT names a hub",
                   request->remote->origin, what, request->file);
}

bool ls_remote_resolve(ls_remote *remote, const char *revision, const char *likely_file, bool quick,
                       char commit[LS_SHA1_DIGITS + 1], ls_error *error) {
    http_request request = {.remote = remote,
                            .revision = revision,
                            .file = likely_file,
                            .quick = quick,
                            .error = error};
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

/* A sink that collects a body in the ls_buffer at `context`. */
static bool write_to_buffer(void *context, uint64_t offset, const char *data, size_t bytes,
                            ls_error *error) {
    (void)error;
    ls_buffer *buffer = context;
    buffer->bytes = offset;
    ls_append(buffer, (ls_span){data, bytes});
    return true;
}

json_t *ls_remote_list_files(ls_remote *remote, const char *commit) {
    ls_buffer body = {0};
    ls_error ignored;
    http_request request = {.remote = remote,
                            .revision = commit,
                            .file = "the list of files",
                            .is_listing = true,
                            .sink = {write_to_buffer, &body},
                            .end = MAX_LISTING_BYTES,
                            .error = &ignored};
    bool ok = perform_with_retries(&request) && is_success(request.status);
    remote->down = false; /* this call never fails */
    json_t *model = ok ? json_loadb(body.text, body.bytes, 0, NULL) : NULL;
    json_t *paths = json_array(), *file = NULL;
    size_t i = 0;
    json_array_foreach (json_object_get(model, "siblings"), i, file) {
        json_t *path = json_object_get(file, "rfilename");
        if (json_is_string(path))
            json_array_append(paths, path);
    }
    json_decref(model);
    free(body.text);
    return paths;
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

/* Makes libcurl trust the CA certificates in a file or folder, for the hub and for a proxy. */
static void trust_certificates(CURL *curl, const char *path) {
    struct stat status;
    bool is_folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    curl_easy_setopt(curl, is_folder ? CURLOPT_CAPATH : CURLOPT_CAINFO, path);
    curl_easy_setopt(curl, is_folder ? CURLOPT_PROXY_CAPATH : CURLOPT_PROXY_CAINFO, path);
}

ls_remote *ls_remote_create(const ls_hub_settings *settings, const char *repository,
                            ls_progress progress, ls_error *error) {
    ls_remote *remote = ls_alloc(1, sizeof *remote);
    *remote = (ls_remote){.settings = settings,
                          .repository = repository,
                          .origin = origin_of(settings->endpoint),
                          .curl = curl_easy_init(),
                          .progress = progress};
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
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* a timeout does not wait for a DNS lookup */
#endif
    if (settings->certificates)
        trust_certificates(curl, settings->certificates);
    return remote;
}

void ls_remote_destroy(ls_remote *remote) {
    if (!remote)
        return;
    curl_easy_cleanup(remote->curl);
    free(remote->origin);
    free(remote);
}
