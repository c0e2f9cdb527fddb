/* The results of the `plan` command, which json.c and table.c print. */
#ifndef LOCKSTEP_LAUNCH_PLAN_PLAN_H
#define LOCKSTEP_LAUNCH_PLAN_PLAN_H

#include "launch/plan/arrangement.h"

enum { WEIGHT_TYPES = 4, LAYOUTS = LS_STRIPE + 1, CACHE_TYPES = 3, DESIGNS = 5 };

/* The same model and devices with one choice of KV layout and KV cache type. */
typedef struct {
    size_t sequence_bytes; /* one copy of a sequence's KV cache, not rounded up to pages */
    ls_capacity capacity;
    int fewest_ranks; /* that hold the load; 0 if no rank count does */
} cache_variant;

/* The same model, devices and KV cache with one value of --weights. */
typedef struct {
    const char *format;  /* that the value gives this model */
    size_t weight_bytes; /* of all ranks together */
    int64_t sequences;   /* of the load's length, that are sure to fit at once */
    int fewest_ranks;    /* that hold the load; 0 if no rank count does */
} weight_variant;

/* The same layers and query heads with another kind of attention: MHA, GQA, MQA, MLA, or a hybrid
 * of full attention and Gated DeltaNet. */
typedef struct {
    const char *name;
    int kv_heads;                       /* 0 where a latent is cached instead */
    bool is_own;                        /* the model has this design */
    size_t sequence_bytes, state_bytes; /* the recurrent state is a part of the sequence's bytes */
} attention_design;

/* The plan for one number of ranks. Capacities and rank counts are those of all replicas together.
 */
typedef struct {
    const plan_question *asked;
    arrangement planned;  /* the one that the command line describes */
    ls_summary summary;   /* what each of its replicas would start with */
    size_t reserve_bytes; /* left to libraries on each rank */
    ls_error refusal;     /* why the engine would not start; empty if it would */
    cache_variant variants[LAYOUTS][CACHE_TYPES]; /* none for LS_LAYOUT_AUTO */
    const cache_variant *chosen;                  /* the variant that is planned */
    weight_variant weight_variants[WEIGHT_TYPES];
    attention_design designs[DESIGNS];
    arrangements compared;   /* of the same number of ranks */
    arrangement recommended; /* the best of those, or else one with more ranks; it may not fit */
} plan_report;

void print_plan_json(const plan_report *report);
void print_plan_table(const plan_report *report);
/* Prints the best arrangement of each rank count that the user has listed. */
void print_rank_counts(const plan_question *asked, const arrangement *best,
                       const arrangement *recommended);

#endif
