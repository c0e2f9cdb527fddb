/* A draft token yields a token with the chance that it and all drafts before it are accepted. The
 * policy ranks the drafts of all spans by that chance, and keeps as many from the top as give the
 * most tokens for the step's time. So a small batch verifies even doubtful drafts, and a
 * compute-bound one hardly any. */
#include "engine/schedule/draft_policy.h"

enum { INITIAL_WEIGHT = 8, MAX_WEIGHT = 48 };

/* The costs are estimates, so drafts must promise at least this much more speed. */
static const double least_speedup = 1.03;

ls_acceptance ls_assume_acceptance(float rate) {
    return (ls_acceptance){.rate = rate, .weight = INITIAL_WEIGHT};
}

/* This is a mean at first, and a moving average once the weight has stopped growing. */
void ls_update_acceptance(ls_acceptance *acceptance, bool accepted) {
    acceptance->weight = LS_MIN(acceptance->weight + 1, MAX_WEIGHT);
    acceptance->rate += ((float)accepted - acceptance->rate) / (float)acceptance->weight;
}

/* One span's next draft token. */
typedef struct {
    int span, draft_index; /* the latter counts from 1 */
    float chance;          /* that it is accepted, and all before it */
} ranked_draft;

/* Lists up to `most` draft tokens, the likeliest first, and returns how many there are. */
static int rank_drafts(const ls_draft_span *spans, int span_count, int most, ranked_draft *ranked) {
    ranked_draft next[LS_MAX_SPECULATIVE_ROWS]; /* of the spans that have more drafts */
    int open_spans = 0, count = 0;
    for (int span = 0; span < span_count; span++)
        if (spans[span].drafts.count > 0)
            next[open_spans++] = (ranked_draft){span, 1, spans[span].drafts.chances[0]};
    while (count < most && open_spans > 0) {
        ranked_draft *best = &next[0];
        for (ranked_draft *other = next + 1; other < next + open_spans; other++)
            if (other->chance > best->chance ||
                (other->chance == best->chance && other->draft_index < best->draft_index))
                best = other;
        ranked[count++] = *best;
        const ls_proposal *drafts = &spans[best->span].drafts;
        if (best->draft_index < drafts->count)
            best->chance *= drafts->chances[best->draft_index++];
        else
            *best = next[--open_spans];
    }
    return count;
}

/* Returns the sum of `token_costs` over a context, leaving out what sliding windows do not see, and
 * the first `skipped_tokens` in the full-attention layers. */
static double context_cost(const double token_costs[LS_ATTENTION_KINDS], const ls_tables *tables,
                           int context_tokens, int skipped_tokens) {
    return token_costs[LS_FULL_ATTENTION] * (context_tokens - skipped_tokens) +
           token_costs[LS_SLIDING_WINDOW] * LS_MIN(context_tokens, tables->window_tokens);
}

static int rows_of_step(const ls_step_limits *limits, bool is_padded, int spans, int draft_rows) {
    ls_step_shape shape = {.rows = spans + draft_rows, .spans = spans, .draft_rows = draft_rows};
    if (is_padded)
        ls_pad_shape(limits, &shape);
    return shape.rows;
}

/* Returns how many of the ranked drafts give the most tokens for the step's time. */
static int count_worthwhile(const ls_step_costs *costs, const ls_step_limits *limits,
                            bool is_padded, const ls_draft_span *spans, int span_count,
                            const ranked_draft *ranked, int ranked_count) {
    const ls_tables *tables = &limits->tables;
    double attention = 0;
    for (const ls_draft_span *span = spans; span < spans + span_count; span++)
        attention +=
            context_cost(costs->reading, tables, span->context_tokens, span->shared_tokens) +
            context_cost(costs->attending, tables, span->context_tokens, 0);
    double states = span_count * costs->state; /* drafts add nothing to this */
    double plain_step =
        costs->rows[rows_of_step(limits, is_padded, span_count, 0)] + attention + states;
    double drafter_step = costs->drafter_rows[span_count] + costs->drafter_attention * attention;

    double tokens = span_count, best_speed = least_speedup * tokens / plain_step;
    int best_count = 0, drafter_steps = 0;
    for (int count = 1; count <= ranked_count; count++) {
        ranked_draft draft = ranked[count - 1];
        const ls_draft_span *span = &spans[draft.span];
        tokens += draft.chance;
        attention += context_cost(costs->attending, tables, span->context_tokens, 0);
        if (span->drafts.from_model)
            drafter_steps = LS_MAX(drafter_steps, draft.draft_index);
        double step = costs->rows[rows_of_step(limits, is_padded, span_count, count)] + attention +
                      states + costs->drafting + drafter_steps * drafter_step;
        if (tokens / step > best_speed) {
            best_speed = tokens / step;
            best_count = count;
        }
    }
    return best_count;
}

void ls_choose_draft_lengths(const ls_draft_settings *settings, const ls_step_limits *limits,
                             bool is_padded, ls_draft_span *spans, int span_count) {
    ranked_draft ranked[LS_MAX_SPECULATIVE_ROWS];
    int spare_rows = ls_speculative_row_limit(limits) - span_count;
    int count = rank_drafts(spans, span_count, spare_rows, ranked);
    if (!settings->fixed_length)
        count =
            count_worthwhile(&settings->costs, limits, is_padded, spans, span_count, ranked, count);
    for (int span = 0; span < span_count; span++)
        spans[span].drafts.count = 0;
    for (int i = 0; i < count; i++)
        spans[ranked[i].span].drafts.count++;
}
