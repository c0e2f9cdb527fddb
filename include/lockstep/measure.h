/* Performance measurement: the work that a step has to do, the rates that the hardware can reach,
 * and where a step's time goes. Make all these calls on rank 0 of a loaded engine with one replica.
 * lockstep/plan.h gives the same costs and capacities without an engine. */
#ifndef LOCKSTEP_MEASURE_H
#define LOCKSTEP_MEASURE_H

#include "lockstep/lockstep.h"

LS_BEGIN_PUBLIC

/* An amount of work: bytes read from memory, and floating-point operations. The same type holds
 * a rate, in bytes and operations a second. */
typedef struct {
    double bytes, flops;
} ls_work;

static inline ls_work ls_add_work(ls_work a, ls_work b) {
    ls_work sum = {a.bytes + b.bytes, a.flops + b.flops};
    return sum;
}

/* Returns the roofline time of the work: the longer of reading its bytes and doing its FLOPs. */
static inline double ls_limit_s(ls_work work, ls_work rate) {
    double reading_s = work.bytes / rate.bytes, computing_s = work.flops / rate.flops;
    return reading_s > computing_s ? reading_s : computing_s;
}

/* One decode step for `sequences` that have `tokens` each, or the prefill of as many prompts of
 * that length. */
typedef struct {
    int sequences, tokens;
    int shared_tokens; /* the length of a prefix that all share, which is read only once */
    bool prefill;
} ls_load;

/* One rank's work for a load. It assumes that tokens are routed to experts at random. `attention`
 * includes reading, updating and writing any recurrent states. */
typedef struct {
    ls_work matrices, attention;
    int collectives;
    double sent_bytes; /* what the rank sends in those collectives */
} ls_cost;

/* Returns the work of `rank` for the load, calculated without running it. */
ls_cost ls_engine_cost(const ls_engine *engine, int rank, ls_load load);
/* Returns how many sequences of `tokens` are sure to fit in the KV cache at once if their first
 * `shared_tokens` are the same. max_batch may allow fewer to run. */
int64_t ls_engine_sequences(const ls_engine *engine, int tokens, int shared_tokens);
/* Returns the bytes of one copy of a sequence's KV cache, not rounded up to pages. They include
 * any recurrent state, so 0 tokens give that alone. */
size_t ls_engine_sequence_bytes(const ls_engine *engine, int tokens);

/* Measures the peak rates of all ranks together: `bytes` while they only read their weights, and
 * `flops` while they only multiply their largest matrix with a full step's tokens. After a failure
 * the other ranks may be left waiting, so call ls_group_abort. */
bool ls_engine_measure_rates(ls_engine *engine, ls_work *rate, ls_error *error);

/* Benchmarking options that change how steps are run. All false is normal operation. */
typedef struct {
    bool prefill_first; /* no sequence decodes while a prompt is unfinished */
    /* Dummy prefill: like prefill_first, but a prompt's KV cache is filled with made-up values, in
     * a small part of the time. The generated tokens are nonsense, and so is the prefix cache. */
    bool hollow_prefill;
    bool times_phases; /* time each ls_phase, at the cost of a few clock readings a layer */
} ls_trial;

/* Applies the options to all later requests. Call it only while the engine has no requests. */
void ls_engine_set_trial(ls_engine *engine, ls_trial trial);

/* The parts of a step's time. LS_COLLECTIVES includes waiting for slower ranks, and LS_HOST is the
 * time for which the device is idle. */
typedef enum {
    LS_MATRICES,
    LS_ATTENTION,
    LS_COLLECTIVES,
    LS_SAMPLING,
    LS_HOST,
    LS_PHASES
} ls_phase;

/* Copies rank 0's running totals for each phase, as of the last step with times_phases. Only the
 * difference between two readings has a meaning. */
void ls_engine_read_clocks(const ls_engine *engine, uint64_t nanoseconds[LS_PHASES]);

LS_END_PUBLIC

#endif
