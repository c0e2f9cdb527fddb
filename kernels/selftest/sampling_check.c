/* Checks the sampling operations against sampling_reference.c, with the vocabulary in several
 * shards.
 *
 * A sample is one token to be chosen, and a slot is a sequence's index in the per-sequence state. A
 * token's score is its logit after logit bias and penalties. The filters are top-k, top-p and
 * min-p, and each keeps the scores from a threshold up. Each shard proposes as its candidate the
 * token with the highest perturbed logit (score / temperature + Gumbel noise). A forced sample
 * chooses nothing, and only reports a given token's logprob. POISON is the byte that marks
 * unwritten memory. */
#include "kernels/selftest/sampling_check.h"

#include "kernels/selftest/sampling_reference.h"

/* Rounds to a multiple of 1/1024. Penalised samples use such logits and biases, so that their
 * scores are exact in fp32. */
static float round_to_1024ths(float value) {
    return roundf(value * 1024) / 1024;
}

static float random_logit(logit_kind kind) {
    float bell = random_float(3) + random_float(3) + random_float(3);
    switch (kind) {
    case TIED:
        return roundf(fminf(bell, 4) / 2);
    case CLOSE:
        return 5 + bell / 1000;
    case NEGATIVE:
        return bell - 150;
    default:
        return kind == PADDING ? NAN : bell;
    }
}

/* Returns one token's random penalty state: its logit bias, how often it was generated, and whether
 * it is in the prompt. One draw in 20 bans the token with a bias of -100, and three get a small
 * bias. */
static ls_token_penalty random_penalty(void) {
    int draw = random_between(0, 19);
    float bias = 0;
    if (draw == 0)
        bias = -100;
    else if (draw < 4)
        bias = round_to_1024ths(random_float(6));
    uint32_t generated = draw % 2 ? (uint32_t)random_between(0, 3) : 0;
    return (ls_token_penalty){bias, generated + (draw % 3 ? 0 : LS_IN_PROMPT)};
}

ls_sampling_params make_sample(const sample_spec *spec, int index, int slot) {
    return (ls_sampling_params){
        .noise_key = (uint64_t)(random_unit() * 0x1p64),
        .slot = spec->logit_kind == PADDING ? LS_PADDING : slot,
        .top_k = spec->top_k,
        .temperature = spec->temperature,
        .top_p = spec->top_p,
        .min_p = spec->min_p,
        .repetition_penalty = index % 2 ? 2 : 0.5F,
        .frequency_penalty = 0.375F,
        .presence_penalty = index % 3 ? 0.75F : -1.25F,
        .penalised = spec->penalised,
        .logprob = index % 4 != 3,
        .wants_top_logits = index % 5 != 4,
    };
}

sampling_setup random_setup(sampling_setup setup, const sample_spec *sample_specs, int count) {
    size_t vocabulary = vocabulary_size(&setup);
    setup.sample_count = count;
    setup.slots = count + 1;
    setup.samples = host_array(count, sizeof *setup.samples);
    setup.logits = host_array(count * vocabulary, sizeof *setup.logits);
    setup.penalty_state = host_array(setup.slots * vocabulary, sizeof *setup.penalty_state);
    setup.allowed = host_array(count * vocabulary, sizeof *setup.allowed);
    setup.last_sampled = host_poison(setup.slots * LS_MAX_DECODE_ROWS, sizeof(int32_t));
    const int32_t *slots = random_permutation(setup.slots);
    for (int i = 0; i < count; i++) {
        setup.samples[i] = make_sample(&sample_specs[i], i, slots[i]);
        for (size_t token = 0; token < vocabulary; token++) {
            float logit = random_logit(sample_specs[i].logit_kind);
            setup.logits[i * vocabulary + token] =
                sample_specs[i].penalised ? round_to_1024ths(logit) : logit;
        }
    }
    for (size_t i = 0; i < setup.slots * vocabulary; i++)
        setup.penalty_state[i] = random_penalty();
    return setup;
}

/* Turns the radix select's order-preserving integer key back into a score: the inverse of
 * ls_score_key. */
static double score_of_key(uint32_t key) {
    return ls_bits_float(key >= 0x80000000U ? key - 0x80000000U : ~key);
}

/* Checks a shard's highest score for sample `index`, and the threshold of top-k and top-p. The
 * search for that threshold leaves it in `min_key`, as an integer key. A sample without filters has
 * a highest score of -infinity, and a step without any has no `max_scores`. */
