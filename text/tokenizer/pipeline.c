#include "text/tokenizer/pipeline.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/marked.h"
#include "text/tokenizer/normal_form.h"
#include "text/tokenizer/tokens.h"
#include "text/unicode.h"

/* Steps that each lengthen the text could otherwise multiply it beyond any memory. */
enum { BASE_PIECE_BYTES = 4096, MAX_GROWTH = 16 };

typedef struct {
    const ls_pipeline *pipeline;
    ls_matcher *matcher;
    size_t max_piece_bytes;
    ls_marked rewritten[LS_MAX_STEPS]; /* each step's latest result */
    ls_buffer scratch;
    const bool *controls;
    int last_added; /* the step after which marks no longer matter */
    ls_tokens *tokens;
    ls_error *error;
} run;

typedef struct {
    ls_span span;
    bool at_start;     /* of the whole text */
    const char *marks; /* or NULL */
} piece;

static run begin_run(const ls_pipeline *pipeline, size_t text_bytes, ls_error *error) {
    return (run){.pipeline = pipeline,
                 .matcher = ls_matcher_create(text_bytes),
                 .max_piece_bytes = BASE_PIECE_BYTES + MAX_GROWTH * text_bytes,
                 .error = error};
}

static void end_run(run *r) {
    ls_matcher_destroy(r->matcher);
    for (int i = 0; i < r->pipeline->step_count; i++)
        ls_marked_free(&r->rewritten[i]);
    free(r->scratch.text);
}

static piece part_of(piece whole, size_t begin, size_t end) {
    return (piece){ls_slice(whole.span, begin, end), whole.at_start && begin == 0,
                   whole.marks ? whole.marks + begin : NULL};
}

static void append_piece(ls_marked *result, piece p) {
    ls_append(&result->text, p.span);
    if (p.marks)
        ls_append(&result->marks, (ls_span){p.marks, p.span.bytes});
}

/* What a step puts in is not typed: a message may end in the space of a normalised "▁</s>". */
static void append_own(ls_marked *result, const ls_pipeline_step *step, piece p) {
    ls_append(&result->text, ls_contents(&step->text));
    if (p.marks)
        ls_append_marks(&result->marks, false, step->text.bytes);
}

static bool replace(run *r, const ls_pipeline_step *step, piece p, ls_marked *result) {
    for (ls_match match = {0};
         match.end < p.span.bytes && result->text.bytes <= r->max_piece_bytes;) {
        size_t from = match.end;
        if (!ls_pattern_find(step->pattern, r->matcher, p.span, from, &match, r->error))
            return false;
        append_piece(result, part_of(p, from, match.begin));
        if (match.begin < match.end)
            append_own(result, step, p);
    }
    return true;
}

/* What stays the same at either end keeps its marks. The rest is typed if any of it was. */
static void compose_stretch(piece p, ls_marked *result) {
    size_t start = result->text.bytes, head = 0, tail = 0;
    ls_compose(p.span, &result->text);
    ls_span old = p.span, new = ls_slice(ls_contents(&result->text), start, result->text.bytes);
    size_t shorter = LS_MIN(old.bytes, new.bytes);
    while (head < shorter && old.text[head] == new.text[head])
        head++;
    while (head + tail < shorter &&
           old.text[old.bytes - 1 - tail] == new.text[new.bytes - 1 - tail])
        tail++;
    ls_append(&result->marks, (ls_span){p.marks, head});
    ls_append_marks(&result->marks, ls_any_typed(p.marks + head, old.bytes - head - tail),
                    new.bytes - head - tail);
    ls_append(&result->marks, (ls_span){p.marks + old.bytes - tail, tail});
}

/* An ASCII character never joins what is before it, so the text may be cut there. */
static void compose_marked(piece p, ls_marked *result) {
    for (size_t begin = 0, end = 0; begin < p.span.bytes; begin = end) {
        while (end < p.span.bytes && !(p.span.text[end] & 0x80))
            end++;
        while (end < p.span.bytes && p.span.text[end] & 0x80)
            end++;
        compose_stretch(part_of(p, begin, end), result);
    }
}

static bool wants_prefix(const ls_pipeline_step *step, piece p) {
    return step->prefix == LS_PREFIX_ALWAYS ||
           (!ls_begins_with(p.span, ls_contents(&step->text)) &&
            (step->prefix == LS_PREFIX_IF_MISSING || p.at_start));
}

static bool rewrite(run *r, int index, piece *p) {
    const ls_pipeline_step *step = &r->pipeline->steps[index];
    ls_marked *result = &r->rewritten[index];
    result->text.bytes = result->marks.bytes = 0;
    if (index > r->last_added)
        p->marks = NULL;
    switch (step->kind) {
    case LS_STEP_COMPOSE:
        if (p->marks)
            compose_marked(*p, result);
        else
            ls_compose(p->span, &result->text);
        break;
    case LS_STEP_REPLACE:
        if (!replace(r, step, *p, result))
            return false;
        break;
    case LS_STEP_PREFIX:
        if (!wants_prefix(step, *p))
            return true;
        append_own(result, step, *p);
        append_piece(result, *p);
        break;
    default:
        ls_spell_bytes(p->span, &result->text);
    }
    p->span = ls_contents(&result->text);
    p->marks = p->marks ? result->marks.text : NULL;
    return result->text.bytes <= r->max_piece_bytes ||
           ls_fail(r->error, "the tokenizer makes the text over %d times as long", MAX_GROWTH);
}

