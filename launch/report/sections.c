/* Divides bench's experiments among the report's charts. An experiment has metrics, and attributes
 * that say what was run (model, batch, ranks and so on); an attribute_set is a bit mask of those.
 * The key attributes are those that tell experiments apart. Within one chart, the `compared`
 * attributes differ between its lines or bars, and the `fixed` ones are the same. pop_group removes
 * and returns a sorted list's leading experiments that agree in some attributes. */
#include "launch/report/sections.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/report/plots.h"

enum { PREFERRED_LINES = 6, PREFERRED_BARS = 8, MAX_BARS = 16 }; /* in one chart */

typedef struct section_spec section_spec;

/* Draws all of a section's charts. `list` holds the experiments that have the section's metric, and
 * may be reordered and overwritten. */
typedef void section_drawer(section *target, const section_spec *spec, experiment_list list,
                            attribute_set key_attributes);

struct section_spec {
    const char *name, *title, *caption, *needs; /* as in `section` */
    section_drawer *draw;
    metric y;
    const char *unit;
    double scale;       /* from the metric to `unit` */
    attribute x;        /* of a line chart: RANKS or CONTEXT */
    bool is_efficiency; /* shows the metric as a share of linear scaling */
};

/* Chooses, among `candidates`, the attributes whose values share a chart as its lines or bars. Each
 * combination of the other attributes gets a chart of its own. The first attribute that is chosen
 * may give up to `max_count` lines or bars; more are chosen while that gives `preferred_count` or
 * fewer. */
static attribute_set attributes_to_compare(experiment_list list, attribute_set candidates,
                                           size_t preferred_count, size_t max_count) {
    /* Those that people most often compare come first. */
    static const attribute by_priority[] = {
        ATTENTION_DESIGN, WEIGHT_FORMAT,  KV_LAYOUT, KV_DTYPE, RANKS,
        SHARD_OF,         SHARED_PREFIX,  BATCH,     CONTEXT,  MODE,
        SAMPLING,         ENGINE_OPTIONS, DEVICE};
    attribute_set chosen = 0;
    candidates &= varying_attributes(list);
    for (int i = 0; i < LS_COUNT(by_priority); i++) {
        attribute_set next = BIT(by_priority[i]);
        size_t limit = chosen ? preferred_count : max_count;
        if (candidates & next && count_groups(list, chosen | next) <= limit)
            chosen |= next;
    }
    return chosen;
}

chart *add_chart(section *target, const char *subtitle, const char *footnote) {
    if (target->chart_count == MAX_CHARTS) {
        target->omitted_charts++;
        return NULL;
    }
    target->charts[target->chart_count] = begin_chart(target->title, subtitle, footnote);
    return &target->charts[target->chart_count++];
}

/* Like add_chart, for experiments that agree with `example` in the attributes `fixed`. The subtitle
 * names the workload and whatever is `varying` across the section; the footnote names the rest. */
static chart *add_labelled_chart(section *target, const experiment *example, attribute_set fixed,
                                 attribute_set varying) {
    attribute_set in_subtitle = varying | BIT(CONTEXT) | BIT(BATCH) | BIT(RANKS);
    char *subtitle = make_label(example, fixed & in_subtitle);
    char *footnote = make_label(example, fixed & ~in_subtitle);
    chart *added = add_chart(target, subtitle, footnote);
    free(subtitle);
    free(footnote);
    return added;
}

/* Returns a line through experiments that are sorted by spec->x, labelled with the attributes
 * `in_label`. Against ranks, each point also has its ideal value: linear scaling from the first
 * point. An efficiency chart shows each value relative to that. Free the line's label and
 * points. */
