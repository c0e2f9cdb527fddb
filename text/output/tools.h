/* The tools that a request offers, as the parser and the grammar of its reply need them. */
#ifndef LOCKSTEP_TEXT_OUTPUT_TOOLS_H
#define LOCKSTEP_TEXT_OUTPUT_TOOLS_H

#include <jansson.h>

#include "base/span.h"
#include "lockstep/chat.h"

struct ls_reply_tools {
    /* OpenAI's tool objects by their function's name. Of two with one name, the first counts. */
    json_t *by_name;
};

/* Sets the format's `tool_names` and `tools` from a validated list of OpenAI's tool objects, to
 * which it keeps references. */
void ls_set_reply_tools(ls_reply_format *format, const json_t *tools);

bool ls_is_offered_tool(const ls_reply_format *format, ls_span name);

/* Tells whether a tool asks for its schema to be enforced. Clients put `strict` in either of two
 * places. */
bool ls_is_strict_tool(const json_t *tool);
/* Returns the schema of a tool's arguments, or NULL if it has none. */
const json_t *ls_tool_parameters(const json_t *tool);

/* A set of types has this bit for each json_type. JSON_TRUE stands for both booleans. */
#define LS_TYPE_BIT(type) (1U << (type))

/* Returns the types that a tool's schema allows for one argument: all of them if it does not say,
 * or if `tools` is NULL. */
unsigned ls_argument_types(const struct ls_reply_tools *tools, ls_span tool_name, ls_span key);

/* Returns the bit of the value that valid JSON text begins. A number must be whole. */
unsigned ls_type_of_json_text(ls_span json);

#endif
