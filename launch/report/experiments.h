/* Turns bench's rows into experiments, and sorts and groups those. An experiment has attributes,
 * which say what was run, and metrics, which say what was measured. Rows with the same attributes
 * are merged into one experiment. */
#ifndef LOCKSTEP_LAUNCH_REPORT_EXPERIMENTS_H
#define LOCKSTEP_LAUNCH_REPORT_EXPERIMENTS_H

#include "launch/results/results.h"

/* In the order in which labels name them and experiments are sorted. */
typedef enum {
    MODEL,
    ATTENTION_DESIGN, /* MHA, GQA, MQA, MLA or hybrid, with its KV heads or latent width */
    PARAMETERS,
    WEIGHT_FORMAT,
    KV_LAYOUT,
    KV_DTYPE,
    MODE, /* --decode-only, or a serving load */
    SHARED_PREFIX,
    SHARD_OF,
    NEW_TOKENS,
    SAMPLING,
    ENGINE_OPTIONS, /* such as --max-step-tokens, where they were given */
    DEVICE,
    PROCESSOR,
    NCCL_SETTINGS,
    VERSION,
    CONTEXT,
    BATCH,
    RANKS,
    HOSTS,
    KV_COPIES,
    ATTRIBUTES
} attribute;

typedef unsigned attribute_set; /* a union of BITs */
#define BIT(attribute) (1U << (attribute))

typedef enum {
    PREFILL_RATE,
    DECODE_RATE,
    TTFT,
    ITL,
    ITL_P99,
    DECODE_ROOFLINE_SHARE,
    BANDWIDTH_SHARE,
    PEAK_MEMORY,
    REFUSED_REQUESTS,
    CACHED_SPEEDUP,
    KV_BYTES_PER_SEQUENCE,
    STATE_BYTES_PER_SEQUENCE, /* a part of the KV cache's bytes */
    FIRST_PHASE,              /* the time of each ls_phase of a step starts here */
    METRICS = FIRST_PHASE + LS_PHASES
} metric;

/* A metric's median and range over the repeats. All three are NaN if it was not measured. Otherwise
 * they are finite, and 0 only for a count or a phase. */
typedef struct {
    double median, min, max;
} measurement;

typedef struct {
    char *text;   /* as in "batch 8"; empty if the attribute does not apply or is not known */
    double value; /* the first sort key, before the text; 0 if the attribute is not a number */
} attribute_value;

typedef struct {
    attribute_value attributes[ATTRIBUTES];
    measurement metrics[METRICS];
    char *error; /* why it did not run, or NULL */
} experiment;

/* A slice of an array of pointers. It owns neither the array nor the experiments. */
typedef struct {
    experiment **items;
    size_t count;
} experiment_list;

typedef struct {
    experiment_list experiments;  /* sorted, and merged */
    attribute_set key_attributes; /* rows that agree in these are the same experiment */
    size_t row_count;
    size_t implausible_values; /* that were left out, such as negative times */
    experiment *storage;       /* [row] */
} experiment_table;

/* Reads an array of bench's rows, and merges those that are the same experiment. */
experiment_table read_experiments(const json_t *rows);
void free_experiments(experiment_table *table);

/* Sorts in place, by the attributes in `primary` and then by the others. */
void sort_experiments(experiment_list list, attribute_set primary);
/* Removes from the front of `rest`, and returns, the experiments that agree in the attributes `by`.
 * The list must not be empty, and must be sorted by those attributes. */
experiment_list pop_group(experiment_list *rest, attribute_set by);
/* Sorts the list by the attributes `by`, and counts their distinct combinations. */
size_t count_groups(experiment_list list, attribute_set by);
/* Whether two experiments agree in the attributes `by`. */
bool agree_in(const experiment *a, const experiment *b, attribute_set by);
/* The attributes in which any two of the experiments differ. */
attribute_set varying_attributes(experiment_list list);
/* Joins the texts of the attributes `in_label`, as in "stripe · batch 8". Free the result. */
char *make_label(const experiment *self, attribute_set in_label);

#endif
