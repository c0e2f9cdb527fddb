/* Divides attention heads and matrix widths among the ranks. A range is {first, count}. A
 * context-parallel (CP) group is the `cp_size` ranks that split the pages of the same KV heads, and
 * `cp_query` is the query heads of the whole group. */
#include "parallel/shards.h"

#include "base/numbers.h"

/* A model's heads, and how many of them one rank may hold. */
typedef struct {
    int query_heads, queries_per_kv;
    int max_kv_heads, max_query_heads; /* on one rank */
} head_limits;

/* Returns the end of the longest run of query heads from `first_head` that stays within one rank's
 * limits on query heads and on KV heads. */
static int furthest_end(const head_limits *limits, int first_head) {
    int kv_end =
        (first_head / limits->queries_per_kv + limits->max_kv_heads) * limits->queries_per_kv;
    return LS_MIN(LS_MIN(first_head + limits->max_query_heads, kv_end), limits->query_heads);
}

/* The fewest ranks that can hold the query heads from `first_head` on. */
static int ranks_needed(const head_limits *limits, int first_head) {
    int ranks = 0;
    for (; first_head < limits->query_heads; ranks++)
        first_head = furthest_end(limits, first_head);
    return ranks;
}

ls_heads ls_shard_heads(int query_heads, int kv_heads, int ranks, int rank) {
    /* Start from even shares, and allow more query heads until the ranks can hold them all. */
    head_limits limits = {.query_heads = query_heads,
                          .queries_per_kv = query_heads / kv_heads,
                          .max_kv_heads = LS_CEIL_DIV(kv_heads, ranks),
                          .max_query_heads = LS_CEIL_DIV(query_heads, ranks)};
    while (ranks_needed(&limits, 0) > ranks)
        limits.max_query_heads++;

    /* The ranks up to this one each take an even share of the remaining heads, or more if the later
     * ranks could not hold the rest. */
    int first = 0, end = 0;
    for (int ranks_left = ranks; ranks_left > 0 && ranks_left >= ranks - rank; ranks_left--) {
        first = end;
        end = LS_MIN(first + LS_CEIL_DIV(query_heads - first, ranks_left),
                     furthest_end(&limits, first));
        while (ranks_needed(&limits, end) > ranks_left - 1)
            end++;
    }
    int first_kv = first / limits.queries_per_kv;
    ls_range query = {first, end - first};
    ls_range kv = {first_kv, LS_CEIL_DIV(end, limits.queries_per_kv) - first_kv};
    return (ls_heads){.query = query, .kv = kv, .cp_size = 1, .cp_rank = 0, .cp_query = query};
}

ls_range ls_cp_rank_queries(const ls_heads *heads, int cp_rank) {
    int heads_per_rank = heads->cp_query.count / heads->cp_size;
    int remainder = heads->cp_query.count % heads->cp_size;
    return (ls_range){cp_rank * heads_per_rank + LS_MIN(cp_rank, remainder),
                      heads_per_rank + (cp_rank < remainder)};
}

ls_heads ls_stripe_heads(int query_heads, int kv_heads, int ranks, int rank) {
    int cp_groups = ranks; /* becomes gcd(kv_heads, ranks) */
    while (ranks % cp_groups != 0 || kv_heads % cp_groups != 0)
        cp_groups--;
    int cp_size = ranks / cp_groups;
    ls_heads heads = ls_shard_heads(query_heads, kv_heads, cp_groups, rank / cp_size);
    heads.cp_size = cp_size;
    heads.cp_rank = rank % cp_size;
    heads.query = ls_cp_rank_queries(&heads, heads.cp_rank);
    heads.query.first += heads.cp_query.first;
    return heads;
}

ls_range ls_shard_width(int width, int granularity, int ranks, int rank) {
    /* Leftover blocks go to the last ranks, because leftover heads go to the first. */
    int64_t blocks = LS_CEIL_DIV(width, granularity);
    int first = (int)(blocks * rank / ranks) * granularity;
    int end = (int)(blocks * (rank + 1) / ranks) * granularity;
    return (ls_range){first, LS_MIN(end, width) - first};
}
