#include "base/fields.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/host.h"
#include "base/numbers.h"

void ls_fields_reject(ls_fields *fields, const char *key, const json_t *value,
                      const char *expected) {
    char *shown = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    ls_fields_fail(fields, "%s must be %s, not %.60s", key, expected, shown ? shown : "missing");
    free(shown);
}

json_t *ls_field(const ls_fields *fields, const char *key) {
    json_t *value = json_object_get(fields->object, key);
    return json_is_null(value) ? NULL : value;
}

bool ls_field_flag(ls_fields *fields, const char *key, bool fallback) {
    json_t *value = ls_field(fields, key);
    if (value && !json_is_boolean(value))
        ls_fields_reject(fields, key, value, "true or false");
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

const char *ls_field_text(ls_fields *fields, const char *key, const char *fallback) {
    json_t *value = ls_field(fields, key);
    if (value && !json_is_string(value))
        ls_fields_reject(fields, key, value, "a string");
    return json_is_string(value) ? json_string_value(value) : fallback;
}

static bool is_number_in_range(const json_t *value, bool integer_only, double lowest,
                               double highest) {
    double number = json_number_value(value);
    return json_is_number(value) && number >= lowest && number <= highest &&
           (!integer_only || number == floor(number));
}

/* Returns the field's number. If the field is absent or invalid it returns `fallback`, and if it is
 * invalid it also records an error in `fields`. */
static double read_number_in_range(ls_fields *fields, const char *key, bool integer_only,
                                   double fallback, double lowest, double highest) {
    json_t *value = ls_field(fields, key);
    if (is_number_in_range(value, integer_only, lowest, highest))
        return json_number_value(value);
    if (value) {
        char *expected = ls_format("a %snumber from %.10g to %.10g", integer_only ? "whole " : "",
                                   lowest, highest);
        ls_fields_reject(fields, key, value, expected);
        free(expected);
    }
    return fallback;
}

double ls_field_number(ls_fields *fields, const char *key, double fallback, double lowest,
                       double highest) {
    return read_number_in_range(fields, key, /* integer_only */ false, fallback, lowest, highest);
}

int ls_field_int(ls_fields *fields, const char *key, int fallback, int lowest, int highest) {
    return (int)read_number_in_range(fields, key, /* integer_only */ true, fallback, lowest,
                                     highest);
}

json_t *ls_field_required(ls_fields *fields, const char *key) {
    json_t *value = ls_field(fields, key);
    if (!value)
        ls_fields_fail(fields, "%s is missing", key);
    return value;
}

bool ls_field_required_flag(ls_fields *fields, const char *key) {
    ls_field_required(fields, key);
    return ls_field_flag(fields, key, false);
}

ls_span ls_field_required_span(ls_fields *fields, const char *key) {
    json_t *value = ls_field_required(fields, key);
    if (value && !json_is_string(value))
        ls_fields_reject(fields, key, value, "a string");
    return ls_string_span(value);
}

int ls_field_size(ls_fields *fields, const char *key, int highest) {
    ls_field_required(fields, key);
    return ls_field_int(fields, key, /* fallback */ 1, /* lowest */ 1, highest);
}

int32_t *ls_field_tokens(ls_fields *fields, const char *key, int *count) {
    return ls_read_tokens(fields, key, ls_field(fields, key), count);
}

int32_t *ls_read_tokens(ls_fields *fields, const char *key, const json_t *value, int *count) {
    *count = json_is_array(value) ? (int)json_array_size(value) : value != NULL;
    int32_t *tokens = ls_alloc(*count, sizeof *tokens);
    for (int i = 0; i < *count && !fields->failed; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (is_number_in_range(item, /* integer_only */ true, 0, INT_MAX))
            tokens[i] = (int32_t)json_number_value(item);
        else
            ls_fields_reject(fields, key, item, "token ids");
    }
    return tokens;
}

/* The callback through which Jansson reads a file. */
static size_t read_block(void *block, size_t bytes, void *file) {
    return fread(block, 1, bytes, file);
}

/* Reads in blocks, because json_load_file takes a lock for every byte in a threaded process. */
json_t *ls_load_json(const char *path, size_t flags, ls_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        ls_error_set(error, "%s: %s", path, strerror(errno));
        return NULL;
    }
    json_error_t problem;
    json_t *root = json_load_callback(read_block, file, flags, &problem);
    if (!root && ferror(file)) {
        ls_error_set(error, "%s: %s", path, strerror(errno));
    } else if (!root) {
        ls_error_set(error, "%s: bad JSON in line %d: %s", path, problem.line, problem.text);
    } else if (!json_is_object(root)) {
        ls_error_set(error, "%s: expected an object at the top level of the JSON file", path);
        json_decref(root);
        root = NULL;
    }
    fclose(file);
    return root;
}

json_t *ls_load_object(const char *folder, const char *name, ls_error *error) {
    char *path = ls_format("%s/%s", folder, name);
    json_t *object = ls_load_json(path, 0, error);
    free(path);
    return object;
}

uint64_t ls_digest_json(uint64_t digest, const json_t *value) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_SORT_KEYS | JSON_COMPACT);
    digest = ls_digest(digest, text, text ? strlen(text) : 0);
    free(text);
    return digest;
}

bool ls_file_exists(const char *folder, const char *name) {
    char *path = ls_format("%s/%s", folder, name);
    bool exists = lstat(path, &(struct stat){0}) == 0;
    free(path);
    return exists;
}
