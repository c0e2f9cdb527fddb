#include "engine/runtime/graphs.h"

#include <stdlib.h>

#include "base/host.h"

ls_graph *ls_capture_graph(ls_graph_cache *cache, ls_device *device, ls_graph_key key,
                           void (*launch)(void *context), void *context, ls_error *error) {
    device->kernels->begin_graph(device);
    launch(context);
    ls_graph *graph = device->kernels->end_graph(device, error);
    if (!graph)
        return NULL;
    cache->items =
        ls_reserve(cache->items, &cache->capacity, cache->count + 1, sizeof *cache->items);
    cache->items[cache->count++] = (ls_keyed_graph){key, graph};
    return graph;
}

static bool keys_equal(ls_graph_key a, ls_graph_key b) {
    return a.rows == b.rows && a.spans == b.spans && a.parts == b.parts && a.filters == b.filters &&
           a.timed == b.timed;
}

ls_graph *ls_find_graph(const ls_graph_cache *cache, ls_graph_key key) {
    for (size_t i = 0; i < cache->count; i++)
        if (keys_equal(cache->items[i].key, key))
            return cache->items[i].graph;
    return NULL;
}

void ls_launch(ls_device *device, ls_graph *graph, void (*launch)(void *context), void *context) {
    if (graph)
        device->kernels->replay(device, graph);
    else if (device->kernels->with_threads)
        device->kernels->with_threads(device, launch, context);
    else
        launch(context);
}

void ls_graph_cache_free(ls_graph_cache *cache, ls_device *device) {
    for (size_t i = 0; i < cache->count; i++)
        device->kernels->destroy_graph(device, cache->items[i].graph);
    free(cache->items);
}
