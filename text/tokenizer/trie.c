#include "text/tokenizer/trie.h"

#include <stdlib.h>

#include "base/numbers.h"

/* A longer token is left out, which bounds the depth of the trie. Shorter ones spell its text. */
enum { MAX_TOKEN_BYTES = 1024 };

/* The classes of ASCII. Characters share one if patterns seldom tell them apart. The brackets of
 * markers come last, so that a slice of the text before a marker gives up those, and no others. */
// clang-format off
static const char *const ascii_classes[] = {
    "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "0123456789",
    " ", "\t", "\n", "\r", "\"", "\\", "_", "-", ".", "/", ":", ",", "@", "+", "=", "'", "*", "%", "~",
    "()", "!$&;", "#?", "^`|", "[]{}", "<>"};
// clang-format on
enum {
    CLASS_NON_ASCII = LS_COUNT(ascii_classes),
    CLASS_NON_ASCII_SPACE,
    CLASS_OTHER, /* control characters and broken UTF-8, which ls_classes_within never returns */
};
_Static_assert(1U << (CLASS_OTHER + 1) == LS_CLASS_LEADING_SPACE, "each class has a bit");

/* The white space beyond ASCII, of Unicode and of ECMA-262. */
static const ls_code_range space_ranges[] = {{0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680},
                                             {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f},
                                             {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
static const ls_character_set spaces = {space_ranges, LS_COUNT(space_ranges)};

static int class_of(int32_t character) {
    if (character >= 0x80)
        return ls_character_set_contains(spaces, character) ? CLASS_NON_ASCII_SPACE
                                                            : CLASS_NON_ASCII;
    for (int i = 0; character && i < LS_COUNT(ascii_classes); i++)
        if (strchr(ascii_classes[i], character))
            return i;
    return CLASS_OTHER;
}

ls_classes ls_classes_of_bytes(ls_byte_set bytes) {
    ls_classes classes =
        bytes.words[2] || bytes.words[3] ? 1U << CLASS_NON_ASCII | 1U << CLASS_NON_ASCII_SPACE : 0;
    for (int word = 0; word < 2; word++)
        for (uint64_t rest = bytes.words[word]; rest; rest &= rest - 1)
            classes |= 1U << class_of(64 * word + __builtin_ctzll(rest));
    return ls_bytes_has(&bytes, ' ') ? classes | LS_CLASS_LEADING_SPACE : classes;
}

/* Returns the classes that have a character from `first` to `last`, which are beyond ASCII. */
static ls_classes classes_in_gap(int32_t first, int32_t last) {
    ls_classes classes = 0;
    int32_t others = last - first + 1 - LS_MAX(0, LS_MIN(last, 0xdfff) - LS_MAX(first, 0xd800) + 1);
    for (const ls_code_range *range = space_ranges; range < space_ranges + spaces.count; range++) {
        int32_t overlap = LS_MIN(last, range->last) - LS_MAX(first, range->first) + 1;
        if (overlap > 0) {
            classes |= 1U << CLASS_NON_ASCII_SPACE;
            others -= overlap;
        }
    }
    return others > 0 ? classes | 1U << CLASS_NON_ASCII : classes;
}

ls_classes ls_classes_within(ls_character_set set) {
    ls_classes lacking = 1U << CLASS_OTHER | LS_CLASS_LEADING_SPACE;
    for (int i = 0; i < LS_COUNT(ascii_classes); i++)
        for (const char *member = ascii_classes[i]; *member && !(lacking >> i & 1); member++)
            lacking |= (ls_classes)!ls_character_set_contains(set, *member) << i;
    int32_t gap_start = 0x80;
    for (int i = 0; i < set.count; i++) {
        lacking |= classes_in_gap(gap_start, set.ranges[i].first - 1);
        gap_start = LS_MAX(gap_start, set.ranges[i].last + 1);
    }
    return ~(lacking | classes_in_gap(gap_start, 0x10ffff));
}

/* A token while the trie is built. */
typedef struct {
    ls_span spelling;
    int32_t id;
    ls_classes classes;
    int characters;
} trie_entry;

static void append_spelling(ls_token_trie *trie, const ls_tokenizer *tokenizer, int32_t id) {
    size_t start = trie->spellings.bytes;
    if (ls_tokenizer_is_special(tokenizer, id)) {
        char bytes[] = {(char)LS_SPECIAL_PREFIX, (char)(id >> 16), (char)(id >> 8), (char)id};
        ls_append(&trie->spellings, (ls_span){bytes, LS_SPECIAL_BYTES});
        return;
    }
    ls_tokenizer_token_bytes(tokenizer, id, &trie->spellings);
    ls_span bytes = ls_slice(ls_contents(&trie->spellings), start, trie->spellings.bytes);
    if (bytes.bytes > MAX_TOKEN_BYTES || memchr(bytes.text, LS_SPECIAL_PREFIX, bytes.bytes))
        trie->spellings.bytes = start;
    else if (bytes.bytes == 1)
        ls_bytes_add(&trie->single_bytes, (uint8_t)bytes.text[0]);
}

/* Counts and classifies a token's characters. An unfinished last one counts as any other beyond
 * ASCII, provided that single bytes can finish it. */
static void classify(const ls_token_trie *trie, const uint8_t *ascii_class, trie_entry *entry) {
    bool has_all_continuation_bytes = trie->single_bytes.words[0x80 / 64] == UINT64_MAX;
    for (size_t i = 0; i < entry->spelling.bytes; i++)
        if (!ls_bytes_has(&trie->single_bytes, (uint8_t)entry->spelling.text[i]))
            entry->classes |= 1U << CLASS_OTHER;
    if (entry->spelling.text[0] == ' ') {
        entry->classes |= LS_CLASS_LEADING_SPACE;
        entry->characters++;
    }
    for (size_t offset = (size_t)entry->characters, expected; offset < entry->spelling.bytes;
         entry->characters++) {
        ls_span rest = ls_slice(entry->spelling, offset, entry->spelling.bytes);
        size_t valid = ls_utf8_check_first_character(rest, &expected);
        if (!valid || valid < expected) {
            bool is_unfinished = valid == rest.bytes && has_all_continuation_bytes;
            entry->classes |= 1U << (is_unfinished ? CLASS_NON_ASCII : CLASS_OTHER);
            offset = entry->spelling.bytes;
        } else {
            int32_t character = ls_next_character(entry->spelling, &offset);
            entry->classes |=
                1U << (character < 0x80 ? ascii_class[character] : class_of(character));
        }
    }
}

static void add_to_bitmaps(ls_token_trie *trie, const trie_entry *entry) {
    int word = entry->id / 32;
    uint32_t bit = 1U << entry->id % 32;
    for (ls_classes rest = entry->classes; rest; rest &= rest - 1)
        trie->with_class[__builtin_ctz(rest) * trie->word_count + word] |= bit;
    for (int n = LS_MIN(entry->characters, LS_LENGTH_BITMAPS); n <= LS_LENGTH_BITMAPS; n++)
        trie->up_to_length[n * trie->word_count + word] |= bit;
}

static int compare_entries(const void *first, const void *second) {
    ls_span a = ((const trie_entry *)first)->spelling, b = ((const trie_entry *)second)->spelling;
    int order = memcmp(a.text, b.text, LS_MIN(a.bytes, b.bytes));
    return order ? order : (int)a.bytes - (int)b.bytes;
}

/* Returns the end of the entries that go into the same child as `begin`, for a parent at `depth`.
 */
static const trie_entry *end_of_child(const trie_entry *begin, const trie_entry *end,
                                      size_t depth) {
    const trie_entry *entry = begin + 1;
    while (entry < end && entry->spelling.bytes > depth + 1 &&
           entry->spelling.text[depth] == begin->spelling.text[depth])
        entry++;
    return entry;
}

/* Fills in a node from the sorted entries that begin with its `depth` bytes. */
static void build_node(ls_token_trie *trie, size_t index, const trie_entry *begin,
                       const trie_entry *end, size_t depth) {
    ls_trie_node node = {.token = -1, .first_child = (uint32_t)trie->node_count};
    for (const trie_entry *entry = begin; entry < end; entry++) {
        node.classes |= entry->classes;
        node.characters = LS_MIN(LS_MAX(node.characters, entry->characters), UINT8_MAX);
    }
    if (depth)
        node.byte = (uint8_t)begin->spelling.text[depth - 1];
    if (depth && begin->spelling.bytes == depth)
        node.token = begin++->id;
    for (const trie_entry *entry = begin; entry < end && node.child_count < UINT16_MAX;
         entry = end_of_child(entry, end, depth))
        node.child_count++;
    trie->node_count += node.child_count;
    trie->nodes = ls_reserve(trie->nodes, &trie->node_capacity, trie->node_count, sizeof node);
    trie->nodes[index] = node;
    for (size_t child = 0; child < node.child_count; child++) {
        const trie_entry *child_end = end_of_child(begin, end, depth);
        build_node(trie, node.first_child + child, begin, child_end, depth + 1);
        begin = child_end;
    }
}

ls_token_trie *ls_token_trie_create(const ls_tokenizer *tokenizer, int token_count) {
    ls_token_trie *trie = ls_alloc(1, sizeof *trie);
    trie->token_count = token_count;
    trie->word_count = LS_CEIL_DIV(token_count, 32);
    trie->offsets = ls_alloc((size_t)token_count + 1, sizeof *trie->offsets);
    trie->with_class = ls_alloc(LS_CLASS_COUNT * trie->word_count, sizeof(uint32_t));
    trie->up_to_length = ls_alloc((LS_LENGTH_BITMAPS + 1) * trie->word_count, sizeof(uint32_t));
    for (int32_t id = 0; id < token_count; id++) {
        append_spelling(trie, tokenizer, id);
        trie->offsets[id + 1] = (uint32_t)trie->spellings.bytes;
    }
    uint8_t ascii_class[0x80];
    for (int character = 0; character < 0x80; character++)
        ascii_class[character] = (uint8_t)class_of(character);

    trie_entry *entries = ls_alloc((size_t)token_count, sizeof *entries), *end = entries;
    for (int32_t id = 0; id < token_count; id++) {
        *end = (trie_entry){.spelling = ls_token_spelling(trie, id), .id = id};
        if (!end->spelling.bytes)
            continue;
        trie->longest_bytes = LS_MAX(trie->longest_bytes, (int)end->spelling.bytes);
        classify(trie, ascii_class, end);
        add_to_bitmaps(trie, end++);
    }
    qsort(entries, (size_t)(end - entries), sizeof *entries, compare_entries);
    trie->node_count = 1;
    build_node(trie, 0, entries, end, 0);
    free(entries);
    return trie;
}

void ls_token_trie_destroy(ls_token_trie *trie) {
    if (!trie)
        return;
    free(trie->nodes);
    free(trie->spellings.text);
    free(trie->offsets);
    free(trie->with_class);
    free(trie->up_to_length);
    free(trie);
}

const ls_trie_node *ls_token_trie_find(const ls_token_trie *trie, ls_span path) {
    const ls_trie_node *node = trie->nodes;
    for (size_t i = 0; node && i < path.bytes; i++) {
        const ls_trie_node *children = trie->nodes + node->first_child, *found = NULL;
        /* Of siblings with equal bytes, the last has the children. */
        for (int child = 0; child < node->child_count; child++)
            if (children[child].byte == (uint8_t)path.text[i])
                found = &children[child];
        node = found;
    }
    return node;
}
