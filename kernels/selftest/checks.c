/* The list of checks, in the order in which they run. Users see the functions' names. */
#include "kernels/selftest/checks.h"

#include "kernels/selftest/selftest.h"

#define NAMED(check)                                                                               \
    { #check, check }

const ls_check ls_checks[] = {
    NAMED(copies_run_in_order),
    NAMED(impossible_allocation_is_refused),
    NAMED(plan_covers_the_workspace),
    NAMED(scatter_writes_only_its_words),
    NAMED(stream_memory_reads_every_word),
    NAMED(clock_adds_up_the_time_between_readings),
    NAMED(copy_pages_keeps_order),
    NAMED(transfer_pages_keeps_order),
    NAMED(embed_looks_up_its_shard),
    NAMED(rotate_computes_rope_table),
    NAMED(linear_at_every_batch_size),
    NAMED(linear_at_every_shape),
    NAMED(linear_with_fp8_weights),
    NAMED(linear_keeps_tokens_apart),
    NAMED(sublayer_linear_fused),
    NAMED(per_head_uses_one_matrix_per_head),
    NAMED(add_sublayer_norms_and_scales),
    NAMED(route_selects_top_k_for_each_family),
    NAMED(experts_at_every_load),
    NAMED(experts_with_fp8_weights),
    NAMED(experts_graph_replays_with_new_routing),
    NAMED(rope_store_norms_rotates_and_stores),
    NAMED(rope_store_for_each_model_family),
    NAMED(rope_store_with_context_parallelism),
    NAMED(cache_quantises_keys_and_values),
    NAMED(cache_copy_on_write),
    NAMED(read_keys_returns_cached_keys),
    NAMED(attention_at_every_width),
    NAMED(attention_at_every_group_size),
    NAMED(attention_at_every_length),
    NAMED(attention_with_quantised_cache),
    NAMED(attention_with_sliding_window),
    NAMED(attention_with_context_parallelism),
    NAMED(attention_with_soft_cap),
    NAMED(attention_with_mla_cache),
    NAMED(attention_with_shared_prefixes),
    NAMED(attention_confines_non_finite_tokens),
    NAMED(rope_attention_fused),
    NAMED(attention_with_offsets_past_32_bits),
    NAMED(attention_in_segments),
    NAMED(merge_weights_parts_by_log_sum_exp),
    NAMED(sampling_at_every_shard_count),
    NAMED(sampling_skips_unused_passes),
    NAMED(sampling_scores_forced_tokens),
    NAMED(sampling_selects_top_logits),
    NAMED(sampling_reports_non_finite_logits),
    NAMED(sampling_follows_the_softmax),
    NAMED(step_graph_replays_with_new_inputs),
};
const int ls_check_count = LS_COUNT(ls_checks);
