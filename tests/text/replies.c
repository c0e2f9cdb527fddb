#include "tests/text/replies.h"

#include <stdlib.h>

#include "base/fields.h"
#include "base/numbers.h"
#include "text/grammar/matcher.h"
#include "text/output/values.h"
#include "text/tokenizer/tokens.h"

/* The id that ends a reply is one that no tokenizer of the tests has. */
enum { END_TOKEN = 1023, VOCABULARY_SIZE = 1024, MAX_SAMPLE_STEPS = 1000000 };

/* A reply's parts as JSON text: ["content", TEXT], ["reasoning", TEXT], or ["call", NAME, ID,
 * ARGUMENTS] with "incomplete" after it if it is. The last string is left open for further pieces.
 */
typedef struct {
    ls_buffer json;
    ls_reply_part_kind last_kind;
} transcript;

static void add_string(transcript *seen, const char *before, const char *text, size_t bytes) {
    ls_append(&seen->json, ls_span_of(before));
    ls_append_json_escaped(&seen->json, (ls_span){text, bytes});
}

static void record_part(void *context, const ls_reply_part *part) {
    transcript *seen = context;
    bool is_text = part->kind == LS_PART_CONTENT || part->kind == LS_PART_REASONING;
    bool in_call =
        seen->last_kind == LS_PART_CALL_START || seen->last_kind == LS_PART_CALL_ARGUMENTS;
    if (in_call != (part->kind == LS_PART_CALL_ARGUMENTS || part->kind == LS_PART_CALL_END))
        abort();
    if (part->name) {
        add_string(seen, "\"], [\"call\", \"", part->name, part->name_bytes);
        add_string(seen, "\", \"", part->id, part->id_bytes);
        add_string(seen, "\", \"", "", 0);
    } else if (is_text && part->kind != seen->last_kind) {
        add_string(seen,
                   part->kind == LS_PART_CONTENT ? "\"], [\"content\", \""
                                                 : "\"], [\"reasoning\", \"",
                   "", 0);
    }
    add_string(seen, part->incomplete ? "\", \"incomplete" : "", part->text, part->text_bytes);
    seen->last_kind = part->kind;
}

/* Pushes the text's first `first_bytes`, and then pieces of `piece_bytes`. */
static ls_buffer parse_in_pieces(ls_reply_format format, ls_span text, size_t first_bytes,
                                 size_t piece_bytes) {
    transcript seen = {.last_kind = LS_PART_CALL_END};
    add_string(&seen, "[[\"start", "", 0);
    ls_reply_parser *parser = ls_reply_parser_create(format, record_part, &seen);
    ls_reply_parser_push(parser, text.text, first_bytes, first_bytes == text.bytes);
    for (size_t begin = first_bytes; begin < text.bytes; begin += piece_bytes)
        ls_reply_parser_push(parser, text.text + begin, LS_MIN(piece_bytes, text.bytes - begin),
                             false);
    if (first_bytes < text.bytes)
        ls_reply_parser_push(parser, "", 0, true);
    ls_reply_parser_destroy(parser);
    add_string(&seen, "\"]]", "", 0);
    return seen.json;
}

/* Appends the text's parts to `list`. It parses the text whole, a byte at a time, and with
 * `every_cut` also cut in two at each byte. */
static bool add_parts(json_t *list, ls_reply_format format, ls_span text, bool every_cut,
                      ls_error *error) {
    ls_buffer whole = parse_in_pieces(format, text, text.bytes, 0);
    bool ok = true;
    for (size_t cut = 0; ok && cut < (every_cut ? text.bytes : 1); cut++) {
        ls_buffer seen = parse_in_pieces(format, text, cut, cut ? text.bytes : 1);
        if (!ls_spans_equal(ls_contents(&seen), ls_contents(&whole)))
            ok = ls_fail(error, "a cut at byte %zu changes the parts of the reply %zu", cut,
                         json_array_size(list));
        free(seen.text);
    }
    json_t *parts = json_loadb(whole.text, whole.bytes, JSON_ALLOW_NUL, NULL);
    json_array_remove(parts, 0);
    json_array_append_new(list, parts);
    free(whole.text);
    return ok;
}

static bool accepts(const ls_grammar *grammar, const ls_tokens *tokens) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, &(int32_t){END_TOKEN}, 1);
    bool ok = true;
    for (size_t i = 0; ok && i < tokens->count; i++)
        ok = ls_grammar_matcher_advance(matcher, tokens->ids[i]);
    ok = ok && ls_grammar_matcher_advance(matcher, END_TOKEN);
    ls_grammar_matcher_destroy(matcher);
    return ok;
}

static bool encode(const ls_tokenizer *tokenizer, const json_t *string, ls_tokens *tokens,
                   ls_error *error) {
    ls_span text = ls_string_span(string);
    return ls_tokenizer_encode_no_special(tokenizer, text.text, text.bytes, tokens, error);
}

/* Advances over the tokens from `first` on. If one is not allowed, it drops them all instead. */
static void advance_or_drop(ls_grammar_matcher **matcher, ls_tokens *tokens, size_t first) {
    ls_grammar_matcher *ahead = ls_grammar_matcher_copy(*matcher);
    bool ok = true;
    for (size_t i = first; ok && i < tokens->count; i++)
        ok = ls_grammar_matcher_advance(ahead, tokens->ids[i]);
    ls_grammar_matcher_destroy(ok ? *matcher : ahead);
    if (ok)
        *matcher = ahead;
    else
        tokens->count = first;
}

