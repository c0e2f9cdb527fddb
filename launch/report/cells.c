#include "launch/report/cells.h"

#include <math.h>
#include <stdlib.h>

#include "launch/bench/trial.h"
#include "launch/report/markup.h"

static const char *const figure_keys[FIRST_PHASE] = {
    [PREFILL_RATE] = "prefill_tokens_per_s",
    [DECODE_RATE] = "decode_tokens_per_s",
    [FIRST_TOKEN] = "first_token_s",
    [BETWEEN_TOKENS] = "between_tokens_s",
    [BETWEEN_TOKENS_P99] = "between_tokens_s_p99",
    [DECODE_LIMIT_SHARE] = "decode_limit_share",
    [BANDWIDTH_SHARE] = "bandwidth_share",
    [PEAK_MEMORY] = "peak_memory_bytes",
    [REFUSED] = "refused_requests",
    [CACHED_SPEEDUP] = "cached_prefix_speedup",
    [SEQUENCE_BYTES] = "kv_bytes_per_sequence",
};

static bool is_plausible(double value) {
    return value >= 1e-12 && value <= 1e18;
}

static bool has(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    return value && !json_is_null(value);
}

/* A value of any type keeps its rows apart from others. Empty for none, 0 and false. */
static char *text_of(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    double amount = result_number(row, key);
    if (!has(row, key) || json_is_false(value) || amount == 0)
        return ls_format("%s", "");
    if (amount >= 1 && amount < 1e12 && amount == floor(amount))
        return ls_format("%s", number(amount).text);
    if (json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value))
        return ls_format("%s", json_string_value(value));
    return json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
}

/* Adds a key's value to a trait, if the row has one. A plural `after` loses its s for 1. */
static void describe(bench_cell *self, trait which, const json_t *row, const char *before,
                     const char *key, const char *after) {
    char *value = text_of(row, key), *so_far = self->traits[which].text;
    double amount = result_number(row, key);
    if (*value) {
        int plural = amount == 1 && *after && after[strlen(after) - 1] == 's';
        self->traits[which].text =
            ls_format("%s%s%s%s%.*s", so_far, *so_far ? ", " : "", before,
                      json_is_true(json_object_get(row, key)) && *before ? "" : value,
                      (int)strlen(after) - plural, after);
        self->traits[which].value = isnan(amount) ? 0 : amount;
        free(so_far);
    }
    free(value);
}

static void read_traits(bench_cell *self, const json_t *row) {
    static const struct {
        trait which;
        const char *before, *key, *after;
    } phrases[] = {
        {MODEL, "", "model", ""},
        {MODEL, "", "layers", " layers"},
        {MODEL, "dummy weights", "dummy_weights", ""},
        {DESIGN, "", "design", ""},
        {PARAMETERS, "", "parameters", " parameters"},
        {LAYOUT, "", "kv_layout", ""},
        {CACHE_TYPE, "", "kv_dtype", " cache"},
        {MODE, "decode only", "decode_only", ""},
        {MODE, "load of ", "arrivals_per_s", " a second"},
        {SHARD, "one shard of ", "shard_of", ""},
        {NEW_TOKENS, "", "new_tokens", " new tokens"},
        {DEVICE, "", "device", ""},
        {PROCESSOR, "", "processor", ""},
        {NCCL, "", "nccl_settings", ""},
        {VERSION, "Lockstep ", "version", ""},
        {CONTEXT, "context ", "context", ""},
        {BATCH, "batch ", "batch", ""},
        {RANKS, "", "ranks", " ranks"},
        {HOSTS, "", "hosts", " hosts"},
        {COPIES, "", "kv_copies", ""},
    };
    for (int i = 0; i < TRAITS; i++)
        self->traits[i].text = ls_format("%s", "");
    for (size_t i = 0; i < sizeof phrases / sizeof *phrases; i++)
        describe(self, phrases[i].which, row, phrases[i].before, phrases[i].key, phrases[i].after);

    /* Designs sort from the most KV heads to the fewest, and then MLA. */
    if (result_number(row, "latent_width") > 0) {
        describe(self, DESIGN, row, "latent ", "latent_width", "");
    } else {
        describe(self, DESIGN, row, "", "kv_heads", " KV heads");
        self->traits[DESIGN].value *= -1;
    }
    bool is_load = result_number(row, "arrivals_per_s") > 0;
    if (is_load)
        describe(self, MODE, row, "", "requests", " requests");
    /* A load's usual prefix grows with the context, and is one setting all the same. */
    if (!is_load || result_number(row, "shared_tokens") != floor(self->traits[CONTEXT].value / 4))
        describe(self, PREFIX, row, "shared prefix of ", "shared_tokens", "");
}

static double bound_of(const json_t *row, const char *key, const char *end) {
    char *name = ls_format("%s_%s", key, end);
    double value = result_number(row, name);
    free(name);
    return is_plausible(value) ? value : NAN;
}

