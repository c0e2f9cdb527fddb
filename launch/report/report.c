/* The `report` command. It reads the result rows of bench and eval, and writes a folder with an
 * HTML page and an SVG file for each chart. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "launch/commands.h"
#include "launch/report/page.h"
#include "launch/report/quality.h"

typedef struct {
    char *path;
    ls_buffer text; /* if empty, an earlier report's file of that name is removed */
} report_file;

/* The page, and every chart that a report can have. */
enum { MAX_REPORT_FILES = 1 + SECTIONS * MAX_CHARTS };

/* Whether the path is a regular file that has a REPORT_SIGNATURE. */
static bool is_from_a_report(const char *path) {
    struct stat status;
    FILE *file = lstat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re") : NULL;
    if (!file)
        return false;
    char start[64];
    size_t bytes = fread(start, 1, sizeof start, file);
    fclose(file);
    return memmem(start, bytes, REPORT_SIGNATURE, strlen(REPORT_SIGNATURE)) != NULL;
}

/* Fails if writing the file would overwrite one that no report wrote. */
static bool check_overwrite(const report_file *output, ls_error *error) {
    struct stat status;
    bool overwrites = output->text.bytes > 0 && lstat(output->path, &status) == 0;
    if (overwrites && !is_from_a_report(output->path))
        return ls_fail(error, "%s is not from a report; move it, or choose another --output",
                       output->path);
    return true;
}

/* Removes an earlier report's file, and writes the new one if there is any text for it. */
static bool replace_file(const report_file *output, ls_error *error) {
    if (is_from_a_report(output->path) && remove(output->path) != 0)
        return ls_fail(error, "cannot replace %s: %s", output->path, strerror(errno));
    if (output->text.bytes == 0)
        return true;
    FILE *file = fopen(output->path, "wxe");
    if (!file)
        return ls_fail(error, "cannot write %s: %s", output->path, strerror(errno));
    bool written = fwrite(output->text.text, output->text.bytes, 1, file) == 1;
    if (fclose(file) == 0 && written)
        return true;
    ls_error_set(error, "cannot write %s: %s", output->path, strerror(errno));
    remove(output->path);
    return false;
}

/* Sets the path and the text of every file, in memory. files[0] is the page. Each chart number that
 * is not used gets a path with no text, so that an earlier report's chart there is removed. */
static void render_files(const json_t *rows, const char *folder,
                         report_file files[MAX_REPORT_FILES]) {
    json_t *bench_rows = json_array(), *evaluations = json_array();
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        if (is_eval_row(row))
            add_eval_row(evaluations, row);
        else
            json_array_append(bench_rows, row);
    }
    experiment_table table = read_experiments(bench_rows);
    section *sections = ls_alloc(SECTIONS, sizeof *sections);
    draw_bench_sections(&table, sections);
    draw_retrieval_section(evaluations, &sections[BENCH_SECTIONS]);
    files[0].path = ls_format("%s/index.html", folder);
    put_page(&files[0].text, &table, evaluations, sections);
    report_file *file = &files[1];
    for (section *each = sections; each < sections + SECTIONS; each++) {
        for (int i = 0; i < MAX_CHARTS; i++) {
            file->path = ls_format("%s/%s-%d.svg", folder, each->name, i + 1);
            if (i < each->chart_count)
                put_chart_as_file(&file->text, &each->charts[i]);
            free_chart(&each->charts[i]);
            file++;
        }
    }
    free(sections);
    free_experiments(&table);
    json_decref(bench_rows);
    json_decref(evaluations);
}

/* Writes the report into `folder`, and prints the page's path. It checks that no file would
 * overwrite a foreign one before it touches any. */
static bool write_report(const json_t *rows, const char *folder, ls_error *error) {
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return ls_fail(error, "cannot make the folder %s: %s", folder, strerror(errno));
    report_file files[MAX_REPORT_FILES] = {0};
    render_files(rows, folder, files);
    bool ok = true;
    for (int i = 0; ok && i < MAX_REPORT_FILES; i++)
        ok = check_overwrite(&files[i], error);
    for (int i = 0; ok && i < MAX_REPORT_FILES; i++)
        ok = replace_file(&files[i], error);
    if (ok)
        puts(files[0].path);
    for (int i = 0; i < MAX_REPORT_FILES; i++) {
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
        ok = ls_fail(error, "%s has no rows; " RESULTS_HINT, given->files[0]);
    ok = ok && write_report(rows, given->output ? given->output : "report", error);
    json_decref(rows);
    return ok;
}
