/* The checks, by file. A new one also goes into the list in checks.c. */
#ifndef LOCKSTEP_KERNELS_SELFTEST_CHECKS_H
#define LOCKSTEP_KERNELS_SELFTEST_CHECKS_H

/* memory.c */
void copies_run_in_order(void);
void impossible_allocation_is_refused(void);
void plan_covers_the_workspace(void);
void scatter_writes_only_its_words(void);
void sweep_reads_every_word(void);
void clock_adds_up_the_time_between_readings(void);

/* pages.c */
void pages_are_copied_in_order(void);
void pages_are_transferred_in_order(void);

/* embed.c */
void embed_looks_up_its_shard(void);

/* rotate.c */
void rotate_takes_each_rows_frequencies(void);

/* linear.c */
void linear_at_every_batch_size(void);
void linear_at_every_shape(void);
void linear_in_8_bits(void);
void linear_keeps_tokens_apart(void);
void sublayer_linear_does_both(void);

/* per_head.c */
void per_head_multiplies_each_head_by_its_own(void);

/* add_sublayer.c */
void add_sublayer_norms_and_scales(void);

/* route.c */
void route_picks_as_each_family_does(void);

/* experts.c */
void experts_at_every_load(void);
void experts_in_8_bits(void);
void experts_replay_with_other_picks(void);

/* rope_store.c */
void rope_store_norms_rotates_and_stores(void);
void rope_store_takes_each_familys_heads(void);
void rope_store_keeps_to_its_members_pages(void);

/* cache.c */
void cache_keeps_anchors_scales_and_numbers(void);
void cache_is_written_on_in_a_copy(void);

/* read_keys.c */
void read_keys_decodes_its_members_pages(void);

/* attention.c */
void attention_at_every_width(void);
void attention_at_every_group_size(void);
void attention_at_every_length(void);
void attention_in_8_bits(void);
void attention_in_a_window(void);
void attention_in_a_team(void);
void attention_caps_its_scores(void);
void attention_in_a_latent_cache(void);
void attention_of_sets_with_one_prefix(void);
void rope_attention_does_both(void);
void attention_in_a_pool_past_32_bits(void);

/* segments.c */
void attention_in_segments(void);

/* merge.c */
void merge_weighs_parts_by_their_sums(void);

/* sampling.c */
void sampling_at_every_shard_count(void);
void sampling_leaves_out_unused_passes(void);
void sampling_scores_forced_tokens(void);
void sampling_lists_the_highest_logits(void);
void sampling_reports_broken_logits(void);
void sampling_samples_from_the_softmax(void);

/* step.c */
void step_replays_with_other_contents(void);

#endif