static void read_figures(bench_cell *self, const json_t *row, cell_table *table) {
    for (int i = 0; i < FIGURES; i++) {
        const char *key = i < FIRST_PHASE ? figure_keys[i] : phase_keys[i - FIRST_PHASE];
        double value = result_number(row, key);
        bool sound = is_plausible(value) || (value == 0 && (i >= FIRST_PHASE || i == REFUSED));
        table->odd_figures += !sound && has(row, key);
        self->figures[i] = sound && (!self->error || i == SEQUENCE_BYTES)
                               ? (reading){value, fmin(value, bound_of(row, key, "min")),
                                           fmax(value, bound_of(row, key, "max"))}
                               : (reading){NAN, NAN, NAN};
    }
    double mean_s = self->traits[BATCH].value / self->figures[DECODE_RATE].median;
    if (!has(row, "format") && !has(row, figure_keys[BETWEEN_TOKENS]) && is_plausible(mean_s)) {
        self->figures[BETWEEN_TOKENS] = (reading){mean_s, mean_s, mean_s};
        table->has_mean_times = true;
    }
}

static int compare_traits(const bench_cell *a, const bench_cell *b, trait_set by) {
    int order = 0;
    for (int i = 0; i < TRAITS && order == 0; i++) {
        double x = a->traits[i].value, y = b->traits[i].value;
        if (by & BIT(i))
            order = x < y ? -1 : x > y ? 1 : strcmp(a->traits[i].text, b->traits[i].text);
    }
    return order;
}

static int compare_cells(const void *a, const void *b, void *first) {
    const bench_cell *x = *(bench_cell *const *)a, *y = *(bench_cell *const *)b;
    int order = compare_traits(x, y, *(trait_set *)first);
    return order ? order : compare_traits(x, y, ~*(trait_set *)first);
}

void sort_cells(cell_list cells, trait_set first) {
    qsort_r(cells.at, cells.count, sizeof(bench_cell *), compare_cells, &first);
}

cell_list take_group(cell_list *rest, trait_set alike) {
    cell_list group = {rest->at, 1};
    while (group.count < rest->count && !compare_traits(*group.at, group.at[group.count], alike))
        group.count++;
    *rest = (cell_list){rest->at + group.count, rest->count - group.count};
    return group;
}

size_t count_groups(cell_list cells, trait_set alike) {
    size_t count = 0;
    for (sort_cells(cells, alike); cells.count > 0; count++)
        take_group(&cells, alike);
    return count;
}

trait_set varying_traits(cell_list cells) {
    trait_set varying = 0;
    for (size_t i = 1; i < cells.count; i++)
        for (int which = 0; which < TRAITS; which++)
            varying |= compare_traits(*cells.at, cells.at[i], BIT(which)) ? BIT(which) : 0;
    return varying;
}

char *name_traits(const bench_cell *self, trait_set named) {
    ls_buffer name = {0};
    put(&name, "%s", "");
    for (int i = 0; i < TRAITS; i++)
        if (named & BIT(i) && *self->traits[i].text)
            put(&name, "%s%s", name.bytes > 0 ? " · " : "", self->traits[i].text);
    return name.text;
}

/* A trait that follows from others neither parts lines nor lengthens their names. */
static trait_set if_it_follows(cell_list cells, trait which, trait_set from) {
    size_t groups = count_groups(cells, from);
    return count_groups(cells, from | BIT(which)) == groups ? BIT(which) : 0;
}

/* The median of the medians, and the range of the ranges. A cell that ran once has run. */
static bench_cell *merge(cell_list repeats) {
    bench_cell *merged = *repeats.at;
    for (size_t i = 0; i < repeats.count; i++)
        merged = merged->error ? repeats.at[i] : merged;
    double *medians = ls_alloc(repeats.count, sizeof *medians);
    for (int which = 0; which < FIGURES; which++) {
        reading all = {NAN, NAN, NAN};
        size_t count = 0;
        for (size_t i = 0; i < repeats.count; i++) {
            reading each = repeats.at[i]->figures[which];
            medians[count] = each.median;
            count += !isnan(each.median);
            all.low = fmin(all.low, each.low), all.high = fmax(all.high, each.high);
        }
        all.median = quantiles_of(medians, count).median;
        merged->figures[which] = all;
    }
    free(medians);
    return merged;
}

cell_table read_cells(const json_t *rows) {
    cell_table table = {.rows = json_array_size(rows)};
    table.storage = ls_alloc(table.rows, sizeof(bench_cell));
    cell_list all = {ls_alloc(table.rows, sizeof(bench_cell *)), table.rows};
    for (size_t i = 0; i < table.rows; i++) {
        const json_t *row = json_array_get(rows, i);
        bench_cell *self = all.at[i] = &table.storage[i];
        self->error = has(row, "error") ? text_of(row, "error") : NULL;
        read_traits(self, row);
        read_figures(self, row, &table);
    }
    table.identity = (BIT(TRAITS) - 1) & ~BIT(COPIES) & ~if_it_follows(all, HOSTS, BIT(RANKS)) &
                     ~if_it_follows(all, PARAMETERS, BIT(MODEL) | BIT(DESIGN));
    sort_cells(all, table.identity);
    table.cells.at = all.at;
    while (all.count > 0)
        table.cells.at[table.cells.count++] = merge(take_group(&all, table.identity));
    return table;
}

void free_cells(cell_table *table) {
    for (bench_cell *self = table->storage; self < table->storage + table->rows; self++) {
        for (int i = 0; i < TRAITS; i++)
            free(self->traits[i].text);
        free(self->error);
    }
    free(table->storage);
    free(table->cells.at);
}
