/* Prompts and pass rates for the tasks whose answers pass or fail. An item is one question with its
 * answer. A part is a group of items with a pass rate of its own, such as one kind of instruction.
 * In result rows, the pass rate has the key "share". */
#include "launch/eval/pass_fail.h"

#include <math.h>
#include <stdlib.h>

#include "launch/api/request_output.h"
#include "launch/eval/statistics.h"
#include "launch/results/results.h"
#include "lockstep/chat.h"

enum { DEFAULT_SAMPLES = 16 };

int sample_count(const task_settings *settings) {
    return settings->given->samples ? settings->given->samples : DEFAULT_SAMPLES;
}

/* Appends to `tokens` the chat template's prompt for one user message. A non-empty `answer_prefix`
 * starts the assistant's reply, which the model then continues. */
static bool encode_chat(const ls_chat *chat, ls_span question, const char *answer_prefix,
                        ls_tokens *tokens, ls_error *error) {
    bool has_prefix = *answer_prefix != '\0';
    json_t *messages =
        json_pack("[{s:s, s:s%}]", "role", "user", "content", question.text, question.bytes);
    if (has_prefix)
        json_array_append_new(
            messages, json_pack("{s:s, s:s}", "role", "assistant", "content", answer_prefix));
    char *messages_json = json_dumps(messages, JSON_COMPACT);
    /* Thinking would use up the answer's tokens. The date is fixed because Llama 3.2's template
     * would put in today's, and the results would change from day to day. */
    ls_chat_request request = {.messages_json = messages_json,
                               .variables_json =
                                   "{\"enable_thinking\": false, \"date_string\": \"26 Jul 2024\"}",
                               .add_generation_prompt = !has_prefix,
                               .continue_final_message = has_prefix};
    bool ok = ls_chat_build_prompt(chat, &request, tokens, NULL, error);
    free(messages_json);
    json_decref(messages);
    return ok ||
           ls_fail(error, "%s; use --no-chat to prompt without the chat template", error->message);
}

bool encode_question(const task_settings *settings, ls_span question, const char *answer_prefix,
                     ls_tokens *tokens, ls_error *error) {
    if (settings->chat)
        return encode_chat(settings->chat, question, answer_prefix, tokens, error);
    char *text = ls_format("%.*s\nAnswer:%s%s", (int)question.bytes, question.text,
                           *answer_prefix ? " " : "", answer_prefix);
    bool ok = ls_tokenizer_encode(settings->tokenizer, text, strlen(text), tokens, error);
    free(text);
    return ok;
}

typedef struct {
    int passed, samples;
} pass_count;

/* Adds the counts, the pass rate and its 95% interval to a row, or to one of its parts. */
static void add_pass_rate(json_t *object, pass_count count) {
    interval range = {NAN, NAN};
    if (count.samples > 0)
        range = wilson_interval(count.passed, count.samples);
    set_integer(object, "samples", count.samples);
    set_integer(object, "passed", count.passed);
    set_number(object, "share", (double)count.passed / count.samples);
    set_number(object, "share_low", range.low);
    set_number(object, "share_high", range.high);
}

/* A new array with each item's prompt and answer, for --answers. */
static json_t *list_answers(const eval_set *set) {
    json_t *answers = json_array();
    for (const eval_item *item = set->items; item < set->items + set->item_count; item++) {
        size_t prompt_bytes = 0;
        char *prompt = ls_tokenizer_text(set->tokenizer, set->tokens.ids + item->first_token,
                                         item->prompt_tokens, &prompt_bytes, &(ls_error){0});
        json_t *ids = json_array();
        for (size_t i = 0; i < item->answer_tokens.count; i++)
            json_array_append_new(ids, json_integer(item->answer_tokens.ids[i]));
        json_t *answer = json_object();
        set_integer(answer, "part", item->part_index);
        json_object_set_new(answer, "prompt",
                            to_json_string((ls_span){prompt ? prompt : "", prompt_bytes}));
        json_object_set_new(answer, "text", to_json_string(ls_contents(&item->answer_text)));
        json_object_set_new(answer, "token_ids", ids);
        set_flag(answer, "passed", item->passed);
        json_array_append_new(answers, answer);
        free(prompt);
    }
    return answers;
}

void add_pass_counts(const task_settings *settings, const eval_set *set, const eval_set *baseline,
                     json_t *row) {
    pass_count *by_part = ls_alloc(json_array_size(set->parts), sizeof *by_part);
    pass_count total = {.samples = (int)set->item_count};
    int lost = 0, gained = 0; /* the items that only the baseline passed, and only this set */
    for (size_t i = 0; i < set->item_count; i++) {
        const eval_item *item = &set->items[i];
        by_part[item->part_index].samples++;
        by_part[item->part_index].passed += item->passed;
        total.passed += item->passed;
        if (baseline) {
            lost += baseline->items[i].passed && !item->passed;
            gained += !baseline->items[i].passed && item->passed;
        }
    }
    for (size_t i = 0; i < json_array_size(set->parts); i++)
        add_pass_rate(json_array_get(set->parts, i), by_part[i]);
    free(by_part);

    set_integer(row, "seed", (int64_t)settings->seed);
    set_flag(row, "chat", settings->chat != NULL);
    add_pass_rate(row, total);
    json_object_set_new(row, "lost", baseline ? json_integer(lost) : json_null());
    json_object_set_new(row, "gained", baseline ? json_integer(gained) : json_null());
    set_number(row, "p_value", baseline ? mcnemar_p_value(lost, gained) : NAN);
    json_object_set(row, "parts", set->parts);
    if (settings->given->answers)
        json_object_set_new(row, "answers", list_answers(set));
}
