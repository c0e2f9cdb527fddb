/* Reads the fields that constrain a request's output: OpenAI's response_format and tool_choice, and
 * vLLM's structured_outputs and guided_ fields. grammars.h compiles the result. */
#ifndef LOCKSTEP_LAUNCH_API_FIELDS_CONSTRAINT_H
#define LOCKSTEP_LAUNCH_API_FIELDS_CONSTRAINT_H

#include "base/fields.h"
#include "lockstep/chat.h"

typedef enum {
    ANY_CONTENT,
    JSON_OBJECT_CONTENT,
    JSON_SCHEMA_CONTENT,
    REGEX_CONTENT,
    CHOICE_CONTENT
} content_kind;

/* It owns its strings. A zeroed one constrains nothing. */
typedef struct {
    content_kind content;
    const char *field; /* the name of the field that has set `content`, for errors */
    char **texts;      /* the schema, the regular expression, or the choices */
    int text_count;

    ls_tool_choice tool_choice;
    char *tool_name;
    char *tools_json; /* the tools that are offered, or NULL */
    bool has_strict_tool;
} output_constraint;

/* Reads the constraint on the content. At most one field may give one. */
void read_content_constraint(ls_fields *fields, output_constraint *constraint);
/* Reads a chat's `tools` and `tool_choice`. With "none", no tools are offered. */
void read_tool_constraint(ls_fields *fields, output_constraint *constraint);

/* Tells whether it takes a grammar to meet the constraint. */
bool needs_grammar(const output_constraint *constraint);
/* Frees what the constraint owns, and zeroes it. */
void clear_constraint(output_constraint *constraint);

#endif
