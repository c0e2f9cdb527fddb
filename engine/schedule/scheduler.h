/* The scheduler: continuous batching with chunked prefill, prefix caching and preemption. It
 * decides which sequences run in a step, and with which KV cache pages. It makes no device or MPI
 * call.
 *
 * Requests start in the order of their priority and then of their arrival, once the pages for their
 * prompts can be reserved. Each step gives every decoding sequence its token, and shares the rest
 * of the token budget among the prefills. A step without prefills may verify draft tokens too. When
 * pages run out, the last running sequence in that order is preempted, so the first always
 * advances. A preempted sequence later reuses those of its pages that are still in the cache or on
 * the host, and recomputes the rest.
 *
 * A step may be scheduled while the one before it is still in flight. Devices work in order, so the
 * pages and slots that an in-flight step uses may be given to other sequences at once. The
 * exception is a step with drafts (`draft_rows` > 0): until it is committed, nobody knows where its
 * sequences go on, so it must be committed before the next step is scheduled. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_SCHEDULER_H
#define LOCKSTEP_ENGINE_SCHEDULE_SCHEDULER_H

#include <sys/queue.h>

#include "engine/cache/pages.h"
#include "engine/schedule/ngram.h"
#include "lockstep/measure.h"

enum { LS_STEPS_IN_FLIGHT = 2 };

typedef struct ls_sequence_group ls_sequence_group;

typedef enum {
    /* It waits for another sequence of its group to prefill the prompt, and then forks from that.
     */
    LS_SEQUENCE_AWAITING_FORK,
    LS_SEQUENCE_WAITING, /* in the waiting queue: new, or preempted */
    LS_SEQUENCE_RUNNING, /* it has a slot and pages */
    LS_SEQUENCE_FINISHED
} ls_sequence_status;

typedef struct ls_sequence {
    ls_sequence_group *group;
    ls_sequence_status status;
    int32_t *tokens; /* the prompt, then the committed output */
    int token_count;
    int in_flight_tokens;   /* being sampled by steps in flight, and so not in `tokens` yet */
    bool beam_paused;       /* a beam that waits for the search to choose its next token */
    int slot;               /* its row in the devices' page tables and penalty state */
    int rope_frequency_set; /* the RoPE frequencies of its cached keys; see ls_rope_frequency_set */
    ls_pages pages;
    int drafter_tokens;       /* how many of its tokens a smaller model that drafts has cached */
    bool has_sampled_in_slot; /* since it last started to run */
    bool paused;              /* the caller sets this to make the sequence sit steps out */
    /* The caller sets this while masks restrict the sequence's tokens. Its drafts then come only
     * from the host, and pass through ls_constraint_hooks. */
    bool constrained;
    int accepted_drafts, rejected_drafts; /* draft tokens so far */
    ls_ngram_index *ngrams;               /* built when a running sequence first looks for drafts */
    ls_acceptance model_acceptance; /* of the model drafter's tokens; zeros before the first */
    int step_token_limit;           /* a step computes no token past this; only trial.c lowers it */

    /* Its part in the step that is being scheduled. */
    bool had_turn;                            /* it has had its turn at the token budget */
    int scheduled_rows;                       /* tokens to compute */
    bool samples_token;                       /* its last row yields a new token */
    int first_logprob_position, logprob_rows; /* the rows that yield prompt logprobs */
    int snapshot_position;                    /* at which its recurrent state is saved, or 0 */
    bool snapshot_is_at_branch;               /* another prompt has the same tokens up to there */

    TAILQ_ENTRY(ls_sequence) link; /* in the waiting or the running queue */
} ls_sequence;

/* A request: one prompt, and a sequence for each of its `n` choices or its beams. */
struct ls_sequence_group {
    void *owner;  /* the caller's state for the request */
    int priority; /* lower values come first */
    int prompt_length;
    int max_length; /* of a sequence, with the prompt */
    ls_sampling_params sampling;
    uint64_t seed;
    ls_bias *biases;
    int bias_count;
    ls_namespace name_space;
    bool beam_search;
    int top_logit_count; /* how many top logits to return with each sample, or 0 */
    /* The first prompt position whose logits are still wanted for a prompt logprob. It is the last
     * position once all are scheduled, or if the request wants none. */
    int next_logprob_position;
    int peak_computed_tokens; /* that any of its sequences has had so far */
    int cached_tokens;        /* prompt tokens that the prefix cache supplied */
    double admitted_s;        /* when its first sequence began to run, or 0; it is only reported */
    int awaiting_fork_count;
    TAILQ_ENTRY(ls_sequence_group) link;
    int sequence_count;
    ls_sequence sequences[];
};

/* How the caller's constraints, such as a grammar, shape the drafts of a `constrained` sequence.
 * Both functions are about the tokens that follow its committed ones, even if a token is in flight.
 * A forbidden draft costs only time, because no masked sample can equal it. */
