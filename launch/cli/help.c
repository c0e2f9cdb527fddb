#include "launch/cli/help.h"

#include <ctype.h>
#include <limits.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/cli/option_table.h"

enum { HELP_INDENT = 32, LINE_WIDTH = 100, MAX_NAME_BYTES = 48, MAX_SUGGESTIONS = 3 };

void print_version(void) {
    printf("lockstep %s\n", ls_version);
}

static void print_commands(void) {
    puts("Usage: [mpirun -np N] lockstep COMMAND MODEL [OPTION...]\n\n"
         "Runs an LLM with tensor parallelism over N ranks, on NVIDIA GPUs or on CPUs.\n"
         "MODEL is a folder in Hugging Face's format, or a model's name on the hub.\n\n"
         "Commands:");
    for (int i = 0; i < COMMANDS; i++)
        printf("  %-10s%s\n", command_table[i].name, command_table[i].help);
    printf("\nExample:\n    %s\n\n\"lockstep help COMMAND\" lists a command's options.\n",
           command_table[GENERATE].example);
}

/* Prints an option, and its help as a wrapped column beside it. */
static void print_option(const option_row *row) {
    int column = printf("  --%s %s", row->name, row->value_name ? row->value_name : "");
    for (const char *word = row->help; *word; word += strspn(word, " ")) {
        int length = (int)strcspn(word, " ");
        if (column + 1 + length > LINE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", LS_MAX(HELP_INDENT - column, 1), "", length, word);
        word += length;
    }
    putchar('\n');
}

static void print_options(command which) {
    const command_row *about = &command_table[which];
    printf("Usage: lockstep %s %s%s[OPTION...]\n\n%s.\n\nExample:\n    %s\n", about->name,
           about->arguments, *about->arguments ? " " : "", about->help, about->example);
    /* A heading is printed only once the command proves to have an option under it. */
    const char *pending_heading = NULL;
    for (const option_row *row = option_table; row < option_table + option_table_rows; row++) {
        if (row->kind == HEADING)
            pending_heading = row->help;
        if (!is_option_of(row, which))
            continue;
        if (pending_heading)
            printf("\n%s:\n", pending_heading);
        pending_heading = NULL;
        print_option(row);
    }
}

void print_help(command which) {
    if (which == COMMANDS)
        print_commands();
    else
        print_options(which);
}

/* The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
 * Both are shorter than MAX_NAME_BYTES. */
static int edit_distance(const char *a, const char *b) {
    int a_length = (int)strlen(a), b_length = (int)strlen(b);
    int edits[MAX_NAME_BYTES][MAX_NAME_BYTES] = {{0}}; /* [length of a's prefix][of b's] */
    for (int i = 0; i <= a_length; i++)
        for (int j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                edits[i][j] = i + j;
                continue;
            }
            int replaced = edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]);
            int inserted_or_deleted = LS_MIN(edits[i - 1][j], edits[i][j - 1]) + 1;
            edits[i][j] = LS_MIN(replaced, inserted_or_deleted);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                edits[i][j] = LS_MIN(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    return edits[a_length][b_length];
}

/* The names that are nearest to what the user typed, among those considered so far. */
typedef struct {
    char typed[MAX_NAME_BYTES]; /* in lower case, with "-" for "_" */
    int distance;
    const char *names[MAX_SUGGESTIONS];
    int count;
} suggestions;

/* Returns an empty list of suggestions for the first `length` bytes of `word`, which it
 * normalises. */
static suggestions start_suggestions(const char *word, size_t length) {
    suggestions found = {.distance = INT_MAX};
    for (size_t i = 0; i < LS_MIN(length, sizeof found.typed - 1); i++)
        found.typed[i] = (char)(word[i] == '_' ? '-' : tolower((unsigned char)word[i]));
    return found;
}

/* Adds `name` to the suggestions if it is as near to the typed word as they are, and replaces them
 * if it is nearer. A name that needs more than about one edit in three letters is ignored. */
