/* Chooses where prefill chunks take snapshots of a recurrent state. A prefix cache hit must end at
 * a snapshot, and a state cannot be rolled back, so these are taken where later prompts are likely
 * to part from this one:
 *
 * - where this prompt has parted from an earlier one, such as at the end of a system prompt;
 * - shortly before the prompt's end, for a next turn in which the reply is written differently.
 *
 * Decoding takes none. A sequence that finishes or is preempted leaves its own state as a snapshot
 * (ls_prefix_keep_state). */
#include "engine/cache/prefix.h"
#include "engine/schedule/state.h"

enum {
    /* Chat templates may change this many of a prompt's last tokens in the next turn. */
    GENERATION_PROMPT_TOKENS = 8,
    /* It is cheaper to compute this many tokens again than to take a second snapshot. */
    SNAPSHOT_SPACING_TOKENS = 64,
};

/* Returns whether the step could allocate a chunk of `rows` tokens, a live state and a snapshot
 * without evicting pages that the next step would offload. */
static bool offload_keeps_up(const ls_scheduler *self, int rows) {
    const ls_step_limits *limits = &self->settings.limits;
    int most_pages =
        LS_CEIL_DIV(ls_pages_for_tokens(rows) + 1, limits->cp_size) * limits->tables.count +
        LS_STATE_TABLES * limits->tables.state_pages;
    for (int cp_rank = 0; cp_rank < limits->cp_size; cp_rank++)
        if (ls_pool_allocatable_this_step(self->pool, cp_rank) <
            LS_MIN(most_pages, ls_pool_available_pages(self->pool, cp_rank)))
            return false;
    return true;
}

/* Returns the last page boundary that the next turn of a chat is sure to share with the prompt. */
static int prompt_end_of(const ls_sequence *sequence) {
    int prompt_tokens = LS_MIN(sequence->group->prompt_length, ls_cacheable_tokens(sequence));
    return (prompt_tokens - GENERATION_PROMPT_TOKENS) / LS_PAGE_TOKENS * LS_PAGE_TOKENS;
}

/* Returns the position still ahead at which the prompt parts from a cached one, or 0. */
static int branch_point_of(const ls_scheduler *self, const ls_sequence *sequence) {
    return ls_prefix_branch_point(self->pool, &sequence->pages, sequence->tokens,
                                  prompt_end_of(sequence), SNAPSHOT_SPACING_TOKENS);
}

static bool takes_snapshots(const ls_scheduler *self) {
    return self->settings.limits.tables.state_pages > 0 && self->settings.prefix_caching;
}

int ls_snapshot_margin(const ls_scheduler *scheduler, const ls_sequence *sequence) {
    const ls_pages *pages = &sequence->pages;
    bool shares_prefix =
        takes_snapshots(scheduler) &&
        (ls_state_is_lasting_snapshot(scheduler->pool, &pages->state, pages->computed_tokens) ||
         branch_point_of(scheduler, sequence) > 0);
    return shares_prefix ? scheduler->settings.limits.tables.state_pages : 0;
}

int ls_plan_snapshot(const ls_scheduler *scheduler, ls_sequence *sequence, int rows) {
    sequence->snapshot_position = 0;
    if (!takes_snapshots(scheduler))
        return rows;
    int first_position = sequence->pages.computed_tokens, end_position = first_position + rows;
    int prompt_end = prompt_end_of(sequence);
    if (prompt_end <= first_position)
        return rows;
    int branch = branch_point_of(scheduler, sequence);
    int position = branch > first_position ? branch : prompt_end;
    if (position > end_position)
        return rows;
    if (!offload_keeps_up(scheduler, rows))
        return position - 1 - first_position;
    sequence->snapshot_position = position;
    sequence->snapshot_is_at_branch = position == branch;
    /* A chunk takes only one snapshot, so it ends at the first if the second is wanted too. */
    bool wants_second =
        prompt_end <= end_position && prompt_end - position >= SNAPSHOT_SPACING_TOKENS;
    return wants_second ? position - first_position : rows;
}

/* A snapshot at a prompt's end may never be used. So it leaves room for a second one, in case the
 * other running sequences need a snapshot of the prefix that they share. */
static bool has_room_for_snapshot(const ls_scheduler *self, const ls_sequence *sequence) {
    bool runs_alone = self->free_slot_count == self->settings.limits.slots - 1;
    int states = sequence->snapshot_is_at_branch || runs_alone ? 1 : 2;
    return ls_pool_fewest_available(self->pool) >=
           states * self->settings.limits.tables.state_pages;
}

void ls_schedule_snapshot(ls_scheduler *scheduler, ls_sequence *sequence) {
    if (sequence->snapshot_position == 0)
        return;
    if (sequence->snapshot_position <= sequence->pages.computed_tokens &&
        has_room_for_snapshot(scheduler, sequence) &&
        ls_prefix_add_snapshot(scheduler->pool, &sequence->pages, sequence->snapshot_position,
                               sequence->snapshot_is_at_branch, scheduler->snapshot_ids))
        ls_write_state_table(scheduler, LS_SNAPSHOT_TABLE, sequence->slot, scheduler->snapshot_ids);
    else
        sequence->snapshot_position = 0;
}
