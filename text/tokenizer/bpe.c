#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/tokens.h"
#include "text/unicode.h"

enum { TABLED_CHARACTERS = 0x800 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; 0 marks a free slot */
} merge;

struct ls_bpe {
    const ls_vocabulary *vocabulary;
    merge *merges; /* [merge_mask + 1], by linear probing */
    size_t merge_mask;
    int32_t character_ids[TABLED_CHARACTERS];
    int32_t byte_ids[256]; /* of <0x00> to <0xFF>, with byte fallback */
    int32_t unknown_id;
    bool fuse_unknown, whole_words_first;
    /* [the left token's last byte][the right one's first]: whether any merge has such a seam */
    bool joinable[256][256];
};

static merge *merge_slot(const ls_bpe *bpe, int32_t left, int32_t right) {
    for (size_t index = ls_mix((uint64_t)left << 32 | (uint64_t)right);; index++) {
        merge *slot = &bpe->merges[index & bpe->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* Loading */

/* A merge is written ["a", "b"] or, in older files, "a b". */
static bool read_pair(const json_t *pair, ls_span *left, ls_span *right) {
    ls_span line = ls_string_span(pair);
    const char *space = memchr(line.text, ' ', line.bytes);
    if (space) {
        *left = ls_slice(line, 0, (size_t)(space - line.text));
        *right = ls_slice(line, left->bytes + 1, line.bytes);
    } else {
        *left = ls_string_span(json_array_get(pair, 0));
        *right = ls_string_span(json_array_get(pair, 1));
    }
    return left->bytes && right->bytes && (space || json_array_size(pair) == 2);
}

static bool add_merge(ls_bpe *bpe, const json_t *pair, uint32_t rank, ls_buffer *joined,
                      ls_error *error) {
    ls_span parts[3];
    int32_t ids[3];
    if (!read_pair(pair, &parts[0], &parts[1]))
        return ls_fail(error, "merge %u is not a pair of tokens", rank);
    joined->bytes = 0;
    ls_append(joined, parts[0]);
    ls_append(joined, parts[1]);
    parts[2] = ls_contents(joined);
    for (int i = 0; i < 3; i++) {
        ids[i] = ls_vocabulary_find(bpe->vocabulary, parts[i]);
        if (ids[i] == LS_UNKNOWN_TOKEN)
            return ls_fail(error, "merge %u needs \"%.*s\", which is not in the vocabulary", rank,
                           (int)parts[i].bytes, parts[i].text);
    }
    *merge_slot(bpe, ids[0], ids[1]) = (merge){ids[0], ids[1], ids[2], rank};
    bpe->joinable[(uint8_t)parts[0].text[parts[0].bytes - 1]][(uint8_t)parts[1].text[0]] = true;
    return true;
}

static bool read_merges(ls_bpe *bpe, const json_t *merges, ls_error *error) {
    if (!json_is_array(merges))
        return ls_fail(error, "there is no list of merges");
    size_t count = json_array_size(merges);
    bpe->merge_mask = ls_slot_count(count) - 1;
    bpe->merges = ls_alloc(bpe->merge_mask + 1, sizeof *bpe->merges);
    ls_buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_merge(bpe, json_array_get(merges, i), (uint32_t)i + 1, &joined, error);
    free(joined.text);
    return ok;
}

static void fill_tables(ls_bpe *bpe, bool byte_fallback) {
    ls_buffer spelling = {0};
    for (int32_t character = 0; character < TABLED_CHARACTERS; character++) {
        spelling.bytes = 0;
        ls_append_character(&spelling, character);
        bpe->character_ids[character] = ls_vocabulary_find(bpe->vocabulary, ls_contents(&spelling));
    }
    free(spelling.text);
    for (int byte = 0; byte < 256; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->byte_ids[byte] = byte_fallback ? ls_vocabulary_find(bpe->vocabulary, ls_span_of(name))
                                            : LS_UNKNOWN_TOKEN;
    }
}

static bool is_plain_bpe(json_t *model, ls_error *error) {
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
    const char *type = "BPE"; /* the oldest files name none */
    if (!ls_unpack(model, error, "{s?s}", "type", &type))
        return false;
    if (strcmp(type, "BPE") != 0)
        return ls_fail(error, "%s is not supported, only BPE", type);
    for (int i = 0; i < LS_COUNT(unsupported); i++) {
        json_t *value = json_object_get(model, unsupported[i]);
        if (!ls_is_absent(value) && !(json_is_string(value) && json_string_length(value) == 0) &&
            !(json_is_number(value) && json_number_value(value) == 0))
            return ls_fail(error, "%s is not supported", unsupported[i]);
    }
    return true;
}

static bool read_switch(const json_t *model, const char *name, bool *on, ls_error *error) {
    const json_t *value = json_object_get(model, name);
    *on = json_is_true(value);
    return ls_is_absent(value) || json_is_boolean(value) ||
           ls_fail(error, "%s is neither true nor false", name);
}

static bool read_model(ls_bpe *bpe, json_t *model, ls_vocabulary *vocabulary, ls_error *error) {
    bool byte_fallback;
    if (!is_plain_bpe(model, error) ||
        !read_switch(model, "byte_fallback", &byte_fallback, error) ||
        !read_switch(model, "fuse_unk", &bpe->fuse_unknown, error) ||
        !read_switch(model, "ignore_merges", &bpe->whole_words_first, error))
        return false;
    if (!ls_vocabulary_read(vocabulary, json_object_get(model, "vocab"), error))
        return ls_fail_in("vocab", error);
    bpe->vocabulary = vocabulary;
    fill_tables(bpe, byte_fallback);

    const json_t *unknown = json_object_get(model, "unk_token");
    ls_span spelling = ls_string_span(unknown);
    bpe->unknown_id = spelling.bytes ? ls_vocabulary_find(vocabulary, spelling) : LS_UNKNOWN_TOKEN;
    if (!ls_is_absent(unknown) && bpe->unknown_id == LS_UNKNOWN_TOKEN)
        return ls_fail(error, "unk_token \"%s\" is not in the vocabulary", spelling.text);
    return read_merges(bpe, json_object_get(model, "merges"), error);
}

ls_bpe *ls_bpe_create(json_t *model, ls_vocabulary *vocabulary, ls_error *error) {
    ls_bpe *bpe = ls_alloc(1, sizeof *bpe);
    if (read_model(bpe, model, vocabulary, error))
        return bpe;
    ls_bpe_destroy(bpe);
    return NULL;
}

void ls_bpe_destroy(ls_bpe *bpe) {
    if (bpe)
        free(bpe->merges);
    free(bpe);
}

/* Merging */

typedef struct {
    int32_t previous, next; /* the living neighbours' positions */
    int32_t merged;         /* what a merge with the next would give */
} symbol;

/* A tournament among the positions finds the next merge. Position p's entry, rank << 32 | p, is
 * leaf count + p, and every node above holds the less of its two children, so node 1 wins. */
typedef struct {
    int32_t *ids;
    symbol *symbols;
    uint64_t *nodes;
    int32_t count;
} tournament;

static const uint64_t no_merge = UINT64_MAX;

static uint64_t entry_at(const ls_bpe *bpe, const tournament *t, int32_t position) {
    symbol *left = &t->symbols[position];
    if (left->next == t->count)
        return no_merge;
    const merge *found = merge_slot(bpe, t->ids[position], t->ids[left->next]);
    left->merged = found->merged;
    return found->rank ? (uint64_t)found->rank << 32 | (uint64_t)position : no_merge;
}

static void replay(const tournament *t, int32_t position, uint64_t entry) {
    size_t node = (size_t)t->count + (size_t)position;
    for (t->nodes[node] = entry; node > 1; node /= 2) {
        entry = LS_MIN(entry, t->nodes[node ^ 1]);
        t->nodes[node / 2] = entry;
    }
}

/* Merges, in place, the tokens from `first` on. */
static void merge_tail(const ls_bpe *bpe, ls_tokens *tokens, size_t first, ls_buffer *scratch) {
    size_t count = tokens->count - first;
    if (count < 2)
        return;
    uint64_t *nodes = (uint64_t *)ls_room(scratch, count * (2 * sizeof *nodes + sizeof(symbol)));
    tournament t = {tokens->ids + first, (symbol *)(nodes + 2 * count), nodes, (int32_t)count};
    for (int32_t i = 0; i < t.count; i++) {
        t.symbols[i] = (symbol){.previous = i - 1, .next = i + 1};
        nodes[count + i] = entry_at(bpe, &t, i);
    }
    for (size_t node = count - 1; node > 0; node--)
        nodes[node] = LS_MIN(nodes[2 * node], nodes[2 * node + 1]);

    while (nodes[1] != no_merge) {
        int32_t position = (int32_t)(nodes[1] & UINT32_MAX);
        symbol *winner = &t.symbols[position];
        t.ids[position] = winner->merged;
        replay(&t, winner->next, no_merge);
        winner->next = t.symbols[winner->next].next;
        if (winner->next < t.count)
            t.symbols[winner->next].previous = position;
        replay(&t, position, entry_at(bpe, &t, position));
        if (winner->previous >= 0)
            replay(&t, winner->previous, entry_at(bpe, &t, winner->previous));
    }

    tokens->count = first;
    for (int32_t i = 0; i < t.count; i = t.symbols[i].next)
        tokens->ids[tokens->count++] = t.ids[i];
}

/* Encoding. A word is cut at every seam that no merge can close and each run is merged alone, which
 * keeps the work in the CPU's cache even where the whole text is one word, as with SentencePiece.
 */

typedef struct {
    const ls_bpe *bpe;
    ls_tokens *tokens;
    ls_buffer *scratch;
    size_t run_start; /* the tokens from here on are not merged yet */
    uint8_t last_byte;
    bool unknown_pending;
} encoding;

static inline void add_symbol(encoding *e, int32_t id, ls_span spelling) {
    if (!e->bpe->joinable[e->last_byte][(uint8_t)spelling.text[0]]) {
        merge_tail(e->bpe, e->tokens, e->run_start, e->scratch);
        e->run_start = e->tokens->count;
    }
    e->last_byte = (uint8_t)spelling.text[spelling.bytes - 1];
    ls_tokens_push(e->tokens, id);
}

static void add_stand_in(encoding *e, int32_t id) {
    add_symbol(e, id, ls_spelling(e->bpe->vocabulary, id));
}

static void add_pending_unknown(encoding *e) {
    if (e->unknown_pending)
        add_stand_in(e, e->bpe->unknown_id);
    e->unknown_pending = false;
}

/* A character outside the vocabulary becomes its bytes, else the unknown token, else nothing. */
static void add_foreign(encoding *e, ls_span character) {
    const ls_bpe *bpe = e->bpe;
    bool has_bytes = true;
    for (size_t i = 0; i < character.bytes; i++)
        has_bytes &= bpe->byte_ids[(uint8_t)character.text[i]] != LS_UNKNOWN_TOKEN;
    if (has_bytes) {
        for (size_t i = 0; i < character.bytes; i++)
            add_stand_in(e, bpe->byte_ids[(uint8_t)character.text[i]]);
    } else if (bpe->unknown_id != LS_UNKNOWN_TOKEN) {
        if (!bpe->fuse_unknown)
            add_pending_unknown(e);
        e->unknown_pending = true;
    }
}

void ls_bpe_encode(const ls_bpe *bpe, ls_span word, ls_buffer *scratch, ls_tokens *tokens) {
    int32_t id =
        bpe->whole_words_first ? ls_vocabulary_find(bpe->vocabulary, word) : LS_UNKNOWN_TOKEN;
    if (id != LS_UNKNOWN_TOKEN) {
        ls_tokens_push(tokens, id);
        return;
    }
    encoding e = {.bpe = bpe, .tokens = tokens, .scratch = scratch, .run_start = tokens->count};
    for (size_t offset = 0; offset < word.bytes;) {
        size_t start = offset;
        int32_t character = ls_next_character(word, &offset);
        ls_span spelling = ls_slice(word, start, offset);
        id = character < TABLED_CHARACTERS ? bpe->character_ids[character]
                                           : ls_vocabulary_find(bpe->vocabulary, spelling);
        if (id == LS_UNKNOWN_TOKEN) {
            add_foreign(&e, spelling);
        } else {
            add_pending_unknown(&e);
            add_symbol(&e, id, spelling);
        }
    }
    add_pending_unknown(&e);
    merge_tail(bpe, tokens, e.run_start, scratch);
}

/* The stand-ins for foreign characters may be special, but they are not spelled in the text. */
static bool is_spelled_control(const ls_bpe *bpe, const bool *controls, int32_t id) {
    if (!controls[id] || id == bpe->unknown_id)
        return false;
    for (int byte = 0; byte < LS_COUNT(bpe->byte_ids); byte++)
        if (id == bpe->byte_ids[byte])
            return false;
    return true;
}

void ls_bpe_undo_controls(const ls_bpe *bpe, const bool *controls, size_t first, ls_buffer *scratch,
                          ls_tokens *tokens) {
    while (first < tokens->count && !is_spelled_control(bpe, controls, tokens->ids[first]))
        first++;
    size_t count = tokens->count - first;
    if (!count)
        return;
    int32_t *ids = ls_copy(tokens->ids + first, count, sizeof *ids);
    tokens->count = first;
    for (size_t i = 0; i < count; i++) {
        if (!is_spelled_control(bpe, controls, ids[i])) {
            ls_tokens_push(tokens, ids[i]);
            continue;
        }
        ls_span spelling = ls_spelling(bpe->vocabulary, ids[i]);
        for (size_t begin = 0, end = 0; begin < spelling.bytes; begin = end) {
            ls_next_character(spelling, &end);
            ls_bpe_encode(bpe, ls_slice(spelling, begin, end), scratch, tokens);
        }
    }
    free(ids);
}
