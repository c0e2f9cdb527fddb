/* The prefixes that the cache knows: a tree with a node for each 16 tokens, found by comparing the
 * tokens themselves. A node lasts while it has a page somewhere, a child or another user, so the
 * end of a long prefix is still found when a window has let its beginning go. */
#ifndef LOCKSTEP_ENGINE_CACHE_INDEX_H
#define LOCKSTEP_ENGINE_CACHE_INDEX_H

#include <sys/queue.h>

#include "kernels/operands.h"

enum { LS_NO_PAGE = -1 };

/* Only sequences of one name space share nodes. */
typedef struct {
    uint64_t words[2];
} ls_namespace;

typedef struct ls_node ls_node;

/* Where a node's tokens are cached for one page table. The pool keeps this. */
typedef struct ls_place {
    ls_node *node;
    int32_t page, host_page;
    TAILQ_ENTRY(ls_place) age; /* among those with a host page */
} ls_place;

typedef struct {
    ls_namespace space;
    ls_node *parent; /* NULL for a sequence's first tokens */
    const int32_t *tokens;
    int cp_rank; /* that has its pages */
} ls_node_key;

struct ls_node {
    ls_namespace space;
    ls_node *parent;
    int32_t tokens[LS_PAGE_TOKENS];
    int cp_rank;
    int users;
    LIST_ENTRY(ls_node) chain; /* of its bucket, or of the unused nodes */
    ls_place places[];         /* [table] */
};

typedef struct ls_index ls_index;

/* `hash_key` is secret, so that no prompt can crowd a bucket. */
ls_index *ls_index_create(size_t buckets, int tables, uint64_t hash_key);
void ls_index_destroy(ls_index *index);

/* NULL on a miss. */
ls_node *ls_index_find(const ls_index *index, ls_node_key key);
/* Finds or makes the node, and counts the caller as a user. */
ls_node *ls_index_use(ls_index *index, ls_node_key key);
/* Accepts NULL. */
void ls_index_leave(ls_index *index, ls_node *node);

#endif
