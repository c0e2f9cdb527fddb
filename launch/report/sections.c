#include "launch/report/sections.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/report/plots.h"

enum { COMFORTABLE_LINES = 6, COMFORTABLE_BARS = 8, MAX_BARS = 16 };

typedef struct subject subject;
/* `cells` are those that have the subject's figure, in a list that may be changed. */
typedef void painter(section *to, const subject *about, cell_list cells, trait_set identity);

struct subject {
    const char *name, *title, *caption, *needs;
    painter *paint;
    figure shown;
    const char *unit;
    double scale;
    trait x;
    bool is_efficiency;
};

/* Which traits differ within a chart; the others make small multiples. Those that people most often
 * compare come first, and the first that varies may crowd the chart. */
static trait_set traits_to_compare(cell_list cells, trait_set among, size_t comfortable,
                                   size_t most) {
    static const trait wanted[] = {DESIGN, LAYOUT, CACHE_TYPE, RANKS, SHARD,
                                   PREFIX, BATCH,  CONTEXT,    MODE,  DEVICE};
    trait_set chosen = 0;
    among &= varying_traits(cells);
    for (int i = 0; i < LS_COUNT(wanted); i++)
        if (among & BIT(wanted[i]) &&
            count_groups(cells, chosen | BIT(wanted[i])) <= (chosen ? comfortable : most))
            chosen |= BIT(wanted[i]);
    return chosen;
}

chart *add_chart(section *to, const char *subtitle, const char *footnote) {
    if (to->count == MAX_CHARTS) {
        to->left_out++;
        return NULL;
    }
    to->charts[to->count] = begin_chart(to->title, subtitle, footnote);
    return &to->charts[to->count++];
}

/* Under the title stands what sets the chart apart in its section. */
static chart *add_panel(section *to, const bench_cell *cell, trait_set fixed, trait_set varying) {
    trait_set on_top = varying | BIT(CONTEXT) | BIT(BATCH) | BIT(RANKS);
    char *subtitle = name_traits(cell, fixed & on_top);
    char *footnote = name_traits(cell, fixed & ~on_top);
    chart *added = add_chart(to, subtitle, footnote);
    free(subtitle);
    free(footnote);
    return added;
}

static series make_series(const subject *about, cell_list cells, trait_set named) {
    series line = {name_traits(*cells.at, named), .points = ls_alloc(cells.count, sizeof(point)),
                   .count = cells.count};
    const bench_cell *base = *cells.at;
    double rate_per_rank = base->figures[about->shown].median / base->traits[RANKS].value;
    for (size_t i = 0; i < cells.count; i++) {
        reading y = cells.at[i]->figures[about->shown];
        double x = cells.at[i]->traits[about->x].value;
        double ideal = about->x == RANKS ? rate_per_rank * x : NAN;
        double scale = about->is_efficiency ? about->scale / ideal : about->scale;
        line.points[i] = (point){x, y.median * scale, y.low * scale, y.high * scale, ideal * scale};
    }
    return line;
}

static char *against(const char *text, const series *line) {
    double ranks = line->points->x;
    return ls_format("%s%sagainst %s rank%s", text, *text ? ", " : "", number(ranks).text,
                     ranks == 1 ? "" : "s");
}

/* Says which rank count is 100%: on the axis, or in the legend if the lines differ in that. */
static void draw_efficiency(chart *on, line_plot *plot) {
    bool alike = true;
    for (int i = 0; i < plot->count; i++)
        alike &= plot->lines[i].points->x == plot->lines->points->x;
    for (series *line = plot->lines; !alike && line < plot->lines + plot->count; line++) {
        char *label = against(line->label, line);
        free(line->label);
        line->label = label;
    }
    char *unit = against(plot->y_unit, plot->lines);
    plot->y_unit = alike ? unit : plot->y_unit;
    draw_lines(on, plot);
    free(unit);
}

/* Drops the cells of experiments that have only one value of x. */
static cell_list keep_lines(cell_list cells, trait_set line_traits) {
    cell_list kept = {cells.at, 0};
    for (sort_cells(cells, line_traits); cells.count > 0;) {
        cell_list line = take_group(&cells, line_traits);
        for (size_t i = 0; line.count > 1 && i < line.count; i++)
            kept.at[kept.count++] = line.at[i];
    }
    return kept;
}

