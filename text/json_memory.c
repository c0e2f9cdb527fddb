#include "text/json_memory.h"

/* The heap that Jansson takes for a value, without the text of a string. */
enum {
    ITEM_BYTES = 48,   /* a number, and any value's place in its list or object */
    STRING_BYTES = 80, /* also a key, with its entry in the object's hash table */
    LIST_BYTES = 128,
    OBJECT_BYTES = 224,
};

size_t ls_estimate_json_memory(ls_span text) {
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
