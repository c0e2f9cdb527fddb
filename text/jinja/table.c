/* The entries of dictionaries and namespaces. */
#include "base/numbers.h"
#include "text/jinja/value.h"

enum { MAX_UNHASHED = 8 };

static uint64_t hash_of(ls_run *r, ls_value key) {
    uint64_t hash = 0;
    if (key.kind == LS_STRING) {
        ls_spend_on_bytes(r, key.count);
        for (size_t i = 0; i < key.count; i++)
            hash = (hash + (uint8_t)key.text[i]) * 0x9e3779b97f4a7c15ULL;
    } else if (ls_is_number(key)) {
        double real = ls_real_of(key) + 0.0; /* 1 is 1.0, and -0.0 is 0.0 */
        memcpy(&hash, &real, sizeof hash);
    } else if (key.kind == LS_TUPLE) {
        ls_descend(r);
        for (size_t i = 0; i < key.count; i++)
            hash = ls_mix(hash + hash_of(r, key.items[i]));
        ls_ascend(r);
    } else if (key.kind > LS_NONE) {
        ls_mismatch(r, "a key", key);
    }
    ls_spend(r, 1);
    return ls_mix(hash);
}

/* The key's slot, or the free one where it belongs. */
static uint32_t *slot_of(ls_run *r, const ls_table *table, ls_value key) {
    for (uint64_t index = hash_of(r, key);; index++) {
        uint32_t *slot = &table->slots[index % (2 * table->capacity)];
        if (!*slot || ls_equal(r, table->keys[*slot - 1], key))
            return slot;
    }
}

/* 1 + the index of the key's entry, or 0. */
static size_t find(ls_run *r, const ls_table *table, ls_value key) {
    if (table->slots)
        return *slot_of(r, table, key);
    if (key.kind != LS_STRING)
        hash_of(r, key); /* refuses what cannot be a key */
    for (size_t i = 0; i < table->count; i++)
        if ((key.kind != LS_STRING || key.count == table->keys[i].count) &&
            ls_equal(r, table->keys[i], key))
            return i + 1;
    return 0;
}

static ls_table with_capacity(ls_run *r, size_t capacity) {
    ls_value *entries = ls_run_alloc(r, capacity, 2 * sizeof *entries);
    ls_table table = {
        .keys = entries, .values = entries + capacity, .capacity = (uint32_t)capacity};
    if (capacity > MAX_UNHASHED)
        table.slots = ls_run_alloc(r, 2 * capacity, sizeof *table.slots);
    return table;
}

ls_value ls_dict(ls_run *r, size_t capacity) {
    ls_table *table = ls_run_alloc(r, 1, sizeof *table);
    *table = with_capacity(r, capacity);
    return (ls_value){.kind = LS_DICT, .table = table};
}

ls_value ls_table_get(ls_run *r, const ls_table *table, ls_value key) {
    size_t entry = find(r, table, key);
    return entry ? table->values[entry - 1] : (ls_value){0};
}

void ls_table_set(ls_run *r, ls_table *table, ls_value key, ls_value value) {
    size_t entry = find(r, table, key);
    if (entry) {
        table->values[entry - 1] = value;
        return;
    }
    if (table->count == table->capacity) {
        ls_table larger = with_capacity(r, LS_MAX(2 * table->capacity, 4));
        ls_table_update(r, &larger, table);
        *table = larger;
    }
    if (table->slots)
        *slot_of(r, table, key) = table->count + 1;
    table->keys[table->count] = key;
    table->values[table->count++] = value;
}

void ls_table_update(ls_run *r, ls_table *table, const ls_table *other) {
    for (size_t i = 0; i < other->count; i++)
        ls_table_set(r, table, other->keys[i], other->values[i]);
}

ls_value ls_table_pairs(ls_run *r, const ls_table *table) {
    ls_spend(r, table->count);
    ls_value *pairs = ls_run_alloc(r, table->count, 3 * sizeof *pairs),
             *pair = pairs + table->count;
    for (size_t i = 0; i < table->count; i++, pair += 2) {
        pair[0] = table->keys[i];
        pair[1] = table->values[i];
        pairs[i] = (ls_value){.kind = LS_TUPLE, .count = 2, .items = pair};
    }
    return (ls_value){.kind = LS_LIST, .count = table->count, .items = pairs};
}
