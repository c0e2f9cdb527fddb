/* Forms a step's batch: shares the token budget among the running sequences, decodes first and then
 * chunked prefills.
 *
 * A row is one token to compute, and a span is one sequence's rows. A sample is one result taken
 * from a row's logits: a new token or a prompt logprob. A group is one request's sequences. Besides
 * tokens, a step has budgets for prompt logprobs and for page table updates. The step's `shape`
 * counts what has been scheduled so far. */
#include "engine/schedule/state.h"

/* Returns the tokens that the sequence could compute now if the budget allowed: 1 when it is
 * decoding, and more in a prefill. Returns 0 for a paused sequence or beam, a sequence at
 * its maximum length, and one that is about to be recomputed with LongRoPE's long frequencies. */
static int pending_tokens(const ls_scheduler *self, const ls_sequence *sequence) {
    const ls_sequence_group *group = sequence->group;
    int end_position = ls_length_with_in_flight(sequence);
    bool needs_other_rope =
        ls_rope_frequency_set(self, end_position) != sequence->rope_frequency_set;
    if (sequence->paused || sequence->beam_paused || end_position == group->max_length ||
        needs_other_rope)
        return 0;
    /* It stops at the point from which the group's other choices are still to fork. */
    if (group->awaiting_fork_count > 0 && !group->beam_search)
        end_position = ls_last_prompt_position(group);
    end_position = LS_MIN(end_position, sequence->step_token_limit); /* for benchmarks */
    return LS_MAX(end_position - sequence->pages.computed_tokens, 0);
}

/* Counts one new token in the step's shape, and notes which optional sampling kernels its request
 * needs: top logits, and the histogram passes that find the top-k and top-p thresholds. */
static void count_sample(ls_step_shape *shape, const ls_sequence_group *group) {
    shape->samples++;
    if (group->sampling.wants_top_logits)
        shape->top_count = LS_MAX(shape->top_count, group->top_logit_count);
    if (!ls_has_filter(&group->sampling))
        return;
    shape->filters = true; /* top-k, top-p or min-p */
    for (int pass = 0; pass < LS_PASSES; pass++)
        shape->passes |= (unsigned)ls_takes_pass(&group->sampling, pass) << pass;
}

/* Returns how many of the request's prompt logprobs are still to be scheduled. */
static int pending_prompt_logprobs(const ls_sequence_group *group) {
    return ls_last_prompt_position(group) - group->next_logprob_position;
}

/* Clamps a prefill chunk of `rows` tokens from `first_position` to this step's budget of prompt
 * logprobs, and schedules the logprobs that fall into it. Returns the chunk's new length. */
static int schedule_prompt_logprobs(ls_scheduler *self, ls_sequence *sequence, int first_position,
                                    int rows) {
    ls_sequence_group *group = sequence->group;
    int pending_logprobs = pending_prompt_logprobs(group);
    if (pending_logprobs > self->logprob_budget)
        rows = LS_MIN(rows, group->next_logprob_position + self->logprob_budget - first_position);
    int logprob_rows =
        LS_MAX(LS_MIN(first_position + rows - group->next_logprob_position, pending_logprobs), 0);
    sequence->first_logprob_position = group->next_logprob_position;
    sequence->logprob_rows = logprob_rows;
    group->next_logprob_position += logprob_rows;
    self->logprob_budget -= logprob_rows;
    self->shape.samples += logprob_rows;
    /* A beam search's top logits are for choosing its beams, and not wanted for the prompt. */
    if (logprob_rows > 0 && !group->beam_search)
        self->shape.top_count = LS_MAX(self->shape.top_count, group->top_logit_count);
    return rows;
}

/* Adds the sequence's next `rows` tokens to the step, and allocates their pages. */
static void add_span(ls_scheduler *self, ls_sequence *sequence, int rows) {
    ls_sequence_group *group = sequence->group;
    int end_position = sequence->pages.computed_tokens + rows;
    self->token_budget -= rows;
    sequence->scheduled_rows = rows;
    sequence->samples_token = end_position == ls_length_with_in_flight(sequence);
    ls_pages_extend(self->pool, &sequence->pages, end_position, &self->copies);
    ls_write_page_tables(self, sequence);
    group->peak_computed_tokens = LS_MAX(group->peak_computed_tokens, end_position);
    if (self->settings.prefix_caching) {
        /* The pages enter the prefix cache before they are computed, so that the next prompt can
         * share them within this step. A layer stores all rows' keys before it attends to any. */
        ls_add_to_prefix_cache(self, sequence);
        ls_schedule_snapshot(self, sequence);
        if (rows > 1)
            self->admission_blocked = false; /* the first waiting prompt may now hit the cache */
    }

    self->shape.rows += rows;
    self->shape.spans++;
    if (ls_is_decoding(sequence))
        self->shape.decode_spans++;
    if (sequence->samples_token)
        count_sample(&self->shape, group);
}

/* Schedules up to `max_rows` of the sequence's pending tokens, after skipping those that the prefix
 * cache has. The sequence sits the step out if it waits for pages or a budget is used up. */
