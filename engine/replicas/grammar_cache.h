/* The grammars that a leader has received most recently. A grammar gets faster as it is used, so
 * requests that send the same bytes share one. */
#ifndef LOCKSTEP_ENGINE_REPLICAS_GRAMMAR_CACHE_H
#define LOCKSTEP_ENGINE_REPLICAS_GRAMMAR_CACHE_H

#include "base/span.h"
#include "lockstep/grammar.h"

enum { LS_CACHED_GRAMMARS = 16 };

typedef struct {
    ls_buffer bytes;
    ls_grammar *grammar;
} ls_received_grammar;

/* Set `model_folder` and zero the rest. */
typedef struct {
    const char *model_folder;
    ls_tokenizer *tokenizer;                         /* the model's, opened for the first grammar */
    ls_received_grammar entries[LS_CACHED_GRAMMARS]; /* the most recently used first */
} ls_grammar_cache;

/* Returns the grammar that ls_grammar_write wrote, or NULL. It is valid until the next call. */
const ls_grammar *ls_receive_grammar(ls_grammar_cache *cache, ls_span bytes, ls_error *error);
/* No request may still use one of its grammars. */
void ls_grammar_cache_free(ls_grammar_cache *cache);

#endif
