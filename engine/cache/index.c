#include "engine/cache/index.h"

#include <stdlib.h>

#include "base/host.h"

LIST_HEAD(nodes, ls_node);

struct ls_index {
    struct nodes *buckets, unused;
    size_t bucket_count;
    int tables;
    uint64_t hash_key;
};

ls_index *ls_index_create(size_t buckets, int tables, uint64_t hash_key) {
    ls_index *index = ls_alloc(1, sizeof *index);
    *index = (ls_index){ls_alloc(buckets, sizeof(struct nodes)), {NULL}, buckets, tables, hash_key};
    return index;
}

static void free_nodes(struct nodes *list) {
    for (ls_node *node = LIST_FIRST(list), *next; node; node = next) {
        next = LIST_NEXT(node, chain);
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

static struct nodes *bucket_of(const ls_index *index, ls_node_key key) {
    uint64_t hash = ls_mix(index->hash_key ^ key.space.words[0]) ^ key.space.words[1];
    hash = ls_mix(hash) ^ (uintptr_t)key.parent;
    for (int i = 0; i < LS_PAGE_TOKENS; i += 2)
        hash = ls_mix(hash) ^ ((uint64_t)key.tokens[i] << 32 | (uint32_t)key.tokens[i + 1]);
    return &index->buckets[ls_mix(hash) % index->bucket_count];
}

ls_node *ls_index_find(const ls_index *index, ls_node_key key) {
    ls_node *node = NULL;
    LIST_FOREACH (node, bucket_of(index, key), chain)
        if (node->parent == key.parent && node->cp_rank == key.cp_rank &&
            memcmp(&node->space, &key.space, sizeof key.space) == 0 &&
            memcmp(node->tokens, key.tokens, sizeof node->tokens) == 0)
            break;
    return node;
}

static ls_node *add_node(ls_index *index, ls_node_key key) {
    ls_node *node = LIST_FIRST(&index->unused);
    if (node)
        LIST_REMOVE(node, chain);
    else
        node = ls_alloc(1, sizeof *node + index->tables * sizeof(ls_place));
    *node = (ls_node){.space = key.space, .parent = key.parent, .cp_rank = key.cp_rank};
    memcpy(node->tokens, key.tokens, sizeof node->tokens);
    for (int table = 0; table < index->tables; table++)
        node->places[table] = (ls_place){.node = node, .page = LS_NO_PAGE, .host_page = LS_NO_PAGE};
    if (key.parent)
        key.parent->users++;
    struct nodes *bucket = bucket_of(index, key);
    LIST_INSERT_HEAD(bucket, node, chain);
    return node;
}

ls_node *ls_index_use(ls_index *index, ls_node_key key) {
    ls_node *node = ls_index_find(index, key);
    node = node ? node : add_node(index, key);
    node->users++;
    return node;
}

void ls_index_leave(ls_index *index, ls_node *node) {
    for (; node && --node->users == 0; node = node->parent) {
        LIST_REMOVE(node, chain);
        LIST_INSERT_HEAD(&index->unused, node, chain);
    }
}