/* A series has the same style in all of a section's charts. */
static int style_of(bench_cell *cell, bench_cell *const firsts[STYLES], trait_set compared) {
    int style = 0;
    while (varying_traits((cell_list){(bench_cell *[]){firsts[style], cell}, 2}) & compared)
        style++;
    return style;
}

static void paint_lines(section *to, const subject *about, cell_list cells, trait_set identity) {
    trait_set line_traits = identity & ~BIT(about->x);
    cells = keep_lines(cells, line_traits);
    trait_set compared = traits_to_compare(cells, line_traits, COMFORTABLE_LINES, STYLES);
    trait_set fixed = line_traits & ~compared, varying = varying_traits(cells);
    bench_cell *firsts[STYLES] = {0}, **next = firsts;
    sort_cells(cells, compared);
    for (cell_list rest = cells; rest.count > 0;)
        *next++ = *take_group(&rest, compared).at;

    for (sort_cells(cells, fixed); cells.count > 0;) {
        cell_list panel = take_group(&cells, fixed);
        chart *on = add_panel(to, *panel.at, fixed, varying);
        if (!on)
            continue;
        line_plot plot = {about->x == RANKS ? "ranks" : "context, tokens", about->unit,
                          .of_ideal = about->is_efficiency};
        sort_cells(panel, compared);
        do {
            cell_list line = take_group(&panel, compared);
            sort_cells(line, BIT(about->x));
            plot.lines[plot.count] = make_series(about, line, compared);
            plot.lines[plot.count++].style = style_of(*line.at, firsts, compared);
        } while (panel.count > 0);
        about->is_efficiency ? draw_efficiency(on, &plot) : draw_lines(on, &plot);
        for (int i = 0; i < plot.count; i++) {
            free(plot.lines[i].label);
            free(plot.lines[i].points);
        }
    }
}

static void finish_bars(chart *on, bar_plot *plot) {
    if (on)
        draw_bars(on, plot);
    for (size_t i = 0; i < plot->count; i++)
        free(plot->bars[i].label);
    free(plot->bars);
}

static double copies_of(const bench_cell *cell) {
    return fmin(fmax(cell->traits[COPIES].value, 1), cell->traits[RANKS].value);
}

static void draw_cache_sizes(chart *on, cell_list cells, trait_set named) {
    static const char *const parts[] = {"one copy", "further copies, at most"};
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double most_bytes = 1;
    for (size_t i = 0; i < cells.count; i++)
        most_bytes = fmax(most_bytes, cells.at[i]->figures[SEQUENCE_BYTES].median);
    int unit = LS_MIN((int)log2(most_bytes) / 10, LS_COUNT(units) - 1);
    bar_plot plot = {units[unit], parts, LS_COUNT(parts), ls_alloc(cells.count, sizeof(bar)),
                     cells.count};
    for (size_t i = 0; i < cells.count; i++) {
        const bench_cell *cell = cells.at[i];
        double size = ldexp(cell->figures[SEQUENCE_BYTES].median, -10 * unit);
        double copies = copies_of(cell);
        char *name = name_traits(cell, named);
        plot.bars[i] = (bar){copies > 1 ? ls_format("%s · %s copies on %s", name,
                                                    number(copies).text, cell->traits[RANKS].text)
                                        : ls_format("%s", name),
                             {size, size * (copies - 1)}};
        free(name);
    }
    finish_bars(on, &plot);
}

/* Each kind of cache at its longest context, on the fewest ranks and on the most. */
static void paint_caches(section *to, const subject *about, cell_list cells, trait_set identity) {
    (void)about;
    trait_set model = identity & (BIT(MODEL) | BIT(PARAMETERS) | BIT(SHARD));
    trait_set kind = BIT(DESIGN) | BIT(LAYOUT) | BIT(CACHE_TYPE), fixed = model | BIT(CONTEXT);
    cell_list kept = {cells.at, 0};
    for (sort_cells(cells, model | kind); cells.count > 0;) {
        cell_list same = take_group(&cells, model | kind), longest = same;
        for (sort_cells(same, BIT(CONTEXT) | BIT(RANKS)); same.count > 0;)
            longest = take_group(&same, BIT(CONTEXT));
        bench_cell *fewest = *longest.at, *most = longest.at[longest.count - 1];
        kept.at[kept.count++] = fewest;
        if (copies_of(most) != copies_of(fewest))
            kept.at[kept.count++] = most;
    }
    trait_set varying = varying_traits(kept), named = BIT(DESIGN) | (kind & varying);
    for (sort_cells(kept, fixed); kept.count > 0;) {
        cell_list panel = take_group(&kept, fixed);
        sort_cells(panel, kind | BIT(RANKS));
        draw_cache_sizes(add_panel(to, *panel.at, fixed | (kind & ~named), varying), panel, named);
    }
}

