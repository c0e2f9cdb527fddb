/* Gives masks.py the matcher's calls, which the library does not export. */
#include "text/grammar/matcher.h"

/* Naming the public calls links them into the module. */
const struct {
    __typeof__(ls_tokenizer_open) *open;
    __typeof__(ls_grammar_from_json_schema) *from_json_schema;
} public_calls = {ls_tokenizer_open, ls_grammar_from_json_schema};

ls_grammar_matcher *start(const ls_grammar *grammar, int32_t end_token) {
    return ls_grammar_matcher_create(grammar, &end_token, 1);
}

bool fill_mask(ls_grammar_matcher *matcher, uint32_t *mask, int vocabulary_size, ls_error *error) {
    return ls_grammar_matcher_fill_mask(matcher, mask, vocabulary_size, error);
}

bool advance(ls_grammar_matcher *matcher, int32_t token) {
    return ls_grammar_matcher_advance(matcher, token);
}

void stop(ls_grammar_matcher *matcher) {
    ls_grammar_matcher_destroy(matcher);
}