static series make_series(const section_spec *spec, experiment_list list, attribute_set in_label) {
    const experiment *first = list.items[0];
    series line = {.label = make_label(first, in_label),
                   .points = ls_alloc(list.count, sizeof(point)),
                   .count = list.count};
    double rate_per_rank = first->metrics[spec->y].median / first->attributes[RANKS].value;
    for (size_t i = 0; i < list.count; i++) {
        measurement y = list.items[i]->metrics[spec->y];
        double x = list.items[i]->attributes[spec->x].value;
        double ideal = spec->x == RANKS ? rate_per_rank * x : NAN;
        double scale = spec->is_efficiency ? spec->scale / ideal : spec->scale;
        line.points[i] = (point){.x = x,
                                 .y = y.median * scale,
                                 .low = y.min * scale,
                                 .high = y.max * scale,
                                 .ideal = ideal * scale};
    }
    return line;
}

/* Returns a new copy of `text` with the rank count of the line's first point added, as in "batch 8,
 * against 2 ranks". */
static char *with_base_ranks(const char *text, const series *line) {
    double ranks = line->points[0].x;
    return ls_format("%s%sagainst %s rank%s", text, *text ? ", " : "", format_number(ranks).text,
                     ranks == 1 ? "" : "s");
}

/* Draws a plot of scaling efficiency, and says which rank count is 100%: on the axis if all lines
 * start at the same one, and otherwise in each line's label. */
static void draw_efficiency(chart *canvas, line_plot *plot) {
    bool have_same_base = true;
    for (int i = 0; i < plot->count; i++)
        have_same_base &= plot->lines[i].points[0].x == plot->lines[0].points[0].x;
    char *unit = NULL;
    if (have_same_base) {
        unit = with_base_ranks(plot->y_unit, &plot->lines[0]);
        plot->y_unit = unit;
    } else {
        for (series *line = plot->lines; line < plot->lines + plot->count; line++) {
            char *label = with_base_ranks(line->label, line);
            free(line->label);
            line->label = label;
        }
    }
    draw_line_plot(canvas, plot);
    free(unit);
}

/* Experiments that agree in `line_attributes` form a line. Drops, in place, the experiments that
 * would be the only point of theirs. */
static experiment_list drop_single_points(experiment_list list, attribute_set line_attributes) {
    experiment_list kept = {.items = list.items};
    sort_experiments(list, line_attributes);
    while (list.count > 0) {
        experiment_list line = pop_group(&list, line_attributes);
        for (size_t i = 0; line.count > 1 && i < line.count; i++)
            kept.items[kept.count++] = line.items[i];
    }
    return kept;
}

/* Gives each combination of the compared attributes one style in all of a section's charts. */
typedef struct {
    attribute_set compared;
    const experiment *examples[STYLES]; /* [style]: an experiment that is drawn in it */
} style_map;

/* Gives a style (a colour and a marker) to each combination of the compared attributes in `list`,
 * of which there must be at most STYLES. */
static style_map assign_styles(experiment_list list, attribute_set compared) {
    style_map map = {.compared = compared};
    sort_experiments(list, compared);
    for (int style = 0; list.count > 0; style++)
        map.examples[style] = pop_group(&list, compared).items[0];
    return map;
}

/* Returns the style that assign_styles gave to the experiment's values of the compared
 * attributes. */
static int style_of(const style_map *map, const experiment *drawn) {
    int style = 0;
    while (!agree_in(map->examples[style], drawn, map->compared))
        style++;
    return style;
}

/* Draws one chart, with a line for each combination of the compared attributes in `list`. */
static void draw_line_chart(chart *canvas, const section_spec *spec, experiment_list list,
                            const style_map *styles) {
    line_plot plot = {.x_unit = spec->x == RANKS ? "ranks" : "context, tokens",
                      .y_unit = spec->unit,
                      .is_share_of_ideal = spec->is_efficiency};
    sort_experiments(list, styles->compared);
    do {
        experiment_list line = pop_group(&list, styles->compared);
        sort_experiments(line, BIT(spec->x));
        plot.lines[plot.count] = make_series(spec, line, styles->compared);
        plot.lines[plot.count].style = style_of(styles, line.items[0]);
        plot.count++;
    } while (list.count > 0);
    if (spec->is_efficiency)
        draw_efficiency(canvas, &plot);
    else
        draw_line_plot(canvas, &plot);
    for (int i = 0; i < plot.count; i++) {
        free(plot.lines[i].label);
        free(plot.lines[i].points);
    }
}

