#include "launch/report/page.h"

#include <math.h>
#include <stdlib.h>

#include "launch/report/quality.h"

static const char page_styles[] =
    "html{color-scheme:light dark;background:var(--paper);color:var(--ink);"
    "font:15px/1.5 system-ui,Helvetica,Arial,sans-serif}\n"
    "body{max-width:1380px;margin:0 auto;padding:24px clamp(10px,3vw,32px) 64px}\n"
    "h1{margin:0;font-size:28px}h2{margin:44px 0 0;font-size:20px}h3{font-size:15px;"
    "margin:24px 0 6px}\n"
    "summary{cursor:pointer;margin:12px 0}ul{padding-left:20px;font-size:13px}\n"
    "p,ul{margin:4px 0 14px;color:var(--soft)}h3,dd,li{overflow-wrap:anywhere}\n"
    "dl{display:grid;grid-template-columns:auto 1fr;gap:2px 20px}dt{color:var(--soft)}"
    "dd{margin:0}\n"
    "nav{display:flex;flex-wrap:wrap;gap:8px;margin-top:20px}\n"
    "nav a{color:inherit;text-decoration:none;padding:2px 12px;border:1px solid var(--rule);"
    "border-radius:16px}nav a:hover{background:var(--rule)}\n"
    ".charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,400px),1fr));"
    "gap:14px}\n"
    "figure{margin:0;border:1px solid var(--rule);border-radius:8px;break-inside:avoid}"
    "svg{display:block}text.subtitle{font-weight:600}\n"
    ".rows{overflow-x:auto}table{border-collapse:collapse;font-size:13px;white-space:nowrap;"
    "font-variant-numeric:tabular-nums}\n"
    "th,td{padding:3px 10px;text-align:right;border-bottom:1px solid var(--rule)}"
    "th{vertical-align:bottom}\n"
    "small,td[colspan]{color:var(--soft);font-weight:400}td[colspan]{text-align:left}\n"
    "th[scope=row]{text-align:left;font-weight:400}ul.sides{list-style:none;padding:0}\n";

static const char *const trait_names[CONTEXT] = {
    [MODEL] = "Model",     [DESIGN] = "Design",         [PARAMETERS] = "Size",
    [LAYOUT] = "Layout",   [CACHE_TYPE] = "Cache type", [MODE] = "Mode",
    [PREFIX] = "Prompts",  [SHARD] = "Shard",           [NEW_TOKENS] = "Output",
    [DEVICE] = "Device",   [PROCESSOR] = "Processor",   [NCCL] = "NCCL",
    [VERSION] = "Version",
};

static const struct {
    const char *name, *unit;
    double scale;
} columns[FIRST_PHASE] = {
    [PREFILL_RATE] = {"Prefill", "tokens/s", 1},
    [DECODE_RATE] = {"Decode", "tokens/s", 1},
    [FIRST_TOKEN] = {"First token", "s", 1},
    [BETWEEN_TOKENS] = {"Between tokens", "ms", 1e3},
    [BETWEEN_TOKENS_P99] = {"p99", "ms", 1e3},
    [DECODE_LIMIT_SHARE] = {"Decode limit", "%", 100},
    [BANDWIDTH_SHARE] = {"Bandwidth", "%", 100},
    [PEAK_MEMORY] = {"Peak memory", "GiB a rank", 0x1p-30},
    [REFUSED] = {"Refused", "requests", 1},
    [CACHED_SPEEDUP] = {"Cached prefix", "times sooner", 1},
    [SEQUENCE_BYTES] = {"Cache", "MiB a sequence", 0x1p-20},
};

/* The traits before the context describe a run of bench; the others, a cell in it. */
static const trait_set run_traits = BIT(CONTEXT) - 1;

static void put_setup(ls_buffer *to, cell_list cells) {
    enum { MOST_VALUES = 8 };
    put(to, "<dl>\n");
    for (int which = 0; which < CONTEXT; which++) {
        int values = 0;
        sort_cells(cells, BIT(which));
        for (cell_list rest = cells; rest.count > 0 && values <= MOST_VALUES;) {
            const char *text = (*take_group(&rest, BIT(which)).at)->traits[which].text;
            if (!*text)
                continue;
            if (values++ == 0)
                put(to, "<dt>%s</dt><dd>", trait_names[which]);
            else
                put(to, " · ");
            put_text(to, ls_span_of(values > MOST_VALUES ? "…" : text));
        }
        put(to, "%s", values > 0 ? "</dd>\n" : "");
    }
    put(to, "</dl>\n");
}

static void put_introduction(ls_buffer *to, const cell_table *table) {
    put(to, "<p>A point is the median of a cell's repeats, and its "
            "error bar their range. Each chart has scales of its own.");
    if (table->has_mean_times)
        put(to, " Rows without a time between tokens show the mean, from their decode rate.");
    if (table->odd_figures > 0)
        put(to, " Figures that cannot be measurements are left out: %zu.", table->odd_figures);
    put(to, "</p>\n");
    put_setup(to, table->cells);
}

