#include "launch/api/fields/grammars.h"

#include <stdlib.h>

/* Appends a string, which may be NULL, and the NUL that separates it from the next. */
static void append_key_part(ls_buffer *key, const char *text) {
    ls_append(key, ls_span_of(text ? "+" : "-"));
    ls_append(key, text ? (ls_span){text, strlen(text) + 1} : ls_span_of(""));
}

/* Returns everything that the request's grammar depends on, and its tenant. Free its `text`. */
static ls_buffer make_cache_key(const parsed_request *parsed) {
    const output_constraint *constraint = &parsed->constraint;
    const ls_reply_format *format = &parsed->reply_format;
    const int settings[] = {parsed->is_chat,     parsed->single_tool_call,
                            constraint->content, constraint->tool_choice,
                            format->tool_calls,  format->reasoning,
                            format->may_reason,  format->starts_in_reasoning};
    ls_buffer key = {0};
    ls_append(&key, (ls_span){(const char *)settings, sizeof settings});
    append_key_part(&key, parsed->tenant);
    append_key_part(&key, constraint->tool_name);
    append_key_part(&key, constraint->tools_json);
    for (int i = 0; i < constraint->text_count; i++)
        append_key_part(&key, constraint->texts[i]);
    return key;
}

static void set_grammar(parsed_request *parsed, cached_grammar *entry) {
    parsed->grammar = entry;
    parsed->settings.grammar = entry ? grammar_of(entry) : NULL;
    clear_constraint(&parsed->constraint);
}

bool find_grammar(request_reader *reader, parsed_request *parsed) {
    if (!needs_grammar(&parsed->constraint)) {
        clear_constraint(&parsed->constraint);
        return true;
    }
    ls_buffer key = make_cache_key(parsed);
    cached_grammar *entry = use_cached_grammar(reader->grammars, ls_contents(&key));
    free(key.text);
    if (entry)
        set_grammar(parsed, entry);
    return entry;
}

/* In a chat, the constraint on the content applies after the model's reasoning. */
static bool compile_for_chat(const ls_chat *chat, const parsed_request *parsed,
                             ls_grammar **grammar, ls_error *error) {
    const output_constraint *constraint = &parsed->constraint;
    ls_reply_constraint wanted = {.tool_choice = constraint->tool_choice,
                                  .tool_name = constraint->tool_name,
                                  .single_call = parsed->single_tool_call,
                                  .json_object = constraint->content == JSON_OBJECT_CONTENT};
    if (constraint->content == JSON_SCHEMA_CONTENT) {
        wanted.schema_json = constraint->texts[0];
    } else if (constraint->content == REGEX_CONTENT) {
        wanted.regex = constraint->texts[0];
    } else if (constraint->content == CHOICE_CONTENT) {
        wanted.choices = (const char *const *)constraint->texts;
        wanted.choice_count = constraint->text_count;
    }
    return ls_reply_grammar(chat, &parsed->reply_format, &wanted, grammar, error);
}

static bool compile_for_completion(request_reader *reader, const output_constraint *constraint,
                                   ls_grammar **grammar, ls_error *error) {
    const ls_tokenizer *tokenizer = get_tokenizer(reader, error);
    if (!tokenizer)
        return false;
    if (constraint->content == JSON_OBJECT_CONTENT)
        *grammar = ls_grammar_from_json_object(tokenizer, error);
    else if (constraint->content == JSON_SCHEMA_CONTENT)
        *grammar = ls_grammar_from_json_schema(tokenizer, constraint->texts[0], error);
    else if (constraint->content == REGEX_CONTENT)
        *grammar = ls_grammar_from_regex(tokenizer, constraint->texts[0], error);
    else
        *grammar = ls_grammar_from_choices(tokenizer, (const char *const *)constraint->texts,
                                           constraint->text_count, error);
    return *grammar;
}

/* Tells whether an error of ls_reply_grammar names a tool or tool_choice as its cause. */
static bool is_about_tools(const ls_error *error) {
    ls_span message = ls_span_of(error->message);
    return ls_begins_with(message, ls_span_of("the tool ")) ||
           ls_begins_with(message, ls_span_of("tool_choice"));
}

bool compile_grammar(request_reader *reader, parsed_request *parsed, ls_error *error) {
    const output_constraint *constraint = &parsed->constraint;
    ls_grammar *grammar = NULL;
    bool ok = parsed->is_chat ? compile_for_chat(reader->chat, parsed, &grammar, error)
                              : compile_for_completion(reader, constraint, &grammar, error);
    if (!ok)
        return constraint->field && !is_about_tools(error) && ls_fail_in(constraint->field, error);
    ls_buffer key = make_cache_key(parsed);
    set_grammar(parsed,
                grammar ? add_cached_grammar(reader->grammars, ls_contents(&key), grammar) : NULL);
    free(key.text);
    return true;
}
