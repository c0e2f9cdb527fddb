/* Holds the grammars that requests are using, and keeps the latest of the others, because agents
 * send the same schemas with every turn. Any thread may call it. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_GRAMMAR_CACHE_H
#define LOCKSTEP_LAUNCH_API_FIELDS_GRAMMAR_CACHE_H

#include "base/span.h"
#include "lockstep/grammar.h"

typedef struct grammar_cache grammar_cache;
/* An entry. It stays in the cache for as long as a request uses it. */
typedef struct cached_grammar cached_grammar;

grammar_cache *create_grammar_cache(void);
/* Accepts NULL. No entry may be in use. */
void destroy_grammar_cache(grammar_cache *cache);

/* Returns the entry with this key, which the caller is then using; or NULL. */
cached_grammar *use_cached_grammar(grammar_cache *cache, ls_span key);
/* Adds an entry that the caller is using. It takes over the reference to the grammar. */
cached_grammar *add_cached_grammar(grammar_cache *cache, ls_span key, ls_grammar *grammar);
/* Ends one use of an entry, without waiting for a lock. Accepts NULL. */
void stop_using_grammar(cached_grammar *entry);
/* Frees the unused entries that are past the cache's limits. Starting to use an entry does too. */
void trim_grammar_cache(grammar_cache *cache);

const ls_grammar *grammar_of(const cached_grammar *entry);
/* Returns the memory of the entries that are in use, apart from `own`. One that several requests
 * share counts once. */
size_t count_other_grammar_bytes(grammar_cache *cache, const cached_grammar *own);

#endif
