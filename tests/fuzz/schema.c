/* Fuzzes the compiler of JSON Schemas, and the matcher. The input has two parts: a schema, and
 * bytes that choose a path through it. */
#include <stdlib.h>

#include "base/numbers.h"
#include "tests/fuzz/walk.h"
#include "text/grammar/schema/schema.h"

/* Checks that a text which the schema allows is JSON, and that the schema's negation refuses it. */
static void check_instance(const char *schema, ls_span text) {
    json_error_t problem;
    json_t *value =
        json_loadb(text.text, text.bytes,
                   JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    REQUIRE(value || json_error_code(&problem) == json_error_null_byte_in_key);
    json_decref(value);
    /* Wrapping the schema would change what $ref and $schema mean. */
    if (strchr(schema, '$') || strstr(schema, "\\u0024"))
        return;
    char *negated = ls_format("{\"not\": %s}", schema);
    ls_error error;
    ls_grammar *grammar = ls_grammar_from_json_schema(walk_tokenizer(), negated, &error);
    REQUIRE(!grammar || !grammar_matches(grammar, text));
    ls_grammar_release(grammar);
    free(negated);
}

static void walk_arguments(const char *schema_json, ls_span choices) {
    static const ls_notation notations[] = {
        {.quote = "<|call|>", .sorted_keys = true},
        {.before_key = "<a ",
         .before_value = ">",
         .after_value = "\n</a>",
         .python_constants = true},
        {.before_key = "", .before_value = "=", .separator = ", "},
    };
    json_t *schema = json_loads(schema_json, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    ls_grammar_builder *builder = ls_grammar_builder_create(walk_tokenizer());
    ls_rule rule = LS_RULE_NOTHING;
    ls_error error;
    ls_rule_arguments(builder, schema, &notations[choices.bytes % LS_COUNT(notations)], &rule,
                      &error);
    ls_grammar *grammar = ls_grammar_builder_finish(builder, rule, &error);
    ls_buffer text = {0};
    if (grammar)
        walk(grammar, choices, &text);
    free(text.text);
    ls_grammar_release(grammar);
    json_decref(schema);
}

void fuzz(ls_span input) {
    ls_span part = next_part(&input);
    char *schema = ls_format("%.*s", (int)part.bytes, part.text);
    ls_error error;
    ls_buffer text = {0};
    ls_grammar *grammar = ls_grammar_from_json_schema(walk_tokenizer(), schema, &error);
    if (!grammar)
        check_error(&error);
    else if (walk(grammar, input, &text))
        check_instance(schema, ls_contents(&text));
    else
        walk_arguments(schema, input);
    ls_grammar_release(grammar);
    free(text.text);
    free(schema);
}
