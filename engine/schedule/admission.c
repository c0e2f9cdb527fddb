/* Decides which sequences run: admits waiting ones, and preempts running ones when pages run out.
 *
 * Pages are allocated only as tokens are scheduled, but they are reserved from admission on: on
 * every context-parallel rank, the pages that the running sequences need for all the tokens that
 * they already have never exceed the available ones. Spare pages are those that are available and
 * not reserved.
 *
 * A group is one request's sequences: its `n` choices or its beams. One of them prefills the
 * prompt, and the others then fork from it, sharing its pages. A beam is paused while it waits for
 * the search to choose its next token. A slot is a running sequence's place in the batch.
 *
 * LongRoPE has two sets of RoPE frequencies, for short and for long sequences. Keys that were
 * rotated with one set are of no use with the other. */
#include "base/host.h"
#include "engine/cache/prefix.h"
#include "engine/schedule/state.h"

/* Returns whether every context-parallel rank had at least `pages` spare pages when
 * recount_spare_pages last ran. */
static bool has_spare_pages(const ls_scheduler *self, int64_t pages) {
    for (int cp_rank = 0; cp_rank < self->settings.limits.cp_size; cp_rank++)
        if (self->spare_pages[cp_rank] < pages)
            return false;
    return true;
}

/* Returns the length for which a running sequence has pages reserved, with room for
 * `headroom_tokens` more. The last token that it may generate needs no page, because it is sampled
 * but never computed. */
static int reserved_length(const ls_sequence *sequence, int headroom_tokens) {
    int length = sequence->beam_paused ? sequence->pages.computed_tokens
                                       : ls_length_with_in_flight(sequence);
    return LS_MIN(length + headroom_tokens, sequence->group->max_length - 1);
}

/* Sets self->spare_pages for each context-parallel rank; a negative count is a shortage.
 * `candidate` is the group that is being admitted, or NULL. If there is one, the other groups also
 * reserve their next page, or else the candidate would soon be preempted again. */
static void recount_spare_pages(ls_scheduler *self, const ls_sequence_group *candidate) {
    for (int cp_rank = 0; cp_rank < self->settings.limits.cp_size; cp_rank++)
        self->spare_pages[cp_rank] = ls_pool_available_pages(self->pool, cp_rank);
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link) {
        if (sequence->beam_paused && sequence->pages.count == 0)
            continue; /* a beam that will fork from the first one's prompt */
        int headroom_tokens = candidate && sequence->group != candidate ? LS_PAGE_TOKENS : 0;
        ls_pages_subtract_needed(self->pool, &sequence->pages,
                                 reserved_length(sequence, headroom_tokens), self->spare_pages);
    }
}

/* Puts a running sequence back at the front of the waiting queue. A beam takes its whole search
 * with it, and the search starts again from the prompt. */
static void requeue(ls_scheduler *self, ls_sequence *sequence) {
    ls_sequence_group *group = sequence->group;
    if (!group->beam_search) {
        ls_set_status(self, sequence, LS_SEQUENCE_WAITING);
        return;
    }
    for (int i = group->sequence_count - 1; i >= 0; i--) {
        ls_sequence *beam = &group->sequences[i];
        beam->token_count = group->prompt_length;
        ls_set_status(self, beam, i == 0 ? LS_SEQUENCE_WAITING : LS_SEQUENCE_AWAITING_FORK);
    }
}

/* Returns whether pages are entered into the prefix cache's radix tree. KV offload needs that even
 * without prefix caching; each request then has a namespace of its own, so nothing is shared. */
static bool uses_prefix_tree(const ls_scheduler *self) {
    return self->settings.prefix_caching || self->settings.host_pages > 0;
}

/* Requeues the sequence of the worst priority that was admitted last. Its pages are entered into
 * the prefix cache, if that is in use, so that it can later reuse those that have not been evicted.
 */
static void preempt_last(ls_scheduler *self) {
    ls_sequence *last = TAILQ_LAST(&self->running, ls_sequence_queue);
    ls_sequence_group *group = last->group;
    if (uses_prefix_tree(self))
        ls_leave_in_prefix_cache(self, group->beam_search ? &group->sequences[0] : last,
                                 /* will_resume */ true);
    requeue(self, last);
    self->counters.preemptions++;
}

bool ls_reuse_cached_prefix(ls_scheduler *scheduler, ls_sequence *sequence,
                            ls_move_list *swap_ins) {
    if (!uses_prefix_tree(scheduler))
        return true;
    /* A token whose logits are needed must be computed: the last one, and any for prompt logprobs.
     */
    const ls_sequence_group *group = sequence->group;
    bool logprobs_pending = group->next_logprob_position < ls_last_prompt_position(group);
    int skippable_tokens =
        logprobs_pending ? group->next_logprob_position : sequence->token_count - 1;
    return ls_prefix_reuse(scheduler->pool, &sequence->pages, sequence->tokens, skippable_tokens,
                           swap_ins);
}

