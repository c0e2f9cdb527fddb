/* A layer's attention, between its QKV projection and its output projection. */
#ifndef LOCKSTEP_ENGINE_MODEL_ATTENTION_H
#define LOCKSTEP_ENGINE_MODEL_ATTENTION_H

#include "engine/model/context_parallel.h"

/* Reads `pass->qkv`, applies RoPE, appends the keys and values to the KV cache, and writes
 * softmax(Q K^T * scale) V for this rank's heads to `pass->attended`. Gated attention multiplies
 * that by the sigmoid of the gates, which are in `pass->qkv` too. */
void ls_self_attention(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);

/* The part of ls_self_attention that appends the keys and values to the cache. */
void ls_store_keys(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);

/* Has the device check the attention kernels that this model will use; see `check_attention` in
 * kernels/kernels.h. It leaves `notice` unchanged unless there is something to tell the user. */
bool ls_check_attention_kernels(const ls_pass *pass, ls_error *notice, ls_error *error);

/* The rest is shared by attention.c (MHA, GQA and MQA) and mla.c. The functions that take
 * both a batch and a layer expect the batch that ls_layer_batch returns. */

/* Returns the batch with the page table that this layer uses. Sequences have several tables in a
 * model that mixes full and sliding-window attention. */
ls_batch ls_layer_batch(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);
/* Returns where the layer's keys and values lie in this rank's KV cache. */
ls_kv ls_layer_kv(const ls_pass *pass, const ls_layer *layer);
/* Returns operands for the kernel `rope_store` (apply RoPE, and store to the KV cache) in which
 * only the layer's RoPE fields are set. */
ls_rope_store ls_layer_rope_operands(const ls_pass *pass, const ls_layer *layer);
/* Returns where this rank must write the queries of a sub-batch's `rows` for ls_attend, under their
 * row numbers. It is its own heads' part of a buffer that, with context parallelism, has room for
 * the other ranks' too. */
ls_vectors ls_own_query_buffer(const ls_pass *pass, const ls_layer *layer, ls_range rows);
/* Runs paged attention with those queries. With context parallelism, it covers the pages on all
 * ranks of the CP group. */
void ls_attend(const ls_pass *pass, const ls_sub_batch *spans, const ls_layer *layer,
               ls_vectors output);
/* ls_store_keys and ls_self_attention for MLA. */
void ls_store_mla_key(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);
void ls_attend_mla(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer);

#endif
