#include "launch/cli/options.h"

#include <getopt.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/api/request.h"
#include "launch/eval/arguments.h"

static const struct {
    const char *name, *usage, *help;
} commands[COMMANDS] = {
    [GENERATE] = {"generate", "MODEL (--prompt TEXT | --input FILE)",
                  "Continue a prompt, or answer a file of requests"},
    [SERVE] = {"serve", "MODEL", "Answer OpenAI clients over HTTP"},
    [TOKENIZE] = {"tokenize", "MODEL (--prompt TEXT | --input FILE)", "Print a text's token ids"},
    [FETCH] = {"fetch", "MODEL", "Download a hub model into the Hugging Face cache"},
    [CONVERT] = {"convert", "MODEL OUT --kv-heads G", "Write a model anew with fewer KV heads"},
    [PLAN] = {"plan", "MODEL", "Work out the memory of a run, from config.json alone"},
    [BENCH] = {"bench", "MODEL", "Measure prefill and decoding"},
    [EVAL] = {"eval", "perplexity|retrieval|instructions MODEL",
              "Measure a model's quality, beside other models or cache settings"},
    [REPORT] = {"report", "FILE...", "Chart the JSON rows of bench and eval, in HTML and SVG"},
    [DOCTOR] = {"doctor", "(no MODEL)", "Check the ranks' devices and links"},
};

const char *const layout_names[2] = {"replicate", "stripe"};
const char *const cache_type_names[3] = {"bf16", "fp8", "int8"};

typedef enum {
    FLAG,
    TEXT,
    TEXTS,
    COUNT,
    COUNTS,
    PORT,
    AMOUNT,
    SIZE,
    CHOICE, /* an enum, whose values the row lists in order */
    /* These set the request field of the option's name, and the request reader checks them. */
    FIELD_FLAG,
    FIELD_JSON,
    FIELD_TEXTS,
    FIELD_IDS,
} option_kind;

typedef struct {
    const char *name, *value;
    option_kind kind;
    unsigned commands;
    size_t offset;
    const char *help;
} option_row;

#define AT(member) offsetof(options, member)
enum {
    ASKS = 1 << GENERATE,
    READS = 1 << GENERATE | 1 << TOKENIZE,
    MEASURES = 1 << BENCH,
    EVALUATES = 1 << EVAL,
    REPORTS = 1 << REPORT,
    PLANS = 1 << PLAN,
    EXAMINES = 1 << DOCTOR,
    SERVES = 1 << SERVE,
    CONVERTS = 1 << CONVERT,
    ANSWERS = ASKS | SERVES,
    RUNS = ANSWERS | MEASURES,
    PLACES = RUNS | EVALUATES | EXAMINES,
    SIZES = RUNS | EVALUATES | PLANS,
    ALL = (1 << COMMANDS) - 1,
};

