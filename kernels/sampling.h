/* Sampling over logits that are sharded by vocabulary and never gathered. The operands and the
 * arithmetic are here, once for all back ends. A step runs
 *
 *     peak, all-reduce max                      |  only when some draw
 *     for each pass: tally, all-reduce, narrow  |  has a filter
 *     nominate, all-gather, elect
 *
 * The passes find a threshold exactly, a byte of its ordered bits at a time: first top-k's, by
 * counting tokens, then top-p's among the survivors, by summing fixed-point probability. Integer
 * sums make the result the same at every rank count. Tokens tied at a threshold all stay. */
#ifndef LOCKSTEP_KERNELS_SAMPLING_H
#define LOCKSTEP_KERNELS_SAMPLING_H

#include <math.h>

#include "kernels/operands.h"

enum {
    LS_BINS = 256,
    LS_FILTER_PASSES = 4,             /* for one filter */
    LS_PASSES = 2 * LS_FILTER_PASSES, /* top-k's, then top-p's */
    LS_NO_TOKEN = -1,
    LS_MAX_TOP_LOGITS = 128,
};

/* How to choose one token. A draw whose slot is LS_PADDING is skipped. */
typedef struct {
    uint64_t noise_key; /* from seed, sample index and position */
    int32_t slot;
    int32_t top_k;     /* 0: off */
    float temperature; /* 0: greedy, and then all three filters are off */
    float top_p;       /* 1: off */
    float min_p;       /* 0: off */
    float repetition_penalty, frequency_penalty, presence_penalty;
    bool penalised; /* the slot's marks are valid: apply bias and penalties, count the winner */
    bool logprob;   /* wanted */
    bool wants_top_logits; /* a shortlist is wanted */
    /* A greedy, unmarked draw that only scores `forced_token`. It changes nothing in its slot, so a
     * step may have many of them for one slot. */
    bool forced;
    int32_t forced_token;
} ls_sampling_params;

/* What a sequence has to say about one token. */
typedef struct {
    float bias;
    uint32_t seen; /* times generated, plus LS_IN_PROMPT */
} ls_token_penalty;
#define LS_IN_PROMPT 0x80000000U

/* A draw's search for its threshold. */
typedef struct {
    uint64_t wanted; /* weight still to be covered inside the prefix */
    uint32_t prefix; /* the bytes of the threshold found so far, the others zero */
    uint32_t floor;  /* tokens ordered below this are out */
} ls_search;

/* A shard's best token for a draw. */
typedef struct {
    float perturbed_logit; /* ls_perturbed_logit; -infinity without a token */
    int32_t token;         /* in the whole vocabulary, the lowest among equals; or LS_NO_TOKEN */
    float logit;           /* of the token, unmodified */
    /* If the logprob is wanted, the unmodified logits' largest value and sum of exp(logit - it);
     * -infinity and 0 in an empty shard. */
    float logit_peak, logit_sum;
    int32_t broken; /* a logit is NaN or infinite */
} ls_shard_candidate;

typedef struct {
    int32_t token; /* LS_NO_TOKEN if the logits were broken */
    float logit;   /* unmodified */
    float logprob; /* if wanted */
} ls_sampled_token;

/* A shortlist has a shard's highest unmodified logits in falling order, the lower token first among
 * equals. Past the shard's size it has -infinity and LS_NO_TOKEN. With NaN it is unspecified. */
typedef struct {
    float logit;
    int32_t token;
} ls_top_logit;

typedef struct {
    int sample_count;
    const ls_sampling_params *samples;
    const float *logits; /* [sample][stride], of which the first `count` are tokens; may be none */
    int stride;
    int first_token;
    int count;
    ls_token_penalty *penalty_state; /* [slot][stride] */
    float *peaks;                    /* [sample] */
    ls_search *searches;             /* [sample] */
    uint64_t *histograms;            /* [sample][LS_BINS] */
    ls_shard_candidate *candidates;  /* [sample] */
    int ranks;                       /* of `gathered_candidates` */
    ls_shard_candidate
        *gathered_candidates;  /* [rank][sample]: every shard's nominees, in vocabulary order */
    ls_sampled_token *sampled; /* [sample] */
    int32_t *last_sampled;     /* [slot] */
    int top_count;             /* at most LS_MAX_TOP_LOGITS */
    ls_top_logit *top_logits;  /* [sample][top_count] */
} ls_sampling;

LS_INLINE bool ls_has_filter(const ls_sampling_params *sample) {
    return sample->slot != LS_PADDING &&
           (sample->top_k > 0 || sample->top_p < 1 || sample->min_p > 0);
}

LS_INLINE bool ls_takes_pass(const ls_sampling_params *sample, int pass) {
    return sample->slot != LS_PADDING &&
           (pass < LS_FILTER_PASSES ? sample->top_k > 0 : sample->top_p < 1);
}

/* A token's score is its logit, or for a marked draw this. */
LS_INLINE float ls_penalised_score(const ls_sampling_params *sample, float logit,
                                   ls_token_penalty penalty) {
    float score = logit + penalty.bias;
    if (!penalty.seen)
        return score;
    float generated = (float)(penalty.seen & ~LS_IN_PROMPT);
    score = score > 0 ? score / sample->repetition_penalty : score * sample->repetition_penalty;
    return generated > 0
               ? fmaf(-sample->frequency_penalty, generated, score - sample->presence_penalty)
               : score;
}

