/* The scheduler's private state, shared by its files:
 *
 *   sequences.c       sequences and their groups, from arrival to removal
 *   admission.c       which sequences run: admission and preemption
 *   batch.c           how a step's token budget is shared among the running sequences
 *   drafts.c          speculative decoding, with ngram.c and draft_policy.c
 *   drafter_inputs.c  the tokens that a model drafter needs
 *   snapshots.c       where prefill chunks save a recurrent state
 *   step_writer.c     writing the scheduled step out for the devices
 *   trial.c           the options for benchmarks */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_STATE_H
#define LOCKSTEP_ENGINE_SCHEDULE_STATE_H

#include "engine/schedule/prefix_groups.h"

TAILQ_HEAD(ls_sequence_queue, ls_sequence);

struct ls_scheduler {
    ls_schedule_settings settings;
    ls_trial trial; /* read only by trial.c */
    ls_pool *pool;
    TAILQ_HEAD(, ls_sequence_group) groups;
    struct ls_sequence_queue running, waiting; /* by priority, and then oldest first */
    int waiting_count;                         /* includes the sequences that await a fork */
    int *free_slots, free_slot_count;
    ls_sample_owner *sample_owners[LS_STEPS_IN_FLIGHT]; /* [step index][sample] */
    ls_counters counters;
    uint64_t groups_added;

    int *spare_pages; /* [cp_rank] available less reserved; a negative count is a shortage */
    /* The first waiting sequence did not fit, and nothing has happened since to change that. */
    bool admission_blocked;

    /* The step that is being scheduled: its counts so far, and its changes to the devices' state.
     */
    ls_step_shape shape;
    ls_step device_updates;
    ls_move_list copies, swap_ins, swap_outs; /* their items are stored in `device_updates` */
    /* What is left of the step's budgets. */
    int token_budget, logprob_budget, page_table_write_budget;
    ls_decode_row *decode_rows; /* [slots] its decode spans, in their order */
    ls_draft_span draft_spans[LS_MAX_SPECULATIVE_ROWS]; /* their drafts, if `shape` has any */

    int32_t *snapshot_ids;         /* [ls_state_page_count], scratch */
    uint64_t random_draws;         /* so far; only a set acceptance rate needs any */
    uint32_t *seen_counts_scratch; /* [vocabulary], scratch that is all zeros between uses */
};

/* Returns which RoPE frequencies a sequence of this length uses: 0, or 1 for LongRoPE's long ones,
 * which apply beyond `longrope_threshold`. That is 0 for a model without LongRoPE. */
static inline int ls_rope_frequency_set(const ls_scheduler *scheduler, int length) {
    int longrope_threshold = scheduler->settings.limits.longrope_threshold;
    return longrope_threshold > 0 && length > longrope_threshold;
}

/* The sequence's length once the steps in flight have been committed. */
static inline int ls_length_with_in_flight(const ls_sequence *sequence) {
    return sequence->token_count + sequence->in_flight_tokens;
}

/* The position of the prompt's last token, whose logits give the first output token. Each of a
 * group's `n` choices computes this token itself, so they share only the tokens before it. */
static inline int ls_last_prompt_position(const ls_sequence_group *group) {
    return group->prompt_length - 1;
}

/* Whether the sequence computes exactly one token in this step, besides drafts, and samples from
 * it. */
static inline bool ls_is_decoding(const ls_sequence *sequence) {
    return sequence->scheduled_rows == 1 && sequence->samples_token;
}

/* Moves a sequence to a status and its queue. A sequence that was running loses its pages and slot;
 * one that becomes waiting goes before all others of its priority. */
void ls_set_status(ls_scheduler *scheduler, ls_sequence *sequence, ls_sequence_status status);
/* Releases a sequence's pages, so that it is computed again from its start, with the RoPE
 * frequencies for its present length. */
void ls_reset_pages(ls_scheduler *scheduler, ls_sequence *sequence);

