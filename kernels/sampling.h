/* Sampling from logits that are sharded across ranks by vocabulary and are never gathered. This
 * header holds the operands, and the arithmetic that all back ends share.
 *
 * A sample is one token to be chosen, and its slot is the index of its sequence's state on the
 * device, or LS_PADDING if it only fills the batch. A token's score is its logit after logit bias
 * and penalties, or -infinity if the sample's mask forbids it. The filters are top-k, top-p and
 * min-p. A step runs the following, where lines 1 and 2 are needed only if some sample has a
 * filter:
 *
 *     1. local_max, all-reduce (max)
 *     2. for each pass: histogram, all-reduce (sum), refine_threshold
 *     3. local_argmax, all-gather, global_argmax
 *
 * Line 2 is a radix select, which finds a filter's threshold exactly and without sorting. It maps
 * each score to an integer key (ls_score_key), and each pass finds one byte of the threshold's key.
 * Top-k's passes come first, and count tokens. Top-p's passes then sum the fixed-point
 * probabilities of the tokens that top-k kept. All sums are of integers, so the result is the same
 * at every rank count. Tokens that tie with a threshold are all kept.
 *
 * Line 3 samples from the remaining tokens with the Gumbel-max trick (ls_perturbed_logit).
 * The softmax's denominator, for logprobs, is a sum of integers too (exp_sum.h). So no result
 * depends on the shards, as long as each starts at a multiple of LS_TILE.
 *
 * Speculative decoding needs no rejection sampling. Each row of a decode span is sampled as it
 * would be alone, with the noise of its position. A draft is accepted if it equals the sample of
 * the row before it, and all earlier drafts were accepted (ls_accept_span). */
#ifndef LOCKSTEP_KERNELS_SAMPLING_H
#define LOCKSTEP_KERNELS_SAMPLING_H

#include "kernels/exp_sum.h"

enum {
    LS_BINS = 256,                    /* in a histogram: one for each value of a byte */
    LS_FILTER_PASSES = 4,             /* one for each byte of a key */
    LS_PASSES = 2 * LS_FILTER_PASSES, /* top-k's, then top-p's */
    LS_NO_TOKEN = -1,
    LS_MAX_TOP_LOGITS = 128,
    LS_MASK_WORD_TOKENS = 32,
};

/* Returns the code that stands, as a row's token, for an entry of its slot in `last_sampled`. Entry
 * 0 is the sequence's latest token (LS_LAST_SAMPLED), and entry j is a model drafter's draft j. */
LS_INLINE int32_t ls_device_token_code(int entry) {
    return LS_LAST_SAMPLED - entry;
}

/* Returns `token`, or the token that it stands for if it is a code. */
LS_INLINE int32_t ls_resolve_token(const int32_t *last_sampled, int slot, int32_t token) {
    return token >= 0 ? token : last_sampled[slot * LS_MAX_DECODE_ROWS + LS_LAST_SAMPLED - token];
}

/* The parameters of one sample. A sample whose slot is LS_PADDING is skipped. */
typedef struct {
    uint64_t noise_key; /* a hash of the seed, the completion's index and the position */
    int32_t slot;
    int32_t top_k;     /* 0: off */
    float temperature; /* 0: greedy, and then all three filters are off */
    float top_p;       /* 1: off */
    float min_p;       /* 0: off */
    float repetition_penalty, frequency_penalty, presence_penalty;
    /* If set, the slot's penalty state is valid: logit bias and penalties are applied, and the
     * sampled token is counted in that state. */
    bool penalised;
    bool logprob;          /* return the sampled token's logprob */
    bool wants_top_logits; /* fill `top_logits`, for top logprobs */
    /* If set, nothing is sampled: the result is `forced_token` with its logprob, as prompt logprobs
     * need. Such a sample is greedy and not penalised. It changes nothing in its slot, so a step
     * may have many of them for one slot. */
    bool forced;
    int32_t forced_token;

    /* The row's place in its decode span: 0 for the latest token, and j for draft j. A span's
     * samples are consecutive. */
    int32_t draft_index;
    int32_t draft_token; /* of a draft's row: a token, or an ls_device_token_code */
    int32_t mask_index;
    bool masked; /* only the tokens in mask `mask_index` may be chosen */
    /* For a model drafter: if positive, the result is stored as the slot's draft of this number,
     * and the penalty state is left alone. `draft_index` must then be 0. */
    uint8_t proposed_draft;
} ls_sampling_params;