static void paint_phases(section *to, const subject *about, cell_list cells, trait_set identity) {
    static const char *const parts[LS_PHASES] = {"matrices", "attention", "collectives", "sampling",
                                                 "host"};
    trait_set compared = traits_to_compare(cells, BIT(RANKS), MAX_BARS, MAX_BARS);
    if (count_groups(cells, compared) <= COMFORTABLE_BARS / 2)
        compared = traits_to_compare(cells, identity, COMFORTABLE_BARS, MAX_BARS);
    trait_set fixed = identity & ~compared, varying = varying_traits(cells);
    for (sort_cells(cells, fixed); cells.count > 0;) {
        cell_list panel = take_group(&cells, fixed);
        bar_plot plot = {about->unit, parts, LS_PHASES, ls_alloc(panel.count, sizeof(bar)),
                         panel.count};
        for (size_t i = 0; i < panel.count; i++) {
            plot.bars[i].label = name_traits(panel.at[i], compared);
            for (int phase = 0; phase < LS_PHASES; phase++)
                plot.bars[i].parts[phase] =
                    about->scale * fmax(panel.at[i]->figures[FIRST_PHASE + phase].median, 0);
        }
        finish_bars(add_panel(to, *panel.at, fixed, varying), &plot);
    }
}

#define RANK_COUNTS "two rank counts that are otherwise alike, on CPUs also in --threads"

static const subject subjects[BENCH_SECTIONS] = {
    {"decode-scaling", "Decode scaling",
     "Tokens a second over the whole batch. The ideal grows in proportion from the smallest rank "
     "count that fits.",
     RANK_COUNTS, paint_lines, DECODE_RATE, "tokens/s", 1, .x = RANKS},
    {"decode-efficiency", "Decode efficiency",
     "Throughput for each rank, against the smallest rank count that fits.", RANK_COUNTS,
     paint_lines, DECODE_RATE, "% of the ideal", 100, .x = RANKS, .is_efficiency = true},
    {"prefill-scaling", "Prefill scaling", "Prompt tokens a second over the whole batch.",
     "prefill at " RANK_COUNTS, paint_lines, PREFILL_RATE, "tokens/s", 1, .x = RANKS},
    {"prefill-efficiency", "Prefill efficiency",
     "Prompt tokens for each rank, against the smallest rank count that fits.",
     "prefill at " RANK_COUNTS, paint_lines, PREFILL_RATE, "% of the ideal", 100, .x = RANKS,
     .is_efficiency = true},
    {"between-tokens", "Time between tokens", "The median wait for a sequence's next token.",
     "two contexts", paint_lines, BETWEEN_TOKENS, "ms", 1e3, .x = CONTEXT},
    {"first-token", "Time to the first token", "The median over sequences.",
     "prefill at two contexts", paint_lines, FIRST_TOKEN, "seconds", 1, .x = CONTEXT},
    {"cache-size", "Cache size of one sequence",
     "Over all ranks, at the longest context that was asked for. Where ranks share heads unevenly, "
     "only some heads have that many copies.",
     "rows that record the cache's size", paint_caches, .shown = SEQUENCE_BYTES},
    {"step-time", "Where a step's time goes",
     "One decode step on rank 0, timed in a pass of its own. Collectives include waiting for "
     "slower ranks.",
     "rows with phase times", paint_phases, FIRST_PHASE, "ms", .scale = 1e3},
};

void draw_sections(const cell_table *table, section sections[BENCH_SECTIONS]) {
    cell_list cells = {ls_alloc(table->cells.count, sizeof(bench_cell *)), 0};
    for (int i = 0; i < BENCH_SECTIONS; i++) {
        const subject *about = &subjects[i];
        sections[i] = (section){about->name, about->title, about->caption, .needs = about->needs};
        cells.count = 0;
        for (size_t row = 0; row < table->cells.count; row++)
            if (table->cells.at[row]->figures[about->shown].median > 0)
                cells.at[cells.count++] = table->cells.at[row];
        about->paint(&sections[i], about, cells, table->identity);
    }
    free(cells.at);
}
