/* The command line. Commands and options are declared once, in tables that also give --help. */
#ifndef LOCKSTEP_LAUNCH_CLI_OPTIONS_H
#define LOCKSTEP_LAUNCH_CLI_OPTIONS_H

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
    EVAL,
    REPORT,
    DOCTOR,
    COMMANDS
} command;

enum { MAX_LIST_VALUES = 32 };
typedef struct {
    int values[MAX_LIST_VALUES];
    int count;
} int_list;

enum { MAX_TEXTS = 7 };
typedef struct {
    const char *values[MAX_TEXTS];
    int count;
} text_list;

typedef enum { PERPLEXITY, RETRIEVAL, INSTRUCTIONS, EVAL_TASKS } eval_task;

enum { MAX_DEPTHS = 11 };

/* Zero is the task's default. */
typedef struct {
    const char *task_name, *text;
    eval_task task;
    text_list versus;
    int_list contexts;
    size_t max_text_bytes;
    int stride, depths, samples;
    bool repeat_bos, no_chat, answers;
} eval_options;

typedef struct {
    command command;
    bool wants_help, wants_version, json, csv;
    ls_settings settings;
    int rank_timeout_s;

    const char *prompt, *input, *output;
    const char **files; /* that report reads */
    int file_count;
    bool chat;
    json_t *defaults; /* request fields given as options */

    const char *host, *served_name, *key_file;
    int port, max_connections, client_timeout_s;
    bool no_key;
    size_t max_body_bytes;

    int_list contexts, batches;
    int new_tokens, repeats, shared_tokens, requests;
    double rate_per_s;
    bool decode_only, cached_prefix;

    eval_options eval;

    int ranks, context, sequences;
    size_t device_bytes, link_bytes;
    const char *rates;
    double link_microseconds;
    const char *kernel_checks; /* the start of their names */

    const char *new_folder, *calibration;
    ls_method method;
    int calibration_tokens;
} options;

/* The spellings of ls_layout and ls_cache_type. */
extern const char *const layout_names[2], *const cache_type_names[3];

/* Free the options also after a failure. */
bool parse_options(int count, char **arguments, options *parsed, ls_error *error);
void free_options(options *parsed);
/* As the command's option of that name would. */
bool set_option(options *parsed, const char *name, const char *value, ls_error *error);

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
