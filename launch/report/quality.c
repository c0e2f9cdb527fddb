/* Shows eval's results in the report. `evaluations` has an array of `rows` for each run of eval,
 * with one JSON row for each variant (a model with its settings); the first is the baseline. A
 * retrieval row's "parts" are its pass counts for each context length and depth of the hidden
 * fact. */
#include "launch/report/quality.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "launch/eval/comparison.h"
#include "launch/report/heat_map.h"

_Static_assert((int)MAX_DEPTHS <= MAX_HEAT_COLUMNS && (int)MAX_LIST_VALUES <= MAX_HEAT_ROWS,
               "a map must hold all that eval measures");

/* Returns NULL for an empty array, or for NULL. */
static json_t *last_of(const json_t *array) {
    return json_array_get(array, json_array_size(array) - 1);
}

/* Rows do not name their run. A row is taken to continue the run of the row before it if it has
 * the same task and a later variant. */
static bool continues_run(const json_t *row, const json_t *previous) {
    char *task = task_title(row), *previous_task = task_title(previous);
    bool is_same_task = strcmp(task, previous_task) == 0;
    free(task);
    free(previous_task);
    return is_same_task && variant_letter(row) > variant_letter(previous);
}

void add_eval_row(json_t *evaluations, json_t *row) {
    const json_t *previous = last_of(last_of(evaluations));
    if (!previous || !continues_run(row, previous))
        json_array_append_new(evaluations, json_array());
    json_array_append(last_of(evaluations), row);
}

/* Returns the index of `value` in `values`, and appends it if it is new. Returns -1 if there is no
 * room for it. */
static int find_or_append(double *values, int *count, int capacity, double value) {
    int index = 0;
    while (index < *count && values[index] != value)
        index++;
    if (index == capacity)
        return -1;
    values[index] = value;
    *count = LS_MAX(*count, index + 1);
    return index;
}

/* Fills the map from a row's "parts", each of which has a context and a depth. Skips the parts that
 * did not run, and any with impossible values. */
static void fill_heat_map(const json_t *parts, heat_map *map) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        double context = result_number(part, "context"), depth = result_number(part, "depth");
        heat_cell cell = {result_number(part, "passed"), result_number(part, "samples")};
        bool has_place = context >= 1 && context <= INT32_MAX && depth >= 0 && depth <= 1;
        bool has_counts = cell.count >= 0 && cell.count <= cell.total && cell.total >= 1;
        if (!has_place || !has_counts)
            continue;
        int row = find_or_append(map->rows, &map->row_count, MAX_HEAT_ROWS, context);
        int column =
            find_or_append(map->columns, &map->column_count, MAX_HEAT_COLUMNS, 100 * depth);
        if (row >= 0 && column >= 0)
            map->cells[row][column] = cell;
    }
}

/* Adds one variant's heat map to the section, unless it has no results or the section is full. */
static void add_retrieval_chart(section *target, const json_t *row, const json_t *baseline_row) {
    heat_map map = {.x_unit = "depth of the fact, % of the document",
                    .y_unit = "context, tokens",
                    .unit = "found"};
    fill_heat_map(json_object_get(row, "parts"), &map);
    if (map.row_count == 0)
        return;
    char *variant = variant_title(row, baseline_row), *task = task_title(row);
    chart *canvas = add_chart(target, variant, task);
    if (canvas)
        draw_heat_map(canvas, &map);
    free(variant);
    free(task);
}

void draw_retrieval_section(const json_t *evaluations, section *target) {
    *target = (section){.name = "retrieval",
                        .title = "Retrieval",
                        .caption = "Needle in a haystack: the share of the facts hidden in a "
                                   "document that the model found. A depth of 0 is the document's "
                                   "start, furthest from the question."};
    for (size_t i = 0; i < json_array_size(evaluations); i++) {
        const json_t *rows = json_array_get(evaluations, i);
        const json_t *baseline_row = json_array_get(rows, 0);
        if (eval_task_named(result_text(baseline_row, "eval")) != RETRIEVAL)
            continue;
        for (size_t variant = 0; variant < json_array_size(rows); variant++)
            add_retrieval_chart(target, json_array_get(rows, variant), baseline_row);
    }
}

static void put_variant_list(ls_buffer *out, const json_t *rows) {
    put_markup(out, "<ul class=\"variants\">\n");
    for (size_t variant = 0; variant < json_array_size(rows); variant++) {
        const json_t *row = json_array_get(rows, variant);
        char *name = variant_title(row, json_array_get(rows, 0));
        put_markup(out, "<li>");
        put_escaped(out, ls_span_of(name));
        if (variant_caveat(row))
            put_markup(out, ". %s", variant_caveat(row));
        put_markup(out, "</li>\n");
        free(name);
    }
    put_markup(out, "</ul>\n");
}

/* Appends an HTML table with a column for each variant, and a line for each metric. */
static void put_comparison_table(ls_buffer *out, const json_t *rows) {
    put_markup(out, "<div class=\"rows\"><table>\n<tr><th></th>");
    for (size_t variant = 0; variant < json_array_size(rows); variant++)
        put_markup(out, "<th>%c</th>", variant_letter(json_array_get(rows, variant)));
    put_markup(out, "</tr>\n");
    json_t *lines = comparison_lines(rows);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        put_markup(out, "<tr><th scope=\"row\">");
        put_escaped(out, ls_span_of(json_string_value(json_array_get(line, 0))));
        put_markup(out, "</th>");
        for (size_t column = 1; column < json_array_size(line); column++)
            put_element(out, "td", json_string_value(json_array_get(line, column)));
        put_markup(out, "</tr>\n");
    }
    put_markup(out, "</table></div>\n");
    json_decref(lines);
}

static void put_comparison_legend(ls_buffer *out, const json_t *rows) {
    json_t *legend = comparison_legend(rows);
    put_markup(out, "<dl class=\"legend\">\n");
    for (size_t i = 0; i < json_array_size(legend); i++) {
        const json_t *entry = json_array_get(legend, i);
        put_element(out, "dt", json_string_value(json_array_get(entry, 0)));
        put_element(out, "dd", json_string_value(json_array_get(entry, 1)));
    }
    put_markup(out, "</dl>\n");
    json_decref(legend);
}

void put_comparisons(ls_buffer *out, const json_t *evaluations) {
    put_markup(out, "<h2 id=\"quality\">Quality</h2>\n<p>Each column is a variant: a model with "
                    "its settings. A is the baseline.</p>\n");
    for (size_t i = 0; i < json_array_size(evaluations); i++) {
        const json_t *rows = json_array_get(evaluations, i);
        char *task = task_title(json_array_get(rows, 0));
        put_element(out, "h3", task);
        free(task);
        put_variant_list(out, rows);
        put_comparison_table(out, rows);
        put_comparison_legend(out, rows);
    }
}
