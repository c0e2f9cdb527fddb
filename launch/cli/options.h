/* The parsed command line. option_table.c says what each option means. */
#ifndef LOCKSTEP_LAUNCH_CLI_OPTIONS_H
#define LOCKSTEP_LAUNCH_CLI_OPTIONS_H

#include <jansson.h>

#include "engine/convert/convert.h"
#include "lockstep/lockstep.h"

typedef enum {
    GENERATE,
    SERVE,
    CHAT,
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

typedef enum { FIRST_COME_FIRST_SERVED, BY_PRIORITY } scheduling_policy;

enum { MAX_DEPTHS = 11 };

/* The options of `eval`. A zero stands for the task's default. */
typedef struct {
    const char *task_name, *text;
    eval_task task;
    text_list versus;
    int_list contexts;
    size_t max_text_bytes;
    int stride, depths, samples;
    bool repeat_bos, no_repeat_bos, no_chat, answers;
} eval_options;

/* What vLLM's options say, where no option of Lockstep's says the same. */
typedef struct {
    int tensor_parallel_size, data_parallel_size; /* 0 unless given */
    json_t *speculative_config;
    const char *revision;
    char *model_at_revision; /* the memory of settings.model, if there is a revision */
    char *ignored;           /* the options that have no effect, as a list in words; or NULL */
} vllm_options;

typedef struct {
    command command;
    bool wants_help, wants_version, json, csv;
    ls_settings settings;
    int rank_timeout_s;
    const char *chat_template; /* a file, in place of the checkpoint's template */
    vllm_options vllm;

    /* generate, tokenize and report */
    const char *prompt, *input, *output;
    const char **files; /* report's input files */
    int file_count;
    bool chat;
    json_t *defaults; /* request fields that were given as options, such as --top-p */

    /* chat */
    const char *system_prompt;

    /* serve */
    const char *host, *key_file;
    text_list served_names, cors_origins;
    text_list api_keys; /* it owns these texts */
    int port, max_connections, client_timeout_s;
    scheduling_policy scheduling_policy;
    bool no_key, no_request_log, public_metrics;
    size_t max_body_bytes, max_response_bytes;

    /* bench */
    int_list contexts, batches;
    int new_tokens, repeats, shared_tokens, requests;
    double rate_per_s;
    bool decode_only, cached_prefix;

    eval_options eval;

    /* plan */
    int_list rank_counts;
    int context, sequences, output_tokens, node_gpus;
    const char *gpu, *rates;
    size_t device_bytes, link_bytes; /* these three are 0 unless they override the GPU's figures */
    double link_microseconds;

    /* doctor */
    const char *kernel_checks; /* run only the checks whose names start with this */

    /* convert */
    const char *new_folder, *calibration;
    ls_method method;
    int calibration_tokens;
} options;

/* How options and JSON output spell the values of ls_weight_type, ls_layout and ls_cache_type. */
extern const char *const weight_type_names[4], *const layout_names[3], *const cache_type_names[3];

/* Parses main's argc and argv into `parsed`, on top of the defaults, and checks that the options go
 * together. It overwrites API keys in `arguments`, which the process list shows. Call free_options
 * afterwards, even if parsing has failed. */
bool parse_options(int count, char **arguments, options *parsed, ls_error *error);
void free_options(options *parsed);
/* Has the effect of `--name value` on the command line. */
bool set_option(options *parsed, const char *name, const char *value, ls_error *error);

#endif
