/* Tests how layers are packed into cache pages, for seeded random sizes of the two classes. */
#include "engine/cache/tables.h"
#include "tests/support/suite.h"

enum { TRIALS = 500, MOST_LAYERS = 60 };

/* The planes, and the bytes in each of them, that a layer takes in the pages of its table. */
typedef struct {
    ls_layer_place place;
    int planes;
    size_t bytes;
} layer_extent;

static bool overlap(layer_extent a, layer_extent b) {
    return a.place.table == b.place.table && a.place.plane < b.place.plane + b.planes &&
           b.place.plane < a.place.plane + a.planes &&
           a.place.offset_bytes < b.place.offset_bytes + b.bytes &&
           b.place.offset_bytes < a.place.offset_bytes + a.bytes;
}

static void check_places(const ls_geometry *geometry, int trial) {
    layer_extent extents[LS_ATTENTION_KINDS * MOST_LAYERS];
    int count = 0;
    for (int kind = 0; kind < LS_ATTENTION_KINDS; kind++)
        for (int index = 0; index < geometry->classes[kind].layers; index++) {
            layer_extent own = {ls_place_layer(geometry, kind, index),
                                LS_MAX(geometry->classes[kind].head_ratio, 1),
                                geometry->classes[kind].block_bytes};
            bool keeps_all_pages = own.place.table < geometry->tables.full_attention_tables;
            bool is_right = own.place.table < geometry->tables.count &&
                            keeps_all_pages == (kind == LS_FULL_ATTENTION) &&
                            own.place.plane + own.planes <= geometry->planes &&
                            own.place.offset_bytes + own.bytes <= geometry->plane_bytes;
            for (int other = 0; other < count; other++)
                is_right &= !overlap(own, extents[other]);
            CHECK(is_right, "trial %d, layer %d of class %d", trial, index, kind);
            extents[count++] = own;
        }
}

static void layers_lie_apart_within_their_pages(void) {
    for (int trial = 0; trial < TRIALS; trial++) {
        ls_layer_class classes[LS_ATTENTION_KINDS] = {
            {.layers = 1 + (int)(ls_random(trial, 0) % 12),
             .block_bytes = 1024 * (1 + ls_random(trial, 1) % 4)},
            {.layers = (int)(ls_random(trial, 2) % (MOST_LAYERS + 1)),
             .block_bytes = 1024 * (1 + ls_random(trial, 3) % 4),
             .head_ratio = (int)(ls_random(trial, 4) % 9)}};
        ls_geometry geometry = ls_choose_geometry(classes, 1024, 64 << ls_random(trial, 5) % 13);
        CU_ASSERT(geometry.tables.count <= LS_MAX_TABLES);
        check_places(&geometry, trial);
    }
}

int main(void) {
    return RUN_SUITE(TEST(layers_lie_apart_within_their_pages));
}
