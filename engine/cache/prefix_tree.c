/* The prefix cache's radix tree, with one node for each filled page of tokens. All nodes are kept
 * in one hash table, keyed by the tenant's namespace, the parent node and the page's tokens. A
 * node's `entries` say where its tokens' keys and values are cached, one for each of a sequence's
 * page tables, and `cp_rank` is the context-parallel rank that stores them. */
#include "engine/cache/prefix_tree.h"

#include <stdlib.h>

#include "base/host.h"

LIST_HEAD(node_list, ls_prefix_node);

struct ls_prefix_tree {
    struct node_list *buckets;
    struct node_list unused; /* removed nodes, kept for reuse */
    size_t bucket_count;
    int table_count;
    uint64_t hash_key;
};

ls_prefix_tree *ls_prefix_tree_create(size_t buckets, int table_count, uint64_t hash_key) {
    ls_prefix_tree *tree = ls_alloc(1, sizeof *tree);
    *tree = (ls_prefix_tree){.buckets = ls_alloc(buckets, sizeof(struct node_list)),
                             .bucket_count = buckets,
                             .table_count = table_count,
                             .hash_key = hash_key};
    return tree;
}

static void free_nodes(struct node_list *list) {
    for (ls_prefix_node *node = LIST_FIRST(list), *next; node; node = next) {
        next = LIST_NEXT(node, link);
        free(node->snapshot);
        free(node);
    }
}

void ls_prefix_tree_destroy(ls_prefix_tree *tree) {
    for (size_t i = 0; i < tree->bucket_count; i++)
        free_nodes(&tree->buckets[i]);
    free_nodes(&tree->unused);
    free(tree->buckets);
    free(tree);
}

static struct node_list *bucket_of(const ls_prefix_tree *tree, ls_prefix_key key) {
    uint64_t hash = ls_mix(tree->hash_key ^ key.name_space.words[0]) ^ key.name_space.words[1];
    hash = ls_mix(hash) ^ (uintptr_t)key.parent;
    for (int i = 0; i < key.token_count; i += 2) {
        uint32_t second = i + 1 < key.token_count ? key.tokens[i + 1] : 0;
        hash = ls_mix(hash) ^ ((uint64_t)key.tokens[i] << 32 | second);
    }
    return &tree->buckets[ls_mix(hash) % tree->bucket_count];
}

ls_prefix_node *ls_prefix_tree_find(const ls_prefix_tree *tree, ls_prefix_key key) {
    ls_prefix_node *node = NULL;
    LIST_FOREACH (node, bucket_of(tree, key), link)
        if (node->parent == key.parent && node->cp_rank == key.cp_rank &&
            memcmp(&node->name_space, &key.name_space, sizeof key.name_space) == 0 &&
            node->token_count == key.token_count &&
            memcmp(node->tokens, key.tokens, key.token_count * sizeof *key.tokens) == 0)
            break;
    return node;
}

/* Inserts a node for `key`, with no cached pages and no references yet. The node holds a reference
 * to its parent. */
static ls_prefix_node *add_node(ls_prefix_tree *tree, ls_prefix_key key) {
    ls_prefix_node *node = LIST_FIRST(&tree->unused);
    if (node)
        LIST_REMOVE(node, link);
    else
        node = ls_alloc(1, sizeof *node + tree->table_count * sizeof(ls_cache_entry));
    *node = (ls_prefix_node){.name_space = key.name_space,
                             .parent = key.parent,
                             .cp_rank = key.cp_rank,
                             .token_count = key.token_count};
    memcpy(node->tokens, key.tokens, key.token_count * sizeof *key.tokens);
    for (int table = 0; table < tree->table_count; table++)
        node->entries[table] = ls_empty_entry(node);
    if (key.parent) {
        key.parent->ref_count++;
        key.parent->child_count++;
        if (key.token_count < LS_PAGE_TOKENS)
            key.parent->partial_child_lengths |= 1 << key.token_count;
    }
    struct node_list *bucket = bucket_of(tree, key);
    LIST_INSERT_HEAD(bucket, node, link);
    return node;
}

ls_prefix_node *ls_prefix_tree_acquire(ls_prefix_tree *tree, ls_prefix_key key) {
    ls_prefix_node *node = ls_prefix_tree_find(tree, key);
    if (!node)
        node = add_node(tree, key);
    node->ref_count++;
    return node;
}

void ls_prefix_tree_release(ls_prefix_tree *tree, ls_prefix_node *node) {
    for (; node; node = node->parent) {
        node->ref_count--;
        if (node->ref_count > 0)
            return;
        if (node->parent)
            node->parent->child_count--;
        LIST_REMOVE(node, link);
        LIST_INSERT_HEAD(&tree->unused, node, link);
    }
}

static bool belongs_to_snapshot(const ls_prefix_tree *tree, const ls_cache_entry *entry) {
    for (int table = 0; table < tree->table_count; table++)
        if (entry == &entry->node->entries[table])
            return false;
    return true;
}

void ls_prefix_tree_retain_page(const ls_prefix_tree *tree, ls_cache_entry *entry) {
    entry->node->ref_count++;
    entry->node->snapshot_pages += belongs_to_snapshot(tree, entry);
}

void ls_prefix_tree_release_page(ls_prefix_tree *tree, ls_cache_entry *entry) {
    ls_prefix_node *node = entry->node;
    if (belongs_to_snapshot(tree, entry) && --node->snapshot_pages == 0) {
        free(node->snapshot);
        node->snapshot = NULL;
    }
    ls_prefix_tree_release(tree, node);
}
