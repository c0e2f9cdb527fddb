/* Every text of a reply's grammar is parsed into valid calls and content. The parser takes more
 * than the grammar offers, such as other white space. */
#include "text/output/grammar.h"

#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "text/grammar/schema/schema.h"
#include "text/output/forms.h"
#include "text/output/tools.h"
#include "text/output/values.h"

/* Templates put up to two line feeds around reasoning and before calls. */
enum { MAX_SPACES = 2, MAX_WORD_LENGTH = 9, MAX_DIGITS = 4 };

typedef struct {
    ls_grammar_builder *builder;
    const ls_reply_format *format;
    const ls_reply_constraint *constraint;
    const ls_reasoning_form *reasoning; /* NULL if the reply has none */
    const ls_call_form *calls;          /* likewise */
    bool enforces_all_tools;            /* and not only the strict ones */
    ls_error *error;
} reply_builder;

/* Patterns */

static ls_rule run_of(ls_grammar_builder *builder, bool with_letters, int most) {
    static const ls_code_range ranges[] = {{'0', '9'}, {'A', 'Z'}, {'a', 'z'}};
    ls_rule character = ls_rule_characters(builder, ranges, with_letters ? LS_COUNT(ranges) : 1);
    return ls_rule_repeat(builder, character, 1, most);
}

/* Returns the rule of a pattern, or of the alternative that `pattern` begins. `name` stands for
 * LS_NAME. A NULL pattern matches the empty text. */
static ls_rule pattern_rule(ls_grammar_builder *builder, const char *pattern, ls_rule name) {
    ls_rule rule = LS_RULE_EMPTY;
    while (pattern && *pattern && *pattern != LS_AT_OR && *pattern != LS_AT_GROUP_END) {
        ls_rule element = LS_RULE_EMPTY;
        size_t literal_bytes = ls_markup_literal_bytes(pattern);
        const char *next = pattern + LS_MAX(literal_bytes, 1);
        if (literal_bytes) {
            char *literal = ls_format("%.*s", (int)literal_bytes, pattern);
            element = ls_rule_markup(builder, literal);
            free(literal);
        } else if (*pattern == LS_AT_NAME) {
            element = name;
        } else if (*pattern == LS_AT_WORD) {
            element = run_of(builder, /*with_letters=*/true, MAX_WORD_LENGTH);
        } else if (*pattern == LS_AT_DIGITS) {
            element = run_of(builder, /*with_letters=*/false, MAX_DIGITS);
        } else if (*pattern == LS_AT_EITHER || *pattern == LS_AT_TOLERATED) {
            const char *second = ls_skip_alternative(next);
            if (*pattern == LS_AT_EITHER)
                element = LS_CHOICE(builder, pattern_rule(builder, next, name),
                                    pattern_rule(builder, second, name));
            next = ls_skip_alternative(second);
        }
        rule = LS_SEQUENCE(builder, rule, element);
        pattern = next;
    }
    return rule;
}

static ls_rule markup(const reply_builder *reply, const char *pattern) {
    return pattern_rule(reply->builder, pattern, LS_RULE_NOTHING);
}

/* Matches the white space that the parser drops between the parts of a reply. */
static ls_rule spaces(const reply_builder *reply) {
    bool has_messages = reply->reasoning && reply->reasoning->next_message;
    return has_messages ? LS_RULE_EMPTY : ls_rule_whitespace(reply->builder, MAX_SPACES);
}

/* Calls */

/* Sets *rule to the arguments that a schema allows, as the form writes them. */
static bool arguments_rule(const reply_builder *reply, const json_t *schema, ls_rule *rule) {
    const ls_call_form *form = reply->calls;
    ls_notation notation = {.quote = form->values.quote,
                            .separator = form->argument_separator,
                            .python_constants = form->values.python,
                            .sorted_keys = form->sorts_keys};
    if (form->shape != LS_CALL_HAS_LIST)
        return ls_rule_arguments(reply->builder, schema, &notation, rule, reply->error);
    const char *line_feed = form->value_has_own_lines ? "\n" : "";
    ls_spelling key = ls_spell_markup(form->key);
    char *before_value = ls_format("%s%s", ls_split_spelling(&key, LS_AT_KEY), line_feed);
    char *after_value = ls_format("%s%s", line_feed, ls_spell_markup(form->value_end).text);
    notation.before_key = key.text;
    notation.before_value = before_value;
    notation.after_value = form->value_end ? after_value : NULL;
    bool ok = ls_rule_arguments(reply->builder, schema, &notation, rule, reply->error);
    free(before_value);
    free(after_value);
    return ok;
}

