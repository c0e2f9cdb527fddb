/* Maps token ids to vocabulary strings and back. A vocabulary string is a token as tokenizer.json
 * writes it, such as "Ġthe" or "▁the", before the decoder turns it into bytes. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_VOCABULARY_H
#define LOCKSTEP_TEXT_TOKENIZER_VOCABULARY_H

#include <jansson.h>
#include <stdint.h>

#include "base/span.h"
#include "lockstep/error.h"

enum {
    LS_UNKNOWN_TOKEN = -1, /* "not in the vocabulary"; this is not the id of the model's <unk> */
    LS_ID_LIMIT = 1 << 22, /* all ids are below this */
};

typedef struct {
    uint32_t offset, bytes; /* the token's range in `strings` */
    bool defined;           /* false for a gap in the ids */
    bool special;
    bool is_reply_marker; /* a special token that generated text spells out all the same */
} ls_vocabulary_entry;

typedef struct {
    uint32_t hash;
    int32_t id;
} ls_vocabulary_slot;

/* Zero-initialise before use. */
typedef struct {
    ls_buffer strings;            /* all vocabulary strings, concatenated */
    ls_vocabulary_entry *entries; /* [id_count] */
    size_t id_count, entry_capacity;
    size_t base_token_count;   /* the number of tokens without the added tokens */
    ls_vocabulary_slot *slots; /* [slot_mask + 1]: a linear-probing hash table of those tokens */
    size_t slot_mask;
} ls_vocabulary;

/* Reads model.vocab, a JSON object that maps strings to ids, and builds the hash table in which a
 * free slot has the id LS_UNKNOWN_TOKEN. */
bool ls_vocabulary_read(ls_vocabulary *vocabulary, json_t *ids, ls_error *error);
void ls_vocabulary_free(ls_vocabulary *vocabulary);

/* Gives an unused id its string. The string is not hashed, so ls_vocabulary_find will not find
 * it. */
bool ls_vocabulary_define(ls_vocabulary *vocabulary, int64_t id, ls_span token_string,
                          ls_error *error);

/* Returns the id of a string in model.vocab, or LS_UNKNOWN_TOKEN. */
int32_t ls_vocabulary_find(const ls_vocabulary *vocabulary, ls_span token_string);

/* Returns the vocabulary string of `id`, which must be below id_count. */
static inline ls_span ls_token_string(const ls_vocabulary *vocabulary, int32_t id) {
    const ls_vocabulary_entry *entry = &vocabulary->entries[id];
    return (ls_span){vocabulary->strings.text + entry->offset, entry->bytes};
}

/* Returns the power-of-two hash table size at which `count` items leave at least a third of it
 * free. */
size_t ls_hash_table_size(size_t count);

#endif
