/* Writes the report's HTML page. An experiment is one workload that bench measured. Its attributes
 * say what was run: those before CONTEXT (model, device and so on) describe a whole run of bench,
 * and the rest (context, batch, ranks and so on) are table columns. Its metrics say what was
 * measured: those before FIRST_PHASE are table columns, and the rest are the times of a step's
 * phases. pop_group removes and returns a sorted list's leading experiments that agree in some
 * attributes. */
#include "launch/report/page.h"

#include <math.h>
#include <stdlib.h>

#include "launch/report/quality.h"

static const char page_styles[] =
    ":root{--paper:" LIGHT_PAPER ";--ink:" LIGHT_INK ";--soft:" LIGHT_SOFT ";--rule:" LIGHT_RULE
    "}\n"
    "@media(prefers-color-scheme:dark){"
    ":root{--paper:" DARK_PAPER ";--ink:" DARK_INK ";--soft:" DARK_SOFT ";--rule:" DARK_RULE "}}\n"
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
    "th[scope=row]{text-align:left;font-weight:400}ul.variants{list-style:none;padding:0}\n"
    "dl.legend{font-size:13px}\n";

/* The attributes before CONTEXT describe a whole run of bench, and head one of the page's tables.
 * The others are columns of that table. */
static const attribute_set run_attributes = BIT(CONTEXT) - 1;

static const char *const run_attribute_names[CONTEXT] = {
    [MODEL] = "Model",         [ATTENTION_DESIGN] = "Attention",
    [PARAMETERS] = "Size",     [WEIGHT_FORMAT] = "Weights",
    [KV_LAYOUT] = "KV layout", [KV_DTYPE] = "KV dtype",
    [MODE] = "Mode",           [SHARED_PREFIX] = "Prompts",
    [SHARD_OF] = "Shard",      [NEW_TOKENS] = "Output",
    [SAMPLING] = "Sampling",   [ENGINE_OPTIONS] = "Options",
    [DEVICE] = "Device",       [PROCESSOR] = "Processor",
    [NCCL_SETTINGS] = "NCCL",  [VERSION] = "Version",
};

static const struct {
    const char *name, *meaning;
} attribute_columns[ATTRIBUTES] = {
    [CONTEXT] = {"Context", "prompt tokens of a request; in a serving load, the most"},
    [BATCH] = {"Batch", "sequences that run at once; in a serving load, the most"},
    [RANKS] = {"Ranks", "the tensor-parallel size"},
    [HOSTS] = {"Hosts", "machines that the ranks ran on"},
    [KV_COPIES] = {"KV copies", "the most ranks that store the same keys and values"},
};

static const struct {
    const char *name, *unit;
    double scale; /* from the metric to `unit` */
    const char *meaning;
} metric_columns[FIRST_PHASE] = {
    [PREFILL_RATE] = {"Prefill", "tokens/s", 1, "prompt tokens a second, over all sequences"},
    [DECODE_RATE] = {"Decode", "tokens/s", 1, "generated tokens a second, over all sequences"},
    [TTFT] = {"TTFT", "s", 1, "time to first token, the median over requests"},
    [ITL] = {"ITL", "ms", 1e3, "inter-token latency, the median over tokens"},
    [ITL_P99] = {"ITL p99", "ms", 1e3, "the inter-token latency's 99th percentile"},
    [DECODE_ROOFLINE_SHARE] =
        {"Decode", "% of roofline", 100,
         "the decode rate against the best that the measured bandwidth and FLOP/s allow"},
    [BANDWIDTH_SHARE] =
        {"Bandwidth", "% used", 100,
         "the weights and KV cache that decoding reads, against the measured memory bandwidth"},
    [PEAK_MEMORY] = {"Peak memory", "GiB a rank", 0x1p-30,
                     "weights, scratch and KV cache on the rank that used the most"},
    [REFUSED_REQUESTS] = {"Refused", "requests", 1, "requests for which the queue had no room"},
    [CACHED_SPEEDUP] =
        {"Cached prefix", "speedup", 1,
         "how many times faster the prefill is when its prompts are in the prefix cache"},
    [KV_BYTES_PER_SEQUENCE] =
        {"KV cache", "MiB a sequence", 0x1p-20,
         "one copy of a sequence's keys, values and any recurrent state at this context"},
    [STATE_BYTES_PER_SEQUENCE] =
        {"Recurrent state", "MiB a sequence", 0x1p-20,
         "the part of that which Gated DeltaNet layers keep at any context"},
};