static const option_row table[] = {
    {"prompt", "TEXT", TEXT, READS, AT(prompt), "one prompt"},
    {"chat", NULL, FLAG, READS, AT(chat), "send it as a user's message, through the chat template"},
    {"input", "FILE", TEXT, READS, AT(input), "requests as JSON Lines; - is standard input"},
    {"output", "FILE", TEXT, ASKS, AT(output),
     "for the answers to --input; a job that was cut short goes on"},

    {"host", "ADDRESS", TEXT, SERVES, AT(host), "to listen on (127.0.0.1)"},
    {"port", "N", PORT, SERVES, AT(port), "0 takes a free one (8000)"},
    {"served-model-name", "NAME", TEXT, SERVES, AT(served_name), "that clients ask for (MODEL)"},
    {"api-key-file", "FILE", TEXT, SERVES, AT(key_file),
     "one key a line; clients need one of them"},
    {"no-api-key", NULL, FLAG, SERVES, AT(no_key), "serve anyone who can reach --host"},
    {"max-body", "SIZE", SIZE, SERVES, AT(max_body_bytes), "of a request (16MiB)"},
    {"max-connections", "N", COUNT, SERVES, AT(max_connections), "open at once (4096)"},
    {"client-timeout", "SECONDS", COUNT, SERVES, AT(client_timeout_s),
     "to send a request, or to read on (120)"},

    {"max-tokens", "N", FIELD_JSON, ASKS, 0, "to generate at most (256)"},
    {"max-tokens", "N", FIELD_JSON, SERVES, 0, "for requests that do not say; so are those below"},
    {"temperature", "T", FIELD_JSON, RUNS, 0, "0 is greedy"},
    {"top-k", "K", FIELD_JSON, RUNS, 0, "sample from the K likeliest tokens"},
    {"top-p", "P", FIELD_JSON, RUNS, 0, "sample from the likeliest tokens that sum to P"},
    {"min-p", "P", FIELD_JSON, RUNS, 0, "drop tokens less than P times as likely as the best"},
    {"repetition-penalty", "X", FIELD_JSON, ANSWERS, 0, "above 1, against tokens seen so far"},
    {"frequency-penalty", "X", FIELD_JSON, ANSWERS, 0, "off a logit, each time it was generated"},
    {"presence-penalty", "X", FIELD_JSON, ANSWERS, 0, "off a logit, if it was generated"},
    {"logit-bias", "JSON", FIELD_JSON, ASKS, 0, "added to logits, as in {\"17\": -100}"},
    {"seed", "N", FIELD_JSON, ASKS, 0, "makes sampling repeatable"},
    {"stop", "TEXT", FIELD_TEXTS, ASKS, 0, "ends the text; may be repeated"},
    {"stop-token-ids", "LIST", FIELD_IDS, ASKS, 0, "end the text, as in 2,17"},
    {"ignore-eos", NULL, FIELD_FLAG, ASKS, 0, "go on past the model's end token"},
    {"logprobs", "N", FIELD_JSON, ASKS, 0, "any N gives each generated token's log-probability"},

    {"prompt-logprobs", NULL, FIELD_FLAG, ASKS, 0, "give those of the prompt's tokens too"},
    {"n", "N", FIELD_JSON, ASKS, 0, "samples, or best beams, for each prompt"},
    {"beam-width", "B", FIELD_JSON, ASKS, 0, "search with B beams instead of sampling"},
    {"length-penalty", "X", FIELD_JSON, ASKS, 0, "ranks beams by logprob / length^X (1)"},

    {"kv-heads", "G", COUNT, CONVERTS, AT(settings.reshaping.kv_heads),
     "to leave; a divisor of the model's"},
    {"method", "auto|mean|aligned", CHOICE, CONVERTS, AT(method),
     "of merging heads (aligned where it can be)"},
    {"calibration", "FILE", TEXT, CONVERTS, AT(calibration),
     "text to fit the merged heads to; - is standard input"},
    {"calibration-tokens", "N", COUNT, CONVERTS, AT(calibration_tokens),
     "to fit them on, at most (16384)"},

    {"ranks", "N", COUNT, PLANS, AT(ranks), "(1)"},
    {"context", "T", COUNT, PLANS, AT(context), "tokens of a sequence (the model's)"},
    {"sequences", "B", COUNT, PLANS, AT(sequences), "that are to run at once (1)"},
    {"device-memory", "SIZE", SIZE, PLANS, AT(device_bytes), "of a rank (80GB)"},
    {"rates", "FILE", TEXT, PLANS, AT(rates),
     "rows of bench --json, to estimate a step's time from"},
    {"link-latency", "MICROSECONDS", AMOUNT, PLANS, AT(link_microseconds),
     "of a small all-reduce (16.7)"},
    {"link-bandwidth", "SIZE", SIZE, PLANS, AT(link_bytes),
     "that a rank sends in a second (450GB)"},
    {"context", "LIST", COUNTS, MEASURES, AT(contexts),
     "prompt lengths in tokens (2000,8000,32000)"},
    {"batch", "LIST", COUNTS, MEASURES, AT(batches), "numbers of sequences (1,8,32)"},
    {"new-tokens", "N", COUNT, MEASURES, AT(new_tokens), "decode steps to time (32)"},
    {"repeats", "R", COUNT, MEASURES, AT(repeats), "runs of a cell, for its median (3)"},
    {"decode-only", NULL, FLAG, MEASURES, AT(decode_only),
     "fill the cache quickly instead of prefilling"},
    {"shared-prefix", "T", COUNT, MEASURES, AT(shared_tokens),
     "tokens that the prompts begin with alike"},
    {"rate", "R", AMOUNT, MEASURES, AT(rate_per_s),
     "requests a second, at random and of mixed lengths"},
    {"requests", "N", COUNT, MEASURES, AT(requests), "that arrive at that rate (64)"},
    {"cached-prefix", NULL, FLAG, MEASURES, AT(cached_prefix),
     "also time the same prompts from the prefix cache"},
    {"dummy-weights", NULL, FLAG, MEASURES, AT(settings.dummy_weights),
     "random weights; needs only config.json"},
    {"kv-heads", "G", COUNT, MEASURES | PLANS, AT(settings.reshaping.kv_heads),
     "in place of the model's"},
    {"mla-latent", "C", COUNT, MEASURES | PLANS, AT(settings.reshaping.latent),
     "MLA with a latent this wide"},
    {"layers", "L", COUNT, MEASURES | PLANS, AT(settings.reshaping.layers),
     "in place of the model's"},
    {"shard-of", "N", COUNT, MEASURES, AT(settings.shard_of), "run the busiest of N ranks alone"},
    {"csv", NULL, FLAG, MEASURES, AT(csv), "print CSV"},
    {"versus", "MODEL,OPTION=VALUE", TEXTS, EVALUATES, AT(eval.versus),
     "to compare with, as in ./other or kv-dtype=int8; may be repeated"},
    {"text", "FILE", TEXT, EVALUATES, AT(eval.text), "to score, in UTF-8; - is standard input"},
    {"max-text", "SIZE", SIZE, EVALUATES, AT(eval.max_text_bytes), "score only its start"},
    {"context", "LIST", COUNTS, EVALUATES, AT(eval.contexts),
     "tokens of a window (2048), or of documents (512,1024,2048,4096)"},
    {"stride", "T", COUNT, EVALUATES, AT(eval.stride), "from one window to the next (a window)"},
    {"repeat-bos", NULL, FLAG, EVALUATES, AT(eval.repeat_bos),
     "start every window with the tokenizer's BOS"},
    {"depths", "N", COUNT, EVALUATES, AT(eval.depths), "at which a document has a fact (5)"},
    {"samples", "N", COUNT, EVALUATES, AT(eval.samples),
     "documents of each context, or tasks of each kind (16)"},
    {"seed", "N", FIELD_JSON, EVALUATES, 0, "of the documents and tasks (0)"},
    {"no-chat", NULL, FLAG, EVALUATES, AT(eval.no_chat), "prompt without the chat template"},
    {"answers", NULL, FLAG, EVALUATES, AT(eval.answers), "add each question and answer to --json"},
    {"output", "FOLDER", TEXT, REPORTS, AT(output), "for index.html and its charts (report)"},
    {"kernels", "NAME", TEXT, EXAMINES, AT(kernel_checks), "only the checks whose names start so"},
    {"json", NULL, FLAG, MEASURES | EVALUATES | PLANS | EXAMINES, AT(json), "print JSON"},

    {"device", "auto|cpu|cuda", CHOICE, PLACES | PLANS, AT(settings.device),
     "auto takes a GPU if there is one"},
    {"threads", "N", COUNT, PLACES | CONVERTS, AT(settings.threads),
     "of a CPU rank (its share of the cores)"},
    {"keep-binding", NULL, FLAG, PLACES, AT(settings.keep_binding),
     "stay on the cores that the launcher gave"},
    {"max-context", "T", COUNT, SIZES, AT(settings.max_context),
     "tokens of a sequence (the model's, or what fits)"},
    {"max-batch", "B", COUNT, SIZES, AT(settings.max_batch), "sequences at once (CPU 64, GPU 256)"},
    {"max-step-tokens", "N", COUNT, SIZES, AT(settings.max_step_tokens),
     "tokens in one step (CPU 512, GPU 4096)"},
    {"max-input-tokens", "N", COUNT, ANSWERS, AT(settings.max_input_tokens),
     "refuse longer prompts"},
    {"max-output-tokens", "N", COUNT, ANSWERS, AT(settings.max_output_tokens),
     "refuse a larger max_tokens"},
    {"max-queue", "N", COUNT, RUNS, AT(settings.max_queue), "sequences that may wait (1024)"},
    {"kv-memory", "SIZE", SIZE, SIZES, AT(settings.kv_bytes),
     "a rank's cache, as in 700KiB or 40GB"},
    {"kv-layout", "replicate|stripe", CHOICE, SIZES, AT(settings.kv_layout),
     "stripe stores each byte once"},
    {"kv-dtype", "bf16|fp8|int8", CHOICE, SIZES, AT(settings.kv_type), "of the cache (bf16)"},
    {"kv-offload", "SIZE", SIZE, SIZES, AT(settings.kv_offload_bytes),
     "a rank's host memory for cold pages"},
    {"no-prefix-cache", NULL, FLAG, ANSWERS | EVALUATES, AT(settings.no_prefix_cache),
     "share nothing between requests"},
    {"rank-timeout", "SECONDS", COUNT, PLACES, AT(rank_timeout_s),
     "that a rank may hang before the job ends (300)"},
    {"share-gpu", NULL, FLAG, PLACES, AT(settings.share_gpu), "let ranks share a GPU; for tests"},
    {"help", NULL, FLAG, ALL, AT(wants_help), "show this"},
};

