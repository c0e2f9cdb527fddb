/* The reasoning and tool-call parser: a state machine over a reply's text as it is streamed. It
 * splits the text into reasoning, content and tool calls, and drops the "markup": tags such as
 * <think>, and the source text of calls. It takes linear time.
 *
 * To "emit" a part is to pass it to the `on_part` callback. Text between the offsets `emitted` and
 * `scanned` is "held", because it may yet turn out to be markup. A "pending" call has been parsed,
 * but is emitted only if the right text follows it. Each handle_ function handles one state: it
 * returns true after it has changed the state, and false if it needs more text. */
#include "text/output/reply.h"

#include <jansson.h>
#include <stdlib.h>

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"
#define CALL_OPEN "<tool_call>"
#define CALL_CLOSE "</tool_call>"
#define PYTHON_TAG "<|python_tag|>"

typedef enum {
    REPLY_START,      /* <think> may come next */
    IN_REASONING,     /* until </think> */
    ANSWER_START,     /* past any reasoning; Llama 3's tool calls can start only here */
    IN_CONTENT,       /* until the next <tool_call>, or to the end */
    BEFORE_CALL_JSON, /* a tool call's JSON object should come next */
    IN_CALL_JSON,
    AFTER_CALL_JSON /* </tool_call> should come next, or for Llama 3 a semicolon or the end */
} parser_state;

struct ls_reply_parser {
    ls_reply_format format;
    void (*on_part)(void *context, const ls_reply_part *part);
    void *context;
    parser_state state;

    ls_buffer text;
    /* Offsets in `text`. Bytes before `emitted` have been passed on or dropped, and bytes from
     * there up to `scanned` have been looked at and are held back. */
    size_t emitted, scanned;
    bool at_end;         /* no more text will be pushed */
    bool follows_markup; /* nothing has been emitted since the last tag or call */
    bool has_content;    /* some content has been emitted */

    /* The JSON object that is being scanned. */
    size_t object_begin, object_end;
    size_t brace_depth;
    bool in_string, after_backslash;
    /* [name, arguments] of each parsed call. They become content if the wrong text follows. */
    json_t *pending_calls;
};

static bool is_one_of(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static bool is_space(char byte) {
    return is_one_of(byte, " \t\r\n");
}

/* Returns the first offset from `offset` on that is not white space. */
static size_t after_spaces(ls_span text, size_t offset) {
    while (offset < text.bytes && is_space(text.text[offset]))
        offset++;
    return offset;
}

static bool contains(ls_span text, const char *word) {
    return text.bytes && memmem(text.text, text.bytes, word, strlen(word));
}

/* Tells whether the text ends with `tag`, apart from trailing white space. */
static bool ends_with_tag(ls_span text, const char *tag) {
    while (text.bytes && is_space(text.text[text.bytes - 1]))
        text.bytes--;
    return text.bytes >= strlen(tag) &&
           contains(ls_slice(text, text.bytes - strlen(tag), text.bytes), tag);
}

ls_reply_format ls_detect_reply_format(ls_span template_source, ls_span prompt) {
    ls_reply_format format = {0};
    /* GLM and Qwen3-Coder use <tool_call> too, but with XML-like markup instead of JSON inside. */
    if (contains(template_source, CALL_OPEN) && !contains(template_source, "<arg_key>") &&
        !contains(template_source, "<function="))
        format.tool_calls = LS_TOOL_CALLS_HERMES;
    else if (contains(template_source, "ipython") && contains(template_source, "\"parameters\""))
        format.tool_calls = LS_TOOL_CALLS_LLAMA3; /* "ipython" is its role for tool results */
    bool has_think_tags =
        contains(template_source, THINK_OPEN) || contains(template_source, THINK_CLOSE);
    format.may_reason = has_think_tags && !ends_with_tag(prompt, THINK_CLOSE);
    format.starts_in_reasoning = format.may_reason && ends_with_tag(prompt, THINK_OPEN);
    return format;
}

void ls_set_tool_names(ls_reply_format *format, const json_t *tools) {
    format->tool_names = ls_alloc(json_array_size(tools) + 1, sizeof(char *));
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        format->tool_names[i] =
            ls_format("%s", json_string_value(json_object_get(function, "name")));
    }
}

void ls_reply_format_free(ls_reply_format *format) {
    for (char **name = format->tool_names; name && *name; name++)
        free(*name);
    free((void *)format->tool_names);
    *format = (ls_reply_format){0};
}

/* Tells whether a call's "name", which may be any JSON value or NULL, is that of an offered tool.
 */
