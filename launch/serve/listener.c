/* Binds the server's socket, and checks who may use it. The server is `local_only` if it has
 * neither an API key nor --no-api-key: it then binds only a loopback address, and refuses requests
 * from web sites other than those of --cors-origin. `given` is the command line's options. */
#include "launch/serve/listener.h"

#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/span.h"
#include "launch/cli/input.h"
#include "launch/serve/headers.h"

static ls_span trimmed(ls_span text) {
    while (text.bytes > 0 && isblank((unsigned char)text.text[0]))
        text = ls_slice(text, 1, text.bytes);
    while (text.bytes > 0 && isblank((unsigned char)text.text[text.bytes - 1]))
        text.bytes--;
    return text;
}

/* Keeps a key's SHA-256 digest, and not the key itself. `source` names it in an error. */
static bool add_key(listener *self, ls_span key, const char *source, ls_error *error) {
    if (key.bytes == 0)
        return ls_fail(error, "%s is empty", source);
    for (size_t i = 0; i < key.bytes; i++)
        if (!isgraph((unsigned char)key.text[i]))
            return ls_fail(error, "%s: a key must be printable ASCII without spaces", source);
    self->key_digests =
        ls_resize((void *)self->key_digests, self->key_count + 1, sizeof *self->key_digests);
    SHA256((const unsigned char *)key.text, key.bytes, self->key_digests[self->key_count++]);
    return true;
}

/* Reads a file with one API key on each line, where # starts a comment line. */
static bool read_key_file(const char *path, listener *self, ls_error *error) {
    /* The error leaves out a path that does not exist, since it may be the key itself. */
    if (strcmp(path, "-") != 0 && access(path, R_OK) != 0)
        return ls_fail(error,
                       "cannot open the file of --api-key-file: %s; --api-key takes the key itself",
                       strerror(errno));
    input file;
    bool ok = read_input(path, &file, error);
    for (const input_line *line = file.lines; ok && line < file.lines + file.count; line++) {
        ls_span key = trimmed((ls_span){line->text, line->bytes});
        char *source = ls_format("%s, line %zu", path, line->number);
        ok = key.text[0] == '#' || add_key(self, key, source, error);
        free(source);
    }
    free_input(&file);
    return ok &&
           (self->key_count > 0 || ls_fail(error, "%s has no keys; put one on each line", path));
}

/* Adds a value of --api-key. A file's path is surely meant for --api-key-file, and would be a key
 * that is easy to guess. */
static bool add_given_key(listener *self, const char *key, ls_error *error) {
    struct stat status;
    if (stat(key, &status) == 0 && S_ISREG(status.st_mode))
        return ls_fail(error, "--api-key takes the key itself, but this one names a file; to read "
                              "keys from a file, use --api-key-file");
    return add_key(self, ls_span_of(key), "--api-key", error);
}

/* Reads the keys of --api-key-file and --api-key. As in vLLM, VLLM_API_KEY counts only if it is not
 * empty and the command line says nothing about keys. */
static bool read_keys(const options *given, listener *self, ls_error *error) {
    bool ok = !given->key_file || read_key_file(given->key_file, self, error);
    for (int i = 0; ok && i < given->api_keys.count; i++)
        ok = add_given_key(self, given->api_keys.values[i], error);
    const char *variable = getenv("VLLM_API_KEY");
    if (ok && self->key_count == 0 && !given->no_key && variable && *variable)
        return add_key(self, ls_span_of(variable), "VLLM_API_KEY", error);
    return ok;
}

/* Tells whether the address is ::1 or in 127.0.0.0/8. */
static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

/* Binds the socket, and sets the listener's URL from the port that it actually got. */
static bool bind_socket(const options *given, const struct addrinfo *address, listener *self,
                        ls_error *error) {
    if (self->local_only && !is_loopback(address->ai_addr))
        return ls_fail(error,
                       "--host %s would let other machines in; give --api-key-file, --api-key or "
                       "VLLM_API_KEY, or --no-api-key if they may all use the server",
                       given->host);
    const int on = 1;
    struct sockaddr_storage bound;
    socklen_t bytes = sizeof bound;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    self->socket_fd = fd;
    /* Connections inherit TCP_NODELAY, without which a token could wait 40 ms. */
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(fd, address->ai_addr, address->ai_addrlen) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &bytes) != 0)
        return ls_fail(error, "cannot listen on %s, port %d: %s", given->host, given->port,
                       strerror(errno));
    char host[64], port[8];
    getnameinfo((struct sockaddr *)&bound, bytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(self->url, sizeof self->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s",
             host, port);
    return true;
}