/* Appends a random token that the mask allows, if the text can go on. */
static bool add_allowed_token(ls_grammar_matcher *matcher, uint64_t random, ls_tokens *tokens,
                              ls_error *error) {
    uint32_t mask[VOCABULARY_SIZE / 32];
    if (!ls_grammar_matcher_fill_mask(matcher, mask, VOCABULARY_SIZE, error))
        return false;
    int32_t allowed[VOCABULARY_SIZE], count = 0;
    for (int32_t token = 0; token < END_TOKEN; token++)
        if (mask[token / 32] >> token % 32 & 1)
            allowed[count++] = token;
    if (count)
        ls_tokens_push(tokens, allowed[random % count]);
    return true;
}

/* Draws a random text of the grammar. Most steps try one of the phrases, since random tokens would
 * seldom spell markup. */
static bool sample_reply(const ls_tokenizer *tokenizer, const ls_grammar *grammar,
                         const json_t *phrases, uint64_t seed, ls_tokens *tokens, ls_error *error) {
    ls_grammar_matcher *matcher = ls_grammar_matcher_create(grammar, &(int32_t){END_TOKEN}, 1);
    bool ok = true;
    for (uint64_t step = 0; ok; step += 2) {
        uint64_t kind = ls_random(seed, step) % 16, random = ls_random(seed, step + 1);
        if (kind == 0 && ls_grammar_matcher_may_end(matcher))
            break;
        size_t first = tokens->count;
        ok = kind <= 2
                 ? add_allowed_token(matcher, random, tokens, error)
                 : encode(tokenizer, json_array_get(phrases, random % json_array_size(phrases)),
                          tokens, error);
        advance_or_drop(&matcher, tokens, first);
        if (step > MAX_SAMPLE_STEPS)
            ok = ls_fail(error, "a sample does not end");
    }
    ls_grammar_matcher_destroy(matcher);
    return ok;
}

static bool build_grammar(const ls_chat *chat, const ls_reply_format *format, json_t *json,
                          ls_grammar **grammar, ls_error *error) {
    ls_fields fields = {.object = json, .error = error};
    const char *choices[8];
    json_t *list = ls_field(&fields, "choices");
    for (size_t i = 0; i < json_array_size(list); i++)
        choices[i] = json_string_value(json_array_get(list, i));
    ls_reply_constraint constraint = {.tool_choice = (ls_tool_choice)ls_field_int(
                                          &fields, "tool_choice", 0, 0, LS_TOOL_CHOICE_NAMED),
                                      .tool_name = ls_field_text(&fields, "tool_name", NULL),
                                      .single_call = ls_field_flag(&fields, "single_call", false),
                                      .schema_json = ls_field_text(&fields, "schema_json", NULL),
                                      .json_object = ls_field_flag(&fields, "json_object", false),
                                      .regex = ls_field_text(&fields, "regex", NULL),
                                      .choices = list ? choices : NULL,
                                      .choice_count = (int)json_array_size(list)};
    return !fields.failed && ls_reply_grammar(chat, format, &constraint, grammar, error);
}

static json_t *add_list(json_t *object, const char *key) {
    json_object_set_new(object, key, json_array());
    return json_object_get(object, key);
}

bool answer_about_replies(const ls_tokenizer *tokenizer, const ls_chat *chat,
                          ls_reply_format format, json_t *job, json_t *answer, ls_error *error) {
    json_t *replies = json_object_get(job, "replies"),
           *constraint = json_object_get(job, "constraint");
    json_t *whole = add_list(answer, "whole"), *streamed = add_list(answer, "streamed"),
           *accepted = add_list(answer, "accepted"), *texts = add_list(answer, "generated");
    size_t samples = (size_t)json_integer_value(json_object_get(job, "samples"));
    bool every_cut = json_is_true(json_object_get(job, "every_cut"));
    ls_grammar *grammar = NULL;
    bool ok = !constraint || build_grammar(chat, &format, constraint, &grammar, error);
    for (size_t i = 0; ok && i < json_array_size(replies) + samples; i++) {
        ls_tokens tokens = {0};
        ok = samples ? sample_reply(tokenizer, grammar, json_object_get(job, "phrases"), i, &tokens,
                                    error)
                     : encode(tokenizer, json_array_get(replies, i), &tokens, error);
        json_array_append_new(accepted,
                              grammar ? json_boolean(accepts(grammar, &tokens)) : json_null());
        size_t bytes;
        char *text = ls_tokenizer_bytes(tokenizer, tokens.ids, tokens.count, true, &bytes);
        json_array_append_new(texts, json_stringn(text, bytes));
        format.streams_calls = false;
        ok = ok && add_parts(whole, format, (ls_span){text, bytes}, every_cut, error);
        format.streams_calls = true;
        ok = ok && add_parts(streamed, format, (ls_span){text, bytes}, every_cut, error);
        free(text);
        free(tokens.ids);
    }
    ls_grammar_release(grammar);
    return ok;
}