/* A sequence's penalty state for one token of the vocabulary. */
typedef struct {
    float bias;    /* the request's logit bias */
    uint32_t seen; /* times generated, plus LS_IN_PROMPT if the prompt contains the token */
} ls_token_penalty;
#define LS_IN_PROMPT 0x80000000U

/* The state of one sample's radix select. */
typedef struct {
    uint64_t
        remaining_weight; /* what the tokens whose keys start with `prefix` must still add up to */
    uint32_t prefix;      /* the threshold's high bytes found so far; the other bytes are zero */
    uint32_t min_key;     /* tokens with lower keys were rejected by a finished filter */
} ls_threshold_search;

/* The token that wins a sample within one shard. */
typedef struct {
    float perturbed_logit; /* -infinity if the shard has no candidate */
    int32_t token;         /* its ID, the lowest if several tie; or LS_NO_TOKEN */
    float logit;           /* the token's raw logit: before bias, penalties and temperature */
    int32_t non_finite;    /* nonzero if any logit of the shard is NaN or infinite */
    ls_exp_sum exp_sum;    /* of the shard's raw logits; set only if the logprob is wanted */
} ls_shard_candidate;

typedef struct {
    int32_t token; /* LS_NO_TOKEN if any logit was NaN or infinite, or if `nothing_allowed` */
    float logit;   /* the token's raw logit */
    float logprob; /* of the raw logits' softmax; set only if it was asked for */
    bool nothing_allowed; /* the mask and the logit bias forbid every token */
    bool rejected;        /* the row follows a wrong draft, so the result is not valid */
} ls_sampled_token;

/* An entry in the list of a shard's highest raw logits. The list is in descending order, with the
 * lower token first in a tie. If the shard has too few tokens, the remaining entries are -infinity
 * and LS_NO_TOKEN. If a logit is NaN, the list is unspecified. */
typedef struct {
    float logit;
    int32_t token;
} ls_top_logit;

/* The operands of all the sampling operations, on one rank. */
typedef struct {
    int sample_count;
    const ls_sampling_params *samples;
    const float *logits; /* [sample][stride] */
    int stride;
    int first_token; /* the ID of the shard's first token */
    int count;       /* tokens in the shard, which may be 0; the rest of a stride is padding */
    ls_token_penalty *penalty_state; /* [slot][stride] */
    bool has_drafts;                 /* some sample may have a positive `draft_index` */
    /* [mask][stride / LS_MASK_WORD_TOKENS]: bit i % 32 of word i / 32 allows the shard's token i.
     */
    const uint32_t *masks;
    /* [count], or NULL. For a drafter with a smaller vocabulary: the ID in the target model of each
     * token of the shard, in ascending order. The noise and the result are then that ID's. No
     * sample may be penalised or forced, or want top logits. */
    const int32_t *token_map;

    /* Intermediate results. */
    float *max_scores;                       /* [sample]: the highest score */
    ls_threshold_search *searches;           /* [sample] */
    uint64_t *histograms;                    /* [sample][LS_BINS] */
    ls_shard_candidate *candidates;          /* [sample]: this shard's */
    int ranks;                               /* the number of shards */
    ls_shard_candidate *gathered_candidates; /* [rank][sample], in the vocabulary's order */

    /* Outputs. */
    ls_sampled_token *sampled; /* [sample] */
    int32_t *last_sampled;     /* [slot][LS_MAX_DECODE_ROWS]: see ls_device_token_code */
    int top_count;             /* at most LS_MAX_TOP_LOGITS */
    ls_top_logit *top_logits;  /* [sample][top_count] */
} ls_sampling;