void ls_count_cached_tokens(ls_scheduler *scheduler, ls_sequence *sequence) {
    ls_sequence_group *group = sequence->group;
    int skipped = LS_MAX(sequence->pages.computed_tokens - group->peak_computed_tokens, 0);
    group->peak_computed_tokens += skipped;
    group->cached_tokens += skipped;
    scheduler->counters.cached_tokens += skipped;
}

/* Whether the sequence has computed the part of the prompt that its group's choices share. */
static bool has_reached_fork_point(const ls_sequence *sequence) {
    return sequence->pages.computed_tokens >= ls_last_prompt_position(sequence->group);
}

/* Finds the running sequence of the same group from which `child` can fork, now or once it has
 * prefilled the prompt. Of several it takes the one that is furthest along. NULL if there is none.
 */
static const ls_sequence *find_fork_parent(const ls_scheduler *self, const ls_sequence *child) {
    const ls_sequence_group *group = child->group;
    const ls_sequence *parent = NULL;
    for (int i = 0; i < group->sequence_count; i++) {
        const ls_sequence *other = &group->sequences[i];
        if (other->status != LS_SEQUENCE_RUNNING ||
            other->rope_frequency_set != ls_rope_frequency_set(self, child->token_count))
            continue;
        if (has_reached_fork_point(other) &&
            !ls_pages_can_fork(self->pool, &other->pages, ls_last_prompt_position(group)))
            continue; /* its sliding window or its state has moved past the prompt's end */
        if (!parent || other->pages.computed_tokens > parent->pages.computed_tokens)
            parent = other;
    }
    return parent;
}

static bool is_prefilling_prompt(const ls_sequence_group *group) {
    for (int i = 0; i < group->sequence_count; i++) {
        const ls_sequence *sequence = &group->sequences[i];
        if (sequence->status == LS_SEQUENCE_RUNNING && !has_reached_fork_point(sequence))
            return true;
    }
    return false;
}

/* Once a group's prompt is prefilled, its other choices go to the front of the waiting queue. */
static void queue_forks(ls_scheduler *self) {
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link) {
        ls_sequence_group *group = sequence->group;
        if (group->awaiting_fork_count == 0 || is_prefilling_prompt(group))
            continue;
        for (int i = group->sequence_count - 1; i >= 0; i--)
            if (group->sequences[i].status == LS_SEQUENCE_AWAITING_FORK)
                ls_set_status(self, &group->sequences[i], LS_SEQUENCE_WAITING);
    }
}

/* A sequence has `tables->count` page tables: `full_attention_tables` for the full-attention
 * layers, and the rest for the sliding-window layers. */
int64_t ls_beam_pages(const ls_step_limits *limits, int prompt_tokens, int max_tokens, int beams) {
    const ls_tables *tables = &limits->tables;
    int cp_size = limits->cp_size;
    int length = prompt_tokens + max_tokens - 1; /* the last token is sampled, but not cached */
    /* Past its threshold, LongRoPE changes frequencies. Each beam is then computed anew, and shares
     * nothing. */
    bool changes_rope =
        prompt_tokens <= limits->longrope_threshold && length > limits->longrope_threshold;
    int shared_pages = changes_rope ? 0 : prompt_tokens / LS_PAGE_TOKENS;
    int own_pages = ls_pages_for_tokens(length) - shared_pages;
    int64_t per_full_attention_table =
        LS_CEIL_DIV(shared_pages, cp_size) + (int64_t)beams * LS_CEIL_DIV(own_pages, cp_size);
    int64_t per_window_table =
        LS_MIN(per_full_attention_table,
               (int64_t)beams * LS_CEIL_DIV(ls_pages_per_window(tables), cp_size));
    /* During copy-on-write, every two beams may hold one more page: the one that they shared. */
    int copied_pages = tables->count * (beams / 2);
    return tables->full_attention_tables * per_full_attention_table +
           (tables->count - tables->full_attention_tables) * per_window_table + copied_pages +
           (int64_t)beams * tables->state_pages;
}

/* Returns the spare pages that must be left after a sequence's prompt is reserved. A beam search
 * loses all its work if preempted, so it starts only with room to finish. */
static int64_t admission_margin(const ls_scheduler *self, const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    if (!group->beam_search)
        return ls_snapshot_margin(self, sequence);
    const ls_step_limits *limits = &self->settings.limits;
    int prompt_tokens = group->prompt_length;
    return ls_beam_pages(limits, prompt_tokens, group->max_length - prompt_tokens,
                         group->sequence_count) -
           ls_sequence_pages(&limits->tables, limits->cp_size, prompt_tokens);
}

