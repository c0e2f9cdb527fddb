#include "parallel/shards.h"

#include "base/numbers.h"

typedef struct {
    int query_heads, group;
    int most_kv, most_queries; /* on one rank */
} cut;

/* The furthest that a rank may reach from query head `first`. */
static int reach(const cut *rule, int first) {
    int kv_end = (first / rule->group + rule->most_kv) * rule->group;
    return LS_MIN(LS_MIN(first + rule->most_queries, kv_end), rule->query_heads);
}

static int ranks_needed(const cut *rule, int first) {
    int ranks = 0;
    for (; first < rule->query_heads; ranks++)
        first = reach(rule, first);
    return ranks;
}

ls_heads ls_shard_heads(int query_heads, int kv_heads, int ranks, int rank) {
    cut rule = {query_heads, query_heads / kv_heads, LS_CEIL_DIV(kv_heads, ranks),
                LS_CEIL_DIV(query_heads, ranks)};
    while (ranks_needed(&rule, 0) > ranks)
        rule.most_queries++;

    /* Each rank takes an even share of what is left, or more if the others could not hold the rest.
     */
    int first = 0, end = 0;
    for (int left = ranks; left > 0 && left >= ranks - rank; left--) {
        first = end;
        end = LS_MIN(first + LS_CEIL_DIV(query_heads - first, left), reach(&rule, first));
        while (ranks_needed(&rule, end) > left - 1)
            end++;
    }
    int first_kv = first / rule.group;
    ls_range query = {first, end - first};
    return (ls_heads){query, {first_kv, LS_CEIL_DIV(end, rule.group) - first_kv}, 1, 0, query};
}

ls_range ls_cp_rank_queries(const ls_heads *heads, int cp_rank) {
    int each = heads->cp_query.count / heads->cp_size;
    int odd = heads->cp_query.count % heads->cp_size;
    return (ls_range){cp_rank * each + LS_MIN(cp_rank, odd), each + (cp_rank < odd)};
}

ls_heads ls_stripe_heads(int query_heads, int kv_heads, int ranks, int rank) {
    int teams = ranks;
    while (ranks % teams != 0 || kv_heads % teams != 0)
        teams--;
    int cp_size = ranks / teams;
    ls_heads heads = ls_shard_heads(query_heads, kv_heads, teams, rank / cp_size);
    heads.cp_size = cp_size;
    heads.cp_rank = rank % cp_size;
    heads.query = ls_cp_rank_queries(&heads, heads.cp_rank);
    heads.query.first += heads.cp_query.first;
    return heads;
}

ls_range ls_shard_width(int width, int grain, int ranks, int rank) {
    /* The odd grains go to the last ranks, since the odd heads go to the first. */
    int64_t grains = LS_CEIL_DIV(width, grain);
    int first = (int)(grains * rank / ranks) * grain;
    int end = (int)(grains * (rank + 1) / ranks) * grain;
    return (ls_range){first, LS_MIN(end, width) - first};
}