/* Maps scores to integers in the same order. Adding zero turns -0 into +0. */
LS_INLINE uint32_t ls_order(float score) {
    uint32_t bits = ls_float_bits(score + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

LS_INLINE int ls_pass_shift(int pass) {
    return 24 - 8 * (pass % LS_FILTER_PASSES);
}

/* The bin that a token falls into in this pass, or -1. */
LS_INLINE int ls_bin(const ls_search *search, int pass, uint32_t order) {
    uint32_t offset = (order ^ search->prefix) >> ls_pass_shift(pass);
    return order >= search->floor && offset < LS_BINS ? (int)offset : -1;
}

/* What it adds there: 1 for top-k; for top-p its probability, with the best token at 2^40. */
LS_INLINE uint64_t ls_weight(const ls_sampling_params *sample, int pass, float score, float peak) {
    if (pass < LS_FILTER_PASSES)
        return 1;
    float relative = expf((score - peak) / sample->temperature);
    return relative <= 1 ? (uint64_t)(relative * 1099511627776.0F) : 0; /* 0 for NaN */
}

/* The weight that a filter must cover, of the `total` in its first histogram. */
LS_INLINE uint64_t ls_wanted(const ls_sampling_params *sample, int pass, uint64_t total) {
    uint64_t wanted = pass < LS_FILTER_PASSES ? (uint64_t)sample->top_k
                                              : (uint64_t)ceil((double)total * sample->top_p);
    return LS_MAX(LS_MIN(wanted, total), 1U);
}

/* Steps into `bin`: the highest one at which the weight summed from the top reaches
 * search->wanted, or bin 0 if none does. `above` is the weight of the bins over it. */
LS_INLINE void ls_descend(ls_search *search, int pass, int bin, uint64_t above) {
    search->wanted -= above;
    search->prefix |= (uint32_t)bin << ls_pass_shift(pass);
    if (ls_pass_shift(pass) == 0) {
        search->floor = LS_MAX(search->floor, search->prefix);
        search->prefix = 0;
    }
}

/* The lowest order that passes all the filters of a draw that has some. */
LS_INLINE uint32_t ls_floor(const ls_sampling_params *sample, const ls_search *search, float peak) {
    if (sample->min_p <= 0)
        return search->floor;
    uint32_t min_p_floor = ls_order(fmaf(sample->temperature, logf(sample->min_p), peak));
    return LS_MAX(search->floor, min_p_floor);
}

/* A token's uniform number in (0, 1). Small ones win, and fp32 resolves those finely. */
LS_INLINE float ls_uniform(const ls_sampling_params *sample, int token) {
    int64_t bits = (int64_t)(ls_random(sample->noise_key, (uint64_t)token) >> 24);
    float uniform = ((float)bits + 0.5F) / 1099511627776.0F;
    return LS_MIN(uniform, 0.99999994F);
}

/* Gumbel-max: the token of highest merit is a sample of softmax(score / temperature). The noise
 * never exceeds -log(uniform), which lets a back end pass over most tokens without logarithms. */
LS_INLINE float ls_perturbed_logit(const ls_sampling_params *sample, float score, int token) {
    if (sample->temperature == 0)
        return score;
    return score / sample->temperature - logf(-log1pf(-ls_uniform(sample, token)));
}

/* The last part of `local_argmax`: a forced draw's nominee is its token, if the shard has that. */
LS_INLINE ls_shard_candidate ls_apply_forced_token(const ls_sampling *op, int index,
                                                   ls_shard_candidate candidate) {
    const ls_sampling_params *sample = &op->samples[index];
    if (!sample->forced)
        return candidate;
    int local = sample->forced_token - op->first_token;
    bool held = local >= 0 && local < op->count;
    candidate.perturbed_logit = held ? 0 : -INFINITY;
    candidate.token = held ? sample->forced_token : LS_NO_TOKEN;
    candidate.logit = held ? op->logits[(size_t)index * op->stride + local] : 0;
    return candidate;
}

/* All of `global_argmax` for one draw. */
LS_INLINE void ls_global_argmax(const ls_sampling *op, int index) {
    const ls_sampling_params *sample = &op->samples[index];
    if (sample->slot == LS_PADDING)
        return;
    const ls_shard_candidate *best = &op->gathered_candidates[index];
    float peak = -INFINITY;
    int32_t broken = 0;
    for (int rank = 0; rank < op->ranks; rank++) {
        const ls_shard_candidate *candidate =
            &op->gathered_candidates[rank * op->sample_count + index];
        best = candidate->perturbed_logit > best->perturbed_logit ? candidate : best;
        peak = LS_MAX(peak, candidate->logit_peak);
        broken |= candidate->broken;
    }
    ls_sampled_token choice = {broken ? LS_NO_TOKEN : best->token, best->logit, 0};
    if (sample->logprob) {
        float sum = 0;
        for (int rank = 0; rank < op->ranks; rank++) {
            const ls_shard_candidate *candidate =
                &op->gathered_candidates[rank * op->sample_count + index];
            sum += candidate->logit_sum * expf(candidate->logit_peak - peak);
        }
        choice.logprob = best->logit - peak - logf(sum);
    }
    op->sampled[index] = choice;
    if (!sample->forced)
        op->last_sampled[sample->slot] = choice.token;
    int local = choice.token - op->first_token;
    if (sample->penalised && local >= 0 && local < op->count)
        op->penalty_state[(size_t)sample->slot * op->stride + local].seen++;
}

#endif