/* Sets *rule to a tool's arguments. As in OpenAI's API, a tool without a schema takes none. */
static bool tool_arguments_rule(const reply_builder *reply, const char *name, const json_t *tool,
                                ls_rule *rule) {
    json_t *empty = json_pack("{s:s, s:b}", "type", "object", "additionalProperties", false);
    const json_t *schema = ls_tool_parameters(tool);
    bool ok = (ls_is_strict_tool(tool) || reply->enforces_all_tools) &&
              arguments_rule(reply, schema ? schema : empty, rule);
    json_decref(empty);
    if (!ok && !ls_is_strict_tool(tool))
        ok = arguments_rule(reply, NULL, rule);
    return ok || ls_fail(reply->error, "the tool \"%.64s\": %s", name, reply->error->message);
}

static ls_rule call_rule(const reply_builder *reply, const char *name, ls_rule arguments) {
    ls_grammar_builder *builder = reply->builder;
    const ls_call_form *form = reply->calls;
    if (form->shape != LS_CALL_IS_JSON)
        return LS_SEQUENCE(builder,
                           pattern_rule(builder, form->header, ls_rule_string(builder, name)),
                           arguments, markup(reply, form->footer));
    ls_buffer header = {0};
    ls_append(&header, ls_span_of("{\"name\": \""));
    ls_append_json_escaped(&header, ls_span_of(name));
    ls_append(&header, ls_span_of("\", \""));
    ls_append(&header, ls_span_of(form->arguments_key));
    ls_append(&header, ls_span_of("\": "));
    ls_rule rule = LS_SEQUENCE(builder, ls_rule_text(builder, ls_contents(&header)), arguments,
                               markup(reply, form->last_members), ls_rule_string(builder, "}"));
    free(header.text);
    return rule;
}

/* Sets *rule to one call of any tool that `tool_choice` allows. */
static bool any_call_rule(const reply_builder *reply, ls_rule *rule) {
    json_t *tools = reply->format->tools->by_name, *tool;
    ls_rule *calls = ls_alloc(json_object_size(tools), sizeof *calls), arguments;
    size_t count = 0;
    bool ok = true;
    const char *name;
    json_object_foreach (tools, name, tool) {
        if (reply->constraint->tool_choice == LS_TOOL_CHOICE_NAMED &&
            strcmp(name, reply->constraint->tool_name) != 0)
            continue;
        ok = ok && tool_arguments_rule(reply, name, tool, &arguments);
        if (ok)
            calls[count++] = call_rule(reply, name, arguments);
    }
    *rule = ls_rule_choice(reply->builder, calls, count);
    free(calls);
    return ok;
}

/* Matches `item` once, or more often with the separator in between if the form has one and the
 * request allows several calls. */
static ls_rule list_of(const reply_builder *reply, ls_rule item, const char *separator) {
    if (!separator || reply->constraint->single_call ||
        reply->constraint->tool_choice == LS_TOOL_CHOICE_NAMED)
        return item;
    ls_rule more = LS_SEQUENCE(reply->builder, markup(reply, separator), item);
    return LS_SEQUENCE(reply->builder, item, ls_rule_repeat(reply->builder, more, 0, LS_UNBOUNDED));
}

/* Sets *rule to all the calls of a reply, which matches nothing if it may have none. */
static bool calls_rule(const reply_builder *reply, ls_rule *rule) {
    const ls_call_form *form = reply->calls;
    *rule = LS_RULE_NOTHING;
    if (!form || reply->constraint->tool_choice == LS_TOOL_CHOICE_NONE)
        return true;
    ls_rule call;
    if (!any_call_rule(reply, &call))
        return false;
    ls_rule block = LS_SEQUENCE(reply->builder, markup(reply, form->open),
                                list_of(reply, call, form->separator), markup(reply, form->close));
    ls_rule line_feed = form->only_at_start ? LS_RULE_EMPTY : markup(reply, LS_OPTIONAL("\n"));
    *rule = LS_SEQUENCE(reply->builder, list_of(reply, block, form->block_separator), line_feed);
    return true;
}

/* Content */

static bool constrains_content(const ls_reply_constraint *constraint) {
    return constraint->schema_json || constraint->json_object || constraint->regex ||
           constraint->choices;
}

