/* Packs a model's layers into KV cache pages of one size. Layers are of two classes: full attention
 * and sliding window. A block is one layer's keys and values for one KV head and one page of
 * tokens. For each KV head, a page is divided into equal planes, each of which holds one block, or
 * several of the class with the smaller blocks. A class that needs more planes than a page has gets
 * several page tables; those of the full-attention class come first. */
#include "engine/cache/tables.h"

/* Returns how many blocks of this class share a plane: as many as fit into one block of the other
 * class, and at least 1. The eighth of slack lets an 8-bit block, which its scales make a little
 * larger, still count as half of a block twice as wide. */
static int blocks_per_plane(const ls_layer_class classes[LS_ATTENTION_KINDS], int layer_class) {
    size_t own_bytes = classes[layer_class].block_bytes;
    const ls_layer_class *other =
        &classes[layer_class == LS_FULL_ATTENTION ? LS_SLIDING_WINDOW : LS_FULL_ATTENTION];
    size_t other_bytes = other->layers > 0 ? other->block_bytes : 0;
    return own_bytes ? (int)LS_MAX((other_bytes + own_bytes / 8) / own_bytes, 1) : 1;
}

static int planes_per_layer(const ls_layer_class *layer_class) {
    return LS_MAX(layer_class->head_ratio, 1);
}

/* Returns how many of the class's layers fit into a page that has `planes` planes. */
static int layers_per_page(const ls_layer_class classes[LS_ATTENTION_KINDS], int layer_class,
                           int planes) {
    return planes / planes_per_layer(&classes[layer_class]) *
           blocks_per_plane(classes, layer_class);
}

/* Returns the page tables that the class's layers need if a page has `planes` planes. */
static int count_tables(const ls_layer_class classes[LS_ATTENTION_KINDS], int layer_class,
                        int planes) {
    int layers = classes[layer_class].layers;
    return layers ? LS_CEIL_DIV(layers, layers_per_page(classes, layer_class, planes)) : 0;
}

ls_geometry ls_choose_geometry(const ls_layer_class classes[LS_ATTENTION_KINDS], int window_tokens,
                               int context_tokens) {
    ls_geometry best = {.classes = {classes[LS_FULL_ATTENTION], classes[LS_SLIDING_WINDOW]}};
    int fewest_planes = 1, most_planes = 0;
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++) {
        if (classes[kind].layers == 0)
            continue;
        best.plane_bytes =
            LS_MAX(best.plane_bytes, classes[kind].block_bytes * blocks_per_plane(classes, kind));
        fewest_planes = LS_MAX(fewest_planes, planes_per_layer(&classes[kind]));
        most_planes = LS_MAX(most_planes, classes[kind].layers * planes_per_layer(&classes[kind]));
    }
    int64_t least_sequence_planes = INT64_MAX;
    for (int planes_per_page = most_planes; planes_per_page >= fewest_planes; planes_per_page--) {
        int full_attention_tables = count_tables(classes, LS_FULL_ATTENTION, planes_per_page);
        int window_tables = count_tables(classes, LS_SLIDING_WINDOW, planes_per_page);
        ls_tables tables = {.count = full_attention_tables + window_tables,
                            .full_attention_tables = full_attention_tables,
                            .window_tokens = window_tokens};
        int64_t sequence_planes =
            planes_per_page * ls_kv_pages(&tables, /* cp_size */ 1, context_tokens);
        /* More tables are more work for the scheduler, so they have to save at least 2%. */
        if (tables.count <= LS_MAX_TABLES &&
            sequence_planes < least_sequence_planes - least_sequence_planes / 50) {
            least_sequence_planes = sequence_planes;
            best.tables = tables;
            best.planes = planes_per_page;
        }
    }
    return best;
}

ls_layer_place ls_place_layer(const ls_geometry *geometry, int layer_class, int index_in_class) {
    int plane_blocks = blocks_per_plane(geometry->classes, layer_class);
    int page_layers = layers_per_page(geometry->classes, layer_class, geometry->planes);
    int index_in_page = index_in_class % page_layers;
    int first_table = layer_class == LS_FULL_ATTENTION ? 0 : geometry->tables.full_attention_tables;
    return (ls_layer_place){
        .table = first_table + index_in_class / page_layers,
        .plane = index_in_page / plane_blocks * planes_per_layer(&geometry->classes[layer_class]),
        .offset_bytes = index_in_class % plane_blocks * geometry->classes[layer_class].block_bytes};
}

void ls_make_room_for_state(ls_geometry *geometry, int kv_heads, int tiles) {
    ls_page_pool pool = {.planes = geometry->planes * kv_heads,
                         .block_bytes = geometry->plane_bytes};
    geometry->tables.state_pages =
        LS_MAX(geometry->tables.state_pages, ls_state_pages(pool, tiles));
}

int64_t ls_kv_pages(const ls_tables *tables, int cp_size, int token_count) {
    int pages = ls_pages_for_tokens(token_count);
    int window_pages = LS_MIN(pages, ls_pages_per_window(tables));
    return (int64_t)tables->full_attention_tables * LS_CEIL_DIV(pages, cp_size) +
           (int64_t)(tables->count - tables->full_attention_tables) *
               LS_CEIL_DIV(window_pages, cp_size);
}
