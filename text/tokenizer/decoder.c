#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/unicode.h"

/* In this order, the components come to the same as decoding each token alone. */
enum { NOTHING, MARKS, BYTE_FALLBACK, FUSE, STRIP, BYTE_LEVEL };

static bool enter(ls_decoder *decoder, int stage, bool may_follow, ls_error *error) {
    bool in_order = may_follow && decoder->stage < stage;
    decoder->stage = stage;
    return in_order || ls_fail(error, "not supported at this place in a Sequence");
}

static bool set_mark(ls_decoder *decoder, ls_span mark, ls_span meaning, ls_error *error) {
    ls_append(&decoder->mark, mark);
    ls_append(&decoder->meaning, meaning);
    return enter(decoder, MARKS, true, error) &&
           (mark.bytes || ls_fail(error, "there is nothing to replace"));
}

static bool read_replace(void *decoder, json_t *component, ls_error *error) {
    ls_span mark, meaning;
    if (json_object_get(json_object_get(component, "pattern"), "Regex"))
        return ls_fail(error, "a Regex is not supported");
    return ls_unpack(component, error, "{s:{s:s%}, s:s%}", "pattern", "String", &mark.text,
                     &mark.bytes, "content", &meaning.text, &meaning.bytes) &&
           set_mark(decoder, mark, meaning, error);
}

static bool read_metaspace(void *target, json_t *component, ls_error *error) {
    ls_decoder *decoder = target;
    const char *scheme = ls_string_span(json_object_get(component, "prepend_scheme")).text;
    decoder->drops_first_marks = strcmp(scheme, "never") != 0;
    return set_mark(decoder, ls_string_span(json_object_get(component, "replacement")),
                    ls_span_of(" "), error);
}

static bool read_byte_fallback(void *target, json_t *component, ls_error *error) {
    (void)component;
    ls_decoder *decoder = target;
    decoder->byte_fallback = true;
    return enter(decoder, BYTE_FALLBACK, true, error);
}

static bool read_fuse(void *decoder, json_t *component, ls_error *error) {
    (void)component;
    return enter(decoder, FUSE, true, error);
}

/* After Fuse it strips the start of the whole text, which is not generated text. */
static bool read_strip(void *target, json_t *component, ls_error *error) {
    ls_decoder *decoder = target;
    json_int_t from_end;
    ls_span content;
    if (!ls_unpack(component, error, "{s:I, s:I, s:s%}", "stop", &from_end, "start",
                   &decoder->strip_count, "content", &content.text, &content.bytes))
        return false;
    ls_append(&decoder->stripped, content);
    return (from_end == 0 || ls_fail(error, "stripping the end is not supported")) &&
           enter(decoder, STRIP, decoder->stage == FUSE, error);
}

static bool read_byte_level(void *target, json_t *component, ls_error *error) {
    (void)component;
    ls_decoder *decoder = target;
    decoder->byte_level = true;
    return enter(decoder, BYTE_LEVEL, decoder->stage == NOTHING, error);
}

bool ls_decoder_read(ls_decoder *decoder, json_t *component, ls_error *error) {
    static const ls_component kinds[] = {{"ByteFallback", read_byte_fallback},
                                         {"ByteLevel", read_byte_level},
                                         {"Fuse", read_fuse},
                                         {"Metaspace", read_metaspace},
                                         {"Replace", read_replace},
                                         {"Strip", read_strip},
                                         {0}};
    if (ls_is_absent(component))
        return ls_fail(error, "there is none, so tokens cannot be turned into text");
    return ls_read_components(component, "decoders", kinds, decoder, error);
}

void ls_decoder_free(ls_decoder *decoder) {
    free(decoder->mark.text);
    free(decoder->meaning.text);
    free(decoder->stripped.text);
}

static bool names_a_byte(ls_span spelling) {
    const uint8_t *text = (const uint8_t *)spelling.text;
    return spelling.bytes == 6 && ls_begins_with(spelling, ls_span_of("<0x")) &&
           isxdigit(text[3]) && isxdigit(text[4]) && text[5] == '>';
}

void ls_decode_spelling(const ls_decoder *decoder, ls_span spelling, bool first, ls_buffer *bytes) {
    if (decoder->byte_level && ls_unspell_bytes(spelling, bytes))
        return;
    if (decoder->byte_fallback && names_a_byte(spelling)) {
        char digits[] = {spelling.text[3], spelling.text[4], '\0'};
        char byte = (char)strtol(digits, NULL, 16);
        ls_append(bytes, (ls_span){&byte, 1});
        return;
    }
    ls_span mark = ls_contents(&decoder->mark);
    ls_span meaning =
        first && decoder->drops_first_marks ? ls_span_of("") : ls_contents(&decoder->meaning);
    while (spelling.bytes) {
        bool marked = mark.bytes && ls_begins_with(spelling, mark);
        ls_append(bytes, marked ? meaning : ls_slice(spelling, 0, 1));
        spelling = ls_slice(spelling, marked ? mark.bytes : 1, spelling.bytes);
    }
}

ls_span ls_decoder_strip(const ls_decoder *decoder, ls_span text) {
    ls_span front = ls_contents(&decoder->stripped);
    for (json_int_t n = 0; n < decoder->strip_count && front.bytes && ls_begins_with(text, front);
         n++)
        text = ls_slice(text, front.bytes, text.bytes);
    return text;
}