typedef struct {
    /* Writes up to `most` tokens that the constraints force, and returns how many there are. */
    int (*forced_tokens)(const ls_sequence *sequence, int32_t *tokens, int most);
    /* Returns how many of these `count` tokens the constraints allow, one after the other. */
    int (*allowed_tokens)(const ls_sequence *sequence, const int32_t *tokens, int count);
} ls_constraint_hooks;

typedef struct {
    ls_step_limits limits;
    ls_draft_settings drafts;
    ls_constraint_hooks constraints; /* needed only if a sequence is ever `constrained` */
    /* On each context-parallel rank. `pages` must hold at least one sequence of the longest length.
     */
    int pages, host_pages;
    uint64_t hash_key;   /* see ls_prefix_tree_create */
    bool prefix_caching; /* among the requests of one namespace */
    bool pad_batches;    /* decode steps are padded with ls_pad_shape, for CUDA graphs */
} ls_schedule_settings;

typedef struct ls_scheduler ls_scheduler;

ls_scheduler *ls_scheduler_create(const ls_schedule_settings *settings);
/* All groups must have been removed. Accepts NULL. */
void ls_scheduler_destroy(ls_scheduler *scheduler);

/* Returns the most pages that a context-parallel rank needs for a beam search, whose beams all run
 * at once and share the prompt's completely filled pages. */
int64_t ls_beam_pages(const ls_step_limits *limits, int prompt_tokens, int max_tokens, int beams);

/* Queues a request that has been validated, and returns its group. It copies the prompt and the
 * sampling parameters. `name_space` is the tenant's in the prefix cache, `top_logit_count` is the
 * number of top logits wanted with each token, and `owner` is the caller's own state for the
 * request. */
ls_sequence_group *ls_scheduler_add(ls_scheduler *scheduler, const ls_request *request,
                                    ls_namespace name_space, int top_logit_count, void *owner);
/* Finishes one sequence, at any time. A token that is in flight for it is dropped. */
void ls_scheduler_finish(ls_scheduler *scheduler, ls_sequence *sequence);
/* Finishes all of a group's sequences, at any time, and frees the group. */
void ls_scheduler_remove(ls_scheduler *scheduler, ls_sequence_group *group);

/* Advances a beam search once all its beams have sampled: beam i continues beam parents[i] with
 * tokens[i]. A beam that is any beam's parent must be its own parent too. A search that is
 * preempted starts again from its prompt. */
void ls_scheduler_fork_beams(ls_scheduler *scheduler, ls_sequence_group *group, const int *parents,
                             const int32_t *tokens);

/* The oldest group, or NULL if there is none. The younger ones follow through `link`. */
ls_sequence_group *ls_scheduler_oldest_group(const ls_scheduler *scheduler);
const ls_pool *ls_scheduler_pool(const ls_scheduler *scheduler);
/* Returns the running totals, with the present numbers of sequences and of pages in use. */
ls_counters ls_scheduler_counters(const ls_scheduler *scheduler);
/* Whether a sequence is ready to run, but has not been admitted. */
bool ls_scheduler_has_backlog(const ls_scheduler *scheduler);

/* Schedules the next step, writes its arrays to `step_buffer` and sets `shape` to their lengths.
 * `step_index`, below LS_STEPS_IN_FLIGHT, names the step until it is committed, and must not be in
 * use. Returns false if there is nothing to do until the steps in flight have been committed. */
bool ls_schedule(ls_scheduler *scheduler, int step_index, void *step_buffer, ls_step_shape *shape);

/* Who gets the result of one of a step's samples. */
typedef struct {
    ls_sequence *sequence;  /* NULL for padding, or if the result is no longer wanted */
    bool is_prompt_logprob; /* the result is a prompt logprob, not a new token */
    int draft_index;        /* 0, or j if the sample's row holds its span's draft j */
} ls_sample_owner;

/* Returns the owners of a step's samples, for a step that has not been committed yet. */
const ls_sample_owner *ls_sample_owners(const ls_scheduler *scheduler, int step_index);

/* Commits one sampled result of a finished step, and returns whose it is. Steps are committed
 * oldest first, and all their samples in order. A new token is appended to its sequence, except in
 * a beam search, where the search chooses the tokens.
 *
 * `valid` is the device's verdict on the row's draft, and is ignored for other rows. The result of
 * a rejected draft's row has no owner, and the sequence's pages are cut back. With a set
 * `acceptance`, chance replaces the verdict, so even a sample that is not valid needs a token. */
ls_sample_owner ls_commit(ls_scheduler *scheduler, int step_index, int sample_index, int32_t token,
                          bool valid);

/* Sets the benchmarking options, and lifts any pause that the earlier ones had imposed. */
void ls_scheduler_set_trial(ls_scheduler *scheduler, ls_trial trial);

#endif
