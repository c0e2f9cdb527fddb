/* Resolves $ref within one document: JSON Pointers, $id and $anchor. Nothing is ever fetched. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/grammar/schema/compiler.h"

enum { MAX_NESTING = 128, MAX_URI_BYTES = 2048 };

typedef struct {
    char text[2 * sizeof(void *) + 3];
} address_text;

static address_text address_of(const json_t *schema) {
    address_text address;
    snprintf(address.text, sizeof address.text, "%p", (const void *)schema);
    return address;
}

/* Returns the length of a URI's "scheme://authority", or of its "scheme:" if that is all it has. */
static size_t origin_bytes(const char *uri) {
    size_t bytes = strcspn(uri, ":/?#");
    if (uri[bytes] != ':')
        return 0;
    bytes++;
    return strncmp(uri + bytes, "//", 2) ? bytes : bytes + 2 + strcspn(uri + bytes + 2, "/?#");
}

/* Returns the length of the path's first `bytes` up to and including the last slash. */
static size_t folder_bytes(const char *path, size_t bytes) {
    while (bytes && path[bytes - 1] != '/')
        bytes--;
    return bytes;
}

/* Resolves a URI reference against a base that has no fragment. Free the result. */
static char *resolve_uri(const char *base, const char *reference) {
    size_t kept = strlen(base), origin = origin_bytes(base);
    if (origin_bytes(reference)) {
        kept = 0;
    } else if (*reference == '/') {
        kept = origin;
    } else if (*reference && *reference != '#') {
        size_t folder = folder_bytes(base + origin, kept - origin);
        reference += strncmp(reference, "./", 2) ? 0 : 2;
        for (; folder > 1 && !strncmp(reference, "../", 3); reference += 3)
            folder = folder_bytes(base + origin, folder - 1);
        kept = origin + folder;
    }
    return ls_format("%.*s%s", (int)kept, base, reference);
}

static bool is_among(const char *key, const char *const *keys) {
    while (*keys && strcmp(key, *keys) != 0)
        keys++;
    return *keys;
}

static void add_target(ls_schema_compiler *compiler, const char *uri, const json_t *schema) {
    if (ls_schema_spend(compiler, 8 + strlen(uri) / 8) && !json_object_get(compiler->targets, uri))
        json_object_set_nocheck(compiler->targets, uri, (json_t *)schema);
}

/* Records the schema's identifiers, and returns a new reference to its base URI. */
static json_t *index_identifiers(ls_schema_compiler *compiler, const json_t *schema, json_t *base) {
    const char *keyword = json_object_get(schema, "$id") ? "$id" : "id";
    const char *id = json_string_value(json_object_get(schema, keyword));
    bool has_ref = json_object_get(schema, "$ref");
    if (id && !(has_ref && compiler->ref_hides_siblings && schema != compiler->root)) {
        char *uri = resolve_uri(json_string_value(base), id);
        if (strlen(uri) > MAX_URI_BYTES)
            ls_schema_fail(compiler, (ls_keyword){schema, keyword}, "is longer than %d bytes",
                           MAX_URI_BYTES);
        add_target(compiler, uri, schema);
        uri[strcspn(uri, "#")] = '\0';
        add_target(compiler, uri, schema);
        base = json_string_nocheck(uri);
        free(uri);
    } else {
        json_incref(base);
    }
    static const char *const anchor_keywords[] = {"$anchor", "$dynamicAnchor"};
    for (int i = 0; i < LS_COUNT(anchor_keywords); i++) {
        const char *anchor = json_string_value(json_object_get(schema, anchor_keywords[i]));
        if (anchor) {
            char *uri = ls_format("%s#%s", json_string_value(base), anchor);
            add_target(compiler, uri, schema);
            free(uri);
        }
    }
    if (json_object_get(schema, "unevaluatedProperties"))
        compiler->tracks_evaluated = true;
    if (has_ref && json_string_length(base))
        json_object_set_nocheck(compiler->base_uris, address_of(schema).text, base);
    return base;
}

