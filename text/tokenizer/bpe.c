/* Byte-pair encoding. A "symbol" is a token of a word that is still being merged. A "run" is a
 * stretch of symbols that no merge can join to its neighbours, so it is merged on its own. A
 * control token is one such as <|im_end|>, which only the chat template may produce. */
#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "text/tokenizer/tokens.h"
#include "text/unicode.h"

/* The token ids of characters below this code point are cached in an array. */
enum { CACHED_CHARACTERS = 0x800 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* starts at 1, and lower ranks merge first; 0 marks a free slot */
} merge;

struct ls_bpe {
    const ls_vocabulary *vocabulary;
    merge *merges; /* a hash table of merge_mask + 1 slots, with linear probing */
    size_t merge_mask;
    int32_t character_ids[CACHED_CHARACTERS];
    int32_t byte_ids[256]; /* the ids of <0x00> to <0xFF>, if byte fallback is on */
    int32_t unknown_id;
    bool fuse_unknown;  /* consecutive unknown characters give a single unknown token */
    bool ignore_merges; /* a word that is in the vocabulary becomes that token without merging */
    /* [a][b]: whether any merge joins a token that ends in byte a to one that starts with byte b */
    bool can_merge_across[256][256];
};

/* Returns the slot that holds the merge of two tokens, or the free slot where it belongs. */
static merge *find_merge_slot(const ls_bpe *bpe, int32_t left, int32_t right) {
    for (size_t index = ls_mix((uint64_t)left << 32 | (uint64_t)right);; index++) {
        merge *slot = &bpe->merges[index & bpe->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* Loading */

/* Parses a merge, which is written as ["a", "b"] or, in older files, as "a b". */
static bool parse_merge_pair(const json_t *pair, ls_span *left, ls_span *right) {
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

static void insert_merge(ls_bpe *bpe, merge entry) {
    ls_span left = ls_token_string(bpe->vocabulary, entry.left);
    ls_span right = ls_token_string(bpe->vocabulary, entry.right);
    *find_merge_slot(bpe, entry.left, entry.right) = entry;
    bpe->can_merge_across[(uint8_t)left.text[left.bytes - 1]][(uint8_t)right.text[0]] = true;
}

static void allocate_merges(ls_bpe *bpe, size_t count) {
    bpe->merge_mask = ls_hash_table_size(count) - 1;
    bpe->merges = ls_alloc(bpe->merge_mask + 1, sizeof *bpe->merges);
}

/* Adds one entry of the "merges" list to the hash table. `joined` is a scratch buffer. */
static bool add_merge(ls_bpe *bpe, const json_t *pair, uint32_t rank, ls_buffer *joined,
                      ls_error *error) {
    ls_span parts[3]; /* left, right and merged */
    int32_t ids[3];
    if (!parse_merge_pair(pair, &parts[0], &parts[1]))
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
    insert_merge(bpe, (merge){ids[0], ids[1], ids[2], rank});
    return true;
}

/* Builds the hash table of merges. A merge's rank is its position in the list, counted from 1. */
static bool read_merges(ls_bpe *bpe, const json_t *merges, ls_error *error) {
    if (!json_is_array(merges))
        return ls_fail(error, "there is no list of merges");
    size_t count = json_array_size(merges);
    allocate_merges(bpe, count);
    ls_buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_merge(bpe, json_array_get(merges, i), (uint32_t)i + 1, &joined, error);
    free(joined.text);
    return ok;
}

/* tiktoken has no list of merges. Any two tokens merge if together they spell a third, and the
 * lower its id, the sooner. */
static void derive_merges(ls_bpe *bpe) {
    const ls_vocabulary *vocabulary = bpe->vocabulary;
    merge *found = NULL;
    size_t count = 0, capacity = 0;
    for (int32_t id = 0; (size_t)id < vocabulary->id_count; id++) {
        ls_span whole = ls_token_string(vocabulary, id);
        for (size_t cut = 1; cut < whole.bytes; cut++) {
            int32_t left = ls_vocabulary_find(vocabulary, ls_slice(whole, 0, cut));
            if (left == LS_UNKNOWN_TOKEN)
                continue;
            int32_t right = ls_vocabulary_find(vocabulary, ls_slice(whole, cut, whole.bytes));
            if (right == LS_UNKNOWN_TOKEN)
                continue;
            found = ls_reserve(found, &capacity, count + 1, sizeof *found);
            found[count++] = (merge){left, right, id, (uint32_t)id + 1};
        }
    }
    allocate_merges(bpe, count);
    for (size_t i = 0; i < count; i++)
        insert_merge(bpe, found[i]);
    free(found);
}

/* Caches the token ids of common characters and of the byte-fallback tokens. */
static void cache_token_ids(ls_bpe *bpe, bool byte_fallback) {
    ls_buffer token_string = {0};
    for (int32_t character = 0; character < CACHED_CHARACTERS; character++) {
        token_string.bytes = 0;
        ls_append_character(&token_string, character);
        bpe->character_ids[character] =
            ls_vocabulary_find(bpe->vocabulary, ls_contents(&token_string));
    }
    free(token_string.text);
    for (int byte = 0; byte < 256; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->byte_ids[byte] = byte_fallback ? ls_vocabulary_find(bpe->vocabulary, ls_span_of(name))
                                            : LS_UNKNOWN_TOKEN;
    }
}

/* Rejects other model types, and the BPE options that are not implemented. */
static void check_supported(ls_fields *model) {
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
    const char *type = ls_field_text(model, "type", "BPE"); /* the oldest files have no type */
    if (strcmp(type, "BPE") != 0)
        ls_fields_fail(model, "%s is not supported, only BPE", type);
    for (int i = 0; i < LS_COUNT(unsupported); i++) {
        json_t *value = ls_field(model, unsupported[i]);
        bool is_off = !value || (json_is_string(value) && json_string_length(value) == 0) ||
                      (json_is_number(value) && json_number_value(value) == 0);
        if (!is_off)
            ls_fields_fail(model, "%s is not supported", unsupported[i]);
    }
}

static bool read_model(ls_bpe *bpe, json_t *model, ls_vocabulary *vocabulary, ls_error *error) {
    ls_fields fields = {.object = model, .error = error};
    check_supported(&fields);
    bool byte_fallback = ls_field_flag(&fields, "byte_fallback", false);
    bpe->fuse_unknown = ls_field_flag(&fields, "fuse_unk", false);
    bpe->ignore_merges = ls_field_flag(&fields, "ignore_merges", false);
    bool ids_are_ranks = ls_field_flag(&fields, "ids_are_ranks", false); /* set by tiktoken.c */
    if (fields.failed)
        return false;
    if (!ls_vocabulary_read(vocabulary, json_object_get(model, "vocab"), error))
        return ls_fail_in("vocab", error);
    bpe->vocabulary = vocabulary;
    cache_token_ids(bpe, byte_fallback);

    const json_t *unknown = json_object_get(model, "unk_token");
    ls_span token_string = ls_string_span(unknown);
    bpe->unknown_id =
        token_string.bytes ? ls_vocabulary_find(vocabulary, token_string) : LS_UNKNOWN_TOKEN;
    if (!ls_is_absent(unknown) && bpe->unknown_id == LS_UNKNOWN_TOKEN)
        return ls_fail(error, "unk_token \"%s\" is not in the vocabulary", token_string.text);
    if (ids_are_ranks)
        derive_merges(bpe);
    return ids_are_ranks || read_merges(bpe, json_object_get(model, "merges"), error);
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

/* A token of the word being merged, as a node of a doubly linked list. */
typedef struct {
    int32_t previous, next; /* the positions of the neighbours that have not been merged away */
    int32_t merged;         /* the token id that merging with the next symbol would give */
} symbol;

/* A tournament tree, which serves as the priority queue of candidate merges. Leaf nodes[count + p]
 * holds the key of the merge at position p: rank << 32 | p. Each inner node holds the smaller key
 * of its two children, so the root, nodes[1], is the next merge to apply. */
typedef struct {
    int32_t *ids;
    symbol *symbols;
    uint64_t *nodes;
    int32_t count;
} merge_tree;

static const uint64_t NO_MERGE = UINT64_MAX;

/* Returns the tree key for merging the symbol at `position` with the next one, or NO_MERGE. Also
 * stores the merge's result in the symbol. */
static uint64_t merge_key_at(const ls_bpe *bpe, const merge_tree *tree, int32_t position) {
    symbol *left = &tree->symbols[position];
    if (left->next == tree->count)
        return NO_MERGE;
    const merge *found = find_merge_slot(bpe, tree->ids[position], tree->ids[left->next]);
    left->merged = found->merged;
    return found->rank ? (uint64_t)found->rank << 32 | (uint64_t)position : NO_MERGE;
}

/* Sets the tournament tree's leaf for `position` to `key`, and updates the minima on its path to
 * the root. The sibling of a node is node ^ 1. */
static void update_key(const merge_tree *tree, int32_t position, uint64_t key) {
    size_t node = (size_t)tree->count + (size_t)position;
    for (tree->nodes[node] = key; node > 1; node /= 2) {
        key = LS_MIN(key, tree->nodes[node ^ 1]);
        tree->nodes[node / 2] = key;
    }
}

/* Applies all possible merges to tokens->ids[first..], in place and lowest rank first. The symbols
 * form a linked list, and a tournament tree in `scratch` keeps the next merge at its root,
 * nodes[1], as rank << 32 | position. */
static void apply_merges(const ls_bpe *bpe, ls_tokens *tokens, size_t first, ls_buffer *scratch) {
    size_t count = tokens->count - first;
    if (count < 2)
        return;
    uint64_t *nodes =
        (uint64_t *)ls_buffer_reserve(scratch, count * (2 * sizeof *nodes + sizeof(symbol)));
    merge_tree tree = {.ids = tokens->ids + first,
                       .symbols = (symbol *)(nodes + 2 * count),
                       .nodes = nodes,
                       .count = (int32_t)count};
    for (int32_t i = 0; i < tree.count; i++) {
        tree.symbols[i] = (symbol){.previous = i - 1, .next = i + 1};
        nodes[count + i] = merge_key_at(bpe, &tree, i);
    }
    for (size_t node = count - 1; node > 0; node--)
        nodes[node] = LS_MIN(nodes[2 * node], nodes[2 * node + 1]);

    while (nodes[1] != NO_MERGE) {
        int32_t position = (int32_t)(nodes[1] & UINT32_MAX);
        symbol *left = &tree.symbols[position];
        tree.ids[position] = left->merged;
        update_key(&tree, left->next, NO_MERGE);
        left->next = tree.symbols[left->next].next;
        if (left->next < tree.count)
            tree.symbols[left->next].previous = position;
        update_key(&tree, position, merge_key_at(bpe, &tree, position));
        if (left->previous >= 0)
            update_key(&tree, left->previous, merge_key_at(bpe, &tree, left->previous));
    }

    tokens->count = first;
    for (int32_t i = 0; i < tree.count; i = tree.symbols[i].next)
        tokens->ids[tokens->count++] = tree.ids[i];
}

/* Encoding */

/* The state of encoding one word. The word is cut at every boundary that no merge can cross, and
 * each run of symbols between two cuts is merged on its own. This keeps the working set in the
 * CPU's cache even when the whole text is one word, as it is with SentencePiece models. */
typedef struct {
    const ls_bpe *bpe;
    ls_tokens *tokens;
    ls_buffer *scratch;
    size_t run_start;     /* the tokens from here on are not merged yet */
    uint8_t last_byte;    /* of the last token appended */
    bool unknown_pending; /* an unknown token is due, and later ones may still fuse with it */
} word_encoder;

/* Appends an unmerged token. If it cannot merge with the previous one, first merges the run so
 * far. */
static inline void add_symbol(word_encoder *state, int32_t id, ls_span token_string) {
    if (!state->bpe->can_merge_across[state->last_byte][(uint8_t)token_string.text[0]]) {
        apply_merges(state->bpe, state->tokens, state->run_start, state->scratch);
        state->run_start = state->tokens->count;
    }
    state->last_byte = (uint8_t)token_string.text[token_string.bytes - 1];
    ls_tokens_push(state->tokens, id);
}

/* Appends a byte-fallback token or the unknown token. */
static void add_fallback_token(word_encoder *state, int32_t id) {
    add_symbol(state, id, ls_token_string(state->bpe->vocabulary, id));
}

/* Appends the unknown token if one is due. It is delayed so that consecutive unknown characters can
 * share a single one (tokenizer.json's fuse_unk). */
static void add_pending_unknown(word_encoder *state) {
    if (state->unknown_pending)
        add_fallback_token(state, state->bpe->unknown_id);
    state->unknown_pending = false;
}

/* Appends a character that is not in the vocabulary: as byte-fallback tokens if they exist,
 * otherwise as the unknown token. If the model has neither, the character is dropped. */
static void add_unknown_character(word_encoder *state, ls_span character) {
    const ls_bpe *bpe = state->bpe;
    bool has_byte_tokens = true;
    for (size_t i = 0; i < character.bytes; i++)
        has_byte_tokens &= bpe->byte_ids[(uint8_t)character.text[i]] != LS_UNKNOWN_TOKEN;
    if (has_byte_tokens) {
        for (size_t i = 0; i < character.bytes; i++)
            add_fallback_token(state, bpe->byte_ids[(uint8_t)character.text[i]]);
    } else if (bpe->unknown_id != LS_UNKNOWN_TOKEN) {
        if (!bpe->fuse_unknown)
            add_pending_unknown(state);
        state->unknown_pending = true;
    }
}

void ls_bpe_encode(const ls_bpe *bpe, ls_span word, ls_buffer *scratch, ls_tokens *tokens) {
    int32_t id = bpe->ignore_merges ? ls_vocabulary_find(bpe->vocabulary, word) : LS_UNKNOWN_TOKEN;
    if (id != LS_UNKNOWN_TOKEN) {
        ls_tokens_push(tokens, id);
        return;
    }
    word_encoder state = {
        .bpe = bpe, .tokens = tokens, .scratch = scratch, .run_start = tokens->count};
    for (size_t offset = 0; offset < word.bytes;) {
        size_t start = offset;
        int32_t character = ls_next_character(word, &offset);
        ls_span token_string = ls_slice(word, start, offset);
        id = character < CACHED_CHARACTERS ? bpe->character_ids[character]
                                           : ls_vocabulary_find(bpe->vocabulary, token_string);
        if (id == LS_UNKNOWN_TOKEN) {
            add_unknown_character(&state, token_string);
        } else {
            add_pending_unknown(&state);
            add_symbol(&state, id, token_string);
        }
    }
    add_pending_unknown(&state);
    apply_merges(bpe, tokens, state.run_start, scratch);
}

/* Returns whether `id` is a control token that BPE produced from the token's own spelling. The
 * unknown token and the byte-fallback tokens may be special too, but they stand for other
 * characters, so they do not count. */
static bool is_control_from_text(const ls_bpe *bpe, const bool *is_control, int32_t id) {
    if (!is_control[id] || id == bpe->unknown_id)
        return false;
    for (int byte = 0; byte < LS_COUNT(bpe->byte_ids); byte++)
        if (id == bpe->byte_ids[byte])
            return false;
    return true;
}

void ls_bpe_split_control_tokens(const ls_bpe *bpe, const bool *is_control, size_t first,
                                 ls_buffer *scratch, ls_tokens *tokens) {
    while (first < tokens->count && !is_control_from_text(bpe, is_control, tokens->ids[first]))
        first++;
    size_t count = tokens->count - first;
    if (!count)
        return;
    int32_t *ids = ls_copy(tokens->ids + first, count, sizeof *ids);
    tokens->count = first;
    for (size_t i = 0; i < count; i++) {
        if (!is_control_from_text(bpe, is_control, ids[i])) {
            ls_tokens_push(tokens, ids[i]);
            continue;
        }
        ls_span token_string = ls_token_string(bpe->vocabulary, ids[i]);
        for (size_t begin = 0, end = 0; begin < token_string.bytes; begin = end) {
            ls_next_character(token_string, &end);
            ls_bpe_encode(bpe, ls_slice(token_string, begin, end), scratch, tokens);
        }
    }
    free(ids);
}
