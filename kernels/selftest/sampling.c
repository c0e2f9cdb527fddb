/* Checks the sampling operations against sampling_reference.c, with the vocabulary in several
 * shards.
 *
 * A sample is one token to be chosen, and a slot is a sequence's index in the per-sequence state. A
 * token's score is its logit after logit bias and penalties. The filters are top-k, top-p and
 * min-p, and each keeps the scores from a threshold up. Each shard proposes as its candidate the
 * token with the highest perturbed logit (score / temperature + Gumbel noise). A forced sample
 * chooses nothing, and only reports a given token's logprob. A sample_spec is written {kind of
 * logits, temperature, top-k, top-p, min-p, whether penalised}. `shard_bounds` lists each shard's
 * first token, and then the vocabulary's size. POISON is the byte that marks unwritten memory. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/sampling_reference.h"
#include "kernels/selftest/sharded_sampling.h"

typedef enum {
    BELL_SHAPED, /* bell-shaped around zero */
    TIED,        /* a few distinct values, both zeros among them */
    CLOSE,       /* differing only in their two lowest bytes */
    NEGATIVE,    /* so far below zero that their exponentials vanish */
    PADDING,     /* NaN, in a sample whose slot is LS_PADDING */
} logit_kind;

typedef struct {
    logit_kind logit_kind;
    float temperature;
    int top_k;
    float top_p, min_p;
    bool penalised;
} sample_spec;

static const sample_spec varied_specs[] = {
    {BELL_SHAPED, 0, 0, 1, 0, false},
    {BELL_SHAPED, 0.7F, 40, 0.9F, 0.02F, true},
    {BELL_SHAPED, 1, 0, 1, 0, false},
    {PADDING, 1, 5, 0.5F, 0.1F, true},
    {CLOSE, 0.01F, 0, 0.6F, 0, false},
    {TIED, 0, 0, 1, 0, false},
    {BELL_SHAPED, 1.3F, 0, 0.95F, 0, false},
    {TIED, 2, 7, 1, 0, false},
    {BELL_SHAPED, 0, 0, 1, 0, true},
    {BELL_SHAPED, 1, 1, 1, 0, false},
    {CLOSE, 1, 300, 1, 0, false},
    {NEGATIVE, 0.5F, 50, 0.8F, 0, false},
    {TIED, 3, 600, 0.9F, 0, false},
    {BELL_SHAPED, 4, 1000000, 1, 0, true},
    {BELL_SHAPED, 1, 0, 1e-6F, 0, false},
    {BELL_SHAPED, 5, 0, 1, 0.6F, true},
    {TIED, 1, 0, 1, 1, false},
    {NEGATIVE, 1e-3F, 0, 1, 0, true},
};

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