/* Starts a waiting sequence, or requeues it and returns false if its pages cannot be reserved. It
 * first forks from `parent`, unless that is NULL, and takes what it can from the prefix cache,
 * since pages that other sequences hold cost nothing. A sequence that would run alone is always
 * admitted. */
static bool try_to_admit(ls_scheduler *self, ls_sequence *sequence, const ls_sequence *parent) {
    ls_sequence_group *group = sequence->group;
    bool alone = TAILQ_EMPTY(&self->running);
    ls_set_status(self, sequence, LS_SEQUENCE_RUNNING);
    if (parent) {
        ls_pages_fork(self->pool, &sequence->pages, &parent->pages, ls_last_prompt_position(group));
        if (uses_prefix_tree(self))
            ls_add_to_prefix_cache(self, sequence);
    }
    ls_reuse_cached_prefix(self, sequence, /* swap_ins */ NULL);
    /* The other beams take their slots now, and are paused until the first has done the prompt. */
    for (int i = 1; group->beam_search && i < group->sequence_count; i++) {
        ls_set_status(self, &group->sequences[i], LS_SEQUENCE_RUNNING);
        group->sequences[i].beam_paused = true;
    }

    recount_spare_pages(self, group);
    if (alone || has_spare_pages(self, admission_margin(self, sequence)))
        return true;
    requeue(self, sequence);
    self->admission_blocked = true;
    return false;
}

/* Admits waiting sequences in order, up to the first that does not fit. */
static void admit_waiting(ls_scheduler *self) {
    while (!self->admission_blocked && !TAILQ_EMPTY(&self->waiting)) {
        ls_sequence *sequence = TAILQ_FIRST(&self->waiting);
        const ls_sequence_group *group = sequence->group;
        const ls_sequence *parent =
            group->sequence_count > 1 ? find_fork_parent(self, sequence) : NULL;
        if (parent && !has_reached_fork_point(parent)) {
            ls_set_status(self, sequence, LS_SEQUENCE_AWAITING_FORK);
            continue;
        }
        int slots_needed = group->beam_search ? group->sequence_count : 1;
        if (self->free_slot_count < slots_needed || !ls_penalty_state_fits(self, sequence) ||
            !try_to_admit(self, sequence, parent))
            return;
        if (group->admitted_s == 0)
            sequence->group->admitted_s = ls_seconds();
        ls_count_cached_tokens(self, sequence);
        ls_write_penalty_state(self, sequence);
    }
}

/* Releases the pages that sliding windows have left behind. A sequence that has outgrown LongRoPE's
 * short frequencies releases all its pages, since every key must be rotated anew. */
static void release_stale_pages(ls_scheduler *self) {
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link)
        if (ls_rope_frequency_set(self, sequence->token_count) != sequence->rope_frequency_set)
            ls_reset_pages(self, sequence);
        else
            ls_pages_slide_window(self->pool, &sequence->pages, sequence->pages.computed_tokens);
}

/* Returns whether anything is running besides the first sequence or beam search. That one is never
 * preempted: reservations err on the high side, and it is sure to fit when it runs alone. */
static bool can_preempt(const ls_scheduler *self) {
    const ls_sequence *first = TAILQ_FIRST(&self->running);
    const ls_sequence *last = TAILQ_LAST(&self->running, ls_sequence_queue);
    return first->group->beam_search ? last->group != first->group : last != first;
}

/* Returns whether preempting the last running sequence now would make its recurrent state useless.
 * Preemption drops a token in flight. Sampling that again means computing the token before it, but
 * the state is already past that one. */
static bool must_commit_before_preempting(const ls_scheduler *self) {
    const ls_sequence *last = TAILQ_LAST(&self->running, ls_sequence_queue);
    return last->pages.state.has_pages && last->in_flight_tokens > 0 && uses_prefix_tree(self);
}

bool ls_preempt_and_admit(ls_scheduler *scheduler) {
    release_stale_pages(scheduler);
    bool preempted = false;
    recount_spare_pages(scheduler, /* candidate */ NULL);
    /* A rank with fewer than 0 spare pages cannot honour its reservations. */
    while (!has_spare_pages(scheduler, 0) && can_preempt(scheduler)) {
        if (must_commit_before_preempting(scheduler))
            return false;
        preempt_last(scheduler);
        preempted = true;
        recount_spare_pages(scheduler, /* candidate */ NULL);
    }
    queue_forks(scheduler);
    if (!preempted)
        admit_waiting(scheduler);
    return true;
}
