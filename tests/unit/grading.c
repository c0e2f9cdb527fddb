/* Tests how eval words its instructions and grades the answers, and its statistics. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launch/eval/rules.h"
#include "launch/eval/statistics.h"
#include "tests/support/suite.h"

static void answers_are_graded_by_their_form(void) {
    static const struct {
        rule_kind rule;
        int number;
        bool passes;
        const char *answer;
    } cases[] = {
        {RULE_JSON, 30, true, "{\"age\": 30, \"name\": \"Anna\"}"},
        {RULE_JSON, 30, true, "```json\n{\"name\": \"Anna\", \"age\": 30}\n```\n"},
        {RULE_JSON, 31, false, "{\"name\": \"Anna\", \"age\": 30}"},
        {RULE_JSON, 30, false, "{\"name\": \"Anna\", \"age\": 30} Anything else?"},
        {RULE_JSON, 30, false, "Here: {\"name\": \"Anna\", \"age\": 30}"},
        {RULE_JSON, 30, false, "{\"name\": \"Anna\", \"age\": 30"},
        {RULE_BULLETS, 0, true, "Some fruits:\n\n- Apple\r\n- **Pear** \n"},
        {RULE_BULLETS, 0, false, "- Green apple"},
        {RULE_BULLETS, 0, false, "- Apple\n- Pear\n- apple"},
        {RULE_BULLETS, 0, false, "1. Apple\n2. Pear"},
        {RULE_BULLETS, 0, false, "- Apple\n- Pear\nEnjoy:"},
        {RULE_CAPITALS, 0, true, "\"ANNA HAS A LAMP.\""},
        {RULE_CAPITALS, 0, false, "ANNA HAS a LAMP."},
        {RULE_CAPITALS, 0, false, "ANNA HAS A TENT."},
        {RULE_MAX_WORDS, 5, true, "It's for well-lit reading, mostly."},
        {RULE_MAX_WORDS, 4, false, "It's for well-lit reading, mostly."},
        {RULE_MAX_WORDS, 9, false, "the the the"},
        {RULE_MAX_WORDS, 20, false, "Please say in one sentence what it does."},
        {RULE_ITEM_COUNT, 3, true, "1. Oak\n2) Elm\n3. Ash"},
        {RULE_ITEM_COUNT, 2, false, "1. Oak\n2. Elm\n3. Ash"},
        {RULE_ITEM_COUNT, 3, false, "1. Oak\n2. Elm\n4. Ash"},
        {RULE_ITEM_COUNT, 3, false, "1. Oak\n2. Elm\n3."},
        {RULE_FIRST_WORD, 0, true, " anna, lamps give light."},
        {RULE_FIRST_WORD, 0, false, "Lamps give light, Anna."},
        {RULE_FIRST_WORD, 0, false, "Anna likes green tea."},
        {RULE_LAST_WORD, 0, true, "Lamps give light, Anna!\n"},
        {RULE_LAST_WORD, 0, false, "Anna, lamps give light."},
        {RULE_KEYWORD, 0, true, "Lamps, Anna, give light."},
        {RULE_KEYWORD, 0, false, "Lamps give Hannah light."},
    };
    for (int i = 0; i < LS_COUNT(cases); i++) {
        instruction given = {.rule = cases[i].rule,
                             .number = cases[i].number,
                             .text = "Say in one sentence what a lamp is for.",
                             .word = "Anna",
                             .subject = "lamp"};
        ls_span answer = ls_span_of(cases[i].answer);
        CHECK(follows_instruction(&given, answer, false) == cases[i].passes, "%s", cases[i].answer);
        CHECK(!follows_instruction(&given, answer, true), "truncated: %s", cases[i].answer);
    }
}

static void instructions_differ_and_neither_silence_nor_an_echo_passes(void) {
    for (rule_kind which = 0; which < RULE_KINDS; which++) {
        instruction all[MAX_RULE_SAMPLES];
        for (int i = 0; i < MAX_RULE_SAMPLES; i++) {
            all[i] = make_instruction(which, 5, i);
            CHECK(!follows_instruction(&all[i], ls_span_of(""), false), "silence: %s", all[i].text);
            CHECK(!follows_instruction(&all[i], ls_span_of(all[i].text), false), "echo: %s",
                  all[i].text);
            int repeats = 0;
            for (int earlier = 0; earlier < i; earlier++)
                repeats += strcmp(all[earlier].text, all[i].text) == 0;
            CHECK(repeats == 0, "twice: %s", all[i].text);
        }
        for (int i = 0; i < MAX_RULE_SAMPLES; i++)
            free(all[i].text);
    }
}

static void intervals_and_p_values_have_their_known_values(void) {
    interval range = wilson_interval(8, 10);
    CHECK(fabs(range.low - 0.4902) < 1e-4 && fabs(range.high - 0.9433) < 1e-4, "%g to %g",
          range.low, range.high);
    CHECK(wilson_interval(0, 3).low == 0 && wilson_interval(3, 3).high == 1, "the ends are exact");
    CHECK(fabs(mcnemar_p_value(9, 1) - 22.0 / 1024) < 1e-12, "%g", mcnemar_p_value(9, 1));
    CHECK(fabs(mcnemar_p_value(0, 5) - 2.0 / 32) < 1e-12, "%g", mcnemar_p_value(0, 5));
    CHECK(mcnemar_p_value(0, 0) == 1 && mcnemar_p_value(4, 4) == 1, "an even split");
}

/* Each value is mostly the one before it, so a margin that took them as independent would hold
 * the true mean, 0, about half of the time. */
static void the_margin_holds_the_mean_of_a_correlated_series(void) {
    enum { TRIALS = 1000, VALUES = 2000 };
    float values[VALUES];
    int held = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        for (int i = 0; i < VALUES; i++)
            values[i] = (i > 0 ? 0.8F * values[i - 1] : 0) +
                        (ls_random(ls_mix(trial), i) % 2 ? 1.0F : -1.0F);
        mean_estimate found = mean_of_series(values, NULL, VALUES);
        held += fabs(found.value) <= found.margin;
    }
    CHECK(held >= 920 && held <= 975, "it held %d times in %d", held, TRIALS);
    mean_estimate none = mean_of_series(values, values, VALUES);
    CHECK(none.value == 0 && none.margin == 0, "%g +-%g", none.value, none.margin);
    CHECK(isnan(mean_of_series(values, NULL, 100).margin), "too short for a margin");
}

int main(void) {
    return RUN_SUITE(TEST(answers_are_graded_by_their_form),
                     TEST(instructions_differ_and_neither_silence_nor_an_echo_passes),
                     TEST(intervals_and_p_values_have_their_known_values),
                     TEST(the_margin_holds_the_mean_of_a_correlated_series));
}
