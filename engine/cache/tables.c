#include "engine/cache/tables.h"

/* An 8-bit block is a little more than half of one twice as wide, and still counts as half. */
static int blocks_a_plane(const ls_class classes[LS_CLASSES], int kind) {
    size_t own_bytes = classes[kind].block_bytes;
    size_t other_bytes = classes[!kind].layers > 0 ? classes[!kind].block_bytes : 0;
    return own_bytes ? (int)LS_MAX((other_bytes + own_bytes / 8) / own_bytes, 1) : 1;
}

static int tables_of(const ls_class classes[LS_CLASSES], int kind, int planes) {
    return LS_CEIL_DIV(classes[kind].layers, planes * blocks_a_plane(classes, kind));
}

ls_geometry ls_choose_geometry(const ls_class classes[LS_CLASSES], int window, int context_tokens) {
    ls_geometry best = {.classes = {classes[0], classes[1]}};
    for (int kind = 0; kind < LS_CLASSES; kind++)
        if (classes[kind].layers > 0)
            best.plane_bytes =
                LS_MAX(best.plane_bytes, classes[kind].block_bytes * blocks_a_plane(classes, kind));
    int64_t least_planes = INT64_MAX;
    for (int planes = LS_MAX(classes[0].layers, classes[1].layers); planes > 0; planes--) {
        int full_tables = tables_of(classes, LS_FULL_CLASS, planes);
        ls_tables tables = {full_tables + tables_of(classes, LS_WINDOW_CLASS, planes), full_tables,
                            window};
        int64_t all_planes = planes * ls_sequence_pages(&tables, 1, context_tokens);
        /* More tables are more work for the scheduler, so they have to save something real. */
        if (tables.count <= LS_MAX_TABLES && all_planes < least_planes - least_planes / 50) {
            least_planes = all_planes;
            best.tables = tables;
            best.planes = planes;
        }
    }
    return best;
}

ls_layer_place ls_place_layer(const ls_geometry *geometry, int kind, int index) {
    int blocks = blocks_a_plane(geometry->classes, kind), plane = index / blocks;
    int first_table = kind == LS_FULL_CLASS ? 0 : geometry->tables.full_tables;
    return (ls_layer_place){first_table + plane / geometry->planes, plane % geometry->planes,
                            index % blocks * geometry->classes[kind].block_bytes};
}

int64_t ls_sequence_pages(const ls_tables *tables, int cp_size, int tokens) {
    int pages = ls_pages_for(tokens), window_pages = LS_MIN(pages, ls_window_pages(tables));
    return (int64_t)tables->full_tables * LS_CEIL_DIV(pages, cp_size) +
           (int64_t)(tables->count - tables->full_tables) * LS_CEIL_DIV(window_pages, cp_size);
}
