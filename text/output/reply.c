#include "text/output/reply.h"

#include <jansson.h>
#include <stdlib.h>

#define THINK "<think>"
#define THINK_END "</think>"
#define CALL "<tool_call>"
#define CALL_END "</tool_call>"
#define PYTHON_TAG "<|python_tag|>"

typedef enum { OPENING, REASONING, ANSWER, CONTENT, BEFORE_OBJECT, OBJECT, AFTER_OBJECT } stage;

struct ls_reply {
    ls_reply_form form;
    void (*take)(void *context, const ls_reply_part *);
    void *context;
    stage stage;
    ls_buffer text;
    /* Offsets in `text`. What lies between the first two is held back. */
    size_t given, read, object_begin, object_end;
    size_t depth;
    bool in_string, is_escaped;
    json_t *calls; /* [name, arguments] of each that the rest of the text has yet to confirm */
    bool follows_markup, has_content, is_last;
};

static bool is_one_of(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static bool is_blank(char byte) {
    return is_one_of(byte, " \t\r\n");
}

static size_t past_blanks(ls_span text, size_t offset) {
    while (offset < text.bytes && is_blank(text.text[offset]))
        offset++;
    return offset;
}

static bool has(ls_span text, const char *word) {
    return text.bytes && memmem(text.text, text.bytes, word, strlen(word));
}

static bool closes_with(ls_span text, const char *tag) {
    while (text.bytes && is_blank(text.text[text.bytes - 1]))
        text.bytes--;
    return text.bytes >= strlen(tag) &&
           has(ls_slice(text, text.bytes - strlen(tag), text.bytes), tag);
}

ls_reply_form ls_reply_form_of(ls_span template_source, ls_span prompt) {
    ls_reply_form form = {0};
    /* GLM and Qwen3-Coder have the same tag, with other markup than JSON inside. */
    if (has(template_source, CALL) && !has(template_source, "<arg_key>") &&
        !has(template_source, "<function="))
        form.calls = LS_HERMES_CALLS;
    else if (has(template_source, "ipython") && has(template_source, "\"parameters\""))
        form.calls = LS_LLAMA_CALLS;
    form.may_reason = (has(template_source, THINK) || has(template_source, THINK_END)) &&
                      !closes_with(prompt, THINK_END);
    form.is_reasoning = form.may_reason && closes_with(prompt, THINK);
    return form;
}

/* Reads the JSON value at *offset and moves past it. Integers may have any length. */
static json_t *read_value(ls_span text, size_t *offset) {
    json_error_t error;
    json_t *value = json_loadb(text.text + *offset, text.bytes - *offset,
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL |
                                   JSON_ALLOW_NUL,
                               &error);
    *offset += (size_t)error.position;
    return value;
}

static ls_span text_of(const json_t *string) {
    return (ls_span){json_string_value(string), json_string_length(string)};
}

static bool is_json_object(ls_span text) {
    size_t end = 0;
    json_t *value = read_value(text, &end);
    bool is_object = json_is_object(value) && past_blanks(text, end) == text.bytes;
    json_decref(value);
    return is_object;
}

/* The members of a valid object, each as a string: its own if it is one, otherwise its source. */
static json_t *spell_members(ls_span object) {
    json_t *members = json_object();
    for (size_t offset = past_blanks(object, 1); offset < object.bytes - 1;) {
        json_t *key = read_value(object, &offset);
        size_t begin = offset = past_blanks(object, past_blanks(object, offset) + 1);
        json_t *value = read_value(object, &offset);
        json_object_set_new(members, json_string_value(key),
                            json_is_string(value)
                                ? json_incref(value)
                                : json_stringn(object.text + begin, offset - begin));
        json_decref(key);
        json_decref(value);
        offset = past_blanks(object, offset) + 1;
    }
    return members;
}

/* Keeps the object that has just ended if it is a call. */
static bool note_call(ls_reply *reply) {
    ls_span source = ls_slice(ls_contents(&reply->text), reply->object_begin, reply->object_end);
    json_t *object = read_value(source, &(size_t){0}), *name = json_object_get(object, "name");
    bool is_call = json_string_length(name) > 0;
    if (is_call) {
        json_t *members = spell_members(source);
        json_t *arguments = json_object_get(members, "arguments");
        arguments = arguments ? arguments : json_object_get(members, "parameters");
        /* With no tag around it, a name alone is an answer in JSON. */
        is_call = arguments ? is_json_object(text_of(arguments))
                            : reply->form.calls == LS_HERMES_CALLS && json_object_size(object) == 1;
        if (is_call)
            json_array_append_new(
                reply->calls,
                json_pack("[Oo]", name, arguments ? json_incref(arguments) : json_string("{}")));
        json_decref(members);
    }
    json_decref(object);
    return is_call;
}

/* Whether the unread text begins with a tag. It is too early to say while it may yet do so. */
typedef enum { NO, YES, TOO_EARLY } match;

static ls_span unread(const ls_reply *reply) {
    return ls_slice(ls_contents(&reply->text), reply->read, reply->text.bytes);
}

static match comes_next(const ls_reply *reply, const char *tag) {
    if (ls_begins_with(unread(reply), ls_span_of(tag)))
        return YES;
    return !reply->is_last && ls_begins_with(ls_span_of(tag), unread(reply)) ? TOO_EARLY : NO;
}

static void skip_blanks(ls_reply *reply) {
    reply->read = past_blanks(ls_contents(&reply->text), reply->read);
}

static void give_text(ls_reply *reply, size_t end) {
    ls_span text = ls_slice(ls_contents(&reply->text), reply->given, end);
    if (!text.bytes)
        return;
    reply->given = end;
    /* Between two stretches of content, the white space after a call keeps their words apart. */
    size_t blank_bytes = reply->follows_markup ? past_blanks(text, 0) : 0;
    if (blank_bytes == text.bytes)
        return;
    ls_reply_part part = {.kind = reply->stage == REASONING ? LS_REASONING : LS_CONTENT,
                          .text = ls_slice(text, reply->has_content ? 0 : blank_bytes, text.bytes)};
    reply->follows_markup = false;
    reply->has_content |= part.kind == LS_CONTENT;
    reply->take(reply->context, &part);
}

/* Drops what is held and `tag_bytes` more. Like the steps below, returns whether to go on. */
static bool pass_markup(ls_reply *reply, size_t tag_bytes, stage next) {
    reply->given = reply->read += tag_bytes;
    reply->follows_markup = true;
    reply->stage = next;
    return true;
}

static bool give_calls(ls_reply *reply, size_t tag_bytes) {
    for (size_t i = 0; i < json_array_size(reply->calls); i++) {
        const json_t *call = json_array_get(reply->calls, i);
        reply->take(reply->context, &(ls_reply_part){LS_CALL, text_of(json_array_get(call, 1)),
                                                     text_of(json_array_get(call, 0))});
    }
    json_array_clear(reply->calls);
    return pass_markup(reply, tag_bytes, CONTENT);
}

/* What is held turns out to be content. Of it, only the white space at its end is read again. */
static bool give_up_calls(ls_reply *reply) {
    json_array_clear(reply->calls);
    while (reply->read > reply->given && is_blank(reply->text.text[reply->read - 1]))
        reply->read--;
    reply->stage = CONTENT;
    give_text(reply, reply->read);
    return true;
}

/* Gives the text before `tag`, and holds back white space that the tag may follow. */
static bool give_until(ls_reply *reply, const char *tag) {
    size_t end = reply->given;
    match found;
    for (; (found = comes_next(reply, tag)) == NO && unread(reply).bytes; reply->read++)
        if (!is_blank(*unread(reply).text))
            end = reply->read + 1;
    give_text(reply, found == NO ? reply->read : end);
    return found == YES;
}

static bool read_opening(ls_reply *reply) {
    skip_blanks(reply);
    match found = comes_next(reply, THINK);
    if (found == NO)
        reply->stage = ANSWER;
    return found == YES ? pass_markup(reply, strlen(THINK), REASONING) : found == NO;
}

static bool read_answer(ls_reply *reply) {
    reply->stage = CONTENT;
    if (reply->form.calls != LS_LLAMA_CALLS)
        return true;
    skip_blanks(reply);
    match found = comes_next(reply, PYTHON_TAG);
    reply->read += found == YES ? strlen(PYTHON_TAG) : 0;
    reply->stage = found == TOO_EARLY ? ANSWER : BEFORE_OBJECT;
    return found != TOO_EARLY;
}

static bool read_content(ls_reply *reply) {
    if (reply->form.calls == LS_HERMES_CALLS) {
        if (!give_until(reply, CALL))
            return false;
        reply->read += strlen(CALL);
        reply->stage = BEFORE_OBJECT;
        return true;
    }
    skip_blanks(reply);
    if (unread(reply).bytes || !reply->follows_markup)
        give_text(reply, reply->read = reply->text.bytes);
    return false;
}

static bool read_before_object(ls_reply *reply) {
    skip_blanks(reply);
    match found = comes_next(reply, "{");
    if (found == NO) /* The calls may end with their separator. */
        return !unread(reply).bytes && json_array_size(reply->calls) ? give_calls(reply, 0)
                                                                     : give_up_calls(reply);
    if (found == YES) {
        reply->object_begin = reply->read;
        reply->depth = 0;
        reply->in_string = reply->is_escaped = false;
        reply->stage = OBJECT;
    }
    return found == YES;
}

/* Finds the object's end, or a byte that JSON does not allow there. Jansson judges the rest. */
static bool read_object(ls_reply *reply) {
    for (; unread(reply).bytes; reply->read++) {
        char byte = *unread(reply).text;
        if (reply->in_string) {
            if ((unsigned char)byte < ' ')
                return give_up_calls(reply);
            reply->in_string = reply->is_escaped || byte != '"';
            reply->is_escaped = !reply->is_escaped && byte == '\\';
        } else if (byte == '}' && --reply->depth == 0) {
            reply->object_end = ++reply->read;
            reply->stage = AFTER_OBJECT;
            return note_call(reply) || give_up_calls(reply);
        } else if (is_blank(byte) || is_one_of(byte, "{}[]\":,+-.0123456789Etruefalsn")) {
            reply->in_string = byte == '"';
            reply->depth += byte == '{';
        } else {
            return give_up_calls(reply);
        }
    }
    return reply->is_last && give_up_calls(reply);
}

static bool read_after_object(ls_reply *reply) {
    bool has_tags = reply->form.calls == LS_HERMES_CALLS;
    const char *closing = has_tags ? CALL_END : ";";
    skip_blanks(reply);
    match found = comes_next(reply, closing);
    if (found == TOO_EARLY)
        return false;
    if (found == NO) /* The text may end before the closing tag does. */
        return ls_begins_with(ls_span_of(closing), unread(reply))
                   ? give_calls(reply, unread(reply).bytes)
                   : give_up_calls(reply);
    if (has_tags)
        return give_calls(reply, strlen(closing));
    reply->read += strlen(closing);
    reply->stage = BEFORE_OBJECT;
    return true;
}

static bool read_reasoning(ls_reply *reply) {
    return give_until(reply, THINK_END) && pass_markup(reply, strlen(THINK_END), ANSWER);
}

void ls_reply_push(ls_reply *reply, ls_span text, bool last) {
    static bool (*const steps[])(ls_reply *) = {
        [OPENING] = read_opening,
        [REASONING] = read_reasoning,
        [ANSWER] = read_answer,
        [CONTENT] = read_content,
        [BEFORE_OBJECT] = read_before_object,
        [OBJECT] = read_object,
        [AFTER_OBJECT] = read_after_object,
    };
    if (text.bytes)
        ls_append(&reply->text, text);
    reply->is_last = last;
    while (steps[reply->stage](reply))
        ;
    if (reply->given == reply->text.bytes)
        reply->given = reply->read = reply->text.bytes = 0;
}

ls_reply *ls_reply_create(ls_reply_form form, void (*take)(void *context, const ls_reply_part *),
                          void *context) {
    ls_reply *reply = ls_alloc(1, sizeof *reply);
    *reply = (ls_reply){.form = form, .take = take, .context = context, .calls = json_array()};
    reply->stage = form.is_reasoning ? REASONING : form.may_reason ? OPENING : ANSWER;
    reply->follows_markup = form.is_reasoning;
    return reply;
}

void ls_reply_destroy(ls_reply *reply) {
    if (!reply)
        return;
    json_decref(reply->calls);
    free(reply->text.text);
    free(reply);
}
