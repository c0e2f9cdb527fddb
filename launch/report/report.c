/* `report`: reads the rows of bench and eval, and writes a folder with a page and its charts. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "launch/commands.h"
#include "launch/report/page.h"
#include "launch/report/quality.h"

typedef struct {
    char *path;
    ls_buffer text; /* empty for a chart that only an earlier report may have had */
} report_file;

enum { FILES = 1 + SECTIONS * MAX_CHARTS };

static bool is_from_a_report(const char *path) {
    struct stat status;
    FILE *file = lstat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re") : NULL;
    if (!file)
        return false;
    char start[64];
    size_t bytes = fread(start, 1, sizeof start, file);
    fclose(file);
    return memmem(start, bytes, SIGNATURE, strlen(SIGNATURE)) != NULL;
}

static bool may_write(const report_file *each, ls_error *error) {
    return each->text.bytes == 0 || lstat(each->path, &(struct stat){0}) != 0 ||
           is_from_a_report(each->path) ||
           ls_fail(error, "%s is not from a report; move it, or choose another --output",
                   each->path);
}

static bool replace(const report_file *each, ls_error *error) {
    if (is_from_a_report(each->path) && remove(each->path) != 0)
        return ls_fail(error, "cannot replace %s: %s", each->path, strerror(errno));
    if (each->text.bytes == 0)
        return true;
    FILE *file = fopen(each->path, "wxe");
    if (!file)
        return ls_fail(error, "cannot write %s: %s", each->path, strerror(errno));
    bool written = fwrite(each->text.text, each->text.bytes, 1, file) == 1;
    if (fclose(file) == 0 && written)
        return true;
    ls_error_set(error, "cannot write %s: %s", each->path, strerror(errno));
    remove(each->path);
    return false;
}

static void compose(const json_t *rows, const char *folder, report_file files[FILES]) {
    json_t *measured = json_array(), *evaluations = json_array();
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        is_eval_row(row) ? add_side(evaluations, row) : (void)json_array_append(measured, row);
    }
    cell_table table = read_cells(measured);
    section *sections = ls_alloc(SECTIONS, sizeof *sections);
    draw_sections(&table, sections);
    draw_retrieval(evaluations, &sections[BENCH_SECTIONS]);
    files->path = ls_format("%s/index.html", folder);
    put_page(&files->text, &table, evaluations, sections);
    for (section *part = sections; part < sections + SECTIONS; part++) {
        for (int i = 0; i < MAX_CHARTS; i++) {
            (++files)->path = ls_format("%s/%s-%d.svg", folder, part->name, i + 1);
            if (i < part->count)
                put_chart_as_file(&files->text, &part->charts[i]);
            free_chart(&part->charts[i]);
        }
    }
    free(sections);
    free_cells(&table);
    json_decref(measured);
    json_decref(evaluations);
}

static bool write_report(const json_t *rows, const char *folder, ls_error *error) {
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return ls_fail(error, "cannot make the folder %s: %s", folder, strerror(errno));
    report_file files[FILES] = {0};
    compose(rows, folder, files);
    bool ok = true;
    for (int i = 0; ok && i < FILES; i++)
        ok = may_write(&files[i], error);
    for (int i = 0; ok && i < FILES; i++)
        ok = replace(&files[i], error);
    if (ok)
        puts(files->path);
    for (int i = 0; i < FILES; i++) {
        free(files[i].path);
        free(files[i].text.text);
    }
    return ok;
}

bool run_report(const options *given, ls_error *error) {
    json_t *rows = json_array();
    bool ok = true;
    for (int i = 0; ok && i < given->file_count; i++)
        ok = read_results(given->files[i], rows, error);
    if (ok && json_array_size(rows) == 0)
        ok = ls_fail(error, "%s has no rows; " RESULTS_HINT, *given->files);
    ok = ok && write_report(rows, given->output ? given->output : "report", error);
    json_decref(rows);
    return ok;
}
