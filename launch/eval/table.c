#include "launch/eval/table.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/numbers.h"
#include "launch/results/results.h"

/* Each returns a new string, or NULL for a figure that the row lacks. */
typedef json_t *cell_writer(const json_t *row);

static json_t *if_known(double value, json_t *text) {
    if (isfinite(value))
        return text;
    json_decref(text);
    return NULL;
}

static json_t *figure(const char *format, double value) {
    return if_known(value, json_sprintf(format, value));
}

static json_t *cache_size(const json_t *row) {
    double bytes = result_number(row, "kv_bytes_per_sequence");
    return bytes >= 0 && bytes < 0x1p62 ? json_string(ls_size((size_t)bytes).text) : NULL;
}

static json_t *token_bytes(const json_t *row) {
    return figure("%.0f",
                  result_number(row, "kv_bytes_per_sequence") / result_number(row, "context"));
}

static json_t *agreement(const json_t *row) {
    return figure("%.1f%%", 100 * result_number(row, "top_token_agreement"));
}

static json_t *scored_tokens(const json_t *row) {
    return figure("%.0f", result_number(row, "tokens"));
}

static json_t *perplexity(const json_t *row) {
    return figure("%.3f", result_number(row, "perplexity"));
}

static json_t *bits_per_byte(const json_t *row) {
    return figure("%.4f", result_number(row, "bits_per_byte"));
}

static json_t *with_margin(const char *format, double value, double margin) {
    json_t *text = figure(format, value);
    if (!text || isnan(margin))
        return text;
    json_t *both = json_sprintf("%s +-%.4f", json_string_value(text), margin);
    json_decref(text);
    return both;
}

static json_t *log_perplexity(const json_t *row) {
    return with_margin("%.4f", result_number(row, "log_perplexity"),
                       result_number(row, "log_perplexity_margin"));
}

static json_t *log_change(const json_t *row) {
    return with_margin("%+.4f", result_number(row, "log_perplexity_change"),
                       result_number(row, "log_perplexity_change_margin"));
}

static json_t *passed(const json_t *row) {
    if (json_object_get(row, "error"))
        return json_string("does not fit");
    double count = result_number(row, "passed"), samples = result_number(row, "samples");
    return if_known(count / samples, json_sprintf("%.0f/%.0f", count, samples));
}

static json_t *share(const json_t *row) {
    double value = result_number(row, "share"), low = result_number(row, "share_low"),
           high = result_number(row, "share_high");
    return if_known(value + low + high,
                    json_sprintf("%.0f%% (%.0f-%.0f)", 100 * value, 100 * low, 100 * high));
}

static json_t *changes(const json_t *row) {
    double lost = result_number(row, "lost"), gained = result_number(row, "gained");
    return if_known(lost + gained, json_sprintf("%.0f, %.0f", lost, gained));
}

static json_t *chance(const json_t *row) {
    return figure("%.2g", result_number(row, "p_value"));
}

/* Leaves out a line that no side has a figure for. */
static void add_line(json_t *lines, const char *name, const json_t *sides, cell_writer *write) {
    json_t *line = json_pack("[s]", name);
    bool any = false;
    for (size_t i = 0; i < json_array_size(sides); i++) {
        json_t *cell = write(json_array_get(sides, i));
        any |= cell != NULL;
        json_array_append_new(line, cell ? cell : json_string("-"));
    }
    if (any)
        json_array_append(lines, line);
    json_decref(line);
}

static void add_parts(json_t *lines, const json_t *rows) {
    const json_t *parts = json_object_get(json_array_get(rows, 0), "parts");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *sides = json_array();
        for (size_t side = 0; side < json_array_size(rows); side++) {
            json_t *part = json_array_get(json_object_get(json_array_get(rows, side), "parts"), i);
            json_array_append(sides, part ? part : json_null());
        }
        const json_t *part = json_array_get(parts, i);
        char *name =
            json_object_get(part, "kind")
                ? ls_format("%s: %s", result_text(part, "group"), result_text(part, "kind"))
                : ls_format("context %.0f, depth %.0f%%", result_number(part, "context"),
                            100 * result_number(part, "depth"));
        add_line(lines, name, sides, passed);
        free(name);
        json_decref(sides);
    }
}

