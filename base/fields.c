#include "base/fields.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/host.h"
#include "base/numbers.h"

enum { READ_BLOCK_BYTES = 1 << 16, MAX_JSON_FILE_BYTES = 512 << 20 };

/* transformers writes a number that JSON lacks as an object, such as {"__float__": "NaN"}. */
#define NON_FINITE_KEY "__float__"

void ls_fields_reject(ls_fields *fields, const char *key, const json_t *value,
                      const char *expected) {
    const char *non_finite = json_string_value(json_object_get(value, NON_FINITE_KEY));
    size_t flags = JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9);
    char *shown = non_finite ? ls_format("%s", non_finite) : json_dumps(value, flags);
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

ls_span ls_skip_byte_order_mark(ls_span text) {
    ls_span mark = ls_span_of("\xef\xbb\xbf");
    return ls_begins_with(text, mark) ? ls_slice(text, mark.bytes, text.bytes) : text;
}

bool ls_read_text_file(const char *path, size_t max_bytes, ls_buffer *text, ls_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return ls_fail(error, "%s: %s", path, strerror(errno));
    while (text->bytes < max_bytes && !feof(file) && !ferror(file)) {
        size_t bytes = LS_MIN(READ_BLOCK_BYTES, max_bytes - text->bytes);
        char *block = ls_buffer_reserve(text, bytes);
        text->bytes += fread(block, 1, bytes, file);
    }
    bool ok = !ferror(file) || ls_fail(error, "%s: %s", path, strerror(errno));
    fclose(file);
    ls_span contents = ls_contents(text);
    if (ls_begins_with(contents, ls_span_of("\xff\xfe")) ||
        ls_begins_with(contents, ls_span_of("\xfe\xff")))
        return ls_fail(error, "%s has a UTF-16 byte-order mark; save it as UTF-8", path);
    if (ls_begins_with(contents, ls_span_of("version https://git-lfs")))
        return ls_fail(error, "%s is only a Git LFS pointer; run `git lfs pull`", path);
    return ok;
}

/* Returns the name of the non-finite number with which `text` begins, or NULL. */
static const char *leading_non_finite(ls_span text) {
    static const char *const names[] = {"Infinity", "-Infinity", "NaN"};
    for (int i = 0; i < LS_COUNT(names); i++)
        if (ls_begins_with(text, ls_span_of(names[i])))
            return names[i];
    return NULL;
}

/* Python's json module writes Infinity, -Infinity and NaN, which are not JSON. Returns a copy of
 * the text in which each of them, outside strings, is an object with NON_FINITE_KEY. */
static ls_buffer wrap_non_finite_numbers(ls_span text) {
    ls_buffer json = {0};
    bool in_string = false, escaped = false;
    for (size_t i = 0; i < text.bytes;) {
        const char *name = in_string ? NULL : leading_non_finite(ls_slice(text, i, text.bytes));
        if (name) {
            ls_append(&json, ls_span_of("{\"" NON_FINITE_KEY "\": \""));
            ls_append(&json, ls_span_of(name));
            ls_append(&json, ls_span_of("\"}"));
            i += strlen(name);
            continue;
        }
        if (text.text[i] == '"' && !escaped)
            in_string = !in_string;
        escaped = text.text[i] == '\\' && !escaped;
        ls_append(&json, ls_slice(text, i, i + 1));
        i++;
    }
    return json;
}

/* Parses the text of the file `path`. Few files have non-finite numbers, so they are looked for
 * only if the text is not JSON as it stands. */
static json_t *parse_object(const char *path, ls_span text, size_t flags, ls_error *error) {
    json_error_t problem;
    json_t *root = json_loadb(text.text, text.bytes, flags, &problem);
    if (!root) {
        ls_buffer json = wrap_non_finite_numbers(text);
        root = json_loadb(ls_contents(&json).text, json.bytes, flags, &problem);
        free(json.text);
    }
    if (json_is_object(root))
        return root;
    if (root)
        ls_error_set(error, "%s: expected an object at the top level of the JSON file", path);
    else
        ls_error_set(error, "%s: bad JSON in line %d: %s", path, problem.line, problem.text);
    json_decref(root);
    return NULL;
}

json_t *ls_load_json(const char *path, size_t flags, ls_error *error) {
    ls_buffer text = {0};
    bool ok = ls_read_text_file(path, MAX_JSON_FILE_BYTES + 1, &text, error) &&
              (text.bytes <= MAX_JSON_FILE_BYTES ||
               ls_fail(error, "%s is longer than %s", path, ls_size(MAX_JSON_FILE_BYTES).text));
    ls_span json = ls_skip_byte_order_mark(ls_contents(&text));
    json_t *root = ok ? parse_object(path, json, flags, error) : NULL;
    free(text.text);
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