/* Draws the charts of a metric against the ranks or the context. Experiments that differ only in
 * that x attribute form a line, and each combination of the fixed attributes gets a chart. */
static void draw_line_section(section *target, const section_spec *spec, experiment_list list,
                              attribute_set key_attributes) {
    attribute_set line_attributes = key_attributes & ~BIT(spec->x);
    list = drop_single_points(list, line_attributes);
    attribute_set compared = attributes_to_compare(list, line_attributes, PREFERRED_LINES, STYLES);
    attribute_set fixed = line_attributes & ~compared, varying = varying_attributes(list);
    style_map styles = assign_styles(list, compared);
    sort_experiments(list, fixed);
    while (list.count > 0) {
        experiment_list in_chart = pop_group(&list, fixed);
        chart *canvas = add_labelled_chart(target, in_chart.items[0], fixed, varying);
        if (canvas)
            draw_line_chart(canvas, spec, in_chart, &styles);
    }
}

/* `canvas` is NULL if its section was full. The bars are freed all the same. */
static void draw_and_free_bars(chart *canvas, bar_plot *plot) {
    if (canvas)
        draw_bar_plot(canvas, plot);
    for (size_t i = 0; i < plot->count; i++)
        free(plot->bars[i].label);
    free(plot->bars);
}

/* Returns how many ranks store the same keys and values, clamped to between 1 and the rank
 * count. */
static double kv_copies_of(const experiment *self) {
    return fmin(fmax(self->attributes[KV_COPIES].value, 1), self->attributes[RANKS].value);
}

/* Draws a bar for each experiment: one sequence's keys and values, their duplicates on other ranks,
 * and any recurrent state. All are in the unit, a power of 1024, that suits the largest. */
static void draw_kv_size_chart(chart *canvas, experiment_list list, attribute_set in_label) {
    static const char *const segments[] = {"one copy", "further copies, at most",
                                           "recurrent state"};
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double max_bytes = 1;
    for (size_t i = 0; i < list.count; i++)
        max_bytes = fmax(max_bytes, list.items[i]->metrics[KV_BYTES_PER_SEQUENCE].median);
    int unit = LS_MIN((int)log2(max_bytes) / 10, LS_COUNT(units) - 1);
    bar_plot plot = {.unit = units[unit],
                     .segment_names = segments,
                     .segment_count = LS_COUNT(segments),
                     .bars = ls_alloc(list.count, sizeof(bar)),
                     .count = list.count};
    for (size_t i = 0; i < list.count; i++) {
        const experiment *each = list.items[i];
        double size = ldexp(each->metrics[KV_BYTES_PER_SEQUENCE].median, -10 * unit);
        /* fmax turns the NaN of a model without a state into 0. */
        double state = ldexp(each->metrics[STATE_BYTES_PER_SEQUENCE].median, -10 * unit);
        state = fmin(fmax(state, 0), size);
        double copies = kv_copies_of(each);
        char *label = make_label(each, in_label);
        if (copies > 1) {
            char *longer = ls_format("%s · %s copies on %s", label, format_number(copies).text,
                                     each->attributes[RANKS].text);
            free(label);
            label = longer;
        }
        plot.bars[i] =
            (bar){.label = label, .segments = {size - state, (size - state) * (copies - 1), state}};
    }
    draw_and_free_bars(canvas, &plot);
}

/* Of each group that agrees in the attributes `by`, keeps in place only the longest context: on the
 * fewest ranks, and on the most ranks too if that changes the number of KV copies. */