static bool choices_rule(const reply_builder *reply, ls_rule *rule) {
    size_t count = (size_t)LS_MAX(reply->constraint->choice_count, 0);
    ls_rule *choices = ls_alloc(count, sizeof *choices);
    for (size_t i = 0; i < count; i++)
        choices[i] = ls_rule_string(reply->builder, reply->constraint->choices[i]);
    *rule = ls_rule_choice(reply->builder, choices, count);
    free(choices);
    return count > 0 || ls_fail(reply->error, "there must be at least one choice");
}

static bool constrained_content_rule(const reply_builder *reply, ls_rule *rule) {
    const ls_reply_constraint *constraint = reply->constraint;
    if (constraint->choices)
        return choices_rule(reply, rule);
    if (constraint->regex)
        return ls_rule_regex(reply->builder, ls_span_of(constraint->regex), LS_REGEX_WHOLE, rule,
                             reply->error);
    const char *schema =
        constraint->json_object ? "{\"type\": \"object\"}" : constraint->schema_json;
    json_t *json = ls_parse_schema(schema, reply->error);
    bool ok = json && ls_rule_json_schema(reply->builder, json, rule, reply->error);
    json_decref(json);
    if (ok)
        *rule = LS_SEQUENCE(reply->builder, ls_rule_leading_space(reply->builder), *rule);
    return ok;
}

/* Matches any text in which the parser would find no markup. */
static ls_rule free_content_rule(const reply_builder *reply) {
    ls_grammar_builder *builder = reply->builder;
    ls_span markers[LS_MAX_CALL_MARKERS + 2];
    int count = ls_call_markers(reply->calls, markers);
    if (reply->reasoning)
        markers[count++] = ls_marker_of(reply->reasoning->open);
    if (reply->reasoning && reply->reasoning->content_close)
        markers[count++] = ls_marker_of(reply->reasoning->content_close);
    char *strings[LS_COUNT(markers)];
    for (int i = 0; i < count; i++)
        strings[i] = ls_format("%.*s", (int)markers[i].bytes, markers[i].text);
    ls_rule text = ls_rule_text_without(builder, (const char *const *)strings, (size_t)count);
    for (int i = 0; i < count; i++)
        free(strings[i]);
    if (!reply->calls || !reply->calls->only_at_start || reply->calls->shape != LS_CALL_IS_JSON)
        return text;
    /* Where calls have no marker, any JSON object might be one. */
    ls_rule object =
        LS_SEQUENCE(builder, ls_rule_whitespace(builder, LS_UNBOUNDED),
                    ls_rule_string(builder, "{"), ls_rule_any_text(builder, 0, LS_UNBOUNDED));
    return ls_rule_difference(builder, text, object);
}

/* The reply */

/* Returns the answer of a reply that is a series of messages. Free content may be a preamble, which
 * further messages follow. */
static ls_rule messages_rule(const reply_builder *reply, ls_rule content, ls_rule calls) {
    ls_grammar_builder *builder = reply->builder;
    const ls_reasoning_form *form = reply->reasoning;
    ls_rule message = LS_SEQUENCE(builder, markup(reply, form->content_open), content);
    ls_rule last = LS_CHOICE(builder, message, calls);
    if (constrains_content(reply->constraint))
        return last;
    ls_rule preamble = LS_SEQUENCE(builder, message, markup(reply, form->content_close),
                                   markup(reply, form->next_message));
    return LS_SEQUENCE(builder, ls_rule_optional(builder, preamble), last);
}

/* Returns what follows the reasoning. Either of `content` and `calls` may match nothing. */
static ls_rule answer_rule(const reply_builder *reply, ls_rule content, ls_rule calls) {
    ls_grammar_builder *builder = reply->builder;
    const ls_reasoning_form *form = reply->reasoning;
    if (form && form->next_message)
        return messages_rule(reply, content, calls);
    bool mixes = content != LS_RULE_NOTHING && !constrains_content(reply->constraint) &&
                 reply->calls && !reply->calls->only_at_start;
    /* Text after a block of several calls might be read as one more of them. */
    calls = LS_SEQUENCE(builder, mixes ? content : spaces(reply), calls,
                        mixes && !reply->calls->separator ? content : LS_RULE_EMPTY);
    if (form && form->content_open)
        content = LS_CHOICE(builder, content,
                            LS_SEQUENCE(builder, markup(reply, form->content_open), content,
                                        markup(reply, form->content_close)));
    return LS_CHOICE(builder, content, calls);
}

