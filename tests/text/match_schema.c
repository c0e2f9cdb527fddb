/* Compiles JSON Schemas for the Python tests. Each line of input is a JSON object, with "schema" as
 * text, and gets one line of output: an "error", or else
 *
 *   "matches", which says of each of "texts" whether the grammar matches it,
 *   "samples", with as many random texts from the grammar as "samples" asks for, or fewer,
 *   "seconds", which the compiler took.
 *
 * With a "notation", which has the fields of ls_notation, the schema is of a tool's arguments. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/fields.h"
#include "tests/support/suite.h"
#include "tests/text/grammar_fixture.h"
#include "text/grammar/schema/schema.h"

enum { BYTE_TOKENS = 256, MAX_SAMPLE_BYTES = 3000 };

static ls_grammar *compile(const ls_tokenizer *tokenizer, json_t *job, ls_error *error) {
    const char *text = json_string_value(json_object_get(job, "schema"));
    ls_fields fields = {.object = json_object_get(job, "notation"), .error = error};
    if (!fields.object)
        return ls_grammar_from_json_schema(tokenizer, text, error);
    ls_notation notation = {ls_field_text(&fields, "quote", NULL),
                            ls_field_text(&fields, "before_key", NULL),
                            ls_field_text(&fields, "before_value", NULL),
                            ls_field_text(&fields, "after_value", NULL),
                            ls_field_text(&fields, "separator", NULL),
                            ls_field_flag(&fields, "python_constants", false),
                            ls_field_flag(&fields, "sorted_keys", false)};
    json_t *schema = json_loads(text, JSON_DECODE_ANY, NULL);
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule rule;
    bool compiled = ls_rule_arguments(builder, schema, &notation, &rule, error);
    json_decref(schema);
    if (compiled)
        return ls_grammar_builder_finish(builder, rule, error);
    ls_grammar_builder_destroy(builder);
    return NULL;
}

/* Returns an allowed byte, or -1 if there is none. Punctuation is likely, so that values end. */
static int random_byte(const uint32_t *mask) {
    int chosen = -1, total = 0;
    for (int byte = 0; byte < BYTE_TOKENS; byte++)
        if (mask[byte / 32] >> byte % 32 & 1) {
            int weight = byte == '"'                         ? 400
                         : byte && strchr("]},ab09.@", byte) ? 80
                         : byte < 0x80                       ? 10
                                                             : 1;
            total += weight;
            chosen = random_between(1, total) <= weight ? byte : chosen;
        }
    return chosen;
}

/* Follows the masks at random. Returns NULL if the text grows too long. */
static json_t *sample(const ls_grammar *grammar) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, NULL, 0);
    char text[MAX_SAMPLE_BYTES];
    json_t *result = NULL;
    for (size_t bytes = 0; bytes < sizeof text && !result; bytes++) {
        uint32_t mask[BYTE_TOKENS / 32];
        ls_error error;
        if (!ls_grammar_matcher_fill_mask(matcher, mask, BYTE_TOKENS, &error))
            errx(1, "%s", error.message);
        int byte = random_byte(mask);
        if (ls_grammar_matcher_may_end(matcher) && (byte < 0 || random_between(0, 5) == 0))
            result = json_stringn(text, bytes);
        else if (byte < 0 || !ls_grammar_matcher_advance(matcher, byte))
            errx(1, "the grammar has a dead end after %.*s", (int)bytes, text);
        text[bytes] = (char)byte;
    }
    ls_grammar_matcher_destroy(matcher);
    return result;
}

static json_t *run_job(const ls_tokenizer *tokenizer, json_t *job) {
    ls_error error;
    double start = ls_seconds();
    ls_grammar *grammar = compile(tokenizer, job, &error);
    double seconds = ls_seconds() - start;
    if (!grammar)
        return json_pack("{ss, sf}", "error", error.message, "seconds", seconds);
    json_t *matches = json_array(), *samples = json_array(), *text;
    size_t index;
    json_array_foreach (json_object_get(job, "texts"), index, text)
        json_array_append_new(matches,
                              json_boolean(grammar_matches(grammar, ls_string_span(text))));
    for (json_int_t left = json_integer_value(json_object_get(job, "samples")); left > 0; left--)
        json_array_append_new(samples, sample(grammar));
    ls_grammar_release(grammar);
    return json_pack("{so, so, sf}", "matches", matches, "samples", samples, "seconds", seconds);
}

int main(void) {
    ls_tokenizer *tokenizer = load_byte_level(-1);
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_t *job = json_loads(line, JSON_ALLOW_NUL, NULL), *answer = run_job(tokenizer, job);
        json_dumpf(answer, stdout, JSON_COMPACT);
        puts("");
        fflush(stdout);
        json_decref(answer);
        json_decref(job);
    }
    free(line);
    ls_tokenizer_destroy(tokenizer);
    return 0;
}