static experiment_list keep_longest_contexts(experiment_list list, attribute_set by) {
    experiment_list kept = {.items = list.items};
    sort_experiments(list, by);
    while (list.count > 0) {
        experiment_list group = pop_group(&list, by), longest = group;
        sort_experiments(group, BIT(CONTEXT) | BIT(RANKS));
        while (group.count > 0)
            longest = pop_group(&group, BIT(CONTEXT));
        experiment *fewest_ranks = longest.items[0], *most_ranks = longest.items[longest.count - 1];
        kept.items[kept.count++] = fewest_ranks;
        if (kv_copies_of(most_ranks) != kv_copies_of(fewest_ranks))
            kept.items[kept.count++] = most_ranks;
    }
    return kept;
}

/* Draws the KV cache sizes: a chart for each model and context, and a bar for each kind of cache. A
 * bar's label names its attention design and what else varies; the chart's labels name the rest. */
static void draw_kv_size_section(section *target, const section_spec *spec, experiment_list list,
                                 attribute_set key_attributes) {
    (void)spec;
    attribute_set model = key_attributes & (BIT(MODEL) | BIT(PARAMETERS) | BIT(SHARD_OF));
    attribute_set cache_kind = BIT(ATTENTION_DESIGN) | BIT(KV_LAYOUT) | BIT(KV_DTYPE);
    attribute_set fixed = model | BIT(CONTEXT);
    list = keep_longest_contexts(list, model | cache_kind);
    attribute_set varying = varying_attributes(list);
    attribute_set on_bars = BIT(ATTENTION_DESIGN) | (cache_kind & varying);
    attribute_set on_chart = fixed | (cache_kind & ~on_bars);
    sort_experiments(list, fixed);
    while (list.count > 0) {
        experiment_list in_chart = pop_group(&list, fixed);
        sort_experiments(in_chart, cache_kind | BIT(RANKS));
        chart *canvas = add_labelled_chart(target, in_chart.items[0], on_chart, varying);
        draw_kv_size_chart(canvas, in_chart, on_bars);
    }
}

/* Draws the charts of a step's time: a bar for each experiment, with a segment for each phase. */
static void draw_phase_section(section *target, const section_spec *spec, experiment_list list,
                               attribute_set key_attributes) {
    static const char *const phase_names[LS_PHASES] = {[LS_MATRICES] = "GEMM",
                                                       [LS_ATTENTION] = "attention",
                                                       [LS_COLLECTIVES] = "collectives",
                                                       [LS_SAMPLING] = "sampling",
                                                       [LS_HOST] = "host"};
    /* A chart compares rank counts, and other attributes too only if there are few of those. */
    attribute_set compared = attributes_to_compare(list, BIT(RANKS), MAX_BARS, MAX_BARS);
    if (count_groups(list, compared) <= PREFERRED_BARS / 2)
        compared = attributes_to_compare(list, key_attributes, PREFERRED_BARS, MAX_BARS);
    attribute_set fixed = key_attributes & ~compared, varying = varying_attributes(list);
    sort_experiments(list, fixed);
    while (list.count > 0) {
        experiment_list in_chart = pop_group(&list, fixed);
        bar_plot plot = {.unit = spec->unit,
                         .segment_names = phase_names,
                         .segment_count = LS_PHASES,
                         .bars = ls_alloc(in_chart.count, sizeof(bar)),
                         .count = in_chart.count};
        for (size_t i = 0; i < in_chart.count; i++) {
            const measurement *phases = &in_chart.items[i]->metrics[FIRST_PHASE];
            plot.bars[i].label = make_label(in_chart.items[i], compared);
            for (int phase = 0; phase < LS_PHASES; phase++) /* fmax turns NaN into 0 */
                plot.bars[i].segments[phase] = spec->scale * fmax(phases[phase].median, 0);
        }
        draw_and_free_bars(add_labelled_chart(target, in_chart.items[0], fixed, varying), &plot);
    }
}

#define TWO_RANK_COUNTS "two rank counts with otherwise equal options, on CPUs including --threads"

