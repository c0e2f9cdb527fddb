/* Turns bench's JSON rows into experiments. An experiment has attributes, which say what was run
 * (model, batch, ranks and so on), and metrics, which say what was measured. An attribute has a
 * text for labels and a numeric value for sorting. An attribute_set is a bit mask of attributes.
 * Rows that agree in the key attributes are merged into one experiment. */
#include "launch/report/experiments.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "launch/bench/trial.h"
#include "launch/report/markup.h"

static const char *const metric_keys[FIRST_PHASE] = {
    [PREFILL_RATE] = "prefill_tokens_per_s",
    [DECODE_RATE] = "decode_tokens_per_s",
    [TTFT] = "first_token_s",
    [ITL] = "between_tokens_s",
    [ITL_P99] = "between_tokens_s_p99",
    [DECODE_ROOFLINE_SHARE] = "decode_limit_share",
    [BANDWIDTH_SHARE] = "bandwidth_share",
    [PEAK_MEMORY] = "peak_memory_bytes",
    [REFUSED_REQUESTS] = "refused_requests",
    [CACHED_SPEEDUP] = "cached_prefix_speedup",
    [KV_BYTES_PER_SEQUENCE] = "kv_bytes_per_sequence",
    [STATE_BYTES_PER_SEQUENCE] = "state_bytes_per_sequence",
};

/* How one key of a row is worded in an attribute's text: its value stands between two strings. */
typedef struct {
    attribute target;
    const char *before, *key, *after;
} phrase;

static const phrase common_phrases[] = {
    {MODEL, "", "model", ""},
    {MODEL, "", "layers", " layers"},
    {MODEL, "dummy weights", "dummy_weights", ""},
    {ATTENTION_DESIGN, "", "design", ""},
    {PARAMETERS, "", "parameters", " parameters"},
    {WEIGHT_FORMAT, "", "weights", " weights"},
    {KV_LAYOUT, "", "kv_layout", ""},
    {KV_DTYPE, "", "kv_dtype", " cache"},
    {MODE, "decode only", "decode_only", ""},
    {MODE, "load of ", "arrivals_per_s", " a second"},
    {MODE, "prompts of ", "input", ""},
    {SHARD_OF, "one shard of ", "shard_of", ""},
    {NEW_TOKENS, "", "new_tokens", " new tokens"},
    {ENGINE_OPTIONS, "--max-batch ", "max_batch", ""},
    {ENGINE_OPTIONS, "--max-step-tokens ", "max_step_tokens", ""},
    {ENGINE_OPTIONS, "--max-queue ", "max_queue", ""},
    {ENGINE_OPTIONS, "--kv-memory ", "kv_memory_bytes", ""},
    {ENGINE_OPTIONS, "--kv-offload ", "kv_offload_bytes", ""},
    {ENGINE_OPTIONS, "--share-gpu", "share_gpu", ""},
    {ENGINE_OPTIONS, "--deterministic", "deterministic", ""},
    {ENGINE_OPTIONS, "--sequence-parallel-tokens ", "sequence_parallel_tokens", ""},
    {ENGINE_OPTIONS, "--draft ", "draft", ""},
    {ENGINE_OPTIONS, "--draft-tokens ", "draft_tokens", ""},
    {ENGINE_OPTIONS, "--draft-acceptance ", "draft_acceptance", ""},
    {DEVICE, "", "device", ""},
    {PROCESSOR, "", "processor", ""},
    {NCCL_SETTINGS, "", "nccl_settings", ""},
    {VERSION, "Lockstep ", "version", ""},
    {CONTEXT, "context ", "context", ""},
    {BATCH, "batch ", "batch", ""},
    {RANKS, "", "ranks", " ranks"},
    {HOSTS, "", "hosts", " hosts"},
    {KV_COPIES, "", "kv_copies", ""},
};

/* Whether a value can be a measurement. The charts' scales rely on this range. */
static bool is_plausible_measurement(double value) {
    return value >= 1e-12 && value <= 1e18;
}

