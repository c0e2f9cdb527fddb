#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>

#include "base/numbers.h"

/* Hashes eight bytes at a time, and then the remaining bytes as one last word. */
static uint64_t hash_of(ls_span token_string) {
    uint64_t hash = token_string.bytes, word;
    size_t offset = 0;
    for (; offset + sizeof word <= token_string.bytes; offset += sizeof word) {
        memcpy(&word, token_string.text + offset, sizeof word);
        hash = ls_mix(hash ^ word);
    }
    for (word = 0; offset < token_string.bytes; offset++)
        word = word << 8 | (uint8_t)token_string.text[offset];
    return ls_mix(hash ^ word << 8);
}

/* Returns the slot that holds the string, or the free slot where it belongs. */
static ls_vocabulary_slot *find_slot(const ls_vocabulary *vocabulary, ls_span token_string,
                                     uint32_t hash) {
    for (size_t index = hash;; index++) {
        ls_vocabulary_slot *slot = &vocabulary->slots[index & vocabulary->slot_mask];
        if (slot->id == LS_UNKNOWN_TOKEN)
            return slot;
        if (slot->hash == hash &&
            ls_spans_equal(ls_token_string(vocabulary, slot->id), token_string))
            return slot;
    }
}

size_t ls_hash_table_size(size_t count) {
    size_t slots = 2;
    while (2 * slots < 3 * count)
        slots *= 2;
    return slots;
}

int32_t ls_vocabulary_find(const ls_vocabulary *vocabulary, ls_span token_string) {
    return find_slot(vocabulary, token_string, (uint32_t)hash_of(token_string))->id;
}

bool ls_vocabulary_define(ls_vocabulary *vocabulary, int64_t id, ls_span token_string,
                          ls_error *error) {
    if (id < 0 || id >= LS_ID_LIMIT)
        return ls_fail(error, "the id of \"%.*s\" is not a whole number from 0 to %d",
                       (int)token_string.bytes, token_string.text, LS_ID_LIMIT - 1);
    vocabulary->entries = ls_reserve(vocabulary->entries, &vocabulary->entry_capacity,
                                     (size_t)id + 1, sizeof *vocabulary->entries);
    while (vocabulary->id_count <= (size_t)id)
        vocabulary->entries[vocabulary->id_count++] = (ls_vocabulary_entry){0};
    if (vocabulary->entries[id].defined)
        return ls_fail(error, "two tokens have the id %d", (int)id);
    vocabulary->entries[id] = (ls_vocabulary_entry){.offset = (uint32_t)vocabulary->strings.bytes,
                                                    .bytes = (uint32_t)token_string.bytes,
                                                    .defined = true};
    ls_append(&vocabulary->strings, token_string);
    return true;
}

bool ls_vocabulary_read(ls_vocabulary *vocabulary, json_t *ids, ls_error *error) {
    vocabulary->base_token_count = json_object_size(ids);
    if (vocabulary->base_token_count == 0)
        return ls_fail(error, "expected an object of tokens and their ids");
    size_t slot_count = ls_hash_table_size(vocabulary->base_token_count);
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = ls_resize(NULL, slot_count, sizeof *vocabulary->slots);
    for (size_t i = 0; i < slot_count; i++)
        vocabulary->slots[i] = (ls_vocabulary_slot){.id = LS_UNKNOWN_TOKEN};

    const char *key;
    json_t *value;
    json_object_foreach (ids, key, value) {
        ls_span token_string = ls_span_of(key);
        int64_t id = json_is_integer(value) ? json_integer_value(value) : LS_UNKNOWN_TOKEN;
        if (!ls_vocabulary_define(vocabulary, id, token_string, error))
            return false;
        uint32_t hash = (uint32_t)hash_of(token_string);
        *find_slot(vocabulary, token_string, hash) = (ls_vocabulary_slot){hash, (int32_t)id};
    }
    return true;
}

void ls_vocabulary_free(ls_vocabulary *vocabulary) {
    free(vocabulary->strings.text);
    free(vocabulary->entries);
    free(vocabulary->slots);
}
