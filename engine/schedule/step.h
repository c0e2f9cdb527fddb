/* A step: all that the ranks need to know for one forward pass, in one flat block. Rank 0's
 * scheduler writes it, MPI broadcasts it, and each rank copies it to its device as it is. Its size
 * follows what changed, not the length of the contexts.
 *
 * A row is one token to compute, and a span is one sequence's rows. A sample is one result taken
 * from a row's logits: a new token or a prompt logprob. A slot is a running sequence's place in the
 * devices' page tables and penalty state.
 *
 * A decode span has a row for its sequence's latest token, and with speculative decoding one more
 * for each draft token. Decode rows come first, and decode row i yields sample i. Only a step
 * without prefill chunks has drafts. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_STEP_H
#define LOCKSTEP_ENGINE_SCHEDULE_STEP_H

#include "engine/cache/tables.h"
#include "kernels/sampling.h"

enum {
    /* A step with drafts has at most this many rows. Any device is compute-bound beyond that. */
    LS_MAX_SPECULATIVE_ROWS = 128,
};

/* The lengths of a step's arrays, and which kernels it needs. */
typedef struct {
    int rows;                    /* tokens to compute */
    int spans;                   /* sequences; a span is one sequence's rows */
    int decode_spans;            /* the first spans, which sample from each of their rows */
    int draft_rows, most_drafts; /* see ls_batch; both are 0 in a step without drafts */
    /* The most drafts that any span wants from the model drafter. The row of a span's draft j has
     * the token ls_device_token_code(j), which the drafter must supply before the forward pass,
     * with the noise of the span's sample j - 1. */
    int model_drafts;
    int samples; /* new tokens and prompt logprobs */
    int page_writes, cleared_slots, penalty_writes;
    int copies, swap_ins, swap_outs;
    int skipped_tokens;
    int top_count;             /* top logits to return for each sample; 0 if no sample wants any */
    unsigned passes;           /* bit i is set if some sample needs sampling pass i */
    bool filters;              /* some sample uses top-k, top-p or min-p */
    bool dummy_prefill, timed; /* for benchmarks; see ls_trial */
} ls_step_shape;

/* What a model drafter needs to know about a span, besides its rows. */
typedef struct {
    int32_t next_token; /* after the span's last row: the prompt's next, or LS_LAST_SAMPLED */
    /* The range of `skipped_tokens` that holds the tokens just before the span, which a smaller
     * model must catch up on before it drafts. */
    int32_t first_skipped, skipped_count;
} ls_drafter_span;

/* The positions of the first four arrays depend only on the numbers of rows, spans and samples, so
 * a CUDA graph finds them at fixed addresses. The other arrays use global page and token ids; each
 * rank picks out its own entries and converts them to local ids. */
typedef struct {
    ls_row *rows;
    ls_row_span *spans;
    ls_sampling_params *samples;
    int32_t *sample_rows; /* [sample] the row whose logits it uses */
    /* Updates of the page tables, which form one array: [table][slot][table_width] for keys and
     * values, and then [LS_STATE_TABLES][slot][state_pages] for recurrent states. */
    ls_word_write *page_writes;
    int32_t *cleared_slots; /* whose penalty state is reset */
    ls_word_write
        *penalty_writes;     /* updates of the penalty state, as words: [slot][vocabulary][2] */
    ls_page_move *copies;    /* copy-on-write, before the forward pass */
    ls_page_move *swap_ins;  /* from the host, during the pass, for the next step to read */
    ls_page_move *swap_outs; /* to the host, after the swap-ins */
    ls_drafter_span *drafter_spans; /* [span]; not set for padding */
    int32_t *skipped_tokens; /* it comes last, so that it can grow while the step is written */
    size_t bytes;            /* of the whole block */
} ls_step;

/* The bounds of a run, on which the scheduler and the ranks agree. */
typedef struct {
    int slots;               /* the most sequences that run at once: --max-batch */
    int rows;                /* a step's token budget: --max-step-tokens */
    int samples;             /* `slots`, plus a step's budget of prompt logprobs */
    int drafts;              /* the most draft tokens in a span; 0 without speculative decoding */
    int most_skipped_tokens; /* of one span; 0 unless a smaller model drafts */
    int table_width;         /* pages of the longest sequence */
    int vocabulary;
    int cp_size; /* ranks in a context-parallel group; 1 unless the cache is striped */
    ls_tables tables;
    /* With LongRoPE, a sequence longer than this uses the long frequencies. Otherwise 0. */
    int longrope_threshold;
} ls_step_limits;

/* Returns the index in `page_writes` at which the tables of recurrent states begin. */
static inline uint64_t ls_kv_table_entries(const ls_step_limits *limits) {
    return (uint64_t)limits->tables.count * limits->slots * limits->table_width;
}

/* Returns pointers to the arrays of a step that starts at `base`. Pass NULL to learn only `bytes`.
 */
ls_step ls_step_at(void *base, const ls_step_shape *shape);
/* Returns a batch that has the shape's counts and no context parallelism, but no arrays yet. */
ls_batch ls_batch_of_shape(const ls_step_shape *shape);
/* Returns a step's budget, in each page table, for the entries that sequences gain all at once by a
 * prefix cache hit or a fork: enough for four of the longest sequences. It is in addition to the
 * entries for newly allocated pages. */
int ls_bulk_page_write_budget(const ls_step_limits *limits);
/* A shape that no step exceeds in any array, for sizing buffers. */
ls_step_shape ls_largest_step(const ls_step_limits *limits);

/* Rounds a decode batch up to the next size for which a CUDA graph is captured, but not beyond
 * `slots`, the largest batch. */
int ls_padded_batch(int sequences, int slots);
/* Does the same with the powers of two, which are the sizes of graphs with drafts. */
int ls_padded_to_power_of_two(int count, int most);
/* Returns the most rows that a step with drafts may have, padding included. */
int ls_speculative_row_limit(const ls_step_limits *limits);
/* Pads a step that has only decode spans to the next shape for which a CUDA graph is captured. It
 * changes `rows`, `spans`, `decode_spans`, `samples`, `draft_rows` and `most_drafts`, which then
 * all follow from `decode_spans` and `draft_rows`. */
void ls_pad_shape(const ls_step_limits *limits, ls_step_shape *shape);
/* Returns every shape that ls_pad_shape can yield, in an array that the caller frees. */
ls_step_shape *ls_padded_shapes(const ls_step_limits *limits, int *count);
/* Fills a decode step with padding, from its first unused span, row and sample to its end. The
 * kernels skip whatever has the slot LS_PADDING. */
void ls_pad_step(const ls_step *step, const ls_step_shape *shape, int first_span, int first_row,
                 int first_sample);

#endif
