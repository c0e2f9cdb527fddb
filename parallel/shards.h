/* The shard plan: which part of a model each rank holds. Pure arithmetic. */
#ifndef LOCKSTEP_PARALLEL_SHARDS_H
#define LOCKSTEP_PARALLEL_SHARDS_H

typedef struct {
    int first, count;
} ls_range;

typedef struct {
    ls_range query, kv;
    /* The rank's team: consecutive ranks that hold the same KV heads and deal their pages round. */
    int cp_size, cp_rank;
    ls_range cp_query;
} ls_heads;

/* Replicated: a run of query heads and every KV head that they use, so a KV head whose group spans
 * ranks is held by each. The cut gives the busiest rank the fewest KV heads, then the fewest query
 * heads. `kv_heads` divides `query_heads`, and there are no more ranks than query heads. */
ls_heads ls_shard_heads(int query_heads, int kv_heads, int ranks, int rank);

/* Striped: gcd(kv_heads, ranks) teams share the KV heads evenly, so each is stored once. */
ls_heads ls_stripe_heads(int query_heads, int kv_heads, int ranks, int rank);

/* A member's query heads, counted from the team's first. */
ls_range ls_cp_rank_queries(const ls_heads *heads, int cp_rank);

/* An even cut on multiples of `grain`. A share may be empty. */
ls_range ls_shard_width(int width, int grain, int ranks, int rank);

#endif
