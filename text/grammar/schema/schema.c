/* The entry points of the schema compiler. */
#include "text/grammar/schema/schema.h"

#include <search.h>
#include <stdlib.h>

#include "text/grammar/schema/writer.h"
#include "text/json_memory.h"

enum { MAX_SCHEMA_BYTES = 4 << 20, MAX_PARSED_BYTES = 64 << 20 };

static bool check_schema_size(ls_span text, ls_error *error) {
    if (text.bytes > MAX_SCHEMA_BYTES)
        return ls_fail(error, "the schema is larger than %s", ls_size(MAX_SCHEMA_BYTES).text);
    return ls_estimate_json_memory(text) <= MAX_PARSED_BYTES ||
           ls_fail(error, "the schema has too many values: parsing it would take more than %s",
                   ls_size(MAX_PARSED_BYTES).text);
}

json_t *ls_parse_schema(const char *text, ls_error *error) {
    if (!check_schema_size(ls_span_of(text), error))
        return NULL;
    json_error_t problem;
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    json_t *schema = json_loads(text, flags, &problem);
    if (!schema && json_error_code(&problem) == json_error_numeric_overflow)
        schema = json_loads(text, flags | JSON_DECODE_INT_AS_REAL, &problem);
    if (!schema)
        ls_error_set(error, "the schema is not valid JSON: %s, at byte %d", problem.text,
                     problem.position);
    return schema;
}

static void start_compiler(ls_schema_compiler *compiler) {
    ls_grammar_builder *builder = compiler->builder;
    compiler->any_text = ls_rule_any_text(builder, 0, LS_UNBOUNDED);
    compiler->integers = ls_all_integers(builder);
    compiler->anything = ls_schema_alloc(compiler, 1, sizeof(ls_subschema));
    compiler->nothing = ls_schema_alloc(compiler, 1, sizeof(ls_subschema));
    compiler->any_array = (ls_shape){.most = LS_UNBOUNDED, .rest = compiler->anything};
    compiler->any_object = (ls_shape){.is_object = true, .most = LS_UNBOUNDED};

    ls_value_set *all = ls_schema_alloc(compiler, 1, sizeof *all);
    all->scalars[LS_NULLS] = ls_rule_string(builder, "null");
    all->scalars[LS_BOOLEANS] =
        LS_CHOICE(builder, ls_rule_string(builder, "true"), ls_rule_string(builder, "false"));
    all->scalars[LS_NUMBERS] = ls_all_numbers(builder);
    all->scalars[LS_STRINGS] = compiler->any_text;
    ls_add_shape(compiler, &all->shapes, &compiler->any_array);
    ls_add_shape(compiler, &all->shapes, &compiler->any_object);
    compiler->anything->values = compiler->all_values = all;
    compiler->nothing->values = compiler->no_values = ls_schema_alloc(compiler, 1, sizeof *all);
}

static void keep_subschema(void *subschema) {
    (void)subschema; /* it is among the compiler's allocations */
}

static void free_compiler(ls_schema_compiler *compiler) {
    tdestroy(compiler->subschemas, keep_subschema);
    for (size_t i = 0; i < compiler->allocation_count; i++)
        free(compiler->allocations[i]);
    free(compiler->allocations);
    json_decref(compiler->targets);
    json_decref(compiler->base_uris);
}

static bool compile(ls_grammar_builder *builder, const json_t *schema, const ls_notation *notation,
                    bool only_objects, ls_rule *rule, ls_error *error) {
    if (schema && !json_is_object(schema) && !json_is_boolean(schema))
        return ls_fail(error, "the schema must be an object or a boolean");
    ls_schema_compiler compiler = {builder, error, .root = schema};
    start_compiler(&compiler);
    ls_index_document(&compiler);
    ls_value_set *values = ls_expand(&compiler, ls_subschema_of(&compiler, schema));
    *rule = ls_write_document(&compiler, values, notation, only_objects);
    if (ls_schema_spend(&compiler, 0) && *rule == LS_RULE_NOTHING)
        ls_schema_fail(&compiler, (ls_keyword){0}, "allows no %s",
                       only_objects ? "object" : "value");
    free_compiler(&compiler);
    return !compiler.failed;
}

bool ls_rule_json_schema(ls_grammar_builder *builder, const json_t *schema, ls_rule *rule,
                         ls_error *error) {
    return compile(builder, schema, &(ls_notation){0}, false, rule, error);
}

bool ls_rule_arguments(ls_grammar_builder *builder, const json_t *schema,
                       const ls_notation *notation, ls_rule *rule, ls_error *error) {
    return compile(builder, schema, notation, true, rule, error);
}

static ls_grammar *grammar_of(const ls_tokenizer *tokenizer, const json_t *schema,
                              bool only_objects, ls_error *error) {
    ls_grammar_builder *builder = ls_grammar_builder_create(tokenizer);
    ls_rule rule;
    if (compile(builder, schema, &(ls_notation){0}, only_objects, &rule, error))
        return ls_grammar_builder_finish(
            builder, LS_SEQUENCE(builder, ls_rule_leading_space(builder), rule), error);
    ls_grammar_builder_destroy(builder);
    return NULL;
}

ls_grammar *ls_grammar_from_json_schema(const ls_tokenizer *tokenizer, const char *schema_json,
                                        ls_error *error) {
    json_t *schema = ls_parse_schema(schema_json, error);
    ls_grammar *grammar = schema ? grammar_of(tokenizer, schema, false, error) : NULL;
    json_decref(schema);
    return grammar;
}

ls_grammar *ls_grammar_from_json_object(const ls_tokenizer *tokenizer, ls_error *error) {
    return grammar_of(tokenizer, NULL, true, error);
}