static bool has_value(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    return value && !json_is_null(value);
}

/* Returns a key's value as new text, which is empty for null, 0 and false. Anything but a positive
 * whole number or a string without NULs is written as JSON, so that it still tells rows apart. */
static char *value_as_text(const json_t *row, const char *key) {
    const json_t *value = json_object_get(row, key);
    double amount = result_number(row, key);
    if (!has_value(row, key) || json_is_false(value) || amount == 0)
        return ls_format("%s", "");
    if (amount >= 1 && amount < 1e12 && amount == floor(amount))
        return ls_format("%s", format_number(amount).text);
    if (json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value))
        return ls_format("%s", json_string_value(value));
    return json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(7));
}

/* Appends a phrase such as "batch 8" to its attribute's text: the row's value for wording.key,
 * between `before` and `after`. That value also becomes the attribute's sort key. Does nothing if
 * the value is missing, 0 or false. */
static void add_phrase(experiment *self, const json_t *row, phrase wording) {
    attribute_value *target = &self->attributes[wording.target];
    char *value = value_as_text(row, wording.key);
    if (*value) {
        double amount = result_number(row, wording.key);
        int after_bytes = (int)strlen(wording.after);
        if (amount == 1 && after_bytes > 0 && wording.after[after_bytes - 1] == 's')
            after_bytes--; /* "1 rank", not "1 ranks" */
        bool is_named_flag = json_is_true(json_object_get(row, wording.key)) && *wording.before;
        char *earlier = target->text;
        target->text = ls_format("%s%s%s%s%.*s", earlier, *earlier ? ", " : "", wording.before,
                                 is_named_flag ? "" : value, after_bytes, wording.after);
        target->value = isnan(amount) ? 0 : amount;
        free(earlier);
    }
    free(value);
}

/* Describes how tokens were chosen. A row without a "temperature" does not say. Its text stays
 * empty, so it is merged with neither greedy nor sampled rows. */
static void read_sampling(experiment *self, const json_t *row) {
    if (result_number(row, "temperature") == 0) {
        free(self->attributes[SAMPLING].text);
        self->attributes[SAMPLING].text = ls_format("greedy");
        return;
    }
    add_phrase(self, row, (phrase){SAMPLING, "temperature ", "temperature", ""});
    add_phrase(self, row, (phrase){SAMPLING, "top-k ", "top_k", ""});
    if (result_number(row, "top_p") < 1)
        add_phrase(self, row, (phrase){SAMPLING, "top-p ", "top_p", ""});
    add_phrase(self, row, (phrase){SAMPLING, "min-p ", "min_p", ""});
}

/* Sets the text and the sort value of each of the experiment's attributes from the row. */
static void read_attributes(experiment *self, const json_t *row) {
    for (int i = 0; i < ATTRIBUTES; i++)
        self->attributes[i].text = ls_format("%s", "");
    for (int i = 0; i < LS_COUNT(common_phrases); i++)
        add_phrase(self, row, common_phrases[i]);
    read_sampling(self, row);

    /* Designs sort from the most KV heads to the fewest, and then MLA and the hybrids. */
    if (result_number(row, "latent_width") > 0) {
        add_phrase(self, row, (phrase){ATTENTION_DESIGN, "latent ", "latent_width", ""});
    } else {
        add_phrase(self, row, (phrase){ATTENTION_DESIGN, "", "kv_heads", " KV heads"});
        self->attributes[ATTENTION_DESIGN].value *= -1;
    }
    if (result_number(row, "linear_attention_layers") > 0) {
        add_phrase(self, row,
                   (phrase){ATTENTION_DESIGN, "", "linear_attention_layers", " DeltaNet layers"});
        self->attributes[ATTENTION_DESIGN].value += INT_MAX;
    }
    bool is_serving = result_number(row, "arrivals_per_s") > 0;
    if (is_serving)
        add_phrase(self, row, (phrase){MODE, "", "requests", " requests"});
    /* A serving load's default prefix is a quarter of the context. Naming it would make it differ
     * between contexts, and then no line of a chart could join them. */
    double default_prefix = floor(self->attributes[CONTEXT].value / 4);
    if (!is_serving || result_number(row, "shared_tokens") != default_prefix)
        add_phrase(self, row, (phrase){SHARED_PREFIX, "shared prefix of ", "shared_tokens", ""});
}

