/* Tests the split of attention heads and of matrix widths among ranks. */
#include "parallel/shards.h"

#include <limits.h>

#include "base/numbers.h"
#include "tests/support/suite.h"

enum { MOST_HEADS = 128 };

static void documented_cuts(void) {
    static const struct {
        int query_heads, kv_heads, ranks;
        ls_range heads[8][2]; /* query, KV */
    } cuts[] = {
        {32, 8, 4, {{{0, 8}, {0, 2}}, {{8, 8}, {2, 2}}, {{16, 8}, {4, 2}}, {{24, 8}, {6, 2}}}},
        {9, 3, 2, {{{0, 5}, {0, 2}}, {{5, 4}, {1, 2}}}},
        {14, 2, 4, {{{0, 4}, {0, 1}}, {{4, 3}, {0, 1}}, {{7, 4}, {1, 1}}, {{11, 3}, {1, 1}}}},
        {128, 1, 2, {{{0, 64}, {0, 1}}, {{64, 64}, {0, 1}}}},
    };
    for (int i = 0; i < LS_COUNT(cuts); i++)
        for (int rank = 0; rank < cuts[i].ranks; rank++) {
            ls_heads heads =
                ls_shard_heads(cuts[i].query_heads, cuts[i].kv_heads, cuts[i].ranks, rank);
            CHECK(memcmp((ls_range[]){heads.query, heads.kv}, cuts[i].heads[rank],
                         sizeof cuts[i].heads[rank]) == 0,
                  "cut %d, rank %d", i, rank);
        }
}

static int kv_heads_of(int first, int end, int group) {
    return (end - 1) / group - first / group + 1;
}

/* Finds by dynamic programming the lightest load on the busiest rank, over all splits that give a
 * rank at most `most_kv` KV heads. The load is in KV heads if `most_kv` is INT_MAX, and otherwise
 * in query heads. */
static int best_of_all_cuts(int query_heads, int group, int ranks, int most_kv) {
    int best[MOST_HEADS + 1]; /* for the heads before the index, on the ranks so far */
    for (int end = 0; end <= query_heads; end++)
        best[end] = end == 0 ? 0 : INT_MAX;
    for (int rank = 0; rank < ranks; rank++)
        for (int end = query_heads; end >= 0; end--) {
            best[end] = INT_MAX;
            for (int first = 0; first < end; first++) {
                int kv = kv_heads_of(first, end, group);
                int load = LS_MAX(best[first], most_kv == INT_MAX ? kv : end - first);
                best[end] = kv <= most_kv ? LS_MIN(best[end], load) : best[end];
            }
        }
    return best[query_heads];
}

static bool cut_is_whole_and_best(int query_heads, int kv_heads, int ranks) {
    int group = query_heads / kv_heads, end = 0, most_kv = 0, most_queries = 0;
    for (int rank = 0; rank < ranks; rank++) {
        ls_heads heads = ls_shard_heads(query_heads, kv_heads, ranks, rank);
        if (heads.query.first != end || heads.query.count < 1 || heads.kv.first != end / group ||
            heads.kv.count != kv_heads_of(end, end + heads.query.count, group))
            return false;
        end += heads.query.count;
        most_kv = LS_MAX(most_kv, heads.kv.count);
        most_queries = LS_MAX(most_queries, heads.query.count);
    }
    return end == query_heads && most_kv == best_of_all_cuts(query_heads, group, ranks, INT_MAX) &&
           most_queries == best_of_all_cuts(query_heads, group, ranks, most_kv);
}

static void heads_are_cut_as_well_as_possible(void) {
    random_seed(1);
    for (int query_heads = 1; query_heads <= MOST_HEADS; query_heads++)
        for (int kv_heads = 1; kv_heads <= query_heads; kv_heads++)
            for (int ranks = 1; ranks <= query_heads && query_heads % kv_heads == 0; ranks++)
                if (query_heads <= 48 || random_between(0, 40) == 0)
                    CHECK(cut_is_whole_and_best(query_heads, kv_heads, ranks), "%d/%d on %d ranks",
                          query_heads, kv_heads, ranks);
}

/* Each KV head belongs to one context-parallel group, and each of its ranks has its own share of
 * the query heads. */
static bool stripes_store_each_head_once(int query_heads, int kv_heads, int ranks) {
    int group = query_heads / kv_heads, query_end = 0, kv_end = 0;
    for (int rank = 0; rank < ranks; rank++) {
        ls_heads heads = ls_stripe_heads(query_heads, kv_heads, ranks, rank);
        kv_end += heads.cp_rank == 0 ? heads.kv.count : 0;
        if (heads.kv.count * ranks != kv_heads * heads.cp_size ||
            heads.cp_rank != rank % heads.cp_size || heads.kv.first + heads.kv.count != kv_end ||
            heads.query.first != query_end || heads.cp_query.first != heads.kv.first * group ||
            heads.cp_query.count != heads.kv.count * group || heads.query.count < 1 ||
            heads.query.count > LS_CEIL_DIV(query_heads, ranks) ||
            (kv_heads % ranks == 0) != (heads.cp_size == 1))
            return false;
        query_end += heads.query.count;
    }
    return query_end == query_heads && kv_end == kv_heads;
}

static void stripes_have_no_copies(void) {
    for (int query_heads = 1; query_heads <= MOST_HEADS; query_heads++)
        for (int kv_heads = 1; kv_heads <= query_heads; kv_heads++)
            for (int ranks = 1; ranks <= query_heads && query_heads % kv_heads == 0; ranks++)
                CHECK(stripes_store_each_head_once(query_heads, kv_heads, ranks),
                      "%d/%d on %d ranks", query_heads, kv_heads, ranks);
}

static void widths_are_split_evenly_in_whole_blocks(void) {
    random_seed(2);
    for (int trial = 0; trial < 5000; trial++) {
        int width = random_between(1, trial % 2 ? 300 : 300000), ranks = random_between(1, 128);
        int granularity = 1 << random_between(0, 7), covered = 0;
        bool ok = true;
        for (int rank = 0; rank < ranks; rank++) {
            ls_range share = ls_shard_width(width, granularity, ranks, rank);
            ok &= share.first == covered && share.first % granularity == 0 && share.count >= 0 &&
                  share.count <= LS_CEIL_DIV(LS_CEIL_DIV(width, granularity), ranks) * granularity;
            covered += share.count;
        }
        CHECK(ok && covered == width, "%d in blocks of %d on %d ranks", width, granularity, ranks);
    }
}

int main(void) {
    return RUN_SUITE(TEST(documented_cuts), TEST(heads_are_cut_as_well_as_possible),
                     TEST(stripes_have_no_copies), TEST(widths_are_split_evenly_in_whole_blocks));
}