json_t *comparison_of(const json_t *rows) {
    static const struct {
        const char *name;
        cell_writer *write;
    } figures[] = {
        {"tokens scored", scored_tokens},      {"perplexity", perplexity},
        {"bits a byte", bits_per_byte},        {"log-perplexity", log_perplexity},
        {"its change from A", log_change},     {"passed in all", passed},
        {"share (95% interval)", share},       {"lost, gained against A", changes},
        {"p of that split by chance", chance}, {"top-token agreement with A", agreement},
        {"cache bytes a token", token_bytes},  {"cache of the longest sequence", cache_size},
    };
    json_t *lines = json_array();
    add_parts(lines, rows);
    for (int i = 0; i < LS_COUNT(figures); i++)
        add_line(lines, figures[i].name, rows, figures[i].write);
    return lines;
}

char *name_task(const json_t *row) {
    eval_task task = eval_task_named(result_text(row, "eval"));
    if (task == PERPLEXITY)
        return ls_format("Perplexity on %s, in windows of %.0f tokens", result_text(row, "text"),
                         result_number(row, "context"));
    return ls_format("%s, seed %lld", task == RETRIEVAL ? "Retrieval" : "Instructions",
                     (long long)json_integer_value(json_object_get(row, "seed")));
}

char letter_of_side(const json_t *row) {
    double side = result_number(row, "side");
    return (char)(side >= 0 && side <= MAX_TEXTS ? 'A' + (int)side : '?');
}

char *name_side(const json_t *row, const json_t *first) {
    double kv_heads = result_number(row, "kv_heads");
    char *heads = result_number(row, "latent_width") > 0 || isnan(kv_heads)
                      ? ls_format("%s", result_text(row, "design"))
                      : ls_format("%.0f KV head%s", kv_heads, kv_heads == 1 ? "" : "s");
    const char *device = result_text(row, "device");
    bool elsewhere = strcmp(device, result_text(first, "device")) != 0;
    char *name = ls_format("%c: %s, %s, %s cache%s%s%s%s", letter_of_side(row),
                           result_text(row, "model"), heads, result_text(row, "kv_dtype"),
                           strcmp(result_text(row, "kv_layout"), "stripe") == 0 ? ", striped" : "",
                           json_is_false(json_object_get(row, "chat")) ? ", plain prompts" : "",
                           elsewhere ? ", on " : "", elsewhere ? device : "");
    free(heads);
    return name;
}

const char *caveat_of_side(const json_t *row) {
    return result_number(row, "side") > 0 && result_number(row, "compared_tokens") == 0
               ? "Its tokenizer or template is not A's, so no token is compared with A's."
               : NULL;
}

static void print_sides(FILE *file, const json_t *rows) {
    for (size_t side = 0; side < json_array_size(rows); side++) {
        const json_t *row = json_array_get(rows, side);
        char *name = name_side(row, json_array_get(rows, 0));
        fprintf(file, "  %s\n", name);
        if (caveat_of_side(row))
            fprintf(file, "     %s\n", caveat_of_side(row));
        free(name);
    }
}

void print_comparison(FILE *file, const json_t *rows) {
    enum { NAME_COLUMNS = 30, CELL_COLUMNS = 18 };
    char *title = name_task(json_array_get(rows, 0));
    fprintf(file, "%s\n", title);
    free(title);
    print_sides(file, rows);
    fprintf(file, "\n%*s", NAME_COLUMNS, "");
    for (size_t side = 0; side < json_array_size(rows); side++)
        fprintf(file, "%*c", CELL_COLUMNS, letter_of_side(json_array_get(rows, side)));
    json_t *lines = comparison_of(rows);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        fprintf(file, "\n%-*s", NAME_COLUMNS, json_string_value(json_array_get(line, 0)));
        for (size_t side = 1; side < json_array_size(line); side++)
            fprintf(file, " %*s", CELL_COLUMNS - 1, json_string_value(json_array_get(line, side)));
    }
    fputc('\n', file);
    json_decref(lines);
}
