#include "tests/fuzz/walk.h"

#include <stdlib.h>

#include "base/numbers.h"

/* The vocabulary is larger than the tokenizer's, as a model's often is. */
enum { VOCABULARY = 1024, END = VOCABULARY - 1, MAX_STEPS = 64, FORCED_TOKENS = 4 };

typedef struct {
    uint32_t words[VOCABULARY / 32];
} token_mask;

const ls_tokenizer *walk_tokenizer(void) {
    static ls_tokenizer *tokenizer;
    return tokenizer ? tokenizer : (tokenizer = load_byte_level(-1));
}

void check_error(const ls_error *error) {
    ls_span message = ls_span_of(error->message);
    REQUIRE(message.bytes && ls_utf8_valid_bytes(message) == message.bytes);
}

static bool allows(const token_mask *mask, int token) {
    return mask->words[token / 32] >> token % 32 & 1;
}

/* Returns false if the matcher has passed its limit on work, which any call may do. */
static bool fill(ls_grammar_matcher *matcher, token_mask *mask) {
    ls_error error;
    return ls_grammar_matcher_fill_mask(matcher, mask->words, VOCABULARY, &error);
}

static bool has_given_up(ls_grammar_matcher *matcher) {
    return !fill(matcher, &(token_mask){0});
}

/* Checks that the mask has exactly the tokens that the matcher takes, among every eighth one. */
static void check_mask(ls_grammar_matcher *matcher, const token_mask *mask, int first) {
    for (int token = first % 8; token < VOCABULARY; token += 8) {
        bool advanced = ls_grammar_matcher_advance(matcher, token);
        REQUIRE(advanced == allows(mask, token) || has_given_up(matcher));
        if (advanced)
            ls_grammar_matcher_roll_back(matcher, 1);
    }
    REQUIRE(ls_grammar_matcher_may_end(matcher) == allows(mask, END) || has_given_up(matcher));
}

static void check_forced_tokens(ls_grammar_matcher *matcher) {
    int32_t tokens[FORCED_TOKENS];
    int count = ls_grammar_matcher_forced_tokens(matcher, tokens, FORCED_TOKENS);
    ls_grammar_matcher *copy = ls_grammar_matcher_copy(matcher);
    for (int i = 0; i < count; i++)
        REQUIRE(ls_grammar_matcher_advance(copy, tokens[i]) || has_given_up(copy));
    ls_grammar_matcher_destroy(copy);
}

static ls_grammar_matcher *matcher_of_written_copy(const ls_grammar *grammar) {
    ls_buffer bytes = {0};
    ls_error error;
    ls_grammar_write(grammar, &bytes);
    ls_grammar *copy = ls_grammar_read(walk_tokenizer(), ls_contents(&bytes), &error);
    REQUIRE(copy);
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(copy, &(int32_t){END}, 1);
    ls_grammar_release(copy);
    free(bytes.text);
    return matcher;
}

/* Returns the byte's own token if it is allowed, and otherwise some other one. */
static int choose_token(const token_mask *mask, uint8_t choice) {
    int allowed[VOCABULARY], count = 0;
    for (int token = 0; token < VOCABULARY; token++)
        if (allows(mask, token))
            allowed[count++] = token;
    REQUIRE(count > 0); /* there are no dead ends */
    return choice < 0x80 && allows(mask, choice) ? choice : allowed[choice * 37 % count];
}

bool walk(const ls_grammar *grammar, ls_span choices, ls_buffer *text) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, &(int32_t){END}, 1);
    ls_grammar_matcher *twin = matcher_of_written_copy(grammar);
    token_mask mask, twin_mask;
    for (size_t step = 0; step < LS_MIN(choices.bytes, MAX_STEPS); step++) {
        if (!fill(matcher, &mask) || !fill(twin, &twin_mask))
            break;
        REQUIRE(!memcmp(&mask, &twin_mask, sizeof mask));
        uint8_t choice = (uint8_t)choices.text[step];
        check_mask(matcher, &mask, choice);
        check_forced_tokens(matcher);
        int token = choose_token(&mask, choice);
        if (token == END || !ls_grammar_matcher_advance(matcher, token))
            break;
        ls_tokenizer_token_bytes(walk_tokenizer(), token, text);
        REQUIRE(ls_grammar_matcher_advance(twin, token) || has_given_up(twin));
    }
    bool complete = ls_grammar_matcher_may_end(matcher) && !has_given_up(matcher);
    REQUIRE(!complete || ls_utf8_valid_bytes(ls_contents(text)) == text->bytes);
    ls_grammar_matcher_destroy(twin);
    ls_grammar_matcher_destroy(matcher);
    return complete;
}

bool may_match(const ls_grammar *grammar, ls_span text) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, NULL, 0);
    bool matches =
        ls_grammar_matcher_advance_text(matcher, text) && ls_grammar_matcher_may_end(matcher);
    matches = matches || has_given_up(matcher);
    ls_grammar_matcher_destroy(matcher);
    return matches;
}