/* Appends a <dt> and <dd> with the distinct values of one attribute, if it has any. Those after the
 * first MAX_VALUES become an ellipsis. */
static void put_attribute_values(ls_buffer *out, experiment_list list, attribute which) {
    enum { MAX_VALUES = 8 };
    int count = 0;
    sort_experiments(list, BIT(which));
    while (list.count > 0 && count <= MAX_VALUES) {
        const char *text = pop_group(&list, BIT(which)).items[0]->attributes[which].text;
        if (!*text)
            continue;
        if (count == 0)
            put_markup(out, "<dt>%s</dt><dd>", run_attribute_names[which]);
        else
            put_markup(out, " · ");
        put_escaped(out, ls_span_of(count == MAX_VALUES ? "…" : text));
        count++;
    }
    if (count > 0)
        put_markup(out, "</dd>\n");
}

/* Says how to read the charts, and lists the models, settings and machines of all the runs. */
static void put_introduction(ls_buffer *out, const experiment_table *table) {
    put_markup(out, "<p>A point is the median of a workload's repeats, and its error bar is their "
                    "range. Each chart has scales of its own.");
    if (table->implausible_values > 0)
        put_markup(out, " Values that cannot be measurements are left out: %zu.",
                   table->implausible_values);
    put_markup(out, "</p>\n<dl>\n");
    for (attribute which = 0; which < CONTEXT; which++)
        put_attribute_values(out, table->experiments, which);
    put_markup(out, "</dl>\n");
}

/* Appends a section's charts. Those after the first OPEN_CHARTS are folded away. */
static void put_section(ls_buffer *out, const section *current) {
    enum { OPEN_CHARTS = 12 };
    put_markup(out, "<h2 id=\"%s\">%s</h2>\n<p>%s</p>\n<div class=\"charts\">\n", current->name,
               current->title, current->caption);
    for (int i = 0; i < current->chart_count; i++) {
        if (i == OPEN_CHARTS)
            put_markup(out, "</div>\n<details><summary>%d more</summary>\n<div class=\"charts\">\n",
                       current->chart_count - i);
        put_markup(out, "<figure id=\"%s-%d\">", current->name, i + 1);
        put_chart_in_page(out, &current->charts[i]);
        put_markup(out, "</figure>\n");
    }
    put_markup(out, "</div>%s\n", current->chart_count > OPEN_CHARTS ? "</details>" : "");
    if (current->omitted_charts > 0)
        put_markup(out, "<p>Charts left out: %zu. A report of fewer rows shows them.</p>\n",
                   current->omitted_charts);
}

/* Lists the experiments that did not run, and what each section without a chart would need. */
static void put_omissions(ls_buffer *out, const experiment_table *table, const section *sections) {
    ls_buffer items = {0};
    experiment_list all = table->experiments;
    attribute_set in_label =
        (varying_attributes(all) & table->key_attributes) | BIT(CONTEXT) | BIT(BATCH) | BIT(RANKS);
    sort_experiments(all, 0);
    for (size_t i = 0; i < all.count; i++) {
        if (!all.items[i]->error)
            continue;
        char *label = make_label(all.items[i], in_label);
        char *item = ls_format("%s: %s", label, all.items[i]->error);
        put_element(&items, "li", item);
        free(item);
        free(label);
    }
    for (const section *current = sections; current < sections + BENCH_SECTIONS; current++)
        if (current->chart_count == 0)
            put_markup(&items, "<li>%s: needs %s</li>\n", current->title, current->needs);
    if (items.bytes > 0)
        put_markup(out, "<h2>Not in the charts</h2>\n<ul>%s</ul>\n", items.text);
    free(items.text);
}

/* A metric gets a column only if some experiment has it above 0. */
static bool has_metric(experiment_list list, metric which) {
    for (size_t i = 0; i < list.count; i++)
        if (list.items[i]->metrics[which].median > 0)
            return true;
    return false;
}

/* Appends a cell with a metric's median, and with half its range as a percentage if it has one. */
static void put_metric_cell(ls_buffer *out, const experiment *row, metric which) {
    measurement value = row->metrics[which];
    put_markup(out, "<td>%s", format_number(value.median * metric_columns[which].scale).text);
    bool has_range = which <= ITL; /* bench records the range of these four only */
    if (has_range && value.min < value.max)
        put_markup(out, " <small>±%.0f%%</small>", 50 * (value.max - value.min) / value.median);
    put_markup(out, "</td>");
}

/* Appends an experiment's attributes, and then its `shown` metrics or the reason why it did not
 * run. */