static bool feed(run *r, int index, piece p);

static bool feed_part(run *r, int index, piece whole, size_t begin, size_t end) {
    return begin == end || feed(r, index, part_of(whole, begin, end));
}

static bool pick_added(run *r, int index, piece p) {
    ls_added_search search = {.text = p.span, .marks = p.marks, .controls = r->controls};
    for (;;) {
        ls_match plain;
        const ls_added_token *token =
            ls_added_next(r->pipeline->steps[index].added, &search, &plain);
        if (!feed_part(r, index + 1, p, plain.begin, plain.end))
            return false;
        if (!token)
            return true;
        ls_tokens_push(r->tokens, token->id);
    }
}

/* Whether two stretches that follow each other, each a delimiter or not, stay in one piece. */
static bool stay_together(ls_delimiter delimiter, bool left_delimits, bool right_delimits) {
    switch (delimiter) {
    case LS_DELIMITER_WITH_PREVIOUS:
        return !left_delimits && right_delimits;
    case LS_DELIMITER_WITH_NEXT:
        return left_delimits && !right_delimits;
    case LS_DELIMITER_CONTIGUOUS:
        return left_delimits == right_delimits;
    default:
        return false;
    }
}

static bool split(run *r, int index, piece p) {
    const ls_pipeline_step *step = &r->pipeline->steps[index];
    size_t held = 0; /* where the piece that may still grow begins */
    bool last_delimits = false;
    ls_match match = {0};
    for (size_t begin = 0, end; begin < p.span.bytes; begin = end) {
        if (match.end == begin &&
            !ls_pattern_find(step->pattern, r->matcher, p.span, begin, &match, r->error))
            return false;
        bool matched = begin == match.begin, delimits = matched != step->inverted;
        end = matched ? match.end : match.begin;
        if (!stay_together(step->delimiter, last_delimits, delimits)) {
            if (!feed_part(r, index + 1, p, held, begin))
                return false;
            held = delimits && step->delimiter == LS_DELIMITER_REMOVED ? end : begin;
        }
        last_delimits = delimits;
    }
    return feed_part(r, index + 1, p, held, p.span.bytes);
}

/* Takes a piece that is not empty through the steps from `index` on. */
static bool feed(run *r, int index, piece p) {
    for (; index < r->pipeline->step_count; index++) {
        ls_step_kind kind = r->pipeline->steps[index].kind;
        if (kind == LS_STEP_ADDED)
            return pick_added(r, index, p);
        if (kind == LS_STEP_SPLIT)
            return split(r, index, p);
        if (!rewrite(r, index, &p))
            return false;
    }
    size_t first = r->tokens->count;
    ls_bpe_encode(r->pipeline->bpe, p.span, &r->scratch, r->tokens);
    if (r->controls)
        ls_bpe_undo_controls(r->pipeline->bpe, r->controls, first, &r->scratch, r->tokens);
    return true;
}

bool ls_pipeline_encode(const ls_pipeline *pipeline, ls_span text, const char *marks,
                        const bool *controls, ls_tokens *tokens, ls_error *error) {
    run r = begin_run(pipeline, text.bytes, error);
    r.tokens = tokens;
    r.controls = controls;
    for (int i = 0; i < pipeline->step_count; i++)
        if (pipeline->steps[i].kind == LS_STEP_ADDED && pipeline->steps[i].added->count)
            r.last_added = i;
    bool ok = feed_part(&r, 0, (piece){text, true, marks}, 0, text.bytes);
    end_run(&r);
    return ok;
}

bool ls_pipeline_rewrite(const ls_pipeline *pipeline, int first, int end, ls_buffer *text,
                         ls_error *error) {
    run r = begin_run(pipeline, text->bytes, error);
    bool ok = true;
    for (int index = first; ok && index < end; index++) {
        piece p = {ls_contents(text), true, NULL};
        ok = rewrite(&r, index, &p);
        if (ok && p.span.text != text->text) {
            text->bytes = 0;
            ls_append(text, p.span);
        }
    }
    end_run(&r);
    return ok;
}

void ls_pipeline_free(ls_pipeline *pipeline) {
    for (ls_pipeline_step *step = pipeline->steps; step < pipeline->steps + pipeline->step_count;
         step++) {
        if (step->added)
            ls_added_free(step->added);
        free(step->added);
        ls_pattern_destroy(step->pattern);
        free(step->text.text);
    }
    ls_bpe_destroy(pipeline->bpe);
    free(pipeline->before.ids);
    free(pipeline->after.ids);
}
