/* A custom mutator for libFuzzer. Random byte changes seldom leave JSON valid, so a part that is
 * JSON is usually mutated as a tree. */
#include <jansson.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t max_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t max_bytes, unsigned seed);

static unsigned random_state;

static size_t random_below(size_t limit) {
    return (size_t)rand_r(&random_state) % limit;
}

static size_t child_count(const json_t *value) {
    return json_array_size(value) + json_object_size(value);
}

/* A JSON value and its location in its parent: `key` in an object, or `index` in an array. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} json_location;

/* Picks a random value by walking down from `root`, which must have children. A long list is thus
 * no likelier to be entered than its siblings. */
static json_location pick_random_value(json_t *root) {
    json_location at = {.value = root};
    do {
        at = (json_location){.parent = at.value, .index = random_below(child_count(at.value))};
        void *member = json_object_iter(at.parent);
        for (size_t i = 0; member && i < at.index; i++)
            member = json_object_iter_next(at.parent, member);
        at.key = json_object_iter_key(member);
        at.value = member ? json_object_iter_value(member) : json_array_get(at.parent, at.index);
    } while (child_count(at.value) && random_below(8));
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

static json_t *random_edge_case(void) {
    static const char *const edges[] = {
        "null",        "true",  "false",      "[]",         "{}",          "\"\"",
        "\"\\u0000\"", "0",     "1",          "-1",         "0.5",         "1e-300",
        "1e300",       "65536", "2147483647", "2147483648", "-2147483649", "9223372036854775807"};
    return json_loads(edges[random_below(LS_COUNT(edges))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

/* Returns a replacement for `old`: usually a variation of the same type, otherwise a copy of
 * another value in the document, or an edge case. */
static json_t *replacement_for(json_t *root, const json_t *old) {
    bool keeps_type = random_below(4);
    if (keeps_type && json_is_string(old))
        return mutated_string(json_string_value(old), json_string_length(old));
    if (keeps_type && json_is_integer(old))
        return json_integer(json_integer_value(old) ^
                            (1 << random_below(random_below(2) ? 4 : 31)));
    if (keeps_type && json_is_boolean(old))
        return json_boolean(json_is_false(old));
    return random_below(2) ? json_deep_copy(pick_random_value(root).value) : random_edge_case();
}

/* Deletes, duplicates or (most often) replaces one random value. */
static void mutate_tree(json_t *root) {
    json_location at = pick_random_value(root);
    size_t change = random_below(8);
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
        json_object_set_new(at.parent, at.key, replacement_for(root, at.value));
    } else {
        json_array_set_new(at.parent, at.index, replacement_for(root, at.value));
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t max_bytes, unsigned seed) {
    random_state = seed;
    if (random_below(8) == 0)
        return LLVMFuzzerMutate(data, bytes, max_bytes);
    ls_span rest = {(const char *)data, bytes}, part = next_part(&rest);
    while (rest.bytes && random_below(2))
        part = next_part(&rest);
    size_t begin = (size_t)(part.text - (const char *)data), end = begin + part.bytes;
    size_t room_bytes = max_bytes - LS_MIN(max_bytes, bytes - part.bytes), new_bytes = 0;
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
        bytes = LLVMFuzzerMutate(data, bytes, max_bytes);
    }
    json_decref(root);
    free(changed);
    return bytes;
}