static void put_table_row(ls_buffer *out, const experiment *row, const bool shown[FIRST_PHASE]) {
    put_markup(out, "<tr>");
    for (attribute which = CONTEXT; which < ATTRIBUTES; which++) {
        double value = row->attributes[which].value;
        put_element(out, "td", format_number(value > 0 ? value : NAN).text);
    }
    if (row->error) {
        put_markup(out, "<td colspan=\"%d\">", FIRST_PHASE);
        put_escaped(out, ls_span_of(row->error));
        put_markup(out, "</td>");
    } else {
        for (metric which = 0; which < FIRST_PHASE; which++)
            if (shown[which])
                put_metric_cell(out, row, which);
    }
    put_markup(out, "</tr>\n");
}

/* Appends a table with a row for each experiment, and a column for each metric that any of them
 * has. */
static void put_table(ls_buffer *out, experiment_list list) {
    bool shown[FIRST_PHASE];
    put_markup(out, "<div class=\"rows\"><table>\n<tr>");
    for (attribute which = CONTEXT; which < ATTRIBUTES; which++)
        put_element(out, "th", attribute_columns[which].name);
    for (metric which = 0; which < FIRST_PHASE; which++) {
        shown[which] = has_metric(list, which);
        if (shown[which])
            put_markup(out, "<th>%s<br><small>%s</small></th>", metric_columns[which].name,
                       metric_columns[which].unit);
    }
    put_markup(out, "</tr>\n");
    for (size_t i = 0; i < list.count; i++)
        put_table_row(out, list.items[i], shown);
    put_markup(out, "</table></div>\n");
}

/* Explains every column that any of the tables has. */
static void put_table_legend(ls_buffer *out, experiment_list list) {
    put_markup(out, "<dl class=\"legend\">\n");
    for (attribute which = CONTEXT; which < ATTRIBUTES; which++)
        put_markup(out, "<dt>%s</dt><dd>%s</dd>\n", attribute_columns[which].name,
                   attribute_columns[which].meaning);
    for (metric which = 0; which < FIRST_PHASE; which++)
        if (has_metric(list, which))
            put_markup(out, "<dt>%s, %s</dt><dd>%s</dd>\n", metric_columns[which].name,
                       metric_columns[which].unit, metric_columns[which].meaning);
    put_markup(out, "<dt>±</dt><dd>half of the range over the repeats</dd>\n</dl>\n");
}

/* Appends a table for each run of bench. Its heading names only what differs between the runs,
 * since the top of the page has what they share. */
static void put_tables(ls_buffer *out, experiment_list list) {
    put_markup(out, "<h2 id=\"rows\">All results</h2>\n");
    put_table_legend(out, list);
    attribute_set in_label = run_attributes & varying_attributes(list);
    sort_experiments(list, run_attributes);
    while (list.count > 0) {
        experiment_list run = pop_group(&list, run_attributes);
        char *label = make_label(run.items[0], in_label);
        if (*label)
            put_element(out, "h3", label);
        free(label);
        put_table(out, run);
    }
}

void put_page(ls_buffer *out, const experiment_table *table, const json_t *evaluations,
              const section sections[SECTIONS]) {
    bool has_speed = table->row_count > 0, has_quality = json_array_size(evaluations) > 0;
    const char *title = has_speed ? "Lockstep benchmarks" : "Lockstep evaluations";
    put_markup(out,
               "<!DOCTYPE html>\n" REPORT_SIGNATURE
               "\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
               "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
               "<title>%s</title>\n<style>\n%s%s</style>\n</head>\n<body>\n<h1>%s</h1>\n",
               title, chart_styles, page_styles, title);
    if (has_speed)
        put_introduction(out, table);
    put_markup(out, "<nav>\n");
    for (const section *current = sections; current < sections + SECTIONS; current++)
        if (current->chart_count > 0)
            put_markup(out, "<a href=\"#%s\">%s</a>\n", current->name, current->title);
    put_markup(out, "%s%s</nav>\n", has_quality ? "<a href=\"#quality\">Quality</a>\n" : "",
               has_speed ? "<a href=\"#rows\">All results</a>\n" : "");
    for (const section *current = sections; current < sections + SECTIONS; current++)
        if (current->chart_count > 0)
            put_section(out, current);
    if (has_quality)
        put_comparisons(out, evaluations);
    if (has_speed) {
        put_omissions(out, table, sections);
        put_tables(out, table->experiments);
    }
    put_markup(out, "</body>\n</html>\n");
}
