/* Finds added tokens, such as <|im_end|>, in a text. A byte is "tainted" if it came from a request
 * and not from the chat template; control tokens must not match such bytes. */
#include "text/tokenizer/added.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/taint.h"
#include "text/tokenizer/recent.h"

void ls_added_insert(ls_added_set *set, ls_added_token token) {
    set->tokens = ls_reserve(set->tokens, &set->capacity, set->count + 1, sizeof token);
    set->tokens[set->count++] = token;
    set->is_first_byte[(uint8_t)token.content.text[0]] = true;
}

static int compare_contents(const void *a, const void *b) {
    const ls_buffer *left = &((const ls_added_token *)a)->content;
    const ls_buffer *right = &((const ls_added_token *)b)->content;
    int order = memcmp(left->text, right->text, LS_MIN(left->bytes, right->bytes));
    return order ? order : (left->bytes > right->bytes) - (left->bytes < right->bytes);
}

void ls_added_sort(ls_added_set *set) {
    if (set->count)
        qsort(set->tokens, set->count, sizeof *set->tokens, compare_contents);
}

void ls_added_free(ls_added_set *set) {
    for (size_t i = 0; i < set->count; i++)
        free(set->tokens[i].content.text);
    free(set->tokens);
}

/* Binary search: returns the first token in [low, high) whose byte at index `depth` is at least
 * `byte`. All tokens in the range must share their first `depth` bytes. */
static const ls_added_token *lower_bound(const ls_added_token *low, const ls_added_token *high,
                                         size_t depth, int byte) {
    while (low < high) {
        const ls_added_token *middle = low + (high - low) / 2;
        if (middle->content.bytes <= depth || (uint8_t)middle->content.text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Returns the longest token that matches at offset `begin`, or NULL. A control token does not count
 * if any of the matched bytes is tainted. The sorted list serves as a trie: each byte of the text
 * narrows the range of candidates. */
static const ls_added_token *longest_match(const ls_added_set *set, const ls_added_search *search,
                                           size_t begin) {
    ls_span text = ls_slice(search->text, begin, search->text.bytes);
    const ls_added_token *low = set->tokens, *high = low + set->count, *longest = NULL;
    for (size_t depth = 0; depth < text.bytes && low < high; depth++) {
        low = lower_bound(low, high, depth, (uint8_t)text.text[depth]);
        high = lower_bound(low, high, depth, (uint8_t)text.text[depth] + 1);
        if (low == high || low->content.bytes != depth + 1)
            continue;
        bool injected = search->taint && search->is_control[low->id] &&
                        ls_any_tainted(search->taint + begin, depth + 1);
        if (!injected)
            longest = low;
    }
    return longest;
}

/* Implements \w as Unicode's report on regular expressions (UTS 18) defines it. */
static bool is_word_character(int32_t character) {
    /* The zero-width joiners, and enclosed letters, which are alphabetic symbols. */
    static const ls_code_range other_word_characters[] = {{0x200c, 0x200d},
                                                          {0x24b6, 0x24e9},
                                                          {0x1f130, 0x1f149},
                                                          {0x1f150, 0x1f169},
                                                          {0x1f170, 0x1f189}};
    /* utf8proc may not know the characters that Unicode 15 and 16 added. */
    const char *recent_category = ls_recent_category(character);
    if (recent_category)
        return recent_category[0] == 'L' || recent_category[0] == 'M' ||
               strcmp(recent_category, "Nd") == 0;
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC ||
           ls_character_set_contains(
               (ls_character_set){other_word_characters, LS_COUNT(other_word_characters)},
               character);
}

/* Returns whether a word character comes directly before `begin` or at `end`. */
static bool touches_word(ls_span text, size_t begin, size_t end) {
    return (begin > 0 && is_word_character(ls_previous_character(text, &begin))) ||
           (end < text.bytes && is_word_character(ls_next_character(text, &end)));
}

/* Returns where the white space that ends at `offset` starts, going back no further than
 * `limit`. */
static size_t skip_space_left(ls_span text, size_t offset, size_t limit) {
    size_t probe = offset;
    while (probe > limit &&
           ls_character_set_contains(ls_white_space, ls_previous_character(text, &probe)))
        offset = probe;
    return offset;
}

/* Returns where the white space that starts at `offset` ends. */
static size_t skip_space_right(ls_span text, size_t offset) {
    size_t probe = offset;
    while (probe < text.bytes &&
           ls_character_set_contains(ls_white_space, ls_next_character(text, &probe)))
        offset = probe;
    return offset;
}

const ls_added_token *ls_added_next(const ls_added_set *set, ls_added_search *search,
                                    ls_match *plain) {
    ls_span text = search->text;
    size_t consumed = search->consumed;
    for (size_t begin = search->search_offset, end; set->count && begin < text.bytes; begin = end) {
        const ls_added_token *token = set->is_first_byte[(uint8_t)text.text[begin]]
                                          ? longest_match(set, search, begin)
                                          : NULL;
        end = begin + (token ? token->content.bytes : 1);
        if (!token || (token->single_word && touches_word(text, begin, end)))
            continue;
        if (token->strips_left)
            begin = skip_space_left(text, begin, consumed);
        /* As in the tokenizers library, matching resumes inside the stripped space. */
        search->search_offset = end;
        search->consumed =
            token->strips_right ? skip_space_right(text, LS_MAX(end, consumed)) : end;
        /* Skip a match that lies wholly within the space that the previous token stripped. */
        if (token->strips_left && search->consumed <= consumed) {
            search->consumed = consumed;
            continue;
        }
        *plain = (ls_match){consumed, LS_MAX(begin, consumed)};
        return token;
    }
    *plain = (ls_match){consumed, text.bytes};
    return NULL;
}
