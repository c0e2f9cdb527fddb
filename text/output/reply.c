/* The reply parser's public calls, and its states for reasoning and content. parser.h explains the
 * terms. The parser takes linear time. */
#include <stdlib.h>

#include "text/output/parser.h"
#include "text/unicode.h"

ls_outcome ls_match_ahead(const ls_reply_parser *parser, size_t ahead_bytes, const char *pattern,
                          ls_captures *captures) {
    ls_span text = ls_unscanned(parser);
    ls_markup_input input = {ls_slice(text, ahead_bytes, text.bytes), parser->at_end,
                             parser->format.tool_names};
    return ls_match_markup(pattern, input, captures);
}

static void skip_spaces(ls_reply_parser *parser) {
    parser->scanned = ls_after_spaces(ls_contents(&parser->text), parser->scanned);
}

ls_outcome ls_scan_markup(ls_reply_parser *parser, const char *pattern, ls_captures *captures) {
    if (pattern && *pattern)
        skip_spaces(parser);
    ls_outcome found = ls_match_ahead(parser, 0, pattern ? pattern : "", captures);
    if (found == LS_MATCH)
        parser->scanned += captures->bytes;
    return found;
}

/* Emits the held text up to the offset `end`, as reasoning or as content. */
static void emit_text(ls_reply_parser *parser, size_t end) {
    ls_span text = ls_slice(ls_contents(&parser->text), parser->emitted, end);
    if (!text.bytes)
        return;
    parser->emitted = end;
    /* White space after markup is dropped, unless it separates earlier content from this text. */
    size_t space_bytes = parser->follows_markup ? ls_after_spaces(text, 0) : 0;
    if (space_bytes == text.bytes)
        return;
    if (!parser->has_content)
        text = ls_slice(text, space_bytes, text.bytes);
    ls_reply_part part = {.kind =
                              parser->state == IN_REASONING ? LS_PART_REASONING : LS_PART_CONTENT,
                          .text = text.text,
                          .text_bytes = text.bytes};
    parser->follows_markup = false;
    parser->has_content |= part.kind == LS_PART_CONTENT;
    parser->on_part(parser->context, &part);
}

void ls_drop_markup(ls_reply_parser *parser) {
    parser->emitted = parser->scanned;
    parser->follows_markup = true;
}

/* Only the held text's trailing white space is scanned again, because a real call may follow it. */
void ls_fall_back_to_content(ls_reply_parser *parser) {
    if (parser->scanned < parser->marker_end)
        parser->scanned = parser->marker_end;
    while (parser->scanned > parser->emitted &&
           ls_is_json_space(parser->text.text[parser->scanned - 1]))
        parser->scanned--;
    parser->state = IN_CONTENT;
    emit_text(parser, parser->scanned);
}

/* Tells whether the unscanned text begins with one of the markers, and stores its index. */
static ls_outcome match_any(const ls_reply_parser *parser, const ls_span *markers, int count,
                            int *index) {
    for (*index = 0; *index < count; ++*index) {
        ls_outcome found = ls_match_literal(markers[*index], ls_unscanned(parser));
        if (found == LS_MATCH || (found == LS_PARTIAL && !parser->at_end))
            return found;
    }
    return LS_NO_MATCH;
}

/* Emits the text before the first of the markers, except for white space that a marker follows or
 * may yet follow. Returns the index of the marker that comes next, or -1. */
static int emit_until_marker(ls_reply_parser *parser, const ls_span *markers, int count) {
    size_t trimmed_end = parser->emitted;
    int index;
    ls_outcome found = match_any(parser, markers, count, &index);
    while (found == LS_NO_MATCH && ls_unscanned(parser).bytes) {
        if (!ls_is_json_space(*ls_unscanned(parser).text))
            trimmed_end = parser->scanned + 1;
        parser->scanned++;
        found = match_any(parser, markers, count, &index);
    }
    emit_text(parser, found == LS_NO_MATCH ? parser->scanned : trimmed_end);
    return found == LS_MATCH ? index : -1;
}

/* Drops the pattern, which may be NULL for none, and enters the state `next`, if it comes next. */
static ls_outcome enter_after(ls_reply_parser *parser, const char *pattern, ls_parser_state next) {
    ls_outcome found = pattern ? ls_scan_markup(parser, pattern, &(ls_captures){0}) : LS_NO_MATCH;
    if (found == LS_MATCH) {
        ls_drop_markup(parser);
        parser->state = next;
    }
    return found;
}

/* Enters the reasoning or the content if their markup comes next. Otherwise the text is content, or
 * a call of a form that has no marker. */
