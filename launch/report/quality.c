#include "launch/report/quality.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "launch/eval/table.h"
#include "launch/report/heat.h"

_Static_assert((int)MAX_DEPTHS <= MAX_HEAT_COLUMNS && (int)MAX_LIST_VALUES <= MAX_HEAT_ROWS,
               "a map must hold all that eval measures");

static const json_t *last_of(const json_t *array) {
    return json_array_get(array, json_array_size(array) - 1);
}

static bool follows(const json_t *row, const json_t *before) {
    char *task = name_task(row), *earlier_task = name_task(before);
    bool does = letter_of_side(row) > letter_of_side(before) && strcmp(task, earlier_task) == 0;
    free(task);
    free(earlier_task);
    return does;
}

void add_side(json_t *evaluations, json_t *row) {
    const json_t *before = last_of(last_of(evaluations));
    if (!before || !follows(row, before))
        json_array_append_new(evaluations, json_array());
    json_array_append((json_t *)last_of(evaluations), row);
}

/* Adds a value that is new. -1 if there is no room for it. */
static int index_among(double *values, int *count, int most, double value) {
    int index = 0;
    while (index < *count && values[index] != value)
        index++;
    if (index == most)
        return -1;
    values[index] = value;
    *count = LS_MAX(*count, index + 1);
    return index;
}

/* Contexts that did not fit have no share, and are left to the table. */
static void read_map(const json_t *parts, heat_map *map) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        double context = result_number(part, "context"), depth = result_number(part, "depth");
        heat_cell cell = {result_number(part, "passed"), result_number(part, "samples")};
        if (!(context >= 1 && context <= INT32_MAX && depth >= 0 && depth <= 1 && cell.count >= 0 &&
              cell.count <= cell.total && cell.total >= 1))
            continue;
        int row = index_among(map->rows, &map->row_count, MAX_HEAT_ROWS, context);
        int column = index_among(map->columns, &map->column_count, MAX_HEAT_COLUMNS, 100 * depth);
        if (row >= 0 && column >= 0)
            map->cells[row][column] = cell;
    }
}

static void draw_side(section *to, const json_t *row, const json_t *first) {
    heat_map map = {"depth of the fact, % of the document", "context, tokens", .unit = "found"};
    read_map(json_object_get(row, "parts"), &map);
    if (map.row_count == 0)
        return;
    char *side = name_side(row, first), *task = name_task(row);
    chart *on = add_chart(to, side, task);
    if (on)
        draw_heat_map(on, &map);
    free(side);
    free(task);
}

void draw_retrieval(const json_t *evaluations, section *to) {
    *to = (section){"retrieval", "Retrieval",
                    .caption = "The share of planted facts that the model gave back. A depth of 0 "
                               "is the document's start, furthest from the question."};
    for (size_t i = 0; i < json_array_size(evaluations); i++) {
        const json_t *sides = json_array_get(evaluations, i), *first = json_array_get(sides, 0);
        if (eval_task_named(result_text(first, "eval")) != RETRIEVAL)
            continue;
        for (size_t side = 0; side < json_array_size(sides); side++)
            draw_side(to, json_array_get(sides, side), first);
    }
}

static void put_sides(ls_buffer *to, const json_t *sides) {
    put(to, "<ul class=\"sides\">\n");
    for (size_t side = 0; side < json_array_size(sides); side++) {
        const json_t *row = json_array_get(sides, side);
        char *name = name_side(row, json_array_get(sides, 0));
        put(to, "<li>");
        put_text(to, ls_span_of(name));
        if (caveat_of_side(row))
            put(to, ". %s", caveat_of_side(row));
        put(to, "</li>\n");
        free(name);
    }
    put(to, "</ul>\n");
}

static void put_figures(ls_buffer *to, const json_t *sides) {
    put(to, "<div class=\"rows\"><table>\n<tr><th></th>");
    for (size_t side = 0; side < json_array_size(sides); side++)
        put(to, "<th>%c</th>", letter_of_side(json_array_get(sides, side)));
    put(to, "</tr>\n");
    json_t *lines = comparison_of(sides);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        put(to, "<tr><th scope=\"row\">");
        put_text(to, ls_span_of(json_string_value(json_array_get(line, 0))));
        put(to, "</th>");
        for (size_t side = 1; side < json_array_size(line); side++)
            put_element(to, "td", json_string_value(json_array_get(line, side)));
        put(to, "</tr>\n");
    }
    put(to, "</table></div>\n");
    json_decref(lines);
}

void put_comparisons(ls_buffer *to, const json_t *evaluations) {
    put(to, "<h2 id=\"quality\">Quality</h2>\n<p>Margins and intervals are of 95%%.</p>\n");
    for (size_t i = 0; i < json_array_size(evaluations); i++) {
        const json_t *sides = json_array_get(evaluations, i);
        char *task = name_task(json_array_get(sides, 0));
        put_element(to, "h3", task);
        free(task);
        put_sides(to, sides);
        put_figures(to, sides);
    }
}