/* Returns how many of the sequence's tokens may enter the prefix cache. */
int ls_cacheable_tokens(const ls_sequence *sequence);
/* Enters the sequence's filled pages into the prefix cache. */
void ls_add_to_prefix_cache(ls_scheduler *scheduler, ls_sequence *sequence);
/* Does the same for a sequence that is about to stop running, and leaves its recurrent state there
 * too. `will_resume` is true if the sequence itself is going to need them. */
void ls_leave_in_prefix_cache(ls_scheduler *scheduler, ls_sequence *sequence, bool will_resume);
/* Skips the sequence's tokens that the prefix cache has. If `swap_ins` is not NULL, pages offloaded
 * to the host count too: their copies to the device are added to it, and false is returned if the
 * sequence must wait for those. */
bool ls_reuse_cached_prefix(ls_scheduler *scheduler, ls_sequence *sequence, ls_move_list *swap_ins);
/* Adds to the prefix cache's hit counters the tokens that the sequence has skipped, except those
 * that its request had reached before, as after a fork or a preemption. */
void ls_count_cached_tokens(ls_scheduler *scheduler, ls_sequence *sequence);

/* Preempts and admits sequences, so that every running one can have the pages for its tokens.
 * Returns false, without admitting any, if the step in flight must be committed first. */
bool ls_preempt_and_admit(ls_scheduler *scheduler);

/* Returns the spare pages that a sequence should leave when it is admitted: room for a snapshot if
 * it has a prefix in common with others. Without that, a full pool would never keep one. */
int ls_snapshot_margin(const ls_scheduler *scheduler, const ls_sequence *sequence);
/* Sets `snapshot_position` for the sequence's next chunk of up to `rows` tokens. Returns the
 * chunk's length, which may be less. */
int ls_plan_snapshot(const ls_scheduler *scheduler, ls_sequence *sequence, int rows);
/* Once the chunk has its pages, adds the planned snapshot to the step and to the prefix cache. If
 * it is not needed or there is no room, `snapshot_position` becomes 0. */
void ls_schedule_snapshot(ls_scheduler *scheduler, ls_sequence *sequence);

/* Adds drafts to the decode spans in `decode_rows`, unless the step has other spans too. */
void ls_schedule_drafts(ls_scheduler *scheduler);
/* Commits the verdict on the draft in the row of `owner`, which points into its step's owners. If
 * the draft is rejected, this sample and the span's later ones lose their owner. */
void ls_commit_draft(ls_scheduler *scheduler, ls_sample_owner *owner, bool valid);

/* Applies the benchmarking options to the step, before its token budget is shared out. It does
 * nothing in normal operation. */
void ls_apply_trial(ls_scheduler *scheduler);

/* Adds to the step the entries of the sequence's page tables that the devices do not have yet. */
void ls_write_page_tables(ls_scheduler *scheduler, ls_sequence *sequence);
/* Adds to the step a slot's row of LS_LIVE_STATE_TABLE or LS_SNAPSHOT_TABLE. */
void ls_write_state_table(ls_scheduler *scheduler, int table, int slot, const int32_t *ids);
/* Returns whether the step has room for the logit biases and token counts that
 * ls_write_penalty_state would add for the sequence. */
bool ls_penalty_state_fits(const ls_scheduler *scheduler, const ls_sequence *sequence);
/* Adds to the step the logit biases and token counts of a sequence that has just been admitted.
 * From then on the device counts the sequence's tokens itself. Does nothing if it has no penalties.
 */
void ls_write_penalty_state(ls_scheduler *scheduler, const ls_sequence *sequence);
/* Writes the scheduled step to `step_buffer`, and notes who owns each of its samples. */
void ls_write_step(ls_scheduler *scheduler, int step_index, void *step_buffer,
                   ls_step_shape *shape);

/* Describes a scheduled span to a model drafter, which is to supply `model_drafts` drafts for it,
 * and appends to the step's skipped tokens. It must be called before the span is written. */
ls_drafter_span ls_write_drafter_inputs(const ls_step_limits *limits, ls_sequence *sequence,
                                        int model_drafts, const ls_step *step,
                                        ls_step_shape *shape);

#endif
