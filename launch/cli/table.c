/* Text tables with aligned columns. rows[complete_rows] is the row that is being filled, and always
 * exists. A row that was ended early has a `remainder`: text that runs across its remaining
 * columns. */
#include "launch/cli/table.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/numbers.h"

enum { GAP = 2 }; /* spaces between two columns */

typedef struct {
    char **cells; /* [column] */
    int cell_count;
    char *remainder; /* see table_end_row; or NULL */
    bool starred;
} table_row;

struct table {
    table_column *columns;
    int column_count, indent;
    int *widths; /* [column], 0 for a hidden one; NULL until the first table_print */
    /* The row after the complete ones is being filled. */
    table_row *rows;
    size_t complete_rows, printed_rows, capacity;
};

static table_row new_row(const table *self) {
    return (table_row){.cells = ls_alloc(self->column_count, sizeof(char *))};
}

static void free_row(table_row *row) {
    for (int i = 0; i < row->cell_count; i++)
        free(row->cells[i]);
    free(row->cells);
    free(row->remainder);
}

static void start_row(table *self) {
    self->rows =
        ls_reserve(self->rows, &self->capacity, self->complete_rows + 1, sizeof *self->rows);
    self->rows[self->complete_rows] = new_row(self);
}

table *table_create(const table_column *columns, int column_count, int indent) {
    table *self = ls_alloc(1, sizeof *self);
    self->columns = ls_copy(columns, column_count, sizeof *columns);
    self->column_count = column_count;
    self->indent = indent;
    start_row(self);
    return self;
}

void table_destroy(table *self) {
    for (size_t i = 0; i <= self->complete_rows; i++)
        free_row(&self->rows[i]);
    free(self->rows);
    free(self->widths);
    free(self->columns);
    free(self);
}

void table_end_row(table *self, const char *text) {
    self->rows[self->complete_rows++].remainder = text ? ls_format("%s", text) : NULL;
    start_row(self);
}

void table_add(table *self, const char *format, ...) {
    table_row *row = &self->rows[self->complete_rows];
    va_list arguments;
    va_start(arguments, format);
    row->cells[row->cell_count++] = ls_vformat(format, arguments);
    va_end(arguments);
    if (row->cell_count == self->column_count)
        table_end_row(self, NULL);
}

void table_add_number(table *self, double value, int decimals, const char *unit) {
    if (isnan(value))
        table_add(self, "%s", "");
    else
        table_add(self, "%.*f%s", decimals, value, unit);
}

void table_star_row(table *self) {
    self->rows[self->complete_rows].starred = true;
}

/* Returns a new copy of a heading's upper or lower line. A heading of one line is the lower one. */
static char *heading_line(const char *heading, bool upper) {
    const char *newline = strchr(heading, '\n');
    if (upper)
        return ls_format("%.*s", newline ? (int)(newline - heading) : 0, heading);
    return ls_format("%s", newline ? newline + 1 : heading);
}

static table_row heading_row(const table *self, bool upper) {
    table_row row = new_row(self);
    for (; row.cell_count < self->column_count; row.cell_count++)
        row.cells[row.cell_count] = heading_line(self->columns[row.cell_count].heading, upper);
    return row;
}

static int widest_cell(const table_row *rows, size_t count, int column) {
    int width = 0;
    for (const table_row *row = rows; row < rows + count; row++)
        if (column < row->cell_count)
            width = LS_MAX(width, (int)strlen(row->cells[column]));
    return width;
}

/* Prints a row's visible cells, with `if_empty` for an empty one. Spaces are held back until text
 * follows them, so that no line ends with any. */
static void print_row(const table *self, const table_row *row, const char *if_empty, FILE *file) {
    int spaces = self->indent;
    if (row->starred)
        spaces -= fprintf(file, "*");
    for (int column = 0; column < row->cell_count; column++) {
        if (self->widths[column] == 0)
            continue;
        const char *text = *row->cells[column] ? row->cells[column] : if_empty;
        int padding = LS_MAX(self->widths[column] - (int)strlen(text), 0);
        int before = self->columns[column].right_aligned ? padding : 0;
        spaces += before;
        if (*text) {
            fprintf(file, "%*s%s", spaces, "", text);
            spaces = 0;
        }
        spaces += padding - before + GAP;
    }
    if (row->remainder)
        fprintf(file, "%*s%s", spaces, "", row->remainder);
    fputc('\n', file);
}

/* Sets each column's width from its heading and the rows so far, or to 0 if it is hidden. Then
 * prints the headings' upper line if any has one, and their lower line. */
static void fix_widths_and_print_headings(table *self, FILE *file) {
    table_row headings[] = {heading_row(self, true), heading_row(self, false)};
    bool has_upper_line = false;
    self->widths = ls_alloc(self->column_count, sizeof *self->widths);
    for (int i = 0; i < self->column_count; i++) {
        int cells = widest_cell(self->rows, self->complete_rows, i);
        int heading = widest_cell(headings, LS_COUNT(headings), i);
        if (cells == 0 && self->columns[i].hidden_if_empty)
            continue;
        self->widths[i] = LS_MAX(LS_MAX(cells, heading), self->columns[i].min_width);
        has_upper_line |= *headings[0].cells[i] != '\0';
    }
    if (has_upper_line)
        print_row(self, &headings[0], "", file);
    print_row(self, &headings[1], "", file);
    free_row(&headings[0]);
    free_row(&headings[1]);
}

void table_print(table *self, FILE *file) {
    if (!self->widths)
        fix_widths_and_print_headings(self, file);
    while (self->printed_rows < self->complete_rows)
        print_row(self, &self->rows[self->printed_rows++], "-", file);
}

static bool is_in_legend(const table *self, int column) {
    return self->columns[column].meaning && self->widths[column] > 0;
}

void table_print_legend(const table *self, FILE *file) {
    int width = 0;
    for (int i = 0; i < self->column_count; i++)
        if (is_in_legend(self, i))
            width = LS_MAX(width, (int)strlen(self->columns[i].heading) + 1);
    for (int i = 0; i < self->column_count; i++) {
        if (!is_in_legend(self, i))
            continue;
        char *name = ls_format("%s:", self->columns[i].heading), *newline = strchr(name, '\n');
        if (newline)
            *newline = ' ';
        fprintf(file, "%*s%-*s %s\n", self->indent + GAP, "", width, name,
                self->columns[i].meaning);
        free(name);
    }
}
