/* How a model's layers are laid out in KV cache pages (vLLM's hybrid KV cache groups).
 *
 * Full-attention layers and sliding-window layers form two classes, because only the latter can
 * release old pages. All pages have the same size, so that both classes can use one pool.
 *
 * A block is one layer's keys and values for one KV head and LS_PAGE_TOKENS tokens. A page has a
 * fixed number of planes for each KV head. A plane holds one block, or several if the class has
 * narrower heads than the other. A class whose layers do not fit into one page has several page
 * tables.
 *
 * Linear-attention layers form a third class. They cache no keys or values, but a recurrent state
 * of a fixed size for each sequence. That takes whole pages of the same pool, which two more tables
 * list: one for the live state, and one for a snapshot that a prefill chunk is to write. */
#ifndef LOCKSTEP_ENGINE_CACHE_TABLES_H
#define LOCKSTEP_ENGINE_CACHE_TABLES_H

#include "kernels/recurrent_operands.h"

enum { LS_MAX_TABLES = 16 };
/* The classes of layers. Only the first LS_ATTENTION_KINDS have keys and values. */
enum {
    LS_FULL_ATTENTION,
    LS_SLIDING_WINDOW,
    LS_ATTENTION_KINDS,
    LS_LINEAR_ATTENTION = LS_ATTENTION_KINDS,
    LS_LAYER_KINDS
};
enum { LS_LIVE_STATE_TABLE, LS_SNAPSHOT_TABLE, LS_STATE_TABLES };

/* The page tables that each sequence has. The first `full_attention_tables` of the `count` are for
 * full-attention layers and keep all pages; the others are for sliding-window layers. */
typedef struct {
    int count, full_attention_tables;
    int window_tokens;
    /* The pages that a sequence's recurrent state takes, or 0 if the model has none. States are not
     * striped, so every context-parallel rank has this many. */
    int state_pages;
} ls_tables;

typedef struct {
    int layers; /* not counting those that read another layer's cache */
    size_t block_bytes;
    /* How many of its KV heads a rank may hold for each of the full-attention class; 0 counts as 1.
     * A layer then takes that many consecutive planes. */
    int head_ratio;
} ls_layer_class;

typedef struct {
    ls_layer_class classes[LS_ATTENTION_KINDS];
    ls_tables tables;
    int planes; /* in a page, for each KV head of the full-attention class */
    size_t plane_bytes;
} ls_geometry;

/* Where a layer's blocks are. */
typedef struct {
    int table, plane;
    size_t offset_bytes; /* in the plane */
} ls_layer_place;

/* Chooses the number of planes in a page, and with it the page tables, so that a sequence of
 * `context_tokens` takes the least memory. `window_tokens` is the length of the sliding window. */
ls_geometry ls_choose_geometry(const ls_layer_class classes[LS_ATTENTION_KINDS], int window_tokens,
                               int context_tokens);
/* Returns the page table, plane and offset of a layer. */
ls_layer_place ls_place_layer(const ls_geometry *geometry, int layer_class, int index_in_class);
/* Raises `tables.state_pages` to what one rank needs, which has `kv_heads` KV heads and `tiles`
 * tiles of recurrent state over all its layers. All ranks use the same page ids, so every rank must
 * call this with the sizes of every rank. A rank uses only the first pages, as many as it needs. */
void ls_make_room_for_state(ls_geometry *geometry, int kv_heads, int tiles);

static inline int ls_pages_for_tokens(int token_count) {
    return LS_CEIL_DIV(token_count, LS_PAGE_TOKENS);
}

/* Returns the index of the earliest page that the token at `position` attends to, in a sequence's
 * page table number `table`. The full-attention layers' tables come first, and the sliding-window
 * layers' last. */
static inline int ls_first_attended_page(const ls_tables *tables, int table, int position) {
    if (table < tables->full_attention_tables)
        return 0;
    return LS_MAX(position - tables->window_tokens + 1, 0) / LS_PAGE_TOKENS;
}

/* Returns the index of the earliest page in the sliding window of the token at `position`, or 0 if
 * the model has no sliding-window layers. Their page tables come last. */
static inline int ls_first_window_page(const ls_tables *tables, int position) {
    return ls_first_attended_page(tables, tables->count - 1, position);
}

/* Returns the pages that a sliding-window table needs to decode at any position: a window's worth,
 * and one more as the window straddles pages. A prefill chunk borrows more if they are available.
 */
static inline int ls_pages_per_window(const ls_tables *tables) {
    return ls_pages_for_tokens(tables->window_tokens) + 1;
}

/* Returns the most pages of keys and values, over all its page tables, that a sequence of
 * `token_count` tokens needs on one of `cp_size` context-parallel ranks. */
int64_t ls_kv_pages(const ls_tables *tables, int cp_size, int token_count);

/* Returns the same, with the pages of the sequence's recurrent state. */
static inline int64_t ls_sequence_pages(const ls_tables *tables, int cp_size, int token_count) {
    return ls_kv_pages(tables, cp_size, token_count) + tables->state_pages;
}

#endif