static bool handle_before_message(ls_reply_parser *parser) {
    static const ls_reasoning_form no_reasoning;
    const ls_reasoning_form *form = parser->reasoning ? parser->reasoning : &no_reasoning;
    bool may_reason = !parser->has_reasoned || form->next_message;
    ls_outcome found = enter_after(parser, form->next_message, BEFORE_MESSAGE);
    if (found == LS_NO_MATCH && may_reason)
        found = enter_after(parser, form->open, IN_REASONING);
    if (found == LS_NO_MATCH) {
        found = enter_after(parser, form->content_open, IN_CONTENT);
        parser->content_is_open = found == LS_MATCH;
    }
    if (found == LS_MATCH || (found == LS_PARTIAL && !parser->at_end))
        return found == LS_MATCH;
    if (found == LS_PARTIAL && form->next_message) { /* a message's header has been cut off */
        parser->scanned = parser->text.bytes;
        ls_drop_markup(parser);
    }
    parser->state = parser->calls && parser->calls->only_at_start ? BEFORE_BLOCK : IN_CONTENT;
    return true;
}

static void end_message(ls_reply_parser *parser, ls_span marker) {
    parser->scanned += marker.bytes;
    ls_drop_markup(parser);
    parser->has_reasoned = true;
    parser->state = BEFORE_MESSAGE;
}

static bool handle_reasoning(ls_reply_parser *parser) {
    ls_span close = ls_span_of(parser->reasoning->close);
    if (emit_until_marker(parser, &close, 1) < 0)
        return false;
    end_message(parser, close);
    return true;
}

/* Emits content up to the next marker that begins calls or closes the content. */
static bool handle_content(ls_reply_parser *parser) {
    ls_span markers[LS_MAX_CALL_MARKERS + 1];
    int call_markers = ls_call_markers(parser->calls, markers), count = call_markers;
    if (parser->content_is_open)
        markers[count++] = ls_span_of(parser->reasoning->content_close);
    if (count == 0) {
        /* All the rest is content. White space after markup waits for some other text to follow. */
        skip_spaces(parser);
        if (ls_unscanned(parser).bytes || !parser->follows_markup) {
            parser->scanned = parser->text.bytes;
            emit_text(parser, parser->scanned);
        }
        return false;
    }
    int index = emit_until_marker(parser, markers, count);
    if (index < 0)
        return false;
    if (index == call_markers) {
        end_message(parser, markers[index]);
    } else {
        parser->marker_end = parser->scanned + markers[index].bytes;
        parser->state = index == 0 ? BEFORE_BLOCK : BEFORE_CALL;
    }
    return true;
}

static bool handle_state(ls_reply_parser *parser) {
    switch (parser->state) {
    case BEFORE_MESSAGE:
        return handle_before_message(parser);
    case IN_REASONING:
        return handle_reasoning(parser);
    case IN_CONTENT:
        return handle_content(parser);
    default:
        return ls_handle_calls(parser);
    }
}

/* Adds the whole characters of the pushed text to `text`, so that no part ends inside one. */
static void add_text(ls_reply_parser *parser, ls_span pushed) {
    ls_buffer *unfinished = &parser->unfinished;
    if (pushed.bytes)
        ls_append(unfinished, pushed);
    if (parser->at_end) {
        ls_append_valid_utf8(&parser->text, ls_contents(unfinished));
        return;
    }
    size_t moved_bytes = ls_append_complete_utf8(&parser->text, ls_contents(unfinished));
    unfinished->bytes -= moved_bytes;
    if (unfinished->bytes)
        memmove(unfinished->text, unfinished->text + moved_bytes, unfinished->bytes);
}

void ls_reply_parser_push(ls_reply_parser *parser, const char *text, size_t bytes, bool last) {
    parser->at_end = last;
    add_text(parser, (ls_span){text, bytes});
    bool made_progress = true;
    while (made_progress)
        made_progress = handle_state(parser);
    ls_emit_arguments(parser);
    if (parser->emitted == parser->text.bytes) /* nothing is held back: reuse the buffer */
        parser->text.bytes = parser->emitted = parser->scanned = parser->marker_end = 0;
}

ls_reply_parser *ls_reply_parser_create(ls_reply_format format,
                                        void (*on_part)(void *context, const ls_reply_part *part),
                                        void *context) {
    ls_reply_parser *parser = ls_alloc(1, sizeof *parser);
    *parser = (ls_reply_parser){.format = format,
                                .reasoning = ls_reasoning_form_of(&format),
                                .calls = ls_call_form_of(&format),
                                .on_part = on_part,
                                .context = context,
                                .state = format.starts_in_reasoning ? IN_REASONING : BEFORE_MESSAGE,
                                .follows_markup = format.starts_in_reasoning,
                                .pending_calls = json_array()};
    return parser;
}

void ls_reply_parser_destroy(ls_reply_parser *parser) {
    if (!parser)
        return;
    json_decref(parser->pending_calls);
    free(parser->call.name.text);
    free(parser->call.id.text);
    free(parser->call.arguments.text);
    free(parser->call.key.text);
    free(parser->call.value.text);
    free(parser->unfinished.text);
    free(parser->text.text);
    free(parser);
}