/* Returns whether the sample is not padding, and uses top-k, top-p or min-p. */
LS_INLINE bool ls_has_filter(const ls_sampling_params *sample) {
    return sample->slot != LS_PADDING &&
           (sample->top_k > 0 || sample->top_p < 1 || sample->min_p > 0);
}

/* Returns whether the sample needs this pass of the radix select. The first LS_FILTER_PASSES passes
 * are for top-k, and the rest for top-p. */
LS_INLINE bool ls_takes_pass(const ls_sampling_params *sample, int pass) {
    return sample->slot != LS_PADDING &&
           (pass < LS_FILTER_PASSES ? sample->top_k > 0 : sample->top_p < 1);
}

/* Returns the ID of the shard's token number `local`. */
LS_INLINE int32_t ls_token_id(const ls_sampling *op, int local) {
    return op->token_map ? op->token_map[local] : op->first_token + local;
}

/* Returns the length of a mask that has a bit for each of `tokens`. */
LS_INLINE size_t ls_mask_words(int tokens) {
    return LS_CEIL_DIV(tokens, LS_MASK_WORD_TOKENS);
}

/* Returns the word of the sample's mask that holds the shard's token number `local`. */
LS_INLINE uint32_t ls_mask_word(const ls_sampling *op, const ls_sampling_params *sample,
                                int local) {
    return op->masks[((size_t)sample->mask_index * op->stride + local) / LS_MASK_WORD_TOKENS];
}

/* Returns how many drafts come before the token that the sample chooses. The penalty state does not
 * hold them yet, so the penalties count them separately. */
LS_INLINE int ls_earlier_draft_count(const ls_sampling_params *sample) {
    return sample->proposed_draft ? sample->proposed_draft - 1 : sample->draft_index;
}

/* Returns one of the drafts that come before sample `index`. `draft` counts from 1. */
LS_INLINE int32_t ls_earlier_draft(const ls_sampling *op, int index, int draft) {
    const ls_sampling_params *sample = &op->samples[index];
    int32_t token = sample->proposed_draft ? ls_device_token_code(draft)
                                           : sample[draft - sample->draft_index].draft_token;
    return ls_resolve_token(op->last_sampled, sample->slot, token);
}

/* Returns a logit after the logit bias and the repetition, presence and frequency penalties.
 * `penalty.seen` counts how often the token was generated, and has the bit LS_IN_PROMPT set if the
 * prompt contains it. */
LS_INLINE float ls_penalised_score(const ls_sampling_params *sample, float logit,
                                   ls_token_penalty penalty) {
    float score = logit + penalty.bias;
    if (!penalty.seen)
        return score;
    float generated = (float)(penalty.seen & ~LS_IN_PROMPT);
    score = score > 0 ? score / sample->repetition_penalty : score * sample->repetition_penalty;
    if (generated > 0)
        score = fmaf(-sample->frequency_penalty, generated, score - sample->presence_penalty);
    return score;
}