/* A metric's "_min" or "_max", or NaN if that is missing or implausible. */
static double read_bound(const json_t *row, const char *key, const char *suffix) {
    char *name = ls_format("%s%s", key, suffix);
    double value = result_number(row, name);
    free(name);
    return is_plausible_measurement(value) ? value : NAN;
}

/* Sets the experiment's metrics from the row, and returns how many were left out as implausible.
 * The metrics from FIRST_PHASE on are the times of a step's phases. */
static size_t read_metrics(experiment *self, const json_t *row) {
    size_t implausible = 0;
    for (int i = 0; i < METRICS; i++) {
        const char *key = i < FIRST_PHASE ? metric_keys[i] : phase_keys[i - FIRST_PHASE];
        double value = result_number(row, key);
        bool may_be_zero = i >= FIRST_PHASE || i == REFUSED_REQUESTS;
        bool is_valid = is_plausible_measurement(value) || (value == 0 && may_be_zero);
        if (!is_valid && has_value(row, key))
            implausible++;
        self->metrics[i] = (measurement){NAN, NAN, NAN};
        /* The cache's size is calculated, so an experiment that did not run has it too. */
        bool is_calculated = i == KV_BYTES_PER_SEQUENCE || i == STATE_BYTES_PER_SEQUENCE;
        if (is_valid && (!self->error || is_calculated))
            self->metrics[i] = (measurement){.median = value,
                                             .min = fmin(value, read_bound(row, key, "_min")),
                                             .max = fmax(value, read_bound(row, key, "_max"))};
    }
    return implausible;
}

/* Compares like strcmp, over the attributes `by` in their order: by value, and then by text. */
static int compare_attributes(const experiment *a, const experiment *b, attribute_set by) {
    for (int i = 0; i < ATTRIBUTES; i++) {
        if (!(by & BIT(i)))
            continue;
        const attribute_value *x = &a->attributes[i], *y = &b->attributes[i];
        if (x->value != y->value)
            return x->value < y->value ? -1 : 1;
        int order = strcmp(x->text, y->text);
        if (order != 0)
            return order;
    }
    return 0;
}

bool agree_in(const experiment *a, const experiment *b, attribute_set by) {
    return compare_attributes(a, b, by) == 0;
}

/* For qsort_r. `context` points to the attribute_set that is compared first. */
static int compare_experiments(const void *a, const void *b, void *context) {
    const experiment *x = *(experiment *const *)a, *y = *(experiment *const *)b;
    attribute_set primary = *(attribute_set *)context;
    int order = compare_attributes(x, y, primary);
    return order != 0 ? order : compare_attributes(x, y, ~primary);
}

void sort_experiments(experiment_list list, attribute_set primary) {
    qsort_r(list.items, list.count, sizeof(experiment *), compare_experiments, &primary);
}

experiment_list pop_group(experiment_list *rest, attribute_set by) {
    experiment_list group = {.items = rest->items, .count = 1};
    while (group.count < rest->count && agree_in(group.items[0], group.items[group.count], by))
        group.count++;
    rest->items += group.count;
    rest->count -= group.count;
    return group;
}

size_t count_groups(experiment_list list, attribute_set by) {
    size_t count = 0;
    sort_experiments(list, by);
    while (list.count > 0) {
        pop_group(&list, by);
        count++;
    }
    return count;
}

