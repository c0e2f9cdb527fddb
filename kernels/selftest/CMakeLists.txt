ls_library(ls_random SOURCES random.c)

# Only the double-precision references run long enough to be worth -O2. They touch no device memory,
# so they are built without the sanitizers, under which they would take most of the tests' time.
ls_library(ls_selftest
  SOURCES checks.c harness.c batch.c norm.c matrix.c vectors.c quantise.c history.c probe.c
          sharded_sampling.c attention_reference.c
          sampling_check.c sampling_reference.c memory.c pages.c embed.c
          rope_table.c linear.c per_head.c add_sublayer.c copy_rows.c route.c experts.c many_tokens.c
          query_key_scaling.c
          rope_store.c cache.c pack_pages.c
          read_keys.c attention_case.c attention.c attention_mla.c attention_prefill.c segments.c
          attention_drafts.c attention_sinks.c attention_deterministic.c
          gated_delta.c gated_delta_steps.c gated_delta_reference.c
          sigmoid_gates.c merge.c shards.c sampling.c step.c prenorm.c quantised_activations.c
  LINK ls_base ls_random OPTIONS -O1)
set_source_files_properties(matrix.c quantise.c attention_reference.c gated_delta_reference.c
  PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
