#include "launch/api/fields/grammar_cache.h"

#include <openssl/sha.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/host.h"
#include "text/grammar/matcher.h"

/* The limits on the entries that no request is using. */
enum { MAX_IDLE_GRAMMARS = 64, MAX_IDLE_BYTES = 128 << 20 };

/* An entry keeps only the digest of its key, which may be as large as a request. */
typedef struct {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
} key_digest;

struct cached_grammar {
    ls_grammar *grammar;
    atomic_int users; /* it rises only under the cache's lock */
    TAILQ_ENTRY(cached_grammar) link;
    key_digest key;
};

struct grammar_cache {
    pthread_mutex_t lock;
    TAILQ_HEAD(, cached_grammar) entries; /* the most recently used first */
};

grammar_cache *create_grammar_cache(void) {
    grammar_cache *cache = ls_alloc(1, sizeof *cache);
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->entries);
    return cache;
}

static void remove_entry(grammar_cache *cache, cached_grammar *entry) {
    TAILQ_REMOVE(&cache->entries, entry, link);
    ls_grammar_release(entry->grammar);
    free(entry);
}

void destroy_grammar_cache(grammar_cache *cache) {
    if (!cache)
        return;
    for (cached_grammar *entry = TAILQ_FIRST(&cache->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        remove_entry(cache, entry);
    }
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

static key_digest digest_key(ls_span key) {
    key_digest digest;
    SHA256((const unsigned char *)key.text, key.bytes, digest.bytes);
    return digest;
}

/* Removes the idle entries that are past the limits. The caller holds the lock. */
static void evict_idle_entries(grammar_cache *cache) {
    size_t count = 0, bytes = 0;
    for (cached_grammar *entry = TAILQ_FIRST(&cache->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (entry->users > 0)
            continue;
        bytes += ls_grammar_bytes(entry->grammar);
        if (++count > MAX_IDLE_GRAMMARS || bytes > MAX_IDLE_BYTES)
            remove_entry(cache, entry);
    }
}

void trim_grammar_cache(grammar_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    evict_idle_entries(cache);
    pthread_mutex_unlock(&cache->lock);
}

/* Makes an entry that is not in the list the most recently used one. The caller holds the lock. */
static void start_using(grammar_cache *cache, cached_grammar *entry) {
    evict_idle_entries(cache);
    entry->users++;
    TAILQ_INSERT_HEAD(&cache->entries, entry, link);
}

cached_grammar *use_cached_grammar(grammar_cache *cache, ls_span key) {
    key_digest digest = digest_key(key);
    pthread_mutex_lock(&cache->lock);
    cached_grammar *entry = TAILQ_FIRST(&cache->entries);
    while (entry && memcmp(&entry->key, &digest, sizeof digest) != 0)
        entry = TAILQ_NEXT(entry, link);
    if (entry) {
        TAILQ_REMOVE(&cache->entries, entry, link);
        start_using(cache, entry);
    }
    pthread_mutex_unlock(&cache->lock);
    return entry;
}

cached_grammar *add_cached_grammar(grammar_cache *cache, ls_span key, ls_grammar *grammar) {
    cached_grammar *entry = ls_alloc(1, sizeof *entry);
    entry->grammar = grammar;
    entry->key = digest_key(key);
    pthread_mutex_lock(&cache->lock);
    start_using(cache, entry);
    pthread_mutex_unlock(&cache->lock);
    return entry;
}

void stop_using_grammar(cached_grammar *entry) {
    if (entry)
        entry->users--;
}

const ls_grammar *grammar_of(const cached_grammar *entry) {
    return entry->grammar;
}

size_t count_other_grammar_bytes(grammar_cache *cache, const cached_grammar *own) {
    size_t bytes = 0;
    pthread_mutex_lock(&cache->lock);
    for (const cached_grammar *entry = TAILQ_FIRST(&cache->entries); entry;
         entry = TAILQ_NEXT(entry, link))
        bytes += entry != own && entry->users > 0 ? ls_grammar_bytes(entry->grammar) : 0;
    pthread_mutex_unlock(&cache->lock);
    return bytes;
}
