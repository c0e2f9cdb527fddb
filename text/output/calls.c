/* The reply parser's states for tool calls. parser.h explains the terms, and forms.h the parts of a
 * call. A call "starts" where its arguments begin. With `streams_calls`, its text is dropped from
 * there on as it is read. Otherwise the text is held until the call is whole, so that it can still
 * become content. */
#include "base/fields.h"
#include "text/output/parser.h"
#include "text/output/tools.h"

static void replace_contents(ls_buffer *buffer, ls_span text) {
    buffer->bytes = 0;
    ls_append(buffer, text);
}

static void emit_named(ls_reply_parser *parser, ls_reply_part_kind kind, ls_span name, ls_span id,
                       ls_span arguments) {
    parser->on_part(parser->context, &(ls_reply_part){.kind = kind,
                                                      .text = arguments.text,
                                                      .text_bytes = arguments.bytes,
                                                      .name = name.text,
                                                      .name_bytes = name.bytes,
                                                      .id = id.bytes ? id.text : NULL,
                                                      .id_bytes = id.bytes});
}

static void start_call(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    call->has_started = call->has_arguments = call->in_arguments = true;
    if (parser->format.streams_calls)
        emit_named(parser, LS_PART_CALL_START, ls_contents(&call->name), ls_contents(&call->id),
                   ls_span_of(""));
}

void ls_emit_arguments(ls_reply_parser *parser) {
    ls_buffer *arguments = &parser->call.arguments;
    if (!parser->format.streams_calls || !parser->call.in_arguments)
        return;
    ls_drop_markup(parser);
    if (arguments->bytes)
        parser->on_part(parser->context, &(ls_reply_part){.kind = LS_PART_CALL_ARGUMENTS,
                                                          .text = arguments->text,
                                                          .text_bytes = arguments->bytes});
    arguments->bytes = 0;
}

static void end_arguments(ls_reply_parser *parser, bool incomplete) {
    ls_emit_arguments(parser);
    parser->call.in_arguments = false;
    if (parser->format.streams_calls)
        parser->on_part(
            parser->context,
            &(ls_reply_part){.kind = LS_PART_CALL_END, .text = "", .incomplete = incomplete});
}

/* Emits the pending calls, and drops their text. */
static void emit_pending_calls(ls_reply_parser *parser) {
    for (size_t i = 0; i < json_array_size(parser->pending_calls); i++) {
        const json_t *call = json_array_get(parser->pending_calls, i);
        emit_named(parser, LS_PART_TOOL_CALL, ls_string_span(json_array_get(call, 0)),
                   ls_string_span(json_array_get(call, 1)),
                   ls_string_span(json_array_get(call, 2)));
    }
    json_array_clear(parser->pending_calls);
    ls_drop_markup(parser);
}

static json_t *string_of(const ls_buffer *text) {
    return json_stringn_nocheck(ls_contents(text).text, text->bytes);
}

/* Emits the call that has been read to its end, or keeps it pending until the block's end. */
static bool finish_call(ls_reply_parser *parser) {
    const ls_parsed_call *call = &parser->call;
    if (!parser->format.streams_calls)
        json_array_append_new(parser->pending_calls,
                              json_pack("[o, o, o]", string_of(&call->name), string_of(&call->id),
                                        string_of(&call->arguments)));
    if (parser->format.streams_calls || !parser->calls->needs_close)
        emit_pending_calls(parser);
    parser->state = AFTER_CALL;
    return true;
}

/* Handles text that did not match what a call needs next: waits for more if that can help, and
 * otherwise gives up the call. */
static bool wait_or_give_up(ls_reply_parser *parser, ls_outcome found) {
    if (found == LS_PARTIAL && !parser->at_end)
        return false;
    if (parser->call.in_arguments) {
        if (found == LS_PARTIAL) /* the reply has been cut off, so the rest is part of the call */
            parser->scanned = parser->text.bytes;
        end_arguments(parser, /*incomplete=*/true);
    }
    json_array_clear(parser->pending_calls);
    ls_fall_back_to_content(parser);
    return true;
}

/* Scans markup that ends a call or a block. The reply's end may stand for it, or for its rest. */
static ls_outcome scan_closing(ls_reply_parser *parser, const char *pattern) {
    ls_outcome found = ls_scan_markup(parser, pattern, &(ls_captures){0});
    if (found != LS_PARTIAL || !parser->at_end)
        return found;
    parser->scanned = parser->text.bytes;
    return LS_MATCH;
}

