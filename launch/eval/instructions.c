/* Instructions: so many of each rule, as rules.h words and checks them. */
#include <stdlib.h>

#include "launch/eval/quiz.h"
#include "launch/eval/rules.h"

enum { ANSWER_TOKENS = 96 };

static bool add_instruction(const syllabus *from, rule which, int sample, exam *paper,
                            ls_error *error) {
    instruction given = write_instruction(which, from->seed, sample);
    size_t start = paper->tokens.count;
    bool ok = encode_question(from, ls_span_of(given.text), "", &paper->tokens, error);
    free(given.text);
    /* A base model does not end its turn, so its first paragraph is its answer. */
    add_question(paper,
                 (question){start, paper->tokens.count - start, .max_tokens = ANSWER_TOKENS,
                            .stop = from->chat ? NULL : "\n\n", .part = which, .sample = sample});
    return ok;
}

static bool set_instructions(const syllabus *from, exam *paper, ls_error *error) {
    for (rule which = 0; which < RULES; which++) {
        json_array_append_new(paper->parts,
                              json_pack("{s:s, s:s}", "group", rule_names[which].group, "kind",
                                        rule_names[which].kind));
        for (int sample = 0; sample < samples_of(from); sample++)
            if (!add_instruction(from, which, sample, paper, error))
                return false;
    }
    return paper->context <= from->max_context ||
           ls_fail(error, "the instructions need a context of %d, and the limit is %d",
                   paper->context, from->max_context);
}

static void mark_instructions(const syllabus *from, exam *paper, const exam *baseline,
                              json_t *row) {
    for (question *each = paper->questions; each < paper->questions + paper->count; each++) {
        instruction given = write_instruction(each->part, from->seed, each->sample);
        each->passed = obeys(&given, ls_contents(&each->text), each->cut);
        free(given.text);
    }
    count_passes(from, paper, baseline, row);
}

const task instructions_task = {set_instructions, mark_instructions};
