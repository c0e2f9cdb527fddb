/* Parses the command line. Each option is a row of option_table, which gives its
 * kind and the member of `options` that it sets. Options of the FIELD_ kinds, such as --top-p,
 * instead set the default of a JSON request field. */
#include "launch/cli/options.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/api/request.h"
#include "launch/cli/help.h"
#include "launch/cli/option_table.h"
#include "launch/cli/vllm.h"
#include "launch/eval/arguments.h"
#include "launch/plan/arguments.h"

/* Reads a whole number from 1 to 2^24 at the start of `text`. As in vLLM, k and m multiply it by
 * powers of 1,000, and K and M by powers of 1,024. Returns the text after it, or NULL if there is
 * no such number. */
static const char *read_count(const char *text, int *count) {
    static const char suffixes[] = "kKmM";
    static const double factors[] = {1e3, 0x1p10, 1e6, 0x1p20};
    char *end = NULL;
    double number = strtod(text, &end);
    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    number *= suffix ? factors[suffix - suffixes] : 1;
    if (!(number >= 1 && number <= 1 << 24) || fabs(number - round(number)) > 1e-6)
        return NULL;
    *count = (int)round(number);
    return suffix ? end + 1 : end;
}

/* Parses a comma-separated list of positive whole numbers. Returns whether all of `text` is one
 * that fits in `list`. */
static bool read_counts(const char *text, int_list *list) {
    for (list->count = 0; list->count < LS_COUNT(list->values); text++) {
        text = read_count(text, &list->values[list->count++]);
        if (!text || *text != ',')
            return text && !*text;
    }
    return false;
}

static bool read_port(const char *text, int *port) {
    char *end = NULL;
    long number = strtol(text, &end, 10);
    *port = (int)number;
    return end > text && !*end && number >= 0 && number <= UINT16_MAX;
}

/* Parses a decimal number. Returns whether all of `text` is one, from 1e-6 to 1e9. */
static bool read_amount(const char *text, double *amount) {
    char *end = NULL;
    *amount = strtod(text, &end);
    return !*end && *amount >= 1e-6 && *amount <= 1e9;
}

/* Parses a size such as "40GB" or "1.5 GiB" into bytes, and returns whether it is valid. A bare K,
 * M, G or T is a power of 1024. */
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

/* `choices` is "a|b|c". Sets *chosen to the index of the one that `text` names. */
static bool read_choice(const char *text, const char *choices, int *chosen) {
    for (*chosen = 0; *choices; ++*chosen) {
        size_t length = strcspn(choices, "|");
        if (strlen(text) == length && strncmp(text, choices, length) == 0)
            return true;
        choices += length + (choices[length] == '|');
    }
    return false;
}