help_entry command_help(command which) {
    return (help_entry){commands[which].name, commands[which].usage, commands[which].help};
}

bool next_option_help(command which, int *cursor, help_entry *entry) {
    while (*cursor < LS_COUNT(table)) {
        const option_row *row = &table[(*cursor)++];
        *entry = (help_entry){row->name, row->value ? row->value : "", row->help};
        if (row->commands >> which & 1)
            return true;
    }
    return false;
}

void print_version(void) {
    printf("lockstep %s\n", ls_version);
}

void print_help(command which) {
    if (which == COMMANDS) {
        puts("Usage: [mpirun -np N] lockstep COMMAND MODEL [OPTION...]\n\n"
             "MODEL is a Hugging Face folder or hub name. Commands:");
        for (int i = 0; i < COMMANDS; i++)
            printf("  %-10s%s\n", commands[i].name, commands[i].help);
        puts("\nlockstep COMMAND --help lists a command's options.");
        return;
    }
    printf("Usage: lockstep %s %s [OPTION...]\n%s.\n\n", commands[which].name,
           commands[which].usage, commands[which].help);
    help_entry option;
    for (int cursor = 0; next_option_help(which, &cursor, &option);)
        printf("  --%s %-*s%s\n", option.name, 27 - (int)strlen(option.name), option.arguments,
               option.help);
}