static bool is_offered_tool(const ls_reply_format *format, const json_t *name) {
    size_t bytes = json_string_length(name);
    if (bytes == 0 || !format->tool_names)
        return bytes > 0;
    for (char **offered = format->tool_names; *offered; offered++)
        if (strlen(*offered) == bytes && strcmp(*offered, json_string_value(name)) == 0)
            return true;
    return false;
}

/* Parses the JSON value at `*offset` and moves past it. Integers are read as reals, so that they
 * may have any length. */
static json_t *parse_json_value(ls_span text, size_t *offset) {
    size_t flags =
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_error_t error;
    json_t *value = json_loadb(text.text + *offset, text.bytes - *offset, flags, &error);
    *offset += (size_t)error.position;
    return value;
}

/* Tells whether the contents of a JSON string are themselves exactly one JSON object. */
static bool holds_json_object(const json_t *string) {
    ls_span text = {json_string_value(string), json_string_length(string)};
    size_t end = 0;
    json_t *value = parse_json_value(text, &end);
    bool is_object = json_is_object(value) && after_spaces(text, end) == text.bytes;
    json_decref(value);
    return is_object;
}

/* Returns the members of a valid JSON object with every value as a string: a string stays itself,
 * and any other value becomes its source text. So a call's arguments reach the client exactly as
 * the model wrote them, without rounded numbers. */
static json_t *members_as_text(ls_span object) {
    json_t *members = json_object();
    size_t offset = after_spaces(object, 1); /* past the opening brace */
    while (offset < object.bytes - 1) {
        json_t *key = parse_json_value(object, &offset);
        size_t colon = after_spaces(object, offset);
        size_t value_begin = after_spaces(object, colon + 1);
        offset = value_begin;
        json_t *value = parse_json_value(object, &offset);
        json_t *text = json_is_string(value)
                           ? json_incref(value)
                           : json_stringn(object.text + value_begin, offset - value_begin);
        json_object_set_new(members, json_string_value(key), text);
        json_decref(key);
        json_decref(value);
        offset = after_spaces(object, offset) + 1; /* past the comma or the closing brace */
    }
    return members;
}

/* Adds the object that has just been scanned to the pending calls. Returns false if it is not a
 * valid tool call. */
static bool add_pending_call(ls_reply_parser *parser) {
    ls_span source = ls_slice(ls_contents(&parser->text), parser->object_begin, parser->object_end);
    json_t *object = parse_json_value(source, &(size_t){0});
    json_t *name = json_object_get(object, "name");
    if (!is_offered_tool(&parser->format, name)) {
        json_decref(object);
        return false;
    }
    json_t *members = members_as_text(source);
    json_t *arguments = json_object_get(members, "arguments");
    if (!arguments)
        arguments = json_object_get(members, "parameters");
    /* A name alone is a call only inside <tool_call>. Without tags it is an answer in JSON. */
    bool uses_call_tags = parser->format.tool_calls == LS_TOOL_CALLS_HERMES;
    bool is_call =
        arguments ? holds_json_object(arguments) : uses_call_tags && json_object_size(object) == 1;
    if (is_call) {
        json_t *arguments_text = arguments ? json_incref(arguments) : json_string("{}");
        json_array_append_new(parser->pending_calls, json_pack("[O, o]", name, arguments_text));
    }
    json_decref(members);
    json_decref(object);
    return is_call;
}

static ls_span unscanned(const ls_reply_parser *parser) {
    return ls_slice(ls_contents(&parser->text), parser->scanned, parser->text.bytes);
}

typedef enum { NO_MATCH, MATCH, NEEDS_MORE_TEXT } tag_match;

/* Tells whether the unscanned text begins with `tag`, or may do so once more text has come. */
static tag_match match_tag(const ls_reply_parser *parser, const char *tag) {
    if (ls_begins_with(unscanned(parser), ls_span_of(tag)))
        return MATCH;
    if (!parser->at_end && ls_begins_with(ls_span_of(tag), unscanned(parser)))
        return NEEDS_MORE_TEXT;
    return NO_MATCH;
}

static void skip_spaces(ls_reply_parser *parser) {
    parser->scanned = after_spaces(ls_contents(&parser->text), parser->scanned);
}

