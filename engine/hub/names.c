#include "engine/hub/names.h"

#include <stdio.h>
#include <string.h>

static const char name_characters[] =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-";

/* Counts the slash-separated names in the text. Returns 0 if one is empty, starts with a dot or has
 * a character that is not allowed. */
static int count_names(const char *text) {
    for (int count = 1;; count++) {
        size_t bytes = strspn(text, name_characters);
        if (bytes == 0 || text[0] == '.' || (text[bytes] && text[bytes] != '/'))
            return 0;
        if (!text[bytes])
            return count;
        text += bytes + 1;
    }
}

bool ls_parse_hub_name(const char *text, ls_hub_name *name) {
    size_t bytes = strcspn(text, "@");
    const char *revision = text[bytes] ? text + bytes + 1 : "main";
    if (bytes >= sizeof name->repository || strlen(revision) >= sizeof name->revision)
        return false;
    snprintf(name->repository, sizeof name->repository, "%.*s", (int)bytes, text);
    snprintf(name->revision, sizeof name->revision, "%s", revision);
    int names = count_names(name->repository);
    /* The cache writes the slash as "--", so a name with "--" would be ambiguous. */
    return (names == 1 || names == 2) && !strstr(name->repository, "--") &&
           count_names(name->revision) > 0;
}

bool ls_is_file_name(const char *text) {
    return count_names(text) == 1;
}

static bool is_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool ls_is_commit(const char *text) {
    return is_hex(text, LS_SHA1_DIGITS);
}

bool ls_is_etag(const char *text) {
    return is_hex(text, LS_SHA1_DIGITS) || is_hex(text, LS_SHA256_DIGITS);
}