/* `is_map` says that the keys of `value` are names and not keywords. */
static void index_value(ls_schema_compiler *compiler, const json_t *value, bool is_map,
                        json_t *base, int nesting) {
    static const char *const data[] = {"const", "default", "enum", "examples", NULL};
    static const char *const maps[] = {
        "$defs",      "definitions", "dependencies", "dependentSchemas", "patternProperties",
        "properties", NULL};
    if (nesting > MAX_NESTING)
        ls_schema_fail(compiler, (ls_keyword){0}, "is nested more than %d deep", MAX_NESTING);
    if (!ls_schema_spend(compiler, 1))
        return;
    size_t index;
    const char *key;
    json_t *child;
    json_array_foreach (value, index, child)
        index_value(compiler, child, false, base, nesting + 1);
    if (!json_is_object(value))
        return;
    base = is_map ? json_incref(base) : index_identifiers(compiler, value, base);
    json_object_foreach ((json_t *)value, key, child)
        if (is_map || !is_among(key, data))
            index_value(compiler, child, !is_map && is_among(key, maps), base, nesting + !is_map);
    json_decref(base);
}

void ls_index_document(ls_schema_compiler *compiler) {
    const char *draft = ls_string_span(json_object_get(compiler->root, "$schema")).text;
    compiler->ref_hides_siblings = strstr(draft, "json-schema.org/draft-0");
    compiler->targets = json_object();
    compiler->base_uris = json_object();
    add_target(compiler, "", compiler->root);
    json_t *base = json_string("");
    index_value(compiler, compiler->root, false, base, 0);
    json_decref(base);
}

static void decode_percent_escapes(char *text) {
    char *out = text;
    for (; *text; text++) {
        if (*text == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2])) {
            *out++ = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        } else {
            *out++ = *text;
        }
    }
    *out = '\0';
}

static const json_t *follow_pointer(const json_t *value, const char *pointer) {
    char *step = ls_alloc(strlen(pointer) + 1, 1);
    while (value && *pointer == '/') {
        size_t bytes = 0;
        for (pointer++; *pointer && *pointer != '/'; pointer++) {
            bool escaped = *pointer == '~' && (pointer[1] == '0' || pointer[1] == '1');
            step[bytes++] = !escaped ? *pointer : *++pointer == '0' ? '~' : '/';
        }
        step[bytes] = '\0';
        bool is_index = json_is_array(value) && bytes && strspn(step, "0123456789") == bytes;
        value = is_index ? json_array_get(value, strtoul(step, NULL, 10))
                         : json_object_get(value, step);
    }
    free(step);
    return value;
}

static const json_t *find_target(ls_schema_compiler *compiler, const char *base,
                                 const char *reference) {
    char *uri = resolve_uri(base, reference), *fragment = uri + strcspn(uri, "#");
    ls_schema_spend(compiler, strlen(uri) / 8);
    const json_t *target = json_object_get(compiler->targets, uri);
    if (*fragment && (fragment[1] == '/' || !fragment[1])) {
        *fragment++ = '\0';
        decode_percent_escapes(fragment);
        target = follow_pointer(json_object_get(compiler->targets, uri), fragment);
    }
    free(uri);
    return target;
}

const json_t *ls_resolve_ref(ls_schema_compiler *compiler, const json_t *schema) {
    const char *reference = json_string_value(ls_read_keyword(compiler, schema, "$ref"));
    if (!reference) {
        ls_schema_reject(compiler, "a string");
        return NULL;
    }
    const json_t *base = json_object_get(compiler->base_uris, address_of(schema).text);
    const json_t *target = find_target(compiler, ls_string_span(base).text, reference);
    /* Some generators give every subschema an id, and still mean their pointers from the root. */
    if (!target)
        target = find_target(compiler, "", reference);
    if (!target)
        ls_schema_fail(compiler, compiler->keyword, "refers to %s, which is not in the schema",
                       reference);
    return target;
}
