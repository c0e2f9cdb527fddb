/* The commands and their options, declared once. Parsing, --help and the manual page all read these
 * tables. */
#ifndef LOCKSTEP_LAUNCH_CLI_OPTION_TABLE_H
#define LOCKSTEP_LAUNCH_CLI_OPTION_TABLE_H

#include "launch/cli/options.h"

typedef struct {
    const char *name, *arguments, *help;
    const char *example; /* a whole command line */
} command_row;

extern const command_row command_table[COMMANDS];

/* How an option's value is parsed and stored. */
typedef enum {
    HEADING,     /* not an option: in --help, it heads the rows that follow */
    FLAG,        /* bool */
    TEXT,        /* const char * */
    TEXTS,       /* text_list; the option may be repeated */
    NAMES,       /* text_list; as in vLLM, the words after the value are further values */
    SECRETS,     /* like NAMES, but it may be repeated, and is overwritten in the command line */
    COUNT,       /* int, from 1; it may be written as 32k */
    COUNTS,      /* int_list */
    PORT,        /* int, from 0 to 65535 */
    AMOUNT,      /* double, above 0 */
    PROBABILITY, /* float, above 0 and at most 1 */
    SIZE,        /* size_t, written with a unit */
    CHOICE,      /* an enum, whose values `value_name` lists in order */
    TURN_ON,     /* an ls_determinism; these two take no value */
    TURN_OFF,
    TRANSLATED, /* an option of vLLM's whose values the table in vllm.c translates */
    /* These set a default for the request field of the same name, in options.defaults. The request
     * parser checks the value. */
    FIELD_FLAG,
    FIELD_JSON,
    FIELD_COUNT, /* like FIELD_JSON, but it may be written as 32k */
    FIELD_TEXTS,
    FIELD_IDS,
} option_kind;

typedef struct {
    const char *name;
    const char *value_name; /* NULL if the option takes no value */
    option_kind kind;
    unsigned commands; /* bit i is set if command i has the option; see also FROM_VLLM */
    size_t offset;     /* of the member of `options` that it sets */
    const char *help;
} option_row;

/* In `commands`, this marks an option of vLLM's. An abbreviation stands for such an option only if
 * it fits none of Lockstep's own. */
enum { FROM_VLLM = 1 << COMMANDS };

extern const option_row option_table[];
extern const int option_table_rows;

static inline bool takes_value(option_kind kind) {
    return kind != FLAG && kind != TURN_ON && kind != TURN_OFF && kind != FIELD_FLAG;
}

static inline bool is_option_of(const option_row *row, command which) {
    return row->kind != HEADING && row->commands >> which & 1;
}

#endif
