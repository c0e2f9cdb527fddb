#include "kernels/selftest/checks.h"
#include "kernels/selftest/sampling_reference.h"
#include "kernels/selftest/sharded_sampling.h"

typedef enum {
    SPREAD,   /* bell-shaped around zero */
    TIED,     /* a few distinct values, both zeros among them */
    CLOSE,    /* apart only in their last two bytes */
    NEGATIVE, /* far enough under zero that their exponentials vanish */
    PADDING,
} logit_kind;

typedef struct {
    logit_kind logits;
    float temperature;
    int top_k;
    float top_p, min_p;
    bool penalised;
} recipe;

static const recipe recipes[] = {
    {SPREAD, 0, 0, 1, 0, false},        {SPREAD, 0.7F, 40, 0.9F, 0.02F, true},
    {SPREAD, 1, 0, 1, 0, false},        {PADDING, 1, 5, 0.5F, 0.1F, true},
    {CLOSE, 0.01F, 0, 0.6F, 0, false},  {TIED, 0, 0, 1, 0, false},
    {SPREAD, 1.3F, 0, 0.95F, 0, false}, {TIED, 2, 7, 1, 0, false},
    {SPREAD, 0, 0, 1, 0, true},         {SPREAD, 1, 1, 1, 0, false},
    {CLOSE, 1, 300, 1, 0, false},       {NEGATIVE, 0.5F, 50, 0.8F, 0, false},
    {TIED, 3, 600, 0.9F, 0, false},     {SPREAD, 4, 1000000, 1, 0, true},
    {SPREAD, 1, 0, 1e-6F, 0, false},    {SPREAD, 5, 0, 1, 0.6F, true},
    {TIED, 1, 0, 1, 1, false},          {NEGATIVE, 1e-3F, 0, 1, 0, true},
};

