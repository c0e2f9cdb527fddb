/* The vocabulary as grammars see it: a trie of the tokens' bytes, and bitmaps that select tokens by
 * their length and by the classes of their characters.
 *
 * A special token is spelled as LS_SPECIAL_PREFIX and its id. UTF-8 never has that byte, so no text
 * can match a special token. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_TRIE_H
#define LOCKSTEP_TEXT_TOKENIZER_TRIE_H

#include "text/tokenizer/byte_set.h"
#include "text/tokenizer/tokenizer.h"
#include "text/unicode.h"

enum {
    LS_SPECIAL_PREFIX = 0xff,
    LS_SPECIAL_BYTES = 4,   /* the prefix, and the id with its highest byte first */
    LS_LENGTH_BITMAPS = 32, /* there is a bitmap for each shorter length */
    LS_CLASS_COUNT = 32,
};

/* A set of character classes, with a bit for each. The classes are a fixed partition of Unicode:
 * lower-case letters, digits, the space, and so on. */
typedef uint32_t ls_classes;
#define LS_CLASS_LOWER_CASE 1U
/* A space that begins a token has a class of its own, since so many words have one. */
#define LS_CLASS_LEADING_SPACE (1U << 31)

/* A node stands for the bytes on the path to it. Its summary covers its own token and all those
 * below it. Tokens with equal bytes are siblings, of which only one has children. */
typedef struct {
    int32_t token; /* or -1 */
    uint32_t first_child;
    ls_classes classes; /* summary: the classes that occur in the tokens */
    uint16_t child_count;
    uint8_t byte;
    uint8_t characters; /* summary: the length of the longest token, or 255 if that is more */
} ls_trie_node;

typedef struct {
    ls_trie_node *nodes; /* the root is the first; a node's children are adjacent */
    size_t node_count, node_capacity;
    int token_count;   /* one more than the highest id */
    int word_count;    /* of a bitmap over the tokens */
    int longest_bytes; /* of any token */
    ls_buffer spellings;
    uint32_t *offsets;        /* [token_count + 1]: into `spellings` */
    ls_byte_set single_bytes; /* the bytes that are tokens on their own */
    uint32_t *with_class; /* [LS_CLASS_COUNT]: bitmaps of the tokens that have such a character */
    /* [LS_LENGTH_BITMAPS + 1]: bitmap n has the tokens of up to n characters. The last one has
     * those of any length. */
    uint32_t *up_to_length;
} ls_token_trie;

/* Returns the tokenizer's trie, which the first call builds. Threads may share it. */
const ls_token_trie *ls_tokenizer_trie(const ls_tokenizer *tokenizer);

ls_token_trie *ls_token_trie_create(const ls_tokenizer *tokenizer, int token_count);
/* Accepts NULL. */
void ls_token_trie_destroy(ls_token_trie *trie);

/* Returns a token's bytes in the trie. They are empty if no grammar can allow the token. */
static inline ls_span ls_token_spelling(const ls_token_trie *trie, int32_t id) {
    if (id < 0 || id >= trie->token_count)
        return ls_span_of("");
    return ls_slice(ls_contents(&trie->spellings), trie->offsets[id], trie->offsets[id + 1]);
}

/* Returns the node at the end of a path, or NULL if no token begins with those bytes. */
const ls_trie_node *ls_token_trie_find(const ls_token_trie *trie, ls_span path);

/* Returns the classes of all the characters that could have one of the bytes. */
ls_classes ls_classes_of_bytes(ls_byte_set bytes);
/* Returns the classes that lie wholly within the set, whose ranges must not touch each other. */
ls_classes ls_classes_within(ls_character_set set);

#endif
