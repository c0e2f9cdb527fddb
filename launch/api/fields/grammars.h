/* Gives a request the grammar that its constraint needs, from the reader's cache or by compiling
 * it. Only requests of one tenant share a grammar, so its speed tells a tenant nothing of the
 * others' schemas. Once the request has its grammar, its `constraint` is cleared. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_GRAMMARS_H
#define LOCKSTEP_LAUNCH_API_FIELDS_GRAMMARS_H

#include "launch/api/request.h"

/* Tells whether the request needs no compiling: it needs no grammar, or now has a cached one. */
bool find_grammar(request_reader *reader, parsed_request *parsed);
/* Compiles the grammar that find_grammar has not found, and adds it to the cache. */
bool compile_grammar(request_reader *reader, parsed_request *parsed, ls_error *error);

#endif
