/* The insertion-ordered hash table behind dictionaries and namespaces. Keys and values are in
 * arrays. A large table also has an index, `hash_slots`, with linear probing over twice its
 * capacity; a slot holds an entry's number (1 + its position), or 0 if it is free.
 *
 * `run` is the context of one rendering: ls_raise ends it with an error, and ls_charge_* count work
 * against its step limit. */
#include "base/numbers.h"
#include "text/jinja/value.h"

/* A table up to this capacity is searched linearly. */
enum { MAX_LINEAR_CAPACITY = 8 };

/* Hashes a key. Raises for a type that cannot be a key. */
static uint64_t hash_of(ls_run *run, ls_value key) {
    uint64_t hash = 0;
    if (key.kind == LS_STRING) {
        ls_charge_bytes(run, key.count);
        for (size_t i = 0; i < key.count; i++)
            hash = (hash + (uint8_t)key.text[i]) * 0x9e3779b97f4a7c15ULL;
    } else if (ls_is_number(key)) {
        double real = ls_as_double(key) + 0.0; /* 1 must hash as 1.0, and -0.0 as 0.0 */
        memcpy(&hash, &real, sizeof hash);
    } else if (key.kind == LS_TUPLE) {
        ls_enter_recursion(run);
        for (size_t i = 0; i < key.count; i++)
            hash = ls_mix(hash + hash_of(run, key.items[i]));
        ls_leave_recursion(run);
    } else if (key.kind > LS_NONE) { /* None and Undefined are valid keys, and hash alike */
        ls_raise_type_error(run, "a string, number or tuple as the key", key);
    }
    ls_charge_steps(run, 1);
    return ls_mix(hash);
}

/* Returns the key's slot in the hash index, or the free slot where it belongs. */
static uint32_t *find_slot(ls_run *run, const ls_table *table, ls_value key) {
    for (uint64_t index = hash_of(run, key);; index++) {
        uint32_t *slot = &table->hash_slots[index % (2 * table->capacity)];
        if (!*slot || ls_equal(run, table->keys[*slot - 1], key))
            return slot;
    }
}

/* Returns 1 + the index of the key's entry, or 0 if there is none. */
static size_t find_entry_number(ls_run *run, const ls_table *table, ls_value key) {
    if (table->hash_slots)
        return *find_slot(run, table, key);
    if (key.kind != LS_STRING)
        hash_of(run, key); /* only to raise if this cannot be a key */
    /* Comparing lengths first skips most string keys cheaply. */
    for (size_t i = 0; i < table->count; i++)
        if ((key.kind != LS_STRING || key.count == table->keys[i].count) &&
            ls_equal(run, table->keys[i], key))
            return i + 1;
    return 0;
}

static ls_table new_table(ls_run *run, size_t capacity) {
    ls_value *entries = ls_run_alloc(run, capacity, 2 * sizeof *entries);
    ls_table table = {
        .keys = entries, .values = entries + capacity, .capacity = (uint32_t)capacity};
    if (capacity > MAX_LINEAR_CAPACITY)
        table.hash_slots = ls_run_alloc(run, 2 * capacity, sizeof *table.hash_slots);
    return table;
}

ls_value ls_new_dict(ls_run *run, size_t capacity) {
    ls_table *table = ls_run_alloc(run, 1, sizeof *table);
    *table = new_table(run, capacity);
    return (ls_value){.kind = LS_DICT, .table = table};
}

ls_value ls_table_get(ls_run *run, const ls_table *table, ls_value key) {
    size_t entry_number = find_entry_number(run, table, key);
    return entry_number ? table->values[entry_number - 1] : ls_absent();
}

void ls_table_set(ls_run *run, ls_table *table, ls_value key, ls_value value) {
    size_t entry_number = find_entry_number(run, table, key);
    if (entry_number) {
        table->values[entry_number - 1] = value;
        return;
    }
    if (table->count == table->capacity) {
        ls_table larger = new_table(run, LS_MAX(2 * table->capacity, 4));
        ls_table_update(run, &larger, table);
        *table = larger;
    }
    if (table->hash_slots)
        *find_slot(run, table, key) = table->count + 1;
    table->keys[table->count] = key;
    table->values[table->count++] = value;
}

void ls_table_update(ls_run *run, ls_table *table, const ls_table *other) {
    for (size_t i = 0; i < other->count; i++)
        ls_table_set(run, table, other->keys[i], other->values[i]);
}

ls_value ls_table_pairs(ls_run *run, const ls_table *table) {
    ls_charge_steps(run, table->count);
    /* One allocation holds the tuples, followed by the two items of each. */
    ls_value *pairs = ls_run_alloc(run, table->count, 3 * sizeof *pairs);
    ls_value *pair = pairs + table->count;
    for (size_t i = 0; i < table->count; i++, pair += 2) {
        pair[0] = table->keys[i];
        pair[1] = table->values[i];
        pairs[i] = (ls_value){.kind = LS_TUPLE, .count = 2, .items = pair};
    }
    return (ls_value){.kind = LS_LIST, .count = table->count, .items = pairs};
}
