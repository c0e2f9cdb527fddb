/* Instructions that a program can check: how each kind is worded, and what obeys it. The checks
 * are of form, and do not know whether an answer is true. */
#ifndef LOCKSTEP_LAUNCH_EVAL_RULES_H
#define LOCKSTEP_LAUNCH_EVAL_RULES_H

#include <stdint.h>

#include "text/span.h"

typedef enum {
    AS_JSON,
    AS_BULLETS,
    IN_CAPITALS,
    FEW_WORDS,
    SO_MANY_ITEMS,
    FIRST_WORD,
    LAST_WORD,
    SOME_WORD,
    RULES
} rule;

typedef struct {
    const char *group, *kind;
} rule_name;
extern const rule_name rule_names[RULES];

typedef struct {
    rule rule;
    int number; /* an age, or a count */
    char *text;
    const char *word;    /* that the answer must have: a name, or the one that was asked for */
    const char *subject; /* that it must speak of */
} instruction;

enum { RULE_SAMPLES = 128 };

/* The same for the same arguments, and another for each of a seed's RULE_SAMPLES. Free its text. */
instruction write_instruction(rule which, uint64_t seed, int sample);

/* `cut`: the model had not finished. */
bool obeys(const instruction *given, ls_span answer, bool cut);

#endif
