/* The tensor-parallel shard plan: which attention heads, and which slice of each matrix, a rank
 * holds. This is pure arithmetic. */
#ifndef LOCKSTEP_PARALLEL_SHARDS_H
#define LOCKSTEP_PARALLEL_SHARDS_H

typedef struct {
    int first, count;
} ls_range;

/* One rank's attention heads. */
typedef struct {
    ls_range query, kv;
    /* The rank's context-parallel (CP) group: consecutive ranks that hold the same KV heads, and
     * store each sequence's pages round-robin. Without striping, the group is this rank alone. */
    int cp_size, cp_rank;
    ls_range cp_query; /* the query heads of the whole CP group */
} ls_heads;

/* The replicated KV layout: a rank gets consecutive query heads and every KV head that they use, so
 * a KV head whose query heads span several ranks is duplicated on each. The split minimises the
 * most KV heads on any rank, and then the most query heads. `kv_heads` must divide `query_heads`,
 * and `ranks` must not exceed `query_heads`. */
ls_heads ls_shard_heads(int query_heads, int kv_heads, int ranks, int rank);

/* Returns a rank's heads in the striped KV layout, which never duplicates the KV cache. The ranks
 * form gcd(kv_heads, ranks) context-parallel (CP) groups, which share the KV heads evenly. A
 * group's ranks divide its query heads, and each sequence's pages, among themselves. */
ls_heads ls_stripe_heads(int query_heads, int kv_heads, int ranks, int rank);

/* Returns the query heads of one rank of a context-parallel (CP) group, counted from the group's
 * first query head. The first ranks get any that are left over. */
ls_range ls_cp_rank_queries(const ls_heads *heads, int cp_rank);

/* Splits `width` evenly among the ranks at multiples of `granularity`, and returns one rank's
 * slice, which may be empty. */
ls_range ls_shard_width(int width, int granularity, int ranks, int rank);

#endif
