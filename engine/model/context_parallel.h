/* Attention with context parallelism (CP), which is the striped KV layout.
 *
 * Consecutive ranks that hold the same KV heads form a CP group. They divide the group's query
 * heads among themselves, and each sequence's pages too. So a query has to meet keys that are on
 * other ranks, and either of them can travel:
 *
 * Moving the queries: the ranks all-gather their queries, and each attends with all of them to its
 * own pages. They then exchange the partial outputs, and merge those of their own heads. The bytes
 * grow with the new tokens, and not with the context. Decoding always does this.
 *
 * Moving the cache: the ranks all-gather the sequence's pages, and each attends with its own query
 * heads. The bytes grow with the context, and not with the new tokens.
 *
 * A span is one sequence's consecutive rows (tokens) in a batch. Each prefill span takes the way
 * that sends fewer bytes. */
#ifndef LOCKSTEP_ENGINE_MODEL_CONTEXT_PARALLEL_H
#define LOCKSTEP_ENGINE_MODEL_CONTEXT_PARALLEL_H

#include "engine/model/pass.h"

/* What travels between ranks. Without context parallelism, nothing does. */
typedef enum { LS_MOVE_NOTHING, LS_MOVE_QUERIES, LS_MOVE_CACHE } ls_cp_transfer;

/* Consecutive spans of a batch that attend together. With LS_MOVE_CACHE it is a single span. */
typedef struct {
    ls_batch batch; /* its spans keep their row numbers */
    ls_range rows;
    ls_cp_transfer transfer;
} ls_sub_batch;

/* Returns the longest sub-batch that starts at span `first_span`, in a layer's attention. All ranks
 * divide a batch alike. Without context parallelism, or without prefill, it is the whole batch. */
ls_sub_batch ls_sub_batch_at(const ls_pass *pass, const ls_batch *batch, const ls_layer *layer,
                             int first_span);
/* Returns `count` of the batch's spans from `first_span` on, which is 0 or a prefill span. They
 * include either all the decode spans or none. */
ls_sub_batch ls_select_spans(const ls_batch *batch, int first_span, int count,
                             ls_cp_transfer transfer);

/* Returns the padded width of the queries that attend to a cache. MLA's absorbed queries are the
 * output of a matrix product, and so are padded to its tile. */
static inline int ls_query_width(ls_kv kv) {
    return kv.latent ? LS_ROUND_UP(kv.key_width, LS_TILE) : kv.key_width;
}

/* Returns a layer's sliding window, in tokens, or 0 for none. */
static inline int ls_layer_window(const ls_model *model, const ls_layer *layer) {
    return model->windows[layer->config->kind];
}

/* Views `data` as a dense [head][row][width] tensor that has only `rows`, under their row numbers.
 * A range of heads is then contiguous, so a rank's share can be sent as one message. */
static inline ls_vectors ls_head_major_view(ls_bf16 *data, ls_range rows, size_t width) {
    return (ls_vectors){.data = data, .row_stride = width, .head_stride = rows.count * width};
}

/* Computes `op` for this rank's query heads, over the pages on all ranks of the CP group. `op` has
 * all the group's query heads, in an ls_head_major_view in which only this rank's are filled in.
 * Its output has only this rank's. `kind` is the layer's class. */
void ls_attend_context_parallel(const ls_pass *pass, const ls_sub_batch *spans, int kind,
                                ls_attention op);

/* Some consecutive keys of one span's sequence, which are all on this rank. */
typedef struct {
    ls_range keys;  /* their positions */
    ls_kv kv;       /* they lie here, from the start of the page table */
    ls_batch batch; /* the span, with that page table */
} ls_local_keys;

/* All-gathers the pages of a one-span batch in the `cache` of a layer of class `kind`, from
 * position `first_key` up to the span's end, or as many as the scratch memory holds. `first_key` is
 * a multiple of LS_PAGE_TOKENS. The result has the KV heads that this rank's queries use, and lasts
 * until the next call. */
ls_local_keys ls_gather_keys(const ls_pass *pass, const ls_batch *batch, int kind, ls_kv cache,
                             int first_key);

/* Places the scratch memory for gathered pages, for steps of up to `rows` tokens. */
void ls_lay_out_gathered_cache(ls_pass *pass, size_t rows, ls_arena *arena);
/* Uploads its page table through `staging`, and returns the rest of `staging`. */
void *ls_prepare_gathered_cache(const ls_pass *pass, void *staging);

#endif
