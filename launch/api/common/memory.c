#include "launch/api/common/memory.h"

#include <jansson.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/numbers.h"

enum { HEADROOM_BYTES = 8 << 20 };

/* The heap that a detokenizer takes for a stop string: for each of its bytes, and besides those. */
enum { STOP_BYTE_MULTIPLE = 1 + sizeof(size_t), STOP_STRING_BYTES = 96 };

bool can_allocate(size_t bytes) {
    bytes += HEADROOM_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED && munmap(memory, bytes) == 0;
}

size_t estimate_copied_bytes(const parsed_request *request) {
    const ls_request *settings = &request->settings;
    size_t bytes =
        settings->bias_count * sizeof(ls_bias) + settings->stop_token_count * sizeof(int32_t);
    for (int i = 0; i < settings->stop_count; i++)
        bytes += STOP_STRING_BYTES + STOP_BYTE_MULTIPLE * strlen(settings->stops[i]);
    for (int i = 0; i < settings->bad_word_count; i++)
        bytes += sizeof(ls_bad_word) + settings->bad_words[i].token_count * sizeof(int32_t);
    return request->prompt_count * bytes;
}

size_t estimate_engine_bytes(const parsed_request *request) {
    size_t sequences_per_prompt = LS_MAX(request->settings.choices, request->settings.beam_width);
    size_t tokens = 0;
    for (int i = 0; i < request->prompt_count; i++)
        tokens += request->prompts[i].tokens.count + request->prompts[i].max_tokens;
    return estimate_copied_bytes(request) + sequences_per_prompt * tokens * sizeof(int32_t);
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
