#include "engine/replicas/grammar_cache.h"

#include <stdlib.h>

#include "text/grammar/matcher.h"

static void free_entry(ls_received_grammar *entry) {
    free(entry->bytes.text);
    ls_grammar_release(entry->grammar);
}

const ls_grammar *ls_receive_grammar(ls_grammar_cache *cache, ls_span bytes, ls_error *error) {
    if (!cache->tokenizer)
        cache->tokenizer = ls_tokenizer_open(cache->model_folder, error);
    if (!cache->tokenizer)
        return NULL;
    ls_received_grammar *entries = cache->entries;
    int place = 0; /* of the match, or else of the oldest entry */
    while (place < LS_CACHED_GRAMMARS - 1 &&
           !ls_spans_equal(ls_contents(&entries[place].bytes), bytes))
        place++;
    ls_received_grammar entry = entries[place];
    if (!ls_spans_equal(ls_contents(&entry.bytes), bytes)) {
        entry = (ls_received_grammar){.grammar = ls_grammar_read(cache->tokenizer, bytes, error)};
        if (!entry.grammar)
            return NULL;
        ls_append(&entry.bytes, bytes);
        free_entry(&entries[place]);
    }
    memmove(entries + 1, entries, place * sizeof *entries);
    entries[0] = entry;
    return entry.grammar;
}

void ls_grammar_cache_free(ls_grammar_cache *cache) {
    for (int i = 0; i < LS_CACHED_GRAMMARS; i++)
        free_entry(&cache->entries[i]);
    ls_tokenizer_destroy(cache->tokenizer);
}
