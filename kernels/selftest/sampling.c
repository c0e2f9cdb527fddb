/* The cases that check the sampling operations, with the vocabulary in several shards. The filters
 * are top-k, top-p and min-p. A sample_spec is written {kind of logits, temperature, top-k, top-p,
 * min-p, whether penalised}. `shard_bounds` lists each shard's first token, and then the
 * vocabulary's size. */
#include "kernels/selftest/checks.h"
#include "kernels/selftest/sampling_check.h"
#include "kernels/selftest/sampling_reference.h"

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
        const ls_sampled_token *actual = run_sharded_sampling(&setup)->sampled;
        for (int sample = 0; sample < setup.sample_count; sample++)
            expect_same_bits("the samples", &actual[sample], &expected[sample],
                             offsetof(ls_sampled_token, nothing_allowed));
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
        .last_sampled = host_array(SAMPLES * LS_MAX_DECODE_ROWS, sizeof(int32_t)),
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

static void mask_sample(sampling_setup *setup, int index, double share_allowed) {
    setup->samples[index].masked = true;
    setup->samples[index].mask_index = setup->sample_count - 1 - index;
    bool *allowed = allowed_tokens(setup, &setup->samples[index]);
    for (int token = 0; token < vocabulary_size(setup); token++)
        allowed[token] = random_unit() < share_allowed;
}

/* Some masks leave fewer tokens than top-k wants, some leave whole shards empty, and some allow
 * nothing at all. */
void sampling_applies_masks(void) {
    static const double shares_allowed[] = {0.5, 0.003, 0.05, 0, 0.95};
    begin_case("masks");
    sampling_setup setup = random_setup(
        (sampling_setup){.shards = 3, .shard_bounds = {0, 96, 96, 1201}, .top_count = 3},
        varied_specs, LS_COUNT(varied_specs));
    for (int i = 0; i < setup.sample_count; i++)
        if (i % 7 != 2)
            mask_sample(&setup, i, shares_allowed[i % LS_COUNT(shares_allowed)]);
    check_sampling(&setup);
    end_case();
}

/* A decode span, whose drafts are right except for number `wrong_draft`, if that is positive. */
typedef struct {
    int spec; /* in `varied_specs` */
    int drafts, wrong_draft;
    enum { HOST_DRAFTS, DEVICE_DRAFTS, NAN_IN_LAST_ROW, EMPTY_MASK_IN_LAST_ROW } kind;
} span_spec;

/* Turns the samples from `first` on into a span. All its rows get the same logits, so that only
 * the penalties of its drafts keep a greedy one from repeating a token. */
static void make_span(sampling_setup *setup, int first, span_spec span) {
    size_t vocabulary = vocabulary_size(setup);
    int slot = setup->samples[first].slot, last = first + span.drafts;
    ls_token_penalty *penalties = host_array(vocabulary, sizeof *penalties);
    memcpy(penalties, setup->penalty_state + slot * vocabulary, vocabulary * sizeof *penalties);
    const float *logits = setup->logits + first * vocabulary;
    for (int draft = 1; draft <= span.drafts; draft++) {
        ls_sampling_params *sample = &setup->samples[first + draft];
        reference_sample before = make_reference_sample(sample - 1, logits, penalties,
                                                        /* allowed */ NULL, (int)vocabulary);
        int32_t token = reference_winner(&before, 0, (int)vocabulary);
        token = draft == span.wrong_draft ? (token + 1) % (int)vocabulary : token;
        penalties[token].seen++;
        memcpy(setup->logits + (first + draft) * vocabulary, logits, vocabulary * sizeof *logits);
        sample->slot = slot;
        sample->draft_index = draft;
        sample->draft_token = span.kind == DEVICE_DRAFTS ? ls_device_token_code(draft) : token;
        if (span.kind == DEVICE_DRAFTS)
            setup->last_sampled[slot * LS_MAX_DECODE_ROWS + draft] = token;
    }
    if (span.kind == NAN_IN_LAST_ROW)
        setup->logits[last * vocabulary] = NAN;
    if (span.kind == EMPTY_MASK_IN_LAST_ROW)
        mask_sample(setup, last, /* share_allowed */ 0);
}

