/* The prefix cache's radix tree, with one node for each filled page of tokens. A node's children
 * are found through one hash table, and a hit compares the tokens themselves, so a hash collision
 * cannot return the wrong page.
 *
 * Nodes are reference-counted by their pages, their children and the sequences that end at them. So
 * the end of a long prefix is still found after a sliding window has released its beginning.
 *
 * In a model with recurrent states, a node may also have a snapshot (snapshots.h). A leaf may then
 * stand for a partly filled page, to hold the state at which a sequence stopped. */
#ifndef LOCKSTEP_ENGINE_CACHE_PREFIX_TREE_H
#define LOCKSTEP_ENGINE_CACHE_PREFIX_TREE_H

#include <sys/queue.h>

#include "kernels/operands.h"

enum { LS_NO_PAGE = -1 };

/* Keeps tenants apart: only sequences of the same namespace share nodes. */
typedef struct {
    uint64_t words[2];
} ls_namespace;

typedef struct ls_prefix_node ls_prefix_node;

/* Where one page is cached: one page table's keys and values for a node's tokens, or a part of its
 * snapshot. pool.c maintains it. */
typedef struct ls_cache_entry {
    ls_prefix_node *node;
    int32_t page, host_page;              /* either or both may be LS_NO_PAGE */
    TAILQ_ENTRY(ls_cache_entry) host_lru; /* in the list of entries that have a host page */
} ls_cache_entry;

static inline ls_cache_entry ls_empty_entry(ls_prefix_node *node) {
    return (ls_cache_entry){.node = node, .page = LS_NO_PAGE, .host_page = LS_NO_PAGE};
}

/* Whether the entry's page is on the device, or with `include_host` on the device or the host. */
static inline bool ls_entry_is_cached(const ls_cache_entry *entry, bool include_host) {
    return entry->page != LS_NO_PAGE || (include_host && entry->host_page != LS_NO_PAGE);
}

typedef struct {
    ls_namespace name_space;
    ls_prefix_node *parent; /* NULL for a sequence's first page */
    const int32_t *tokens;
    int token_count; /* LS_PAGE_TOKENS, unless the page is partly filled */
    int cp_rank;     /* the context-parallel rank that stores the node's pages */
} ls_prefix_key;

struct ls_prefix_node {
    ls_namespace name_space;
    ls_prefix_node *parent;
    int32_t tokens[LS_PAGE_TOKENS];
    int cp_rank;
    int ref_count, child_count;
    uint16_t partial_child_lengths; /* bit n is set if it has ever had a child of only n tokens */
    uint8_t token_count;
    bool snapshot_is_expendable;
    int snapshot_pages;              /* on the device and on the host */
    ls_cache_entry *snapshot;        /* [ls_state_page_count]; NULL once it has no pages left */
    LIST_ENTRY(ls_prefix_node) link; /* in its hash bucket, or in the list of unused nodes */
    ls_cache_entry entries[];        /* one for each of a sequence's page tables */
};

typedef struct ls_prefix_tree ls_prefix_tree;

/* Each node will have an entry for each of a sequence's `table_count` page tables. `buckets` is the
 * size of the hash table. `hash_key` must be secret, so that nobody can craft prompts that all fall
 * into one bucket. */
ls_prefix_tree *ls_prefix_tree_create(size_t buckets, int table_count, uint64_t hash_key);
void ls_prefix_tree_destroy(ls_prefix_tree *tree);

/* Returns NULL on a miss. */
ls_prefix_node *ls_prefix_tree_find(const ls_prefix_tree *tree, ls_prefix_key key);
/* Finds or adds the node, and gives the caller a reference to it. */
ls_prefix_node *ls_prefix_tree_acquire(ls_prefix_tree *tree, ls_prefix_key key);
/* Drops a reference. A node without any is removed, and releases its parent. Accepts NULL. */
void ls_prefix_tree_release(ls_prefix_tree *tree, ls_prefix_node *node);

/* Each page that an entry points to, on the device or the host, holds a reference to its node.
 * These add and drop one. A snapshot's entries are freed with its last page, so `entry` must not be
 * used after the second. */
void ls_prefix_tree_retain_page(const ls_prefix_tree *tree, ls_cache_entry *entry);
void ls_prefix_tree_release_page(ls_prefix_tree *tree, ls_cache_entry *entry);

#endif
