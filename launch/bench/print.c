/* A row as a line of a table, of JSON Lines or of CSV. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "launch/bench/rows.h"
#include "launch/cli/output.h"
#include "launch/results/results.h"

static void print_cell(double value, int width, int decimals, const char *unit) {
    if (isnan(value))
        printf("%*s", width, "-");
    else
        printf("%*.*f%s", width - (int)strlen(unit), decimals, value, unit);
}

/* Half of the range over the repeats. */
static void print_rate(const json_t *row, const char *key) {
    char *least = ls_format("%s_min", key), *most = ls_format("%s_max", key);
    double rate = result_number(row, key);
    print_cell(rate, 10, 1, "");
    print_cell(50 * (result_number(row, most) - result_number(row, least)) / rate, 6, 0, "%");
    free(least);
    free(most);
}

static void print_table_line(const options *given, const json_t *row) {
    printf("%7.0f %5.0f", result_number(row, "context"), result_number(row, "batch"));
    const char *error = json_string_value(json_object_get(row, "error"));
    if (error) {
        printf("  %s\n", error);
        return;
    }
    print_rate(row, "prefill_tokens_per_s");
    print_cell(100 * result_number(row, "prefill_limit_share"), 6, 0, "%");
    print_rate(row, "decode_tokens_per_s");
    print_cell(100 * result_number(row, "decode_limit_share"), 6, 0, "%");
    print_cell(1e3 * result_number(row, "first_token_s"), 9, 0, "");
    print_cell(1e3 * result_number(row, "between_tokens_s"), 8, 2, "");
    print_cell(1e3 * result_number(row, "between_tokens_s_p95"), 8, 2, "");
    print_cell(1e3 * result_number(row, "between_tokens_s_p99"), 8, 2, "");
    double step_s = 0;
    for (int phase = 0; phase < LS_PHASES; phase++)
        step_s += result_number(row, phase_keys[phase]);
    for (int phase = 0; phase < LS_PHASES; phase++)
        print_cell(100 * result_number(row, phase_keys[phase]) / step_s, 5, 0, "");
    printf("%10s", ls_size((size_t)result_number(row, "peak_memory_bytes")).text);
    print_cell(result_number(row, "refused_requests"), 8, 0, "");
    if (given->cached_prefix)
        print_cell(result_number(row, "cached_prefix_speedup"), 8, 1, "x");
    putchar('\n');
}

static void print_table_heading(const options *given) {
    printf("%13s%22s%22s%9s%24s%25s\n", "", "prefill", "decode", "first", "between tokens, ms",
           "a step's time, %");
    printf("context batch%10s%6s%6s%10s%6s%6s%9s%8s%8s%8s%5s%5s%5s%5s%5s%10s%8s%s\n", "tokens/s",
           "+-", "limit", "tokens/s", "+-", "limit", "ms", "median", "p95", "p99", "mat", "att",
           "coll", "draw", "host", "memory", "refused", given->cached_prefix ? "  cached" : "");
}

/* An apostrophe keeps a spreadsheet from taking text for a formula. */
static void print_csv_value(const json_t *value) {
    const char *text = json_string_value(value);
    if (text) {
        fputs(*text && strchr("=+-@\t\r", *text) ? "\"'" : "\"", stdout);
        for (; *text; text++)
            fputs(*text == '"' ? "\"\"" : (char[]){*text, '\0'}, stdout);
        putchar('"');
    } else if (!json_is_null(value)) {
        json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
    }
}

static void print_csv_line(json_t *row, bool heading) {
    const char *key = NULL, *comma = "";
    json_t *value = NULL;
    json_object_foreach (row, key, value) {
        printf("%s%s", comma, heading ? key : "");
        if (!heading)
            print_csv_value(value);
        comma = ",";
    }
    putchar('\n');
}

void print_row(const options *given, json_t *row, bool first) {
    if (given->json) {
        /* CSV has all columns in every line; here a row that has no error lacks the key. */
        if (json_is_null(json_object_get(row, "error")))
            json_object_del(row, "error");
        write_json_line(stdout, json_incref(row));
    } else if (given->csv) {
        if (first)
            print_csv_line(row, true);
        print_csv_line(row, false);
    } else {
        if (first)
            print_table_heading(given);
        print_table_line(given, row);
    }
}
