/* Prints bench's result rows, which are flat JSON objects, as a table, JSON Lines or CSV.
 * column_specs says which key of a row each of the table's columns shows, and in what format. */
#include "launch/bench/print.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/cli/output.h"
#include "launch/cli/table.h"
#include "launch/results/results.h"

/* How a cell is worked out from the row's value for the column's key. */
typedef enum {
    AS_INTEGER,
    AS_DECIMAL,
    AS_MILLISECONDS,
    AS_GIB,
    AS_PERCENT,
    AS_SPREAD,         /* half of the range over the repeats, in percent of the median */
    AS_PERCENT_OF_STEP /* of the sum of the phases */
} cell_format;

/* What a run must have for a column to be shown. Leaving out the rest keeps the table narrow. */
enum {
    NEEDS_PREFILL = 1 << 0,
    NEEDS_REPEATS = 1 << 1,
    NEEDS_FIXED_BATCH = 1 << 2,
    NEEDS_SERVING_LOAD = 1 << 3,
    NEEDS_SEVERAL_RANKS = 1 << 4,
    NEEDS_CACHED_PREFIX = 1 << 5,
    NEEDS_DRAFTS = 1 << 6,
};

typedef struct {
    const char *heading, *key;
    cell_format format;
    int min_width;
    unsigned needs;
    const char *meaning; /* NULL if a later column with the same heading gives it */
} column_spec;

static const column_spec column_specs[] = {
    {"context", "context", AS_INTEGER, 0, 0,
     "prompt tokens of a request; with --input the mean, with --rate the most"},
    {"batch", "batch", AS_INTEGER, 0, 0, "sequences that run at once; with --rate, the most"},
    {"prefill\ntok/s", "prefill_tokens_per_s", AS_DECIMAL, 0, NEEDS_PREFILL,
     "prompt tokens a second, over all sequences"},
    {"+-\n%", "prefill_tokens_per_s", AS_SPREAD, 0, NEEDS_PREFILL | NEEDS_REPEATS, NULL},
    {"% of\nroofline", "prefill_limit_share", AS_PERCENT, 0, NEEDS_PREFILL | NEEDS_FIXED_BATCH,
     NULL},
    {"decode\ntok/s", "decode_tokens_per_s", AS_DECIMAL, 0, 0,
     "generated tokens a second, over all sequences"},
    {"+-\n%", "decode_tokens_per_s", AS_SPREAD, 0, NEEDS_REPEATS,
     "half the range over the repeats of the tok/s to its left, which is their median"},
    {"% of\nroofline", "decode_limit_share", AS_PERCENT, 0, NEEDS_FIXED_BATCH,
     "the tok/s to its left against the best that measured bandwidth and FLOP/s allow"},
    {"accepted\n%", "accepted_draft_share", AS_PERCENT, 0, NEEDS_DRAFTS,
     "share of the draft tokens that were accepted"},
    {"tokens\na step", "tokens_per_step", AS_DECIMAL, 0, NEEDS_DRAFTS,
     "tokens that a sequence gains in a decode step, on average"},
    {"TTFT\nms", "first_token_s", AS_MILLISECONDS, 6, NEEDS_PREFILL,
     "time to first token, the median over requests"},
    {"ITL\nms", "between_tokens_s", AS_MILLISECONDS, 5, 0,
     "inter-token latency, the median over tokens"},
    {"p95\nms", "between_tokens_s_p95", AS_MILLISECONDS, 5, 0, "the ITL's 95th percentile"},
    {"p99\nms", "between_tokens_s_p99", AS_MILLISECONDS, 5, 0, "the ITL's 99th percentile"},
    {"GEMM\n%", "matrices_s", AS_PERCENT_OF_STEP, 0, 0,
     "share of a step on rank 0 that goes to the weight matrices"},
    {"attn\n%", "attention_s", AS_PERCENT_OF_STEP, 0, 0, "share that goes to attention"},
    {"comm\n%", "collectives_s", AS_PERCENT_OF_STEP, 0, NEEDS_SEVERAL_RANKS,
     "share that goes to collectives, including the wait for slower ranks"},
    {"samp\n%", "sampling_s", AS_PERCENT_OF_STEP, 0, 0, "share that goes to sampling"},
    {"host\n%", "host_s", AS_PERCENT_OF_STEP, 0, 0, "share in which the device waits for the host"},
    {"memory\nGiB", "peak_memory_bytes", AS_GIB, 0, 0,
     "peak use on the fullest rank: weights, scratch and KV cache"},
    {"refused", "refused_requests", AS_INTEGER, 0, NEEDS_SERVING_LOAD,
     "requests that found the queue full"},
    {"cached\nspeedup", "cached_prefix_speedup", AS_DECIMAL, 0, NEEDS_CACHED_PREFIX,
     "how many times faster the prefill is when its prompts are in the prefix cache"},
};

/* The context and the batch, which even a workload that did not run has. */
enum { WORKLOAD_COLUMNS = 2, MAX_COLUMNS = LS_COUNT(column_specs) };

struct row_printer {
    const options *given;
    int printed_rows;
    table *output_table; /* NULL for JSON and CSV */
    const column_spec *columns[MAX_COLUMNS];
    int column_count;
};

