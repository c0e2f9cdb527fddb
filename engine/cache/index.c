/* The prefix cache's radix tree, with one node for each full page of tokens. All nodes are kept in
 * one hash table, keyed by the tenant's namespace, the parent node and the page's tokens. */
#include "engine/cache/index.h"

#include <stdlib.h>

#include "base/host.h"

LIST_HEAD(node_list, ls_prefix_node);

struct ls_index {
    struct node_list *buckets;
    struct node_list unused; /* removed nodes, kept for reuse */
    size_t bucket_count;
    int tables;
    uint64_t hash_key;
};

ls_index *ls_index_create(size_t buckets, int tables, uint64_t hash_key) {
    ls_index *index = ls_alloc(1, sizeof *index);
    *index = (ls_index){.buckets = ls_alloc(buckets, sizeof(struct node_list)),
                        .bucket_count = buckets,
                        .tables = tables,
                        .hash_key = hash_key};
    return index;
}

static void free_nodes(struct node_list *list) {
    for (ls_prefix_node *node = LIST_FIRST(list), *next; node; node = next) {
        next = LIST_NEXT(node, link);
        free(node);
    }
}

void ls_index_destroy(ls_index *index) {
    for (size_t i = 0; i < index->bucket_count; i++)
        free_nodes(&index->buckets[i]);
    free_nodes(&index->unused);
    free(index->buckets);
    free(index);
}

static struct node_list *bucket_of(const ls_index *index, ls_prefix_key key) {
    uint64_t hash = ls_mix(index->hash_key ^ key.name_space.words[0]) ^ key.name_space.words[1];
    hash = ls_mix(hash) ^ (uintptr_t)key.parent;
    for (int i = 0; i < LS_PAGE_TOKENS; i += 2)
        hash = ls_mix(hash) ^ ((uint64_t)key.tokens[i] << 32 | (uint32_t)key.tokens[i + 1]);
    return &index->buckets[ls_mix(hash) % index->bucket_count];
}

ls_prefix_node *ls_index_find(const ls_index *index, ls_prefix_key key) {
    ls_prefix_node *node = NULL;
    LIST_FOREACH (node, bucket_of(index, key), link)
        if (node->parent == key.parent && node->cp_rank == key.cp_rank &&
            memcmp(&node->name_space, &key.name_space, sizeof key.name_space) == 0 &&
            memcmp(node->tokens, key.tokens, sizeof node->tokens) == 0)
            break;
    return node;
}

/* Inserts a node for `key`, with no cached pages and no references yet. The node holds a reference
 * to its parent. */
static ls_prefix_node *add_node(ls_index *index, ls_prefix_key key) {
    ls_prefix_node *node = LIST_FIRST(&index->unused);
    if (node)
        LIST_REMOVE(node, link);
    else
        node = ls_alloc(1, sizeof *node + index->tables * sizeof(ls_cache_entry));
    *node = (ls_prefix_node){
        .name_space = key.name_space, .parent = key.parent, .cp_rank = key.cp_rank};
    memcpy(node->tokens, key.tokens, sizeof node->tokens);
    for (int table = 0; table < index->tables; table++)
        node->entries[table] =
            (ls_cache_entry){.node = node, .page = LS_NO_PAGE, .host_page = LS_NO_PAGE};
    if (key.parent)
        key.parent->ref_count++;
    struct node_list *bucket = bucket_of(index, key);
    LIST_INSERT_HEAD(bucket, node, link);
    return node;
}

ls_prefix_node *ls_index_acquire(ls_index *index, ls_prefix_key key) {
    ls_prefix_node *node = ls_index_find(index, key);
    if (!node)
        node = add_node(index, key);
    node->ref_count++;
    return node;
}

void ls_index_release(ls_index *index, ls_prefix_node *node) {
    for (; node; node = node->parent) {
        node->ref_count--;
        if (node->ref_count > 0)
            return;
        LIST_REMOVE(node, link);
        LIST_INSERT_HEAD(&index->unused, node, link);
    }
}
