/* For experiments: what a step has to do, what the hardware can do, and where the time goes. All
 * of it is for rank 0 of a loaded engine. */
#ifndef LOCKSTEP_MEASURE_H
#define LOCKSTEP_MEASURE_H

#include "lockstep/lockstep.h"

LS_BEGIN_PUBLIC

/* An amount of work, or with the same members a rate a second. */
typedef struct {
    double bytes, flops;
} ls_work;

static inline ls_work ls_add_work(ls_work a, ls_work b) {
    ls_work sum = {a.bytes + b.bytes, a.flops + b.flops};
    return sum;
}

/* The least time for the work. */
static inline double ls_limit_s(ls_work work, ls_work rate) {
    double reading_s = work.bytes / rate.bytes, computing_s = work.flops / rate.flops;
    return reading_s > computing_s ? reading_s : computing_s;
}

/* One decode step of sequences of `tokens`, or the prefill of such prompts. */
typedef struct {
    int sequences, tokens;
    int shared_tokens; /* at the start of them all, that need to be read once */
    bool prefill;
} ls_load;

/* Experts count as picked at random. */
typedef struct {
    ls_work matrices, attention;
    int collectives;
    double sent_bytes; /* by one rank */
} ls_cost;

ls_cost ls_engine_cost(const ls_engine *engine, int rank, ls_load load);
/* How many sequences of this length are sure to run at once, if they begin alike. */
int64_t ls_engine_sequences(const ls_engine *engine, int tokens, int shared_tokens);
/* One copy of a sequence's cache, unrounded. */
size_t ls_engine_sequence_bytes(const ls_engine *engine, int tokens);

/* The rates of all ranks together, as they read their weights, or multiply their largest matrix
 * with a full step, and do nothing else. After an error, call ls_group_abort. */
bool ls_engine_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error);

typedef struct {
    bool prefill_first; /* no sequence decodes while a prompt is unfinished */
    /* As that, but a prompt's pages are filled with other numbers than its own, in a small part of
     * the time. The tokens that follow are nonsense, and so is what the prefix cache keeps. */
    bool hollow_prefill;
    bool times_phases; /* at the cost of a few clock readings a layer */
} ls_trial;

/* For the requests from now on; there must be none at the time. */
void ls_engine_set_trial(ls_engine *engine, ls_trial trial);

/* A collective includes waiting for slower ranks. The host's phase is the device's idle time. */
typedef enum {
    LS_MATRICES,
    LS_ATTENTION,
    LS_COLLECTIVES,
    LS_SAMPLING,
    LS_HOST,
    LS_PHASES
} ls_phase;

/* Rank 0's clocks after the last timed step. Only their differences have a meaning. */
void ls_engine_read_clocks(const ls_engine *engine, uint64_t nanoseconds[LS_PHASES]);

LS_END_PUBLIC

#endif
