/* Grammars for constrained output. A request with a grammar generates only text that the grammar
 * matches, and may end only where the match is complete.
 *
 * None of these calls needs a group or an engine, so a server can compile grammars on any thread.
 * Threads and requests may share a grammar. Its tokenizer must outlive it. The calls that compile
 * return a grammar that the caller releases, or NULL if the input is invalid, matches no text, or
 * is past a limit of docs/grammar.md. */
#ifndef LOCKSTEP_GRAMMAR_H
#define LOCKSTEP_GRAMMAR_H

#include "lockstep/text.h"

LS_BEGIN_PUBLIC

typedef struct ls_grammar ls_grammar;

/* Matches JSON that is valid under a JSON Schema, which is given as JSON text. If the schema has a
 * keyword that cannot be enforced, the error names it. */
ls_grammar *ls_grammar_from_json_schema(const ls_tokenizer *tokenizer, const char *schema_json,
                                        ls_error *error);
/* Matches any JSON object. */
ls_grammar *ls_grammar_from_json_object(const ls_tokenizer *tokenizer, ls_error *error);
/* Matches the texts that a regular expression matches from their start to their end. */
ls_grammar *ls_grammar_from_regex(const ls_tokenizer *tokenizer, const char *pattern,
                                  ls_error *error);
/* Matches exactly one of the UTF-8 strings. */
ls_grammar *ls_grammar_from_choices(const ls_tokenizer *tokenizer, const char *const *choices,
                                    size_t count, ls_error *error);

/* Gives up the caller's reference. Requests that use the grammar go on. Accepts NULL. */
void ls_grammar_release(ls_grammar *grammar);

LS_END_PUBLIC

#endif