/* Parses an option's value as JSON. A list of ids needs no brackets, and ".5" no leading zero. */
static json_t *parse_json_value(const option_row *row, const char *text) {
    int count = 0;
    const char *rest = row->kind == FIELD_COUNT ? read_count(text, &count) : NULL;
    if (rest && !*rest)
        return json_integer(count);
    bool bare_list = row->kind == FIELD_IDS && *text != '[';
    char *source =
        bare_list ? ls_format("[%s]", text) : ls_format("%s%s", *text == '.' ? "0" : "", text);
    json_t *value = json_loads(source, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
    free(source);
    return value;
}

/* Stores the option as the default of a request field: --top-p sets "top_p". Returns false if the
 * value is not valid JSON or UTF-8. */
static bool set_request_default(json_t *defaults, const option_row *row, const char *text) {
    char *key = ls_format("%s", row->name);
    for (char *dash = key; (dash = strchr(dash, '-'));)
        *dash = '_';
    int status = 0;
    if (row->kind == FIELD_TEXTS) {
        if (!json_object_get(defaults, key))
            json_object_set_new(defaults, key, json_array());
        status = json_array_append_new(json_object_get(defaults, key), json_string(text));
    } else {
        status = json_object_set_new(
            defaults, key, row->kind == FIELD_FLAG ? json_true() : parse_json_value(row, text));
    }
    free(key);
    return status == 0;
}

/* Returns what a FIELD_ option takes, in words for an error message. */
static const char *expected_field_value(const option_row *row) {
    if (row->kind == FIELD_TEXTS)
        return "UTF-8 text";
    if (row->kind == FIELD_IDS)
        return "token ids, as in 2,17";
    return strcmp(row->value_name, "JSON") == 0 ? "JSON" : "a number";
}

/* Parses the option's value, and stores it where the table says. `expected` stays NULL for a good
 * value, and otherwise says what the option takes. The error quotes the value only if `may_quote`.
 */
static bool apply_option(const option_row *row, const char *text, bool may_quote, options *parsed,
                         ls_error *error) {
    void *member = (char *)parsed + row->offset;
    const char *expected = NULL, *rest = NULL;
    switch (row->kind) {
    case FLAG:
        *(bool *)member = true;
        break;
    case TURN_ON:
    case TURN_OFF:
        *(ls_determinism *)member = row->kind == TURN_ON ? LS_DETERMINISM_ON : LS_DETERMINISM_OFF;
        break;
    case TRANSLATED:
        return apply_vllm_option(row->name, text, parsed, error);
    case TEXT:
        *(const char **)member = text;
        break;
    case TEXTS:
    case NAMES:
    case SECRETS: {
        text_list *list = member;
        if (list->count == MAX_TEXTS)
            return ls_fail(error, "--%s takes at most %d values", row->name, MAX_TEXTS);
        list->values[list->count++] = row->kind == SECRETS ? ls_format("%s", text) : text;
        break;
    }
    case COUNT:
        rest = read_count(text, member);
        expected = rest && !*rest ? NULL : "a whole number from 1 to 16777216, as in 500 or 32k";
        break;
    case COUNTS:
        expected = read_counts(text, member) ? NULL : "up to 32 whole numbers, as in 1,8,32";
        break;
    case PORT:
        expected = read_port(text, member) ? NULL : "a number from 0 to 65535";
        break;
    case AMOUNT:
        expected = read_amount(text, member) ? NULL : "a number above 0";
        break;
    case PROBABILITY: {
        double amount = 0;
        expected = read_amount(text, &amount) && amount <= 1 ? NULL : "a number above 0, up to 1";
        *(float *)member = (float)amount;
        break;
    }
    case SIZE:
        expected = read_size(text, member) ? NULL : "a size, as in 700KiB, 28GiB or 40GB";
        break;
    case CHOICE:
        expected = read_choice(text, row->value_name, member) ? NULL : row->value_name;
        break;
    default:
        if (!set_request_default(parsed->defaults, row, text))
            expected = expected_field_value(row);
    }
    if (expected && may_quote)
        return ls_fail(error, "--%s takes %s, not \"%s\"", row->name, expected, text);
    return !expected || ls_fail(error, "--%s takes %s", row->name, expected);
}

static const option_row *find_option(command which, const char *name) {
    for (const option_row *row = option_table; row < option_table + option_table_rows; row++)
        if (is_option_of(row, which) && strcmp(row->name, name) == 0)
            return row;
    return NULL;
}

bool set_option(options *parsed, const char *name, const char *value, ls_error *error) {
    const option_row *row = find_option(parsed->command, name);
    if (row)
        return apply_option(row, value, /*may_quote=*/true, parsed, error);
    return ls_fail(error, "%s has no option --%s", command_table[parsed->command].name, name);
}

/* Stores an argument that is not an option: one of report's files, eval's task, the model, or
 * convert's output folder. */
static bool take_positional(const char *word, options *parsed, ls_error *error) {
    if (parsed->command == REPORT) {
        parsed->files = ls_resize(parsed->files, parsed->file_count + 1, sizeof *parsed->files);
        parsed->files[parsed->file_count++] = word;
    } else if (parsed->command == CONVERT && parsed->settings.model && !parsed->new_folder) {
        parsed->new_folder = word;
    } else if (parsed->command == EVAL && !parsed->eval.task_name) {
        parsed->eval.task_name = word;
    } else if (parsed->command == SERVE && parsed->settings.model) { /* the word may be a key */
        return ls_fail(error, "unexpected argument after the model; put MODEL before an option "
                              "with several values, and text that has spaces in quotes");
    } else if (parsed->settings.model) {
        return ls_fail(
            error, "unexpected argument \"%s\" after the model; put text that has spaces in quotes",
            word);
    } else {
        parsed->settings.model = word;
    }
    return true;
}

/* Applies an abbreviated option. It may have been meant for another option, so its value could be a
 * secret, and must not be printed. Any later message might repeat a text, such as a host or a path,
 * so options that take one cannot be abbreviated. */
static bool apply_abbreviation(const option_row *row, const char *text, options *parsed,
                               ls_error *error) {
    if (row->kind == TEXT || row->kind == TEXTS || row->kind == NAMES || row->kind == SECRETS ||
        row->kind == FIELD_TEXTS || row->kind == TRANSLATED)
        return ls_fail(error, "--%s cannot be abbreviated; write it in full", row->name);
    /* The errors of check_defaults quote values, so only those of earlier options are shown. */
    if (!check_defaults(parsed->defaults, error) ||
        !apply_option(row, text, /*may_quote=*/false, parsed, error))
        return false;
    return check_defaults(parsed->defaults, &(ls_error){0}) ||
           ls_fail(error, "the value of --%s is not valid; write the option in full to see why",
                   row->name);
}

/* Returns the only one of the command's options that starts with `name`, or NULL. It looks either
 * at Lockstep's own options or at vLLM's, and sets *count to the number that fit. */
static const option_row *complete_name(command which, const char *name, bool from_vllm,
                                       int *count) {
    const option_row *found = NULL;
    *count = 0;
    for (const option_row *row = option_table; row < option_table + option_table_rows; row++)
        if (is_option_of(row, which) && ((row->commands & FROM_VLLM) != 0) == from_vllm &&
            strncmp(row->name, name, strlen(name)) == 0) {
            found = row;
            ++*count;
        }
    return *count == 1 ? found : NULL;
}

static const option_row *find_abbreviated_option(command which, const char *name) {
    if (!*name)
        return NULL;
    int count = 0;
    const option_row *own = complete_name(which, name, /*from_vllm=*/false, &count);
    return count > 0 ? own : complete_name(which, name, /*from_vllm=*/true, &count);
}

/* Returns the long name of a short option, or "" if there is no such option. */
static const char *long_name_of(ls_span word) {
    static const char *const names[][2] = {{"-h", "help"},
                                           {"-tp", "tensor-parallel-size"},
                                           {"-dp", "data-parallel-size"},
                                           {"-pp", "pipeline-parallel-size"},
                                           {"-q", "quantization"}};
    for (int i = 0; i < LS_COUNT(names); i++)
        if (ls_spans_equal(word, ls_span_of(names[i][0])))
            return names[i][1];
    return "";
}

/* Returns the name of the option in `word` as new text: without its dashes and its value, and with
 * "-" for "_", as in vLLM. */
static char *option_name(const char *word) {
    size_t length = strcspn(word, "=");
    if (word[1] != '-')
        return ls_format("%s", long_name_of((ls_span){word, length}));
    char *name = ls_format("%.*s", (int)length - 2, word + 2);
    for (char *letter = name; *letter && *letter != '.'; letter++) /* a JSON key may follow a dot */
        if (*letter == '_')
            *letter = '-';
    return name;
}

/* Takes the option's value from after its "=", or from the next word. `words` points to the option,
 * and is left at the last word that belongs to it. */
static bool take_value(const char *name, bool has_value, char ***words, const options *parsed,
                       char **value, ls_error *error) {
    char *equals = strchr(**words, '=');
    *value = equals ? equals + 1 : strchr(**words, '\0'); /* empty for a flag */
    if (!has_value || equals)
        return has_value || !equals || ls_fail(error, "--%s takes no value", name);
    char *next = (*words)[1];
    /* In "--host --api-key=KEY", the key must not become the host. */
    if (!next || (parsed->command == SERVE && strncmp(next, "--", 2) == 0))
        return ls_fail(error, "--%s needs a value", name);
    *value = next;
    ++*words;
    return true;
}

static bool is_option_word(const char *word) {
    return word[0] == '-' && word[1] != '\0';
}

/* Tells whether the word after `words` is one more value of an option that takes several. It is the
 * model instead, unless that has come before it, or comes with --model. */
static bool is_followed_by_value(char **words, const options *parsed) {
    bool has_model = parsed->settings.model;
    for (char **word = words + 1; *word; word++)
        has_model |= strcmp(*word, "--model") == 0 || strncmp(*word, "--model=", 8) == 0;
    return has_model && words[1] && !is_option_word(words[1]);
}

/* Applies the first `value` of a NAMES or SECRETS option, and then those that follow it. */
static bool take_several_values(const option_row *row, char *value, char ***words, options *parsed,
                                ls_error *error) {
    if (row->kind == NAMES) /* they replace those of an earlier use */
        ((text_list *)((char *)parsed + row->offset))->count = 0;
    bool ok = true;
    for (; ok && value; value = is_followed_by_value(*words, parsed) ? *++*words : NULL) {
        ok = apply_option(row, value, /*may_quote=*/false, parsed, error);
        if (row->kind == SECRETS)
            memset(value, '*', strlen(value));
    }
    return ok;
}

/* Applies the option that `words` points to, and moves on to the last word that belongs to it. */
static bool take_option(const char *name, char ***words, options *parsed, ls_error *error) {
    const option_row *exact = find_option(parsed->command, name);
    const vllm_rule *rule = exact || parsed->command != SERVE ? NULL : find_vllm_rule(name);
    char *value = NULL;
    if (rule)
        return take_value(rule->name, rule->values != NULL, words, parsed, &value, error) &&
               apply_vllm_option(name, value, parsed, error);
    const option_row *row = exact ? exact : find_abbreviated_option(parsed->command, name);
    if (!row)
        return fail_unknown_option(parsed->command, **words, error);
    if (!take_value(row->name, takes_value(row->kind), words, parsed, &value, error))
        return false;
    if (!exact)
        return apply_abbreviation(row, value, parsed, error);
    if (row->kind == NAMES || row->kind == SECRETS)
        return take_several_values(row, value, words, parsed, error);
    return apply_option(row, value, /*may_quote=*/true, parsed, error);
}

/* Reads the words that follow the command, which end with NULL. getopt_long cannot do this, because
 * it knows neither vLLM's -tp, nor its underscores, nor an order among abbreviations. */
static bool read_arguments(char **words, options *parsed, ls_error *error) {
    bool ok = true, has_more_options = true;
    for (; ok && *words; words++) {
        const char *word = *words;
        if (!has_more_options || !is_option_word(word)) {
            ok = take_positional(word, parsed, error);
        } else if (strcmp(word, "--") == 0) {
            has_more_options = false;
        } else {
            char *name = option_name(word);
            ok = take_option(name, &words, parsed, error);
            free(name);
        }
    }
    return ok;
}

/* Checks bench's options, and fills in the default of --context. */
static bool check_bench(options *parsed, ls_error *error) {
    if ((parsed->rate_per_s > 0) + parsed->decode_only + parsed->cached_prefix > 1)
        return ls_fail(error, "give only one of --rate, --decode-only and --cached-prefix");
    if (parsed->input && (parsed->contexts.count > 0 || parsed->shared_tokens > 0 ||
                          parsed->decode_only || parsed->cached_prefix))
        return ls_fail(error, "--context, --shared-prefix, --decode-only and --cached-prefix are "
                              "for random prompts, and do not go with --input");
    if (parsed->settings.max_context && parsed->settings.max_context < 3)
        return ls_fail(error, "bench needs a --max-context of at least 3");
    if (parsed->contexts.count == 0)
        parsed->contexts = (int_list){{2000, 8000, 32000}, 3};
    return true;
}

/* Checks for missing arguments, and for options that do not go together. */
static bool check_combination(options *parsed, ls_error *error) {
    const char *name = command_table[parsed->command].name;
    if (parsed->command == REPORT)
        return parsed->file_count > 0 ||
               ls_fail(error, "report needs a FILE with the output of bench --json or eval --json");
    if (!finish_vllm_options(parsed, error))
        return false;
    if (parsed->command == EVAL && !check_eval(parsed, error))
        return false;
    if (parsed->command == PLAN && !check_plan(parsed, error))
        return false;
    if (parsed->command == BENCH && !check_bench(parsed, error))
        return false;
    if (parsed->command == DOCTOR && parsed->settings.model)
        return ls_fail(error, "doctor takes no MODEL; leave out \"%s\"", parsed->settings.model);
    if (parsed->command != DOCTOR && !parsed->settings.model)
        return ls_fail(error, "%s needs a MODEL: a Hugging Face folder or hub name", name);
    if (parsed->command == CONVERT && (!parsed->new_folder || !parsed->settings.reshaping.kv_heads))
        return ls_fail(error, "convert needs a new folder OUT after the MODEL, and --kv-heads");
    bool reads_prompts = parsed->command == GENERATE || parsed->command == TOKENIZE;
    if (reads_prompts && !parsed->prompt == !parsed->input)
        return ls_fail(error, "%s needs either --prompt or --input", name);
    if (parsed->output && !parsed->input)
        return ls_fail(error,
                       "--output needs --input; the text for --prompt goes to standard output");
    if (parsed->chat && !parsed->prompt)
        return ls_fail(
            error,
            "--chat needs --prompt; in an --input file, give a request \"messages\" instead");
    if (parsed->no_key && (parsed->key_file || parsed->api_keys.count > 0))
        return ls_fail(error, "give only one of --no-api-key and %s",
                       parsed->key_file ? "--api-key-file" : "--api-key");
    if (parsed->json && parsed->csv)
        return ls_fail(error, "give only one of --json and --csv");
    if (parsed->settings.threads > 1024)
        return ls_fail(error, "--threads is at most 1024");
    json_t *defaults = parsed->defaults;
    if (parsed->prompt &&
        (json_object_get(defaults, "logprobs") || json_object_get(defaults, "prompt_logprobs") ||
         json_number_value(json_object_get(defaults, "n")) > 1))
        return ls_fail(error, "--logprobs, --prompt-logprobs and --n need --input, since --prompt "
                              "prints only one plain text");
    return check_defaults(defaults, error);
}

/* Returns COMMANDS if there is no command of that name. */
static command command_named(const char *name) {
    command which = 0;
    while (which < COMMANDS && strcmp(name, command_table[which].name) != 0)
        which++;
    return which;
}

static bool asks_for_help(const char *word) {
    return strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

bool parse_options(int count, char **arguments, options *parsed, ls_error *error) {
    *parsed = (options){.defaults = json_object(),
                        .host = "127.0.0.1",
                        .port = 8000,
                        .max_body_bytes = 16 << 20,
                        .max_response_bytes = 256 << 20,
                        .max_connections = 4096,
                        .client_timeout_s = 120,
                        .batches = {{1, 8, 32}, 3},
                        .new_tokens = 32,
                        .repeats = 3,
                        .requests = 64,
                        .kernel_checks = "",
                        .rank_counts = {{1}, 1},
                        .sequences = 1,
                        .output_tokens = 256,
                        .node_gpus = 8};
    const char *first = count > 1 ? arguments[1] : "help";
    if (asks_for_help(first)) {
        const char *topic = count > 2 ? arguments[2] : "help";
        parsed->wants_help = true;
        parsed->command = command_named(topic);
        return parsed->command < COMMANDS || asks_for_help(topic) ||
               fail_unknown_command(topic, error);
    }
    parsed->command = command_named(first);
    if (parsed->command == COMMANDS) {
        parsed->wants_version = strcmp(first, "--version") == 0;
        return parsed->wants_version || fail_unknown_command(first, error);
    }
    return read_arguments(arguments + 2, parsed, error) &&
           (parsed->wants_help || check_combination(parsed, error));
}

void free_options(options *parsed) {
    json_decref(parsed->defaults);
    free(parsed->files);
    free_vllm_options(&parsed->vllm);
    for (int i = 0; i < parsed->api_keys.count; i++)
        free((void *)parsed->api_keys.values[i]);
}