/* Reads a number at the start of `text`, and returns what follows it; NULL if there is none. */
static const char *read_count(const char *text, int *count) {
    char *end = NULL;
    long number = strtol(text, &end, 10);
    *count = (int)number;
    return end > text && number >= 1 && number <= 1 << 24 ? end : NULL;
}

static bool read_counts(const char *text, int_list *list) {
    for (list->count = 0; list->count < LS_COUNT(list->values); text++) {
        text = read_count(text, &list->values[list->count++]);
        if (!text || *text != ',')
            return text && !*text;
    }
    return false;
}

static bool read_amount(const char *text, double *amount) {
    char *end = NULL;
    *amount = strtod(text, &end);
    return !*end && *amount >= 1e-6 && *amount <= 1e9;
}

static bool read_size(const char *text, size_t *bytes) {
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"", 1},       {"B", 1},        {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
                 {"TB", 1e12},  {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
                 {"K", 0x1p10}, {"M", 0x1p20},   {"G", 0x1p30},   {"T", 0x1p40}};
    char *unit = NULL;
    double number = strtod(text, &unit);
    for (int i = 0; i < LS_COUNT(units); i++) {
        double size = number * units[i].bytes;
        if (strcasecmp(unit + (*unit == ' '), units[i].name) == 0 && size >= 1 && size < 0x1p62) {
            *bytes = (size_t)size;
            return true;
        }
    }
    return false;
}

static bool read_choice(const char *text, const char *choices, int *chosen) {
    for (*chosen = 0; *choices; ++*chosen) {
        size_t length = strcspn(choices, "|");
        if (strlen(text) == length && strncmp(text, choices, length) == 0)
            return true;
        choices += length + (choices[length] == '|');
    }
    return false;
}