/* Maps a score to an unsigned key that sorts in the same order. Adding zero turns -0 into +0. */
LS_INLINE uint32_t ls_score_key(float score) {
    uint32_t bits = ls_float_bits(score + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* Returns the bit position of the key's byte that this pass finds. The highest byte comes first. */
LS_INLINE int ls_pass_shift(int pass) {
    return 24 - 8 * (pass % LS_FILTER_PASSES);
}

/* Returns the histogram bin of a token's key, which is the byte that this pass examines. Returns -1
 * if the key does not start with the threshold's bytes found so far (`prefix`), or is below an
 * earlier filter's threshold (`min_key`). */
LS_INLINE int ls_histogram_bin(const ls_threshold_search *search, int pass, uint32_t key) {
    uint32_t offset = (key ^ search->prefix) >> ls_pass_shift(pass);
    return key >= search->min_key && offset < LS_BINS ? (int)offset : -1;
}

/* Returns what a token adds to its histogram bin: 1 for top-k, and for top-p its probability in
 * fixed point, scaled so that the most likely token has 2^40. */
LS_INLINE uint64_t ls_histogram_weight(const ls_sampling_params *sample, int pass, float score,
                                       float max_score) {
    if (pass < LS_FILTER_PASSES)
        return 1;
    float relative = expf((score - max_score) / sample->temperature);
    return relative <= 1 ? (uint64_t)(relative * 1099511627776.0F) : 0; /* 0 for NaN */
}

/* Returns the weight that the tokens which a filter keeps must add up to: k for top-k, and p *
 * total for top-p. `total` is the sum of the filter's first histogram. */
LS_INLINE uint64_t ls_target_weight(const ls_sampling_params *sample, int pass, uint64_t total) {
    uint64_t target = pass < LS_FILTER_PASSES ? (uint64_t)sample->top_k
                                              : (uint64_t)ceil((double)total * sample->top_p);
    return LS_MAX(LS_MIN(target, total), 1U);
}

/* Records `bin` as the threshold's next byte. The caller sums the histogram from the top, and
 * passes the first bin at which that sum reaches the weight still needed, or bin 0 if the sum never
 * does. `above` is the total weight of the higher bins. After a filter's last pass, its threshold
 * becomes `min_key` and the search is ready for the next filter. */
LS_INLINE void ls_select_bin(ls_threshold_search *search, int pass, int bin, uint64_t above) {
    search->remaining_weight -= above;
    search->prefix |= (uint32_t)bin << ls_pass_shift(pass);
    if (ls_pass_shift(pass) == 0) {
        search->min_key = LS_MAX(search->min_key, search->prefix);
        search->prefix = 0;
    }
}

/* Returns the lowest key that passes all the filters: the higher of the threshold that the radix
 * select found (`min_key`) and min-p's, which is max_score + temperature * log(min_p). Call it only
 * for a sample that has a filter. */
LS_INLINE uint32_t ls_lowest_kept_key(const ls_sampling_params *sample,
                                      const ls_threshold_search *search, float max_score) {
    if (sample->min_p <= 0)
        return search->min_key;
    uint32_t min_p_key = ls_score_key(fmaf(sample->temperature, logf(sample->min_p), max_score));
    return LS_MAX(search->min_key, min_p_key);
}

/* Returns the token's random number, uniform in (0, 1): 40 bits hashed from the sample's seed
 * (`noise_key`) and the token, divided by 2^40 and kept below 1. Small values give the largest
 * Gumbel noise, and fp32 resolves small values finely. */
LS_INLINE float ls_uniform(const ls_sampling_params *sample, int token) {
    int64_t bits = (int64_t)(ls_random(sample->noise_key, (uint64_t)token) >> 24);
    float uniform = ((float)bits + 0.5F) / 1099511627776.0F;
    return LS_MIN(uniform, 0.99999994F);
}

/* Returns score / temperature plus Gumbel noise, or the bare score for greedy sampling. The token
 * with the highest result is a draw from softmax(score / temperature). The noise never exceeds
 * -log(uniform), which lets a back end reject most tokens without computing logarithms. */
LS_INLINE float ls_perturbed_logit(const ls_sampling_params *sample, float score, int token) {
    if (sample->temperature == 0)
        return score;
    return score / sample->temperature - logf(-log1pf(-ls_uniform(sample, token)));
}

/* Returns this shard's candidate token for sample `index`. That is `candidate` unless the sample is
 * forced, which means that its token is given and only its logprob is wanted. Then it is the given
 * token if this shard has it, and no token otherwise. */
LS_INLINE ls_shard_candidate ls_apply_forced_token(const ls_sampling *op, int index,
                                                   ls_shard_candidate candidate) {
    const ls_sampling_params *sample = &op->samples[index];
    if (!sample->forced)
        return candidate;
    int local = sample->forced_token - op->first_token;
    bool in_shard = local >= 0 && local < op->count;
    candidate.perturbed_logit = in_shard ? 0 : -INFINITY;
    candidate.token = in_shard ? sample->forced_token : LS_NO_TOKEN;
    candidate.logit = in_shard ? op->logits[(size_t)index * op->stride + local] : 0;
    return candidate;
}

/* Returns the result of sample `index`, which is not padding: the best of the shards' candidate
 * tokens, with its logprob. Every rank runs this and gets the same token. */
LS_INLINE ls_sampled_token ls_best_candidate(const ls_sampling *op, int index) {
    const ls_shard_candidate *best = &op->gathered_candidates[index];
    ls_exp_sum exp_sum = ls_empty_exp_sum();
    int32_t non_finite = 0;
    for (int rank = 0; rank < op->ranks; rank++) {
        const ls_shard_candidate *candidate =
            &op->gathered_candidates[rank * op->sample_count + index];
        best = candidate->perturbed_logit > best->perturbed_logit ? candidate : best;
        exp_sum = ls_add_exp_sums(exp_sum, candidate->exp_sum);
        non_finite |= candidate->non_finite;
    }
    ls_sampled_token choice = {non_finite ? LS_NO_TOKEN : best->token, best->logit,
                               /* logprob */ 0,
                               /* nothing_allowed */ !non_finite && best->token == LS_NO_TOKEN,
                               /* rejected */ false};
    if (op->samples[index].logprob)
        choice.logprob = best->logit - exp_sum.max_logit - ls_log_exp_sum_over_max(exp_sum);
    return choice;
}

/* Stores a sample's token as its sequence's next input, and counts it for the penalties. A
 * drafter's token is only stored. If the drafter has failed, token 0 is as good a guess as any. */
LS_INLINE void ls_record_token(const ls_sampling *op, const ls_sampling_params *sample,
                               int32_t token) {
    if (sample->forced)
        return;
    int32_t *slot_tokens = op->last_sampled + sample->slot * LS_MAX_DECODE_ROWS;
    if (sample->proposed_draft) {
        slot_tokens[sample->proposed_draft] = LS_MAX(token, 0);
        return;
    }
    slot_tokens[0] = token;
    int local = token - op->first_token;
    if (sample->penalised && local >= 0 && local < op->count)
        op->penalty_state[(size_t)sample->slot * op->stride + local].seen++;
}

/* Returns whether the result of sample `index`, which is a draft's, stands if the one before it
 * does. A row in which nothing is allowed never stands, so an empty mask cuts its span short. */
LS_INLINE bool ls_is_draft_right(const ls_sampling *op, int index) {
    const ls_sampling_params *sample = &op->samples[index];
    int32_t draft = ls_resolve_token(op->last_sampled, sample->slot, sample->draft_token);
    return draft == op->sampled[index - 1].token && !op->sampled[index].nothing_allowed;
}

/* The first half of `global_argmax`: stores the result of sample `index`. In a step without drafts
 * it also records the token, and the second half is not needed. */
LS_INLINE void ls_choose_token(const ls_sampling *op, int index) {
    const ls_sampling_params *sample = &op->samples[index];
    if (sample->slot == LS_PADDING)
        return;
    ls_sampled_token choice = ls_best_candidate(op, index);
    op->sampled[index] = choice;
    if (!op->has_drafts)
        ls_record_token(op, sample, choice.token);
}

/* The second half, once all results are stored. If sample `first` begins a span, this records the
 * span's tokens up to its first wrong draft, and marks the other results as rejected. */
LS_INLINE void ls_accept_span(const ls_sampling *op, int first) {
    const ls_sampling_params *samples = op->samples;
    if (samples[first].slot == LS_PADDING || samples[first].draft_index > 0)
        return;
    ls_record_token(op, &samples[first], op->sampled[first].token);
    bool accepted = true;
    for (int i = first + 1; i < op->sample_count && samples[i].draft_index > 0; i++) {
        accepted = accepted && ls_is_draft_right(op, i);
        if (accepted)
            ls_record_token(op, &samples[i], op->sampled[i].token);
        else
            op->sampled[i].rejected = true;
    }
}

#endif
