/* Runs text through the tokenizer's steps, depth first. A "piece" is a part of the text on its way
 * through them: a step rewrites it or splits it, and each piece that leaves the last step is one
 * word for BPE.
 *
 * A byte is "tainted" if it came from a request and not from the chat template, and tainted bytes
 * must never become a control token such as <|im_end|>. A piece's `taint` has that flag for each
 * byte, or is NULL if taint is not tracked. */
#include "text/tokenizer/pipeline.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/taint.h"
#include "text/tokenizer/normal_form.h"
#include "text/tokenizer/tokens.h"
#include "text/unicode.h"

/* These limit a piece's length, which a chain of lengthening steps could otherwise grow
 * exponentially. */
enum { BASE_PIECE_BYTES = 4096, MAX_GROWTH = 16 };

/* The state of one call that encodes a text. */
typedef struct {
    const ls_pipeline *pipeline;
    ls_matcher *matcher;
    size_t max_piece_bytes;
    ls_tainted_text rewritten[LS_MAX_STEPS]; /* each step's latest result */
    ls_buffer scratch;                       /* for BPE */
    const bool *is_control;    /* by token id, or NULL if control tokens are not guarded */
    int last_added_token_step; /* the steps after this one ignore taint */
    bool continues_text;       /* so no step adds its prefix */
    ls_tokens *tokens;
    ls_error *error;
} encoder_state;

/* A part of the text on its way through the steps. */
typedef struct {
    ls_span span;
    bool at_start;     /* the piece starts the whole text */
    const char *taint; /* a flag for each byte, or NULL */
} piece;

static encoder_state begin_encoding(const ls_pipeline *pipeline, size_t text_bytes,
                                    ls_error *error) {
    return (encoder_state){.pipeline = pipeline,
                           .matcher = ls_matcher_create(text_bytes),
                           .max_piece_bytes = BASE_PIECE_BYTES + MAX_GROWTH * text_bytes,
                           .error = error};
}

static void end_encoding(encoder_state *encoder) {
    ls_matcher_destroy(encoder->matcher);
    for (int i = 0; i < encoder->pipeline->step_count; i++)
        ls_tainted_text_free(&encoder->rewritten[i]);
    free(encoder->scratch.text);
}

static piece slice_piece(piece whole, size_t begin, size_t end) {
    return (piece){.span = ls_slice(whole.span, begin, end),
                   .at_start = whole.at_start && begin == 0,
                   .taint = whole.taint ? whole.taint + begin : NULL};
}

static void append_piece(ls_tainted_text *result, piece input) {
    ls_append(&result->text, input.span);
    if (input.taint)
        ls_append(&result->taint, (ls_span){input.taint, input.span.bytes});
}

/* Appends the step's own text (a replacement or a prefix) to the rewritten form of `input`. That
 * text is untainted: the normalized form of a control token can be "▁</s>", and it must still match
 * when its "▁" replaces a message's trailing space. */
static void append_step_text(ls_tainted_text *result, const ls_pipeline_step *step, piece input) {
    ls_append(&result->text, ls_contents(&step->text));
    if (input.taint)
        ls_append_taint(&result->taint, false, step->text.bytes);
}

/* Appends the piece to `result`, with each match of the step's pattern replaced by the step's text.
 * It stops early once the result is too long, which the caller reports. */
static bool replace_matches(encoder_state *encoder, const ls_pipeline_step *step, piece input,
                            ls_tainted_text *result) {
    for (ls_match match = {0};
         match.end < input.span.bytes && result->text.bytes <= encoder->max_piece_bytes;) {
        size_t from = match.end;
        if (!ls_pattern_find(step->pattern, encoder->matcher, input.span, from, &match,
                             encoder->error))
            return false;
        append_piece(result, slice_piece(input, from, match.begin));
        if (match.begin < match.end)
            append_step_text(result, step, input);
    }
    return true;
}

/* Appends the NFC form of `old`, with its taint. The `head` and `tail` bytes that are unchanged
 * at either end keep their flags. The changed middle is tainted if any of its source bytes was. */
