/* Writes values in JSON, or in the notation of a model's tool calls. */
#include "text/grammar/schema/writer.h"

#include <stdlib.h>

enum {
    MAX_INDENT = 64,
    MAX_BARE_KEY = 64,
    MAX_DEPTH = 32, /* deeper values are deferred, to save the stack */
};

static ls_rule markup(ls_schema_writer *writer, const char *text) {
    return ls_rule_markup(writer->builder, text ? text : "");
}

static ls_rule enclose(ls_schema_writer *writer, const char *open, ls_list_rule list,
                       const char *close) {
    ls_grammar_builder *builder = writer->builder;
    ls_rule end = ls_rule_string(builder, close);
    return LS_SEQUENCE(builder, ls_rule_string(builder, open), writer->space,
                       LS_CHOICE(builder, list.may_be_empty ? end : LS_RULE_NOTHING,
                                 LS_SEQUENCE(builder, list.nonempty, writer->space, end)));
}

static ls_rule write_strings(ls_schema_writer *writer, ls_rule strings) {
    ls_rule text = ls_common_texts(writer->compiler, strings, writer->string_text);
    if (writer->notation->quote) {
        ls_rule quote = markup(writer, writer->notation->quote);
        return LS_SEQUENCE(writer->builder, quote, text, quote);
    }
    ls_rule quote = ls_rule_string(writer->builder, "\"");
    return LS_SEQUENCE(writer->builder, quote, ls_rule_json_escaped(writer->builder, text), quote);
}

/* Matches those of null, true and false that the set has. */
static ls_rule write_constants(ls_schema_writer *writer, const ls_value_set *set, bool as_python) {
    static const struct {
        int type;
        const char *json, *python;
    } constants[] = {
        {LS_NULLS, "null", "None"}, {LS_BOOLEANS, "true", "True"}, {LS_BOOLEANS, "false", "False"}};
    ls_rule rules[LS_COUNT(constants)] = {LS_RULE_NOTHING};
    for (int i = 0; i < LS_COUNT(constants); i++)
        if (ls_rule_matches(writer->builder, set->scalars[constants[i].type],
                            ls_span_of(constants[i].json)))
            rules[i] = ls_rule_string(writer->builder,
                                      as_python ? constants[i].python : constants[i].json);
    return ls_rule_choice(writer->builder, rules, LS_COUNT(constants));
}

static ls_rule write_shapes(ls_schema_writer *writer, ls_shapes shapes) {
    ls_rule *rules = ls_schema_alloc(writer->compiler, shapes.count, sizeof *rules);
    for (size_t i = 0; i < shapes.count && ls_schema_spend(writer->compiler, 1); i++) {
        const ls_shape *shape = shapes.items[i];
        rules[i] =
            shape->is_object
                ? enclose(writer, "{", ls_write_members(writer, shape, writer->comma, false), "}")
                : enclose(writer, "[", ls_write_items(writer, shape), "]");
    }
    return ls_rule_choice(writer->builder, rules, shapes.count);
}

/* Returns the rule of a set's arrays and objects. */
static ls_rule write_containers(ls_schema_writer *writer, ls_value_set *set) {
    if (set->progress == LS_WRITTEN || !set->shapes.count)
        return set->written;
    if (set->progress == LS_BEING_WRITTEN) {
        /* The set is recursive. The call that is writing it will define the rule. */
        set->written = ls_rule_declare(writer->builder);
    } else if (writer->depth == MAX_DEPTH) {
        set->written = ls_rule_declare(writer->builder);
        writer->deferred = ls_reserve(writer->deferred, &writer->deferred_capacity,
                                      writer->deferred_count + 1, sizeof(ls_value_set *));
        writer->deferred[writer->deferred_count++] = set;
    } else {
        set->progress = LS_BEING_WRITTEN;
        writer->depth++;
        ls_rule rule = write_shapes(writer, set->shapes);
        writer->depth--;
        if (set->progress == LS_WRITTEN)
            ls_rule_define(writer->builder, set->written, rule);
        set->written = rule;
    }
    set->progress = LS_WRITTEN;
    return set->written;
}

static ls_rule write_all_but_strings(ls_schema_writer *writer, ls_value_set *set) {
    ls_rule containers = write_containers(writer, set);
    ls_rule numbers = ls_write_numbers(writer->compiler, set->scalars[LS_NUMBERS]);
    bool as_python = writer->notation->quote && writer->notation->python_constants;
    return LS_CHOICE(writer->builder, containers, numbers, write_constants(writer, set, false),
                     write_constants(writer, set, as_python));
}

static ls_rule write_set(ls_schema_writer *writer, ls_value_set *set) {
    ls_rule others = write_all_but_strings(writer, set);
    return LS_CHOICE(writer->builder, others, write_strings(writer, set->scalars[LS_STRINGS]));
}

ls_rule ls_write_subschema(ls_schema_writer *writer, ls_subschema *subschema) {
    return write_set(writer, ls_expand(writer->compiler, subschema));
}