/* Returns what may come before the answer. */
static ls_rule reasoning_rule(const reply_builder *reply) {
    ls_grammar_builder *builder = reply->builder;
    const ls_reasoning_form *form = reply->reasoning;
    if (!form)
        return LS_RULE_EMPTY;
    ls_rule rest =
        LS_SEQUENCE(builder, ls_rule_text_without(builder, &form->close, 1),
                    markup(reply, form->close), markup(reply, form->next_message), spaces(reply));
    if (reply->format->starts_in_reasoning)
        return rest;
    ls_rule whole = LS_SEQUENCE(builder, spaces(reply), markup(reply, form->open), rest);
    return ls_rule_repeat(builder, whole, 0, form->next_message ? LS_UNBOUNDED : 1);
}

static bool requires_call(const ls_reply_constraint *constraint) {
    return constraint->tool_choice == LS_TOOL_CHOICE_REQUIRED ||
           constraint->tool_choice == LS_TOOL_CHOICE_NAMED;
}

static ls_grammar *build(reply_builder *reply, const ls_tokenizer *tokenizer) {
    ls_grammar_builder *builder = reply->builder = ls_grammar_builder_create(tokenizer);
    ls_rule content = LS_RULE_NOTHING, calls;
    bool ok = true;
    if (constrains_content(reply->constraint))
        ok = constrained_content_rule(reply, &content);
    else
        content = free_content_rule(reply);
    if (!ok || !calls_rule(reply, &calls)) {
        ls_grammar_builder_destroy(builder);
        return NULL;
    }
    if (requires_call(reply->constraint))
        content = LS_RULE_NOTHING;
    ls_rule root = LS_SEQUENCE(builder, reasoning_rule(reply), answer_rule(reply, content, calls));
    return ls_grammar_builder_finish(builder, root, reply->error);
}

static size_t count_strict_tools(const ls_reply_format *format) {
    size_t count = 0;
    const char *name;
    json_t *tool;
    json_object_foreach (format->tools->by_name, name, tool)
        count += ls_is_strict_tool(tool);
    return count;
}

static bool check_constraint(const ls_reply_format *format, const ls_reply_constraint *constraint,
                             ls_error *error) {
    if (!!constraint->schema_json + constraint->json_object + !!constraint->regex +
            !!constraint->choices >
        1)
        return ls_fail(error, "a reply can have only one constraint on its content");
    if (!requires_call(constraint))
        return true;
    if (!format->tools)
        return ls_fail(error, "tool_choice requires a call, but there are no tools");
    if (format->tool_calls == LS_TOOL_CALLS_NONE)
        return ls_fail(error, "tool_choice requires a call, but the form of this model's calls is "
                              "not known");
    const char *name = constraint->tool_name ? constraint->tool_name : "";
    if (constraint->tool_choice == LS_TOOL_CHOICE_NAMED &&
        !ls_is_offered_tool(format, ls_span_of(name)))
        return ls_fail(error, "tool_choice names \"%.64s\", which is not one of the tools", name);
    return true;
}

bool ls_build_reply_grammar(const ls_tokenizer *tokenizer, const ls_reply_format *format,
                            const ls_reply_constraint *constraint, ls_grammar **grammar,
                            ls_error *error) {
    *grammar = NULL;
    if (!check_constraint(format, constraint, error))
        return false;
    reply_builder reply = {.format = format,
                           .constraint = constraint,
                           .reasoning = ls_reasoning_form_of(format),
                           .calls = format->tools ? ls_call_form_of(format) : NULL,
                           .enforces_all_tools = true,
                           .error = &(ls_error){""}};
    size_t strict_tools = reply.calls ? count_strict_tools(format) : 0;
    bool constrains_calls =
        reply.calls && (strict_tools || constraint->tool_choice != LS_TOOL_CHOICE_AUTO);
    if (!constrains_calls && !constrains_content(constraint))
        return true;
    *grammar = build(&reply, tokenizer);
    /* The schemas of the tools that are not strict may together have been too large. */
    if (!*grammar && reply.calls && strict_tools < json_object_size(format->tools->by_name)) {
        reply.enforces_all_tools = false;
        *grammar = build(&reply, tokenizer);
    }
    return *grammar || ls_fail(error, "%s", reply.error->message);
}