static void normalize_segment(ls_span old, const char *taint, ls_tainted_text *result) {
    size_t start = result->text.bytes, head = 0, tail = 0;
    ls_append_nfc(old, &result->text);
    ls_span new = ls_slice(ls_contents(&result->text), start, result->text.bytes);
    size_t shorter = LS_MIN(old.bytes, new.bytes);
    while (head < shorter && old.text[head] == new.text[head])
        head++;
    while (head + tail < shorter &&
           old.text[old.bytes - 1 - tail] == new.text[new.bytes - 1 - tail])
        tail++;
    ls_append(&result->taint, (ls_span){taint, head});
    ls_append_taint(&result->taint, ls_any_tainted(taint + head, old.bytes - head - tail),
                    new.bytes - head - tail);
    ls_append(&result->taint, (ls_span){taint + old.bytes - tail, tail});
}

/* Appends the NFC form of the piece in short segments, so that taint spreads as little as possible.
 * Each segment is a run of ASCII and then a run of other bytes. Cutting before an ASCII character
 * is safe, because it never combines with what precedes it. */
static void normalize_with_taint(piece input, ls_tainted_text *result) {
    for (size_t begin = 0, end = 0; begin < input.span.bytes; begin = end) {
        while (end < input.span.bytes && !(input.span.text[end] & 0x80))
            end++;
        while (end < input.span.bytes && input.span.text[end] & 0x80)
            end++;
        normalize_segment(ls_slice(input.span, begin, end), input.taint + begin, result);
    }
}

static bool wants_prefix(const ls_pipeline_step *step, piece input) {
    if (step->prefix == LS_PREFIX_ALWAYS)
        return true;
    if (ls_begins_with(input.span, ls_contents(&step->text)))
        return false;
    return step->prefix == LS_PREFIX_IF_MISSING || input.at_start;
}

/* Applies step `step_index`, which must not be one that splits, and points *input at the result. */
static bool apply_rewrite_step(encoder_state *encoder, int step_index, piece *input) {
    const ls_pipeline_step *step = &encoder->pipeline->steps[step_index];
    ls_tainted_text *result = &encoder->rewritten[step_index];
    result->text.bytes = result->taint.bytes = 0;
    /* Only the matching of added tokens needs taint. */
    if (step_index > encoder->last_added_token_step)
        input->taint = NULL;
    switch (step->kind) {
    case LS_STEP_NFC:
        if (input->taint)
            normalize_with_taint(*input, result);
        else
            ls_append_nfc(input->span, &result->text);
        break;
    case LS_STEP_REPLACE:
        if (!replace_matches(encoder, step, *input, result))
            return false;
        break;
    case LS_STEP_PREFIX:
        if (encoder->continues_text || !wants_prefix(step, *input))
            return true;
        append_step_text(result, step, *input);
        append_piece(result, *input);
        break;
    default: /* LS_STEP_BYTE_LEVEL */
        ls_byte_level_encode(input->span, &result->text);
    }
    input->span = ls_contents(&result->text);
    input->taint = input->taint ? result->taint.text : NULL;
    return result->text.bytes <= encoder->max_piece_bytes ||
           ls_fail(encoder->error,
                   "the tokenizer's rewriting steps make the text over %d times as long",
                   MAX_GROWTH);
}

static bool encode_piece(encoder_state *encoder, int step_index, piece input);

/* Runs bytes [begin, end) of `whole`, if there are any, through the steps from `step_index` on. */
static bool encode_slice(encoder_state *encoder, int step_index, piece whole, size_t begin,
                         size_t end) {
    return begin == end || encode_piece(encoder, step_index, slice_piece(whole, begin, end));
}

/* Emits the ids of the added tokens in the piece, and passes the text between them to the next
 * step. */
static bool extract_added_tokens(encoder_state *encoder, int step_index, piece input) {
    ls_added_search search = {
        .text = input.span, .taint = input.taint, .is_control = encoder->is_control};
    for (;;) {
        ls_match plain;
        const ls_added_token *token =
            ls_added_next(encoder->pipeline->steps[step_index].added, &search, &plain);
        if (!encode_slice(encoder, step_index + 1, input, plain.begin, plain.end))
            return false;
        if (!token)
            return true;
        ls_tokens_push(encoder->tokens, token->id);
    }
}

/* Returns whether two adjacent segments, each a delimiter or not, belong to the same piece. */
static bool stay_together(ls_delimiter delimiter, bool left_is_delimiter, bool right_is_delimiter) {
    switch (delimiter) {
    case LS_DELIMITER_WITH_PREVIOUS:
        return !left_is_delimiter && right_is_delimiter;
    case LS_DELIMITER_WITH_NEXT:
        return left_is_delimiter && !right_is_delimiter;
    case LS_DELIMITER_CONTIGUOUS:
        return left_is_delimiter == right_is_delimiter;
    default:
        return false;
    }
}

