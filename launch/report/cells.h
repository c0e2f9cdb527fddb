/* Bench's rows as a report sees them: traits that say what was run, and figures that can be drawn.
 */
#ifndef LOCKSTEP_LAUNCH_REPORT_CELLS_H
#define LOCKSTEP_LAUNCH_REPORT_CELLS_H

#include "launch/results/results.h"

/* In the order in which they are named and sorted. */
typedef enum {
    MODEL,
    DESIGN,
    PARAMETERS,
    LAYOUT,
    CACHE_TYPE,
    MODE,
    PREFIX,
    SHARD,
    NEW_TOKENS,
    DEVICE,
    PROCESSOR,
    NCCL,
    VERSION,
    CONTEXT,
    BATCH,
    RANKS,
    HOSTS,
    COPIES,
    TRAITS
} trait;
typedef unsigned trait_set;
#define BIT(trait) (1U << (trait))

typedef enum {
    PREFILL_RATE,
    DECODE_RATE,
    FIRST_TOKEN,
    BETWEEN_TOKENS,
    BETWEEN_TOKENS_P99,
    DECODE_LIMIT_SHARE,
    BANDWIDTH_SHARE,
    PEAK_MEMORY,
    REFUSED,
    CACHED_SPEEDUP,
    SEQUENCE_BYTES,
    FIRST_PHASE,
    FIGURES = FIRST_PHASE + LS_PHASES
} figure;

/* NaN if it was not measured. Otherwise finite, and 0 only for a count or a phase. */
typedef struct {
    double median, low, high;
} reading;

typedef struct {
    struct {
        char *text;   /* as in "batch 8"; empty if it does not apply or is not known */
        double value; /* which sorts before the text */
    } traits[TRAITS];
    reading figures[FIGURES];
    char *error; /* NULL if it ran */
} bench_cell;

/* A list of cells that something else owns. */
typedef struct {
    bench_cell **at;
    size_t count;
} cell_list;

typedef struct {
    cell_list cells;    /* sorted, with repeats merged */
    trait_set identity; /* cells that agree in these are the same experiment */
    size_t rows, odd_figures;
    bool has_mean_times; /* from rows that have no median time between tokens */
    bench_cell *storage;
} cell_table;

cell_table read_cells(const json_t *rows);
void free_cells(cell_table *table);

/* By the traits of `first`, and then by the others. */
void sort_cells(cell_list cells, trait_set first);
/* Takes those from the front of a sorted list that agree in some traits. */
cell_list take_group(cell_list *rest, trait_set alike);
/* Sorts them too. */
size_t count_groups(cell_list cells, trait_set alike);
trait_set varying_traits(cell_list cells);
/* As in "stripe · batch 8". Free the result. */
char *name_traits(const bench_cell *self, trait_set named);

#endif
