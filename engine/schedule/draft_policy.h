/* Decides how many of the proposed draft tokens a step verifies. It maximises the tokens that the
 * step is expected to yield, divided by its estimated time. No clock is read, so two runs of the
 * same requests take the same steps. */
#ifndef LOCKSTEP_ENGINE_SCHEDULE_DRAFT_POLICY_H
#define LOCKSTEP_ENGINE_SCHEDULE_DRAFT_POLICY_H

#include "engine/schedule/step.h"

/* A running estimate of the chance that a draft token is accepted if those before it were. */
typedef struct {
    float rate;
    int weight; /* how many observations the rate stands for */
} ls_acceptance;

/* Returns an estimate that starts at `rate`, and that a few observations outweigh. */
ls_acceptance ls_assume_acceptance(float rate);
void ls_update_acceptance(ls_acceptance *acceptance, bool accepted);

/* The tokens that may follow a sequence. */
typedef struct {
    int count;
    bool from_model; /* the tokens are codes for those that the model drafter will supply */
    int32_t guess;   /* for a token in flight, which comes before `tokens` */
    int32_t tokens[LS_MAX_DECODE_ROWS];
    float chances[LS_MAX_DECODE_ROWS]; /* that each is accepted, if those before it were */
} ls_proposal;

/* One decode span of the step that is being scheduled. */
typedef struct {
    int context_tokens;
    int shared_tokens; /* of those, the ones that attention reads only for another span */
    ls_proposal drafts;
} ls_draft_span;

/* The estimated times of a decode step's parts, in any one unit. */
typedef struct {
    double rows[LS_MAX_SPECULATIVE_ROWS + 1]; /* all but attention, in a step of so many rows */
    /* For one token of context, in all layers of each kind: reading its keys and values, and one
     * row's attending to it. */
    double reading[LS_ATTENTION_KINDS], attending[LS_ATTENTION_KINDS];
    double state;    /* reading and writing one sequence's recurrent state */
    double drafting; /* what any step with drafts adds */
    /* One pass of the model drafter: all but attention, for so many spans, and its attention as a
     * fraction of the target's. */
    double drafter_rows[LS_MAX_SPECULATIVE_ROWS + 1], drafter_attention;
} ls_step_costs;

typedef enum { LS_DRAFTS_FROM_NGRAMS, LS_DRAFTS_FROM_MODEL } ls_draft_source;

/* Speculative decoding, which is on if ls_step_limits.drafts is positive. */
typedef struct {
    ls_draft_source source;
    bool fixed_length; /* verify all drafts for which a step has room, whatever they cost */
    float acceptance;  /* see ls_settings.draft_acceptance */
    ls_step_costs costs;
} ls_draft_settings;

/* Shortens each span's drafts to those that are worth verifying and fit into the step. There must
 * be fewer spans than ls_speculative_row_limit. `is_padded` says whether ls_pad_shape will apply.
 */
void ls_choose_draft_lengths(const ls_draft_settings *settings, const ls_step_limits *limits,
                             bool is_padded, ls_draft_span *spans, int span_count);

#endif