static ls_outcome read_value(ls_reply_parser *parser, size_t *offset, ls_buffer *json) {
    return ls_read_value(&parser->call.reader, ls_contents(&parser->text), offset, json);
}

/* Blocks, headers and footers */

static bool handle_before_block(ls_reply_parser *parser) {
    ls_outcome found = ls_scan_markup(parser, parser->calls->open, &(ls_captures){0});
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    parser->state = BEFORE_CALL;
    return true;
}

static bool handle_before_call(ls_reply_parser *parser) {
    ls_captures header;
    ls_outcome found = ls_scan_markup(parser, parser->calls->header, &header);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    ls_parsed_call *call = &parser->call;
    replace_contents(&call->name, header.name);
    replace_contents(&call->id, header.id);
    call->arguments.bytes = 0;
    call->has_started = call->has_arguments = false;
    call->member_count = 0;
    if (parser->calls->shape == LS_CALL_HAS_LIST) {
        start_call(parser);
        ls_append(&call->arguments, ls_span_of("{"));
        parser->state = BEFORE_ARGUMENT;
    } else {
        parser->state = parser->calls->shape == LS_CALL_IS_JSON ? BEFORE_MEMBER : BEFORE_OBJECT;
    }
    return true;
}

static bool handle_before_footer(ls_reply_parser *parser) {
    ls_outcome found = scan_closing(parser, parser->calls->footer);
    return found == LS_MATCH ? finish_call(parser) : wait_or_give_up(parser, found);
}

/* Expects the end of the block, or the separator before its next call. */
static bool handle_after_call(ls_reply_parser *parser) {
    const ls_call_form *form = parser->calls;
    ls_outcome found = scan_closing(parser, form->close);
    if (found == LS_MATCH) {
        emit_pending_calls(parser);
        bool has_messages = parser->reasoning && parser->reasoning->next_message;
        parser->state = has_messages ? BEFORE_MESSAGE : IN_CONTENT;
        return true;
    }
    if (found == LS_NO_MATCH && form->separator)
        found = ls_scan_markup(parser, form->separator, &(ls_captures){0});
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    if (!json_array_size(parser->pending_calls))
        ls_drop_markup(parser);
    parser->state = BEFORE_CALL;
    return true;
}

/* Arguments that are one object */

static bool handle_before_object(ls_reply_parser *parser) {
    ls_captures brace;
    ls_outcome found = ls_scan_markup(parser, "{", &brace);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    parser->scanned -= brace.bytes;
    start_call(parser);
    ls_start_value(&parser->call.reader, parser->calls->values);
    parser->state = IN_OBJECT;
    return true;
}

static bool handle_object(ls_reply_parser *parser) {
    ls_outcome found = read_value(parser, &parser->scanned, &parser->call.arguments);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    end_arguments(parser, /*incomplete=*/false);
    parser->state = parser->calls->shape == LS_CALL_IS_JSON ? BEFORE_MEMBER : BEFORE_FOOTER;
    return true;
}

/* Calls that are a JSON object. Models put its members in any order, add others, and mix up the
 * keys "arguments" and "parameters". */

static bool has_key(const ls_parsed_call *call, const char *key) {
    return ls_spans_equal(ls_contents(&call->key), ls_span_of(key));
}

static bool member_is_arguments(const ls_parsed_call *call) {
    return !call->has_arguments && (has_key(call, "arguments") || has_key(call, "parameters"));
}

/* Handles the object's closing brace. */
static bool end_json_call(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    /* A name alone is a call only after a marker. Without one it is an answer in JSON. */
    bool is_name_alone = call->member_count == 1 && !parser->calls->only_at_start;
    if (!call->name.bytes || (!call->has_arguments && !is_name_alone))
        return wait_or_give_up(parser, LS_NO_MATCH);
    if (!call->has_arguments)
        ls_append(&call->arguments, ls_span_of("{}"));
    if (!call->has_started) {
        start_call(parser);
        end_arguments(parser, /*incomplete=*/false);
    }
    return finish_call(parser);
}

