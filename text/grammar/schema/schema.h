/* Compiles a JSON Schema into a rule of a grammar. Every text that the rule matches is valid under
 * the schema. docs/schemas.md lists the keywords and the limits.
 *
 * The calls return false if the schema is invalid, has a keyword that cannot be enforced, allows no
 * value, or is past a limit. The error names the keyword and its path. Unless the builder itself
 * has failed, it stays usable. */
#ifndef LOCKSTEP_TEXT_GRAMMAR_SCHEMA_SCHEMA_H
#define LOCKSTEP_TEXT_GRAMMAR_SCHEMA_SCHEMA_H

#include <jansson.h>

#include "text/grammar/builder.h"

/* How a model writes the arguments of a tool call. All zeros means JSON. The strings are markup, as
 * ls_rule_markup takes it. A bare key that the schema does not declare is [A-Za-z0-9_-]{1,64}. */
typedef struct {
    /* If set, strings stand between two of these with no escapes, keys are bare, and there is no
     * white space, as in {city:<|"|>Oslo<|"|>,days:[1,2]}. */
    const char *quote;
    /* If before_key is set, the outermost object has no braces or commas. Each of its members is
     *     before_key KEY before_value VALUE after_value
     * and `separator`, if set, stands between two members. KEY is bare. A VALUE that is a string
     * is raw text, unless after_value is NULL, and any other VALUE is JSON. No string spells out
     * after_value, less its outer white space. */
    const char *before_key, *before_value, *after_value, *separator;
    bool python_constants; /* such a VALUE, or any with `quote`, may also be True, False or None */
    bool sorted_keys;      /* properties come as Jinja's dictsort orders them, not as declared */
} ls_notation;

/* Parses a schema's text, unless it is too large. Returns a new reference, or NULL. */
json_t *ls_parse_schema(const char *text, ls_error *error);

/* Sets *rule to the JSON values that the schema allows, with no white space around them. */
bool ls_rule_json_schema(ls_grammar_builder *builder, const json_t *schema, ls_rule *rule,
                         ls_error *error);

/* Sets *rule to the objects that the schema allows, written in the notation. A NULL schema allows
 * any object. */
bool ls_rule_arguments(ls_grammar_builder *builder, const json_t *schema,
                       const ls_notation *notation, ls_rule *rule, ls_error *error);

#endif