/* Marked draws keep to a grid on which their scores are exact in fp32. */
static float on_grid(float value) {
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

static ls_token_penalty random_mark(void) {
    int kind = random_between(0, 19);
    float bias = kind == 0 ? -100 : kind < 4 ? on_grid(random_float(6)) : 0;
    uint32_t generated = kind % 2 ? (uint32_t)random_between(0, 3) : 0;
    return (ls_token_penalty){bias, generated + (kind % 3 ? 0 : LS_IN_PROMPT)};
}

static ls_sampling_params make_sample(const recipe *r, int index, int slot) {
    return (ls_sampling_params){
        .noise_key = (uint64_t)(random_unit() * 0x1p64),
        .slot = r->logits == PADDING ? LS_PADDING : slot,
        .top_k = r->top_k,
        .temperature = r->temperature,
        .top_p = r->top_p,
        .min_p = r->min_p,
        .repetition_penalty = index % 2 ? 2 : 0.5F,
        .frequency_penalty = 0.375F,
        .presence_penalty = index % 3 ? 0.75F : -1.25F,
        .penalised = r->penalised,
        .logprob = index % 4 != 3,
        .wants_top_logits = index % 5 != 4,
    };
}

/* Every slot has marks, so that an unmarked draw which applies them goes wrong. */
static election random_election(election e, const recipe *from, int count) {
    size_t vocabulary = vocabulary_of(&e);
    e.sample_count = count;
    e.slots = count + 1;
    e.samples = host_array(count, sizeof *e.samples);
    e.logits = host_array(count * vocabulary, sizeof *e.logits);
    e.penalty_state = host_array(e.slots * vocabulary, sizeof *e.penalty_state);
    const int32_t *slots = random_permutation(e.slots);
    for (int i = 0; i < count; i++) {
        e.samples[i] = make_sample(&from[i], i, slots[i]);
        for (size_t token = 0; token < vocabulary; token++) {
            float logit = random_logit(from[i].logits);
            e.logits[i * vocabulary + token] = from[i].penalised ? on_grid(logit) : logit;
        }
    }
    for (size_t i = 0; i < e.slots * vocabulary; i++)
        e.penalty_state[i] = random_mark();
    return e;
}

static double score_of_order(uint32_t order) {
    return ls_bits_float(order >= 0x80000000U ? order - 0x80000000U : ~order);
}

static void check_filters(const reference_sample *reference, const ls_sampling *shard, int index) {
    const ls_sampling_params *sample = reference->sample;
    bool searches = sample->top_k > 0 || sample->top_p < 1;
    double peak = reference_peak(reference, shard->first_token, shard->first_token + shard->count);
    if (shard->peaks)
        expect_near("peaks", shard->first_token, index, shard->peaks[index],
                    searches || sample->min_p > 0 ? peak : -INFINITY, 0);
    double threshold = score_of_order(shard->searches[index].min_key);
    cut expected = reference->searched;
    expect(!searches || (threshold >= expected.lenient && threshold <= expected.strict),
           "draw %d has the threshold %.9g, not %.9g to %.9g", index, threshold, expected.lenient,
           expected.strict);
}

/* Of a logarithm of a sum of `count` exponentials in fp32. */
static double log_sum_exp_error(double log_sum_exp, int count) {
    return FP32_SLACK * (fabs(log_sum_exp) + log(count + 1) + 1);
}

static void check_candidate(const reference_sample *reference, const ls_sampling *shard,
                            int index) {
    ls_shard_candidate candidate = shard->candidates[index];
    int first = shard->first_token;
    expect(!candidate.broken, "draw %d is reported as broken", index);
    if (!expect(reference_may_win(reference, candidate.token, first, first + shard->count),
                "draw %d nominates %d in the shard at %d", index, candidate.token, first))
        return;
    bool found = candidate.token != LS_NO_TOKEN;
    double perturbed_logit =
        found ? reference_perturbed_logit(reference, candidate.token) : -INFINITY;
    expect_near("merit", first, index, candidate.perturbed_logit, perturbed_logit,
                FP32_SLACK * (fabs(perturbed_logit) + 16));
    if (found)
        expect_near("logit", first, index, candidate.logit, reference->logits[candidate.token], 0);
    double log_sum_exp = reference_log_sum_exp(reference->logits + first, shard->count);
    if (reference->sample->logprob)
        expect_near("logit_sum", first, index,
                    candidate.logit_peak + log((double)candidate.logit_sum), log_sum_exp,
                    log_sum_exp_error(log_sum_exp, shard->count));
}

static void check_shortlist(const election *e, const ls_sampling *shard, int index) {
    const ls_sampling_params *sample = &e->samples[index];
    const ls_top_logit *actual = shard->top_logits + index * e->top_count;
    if (sample->slot == LS_PADDING || !sample->wants_top_logits) {
        expect(is_poison(actual, e->top_count, sizeof *actual), "draw %d has a shortlist", index);
        return;
    }
    const ls_top_logit *expected =
        reference_shortlist(e->logits + (size_t)index * vocabulary_of(e), shard->first_token,
                            shard->first_token + shard->count, e->top_count);
    for (int i = 0; i < e->top_count; i++) {
        expect_near("listed token", index, i, actual[i].token, expected[i].token, 0);
        expect_near("listed logit", index, i, actual[i].logit, expected[i].logit, 0);
    }
}

static bool all_finite(const float *logits, int count) {
    for (int i = 0; i < count; i++)
        if (!isfinite(logits[i]))
            return false;
    return true;
}

/* Returns the draw's token, once it is known to be in the vocabulary. */
static int check_sample(const election *e, const ls_sampling *shards, int index) {
    const ls_sampling_params *sample = &e->samples[index];
    int vocabulary = vocabulary_of(e);
    const float *logits = e->logits + (size_t)index * vocabulary;
    ls_sampled_token choice = shards[0].sampled[index];
    if (!all_finite(logits, vocabulary)) {
        expect(choice.token == LS_NO_TOKEN, "broken draw %d chooses %d", index, choice.token);
        return LS_NO_TOKEN;
    }
    reference_sample reference = reference_filter(
        sample, logits, e->penalty_state + (size_t)sample->slot * vocabulary, vocabulary);
    for (int shard = 0; shard < e->shards; shard++) {
        check_filters(&reference, &shards[shard], index);
        check_candidate(&reference, &shards[shard], index);
    }
    if (!expect(reference_may_win(&reference, choice.token, 0, vocabulary), "draw %d chooses %d",
                index, choice.token))
        return LS_NO_TOKEN;
    double log_sum_exp = reference_log_sum_exp(logits, vocabulary);
    if (sample->logprob)
        expect_near("logprob", 0, index, choice.logprob, logits[choice.token] - log_sum_exp,
                    log_sum_exp_error(log_sum_exp, vocabulary));
    return choice.token;
}

/* `winners` holds each slot's token, and poison where no draw, or only a forced one, chose. */
static void check_slots(const election *e, const ls_sampling *shard, const int32_t *winners) {
    for (int slot = 0; slot < e->slots; slot++) {
        expect_near("last_elected", shard->first_token, slot, shard->last_sampled[slot],
                    winners[slot], 0);
        const ls_token_penalty *penalty_state = shard->penalty_state + (size_t)slot * shard->stride;
        const ls_token_penalty *expected =
            e->penalty_state + (size_t)slot * vocabulary_of(e) + shard->first_token;
        for (int i = 0; i < shard->count; i++)
            if (penalty_state[i].seen != expected[i].seen ||
                penalty_state[i].bias != expected[i].bias)
                expect(false, "slot %d has a wrong mark for %d", slot, shard->first_token + i);
        expect(is_poison(penalty_state + shard->count, shard->stride - shard->count,
                         sizeof *penalty_state),
               "slot %d has a mark past its tokens", slot);
    }
}

static void check_election(election *e) {
    const ls_sampling *shards = hold_election(e);
    int32_t *winners = host_array(e->slots, sizeof *winners);
    memset(winners, POISON, e->slots * sizeof *winners);
    for (int i = 0; i < e->sample_count; i++) {
        const ls_sampling_params *sample = &e->samples[i];
        for (int shard = 0; shard < e->shards; shard++) {
            const ls_sampled_token *choice = &shards[shard].sampled[i];
            expect(sample->slot == LS_PADDING ? is_poison(choice, 1, sizeof *choice)
                                              : choice->token == shards[0].sampled[i].token,
                   "shard %d chooses %d for draw %d", shard, choice->token, i);
            if (e->top_count > 0)
                check_shortlist(e, &shards[shard], i);
        }
        if (sample->slot == LS_PADDING)
            continue;
        int token = check_sample(e, shards, i);
        if (!sample->forced)
            winners[sample->slot] = token;
        if (sample->penalised && token != LS_NO_TOKEN)
            e->penalty_state[(size_t)sample->slot * vocabulary_of(e) + token].seen++;
    }
    for (int shard = 0; shard < e->shards; shard++)
        check_slots(e, &shards[shard], winners);
}

static void check_recipes(const char *name, election shape, const recipe *from, int count) {
    begin_case("%s: %d draws from %d tokens in %d shards", name, count, vocabulary_of(&shape),
               shape.shards);
    election e = random_election(shape, from, count);
    check_election(&e);
    end_case();
}

void sampling_at_every_shard_count(void) {
    static const struct {
        election shape;
        int samples;
    } cases[] = {
        {{.shards = 1, .cuts = {0, 1001}}, LS_COUNT(recipes)},
        {{.shards = 2, .cuts = {0, 512, 1001}}, LS_COUNT(recipes)},
        {{.shards = 3, .cuts = {0, 0, 992, 1001}}, LS_COUNT(recipes)},
        {{.shards = 5, .cuts = {0, 32, 288, 288, 800, 1001}}, 9},
        {{.shards = 2, .cuts = {0, 1, 1}}, 3},
        {{.shards = 1, .cuts = {0, 50257}}, 2},
        {{.shards = 3, .cuts = {0, 32768, 36896, 49153}}, 5},
    };
    for (int i = 0; i < LS_COUNT(cases); i++)
        check_recipes("every filter", cases[i].shape, recipes, cases[i].samples);
}

void sampling_leaves_out_unused_passes(void) {
    static const election shape = {.shards = 2, .cuts = {0, 4128, 4321}};
    static const recipe plain = {SPREAD, 0.8F, 0, 1, 0, true}, greedy = {TIED, 0, 0, 1, 0, false};
    check_recipes("no filter", shape, (recipe[]){plain, greedy}, 2);
    check_recipes("top-k", shape, (recipe[]){greedy, {SPREAD, 1, 20, 1, 0, false}}, 2);
    check_recipes("top-p", shape, (recipe[]){{SPREAD, 1, 0, 0.7F, 0, true}, plain}, 2);

    /* Only winners show min-p's cut. When it is this hot, most of them lie just above it. */
    recipe hot[12];
    for (int i = 0; i < LS_COUNT(hot); i++)
        hot[i] = (recipe){SPREAD, 4 + (float)i, 0, 1, 0.6F, i % 4 == 0};
    check_recipes("min-p", shape, hot, LS_COUNT(hot));
}

/* Forced draws stand on both sides of a slot's own draw, and in a slot that has none. */
void sampling_scores_forced_tokens(void) {
    static const int tokens[] = {0, 95, 96, 300, 96, 17};
    enum { FORCED = LS_COUNT(tokens), MARKED = FORCED / 2 };
    recipe from[FORCED + 1];
    for (int i = 0; i <= FORCED; i++)
        from[i] = i == MARKED ? recipes[1] : (recipe){i % 2 ? NEGATIVE : SPREAD, 0, 0, 1, 0, false};
    begin_case("forced draws");
    election e =
        random_election((election){.shards = 3, .cuts = {0, 96, 96, 301}}, from, FORCED + 1);
    for (int i = 0; i < FORCED; i++) {
        ls_sampling_params *sample = &e.samples[i + (i >= MARKED)];
        sample->slot = e.samples[i % 2 ? MARKED : 0].slot;
        sample->forced = sample->logprob = true;
        sample->forced_token = tokens[i];
    }
    check_election(&e);
    end_case();
}

/* The recipes bring ties, padding, and marks that a list must ignore. */
void sampling_lists_the_highest_logits(void) {
    static const election shapes[] = {
        {.shards = 1, .cuts = {0, 1001}, .top_count = 1},
        {.shards = 4, .cuts = {0, 0, 288, 320, 325}, .top_count = 8},
        {.shards = 3, .cuts = {0, 128, 1152, 1249}, .top_count = LS_MAX_TOP_LOGITS},
        {.shards = 1, .cuts = {0, 9001}, .top_count = 33},
    };
    for (int i = 0; i < LS_COUNT(shapes); i++) {
        static const recipe from[] = {
            {TIED, 0, 0, 1, 0, false},  {SPREAD, 1, 0, 1, 0, true},  {PADDING, 0, 0, 1, 0, false},
            {CLOSE, 0, 0, 1, 0, false}, {SPREAD, 0, 0, 1, 0, false}, {NEGATIVE, 0, 0, 1, 0, false},
        };
        check_recipes("shortlists", shapes[i], from, LS_COUNT(from));
    }
}

/* Each of the first three draws in turn has one bad logit, and the others must not notice. */
void sampling_reports_broken_logits(void) {
    static const float bad[] = {NAN, INFINITY, -INFINITY};
    static const int tokens[] = {0, 95, 96, 300};
    for (int i = 0; i < 3 * LS_COUNT(bad); i++) {
        int sample = i / LS_COUNT(bad), token = tokens[i % LS_COUNT(tokens)];
        begin_case("logit %d of draw %d is %g", token, sample, bad[i % LS_COUNT(bad)]);
        election e = random_election((election){.shards = 2, .cuts = {0, 96, 301}}, recipes, 3);
        e.logits[sample * vocabulary_of(&e) + token] = bad[i % LS_COUNT(bad)];
        check_election(&e);
        end_case();
    }
}

/* The other tests share the product's uniform numbers. This one shows that they make a sample. */
void sampling_samples_from_the_softmax(void) {
    enum { TOKENS = 11, SAMPLES = 2000 };
    const double chi_square_limit = 35.6; /* passed by one sample in 10,000 at 10 degrees */
    const recipe plain = {SPREAD, 0.7F, 0, 1, 0, false};
    begin_case("%d draws from %d tokens", SAMPLES, TOKENS);
    election e = {
        .shards = 1,
        .cuts = {0, TOKENS},
        .sample_count = SAMPLES,
        .samples = host_array(SAMPLES, sizeof(ls_sampling_params)),
        .logits = host_array(SAMPLES * TOKENS, sizeof(float)),
        .slots = SAMPLES,
        .penalty_state = host_array(SAMPLES * TOKENS, sizeof(ls_token_penalty)),
    };
    const float *logits = random_floats(TOKENS, 1.5);
    for (int i = 0; i < SAMPLES; i++) {
        e.samples[i] = make_sample(&plain, i, i);
        memcpy(e.logits + i * TOKENS, logits, TOKENS * sizeof *logits);
    }
    const ls_sampled_token *choices = hold_election(&e)->sampled;
    double total = 0, chi_square = 0;
    for (int token = 0; token < TOKENS; token++)
        total += exp((double)logits[token] / plain.temperature);
    for (int token = 0; token < TOKENS; token++) {
        double expected = SAMPLES * exp((double)logits[token] / plain.temperature) / total,
               count = 0;
        for (int i = 0; i < SAMPLES; i++)
            count += choices[i].token == token;
        chi_square += (count - expected) * (count - expected) / expected;
    }
    expect(chi_square < chi_square_limit, "chi-square is %g", chi_square);
    end_case();
}