static void check_max_and_threshold(const reference_sample *reference, const ls_sampling *shard,
                                    int index) {
    const ls_sampling_params *sample = reference->sample;
    bool has_top_k_or_p = sample->top_k > 0 || sample->top_p < 1;
    double max_score =
        reference_max_score(reference, shard->first_token, shard->first_token + shard->count);
    if (shard->max_scores)
        expect_near("maximum score", shard->first_token, index, shard->max_scores[index],
                    has_top_k_or_p || sample->min_p > 0 ? max_score : -INFINITY, 0);
    /* Rounding makes the expected threshold a range, from `lenient` to `strict`. */
    double threshold = score_of_key(shard->searches[index].min_key);
    threshold_range expected = reference->top_k_top_p;
    expect(!has_top_k_or_p || (threshold >= expected.lenient && threshold <= expected.strict),
           "sample %d has the threshold %.9g, not one from %.9g to %.9g", index, threshold,
           expected.lenient, expected.strict);
}

/* Returns the error bound of a log-sum-exp of `count` terms in fp32. */
static double log_sum_exp_error(double log_sum_exp, int count) {
    return FP32_SLACK * (fabs(log_sum_exp) + log(count + 1) + 1);
}

/* Checks a shard's candidate for sample `index`: its token, its logits, and the shard's part of the
 * softmax denominator. */
static void check_candidate(const reference_sample *reference, const ls_sampling *shard,
                            int index) {
    ls_shard_candidate candidate = shard->candidates[index];
    int first = shard->first_token;
    expect(!candidate.non_finite, "sample %d is wrongly reported to have a non-finite logit",
           index);
    if (!expect(reference_may_win(reference, candidate.token, first, first + shard->count),
                "sample %d has the wrong candidate %d in the shard that starts at token %d", index,
                candidate.token, first))
        return;
    bool found = candidate.token != LS_NO_TOKEN;
    double perturbed_logit =
        found ? reference_perturbed_logit(reference, candidate.token) : -INFINITY;
    /* The 16 allows for the magnitude of the Gumbel noise, which may cancel the score. */
    expect_near("perturbed logit", first, index, candidate.perturbed_logit, perturbed_logit,
                FP32_SLACK * (fabs(perturbed_logit) + 16));
    if (found)
        expect_near("logit", first, index, candidate.logit, reference->logits[candidate.token], 0);
    double log_sum_exp = reference_log_sum_exp(reference->logits + first, shard->count);
    double actual = candidate.exp_sum.max_logit;
    if (shard->count > 0)
        actual += ls_log_exp_sum_over_max(candidate.exp_sum);
    if (reference->sample->logprob)
        expect_near("log-sum-exp", first, index, actual, log_sum_exp,
                    log_sum_exp_error(log_sum_exp, shard->count));
}

/* Checks a shard's highest raw logits for sample `index`, or that none were written if the sample
 * did not ask for them. */
static void check_top_logits(const sampling_setup *setup, const ls_sampling *shard, int index) {
    const ls_sampling_params *sample = &setup->samples[index];
    const ls_top_logit *actual = shard->top_logits + index * setup->top_count;
    if (sample->slot == LS_PADDING || !sample->wants_top_logits) {
        expect(is_poison(actual, setup->top_count, sizeof *actual),
               "sample %d got top logits that it did not ask for", index);
        return;
    }
    const ls_top_logit *expected = reference_top_logits(
        setup->logits + (size_t)index * vocabulary_size(setup), shard->first_token,
        shard->first_token + shard->count, setup->top_count);
    for (int i = 0; i < setup->top_count; i++) {
        expect_near("top logits' token", index, i, actual[i].token, expected[i].token, 0);
        expect_near("top logits", index, i, actual[i].logit, expected[i].logit, 0);
    }
}

static bool all_finite(const float *logits, int count) {
    for (int i = 0; i < count; i++)
        if (!isfinite(logits[i]))
            return false;
    return true;
}

/* Returns the slot's penalty state, with a drafter's earlier drafts counted in. */
static const ls_token_penalty *penalties_of(const sampling_setup *setup,
                                            const ls_sampling_params *sample) {
    size_t vocabulary = vocabulary_size(setup);
    ls_token_penalty *penalties = host_array(vocabulary, sizeof *penalties);
    memcpy(penalties, setup->penalty_state + sample->slot * vocabulary,
           vocabulary * sizeof *penalties);
    for (int draft = 1; draft < sample->proposed_draft; draft++)
        penalties[setup->last_sampled[sample->slot * LS_MAX_DECODE_ROWS + draft]].seen++;
    return penalties;
}

static bool allows_nothing(const sampling_setup *setup, const ls_sampling_params *sample) {
    return sample->masked && !memchr(allowed_tokens(setup, sample), true, vocabulary_size(setup));
}

/* Checks one sample's thresholds, candidates, token and logprob. Returns its token, or LS_NO_TOKEN
 * if it has none or a wrong one. */