static void schedule_sequence(ls_scheduler *self, ls_sequence *sequence, int max_rows) {
    const ls_pages *pages = &sequence->pages;
    sequence->had_turn = true;
    if (pending_tokens(self, sequence) > 1) {
        bool prefix_on_device = ls_reuse_cached_prefix(self, sequence, &self->swap_ins);
        ls_count_cached_tokens(self, sequence);
        if (!prefix_on_device)
            return;
    }
    /* Pages from the prefix cache or a fork are not in the devices' page tables yet. */
    int pages_to_upload = pages->count - pages->uploaded_pages;
    if (pages_to_upload > self->page_table_write_budget)
        return;
    int first_position = pages->computed_tokens;
    int rows = LS_MIN(pending_tokens(self, sequence), max_rows);
    rows = ls_pages_reachable_length(self->pool, pages, first_position + rows) - first_position;
    rows = ls_plan_snapshot(self, sequence, rows);
    rows = schedule_prompt_logprobs(self, sequence, first_position, rows);
    if (rows <= 0)
        return;
    self->page_table_write_budget -= pages_to_upload;
    add_span(self, sequence, rows);
}

/* Schedules every sequence that has one pending token. Returns the oldest one with more, or NULL.
 */
static ls_sequence *schedule_decodes(ls_scheduler *self) {
    ls_sequence *oldest_prefill = NULL, *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link) {
        int pending = pending_tokens(self, sequence);
        sequence->had_turn = pending == 0;
        if (pending == 1)
            schedule_sequence(self, sequence, /* max_rows */ 1);
        else if (pending > 1 && !oldest_prefill)
            oldest_prefill = sequence;
    }
    return oldest_prefill;
}

/* Of the sequences that have not had their turn in this step, takes those of the best priority, and
 * returns the one with the fewest pending tokens. Returns NULL if there is none. */
static ls_sequence *shortest_prefill(ls_scheduler *self) {
    ls_sequence *shortest = NULL, *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link)
        if (!sequence->had_turn &&
            (!shortest || (sequence->group->priority == shortest->group->priority &&
                           pending_tokens(self, sequence) < pending_tokens(self, shortest))))
            shortest = sequence;
    return shortest;
}

/* Shares what the decodes have left of the budgets. The shortest prefills go first, which keeps
 * their TTFT low, but up to half of each budget is reserved for the oldest, so that it cannot
 * starve. */
static void schedule_prefills(ls_scheduler *self, ls_sequence *oldest) {
    int reserved_tokens = LS_MIN(pending_tokens(self, oldest), LS_CEIL_DIV(self->token_budget, 2));
    int reserved_logprobs =
        LS_MIN(pending_prompt_logprobs(oldest->group), LS_CEIL_DIV(self->logprob_budget, 2));
    self->logprob_budget -= reserved_logprobs;
    while (self->token_budget > 0) {
        ls_sequence *next = shortest_prefill(self);
        if (!next)
            break;
        if (self->token_budget <= reserved_tokens)
            next = oldest;
        if (next == oldest) {
            self->logprob_budget += reserved_logprobs;
            reserved_tokens = 0;
        }
        schedule_sequence(self, next, self->token_budget - reserved_tokens);
    }
}

/* Lists the decoding sequences in `decode_rows`, with those that share a prefix next to each other.
 */
static void order_decodes(ls_scheduler *self) {
    int count = 0;
    ls_sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &self->running, link)
        if (ls_is_decoding(sequence))
            self->decode_rows[count++] = (ls_decode_row){.sequence = sequence};
    ls_find_prefix_groups(self->decode_rows, count, &self->settings.limits.tables);
}

/* Empties the step, and refills its budgets. Of a step's samples, one for each slot (a place in the
 * batch) is kept for a new token, and the rest are for prompt logprobs. */
static void begin_step(ls_scheduler *self) {
    const ls_step_limits *limits = &self->settings.limits;
    self->shape = (ls_step_shape){0};
    self->copies.count = self->swap_ins.count = self->swap_outs.count = 0;
    self->token_budget = limits->rows;
    self->logprob_budget = limits->samples - limits->slots;
    self->page_table_write_budget = ls_bulk_page_write_budget(limits);
}

bool ls_schedule(ls_scheduler *scheduler, int step_index, void *step_buffer, ls_step_shape *shape) {
    begin_step(scheduler);
    if (!ls_preempt_and_admit(scheduler))
        return false;
    ls_apply_trial(scheduler);
    ls_sequence *oldest_prefill = schedule_decodes(scheduler);
    if (oldest_prefill)
        schedule_prefills(scheduler, oldest_prefill);
    order_decodes(scheduler);
    if (!oldest_prefill)
        ls_schedule_drafts(scheduler);
    ls_pool_end_step(scheduler->pool, &scheduler->swap_outs);

    *shape = scheduler->shape;
    shape->copies = scheduler->copies.count;
    shape->swap_ins = scheduler->swap_ins.count;
    shape->swap_outs = scheduler->swap_outs.count;
    scheduler->counters.restored_tokens += shape->swap_ins * LS_PAGE_TOKENS;
    /* Even without rows, a step runs if it has penalty state to reset or pages to swap. */
    if (shape->rows + shape->cleared_slots + shape->swap_ins + shape->swap_outs == 0)
        return false;
    /* A decode-only step is padded to a batch size that has a CUDA graph. */
    if (scheduler->settings.pad_batches && shape->decode_spans == shape->spans)
        ls_pad_shape(&scheduler->settings.limits, shape);
    ls_write_step(scheduler, step_index, step_buffer, shape);
    return true;
}
