#include "launch/eval/quiz.h"

#include <math.h>
#include <stdlib.h>

#include "launch/api/outcome.h"
#include "launch/eval/statistics.h"
#include "launch/results/results.h"
#include "text/chat/chat.h"

enum { DEFAULT_SAMPLES = 16 };

int samples_of(const syllabus *from) {
    return from->given->samples ? from->given->samples : DEFAULT_SAMPLES;
}

static bool encode_chat(const ls_chat *chat, ls_span message, const char *opening,
                        ls_tokens *tokens, ls_error *error) {
    /* Reasoning would use up the tokens that the answer has, and Llama 3.2 would put in today's
     * date, so that tomorrow's answers differ. */
    ls_conversation talk = {
        json_pack("[{s:s, s:s%}]", "role", "user", "content", message.text, message.bytes),
        .variables =
            json_pack("{s:b, s:s}", "enable_thinking", false, "date_string", "26 Jul 2024"),
        .add_generation_prompt = !*opening, .continue_final_message = *opening};
    if (*opening)
        json_array_append_new(talk.messages,
                              json_pack("{s:s, s:s}", "role", "assistant", "content", opening));
    ls_buffer text = {0};
    bool ok = ls_chat_encode(chat, &talk, &text, tokens, error);
    free(text.text);
    json_decref(talk.messages);
    json_decref(talk.variables);
    return ok || ls_fail(error, "%s; --no-chat does without the template", error->message);
}

bool encode_question(const syllabus *from, ls_span message, const char *opening, ls_tokens *tokens,
                     ls_error *error) {
    if (from->chat)
        return encode_chat(from->chat, message, opening, tokens, error);
    char *text = ls_format("%.*s\nAnswer:%s%s", (int)message.bytes, message.text,
                           *opening ? " " : "", opening);
    bool ok = ls_tokenizer_encode(from->tokenizer, text, strlen(text), tokens, error);
    free(text);
    return ok;
}

static void put_share(json_t *to, int passed, int samples) {
    interval range = samples > 0 ? share_interval(passed, samples) : (interval){NAN, NAN};
    json_object_update_new(to, json_pack("{s:i, s:i}", "samples", samples, "passed", passed));
    put_figure(to, "share", (double)passed / samples);
    put_figure(to, "share_low", range.low);
    put_figure(to, "share_high", range.high);
}

static json_t *list_answers(const exam *paper) {
    json_t *answers = json_array();
    for (const question *each = paper->questions; each < paper->questions + paper->count; each++) {
        ls_buffer prompt = {0};
        ls_tokenizer_detokenize(paper->tokenizer, paper->tokens.ids + each->start, each->count,
                                &prompt, &(ls_error){0});
        json_t *ids = json_array();
        for (size_t i = 0; i < each->answer.count; i++)
            json_array_append_new(ids, json_integer(each->answer.ids[i]));
        json_array_append_new(answers, json_pack("{s:i, s:o, s:o, s:o, s:b}", "part", each->part,
                                                 "prompt", string_of(ls_contents(&prompt)), "text",
                                                 string_of(ls_contents(&each->text)), "token_ids",
                                                 ids, "passed", each->passed));
        free(prompt.text);
    }
    return answers;
}

void count_passes(const syllabus *from, const exam *paper, const exam *baseline, json_t *row) {
    struct {
        int passed, samples;
    } *counts = ls_alloc(json_array_size(paper->parts), sizeof *counts);
    int passed = 0, lost = 0, gained = 0;
    for (size_t i = 0; i < paper->count; i++) {
        const question *each = &paper->questions[i];
        counts[each->part].samples++;
        counts[each->part].passed += each->passed;
        passed += each->passed;
        lost += baseline && baseline->questions[i].passed && !each->passed;
        gained += baseline && !baseline->questions[i].passed && each->passed;
    }
    for (size_t i = 0; i < json_array_size(paper->parts); i++)
        put_share(json_array_get(paper->parts, i), counts[i].passed, counts[i].samples);
    free(counts);

    json_object_update_new(
        row, json_pack("{s:I, s:b}", "seed", (json_int_t)from->seed, "chat", from->chat != NULL));
    put_share(row, passed, (int)paper->count);
    json_object_set_new(row, "lost", baseline ? json_integer(lost) : json_null());
    json_object_set_new(row, "gained", baseline ? json_integer(gained) : json_null());
    put_figure(row, "p_value", baseline ? chance_of_split(lost, gained) : NAN);
    json_object_set(row, "parts", paper->parts);
    if (from->given->answers)
        json_object_set_new(row, "answers", list_answers(paper));
}
