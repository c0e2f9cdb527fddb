/* The instruction-following task, in the manner of IFEval. A rule is a kind of instruction that a
 * program can verify, such as "answer in JSON". Each rule gets --samples prompts (items of the eval
 * set), and is one part of the results, whose pass rate is reported separately. */
#include <stdlib.h>

#include "launch/eval/pass_fail.h"
#include "launch/eval/rules.h"

enum { MAX_ANSWER_TOKENS = 96 };

/* Adds prompt number `sample` of a rule to the set. */
static bool add_instruction(const task_settings *settings, rule_kind rule, int sample,
                            eval_set *set, ls_error *error) {
    instruction asked = make_instruction(rule, settings->seed, sample);
    size_t first_token = set->tokens.count;
    bool ok = encode_question(settings, ls_span_of(asked.text), "", &set->tokens, error);
    free(asked.text);
    /* A base model does not end its turn, so its first paragraph counts as its answer. */
    add_item(set, (eval_item){.first_token = first_token,
                              .prompt_tokens = set->tokens.count - first_token,
                              .max_tokens = MAX_ANSWER_TOKENS,
                              .stop = settings->chat ? NULL : "\n\n",
                              .part_index = rule,
                              .sample = sample});
    return ok;
}

static bool build_instructions(const task_settings *settings, eval_set *set, ls_error *error) {
    for (rule_kind rule = 0; rule < RULE_KINDS; rule++) {
        json_array_append_new(set->parts, json_pack("{s:s, s:s}", "group", rule_names[rule].group,
                                                    "kind", rule_names[rule].kind));
        for (int sample = 0; sample < sample_count(settings); sample++)
            if (!add_instruction(settings, rule, sample, set, error))
                return false;
    }
    if (set->context > settings->max_context)
        return ls_fail(error, "the instructions need a context of %d tokens, but the limit is %d",
                       set->context, settings->max_context);
    return true;
}

/* Makes each item's instruction again from the seed, and checks the answer against it. */
static void grade_instructions(const task_settings *settings, eval_set *set,
                               const eval_set *baseline, json_t *row) {
    for (eval_item *item = set->items; item < set->items + set->item_count; item++) {
        instruction asked = make_instruction(item->part_index, settings->seed, item->sample);
        item->passed =
            follows_instruction(&asked, ls_contents(&item->answer_text), item->truncated);
        free(asked.text);
    }
    add_pass_counts(settings, set, baseline, row);
}

const task_functions instructions_task = {.build = build_instructions, .grade = grade_instructions};
