/* What `plan` works out, for its two forms of output. */
#ifndef LOCKSTEP_LAUNCH_PLAN_PLAN_H
#define LOCKSTEP_LAUNCH_PLAN_PLAN_H

#include "launch/cli/options.h"
#include "launch/plan/estimate.h"

enum { LAYOUTS = 2, CACHE_TYPES = 3, DESIGNS = 4 };

/* The same model and devices with one layout and cache type. */
typedef struct {
    size_t sequence_bytes;               /* one copy, unrounded */
    int64_t cache_tokens, max_sequences; /* by memory alone */
    int fewest_ranks;                    /* that hold the load; 0 if no count does */
} variant;

/* The same layers and query heads with another kind of attention. */
typedef struct {
    const char *name;
    int kv_heads; /* 0 for a latent */
    size_t sequence_bytes;
} design;

typedef struct {
    const options *given;
    int context, model_context;
    ls_summary summary; /* as the engine would start */
    size_t reserve_bytes;
    ls_error refusal;  /* empty if it would */
    char options[128]; /* that the load needs */
    variant variants[LAYOUTS][CACHE_TYPES];
    const variant *chosen;
    design designs[DESIGNS];
    estimate step; /* with --rates */
} plan_report;

void print_plan_table(const plan_report *report);

#endif
