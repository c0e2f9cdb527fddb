/* The way from text to ids, as a list of steps. Each step rewrites or cuts a piece of text and
 * hands the results to the next; what comes out of the last is a word for BPE. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_PIPELINE_H
#define LOCKSTEP_TEXT_TOKENIZER_PIPELINE_H

#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"

enum { LS_MAX_STEPS = 32 };

typedef enum {
    LS_STEP_ADDED,   /* picks out the tokens of `added` */
    LS_STEP_SPLIT,   /* cuts at the matches of `pattern`, as `delimiter` says */
    LS_STEP_COMPOSE, /* NFC */
    LS_STEP_REPLACE, /* puts `text` for each match of `pattern` */
    LS_STEP_PREFIX,  /* puts `text` in front, as `prefix` says */
    LS_STEP_SPELL,   /* spells the bytes in the byte-level alphabet */
} ls_step_kind;

typedef enum {
    LS_DELIMITER_ISOLATED,
    LS_DELIMITER_REMOVED,
    LS_DELIMITER_WITH_PREVIOUS,
    LS_DELIMITER_WITH_NEXT,
    LS_DELIMITER_CONTIGUOUS,
} ls_delimiter;

typedef enum {
    LS_PREFIX_ALWAYS,
    LS_PREFIX_IF_MISSING,
    LS_PREFIX_IF_MISSING_AT_START, /* of the whole text */
} ls_prefix;

typedef struct {
    ls_step_kind kind;
    ls_added_set *added;
    ls_pattern *pattern;
    ls_buffer text;
    ls_delimiter delimiter;
    bool inverted; /* the delimiters are what lies between the matches */
    ls_prefix prefix;
} ls_pipeline_step;

/* Start from zeros. It owns what its steps point to. */
typedef struct {
    ls_pipeline_step steps[LS_MAX_STEPS];
    int step_count;
    ls_bpe *bpe;
    ls_tokens before, after; /* the post-processor's ids */
} ls_pipeline;

void ls_pipeline_free(ls_pipeline *pipeline);

/* Appends the ids of valid UTF-8, without `before` and `after`. `marks` and `controls` are as in
 * guard.h, or both NULL. */
bool ls_pipeline_encode(const ls_pipeline *pipeline, ls_span text, const char *marks,
                        const bool *controls, ls_tokens *tokens, ls_error *error);

/* Passes `text` through the steps from `first` up to `end`, none of which cuts it. */
bool ls_pipeline_rewrite(const ls_pipeline *pipeline, int first, int end, ls_buffer *text,
                         ls_error *error);

#endif