static void consider_name(suggestions *found, const char *name) {
    int length = (int)strlen(found->typed), distance = edit_distance(found->typed, name);
    /* A part of a name, as "layout" is of "kv-layout", counts as a small slip. */
    if (length >= 3 && strstr(name, found->typed))
        distance = LS_MIN(distance, 1);
    if (distance > (length + 1) / 3 || distance > found->distance)
        return;
    if (distance < found->distance)
        found->count = 0;
    found->distance = distance;
    if (found->count < MAX_SUGGESTIONS)
        found->names[found->count++] = name;
}

/* Appends "; did you mean --a or --b?" to the error. */
static void append_suggestions(const suggestions *found, const char *prefix, ls_error *error) {
    for (int i = 0; i < found->count; i++)
        ls_error_set(error, "%s%s%s%s%s", error->message, i == 0 ? "; did you mean " : " or ",
                     prefix, found->names[i], i == found->count - 1 ? "?" : "");
}

/* Returns the length of the name that a mistyped command or option starts with. The rest must not
 * be printed, since it may be a secret, as in "--token=KEY", "--token:KEY" or "--api-keyKEY". */
static size_t name_length(const char *word) {
    static const char *const key_options[] = {"api-key", "api_key"};
    size_t length = strcspn(word, "=: \t\n");
    for (int i = 0; i < LS_COUNT(key_options); i++) {
        const char *found = memmem(word, length, key_options[i], strlen(key_options[i]));
        length = found ? (size_t)(found - word) + strlen(key_options[i]) : length;
    }
    return length;
}

bool fail_unknown_command(const char *word, ls_error *error) {
    int length = (int)name_length(word);
    suggestions found = start_suggestions(word, length);
    for (int i = 0; i < COMMANDS; i++)
        consider_name(&found, command_table[i].name);
    consider_name(&found, "help");
    consider_name(&found, "--help");
    consider_name(&found, "--version");
    ls_error_set(error, "there is no command \"%.*s\"%s", length, word,
                 found.count == 0 ? "; see lockstep help" : "");
    append_suggestions(&found, "", error);
    return false;
}

/* Options of vLLM and llama.cpp that have another name here, for the commands that lack them. */
static const struct {
    const char *theirs, *ours;
} other_names[] = {
    {"ctx-size", "max-context"},
    {"quantization", "weights"},
    {"quantisation", "weights"},
    {"gpu-memory-utilization", "device-memory"},
    {"no-enable-prefix-caching", "no-prefix-cache"},
    {"n-predict", "max-tokens"},
    {"tensor-parallel-size", "ranks"},
    {"data-parallel-size", "replicas"},
};

/* Returns Lockstep's name for an option of vLLM or llama.cpp, or else the pointer `name` itself. */
static const char *our_name_for(const char *name) {
    for (int i = 0; i < LS_COUNT(other_names); i++)
        if (strcmp(name, other_names[i].theirs) == 0)
            return other_names[i].ours;
    return name;
}

bool fail_unknown_option(command which, const char *word, ls_error *error) {
    size_t length = name_length(word), dashes = strspn(word, "-");
    if (dashes == 1 && length > strlen("-tp")) /* the rest may be a short option's value */
        length = strlen("-t");
    suggestions found = start_suggestions(word + dashes, length - dashes);
    const char *wanted = our_name_for(found.typed);
    if (wanted != found.typed)
        found = start_suggestions(wanted, strlen(wanted));
    for (const option_row *row = option_table; row < option_table + option_table_rows; row++)
        if (is_option_of(row, which))
            consider_name(&found, row->name);

    const char *name = command_table[which].name;
    ls_error_set(error, "%s has no option %.*s", name, (int)length, word);
    if (which == BENCH && strcmp(found.typed, "replicas") == 0)
        return ls_fail(error,
                       "%s, because it times the steps of one tensor-parallel group; run it "
                       "with one replica's ranks, or time a file with generate --replicas",
                       error->message);
    if (found.count == 0)
        ls_error_set(error, "%s; see lockstep help %s", error->message, name);
    append_suggestions(&found, "--", error);
    return false;
}
