/* The command line. Commands and options are declared once, in tables that also give --help. */
#ifndef LOCKSTEP_LAUNCH_OPTIONS_H
#define LOCKSTEP_LAUNCH_OPTIONS_H

#include <jansson.h>

#include "engine/convert/convert.h"
#include "lockstep/lockstep.h"

typedef enum {
    GENERATE,
    SERVE,
    TOKENIZE,
    FETCH,
    CONVERT,
    PLAN,
    BENCH,
    REPORT,
    DOCTOR,
    COMMANDS
} command;

typedef struct {
    int values[32];
    int count;
} int_list;

typedef struct {
    command command;
    bool wants_help, wants_version;
    ls_settings settings;
    int rank_timeout_s;

    const char *prompt, *input, *output;
    const char **files; /* that report reads */
    int file_count;
    bool chat;
    json_t *defaults; /* request fields given as options */

    const char *host, *served_name, *key_file;
    int port, max_connections, client_timeout_s;
    size_t max_body_bytes;
    bool no_key;

    int_list contexts, batches;
    int new_tokens, repeats, shared_tokens, requests;
    double rate_per_s;
    bool decode_only, cached_prefix;

    int ranks, context, sequences;
    size_t device_bytes, link_bytes;
    const char *rates;
    double link_microseconds;
    bool json, csv;
    const char *kernel_checks; /* the start of their names */

    const char *new_folder;
    ls_method method;
} options;

/* The spellings of ls_layout and ls_cache_type. */
extern const char *const layout_names[2], *const cache_type_names[3];

/* Free the options also after a failure. */
bool parse_options(int count, char **arguments, options *parsed, ls_error *error);
void free_options(options *parsed);

/* The tables' words, for the manual page. `next_option_help` starts with a cursor of 0. */
typedef struct {
    const char *name, *arguments, *help;
} help_entry;
help_entry command_help(command which);
bool next_option_help(command which, int *cursor, help_entry *entry);

/* To standard output: the version, a command's options, or with COMMANDS the list of commands. */
void print_version(void);
void print_help(command which);

#endif