static void put_section(ls_buffer *to, const section *part) {
    enum { OPEN_CHARTS = 12 };
    put(to, "<h2 id=\"%s\">%s</h2>\n<p>%s</p>\n<div class=\"charts\">\n", part->name, part->title,
        part->caption);
    for (int i = 0; i < part->count; i++) {
        if (i == OPEN_CHARTS)
            put(to, "</div>\n<details><summary>%d more</summary>\n<div class=\"charts\">\n",
                part->count - i);
        put(to, "<figure id=\"%s-%d\">", part->name, i + 1);
        put_chart_in_page(to, &part->charts[i]);
        put(to, "</figure>\n");
    }
    put(to, "</div>%s\n", part->count > OPEN_CHARTS ? "</details>" : "");
    if (part->left_out > 0)
        put(to, "<p>Charts left out: %zu. A report of fewer rows shows them.</p>\n",
            part->left_out);
}

static void put_omissions(ls_buffer *to, const cell_table *table, const section *sections) {
    ls_buffer items = {0};
    trait_set named =
        (varying_traits(table->cells) & table->identity) | BIT(CONTEXT) | BIT(BATCH) | BIT(RANKS);
    sort_cells(table->cells, 0);
    for (size_t i = 0; i < table->cells.count; i++) {
        const bench_cell *cell = table->cells.at[i];
        if (!cell->error)
            continue;
        char *name = name_traits(cell, named), *item = ls_format("%s: %s", name, cell->error);
        put_element(&items, "li", item);
        free(item);
        free(name);
    }
    for (const section *part = sections; part < sections + BENCH_SECTIONS; part++)
        if (part->count == 0)
            put(&items, "<li>%s: needs %s</li>\n", part->title, part->needs);
    if (items.bytes > 0)
        put(to, "<h2>Not in the charts</h2>\n<ul>%s</ul>\n", items.text);
    free(items.text);
}

static void put_row(ls_buffer *to, const bench_cell *cell, const bool shown[FIRST_PHASE]) {
    put(to, "<tr>");
    for (int which = CONTEXT; which < TRAITS; which++)
        put_element(to, "td",
                    number(cell->traits[which].value > 0 ? cell->traits[which].value : NAN).text);
    if (cell->error) {
        put(to, "<td colspan=\"%d\">", FIRST_PHASE);
        put_text(to, ls_span_of(cell->error));
        put(to, "</td>");
    }
    for (int i = 0; !cell->error && i < FIRST_PHASE; i++) {
        reading value = cell->figures[i];
        if (!shown[i])
            continue;
        put(to, "<td>%s", number(value.median * columns[i].scale).text);
        if (value.low < value.high && i <= BETWEEN_TOKENS)
            put(to, " <small>±%.0f%%</small>", 50 * (value.high - value.low) / value.median);
        put(to, "</td>");
    }
    put(to, "</tr>\n");
}

static void put_table(ls_buffer *to, cell_list cells) {
    bool shown[FIRST_PHASE] = {0};
    put(to, "<div class=\"rows\"><table>\n<tr><th>Context</th><th>Batch</th><th>Ranks</th>"
            "<th>Hosts</th><th>KV copies</th>");
    for (int i = 0; i < FIRST_PHASE; i++) {
        for (size_t row = 0; row < cells.count; row++)
            shown[i] |= cells.at[row]->figures[i].median > 0;
        if (shown[i])
            put(to, "<th>%s<br><small>%s</small></th>", columns[i].name, columns[i].unit);
    }
    put(to, "</tr>\n");
    for (size_t row = 0; row < cells.count; row++)
        put_row(to, cells.at[row], shown);
    put(to, "</table></div>\n");
}

static void put_tables(ls_buffer *to, cell_list cells) {
    put(to, "<h2 id=\"rows\">Rows</h2>\n<p>± is half of the range over the repeats.</p>\n");
    /* What all runs share is at the top of the page. */
    trait_set named = run_traits & varying_traits(cells);
    for (sort_cells(cells, run_traits); cells.count > 0;) {
        cell_list run = take_group(&cells, run_traits);
        char *name = name_traits(*run.at, named);
        if (*name)
            put_element(to, "h3", name);
        free(name);
        put_table(to, run);
    }
}

void put_page(ls_buffer *to, const cell_table *table, const json_t *evaluations,
              const section sections[SECTIONS]) {
    bool has_speed = table->rows > 0, has_quality = json_array_size(evaluations) > 0;
    const char *title = has_speed ? "Lockstep benchmarks" : "Lockstep evaluations";
    put(to,
        "<!DOCTYPE html>\n" SIGNATURE "\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
        "<title>%s</title>\n<style>\n%s%s</style>\n</head>\n<body>\n<h1>%s</h1>\n",
        title, chart_styles, page_styles, title);
    if (has_speed)
        put_introduction(to, table);
    put(to, "<nav>\n");
    for (const section *part = sections; part < sections + SECTIONS; part++)
        if (part->count > 0)
            put(to, "<a href=\"#%s\">%s</a>\n", part->name, part->title);
    put(to, "%s%s</nav>\n", has_quality ? "<a href=\"#quality\">Quality</a>\n" : "",
        has_speed ? "<a href=\"#rows\">Rows</a>\n" : "");
    for (const section *part = sections; part < sections + SECTIONS; part++)
        if (part->count > 0)
            put_section(to, part);
    if (has_quality)
        put_comparisons(to, evaluations);
    if (has_speed) {
        put_omissions(to, table, sections);
        put_tables(to, table->cells);
    }
    put(to, "</body>\n</html>\n");
}
