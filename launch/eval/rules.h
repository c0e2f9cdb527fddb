/* Instructions that a program can verify, in the manner of IFEval: how each kind is worded, and
 * which answers follow it. The checks look at an answer's form, not at whether it is true. */
#ifndef LOCKSTEP_LAUNCH_EVAL_RULES_H
#define LOCKSTEP_LAUNCH_EVAL_RULES_H

#include <stdint.h>

#include "base/span.h"

/* What an instruction demands of the answer. */
typedef enum {
    RULE_JSON,
    RULE_BULLETS,
    RULE_CAPITALS,
    RULE_MAX_WORDS,
    RULE_ITEM_COUNT,
    RULE_FIRST_WORD,
    RULE_LAST_WORD,
    RULE_KEYWORD,
    RULE_KINDS
} rule_kind;

/* A rule's name in result rows. */
typedef struct {
    const char *group, *kind;
} rule_name;
extern const rule_name rule_names[RULE_KINDS];

typedef struct {
    rule_kind rule;
    int number;          /* the age, the most words, or the number of items that is asked for */
    char *text;          /* as the model reads it */
    const char *word;    /* that the answer must contain: a person's name, or a keyword */
    const char *subject; /* that the answer must be about */
} instruction;

enum { MAX_RULE_SAMPLES = 128 };

/* The same arguments give the same instruction, and each `sample` below MAX_RULE_SAMPLES gives a
 * different one. Free its `text`. */
instruction make_instruction(rule_kind rule, uint64_t seed, int sample);

/* An answer that was `truncated` at the token limit always fails. */
bool follows_instruction(const instruction *asked, ls_span answer, bool truncated);

#endif
