#include "launch/api/common/objects.h"

#include <stdlib.h>

/* Reads one nested object, whose place in `fields` is called `name`. */
static void read_nested(ls_fields *fields, const char *name, json_t *value, object_reader *read,
                        void *context) {
    if (!json_is_object(value))
        ls_fields_reject(fields, name, value, "an object");
    if (fields->failed)
        return;
    ls_fields object = {.object = value, .error = fields->error};
    read(&object, context);
    if (object.failed)
        ls_fields_fail(fields, "%s.%s", name, fields->error->message);
}

void read_object(ls_fields *fields, const char *key, object_reader *read, void *context) {
    if (ls_field(fields, key))
        read_nested(fields, key, ls_field(fields, key), read, context);
}

void read_objects(ls_fields *fields, const char *key, object_reader *read, void *context) {
    const json_t *list = ls_field(fields, key);
    if (list && !json_is_array(list))
        ls_fields_reject(fields, key, list, "a list");
    for (size_t i = 0; i < json_array_size(list) && !fields->failed; i++) {
        char name[64];
        snprintf(name, sizeof name, "%s[%zu]", key, i);
        read_nested(fields, name, json_array_get(list, i), read, context);
    }
}

int read_word(ls_fields *fields, const char *key, const char *const words[], int fallback) {
    const json_t *value = ls_field(fields, key);
    if (!value && fallback != WORD_REQUIRED)
        return fallback;
    for (int i = 0; words[i]; i++)
        if (equals_string(value, words[i]))
            return i;
    ls_error expected;
    ls_error_set(&expected, "\"%s\"", words[0]);
    for (int i = 1; words[i]; i++)
        ls_error_set(&expected, "%s%s\"%s\"", expected.message, words[i + 1] ? ", " : " or ",
                     words[i]);
    ls_fields_reject(fields, key, value, expected.message);
    return fallback;
}

json_t *read_plain_string(ls_fields *fields, const char *key) {
    json_t *value = ls_field_required(fields, key);
    if (!is_plain_string(value))
        ls_fields_reject(fields, key, value, "a string without NUL");
    return fields->failed ? NULL : value;
}

/* Like json_equal, but 1 and 1.0 are equal too. */
static bool is_same_value(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b))
        return json_number_value(a) == json_number_value(b);
    return json_equal(a, b);
}

void require_default(ls_fields *fields, const char *key, const char *default_json) {
    const json_t *value = ls_field(fields, key);
    if (!value)
        return;
    json_t *default_value = json_loads(default_json, JSON_DECODE_ANY, NULL);
    if (!is_same_value(value, default_value))
        ls_fields_reject(fields, key, value, default_json);
    json_decref(default_value);
}

void refuse_other_fields(ls_fields *fields, const char *known) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (fields->object, name, value)
        if (!fields->failed && !json_is_null(value) && !is_listed(known, name))
            ls_fields_fail(fields, "%.100s is not supported", name);
}

bool is_listed(const char *names, const char *name) {
    char word[64];
    return snprintf(word, sizeof word, " %s ", name) < (int)sizeof word && !strchr(name, ' ') &&
           strstr(names, word);
}

bool equals_string(const json_t *value, const char *word) {
    return json_is_string(value) && ls_spans_equal(ls_string_span(value), ls_span_of(word));
}

bool is_plain_string(const json_t *value) {
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

char *to_json_text(const json_t *value) {
    return value ? json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
}
