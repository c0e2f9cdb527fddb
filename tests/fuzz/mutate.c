/* Changed bytes seldom leave JSON valid, so most mutations of a part that is JSON work on its tree.
 */
#include <jansson.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most_bytes, unsigned seed);

static unsigned state;

static size_t below(size_t limit) {
    return (size_t)rand_r(&state) % limit;
}

static size_t child_count(const json_t *value) {
    return json_array_size(value) + json_object_size(value);
}

/* A value with its place: `key` in an object, or `index` in an array. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

/* Goes down from a root that has children, so a long list is picked no more than its siblings. */
static place pick(json_t *root) {
    place at = {.value = root};
    do {
        at = (place){.parent = at.value, .index = below(child_count(at.value))};
        void *member = json_object_iter(at.parent);
        for (size_t i = 0; member && i < at.index; i++)
            member = json_object_iter_next(at.parent, member);
        at.key = json_object_iter_key(member);
        at.value = member ? json_object_iter_value(member) : json_array_get(at.parent, at.index);
    } while (child_count(at.value) && below(8));
    return at;
}

static json_t *mutated_string(const char *text, size_t bytes) {
    enum { GROWTH_BYTES = 64 };
    char *changed = ls_alloc(bytes + GROWTH_BYTES, 1);
    memcpy(changed, text, bytes);
    json_t *string =
        json_stringn(changed, LLVMFuzzerMutate((uint8_t *)changed, bytes, bytes + GROWTH_BYTES));
    free(changed);
    return string ? string : json_string("");
}

static json_t *edge_value(void) {
    static const char *const edges[] = {
        "null",        "true",  "false",      "[]",         "{}",          "\"\"",
        "\"\\u0000\"", "0",     "1",          "-1",         "0.5",         "1e-300",
        "1e300",       "65536", "2147483647", "2147483648", "-2147483649", "9223372036854775807"};
    return json_loads(edges[below(LS_COUNT(edges))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static json_t *other_value(json_t *root, const json_t *old) {
    bool keeps_type = below(4);
    if (keeps_type && json_is_string(old))
        return mutated_string(json_string_value(old), json_string_length(old));
    if (keeps_type && json_is_integer(old))
        return json_integer(json_integer_value(old) ^ (1 << below(below(2) ? 4 : 31)));
    if (keeps_type && json_is_boolean(old))
        return json_boolean(json_is_false(old));
    return below(2) ? json_deep_copy(pick(root).value) : edge_value();
}

static void mutate_tree(json_t *root) {
    place at = pick(root);
    size_t change = below(8);
    if (change == 0 && at.key) {
        json_object_del(at.parent, at.key);
    } else if (change == 0) {
        json_array_remove(at.parent, at.index);
    } else if (change == 1 && at.key) {
        json_t *key = mutated_string(at.key, strlen(at.key));
        json_object_set_new(at.parent, json_string_value(key), json_deep_copy(at.value));
        json_decref(key);
    } else if (change == 1) {
        json_array_insert_new(at.parent, at.index, json_deep_copy(at.value));
    } else if (at.key) {
        json_object_set_new(at.parent, at.key, other_value(root, at.value));
    } else {
        json_array_set_new(at.parent, at.index, other_value(root, at.value));
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most_bytes, unsigned seed) {
    state = seed;
    if (below(8) == 0)
        return LLVMFuzzerMutate(data, bytes, most_bytes);
    ls_span rest = {(const char *)data, bytes}, part = next_part(&rest);
    while (rest.bytes && below(2))
        part = next_part(&rest);
    size_t begin = (size_t)(part.text - (const char *)data), end = begin + part.bytes;
    size_t room_bytes = most_bytes - LS_MIN(most_bytes, bytes - part.bytes), new_bytes = 0;
    char *changed = ls_alloc(LS_MAX(room_bytes, part.bytes) + 1, 1);
    json_t *root = json_loadb(part.text, part.bytes, JSON_ALLOW_NUL, NULL);
    if (child_count(root)) {
        mutate_tree(root);
        new_bytes = json_dumpb(root, changed, room_bytes, JSON_COMPACT);
    } else if (room_bytes > part.bytes) {
        memcpy(changed, part.text, part.bytes);
        new_bytes = LLVMFuzzerMutate((uint8_t *)changed, part.bytes, room_bytes);
    }
    if (new_bytes && new_bytes <= room_bytes) {
        memmove(data + begin + new_bytes, data + end, bytes - end);
        memcpy(data + begin, changed, new_bytes);
        bytes += new_bytes - part.bytes;
    } else {
        bytes = LLVMFuzzerMutate(data, bytes, most_bytes);
    }
    json_decref(root);
    free(changed);
    return bytes;
}
