/* Reads and applies the "decoder" of a tokenizer.json. A "marker" is the string that stands for a
 * space in the vocabulary, usually U+2581. Each type of decoder component has a "stage", which is
 * its place in the one order that is supported. */
#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>

#include "text/tokenizer/components.h"
#include "text/unicode.h"

/* The order in which decoder components must appear. In this order, decoding each token on its own
 * gives the same text as decoding them together, which streaming needs. */
enum { STAGE_NONE, STAGE_REPLACE, STAGE_BYTE_FALLBACK, STAGE_FUSE, STAGE_STRIP, STAGE_BYTE_LEVEL };

/* Records that a component of `stage` comes next. Fails if that is out of order, or if the
 * component's own condition on its predecessor, `may_follow`, is false. */
static bool enter_stage(ls_decoder *decoder, int stage, bool may_follow, ls_error *error) {
    bool in_order = may_follow && decoder->stage < stage;
    decoder->stage = stage;
    return in_order || ls_fail(error, "not supported at this place in a Sequence");
}

/* Makes `marker` decode to `replacement`, for a Replace or a Metaspace component. */
static bool set_replacement(ls_decoder *decoder, ls_span marker, ls_span replacement,
                            ls_error *error) {
    ls_append(&decoder->marker, marker);
    ls_append(&decoder->replacement, replacement);
    if (!enter_stage(decoder, STAGE_REPLACE, true, error))
        return false;
    return marker.bytes || ls_fail(error, "the string to replace is missing or empty");
}

static bool read_replace(void *decoder, ls_fields *component) {
    json_t *pattern = ls_field(component, "pattern");
    if (json_object_get(pattern, "Regex"))
        return ls_fail(component->error, "a Regex is not supported");
    ls_span marker = ls_string_span(json_object_get(pattern, "String"));
    ls_span replacement = ls_field_required_span(component, "content");
    return !component->failed && set_replacement(decoder, marker, replacement, component->error);
}

static bool read_metaspace(void *target, ls_fields *component) {
    ls_decoder *decoder = target;
    const char *scheme = ls_string_span(ls_field(component, "prepend_scheme")).text;
    decoder->drops_first_token_markers = strcmp(scheme, "never") != 0;
    ls_span marker = ls_string_span(ls_field(component, "replacement"));
    return set_replacement(decoder, marker, ls_span_of(" "), component->error);
}

static bool read_byte_fallback(void *target, ls_fields *component) {
    ls_decoder *decoder = target;
    decoder->byte_fallback = true;
    return enter_stage(decoder, STAGE_BYTE_FALLBACK, true, component->error);
}

/* Fuse joins the tokens into one text, which happens here anyway, so only its place is checked. */
static bool read_fuse(void *decoder, ls_fields *component) {
    return enter_stage(decoder, STAGE_FUSE, true, component->error);
}

/* Strip is supported only after Fuse, where it applies once to the start of the whole text. It then
 * never affects generated text, which continues a prompt. */
static bool read_strip(void *target, ls_fields *component) {
    ls_decoder *decoder = target;
    ls_field_required(component, "stop");
    ls_field_required(component, "start");
    int count_at_end = ls_field_int(component, "stop", 0, 0, INT_MAX);
    decoder->strip_count = ls_field_int(component, "start", 0, 0, INT_MAX);
    ls_append(&decoder->strip_prefix, ls_field_required_span(component, "content"));
    if (count_at_end)
        ls_fields_fail(component, "stripping the end is not supported");
    return !component->failed &&
           enter_stage(decoder, STAGE_STRIP, decoder->stage == STAGE_FUSE, component->error);
}

static bool read_byte_level(void *target, ls_fields *component) {
    ls_decoder *decoder = target;
    decoder->byte_level = true;
    return enter_stage(decoder, STAGE_BYTE_LEVEL, decoder->stage == STAGE_NONE, component->error);
}

bool ls_decoder_read(ls_decoder *decoder, json_t *component, ls_error *error) {
    static const ls_component_reader readers[] = {{"ByteFallback", read_byte_fallback},
                                                  {"ByteLevel", read_byte_level},
                                                  {"Fuse", read_fuse},
                                                  {"Metaspace", read_metaspace},
                                                  {"Replace", read_replace},
                                                  {"Strip", read_strip},
                                                  {0}};
    if (ls_is_absent(component))
        return ls_fail(error, "the section is missing, so tokens cannot be turned into text");
    return ls_read_components(component, "decoders", readers, decoder, error);
}

void ls_decoder_free(ls_decoder *decoder) {
    free(decoder->marker.text);
    free(decoder->replacement.text);
    free(decoder->strip_prefix.text);
}

/* Returns whether the vocabulary string has the form <0x41>. */
static bool is_byte_token(ls_span token_string) {
    const uint8_t *text = (const uint8_t *)token_string.text;
    return token_string.bytes == 6 && ls_begins_with(token_string, ls_span_of("<0x")) &&
           isxdigit(text[3]) && isxdigit(text[4]) && text[5] == '>';
}

void ls_decode_token_string(const ls_decoder *decoder, ls_span token_string, bool first,
                            ls_buffer *bytes) {
    if (decoder->byte_level && ls_byte_level_decode(token_string, bytes))
        return;
    if (decoder->byte_fallback && is_byte_token(token_string)) {
        char digits[] = {token_string.text[3], token_string.text[4], '\0'};
        char byte = (char)strtol(digits, NULL, 16);
        ls_append(bytes, (ls_span){&byte, 1});
        return;
    }
    ls_span marker = ls_contents(&decoder->marker);
    ls_span replacement = first && decoder->drops_first_token_markers
                              ? ls_span_of("")
                              : ls_contents(&decoder->replacement);
    while (token_string.bytes) {
        bool at_marker = marker.bytes && ls_begins_with(token_string, marker);
        ls_append(bytes, at_marker ? replacement : ls_slice(token_string, 0, 1));
        token_string = ls_slice(token_string, at_marker ? marker.bytes : 1, token_string.bytes);
    }
}

ls_span ls_decoder_strip(const ls_decoder *decoder, ls_span text) {
    ls_span prefix = ls_contents(&decoder->strip_prefix);
    for (int i = 0; i < decoder->strip_count && prefix.bytes && ls_begins_with(text, prefix); i++)
        text = ls_slice(text, prefix.bytes, text.bytes);
    return text;
}