/* Which of the NEEDS_ conditions a run meets. */
static unsigned needs_met(const options *given, const ls_summary *summary) {
    unsigned met = given->rate_per_s > 0 ? NEEDS_SERVING_LOAD : NEEDS_FIXED_BATCH;
    met |= given->decode_only ? 0 : NEEDS_PREFILL;
    met |= given->repeats > 1 ? NEEDS_REPEATS : 0;
    met |= summary->ranks > 1 ? NEEDS_SEVERAL_RANKS : 0;
    met |= summary->most_draft_tokens > 0 ? NEEDS_DRAFTS : 0;
    met |= given->cached_prefix ? NEEDS_CACHED_PREFIX : 0;
    return met;
}

row_printer *create_row_printer(const options *given, const ls_summary *summary) {
    row_printer *self = ls_alloc(1, sizeof *self);
    self->given = given;
    if (given->json || given->csv)
        return self;
    table_column columns[MAX_COLUMNS];
    for (const column_spec *spec = column_specs; spec < column_specs + MAX_COLUMNS; spec++) {
        if (spec->needs & ~needs_met(given, summary))
            continue;
        columns[self->column_count] = (table_column){.heading = spec->heading,
                                                     .meaning = spec->meaning,
                                                     .right_aligned = true,
                                                     .min_width = spec->min_width};
        self->columns[self->column_count++] = spec;
    }
    self->output_table = table_create(columns, self->column_count, 0);
    return self;
}

/* Returns half the difference between the largest and the smallest value of a metric over the
 * --repeats, which the row has as KEY_max and KEY_min. */
static double half_range_over_repeats(const json_t *row, const char *key) {
    char *min_key = ls_format("%s_min", key), *max_key = ls_format("%s_max", key);
    double range = result_number(row, max_key) - result_number(row, min_key);
    free(min_key);
    free(max_key);
    return range / 2;
}

static double sum_of_phases_s(const json_t *row) {
    double sum_s = 0;
    for (int phase = 0; phase < LS_PHASES; phase++)
        sum_s += result_number(row, phase_keys[phase]);
    return sum_s;
}

/* Adds a cell with a number. A larger value gets fewer decimals, so that any below 100,000 takes
 * five characters at most. */
static void add_decimal(table *output_table, double value) {
    int decimals = 0;
    if (value < 99.995)
        decimals = 2;
    else if (value < 999.95)
        decimals = 1;
    table_add_number(output_table, value, decimals, "");
}

/* Adds the table's next cell: the row's value for the column, in the column's unit. */
static void add_cell(table *output_table, const column_spec *column, const json_t *row) {
    double value = result_number(row, column->key);
    switch (column->format) {
    case AS_INTEGER:
        table_add_number(output_table, value, 0, "");
        break;
    case AS_DECIMAL:
        add_decimal(output_table, value);
        break;
    case AS_MILLISECONDS:
        add_decimal(output_table, 1e3 * value);
        break;
    case AS_GIB:
        add_decimal(output_table, value / (1 << 30));
        break;
    case AS_PERCENT:
        table_add_number(output_table, 100 * value, 0, "");
        break;
    case AS_SPREAD:
        table_add_number(output_table, 100 * half_range_over_repeats(row, column->key) / value, 0,
                         "");
        break;
    case AS_PERCENT_OF_STEP:
        table_add_number(output_table, 100 * value / sum_of_phases_s(row), 0, "");
        break;
    }
}

/* A workload that did not run gets only its context and batch, followed by the reason. */
static void print_table_line(row_printer *self, const json_t *row) {
    const char *error = json_string_value(json_object_get(row, "error"));
    for (int i = 0; i < (error ? WORKLOAD_COLUMNS : self->column_count); i++)
        add_cell(self->output_table, self->columns[i], row);
    if (error)
        table_end_row(self->output_table, error);
    table_print(self->output_table, stdout);
}

/* Prints a quoted CSV field. Text that a spreadsheet would take for a formula gets an apostrophe in
 * front. */
static void print_csv_text(const char *text) {
    putchar('"');
    if (*text && strchr("=+-@\t\r", *text))
        putchar('\'');
    for (; *text; text++) {
        if (*text == '"')
            putchar('"');
        putchar(*text);
    }
    putchar('"');
}

/* Prints the row's values, or with `as_heading` its keys. A null leaves its field empty. */
static void print_csv_line(json_t *row, bool as_heading) {
    const char *key = NULL, *separator = "";
    json_t *value = NULL;
    json_object_foreach (row, key, value) {
        fputs(separator, stdout);
        if (as_heading)
            fputs(key, stdout);
        else if (json_is_string(value))
            print_csv_text(json_string_value(value));
        else if (!json_is_null(value))
            json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
        separator = ",";
    }
    putchar('\n');
}

void print_row(row_printer *self, json_t *row) {
    if (self->given->json) {
        /* Only CSV needs every key in every row. In JSON, a row without an error lacks the key. */
        if (json_is_null(json_object_get(row, "error")))
            json_object_del(row, "error");
        write_json_line(stdout, json_incref(row));
    } else if (self->given->csv) {
        if (self->printed_rows == 0)
            print_csv_line(row, true);
        print_csv_line(row, false);
    } else {
        print_table_line(self, row);
    }
    self->printed_rows++;
}

void finish_row_printer(row_printer *self) {
    if (self->output_table && self->printed_rows > 0) {
        putchar('\n');
        table_print_legend(self->output_table, stdout);
    }
    if (self->output_table)
        table_destroy(self->output_table);
    free(self);
}
