#include "text/chat/recognition.h"

#include <jansson.h>
#include <stdlib.h>

#include "base/fields.h"
#include "text/output/forms.h"

/* A probe's call begins at most this far before its argument. */
enum { MAX_CALL_PREFIX_BYTES = 256 };

static bool has_text(ls_span source, ls_span probe, const char *text) {
    return !text || ls_span_contains(source, ls_span_of(text)) ||
           ls_span_contains(probe, ls_span_of(text));
}

static bool has_signature(ls_span source, ls_span probe, const ls_signature signature) {
    return has_text(source, probe, signature[0]) && has_text(source, probe, signature[1]);
}

static void collect_arguments(void *arguments, const ls_reply_part *part) {
    if (part->kind == LS_PART_CALL_ARGUMENTS)
        ls_append(arguments, (ls_span){part->text, part->text_bytes});
}

/* Tells whether a reply with this text has the probe's call. Streamed calls are used because they
 * count whatever follows them. */
static bool has_probe_call(ls_tool_call_format calls, ls_span reply) {
    ls_reply_format format = {
        .tool_calls = calls, .tool_names = (char *[]){LS_PROBE_TOOL, NULL}, .streams_calls = true};
    ls_buffer text = {0};
    ls_reply_parser *parser = ls_reply_parser_create(format, collect_arguments, &text);
    ls_reply_parser_push(parser, reply.text, reply.bytes, /*last=*/true);
    ls_reply_parser_destroy(parser);
    json_t *arguments = json_loadb(ls_contents(&text).text, text.bytes, 0, NULL);
    bool found = ls_spans_equal(ls_string_span(json_object_get(arguments, "place")),
                                ls_span_of(LS_PROBE_PLACE));
    json_decref(arguments);
    free(text.text);
    return found;
}

/* Where the assistant's message begins in the rendering is not known. That matters only to forms
 * without a marker, for which each position is tried. */
static bool reads_probe(ls_tool_call_format calls, ls_span probe) {
    const char *place = memmem(probe.text, probe.bytes, LS_PROBE_PLACE, strlen(LS_PROBE_PLACE));
    size_t end = place ? (size_t)(place - probe.text) : 0;
    size_t begin = end > MAX_CALL_PREFIX_BYTES ? end - MAX_CALL_PREFIX_BYTES : 0;
    do {
        if (has_probe_call(calls, ls_slice(probe, begin, probe.bytes)))
            return true;
    } while (ls_call_forms[calls].only_at_start && ++begin < end);
    return false;
}

/* Later rows of the tables are the more specific, so the last one that fits is taken. */
ls_reply_format ls_recognise_reply_format(ls_span source, ls_span probe) {
    ls_reply_format format = {0};
    for (int i = 0; i < LS_REASONING_FORM_COUNT; i++) {
        if (has_signature(source, probe, ls_reasoning_forms[i].signature)) {
            format.reasoning = (ls_reasoning_format)i;
            format.may_reason = true;
        }
    }
    for (int i = LS_TOOL_CALLS_NONE + 1; i < LS_CALL_FORM_COUNT; i++)
        if (has_signature(source, probe, ls_call_forms[i].signature) &&
            (!probe.bytes || reads_probe((ls_tool_call_format)i, probe)))
            format.tool_calls = (ls_tool_call_format)i;
    return format;
}

/* Tells whether the text ends with the pattern's marker, apart from trailing white space. */
static bool ends_with_marker(ls_span text, const char *pattern) {
    ls_span marker = ls_marker_of(pattern);
    while (text.bytes && ls_is_json_space(text.text[text.bytes - 1]))
        text.bytes--;
    return text.bytes >= marker.bytes &&
           ls_begins_with(ls_slice(text, text.bytes - marker.bytes, text.bytes), marker);
}

ls_reply_format ls_reply_format_after(ls_reply_format format, ls_span prompt, bool continues) {
    const ls_reasoning_form *form = ls_reasoning_form_of(&format);
    if (!form)
        return format;
    /* In a series of messages, `close` ends any message, and a continued one is already content. */
    format.may_reason = form->next_message ? !continues : !ends_with_marker(prompt, form->close);
    format.starts_in_reasoning = format.may_reason && ends_with_marker(prompt, form->open);
    return format;
}
