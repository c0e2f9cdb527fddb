#include "launch/serve/memory.h"

#include <jansson.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { HEADROOM_BYTES = 8 << 20 };

bool can_allocate(size_t bytes) {
    bytes += HEADROOM_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED && munmap(memory, bytes) == 0;
}

static _Thread_local bool jansson_has_failed;

static void *allocate_for_jansson(size_t bytes) {
    void *memory = malloc(bytes);
    jansson_has_failed |= !memory;
    return memory;
}

void watch_json_allocations(void) {
    json_set_alloc_funcs(allocate_for_jansson, free);
}

bool json_allocation_failed(void) {
    bool failed = jansson_has_failed;
    jansson_has_failed = false;
    return failed;
}
