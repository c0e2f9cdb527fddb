/* Fuzzes the compiler of regular expressions, and the matcher. The input has two parts: an
 * expression, and bytes that choose a path through it. */
#include <stdlib.h>

#include "tests/fuzz/walk.h"

/* Returns the grammar of the texts that have a match anywhere in them, or NULL. */
static ls_grammar *compile_search(const char *pattern) {
    ls_grammar_builder *builder = ls_grammar_builder_create(walk_tokenizer());
    ls_rule rule = LS_RULE_NOTHING;
    ls_error error;
    ls_rule_regex(builder, ls_span_of(pattern), LS_REGEX_SEARCH, &rule, &error);
    return ls_grammar_builder_finish(builder, rule, &error);
}

void fuzz(ls_span input) {
    ls_span part = next_part(&input);
    char *pattern = ls_format("%.*s", (int)part.bytes, part.text);
    ls_error error;
    ls_buffer text = {0};
    ls_grammar *grammar = ls_grammar_from_regex(walk_tokenizer(), pattern, &error), *search = NULL;
    if (!grammar)
        check_error(&error);
    else if (walk(grammar, input, &text) && (search = compile_search(pattern)))
        REQUIRE(may_match(search, ls_contents(&text)));
    ls_grammar_release(search);
    ls_grammar_release(grammar);
    free(text.text);
    free(pattern);
}