attribute_set varying_attributes(experiment_list list) {
    attribute_set varying = 0;
    for (size_t i = 1; i < list.count; i++)
        for (int which = 0; which < ATTRIBUTES; which++)
            if (!agree_in(list.items[0], list.items[i], BIT(which)))
                varying |= BIT(which);
    return varying;
}

char *make_label(const experiment *self, attribute_set in_label) {
    ls_buffer label = {0};
    put_markup(&label, "%s", ""); /* so that an empty label is "", and not NULL */
    for (int i = 0; i < ATTRIBUTES; i++)
        if (in_label & BIT(i) && *self->attributes[i].text)
            put_markup(&label, "%s%s", label.bytes > 0 ? " · " : "", self->attributes[i].text);
    return label.text;
}

/* Whether experiments that agree in the attributes `by` always agree in `dependent` too. */
static bool is_determined_by(experiment_list list, attribute dependent, attribute_set by) {
    size_t groups = count_groups(list, by);
    return count_groups(list, by | BIT(dependent)) == groups;
}

/* Returns the attributes that tell experiments apart. One that only follows from others is left
 * out: it would lengthen the labels, and the host count would split a chart's line over rank
 * counts. */
static attribute_set find_key_attributes(experiment_list list) {
    attribute_set key_attributes = (BIT(ATTRIBUTES) - 1) & ~BIT(KV_COPIES);
    if (is_determined_by(list, HOSTS, BIT(RANKS)))
        key_attributes &= ~BIT(HOSTS);
    if (is_determined_by(list, PARAMETERS, BIT(MODEL) | BIT(ATTENTION_DESIGN)))
        key_attributes &= ~BIT(PARAMETERS);
    return key_attributes;
}

/* Merges the rows of one experiment into the first of them that ran, or else into the last, and
 * returns that one. Each metric gets the median of their medians, and the range of their ranges. */
static experiment *merge_duplicates(experiment_list duplicates) {
    experiment *merged = duplicates.items[0];
    for (size_t i = 1; merged->error && i < duplicates.count; i++)
        merged = duplicates.items[i];
    double *medians = ls_alloc(duplicates.count, sizeof *medians);
    for (int which = 0; which < METRICS; which++) {
        measurement all = {NAN, NAN, NAN};
        size_t count = 0;
        for (size_t i = 0; i < duplicates.count; i++) {
            measurement each = duplicates.items[i]->metrics[which];
            if (!isnan(each.median))
                medians[count++] = each.median;
            all.min = fmin(all.min, each.min);
            all.max = fmax(all.max, each.max);
        }
        all.median = quantiles_of(medians, count).median;
        merged->metrics[which] = all;
    }
    free(medians);
    return merged;
}

experiment_table read_experiments(const json_t *rows) {
    size_t count = json_array_size(rows);
    experiment_table table = {.row_count = count, .storage = ls_alloc(count, sizeof(experiment))};
    experiment_list unmerged = {.items = ls_alloc(count, sizeof(experiment *)), .count = count};
    for (size_t i = 0; i < count; i++) {
        const json_t *row = json_array_get(rows, i);
        experiment *self = &table.storage[i];
        self->error = has_value(row, "error") ? value_as_text(row, "error") : NULL;
        read_attributes(self, row);
        table.implausible_values += read_metrics(self, row);
        unmerged.items[i] = self;
    }
    table.key_attributes = find_key_attributes(unmerged);
    sort_experiments(unmerged, table.key_attributes);
    /* The merged list overwrites the front of the same array. */
    table.experiments.items = unmerged.items;
    while (unmerged.count > 0) {
        experiment *merged = merge_duplicates(pop_group(&unmerged, table.key_attributes));
        table.experiments.items[table.experiments.count++] = merged;
    }
    return table;
}

void free_experiments(experiment_table *table) {
    for (experiment *self = table->storage; self < table->storage + table->row_count; self++) {
        for (int i = 0; i < ATTRIBUTES; i++)
            free(self->attributes[i].text);
        free(self->error);
    }
    free(table->storage);
    free(table->experiments.items);
}