static ls_rule write_tagged_value(ls_schema_writer *writer, ls_subschema *subschema) {
    ls_value_set *set = ls_expand(writer->compiler, subschema);
    ls_rule others = write_all_but_strings(writer, set), strings = set->scalars[LS_STRINGS];
    strings = writer->notation->after_value
                  ? ls_common_texts(writer->compiler, strings, writer->string_text)
                  : write_strings(writer, strings);
    ls_rule python =
        writer->notation->python_constants ? write_constants(writer, set, true) : LS_RULE_NOTHING;
    return LS_CHOICE(writer->builder, others, strings, python);
}

ls_rule ls_write_member(ls_schema_writer *writer, ls_rule names, ls_subschema *value, bool tagged) {
    ls_grammar_builder *builder = writer->builder;
    const ls_notation *notation = writer->notation;
    if (names == LS_RULE_NOTHING)
        return names;
    ls_rule rule = tagged ? write_tagged_value(writer, value) : ls_write_subschema(writer, value);
    if (tagged)
        return LS_SEQUENCE(builder, markup(writer, notation->before_key), names,
                           markup(writer, notation->before_value), rule,
                           markup(writer, notation->after_value));
    ls_rule colon = ls_rule_string(builder, ":");
    if (notation->quote)
        return LS_SEQUENCE(builder, names, colon, rule);
    return LS_SEQUENCE(builder, write_strings(writer, names), colon,
                       ls_rule_optional(builder, ls_rule_string(builder, " ")), rule);
}

ls_rule ls_writable_names(ls_schema_writer *writer, ls_rule names, bool tagged) {
    static const ls_code_range letters[] = {
        {'-', '-'}, {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (!tagged && !writer->notation->quote)
        return names;
    ls_rule letter = ls_rule_characters(writer->builder, letters, LS_COUNT(letters));
    return ls_common_texts(writer->compiler, names,
                           ls_rule_repeat(writer->builder, letter, 1, MAX_BARE_KEY));
}

/* Matches nothing, one space, or a line break and an indent. So JSON may be compact, spaced or
 * indented, but a model cannot pad it. */
static ls_rule json_space(ls_grammar_builder *builder) {
    static const ls_code_range blanks[] = {{'\t', '\t'}, {' ', ' '}};
    ls_rule indent = ls_rule_repeat(builder, ls_rule_characters(builder, blanks, 2), 0, MAX_INDENT);
    return LS_CHOICE(builder, LS_RULE_EMPTY, ls_rule_string(builder, " "),
                     LS_SEQUENCE(builder, ls_rule_string(builder, "\n"), indent));
}

/* Matches the texts that do not spell out what ends a string in the notation. */
static ls_rule string_text(ls_schema_compiler *compiler, const ls_notation *notation) {
    const char *end = notation->quote ? notation->quote : notation->after_value;
    if (!end)
        return compiler->any_text;
    end += strspn(end, " \n");
    size_t bytes = strlen(end);
    while (bytes && strchr(" \n", end[bytes - 1]))
        bytes--;
    const char *marker = ls_schema_concatenate(compiler, end, bytes, "", 1, 1);
    return ls_rule_text_without(compiler->builder, &marker, bytes > 0);
}

static ls_rule write_objects(ls_schema_writer *writer, ls_shapes shapes) {
    ls_shapes objects = {0};
    for (size_t i = 0; i < shapes.count; i++)
        if (shapes.items[i]->is_object)
            ls_add_shape(writer->compiler, &objects, shapes.items[i]);
    if (!writer->notation->before_key)
        return write_shapes(writer, objects);
    ls_rule separator = markup(writer, writer->notation->separator), rule = LS_RULE_NOTHING;
    for (size_t i = 0; i < objects.count && ls_schema_spend(writer->compiler, 1); i++) {
        ls_list_rule members = ls_write_members(writer, objects.items[i], separator, true);
        rule = LS_CHOICE(writer->builder, rule,
                         ls_continue_list(writer->builder, LS_RULE_EMPTY, members));
    }
    return rule;
}

ls_rule ls_write_document(ls_schema_compiler *compiler, ls_value_set *values,
                          const ls_notation *notation, bool only_objects) {
    ls_grammar_builder *builder = compiler->builder;
    ls_schema_writer writer = {compiler, builder, notation,
                               .space = notation->quote ? LS_RULE_EMPTY : json_space(builder)};
    writer.comma = LS_SEQUENCE(builder, ls_rule_string(builder, ","), writer.space);
    writer.string_text = string_text(compiler, notation);
    ls_rule rule =
        only_objects ? write_objects(&writer, values->shapes) : write_set(&writer, values);
    while (writer.deferred_count) {
        ls_value_set *set = writer.deferred[--writer.deferred_count];
        ls_rule_define(builder, set->written, write_shapes(&writer, set->shapes));
    }
    free(writer.deferred);
    return rule;
}