static bool set_field(json_t *defaults, const option_row *row, const char *text) {
    char *key = ls_format("%s", row->name);
    for (char *dash = key; (dash = strchr(dash, '-'));)
        *dash = '_';
    json_t *value = json_true();
    if (row->kind == FIELD_TEXTS) {
        value = json_object_get(defaults, key);
        value = value ? json_incref(value) : json_array();
    } else if (row->kind != FIELD_FLAG) {
        char *source = row->kind == FIELD_IDS && *text != '[' ? ls_format("[%s]", text)
                       : *text == '.'                         ? ls_format("0%s", text)
                                                              : ls_format("%s", text);
        value = json_loads(source, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
        free(source);
    }
    bool ok = json_object_set_new(defaults, key, value) == 0 &&
              (row->kind != FIELD_TEXTS || json_array_append_new(value, json_string(text)) == 0);
    free(key);
    return ok;
}

static bool apply(const option_row *row, const char *text, options *parsed, ls_error *error) {
    void *member = (char *)parsed + row->offset;
    const char *expected = NULL, *rest = NULL;
    switch (row->kind) {
    case FLAG:
        *(bool *)member = true;
        break;
    case TEXT:
        *(const char **)member = text;
        break;
    case TEXTS: {
        text_list *list = member;
        if (list->count == MAX_TEXTS)
            return ls_fail(error, "--%s may be given %d times at most", row->name, MAX_TEXTS);
        list->values[list->count++] = text;
        break;
    }
    case COUNT:
        rest = read_count(text, member);
        expected = rest && !*rest ? NULL : "a whole number from 1 to 16777216";
        break;
    case COUNTS:
        expected = read_counts(text, member) ? NULL : "up to 32 whole numbers, as in 1,8,32";
        break;
    case PORT:
        rest = read_count(text, member);
        expected = (rest && !*rest && *(int *)member <= UINT16_MAX) || strcmp(text, "0") == 0
                       ? NULL
                       : "a number from 0 to 65535";
        break;
    case AMOUNT:
        expected = read_amount(text, member) ? NULL : "a number above 0";
        break;
    case SIZE:
        expected = read_size(text, member) ? NULL : "a size, as in 700KiB, 28GiB or 40GB";
        break;
    case CHOICE:
        expected = read_choice(text, row->value, member) ? NULL : row->value;
        break;
    default:
        if (!set_field(parsed->defaults, row, text))
            expected = row->kind == FIELD_TEXTS          ? "UTF-8 text"
                       : row->kind == FIELD_IDS          ? "token ids, as in 2,17"
                       : strcmp(row->value, "JSON") == 0 ? "JSON"
                                                         : "a number";
    }
    return !expected || ls_fail(error, "--%s takes %s, not \"%s\"", row->name, expected, text);
}

bool set_option(options *parsed, const char *name, const char *value, ls_error *error) {
    for (const option_row *row = table; row < table + LS_COUNT(table); row++)
        if (row->commands >> parsed->command & 1 && strcmp(row->name, name) == 0)
            return apply(row, value, parsed, error);
    return ls_fail(error, "%s has no option --%s", commands[parsed->command].name, name);
}

/* An argument that is no option. */
static bool take_word(const char *word, options *parsed, ls_error *error) {
    if (parsed->command == REPORT) {
        parsed->files = ls_resize(parsed->files, parsed->file_count + 1, sizeof *parsed->files);
        parsed->files[parsed->file_count++] = word;
    } else if (parsed->command == CONVERT && parsed->settings.model && !parsed->new_folder) {
        parsed->new_folder = word;
    } else if (parsed->command == EVAL && !parsed->eval.task_name) {
        parsed->eval.task_name = word;
    } else if (parsed->settings.model) {
        return ls_fail(error, "\"%s\" follows the model; quote text that has spaces", word);
    } else {
        parsed->settings.model = word;
    }
    return true;
}

static bool read_arguments(int count, char **arguments, options *parsed, ls_error *error) {
    enum { FIRST_ROW = 256 }; /* past the characters that getopt returns */
    struct option known[LS_COUNT(table) + 1] = {0}, *next = known;
    for (int i = 0; i < LS_COUNT(table); i++)
        if (table[i].commands >> parsed->command & 1)
            *next++ = (struct option){table[i].name, table[i].value != NULL, NULL, FIRST_ROW + i};

    const char *name = commands[parsed->command].name;
    optind = 0;
    for (int found; (found = getopt_long(count, arguments, "-:h", known, NULL)) != -1;) {
        const char *word = arguments[optind - 1];
        if (found == ':')
            return ls_fail(error, "%s needs a value", word);
        if (found == '?' && optopt > 0 && optopt < FIRST_ROW)
            return ls_fail(error, "%s has no option -%c; see lockstep %s --help", name, optopt,
                           name);
        if (found == '?')
            return ls_fail(error,
                           "%s is not one of %s's options, spelled out; see lockstep %s --help",
                           word, name, name);
        if (found == 'h')
            parsed->wants_help = true;
        else if (found == 1 ? !take_word(word, parsed, error)
                            : !apply(&table[found - FIRST_ROW], optarg, parsed, error))
            return false;
    }
    while (optind < count) /* after "--" */
        if (!take_word(arguments[optind++], parsed, error))
            return false;
    return true;
}

static bool check_together(options *parsed, ls_error *error) {
    const char *name = commands[parsed->command].name;
    if (parsed->command == REPORT)
        return parsed->file_count > 0 ||
               ls_fail(error,
                       "report needs a FILE of the rows that bench or eval print with --json");
    if (parsed->command == EVAL && !check_eval(parsed, error))
        return false;
    if (parsed->command == DOCTOR && parsed->settings.model)
        return ls_fail(error, "doctor takes no MODEL; leave out \"%s\"", parsed->settings.model);
    if (parsed->command != DOCTOR && !parsed->settings.model)
        return ls_fail(error, "%s needs a MODEL: a Hugging Face folder or hub name", name);
    if (parsed->command == CONVERT && (!parsed->new_folder || !parsed->settings.reshaping.kv_heads))
        return ls_fail(error, "convert needs a new folder OUT after the MODEL, and --kv-heads");
    if (READS >> parsed->command & 1 && !parsed->prompt == !parsed->input)
        return ls_fail(error, "%s needs either --prompt or --input", name);
    if (parsed->output && !parsed->input)
        return ls_fail(error, "--output goes with --input");
    if (parsed->chat && !parsed->prompt)
        return ls_fail(error, "--chat goes with --prompt; a request line has \"messages\"");
    if (parsed->no_key && parsed->key_file)
        return ls_fail(error, "--no-api-key and --api-key-file exclude each other");
    if (parsed->json && parsed->csv)
        return ls_fail(error, "--json and --csv exclude each other");
    if ((parsed->rate_per_s > 0) + parsed->decode_only + parsed->cached_prefix > 1)
        return ls_fail(error, "--rate, --decode-only and --cached-prefix exclude each other");
    if (parsed->settings.threads > 1024)
        return ls_fail(error, "--threads is at most 1024");
    json_t *defaults = parsed->defaults;
    if (parsed->prompt &&
        (json_object_get(defaults, "logprobs") || json_object_get(defaults, "prompt_logprobs") ||
         json_number_value(json_object_get(defaults, "n")) > 1))
        return ls_fail(error, "logprobs and --n go with --input; --prompt prints one text");
    if (parsed->command == BENCH && parsed->settings.max_context &&
        parsed->settings.max_context < 3)
        return ls_fail(error, "bench needs a --max-context of at least 3");
    return check_defaults(defaults, error);
}

bool parse_options(int count, char **arguments, options *parsed, ls_error *error) {
    *parsed = (options){.defaults = json_object(),
                        .host = "127.0.0.1",
                        .port = 8000,
                        .max_body_bytes = 16 << 20,
                        .max_connections = 4096,
                        .client_timeout_s = 120,
                        .contexts = {{2000, 8000, 32000}, 3},
                        .batches = {{1, 8, 32}, 3},
                        .new_tokens = 32,
                        .repeats = 3,
                        .requests = 64,
                        .link_microseconds = 16.7,
                        .link_bytes = 450000000000,
                        .kernel_checks = "",
                        .ranks = 1,
                        .sequences = 1,
                        .device_bytes = 80000000000};
    if (count < 2)
        return ls_fail(error, "a command is missing; see lockstep --help");
    const char *first = arguments[1];
    while (parsed->command < COMMANDS && strcmp(first, commands[parsed->command].name) != 0)
        parsed->command++;
    if (parsed->command == COMMANDS) {
        parsed->wants_version = strcmp(first, "--version") == 0;
        parsed->wants_help = strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0;
        return parsed->wants_help || parsed->wants_version ||
               ls_fail(error, "there is no command \"%s\"; see lockstep --help", first);
    }
    return read_arguments(count - 1, arguments + 1, parsed, error) &&
           (parsed->wants_help || check_together(parsed, error));
}

void free_options(options *parsed) {
    json_decref(parsed->defaults);
    free(parsed->files);
}