/* Emits the held text up to the offset `end`, as reasoning or as content. */
static void emit_text(ls_reply_parser *parser, size_t end) {
    ls_span text = ls_slice(ls_contents(&parser->text), parser->emitted, end);
    if (!text.bytes)
        return;
    parser->emitted = end;
    /* White space after markup is dropped, unless it separates earlier content from this text. */
    size_t space_bytes = parser->follows_markup ? after_spaces(text, 0) : 0;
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

/* Drops the held text and the next `tag_bytes` as markup, and enters the state `next`. */
static void drop_markup(ls_reply_parser *parser, size_t tag_bytes, parser_state next) {
    parser->scanned += tag_bytes;
    parser->emitted = parser->scanned;
    parser->follows_markup = true;
    parser->state = next;
}

/* Emits the pending calls, and drops their text together with a closing tag of `tag_bytes`. */
static void emit_calls(ls_reply_parser *parser, size_t tag_bytes) {
    for (size_t i = 0; i < json_array_size(parser->pending_calls); i++) {
        const json_t *call = json_array_get(parser->pending_calls, i);
        const json_t *name = json_array_get(call, 0), *arguments = json_array_get(call, 1);
        ls_reply_part part = {.kind = LS_PART_TOOL_CALL,
                              .text = json_string_value(arguments),
                              .text_bytes = json_string_length(arguments),
                              .name = json_string_value(name),
                              .name_bytes = json_string_length(name)};
        parser->on_part(parser->context, &part);
    }
    json_array_clear(parser->pending_calls);
    drop_markup(parser, tag_bytes, IN_CONTENT);
}

/* Emits the held text as content, since it has turned out not to be a tool call. Only its trailing
 * white space is scanned again, because a real <tool_call> may follow that. */
static void fall_back_to_content(ls_reply_parser *parser) {
    json_array_clear(parser->pending_calls);
    while (parser->scanned > parser->emitted && is_space(parser->text.text[parser->scanned - 1]))
        parser->scanned--;
    parser->state = IN_CONTENT;
    emit_text(parser, parser->scanned);
}

/* Emits the text before `tag`, except for white space that the tag follows or may yet follow.
 * Returns whether the tag comes next. */
static bool emit_until_tag(ls_reply_parser *parser, const char *tag) {
    size_t trimmed_end = parser->emitted;
    tag_match found = match_tag(parser, tag);
    while (found == NO_MATCH && unscanned(parser).bytes) {
        if (!is_space(*unscanned(parser).text))
            trimmed_end = parser->scanned + 1;
        parser->scanned++;
        found = match_tag(parser, tag);
    }
    emit_text(parser, found == NO_MATCH ? parser->scanned : trimmed_end);
    return found == MATCH;
}

/* The handlers of the states */

/* Enters the reasoning if the reply opens with <think>, and otherwise the answer. */
static bool handle_reply_start(ls_reply_parser *parser) {
    skip_spaces(parser);
    tag_match found = match_tag(parser, THINK_OPEN);
    if (found == MATCH)
        drop_markup(parser, strlen(THINK_OPEN), IN_REASONING);
    else if (found == NO_MATCH)
        parser->state = ANSWER_START;
    return found != NEEDS_MORE_TEXT;
}

static bool handle_reasoning(ls_reply_parser *parser) {
    if (!emit_until_tag(parser, THINK_CLOSE))
        return false;
    drop_markup(parser, strlen(THINK_CLOSE), ANSWER_START);
    return true;
}

/* A Llama 3 answer may be a tool call in bare JSON, with or without <|python_tag|> before it. In
 * any other format, the answer starts as content. */
static bool handle_answer_start(ls_reply_parser *parser) {
    if (parser->format.tool_calls != LS_TOOL_CALLS_LLAMA3) {
        parser->state = IN_CONTENT;
        return true;
    }
    skip_spaces(parser);
    tag_match found = match_tag(parser, PYTHON_TAG);
    if (found == NEEDS_MORE_TEXT)
        return false;
    if (found == MATCH)
        parser->scanned += strlen(PYTHON_TAG);
    parser->state = BEFORE_CALL_JSON;
    return true;
}

/* Emits content: up to the next <tool_call> in the Hermes format, and otherwise all of it. */
static bool handle_content(ls_reply_parser *parser) {
    if (parser->format.tool_calls == LS_TOOL_CALLS_HERMES) {
        if (!emit_until_tag(parser, CALL_OPEN))
            return false;
        parser->scanned += strlen(CALL_OPEN);
        parser->state = BEFORE_CALL_JSON;
        return true;
    }
    /* All the rest is content. White space after markup waits for some other text to follow. */
    skip_spaces(parser);
    if (unscanned(parser).bytes || !parser->follows_markup) {
        parser->scanned = parser->text.bytes;
        emit_text(parser, parser->scanned);
    }
    return false;
}

/* Expects the opening brace of a tool call. Anything else makes the held text content, unless the
 * reply ends here after complete calls. */
static bool handle_before_call_json(ls_reply_parser *parser) {
    skip_spaces(parser);
    tag_match found = match_tag(parser, "{");
    if (found == NEEDS_MORE_TEXT)
        return false;
    if (found == MATCH) {
        parser->object_begin = parser->scanned;
        parser->brace_depth = 0;
        parser->in_string = false;
        parser->after_backslash = false;
        parser->state = IN_CALL_JSON;
    } else if (!unscanned(parser).bytes && json_array_size(parser->pending_calls)) {
        emit_calls(parser, 0); /* Llama 3's last call may be followed by a semicolon */
    } else {
        fall_back_to_content(parser);
    }
    return true;
}

/* Scans to the object's closing brace, and gives up early at a byte that JSON does not allow there,
 * so that ordinary text is not held back for long. Jansson then validates the whole object. */
static bool handle_call_json(ls_reply_parser *parser) {
    static const char outside_strings[] = "{}[]\":,+-.0123456789Etruefalsn \t\r\n";
    for (; unscanned(parser).bytes; parser->scanned++) {
        char byte = *unscanned(parser).text;
        bool is_allowed =
            parser->in_string ? (unsigned char)byte >= ' ' : is_one_of(byte, outside_strings);
        if (!is_allowed) {
            fall_back_to_content(parser);
            return true;
        }
        if (parser->in_string) {
            parser->in_string = parser->after_backslash || byte != '"';
            parser->after_backslash = !parser->after_backslash && byte == '\\';
        } else if (byte == '"') {
            parser->in_string = true;
        } else if (byte == '{') {
            parser->brace_depth++;
        } else if (byte == '}' && --parser->brace_depth == 0) {
            parser->scanned++;
            parser->object_end = parser->scanned;
            parser->state = AFTER_CALL_JSON;
            if (!add_pending_call(parser))
                fall_back_to_content(parser);
            return true;
        }
    }
    if (!parser->at_end)
        return false;
    fall_back_to_content(parser);
    return true;
}

/* Expects what ends a call: </tool_call> in the Hermes format, or in Llama 3's a semicolon before
 * the next call. The end of the reply does too, and anything else turns the pending calls into
 * content. */
static bool handle_after_call_json(ls_reply_parser *parser) {
    bool uses_call_tags = parser->format.tool_calls == LS_TOOL_CALLS_HERMES;
    const char *terminator = uses_call_tags ? CALL_CLOSE : ";";
    skip_spaces(parser);
    tag_match found = match_tag(parser, terminator);
    if (found == NEEDS_MORE_TEXT)
        return false;
    if (found == MATCH && uses_call_tags) {
        emit_calls(parser, strlen(terminator));
    } else if (found == MATCH) {
        parser->scanned += strlen(terminator);
        parser->state = BEFORE_CALL_JSON;
    } else if (ls_begins_with(ls_span_of(terminator), unscanned(parser))) {
        emit_calls(parser, unscanned(parser).bytes); /* the reply ends before the terminator does */
    } else {
        fall_back_to_content(parser);
    }
    return true;
}

void ls_reply_parser_push(ls_reply_parser *parser, const char *text, size_t bytes, bool last) {
    static bool (*const handlers[])(ls_reply_parser *) = {
        [REPLY_START] = handle_reply_start,           [IN_REASONING] = handle_reasoning,
        [ANSWER_START] = handle_answer_start,         [IN_CONTENT] = handle_content,
        [BEFORE_CALL_JSON] = handle_before_call_json, [IN_CALL_JSON] = handle_call_json,
        [AFTER_CALL_JSON] = handle_after_call_json,
    };
    if (bytes)
        ls_append(&parser->text, (ls_span){text, bytes});
    parser->at_end = last;
    bool changed_state = true;
    while (changed_state)
        changed_state = handlers[parser->state](parser);
    if (parser->emitted == parser->text.bytes) { /* nothing is held back: reuse the buffer */
        parser->text.bytes = 0;
        parser->emitted = 0;
        parser->scanned = 0;
    }
}

ls_reply_parser *ls_reply_parser_create(ls_reply_format format,
                                        void (*on_part)(void *context, const ls_reply_part *part),
                                        void *context) {
    ls_reply_parser *parser = ls_alloc(1, sizeof *parser);
    *parser = (ls_reply_parser){.format = format,
                                .on_part = on_part,
                                .context = context,
                                .state = ANSWER_START,
                                .follows_markup = format.starts_in_reasoning,
                                .pending_calls = json_array()};
    if (format.starts_in_reasoning)
        parser->state = IN_REASONING;
    else if (format.may_reason)
        parser->state = REPLY_START;
    return parser;
}

void ls_reply_parser_destroy(ls_reply_parser *parser) {
    if (!parser)
        return;
    json_decref(parser->pending_calls);
    free(parser->text.text);
    free(parser);
}