static bool handle_before_member(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    const char *pattern =
        call->member_count ? LS_EITHER("}", ", \"" LS_KEY "\" : ") : "{ \"" LS_KEY "\" : ";
    ls_captures member;
    ls_outcome found = ls_scan_markup(parser, pattern, &member);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    if (!member.key.bytes)
        return end_json_call(parser);
    call->member_count++;
    replace_contents(&call->key, member.key);
    call->value.bytes = 0;
    ls_start_value(&call->reader, parser->calls->values);
    bool can_start = call->name.bytes && member_is_arguments(call) &&
                     ls_begins_with(ls_unscanned(parser), ls_span_of("{"));
    parser->state = can_start ? BEFORE_OBJECT : IN_MEMBER;
    return true;
}

/* Replaces JSON text with the contents of the string that it is. Fails if it is no string. */
static bool decode_string(ls_buffer *json) {
    json_t *value = *json->text == '"' ? json_loadb(json->text, json->bytes,
                                                    JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL)
                                       : NULL;
    if (!value)
        return false;
    replace_contents(json, ls_string_span(value));
    json_decref(value);
    return true;
}

static bool is_json_object(ls_value_reader *reader, ls_span text) {
    ls_buffer json = {0};
    size_t end = 0;
    ls_start_value(reader, (ls_value_syntax){0});
    bool is_object = ls_read_value(reader, text, &end, &json) == LS_MATCH && *json.text == '{' &&
                     ls_after_spaces(text, end) == text.bytes;
    free(json.text);
    return is_object;
}

/* Takes the name or the arguments from a whole member. Fails if that shows the call to be invalid.
 */
static bool take_member(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    if (has_key(call, "name") && !call->name.bytes) {
        bool is_string = decode_string(&call->value);
        replace_contents(&call->name, ls_contents(&call->value));
        return is_string && ls_is_offered_tool(&parser->format, ls_contents(&call->name));
    }
    if (!member_is_arguments(call))
        return true;
    decode_string(&call->value); /* some models write the object inside a string */
    replace_contents(&call->arguments, ls_contents(&call->value));
    call->has_arguments = true;
    return is_json_object(&call->reader, ls_contents(&call->arguments));
}

static bool handle_member(ls_reply_parser *parser) {
    ls_outcome found = read_value(parser, &parser->scanned, &parser->call.value);
    if (found == LS_MATCH && !take_member(parser))
        found = LS_NO_MATCH;
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    parser->state = BEFORE_MEMBER;
    return true;
}

/* Arguments that are a list */

static bool handle_before_argument(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    ls_captures argument;
    ls_outcome found = ls_scan_markup(parser, parser->calls->footer, &argument);
    if (found == LS_MATCH) {
        ls_append(&call->arguments, ls_span_of("}"));
        end_arguments(parser, /*incomplete=*/false);
        return finish_call(parser);
    }
    if (found == LS_NO_MATCH)
        found = ls_scan_markup(parser, parser->calls->key, &argument);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    while (argument.key.bytes && argument.key.text[argument.key.bytes - 1] == ' ')
        argument.key.bytes--;
    ls_append(&call->arguments, ls_span_of(call->member_count++ ? ", \"" : "\""));
    ls_append_json_escaped(&call->arguments, argument.key);
    ls_append(&call->arguments, ls_span_of("\": "));
    call->types = ls_argument_types(parser->format.tools, ls_contents(&call->name), argument.key);
    parser->state = BEFORE_ARGUMENT_VALUE;
    return true;
}

static bool begin_raw_string(ls_reply_parser *parser) {
    ls_append(&parser->call.arguments, ls_span_of("\""));
    parser->state = IN_RAW_STRING;
    return true;
}

static bool handle_before_argument_value(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    if (!ls_unscanned(parser).bytes)
        return wait_or_give_up(parser, LS_PARTIAL);
    parser->scanned += parser->calls->value_has_own_lines && *ls_unscanned(parser).text == '\n';
    call->may_be_raw = parser->calls->value_end != NULL;
    if (call->may_be_raw && call->types == LS_TYPE_BIT(JSON_STRING))
        return begin_raw_string(parser);
    call->value.bytes = call->ahead_bytes = 0;
    ls_start_value(&call->reader, parser->calls->values);
    parser->state = IN_ARGUMENT_VALUE;
    return true;
}

/* Matches the end of a value at `ahead_bytes`, and stores its length. It counts only before another
 * argument or the footer, so that a raw string may contain the marker itself. */
