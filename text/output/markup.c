/* Matches patterns against streamed text, by backtracking over their few alternatives. */
#include "text/output/markup.h"

#include <ctype.h>

#include "base/numbers.h"

static bool is_literal(char byte) {
    return (unsigned char)byte >= ' ' || ls_is_json_space(byte);
}

size_t ls_markup_literal_bytes(const char *pattern) {
    size_t bytes = 0;
    while (is_literal(pattern[bytes]))
        bytes++;
    return bytes;
}

ls_span ls_marker_of(const char *pattern) {
    size_t bytes = 0;
    while ((unsigned char)pattern[bytes] > ' ')
        bytes++;
    return (ls_span){pattern, bytes};
}

const char *ls_skip_alternative(const char *pattern) {
    for (int depth = 0; depth || (*pattern != LS_AT_OR && *pattern != LS_AT_GROUP_END); pattern++) {
        depth += *pattern == LS_AT_EITHER || *pattern == LS_AT_TOLERATED;
        depth -= *pattern == LS_AT_GROUP_END;
    }
    return pattern + 1;
}

ls_spelling ls_spell_markup(const char *pattern) {
    ls_spelling spelling = {""};
    for (size_t bytes = 0; pattern && *pattern;) {
        char element = *pattern++;
        if (element == LS_AT_OR || element == LS_AT_TOLERATED)
            pattern = ls_skip_alternative(pattern);
        else if (element == LS_AT_WORD || element == LS_AT_DIGITS)
            spelling.text[bytes++] = '0';
        else if (is_literal(element) || element == LS_AT_NAME || element == LS_AT_KEY)
            spelling.text[bytes++] = element;
    }
    return spelling;
}

const char *ls_split_spelling(ls_spelling *spelling, char placeholder) {
    char *found = strchr(spelling->text, placeholder);
    *found = '\0';
    return found + 1;
}

ls_outcome ls_match_literal(ls_span literal, ls_span text) {
    if (memcmp(literal.text, text.text, LS_MIN(literal.bytes, text.bytes)) != 0)
        return LS_NO_MATCH;
    return text.bytes >= literal.bytes ? LS_MATCH : LS_PARTIAL;
}

static bool ends_name(char byte) {
    return (unsigned char)byte <= ' ' || ls_is_one_of(byte, "<>\"[({:");
}

/* Tells whether `byte` belongs to the run that the pattern's first element matches. */
static bool continues_run(const char *pattern, char byte) {
    switch (*pattern) {
    case LS_AT_NAME:
        return !ends_name(byte);
    case LS_AT_KEY:
        return (unsigned char)byte >= ' ' && byte != pattern[1];
    case LS_AT_WORD:
        return isalnum((unsigned char)byte);
    case LS_AT_DIGITS:
        return isdigit((unsigned char)byte);
    default:
        return ls_is_json_space(byte);
    }
}

/* Matches a name, a key, a word, digits or white space. Only white space may be empty. */
static ls_outcome match_run(const char *pattern, ls_span text, bool at_end, size_t *bytes) {
    for (*bytes = 0; *bytes < text.bytes && continues_run(pattern, text.text[*bytes]); ++*bytes)
        if (*bytes == LS_MAX_MARKUP_RUN)
            return LS_NO_MATCH;
    bool is_space = ls_is_json_space(*pattern);
    if (*bytes == text.bytes && !(is_space && at_end))
        return LS_PARTIAL;
    return *bytes || is_space ? LS_MATCH : LS_NO_MATCH;
}

/* Matches the longest of the names that the text begins with. */
static ls_outcome match_offered_name(char *const *names, ls_span text, size_t *bytes) {
    *bytes = 0;
    for (; *names; names++) {
        ls_span name = ls_span_of(*names);
        if (ls_match_literal(name, text) == LS_NO_MATCH)
            continue;
        if (text.bytes <= name.bytes)
            return LS_PARTIAL;
        if (ends_name(text.text[name.bytes]))
            *bytes = LS_MAX(*bytes, name.bytes);
    }
    return *bytes ? LS_MATCH : LS_NO_MATCH;
}

/* Matches the pattern's first element, which is not part of a group's syntax, after the
 * `captures->bytes` that have been matched. */
static ls_outcome match_element(const char *pattern, const ls_markup_input *input,
                                ls_captures *captures) {
    ls_span rest = ls_slice(input->text, captures->bytes, input->text.bytes);
    ls_outcome found = LS_MATCH;
    size_t bytes = 0;
    if (*pattern == LS_AT_ID) {
        captures->id.text = rest.text;
    } else if (*pattern == LS_AT_ID_END) {
        captures->id.bytes = (size_t)(rest.text - captures->id.text);
    } else if (*pattern == LS_AT_END) {
        found = rest.bytes ? LS_NO_MATCH : input->at_end ? LS_MATCH : LS_PARTIAL;
    } else if (*pattern == LS_AT_NAME && input->tool_names) {
        found = match_offered_name(input->tool_names, rest, &bytes);
    } else if ((unsigned char)*pattern <= ' ') {
        found = match_run(pattern, rest, input->at_end, &bytes);
    } else {
        bytes = 1;
        found = ls_match_literal((ls_span){pattern, 1}, rest);
    }
    if (*pattern == LS_AT_NAME)
        captures->name = ls_slice(rest, 0, bytes);
    if (*pattern == LS_AT_KEY)
        captures->key = ls_slice(rest, 0, bytes);
    captures->bytes += bytes;
    return found;
}

static ls_outcome match_rest(const char *pattern, const ls_markup_input *input,
                             ls_captures *captures);

/* Matches the rest of a pattern from just inside a group. The first alternative is preferred, so
 * the second is not tried while more text could still complete the first. */
static ls_outcome match_group(const char *pattern, const ls_markup_input *input,
                              ls_captures *captures) {
    ls_captures before = *captures;
    ls_outcome first = match_rest(pattern, input, captures);
    if (first == LS_MATCH || (first == LS_PARTIAL && !input->at_end))
        return first;
    *captures = before;
    ls_outcome second = match_rest(ls_skip_alternative(pattern), input, captures);
    return second == LS_NO_MATCH ? first : second;
}

static ls_outcome match_rest(const char *pattern, const ls_markup_input *input,
                             ls_captures *captures) {
    ls_outcome found = LS_MATCH;
    while (*pattern && found == LS_MATCH) {
        if (*pattern == LS_AT_EITHER || *pattern == LS_AT_TOLERATED)
            return match_group(pattern + 1, input, captures);
        if (*pattern == LS_AT_OR)
            pattern = ls_skip_alternative(pattern + 1);
        else if (*pattern == LS_AT_GROUP_END)
            pattern++;
        else
            found = match_element(pattern++, input, captures);
    }
    return found;
}

ls_outcome ls_match_markup(const char *pattern, ls_markup_input input, ls_captures *captures) {
    ls_span none = ls_slice(input.text, 0, 0);
    *captures = (ls_captures){.name = none, .key = none, .id = none};
    return match_rest(pattern, &input, captures);
}