void sampling_verifies_drafts(void) {
    enum { GREEDY = 0, FILTERED = 1, SAMPLED = 2, UNUSED = 3, PENALISED = 8, MOST_SAMPLES = 64 };
    static const span_spec spans[] = {
        {PENALISED, 0, 0, HOST_DRAFTS},     {PENALISED, LS_MAX_DECODE_ROWS - 1, 0, HOST_DRAFTS},
        {FILTERED, 4, 3, DEVICE_DRAFTS},    {PENALISED, 5, 0, DEVICE_DRAFTS},
        {GREEDY, 3, 1, HOST_DRAFTS},        {SAMPLED, 2, 2, NAN_IN_LAST_ROW},
        {PENALISED, 1, 0, NAN_IN_LAST_ROW}, {PENALISED, 2, 0, EMPTY_MASK_IN_LAST_ROW},
        {FILTERED, 2, 0, HOST_DRAFTS},      {UNUSED, 0, 0, HOST_DRAFTS}};
    begin_case("%d spans", LS_COUNT(spans));
    sample_spec sample_specs[MOST_SAMPLES];
    int count = 0, rejected = 0;
    for (int i = 0; i < LS_COUNT(spans); i++)
        for (int row = 0; row <= spans[i].drafts; row++)
            sample_specs[count++] = varied_specs[spans[i].spec];
    sampling_setup setup = random_setup((sampling_setup){.shards = 2, .shard_bounds = {0, 96, 301}},
                                        sample_specs, count);
    for (int i = 0, first = 0; i < LS_COUNT(spans); first += 1 + spans[i++].drafts)
        if (spans[i].drafts > 0)
            make_span(&setup, first, spans[i]);
    const ls_sampled_token *results = check_sampling(&setup);
    for (int i = 0; i < count - 1; i++)
        rejected += results[i].rejected;
    expect(rejected == 7, "%d rows were rejected, not 7", rejected);
    end_case();
}

/* Each sample's earlier drafts are its likeliest tokens, so that their penalties matter. The last
 * sample has a NaN. */
void sampling_proposes_drafts(void) {
    enum { VOCABULARY = 301, SAMPLES = 9 };
    begin_case("%d drafts", SAMPLES);
    sampling_setup setup =
        random_setup((sampling_setup){.shards = 2, .shard_bounds = {0, 96, VOCABULARY}},
                     varied_specs + 7, SAMPLES);
    for (int i = 0; i < SAMPLES; i++) {
        ls_sampling_params *sample = &setup.samples[i];
        sample->proposed_draft =
            (uint8_t)(LS_MAX_DECODE_ROWS - 1 - 7 * i % (LS_MAX_DECODE_ROWS - 1));
        const ls_top_logit *likeliest =
            reference_top_logits(setup.logits + i * VOCABULARY, 0, VOCABULARY, LS_MAX_DECODE_ROWS);
        for (int draft = 1; draft < sample->proposed_draft; draft++)
            setup.last_sampled[sample->slot * LS_MAX_DECODE_ROWS + draft] =
                likeliest[draft / 2].token;
    }
    setup.logits[SAMPLES * VOCABULARY - 1] = NAN;
    check_sampling(&setup);
    end_case();
}

/* A drafter that knows every third token chooses as the target does if a mask allows only those. */
void sampling_maps_a_smaller_vocabulary(void) {
    enum { SMALL = 101, LARGE = 3 * SMALL, SAMPLES = 6 };
    begin_case("%d tokens of %d", SMALL, LARGE);
    const sample_spec *specs = varied_specs + 4; /* none of these is padding */
    sampling_setup target =
        random_setup((sampling_setup){.shards = 1, .shard_bounds = {0, LARGE}}, specs, SAMPLES);
    sampling_setup drafter =
        random_setup((sampling_setup){.shards = 2, .shard_bounds = {0, 32, SMALL}}, specs, SAMPLES);
    drafter.token_map = host_array(SMALL, sizeof *drafter.token_map);
    for (int i = 0; i < SAMPLES; i++) {
        target.samples[i].penalised = false;
        drafter.samples[i] = target.samples[i];
        mask_sample(&target, i, /* share_allowed */ 0);
        for (int local = 0; local < SMALL; local++) {
            int token = drafter.token_map[local] = 3 * local + 1;
            allowed_tokens(&target, &target.samples[i])[token] = true;
            drafter.logits[i * SMALL + local] = target.logits[i * LARGE + token];
        }
    }
    const ls_sampled_token *actual = run_sharded_sampling(&drafter)->sampled;
    const ls_sampled_token *expected = check_sampling(&target);
    for (int i = 0; i < SAMPLES; i++)
        expect_near("token", 0, i, actual[i].token, expected[i].token, 0);
    end_case();
}