/* Applies the split step `step_index`, and passes each resulting piece to the next step. The loop
 * visits segments that are either one match or the text between two matches. */
static bool apply_split_step(encoder_state *encoder, int step_index, piece input) {
    const ls_pipeline_step *step = &encoder->pipeline->steps[step_index];
    size_t piece_start = 0;
    bool last_is_delimiter = false;
    ls_match match = {0};
    for (size_t begin = 0, end; begin < input.span.bytes; begin = end) {
        if (match.end == begin && !ls_pattern_find(step->pattern, encoder->matcher, input.span,
                                                   begin, &match, encoder->error))
            return false;
        bool matched = begin == match.begin;
        bool is_delimiter = matched != step->inverted;
        end = matched ? match.end : match.begin;
        if (!stay_together(step->delimiter, last_is_delimiter, is_delimiter)) {
            if (!encode_slice(encoder, step_index + 1, input, piece_start, begin))
                return false;
            piece_start = is_delimiter && step->delimiter == LS_DELIMITER_REMOVED ? end : begin;
        }
        last_is_delimiter = is_delimiter;
    }
    return encode_slice(encoder, step_index + 1, input, piece_start, input.span.bytes);
}

/* Runs a non-empty piece through the steps from `step_index` on and then BPE, appending its ids. */
static bool encode_piece(encoder_state *encoder, int step_index, piece input) {
    for (; step_index < encoder->pipeline->step_count; step_index++) {
        ls_step_kind kind = encoder->pipeline->steps[step_index].kind;
        if (kind == LS_STEP_ADDED)
            return extract_added_tokens(encoder, step_index, input);
        if (kind == LS_STEP_SPLIT)
            return apply_split_step(encoder, step_index, input);
        if (!apply_rewrite_step(encoder, step_index, &input))
            return false;
    }
    size_t first = encoder->tokens->count;
    ls_bpe_encode(encoder->pipeline->bpe, input.span, &encoder->scratch, encoder->tokens);
    if (encoder->is_control)
        ls_bpe_split_control_tokens(encoder->pipeline->bpe, encoder->is_control, first,
                                    &encoder->scratch, encoder->tokens);
    return true;
}

bool ls_pipeline_encode(const ls_pipeline *pipeline, ls_span text, const char *taint,
                        const bool *is_control, ls_tokens *tokens, ls_error *error) {
    encoder_state encoder = begin_encoding(pipeline, text.bytes, error);
    encoder.tokens = tokens;
    encoder.is_control = is_control;
    for (int i = 0; i < pipeline->step_count; i++)
        if (pipeline->steps[i].kind == LS_STEP_ADDED && pipeline->steps[i].added->count)
            encoder.last_added_token_step = i;
    bool ok = encode_slice(&encoder, 0, (piece){.span = text, .at_start = true, .taint = taint}, 0,
                           text.bytes);
    end_encoding(&encoder);
    return ok;
}

bool ls_pipeline_encode_continuation(const ls_pipeline *pipeline, ls_span text, ls_tokens *tokens,
                                     ls_error *error) {
    encoder_state encoder = begin_encoding(pipeline, text.bytes, error);
    encoder.tokens = tokens;
    encoder.continues_text = true;
    bool ok = encode_slice(&encoder, 0, (piece){.span = text}, 0, text.bytes);
    end_encoding(&encoder);
    return ok;
}

bool ls_pipeline_rewrite(const ls_pipeline *pipeline, int first, int end, ls_buffer *text,
                         ls_error *error) {
    encoder_state encoder = begin_encoding(pipeline, text->bytes, error);
    bool ok = true;
    for (int step_index = first; ok && step_index < end; step_index++) {
        piece input = {.span = ls_contents(text), .at_start = true};
        ok = apply_rewrite_step(&encoder, step_index, &input);
        if (ok && input.span.text != text->text) {
            text->bytes = 0;
            ls_append(text, input.span);
        }
    }
    end_encoding(&encoder);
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
    free(pipeline->leading_specials.ids);
    free(pipeline->trailing_specials.ids);
}
