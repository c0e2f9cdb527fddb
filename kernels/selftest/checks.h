/* The self-test's checks, grouped by the file that defines them. A new check must also be added to
 * the list in checks.c. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_CHECKS_H
#define LOCKSTEP_KERNELS_SELFTEST_CHECKS_H

/* memory.c */
void copies_run_in_order(void);
void impossible_allocation_is_refused(void);
void plan_covers_the_workspace(void);
void scatter_writes_only_its_words(void);
void stream_memory_reads_every_word(void);
void clock_adds_up_the_time_between_readings(void);

/* pages.c */
void copy_pages_keeps_order(void);
void transfer_pages_keeps_order(void);

/* pack_pages.c */
void pack_pages_copies_the_listed_pages(void);

/* embed.c */
void embed_looks_up_its_shard(void);

/* rope_table.c */
void rope_table_has_cosines_and_sines(void);

/* linear.c */
void linear_at_every_batch_size(void);
void linear_at_every_shape(void);
void linear_with_quantised_weights(void);
void linear_keeps_tokens_apart(void);
void linear_repeats_exactly(void);
void linear_ignores_the_batch_size(void);
void deterministic_linear_ignores_other_tokens_and_rows(void);

/* prenorm.c */
void write_prenorm_scales_and_sums_squares(void);

/* quantised_activations.c */
void linear_with_quantised_activations(void);

/* per_head.c */
void per_head_uses_one_matrix_per_head(void);
void deterministic_per_head_ignores_other_rows_and_heads(void);

/* add_sublayer.c */
void add_sublayer_norms_and_scales(void);
void copy_rows_norms_and_places_rows(void);
void scale_heads_norms_across_ranks(void);

/* route.c */
void route_selects_top_k_for_each_family(void);

/* sigmoid_gates.c */
void route_gates_a_shared_expert(void);
void sigmoid_gate_scales_each_element(void);

/* experts.c */
void experts_at_every_load(void);
void experts_with_quantised_weights(void);
void experts_with_biases_and_other_gates(void);
void experts_run_in_slices_of_a_small_workspace(void);
void experts_graph_replays_with_new_routing(void);
void deterministic_experts_ignore_other_tokens_and_rows(void);

/* many_tokens.c */
void many_tokens_pass_the_start_up_check(void);
void many_tokens_through_linear(void);
void many_tokens_through_experts(void);

/* rope_store.c */
void rope_store_norms_rotates_and_stores(void);
void rope_store_for_each_model_family(void);
void rope_store_with_context_parallelism(void);

/* cache.c */
void cache_quantises_keys_and_values(void);
void cache_copy_on_write(void);

/* read_keys.c */
void read_keys_returns_cached_keys(void);

/* attention.c */
void attention_at_every_width(void);
void attention_at_every_group_size(void);
void attention_at_every_length(void);
void attention_with_quantised_cache(void);
void attention_with_sliding_window(void);
void attention_with_context_parallelism(void);
void attention_with_soft_cap(void);
void attention_with_sinks(void);
void attention_with_mla_cache(void);
void attention_with_shared_prefixes(void);
void attention_confines_non_finite_tokens(void);
void rope_attention_fused(void);
void attention_with_offsets_past_32_bits(void);

/* attention_prefill.c */
void attention_prefills_at_the_edges_of_steps(void);
void attention_prefills_after_a_long_context(void);
void attention_prefills_from_a_quantised_cache(void);
void attention_prefills_in_several_launches(void);

/* attention_drafts.c */
void attention_verifies_drafts(void);
void attention_verifies_drafts_with_mla_cache(void);
void attention_verifies_drafts_after_shared_prefixes(void);
void attention_confines_non_finite_drafts(void);
void attention_graph_replays_after_rejected_drafts(void);

/* attention_deterministic.c */
void deterministic_attention_ignores_the_batch(void);

/* segments.c */
void attention_in_segments(void);

/* merge.c */
void merge_weights_parts_by_log_sum_exp(void);

/* gated_delta.c */
void gated_delta_at_every_shape(void);
void gated_delta_prefills_long_spans(void);
void gated_delta_prefills_equal_keys(void);
void gated_delta_graph_replays_after_rejected_drafts(void);
void gated_delta_continues_from_snapshots(void);
void gated_delta_prefills_many_short_spans(void);
void gated_delta_continues_a_copy_from_any_draft(void);
void gated_delta_confines_nan(void);
void deterministic_gated_delta_ignores_spans_and_heads(void);

/* shards.c */
void join_columns_takes_uneven_parts(void);
void sum_partials_adds_in_rank_order(void);
void norm_rows_rounds_each_kind_of_norm(void);
void select_rows_copies_only_its_own(void);

/* sampling.c */
void sampling_at_every_shard_count(void);
void sampling_ignores_the_shards(void);
void sampling_skips_unused_passes(void);
void sampling_scores_forced_tokens(void);
void sampling_selects_top_logits(void);
void sampling_applies_masks(void);
void sampling_verifies_drafts(void);
void sampling_proposes_drafts(void);
void sampling_maps_a_smaller_vocabulary(void);
void sampling_reports_non_finite_logits(void);
void sampling_follows_the_softmax(void);

/* step.c */
void step_graph_replays_with_new_inputs(void);

#endif
