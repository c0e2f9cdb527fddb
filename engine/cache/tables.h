/* How a model's layers share pages.
 *
 * Layers with a window and layers without are two classes, since only the first can let old pages
 * go. So that both draw on one pool, every page has the same size, and a class has as many page
 * tables as its layers need pages for 16 tokens. A page is some planes for each KV head, and a
 * plane holds the block of one layer, or of several where a class's heads are narrower. */
#ifndef LOCKSTEP_ENGINE_CACHE_TABLES_H
#define LOCKSTEP_ENGINE_CACHE_TABLES_H

#include "kernels/operands.h"

enum { LS_MAX_TABLES = 16 };
enum { LS_FULL_CLASS, LS_WINDOW_CLASS, LS_CLASSES };

/* A sequence's page tables. The first `full_tables` keep all its pages. */
typedef struct {
    int count, full_tables;
    int window; /* of the others */
} ls_tables;

typedef struct {
    int layers; /* that have a cache of their own */
    size_t block_bytes;
} ls_class;

typedef struct {
    ls_class classes[LS_CLASSES];
    ls_tables tables;
    int planes; /* of a page, for each KV head */
    size_t plane_bytes;
} ls_geometry;

typedef struct {
    int table, plane;
    size_t offset_bytes; /* in the plane */
} ls_layer_place;

/* Chooses the page size that wastes least on a sequence of `context_tokens`. */
ls_geometry ls_choose_geometry(const ls_class classes[LS_CLASSES], int window, int context_tokens);
/* Of the layer that is number `index` in its class. */
ls_layer_place ls_place_layer(const ls_geometry *geometry, int kind, int index);

static inline int ls_pages_for(int tokens) {
    return LS_CEIL_DIV(tokens, LS_PAGE_TOKENS);
}

/* The first page that a table needs for the token at `position`. */
static inline int ls_first_page(const ls_tables *tables, int table, int position) {
    return table < tables->full_tables ? 0
                                       : LS_MAX(position - tables->window + 1, 0) / LS_PAGE_TOKENS;
}

/* With these a windowed table can always go on. A prefill chunk borrows more if there are any. */
static inline int ls_window_pages(const ls_tables *tables) {
    return ls_pages_for(tables->window) + 1;
}

/* What each of a team's `cp_size` must have for a sequence of this length. */
int64_t ls_sequence_pages(const ls_tables *tables, int cp_size, int tokens);

#endif