static const section_spec section_specs[BENCH_SECTIONS] = {
    {.name = "decode-scaling",
     .title = "Decode scaling",
     .caption = "Generated tokens a second, over the whole batch. The ideal is linear scaling from "
                "the smallest rank count that fits.",
     .needs = TWO_RANK_COUNTS,
     .draw = draw_line_section,
     .y = DECODE_RATE,
     .unit = "tokens/s",
     .scale = 1,
     .x = RANKS},
    {.name = "decode-efficiency",
     .title = "Decode efficiency",
     .caption = "Decode throughput as a share of the ideal, which is linear scaling from the "
                "smallest rank count that fits.",
     .needs = TWO_RANK_COUNTS,
     .draw = draw_line_section,
     .y = DECODE_RATE,
     .unit = "% of the ideal",
     .scale = 100,
     .x = RANKS,
     .is_efficiency = true},
    {.name = "prefill-scaling",
     .title = "Prefill scaling",
     .caption = "Prompt tokens a second, over the whole batch.",
     .needs = "prefill at " TWO_RANK_COUNTS,
     .draw = draw_line_section,
     .y = PREFILL_RATE,
     .unit = "tokens/s",
     .scale = 1,
     .x = RANKS},
    {.name = "prefill-efficiency",
     .title = "Prefill efficiency",
     .caption = "Prefill throughput as a share of the ideal, which is linear scaling from the "
                "smallest rank count that fits.",
     .needs = "prefill at " TWO_RANK_COUNTS,
     .draw = draw_line_section,
     .y = PREFILL_RATE,
     .unit = "% of the ideal",
     .scale = 100,
     .x = RANKS,
     .is_efficiency = true},
    {.name = "between-tokens",
     .title = "Inter-token latency (ITL)",
     .caption = "The median wait for a sequence's next token.",
     .needs = "two contexts",
     .draw = draw_line_section,
     .y = ITL,
     .unit = "ms",
     .scale = 1e3,
     .x = CONTEXT},
    {.name = "first-token",
     .title = "Time to first token (TTFT)",
     .caption = "The median wait from a request's arrival to its first token.",
     .needs = "prefill at two contexts",
     .draw = draw_line_section,
     .y = TTFT,
     .unit = "seconds",
     .scale = 1,
     .x = CONTEXT},
    {.name = "cache-size",
     .title = "KV cache size of one sequence",
     .caption = "Summed over all ranks, at the longest context that was asked for. If the KV heads "
                "do not divide evenly among the ranks, only some heads have that many copies.",
     .needs = "rows that record the KV cache's size",
     .draw = draw_kv_size_section,
     .y = KV_BYTES_PER_SEQUENCE},
    {.name = "step-time",
     .title = "Step time by phase",
     .caption = "One decode step on rank 0, timed in a separate run. GEMM is the weight matrices. "
                "Collectives include waiting for slower ranks, and host is the time in which the "
                "device is idle.",
     .needs = "rows with phase times",
     .draw = draw_phase_section,
     .y = FIRST_PHASE,
     .unit = "ms",
     .scale = 1e3},
};

void draw_bench_sections(const experiment_table *table, section sections[BENCH_SECTIONS]) {
    experiment_list all = table->experiments;
    experiment_list with_metric = {.items = ls_alloc(all.count, sizeof(experiment *))};
    for (int i = 0; i < BENCH_SECTIONS; i++) {
        const section_spec *spec = &section_specs[i];
        sections[i] = (section){.name = spec->name,
                                .title = spec->title,
                                .caption = spec->caption,
                                .needs = spec->needs};
        with_metric.count = 0;
        for (size_t j = 0; j < all.count; j++)
            if (all.items[j]->metrics[spec->y].median > 0)
                with_metric.items[with_metric.count++] = all.items[j];
        spec->draw(&sections[i], spec, with_metric, table->key_attributes);
    }
    free(with_metric.items);
}
