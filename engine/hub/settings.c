#include "engine/hub/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/host.h"
#include "base/numbers.h"

enum { STALL_SECONDS = 60 };

/* An empty variable counts as unset. */
static const char *get_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Returns the name of the first variable that is set, or of the last one if none is. */
static const char *first_set(const char *preferred, const char *other) {
    return get_variable(preferred) ? preferred : other;
}

/* Returns the path in a variable, with "~/" expanded and `suffix` appended. The caller frees it.
 * Returns NULL if the variable is unset. */
static char *path_from_variable(const char *name, const char *suffix) {
    const char *value = get_variable(name), *home = get_variable("HOME");
    if (!value)
        return NULL;
    bool in_home = home && strncmp(value, "~/", 2) == 0;
    return ls_format("%s%s%s", in_home ? home : "", value + in_home, suffix);
}

/* Returns Hugging Face's home folder, or NULL if no variable leads to one. The caller frees it. */
static char *hub_home(void) {
    char *home = path_from_variable("HF_HOME", "");
    if (!home)
        home = path_from_variable("XDG_CACHE_HOME", "/huggingface");
    return home ? home : path_from_variable("HOME", "/.cache/huggingface");
}

/* Returns the access token from the environment, or else from the token file, or NULL. The
 * caller frees it. Only the first word counts, so that a token cannot inject a line break into a
 * request. */
static char *read_token(const char *home) {
    char word[4096];
    const char *given = get_variable(first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"));
    bool found = given && sscanf(given, "%4095s", word) == 1;
    char *path = path_from_variable("HF_TOKEN_PATH", "");
    if (!path && home)
        path = ls_format("%s/token", home);
    FILE *file = !found && path ? fopen(path, "re") : NULL;
    if (file) {
        found = fscanf(file, "%4095s", word) == 1;
        fclose(file);
    }
    free(path);
    return found ? ls_format("%s", word) : NULL;
}

static bool is_on(const char *value) {
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

/* huggingface_hub reads the SSL_ variables from version 1.0 on, and the bundles before that. */
static void read_certificates(ls_hub_settings *settings) {
    static const char *const names[] = {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
                                        "SSL_CERT_DIR"};
    for (int i = 0; i < LS_COUNT(names) && !settings->certificates; i++) {
        settings->certificates = path_from_variable(names[i], "");
        if (settings->certificates)
            settings->certificates_variable = names[i];
    }
}

ls_hub_settings ls_hub_settings_read(void) {
    char *home = hub_home();
    const char *endpoint = get_variable("HF_ENDPOINT");
    const char *offline = first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
    ls_hub_settings settings = {
        .cache = path_from_variable(first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), ""),
        .endpoint = ls_format("%s", endpoint ? endpoint : "https://huggingface.co"),
        .token = read_token(home),
        .offline_variable = is_on(get_variable(offline)) ? offline : NULL,
        .stall_seconds = STALL_SECONDS,
    };
    read_certificates(&settings);
    if (!settings.cache && home)
        settings.cache = ls_format("%s/hub", home);
    for (size_t end = strlen(settings.endpoint); end && settings.endpoint[end - 1] == '/'; end--)
        settings.endpoint[end - 1] = '\0';
    free(home);
    return settings;
}

void ls_hub_settings_free(ls_hub_settings *settings) {
    free(settings->cache);
    free(settings->endpoint);
    free(settings->token);
    free(settings->certificates);
}
