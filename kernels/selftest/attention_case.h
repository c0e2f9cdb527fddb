/* Runs one case of `attention` on random keys, values and queries, and compares the result with the
 * reference. CP is context parallelism. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_ATTENTION_CASE_H
#define LOCKSTEP_KERNELS_SELFTEST_ATTENTION_CASE_H

#include "kernels/selftest/attention_reference.h"

/* Standard deviations of the attention scores. Flat scores make every key matter. Sharp ones move
 * the online softmax's maximum, and the largest overflow an exponential that does not subtract
 * it. */
#define FLAT_SCORES 0.2
#define SHARP_SCORES 4.0
#define HUGE_SCORES 60.0

enum { MAX_CP_SIZE = 5 };

typedef struct {
    int query_heads, group, group_offset, key_width, value_width;
    double score_deviation;
} head_shape;

typedef struct {
    ls_kv_type type;
    kv_pattern pattern;
    bool latent; /* an MLA cache */
    float cap;   /* the soft cap of the scores; 0 for none */
    bad_token bad;
    bool has_sinks;
} attention_variant;

/* Checks attention on each CP rank in turn, and then the merge of their outputs. */
void check_on_all_cp_ranks(head_shape heads, const batch_shape *shape, ls_kv kv,
                           attention_variant variant, bool with_log_sum_exp);

/* Runs case number `index` of the table named `table`. Without context parallelism, every third
 * case asks for no log-sum-exp. */
void check_attention(const char *table, int index, head_shape heads, attention_variant variant,
                     const batch_shape *shape);

/* A row of a check's table of cases. */
typedef struct {
    head_shape heads;
    batch_shape batch;
} attention_case;

#endif