static int check_sample(const sampling_setup *setup, const ls_sampling *shards, int index) {
    const ls_sampling_params *sample = &setup->samples[index];
    int vocabulary = vocabulary_size(setup);
    const float *logits = setup->logits + (size_t)index * vocabulary;
    ls_sampled_token choice = shards[0].sampled[index];
    expect(choice.nothing_allowed == allows_nothing(setup, sample),
           "sample %d is wrong about whether its mask allows nothing", index);
    if (!all_finite(logits, vocabulary) || allows_nothing(setup, sample)) {
        expect(choice.token == LS_NO_TOKEN,
               "sample %d has nothing to choose from, but chose token %d", index, choice.token);
        return LS_NO_TOKEN;
    }
    reference_sample reference = make_reference_sample(sample, logits, penalties_of(setup, sample),
                                                       allowed_tokens(setup, sample), vocabulary);
    for (int shard = 0; shard < setup->shards; shard++) {
        check_max_and_threshold(&reference, &shards[shard], index);
        check_candidate(&reference, &shards[shard], index);
    }
    if (!expect(reference_may_win(&reference, choice.token, 0, vocabulary),
                "sample %d chose the wrong token %d", index, choice.token))
        return LS_NO_TOKEN;
    double log_sum_exp = reference_log_sum_exp(logits, vocabulary);
    if (sample->logprob)
        expect_near("logprob", 0, index, choice.logprob, logits[choice.token] - log_sum_exp,
                    log_sum_exp_error(log_sum_exp, vocabulary));
    return choice.token;
}

/* Checks a shard's per-slot state after the step. */
static void check_slot_state(const sampling_setup *setup, const ls_sampling *shard) {
    expect_same_bits("last_sampled", shard->last_sampled, setup->last_sampled,
                     sizeof(int32_t) * setup->slots * LS_MAX_DECODE_ROWS);
    for (int slot = 0; slot < setup->slots; slot++) {
        const ls_token_penalty *penalty_state = shard->penalty_state + (size_t)slot * shard->stride;
        const ls_token_penalty *expected =
            setup->penalty_state + (size_t)slot * vocabulary_size(setup) + shard->first_token;
        for (int i = 0; i < shard->count; i++)
            if (penalty_state[i].seen != expected[i].seen ||
                penalty_state[i].bias != expected[i].bias)
                expect(false, "slot %d has the wrong penalty state for token %d", slot,
                       shard->first_token + i);
        expect(is_poison(penalty_state + shard->count, shard->stride - shard->count,
                         sizeof *penalty_state),
               "slot %d's penalty state was written past the end of the shard", slot);
    }
}

/* Updates the expected state of the sample's slot. */
static void record_token(sampling_setup *setup, const ls_sampling_params *sample, int token) {
    if (sample->forced)
        return;
    bool is_failed_draft = sample->proposed_draft && token == LS_NO_TOKEN;
    setup->last_sampled[sample->slot * LS_MAX_DECODE_ROWS + sample->proposed_draft] =
        is_failed_draft ? 0 : token;
    if (sample->penalised && !sample->proposed_draft && token != LS_NO_TOKEN)
        setup->penalty_state[(size_t)sample->slot * vocabulary_size(setup) + token].seen++;
}

/* Returns whether a draft's row continues its sequence, whose latest token has been recorded. */
static bool continues_sequence(const sampling_setup *setup, const ls_sampling_params *sample) {
    const int32_t *slot_tokens = setup->last_sampled + sample->slot * LS_MAX_DECODE_ROWS;
    int32_t draft =
        sample->draft_token < 0 ? slot_tokens[sample->draft_index] : sample->draft_token;
    return draft == slot_tokens[0] && !allows_nothing(setup, sample);
}

/* The samples are checked one after the other, as if each were a step of its own. */
const ls_sampled_token *check_sampling(sampling_setup *setup) {
    const ls_sampling *shards = run_sharded_sampling(setup);
    bool rejected = false;
    for (int i = 0; i < setup->sample_count; i++) {
        const ls_sampling_params *sample = &setup->samples[i];
        for (int shard = 0; shard < setup->shards; shard++) {
            const ls_sampled_token *choice = &shards[shard].sampled[i];
            expect(sample->slot == LS_PADDING ? is_poison(choice, 1, sizeof *choice)
                                              : choice->token == shards[0].sampled[i].token,
                   "shard %d has the unexpected token %d for sample %d", shard, choice->token, i);
            if (setup->top_count > 0)
                check_top_logits(setup, &shards[shard], i);
        }
        if (sample->slot == LS_PADDING)
            continue;
        rejected = sample->draft_index > 0 && (rejected || !continues_sequence(setup, sample));
        expect(shards[0].sampled[i].rejected == rejected, "sample %d has the wrong verdict", i);
        if (!rejected)
            record_token(setup, sample, check_sample(setup, shards, i));
    }
    for (int shard = 0; shard < setup->shards; shard++)
        check_slot_state(setup, &shards[shard]);
    return shards[0].sampled;
}
