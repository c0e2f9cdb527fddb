/* Tokens as tokenizer.json spells them, by id and by spelling. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_VOCABULARY_H
#define LOCKSTEP_TEXT_TOKENIZER_VOCABULARY_H

#include <jansson.h>
#include <stdint.h>

#include "lockstep/error.h"
#include "text/span.h"

enum { LS_UNKNOWN_TOKEN = -1, LS_ID_LIMIT = 1 << 22 };

typedef struct {
    uint32_t offset, bytes; /* in `spellings` */
    bool defined, special;
} ls_vocabulary_entry;

typedef struct {
    uint32_t hash;
    int32_t id;
} ls_vocabulary_slot;

/* Start from zeros. */
typedef struct {
    ls_buffer spellings;
    ls_vocabulary_entry *entries; /* [id_count] */
    size_t id_count, entry_capacity;
    size_t model_count;        /* how many of them are the model's own, not added tokens */
    ls_vocabulary_slot *slots; /* [slot_mask + 1]: the model's tokens, by linear probing */
    size_t slot_mask;
} ls_vocabulary;

/* Reads the model's tokens from an object of spellings and ids. */
bool ls_vocabulary_read(ls_vocabulary *vocabulary, json_t *ids, ls_error *error);
void ls_vocabulary_free(ls_vocabulary *vocabulary);

/* Gives a free id a spelling, which ls_vocabulary_find will not know. */
bool ls_vocabulary_define(ls_vocabulary *vocabulary, int64_t id, ls_span spelling, ls_error *error);

/* The id of one of the model's tokens, or LS_UNKNOWN_TOKEN. */
int32_t ls_vocabulary_find(const ls_vocabulary *vocabulary, ls_span spelling);

/* `id` is below id_count. */
static inline ls_span ls_spelling(const ls_vocabulary *vocabulary, int32_t id) {
    const ls_vocabulary_entry *entry = &vocabulary->entries[id];
    return (ls_span){vocabulary->spellings.text + entry->offset, entry->bytes};
}

/* The size of a hash table in which `count` items leave a third or more free: a power of two. */
size_t ls_slot_count(size_t count);

#endif