static ls_outcome match_value_end(const ls_reply_parser *parser, size_t ahead_bytes,
                                  size_t *bytes) {
    const ls_call_form *form = parser->calls;
    ls_captures end, next;
    ls_outcome found = ls_match_ahead(parser, ahead_bytes, form->value_end, &end);
    *bytes = end.bytes;
    if (found != LS_MATCH)
        return found;
    found = ls_match_ahead(parser, ahead_bytes + end.bytes, form->footer, &next);
    return found == LS_NO_MATCH ? ls_match_ahead(parser, ahead_bytes + end.bytes, form->key, &next)
                                : found;
}

/* Tells whether text that begins like this JSON is rather a raw string, given the argument's types.
 */
static bool is_rather_raw(const ls_parsed_call *call) {
    unsigned type = ls_type_of_json_text(ls_contents(&call->value));
    if (type == LS_TYPE_BIT(JSON_STRING))
        return true;
    return call->types & LS_TYPE_BIT(JSON_STRING) && !(call->types & type);
}

/* Adds what has been read of a value to the arguments, after which it cannot be read again. */
static void accept_value(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    ls_append(&call->arguments, ls_contents(&call->value));
    parser->scanned += call->ahead_bytes;
    call->value.bytes = call->ahead_bytes = 0;
    call->may_be_raw = false;
}

/* Reads a value as JSON or Python. While it may yet turn out to be a raw string, it is read ahead
 * of `scanned`. */
static bool handle_argument_value(ls_reply_parser *parser) {
    ls_parsed_call *call = &parser->call;
    size_t offset = parser->scanned + call->ahead_bytes, end_bytes = 0;
    ls_outcome found = read_value(parser, &offset, &call->value);
    if (found == LS_MATCH && parser->calls->value_end) {
        offset = ls_after_spaces(ls_contents(&parser->text), offset);
        found = match_value_end(parser, offset - parser->scanned, &end_bytes);
    }
    call->ahead_bytes = offset - parser->scanned;
    if (call->may_be_raw && call->value.bytes) {
        if (is_rather_raw(call))
            return begin_raw_string(parser);
        if (!(call->types & LS_TYPE_BIT(JSON_STRING)) && ls_is_one_of(*call->value.text, "[{"))
            call->may_be_raw = false;
    }
    if (call->may_be_raw && found == LS_NO_MATCH)
        return begin_raw_string(parser);
    if (!call->may_be_raw || found == LS_MATCH)
        accept_value(parser);
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    parser->scanned += end_bytes;
    parser->state = BEFORE_ARGUMENT;
    return true;
}

static bool handle_raw_string(ls_reply_parser *parser) {
    const ls_call_form *form = parser->calls;
    ls_span text = ls_unscanned(parser);
    size_t bytes = 0, line_feed = 0, end_bytes = 0;
    ls_outcome found = LS_PARTIAL;
    for (; bytes < text.bytes; bytes++) {
        line_feed = form->value_has_own_lines && text.text[bytes] == '\n';
        if (!line_feed && text.text[bytes] != *form->value_end)
            continue;
        ls_outcome end = match_value_end(parser, bytes + line_feed, &end_bytes);
        if (end != LS_NO_MATCH) {
            found = end;
            break;
        }
    }
    ls_append_json_escaped(&parser->call.arguments, ls_slice(text, 0, bytes));
    parser->scanned += bytes;
    if (found != LS_MATCH)
        return wait_or_give_up(parser, found);
    ls_append(&parser->call.arguments, ls_span_of("\""));
    parser->scanned += line_feed + end_bytes;
    parser->state = BEFORE_ARGUMENT;
    return true;
}

bool ls_handle_calls(ls_reply_parser *parser) {
    static bool (*const handlers[])(ls_reply_parser *) = {
        [BEFORE_BLOCK] = handle_before_block,
        [BEFORE_CALL] = handle_before_call,
        [BEFORE_MEMBER] = handle_before_member,
        [IN_MEMBER] = handle_member,
        [BEFORE_OBJECT] = handle_before_object,
        [IN_OBJECT] = handle_object,
        [BEFORE_ARGUMENT] = handle_before_argument,
        [BEFORE_ARGUMENT_VALUE] = handle_before_argument_value,
        [IN_ARGUMENT_VALUE] = handle_argument_value,
        [IN_RAW_STRING] = handle_raw_string,
        [BEFORE_FOOTER] = handle_before_footer,
        [AFTER_CALL] = handle_after_call,
    };
    return handlers[parser->state](parser);
}
