#include "launch/api/common/body.h"

/* The heap that Jansson takes for a value, without the text of a string. */
enum {
    ITEM_BYTES = 48,   /* a number, and any value's place in its list or object */
    STRING_BYTES = 80, /* also a key, with its entry in the object's hash table */
    LIST_BYTES = 128,
    OBJECT_BYTES = 224,
};

/* Estimates the heap that the values of a JSON text would take once parsed. */
static size_t parsed_bytes(ls_span text) {
    size_t bytes = 0;
    bool in_string = false;
    for (size_t i = 0; i < text.bytes; i++) {
        char character = text.text[i];
        if (in_string) {
            in_string = character != '"';
            i += character == '\\'; /* skip the escaped character */
        } else if (character == '"') {
            in_string = true;
            bytes += STRING_BYTES;
        } else if (character == ',') {
            bytes += ITEM_BYTES;
        } else if (character == '[') {
            bytes += LIST_BYTES;
        } else if (character == '{') {
            bytes += OBJECT_BYTES;
        }
    }
    return bytes;
}

json_t *parse_body(ls_span text, ls_error *error) {
    size_t needed = parsed_bytes(text);
    size_t allowed = PARSED_BODY_MULTIPLE * text.bytes + PARSED_BODY_EXTRA_BYTES;
    if (needed > allowed) {
        ls_error_set(error,
                     "the JSON has too many values for its size: parsing would take %s of memory, "
                     "and the limit is %s; send less in one request",
                     ls_size(needed).text, ls_size(allowed).text);
        return NULL;
    }
    json_error_t problem;
    json_t *body =
        json_loadb(text.text, text.bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (json_is_object(body))
        return body;
    if (!body && json_error_code(&problem) == json_error_numeric_overflow)
        ls_error_set(error, "%s; whole numbers must be below 2^63", problem.text);
    else
        ls_error_set(error, "not a JSON object: %s", body ? "it is a list" : problem.text);
    json_decref(body);
    return NULL;
}