/* Tells whether a text is an origin as browsers send it: a scheme, a host and perhaps a port. */
static bool is_origin(const char *text) {
    int end = 0;
    sscanf(text, "%*[a-z0-9+.-]://%*[][a-z0-9_.:-]%n", &end);
    return end > 0 && text[end] == '\0';
}

/* Checks the values of --cors-origin. A server without keys does not let all web sites in. */
static bool check_cors_origins(const text_list *origins, bool local_only, ls_error *error) {
    for (int i = 0; i < origins->count; i++) {
        bool is_any = strcmp(origins->values[i], "*") == 0;
        if (is_any && local_only)
            return ls_fail(error, "--cors-origin '*' would let every web site use the server; name "
                                  "the sites, or give an API key or --no-api-key");
        if (!is_any && !is_origin(origins->values[i]))
            return ls_fail(error,
                           "--cors-origin takes '*' or an origin in lower case and without a path, "
                           "such as https://example.com:8443, not \"%s\"",
                           origins->values[i]);
    }
    return true;
}

bool open_listener(const options *given, listener *opened, ls_error *error) {
    *opened = (listener){.socket_fd = -1};
    if (!read_keys(given, opened, error))
        return false;
    opened->local_only = opened->key_count == 0 && !given->no_key;
    if (!check_cors_origins(&given->cors_origins, opened->local_only, error))
        return false;
    char port[8];
    snprintf(port, sizeof port, "%d", given->port);
    struct addrinfo *address = NULL;
    int status =
        getaddrinfo(given->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address);
    if (status != 0)
        return ls_fail(error, "--host %s: %s", given->host, gai_strerror(status));
    bool ok = bind_socket(given, address, opened, error);
    freeaddrinfo(address);
    return ok;
}

void free_listener(listener *self) {
    if (self->socket_fd >= 0)
        close(self->socket_fd);
    free((void *)self->key_digests);
}

/* Tells whether an Origin header names a web site other than localhost. A browser on this machine
 * lets any site post to the loopback address, but it names that site in the header, or sends "null"
 * for a sandboxed page. Other schemes, such as a desktop app's, do not count. */
static bool is_foreign_origin(const char *origin) {
    if (!origin || (strncasecmp(origin, "http", 4) != 0 && strcmp(origin, "null") != 0))
        return false;
    struct evhttp_uri *uri = evhttp_uri_parse(origin);
    const char *host = uri ? evhttp_uri_get_host(uri) : NULL;
    bool local = host && (strcmp(host, "localhost") == 0 || strcmp(host, "127.0.0.1") == 0 ||
                          strcmp(host, "[::1]") == 0);
    if (uri)
        evhttp_uri_free(uri);
    return !local;
}

int find_key(const listener *self, ls_span key) {
    key = trimmed(key);
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)key.text, key.bytes, digest);
    int found = -1;
    for (size_t i = 0; i < self->key_count; i++)
        found = CRYPTO_memcmp(digest, self->key_digests[i], sizeof digest) == 0 ? (int)i : found;
    return found;
}

/* Returns a request header's value, which is empty if there is none. */
static ls_span header_value(const struct evkeyvalq *headers, const char *name) {
    const char *value = evhttp_find_header(headers, name);
    return ls_span_of(value ? value : "");
}

int authorise(const listener *self, http_connection *connection) {
    struct evkeyvalq *headers = evhttp_request_get_input_headers(http_request(connection));
    if (self->local_only && !http_has_allowed_origin(connection) &&
        is_foreign_origin(evhttp_find_header(headers, "Origin"))) {
        http_send_error(connection, HTTP_FORBIDDEN,
                        "requests from web sites are refused unless the server has an API key, "
                        "--no-api-key, or --cors-origin for the site");
        return -1;
    }
    if (self->key_count == 0)
        return 0;
    int key = find_key(self, bearer_token(header_value(headers, "Authorization")));
    if (key < 0)
        key = find_key(self, header_value(headers, "X-Api-Key"));
    if (key < 0)
        http_send_error(connection, HTTP_UNAUTHORIZED, INVALID_KEY_MESSAGE);
    return key;
}