/* Returns the parameters for `spec`. `index` varies the settings that a spec does not give. */
static ls_sampling_params make_sample(const sample_spec *spec, int index, int slot) {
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

/* Completes `setup`, whose shards are given, with `count` random samples made from
 * `sample_specs`. Every slot gets a penalty state, so that applying it to a sample that is not
 * penalised is detected. */
static sampling_setup random_setup(sampling_setup setup, const sample_spec *sample_specs,
                                   int count) {
    size_t vocabulary = vocabulary_size(&setup);
    setup.sample_count = count;
    setup.slots = count + 1;
    setup.samples = host_array(count, sizeof *setup.samples);
    setup.logits = host_array(count * vocabulary, sizeof *setup.logits);
    setup.penalty_state = host_array(setup.slots * vocabulary, sizeof *setup.penalty_state);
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

/* Checks one sample's thresholds, candidates, token and logprob. Returns its token, or LS_NO_TOKEN
 * if it has none or a wrong one. */
static int check_sample(const sampling_setup *setup, const ls_sampling *shards, int index) {
    const ls_sampling_params *sample = &setup->samples[index];
    int vocabulary = vocabulary_size(setup);
    const float *logits = setup->logits + (size_t)index * vocabulary;
    ls_sampled_token choice = shards[0].sampled[index];
    if (!all_finite(logits, vocabulary)) {
        expect(choice.token == LS_NO_TOKEN, "sample %d has a non-finite logit, but chose token %d",
               index, choice.token);
        return LS_NO_TOKEN;
    }
    reference_sample reference = make_reference_sample(
        sample, logits, setup->penalty_state + (size_t)sample->slot * vocabulary, vocabulary);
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

/* Checks a shard's per-slot state after the step. `sampled_by_slot` holds each slot's sampled
 * token, or POISON if the slot had no sample or only forced ones. */
static void check_slot_state(const sampling_setup *setup, const ls_sampling *shard,
                             const int32_t *sampled_by_slot) {
    for (int slot = 0; slot < setup->slots; slot++) {
        expect_near("last_sampled", shard->first_token, slot,
                    shard->last_sampled[slot * LS_MAX_DECODE_ROWS], sampled_by_slot[slot], 0);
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

/* Runs the step's sampling and checks all its results. It counts the sampled tokens in the penalty
 * state of `setup`, which becomes the expected state. */
static void check_sampling(sampling_setup *setup) {
    const ls_sampling *shards = run_sharded_sampling(setup);
    int32_t *sampled_by_slot = host_array(setup->slots, sizeof *sampled_by_slot);
    memset(sampled_by_slot, POISON, setup->slots * sizeof *sampled_by_slot);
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
        int token = check_sample(setup, shards, i);
        if (!sample->forced)
            sampled_by_slot[sample->slot] = token;
        if (sample->penalised && token != LS_NO_TOKEN)
            setup->penalty_state[(size_t)sample->slot * vocabulary_size(setup) + token].seen++;
    }
    for (int shard = 0; shard < setup->shards; shard++)
        check_slot_state(setup, &shards[shard], sampled_by_slot);
}

/* Runs a case with one random sample for each of `sample_specs`. `sharding` is a setup that has
 * only its shards and `top_count` filled in. */
static void check_random_samples(const char *name, sampling_setup sharding,
                                 const sample_spec *sample_specs, int count) {
    begin_case("%s: %d samples from %d tokens in %d shards", name, count,
               vocabulary_size(&sharding), sharding.shards);
    sampling_setup setup = random_setup(sharding, sample_specs, count);
    check_sampling(&setup);
    end_case();
}

void sampling_at_every_shard_count(void) {
    /* Each case runs the first `samples` of `varied_specs`. Some shards are empty. */
    static const struct {
        sampling_setup sharding;
        int samples;
    } cases[] = {
        {{.shards = 1, .shard_bounds = {0, 1001}}, LS_COUNT(varied_specs)},
        {{.shards = 2, .shard_bounds = {0, 512, 1001}}, LS_COUNT(varied_specs)},
        {{.shards = 3, .shard_bounds = {0, 0, 992, 1001}}, LS_COUNT(varied_specs)},
        {{.shards = 5, .shard_bounds = {0, 32, 288, 288, 800, 1001}}, 9},
        {{.shards = 2, .shard_bounds = {0, 1, 1}}, 3},
        {{.shards = 1, .shard_bounds = {0, 50257}}, 2},
        {{.shards = 3, .shard_bounds = {0, 32768, 36896, 49153}}, 5},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_random_samples("every filter", cases[i].sharding, varied_specs, cases[i].samples);
}

/* The logits are stretched by another factor in each sample, to spread them over ls_exp_sum's bins.
 */
void sampling_ignores_the_shards(void) {
    enum { VOCABULARY = 2501 };
    static const sampling_setup shardings[] = {
        {.shards = 2, .shard_bounds = {0, 1248, VOCABULARY}},
        {.shards = 5, .shard_bounds = {0, 32, 1120, 1120, 2496, VOCABULARY}},
    };
    begin_case("%d tokens in 1, 2 and 5 shards", VOCABULARY);
    sampling_setup setup =
        random_setup((sampling_setup){.shards = 1, .shard_bounds = {0, VOCABULARY}}, varied_specs,
                     LS_COUNT(varied_specs));
    for (int i = 0; i < setup.sample_count; i++)
        for (int token = 0; token < VOCABULARY; token++)
            setup.logits[i * VOCABULARY + token] *= (float)(1 << i % 4);
    const ls_sampled_token *expected = run_sharded_sampling(&setup)->sampled;
    for (int i = 0; i < LS_COUNT(shardings); i++) {
        setup.shards = shardings[i].shards;
        memcpy(setup.shard_bounds, shardings[i].shard_bounds, sizeof setup.shard_bounds);
        expect_same_bits("the samples", run_sharded_sampling(&setup)->sampled, expected,
                         setup.sample_count * sizeof *expected);
    }
    check_sampling(&setup);
    end_case();
}

/* A step leaves out the histogram passes of the filters that none of its samples uses. Each case
 * here uses at most one filter. */
void sampling_skips_unused_passes(void) {
    static const sampling_setup sharding = {.shards = 2, .shard_bounds = {0, 4128, 4321}};
    static const sample_spec plain = {BELL_SHAPED, 0.8F, 0, 1, 0, true},
                             greedy = {TIED, 0, 0, 1, 0, false};
    check_random_samples("no filter", sharding, (sample_spec[]){plain, greedy}, 2);
    check_random_samples("top-k", sharding,
                         (sample_spec[]){greedy, {BELL_SHAPED, 1, 20, 1, 0, false}}, 2);
    check_random_samples("top-p", sharding,
                         (sample_spec[]){{BELL_SHAPED, 1, 0, 0.7F, 0, true}, plain}, 2);

    /* Min-p's threshold can be seen only through the tokens that win. At temperatures this high,
     * most winners lie just above it. */
    sample_spec hot[12];
    for (int i = 0; i < LS_COUNT(hot); i++)
        hot[i] = (sample_spec){BELL_SHAPED, 4 + (float)i, 0, 1, 0.6F, i % 4 == 0};
    check_random_samples("min-p", sharding, hot, LS_COUNT(hot));
}

/* Checks the logprobs of forced tokens. Forced samples come both before and after their slot's one
 * real sample, which is at index REAL_SAMPLE, and in a slot that has no real sample. */
void sampling_scores_forced_tokens(void) {
    static const int forced_tokens[] = {0, 95, 96, 300, 96, 17}; /* mostly at the shards' edges */
    enum { FORCED_COUNT = LS_COUNT(forced_tokens), REAL_SAMPLE = FORCED_COUNT / 2 };
    sample_spec sample_specs[FORCED_COUNT + 1];
    for (int i = 0; i <= FORCED_COUNT; i++)
        sample_specs[i] = i == REAL_SAMPLE
                              ? varied_specs[1] /* with every filter and penalties */
                              : (sample_spec){i % 2 ? NEGATIVE : BELL_SHAPED, 0, 0, 1, 0, false};
    begin_case("forced tokens");
    sampling_setup setup =
        random_setup((sampling_setup){.shards = 3, .shard_bounds = {0, 96, 96, 301}}, sample_specs,
                     FORCED_COUNT + 1);
    for (int i = 0; i < FORCED_COUNT; i++) {
        ls_sampling_params *sample = &setup.samples[i + (i >= REAL_SAMPLE)];
        sample->slot = setup.samples[i % 2 ? REAL_SAMPLE : 0].slot;
        sample->forced = sample->logprob = true;
        sample->forced_token = forced_tokens[i];
    }
    check_sampling(&setup);
    end_case();
}

/* The samples include ties, padding, and penalties, which the top logits must ignore. */
void sampling_selects_top_logits(void) {
    static const sampling_setup shardings[] = {
        {.shards = 1, .shard_bounds = {0, 1001}, .top_count = 1},
        {.shards = 4, .shard_bounds = {0, 0, 288, 320, 325}, .top_count = 8},
        {.shards = 3, .shard_bounds = {0, 128, 1152, 1249}, .top_count = LS_MAX_TOP_LOGITS},
        {.shards = 1, .shard_bounds = {0, 9001}, .top_count = 33},
    };
    for (int i = 0; i < LS_COUNT(shardings); i++) {
        static const sample_spec sample_specs[] = {
            {TIED, 0, 0, 1, 0, false},        {BELL_SHAPED, 1, 0, 1, 0, true},
            {PADDING, 0, 0, 1, 0, false},     {CLOSE, 0, 0, 1, 0, false},
            {BELL_SHAPED, 0, 0, 1, 0, false}, {NEGATIVE, 0, 0, 1, 0, false},
        };
        check_random_samples("top logits", shardings[i], sample_specs, LS_COUNT(sample_specs));
    }
}

/* Each of three samples in turn gets one non-finite logit, which must not affect the other two. */
void sampling_reports_non_finite_logits(void) {
    static const float non_finite[] = {NAN, INFINITY, -INFINITY};
    static const int edge_tokens[] = {0, 95, 96, 300};
    for (int i = 0; i < 3 * LS_COUNT(non_finite); i++) {
        int sample = i / LS_COUNT(non_finite), token = edge_tokens[i % LS_COUNT(edge_tokens)];
        begin_case("logit %d of sample %d is %g", token, sample,
                   non_finite[i % LS_COUNT(non_finite)]);
        sampling_setup setup = random_setup(
            (sampling_setup){.shards = 2, .shard_bounds = {0, 96, 301}}, varied_specs, 3);
        setup.logits[sample * vocabulary_size(&setup) + token] =
            non_finite[i % LS_COUNT(non_finite)];
        check_sampling(&setup);
        end_case();
    }
}

/* The other checks' reference uses the same ls_uniform as the kernels. This chi-square test shows
 * that those random numbers really give samples from the softmax. */
void sampling_follows_the_softmax(void) {
    enum { TOKENS = 11, SAMPLES = 2000 };
    /* Exceeded by chance once in 10,000, at 10 degrees of freedom. */
    const double chi_square_limit = 35.6;
    const sample_spec plain = {BELL_SHAPED, 0.7F, 0, 1, 0, false};
    begin_case("%d samples from %d tokens", SAMPLES, TOKENS);
    sampling_setup setup = {
        .shards = 1,
        .shard_bounds = {0, TOKENS},
        .sample_count = SAMPLES,
        .samples = host_array(SAMPLES, sizeof(ls_sampling_params)),
        .logits = host_array(SAMPLES * TOKENS, sizeof(float)),
        .slots = SAMPLES,
        .penalty_state = host_array(SAMPLES * TOKENS, sizeof(ls_token_penalty)),
    };
    const float *logits = random_floats(TOKENS, 1.5);
    for (int i = 0; i < SAMPLES; i++) {
        setup.samples[i] = make_sample(&plain, /* index */ i, /* slot */ i);
        memcpy(setup.logits + i * TOKENS, logits, TOKENS * sizeof *logits);
    }
    const ls_sampled_token *choices = run_sharded_sampling(&setup)->sampled;
    double total = 0, chi_square = 0;
    for (int token = 0; token < TOKENS; token++)
        total += exp((double)logits[token] / plain.temperature);
    for (int token = 0; token < TOKENS; token++) {
        double expected = SAMPLES * exp((double)logits[token] / plain.temperature) / total;
        double count = 0;
        for (int i = 0; i < SAMPLES; i++)
            count += choices[i].token == token;
        chi_square += (count - expected) * (count - expected) / expected;
    }
    expect(chi_square < chi_square_limit, "chi-square is %g", chi_square);
    end_case();
}
