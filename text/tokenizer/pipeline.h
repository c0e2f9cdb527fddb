/* The path from text to token ids, as a list of steps. Each step rewrites or splits a piece of text
 * and passes the results to the next step. Each piece that leaves the last step is one word for
 * BPE. */
#ifndef LOCKSTEP_TEXT_TOKENIZER_PIPELINE_H
#define LOCKSTEP_TEXT_TOKENIZER_PIPELINE_H

#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"

enum { LS_MAX_STEPS = 32 };

typedef enum {
    LS_STEP_ADDED,      /* extracts the added tokens in `added` */
    LS_STEP_SPLIT,      /* splits at the matches of `pattern`, as `delimiter` says */
    LS_STEP_NFC,        /* normalizes to Unicode NFC */
    LS_STEP_REPLACE,    /* replaces each match of `pattern` with `text` */
    LS_STEP_PREFIX,     /* prepends `text`, as `prefix` says */
    LS_STEP_BYTE_LEVEL, /* applies GPT-2's byte-to-character mapping */
} ls_step_kind;

/* What a split does with each delimiter: the "behavior" of the Split pre-tokenizer. */
typedef enum {
    LS_DELIMITER_ISOLATED,      /* it becomes a piece of its own */
    LS_DELIMITER_REMOVED,       /* it is dropped */
    LS_DELIMITER_WITH_PREVIOUS, /* it ends the piece before it */
    LS_DELIMITER_WITH_NEXT,     /* it starts the piece after it */
    LS_DELIMITER_CONTIGUOUS,    /* adjacent delimiters form one piece */
} ls_delimiter;

/* Which pieces get the prefix. */
typedef enum {
    LS_PREFIX_ALWAYS,
    LS_PREFIX_IF_MISSING,
    LS_PREFIX_IF_MISSING_AT_START, /* only the piece that starts the whole text */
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

/* Zero-initialise before use. The pipeline owns everything that its steps point to. */
typedef struct {
    ls_pipeline_step steps[LS_MAX_STEPS];
    int step_count;
    ls_bpe *bpe;
    /* The special tokens, such as BOS, that the post-processor puts around a text. */
    ls_tokens leading_specials, trailing_specials;
} ls_pipeline;

void ls_pipeline_free(ls_pipeline *pipeline);

/* Appends the token ids of `text`, which must be valid UTF-8, without the special tokens, such as
 * BOS, that surround a text.
 *
 * To prevent control-token injection, `taint` flags each byte that came from a request and not from
 * the chat template, and `is_control` flags each token id, such as that of <|im_end|>, that those
 * bytes must not produce. Both are NULL if no such guard is wanted. */
bool ls_pipeline_encode(const ls_pipeline *pipeline, ls_span text, const char *taint,
                        const bool *is_control, ls_tokens *tokens, ls_error *error);

/* Like ls_pipeline_encode without a guard, for the middle of a text: no step adds its prefix. */
bool ls_pipeline_encode_continuation(const ls_pipeline *pipeline, ls_span text, ls_tokens *tokens,
                                     ls_error *error);

/* Rewrites `text` in place with steps [first, end), none of which may split it. */
bool ls_pipeline_rewrite(const ls_pipeline *pipeline, int first, int end, ls_buffer *text,
                         ls_error *error);

#endif
