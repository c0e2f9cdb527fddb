#include "engine/cache/tables.h"

/* How many of this class's blocks are as large as one of the other class's; at least 1. With its
 * scales, an 8-bit block is a little more than half of one twice as wide, and still counts as half.
 */
static int blocks_per_plane(const ls_layer_class classes[LS_CLASSES], int kind) {
    size_t own_bytes = classes[kind].block_bytes;
    const ls_layer_class *other = &classes[kind == LS_FULL_CLASS ? LS_WINDOW_CLASS : LS_FULL_CLASS];
    size_t other_bytes = other->layers > 0 ? other->block_bytes : 0;
    return own_bytes ? (int)LS_MAX((other_bytes + own_bytes / 8) / own_bytes, 1) : 1;
}

static int count_tables(const ls_layer_class classes[LS_CLASSES], int kind, int planes) {
    return LS_CEIL_DIV(classes[kind].layers, planes * blocks_per_plane(classes, kind));
}

ls_geometry ls_choose_geometry(const ls_layer_class classes[LS_CLASSES], int window,
                               int context_tokens) {
    ls_geometry best = {.classes = {classes[0], classes[1]}};
    for (int kind = 0; kind < LS_CLASSES; kind++)
        if (classes[kind].layers > 0)
            best.plane_bytes = LS_MAX(best.plane_bytes,
                                      classes[kind].block_bytes * blocks_per_plane(classes, kind));
    int64_t least_planes = INT64_MAX;
    for (int planes = LS_MAX(classes[0].layers, classes[1].layers); planes > 0; planes--) {
        int full_tables = count_tables(classes, LS_FULL_CLASS, planes);
        int window_tables = count_tables(classes, LS_WINDOW_CLASS, planes);
        ls_tables tables = {
            .count = full_tables + window_tables, .full_tables = full_tables, .window = window};
        int64_t sequence_planes = planes * ls_sequence_pages(&tables, 1, context_tokens);
        /* More tables are more work for the scheduler, so they have to save at least 2%. */
        if (tables.count <= LS_MAX_TABLES && sequence_planes < least_planes - least_planes / 50) {
            least_planes = sequence_planes;
            best.tables = tables;
            best.planes = planes;
        }
    }
    return best;
}

ls_layer_place ls_place_layer(const ls_geometry *geometry, int kind, int index) {
    int blocks = blocks_per_plane(geometry->classes, kind);
    int plane = index / blocks; /* counted through all tables of the class */
    int first_table = kind == LS_FULL_CLASS ? 0 : geometry->tables.full_tables;
    return (ls_layer_place){.table = first_table + plane / geometry->planes,
                            .plane = plane % geometry->planes,
                            .offset_bytes = index % blocks * geometry->classes[kind].block_bytes};
}

int64_t ls_sequence_pages(const ls_tables *tables, int cp_size, int tokens) {
    int pages = ls_pages_for(tokens), window_pages = LS_MIN(pages, ls_window_pages(tables));
    return (int64_t)tables->full_tables * LS_CEIL_DIV(pages, cp_size) +
           (int64_t)(tables->count - tables->full_tables) * LS_CEIL_DIV(window_pages, cp_size);
}
